// Folders and files as people save them, damaged ones, and the limits.
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "checkpoint/fixture.h"
#include "runtime/numbers.h"

#define INDEX "model.safetensors.index.json"
#define GPTQ_LAYER "l.qweight:I32:8,16 l.qzeros:I32:2,2 l.scales:F16:2,16"

static void assert_reads(const char *path, mircuda_format format, mircuda_dtype dtype)
{
    mircuda_checkpoint *checkpoint = open_checkpoint(path);
    struct mircuda_matrix matrix = {sizeof matrix};
    assert_ok(mircuda_checkpoint_matrix(checkpoint, "l", &matrix));
    assert_int_equal(matrix.format, format);
    assert_int_equal(mircuda_checkpoint_dtype(checkpoint), dtype);
    mircuda_checkpoint_close(checkpoint);
}

static void assert_damaged(const char *words)
{
    assert_open_refused(".", MIRCUDA_ERROR_FILE, words);
}

static void reads_tensors_of_one_file(void **state)
{
    (void)state;
    write_tensors("io", "odd:F6_E2M3:3 x:I32:1,2=11,22 empty:F32:0,4");
    mircuda_checkpoint *checkpoint = open_checkpoint("io");
    assert_int_equal(mircuda_checkpoint_tensor_count(checkpoint), 3);
    assert_string_equal(mircuda_checkpoint_tensor_name(checkpoint, 0), "empty");
    assert_string_equal(mircuda_checkpoint_tensor_name(checkpoint, 2), "x");
    assert_null(mircuda_checkpoint_tensor_name(checkpoint, 3));
    assert_null(mircuda_checkpoint_tensor_name(checkpoint, -1));
    assert_null(mircuda_checkpoint_tensor_name(NULL, 0));
    struct mircuda_tensor x;
    assert_ok(mircuda_checkpoint_tensor(checkpoint, "x", &x));
    assert_true(x.dtype == MIRCUDA_I32 && x.rank == 2 && x.shape[1] == 2 && x.bytes == 8);
    assert_memory_equal(x.data, ((int32_t[]){0x11, 0x22}), 8);
    assert_ok(mircuda_checkpoint_tensor(checkpoint, "empty", &x));
    assert_true(x.data && !x.bytes);
    assert_refused(mircuda_checkpoint_tensor(checkpoint, "odd", &x), MIRCUDA_ERROR_UNSUPPORTED,
                   "odd: the type F6_E2M3");
    assert_refused(mircuda_checkpoint_tensor(checkpoint, "y", &x), MIRCUDA_ERROR_ARGUMENT,
                   "y: the checkpoint has no");
    mircuda_checkpoint_close(checkpoint);
}

// Each step adds a place that beats those before it.
static void finds_the_settings(void **state)
{
    (void)state;
    write_tensors("model.safetensors", AWQ_LAYER);
    write_text("quant_config.json", "{'w_bit':4,'q_group_size':32,'version':'GEMM'}");
    assert_reads(".", MIRCUDA_FORMAT_AWQ, MIRCUDA_DTYPE_NONE);

    write_tensors("model.safetensors", GPTQ_LAYER);
    write_text("quantize_config.json", "{'bits':4,'group_size':32}");
    write_text("config.json", "{'quantization_config':null,'torch_dtype':'float16'}");
    assert_reads("./", MIRCUDA_FORMAT_GPTQ_V1, MIRCUDA_F16);

    write_tensors("model.safetensors", AWQ_LAYER);
    write_text("config.json",
               "\xEF\xBB\xBF{\r\n'limits':[NaN,Infinity,-Infinity],\r\n'text_config':"
               "{'dtype':'BFloat16','quantization_config':{" AWQ "}}}\r\n");
    assert_reads(".", MIRCUDA_FORMAT_AWQ, MIRCUDA_BF16);

    write_tensors("model.safetensors", "l.weight:U32:1,4 l.scales:F16:1,1 l.biases:F16:1,1");
    write_text("config.json",
               "{'quantization_config':{" AWQ "},'quantization':{'bits':4,'group_size':32}}");
    assert_reads(".", MIRCUDA_FORMAT_MLX_AFFINE, MIRCUDA_DTYPE_NONE);
}

