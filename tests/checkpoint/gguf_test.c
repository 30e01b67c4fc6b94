// GGUF: the container, its files, the blocks of each architecture, and the refusals.
#include <sys/stat.h>

#include "checkpoint/fixture.h"
#include "runtime/numbers.h"

// Types are given by number: 0 is F32, 1 F16, 2 Q4_0, 8 Q8_0, 12 Q4_K and 43 F8_E4M3.
#define LAYER "l.weight:2:16,64"

static mircuda_checkpoint *open_gguf(const char *keys, const char *tensors)
{
    write_gguf("m.gguf", keys, tensors);
    return open_checkpoint("m.gguf");
}

static uint8_t first_byte(const struct mircuda_tensor *tensor)
{
    return *(const uint8_t *)tensor->data;
}

static void gives_layers_and_tensors(void **state)
{
    (void)state;
    mircuda_checkpoint *checkpoint = open_gguf(
        "general.alignment:4=256",
        "l.weight:12:3,512 l.bias:0:3 l.scale:0:1 l.input_scale:0:1 fork.weight:4:2,32 "
        "norm.weight:0:8 plain.weight:1:2,8 stack.weight:8:2,3,32 f.weight:43:2,8 f.scale:0:1");
    assert_int_equal(mircuda_checkpoint_layer_count(checkpoint), 3);
    assert_string_equal(mircuda_checkpoint_layer_name(checkpoint, 1), "fork");
    struct mircuda_matrix m = {sizeof m};
    assert_refused(mircuda_checkpoint_matrix(checkpoint, "fork", &m), MIRCUDA_ERROR_UNSUPPORTED,
                   "fork.weight: the type GGUF 4 is not");
    assert_ok(mircuda_checkpoint_matrix(checkpoint, "l", &m));
    assert_string_equal(mircuda_format_name(m.format), "q4_k");
    assert_true(m.inputs == 512 && m.outputs == 3 && m.codes.shape[1] == 288);
    assert_true(first_byte(&m.codes) == 1 && first_byte(&m.bias) == 2 &&
                first_byte(&m.global_scale) == 3);
    assert_ok(mircuda_checkpoint_matrix(checkpoint, "plain", &m));
    assert_true(m.format == MIRCUDA_FORMAT_PLAIN && first_byte(&m.codes) == 7);
    assert_ok(mircuda_checkpoint_matrix(checkpoint, "f", &m));
    assert_true(m.format == MIRCUDA_FORMAT_FP8 && m.scales.data && !m.global_scale.data);

    struct mircuda_tensor stack;
    assert_ok(mircuda_checkpoint_tensor(checkpoint, "stack.weight", &stack));
    assert_true(stack.dtype == MIRCUDA_U8 && stack.rank == 3 && stack.shape[0] == 2 &&
                stack.shape[1] == 3 && stack.shape[2] == 34);
    assert_int_equal(mircuda_checkpoint_tensor_format(checkpoint, "stack.weight"),
                     MIRCUDA_FORMAT_GGUF + 8);
    assert_int_equal(mircuda_checkpoint_tensor_format(checkpoint, "plain.weight"), 0);
    mircuda_checkpoint_close(checkpoint);
}

static void gives_keys_by_their_whole_names(void **state)
{
    (void)state;
    mircuda_checkpoint *checkpoint = open_gguf(
        "a.b:8=text a.b.c:1=-2 a.list:8=[x,yz] u:2=65535 f:6=0.5 d:12=0.1 t:7=1 none:4=[]", "");
    const mircuda_config *config = mircuda_checkpoint_config(checkpoint);
    const char *text;
    int64_t integer;
    double number;
    bool flag = false;
    assert_true(!mircuda_config_string(config, "a.b", &text) && !strcmp(text, "text"));
    assert_true(!mircuda_config_string(config, "a.list.1", &text) && !strcmp(text, "yz"));
    assert_true(!mircuda_config_integer(config, "a.b.c", &integer) && integer == -2);
    assert_true(!mircuda_config_integer(config, "u", &integer) && integer == 65535);
    assert_true(!mircuda_config_number(config, "f", &number) && number == 0.5);
    assert_true(!mircuda_config_number(config, "d", &number) && number == 0.1);
    assert_true(!mircuda_config_bool(config, "t", &flag) && flag);
    assert_int_equal(mircuda_config_count(config, "a.list"), 2);
    assert_int_equal(mircuda_config_count(config, "a") + mircuda_config_count(config, "a.b.d"), 0);
    assert_string_equal(mircuda_config_key(config, 7), "none");
    assert_true(!mircuda_config_key(config, 8) && !mircuda_config_key(config, -1));
    mircuda_checkpoint_close(checkpoint);
}

