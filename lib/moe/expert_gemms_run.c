// The launches of a mixture's two paths.
#include "moe/expert_gemms.h"
#include "runtime/numbers.h"

// Rows are sorted ones or, on the direct path, pairs.
struct buffers {
    int *pair_rows;
    struct token_tile *tiles[MC_PROJECTIONS];
    void *gates;     // f32, where gate and up run separately
    void *hidden[2]; // up's results; the second only where gate and up stay apart
    void *results;   // down's
    void *staged;
};

void *mc_arena_take(struct mc_arena *arena, int64_t bytes)
{
    void *piece = arena->base ? arena->base + arena->used : NULL;
    arena->used += round_up(bytes, MC_SCRATCH_ALIGNMENT);
    return piece;
}

static size_t lay_out(const struct mc_expert_gemms *gemms, int64_t tokens, void *scratch,
                      struct buffers *buffers)
{
    struct mc_arena arena = {scratch};
    const int slots = gemms->selection.slots;
    const int64_t rows = mc_sorted_rows(gemms->experts, slots, tokens);
    const int64_t width = mircuda_layout_outputs(&gemms->up),
                  hidden_bytes = rows * mc_padded_width(width) * 2;
    size_t staged_bytes = 0;
    for (enum mc_projection projection = 0; projection < MC_PROJECTIONS; projection++) {
        if (!mc_has_projection(gemms, projection))
            continue;
        buffers->tiles[projection] =
            mc_arena_take(&arena, mc_tile_room(gemms->experts, slots, tokens, MMA_TOKENS) *
                                      (int)sizeof(struct token_tile));
        const size_t bytes = mc_gemm_scratch_bytes(&gemms->grouped[projection], tokens);
        staged_bytes = MAX(staged_bytes, bytes);
    }
    buffers->pair_rows = mc_arena_take(&arena, tokens * slots * 4);
    buffers->gates = mc_arena_take(&arena, mc_stores_gate(&gemms->up) ? rows * width * 4 : 0);
    buffers->hidden[0] = mc_arena_take(&arena, hidden_bytes);
    buffers->hidden[1] = mc_arena_take(&arena, gemms->activation ? 0 : hidden_bytes);
    buffers->results = mc_arena_take(&arena, rows * mc_padded_width(gemms->down.rows) * 2);
    buffers->staged = mc_arena_take(&arena, (int64_t)staged_bytes);
    return arena.used;
}

size_t mc_expert_gemms_scratch_bytes(const struct mc_expert_gemms *gemms, int64_t tokens)
{
    struct buffers buffers;
    return tokens > 0 ? lay_out(gemms, MIN(tokens, gemms->max_tokens), NULL, &buffers) : 0;
}

// Where up's results go.
struct hidden {
    void *data[2];
    int64_t stride;
};

static struct gemm_args up_args(const struct mc_expert_gemms *gemms,
                                const struct mc_expert_call *call, const mircuda_weights *weights,
                                enum mc_projection projection, struct hidden hidden, void *gates)
{
    struct gemm_args args = mc_args_of_part(weights, projection, call->input, call->input_stride);
    args.input.norm_weight = call->norm_weight;
    args.input.norm_epsilon = gemms->norm_epsilon;
    struct gemm_output *output = &args.output;
    const bool activates = gemms->activation;
    output->data = hidden.data[activates ? 0 : projection];
    output->stride = hidden.stride;
    output->other = activates ? gates : hidden.data[1];
    output->activation_limit = gemms->activation_limit;
    if (activates && mc_stores_gate(&weights->layout) && projection == MC_FIRST_UP) {
        output->data = gates;
        output->stride = output->rows;
    }
    output->in_pairs = output->stride % 2 == 0 && is_aligned(output->data, 8);
    return args;
}

static struct gemm_args down_args(const struct mc_expert_call *call, const void *hidden)
{
    const mircuda_weights *weights = &call->down->weights;
    return call->up ? mc_args_of_part(weights, 0, hidden, mc_padded_width(weights->layout.inputs))
                    : mc_args_of_part(weights, 0, call->input, call->input_stride);
}

static struct mircuda_launch direct_launch(const struct mc_token_range *range, void *stream,
                                           uint32_t y, uint32_t z)
{
    const struct mc_kernel_config *kernel_config = &range->plans->config.kernel_config;
    return *mircuda_launch(.grid = {range->plans->tiling.row_blocks, y, z},
                           .block = {32 * kernel_config->row_warps * kernel_config->k_slices},
                           .shared_bytes = range->plans->shared_bytes, .stream = stream,
                           .chained = true);
}

static mircuda_status direct_up(const struct mc_expert_gemms *gemms,
                                const struct mc_expert_call *call, enum mc_projection projection,
                                struct hidden hidden, void *gates)
{
    const struct mc_token_range *range =
        mc_gemm_range(&gemms->direct[projection], call->route.tokens);
    const struct mc_kernel_config *kernel_config = &range->plans->config.kernel_config;
    struct experts_up_args args = {
        {up_args(gemms, call, &call->up->weights, projection, hidden, gates)}, call->route};
    args.products[ROUTED].tiling = range->plans->tiling;
    uint32_t slots = gemms->selection.slots;
    if (call->shared_up) {
        const struct hidden own = {
            {call->shared_hidden},
            mc_padded_width(mircuda_layout_outputs(&call->shared_up->layout))};
        struct gemm_args *shared = &args.products[SHARED];
        *shared = up_args(gemms, call, call->shared_up, projection, own, NULL);
        shared->tiling = range->plans->tiling;
        shared->tiling.row_blocks =
            (int)ceil_div(shared->output.rows, mc_block_tiles(kernel_config) * TILE_ROWS);
        mc_slice_k(&shared->tiling, shared->k_tiles, kernel_config->k_slices);
        slots += ceil_div(shared->tiling.row_blocks, range->plans->tiling.row_blocks);
    }
    const struct mircuda_launch launch =
        direct_launch(range, call->stream, slots, call->route.tokens);
    return experts_up_launch(range->kernels->up, &launch, args);
}

