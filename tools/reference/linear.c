// The linear layer with its fusions, and the error that each of its roundings may add.
#include <math.h>
#include <stdlib.h>
#include <sys/param.h>

#include "reference/reference.h"

// No activation of a gate is steeper anywhere.
static const double steepest_activation = 1.13;

struct problem {
    const struct mircuda_weights_params *source;
    const struct mircuda_linear_params *options;
    const struct mircuda_linear_call *call;
    int64_t inputs, outputs;
    double *tokens; // [call->tokens][inputs], normalized if the layer does that
    double *errors; // what each of them allows, or NULL
};

// From the layer's first input on.
struct row {
    const double *weights, *sizes;
    double bias, peak;
    bool fp8;
};

static int64_t row_step(const struct mircuda_matrix *matrix)
{
    return MAX(matrix->row_step, 1);
}

static int64_t row_count(const struct mircuda_matrix *matrix)
{
    return matrix->row_count ? matrix->row_count
                             : howmany(matrix->outputs - matrix->first_row, row_step(matrix));
}

int64_t reference_inputs(const struct mircuda_weights_params *source)
{
    return source->input_count ? source->input_count
                               : source->matrices[0]->inputs - source->first_input;
}

int64_t reference_outputs(const struct mircuda_weights_params *source)
{
    int64_t rows = 0;
    for (int i = 0; i < MIRCUDA_MAX_JOINED && source->matrices[i]; i++)
        rows += row_count(source->matrices[i]);
    return source->gated ? rows / 2 : rows;
}

const struct mircuda_matrix *reference_find_row(const struct mircuda_weights_params *source,
                                                int64_t *row)
{
    for (int i = 0; i < MIRCUDA_MAX_JOINED && source->matrices[i] && *row >= 0; i++) {
        const struct mircuda_matrix *matrix = source->matrices[i];
        if (*row < row_count(matrix)) {
            *row = matrix->first_row + *row * row_step(matrix);
            return matrix;
        }
        *row -= row_count(matrix);
    }
    return NULL;
}

static double activate_gate(mircuda_activation activation, double gate)
{
    if (activation == MIRCUDA_ACTIVATION_CLAMPED_SWIGLU)
        return gate / (1 + exp(-1.702 * gate));
    if (activation == MIRCUDA_ACTIVATION_SILU || activation == MIRCUDA_ACTIVATION_CLAMPED_SILU)
        return gate / (1 + exp(-gate));
    return 0.5 * gate * (1 + tanh(sqrt(2 / M_PI) * (gate + 0.044715 * gate * gate * gate)));
}

// How far a rounding may move a number: by a share of it, and by a share of its row's peak.
struct rounding {
    double of_value, of_peak;
};

// What 8-bit operands cost. E4M3 has three mantissa bits, and subnormals 2^-9 apart. A token's
// scale is at most twice its peak over 448, and a row's peak becomes at least 384 in E4M3 and 120
// in int8, after up to three roundings to 16 bits.
static double byte_rounding(const struct problem *problem, const double *x, const struct row *row,
                            bool int8)
{
    const struct rounding input =
        int8 ? (struct rounding){0x1p-21, 0.5 / 127} : (struct rounding){0x1p-4, 0x1p-9 / 448};
    const bool by_token = problem->options->activations >= MIRCUDA_ACTIVATIONS_FP8;
    const struct rounding weight = !by_token ? (struct rounding){0}
                                   : int8    ? (struct rounding){0x1p-7, 0.5 / 120}
                                             : (struct rounding){0x1p-4 + 0x1p-6, 0x1p-10 / 384};
    double largest = 0, products = 0, inputs = 0, sizes = 0;
    for (int64_t k = 0; k < problem->inputs; k++) {
        largest = MAX(largest, fabs(x[k]));
        products += fabs(x[k]) * row->sizes[k];
        inputs += fabs(x[k]);
        sizes += row->sizes[k];
    }
    const double input_step = input.of_peak * largest, weight_step = weight.of_peak * row->peak;
    const double rounded = (1 + input.of_value) * (1 + weight.of_value) * products +
                           (1 + input.of_value) * weight_step * inputs +
                           (1 + weight.of_value) * input_step * sizes +
                           input_step * weight_step * problem->inputs;
    // Tensor cores keep 14 bits of a sum of FP8 products, to which they add 32 at a time.
    const double summing = by_token && !int8 ? howmany(problem->inputs, 32) * 0x1p-13 : 0;
    return rounded * (1 + summing) - products;
}

