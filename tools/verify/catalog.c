#include "reference/gguf.h"
#include "verify/attention.h"
#include "verify/moe.h"

#define BF16 MIRCUDA_BF16
#define F16 MIRCUDA_F16
#define F32 MIRCUDA_F32
#define FORMAT(name) MIRCUDA_FORMAT_##name
#define ASKS(name) .activations = MIRCUDA_ACTIVATIONS_##name

// Formats that pack alike mostly share their activation type too, and with it their kernels.
static const struct {
    mircuda_dtype activations;
    struct random_recipe recipe; // format, bits, K, N, group size, scale type, bias type, order
} entries[] = {
    {BF16, {FORMAT(AWQ), 4, 1024, 264, 128, F16}},
    {F16, {FORMAT(AWQ), 4, 96, 72, 32, F16, F16}},
    {BF16, {FORMAT(AWQ), 4, 192, 64, 64, F16}},
    {BF16, {FORMAT(GPTQ_V1), 4, 320, 136, 128, F16, F16, ORDER_ASCENDING}},
    {BF16, {FORMAT(GPTQ_V1), 4, 1024, 96, 128, F16, .order = ORDER_SHUFFLED}},
    {F16, {FORMAT(GPTQ_V2), 4, 1000, 77, -1, F16}},
    {F16, {FORMAT(GPTQ_V1), 2, 416, 80, 32, F16}},
    {BF16, {FORMAT(GPTQ_V1), 3, 384, 96, 128, F16}},
    {BF16, {FORMAT(GPTQ_V1_GPTQMODEL_6), 3, 352, 160, 128, F16}},
    {F16, {FORMAT(GPTQ_V1), 8, 384, 100, 128, F16}},
    {F16, {FORMAT(MARLIN), 4, 384, 256, 128, F16}},
    {BF16, {FORMAT(MARLIN), 4, 256, 512, -1, F16}},
    {BF16, {FORMAT(COMPRESSED_TENSORS), 4, 333, 51, 37, BF16, BF16}},
    {BF16, {FORMAT(COMPRESSED_TENSORS), 8, 512, 72, -1, BF16, .symmetric = true}},
    {F16, {FORMAT(COMPRESSED_TENSORS), 5, 256, 45, 32, F32, F32, ORDER_UNEVEN}},
    {BF16, {FORMAT(MLX_AFFINE), 4, 576, 130, 64, BF16, BF16}},
    {BF16, {FORMAT(MLX_AFFINE), 6, 384, 72, 128, BF16}},
    {BF16, {FORMAT(PLAIN), 0, 520, 130, 0, BF16, BF16}},
    {BF16, {FORMAT(PLAIN_TRANSPOSED), 0, 264, 67, 0, BF16}},
    {F16, {FORMAT(PLAIN), 0, 200, 60, 0, F16}},
    {BF16, {FORMAT(FP8), 0, 320, 200, 128, F32, .block_rows = 128}},
    {BF16, {FORMAT(FP8), 0, 256, 136, 128, MIRCUDA_F8_E8M0, .block_rows = 128}},
    {F32, {FORMAT(BOOSTR_AWQ_FLOAT_ZEROS), 4, 1024, 136, 128, F32}},
    {F32, {FORMAT(BOOSTR_GPTQ_UNWRAPPED_ZEROS), 4, 512, 72, 64, F32, .order = ORDER_SHUFFLED}},
    {F32, {FORMAT(BOOSTR_SEQUENTIAL_OFFSETS), 4, 2048, 99, 128, F32}},
    {BF16, {FORMAT(FP8_DIVIDING), 0, 384, 200, 128, BF16, .block_rows = 128}},
    {BF16, {FORMAT(FP8_DIVIDING), 0, 320, 72, -1, F32}},
    {BF16, {FORMAT(FP8_TRANSPOSED), 0, 320, 200, 128, F32, .block_rows = 128}},
    {BF16, {FORMAT(FP8), 0, 352, 72, 32, MIRCUDA_U8}},
    {BF16, {FORMAT(MXFP4), 0, 416, 136, 32, MIRCUDA_U8, BF16}},
    {BF16, {FORMAT(NVFP4), 0, 336, 96, 16, MIRCUDA_F8_E4M3, .global = GLOBAL_DIVISOR}},
    {F16, {FORMAT(NVFP4_TRANSPOSED), 0, 320, 72, 16, MIRCUDA_F8_E4M3, .global = GLOBAL_FACTOR}},
    {BF16, {FORMAT(INT_QUANTIZED), 8, 384, 136, -1, BF16, .symmetric = true}},
    {BF16, {FORMAT(BITSANDBYTES_4BIT), 0, 384, 136, 64, MIRCUDA_U8}},
    {BF16, {GGUF_FORMAT(Q4_K), 0, 768, 136, .bias_dtype = F32}},
    {BF16, {GGUF_FORMAT(Q6_K), 0, 512, 104}},
    {F16, {GGUF_FORMAT(Q8_0), 0, 416, 72}},
    {F16, {GGUF_FORMAT(IQ4_XS), 0, 512, 72}},
    {BF16, {GGUF_FORMAT(IQ3_S), 0, 512, 72}},
    {BF16, {FORMAT(AWQ), 4, 1024, 136, 128, F16, ASKS(INT8)}},
    {BF16, {FORMAT(MXFP4), 0, 544, 136, 32, MIRCUDA_U8, BF16, ASKS(FP8)}},
    {BF16, {FORMAT(INT_QUANTIZED), 8, 520, 136, -1, BF16, .symmetric = true, ASKS(INT8)}},
    {BF16, {FORMAT(FP8), 0, 520, 136, -1, F32, ASKS(FP8)}},
};