static mircuda_status direct_down(const struct mc_expert_gemms *gemms,
                                  const struct mc_expert_call *call, const void *hidden)
{
    const struct mc_token_range *range = mc_gemm_range(&gemms->direct[MC_DOWN], call->route.tokens);
    const struct mc_plan *plan = range->plans;
    struct experts_down_args args = {{down_args(call, hidden)},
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
        const int warps = plan->config.kernel_config.k_slices,
                  idle = warps - gemms->selection.slots * plan->parts;
        const int64_t wanted =
            ceil_div(shared->k_tiles, ceil_div(range->problem.k_tiles, plan->parts));
        args.parts[SHARED] = (int)(wanted <= idle ? wanted : MIN(warps, shared->k_tiles));
        mc_slice_k(&shared->tiling, shared->k_tiles, args.parts[SHARED]);
    }
    const struct mircuda_launch launch = direct_launch(range, call->stream, call->route.tokens, 1);
    return experts_down_launch(range->kernels->down, &launch, args);
}

static mircuda_status run_direct(const struct mc_expert_gemms *gemms,
                                 const struct mc_expert_call *call, const struct buffers *buffers)
{
    const struct hidden hidden =
        call->down ? (struct hidden){{buffers->hidden[0]}, mc_padded_width(gemms->down.inputs)}
                   : (struct hidden){{call->to.output, call->up_output}, call->to.output_stride};
    for (int projection = 0; projection < gemms->up.part_count; projection++)
        TRY(direct_up(gemms, call, projection, hidden, buffers->gates));
    return call->down ? direct_down(gemms, call, hidden.data[0]) : MIRCUDA_OK;
}

static mircuda_status sort(const struct mc_expert_gemms *gemms, const struct mc_expert_call *call,
                           const struct buffers *buffers)
{
    const int tokens = call->route.tokens;
    struct route_args args = {call->route, buffers->pair_rows};
    for (enum mc_projection projection = 0; projection < MC_PROJECTIONS; projection++) {
        if (!mc_has_projection(gemms, projection))
            continue;
        const int tile =
            mc_gemm_range(&gemms->grouped[projection], tokens)->plans->config.kernel_config.tokens;
        args.tables[args.table_count++] = (struct tile_table){
            buffers->tiles[projection], tile,
            (int)mc_tile_room(gemms->experts, gemms->selection.slots, tokens, tile)};
    }
    if (gemms->selection.experts && tokens <= route_warps(true, true))
        return mc_route_launch(gemms->select_and_sort, true, true, &args, call->stream);
    if (gemms->selection.experts)
        TRY(mc_route_launch(gemms->select, true, false, &args, call->stream));
    return mc_route_launch(gemms->sort, false, true, &args, call->stream);
}

static mircuda_status sorted_product(const struct mc_expert_gemms *gemms,
                                     const struct mc_expert_call *call,
                                     const struct buffers *buffers, enum mc_projection projection,
                                     struct gemm_args args)
{
    const bool down = projection == MC_DOWN;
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

static mircuda_status run_sorted(const struct mc_expert_gemms *gemms,
                                 const struct mc_expert_call *call, const struct buffers *buffers)
{
    TRY(sort(gemms, call, buffers));
    const struct hidden hidden = {{buffers->hidden[0], buffers->hidden[1]},
                                  mc_padded_width(mircuda_layout_outputs(&gemms->up))};
    for (int projection = 0; projection < gemms->up.part_count; projection++)
        TRY(sorted_product(
            gemms, call, buffers, projection,
            up_args(gemms, call, &call->up->weights, projection, hidden, buffers->gates)));

    struct combine_args sum = {hidden.data[0], hidden.stride, buffers->pair_rows, .to = call->to};
    if (!call->down) { // a sum of one row each puts them back in the order of the pairs
        const int64_t pairs = (int64_t)call->route.tokens * gemms->selection.slots;
        TRY(mc_combine_launch(gemms->combine, pairs, sum, call->stream));
        sum.rows = hidden.data[1];
        sum.to.output = call->up_output;
        return call->up_output ? mc_combine_launch(gemms->combine, pairs, sum, call->stream)
                               : MIRCUDA_OK;
    }
    struct gemm_args args = down_args(call, hidden.data[0]);
    sum.rows = args.output.data = buffers->results;
    sum.row_stride = args.output.stride = mc_padded_width(gemms->down.rows);
    args.output.in_pairs = true;
    TRY(sorted_product(gemms, call, buffers, MC_DOWN, args));
    sum.weights = gemms->weighs_input ? NULL : call->route.weights;
    return mc_combine_launch(gemms->combine, call->route.tokens, sum, call->stream);
}

mircuda_status mc_expert_gemms_run(const struct mc_expert_gemms *gemms,
                                   const struct mc_expert_call *call)
{
    struct buffers buffers = {0};
    lay_out(gemms, call->route.tokens, call->scratch, &buffers);
    return (call->route.tokens <= gemms->direct_tokens ? run_direct : run_sorted)(gemms, call,
                                                                                  &buffers);
}
