// Mixture-of-experts blocks: each model's routing, each naming of experts, and the refusals.
#include <inttypes.h>

#include "checkpoint/fixture.h"
#include "runtime/numbers.h"

// The block `b` has 8 experts of width 2 and a hidden size of 16, and picks 2. Of experts with
// tensors of their own, the first and the last stand for all.
#define MODEL(type)                                                                                \
    "'model_type':'" type "','hidden_size':16,'intermediate_size':2,'num_experts':8,"              \
    "'num_experts_per_tok':2"
#define UNGATED(path, stack, width)                                                                \
    " b." path ".up_proj.weight:F16:" stack width ",16 b." path ".down_proj.weight:F16:" stack     \
    "16," width
#define GATED(path, stack, width)                                                                  \
    " b." path ".gate_proj.weight:F16:" stack width ",16" UNGATED(path, stack, width)
#define ROUTER " b.gate.weight:F16:8,16"
#define CHOICE_BIAS " b.gate.e_score_correction_bias:F32:8"
#define EXPERTS GATED("experts.0", "", "2") GATED("experts.7", "", "2")
#define QWEN_SHARED GATED("shared_expert", "", "2") " b.shared_expert_gate.weight:F16:1,16"
#define GEMMA_ROUTER                                                                               \
    " b.router.proj.weight:F16:8,16 b.router.scale:F16:16 b.router.per_expert_scale:BF16:8"
#define OSS_ROUTER " b.router.weight:F16:8,16 b.router.bias:F16:8"
#define FUSED " b.experts.gate_up_proj:F16:8,16,4 b.experts.down_proj:F16:8,2,16"
#define FUSED_BIASES " b.experts.gate_up_proj_bias:F16:8,4 b.experts.down_proj_bias:F16:8,16"
#define ERNIE MODEL("ernie4_5_moe")
#define V4 MODEL("deepseek_v4") ",'quantization_config':{'quant_method':'fp8'}"
#define V4_FP8(name, shape)                                                                        \
    " b.shared_experts." name ".weight:F8_E4M3:" shape " b.shared_experts." name                   \
    ".scale:F8_E8M0:1,1"
#define V4_SHARED V4_FP8("w1", "2,16") V4_FP8("w3", "2,16") V4_FP8("w2", "16,2")

static mircuda_checkpoint *open_model(const char *fields, const char *tensors)
{
    char config[1024];
    snprintf(config, sizeof config, "{%s}", fields);
    write_text("config.json", config);
    write_tensors("model.safetensors", tensors);
    return open_checkpoint(".");
}

