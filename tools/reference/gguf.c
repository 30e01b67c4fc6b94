// ggml's block layouts, read one weight at a time.
#include "reference/gguf.h"

#include <math.h>
#include <string.h>

#include "record/gguf_codebooks.h"
#include "reference/elements.h"

const struct gguf_type gguf_types[GGUF_TYPES] = {
    {GGUF_Q4_0, 32, 18, .any_sign = true},
    {GGUF_Q4_1, 32, 20, 0, 2},
    {GGUF_Q5_0, 32, 22, .any_sign = true},
    {GGUF_Q5_1, 32, 24, 0, 2},
    {GGUF_Q8_0, 32, 34},
    {GGUF_Q2_K, 256, 84, 80, 82},
    {GGUF_Q3_K, 256, 110, 108, .any_sign = true},
    {GGUF_Q4_K, 256, 144, 0, 2},
    {GGUF_Q5_K, 256, 176, 0, 2},
    {GGUF_Q6_K, 256, 210, 208, .any_sign = true},
    {GGUF_IQ4_NL, 32, 18, .any_sign = true},
    {GGUF_IQ4_XS, 256, 136, .any_sign = true},
    {GGUF_MXFP4, 32, 17},
    {GGUF_NVFP4, 64, 36},
    {GGUF_Q1_0, 128, 18},
    {GGUF_Q2_0, 64, 18},
    {GGUF_TQ1_0, 256, 54, 52},
    {GGUF_TQ2_0, 256, 66, 64},
    {GGUF_IQ1_S, 256, 50, .codebook = true},
    {GGUF_IQ1_M, 256, 56, .codebook = true},
    {GGUF_IQ2_XXS, 256, 66, .codebook = true},
    {GGUF_IQ2_XS, 256, 74, .codebook = true},
    {GGUF_IQ2_S, 256, 82, .codebook = true},
    {GGUF_IQ3_XXS, 256, 98, .codebook = true},
    {GGUF_IQ3_S, 256, 110, .codebook = true},
};

const struct gguf_type *gguf_type_of(mircuda_format format)
{
    for (const struct gguf_type *type = gguf_types; type < gguf_types + GGUF_TYPES; type++)
        if (format == MIRCUDA_FORMAT_GGUF + (int)type->id)
            return type;
    return NULL;
}

// Value `i` of a plane: runs of `run` bytes, whose lowest fields of `bits` come first.
static int plane(const uint8_t *start, int bits, int run, int i)
{
    const int fields = 8 / bits;
    return start[run * (i / (run * fields)) + i % run] >> bits * (i / run % fields) &
           ((1 << bits) - 1);
}

static unsigned u16(const uint8_t *at)
{
    return at[0] | at[1] << 8;
}

static uint32_t u32(const uint8_t *at)
{
    return u16(at) | u16(at + 2) << 16;
}

static int odd(unsigned value)
{
    return 2 * (int)value + 1;
}

static int sign(unsigned bit)
{
    return bit ? -1 : 1;
}

// Seven bits hold eight signs, since an even number of them is negative.
static int sign7(unsigned bits, int i)
{
    return sign(i % 8 == 7 ? (unsigned)__builtin_parity(bits % 128) : bits >> i % 8 & 1);
}

// The 6-bit scale and minimum of group `j` in Q4_K and Q5_K.
static int k_scale(const uint8_t *b, int j)
{
    return j < 4 ? b[4 + j] % 64 : b[8 + j] % 16 + 16 * (b[j] >> 6);
}

static int k_minimum(const uint8_t *b, int j)
{
    return j < 4 ? b[8 + j] % 64 : (b[8 + j] >> 4) + 16 * (b[4 + j] >> 6);
}

// A byte is a fraction in base 3.
static int trit(const uint8_t *b, int i)
{
    static const int powers[] = {1, 3, 9, 27, 81};
    const int at = i < 160 ? i % 32 : i < 240 ? 32 + i % 16 : 48 + i % 4;
    const int digit = i < 160 ? i / 32 : i < 240 ? (i - 160) / 16 : (i - 240) / 4;
    return b[at] * powers[digit] % 256 * 3 >> 8;
}

