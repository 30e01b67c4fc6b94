#include "harness/exact_bytes.h"

#include <math.h>
#include <sys/param.h>

#include "reference/gguf.h"

#define FORMAT(name) MIRCUDA_FORMAT_##name

const struct byte_weights byte_weights[BYTE_KINDS] = {
    [INT4] = {{FORMAT(COMPRESSED_TENSORS), 4, .group_size = 128, MIRCUDA_BF16, .symmetric = true}},
    [INT4_ZEROS] = {{FORMAT(INT_QUANTIZED), 4, .group_size = 64, MIRCUDA_F16}},
    [INT8_GROUPS] = {{FORMAT(INT_QUANTIZED), 8, .group_size = 128, MIRCUDA_BF16,
                      .symmetric = true}},
    [INT8_ROWS] = {{FORMAT(INT_QUANTIZED), 8, .group_size = -1, MIRCUDA_BF16, .symmetric = true}},
    [FP8_ROWS] = {{FORMAT(FP8), .group_size = -1, MIRCUDA_F32}, true},
    [FP8_BLOCKS] = {{FORMAT(FP8), .group_size = 128, MIRCUDA_F32, .block_rows = 128}, true},
    [MXFP8] = {{FORMAT(FP8), .group_size = 32, MIRCUDA_F8_E8M0}, true},
    [MXFP4] = {{FORMAT(MXFP4), .group_size = 32, MIRCUDA_F8_E8M0}, true},
    [NVFP4] = {{FORMAT(NVFP4), .group_size = 16, MIRCUDA_F8_E4M3, .global = GLOBAL_FACTOR}},
    [Q4_0] = {{GGUF_FORMAT(Q4_0)}},
    [Q8_0] = {{GGUF_FORMAT(Q8_0)}},
};

struct error_range expected_error(enum byte_kind kind, mircuda_activations type)
{
    if (type != MIRCUDA_ACTIVATIONS_INT8 || kind == FP8_BLOCKS)
        return (struct error_range){2e-2, byte_weights[kind].fp8_holds_it ? 3e-2 : 4e-2};
    return (struct error_range){5e-3, kind == INT8_ROWS ? 1e-2 : kind == MXFP8 ? 2.5e-2 : 1.5e-2};
}

// How a row becomes operands.
struct row_rule {
    int bits;
    double largest; // of the codes' values
    double top;     // what the row's peak becomes
    double unit;    // operands are to be multiples of it
    bool integers, fp8;
};

static struct row_rule rule_of(const struct mircuda_matrix *m, mircuda_activations type)
{
    const bool fp8 = type != MIRCUDA_ACTIVATIONS_INT8;
    if (is_fp4(m->format))
        return (struct row_rule){4, 6, fp8 ? 384 : 120, fp8 ? 16 : 1, .fp8 = fp8};
    if (is_fp8(m->format))
        return (struct row_rule){8, 448, fp8 ? 448 : 127, fp8 ? 8 : 1, .fp8 = fp8};
    const int bits = m->format == GGUF_FORMAT(Q4_0)   ? 4
                     : m->format == GGUF_FORMAT(Q8_0) ? 8
                                                      : m->bits;
    const bool as_they_are = bits == 8 && m->group_size < 0;
    return (struct row_rule){
        bits, 1 << (bits - 1), fp8 ? 448 : as_they_are ? 128 : 127, fp8 ? 8 : 1, true, fp8};
}

// Integer codes count from the lowest.
static double value_of(const struct row_rule *rule, uint8_t code)
{
    return rule->integers    ? code - rule->largest
           : rule->bits == 4 ? e2m1_value(code)
                             : element_load(&code, MIRCUDA_F8_E4M3, 0);
}

// The first code, from a random one on, whose operand is exact. Some code means 0.
static unsigned draw_code(const struct row_rule *rule, double zero, double share_of_peak,
                          uint64_t bits)
{
    for (unsigned code = bits, step = bits >> 32 | 1;; code += step) {
        const double value = value_of(rule, code % (1U << rule->bits)) - zero;
        const double operand =
            round(value * share_of_peak * rule->top / rule->largest * 0x1p20) * 0x1p-20;
        if (fmod(operand, rule->unit) == 0 &&
            (!rule->fp8 || element_round(MIRCUDA_F8_E4M3, operand) == operand))
            return code % (1U << rule->bits);
    }
}

static void store_nibble(uint8_t *byte, bool high, unsigned code)
{
    *byte = high ? (*byte & 15) | code << 4 : (*byte & 240) | code;
}