static void finds_the_weights(void **state)
{
    (void)state;
    write_text("quantize_config.json", "{'bits':4,'group_size':32}");
    assert_damaged("no .safetensors file");
    write_tensors("gptq-4bit.safetensors", GPTQ_LAYER);
    write_text("._gptq-4bit.safetensors", "resource fork");
    assert_reads(".", MIRCUDA_FORMAT_GPTQ_V1, MIRCUDA_DTYPE_NONE);

    write_tensors("other.safetensors", "l.scales:F16:2,16");
    assert_damaged("l.scales is ambiguous: it is in both ./");
    write_text("quantize_config.json",
               "{'bits':4,'group_size':32,'model_file_base_name':'gptq-4bit'}");
    assert_reads(".", MIRCUDA_FORMAT_GPTQ_V1, MIRCUDA_DTYPE_NONE);
}

static void reads_shards(void **state)
{
    (void)state;
    write_text("config.json", "{'quantization_config':{" AWQ "}}");
    write_tensors("m-1-of-2.safetensors", "l.qweight:I32:64,2 l.qzeros:I32:2,2");
    assert_damaged("expected 2 shards, got 1");
    write_text(INDEX, "{'weight_map':{'l.qweight':'m-1-of-2.safetensors','l.scales':"
                      "'m-2-of-2.safetensors','l.qzeros':'m-1-of-2.safetensors'}}");
    assert_damaged("m-2-of-2.safetensors: cannot open");
    write_tensors("m-2-of-2.safetensors", "l.scales:F16:2,16");
    write_tensors("consolidated.safetensors", AWQ_LAYER);
    assert_reads(".", MIRCUDA_FORMAT_AWQ, MIRCUDA_DTYPE_NONE);

    // Only the copies that the index picks have the right shapes.
    write_tensors("m-1-of-2.safetensors", "l.qweight:I32:64,2 l.qzeros:I32:2,2 l.scales:F16:1");
    write_tensors("m-2-of-2.safetensors", "l.scales:F16:2,16 l.qzeros:I32:1");
    assert_reads(".", MIRCUDA_FORMAT_AWQ, MIRCUDA_DTYPE_NONE);
    write_text(INDEX, "{'weight_map':{'l.qweight':'m-1-of-2.safetensors','l.scales':"
                      "'m-2-of-2.safetensors'}}");
    assert_damaged("l.qzeros is ambiguous");

    write_tensors("model.safetensors", AWQ_LAYER);
    assert_reads(".", MIRCUDA_FORMAT_AWQ, MIRCUDA_DTYPE_NONE);
    write_text("config.json", "{'transformers_weights':'" INDEX "'}");
    assert_damaged("l.qzeros is ambiguous");
    write_text("config.json", "{'transformers_weights':'../" INDEX "'}");
    assert_damaged("inside the checkpoint's folder");
}

static void follows_links_but_no_name_out_of_the_folder(void **state)
{
    (void)state;
    write_checkpoint(AWQ, AWQ_LAYER);
    assert_false(mkdir("snapshot", 0700) || mkdir("snapshot/sub", 0700) ||
                 symlink("../config.json", "snapshot/config.json") ||
                 symlink("../model.safetensors", "snapshot/shard"));
    write_text("snapshot/" INDEX, "{'weight_map':{'l.qweight':'shard'}}");
    assert_reads("snapshot/", MIRCUDA_FORMAT_AWQ, MIRCUDA_DTYPE_NONE);

    const char *folders[] = {"..", "sub/../..", test_folder};
    for (int i = 0; i < 3; i++) {
        char index[256];
        snprintf(index, sizeof index, "{'weight_map':{'l':'%s/model.safetensors'}}", folders[i]);
        write_text("snapshot/" INDEX, index);
        assert_open_refused("snapshot", MIRCUDA_ERROR_FILE, "inside the checkpoint's folder");
    }
    assert_false(remove("config.json"));
    assert_open_refused("snapshot", MIRCUDA_ERROR_FILE, "snapshot/config.json: cannot open");
}

