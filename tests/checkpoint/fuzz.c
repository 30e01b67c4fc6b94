#include "checkpoint/fuzz.h"

#include <sys/stat.h>

#include "checkpoint/file.h"
#include "runtime/numbers.h"

#define CONFIG(settings) "config.json", "{'dtype':'float16','quantization_config':{" settings "}}"
#define MODEL(type, more)                                                                          \
    "config.json", "{'model_type':'" type "','hidden_size':8,'intermediate_size':2,"               \
                   "'num_experts':4,'num_experts_per_tok':2," more "}"
#define CT(format, weights)                                                                        \
    CONFIG("'quant_method':'compressed-tensors','format':'" format "','ignore':['re:.*head'],"     \
           "'config_groups':{'a':{'targets':['Linear','Embedding','l'],'weights':{" weights "},"   \
           "'input_activations':{'type':'float','num_bits':8}}}")
#define EXPERT(path, stack)                                                                        \
    " b." path ".gate_proj.weight:F16:" stack "2,8 b." path ".up_proj.weight:F16:" stack           \
    "2,8 b." path ".down_proj.weight:F16:" stack "8,2"

static const struct example {
    const char *settings_file, *settings, *tensors;
} examples[FUZZ_SEEDS] = {
    {"quant_config.json", "{'w_bit':4,'q_group_size':32,'version':'GEMM','zero_point':true}",
     AWQ_LAYER " l.bias:F16:16"},
    {"quantize_config.json",
     "{'bits':4,'group_size':16,'sym':true,'desc_act':true,'model_file_base_name':'m',"
     "'dynamic':{'-:.*head':{},'+:(k|l)+$':{'group_size':8}}}",
     "l.qweight:I32:2,8 l.scales:F16:2,8 l.qzeros:I32:2,1=77777777 l.g_idx:I32:16=1,0"},
    {CONFIG("'quant_method':'gptq','bits':3,'group_size':-1,'meta':{'quantizer':['gptqmodel:6']}"),
     "l.qweight:I32:3,32 l.scales:F16:1,32 l.qzeros:I32:1,3"},
    {CONFIG("'quant_method':'gptq','checkpoint_format':'marlin','group_size':16"),
     "l.B:I32:1,128 l.s:F16:1,64"},
    {CT("pack-quantized", "'num_bits':4,'group_size':8,'symmetric':false,'actorder':'weight'"),
     "l.weight_packed:I32:8,2 l.weight_scale:BF16:8,2 l.weight_zero_point:I32:1,2 "
     "l.weight_g_idx:I32:16=ffffffff l.weight_shape:I64:2=8,0,10,0"},
    {CT("float-quantized", "'type':'float','num_bits':8,'strategy':'block',"
                           "'block_structure':[2,8]"),
     "l.weight:F8_E4M3:4,16 l.weight_scale:F32:2,2"},
    {CONFIG("'quant_method':'fp8','fmt':'e4m3','weight_block_size':[128,8],"
            "'activation_scheme':'dynamic','scale_fmt':'ue8m0'"),
     "l.weight:F8_E4M3:4,16 l.weight_scale_inv:U8:1,2"},
    {CONFIG("'bits':4,'group_size':64,'mode':'affine','k':false,'l':{'bits':8,'group_size':32}"),
     "l.weight:U32:2,8 l.scales:BF16:2,1 l.biases:BF16:2,1"},
    {CONFIG("'quant_method':'fp8','weight_scale_semantics':'inverse','rotation':null,"
            "'weight_block_size':[2,8],'dynamic':{'l':{'weight_scale_method':'row'}}"),
     "l.weight:F8_E4M3:4,16 l.weight_scale_inv:F32:4 l.input_scale:F32:"},
    {CONFIG("'quant_method':'auto-round','packing_format':'auto_round:auto_awq','bits':4,"
            "'group_size':64,'data_type':'int','extra_config':{'l':{'group_size':32},"
            "'.*head':{'bits':16},'k$':{'bits':8,'data_type':'fp','group_size':[2,8]}}"),
     AWQ_LAYER " act.scales:F16:64"},
    {"model.safetensors.index.json", "{'weight_map':{'l.weight':'model.safetensors'}}",
     "l.weight:F32:2,2 empty:I64:0,3 scalar:BOOL:"},
    {MODEL("deepseek_v3", "'n_group':2,'topk_group':1,'routed_scaling_factor':2.5,"
                          "'n_shared_experts':1,'topk_method':'noaux_tc'"),
     "b.gate.weight:F16:4,8 b.gate.e_score_correction_bias:F32:4" EXPERT("experts.0", "")
         EXPERT("experts.3", "") EXPERT("shared_experts", "")},
    {MODEL("qwen2_moe", "'norm_topk_prob':true,'shared_expert_intermediate_size':2"),
     "b.gate.weight:F16:4,8 b.shared_expert_gate.weight:F16:1,8" EXPERT("switch_mlp", "4,")
         EXPERT("shared_expert", "")},
    {MODEL("gpt_oss", "'swiglu_limit':7,'swiglu_alpha':1.702"),
     "b.router.weight:F16:4,8 b.router.bias:F16:4 b.experts.gate_up_proj:F16:4,8,4 "
     "b.experts.down_proj:F16:4,2,8 b.experts.gate_up_proj_bias:F16:4,4 "
     "b.experts.down_proj_bias:F16:4,8"},
    {MODEL("gemma4_text", "'rms_norm_eps':1e-6"),
     "b.router.proj.weight:F16:4,8 b.router.scale:F16:8 b.router.per_expert_scale:BF16:4 "
     "b.experts.gate_up_proj:F16:4,4,8 b.experts.down_proj:F16:4,8,2"},
    {MODEL("nemotron_h", "'quantization_config':{'quant_method':'fp8'}"),
     "b.gate.weight:F16:4,8 b.gate.e_score_correction_bias:F32:4 "
     "b.experts.up_proj.weight:F8_E4M3:4,2,8 b.experts.up_proj.weight_scale:F32:4 "
     "b.experts.down_proj.weight:F8_E4M3:4,8,2 b.experts.down_proj.weight_scale:F32:4"},
    {CT("nvfp4-pack-quantized",
        "'type':'float','num_bits':4,'strategy':'tensor_group','group_size':16"),
     "l.weight_packed:U8:2,16 l.weight_scale:F8_E4M3:2,2 l.weight_global_scale:F32:1"},
    {CT("int-quantized", "'type':'int','num_bits':8,'strategy':'channel','symmetric':false"),
     "l.weight:I8:2,16 l.weight_scale:F32:2,1 l.weight_zero_point:I8:2,1"},
    {CONFIG("'bits':8,'mode':'mxfp8','k':{'mode':'nvfp4','global_scale':true}"),
     "l.weight:U32:2,8 l.scales:U8:2,1 k.weight:U32:2,2 k.scales:U8:2,1 k.global_scale:F32:"},
    {"hf_quant_config.json",
     "{'quantization':{'quant_algo':'MIXED_PRECISION','quantized_layers':{'a':{'quant_algo':'NVFP4'"
     ",'group_size':16},'l':{'quant_algo':'FP8_PB_WO'}}}}",
     "a.b.weight:U8:2,8 a.b.weight_scale:F8_E4M3:2,1 a.b.weight_scale_2:F32: l.weight:F8_E4M3:2,8 "
     "l.weight_scale:F32:1,1,1,1"},
    {CONFIG("'quant_method':'quark','algo_config':[{'name':'awq'}],'global_quant_config':{},'layer_"
            "quant_config':{'*[k-m]':{'weight':{'dtype':'fp4','group_size':32}}}"),
     "l.weight:U8:2,16 l.weight_scale:U8:2,1"},
    {CONFIG("'quant_method':'fp8','expert_dtype':'fp4','moe_quant_algo':'NVFP4'"),
     "l.weight:I8:2,16 l.scale:F8_E8M0:2,1"},
    {CONFIG(BNB), "l.weight:U8:512,1" BNB_TABLES BNB_STATE},
    {MODEL("gpt_oss", "'hidden_size':32,'intermediate_size':32,'num_experts':2,'quantization_"
                      "config':{'quant_method':'mxfp4'}"),
     "b.router.weight:F16:2,32 b.router.bias:F16:2 b.experts.gate_up_proj_blocks:U8:2,64,1,16 "
     "b.experts.gate_up_proj_scales:U8:2,64,1 b.experts.gate_up_proj_bias:F16:2,64 "
     "b.experts.down_proj_blocks:U8:2,32,1,16 b.experts.down_proj_scales:U8:2,32,1 "
     "b.experts.down_proj_bias:F16:2,32"},
};