#define PART(number) "split.no:2=" #number " split.count:2=2 split.tensors.count:5=2"
#define FIRST "m-00001-of-00002.gguf"
#define SECOND "m-00002-of-00002.gguf"

static void assert_opens_the_split_model(const char *path)
{
    mircuda_checkpoint *checkpoint = open_checkpoint(path);
    struct mircuda_matrix m = {sizeof m};
    assert_ok(mircuda_checkpoint_matrix(checkpoint, "l", &m));
    assert_non_null(m.bias.data);
    assert_int_equal(mircuda_config_count(mircuda_checkpoint_config(checkpoint), "first"), 1);
    mircuda_checkpoint_close(checkpoint);
}

static void joins_the_parts_of_a_split_model(void **state)
{
    (void)state;
    write_gguf(FIRST, PART(0) " first:7=1", "l.bias:0:16");
    assert_open_refused(".", MIRCUDA_ERROR_FILE, SECOND ": cannot open");
    write_gguf(SECOND, PART(0), LAYER);
    assert_open_refused(".", MIRCUDA_ERROR_FILE, SECOND ": expected part 2 of 2, got 1 of 2");
    write_gguf(SECOND, PART(1), "");
    assert_open_refused(".", MIRCUDA_ERROR_FILE, "split.tensors.count");
    write_gguf(SECOND, PART(1), "l.bias:0:16");
    assert_open_refused(".", MIRCUDA_ERROR_FILE, "l.bias is ambiguous");
    write_gguf(SECOND, PART(1), LAYER);
    assert_opens_the_split_model(".");
    assert_opens_the_split_model(SECOND);
    assert_false(rename(FIRST, "m.gguf"));
    assert_open_refused("m.gguf", MIRCUDA_ERROR_FILE, "this is one of 2 parts");
}

static void assert_has_tensors(const char *path, int count)
{
    mircuda_checkpoint *checkpoint = open_checkpoint(path);
    assert_int_equal(mircuda_checkpoint_tensor_count(checkpoint), count);
    mircuda_checkpoint_close(checkpoint);
}

static void finds_the_one_model_of_a_folder(void **state)
{
    (void)state;
    write_gguf("mmproj-F16.gguf", "", "");
    write_text("._m.gguf", "x");
    write_gguf("m-Q4_0.GGUF", "", LAYER);
    write_tensors("input.safetensors", "");
    assert_has_tensors(".", 1);
    assert_false(remove("input.safetensors"));
    write_text("config.json", "{'quantization_config':{'quant_method':'other'}}");
    assert_has_tensors(".", 1);
    write_gguf("sha256-0123", "", LAYER " l.bias:0:16");
    assert_has_tensors("sha256-0123", 2);

    write_gguf(FIRST, PART(0), "");
    write_gguf(SECOND, PART(1), "");
    assert_open_refused(".", MIRCUDA_ERROR_ARGUMENT,
                        "2 GGUF models; name the file of the one to read: " FIRST ", m-Q4_0.GGUF");
    write_checkpoint(AWQ, AWQ_LAYER);
    assert_has_tensors(".", 3);
}

