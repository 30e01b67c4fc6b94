// One call of a whole MoE layer: every check first, then the launches.
#include "moe/layer.h"
#include "runtime/numbers.h"

struct buffers {
    float *scores, *weights;
    int *ids;
    void *shared_hidden, *shared_output;
    void *rest; // the router, the shared expert and the routed experts use it in turn
    size_t rest_bytes;
};

static int64_t outputs_of(const mircuda_linear *linear)
{
    return linear ? mircuda_layout_outputs(&linear->layout) : 0;
}

static size_t lay_out(const mircuda_moe *moe, int64_t tokens, void *scratch,
                      struct buffers *buffers)
{
    struct mc_arena arena = {scratch};
    buffers->scores = mc_arena_take(&arena, tokens * outputs_of(moe->linears[MC_ROUTER]) * 4);
    buffers->weights = mc_arena_take(&arena, tokens * moe->routing.top_k * 4);
    buffers->ids = mc_arena_take(&arena, tokens * moe->routing.top_k * 4);
    buffers->shared_hidden =
        mc_arena_take(&arena, tokens * mc_padded_width(outputs_of(moe->linears[MC_SHARED_UP])) * 2);
    buffers->shared_output = mc_arena_take(
        &arena, tokens * mc_padded_width(outputs_of(moe->linears[MC_SHARED_DOWN])) * 2);
    buffers->rest_bytes = mc_expert_gemms_scratch_bytes(&moe->gemms, tokens);
    for (int i = 0; i < MC_DENSE_PARTS; i++) {
        const size_t bytes = mircuda_linear_scratch_bytes(moe->linears[i], tokens);
        buffers->rest_bytes = MAX(buffers->rest_bytes, bytes);
    }
    buffers->rest = mc_arena_take(&arena, (int64_t)buffers->rest_bytes);
    return arena.used;
}

size_t mircuda_moe_scratch_bytes(const mircuda_moe *moe, int64_t tokens)
{
    struct buffers buffers;
    return moe && tokens > 0 ? lay_out(moe, MIN(tokens, moe->params.max_tokens), NULL, &buffers)
                             : 0;
}

// Those before INPUT are written. Read ids and weights need no more care than written ones.
enum array {
    OUTPUT,
    SCRATCH,
    IDS,
    WEIGHTS,
    INPUT,
    ROUTER_INPUT,
    SCORES,
    GATE_SCORES,
    PADDING,
    NORM_WEIGHT,
    RESIDUAL,
    ARRAYS
};

static mircuda_status check_arrays(const mircuda_moe *moe, const struct mircuda_moe_call *call,
                                   size_t scratch_bytes, struct mc_rows is[ARRAYS])
{
    const struct mircuda_moe_params *params = &moe->params;
    const int64_t tokens = call->tokens, hidden = moe->gemms.up.inputs, slots = moe->routing.top_k;
    const bool from_input = params->start == MIRCUDA_MOE_FROM_INPUT,
               from_ids = params->start == MIRCUDA_MOE_FROM_IDS;
    const struct {
        struct mc_rows rows;
        bool expected;
    } arrays[ARRAYS] = {
        [OUTPUT] = {{"output", call->output, tokens, hidden, call->output_stride, 2}, true},
        [IDS] = {{"ids", call->ids, tokens, slots, 0, 4}, from_ids || call->ids},
        [WEIGHTS] = {{"weights", call->weights, tokens, slots, 0, 4}, from_ids || call->weights},
        [INPUT] = {{"input", call->input, tokens, hidden, call->input_stride, 2}, true},
        [ROUTER_INPUT] = {{"router_input", call->router_input, tokens, hidden,
                           call->router_input_stride, 2},
                          from_input && call->router_input &&
                              (!params->rms_norm || params->router_norm)},
        [SCORES] = {{"scores", call->scores, tokens, moe->routing.experts, 0, 4},
                    params->start == MIRCUDA_MOE_FROM_SCORES},
        [GATE_SCORES] = {{"shared_gate_scores", call->shared_gate_scores, tokens, 1, 0, 4},
                         params->shared_gate && !from_input},
        [PADDING] = {{"padding", call->padding, tokens, 1, 0, 1}, call->padding && !from_ids},
        [NORM_WEIGHT] = {{"norm_weight", call->norm_weight, 1, hidden, 0, 2}, params->rms_norm},
        [RESIDUAL] = {{"residual", call->residual, tokens, hidden, call->residual_stride, 2},
                      params->residual},
    };
    for (enum array i = 0; i < ARRAYS; i++) {
        is[i] = arrays[i].rows;
        TRY(mc_check_optional(&is[i], arrays[i].expected));
    }
    TRY(mc_check_scratch(&is[SCRATCH], call->scratch, call->scratch_bytes, scratch_bytes));
    TRY(mc_require_vector_rows(&is[INPUT]));
    TRY(mc_require_norm_weight_aligned(call->norm_weight));
    // The last kernel writes the output, and does not read the input.
    struct mc_rows apart[ARRAYS];
    for (enum array i = 0; i < ARRAYS; i++)
        apart[i] = i == RESIDUAL || i == INPUT ? mc_unless_in_place(is[i], &is[OUTPUT]) : is[i];
    return mc_require_all_apart(apart, INPUT, ARRAYS);
}

