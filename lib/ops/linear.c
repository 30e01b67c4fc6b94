#include "ops/linear.h"

#include <stdlib.h>

#include "ops/checks.h"
#include "runtime/numbers.h"

static mircuda_status check_params(struct mircuda_linear_params *params)
{
    const mircuda_layout *layout = params->layout;
    REQUIRE_GIVEN(layout);
    TRY(mc_require_float_type("input_dtype", params->input_dtype));
    if (!params->output_dtype)
        params->output_dtype = params->input_dtype;
    REQUIRE(params->output_dtype == params->input_dtype || params->output_dtype == MIRCUDA_F32,
            "output_dtype: expected %s or F32, got %s", mircuda_dtype_name(params->input_dtype),
            mircuda_dtype_name(params->output_dtype));
    TRY(mc_check_max_tokens(&params->max_tokens, 1));
    TRY(mc_check_activation(layout, params->activation, params->activation_limit));
    TRY(mc_check_activations(params->activations));
    REQUIRE(!layout->column_shard || !params->rms_norm,
            "rms_norm needs whole rows, and the weights are a column shard");
    return mc_check_norm(params->rms_norm, params->norm_adds_one, params->norm_epsilon);
}

static struct mc_problem problem_of(const mircuda_linear *linear, int part)
{
    const struct mircuda_linear_params *params = &linear->params;
    return mc_problem_of_part(linear->device, &linear->layout, part,
                              (struct mc_problem){
                                  .input_type = params->input_dtype,
                                  .output_type = params->output_dtype,
                                  .activation = params->activation,
                                  .residual = params->residual,
                                  .norm = params->rms_norm,
                                  .norm_adds_one = params->norm_adds_one,
                                  .gather = params->unaligned_input,
                                  .precise = params->output_dtype == MIRCUDA_F32,
                                  .invariant = params->batch_invariant,
                              },
                              params->activations);
}

mircuda_status mircuda_linear_create(mircuda_device *device,
                                     const struct mircuda_linear_params *params,
                                     mircuda_linear **linear)
{
    REQUIRE_GIVEN(linear);
    *linear = NULL;
    REQUIRE_GIVEN(device);
    struct mircuda_linear_params options;
    TRY(READ_PARAMS(options, params));
    TRY(check_params(&options));
    mircuda_linear *made = malloc(sizeof *made);
    if (!made)
        return OUT_OF_MEMORY;
    *made = (mircuda_linear){mc_device_retain(device), options, *options.layout};
    made->params.layout = &made->layout;
    mircuda_status status = MIRCUDA_OK;
    for (int i = 0; i < made->layout.part_count && !status; i++) {
        made->gemms[i].problem = problem_of(made, i);
        status = mc_gemm_prepare(&made->gemms[i], device, (int)options.max_tokens);
    }
    if (status)
        mircuda_linear_destroy(made);
    else
        *linear = made;
    return status;
}

void mircuda_linear_destroy(mircuda_linear *linear)
{
    if (!linear)
        return;
    for (int i = 0; i < linear->layout.part_count; i++)
        mc_gemm_free(&linear->gemms[i]);
    mircuda_device_close(linear->device);
    free(linear);
}

static size_t gate_bytes(const mircuda_layout *layout, int64_t tokens)
{
    return mc_stores_gate(layout)
               ? round_up(tokens * layout->parts[0].rows * 4, MC_SCRATCH_ALIGNMENT)
               : 0;
}

// The gates, then room for the input pass, which the parts use in turn.
size_t mircuda_linear_scratch_bytes(const mircuda_linear *linear, int64_t tokens)
{
    if (!linear || tokens <= 0)
        return 0;
    tokens = MIN(tokens, linear->params.max_tokens);
    size_t staged = 0;
    for (int i = 0; i < linear->layout.part_count; i++) {
        const size_t bytes = mc_gemm_scratch_bytes(&linear->gemms[i], tokens);
        staged = MAX(staged, bytes);
    }
    return gate_bytes(&linear->layout, tokens) + staged;
}

struct operands {
    struct mc_rows input, output, residual, norm_weight, scratch;
};

