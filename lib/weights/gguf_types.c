#include "weights/gguf_types.h"

#include "record/pack_args.h"

#define F16 .scale_type = TYPE_F16
#define TWO_LEVELS .scale_type = TYPE_U8, .super_type = TYPE_F16

// kernels_src/record/gguf.cuh reads the blocks.
static const struct mc_gguf_type types[MC_GGUF_TYPES] = {
    [GGUF_Q4_0] = {"q4_0", 32, 18, {TYPE_U4, 32, F16, .fixed_zero = 8}},
    [GGUF_Q4_1] = {"q4_1", 32, 20, {TYPE_U4, 32, F16, .offset_type = TYPE_F16}},
    [GGUF_Q5_0] = {"q5_0", 32, 22, {TYPE_U5, 32, F16, .fixed_zero = 16}},
    [GGUF_Q5_1] = {"q5_1", 32, 24, {TYPE_U5, 32, F16, .offset_type = TYPE_F16}},
    [GGUF_Q8_0] = {"q8_0", 32, 34, {TYPE_U8, 32, F16, .fixed_zero = 128}},
    [GGUF_Q2_K] = {"q2_k", 256, 84, {TYPE_U2, 16, TWO_LEVELS, .offset_type = TYPE_U8}},
    [GGUF_Q3_K] = {"q3_k", 256, 110, {TYPE_U3, 16, TWO_LEVELS, .fixed_zero = 4}},
    [GGUF_Q4_K] = {"q4_k", 256, 144, {TYPE_U4, 32, TWO_LEVELS, .offset_type = TYPE_U8}},
    [GGUF_Q5_K] = {"q5_k", 256, 176, {TYPE_U5, 32, TWO_LEVELS, .offset_type = TYPE_U8}},
    [GGUF_Q6_K] = {"q6_k", 256, 210, {TYPE_U6, 16, TWO_LEVELS, .fixed_zero = 32}},
    [GGUF_IQ4_NL] = {"iq4_nl", 32, 18, {TYPE_IQ4, 32, F16}},
    [GGUF_IQ4_XS] = {"iq4_xs", 256, 136, {TYPE_IQ4, 32, TWO_LEVELS}},
    [GGUF_MXFP4] = {"gguf_mxfp4", 32, 17, {TYPE_E2M1, 32, TYPE_E8M0}},
    [GGUF_NVFP4] = {"gguf_nvfp4", 64, 36, {TYPE_E2M1, 16, TYPE_E5M3}},
    [GGUF_Q1_0] = {"q1_0", 128, 18, {TYPE_U2, 128, F16, .fixed_zero = 1}},
    [GGUF_Q2_0] = {"q2_0", 64, 18, {TYPE_U2, 64, F16, .fixed_zero = 1}},
    [GGUF_TQ1_0] = {"tq1_0", 256, 54, {TYPE_U2, 256, F16, .fixed_zero = 1}},
    [GGUF_TQ2_0] = {"tq2_0", 256, 66, {TYPE_U2, 256, F16, .fixed_zero = 1}},
    [GGUF_IQ1_S] = {"iq1_s", 256, 50, {TYPE_ODD, 32, TWO_LEVELS}, 8},
    [GGUF_IQ1_M] = {"iq1_m", 256, 56, {TYPE_ODD, 16, TWO_LEVELS}, 8},
    [GGUF_IQ2_XXS] = {"iq2_xxs", 256, 66, {TYPE_IQ2, 32, TWO_LEVELS}, 8},
    [GGUF_IQ2_XS] = {"iq2_xs", 256, 74, {TYPE_IQ2, 16, TWO_LEVELS}, 8},
    [GGUF_IQ2_S] = {"iq2_s", 256, 82, {TYPE_IQ2, 16, TWO_LEVELS}, 8},
    [GGUF_IQ3_XXS] = {"iq3_xxs", 256, 98, {TYPE_IQ3, 32, TWO_LEVELS}, 4},
    [GGUF_IQ3_S] = {"iq3_s", 256, 110, {TYPE_ODD, 32, TWO_LEVELS}},
};

const struct mc_gguf_type *mc_gguf_type_of(mircuda_format format)
{
    const int64_t number = (int64_t)format - MIRCUDA_FORMAT_GGUF;
    return number >= 0 && number < MC_GGUF_TYPES && types[number].name ? &types[number] : NULL;
}

bool mircuda_format_block(mircuda_format format, int32_t *weights, int32_t *bytes)
{
    const struct mc_gguf_type *type = mc_gguf_type_of(format);
    if (type && weights)
        *weights = type->block_size;
    if (type && bytes)
        *bytes = type->block_bytes;
    return type;
}
