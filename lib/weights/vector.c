#include "weights/vector.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "runtime/error.h"
#include "runtime/pool.h"

union word {
    uint32_t bits;
    float value;
};

static float load(const void *array, mircuda_dtype dtype, int64_t index)
{
    const size_t each = mircuda_dtype_size(dtype);
    union word word = {0};
    memcpy(&word, (const char *)array + index * each, each);
    if (dtype != MIRCUDA_F16)
        return (union word){dtype == MIRCUDA_BF16 ? word.bits << 16 : word.bits}.value;
    const int exponent = word.bits >> 10 & 31, fraction = word.bits & 1023;
    const float size = exponent == 31 ? fraction ? NAN : INFINITY
                       : exponent     ? ldexpf(1024 + fraction, exponent - 25)
                                      : ldexpf(fraction, -24);
    return word.bits >> 15 ? -size : size;
}

// To nearest, ties to even. A carry out of the fraction raises the exponent, as it should.
static uint16_t round_to(mircuda_dtype dtype, float value)
{
    const uint32_t bits = (union word){.value = value}.bits;
    if (isnan(value))
        return 0x7fff;
    if (dtype == MIRCUDA_BF16)
        return (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    const float size = fminf(fabsf(value), 0x1p16f); // which comes out as infinity
    const int exponent = ilogbf(fmaxf(size, 0x1p-14f));
    return (bits >> 16 & 0x8000) | (((exponent + 14) << 10) + lrintf(ldexpf(size, 10 - exponent)));
}

mircuda_status mc_vector_pack(mircuda_device *device, const struct mircuda_tensor *vector,
                              mircuda_dtype dtype, void *to, void *stream)
{
    const int64_t length = vector->shape[0];
    const size_t bytes = length * mircuda_dtype_size(vector->dtype);
    if (dtype == vector->dtype)
        return mc_copy_and_wait(device, to, vector->data, bytes, stream);
    uint16_t *copy = malloc(bytes);
    if (!copy)
        return OUT_OF_MEMORY;
    mircuda_status status = MIRCUDA_OK;
    if (vector->on_device)
        status = mc_copy_and_wait(device, copy, vector->data, bytes, stream);
    else
        memcpy(copy, vector->data, bytes);
    for (int64_t i = 0; i < length && !status; i++)
        copy[i] = round_to(dtype, load(copy, vector->dtype, i));
    if (!status)
        status = mc_copy_and_wait(device, to, copy, length * sizeof *copy, stream);
    free(copy);
    return status;
}
