// A checkpoint with one mixture-of-experts block, in the folder "mixture".
#ifndef TEST_COMMAND_MIXTURE_H
#define TEST_COMMAND_MIXTURE_H

#include "command/fixture.h"
#include "verify/moe.h"

enum { EXPERTS = 4, TOP_K = 2 };

#define APPLY_MIXTURE                                                                              \
    MIRCUDA "apply mixture block --input input.safetensors --output output.safetensors "

static inline struct reference_block model_block(void)
{
    return random_block(&(struct random_block_recipe){
        K,
        128,
        {.experts = EXPERTS, .top_k = TOP_K, .renormalize = true},
        MIRCUDA_ACTIVATION_SILU,
        {MIRCUDA_FORMAT_AWQ, 4, .group_size = 128, MIRCUDA_F16},
        .router = {MIRCUDA_FORMAT_PLAIN, .scale_dtype = MIRCUDA_F16}});
}

static inline void write_mixture(void)
{
    static const char *const modules[] = {"w1", "w3", "w2"}, *const roles[] = {"qweight", "qzeros",
                                                                               "scales"};
    enum { ROUTED = EXPERTS * 3 * 3 };
    struct reference_block block = model_block();
    struct mircuda_tensor tensors[ROUTED + 1] = {[ROUTED] = block.common.router.codes};
    tensors[ROUTED].name = "block.gate.weight";
    char names[ROUTED][64];
    for (int i = 0; i < ROUTED; i++) {
        const struct mircuda_expert *expert = &block.experts[i / 9];
        const struct mircuda_matrix *matrix =
            (const struct mircuda_matrix *[]){&expert->gate, &expert->up, &expert->down}[i / 3 % 3];
        tensors[i] = (struct mircuda_tensor[]){matrix->codes, matrix->zeros, matrix->scales}[i % 3];
        snprintf(names[i], sizeof *names, "block.experts.%d.%s.%s", i / 9, modules[i / 3 % 3],
                 roles[i % 3]);
        tensors[i].name = names[i];
    }
    expect("mkdir mixture && sed 's/^{/{\"model_type\": \"mixtral\", \"num_local_experts\": 4, "
           "\"num_experts_per_tok\": 2, \"hidden_size\": 256, \"intermediate_size\": 128, /' "
           "model/config.json >mixture/config.json",
           0, "");
    assert_int_equal(save_tensors("mixture/model.safetensors", tensors, ROUTED + 1), 0);
    random_block_free(&block);
}

// Holds output.safetensors against the reference: within its bounds, or only rounded if `exact`.
static inline void check_mixture_output(bool exact)
{
    mircuda_checkpoint *input_file, *output_file;
    struct mircuda_tensor input, output, ids;
    assert_ok(mircuda_checkpoint_open("input.safetensors", &input_file));
    assert_ok(mircuda_checkpoint_open("output.safetensors", &output_file));
    assert_ok(mircuda_checkpoint_tensor(input_file, "input", &input));
    assert_ok(mircuda_checkpoint_tensor(output_file, "output", &output));
    assert_ok(mircuda_checkpoint_tensor(output_file, "topk_ids", &ids));
    assert_int_equal(output.dtype, exact ? MIRCUDA_F32 : input.dtype);
    assert_memory_equal(output.shape, input.shape, sizeof input.shape);
    assert_int_equal(ids.dtype, MIRCUDA_I32);
    assert_int_equal(ids.rank, input.rank);
    assert_int_equal(ids.shape[ids.rank - 1], TOP_K);

    struct reference_block block = model_block();
    const int64_t tokens = input.bytes / mircuda_dtype_size(input.dtype) / K;
    const struct mircuda_moe_params *options = mircuda_moe_params(.dtype = input.dtype);
    struct reference_moe expected =
        reference_moe(&block, options, mircuda_moe_call(tokens, .input = input.data));
    for (int64_t at = 0; at < tokens * TOP_K; at += TOP_K) {
        const int32_t *ranked = expected.route.ids + at, higher = ranked[0] < ranked[1];
        assert_int_equal(element_load(ids.data, MIRCUDA_I32, at), ranked[!higher]);
        assert_int_equal(element_load(ids.data, MIRCUDA_I32, at + 1), ranked[higher]);
    }
    const struct trial_verdict verdict =
        judge_output(&output, expected.output, exact,
                     reference_moe_l2_limit(options, expected.output, tokens, K));
    reference_moe_free(&expected);
    random_block_free(&block);
    mircuda_checkpoint_close(input_file);
    mircuda_checkpoint_close(output_file);
    if (!verdict.passed)
        stop_test("%s input: %s", mircuda_dtype_name(input.dtype), verdict.text);
}

static inline void apply_mixture_to_all_inputs(bool reference)
{
    static const struct mircuda_tensor inputs[] = {
        {.dtype = MIRCUDA_F16, .rank = 3, .shape = {2, 35, K}},
        {.dtype = MIRCUDA_F16, .rank = 1, .shape = {K}},
        {.dtype = MIRCUDA_BF16, .rank = 2, .shape = {0, K}},
    };
    write_mixture();
    for (size_t i = 0; i < sizeof inputs / sizeof *inputs; i++) {
        write_input(inputs[i]);
        expect(reference ? APPLY_MIXTURE "--reference" : APPLY_MIXTURE, 0, "");
        check_mixture_output(reference);
    }
}

#endif