static mircuda_status check_banks(const mircuda_moe *moe, const struct mircuda_moe_call *call)
{
    const struct mc_expert_gemms *gemms = &moe->gemms;
    for (int down = 0; down < 2; down++) {
        const mircuda_status status =
            mc_require_bank(down ? call->down : call->up, gemms->device,
                            down ? &gemms->down : &gemms->up, gemms->experts);
        if (status)
            return mc_prefix_error("%s", down ? "down" : "up"), status;
    }
    const int first = call->up->first_expert, last_first = gemms->all_experts - gemms->experts;
    REQUIRE(first <= last_first, "up: expected a first_expert of at most %d, got %d", last_first,
            first);
    REQUIRE(call->down->first_expert == first, "down: expected the first_expert of up, %d, got %d",
            first, call->down->first_expert);
    return MIRCUDA_OK;
}

static mircuda_status check_dense(const mircuda_moe *moe, const struct mircuda_moe_call *call,
                                  const struct buffers *buffers,
                                  struct mircuda_linear_call dense[MC_DENSE_PARTS])
{
    static const char *const names[MC_DENSE_PARTS] = {"router", "shared_up", "shared_down"};
    const int64_t shared_stride = mc_padded_width(outputs_of(moe->linears[MC_SHARED_UP]));
    REQUIRE(moe->params.router_norm || !call->router_norm_weight,
            "router_norm_weight: expected NULL, as the layer was prepared without it");
    const bool own_input = call->router_input;
    dense[MC_ROUTER] =
        *mircuda_linear_call(.weights = call->router,
                             .input = own_input ? call->router_input : call->input,
                             .input_stride =
                                 own_input ? call->router_input_stride : call->input_stride,
                             .output = buffers->scores,
                             .norm_weight = moe->params.router_norm ? call->router_norm_weight
                                                                    : call->norm_weight);
    dense[MC_SHARED_UP] =
        *mircuda_linear_call(.weights = call->shared_up, .input = call->input,
                             .input_stride = call->input_stride, .output = buffers->shared_hidden,
                             .output_stride = shared_stride, .norm_weight = call->norm_weight);
    dense[MC_SHARED_DOWN] =
        *mircuda_linear_call(.weights = call->shared_down, .input = buffers->shared_hidden,
                             .input_stride = shared_stride, .output = buffers->shared_output,
                             .output_stride = mc_padded_width(moe->gemms.up.inputs));
    for (int i = 0; i < MC_DENSE_PARTS; i++) {
        dense[i].tokens = call->tokens;
        dense[i].scratch = buffers->rest;
        dense[i].scratch_bytes = buffers->rest_bytes;
        dense[i].stream = call->stream;
        REQUIRE(moe->linears[i] || !dense[i].weights,
                "%s: expected NULL, as the layer was prepared without it", names[i]);
        const mircuda_status status =
            moe->linears[i] ? mc_linear_check(moe->linears[i], &dense[i]) : MIRCUDA_OK;
        if (status)
            return mc_prefix_error("%s", names[i]), status;
    }
    return MIRCUDA_OK;
}

