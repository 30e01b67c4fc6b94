// The reference's decoding, against words whose meaning was worked out by hand.
#include <math.h>

#include "reference/gguf.h"
#include "reference/reference.h"
#include "support/testing.h"

#define TENSOR(type, rows, columns, array)                                                         \
    ((struct mircuda_tensor){array, sizeof(array), NULL, MIRCUDA_##type, 2, {rows, columns}})

enum { MOST_INPUTS = 256 };

static double weight(const struct mircuda_matrix *matrix, int64_t row, int64_t input)
{
    assert_ok(mircuda_matrix_check(matrix));
    double weights[MOST_INPUTS], sizes[MOST_INPUTS];
    reference_decode_row(matrix, row, weights, sizes);
    return weights[input];
}

#define assert_exactly(got, expected)                                                              \
    do {                                                                                           \
        if ((got) != (expected))                                                                   \
            stop_test("%s: expected %g, got %g", #got, (double)(expected), (double)(got));         \
    } while (0)

static const float *ones(void)
{
    static float values[64];
    for (int i = 0; i < 64; i++)
        values[i] = 1;
    return values;
}

static struct mircuda_tensor unit_scales(int64_t rows, int64_t columns)
{
    return (struct mircuda_tensor){ones(), 64 * sizeof(float), NULL, MIRCUDA_F32,
                                   2,      {rows, columns}};
}

static void every_16_bit_number_survives_a_round_trip(void **state)
{
    (void)state;
    for (mircuda_dtype dtype = MIRCUDA_BF16; dtype <= MIRCUDA_F16; dtype++)
        for (int bits = 0; bits <= UINT16_MAX; bits++) {
            uint16_t given = bits, back;
            const double value = element_load(&given, dtype, 0);
            element_store(&back, dtype, 0, value);
            assert_true(isnan(value) ? isnan(element_load(&back, dtype, 0)) : back == given);
        }
}

static void stores_round_to_nearest_even(void **state)
{
    (void)state;
    static const struct {
        mircuda_dtype dtype;
        float value;
        uint16_t bits;
    } cases[] = {
        {MIRCUDA_BF16, 0x1.01p0f, 0x3f80},  {MIRCUDA_BF16, -0x1.03p0f, 0xbf82},
        {MIRCUDA_BF16, 0x1.011p0f, 0x3f81}, {MIRCUDA_F16, 0x1.002p0f, 0x3c00},
        {MIRCUDA_F16, 0x1.006p0f, 0x3c02},  {MIRCUDA_F16, 65519, 0x7bff},
        {MIRCUDA_F16, -65520, 0xfc00},      {MIRCUDA_F16, 0x1p-25f, 0},
        {MIRCUDA_F16, 0x1.8p-24f, 2},       {MIRCUDA_F16, 0x1.fffp-15f, 0x0400},
    };
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        uint16_t bits;
        element_store(&bits, cases[i].dtype, 0, cases[i].value);
        assert_int_equal(bits, cases[i].bits);
    }
}

static void awq_interleaves_columns_and_keeps_every_zero_point(void **state)
{
    (void)state;
    const uint32_t counting[] = {0x75316420, 0xfdb9eca8}, nothing[] = {0, 0};
    struct mircuda_matrix m =
        *mircuda_matrix(.format = MIRCUDA_FORMAT_AWQ, .bits = 4, .inputs = 1, .outputs = 16,
                        .group_size = 1, .codes = TENSOR(I32, 1, 2, counting),
                        .zeros = TENSOR(I32, 1, 2, nothing), .scales = unit_scales(1, 16));
    for (int n = 0; n < 16; n++)
        assert_exactly(weight(&m, n, 0), n);
    m.codes.data = nothing;
    m.zeros.data = counting;
    for (int n = 0; n < 16; n++)
        assert_exactly(weight(&m, n, 0), -n);
}

static void codes_straddle_words_at_any_address(void **state)
{
    (void)state;
    static const struct {
        int bits, count;
        uint32_t words[5];
    } cases[] = {
        {3, 32, {0x88fac688, 0xc688fac6, 0xfac688fa}},
        {5, 32, {0x8a418820, 0xc5a92839, 0xca307b9a, 0x38bdab49, 0xffbbcdeb}},
        {6, 16, {0x440c2040, 0xa2481c61, 0x3ce34c2c}},
    };
    const float scale[] = {-2}, offset[] = {0.5f};
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        const int bits = cases[i].bits, count = cases[i].count;
        _Alignas(4) char bytes[1 + sizeof cases[i].words];
        memcpy(bytes + 1, cases[i].words, sizeof cases[i].words);
        struct mircuda_matrix m =
            *mircuda_matrix(.format = MIRCUDA_FORMAT_MLX_AFFINE, .bits = bits, .inputs = count,
                            .outputs = 1, .group_size = -1,
                            .codes = TENSOR(U32, 1, count * bits / 32, cases[i].words),
                            .scales = TENSOR(F32, 1, 1, scale),
                            .offsets = TENSOR(F32, 1, 1, offset));
        m.codes.data = bytes + 1;
        for (int k = 0; k < count; k++)
            assert_exactly(weight(&m, 0, k), k % (1 << bits) * -2 + 0.5);
    }
}

static void gptq_zero_points_follow_their_convention(void **state)
{
    (void)state;
    static const struct {
        mircuda_format format;
        int bits;
        uint32_t word;
        int zeros[8];
    } cases[] = {
        {MIRCUDA_FORMAT_GPTQ_V1, 4, 0x77777777, {8, 8, 8, 8, 8, 8, 8, 8}},
        {MIRCUDA_FORMAT_GPTQ_V2, 4, 0x88888888, {8, 8, 8, 8, 8, 8, 8, 8}},
        {MIRCUDA_FORMAT_GPTQ_V1, 4, 0x7777776f, {0, 8, 8, 8, 8, 8, 8, 8}},
        {MIRCUDA_FORMAT_GPTQ_V2, 4, 0x76543210, {0, 1, 2, 3, 4, 5, 6, 7}},
        {MIRCUDA_FORMAT_GPTQ_V2, 4, 0xfedcba98, {8, 9, 10, 11, 12, 13, 14, 15}},
        {MIRCUDA_FORMAT_BOOSTR_GPTQ_UNWRAPPED_ZEROS, 4, 0x7777776f, {16, 7, 8, 8, 8, 8, 8, 8}},
        {MIRCUDA_FORMAT_GPTQ_V1, 2, 0x55555553, {0, 2, 2, 2, 2, 2, 2, 2}},
        {MIRCUDA_FORMAT_GPTQ_V1, 3, 033333337, {0, 4, 4, 4, 4, 4, 4, 4}},
        {MIRCUDA_FORMAT_GPTQ_V1_GPTQMODEL_6, 3, 000000024, {0, 7, 4, 4, 4, 4, 4, 4}},
    };
    const uint32_t codes[8] = {0};
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        const uint32_t zeros[] = {cases[i].word};
        const struct mircuda_matrix *m =
            mircuda_matrix(.format = cases[i].format, .bits = cases[i].bits, .inputs = 8,
                           .outputs = 8, .group_size = 8, .codes = TENSOR(I32, 1, 8, codes),
                           .zeros = TENSOR(I32, 1, 1, zeros), .scales = unit_scales(1, 8));
        for (int n = 0; n < 8; n++)
            assert_exactly(weight(m, n, 7), -cases[i].zeros[n]);
    }
}