// FP8 weights that cannot have int8 activations may have FP8 ones.
static double activations_rounding(const struct problem *problem, const double *x,
                                   const struct row *row)
{
    const mircuda_activations asked = problem->options->activations;
    if (asked <= MIRCUDA_ACTIVATIONS_16_BITS)
        return 0;
    const bool int8 = asked == MIRCUDA_ACTIVATIONS_INT8;
    return fmax(byte_rounding(problem, x, row, int8),
                int8 && row->fp8 ? byte_rounding(problem, x, row, false) : 0);
}

// The worst case, in which all inputs err in one direction, would admit any output. They err
// independently, and each far less than it may, so their effects add in squares.
static double carried_error(const struct problem *problem, const double *errors,
                            const double *weights)
{
    double squares = 0;
#pragma omp simd reduction(+ : squares)
    for (int64_t k = 0; k < problem->inputs; k++)
        squares += errors[k] * weights[k] * errors[k] * weights[k];
    return 3 * sqrt(squares);
}

static void load_token(const struct problem *problem, int64_t token)
{
    const struct mircuda_linear_call *call = problem->call;
    const mircuda_dtype dtype = problem->options->input_dtype;
    const int64_t inputs = problem->inputs;
    const int64_t stride = call->input_stride ? call->input_stride : inputs;
    double *x = problem->tokens + token * inputs, squares = 0;
    for (int64_t k = 0; k < inputs; k++) {
        x[k] = element_load(call->input, dtype, token * stride + k);
        squares += x[k] * x[k];
    }
    if (!problem->options->rms_norm)
        return;
    const double rms = sqrt(squares / inputs + problem->options->norm_epsilon);
    for (int64_t k = 0; k < inputs; k++)
        x[k] *= (problem->options->norm_adds_one + element_load(call->norm_weight, dtype, k)) / rms;
}

static struct reference_value dot(const struct problem *problem, const double *x,
                                  const struct row *row)
{
    const double *weights = row->weights, *sizes = row->sizes;
    double sum = row->bias, products = fabs(sum), summands = products;
#pragma omp simd reduction(+ : sum, products, summands)
    for (int64_t k = 0; k < problem->inputs; k++) {
        sum += x[k] * weights[k];
        products += fabs(x[k] * weights[k]);
        summands += fabs(x[k]) * sizes[k];
    }
    // Every term of the sum, bias and residual among them, may cost one f32 step.
    const double summing = (problem->inputs + 2) * 0x1p-23 * summands;
    const mircuda_dtype dtype = problem->options->input_dtype;
    const double half_step = element_precision(dtype) * products;
    const double rounded_weights = dtype == MIRCUDA_F32 ? 0 : half_step;
    // The norm has a sum of its own, and rounds each input.
    const double norm = problem->options->rms_norm ? summing + 2 * half_step : 0;
    const double quantized = activations_rounding(problem, x, row);
    return (struct reference_value){sum, summing + rounded_weights + norm + quantized};
}

// One row of the joined matrices times every token.
static void project(const struct problem *problem, int64_t row, double *workspace,
                    struct reference_value *values)
{
    const struct mircuda_matrix *matrix = reference_find_row(problem->source, &row);
    double *weights = workspace, *sizes = workspace + matrix->inputs;
    reference_decode_row(matrix, row, weights, sizes);
    const int64_t first = problem->source->first_input;
    const double bias =
        matrix->bias.data && !first ? element_load(matrix->bias.data, matrix->bias.dtype, row) : 0;
    const bool by_token = problem->options->activations >= MIRCUDA_ACTIVATIONS_FP8;
    const struct row decoded = {weights + first, sizes + first, bias,
                                by_token ? reference_row_peak(matrix, row) : 0,
                                is_fp8(matrix->format)};
    for (int64_t token = 0; token < problem->call->tokens; token++) {
        const int64_t at = token * problem->inputs;
        values[token] = dot(problem, problem->tokens + at, &decoded);
        if (problem->errors)
            values[token].allowed += carried_error(problem, problem->errors + at, weights + first);
    }
}

