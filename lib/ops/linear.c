#include "ops/linear.h"

#include <math.h>
#include <stdlib.h>

#include "ops/rows.h"
#include "runtime/numbers.h"

enum { DEFAULT_MAX_TOKENS = 8192, MOST_TOKENS = 1 << 30, SCRATCH_ALIGNMENT = 256 };

_Static_assert((int)ACTIVATION_SILU == MIRCUDA_ACTIVATION_SILU &&
                   (int)ACTIVATION_GELU_TANH == MIRCUDA_ACTIVATION_GELU_TANH &&
                   (int)TYPE_BF16 == MIRCUDA_BF16 && (int)TYPE_F16 == MIRCUDA_F16 &&
                   (int)TYPE_F32 == MIRCUDA_F32,
               "kernels take these public values as they are");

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
    REQUIRE(params->max_tokens >= 0 && params->max_tokens <= MOST_TOKENS,
            "max_tokens: expected 0 to %d, got %" PRId64, MOST_TOKENS, params->max_tokens);
    if (!params->max_tokens)
        params->max_tokens = DEFAULT_MAX_TOKENS;

    if (layout->gated)
        REQUIRE(params->activation == MIRCUDA_ACTIVATION_SILU ||
                    params->activation == MIRCUDA_ACTIVATION_GELU_TANH,
                "activation: expected SILU or GELU_TANH for gated weights, got %d",
                params->activation);
    else
        REQUIRE(!params->activation, "activation: expected none, as the weights are not gated");
    REQUIRE(!layout->column_shard || !(layout->gated || params->rms_norm),
            "%s needs whole rows, and the weights are a column shard",
            layout->gated ? "activation" : "rms_norm");
    REQUIRE(isfinite(params->norm_epsilon) && params->norm_epsilon >= 0,
            "norm_epsilon: expected a finite number of at least 0, got %g", params->norm_epsilon);
    return MIRCUDA_OK;
}

// A gate that cannot share its up's records goes to scratch first, in f32.
static bool stores_gate(const mircuda_layout *layout)
{
    return layout->gated && layout->part_count == 2;
}

static struct mc_problem problem_of(const mircuda_linear *linear, int index)
{
    const struct mircuda_linear_params *params = &linear->params;
    const mircuda_layout *layout = &linear->layout;
    const struct mc_part *part = &layout->parts[index];
    struct mc_problem problem = {
        .format = part->format,
        .steps = part->steps,
        .rows = part->rows,
        .input_type = params->input_dtype,
        .output_type = MIRCUDA_F32,
        .norm = params->rms_norm,
        .gather =
            part->columns_at || part->lead % 8 || layout->inputs % 8 || params->unaligned_input,
        .precise = params->output_dtype == MIRCUDA_F32,
        .invariant = params->batch_invariant,
    };
    if (stores_gate(layout) && index == 0)
        return problem;
    problem.output_type = params->output_dtype;
    problem.gating = stores_gate(layout) ? GATING_STORED
                     : layout->gated     ? GATING_PAIRED
                                         : GATING_NONE;
    problem.activation = params->activation;
    problem.residual = params->residual;
    return problem;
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
    return stores_gate(layout) ? round_up(tokens * layout->parts[0].rows * 4, SCRATCH_ALIGNMENT)
                               : 0;
}

// The gates, then the staged input, which the parts use in turn.
size_t mircuda_linear_scratch_bytes(const mircuda_linear *linear, int64_t tokens)
{
    if (!linear || tokens <= 0)
        return 0;
    tokens = MIN(tokens, linear->params.max_tokens);
    size_t staged = 0;
    for (int i = 0; i < linear->layout.part_count; i++) {
        const size_t bytes =
            mc_staged_bytes(&linear->gemms[i].problem, linear->device->features, tokens);
        staged = MAX(staged, bytes);
    }
    return gate_bytes(&linear->layout, tokens) + staged;
}

struct operands {
    struct mc_rows input, output, residual, norm_weight, scratch;
};

static mircuda_status check_optional(struct mc_rows *rows, bool prepared)
{
    REQUIRE(prepared || !rows->data, "%s: expected NULL, as the layer was prepared without it",
            rows->name);
    return prepared ? mc_check_rows(rows) : MIRCUDA_OK;
}

static mircuda_status check_overlaps(const struct operands *is)
{
    const struct mc_rows *read[] = {&is->input, &is->norm_weight, &is->residual};
    const bool in_place =
        is->residual.data == is->output.data && is->residual.stride == is->output.stride;
    for (size_t i = 0; i < COUNT_OF(read) - in_place; i++) {
        TRY(mc_require_apart(&is->output, read[i]));
        TRY(mc_require_apart(&is->scratch, read[i]));
    }
    return mc_require_apart(&is->scratch, &is->output);
}

