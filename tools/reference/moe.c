#include "reference/moe.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

static int64_t range_count(struct reference_range range, int64_t all)
{
    return range.count ? range.count : all - range.first;
}

struct mircuda_weights_params reference_router_source(const struct reference_block *block)
{
    const struct mircuda_matrix *gate = &block->common.shared_gate;
    return *mircuda_weights_params(.matrices = {&block->common.router, gate->format ? gate : NULL});
}

static struct mircuda_matrix cut_rows(struct mircuda_matrix matrix, int64_t first, int64_t count)
{
    matrix.first_row += first * MAX(matrix.row_step, 1);
    matrix.row_count = count;
    return matrix;
}

// The slots of all tokens, each of which is a pair, and the experts that they may name.
struct slots {
    const struct mircuda_expert *experts; // by id
    int64_t first_id, id_count;
    struct reference_range width;
    const int32_t *ids; // by pair
    int64_t tokens, each;
    struct mircuda_linear_params options;
};

enum product { GATE_ALONE, UP_ALONE, ACTIVATED, DOWN };

static const struct mircuda_expert *expert_of(const struct slots *slots, int64_t pair)
{
    const int64_t id = slots->ids[pair];
    return id >= slots->first_id && id < slots->first_id + slots->id_count ? &slots->experts[id]
                                                                           : NULL;
}

static int64_t width_of(const struct slots *slots)
{
    return range_count(slots->width, slots->experts->down.inputs);
}

static struct reference_value *run_expert(const struct slots *slots,
                                          const struct mircuda_expert *expert, enum product product,
                                          const struct reference_value *inputs, int64_t count)
{
    const int64_t first = slots->width.first, width = width_of(slots);
    const struct mircuda_matrix gate = cut_rows(expert->gate, first, width);
    const struct mircuda_matrix up = cut_rows(expert->up, first, width);
    const struct mircuda_weights_params *source[] = {
        [GATE_ALONE] = mircuda_weights_params(.matrices = {&gate}),
        [UP_ALONE] = mircuda_weights_params(.matrices = {&up}),
        [ACTIVATED] = mircuda_weights_params(.matrices = {&gate, &up}, .gated = true),
        [DOWN] = mircuda_weights_params(.matrices = {&expert->down}, .first_input = first,
                                        .input_count = width),
    };
    if (!gate.format)
        source[ACTIVATED] = source[UP_ALONE];
    struct mircuda_linear_params options = slots->options;
    if (product != ACTIVATED)
        options.activation = MIRCUDA_ACTIVATION_NONE;
    return reference_product(source[product], &options, inputs, count);
}

// Turns a row for each pair into another, and frees the first. A skipped pair gets zeros. Pairs
// whose experts have the same tensors go together, because decoding takes most of the time.
static struct reference_value *multiply(const struct slots *slots, enum product product,
                                        struct reference_value *inputs)
{
    const int64_t pairs = slots->tokens * slots->each, hidden = slots->experts->down.outputs;
    const int64_t k = product == DOWN ? width_of(slots) : hidden;
    const int64_t n = product == DOWN ? hidden : width_of(slots);
    struct reference_value *outputs = allocate(pairs * n, sizeof *outputs);
    struct reference_value *gathered = allocate(pairs * k, sizeof *gathered);
    int64_t *members = allocate(pairs, sizeof *members);
    bool *done = allocate(pairs, sizeof *done);
    for (int64_t first = 0; first < pairs; first++) {
        const struct mircuda_expert *expert = expert_of(slots, first);
        if (!expert || done[first])
            continue;
        int64_t count = 0;
        for (int64_t pair = first; pair < pairs; pair++) {
            const struct mircuda_expert *other = expert_of(slots, pair);
            if (!other || other->down.codes.data != expert->down.codes.data)
                continue;
            memcpy(gathered + count * k, inputs + pair * k, k * sizeof *inputs);
            members[count++] = pair;
            done[pair] = true;
        }
        struct reference_value *rows = run_expert(slots, expert, product, gathered, count);
        for (int64_t i = 0; i < count; i++)
            memcpy(outputs + members[i] * n, rows + i * n, n * sizeof *rows);
        free(rows);
    }
    free(done);
    free(members);
    free(gathered);
    free(inputs);
    return outputs;
}

static struct reference_value times(struct reference_value a, struct reference_value b)
{
    return (struct reference_value){a.exact * b.exact, a.allowed * (fabs(b.exact) + b.allowed) +
                                                           fabs(a.exact) * b.allowed};
}

// Each token once for each of its slots. With weights it is multiplied, and may be rounded again.
static struct reference_value *spread(const struct slots *slots, const void *input,
                                      const struct reference_value *weights)
{
    const mircuda_dtype dtype = slots->options.input_dtype;
    const int64_t pairs = slots->tokens * slots->each, hidden = slots->experts->down.outputs;
    struct reference_value *rows = allocate(pairs * hidden, sizeof *rows);
    for (int64_t pair = 0; pair < pairs; pair++)
        for (int64_t k = 0; k < hidden; k++) {
            struct reference_value *x = &rows[pair * hidden + k];
            x->exact = element_load(input, dtype, pair / slots->each * hidden + k);
            if (weights) {
                *x = times(*x, weights[pair]);
                x->allowed += element_rounding(dtype, x->exact);
            }
        }
    return rows;
}