// A row of a codebook is 16 bits, with a field for each column that picks one of a few levels.
static int level_of(unsigned row, int columns, int i)
{
    const int bits = 16 / columns;
    return (int)(row >> bits * (i % columns)) % (1 << bits);
}
#define ENTRY(book, row, columns, i) book##_levels[level_of(book##_rows[row], columns, i)]

static double codebook_value(enum gguf_id id, const uint8_t *b, int i)
{
    const int j = i / 32, l = i / 8 % 4;
    switch (id) {
    case GGUF_IQ1_S: {
        const unsigned high = u16(b + 34 + 2 * j);
        return odd((high >> 12) % 8) *
               (ENTRY(iq1_s, b[2 + i / 8] + 256 * ((high >> 3 * l) % 8), 8, i) +
                0.125 * sign(high >> 15));
    }
    case GGUF_IQ1_M: {
        const int high = plane(b + 32, 4, 1, i / 8);
        return odd((u16(b + 48 + 2 * (i / 64)) >> 3 * (i / 16 % 4)) % 8) *
               (ENTRY(iq1_s, b[i / 8] + 256 * (high % 8), 8, i) + 0.125 * sign(high >> 3));
    }
    case GGUF_IQ2_XXS: {
        const uint32_t word = u32(b + 6 + 8 * j);
        return 0.125 * odd(word >> 28) * ENTRY(iq2_xxs, b[2 + 8 * j + l], 8, i) *
               sign7(word >> 7 * l, i);
    }
    case GGUF_IQ2_XS: {
        const unsigned entry = u16(b + 2 + 2 * (i / 8));
        return 0.125 * odd(plane(b + 66, 4, 1, i / 16)) * ENTRY(iq2_xs, entry % 512, 8, i) *
               sign7(entry >> 9, i);
    }
    case GGUF_IQ2_S:
        return 0.125 * odd(plane(b + 74, 4, 1, i / 16)) *
               ENTRY(iq2_s, b[2 + i / 8] + 256 * plane(b + 66, 2, 1, i / 8), 8, i) *
               sign(plane(b + 34, 1, 1, i));
    case GGUF_IQ3_XXS: {
        const uint32_t word = u32(b + 66 + 4 * j);
        return 0.25 * odd(word >> 28) * ENTRY(iq3_xxs, b[2 + i / 4], 4, i) *
               sign7(word >> 7 * l, i);
    }
    default:
        return odd(plane(b + 106, 4, 1, j)) *
               ENTRY(iq3_s, b[2 + i / 4] + 256 * plane(b + 66, 1, 1, i / 4), 4, i) *
               sign(plane(b + 74, 1, 1, i));
    }
}

// What the factor multiplies.
static double value(enum gguf_id id, const uint8_t *b, int i)
{
    static const int iq4[16] = {-127, -104, -83, -65, -49, -35, -22, -10,
                                1,    13,   25,  38,  53,  69,  89,  113};
    switch (id) {
    case GGUF_Q4_0:
        return plane(b + 2, 4, 16, i) - 8;
    case GGUF_Q4_1:
        return plane(b + 4, 4, 16, i);
    case GGUF_Q5_0:
        return plane(b + 6, 4, 16, i) + 16 * plane(b + 2, 1, 1, i) - 16;
    case GGUF_Q5_1:
        return plane(b + 8, 4, 16, i) + 16 * plane(b + 4, 1, 1, i);
    case GGUF_Q8_0:
        return (int8_t)b[2 + i];
    case GGUF_Q2_K:
        return b[i / 16] % 16 * plane(b + 16, 2, 32, i);
    case GGUF_Q3_K:
        return (plane(b + 96, 4, 8, i / 16) + 16 * plane(b + 104, 2, 4, i / 16) - 32) *
               (plane(b + 32, 2, 32, i) + 4 * plane(b, 1, 32, i) - 4);
    case GGUF_Q4_K:
        return k_scale(b, i / 32) * plane(b + 16, 4, 32, i);
    case GGUF_Q5_K:
        return k_scale(b, i / 32) * (plane(b + 48, 4, 32, i) + 16 * plane(b + 16, 1, 32, i));
    case GGUF_Q6_K:
        return (int8_t)b[192 + i / 16] * (plane(b, 4, 64, i) + 16 * plane(b + 128, 2, 32, i) - 32);
    case GGUF_IQ4_NL:
        return iq4[plane(b + 2, 4, 16, i)];
    case GGUF_IQ4_XS:
        return (plane(b + 4, 4, 1, i / 32) + 16 * plane(b + 2, 2, 1, i / 32) - 32) *
               iq4[plane(b + 8, 4, 16, i)];
    case GGUF_MXFP4:
        return e2m1_value(plane(b + 1, 4, 16, i));
    case GGUF_NVFP4:
        return e2m1_value(plane(b + 4, 4, 8, i));
    case GGUF_Q1_0:
        return 2 * plane(b + 2, 1, 1, i) - 1;
    case GGUF_Q2_0:
        return plane(b + 2, 2, 1, i) - 1;
    case GGUF_TQ1_0:
        return trit(b, i) - 1;
    case GGUF_TQ2_0:
        return plane(b, 2, 32, i) - 1;
    default:
        return codebook_value(id, b, i);
    }
}

