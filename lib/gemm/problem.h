// One matrix product, before anything is chosen about how to run it.
#ifndef MC_GEMM_PROBLEM_H
#define MC_GEMM_PROBLEM_H

#include <stdbool.h>
#include <stdint.h>

#include "gemm/args.h"
#include "record/format.h"

// How a kernel selects experts; see mircuda_routing.
struct mc_selection {
    int slots, weight_type;
    int experts; // 0 where the kernel is given the ids
    int groups, top_groups, choice_bias_type, expert_scale_type;
    int scoring;
    bool renormalize, best_two, rounds_scores;
};

enum mc_kind {
    MC_DENSE,
    MC_GROUPED,     // a grouped GEMM: each expert has its own run of sorted rows
    MC_DIRECT_UP,   // experts_up.cu
    MC_DIRECT_DOWN, // experts_down.cu
};

// The rounding of activations to a narrow operand type, with a scale for each token and K tile
// unless it is `by_token`.
struct mc_quantization {
    int type; // TYPE_NONE leaves them as they are
    bool power_of_two_scales, by_token;
};

struct mc_problem {
    enum mc_kind kind;
    struct record_format format;
    int k_tiles, rows;
    int features; // as in mircuda_device
    int input_type, output_type, gating, activation;
    struct mc_quantization quantization;
    bool residual, norm, norm_adds_one;
    bool gather;    // the input is read column by column
    bool precise;   // weights must not be rounded
    bool invariant; // the sums' order must not depend on the token count

    // Experts alone
    bool unsorted_input, weighs_input, rounds_inner;
    struct mc_selection selection;
    int experts;     // in the bank
    double hit_rate; // the chance that a token chooses a given expert
};

// The problem that calls of this many tokens solve: small ones do not quantize their input.
struct mc_problem mc_problem_at(const struct mc_problem *problem, int64_t tokens);

static inline bool mc_is_direct(const struct mc_problem *problem)
{
    return problem->kind == MC_DIRECT_UP || problem->kind == MC_DIRECT_DOWN;
}

static inline bool mc_has_fusions(const struct mc_problem *problem)
{
    return problem->norm || problem->residual || problem->gating;
}

// Whether weights are rounded to 8-bit operands, as their codes are none.
bool mc_converts_to_bytes(const struct mc_problem *problem);

// Whether a table's floats are rounded to one operand, as weights may be.
bool mc_rounds_table(const struct mc_problem *problem);

int mc_operand_type(const struct mc_problem *problem);
int mc_input_terms(const struct mc_problem *problem);
int mc_weight_terms(const struct mc_problem *problem);
int mc_column_bytes(const struct mc_problem *problem); // of a token as operands, all terms together

// Whether the input needs more than a copy.
bool mc_transforms_input(const struct mc_problem *problem);

// Whether scales can only be applied to the sums, and not to the weights.
bool mc_must_scale_sums(const struct mc_problem *problem);

// Whether scaled sums get only the super-scales, as the other fields go into the weights.
bool mc_sums_supers(const struct mc_problem *problem, int tile_tokens);

// What scaled sums get of the weights' format.
struct record_format mc_summed_format(const struct mc_problem *problem, int tile_tokens);

// How a call's tokens fall into tiles; for experts, on average. A kernel with several `widths` of
// mainloop multiplies less of a tile that is partly filled.
struct mc_token_tiles {
    double count, width; // the mean width that is multiplied
    double matrices;     // distinct ones that are read
};
struct mc_token_tiles mc_token_tiles(const struct mc_problem *problem, int tokens, int tile_tokens,
                                     int widths);

// For a grouped GEMM: the rows that the sort may give to the pairs, and the most tiles plus one.
int64_t mc_sorted_rows(int experts, int slots, int64_t tokens);
int64_t mc_tile_room(int experts, int slots, int64_t tokens, int tile_tokens);

#endif
