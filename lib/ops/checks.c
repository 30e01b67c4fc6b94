#include "ops/checks.h"

#include <math.h>

#include "gemm/args.h"
#include "runtime/error.h"
#include "runtime/numbers.h"
#include "weights/layout.h"

mircuda_status mc_check_rows(struct mc_rows *rows)
{
    REQUIRE(rows->data, "%s: expected a device pointer, got NULL", rows->name);
    REQUIRE(is_aligned(rows->data, rows->element_bytes),
            "%s: expected alignment to %" PRId64 " bytes, got %p", rows->name, rows->element_bytes,
            rows->data);
    REQUIRE(!rows->stride || rows->stride >= rows->width,
            "%s_stride: expected 0 or at least %" PRId64 ", got %" PRId64, rows->name, rows->width,
            rows->stride);
    if (!rows->stride || rows->count == 1)
        rows->stride = rows->width;
    int64_t elements;
    REQUIRE(!__builtin_mul_overflow(rows->stride, rows->count, &elements) && elements < 1LL << 56,
            "%s_stride: %" PRId64 " rows of %" PRId64 " elements overflow", rows->name, rows->count,
            rows->stride);
    return MIRCUDA_OK;
}

bool mc_rows_aligned(const struct mc_rows *rows, int64_t bytes)
{
    return is_aligned(rows->data, bytes) &&
           (rows->count == 1 || !(rows->stride * rows->element_bytes & (bytes - 1)));
}

mircuda_status mc_require_apart(const struct mc_rows *a, const struct mc_rows *b)
{
    if (!a->data || !b->data)
        return MIRCUDA_OK;
    const bool a_first = (uintptr_t)a->data <= (uintptr_t)b->data;
    const struct mc_rows *low = a_first ? a : b, *high = a_first ? b : a;
    const uint64_t distance = (uintptr_t)high->data - (uintptr_t)low->data;
    const uint64_t pitch = low->stride * low->element_bytes, row = low->width * low->element_bytes;
    if (distance >= (low->count - 1) * pitch + row)
        return MIRCUDA_OK;
    REQUIRE(pitch == (uint64_t)(high->stride * high->element_bytes) && distance % pitch >= row &&
                distance % pitch + high->width * high->element_bytes <= pitch,
            "%s overlaps %s", a->name, b->name);
    return MIRCUDA_OK;
}

mircuda_status mc_require_all_apart(const struct mc_rows *arrays, size_t written, size_t count)
{
    for (size_t i = 0; i < written; i++)
        for (size_t j = i + 1; j < count; j++)
            TRY(mc_require_apart(&arrays[i], &arrays[j]));
    return MIRCUDA_OK;
}

struct mc_rows mc_unless_in_place(struct mc_rows residual, const struct mc_rows *output)
{
    if (residual.data == output->data && residual.stride == output->stride)
        residual.data = NULL;
    return residual;
}

mircuda_status mc_check_optional(struct mc_rows *rows, bool prepared)
{
    REQUIRE(prepared || !rows->data, "%s: expected NULL, as the operation was prepared without it",
            rows->name);
    return prepared ? mc_check_rows(rows) : MIRCUDA_OK;
}

mircuda_status mc_require_vector_rows(const struct mc_rows *rows)
{
    REQUIRE(rows->width % 8 || mc_rows_aligned(rows, 16),
            "%s: expected rows aligned to 16 bytes, got %p and a stride of %" PRId64, rows->name,
            rows->data, rows->stride);
    return MIRCUDA_OK;
}

mircuda_status mc_check_scratch(struct mc_rows *scratch, void *data, size_t bytes, size_t needed)
{
    REQUIRE(bytes >= needed, "scratch_bytes: expected at least %zu, got %zu", needed, bytes);
    *scratch = (struct mc_rows){"scratch", needed ? data : NULL,
                                1,         ceil_div((int64_t)needed, MC_SCRATCH_ALIGNMENT),
                                0,         MC_SCRATCH_ALIGNMENT};
    return mc_check_optional(scratch, needed);
}