enum { IQ1_M_NIBBLES = 49, NVFP4_SCALES = 4 };

static double factor(const struct gguf_type *type, const uint8_t *b, int i)
{
    uint16_t half = 0;
    switch (type->id) {
    case GGUF_MXFP4:
        return ldexp(1, b[0] - 127);
    case GGUF_NVFP4:
        return b[i / 16] == 0x7f ? 0 : fabs(element_load(b, MIRCUDA_F8_E4M3, i / 16));
    case GGUF_IQ1_M:
        for (int nibble = 0; nibble < 4; nibble++)
            half |= b[IQ1_M_NIBBLES + 2 * nibble] >> 4 << 4 * nibble;
        return element_load(&half, MIRCUDA_F16, 0);
    default:
        return element_load(b + type->factor_at, MIRCUDA_F16, 0);
    }
}

struct gguf_terms gguf_decode(const struct gguf_type *type, const uint8_t *block, int i)
{
    struct gguf_terms terms = {factor(type, block, i) * value(type->id, block, i)};
    if (type->minimum_at)
        terms.offset = element_load(block + type->minimum_at, MIRCUDA_F16, 0) *
                       (type->id == GGUF_Q2_K ? -(block[i / 16] >> 4)
                        : type->weights > 32  ? -k_minimum(block, i / 32)
                                              : 1);
    return terms;
}

void gguf_store_factors(const struct gguf_type *type, uint8_t *block, float factor, float minimum)
{
    uint16_t half;
    switch (type->id) {
    case GGUF_MXFP4:
        element_store(block, MIRCUDA_F8_E8M0, 0, factor);
        break;
    case GGUF_NVFP4:
        // Its groups have a scale each. What the bytes held sets them apart.
        for (int j = 0; j < NVFP4_SCALES; j++)
            element_store(block, MIRCUDA_F8_E4M3, j, factor * (0.75f + block[j] / 512.0f));
        break;
    case GGUF_IQ1_M:
        element_store(&half, MIRCUDA_F16, 0, factor);
        for (uint8_t *at = block + IQ1_M_NIBBLES; at < block + type->bytes; at += 2, half >>= 4)
            *at = *at % 16 | half % 16 << 4;
        break;
    default:
        element_store(block + type->factor_at, MIRCUDA_F16, 0, factor);
        if (type->minimum_at)
            element_store(block + type->minimum_at, MIRCUDA_F16, 0, minimum);
    }
}

double gguf_peak(const struct gguf_type *type, const uint8_t *block)
{
    const bool floats = type->id == GGUF_MXFP4 || type->id == GGUF_NVFP4;
    if (!floats && type->id != GGUF_Q4_0 && type->id != GGUF_Q8_0)
        return 0;
    const int code_bytes = type->id == GGUF_Q8_0 ? type->weights : type->weights / 2;
    uint8_t extreme[GGUF_MOST_BYTES];
    memset(extreme, floats ? 0x77 : type->id == GGUF_Q8_0 ? 0x80 : 0, type->bytes);
    memcpy(extreme, block, type->bytes - code_bytes);
    double peak = 0;
    for (int i = 0; i < type->weights; i += 16)
        peak = fmax(peak, fabs(gguf_decode(type, extreme, i).product));
    return peak;
}