// Adds each pair's row, times its weight if there are any, to its token's sums. Frees the rows.
static void add_slots(const struct slots *slots, struct reference_value *rows,
                      const struct reference_value *weights, struct reference_value *sums)
{
    const int64_t hidden = slots->experts->down.outputs;
    for (int64_t pair = 0; pair < slots->tokens * slots->each; pair++)
        for (int64_t n = 0; expert_of(slots, pair) && n < hidden; n++) {
            struct reference_value term = rows[pair * hidden + n];
            // The row allows for half a step of its rounding. An inner value gets a whole one.
            term.allowed += element_rounding(slots->options.input_dtype, term.exact);
            if (weights)
                term = times(term, weights[pair]);
            struct reference_value *sum = &sums[pair / slots->each * hidden + n];
            sum->exact += term.exact;
            sum->allowed += term.allowed + (slots->each + 2) * 0x1p-23 * fabs(term.exact);
        }
    free(rows);
}

static void round_output(struct reference_value *values, mircuda_dtype dtype, int64_t count)
{
    for (int64_t i = 0; i < count; i++)
        values[i].allowed += element_rounding(dtype, fabs(values[i].exact) + values[i].allowed);
}

static struct slots routed_slots(const struct reference_block *block, const int32_t *ids,
                                 int64_t tokens, int64_t each, struct mircuda_linear_params options)
{
    return (struct slots){block->experts,
                          block->shard.experts.first,
                          range_count(block->shard.experts, block->common.routing.experts),
                          block->shard.width,
                          ids,
                          tokens,
                          each,
                          options};
}

struct reference_value *reference_experts(const struct reference_block *block,
                                          const struct mircuda_experts_params *options,
                                          const struct mircuda_experts_call *call, bool up_output)
{
    const mircuda_dtype dtype = options->dtype;
    const struct slots slots =
        routed_slots(block, call->ids, call->tokens, options->slots,
                     *mircuda_linear_params(.input_dtype = dtype, .activation = options->activation,
                                            .activation_limit = options->activation_limit));
    if (options->kind == MIRCUDA_EXPERTS_GATED)
        return multiply(&slots, ACTIVATED, spread(&slots, call->input, NULL));
    if (options->kind == MIRCUDA_EXPERTS_PAIR)
        return multiply(&slots, up_output ? UP_ALONE : GATE_ALONE,
                        spread(&slots, call->input, NULL));

    const int64_t pairs = call->tokens * options->slots;
    const int64_t count = call->tokens * block->experts->down.outputs;
    struct reference_value *weights = reference_values(call->weights, dtype, pairs);
    struct reference_value *inputs = reference_values(call->input, dtype, pairs * width_of(&slots));
    struct reference_value *sums = allocate(count, sizeof *sums);
    add_slots(&slots, multiply(&slots, DOWN, inputs), weights, sums);
    round_output(sums, dtype, count);
    free(weights);
    return sums;
}

static struct reference_value *project_scores(const struct reference_block *block,
                                              mircuda_dtype dtype,
                                              const struct mircuda_moe_call *call)
{
    const struct mircuda_weights_params source = reference_router_source(block);
    const struct mircuda_tensor *norm = &block->common.router_norm_weight;
    void *norm_weight =
        elements_convert(norm->data, norm->dtype, dtype, norm->data ? norm->shape[0] : 0);
    struct reference_value *scores = reference_linear(
        &source,
        mircuda_linear_params(.input_dtype = dtype, .output_dtype = MIRCUDA_F32,
                              .rms_norm = norm->data, .norm_epsilon = block->common.norm_epsilon),
        mircuda_linear_call(.tokens = call->tokens, .norm_weight = norm_weight,
                            .input = call->router_input ? call->router_input : call->input),
        NULL, reference_outputs(&source));
    free(norm_weight);
    return scores;
}

// `gates` receives each token's weight for the shared expert, if that has a gate.
static struct reference_route find_route(const struct reference_block *block,
                                         const struct mircuda_moe_params *options,
                                         const struct mircuda_moe_call *call,
                                         struct reference_value *gates)
{
    const struct mircuda_block *common = &block->common;
    const int64_t tokens = call->tokens, experts = common->routing.experts;
    const bool gated = common->shared_gate.format,
               projects = options->start == MIRCUDA_MOE_FROM_INPUT;
    for (int64_t token = 0; gated && !projects && token < tokens; token++)
        gates[token] = reference_sigmoid((struct reference_value){call->shared_gate_scores[token]});
    if (options->start == MIRCUDA_MOE_FROM_IDS) {
        const int64_t pairs = tokens * common->routing.top_k;
        return (struct reference_route){
            memcpy(allocate(pairs, sizeof *call->ids), call->ids, pairs * sizeof *call->ids),
            reference_values(call->weights, MIRCUDA_F32, pairs)};
    }
    const int64_t stride = experts + (gated && projects);
    struct reference_value *scores =
        projects ? project_scores(block, options->dtype, call)
                 : reference_values(call->scores, MIRCUDA_F32, tokens * experts);
    for (int64_t token = 0; gated && projects && token < tokens; token++)
        gates[token] = reference_sigmoid(scores[token * stride + experts]);
    const struct reference_route route = reference_select(
        mircuda_select_params(.weight_dtype = MIRCUDA_F32, .routing = &common->routing),
        mircuda_select_call(.tokens = tokens, .choice_bias = common->choice_bias.data,
                            .expert_scale = common->expert_scale.data, .ids = call->ids),
        scores, stride);
    free(scores);
    return route;
}