// `block` is what differs from plain softmax routing, and `expert` the last expert's gate and up:
// each one's tensor, format, and first row + count * step.
static const struct good_block {
    const char *config, *tensors, *block, *expert;
} accepted[] = {
    {MODEL("mixtral"),
     ROUTER " b.experts.0.w3.weight:F16:2,16 b.experts.7.w1.weight:F16:2,16 "
            "b.experts.7.w3.weight:F16:2,16 b.experts.7.w2.weight:F16:16,2",
     " renormalize silu", " experts.7.w1.weight plain 0+0*0 experts.7.w3.weight plain 0+0*0"},
    {MODEL("qwen2_moe") ",'shared_expert_intermediate_size':2", ROUTER EXPERTS QWEN_SHARED,
     " silu shared=2 shared_gate",
     " experts.7.gate_proj.weight plain 0+0*0 experts.7.up_proj.weight plain 0+0*0"},
    {MODEL("qwen3_next"), ROUTER EXPERTS QWEN_SHARED, " renormalize silu shared=2 shared_gate"},
    {MODEL("qwen3_moe") ",'norm_topk_prob':true,'moe_intermediate_size':3",
     ROUTER GATED("switch_mlp", "8,", "3"), " renormalize silu",
     " switch_mlp.gate_proj.weight plain 0+0*0 switch_mlp.up_proj.weight plain 0+0*0"},
    {MODEL("deepseek_v2") ",'n_group':2,'topk_group':1", ROUTER EXPERTS, " silu"},
    {MODEL("deepseek_v2") ",'topk_method':'group_limited_greedy','n_group':2,'topk_group':1,"
                          "'routed_scaling_factor':16,'n_shared_experts':2",
     ROUTER EXPERTS GATED("shared_experts", "", "4"),
     " groups=2 top_groups=1 weight_scale=16 silu shared=4"},
    {MODEL("deepseek_v3") ",'n_routed_experts':8,'n_group':4,'topk_group':2",
     ROUTER CHOICE_BIAS EXPERTS,
     " sigmoid groups=4 top_groups=2 best_two renormalize weight_scale=2.5 choice_bias=3 silu"},
    {MODEL("glm4_moe") ",'norm_topk_prob':false", ROUTER CHOICE_BIAS EXPERTS,
     " sigmoid weight_scale=1 choice_bias=3 silu"},
    {MODEL("nemotron_h") ",'moe_shared_expert_intermediate_size':5",
     ROUTER CHOICE_BIAS UNGATED("experts.0", "", "2") UNGATED("experts.7", "", "2")
         UNGATED("shared_experts", "", "5"),
     " sigmoid renormalize weight_scale=1 choice_bias=3 relu2 shared=5",
     " experts.7.up_proj.weight plain 0+0*0"},
    {"'model_type':'llama4','text_config':{" MODEL("llama4_text") "}",
     " b.router.weight:F16:8,16" FUSED GATED("shared_expert", "", "2"),
     " sigmoid on_input silu shared=2",
     " experts.gate_up_proj plain_transposed 0+2*1 experts.gate_up_proj plain_transposed 2+2*1"},
    {MODEL("gpt_oss") ",'swiglu_limit':5", OSS_ROUTER FUSED FUSED_BIASES,
     " renormalize router_bias clamped limit=5",
     " experts.gate_up_proj plain_transposed 0+2*2 experts.gate_up_proj plain_transposed 1+2*2"},
    {MODEL("gpt_oss"),
     OSS_ROUTER GATED("experts", "8,", "2") " b.experts.gate_proj.bias:F16:8,2 "
                                            "b.experts.up_proj.bias:F16:8,2 "
                                            "b.experts.down_proj.bias:F16:8,16",
     " renormalize router_bias clamped limit=7"},
    {MODEL("gemma4_text") ",'rms_norm_eps':0.5",
     GEMMA_ROUTER " b.experts.gate_up_proj:F16:8,4,16 b.experts.down_proj:F16:8,16,2",
     " renormalize score_scale=0.25 expert_scale=1 norm=0.5 gelu",
     " experts.gate_up_proj plain 0+2*1 experts.gate_up_proj plain 2+2*1"},
    {MODEL("gemma4_text"),
     GEMMA_ROUTER GATED("experts.switch_glu", "8,", "2") GATED("mlp", "", "4"),
     " renormalize score_scale=0.25 expert_scale=1 norm=1e-06 gelu"},
    {V4, ROUTER " b.gate.bias:F32:8" EXPERTS V4_SHARED,
     " sqrt_softplus renormalize weight_scale=1.5 choice_bias=3 clamped_silu limit=10 shared=2"},
    {V4 ",'swiglu_limit':3", ROUTER " b.gate.tid2eid:I64:5,2" EXPERTS V4_SHARED,
     " sqrt_softplus renormalize weight_scale=1.5 token_experts=5 clamped_silu limit=3 shared=2"},
    {"'model_type':'kimi_k25','text_config':{" MODEL("kimi_k2") ",'n_group':1,'topk_group':1}",
     ROUTER CHOICE_BIAS EXPERTS, " sigmoid renormalize weight_scale=2.5 choice_bias=3 silu"},
    {"'model_type':'minimax_m3_vl','text_config':{" MODEL("minimax_m2") "}",
     ROUTER " b.e_score_correction_bias:F32:8" EXPERTS GATED("shared_experts", "", "2"),
     " sigmoid renormalize weight_scale=2 choice_bias=3 clamped limit=7 shared=2"},
    {ERNIE, ROUTER " b.moe_statics.e_score_correction_bias:F32:1,8" EXPERTS,
     " renormalize choice_bias=3 silu"},
    {ERNIE ",'quantization':{'bits':4,'group_size':64}", ROUTER EXPERTS, " renormalize silu"},
};

