// The command as its users meet it. The mock driver stands in for the real one, with no GPU unless
// a test asks for one. It runs no kernel, so there every result is wrong.
#include "checkpoint/fixture.h"
#include "command/mixture.h"

#define WITH_GPU "MOCK_CUDA_GPUS=1 "
#define OWN_CACHE "MIRCUDA_CACHE_DIR=cache "

static const struct mircuda_tensor two_tokens = {.dtype = MIRCUDA_F16, .rank = 2, .shape = {2, K}};

static void help_and_version_succeed(void **state)
{
    (void)state;
    expect(MIRCUDA "--help", 0, "warm DIR");
    expect(MIRCUDA "apply --help", 0, "usage: mircuda apply DIR LAYER");
    expect(MIRCUDA "--version", 0, mircuda_version());
    expect(MIRCUDA "--version >/dev/full", 1, "cannot write to standard output");
}

static void bad_usage_gives_2(void **state)
{
    (void)state;
    expect(MIRCUDA, 2, "usage: mircuda COMMAND");
    expect(MIRCUDA "fly", 2, "unknown command \"fly\"");
    expect(MIRCUDA "inspect", 2, "DIR is missing");
    expect(MIRCUDA "inspect model more", 2, "unexpected argument \"more\"");
    expect(MIRCUDA "info --fast", 2, "unknown option --fast");
    expect(MIRCUDA "info -xy", 2, "unknown option -x");
    expect(MIRCUDA "apply model layer --input a", 2, "--output is missing");
    expect(MIRCUDA "apply model layer --input", 2, "--input: expected a value");
    expect(MIRCUDA "check --dtype f8", 2, "expected bf16, f16 or f32, got \"f8\"");
    expect(MIRCUDA "warm model --arch sm_75", 2, "--arch: expected sm_80 or later");
    expect(MIRCUDA "warm model --max-tokens 1x", 2, "--max-tokens: expected a number");
    expect(MIRCUDA "tune", 2, "DIR is missing");
    expect(MIRCUDA "tune model --undo", 2, "takes nothing else");
    expect(MIRCUDA "tune model --tokens 9000", 2, "--tokens: expected at most 8192");
    expect(MIRCUDA "cache burn", 2, "usage: mircuda cache info|clear");
    expect(MIRCUDA "bench linear --shape 64", 2, "--shape");
    expect(MIRCUDA "bench moe --shape 64x64", 2, "HIDDENxINTERMEDIATExEXPERTSxTOPK");
    expect(MIRCUDA "bench attention --shape 8x128", 2, "HEADSxKV_HEADSxHEAD_SIZE");
    expect(MIRCUDA "bench attention --shape 8x2x64 --tokens 257", 2, "at most 256 sequences");
    expect(MIRCUDA "bench attention --shape 8x2x64 --bits 4", 2, "--bits does not apply");
    expect(MIRCUDA "bench linear --shape 64x64 --context 9", 2, "--context does not apply");
    expect(MIRCUDA "bench router --shape 64x64x8x2,64x64x8x9", 2, "got 9 of 8");
}

static void work_for_a_missing_gpu_gives_3(void **state)
{
    (void)state;
    write_input(two_tokens);
    expect(APPLY, 3, "GPU");
    assert_int_not_equal(access("output.safetensors", F_OK), 0);
    expect(MIRCUDA "check", 3, "GPU");
    expect(MIRCUDA "check model", 3, "GPU");
    expect(MIRCUDA "tune model", 3, "GPU");
    expect(MIRCUDA "bench linear --shape 128x64 --tokens 1", 3, "GPU");
    expect(MIRCUDA "bench moe --shape 128x64x8x2", 3, "GPU");
}

static void info_says_what_is_there_and_what_is_not(void **state)
{
    (void)state;
    expect(MIRCUDA "info", 0, "none: ");
    expect(WITH_GPU MIRCUDA "info", 0, "sm_90, 132 multiprocessors");
    expect(WITH_GPU "MOCK_CUDA_ARCH=75 " MIRCUDA "info", 0, "needs 8.0 or later");
    expect("MIRCUDA_NVRTC=absent " MIRCUDA "info", 0, "NVRTC    none: ");
}

static void tune_reports_and_is_undone(void **state)
{
    (void)state;
    expect(WITH_GPU OWN_CACHE "MOCK_CUDA_UNEVEN=1 " MIRCUDA
                              "tune model --tokens 1 >report && cat report",
           0, "Mock GPU 0");
    expect("grep -c '^  linear  *256x72  *1 ' report && ls cache", 0, ".mircuda-plans");
    expect(OWN_CACHE MIRCUDA "tune --undo && ! ls cache/*plans && ls cache", 0, ".mircuda-kernel");
}

