// The constants of the cost model.
#ifndef MC_GEMM_COST_TABLE_H
#define MC_GEMM_COST_TABLE_H

#define MC_EACH_FAMILY(X)                                                                          \
    X(MC_DECODE)                                                                                   \
    X(MC_DECODE_FUSED) /* a layer with fusions is part of a model, and is timed within one */      \
    X(MC_DECODE_UP)                                                                                \
    X(MC_DECODE_DOWN)                                                                              \
    X(MC_PORTABLE)                                                                                 \
    X(MC_WGMMA_NARROW)                                                                             \
    X(MC_WGMMA_MEDIUM)                                                                             \
    X(MC_WGMMA_WIDE)                                                                               \
    X(MC_WGMMA_EXPERTS)                                                                            \
    X(MC_WGMMA_FP8)                                                                                \
    X(MC_WGMMA_SWAPPED)

#define MC_DECLARE_FAMILY(name) name,
enum mc_cost_class { MC_EACH_FAMILY(MC_DECLARE_FAMILY) MC_COST_CLASSES };

// Nanoseconds, unless they say otherwise.
#define MC_EACH_RATE(X)                                                                            \
    X(pipe_tensor)      /* per cycle of the tensor cores */                                        \
    X(pipe_instruction) /* per instruction that converts or scales */                              \
    X(pipe_record)                                                                                 \
    X(chain_tensor) /* the same three for a warp on its own */                                     \
    X(chain_instruction)                                                                           \
    X(chain_step)                                                                                  \
    X(refill)       /* per lap of the ring of weights */                                           \
    X(intake_input) /* per KiB from L2 */                                                          \
    X(intake_weights)                                                                              \
    X(fused_instructions) /* per token and step */                                                 \
    X(shallow)            /* the share that a ring of one stage would add */                       \
    X(place)              /* the end of a place: as such, per unit of sums, */                     \
    X(place_unit)                                                                                  \
    X(outbox_unit)                                                                                 \
    X(sender) /* per sender of sums, per KiB of them, and for a late inbox */                      \
    X(inbox_kib)                                                                                   \
    X(late)                                                                                        \
    X(launch)                                                                                      \
    X(first_load) /* per stage that a multiprocessor asks for at the start */                      \
    X(cluster)                                                                                     \
    X(input_pass)                                                                                  \
    X(cold_work) /* where blocks cannot start beside those of the kernel before */                 \
    X(cold_launch)                                                                                 \
    X(warmth)         /* the exponent of the share that can */                                     \
    X(head_start)     /* the gain in memory time from rings that are full in time */               \
    X(piling)         /* the share that an uneven placing of blocks adds, */                       \
    X(piled_work)     /* to the work alone, */                                                     \
    X(exposure)       /* and the exponent of the share that is still to load */                    \
    X(piled_clusters) /* the share for clusters that do not have their multiprocessors alone */    \
    X(alone)          /* for blocks that leave no room for the next kernel's */                    \
    X(latency)        /* of memory */                                                              \
    X(queue)          /* shares of its time: for bytes in flight, idle places, */                  \
    X(imbalance)                                                                                   \
    X(unused)       /* multiprocessors without a block */                                          \
    X(reread)       /* and second reads */                                                         \
    X(served_input) /* per KiB of input that L2 serves meanwhile */                                \
    X(sharpness)    /* the exponent of the soft maximum among the limits */

struct mc_rates {
#define MC_DECLARE_RATE(name) double name;
    MC_EACH_RATE(MC_DECLARE_RATE)
};

extern const struct mc_rates mc_fitted_rates[MC_COST_CLASSES];
static inline const struct mc_rates *mc_cost_table(void)
{
    return mc_fitted_rates;
}
#endif