static void refuses_bad_keys_and_tensors(void **state)
{
    (void)state;
    static const struct {
        const char *keys, *tensors, *words;
    } rows[] = {
        {"a:4=1 a:4=1", "", "a is ambiguous"},
        {":4=1", "", "an empty one"},
        {"a:13=1", "", "a: expected a number, a string or an array of those, got type 13"},
        {"a:9=[]", "", "got type 9"},
        {"general.alignment:4=48", "", "general.alignment: expected a power of two"},
        {"general.alignment:4=131072", "", "up to 65536"},
        {"general.alignment:8=32", "", "general.alignment: expected an integer"},
        {"split.count:2=10001", "", "at most 10000 files"},
        {"", "t:0:1 t:0:1", "t is ambiguous"},
        {"", "t:0:1,1,1,1,1", "t: expected at most 4 dimensions"},
        {"", "t:12:2,128", "t: expected rows of whole blocks of 256 weights for q4_k, got 128"},
        {"", "t:2:", "whole blocks"},
        {"", "t:0:4294967296,4294967296", "overflows"},
    };
    for (size_t i = 0; i < COUNT_OF(rows); i++) {
        write_gguf("m.gguf", rows[i].keys, rows[i].tensors);
        assert_open_refused(".", MIRCUDA_ERROR_FILE, rows[i].words);
    }
    write_gguf("m.gguf", "prism.hadamard.size:4=32", LAYER);
    assert_open_refused(".", MIRCUDA_ERROR_UNSUPPORTED, "prism.hadamard.size: weights for rotated");
}

static void refuses_a_changed_number_before_acting_on_it(void **state)
{
    (void)state;
    static const struct {
        long at;
        uint64_t value;
        size_t bytes;
        const char *words;
        mircuda_status status; // 0 for MIRCUDA_ERROR_FILE
    } rows[] = {
        {0, 0, 4, "expected a GGUF file"},
        {4, 1, 4, "version 1 is not", MIRCUDA_ERROR_UNSUPPORTED},
        {4, 0x03000000, 4, "big-endian", MIRCUDA_ERROR_UNSUPPORTED},
        {8, 250001, 8, "at most 250000 tensors"},
        {16, 65537, 8, "at most 65536 keys"},
        {24, 1025, 8, "at most 1024 bytes in a name"},
        {32, 0, 1, "a zero byte"},
        {41, 4000001, 8, "a: expected at most 4000000 elements"},
        {49, 100000000, 8, "a: expected a header of at most 100000000 bytes"},
        {49, 1000000, 8, "truncated"},
        {71, UINT64_MAX, 8, "t: expected at most 4611686018427387904 elements"},
        {79, 2, 4, "u: expected the offset 32, after t, got 64"}, // a type of another size
        {83, 32, 8, "t: expected the offset 0, after the header"},
    };
    for (size_t i = 0; i < COUNT_OF(rows); i++) {
        write_gguf("m.gguf", "a:8=[x]", "t:8:32 u:0:1");
        FILE *file = fopen("m.gguf", "r+");
        assert_false(fseek(file, rows[i].at, SEEK_SET));
        fwrite(&rows[i].value, 1, rows[i].bytes, file);
        assert_false(fclose(file));
        assert_open_refused(".", rows[i].status ? rows[i].status : MIRCUDA_ERROR_FILE,
                            rows[i].words);
    }
}

static void refuses_a_file_that_is_cut_anywhere(void **state)
{
    (void)state;
    write_gguf("m.gguf", "a:8=[x,y] b:4=1", "t:8:32 u:0:1");
    struct stat whole;
    assert_false(stat("m.gguf", &whole));
    for (off_t bytes = whole.st_size; bytes--;) {
        assert_false(truncate("m.gguf", bytes));
        assert_open_refused(".", MIRCUDA_ERROR_FILE, "a download that was cut off");
    }
}

// The block `b` has 8 experts of width 32 and a hidden size of 64, and picks 2.
#define MODEL(name)                                                                                \
    "general.architecture:8=" name " " name ".embedding_length:4=64 " name                         \
    ".feed_forward_length:4=32 " name ".expert_count:4=8 " name ".expert_used_count:4=2"
