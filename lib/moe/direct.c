// The direct path: experts_up.cu and experts_down.cu, on tokens as they come.
#include "moe/paths.h"
#include "runtime/numbers.h"

static struct mircuda_launch direct_launch(const struct mc_token_range *range, void *stream,
                                           uint32_t y, uint32_t z)
{
    const struct mc_kernel_config *kernel = &range->launches.plans->config.kernel;
    return *mircuda_launch(.grid = {range->launches.plans->tiling.row_blocks, y, z},
                           .block = {32 * kernel->row_warps * kernel->k_slices},
                           .shared_bytes = range->launches.plans->shared_bytes, .stream = stream,
                           .chained = true);
}

static mircuda_status direct_up(const struct mc_expert_gemms *gemms,
                                const struct mc_expert_call *call, enum mc_projection projection,
                                struct mc_hidden hidden, void *gates)
{
    const struct mc_token_range *range =
        mc_gemm_range(&gemms->direct[projection], call->route.tokens);
    const struct mc_kernel_config *kernel = &range->launches.plans->config.kernel;
    struct experts_up_args args = {
        {mc_up_args(gemms, call, &call->up->weights, projection, hidden, gates)}, call->route};
    args.products[ROUTED].tiling = range->launches.plans->tiling;
    uint32_t slots = gemms->selection.slots;
    if (call->shared_up) {
        const struct mc_hidden own = {
            {call->shared_hidden},
            mc_padded_width(mircuda_layout_outputs(&call->shared_up->layout))};
        struct gemm_args *shared = &args.products[SHARED];
        *shared = mc_up_args(gemms, call, call->shared_up, projection, own, NULL);
        shared->tiling = range->launches.plans->tiling;
        shared->tiling.row_blocks =
            (int)ceil_div(shared->output.rows, mc_block_tiles(kernel) * TILE_ROWS);
        mc_slice_k(&shared->tiling, shared->k_tiles, kernel->k_slices);
        slots += ceil_div(shared->tiling.row_blocks, range->launches.plans->tiling.row_blocks);
    }
    const struct mircuda_launch launch =
        direct_launch(range, call->stream, slots, call->route.tokens);
    return experts_up_launch(range->kernels->up, &launch, args);
}

static mircuda_status direct_down(const struct mc_expert_gemms *gemms,
                                  const struct mc_expert_call *call, const void *hidden)
{
    const struct mc_token_range *range = mc_gemm_range(&gemms->direct[MC_DOWN], call->route.tokens);
    const struct mc_plan *plan = range->launches.plans;
    if (range->problem.selection.experts && !call->up)
        return MC_UNSAFE_ORDER("experts_down");
    struct experts_down_args args = {{mc_down_args(call, hidden)},
                                     call->route,
                                     {plan->parts},
                                     plan->config.blocks_per_sm *
                                         gemms->device->info.multiprocessors,
                                     !gemms->weighs_input,
                                     call->to};
    args.products[ROUTED].tiling = plan->tiling;
    if (call->shared_down) {
        struct gemm_args *shared = &args.products[SHARED];
        *shared = mc_args_of_part(call->shared_down, 0, call->shared_hidden,
                                  mc_padded_width(call->shared_down->layout.inputs));
        shared->tiling = plan->tiling;
        // Idle warps take it if there are enough of them. Otherwise all share it, after their
        // slots.
        const int warps = plan->config.kernel.k_slices,
                  idle = warps - gemms->selection.slots * plan->parts;
        const int64_t wanted =
            ceil_div(shared->k_tiles, ceil_div(range->problem.k_tiles, plan->parts));
        args.parts[SHARED] = (int)(wanted <= idle ? wanted : MIN(warps, shared->k_tiles));
        mc_slice_k(&shared->tiling, shared->k_tiles, args.parts[SHARED]);
    }
    const struct mircuda_launch launch = direct_launch(range, call->stream, call->route.tokens, 1);
    return experts_down_launch(range->kernels->down, &launch, args);
}

mircuda_status mc_run_direct(const struct mc_expert_gemms *gemms, const struct mc_expert_call *call,
                             const struct mc_expert_buffers *buffers)
{
    const struct mc_hidden hidden =
        call->down ? (struct mc_hidden){{buffers->hidden[0]}, mc_padded_width(gemms->down.inputs)}
                   : (struct mc_hidden){{call->to.output, call->up_output}, call->to.output_stride};
    for (int projection = 0; projection < gemms->up.part_count; projection++)
        TRY(direct_up(gemms, call, projection, hidden, buffers->gates));
    return call->down ? direct_down(gemms, call, hidden.data[0]) : MIRCUDA_OK;
}
