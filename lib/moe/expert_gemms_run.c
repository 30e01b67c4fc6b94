// The launches of a mixture's two paths.
#include "moe/expert_gemms.h"
#include "runtime/numbers.h"

// Rows are sorted ones or, on the direct path, pairs.
struct buffers {
    int *pair_rows;
    struct token_tile *tiles[MC_STAGES];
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

static size_t lay_out(const struct mc_mixture *mixture, int64_t tokens, void *scratch,
                      struct buffers *buffers)
{
    struct mc_arena arena = {scratch};
    const int slots = mixture->selection.slots;
    const int64_t rows = mc_sorted_rows(mixture->experts, slots, tokens);
    const int64_t width = mircuda_layout_outputs(&mixture->up),
                  hidden_bytes = rows * mc_padded_width(width) * 2;
    size_t staged_bytes = 0;
    for (enum mc_stage stage = 0; stage < MC_STAGES; stage++) {
        if (!mc_has_stage(mixture, stage))
            continue;
        buffers->tiles[stage] =
            mc_arena_take(&arena, mc_tile_room(mixture->experts, slots, tokens, OCTET) *
                                      (int)sizeof(struct token_tile));
        const size_t bytes = mc_gemm_scratch_bytes(&mixture->sorted[stage], tokens);
        staged_bytes = MAX(staged_bytes, bytes);
    }
    buffers->pair_rows = mc_arena_take(&arena, tokens * slots * 4);
    buffers->gates = mc_arena_take(&arena, mc_stores_gate(&mixture->up) ? rows * width * 4 : 0);
    buffers->hidden[0] = mc_arena_take(&arena, hidden_bytes);
    buffers->hidden[1] = mc_arena_take(&arena, mixture->activation ? 0 : hidden_bytes);
    buffers->results = mc_arena_take(&arena, rows * mc_padded_width(mixture->down.rows) * 2);
    buffers->staged = mc_arena_take(&arena, (int64_t)staged_bytes);
    return arena.used;
}

size_t mc_mixture_scratch_bytes(const struct mc_mixture *mixture, int64_t tokens)
{
    struct buffers buffers;
    return tokens > 0 ? lay_out(mixture, MIN(tokens, mixture->max_tokens), NULL, &buffers) : 0;
}

// Where up's results go.
struct hidden {
    void *data[2];
    int64_t stride;
};

static struct gemm_args up_args(const struct mc_mixture *mixture,
                                const struct mc_mixture_call *call, const mircuda_weights *weights,
                                enum mc_stage stage, struct hidden hidden, void *gates)
{
    struct gemm_args args = mc_args_of_part(weights, stage, call->input, call->input_stride);
    args.input.norm_weight = call->norm_weight;
    args.input.norm_epsilon = mixture->norm_epsilon;
    struct gemm_output *output = &args.output;
    const bool activates = mixture->activation;
    output->data = hidden.data[activates ? 0 : stage];
    output->stride = hidden.stride;
    output->other = activates ? gates : hidden.data[1];
    output->activation_limit = mixture->activation_limit;
    if (activates && mc_stores_gate(&weights->layout) && stage == MC_FIRST_UP) {
        output->data = gates;
        output->stride = output->rows;
    }
    output->in_pairs = output->stride % 2 == 0 && is_aligned(output->data, 8);
    return args;
}

static struct gemm_args down_args(const struct mc_mixture_call *call, const void *hidden)
{
    const mircuda_weights *weights = &call->down->weights;
    return call->up ? mc_args_of_part(weights, 0, hidden, mc_padded_width(weights->layout.inputs))
                    : mc_args_of_part(weights, 0, call->input, call->input_stride);
}

static struct mircuda_launch direct_launch(const struct mc_token_range *range, void *stream,
                                           uint32_t y, uint32_t z)
{
    const struct mc_variant *variant = &range->plans->choice.variant;
    return *mircuda_launch(.grid = {range->plans->tiling.row_blocks, y, z},
                           .block = {32 * variant->members * variant->teams},
                           .shared_bytes = range->plans->shared_bytes, .stream = stream,
                           .chained = true);
}

static mircuda_status direct_up(const struct mc_mixture *mixture,
                                const struct mc_mixture_call *call, enum mc_stage stage,
                                struct hidden hidden, void *gates)
{
    const struct mc_token_range *range = mc_gemm_range(&mixture->direct[stage], call->route.tokens);
    const struct mc_variant *variant = &range->plans->choice.variant;
    struct experts_up_args args = {
        {up_args(mixture, call, &call->up->weights, stage, hidden, gates)}, call->route};
    args.products[ROUTED].tiling = range->plans->tiling;
    uint32_t slots = mixture->selection.slots;
    if (call->shared_up) {
        const struct hidden own = {
            {call->shared_hidden},
            mc_padded_width(mircuda_layout_outputs(&call->shared_up->layout))};
        struct gemm_args *shared = &args.products[SHARED];
        *shared = up_args(mixture, call, call->shared_up, stage, own, NULL);
        shared->tiling = range->plans->tiling;
        shared->tiling.row_blocks =
            (int)ceil_div(shared->output.rows, mc_block_tiles(variant) * TILE_ROWS);
        mc_share_steps(&shared->tiling, shared->steps, variant->teams);
        slots += ceil_div(shared->tiling.row_blocks, range->plans->tiling.row_blocks);
    }
    const struct mircuda_launch launch =
        direct_launch(range, call->stream, slots, call->route.tokens);
    return experts_up_launch(range->kernels->up, &launch, args);
}

static mircuda_status direct_down(const struct mc_mixture *mixture,
                                  const struct mc_mixture_call *call, const void *hidden)
{
    const struct mc_token_range *range =
        mc_gemm_range(&mixture->direct[MC_DOWN], call->route.tokens);
    const struct mc_plan *plan = range->plans;
    struct experts_down_args args = {{down_args(call, hidden)},
                                     call->route,
                                     {plan->parts},
                                     plan->choice.residents * mixture->device->info.multiprocessors,
                                     !mixture->weighs_input,
                                     call->to};
    args.products[ROUTED].tiling = plan->tiling;
    if (call->shared_down) {
        struct gemm_args *shared = &args.products[SHARED];
        *shared = mc_args_of_part(call->shared_down, 0, call->shared_hidden,
                                  mc_padded_width(call->shared_down->layout.inputs));
        shared->tiling = plan->tiling;
        // Idle warps take it if there are enough of them. Otherwise all share it, after their
        // slots.
        const int warps = plan->choice.variant.teams,
                  idle = warps - mixture->selection.slots * plan->parts;
        const int64_t wanted = ceil_div(shared->steps, ceil_div(range->problem.steps, plan->parts));
        args.parts[SHARED] = (int)(wanted <= idle ? wanted : MIN(warps, shared->steps));
        mc_share_steps(&shared->tiling, shared->steps, args.parts[SHARED]);
    }
    const struct mircuda_launch launch = direct_launch(range, call->stream, call->route.tokens, 1);
    return experts_down_launch(range->kernels->down, &launch, args);
}

static mircuda_status run_direct(const struct mc_mixture *mixture,
                                 const struct mc_mixture_call *call, const struct buffers *buffers)
{
    const struct hidden hidden =
        call->down ? (struct hidden){{buffers->hidden[0]}, mc_padded_width(mixture->down.inputs)}
                   : (struct hidden){{call->to.output, call->up_output}, call->to.output_stride};
    for (int stage = 0; stage < mixture->up.part_count; stage++)
        TRY(direct_up(mixture, call, stage, hidden, buffers->gates));
    return call->down ? direct_down(mixture, call, hidden.data[0]) : MIRCUDA_OK;
}

static mircuda_status sort(const struct mc_mixture *mixture, const struct mc_mixture_call *call,
                           const struct buffers *buffers)
{
    const int tokens = call->route.tokens;
    struct route_args args = {call->route, buffers->pair_rows};
    for (enum mc_stage stage = 0; stage < MC_STAGES; stage++) {
        if (!mc_has_stage(mixture, stage))
            continue;
        const int tile =
            mc_gemm_range(&mixture->sorted[stage], tokens)->plans->choice.variant.tokens;
        args.tables[args.table_count++] = (struct tile_table){
            buffers->tiles[stage], tile,
            (int)mc_tile_room(mixture->experts, mixture->selection.slots, tokens, tile)};
    }
    if (mixture->selection.experts && tokens <= route_warps(true, true))
        return mc_route_launch(mixture->select_and_sort, true, true, &args, call->stream);
    if (mixture->selection.experts)
        TRY(mc_route_launch(mixture->select, true, false, &args, call->stream));
    return mc_route_launch(mixture->sort, false, true, &args, call->stream);
}

static mircuda_status sorted_product(const struct mc_mixture *mixture,
                                     const struct mc_mixture_call *call,
                                     const struct buffers *buffers, enum mc_stage stage,
                                     struct gemm_args args)
{
    const bool down = stage == MC_DOWN;
    args.tiles = buffers->tiles[stage];
    const struct pair_source pairs = {
        .rows = buffers->pair_rows,
        .ids = call->route.ids,
        .weights = mixture->weighs_input && !down ? call->route.weights : NULL,
        .per_source = down ? !call->up : mixture->selection.slots,
        .first_expert = call->route.first_expert,
        .expert_bytes = args.expert_bytes,
    };
    return mc_gemm_run(
        &mixture->sorted[stage], mixture->device,
        &(struct mc_gemm_call){args, pairs, call->route.tokens, buffers->staged, call->stream});
}

static mircuda_status run_sorted(const struct mc_mixture *mixture,
                                 const struct mc_mixture_call *call, const struct buffers *buffers)
{
    TRY(sort(mixture, call, buffers));
    const struct hidden hidden = {{buffers->hidden[0], buffers->hidden[1]},
                                  mc_padded_width(mircuda_layout_outputs(&mixture->up))};
    for (int stage = 0; stage < mixture->up.part_count; stage++)
        TRY(sorted_product(
            mixture, call, buffers, stage,
            up_args(mixture, call, &call->up->weights, stage, hidden, buffers->gates)));

    struct combine_args sum = {hidden.data[0], hidden.stride, buffers->pair_rows, .to = call->to};
    if (!call->down) { // a sum of one row each puts them back in the order of the pairs
        const int64_t pairs = (int64_t)call->route.tokens * mixture->selection.slots;
        TRY(mc_combine_launch(mixture->combine, pairs, sum, call->stream));
        sum.rows = hidden.data[1];
        sum.to.output = call->up_output;
        return call->up_output ? mc_combine_launch(mixture->combine, pairs, sum, call->stream)
                               : MIRCUDA_OK;
    }
    struct gemm_args args = down_args(call, hidden.data[0]);
    sum.rows = args.output.data = buffers->results;
    sum.row_stride = args.output.stride = mc_padded_width(mixture->down.rows);
    args.output.in_pairs = true;
    TRY(sorted_product(mixture, call, buffers, MC_DOWN, args));
    sum.weights = mixture->weighs_input ? NULL : call->route.weights;
    return mc_combine_launch(mixture->combine, call->route.tokens, sum, call->stream);
}

mircuda_status mc_mixture_run(const struct mc_mixture *mixture, const struct mc_mixture_call *call)
{
    struct buffers buffers = {0};
    lay_out(mixture, call->route.tokens, call->scratch, &buffers);
    return (call->route.tokens <= mixture->direct_tokens ? run_direct : run_sorted)(mixture, call,
                                                                                    &buffers);
}