static void a_group_index_picks_the_scale_unless_it_is_unset(void **state)
{
    (void)state;
    const uint32_t codes[] = {0x9999};
    const float scales[] = {10, 20};
    int32_t index[] = {1, 0, 1, 1};
    const struct mircuda_matrix *m =
        mircuda_matrix(.format = MIRCUDA_FORMAT_COMPRESSED_TENSORS, .bits = 4, .inputs = 4,
                       .outputs = 1, .group_size = 3, .codes = TENSOR(I32, 1, 1, codes),
                       .scales = TENSOR(F32, 1, 2, scales),
                       .group_index = {index, sizeof index, NULL, MIRCUDA_I32, 1, {4}});
    for (int k = 0; k < 4; k++)
        assert_exactly(weight(m, 0, k), scales[index[k]]);
    memset(index, 0xff, sizeof index);
    for (int k = 0; k < 4; k++)
        assert_exactly(weight(m, 0, k), scales[k / 3]);
}

// The layout is defined from the word to the weight, and the reference goes the other way.
static void marlin_codes_and_scales_are_permuted(void **state)
{
    (void)state;
    enum { K = 32, N = 64 };
    uint32_t codes[K / 16][2 * N] = {0};
    for (int at = 0; at < K * N; at++) {
        const int row = at / (16 * N), t = at / 32 % 32, j = at / 8 % 4, nibble = at % 8;
        const int e = nibble % 4 * 2 + nibble / 4;
        const int k = 16 * row + 2 * (t % 4) + e % 2 + 8 * (e / 2 % 2);
        const int n = 16 * j + t / 4 + 8 * (e / 4);
        codes[row][4 * t + j] |= (uint32_t)(3 * k + n) % 13 << 4 * nibble;
    }
    float grouped[2][N], channel[N];
    for (int at = 0; at < N; at++) {
        const int u = at / 8, v = at % 8;
        const int channel_column = 32 * (u / 4) + 2 * (u % 4) + v % 2 + 8 * (v / 2);
        grouped[0][at] = grouped[1][at] = 1 + u + 8 * v;
        channel[at] = 1 + channel_column;
    }
    for (int groups = 1; groups <= 2; groups++) {
        const struct mircuda_matrix *m =
            mircuda_matrix(.format = MIRCUDA_FORMAT_MARLIN, .bits = 4, .inputs = K, .outputs = N,
                           .group_size = K / groups, .codes = TENSOR(I32, K / 16, 2 * N, codes),
                           .scales = groups == 1 ? TENSOR(F32, 1, N, channel)
                                                 : TENSOR(F32, 2, N, grouped));
        for (int n = 0; n < N; n++)
            for (int k = 0; k < K; k++)
                assert_exactly(weight(m, n, k), ((3 * k + n) % 13 - 8) * (1 + n));
    }
}

