// The products of selected experts: up, down, or one after the other. The MoE layer and the
// separate operations are all this.
//
// A few tokens take the direct path, on which each slot reads its expert's weights. More are sorted
// by expert on the GPU, so that each expert is read once.
#ifndef MC_MOE_EXPERT_GEMMS_H
#define MC_MOE_EXPERT_GEMMS_H

#include "gemm/gemm.h"
#include "gemm/problem.h"
#include "moe/routing.h"

// Up is one part or, if its gate has a format or column order of its own, two.
enum mc_stage { MC_FIRST_UP, MC_SECOND_UP, MC_DOWN, MC_STAGES };

struct mc_mixture {
    // The caller sets these. A layout with no parts is absent.
    mircuda_device *device;
    struct mircuda_layout up, down;
    struct mc_selection selection;
    int experts, all_experts; // in the bank, and in the layer
    int dtype, activation, fp8_input, max_tokens;
    float activation_limit, norm_epsilon;
    bool norm, weighs_input;

    int direct_tokens; // the most that take the direct path
    struct mc_gemm direct[MC_STAGES], sorted[MC_STAGES];
    struct route_tokens_kernel select, sort, select_and_sort;
    struct combine_kernel combine;
};

// Free the mixture even after a failure.
mircuda_status mc_mixture_prepare(struct mc_mixture *mixture);
void mc_mixture_free(struct mc_mixture *mixture);

static inline bool mc_has_stage(const struct mc_mixture *mixture, enum mc_stage stage)
{
    return stage == MC_DOWN ? mixture->down.part_count : (int)stage < mixture->up.part_count;
}

// Whether the direct kernels can take a shared expert along, as further slots.
bool mc_mixture_can_share(const struct mc_mixture *mixture, const mircuda_layout *up,
                          const mircuda_layout *down);

size_t mc_mixture_scratch_bytes(const struct mc_mixture *mixture, int64_t tokens);

struct mc_mixture_call {
    const mircuda_bank *up, *down;
    struct route route;
    const void *input; // by token for up; by pair for a down on its own
    int64_t input_stride;
    const void *norm_weight;
    struct layer_output to; // for an up on its own, the output has a row for each pair
    void *up_output;        // where that up keeps gate and up apart

    // Only on the direct path. The first writes `shared_hidden`, and the second reads it.
    const mircuda_weights *shared_up, *shared_down;
    void *shared_hidden;

    void *scratch, *stream;
};

// Checks nothing.
mircuda_status mc_mixture_run(const struct mc_mixture *mixture, const struct mc_mixture_call *call);

// Hands out scratch piece by piece. With a NULL base it only counts.
struct mc_arena {
    char *base;
    size_t used;
};
void *mc_arena_take(struct mc_arena *arena, int64_t bytes);

// Of an intermediate row, so that every row is aligned to 16 bytes.
static inline int64_t mc_padded_width(int64_t width)
{
    return (width + 7) / 8 * 8;
}

#endif