static void assert_expert_is(const struct mircuda_expert *expert, const char *expected)
{
    const struct mircuda_matrix pair[] = {expert->gate, expert->up};
    char text[256] = "";
    for (const struct mircuda_matrix *m = pair + !pair->format; m < pair + 2; m++)
        sprintf(text + strlen(text), " %s %s %" PRId64 "+%" PRId64 "*%" PRId64,
                m->codes.name + strlen("b."), mircuda_format_name(m->format), m->first_row,
                m->row_count, m->row_step);
    assert_string_equal(text, expected);
}

static void describes_each_model(void **state)
{
    (void)state;
    for (const struct good_block *row = accepted; row < accepted + COUNT_OF(accepted); row++) {
        mircuda_checkpoint *checkpoint = open_model(row->config, row->tensors);
        struct mircuda_block block = {sizeof block};
        struct mircuda_expert expert;
        assert_ok(mircuda_checkpoint_block(checkpoint, "b", &block));
        assert_block_is(&block, row->block);
        assert_ok(mircuda_checkpoint_expert(checkpoint, "b", 7, &expert));
        if (row->expert)
            assert_expert_is(&expert, row->expert);
        mircuda_checkpoint_close(checkpoint);
    }
}

#define MLX(path, codes, groups)                                                                   \
    " " path ".weight:U32:" codes " " path ".scales:F16:" groups " " path ".biases:F16:" groups
#define MLX_UP(name) MLX("b.switch_mlp." name, "8,8,2", "8,8,2")
#define MLX_BLOCK                                                                                  \
    MLX("b.gate", "8,4", "8,1")                                                                    \
    MLX_UP("gate_proj") MLX_UP("up_proj") MLX("b.switch_mlp.down_proj", "8,16,1", "8,16,1")

static void slices_stacks_and_keeps_them_from_the_layers(void **state)
{
    (void)state;
    mircuda_checkpoint *checkpoint = open_model(
        MODEL("qwen3_moe") ",'moe_intermediate_size':8,'quantization':{'bits':4,'group_size':8,"
                           "'b.gate':{'bits':8,'group_size':16}}",
        MLX_BLOCK " a.gate_proj.scales:F16:1 c.gate.scales:F16:1 a.experts.0.w1.scales:F16:1"
                  " a.gate.scales:F16:1");
    assert_int_equal(mircuda_checkpoint_block_count(checkpoint), 2);
    assert_string_equal(mircuda_checkpoint_block_name(checkpoint, 0), "a");
    assert_string_equal(mircuda_checkpoint_block_name(checkpoint, 1), "b");
    assert_null(mircuda_checkpoint_block_name(checkpoint, 2));
    assert_int_equal(mircuda_checkpoint_layer_count(checkpoint), 2);
    assert_string_equal(mircuda_checkpoint_layer_name(checkpoint, 0), "a.gate_proj");
    assert_string_equal(mircuda_checkpoint_layer_name(checkpoint, 1), "c.gate");
    assert_ok(mircuda_checkpoint_matrix(checkpoint, "b.gate", mircuda_matrix()));

    struct mircuda_block block = {sizeof block};
    struct mircuda_expert expert;
    struct mircuda_tensor stack;
    assert_ok(mircuda_checkpoint_block(checkpoint, "b", &block));
    assert_ok(mircuda_checkpoint_expert(checkpoint, "b", 3, &expert));
    assert_true(block.router.bits == 8 && expert.down.bits == 4);
    assert_ok(mircuda_checkpoint_tensor(checkpoint, "b.switch_mlp.down_proj.biases", &stack));
    assert_int_equal(expert.down.offsets.bytes, 32);
    assert_ptr_equal(expert.down.offsets.data, (const char *)stack.data + 3 * 32);

    for (int index = -1; index <= 8; index += 9)
        assert_refused(mircuda_checkpoint_expert(checkpoint, "b", index, &expert),
                       MIRCUDA_ERROR_ARGUMENT, "index: expected 0 to 7");
    assert_refused(mircuda_checkpoint_block(checkpoint, "c", &block), MIRCUDA_ERROR_ARGUMENT,
                   "c: the checkpoint has no such");
    mircuda_checkpoint_close(checkpoint);
}