static void fp8_blocks_may_be_partial(void **state)
{
    (void)state;
    const uint8_t codes[3][3] = {{0x7e, 0x38, 0x58}, {0x5a, 0x01, 0xb8}, {0x38, 0x80, 0x38}};
    const uint8_t exponents[] = {127, 128, 126, 130};
    const double expected[3][3] = {{448, 1, 32}, {20, 0x1p-9, -2}, {0.5, 0, 8}};
    const struct mircuda_matrix *m =
        mircuda_matrix(.format = MIRCUDA_FORMAT_FP8, .inputs = 3, .outputs = 3, .group_size = 2,
                       .block_rows = 2, .codes = TENSOR(U8, 3, 3, codes),
                       .scales = TENSOR(U8, 2, 2, exponents));
    for (int n = 0; n < 3; n++)
        for (int k = 0; k < 3; k++)
            assert_exactly(weight(m, n, k), expected[n][k]);
    assert_true(isnan(element_load((uint8_t[]){0xff}, MIRCUDA_F8_E4M3, 0)));
}

static void fp8_scales_may_divide(void **state)
{
    (void)state;
    const uint8_t codes[2] = {0x7e, 0xb8};
    const float divisors[2] = {64, 0.25f};
    const struct mircuda_matrix *m =
        mircuda_matrix(.format = MIRCUDA_FORMAT_FP8_DIVIDING, .inputs = 1, .outputs = 2,
                       .group_size = -1, .codes = TENSOR(U8, 2, 1, codes),
                       .scales = TENSOR(F32, 2, 1, divisors));
    assert_exactly(weight(m, 0, 0), 7);
    assert_exactly(weight(m, 1, 0), -4);
}

