#include "harness/kernel_cases.h"

#include "harness/random_cases.h"

struct op_case matrix_op_case(const struct op_kind *kind, int64_t tokens, int64_t inputs,
                              int64_t outputs)
{
    return (struct op_case){kind,
                            tokens,
                            MIRCUDA_BF16,
                            common_layer(inputs, outputs),
                            .top_k = 5,
                            .multiplier = 0.7f,
                            .id_dtype = MIRCUDA_I32};
}

struct op_case moe_op_case(const struct op_kind *kind, int64_t tokens, int64_t hidden,
                           int64_t width, int32_t experts, int32_t top_k)
{
    struct moe_case layer = common_moe(MIRCUDA_MOE_FROM_SCORES);
    layer.recipe.hidden = hidden;
    layer.recipe.width = width;
    layer.recipe.routing.experts = experts;
    layer.recipe.routing.top_k = top_k;
    layer.recipe.shared_width = layer.recipe.shared_gate = layer.options.residual = false;
    return (struct op_case){kind, tokens, MIRCUDA_BF16, .moe = layer};
}

// The library goes by the table's room, so each is far from where it would choose otherwise.
struct op_case attention_op_case(enum attention_path path, int64_t sequences)
{
    static const struct attention_call calls[ATTENTION_PATHS] = {
        [IN_ONE_BLOCK] = {.context = 45, .page_size = 16, .capacity = 48},
        [IN_A_CLUSTER] = {.context = 300, .page_size = 16, .capacity = 320},
        [BY_STREAM_K] = {.context = 600, .page_size = 16, .capacity = 200000},
    };
    return (struct op_case){&attention_op, sequences, MIRCUDA_BF16,
                            .attention = {{.heads = 8,
                                           .kv_heads = 2,
                                           .head_size = 64,
                                           .qk_norm = true,
                                           .norm_epsilon = 1e-6f,
                                           .rotary_size = 64,
                                           .sinks_dtype = MIRCUDA_F32},
                                          calls[path]}};
}

struct op_case with_new_tokens(int32_t count, struct op_case asked)
{
    asked.attention.params.max_new_tokens = asked.attention.call.new_tokens = count;
    return asked;
}

struct op_case gathered(struct op_case asked)
{
    asked.layer.recipes[0].order = asked.moe.recipe.up.order = ORDER_SHUFFLED;
    return asked;
}

struct op_case with_fp8(struct op_case asked)
{
    struct random_recipe *recipe =
        asked.moe.recipe.up.format ? &asked.moe.recipe.up : asked.layer.recipes;
    *recipe = (struct random_recipe){MIRCUDA_FORMAT_FP8,
                                     .inputs = recipe->inputs,
                                     recipe->outputs,
                                     128,
                                     MIRCUDA_F32,
                                     .block_rows = 128,
                                     .activations = MIRCUDA_ACTIVATIONS_FP8_BLOCKS};
    return asked;
}

struct op_case with_norm(struct op_case asked)
{
    asked.layer.options.rms_norm = asked.layer.options.residual = true;
    return asked;
}

struct op_case from_input(struct op_case asked)
{
    asked.moe.options.start = MIRCUDA_MOE_FROM_INPUT;
    asked.moe.recipe.shared_width = asked.moe.recipe.width;
    asked.moe.recipe.shared_gate = asked.moe.options.residual = true;
    return asked;
}

struct op_case of_type(mircuda_dtype dtype, struct op_case asked)
{
    asked.dtype = dtype;
    return asked;
}

struct op_case of_kind(mircuda_experts_kind kind, struct op_case asked)
{
    asked.experts = kind;
    return asked;
}

// Heads that fill no whole MMA, several row groups, padding and empty sequences.
static struct op_case uneven(struct op_case asked)
{
    asked.attention.params.head_size = 72;
    asked.attention.call.lengths = LENGTHS_RANDOM;
    asked.attention.call.ragged = true;
    asked.attention.call.angle_id_dtype = MIRCUDA_I64;
    return with_new_tokens(9, asked);
}

// The kinds take turns at the decode and the batched kernels.
static struct op_case decoder_case(int kind)
{
    const struct drawn_format format = decoder_format(kind);
    struct op_case asked = matrix_op_case(&linear_op, kind % 2 ? 70 : 3, 0, 0);
    asked.layer.recipes[0] = format.recipe;
    asked.layer.recipes[0].inputs = roundup(1160, format.input_multiple);
    asked.layer.recipes[0].outputs = 136;
    asked.layer.from_device = true;
    return asked;
}

static struct op_case with_nvfp4_experts(struct op_case asked)
{
    asked.moe.recipe.up = (struct random_recipe){MIRCUDA_FORMAT_NVFP4, .group_size = 16,
                                                 MIRCUDA_F8_E4M3, .global = GLOBAL_FACTOR};
    return asked;
}

// Past 8 tokens, its two levels of scales have a converter of their own.
static struct op_case with_q4_k(struct op_case asked)
{
    struct random_recipe *recipe = asked.layer.recipes;
    *recipe = (struct random_recipe){GGUF_FORMAT(Q4_K), .inputs = recipe->inputs, recipe->outputs,
                                     .extremes = true};
    return asked;
}

static struct op_case with_activations(mircuda_activations activations, struct op_case asked)
{
    asked.layer.options.activations = asked.moe.options.activations = activations;
    return asked;
}