#define GGUF_MODEL(name)                                                                           \
    "general.architecture:8=" name " " name ".embedding_length:4=8 " name                          \
    ".expert_feed_forward_length:4=2 " name ".expert_count:4=4 " name ".expert_used_count:4=2"
#define GGUF_EXPERTS                                                                               \
    "b.ffn_gate_inp.weight:0:4,8 b.ffn_gate_up_exps.weight:1:4,4,8 b.ffn_down_exps.weight:1:4,8,2"
#define GGUF_SHARED                                                                                \
    " b.ffn_gate_shexp.weight:1:2,8 b.ffn_up_shexp.weight:1:2,8 b.ffn_down_shexp.weight:1:8,2"

// Each is the first of two files, of which the second counts only if the keys ask for it.
static const struct {
    const char *keys, *tensors;
} gguf_examples[] = {
    {"general.alignment:4=8 a:8=[x,yz] b:3=[-1,2] c:12=0.5 d:7=1",
     "l.weight:2:2,64 l.bias:0:2 l.scale:0:1"},
    {"split.no:2=0 split.count:2=2 split.tensors.count:5=3", "l.weight:12:1,256 k.weight:39:2,32"},
    {"", "l.weight:43:2,16 l.scale:0:1 stack.weight:8:2,2,32"},
    {GGUF_MODEL(
         "deepseek2") " deepseek2.expert_gating_func:4=2 deepseek2.expert_group_count:4=2 "
                      "deepseek2.expert_group_used_count:4=1 deepseek2.expert_shared_count:4=[0,1] "
                      "deepseek2.expert_weights_scale:6=2.5 deepseek2.expert_weights_norm:7=1",
     GGUF_EXPERTS GGUF_SHARED " b.exp_probs_b.bias:0:4"},
    {GGUF_MODEL("qwen2moe"), GGUF_EXPERTS GGUF_SHARED " b.ffn_gate_inp_shexp.weight:0:8"},
    {GGUF_MODEL("gemma4"), GGUF_EXPERTS " b.ffn_gate_inp.scale:0:8 b.ffn_down_exps.scale:0:4"},
};
#define FIRST_GGUF "m-00001-of-00002.gguf"