const int trial_catalog_count = sizeof entries / sizeof *entries;

struct trial_case trial_catalog(int index)
{
    struct trial_case layer = {.recipes = {entries[index].recipe},
                               .options.input_dtype = entries[index].activations};
    layer.recipes[0].seed = index;
    return layer;
}

#define SIGMOID MIRCUDA_SCORING_SIGMOID
#define ACTIVATION(name) MIRCUDA_ACTIVATION_##name

static const struct {
    mircuda_dtype activations;
    struct random_block_recipe recipe; // hidden, width, routing, activation, then the formats
} blocks[] = {
    // Mixtral, with act-order.
    {F16,
     {256,
      384,
      {.experts = 8, .top_k = 2, .renormalize = true},
      ACTIVATION(SILU),
      {FORMAT(GPTQ_V1), 4, .group_size = 128, F16, .order = ORDER_SHUFFLED}}},
    // Qwen.
    {BF16,
     {256,
      128,
      {.experts = 60, .top_k = 4},
      ACTIVATION(SILU),
      {FORMAT(AWQ), 4, .group_size = 128, F16},
      .shared_width = 384,
      .shared_gate = true}},
    // DeepSeek-V3.
    {BF16,
     {256,
      192,
      {.experts = 32,
       .top_k = 6,
       SIGMOID,
       8,
       3,
       .weight_scale = 2.5f,
       F32,
       .renormalize = true,
       .groups_by_best_two = true},
      ACTIVATION(SILU),
      {FORMAT(FP8), .group_size = 128, F32, .block_rows = 128},
      .shared_width = 192}},
    // Gemma-4.
    {BF16,
     {320,
      192,
      {.experts = 24,
       .top_k = 8,
       .score_scale = 0.75f,
       .expert_scale_dtype = BF16,
       .renormalize = true},
      ACTIVATION(GELU_TANH),
      {FORMAT(MLX_AFFINE), 4, .group_size = 64, BF16},
      .router = {FORMAT(MLX_AFFINE), 8, .group_size = 64, BF16},
      .norm_dtype = BF16}},
    // gpt-oss.
    {BF16,
     {160,
      160,
      {.experts = 16, .top_k = 4, .renormalize = true},
      ACTIVATION(CLAMPED_SWIGLU),
      {FORMAT(MLX_AFFINE), 6, .group_size = 32, BF16, BF16},
      .router = {FORMAT(PLAIN), .scale_dtype = BF16, BF16}}},
    // Llama-4.
    {BF16,
     {200,
      136,
      {.experts = 16, .top_k = 1, SIGMOID},
      ACTIVATION(SILU),
      {FORMAT(COMPRESSED_TENSORS), 8, .group_size = -1, BF16, .symmetric = true},
      .shared = {FORMAT(PLAIN), .scale_dtype = BF16},
      .shared_width = 136,
      .weight_on_input = true}},
    // Nemotron-H.
    {F16,
     {192,
      100,
      {.experts = 20, .top_k = 3, SIGMOID, .choice_bias_dtype = F32, .renormalize = true},
      ACTIVATION(RELU_SQUARED),
      {FORMAT(COMPRESSED_TENSORS), 3, .group_size = 64, F16}}},
    // DeepSeek-V4.
    {BF16,
     {256,
      192,
      {.experts = 32,
       .top_k = 6,
       MIRCUDA_SCORING_SQRT_SOFTPLUS,
       .weight_scale = 1.5f,
       F32,
       .renormalize = true},
      ACTIVATION(CLAMPED_SILU),
      {FORMAT(FP8), .group_size = 128, F32, .block_rows = 128},
      .shared_width = 192}},
    // gpt-oss as released.
    {BF16,
     {352,
      160,
      {.experts = 16, .top_k = 4, .renormalize = true},
      ACTIVATION(CLAMPED_SWIGLU),
      {FORMAT(MXFP4), .group_size = 32, MIRCUDA_U8, BF16},
      .router = {FORMAT(PLAIN), .scale_dtype = BF16, BF16}}},
    // Qwen 3 in Q4_K_M.
    {BF16,
     {512,
      256,
      {.experts = 16, .top_k = 4, .renormalize = true},
      ACTIVATION(SILU),
      {GGUF_FORMAT(Q4_K)},
      .down = {GGUF_FORMAT(Q6_K)},
      .router = {FORMAT(PLAIN), .scale_dtype = F32}}},
};