static void names_what_stands_in_for_a_file(void **state)
{
    (void)state;
    assert_open_refused("absent", MIRCUDA_ERROR_FILE, "absent: cannot open");
    assert_false(mkfifo("pipe", 0600));
    assert_open_refused("pipe", MIRCUDA_ERROR_FILE, "regular file");
    const char *cases[][3] = {
        {"model.safetensors", "version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"},
        {"model.safetensors", "<!DOCTYPE html><html>", "expected a safetensors file"},
        {INDEX, "version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"},
        {INDEX, "{'weight_map':{}}", "names no file"},
        {INDEX, "{'weight_map':{'l':1}}", "l: expected a JSON string"},
        {INDEX, "{}", "weight_map: expected"},
        {"config.json", "{'a':[1,", "config.json: the JSON ends early"},
        {"config.json", "{'a':1}}", "at byte 7"},
        {"config.json", "[]", "expected one JSON object"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        write_text(cases[i][0], cases[i][1]);
        assert_damaged(cases[i][2]);
        assert_false(remove(cases[i][0]));
    }
}

static void names_a_download_cut_off_anywhere(void **state)
{
    (void)state;
    write_checkpoint(AWQ, AWQ_LAYER);
    assert_false(rename("model.safetensors", "shard"));
    write_text(INDEX, "{'metadata':{'total_size':608},'weight_map':{'l':'shard'}}");
    write_text("config.json", "\xEF\xBB\xBF{\n 'a': [-1.5e-6, true, null, NaN, -Infinity],\n"
                              " 'b': '\\u00e9\\n\xC3\xA9'\n}");
    // From the last to be read to the first.
    const char *files[] = {"shard", INDEX, "config.json"};
    for (size_t i = 0; i < COUNT_OF(files); i++) {
        struct stat info;
        assert_false(stat(files[i], &info));
        while (info.st_size--) {
            assert_false(truncate(files[i], info.st_size));
            assert_damaged("cut off");
            assert_non_null(strstr(mircuda_last_error(), files[i]));
        }
    }
}

#define TENSOR(name, shape, offsets)                                                               \
    "'" name "':{'dtype':'I32','shape':[" shape "],'data_offsets':[" offsets "]}"

static void refuses_a_damaged_header(void **state)
{
    (void)state;
    const char *cases[][2] = {
        {"{'x':3}", "x: expected a JSON object"},
        {"{'x':{}}", "x: dtype: expected"},
        {"{" TENSOR("x", "2", "0,4") "}", "x: data_offsets: expected 8 bytes"},
        {"{" TENSOR("x", "1", "4,0") "}", "got -4"},
        {"{" TENSOR("x", "1", "4") "}", "expected 2 numbers"},
        {"{" TENSOR("x", "-1,-1", "0,4") "}", "shape: expected 0 to"},
        {"{" TENSOR("x", "4294967296,4294967296", "0,0") "}", "overflows"},
        {"{" TENSOR("x", "1,1,1,1,1,1,1,1,1", "0,4") "}", "at most 8 numbers, got 9"},
        {"{/*'*/" TENSOR("x", "1,1,1,1,1,1,1,1,1", "0,4") "}", "at most 8 numbers, got 9"},
        {"{" TENSOR("x", "2", "0,8") "," TENSOR("y", "1", "4,8") "}", "x and y overlap"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        write_header("model.safetensors", cases[i][0], 8);
        assert_damaged(cases[i][1]);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        folder_test(reads_tensors_of_one_file),
        folder_test(finds_the_settings),
        folder_test(finds_the_weights),
        folder_test(reads_shards),
        folder_test(follows_links_but_no_name_out_of_the_folder),
        folder_test(names_what_stands_in_for_a_file),
        folder_test(names_a_download_cut_off_anywhere),
        folder_test(refuses_a_damaged_header),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