static void takes_a_gguf_file(void **state)
{
    (void)state;
    write_gguf("m.gguf", "", "layer.weight:12:72,256");
    write_input(two_tokens);
    expect(MIRCUDA "inspect m.gguf | tr -s ' '", 0, "layer q4_k 4.5 256 256x72\n1 quantized");
    expect(MIRCUDA "apply m.gguf layer --input input.safetensors --output out --reference && "
                   "head -c 100 out | tail -c 92",
           0, "[2,72]");
    expect("cp m.gguf n.gguf && " MIRCUDA "inspect .", 1, "m.gguf, n.gguf");
}

static void inspect_lists_layers_and_names_a_bad_one(void **state)
{
    (void)state;
    expect(MIRCUDA "inspect model | tr -s ' '", 0, "layer awq 4 128 256x72 + bias\n1 quantized");
    expect(MIRCUDA "inspect absent", 1, "absent");
    expect("sed -i 's/\"bits/\"twist\": 1, &/' model/config.json && " MIRCUDA "inspect model 2>&1",
           0, "warning: model/config.json: skipping the unknown quantization setting \"twist\"");
    expect("sed -i s/128/64/ model/config.json && " MIRCUDA "inspect model", 1, "layer.scales");
    expect(MIRCUDA "warm model --arch sm_80", 1, "layer.scales");
    expect(WITH_GPU MIRCUDA "check model", 1, "layer.scales");
}

static void apply_runs_the_reference(void **state)
{
    (void)state;
    apply_to_all_inputs(true);
}

static void a_failed_apply_leaves_the_output_as_it_was(void **state)
{
    (void)state;
    expect("mkdir out && echo earlier >out/kept && ln -s out/kept output.safetensors", 0, "");
    expect(APPLY "--reference", 1, "input.safetensors");
    write_input(
        (struct mircuda_tensor){.name = "x", .dtype = MIRCUDA_F16, .rank = 1, .shape = {K}});
    expect(APPLY "--reference", 1, "input");
    write_input((struct mircuda_tensor){.dtype = MIRCUDA_I16, .rank = 1, .shape = {K}});
    expect(APPLY "--reference", 1, "input: expected BF16, F16 or F32, got I16");
    write_input((struct mircuda_tensor){.dtype = MIRCUDA_F16});
    expect(APPLY "--reference", 1, "got a scalar");
    write_input((struct mircuda_tensor){.dtype = MIRCUDA_F16, .rank = 2, .shape = {K, 5}});
    expect(APPLY "--reference", 1, "input: expected a last dimension of 256, got 5");

    write_input((struct mircuda_tensor){.dtype = MIRCUDA_F16, .rank = 2, .shape = {40, K}});
    expect(MIRCUDA "apply model other --input input.safetensors --output output.safetensors", 1,
           "other");
    expect(APPLY, 3, "GPU");
    // A limit on the size of files stands in for a full disk.
    expect("trap '' XFSZ; ulimit -f 2; " APPLY "--reference", 1, "cannot write output.safetensors");
    // Unless it is ignored, the same signal ends the command in mid-write.
    expect("ulimit -c 0; ulimit -f 2; " APPLY "--reference; kill -l $?", 0, "XFSZ");
    assert_string_equal(text_of("out/kept"), "earlier\n");
    expect("ls -A out", 0, "");
    assert_string_equal(text_of("stdout"), "kept\n");
}

static void apply_replaces_only_a_regular_file(void **state)
{
    (void)state;
    write_input(two_tokens);
    expect(APPLY "--reference --output absent/output", 1, "cannot write absent/output");
    expect("mkfifo pipe && " APPLY "--reference --output pipe", 1, "not a regular file");
    expect("touch real && chmod 640 real && ln -s real output.safetensors", 0, "");
    expect(APPLY "--reference && test -L output.safetensors && stat -c %a real", 0, "640");
    check_output(true);
}

static void check_fails_on_wrong_results(void **state)
{
    (void)state;
    expect(WITH_GPU MIRCUDA "check model", 1, "layer at 17 tokens: ");
    assert_non_null(strstr(text_of("stdout"), "FAILED"));
    write_input(two_tokens);
    expect(MIRCUDA "check input.safetensors", 1,
           "expected quantized layers or MoE blocks, found none");
}