static const char *weights_file(enum fuzz_target target)
{
    return target == FUZZ_GGUF ? FIRST_GGUF : "model.safetensors";
}

// With no name, the example's folder.
static struct mc_path path_in(int example, const char *name)
{
    return mc_path((char[]){(char)('a' + example), 0}, name);
}

static struct mc_path replaced_file(enum fuzz_target target, int example)
{
    return path_in(example, target == FUZZ_SETTINGS ? examples[example].settings_file
                                                    : weights_file(target));
}

static void read_seed(enum fuzz_target target, int example, struct fuzz_input *seed)
{
    FILE *file = fopen(replaced_file(target, example).chars, "rb");
    assert_non_null(file);
    seed->data[0] = example;
    seed->bytes = 1;
    uint64_t length;
    if (target == FUZZ_SAFETENSORS && fread(&length, sizeof length, 1, file)) {
        seed->bytes += fread(seed->data + 1, 1, length, file);
        seed->data[seed->bytes++] = '\n';
    }
    seed->bytes += fread(seed->data + seed->bytes, 1, FUZZ_MAX_BYTES - seed->bytes, file);
    fclose(file);
}

static void write_safetensors_example(int i)
{
    write_text(path_in(i, examples[i].settings_file).chars, examples[i].settings);
    write_tensors(path_in(i, "model.safetensors").chars, examples[i].tensors);
    // Beside model.safetensors, an index is read only on request.
    if (strstr(examples[i].settings_file, "index"))
        write_text(path_in(i, "config.json").chars,
                   "{'transformers_weights':'model.safetensors.index.json'}");
}

static void write_gguf_example(int i)
{
    const size_t row = i % COUNT_OF(gguf_examples);
    write_gguf(path_in(i, FIRST_GGUF).chars, gguf_examples[row].keys, gguf_examples[row].tensors);
    write_gguf(path_in(i, "m-00002-of-00002.gguf").chars, "split.no:2=1 split.count:2=2", "e:0:0");
}

void fuzz_prepare(enum fuzz_target target, struct fuzz_input seeds[FUZZ_SEEDS])
{
    for (int i = 0; i < FUZZ_SEEDS; i++) {
        assert_false(mkdir(path_in(i, "").chars, 0700));
        (target == FUZZ_GGUF ? write_gguf_example : write_safetensors_example)(i);
        read_seed(target, i, &seeds[i]);
    }
}

static bool accepted(mircuda_status status, mircuda_status *refusal)
{
    if (status) {
        assert_true(status == MIRCUDA_ERROR_FILE || status == MIRCUDA_ERROR_ARGUMENT ||
                    status == MIRCUDA_ERROR_UNSUPPORTED);
        *refusal = status;
    }
    return !status;
}

// Sanitizers do not watch mapped files, so the bounds are checked here.
static void check_tensor(const mircuda_checkpoint *checkpoint, const struct mircuda_tensor *tensor)
{
    if (!tensor->data)
        return;
    struct mircuda_tensor whole;
    assert_ok(mircuda_checkpoint_tensor(checkpoint, tensor->name, &whole));
    size_t bytes = mircuda_dtype_size(tensor->dtype);
    for (int axis = 0; axis < tensor->rank; axis++)
        bytes *= tensor->shape[axis];
    assert_int_equal(tensor->bytes, bytes);
    const uintptr_t offset = (uintptr_t)tensor->data - (uintptr_t)whole.data;
    assert_true(bytes <= whole.bytes && offset <= whole.bytes - bytes);
}