#define ROUTER "b.ffn_gate_inp.weight:0:8,64 b.ffn_norm.weight:0:64 b.attn_q.weight:2:4,64"
#define UNGATED(kind, stack)                                                                       \
    " b.ffn_up_" kind ".weight:2:" stack "32,64 b.ffn_down_" kind ".weight:8:" stack "64,32"
#define GATED(kind, stack) " b.ffn_gate_" kind ".weight:2:" stack "32,64" UNGATED(kind, stack)
#define EXPERTS ROUTER GATED("exps", "8,")
#define SHARED GATED("shexp", "")
#define CHOICE_BIAS " b.exp_probs_b.bias:0:8"
#define NUMBERED(e)                                                                                \
    " b.ffn_gate." e ".weight:2:32,64 b.ffn_up." e ".weight:2:32,64 b.ffn_down." e ".weight:2:64," \
    "32"
#define DEEPSEEK(key) " deepseek2.expert_" key
#define GROUPS DEEPSEEK("group_count:4=4") DEEPSEEK("group_used_count:4=2")

static void describes_each_architecture(void **state)
{
    (void)state;
    static const struct {
        const char *keys, *tensors, *expected;
    } rows[] = {
        {MODEL("llama"), ROUTER NUMBERED("0") NUMBERED("7"), " renormalize silu"},
        {MODEL("qwen3moe") " qwen3moe.expert_weights_scale:6=0", EXPERTS " b.ffn_up_exps.scale:0:8",
         " renormalize silu"},
        {MODEL("qwen2moe"), EXPERTS SHARED " b.ffn_gate_inp_shexp.weight:0:64",
         " silu shared=32 shared_gate"},
        {MODEL("qwen35moe"), EXPERTS SHARED " b.ffn_gate_inp_shexp.weight:0:1,64",
         " renormalize silu shared=32 shared_gate"},
        {MODEL("deepseek2") GROUPS DEEPSEEK("weights_scale:6=16"), EXPERTS,
         " groups=4 top_groups=2 weight_scale=16 silu"},
        {MODEL("deepseek2") GROUPS DEEPSEEK("gating_func:4=2") DEEPSEEK("weights_norm:7=1")
             DEEPSEEK("shared_count:4=1"),
         EXPERTS SHARED CHOICE_BIAS,
         " sigmoid groups=4 top_groups=2 best_two renormalize choice_bias=3 silu shared=32"},
        {MODEL("deepseek2") " deepseek2.vocab_size:4=154880", EXPERTS CHOICE_BIAS,
         " sigmoid choice_bias=3 silu"},
        {MODEL("nemotron_h_moe") " nemotron_h_moe.expert_feed_forward_length:5=[0,32,32] "
                                 "nemotron_h_moe.expert_shared_feed_forward_length:4=32",
         ROUTER UNGATED("exps", "8,") UNGATED("shexp", "") CHOICE_BIAS,
         " sigmoid choice_bias=3 relu2 shared=32"},
        {MODEL("llama4"), EXPERTS SHARED, " sigmoid on_input silu shared=32"},
        {MODEL("gpt-oss"),
         EXPERTS " b.ffn_gate_inp.bias:0:8 b.ffn_gate_exps.bias:0:8,32 b.ffn_up_exps.bias:0:8,32 "
                 "b.ffn_down_exps.bias:0:8,64",
         " renormalize router_bias clamped limit=7"},
        {MODEL("gemma4"),
         ROUTER " b.ffn_gate_up_exps.weight:2:8,64,64 b.ffn_down_exps.weight:8:8,64,32 "
                "b.ffn_gate_inp.scale:0:64 b.ffn_down_exps.scale:0:8",
         " renormalize score_scale=0.125 expert_scale=3 norm=1e-06 gelu"},
    };
    for (size_t i = 0; i < COUNT_OF(rows); i++) {
        mircuda_checkpoint *checkpoint = open_gguf(rows[i].keys, rows[i].tensors);
        struct mircuda_block block = {sizeof block}, stated = {sizeof stated};
        struct mircuda_expert expert;
        assert_ok(mircuda_checkpoint_block(checkpoint, "b", &block));
        assert_block_is(&block, rows[i].expected);
        assert_ok(mircuda_config_block(mircuda_checkpoint_config(checkpoint), &stated));
        assert_true(stated.width == 32 && stated.shared.down.inputs == block.shared.down.inputs);
        assert_ok(mircuda_checkpoint_expert(checkpoint, "b", 7, &expert));
        assert_int_equal(expert.up.first_row, strstr(rows[i].tensors, "gate_up") ? 32 : 0);
        assert_int_equal(!expert.up.global_scale.data, !strstr(rows[i].tensors, "up_exps.scale"));
        assert_true(!expert.down.global_scale.data && !block.router.global_scale.data);
        assert_int_equal(mircuda_checkpoint_layer_count(checkpoint), 1);
        mircuda_checkpoint_close(checkpoint);
    }
}