static void add_experts(const struct slots *slots, const void *input,
                        const struct reference_value *weights, bool on_input,
                        struct reference_value *sums)
{
    struct reference_value *rows =
        multiply(slots, ACTIVATED, spread(slots, input, on_input ? weights : NULL));
    add_slots(slots, multiply(slots, DOWN, rows), on_input ? NULL : weights, sums);
}

static struct reference_moe mix(const struct reference_block *block,
                                const struct mircuda_moe_params *options,
                                const struct mircuda_moe_call *call)
{
    const struct mircuda_block *common = &block->common;
    const struct reference_shard *shard = &block->shard;
    const int64_t tokens = call->tokens, count = tokens * block->experts->down.outputs;
    const struct mircuda_linear_params products = {.input_dtype = options->dtype,
                                                   .activation = common->activation,
                                                   .activation_limit = common->activation_limit,
                                                   .activations = options->activations};
    struct reference_value *gates = allocate(tokens, sizeof *gates);
    const struct reference_moe result = {find_route(block, options, call, gates),
                                         allocate(count, sizeof *result.output)};
    const struct slots routed =
        routed_slots(block, result.route.ids, tokens, common->routing.top_k, products);
    add_experts(&routed, call->input, result.route.weights, common->weight_on_input, result.output);

    const bool leads = !shard->experts.first && !shard->width.first;
    int32_t *zeros = allocate(tokens, sizeof *zeros);
    const struct slots shared = {&common->shared, 0,      1, shard->shared_width,
                                 zeros,           tokens, 1, products};
    if (common->shared.down.format && (leads || width_of(&shared) < common->shared.down.inputs))
        add_experts(&shared, call->input, common->shared_gate.format ? gates : NULL, false,
                    result.output);
    free(zeros);
    free(gates);

    for (int64_t i = 0; options->residual && leads && i < count; i++) {
        const double residual = element_load(call->residual, options->dtype, i);
        result.output[i].exact += residual;
        result.output[i].allowed += 0x1p-23 * fabs(residual);
    }
    round_output(result.output, options->dtype, count);
    return result;
}

struct reference_moe reference_moe(const struct reference_block *block,
                                   const struct mircuda_moe_params *options,
                                   const struct mircuda_moe_call *call)
{
    const struct mircuda_tensor *norm = &block->norm_weight;
    if (!norm->data)
        return mix(block, options, call);
    // In f32, as 1 + w is not rounded to the layer's type.
    const int64_t count = call->tokens * norm->shape[0];
    void *weight = elements_convert(norm->data, norm->dtype, options->dtype, norm->shape[0]);
    float *factors = elements_convert(weight, options->dtype, MIRCUDA_F32, norm->shape[0]);
    float *input = elements_convert(call->input, options->dtype, MIRCUDA_F32, count);
    for (int64_t k = 0; k < norm->shape[0]; k++)
        factors[k] += (float)options->norm_adds_one;
    struct reference_value *values = reference_normalize(
        mircuda_normalize_params(.dtype = MIRCUDA_F32, .width = norm->shape[0],
                                 .epsilon = block->common.norm_epsilon, .multiplier = 1),
        mircuda_normalize_call(.tokens = call->tokens, .input = input, .scale = factors));
    free(input);
    free(factors);
    void *rounded = allocate(count, mircuda_dtype_size(options->dtype));
    for (int64_t i = 0; i < count; i++)
        element_store(rounded, options->dtype, i, values[i].exact);
    struct mircuda_moe_call normalized = *call;
    normalized.input = rounded;
    if (block->common.router_norm_weight.data && !call->router_input)
        normalized.router_input = call->input;
    const struct reference_moe result = mix(block, options, &normalized);
    free(rounded);
    free(values);
    free(weight);
    return result;
}

void reference_moe_free(struct reference_moe *result)
{
    reference_route_free(&result->route);
    free(result->output);
}

double reference_moe_l2_limit(const struct mircuda_moe_params *options,
                              const struct reference_value *values, int64_t tokens, int64_t hidden)
{
    return 2.5 * reference_l2_limit(mircuda_linear_params(.input_dtype = options->dtype,
                                                          .activations = options->activations),
                                    values, tokens, hidden);
}