const int moe_catalog_count = sizeof blocks / sizeof *blocks;

struct moe_case moe_catalog(int index)
{
    struct moe_case layer = {blocks[index].recipe, .options.dtype = blocks[index].activations};
    layer.recipe.seed = index;
    return layer;
}

#define NORM .qk_norm = true, .norm_epsilon = 1e-6f
#define PAGES(size) .lengths = LENGTHS_RANDOM, .page_size = (size)

// Where the table is much longer than the context, as in a server, the call takes two launches.
static const struct attention_case attentions[] = {
    // Llama.
    {{.dtype = BF16,
      .heads = 8,
      .kv_heads = 2,
      .head_size = 128,
      .rotary_size = 128,
      .angles_dtype = BF16,
      .follows_projection = true},
     {.context = 1500, PAGES(16), .capacity = 131072}},
    // Qwen 2, in transformers' cache and with left padding.
    {{.dtype = F16, .heads = 14, .kv_heads = 2, .head_size = 64, .rotary_size = 64},
     {.context = 700, PAGES(0), .layout = CACHE_BY_HEAD, .angle_id_dtype = MIRCUDA_I64}},
    // Qwen 3, checking drafted tokens.
    {{.dtype = BF16,
      .heads = 16,
      .kv_heads = 2,
      .head_size = 128,
      .max_new_tokens = 5,
      NORM,
      .rotary_size = 128},
     {.context = 400, .new_tokens = 5, PAGES(32), .capacity = 40960, .ragged = true}},
    // Gemma 2 and 3.
    {{.dtype = BF16,
      .heads = 4,
      .kv_heads = 2,
      .head_size = 256,
      .scale = 0.05f,
      NORM,
      .norm_adds_one = true,
      .rotary_size = 256,
      .window = 200,
      .soft_cap = 5},
     {.context = 500, PAGES(64), .layout = CACHE_BY_HEAD}},
    // gpt-oss.
    {{.dtype = BF16,
      .heads = 16,
      .kv_heads = 2,
      .head_size = 64,
      .rotary_size = 64,
      .window = 128,
      .sinks_dtype = BF16},
     {.context = 600, PAGES(16), .layout = CACHE_INTERLEAVED}},
    // GPT-J.
    {{.dtype = F16,
      .heads = 3,
      .kv_heads = 3,
      .head_size = 80,
      .rotary_size = 32,
      .rotary_pairs = true},
     {.context = 300, PAGES(1), .padded = true}},
};

const int attention_catalog_count = sizeof attentions / sizeof *attentions;

struct attention_case attention_catalog(int index)
{
    return attentions[index];
}