// Gives expert 3 of a gpt-oss block whose hidden size is 64 and whose width is 32.
static mircuda_checkpoint *open_gpt_oss(const char *settings, const char *experts,
                                        struct mircuda_expert *expert)
{
    char config[256], tensors[1024];
    snprintf(config, sizeof config,
             MODEL("gpt_oss") ",'hidden_size':64,'intermediate_size':32,'quantization_config':{%s}",
             settings);
    snprintf(tensors, sizeof tensors,
             "b.router.weight:F16:8,64 b.router.bias:F16:8 b.experts.gate_up_proj_bias:F16:8,64 "
             "b.experts.down_proj_bias:F16:8,64 %s",
             experts);
    mircuda_checkpoint *checkpoint = open_model(config, tensors);
    struct mircuda_block block = {sizeof block};
    assert_ok(mircuda_checkpoint_block(checkpoint, "b", &block));
    assert_ok(mircuda_checkpoint_expert(checkpoint, "b", 3, expert));
    assert_true(expert->up.first_row == 1 && expert->up.row_step == 2);
    assert_true(expert->down.inputs == 32 && expert->down.outputs == 64);
    assert_int_equal(mircuda_checkpoint_layer_count(checkpoint), 0);
    return checkpoint;
}

static void slices_fused_stacks_of_4_bit_floats(void **state)
{
    (void)state;
    struct mircuda_expert expert;
    struct mircuda_tensor stack;
    mircuda_checkpoint *checkpoint = open_gpt_oss(
        "'quant_method':'mxfp4'",
        "b.experts.gate_up_proj_blocks:U8:8,64,2,16 b.experts.gate_up_proj_scales:U8:8,64,2 "
        "b.experts.down_proj_blocks:U8:8,64,1,16 b.experts.down_proj_scales:U8:8,64,1",
        &expert);
    assert_int_equal(expert.gate.format, MIRCUDA_FORMAT_MXFP4);
    assert_ok(mircuda_checkpoint_tensor(checkpoint, "b.experts.gate_up_proj_blocks", &stack));
    assert_ptr_equal(expert.gate.codes.data, (const char *)stack.data + 3 * 64 * 32);
    mircuda_checkpoint_close(checkpoint);

    checkpoint = open_gpt_oss(
        "'quant_algo':'MIXED_PRECISION','quantized_layers':{'b.experts':{'quant_algo':'NVFP4'}}",
        "b.experts.gate_up_proj:U8:8,32,64 b.experts.gate_up_proj_weight_scale:F8_E4M3:8,4,64 "
        "b.experts.gate_up_proj_weight_scale_2:F32: b.experts.gate_up_proj_input_scale:F32: "
        "b.experts.down_proj:U8:8,16,64 b.experts.down_proj_weight_scale:F8_E4M3:8,2,64 "
        "b.experts.down_proj_weight_scale_2:F32:8",
        &expert);
    assert_int_equal(expert.gate.format, MIRCUDA_FORMAT_NVFP4_TRANSPOSED);
    assert_ok(
        mircuda_checkpoint_tensor(checkpoint, "b.experts.gate_up_proj_weight_scale_2", &stack));
    assert_ptr_equal(expert.up.global_scale.data, stack.data);
    assert_ok(mircuda_checkpoint_tensor(checkpoint, "b.experts.down_proj_weight_scale_2", &stack));
    assert_ptr_equal(expert.down.global_scale.data, (const float *)stack.data + 3);
    mircuda_checkpoint_close(checkpoint);
}

#define QWEN MODEL("qwen3_moe")
#define GLM MODEL("glm4_moe")

