// The GEMMs of selected experts: up, down, or one after the other. The MoE layer and the separate
// operations are all this.
//
// A few tokens take the direct path, on which each slot reads its expert's weights. More are sorted
// by expert on the GPU for a grouped GEMM, so that each expert is read once.
#ifndef MC_MOE_EXPERT_GEMMS_H
#define MC_MOE_EXPERT_GEMMS_H

#include "gemm/gemm.h"
#include "moe/routing.h"

// Up is one part or, if its gate has a format or column order of its own, two.
enum mc_projection { MC_FIRST_UP, MC_SECOND_UP, MC_DOWN, MC_PROJECTIONS };

struct mc_expert_gemms {
    // The caller sets these. A layout with no parts is absent.
    mircuda_device *device;
    struct mircuda_layout up, down;
    struct mc_selection selection;
    int experts, all_experts; // in the bank, and in the layer
    int dtype, activation, activations, max_tokens;
    float activation_limit, norm_epsilon;
    bool norm, norm_adds_one, weighs_input;
    bool invariant; // then every call takes the grouped path, with one order of sums

    int direct_tokens; // the most that take the direct path
    struct mc_gemm direct[MC_PROJECTIONS], grouped[MC_PROJECTIONS];
    struct route_tokens_kernel select, sort, select_and_sort;
    struct combine_kernel combine;
};

// Free them even after a failure.
mircuda_status mc_expert_gemms_prepare(struct mc_expert_gemms *gemms);
void mc_expert_gemms_free(struct mc_expert_gemms *gemms);

static inline bool mc_has_projection(const struct mc_expert_gemms *gemms,
                                     enum mc_projection projection)
{
    return projection == MC_DOWN ? gemms->down.part_count : (int)projection < gemms->up.part_count;
}

// Whether the direct kernels can take a shared expert along, as further slots.
bool mc_expert_gemms_can_share(const struct mc_expert_gemms *gemms, const mircuda_layout *up,
                               const mircuda_layout *down);

size_t mc_expert_gemms_scratch_bytes(const struct mc_expert_gemms *gemms, int64_t tokens);

struct mc_expert_call {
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
mircuda_status mc_expert_gemms_run(const struct mc_expert_gemms *gemms,
                                   const struct mc_expert_call *call);

// Of an intermediate row, so that every row is aligned to 16 bytes.
static inline int64_t mc_padded_width(int64_t width)
{
    return (width + 7) / 8 * 8;
}

#endif