// Gate and up may each be rounded to the input's type first, and the activation is taken in f32.
static struct reference_value activate(const struct mircuda_linear_params *options,
                                       struct reference_value gate, struct reference_value up)
{
    gate.allowed += 2 * element_rounding(options->input_dtype, gate.exact);
    up.allowed += 2 * element_rounding(options->input_dtype, up.exact);
    if (options->activation == MIRCUDA_ACTIVATION_RELU_SQUARED) {
        const double exact = pow(fmax(gate.exact, 0), 2);
        return (struct reference_value){exact, pow(fmax(gate.exact + gate.allowed, 0), 2) - exact};
    }
    if (is_clamped(options->activation)) {
        const double limit = options->activation_limit;
        gate.exact = fmin(gate.exact, limit);
        up.exact = fmax(fmin(up.exact, limit), -limit);
    }
    if (options->activation == MIRCUDA_ACTIVATION_CLAMPED_SWIGLU) {
        up.exact += 1;
        up.allowed += 0x1p-23 * fabs(up.exact);
    }
    const double active = activate_gate(options->activation, gate.exact);
    const double active_error = steepest_activation * gate.allowed + 0x1p-20 * fabs(gate.exact);
    return (struct reference_value){active * up.exact,
                                    active_error * (fabs(up.exact) + up.allowed) +
                                        fabs(active) * up.allowed};
}

static struct reference_value finish(const struct problem *problem, int64_t token, int64_t output,
                                     struct reference_value value)
{
    const struct mircuda_linear_params *options = problem->options;
    const struct mircuda_linear_call *call = problem->call;
    const mircuda_dtype dtype =
        options->output_dtype ? options->output_dtype : options->input_dtype;
    if (options->residual && !problem->source->first_input) {
        const int64_t stride = call->residual_stride ? call->residual_stride : problem->outputs;
        const double residual = element_load(call->residual, dtype, token * stride + output);
        value.exact += residual;
        value.allowed += (problem->inputs + 2) * 0x1p-23 * fabs(residual);
    }
    value.allowed += element_rounding(dtype, fabs(value.exact) + value.allowed);
    return value;
}

// Frees the problem's tokens.
static struct reference_value *solve(const struct problem *problem, const int64_t *outputs,
                                     int64_t count)
{
    const struct mircuda_weights_params *source = problem->source;
    const struct mircuda_linear_params *options = problem->options;
    const int64_t tokens = problem->call->tokens;
    struct reference_value *values = allocate(tokens * count, sizeof *values);
#pragma omp parallel if (count * problem->inputs > 1 << 18)
    {
        double *workspace = allocate(2 * source->matrices[0]->inputs, sizeof *workspace);
        struct reference_value *sums = allocate(2 * tokens, sizeof *sums), *ups = sums + tokens;
#pragma omp for schedule(dynamic, 16)
        for (int64_t i = 0; i < count; i++) {
            const int64_t output = outputs ? outputs[i] : i;
            project(problem, output, workspace, sums);
            if (source->gated)
                project(problem, problem->outputs + output, workspace, ups);
            for (int64_t t = 0; t < tokens; t++)
                values[t * count + i] =
                    finish(problem, t, output,
                           options->activation ? activate(options, sums[t], ups[t]) : sums[t]);
        }
        free(workspace);
        free(sums);
    }
    free(problem->tokens);
    return values;
}

struct reference_value *reference_linear(const struct mircuda_weights_params *source,
                                         const struct mircuda_linear_params *options,
                                         const struct mircuda_linear_call *call,
                                         const int64_t *outputs, int64_t count)
{
    struct problem problem = {source, options, call, reference_inputs(source),
                              reference_outputs(source)};
    problem.tokens = allocate(call->tokens * problem.inputs, sizeof(double));
    for (int64_t token = 0; token < call->tokens; token++)
        load_token(&problem, token);
    return solve(&problem, outputs, count);
}

struct reference_value *reference_product(const struct mircuda_weights_params *source,
                                          const struct mircuda_linear_params *options,
                                          const struct reference_value *inputs, int64_t tokens)
{
    struct problem problem = {source, options, mircuda_linear_call(.tokens = tokens),
                              reference_inputs(source), reference_outputs(source)};
    const int64_t count = tokens * problem.inputs;
    problem.tokens = allocate(2 * count, sizeof(double));
    problem.errors = problem.tokens + count;
    for (int64_t i = 0; i < count; i++) {
        problem.tokens[i] = inputs[i].exact;
        problem.errors[i] = inputs[i].allowed;
    }
    return solve(&problem, NULL, problem.outputs);
}