static const struct bad_block {
    const char *config, *tensors, *words;
    mircuda_status status; // 0 for MIRCUDA_ERROR_ARGUMENT
} bad_blocks[] = {
    {MODEL("novel"), EXPERTS, "routing of \"novel\"", MIRCUDA_ERROR_UNSUPPORTED},
    {MODEL("gpt_oss") ",'quantization_config':{'quant_algo':'MXFP4'}",
     OSS_ROUTER " b.experts.gate_up_proj:U8:8,8,4 b.experts.down_proj:U8:8,1,16",
     "mxfp4 experts that are stored as", MIRCUDA_ERROR_UNSUPPORTED},
    {QWEN ",'hidden_act':'relu'", EXPERTS, "hidden_act", MIRCUDA_ERROR_UNSUPPORTED},
    {GLM ",'scoring_func':'softmax'", EXPERTS, "scoring_func", MIRCUDA_ERROR_UNSUPPORTED},
    {GLM ",'topk_method':'greedy'", EXPERTS, "topk_method", MIRCUDA_ERROR_UNSUPPORTED},
    {MODEL("deepseek_v2") ",'norm_topk_prob':true", EXPERTS, "norm_topk_prob",
     MIRCUDA_ERROR_UNSUPPORTED},
    {MODEL("gpt_oss") ",'swiglu_alpha':1", FUSED, "swiglu_alpha", MIRCUDA_ERROR_UNSUPPORTED},
    {MODEL("nemotron_h") ",'moe_latent_size':4", EXPERTS, "moe_latent_size",
     MIRCUDA_ERROR_UNSUPPORTED},
    {MODEL("qwen3_5_moe") ",'norm_topk_prob':false", EXPERTS, "norm_topk_prob: false",
     MIRCUDA_ERROR_UNSUPPORTED},
    {ERNIE ",'moe_norm_min':0.01", EXPERTS, "moe_norm_min", MIRCUDA_ERROR_UNSUPPORTED},

    {"", EXPERTS, "b: config.json: model_type: expected", MIRCUDA_ERROR_FILE},
    {QWEN ",'n_routed_experts':9", EXPERTS, "one value, got 8 and 9", MIRCUDA_ERROR_FILE},
    {GLM ",'routed_scaling_factor':NaN", EXPERTS, "positive finite", MIRCUDA_ERROR_FILE},
    {MODEL("deepseek_v2") ",'topk_method':'group_limited_greedy'", EXPERTS,
     "n_group|num_expert_group: expected", MIRCUDA_ERROR_FILE},

    {"'model_type':'mixtral','num_experts':1025", EXPERTS, "expected 1 to 1024, got 1025"},
    {"'model_type':'mixtral','num_experts':8,'top_k_experts':9", EXPERTS, "expected 1 to 8"},
    {GLM ",'n_group':3", EXPERTS, "n_group: expected equal groups"},
    {GLM ",'n_group':8,'topk_group':2", EXPERTS, "at least two experts in a group"},

    {QWEN, EXPERTS, "b.gate: the checkpoint has no"},
    {QWEN, " b.gate.weight:F16:9,16" EXPERTS, "b.gate.weight: expected 16 inputs and 8 outputs"},
    {QWEN ",'moe_intermediate_size':3", ROUTER EXPERTS, "3 outputs from config.json, got 16 and 2"},
    {QWEN, ROUTER GATED("experts.0", "", "2"), "b.experts.7.gate_proj: the checkpoint has no"},
    {QWEN, ROUTER GATED("switch_mlp", "9,", "2"), "stack of the 8 experts in the settings, got 9"},
    {QWEN, ROUTER EXPERTS " b.experts.8.up_proj.weight:F16:1", "b.experts.8.up_proj.weight: a"},
    {QWEN, ROUTER EXPERTS QWEN_SHARED, "b.shared_expert"},
    {QWEN, ROUTER EXPERTS CHOICE_BIAS, "e_score_correction_bias: a qwen3_moe block"},
    {QWEN, ROUTER EXPERTS " b.experts.3.act.scales:F16:2", "b.experts.3.act.scales: a qwen3_moe"},
    {QWEN, ROUTER EXPERTS " b.experts.act_fn.scales:F16:2", "b.experts.act_fn.scales: a"},
    {QWEN, ROUTER EXPERTS " b.input_rotation:F16:16,16", "b.input_rotation: a"},
    {QWEN, ROUTER EXPERTS " b.gate.lora_A.weight:F16:1", "b.gate.lora_A.weight: the format"},
    {QWEN, ROUTER GATED("switch_mlp", "8,", "2") " b.switch_mlp.up_proj.lora_a:F16:1",
     "b.switch_mlp.up_proj.lora_a: the format"},
    {MODEL("qwen3_next"), ROUTER EXPERTS QWEN_SHARED " b.shared_expert.act.scales:F16:2",
     "b.shared_expert.act.scales: a"},
    {MODEL("gpt_oss"), OSS_ROUTER FUSED FUSED_BIASES " b.experts.down_proj_scale:F16:8",
     "b.experts.down_proj_scale: the format"},
    {MODEL("gemma4_text"), GEMMA_ROUTER GATED("experts", "8,", "2") " b.router.shift:F16:8",
     "b.router.shift: a"},
    {V4, ROUTER " b.gate.tid2eid:I64:5,3" EXPERTS, "tid2eid: expected I32 or I64 [vocabulary, 2]"},
    {GLM, ROUTER CHOICE_BIAS EXPERTS " b.gate.tid2eid:I64:5,2", "b.gate.tid2eid: a glm4_moe"},
    {GLM, ROUTER CHOICE_BIAS EXPERTS " b.e_score_correction_bias:F32:8",
     "b.e_score_correction_bias: a"},
    {ERNIE, ROUTER EXPERTS, "moe_statics.e_score_correction_bias: expected this tensor"},
    {GLM, ROUTER EXPERTS, "e_score_correction_bias: expected this tensor"},
    {GLM, ROUTER EXPERTS " b.gate.e_score_correction_bias:F32:7", "F32 [8], got 28 bytes"},
    {MODEL("nemotron_h"), ROUTER CHOICE_BIAS EXPERTS, "b.experts.7.gate_proj.weight: a nemotron_h"},
    {MODEL("gpt_oss"), OSS_ROUTER FUSED, "b.experts.gate_up_proj: expected a bias"},
    {QWEN ",'moe_intermediate_size':3", ROUTER FUSED, "gate_up_proj: expected 16 inputs and 6"},
    {QWEN, ROUTER " b.switch_mlp.fc1.weight:F16:8,2,16", "fc1: expected experts with a gate"},
};

