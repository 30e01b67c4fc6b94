// Runs the executable that $MIRCUDA_COMMAND names, on files in the test's own folder.
#ifndef TEST_COMMAND_FIXTURE_H
#define TEST_COMMAND_FIXTURE_H

#include <sys/stat.h>
#include <sys/wait.h>

#include "command/save.h"
#include "support/folder.h"
#include "verify/trial.h"

enum { K = 256, N = 72 };

#define MIRCUDA "\"$MIRCUDA_COMMAND\" "
#define APPLY MIRCUDA "apply model layer --input input.safetensors --output output.safetensors "

// A small model with these settings besides, in config.json.
#define SMALL_MODEL(settings)                                                                      \
    "echo '{\"text_config\": {\"hidden_size\": 128, \"intermediate_size\": 256, "                  \
    "\"vocab_size\": 1000, \"head_dim\": 64, "                                                     \
    "\"num_hidden_layers\": 6, \"num_attention_heads\": 4, \"rms_norm_eps\": 1e-6" settings        \
    "}}' >config.json && "
#define QWEN2_MOE                                                                                  \
    ", \"model_type\": \"qwen2_moe\", \"num_experts\": 4, \"num_experts_per_tok\": 2, "            \
    "\"moe_intermediate_size\": 128"
#define BENCH_MODEL MIRCUDA "bench model ."

static inline const char *text_of(const char *path)
{
    static char text[1 << 14];
    FILE *file = fopen(path, "r");
    if (!file)
        stop_test("cannot read %s", path);
    text[fread(text, 1, sizeof text - 1, file)] = '\0';
    fclose(file);
    return text;
}

// Runs a line of shell. `words` must be on standard output after success, else on standard error.
static inline void expect(const char *line, int status, const char *words)
{
    char redirected[1024];
    snprintf(redirected, sizeof redirected, "(%s) >stdout 2>stderr", line);
    const int result = system(redirected);
    if (!WIFEXITED(result) || WEXITSTATUS(result) != status)
        stop_test("%s: expected exit status %d, got the wait status %#x and: %s", line, status,
                  result, text_of("stderr"));
    const char *text = text_of(status ? "stderr" : "stdout");
    if (!strstr(text, words))
        stop_test("%s: expected \"%s\", got: %s", line, words, text);
}

static inline struct mircuda_matrix model_matrix(void)
{
    return random_matrix(
        &(struct random_recipe){MIRCUDA_FORMAT_AWQ, 4, K, N, 128, MIRCUDA_F16, MIRCUDA_F16});
}

// A folder with the checkpoint "model" in it.
static inline int enter_with_model(void **state)
{
    struct mircuda_matrix matrix = model_matrix();
    const bool failed =
        enter_folder(state) || mkdir("model", 0777) || save_awq_checkpoint("model", &matrix);
    random_matrix_free(&matrix);
    return failed;
}
#define model_test(test) cmocka_unit_test_setup_teardown(test, enter_with_model, leave_folder)

// Writes input.safetensors with random values, for a tensor of this type and shape.
static inline void write_input(struct mircuda_tensor input)
{
    int64_t count = 1;
    for (int axis = 0; axis < input.rank; axis++)
        count *= input.shape[axis];
    void *values = allocate(count, sizeof(float));
    for (int64_t i = 0; i < count; i++)
        element_store(values, input.dtype, i, random_bell(random_bits(0, i)));
    input.name = input.name ? input.name : "input";
    input.data = values;
    input.bytes = count * mircuda_dtype_size(input.dtype);
    assert_int_equal(save_tensors("input.safetensors", &input, 1), 0);
    free(values);
}

static inline struct trial_verdict judge_output(const struct mircuda_tensor *output,
                                                struct reference_value *values, bool exact,
                                                double l2_limit)
{
    const int64_t count = output->bytes / mircuda_dtype_size(output->dtype),
                  width = output->shape[output->rank - 1];
    struct reference_tally tally = {0};
    for (int64_t i = 0; i < count; i++) {
        if (exact)
            values[i].allowed = element_rounding(MIRCUDA_F32, values[i].exact);
        reference_compare(&tally, i / width, i % width,
                          element_load(output->data, output->dtype, i), values[i]);
    }
    return trial_summary(&tally, l2_limit);
}

// Holds output.safetensors against the reference: within its bounds, or only rounded if `exact`.
static inline void check_output(bool exact)
{
    mircuda_checkpoint *input_file, *output_file;
    struct mircuda_tensor input, output;
    assert_ok(mircuda_checkpoint_open("input.safetensors", &input_file));
    assert_ok(mircuda_checkpoint_open("output.safetensors", &output_file));
    assert_ok(mircuda_checkpoint_tensor(input_file, "input", &input));
    assert_ok(mircuda_checkpoint_tensor(output_file, "output", &output));
    assert_int_equal(output.dtype, exact ? MIRCUDA_F32 : input.dtype);
    assert_int_equal(output.rank, input.rank);
    for (int axis = 0; axis < input.rank; axis++)
        assert_int_equal(output.shape[axis], axis + 1 < input.rank ? input.shape[axis] : N);

    struct mircuda_matrix matrix = model_matrix();
    const int64_t tokens = input.bytes / mircuda_dtype_size(input.dtype) / K;
    const struct mircuda_linear_params *options = mircuda_linear_params(.input_dtype = input.dtype);
    struct reference_value *values =
        reference_linear(mircuda_weights_params(.matrices = {&matrix}), options,
                         mircuda_linear_call(.tokens = tokens, .input = input.data), NULL, N);
    const struct trial_verdict verdict =
        judge_output(&output, values, exact, reference_l2_limit(options, values, tokens, N));
    free(values);
    random_matrix_free(&matrix);
    mircuda_checkpoint_close(input_file);
    mircuda_checkpoint_close(output_file);
    if (!verdict.passed)
        stop_test("%s input: %s", mircuda_dtype_name(input.dtype), verdict.text);
}

// Applies the layer to inputs of each type and of several ranks, one of them empty.
static inline void apply_to_all_inputs(bool reference)
{
    static const struct mircuda_tensor inputs[] = {
        {.dtype = MIRCUDA_F16, .rank = 3, .shape = {2, 35, K}},
        {.dtype = MIRCUDA_BF16, .rank = 1, .shape = {K}},
        {.dtype = MIRCUDA_F32, .rank = 2, .shape = {3, K}},
        {.dtype = MIRCUDA_BF16, .rank = 2, .shape = {0, K}},
    };
    for (size_t i = 0; i < sizeof inputs / sizeof *inputs; i++) {
        write_input(inputs[i]);
        expect(reference ? APPLY "--reference" : APPLY, 0, "");
        check_output(reference);
    }
}

#endif