static void warm_fills_the_cache_for_a_machine_without_a_compiler(void **state)
{
    (void)state;
    write_input(two_tokens);
    expect(OWN_CACHE WITH_GPU "MIRCUDA_CACHE_ONLY=1 " APPLY, 1, "mircuda warm");
    expect(OWN_CACHE MIRCUDA "warm model --arch sm_90a --max-tokens 2", 0, "F16 on sm_90");
    expect(OWN_CACHE MIRCUDA "warm model --max-tokens 2", 0, ": 0 compiled");
    expect(OWN_CACHE WITH_GPU MIRCUDA "warm model --max-tokens 2", 0, ": 0 compiled");
    expect(OWN_CACHE WITH_GPU "MIRCUDA_NVRTC=absent " APPLY, 0, "");

    expect(OWN_CACHE MIRCUDA "cache info", 0, "cache: ");
    assert_null(strstr(text_of("stdout"), ": 0 kernels"));
    expect(OWN_CACHE MIRCUDA "cache clear", 0, ": 0 kernels");
    expect("MIRCUDA_CACHE_DIR=input.safetensors " MIRCUDA "warm model --arch 80 --max-tokens 1", 1,
           "did not reach the cache");
}

// The cache's key covers a kernel's whole source, so a hit shows that the source is the same.
static void no_text_of_a_checkpoint_reaches_a_kernel(void **state)
{
    (void)state;
    expect(OWN_CACHE MIRCUDA "warm model --arch sm_80 --max-tokens 1", 0, "F16 on sm_80");
    assert_null(strstr(text_of("stdout"), ": 0 compiled"));
    expect("sed -i 's/\"layer/\"#err;/g' model/model.safetensors && "
           "sed -i 's/awq/AWQ/; s/gemm/GeMM/; s/float16/Float16/' model/config.json && "
           "mv model other && " MIRCUDA "inspect other",
           0, "#err;");
    expect(OWN_CACHE MIRCUDA "warm other --arch sm_80 --max-tokens 1", 0, ": 0 compiled");
}

static void apply_runs_the_reference_of_a_block(void **state)
{
    (void)state;
    apply_mixture_to_all_inputs(true);
}

static void a_block_is_inspected_checked_and_warmed(void **state)
{
    (void)state;
    write_mixture();
    expect(MIRCUDA "inspect mixture | tr -s ' '", 0,
           "block MoE: top 2 of 4, softmax renormalized\n router plain 16 - 256x4\n gate awq 4 128 "
           "256x128");
    expect(WITH_GPU MIRCUDA "check mixture", 1, "block at 17 tokens: id [0, 0] is -1");
    expect(WITH_GPU MIRCUDA "check mixture --dtype f32", 1, "block: dtype: expected BF16 or F16");

    write_input((struct mircuda_tensor){.dtype = MIRCUDA_F16, .rank = 2, .shape = {10, K}});
    expect(OWN_CACHE MIRCUDA "warm mixture --arch sm_90a --max-tokens 10", 0, "1 MoE blocks");
    expect(OWN_CACHE WITH_GPU "MIRCUDA_NVRTC=absent " APPLY_MIXTURE, 0, "");

    expect("sed -i s/experts.1.w2.scales/experts.1.w2.scalez/ mixture/model.safetensors", 0, "");
    expect(MIRCUDA "inspect mixture", 1, "block.experts.1.w2.scales");
    expect(MIRCUDA "warm mixture --arch sm_80", 1, "block.experts.1.w2.scales");
    expect(APPLY_MIXTURE "--reference", 1, "block.experts.1.w2.scales");
}

static void a_wrong_mixture_or_router_is_not_timed(void **state)
{
    (void)state;
    expect(WITH_GPU MIRCUDA "bench moe --shape 2048x1024x4x4 --tokens 1", 1, "wrong at 1 tokens");
    assert_null(strstr(text_of("stdout"), "2048x"));
    expect(WITH_GPU MIRCUDA "bench router --shape 64x64x8x2", 1, "wrong at 1 tokens");
}

static void wrong_attention_is_not_timed(void **state)
{
    (void)state;
    expect(WITH_GPU MIRCUDA "bench attention --shape 8x3x64", 1, "a divisor of the 8 heads");
    expect(WITH_GPU MIRCUDA "bench attention --shape 8x2x64 --tokens 3 --context 20000 --ragged", 1,
           "wrong at 3 tokens, chained: appended values");
    assert_null(strstr(text_of("stdout"), "8x2x64"));
}