static void refuses_a_block_but_gives_its_experts(void **state)
{
    (void)state;
    static const struct {
        const char *keys, *tensors, *words;
        mircuda_status status; // 0 for MIRCUDA_ERROR_UNSUPPORTED
    } rows[] = {
        {MODEL("novel"), EXPERTS, "general.architecture: the routing of \"novel\""},
        {MODEL("qwen3moe") " qwen3moe.expert_gating_func:4=2", EXPERTS, "expert_gating_func: 2"},
        {MODEL("qwen3moe") " qwen3moe.expert_weights_norm:7=0", EXPERTS,
         "expert_weights_norm: false"},
        {MODEL("llama") " llama.moe_latent_size:4=32", EXPERTS, "llama.moe_latent_size"},
        {MODEL("llama") " llama.expert_feed_forward_length:4=[32,64]", EXPERTS,
         "layers that differ"},
        {"", EXPERTS, "b: the GGUF keys: general.architecture: expected", MIRCUDA_ERROR_FILE},
        {MODEL("llama"), EXPERTS SHARED, "b.ffn_down_shexp.weight: a llama block",
         MIRCUDA_ERROR_ARGUMENT},
        {MODEL("deepseek2"), EXPERTS CHOICE_BIAS, "b: the scoring is ambiguous",
         MIRCUDA_ERROR_ARGUMENT},
        {MODEL("glm4moe"), EXPERTS, "b.exp_probs_b.bias: expected this tensor",
         MIRCUDA_ERROR_ARGUMENT},
    };
    for (size_t i = 0; i < COUNT_OF(rows); i++) {
        mircuda_checkpoint *checkpoint = open_gguf(rows[i].keys, rows[i].tensors);
        struct mircuda_block block = {sizeof block};
        assert_refused(mircuda_checkpoint_block(checkpoint, "b", &block),
                       rows[i].status ? rows[i].status : MIRCUDA_ERROR_UNSUPPORTED, rows[i].words);
        int32_t count;
        struct mircuda_expert expert;
        struct mircuda_tensor stack;
        assert_ok(mircuda_checkpoint_expert_count(checkpoint, "b", &count));
        assert_int_equal(count, 8);
        assert_ok(mircuda_checkpoint_stored_expert(checkpoint, "b", 3, 0, &expert));
        assert_ok(mircuda_checkpoint_tensor(checkpoint, "b.ffn_down_exps.weight", &stack));
        assert_ptr_equal(expert.down.codes.data, (const char *)stack.data + 3 * 64 * 34);
        mircuda_checkpoint_close(checkpoint);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        folder_test(gives_layers_and_tensors),
        folder_test(gives_keys_by_their_whole_names),
        folder_test(joins_the_parts_of_a_split_model),
        folder_test(finds_the_one_model_of_a_folder),
        folder_test(refuses_bad_keys_and_tensors),
        folder_test(refuses_a_changed_number_before_acting_on_it),
        folder_test(refuses_a_file_that_is_cut_anywhere),
        folder_test(describes_each_architecture),
        folder_test(refuses_a_block_but_gives_its_experts),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
