// The grouped path: sort by expert, a grouped GEMM for each projection, and the weighted sum.
#include "moe/paths.h"
#include "runtime/numbers.h"

static mircuda_status sort(const struct mc_expert_gemms *gemms, const struct mc_expert_call *call,
                           const struct mc_expert_buffers *buffers)
{
    const int tokens = call->route.tokens;
    struct route_args args = {call->route, buffers->pair_rows};
    for (enum mc_projection projection = 0; projection < MC_PROJECTIONS; projection++) {
        if (!mc_has_projection(gemms, projection))
            continue;
        const int tile = mc_gemm_range(&gemms->grouped[projection], tokens)
                             ->launches.plans->config.kernel.tokens;
        args.tables[args.table_count++] = (struct tile_table){
            buffers->tiles[projection], tile,
            (int)mc_tile_room(gemms->experts, gemms->selection.slots, tokens, tile)};
    }
    // Two kernels might round the weights differently, so batch invariance keeps to one.
    if (gemms->selection.experts && !gemms->invariant && tokens <= route_warps(true, true))
        return mc_route_launch(gemms->select_and_sort, true, true, &args, call->stream);
    if (gemms->selection.experts)
        TRY(mc_route_launch(gemms->select, true, false, &args, call->stream));
    return mc_route_launch(gemms->sort, false, true, &args, call->stream);
}

static mircuda_status grouped_gemm(const struct mc_expert_gemms *gemms,
                                   const struct mc_expert_call *call,
                                   const struct mc_expert_buffers *buffers,
                                   enum mc_projection projection, struct gemm_args args)
{
    const bool down = projection == MC_DOWN;
    const bool follows_sort = projection == (call->up ? MC_FIRST_UP : MC_DOWN);
    if (follows_sort && !mc_gemm_range(&gemms->grouped[projection], call->route.tokens)
                             ->launches.plans->has_input_pass)
        return MC_UNSAFE_ORDER("a grouped GEMM");
    args.tiles = buffers->tiles[projection];
    const struct pair_source pairs = {
        .rows = buffers->pair_rows,
        .ids = call->route.ids,
        .weights = gemms->weighs_input && !down ? call->route.weights : NULL,
        .per_source = down ? !call->up : gemms->selection.slots,
        .first_expert = call->route.first_expert,
        .expert_bytes = args.expert_bytes,
    };
    return mc_gemm_run(
        &gemms->grouped[projection], gemms->device,
        &(struct mc_gemm_call){args, pairs, call->route.tokens, buffers->staged, call->stream});
}

mircuda_status mc_run_grouped(const struct mc_expert_gemms *gemms,
                              const struct mc_expert_call *call,
                              const struct mc_expert_buffers *buffers)
{
    TRY(sort(gemms, call, buffers));
    const struct mc_hidden hidden = {{buffers->hidden[0], buffers->hidden[1]},
                                     mc_padded_width(mircuda_layout_outputs(&gemms->up))};
    for (int projection = 0; projection < gemms->up.part_count; projection++)
        TRY(grouped_gemm(
            gemms, call, buffers, projection,
            mc_up_args(gemms, call, &call->up->weights, projection, hidden, buffers->gates)));

    struct combine_args sum = {hidden.data[0], hidden.stride, buffers->pair_rows, .to = call->to};
    if (!call->down) { // a sum of one row each puts them back in the order of the pairs
        const int64_t pairs = (int64_t)call->route.tokens * gemms->selection.slots;
        TRY(mc_combine_launch(gemms->combine, pairs, sum, call->stream));
        sum.rows = hidden.data[1];
        sum.to.output = call->up_output;
        return call->up_output ? mc_combine_launch(gemms->combine, pairs, sum, call->stream)
                               : MIRCUDA_OK;
    }
    struct gemm_args args = mc_down_args(call, hidden.data[0]);
    sum.rows = args.output.data = buffers->results;
    sum.row_stride = args.output.stride = mc_padded_width(gemms->down.rows);
    args.output.in_pairs = true;
    TRY(grouped_gemm(gemms, call, buffers, MC_DOWN, args));
    sum.weights = gemms->weighs_input ? NULL : call->route.weights;
    return mc_combine_launch(gemms->combine, call->route.tokens, sum, call->stream);
}