static void a_model_that_cannot_be_timed_is_refused(void **state)
{
    (void)state;
    expect(MIRCUDA "bench model", 2, "CONFIG is missing");
    expect(BENCH_MODEL " --tokens 1,257", 2, "--tokens: expected at most 256");
    expect(BENCH_MODEL " --context 100 --capacity 99", 2, "--context: expected");
    expect(BENCH_MODEL " --prefetch maybe", 2, "--prefetch: expected on or off");
    expect(BENCH_MODEL " --head-bits 7", 2, "--head-bits: expected 2 to 6, or 8");
    expect(BENCH_MODEL " --dtype f32", 2, "--dtype: expected bf16 or f16");
    expect(BENCH_MODEL, 1, "./config.json: no such file");
    expect("echo '{' >config.json && " BENCH_MODEL, 1, "the JSON ends early");
    expect("echo '{}' >other.json && " MIRCUDA "bench model other.json", 1,
           "other.json: rms_norm_eps is missing");
    expect(SMALL_MODEL(", \"kv_lora_rank\": 512") BENCH_MODEL, 1, "latent attention");
    expect(SMALL_MODEL(", \"num_key_value_heads\": 3") BENCH_MODEL, 1, "a divisor of the 4 heads");
    expect(SMALL_MODEL(", \"head_dim\": 0") BENCH_MODEL, 1, "head_dim: expected 1 to");
    expect(SMALL_MODEL(", \"hidden_act\": \"relu\"") BENCH_MODEL, 1, "hidden_act");
    expect(SMALL_MODEL(", \"model_type\": \"new\", \"num_local_experts\": 4") BENCH_MODEL, 1,
           "the routing of \"new\" is not known");
    expect(SMALL_MODEL(QWEN2_MOE ", \"mlp_only_layers\": [6]") BENCH_MODEL, 1,
           "mlp_only_layers.0: expected 0 to 5, got 6");
    expect(SMALL_MODEL(", \"head_dim\": 32") WITH_GPU BENCH_MODEL, 1, "head_size: expected");
    expect(SMALL_MODEL("") BENCH_MODEL, 3, "GPU");
}

// The step is enqueued before the layers are checked, so the driver has accepted all of its calls.
static void a_wrong_model_is_run_but_not_timed(void **state)
{
    (void)state;
    expect(SMALL_MODEL(QWEN2_MOE ", \"first_k_dense_replace\": 2, \"decoder_sparse_step\": 2, "
                                 "\"mlp_only_layers\": [3]") WITH_GPU BENCH_MODEL,
           1, "wrong at 1 tokens: q, k and v: ");
    assert_non_null(strstr(text_of("stdout"), "5 dense and 1 MoE blocks"));
    assert_null(strstr(text_of("stdout"), "1024"));
}

static void the_overhead_of_calls_is_timed(void **state)
{
    (void)state;
    expect("\"$MIRCUDA_OVERHEAD\" everything", 2, "usage: mircuda-overhead");
    expect("\"$MIRCUDA_OVERHEAD\" calls", 3, "GPU");
    expect("mkdir temporary && TMPDIR=temporary " WITH_GPU
           "\"$MIRCUDA_OVERHEAD\" calls | tr -s ' ' && rmdir temporary",
           0, "linear 4096x4096, 1 token 1 ");
}

static void the_demo_says_what_it_skipped_and_cleans_up(void **state)
{
    (void)state;
    expect("mkdir temporary && TMPDIR=temporary " MIRCUDA "demo && rmdir temporary", 0,
           "Skipped: running the layer on a GPU");
    expect("TMPDIR=absent " MIRCUDA "demo", 1, "cannot make absent/");
    expect(MIRCUDA "demo --keep kept && " MIRCUDA "inspect kept", 0, "awq");
    expect(MIRCUDA "demo --keep model", 1, "cannot make model");
}

int main(void)
{
    setenv("MOCK_CUDA_GPUS", "0", true);
    const struct CMUnitTest tests[] = {
        model_test(help_and_version_succeed),
        model_test(bad_usage_gives_2),
        model_test(work_for_a_missing_gpu_gives_3),
        model_test(info_says_what_is_there_and_what_is_not),
        model_test(inspect_lists_layers_and_names_a_bad_one),
        model_test(tune_reports_and_is_undone),
        model_test(takes_a_gguf_file),
        model_test(apply_runs_the_reference),
        model_test(a_failed_apply_leaves_the_output_as_it_was),
        model_test(apply_replaces_only_a_regular_file),
        model_test(check_fails_on_wrong_results),
        model_test(warm_fills_the_cache_for_a_machine_without_a_compiler),
        model_test(no_text_of_a_checkpoint_reaches_a_kernel),
        model_test(apply_runs_the_reference_of_a_block),
        model_test(a_block_is_inspected_checked_and_warmed),
        model_test(a_wrong_mixture_or_router_is_not_timed),
        model_test(wrong_attention_is_not_timed),
        model_test(a_model_that_cannot_be_timed_is_refused),
        model_test(a_wrong_model_is_run_but_not_timed),
        model_test(the_overhead_of_calls_is_timed),
        model_test(the_demo_says_what_it_skipped_and_cleans_up),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
