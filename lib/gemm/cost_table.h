// The constants of the cost model.
#ifndef MC_GEMM_COST_TABLE_H
#define MC_GEMM_COST_TABLE_H

// Kernels and calls that are priced alike, each with the class that it takes its other rates from.
// clang-format off
#define MC_EACH_COST_CLASS(X) \
    X(DEFAULT, DEFAULT)            /* mma.sync on grouped GEMMs, and on decode without TMA */ \
    X(BATCH, DEFAULT)              /* mma.sync on dense batches */ \
    X(DECODE, DEFAULT)             /* mma.sync with TMA and dependent launch */ \
    X(DECODE_FUSED, DECODE)        /* a layer with fusions, which is timed within a model's step */ \
    X(EXPERTS_UP, DECODE_FUSED) \
    X(EXPERTS_DOWN, DECODE_FUSED) \
    X(WGMMA, DEFAULT) \
    X(WGMMA_NARROW, WGMMA)         /* up to 32 tokens a tile */ \
    X(WGMMA_FUSED, WGMMA_NARROW)   /* those of a layer with fusions */ \
    X(WGMMA_WIDE, WGMMA)           /* over 96 */ \
    X(WGMMA_GROUPED, WGMMA) \
    X(WGMMA_FP8, WGMMA) \
    X(WGMMA_SWAPPED, WGMMA_FP8)

// Nanoseconds, except for the shares and the count that say so.
#define MC_EACH_RATE(X) \
    /* What one of a multiprocessor's four schedulers spends on a record: */ \
    X(tensor_cycle)          /* for each cycle of its tensor core */ \
    X(instruction)           /* for each instruction that converts or scales */ \
    X(record)                /* on loading it into registers */ \
    X(fused_instructions)    /* a count: to transform one token's K tile */ \
    /* What a lone warp waits for in a K tile: */ \
    X(k_tile_latency)        /* barriers, shared memory and the last MMA */ \
    X(dependent_instruction) /* each instruction, on the one before */ \
    X(refill_latency)        /* a stage's refill, divided among the ring's stages */ \
    /* What a multiprocessor takes to fetch a KiB: */ \
    X(input_kib) X(weight_kib) \
    X(shallow_ring)          /* the share that an input ring of one stage would add */ \
    X(contention)            /* the share that two limits add where they are equal */ \
    /* The end of a work tile: */ \
    X(epilogue) X(accum_store) X(staged_accum_store) /* once, and for each accumulator fragment */ \
    X(reduce_sender) X(reduce_kib) /* split-K: for each further slice, and each KiB of sums */ \
    X(partial_kib)           /* for each KiB of partial sums that goes through scratch */ \
    X(ring_drain)            /* waiting for the rings, to reuse their memory */ \
    /* The start of a call: */ \
    X(launch) X(input_pass) \
    X(split_launch)          /* split-K over blocks: of a cluster, or of the kernel that adds */ \
    X(first_load)            /* for each stage of each warp on a multiprocessor */ \
    X(exclusive_block)       /* where a block's shared memory keeps out every other kernel */ \
    X(cold_start)            /* where blocks cannot start beside those of the kernel before */ \
    X(prefetched)            /* the share of a full ring's memory time that such a start hides */ \
    X(piling) X(piled_work)  /* the shares that uneven placement adds: to all, and to the work */ \
    /* Memory: */ \
    X(memory_latency) \
    X(queueing)              /* the share of the bytes in flight whose time is added */ \
    X(idle_slots) X(idle_sms) /* the shares that empty block slots and multiprocessors add */ \
    X(reread)                /* the share that reading the weights again from L2 adds */
// clang-format on

#define MC_DECLARE_COST_CLASS(name, parent) MC_COST_##name,
enum mc_cost_class { MC_EACH_COST_CLASS(MC_DECLARE_COST_CLASS) MC_COST_CLASSES };

struct mc_rates {
#define MC_DECLARE_RATE(name) double name;
    MC_EACH_RATE(MC_DECLARE_RATE)
};

// By class. A rate of 0 is that of the class's parent.
extern const struct mc_rates mc_fitted_rates[MC_COST_CLASSES];

#endif
