// What a kernel is compiled for. The host fills in a struct mc_config, and the kernel's source then
// begins with `struct Config`, whose static constexpr members have the same names. A field that a
// kernel does not read is 0, so that equal kernels share a cache entry.
#ifndef MC_COMMON_CONFIG_H
#define MC_COMMON_CONFIG_H

#include <stdbool.h>

// clang-format off
#define MC_EACH_CONSTANT(X) \
    /* The weights: the fields of a record_format. */ \
    X(int, code_type) X(int, group) X(int, scale_type) X(int, zero_bits) X(int, fixed_zero) \
    X(int, offset_type) X(bool, shared_scales) X(int, super_type) \
    X(bool, rounds_table) /* its entries become one operand each, and not exact terms */ \
    X(bool, sums_supers)  /* with scale_sums: only the super-scales are left to the sums */ \
    X(int, source)        /* what pack.cu reads: a SOURCE_ value */ \
    \
    /* The activations: their type in memory, and as the tensor cores take them. */ \
    X(int, input_type) X(int, operand_type) \
    X(bool, gather)       /* columns are mapped or unaligned, so are read one by one */ \
    X(bool, norm)         /* an RMS norm comes first */ \
    X(bool, norm_adds_one) /* to its weight */ \
    X(bool, token_scales) /* 8-bit operands have one scale for a whole token */ \
    X(int, factor_group)  /* columns for each token factor that the input pass writes; 0 for none */ \
    \
    /* The epilogue. */ \
    X(int, output_type) X(int, gating) X(int, activation) X(bool, residual) \
    X(bool, rounds_inner) /* gate and up are rounded before the activation */ \
    \
    /* A matrix kernel's tile: the fields of an mc_kernel_config, and what follows from them. */ \
    X(int, tokens) X(int, tiles) X(int, row_warps) X(int, k_slices) X(bool, scale_sums) \
    X(bool, grouped)      /* a grouped GEMM, on tokens sorted by expert */ \
    X(bool, fused) X(int, input_stages) \
    X(bool, alternates)   /* mma.sync: odd fragments of K have an accumulator of their own */ \
    X(int, blocks) X(bool, is_split_k) X(bool, swapped) X(bool, staged_store) \
    X(int, batch)         /* wgmma: the fragments of K that are converted together */ \
    X(int, widths)        /* wgmma: mainloops for fewer and fewer tokens; see wgmma_width() */ \
    \
    /* Routing: the fields of an mc_selection. */ \
    X(int, slots) X(int, weight_type) X(int, experts) X(int, expert_groups) X(int, top_groups) \
    X(int, choice_bias_type) X(int, expert_scale_type) \
    X(int, scoring) X(bool, renormalize) X(bool, best_two) X(bool, rounds_scores) \
    X(bool, weighs_input) /* a slot's weight scales its expert's input */ \
    X(bool, sorts)        /* route.cu sorts the pairs by expert */ \
    \
    /* Attention: the fields of mircuda_attention_params. It also has the activations' type and */ \
    /* norm, and as its tile `tokens` query rows, `k_slices` warps and `input_stages`. */ \
    X(int, head_size) X(int, query_heads) /* for each key head */ \
    X(int, rotary_size) X(bool, rotary_pairs) X(int, angle_type) X(int, sink_type) X(bool, soft_cap)
// clang-format on

struct mc_config {
#define MC_DECLARE_CONSTANT(type, name) type name;
    MC_EACH_CONSTANT(MC_DECLARE_CONSTANT)
};

#endif