static mircuda_status check_call(const mircuda_linear *linear,
                                 const struct mircuda_linear_call *call, struct operands *is)
{
    const struct mircuda_linear_params *params = &linear->params;
    TRY(mc_require_weights(call->weights, linear->device, &linear->layout));
    REQUIRE(!call->prefetch || call->prefetch->device->context == linear->device->context,
            "prefetch: expected weights on GPU %d, got GPU %d", linear->device->info.ordinal,
            call->prefetch->device->info.ordinal);
    const int64_t tokens = call->tokens;
    TRY(mc_check_tokens(tokens, params->max_tokens));
    const int64_t inputs = linear->layout.inputs, outputs = mircuda_layout_outputs(&linear->layout);
    const int in_bytes = type_bits(params->input_dtype) / 8;
    const int out_bytes = type_bits(params->output_dtype) / 8;
    *is = (struct operands){
        {"input", call->input, tokens, inputs, call->input_stride, in_bytes},
        {"output", call->output, tokens, outputs, call->output_stride, out_bytes},
        {"residual", call->residual, tokens, outputs, call->residual_stride, out_bytes},
        {"norm_weight", call->norm_weight, 1, inputs, 0, in_bytes},
    };
    TRY(mc_check_rows(&is->input));
    TRY(mc_check_rows(&is->output));
    TRY(mc_check_optional(&is->residual, params->residual));
    TRY(mc_check_optional(&is->norm_weight, params->rms_norm));
    TRY(mc_check_scratch(&is->scratch, call->scratch, call->scratch_bytes,
                         mircuda_linear_scratch_bytes(linear, tokens)));

    if (!params->unaligned_input && mc_require_vector_rows(&is->input))
        return FAIL(MIRCUDA_ERROR_ARGUMENT, "%s; prepare with unaligned_input to allow that",
                    mircuda_last_error());
    TRY(mc_require_norm_weight_aligned(call->norm_weight));
    const struct mc_rows all[] = {is->output, is->scratch, is->input, is->norm_weight,
                                  mc_unless_in_place(is->residual, &is->output)};
    return mc_require_all_apart(all, 2, COUNT_OF(all));
}

static struct mc_rows from_column(struct mc_rows rows, int64_t column)
{
    if (rows.data)
        rows.data = (const char *)rows.data + column * rows.element_bytes;
    return rows;
}

static void aim_output(struct gemm_output *to, const mircuda_linear *linear, int index,
                       const mircuda_weights *weights, const struct operands *is)
{
    const mircuda_layout *layout = &linear->layout;
    const struct mc_part *part = &layout->parts[index];
    const int64_t first = layout->gated ? 0 : part->first_row;
    struct mc_rows output = from_column(is->output, first);
    struct mc_rows residual = from_column(is->residual, first);
    if (mc_stores_gate(layout) && index == 0)
        output =
            (struct mc_rows){"gates", is->scratch.data, output.count, part->rows, part->rows, 4};
    if (!linear->gemms[index].problem.residual || !weights->adds_residual)
        residual = (struct mc_rows){0};
    const int64_t pair_bytes = 2 * output.element_bytes;
    to->data = (void *)output.data;
    to->stride = output.stride;
    to->residual = residual.data;
    to->residual_stride = residual.stride;
    to->other = (void *)is->scratch.data;
    to->in_pairs = mc_rows_aligned(&output, pair_bytes) && mc_rows_aligned(&residual, pair_bytes);
    to->activation_limit = linear->params.activation_limit;
}

// Data that both halves of L2 read is kept in both. The chunks are spread so that all blocks of the
// later call gain alike.
static struct gemm_prefetch spread_prefetch(const mircuda_device *device,
                                            const mircuda_weights *weights)
{
    const int64_t bytes = weights->layout.bytes;
    const int64_t chunks = MIN(bytes, device->info.l2_bytes / 2) / PREFETCH_CHUNK_BYTES;
    if (!chunks || !device->chaining)
        return (struct gemm_prefetch){0};
    return (struct gemm_prefetch){weights->memory, (int)chunks, (int)(bytes / chunks / 128 * 128)};
}

mircuda_status mc_linear_check(const mircuda_linear *linear, const struct mircuda_linear_call *call)
{
    struct operands is;
    return check_call(linear, call, &is);
}

mircuda_status mircuda_linear_run(const mircuda_linear *linear,
                                  const struct mircuda_linear_call *call)
{
    REQUIRE_GIVEN(linear);
    struct mircuda_linear_call given;
    TRY(READ_PARAMS(given, call));
    if (given.tokens == 0)
        return MIRCUDA_OK;
    struct operands is;
    TRY(check_call(linear, &given, &is));
    const mircuda_layout *layout = &linear->layout;
    const mircuda_weights *weights = given.weights;
    for (int i = 0; i < layout->part_count; i++) {
        struct mc_gemm_call product = {
            .args = mc_args_of_part(weights, i, given.input, is.input.stride),
            .tokens = (int)given.tokens,
            .scratch =
                is.scratch.data ? (char *)given.scratch + gate_bytes(layout, given.tokens) : NULL,
            .stream = given.stream,
        };
        product.args.input.norm_weight = given.norm_weight;
        product.args.input.norm_epsilon = linear->params.norm_epsilon;
        if (i == 0 && given.prefetch)
            product.args.prefetch = spread_prefetch(linear->device, given.prefetch);
        aim_output(&product.args.output, linear, i, weights, &is);
        TRY(mc_gemm_run(&linear->gemms[i], linear->device, &product));
    }
    return MIRCUDA_OK;
}