static void fp8_may_be_transposed_with_its_scales(void **state)
{
    (void)state;
    const uint8_t codes[6] = {0x38, 0x40, 0x48,
                              0xb8, 0xc0, 0xc8}; // 1, 2 and 4, and their negatives
    const float scales[4] = {1, 3, 5, 7}, expected[3][2] = {{1, -5}, {2, -10}, {12, -28}};
    const struct mircuda_matrix *m =
        mircuda_matrix(.format = MIRCUDA_FORMAT_FP8_TRANSPOSED, .inputs = 2, .outputs = 3,
                       .group_size = 1, .block_rows = 2, .codes = TENSOR(U8, 2, 3, codes),
                       .scales = TENSOR(F32, 2, 2, scales));
    for (int n = 0; n < 3; n++)
        for (int k = 0; k < 2; k++)
            assert_exactly(weight(m, n, k), expected[n][k]);
}

static void boostr_zeros_count_codes_and_its_offsets_weights(void **state)
{
    (void)state;
    const uint32_t codes[8] = {0x75316420};
    const float scales[8] = {2, 2, 2, 2, 2, 2, 2, 2}, fractions[8] = {0.25f, 1.5f};
    const struct mircuda_matrix *awq =
        mircuda_matrix(.format = MIRCUDA_FORMAT_BOOSTR_AWQ_FLOAT_ZEROS, .bits = 4, .inputs = 1,
                       .outputs = 8, .group_size = 1, .codes = TENSOR(U32, 1, 1, codes),
                       .scales = TENSOR(F32, 1, 8, scales), .zeros = TENSOR(F32, 1, 8, fractions));
    assert_exactly(weight(awq, 1, 0), (1 - 1.5) * 2);
    const struct mircuda_matrix *sequential =
        mircuda_matrix(.format = MIRCUDA_FORMAT_BOOSTR_SEQUENTIAL_OFFSETS, .bits = 4, .inputs = 8,
                       .outputs = 8, .group_size = 8, .codes = TENSOR(U32, 1, 8, codes),
                       .scales = TENSOR(F32, 1, 8, scales),
                       .offsets = TENSOR(F32, 1, 8, fractions));
    assert_exactly(weight(sequential, 0, 3), (6 - 8) * 2 + 0.25);
}

static void fp4_has_the_even_input_low_and_a_global_scale_of_three_kinds(void **state)
{
    (void)state;
    const uint8_t codes[16] = {0x21, 0xf7, [8] = 0x5c}, scales[2] = {0x40, 0x01}; // 2 and 2^-9
    const float global[] = {672};
    const double factors[] = {672, 1.0 / 672, 0.25}, expected[] = {1, 2, 12, -12};
    struct mircuda_matrix m =
        *mircuda_matrix(.format = MIRCUDA_FORMAT_NVFP4, .inputs = 32, .outputs = 1,
                        .group_size = 16, .codes = TENSOR(U8, 1, 16, codes),
                        .scales = TENSOR(U8, 1, 2, scales),
                        .global_scale = {global, sizeof global, NULL, MIRCUDA_F32});
    for (m.global_scale_kind = 0; m.global_scale_kind < 3; m.global_scale_kind++)
        for (int k = 0; k < 4; k++)
            assert_exactly(weight(&m, 0, k), expected[k] * factors[m.global_scale_kind]);
    m.global_scale = (struct mircuda_tensor){0};
    m.global_scale_kind = 0;
    assert_exactly(weight(&m, 0, 17), 3 * 0x1p-9);
    m.format = MIRCUDA_FORMAT_MXFP4;
    m.group_size = 32;
    m.scales.shape[1] = 1;
    assert_exactly(weight(&m, 0, 16), -2 * 0x1p-63);
}