static mircuda_status check_call(const mircuda_linear *linear,
                                 const struct mircuda_linear_call *call, struct operands *is)
{
    const struct mircuda_linear_params *params = &linear->params;
    TRY(mc_require_weights(call->weights, linear->device, &linear->layout));
    const int64_t tokens = call->tokens;
    REQUIRE(tokens > 0 && tokens <= params->max_tokens,
            "tokens: expected 0 to max_tokens, %" PRId64 ", got %" PRId64, params->max_tokens,
            tokens);
    const int64_t inputs = linear->layout.inputs, outputs = mircuda_layout_outputs(&linear->layout);
    const int in_bytes = type_bits(params->input_dtype) / 8;
    const int out_bytes = type_bits(params->output_dtype) / 8;
    const int64_t scratch = (int64_t)mircuda_linear_scratch_bytes(linear, tokens);
    *is = (struct operands){
        {"input", call->input, tokens, inputs, call->input_stride, in_bytes},
        {"output", call->output, tokens, outputs, call->output_stride, out_bytes},
        {"residual", call->residual, tokens, outputs, call->residual_stride, out_bytes},
        {"norm_weight", call->norm_weight, 1, inputs, 0, in_bytes},
        {"scratch", scratch ? call->scratch : NULL, 1, scratch / SCRATCH_ALIGNMENT, 0,
         SCRATCH_ALIGNMENT},
    };
    TRY(mc_check_rows(&is->input));
    TRY(mc_check_rows(&is->output));
    TRY(check_optional(&is->residual, params->residual));
    TRY(check_optional(&is->norm_weight, params->rms_norm));
    REQUIRE(call->scratch_bytes >= (size_t)scratch,
            "scratch_bytes: expected at least %" PRId64 ", got %zu", scratch, call->scratch_bytes);
    TRY(check_optional(&is->scratch, scratch));

    REQUIRE(params->unaligned_input || inputs % 8 || mc_rows_aligned(&is->input, 16),
            "input: expected rows aligned to 16 bytes, got %p and a stride of %" PRId64
            "; prepare with unaligned_input to allow that",
            call->input, is->input.stride);
    REQUIRE(is_aligned(call->norm_weight, 16),
            "norm_weight: expected alignment to 16 bytes, got %p", call->norm_weight);
    return check_overlaps(is);
}

static struct mc_rows from_column(struct mc_rows rows, int64_t column)
{
    if (rows.data)
        rows.data = (const char *)rows.data + column * rows.element_bytes;
    return rows;
}

static struct gemm_output output_of(const mircuda_linear *linear, int index,
                                    const mircuda_weights *weights, const struct operands *is)
{
    const mircuda_layout *layout = &linear->layout;
    const struct mc_part *part = &layout->parts[index];
    const int64_t first = layout->gated ? 0 : part->first_row;
    struct mc_rows output = from_column(is->output, first);
    struct mc_rows residual = from_column(is->residual, first);
    if (stores_gate(layout) && index == 0)
        output =
            (struct mc_rows){"gates", is->scratch.data, output.count, part->rows, part->rows, 4};
    const int64_t pair_bytes = 2 * output.element_bytes;
    if (!linear->gemms[index].problem.residual || !weights->adds_residual)
        residual = (struct mc_rows){0};
    return (struct gemm_output){
        .data = (void *)output.data,
        .stride = output.stride,
        .residual = residual.data,
        .residual_stride = residual.stride,
        .gates = is->scratch.data,
        .row_scales = mc_weights_array(weights, part->row_scales_at),
        .biases = mc_weights_array(weights, part->biases_at),
        .rows = part->rows,
        .in_pairs = mc_rows_aligned(&output, pair_bytes) && mc_rows_aligned(&residual, pair_bytes),
    };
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
        const struct mc_part *part = &layout->parts[i];
        const struct mc_gemm_call product = {
            .records = weights->memory + part->records_at,
            .tokens = (int)given.tokens,
            .input = {given.input, is.input.stride, mc_weights_array(weights, part->columns_at),
                      given.norm_weight, layout->inputs, part->lead, linear->params.norm_epsilon},
            .output = output_of(linear, i, weights, &is),
            .scratch =
                is.scratch.data ? (char *)given.scratch + gate_bytes(layout, given.tokens) : NULL,
            .stream = given.stream,
        };
        TRY(mc_gemm_run(&linear->gemms[i], linear->device, &product));
    }
    return MIRCUDA_OK;
}