static void store_weight(struct mircuda_matrix *m, const struct row_rule *rule, int64_t n,
                         int64_t k, int64_t scale_index, unsigned code, double scale)
{
    uint8_t *codes = (uint8_t *)m->codes.data + n * (m->codes.bytes / m->outputs);
    const struct gguf_type *type = gguf_type_of(m->format);
    if (type) {
        uint8_t *block = codes + k / type->weights * type->bytes;
        gguf_store_factors(type, block, scale, 0);
        codes = block + 2;
        k %= type->weights;
    } else {
        element_store((void *)m->scales.data, m->scales.dtype, scale_index, scale);
    }
    if (m->format == MIRCUDA_FORMAT_INT_QUANTIZED || m->format == GGUF_FORMAT(Q8_0))
        codes[k] = code - (int)rule->largest;
    else if (rule->bits == 8)
        codes[k] = code;
    else
        store_nibble(codes + (type ? k % 16 : k / 2), type ? k / 16 : k % 2, code);
}

static int64_t group_of(const struct mircuda_matrix *m, int64_t k)
{
    const struct gguf_type *type = gguf_type_of(m->format);
    return m->group_index.data ? ((const int32_t *)m->group_index.data)[k]
           : type              ? k / type->weights
           : m->group_size > 0 ? k / m->group_size
                               : 0;
}

// One group of each row sets its peak. The others' scales make powers of two of an operand's step.
void make_weights_exact(struct mircuda_matrix *m, mircuda_activations type, int64_t first,
                        int64_t count, uint64_t seed)
{
    const struct row_rule rule = rule_of(m, type);
    const double peak_scale = rule.integers ? rule.top / rule.largest : 1;
    const double widest = m->zeros.data ? 2 * rule.largest - 1 : rule.largest;
    const double other_scale = rule.integers ? exp2(floor(log2(rule.top / widest))) : 1;
    for (int64_t n = 0; n < m->outputs; n++) {
        const int64_t scale_row = n / MAX(m->block_rows, 1);
        const uint64_t row_seed = random_bits(seed, scale_row);
        const int64_t peak_group = group_of(m, first + (int64_t)(row_seed % count));
        const double size = ldexp(1, -ilogb(peak_scale * rule.largest) - 2 - (int)(scale_row % 3));
        for (int64_t k = 0; k < m->inputs; k++) {
            const int64_t group = group_of(m, k), at = scale_row * m->scales.shape[1] + group;
            const double scale = group == peak_group
                                     ? peak_scale
                                     : ldexp(other_scale, -(int)(random_bits(row_seed, group) % 2));
            if (m->zeros.data && group == peak_group)
                ((int8_t *)m->zeros.data)[at] = 0;
            const double zero = m->zeros.data ? ((const int8_t *)m->zeros.data)[at] : 0;
            const unsigned code =
                draw_code(&rule, zero, scale / peak_scale, random_bits(random_bits(~seed, n), k));
            store_weight(m, &rule, n, k, at, code, scale * size);
        }
    }
}

// Integers up to a peak that a token's scale takes to 127, or from 7 to 448.
void make_tokens_exact(struct guarded *tokens, mircuda_activations type, double size,
                       struct guarded *norm_weight)
{
    const bool int8 = type == MIRCUDA_ACTIVATIONS_INT8;
    // A norm's rounding to BF16 must move no value by half a step.
    const int peak = int8 ? 127 : 7, others = !int8 ? 2 : norm_weight ? 60 : 126;
    const int64_t span = type == MIRCUDA_ACTIVATIONS_FP8_BLOCKS ? 128 : tokens->columns;
    for (int64_t token = 0; token < tokens->rows; token++) {
        const uint64_t seed = random_bits(1, trial_original_token(token));
        const double unit = ldexp(size, -(int)(seed % 3) - (int8 ? 5 : 0));
        for (int64_t k = 0; k < tokens->columns; k++) {
            const int64_t width = MIN(span, tokens->columns - k / span * span);
            const uint64_t bits = random_bits(seed, k);
            const bool is_peak = k % span == (int64_t)((seed >> 8) % width);
            const int value =
                is_peak ? bits % 2 ? peak : -peak : (int)(bits % (2 * others + 1)) - others;
            const double weight =
                norm_weight ? (double[]){1, -1, 0.5, 2}[random_bits(2, k) % 4] : 1;
            element_store(guarded_row(tokens, token), tokens->dtype, k, value * unit / weight);
            if (norm_weight)
                element_store(guarded_row(norm_weight, 0), norm_weight->dtype, k, weight);
        }
    }
}