static void lists_a_bad_block_and_refuses_it_by_name(void **state)
{
    (void)state;
    for (const struct bad_block *row = bad_blocks; row < bad_blocks + COUNT_OF(bad_blocks); row++) {
        mircuda_checkpoint *checkpoint = open_model(row->config, row->tensors);
        struct mircuda_block block = {sizeof block};
        assert_int_equal(mircuda_checkpoint_block_count(checkpoint), 1);
        assert_refused(mircuda_checkpoint_block(checkpoint, "b", &block),
                       row->status ? row->status : MIRCUDA_ERROR_ARGUMENT, row->words);
        mircuda_checkpoint_close(checkpoint);
    }
}

static void names_the_expert_that_fits_no_bank(void **state)
{
    (void)state;
    mircuda_checkpoint *checkpoint = open_model(
        QWEN ",'quantization_config':{'quant_method':'fp8'}",
        ROUTER GATED(
            "experts.7", "",
            "2") " b.experts.0.gate_proj.weight:F16:2,16 "
                 "b.experts.0.up_proj.weight:F16:2,16 b.experts.0.down_proj.weight:F8_E4M3:16,2 "
                 "b.experts.0.down_proj.weight_scale:F32:");
    mircuda_layout *layouts[2];
    for (int i = 0; i < 2; i++) {
        struct mircuda_expert expert;
        assert_ok(mircuda_checkpoint_expert(checkpoint, "b", 7 * i, &expert));
        assert_ok(mircuda_layout_create(NULL, mircuda_weights_params(.matrices = {&expert.down}),
                                        &layouts[i]));
    }
    mircuda_checkpoint_close(checkpoint);
    assert_refused(mircuda_layout_merge(layouts[0], layouts[1]), MIRCUDA_ERROR_UNSUPPORTED,
                   "b.experts.7.down_proj.weight: expected the same shape, bits and types as "
                   "b.experts.0.down_proj.weight");
    for (int i = 0; i < 2; i++)
        mircuda_layout_destroy(layouts[i]);
}