struct op_case kernel_case(int index)
{
    if (index >= KERNEL_CASES - DECODER_KINDS)
        return decoder_case(index - (KERNEL_CASES - DECODER_KINDS));
    const struct op_case all[] = {
        matrix_op_case(&linear_op, 1, 4096, 136),
        matrix_op_case(&linear_op, 13, 4096, 136),
        matrix_op_case(&linear_op, 70, 1160, 136),
        matrix_op_case(&linear_op, 3, 333, 75),
        with_norm(matrix_op_case(&linear_op, 2, 1160, 136)),
        gathered(matrix_op_case(&linear_op, 20, 1160, 136)),
        of_type(MIRCUDA_F32, matrix_op_case(&linear_op, 9, 1160, 136)),
        with_fp8(matrix_op_case(&linear_op, 70, 1160, 136)),
        with_q4_k(matrix_op_case(&linear_op, 13, 1280, 136)),
        with_activations(MIRCUDA_ACTIVATIONS_FP8,
                         with_norm(matrix_op_case(&linear_op, 150, 520, 136))),
        with_activations(MIRCUDA_ACTIVATIONS_INT8,
                         gathered(matrix_op_case(&linear_op, 150, 520, 136))),
        gathered(matrix_op_case(&dequantize_op, 9, 333, 75)),
        matrix_op_case(&normalize_op, 5, 2816, 0),
        matrix_op_case(&quantize_op, 37, 328, 0),
        matrix_op_case(&refine_op, 2, 328, 2100),
        matrix_op_case(&head_op, 2, 136, 1100),
        matrix_op_case(&head_op, 1, 131, 300),
        moe_op_case(&select_op, 9, 0, 0, 60, 4),
        of_kind(MIRCUDA_EXPERTS_PAIR, moe_op_case(&experts_op, 18, 264, 72, 4, 2)),
        of_kind(MIRCUDA_EXPERTS_GATED, moe_op_case(&experts_op, 2, 264, 72, 4, 2)),
        of_kind(MIRCUDA_EXPERTS_REDUCE, moe_op_case(&experts_op, 2, 136, 264, 4, 2)),
        from_input(moe_op_case(&moe_op, 1, 264, 136, 4, 2)),
        moe_op_case(&moe_op, 3, 264, 136, 36, 33), // one block selects and groups
        moe_op_case(&moe_op, 24, 264, 136, 4, 2),
        gathered(moe_op_case(&moe_op, 18, 264, 136, 4, 2)),
        with_nvfp4_experts(moe_op_case(&moe_op, 1, 272, 144, 4, 2)),
        with_nvfp4_experts(moe_op_case(&moe_op, 24, 272, 144, 4, 2)),
        with_activations(MIRCUDA_ACTIVATIONS_FP8,
                         with_nvfp4_experts(moe_op_case(&moe_op, 90, 528, 144, 2, 2))),
        with_activations(MIRCUDA_ACTIVATIONS_INT8, moe_op_case(&moe_op, 140, 136, 520, 4, 2)),
        attention_op_case(IN_A_CLUSTER, 1),
        uneven(attention_op_case(IN_ONE_BLOCK, 3)),
        uneven(attention_op_case(IN_A_CLUSTER, 2)),
        uneven(attention_op_case(BY_STREAM_K, 3)),
    };
    _Static_assert(LENGTH(all) + DECODER_KINDS == KERNEL_CASES, "the header counts them");
    return all[index];
}

struct op_case operation_case(int index)
{
    enum { TOKENS = OPERATION_TOKENS, MODEL = 256, VOCABULARY = 1000 };
    const struct op_case experts = {&experts_op, TOKENS, MIRCUDA_BF16,
                                    .moe = common_moe(MIRCUDA_MOE_FROM_IDS)};
    struct op_case normed = {&moe_op, TOKENS, MIRCUDA_BF16,
                             .moe = common_moe(MIRCUDA_MOE_FROM_INPUT)};
    normed.moe.recipe.norm_dtype = MIRCUDA_BF16;
    struct op_case scored = {&moe_op, TOKENS, MIRCUDA_BF16,
                             .moe = common_moe(MIRCUDA_MOE_FROM_SCORES)};
    struct mircuda_routing *routing = &scored.moe.recipe.routing;
    routing->scoring = MIRCUDA_SCORING_SIGMOID;
    routing->choice_bias_dtype = routing->expert_scale_dtype = MIRCUDA_F32;
    // One sequence then takes the largest cluster.
    struct op_case clustered = attention_op_case(IN_A_CLUSTER, TOKENS);
    struct op_case streamed = attention_op_case(BY_STREAM_K, TOKENS);
    clustered.attention.call.context = 1000;
    clustered.attention.call.lengths = streamed.attention.call.lengths = LENGTHS_FALLING;
    const struct op_case all[] = {
        matrix_op_case(&linear_op, TOKENS, 4096, 256), // so that blocks share K
        normed,
        scored,
        of_kind(MIRCUDA_EXPERTS_GATED, experts),
        of_kind(MIRCUDA_EXPERTS_REDUCE, experts),
        {&select_op, TOKENS, MIRCUDA_F32, .moe = scored.moe},
        matrix_op_case(&normalize_op, TOKENS, MODEL, 0),
        matrix_op_case(&dequantize_op, TOKENS, MODEL, VOCABULARY),
        matrix_op_case(&quantize_op, VOCABULARY, MODEL, 0),
        matrix_op_case(&refine_op, TOKENS, MODEL, VOCABULARY),
        matrix_op_case(&head_op, TOKENS, MODEL, VOCABULARY),
        clustered,
        streamed,
    };
    _Static_assert(LENGTH(all) == OPERATION_CASES, "the header counts them");
    struct op_case asked = all[index];
    asked.bits_only = true;
    return asked;
}
