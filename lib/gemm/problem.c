#include "gemm/problem.h"

#include <math.h>

#include "runtime/numbers.h"

_Static_assert((int)ACTIVATION_SILU == MIRCUDA_ACTIVATION_SILU &&
                   (int)ACTIVATION_GELU_TANH == MIRCUDA_ACTIVATION_GELU_TANH &&
                   (int)ACTIVATION_CLAMPED_SWIGLU == MIRCUDA_ACTIVATION_CLAMPED_SWIGLU &&
                   (int)ACTIVATION_RELU_SQUARED == MIRCUDA_ACTIVATION_RELU_SQUARED &&
                   (int)TYPE_BF16 == MIRCUDA_BF16 && (int)TYPE_F16 == MIRCUDA_F16 &&
                   (int)TYPE_F32 == MIRCUDA_F32,
               "kernels take these public values as they are");

mircuda_status mc_check_activation(const mircuda_layout *layout, mircuda_activation activation,
                                   float limit)
{
    if (layout->gated)
        REQUIRE(activation >= MIRCUDA_ACTIVATION_SILU &&
                    activation <= MIRCUDA_ACTIVATION_CLAMPED_SWIGLU,
                "activation: expected SILU, GELU_TANH or CLAMPED_SWIGLU for gated weights, got %d",
                activation);
    else
        REQUIRE(!activation || activation == MIRCUDA_ACTIVATION_RELU_SQUARED,
                "activation: expected none or RELU_SQUARED, as the weights are not gated, got %d",
                activation);
    REQUIRE(!activation || !layout->column_shard,
            "activation needs whole rows, and the weights are a column shard");
    REQUIRE(activation != MIRCUDA_ACTIVATION_CLAMPED_SWIGLU || (isfinite(limit) && limit > 0),
            "activation_limit: expected a finite positive number, got %g", limit);
    return MIRCUDA_OK;
}

mircuda_status mc_check_fp8_input(mircuda_fp8_input fp8_input)
{
    REQUIRE(fp8_input >= 0 && fp8_input <= MIRCUDA_FP8_INPUT_POWERS_OF_TWO,
            "fp8_input: expected a MIRCUDA_FP8_INPUT value, got %d", fp8_input);
    return MIRCUDA_OK;
}

mircuda_status mc_check_norm_epsilon(float epsilon)
{
    REQUIRE(isfinite(epsilon) && epsilon >= 0,
            "norm_epsilon: expected a finite number of at least 0, got %g", epsilon);
    return MIRCUDA_OK;
}

mircuda_status mc_require_norm_weight_aligned(const void *weight)
{
    REQUIRE(is_aligned(weight, 16), "norm_weight: expected alignment to 16 bytes, got %p", weight);
    return MIRCUDA_OK;
}

struct mc_problem mc_problem_of_part(const mircuda_device *device, const mircuda_layout *layout,
                                     int part, struct mc_problem wanted)
{
    const struct mc_part *from = &layout->parts[part];
    struct mc_problem problem = wanted;
    problem.features = device->features;
    problem.format = from->format;
    problem.k_tiles = from->k_tiles;
    problem.rows = from->rows;
    problem.gather |= from->columns_at || from->lead % 8 || layout->inputs % 8;

    const mircuda_fp8_input asked = wanted.fp8_input ? wanted.fp8_input : layout->fp8_input;
    const bool possible = device->features == 90 && from->format.code_type == TYPE_E4M3 &&
                          from->format.group == RECORD_COLUMNS && wanted.input_type != TYPE_F32 &&
                          !wanted.invariant;
    problem.fp8_input = possible && asked >= MIRCUDA_FP8_INPUT_SCALED ? asked : 0;

    if (!mc_stores_gate(layout)) {
        problem.gating = !layout->gated      ? GATING_NONE
                         : wanted.activation ? GATING_PAIRED
                                             : GATING_APART;
    } else if (wanted.activation && part == 1) {
        problem.gating = GATING_STORED;
    } else if (wanted.activation) {
        problem.output_type = TYPE_F32;
        problem.activation = problem.residual = problem.rounds_inner = false;
    }
    return problem;
}

struct gemm_args mc_args_of_part(const mircuda_weights *weights, int part, const void *input,
                                 int64_t stride)
{
    const struct mc_part *from = &weights->layout.parts[part];
    return (struct gemm_args){
        .records = weights->memory + from->records_at,
        .k_tiles = from->k_tiles,
        .input = {input, stride, mc_weights_array(weights, from->columns_at),
                  .width = weights->layout.inputs, .lead = from->lead},
        .output = {.row_scales = mc_weights_array(weights, from->row_scales_at),
                   .biases = mc_weights_array(weights, from->biases_at),
                   .rows = from->rows},
        .expert_bytes = weights->layout.bytes,
    };
}