#define NOVEL "'model_type':'novel'"
#define NOVEL_FP8 NOVEL ",'quantization_config':{'quant_method':'fp8'}"
#define NOVEL_CHANNELS(format, type, bits)                                                         \
    NOVEL ",'quantization_config':{'quant_method':'compressed-tensors','format':'" format "',"     \
          "'config_groups':{'g':{'targets':['Linear'],'weights':{'type':'" type "',"               \
          "'num_bits':" bits ",'symmetric':true,'strategy':'channel'}}}}"
#define TWO_EXPERTS GATED("experts.0", "", "2") GATED("experts.1", "", "2")
#define FP8_STACKS(gate_up, down)                                                                  \
    " b.experts.gate_up_proj:F8_E4M3:2," gate_up " b.experts.gate_up_proj_scale_inv:F32:2,1,1"     \
    " b.experts.down_proj:F8_E4M3:2," down " b.experts.down_proj_scale_inv:F32:2,1,1"

// Each has two experts. `expert` is as in `accepted`, or else the words of a refusal.
static const struct stored {
    const char *config, *tensors, *expert;
    mircuda_gate_rows gate_rows;
    mircuda_status status;
} stored[] = {
    {NOVEL, TWO_EXPERTS " b.router.odd:F16:3 b.experts.e_score_correction_bias:F32:2",
     " experts.1.gate_proj.weight plain 0+0*0 experts.1.up_proj.weight plain 0+0*0"},
    {"", UNGATED("experts.0", "", "2") UNGATED("experts.1", "", "2"),
     " experts.1.up_proj.weight plain 0+0*0"},
    {NOVEL, " b.switch_mlp.fc1.weight:F16:2,2,16 b.switch_mlp.fc2.weight:F16:2,16,2",
     " switch_mlp.fc1.weight plain 0+0*0"},
    {NOVEL, " b.experts.up_proj:F16:2,2,16 b.experts.down_proj:F16:2,16,2",
     " experts.up_proj plain 0+0*0"},
    {NOVEL,
     " b.gate_proj.weight:F16:2,2,16 b.up_proj.weight:F16:2,2,16"
     " b.down_proj.weight:F16:2,16,2 b.gate.weight:F16:2,16",
     " gate_proj.weight plain 0+0*0 up_proj.weight plain 0+0*0"},
    {NOVEL, " b.experts.w13_weight:F16:2,4,16 b.experts.w2_weight:F16:2,16,2",
     " experts.w13_weight plain 0+2*2 experts.w13_weight plain 1+2*2", MIRCUDA_GATE_ROWS_FIRST},
    {NOVEL_FP8, FP8_STACKS("4,16", "16,2") " b.experts.down_proj_activation_scale:F32:2",
     " experts.gate_up_proj fp8 0+2*2 experts.gate_up_proj fp8 1+2*2", MIRCUDA_GATE_ROWS_EVEN},
    {NOVEL_FP8, FP8_STACKS("16,4", "2,16"),
     " experts.gate_up_proj fp8_transposed 0+2*1 experts.gate_up_proj fp8_transposed 2+2*1",
     MIRCUDA_GATE_ROWS_FIRST},
    {NOVEL_CHANNELS("float-quantized", "float", "8"),
     " b.input_linear.weight:F8_E4M3:2,4,16 b.input_linear.weight_scale:BF16:2,4,1"
     " b.output_linear.weight:F8_E4M3:2,16,2 b.output_linear.weight_scale:BF16:2,16,1",
     " input_linear.weight fp8 0+2*1 input_linear.weight fp8 2+2*1"},
    {NOVEL_CHANNELS("pack-quantized", "int", "4"),
     " b.input_linear.weight_packed:I32:2,16,2 b.input_linear.weight_scale:BF16:2,16,1"
     " b.input_linear.weight_shape:I32:3=2,10,10 b.output_linear.weight_packed:I32:2,16,1"
     " b.output_linear.weight_scale:BF16:2,16,1 b.output_linear.weight_shape:I32:2,2=10,8",
     " input_linear.weight_packed compressed-tensors 0+8*1"
     " input_linear.weight_packed compressed-tensors 8+8*1"},
    {MODEL("nemotron_h") ",'moe_latent_size':4",
     " b.experts.gate_up_proj:F16:2,16,4 b.experts.down_proj:F16:2,2,16",
     " experts.gate_up_proj plain_transposed 0+2*1 experts.gate_up_proj plain_transposed 2+2*1"},

    {NOVEL_FP8, FP8_STACKS("4,16", "16,2"), "which of its rows", 0, MIRCUDA_ERROR_UNSUPPORTED},
    {NOVEL, " b.experts.mlp.w1:F16:4,16", "names of its experts", 0, MIRCUDA_ERROR_UNSUPPORTED},
    {NOVEL_FP8, FP8_STACKS("6,16", "16,2"), "expected 4 outputs, twice", MIRCUDA_GATE_ROWS_FIRST,
     MIRCUDA_ERROR_ARGUMENT},
    {NOVEL, FP8_STACKS("4,16", "16,2"), "no quantization settings", MIRCUDA_GATE_ROWS_FIRST,
     MIRCUDA_ERROR_ARGUMENT},
    {NOVEL, TWO_EXPERTS, "gate_rows: expected", 3, MIRCUDA_ERROR_ARGUMENT},
    {NOVEL, TWO_EXPERTS " b.experts.1.act.scales:F16:2", "b.experts.1.act.scales: this is part", 0,
     MIRCUDA_ERROR_ARGUMENT},
    {NOVEL, TWO_EXPERTS " b.experts.1.up_proj_scale:F16:2", "up_proj_scale: this is part", 0,
     MIRCUDA_ERROR_ARGUMENT},
    {NOVEL, TWO_EXPERTS GATED("experts.3", "", "2"), "b.experts.3.down_proj.weight: this is", 0,
     MIRCUDA_ERROR_ARGUMENT},
};