static void bitsandbytes_has_the_even_code_high_and_groups_that_run_on(void **state)
{
    (void)state;
    uint8_t codes[2 * 48 / 2] = {0x31, [24] = 0xb2, [32] = 0x30};
    const uint8_t scales[] = {1, 2};
    const float nested_table[256] = {0, 0.5f, -1}, nested_scales[] = {4};
    float table[16] = {0, 0.0625f, 8, 12, 4, 6, 2, 3};
    for (int i = 0; i < 8; i++)
        table[8 + i] = -(table[i] /= 12);
    const struct mircuda_matrix *m = mircuda_matrix(
            .format = MIRCUDA_FORMAT_BITSANDBYTES_4BIT, .inputs = 48, .outputs = 2,
            .group_size = 64, .codes = TENSOR(U8, 48, 1, codes),
            .scales = {scales, 2, NULL, MIRCUDA_U8, 1, {2}},
            .table = {table, sizeof table, NULL, MIRCUDA_F32, 1, {16}},
            .nested_table = {nested_table, sizeof nested_table, NULL, MIRCUDA_F32, 1, {256}},
            .nested_scales = {nested_scales, sizeof nested_scales, NULL, MIRCUDA_F32, 1, {1}},
            .nested_group_size = 256, .nested_offset = 1);
    assert_exactly(weight(m, 0, 0), 3);
    assert_exactly(weight(m, 1, 0), -3);
    assert_exactly(weight(m, 1, 16), -3);
    assert_exactly(weight(m, 1, 1), 3.0 * table[2]);
}

// tests/python/formats holds the other types against the package gguf, which lacks these.
static void gguf_blocks_of_one_and_two_bits(void **state)
{
    (void)state;
    const uint8_t block[18] = {0x00, 0xc0, 0xe4, 0x01}; // the factor is -2
    struct mircuda_matrix m = *mircuda_matrix(.format = GGUF_FORMAT(Q2_0), .inputs = 64,
                                              .outputs = 1, .codes = TENSOR(U8, 1, 18, block));
    for (int k = 0; k < 4; k++)
        assert_exactly(weight(&m, 0, k), -2 * (k - 1));
    m.format = GGUF_FORMAT(Q1_0);
    m.inputs = 128;
    for (int k = 0; k < 10; k++)
        assert_exactly(weight(&m, 0, k), 0x1e4 >> k & 1 ? -2 : 2);
}

static void the_library_knows_the_same_gguf_blocks(void **state)
{
    (void)state;
    for (mircuda_format format = MIRCUDA_FORMAT_GGUF; format < MIRCUDA_FORMAT_GGUF + 64; format++) {
        const struct gguf_type *type = gguf_type_of(format);
        int32_t weights, bytes;
        assert_int_equal(mircuda_format_block(format, &weights, &bytes), type != NULL);
        assert_true(!type || (weights == type->weights && bytes == type->bytes));
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_16_bit_number_survives_a_round_trip),
        cmocka_unit_test(stores_round_to_nearest_even),
        cmocka_unit_test(awq_interleaves_columns_and_keeps_every_zero_point),
        cmocka_unit_test(codes_straddle_words_at_any_address),
        cmocka_unit_test(gptq_zero_points_follow_their_convention),
        cmocka_unit_test(a_group_index_picks_the_scale_unless_it_is_unset),
        cmocka_unit_test(marlin_codes_and_scales_are_permuted),
        cmocka_unit_test(fp8_blocks_may_be_partial),
        cmocka_unit_test(fp8_scales_may_divide),
        cmocka_unit_test(fp8_may_be_transposed_with_its_scales),
        cmocka_unit_test(boostr_zeros_count_codes_and_its_offsets_weights),
        cmocka_unit_test(fp4_has_the_even_input_low_and_a_global_scale_of_three_kinds),
        cmocka_unit_test(bitsandbytes_has_the_even_code_high_and_groups_that_run_on),
        cmocka_unit_test(gguf_blocks_of_one_and_two_bits),
        cmocka_unit_test(the_library_knows_the_same_gguf_blocks),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