mircuda_status mc_check_max_tokens(int64_t *max_tokens, int rows_per_token)
{
    const int most = (1 << 30) / rows_per_token;
    REQUIRE(*max_tokens >= 0 && *max_tokens <= most, "max_tokens: expected 0 to %d, got %" PRId64,
            most, *max_tokens);
    *max_tokens = *max_tokens ? *max_tokens : 8192;
    return MIRCUDA_OK;
}

mircuda_status mc_check_tokens(int64_t tokens, int64_t max_tokens)
{
    REQUIRE(tokens >= 0 && tokens <= max_tokens,
            "tokens: expected 0 to max_tokens, %" PRId64 ", got %" PRId64, max_tokens, tokens);
    return MIRCUDA_OK;
}

mircuda_status mc_require_half_type(const char *name, mircuda_dtype dtype)
{
    REQUIRE(dtype == MIRCUDA_BF16 || dtype == MIRCUDA_F16, "%s: expected BF16 or F16, got %s", name,
            mircuda_dtype_name(dtype));
    return MIRCUDA_OK;
}

mircuda_status mc_require_float_type(const char *name, mircuda_dtype dtype)
{
    REQUIRE(dtype == MIRCUDA_BF16 || dtype == MIRCUDA_F16 || dtype == MIRCUDA_F32,
            "%s: expected BF16, F16 or F32, got %s", name, mircuda_dtype_name(dtype));
    return MIRCUDA_OK;
}

_Static_assert((int)ACTIVATION_SILU == MIRCUDA_ACTIVATION_SILU &&
                   (int)ACTIVATION_GELU_TANH == MIRCUDA_ACTIVATION_GELU_TANH &&
                   (int)ACTIVATION_CLAMPED_SWIGLU == MIRCUDA_ACTIVATION_CLAMPED_SWIGLU &&
                   (int)ACTIVATION_RELU_SQUARED == MIRCUDA_ACTIVATION_RELU_SQUARED &&
                   (int)ACTIVATION_CLAMPED_SILU == MIRCUDA_ACTIVATION_CLAMPED_SILU &&
                   (int)TYPE_BF16 == MIRCUDA_BF16 && (int)TYPE_F16 == MIRCUDA_F16 &&
                   (int)TYPE_F32 == MIRCUDA_F32,
               "kernels take these public values as they are");

mircuda_status mc_check_activation(const mircuda_layout *layout, mircuda_activation activation,
                                   float limit)
{
    const bool clamped = activation == MIRCUDA_ACTIVATION_CLAMPED_SWIGLU ||
                         activation == MIRCUDA_ACTIVATION_CLAMPED_SILU;
    if (layout->gated)
        REQUIRE(clamped || activation == MIRCUDA_ACTIVATION_SILU ||
                    activation == MIRCUDA_ACTIVATION_GELU_TANH,
                "activation: expected SILU, GELU_TANH, CLAMPED_SWIGLU or CLAMPED_SILU for gated "
                "weights, got %d",
                activation);
    else
        REQUIRE(!activation || activation == MIRCUDA_ACTIVATION_RELU_SQUARED,
                "activation: expected none or RELU_SQUARED, as the weights are not gated, got %d",
                activation);
    REQUIRE(!activation || !layout->column_shard,
            "activation needs whole rows, and the weights are a column shard");
    REQUIRE(!clamped || (isfinite(limit) && limit > 0),
            "activation_limit: expected a finite positive number, got %g", limit);
    return MIRCUDA_OK;
}

mircuda_status mc_check_activations(mircuda_activations activations)
{
    REQUIRE(activations >= 0 && activations <= MIRCUDA_ACTIVATIONS_INT8,
            "activations: expected a MIRCUDA_ACTIVATIONS value, got %d", activations);
    return MIRCUDA_OK;
}

mircuda_status mc_check_norm(bool has_norm, bool adds_one, float epsilon)
{
    REQUIRE(has_norm || !adds_one, "norm_adds_one: there is no norm to add it to");
    REQUIRE(isfinite(epsilon) && epsilon >= 0,
            "norm_epsilon: expected a finite number of at least 0, got %g", epsilon);
    return MIRCUDA_OK;
}

mircuda_status mc_require_norm_weight_aligned(const void *weight)
{
    REQUIRE(is_aligned(weight, 16), "norm_weight: expected alignment to 16 bytes, got %p", weight);
    return MIRCUDA_OK;
}