static void gives_the_experts_whatever_the_routing(void **state)
{
    (void)state;
    for (const struct stored *row = stored; row < stored + COUNT_OF(stored); row++) {
        mircuda_checkpoint *checkpoint = open_model(row->config, row->tensors);
        struct mircuda_expert expert;
        int32_t count = 0;
        assert_int_equal(mircuda_checkpoint_block_count(checkpoint), 1);
        assert_int_equal(mircuda_checkpoint_layer_count(checkpoint), 0);
        mircuda_status status = mircuda_checkpoint_expert_count(checkpoint, "b", &count);
        if (!status)
            status = mircuda_checkpoint_stored_expert(checkpoint, "b", 1, row->gate_rows, &expert);
        if (row->status) {
            assert_refused(status, row->status, row->expert);
        } else {
            assert_ok(status);
            assert_int_equal(count, 2);
            assert_expert_is(&expert, row->expert);
        }
        mircuda_checkpoint_close(checkpoint);
    }
}

static void lists_the_rest_of_an_unknown_block_as_layers(void **state)
{
    (void)state;
    mircuda_checkpoint *checkpoint =
        open_model(NOVEL ",'quantization':{'bits':4,'group_size':8}",
                   MLX_BLOCK MLX("b.shared_experts.up_proj", "8,2", "8,2")
                       MLX("c.input_linear", "8,2", "8,2"));
    assert_int_equal(mircuda_checkpoint_block_count(checkpoint), 1);
    assert_int_equal(mircuda_checkpoint_layer_count(checkpoint), 3);
    assert_string_equal(mircuda_checkpoint_layer_name(checkpoint, 0), "b.gate");
    assert_string_equal(mircuda_checkpoint_layer_name(checkpoint, 1), "b.shared_experts.up_proj");
    mircuda_checkpoint_close(checkpoint);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        folder_test(describes_each_model),
        folder_test(slices_fused_stacks_of_4_bit_floats),
        folder_test(slices_stacks_and_keeps_them_from_the_layers),
        folder_test(lists_a_bad_block_and_refuses_it_by_name),
        folder_test(gives_the_experts_whatever_the_routing),
        folder_test(lists_the_rest_of_an_unknown_block_as_layers),
        folder_test(names_the_expert_that_fits_no_bank),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