static void check_matrix(const mircuda_checkpoint *checkpoint, const struct mircuda_matrix *m)
{
    if (m->format)
        assert_ok(mircuda_matrix_check(m));
    const struct mircuda_tensor tensors[] = {
        m->codes, m->scales,       m->zeros, m->offsets,      m->group_index,
        m->bias,  m->global_scale, m->table, m->nested_table, m->nested_scales};
    for (size_t i = 0; i < sizeof tensors / sizeof *tensors; i++)
        check_tensor(checkpoint, &tensors[i]);
}

static void check_expert(const mircuda_checkpoint *checkpoint, const struct mircuda_expert *expert)
{
    check_matrix(checkpoint, &expert->gate);
    check_matrix(checkpoint, &expert->up);
    check_matrix(checkpoint, &expert->down);
}

static void ask_for_block(const mircuda_checkpoint *checkpoint, const char *name,
                          mircuda_status *refusal)
{
    struct mircuda_block block = {sizeof block};
    struct mircuda_expert expert;
    if (accepted(mircuda_checkpoint_expert(checkpoint, name, 0, &expert), refusal))
        check_expert(checkpoint, &expert);
    if (!accepted(mircuda_checkpoint_block(checkpoint, name, &block), refusal))
        return;
    check_matrix(checkpoint, &block.router);
    check_matrix(checkpoint, &block.shared_gate);
    check_expert(checkpoint, &block.shared);
    assert_ok(mircuda_checkpoint_expert(checkpoint, name, block.routing.experts - 1, &expert));
    check_expert(checkpoint, &expert);
}

static void ask_for_all(const mircuda_checkpoint *checkpoint, size_t file_bytes,
                        mircuda_status *refusal)
{
    const char *name;
    for (int i = 0; (name = mircuda_checkpoint_tensor_name(checkpoint, i)); i++) {
        struct mircuda_tensor tensor;
        if (!accepted(mircuda_checkpoint_tensor(checkpoint, name, &tensor), refusal))
            continue;
        check_tensor(checkpoint, &tensor);
        // A mapping starts on a page, so this is exact for a file of one page.
        assert_true(!tensor.bytes ||
                    (uintptr_t)tensor.data % getpagesize() + tensor.bytes <= file_bytes);
    }
    for (int i = 0; (name = mircuda_checkpoint_layer_name(checkpoint, i)); i++) {
        struct mircuda_matrix matrix = {sizeof matrix};
        if (accepted(mircuda_checkpoint_matrix(checkpoint, name, &matrix), refusal))
            check_matrix(checkpoint, &matrix);
    }
    for (int i = 0; (name = mircuda_checkpoint_block_name(checkpoint, i)); i++)
        ask_for_block(checkpoint, name, refusal);
    const mircuda_config *config = mircuda_checkpoint_config(checkpoint);
    for (int i = 0; (name = mircuda_config_key(config, i)); i++)
        assert_true(mircuda_config_count(config, name) <= FUZZ_MAX_BYTES);
    assert_in_range(mircuda_checkpoint_dtype(checkpoint), MIRCUDA_DTYPE_NONE, MIRCUDA_F32);
}

static void replace_file(enum fuzz_target target, int example, const uint8_t *data, size_t bytes)
{
    const struct mc_path path = replaced_file(target, example);
    FILE *file = create_file(path.chars);
    const uint8_t *newline = target == FUZZ_SAFETENSORS ? memchr(data, '\n', bytes) : NULL;
    if (newline) {
        const uint64_t length = newline - data;
        fwrite(&length, sizeof length, 1, file);
        fwrite(data, 1, length, file);
        data += length + 1;
        bytes -= length + 1;
    }
    fwrite(data, 1, bytes, file);
    assert_int_equal(fclose(file), 0);
}

mircuda_status fuzz_run(enum fuzz_target target, const uint8_t *data, size_t bytes)
{
    if (!bytes)
        return MIRCUDA_ERROR_FILE;
    const int example = data[0] % FUZZ_SEEDS;
    replace_file(target, example, data + 1, bytes - 1);
    struct stat weights;
    assert_false(stat(path_in(example, weights_file(target)).chars, &weights));
    mircuda_checkpoint *checkpoint;
    mircuda_status refusal = MIRCUDA_OK;
    if (accepted(mircuda_checkpoint_open(path_in(example, "").chars, &checkpoint), &refusal))
        ask_for_all(checkpoint, weights.st_size, &refusal);
    mircuda_checkpoint_close(checkpoint);
    return refusal;
}