static void complete_route(const mircuda_moe *moe, const struct mircuda_moe_call *call,
                           const struct buffers *buffers, struct route *route)
{
    route->scores = moe->linears[MC_ROUTER] ? buffers->scores : call->scores;
    route->score_stride =
        moe->linears[MC_ROUTER] ? outputs_of(moe->linears[MC_ROUTER]) : moe->routing.experts;
    route->padding = call->padding;
    route->ids = call->ids ? call->ids : buffers->ids;
    route->weights = call->weights ? call->weights : buffers->weights;
    route->tokens = (int)call->tokens;
    route->first_expert = call->up->first_expert;
    route->experts = moe->gemms.experts;
}

mircuda_status mircuda_moe_run(const mircuda_moe *moe, const struct mircuda_moe_call *call)
{
    REQUIRE_GIVEN(moe);
    struct mircuda_moe_call given;
    TRY(READ_PARAMS(given, call));
    if (given.tokens == 0)
        return MIRCUDA_OK;
    TRY(mc_check_tokens(given.tokens, moe->params.max_tokens));
    TRY(check_banks(moe, &given));
    struct buffers buffers;
    struct mc_rows is[ARRAYS];
    TRY(check_arrays(moe, &given, lay_out(moe, given.tokens, given.scratch, &buffers), is));
    struct mircuda_linear_call dense[MC_DENSE_PARTS];
    TRY(check_dense(moe, &given, &buffers, dense));
    struct mc_expert_call mixed = {.up = given.up,
                                   .down = given.down,
                                   .input = given.input,
                                   .input_stride = is[INPUT].stride,
                                   .norm_weight = given.norm_weight,
                                   .to = {.output = given.output,
                                          .output_stride = is[OUTPUT].stride,
                                          .width = moe->gemms.up.inputs},
                                   .scratch = buffers.rest,
                                   .stream = given.stream};
    TRY(mc_route_of(&moe->routing, given.choice_bias, given.expert_scale, &mixed.route));
    complete_route(moe, &given, &buffers, &mixed.route);

    const bool first_rank = given.up->first_expert == 0 && given.down->first_input == 0;
    const bool adds_shared =
        given.shared_down && (first_rank || given.shared_down->layout.column_shard);
    if (first_rank) {
        mixed.to.residual = given.residual;
        mixed.to.residual_stride = is[RESIDUAL].data ? is[RESIDUAL].stride : 0;
    }
    if (moe->params.shared_gate) {
        mixed.to.gate_scores =
            given.router ? buffers.scores + moe->routing.experts : given.shared_gate_scores;
        mixed.to.gate_stride = given.router ? mixed.route.score_stride : 1;
    }
    if (given.router)
        TRY(mircuda_linear_run(moe->linears[MC_ROUTER], &dense[MC_ROUTER]));
    if (adds_shared && moe->shares_kernels && given.tokens <= moe->gemms.direct_tokens) {
        mixed.shared_up = given.shared_up;
        mixed.shared_down = given.shared_down;
        mixed.shared_hidden = buffers.shared_hidden;
    } else if (adds_shared) {
        TRY(mircuda_linear_run(moe->linears[MC_SHARED_UP], &dense[MC_SHARED_UP]));
        TRY(mircuda_linear_run(moe->linears[MC_SHARED_DOWN], &dense[MC_SHARED_DOWN]));
        mixed.to.shared = buffers.shared_output;
        mixed.to.shared_stride = dense[MC_SHARED_DOWN].output_stride;
    }
    return mc_expert_gemms_run(&moe->gemms, &mixed);
}
