// Bad input is refused by name, and nothing is launched.
#include <math.h>

#include "harness/jobs.h"

enum { K = 256, N = 64, TOKENS = 3, MAX_TOKENS = 4 };

static void expect_refusal(const struct job *job, int line, mircuda_status status,
                           const char *words)
{
    const bool refused = status == MIRCUDA_ERROR_ARGUMENT || status == MIRCUDA_ERROR_UNSUPPORTED;
    if (!refused || !strstr(mircuda_last_error(), words))
        job_fail(job, "line %d: expected a refusal with \"%s\", got status %d and \"%s\"", line,
                 words, status, status ? mircuda_last_error() : "");
}

#define ATTEMPT(what)                                                                              \
    _Generic(what, struct packing                                                                  \
             : pack, struct mircuda_linear_params                                                  \
             : prepare, struct mircuda_linear_call                                                 \
             : run)

// Makes `change` to a copy of `good`, named `bad`, and tries that in the way that its type calls
// for.
#define REFUSED(words, change)                                                                     \
    do {                                                                                           \
        __typeof__(good) bad = good;                                                               \
        (change);                                                                                  \
        expect_refusal(job, __LINE__, ATTEMPT(bad)(job, &bad), words);                             \
    } while (0)

struct packing {
    struct mircuda_weights_params params;
    struct mircuda_matrix matrix;
};

static mircuda_status pack(const struct job *job, struct packing *packing)
{
    packing->params.matrices[0] = &packing->matrix;
    mircuda_weights *weights;
    const mircuda_status status = mircuda_weights_create(job->device, &packing->params, &weights);
    mircuda_weights_destroy(weights);
    return status;
}

static mircuda_status prepare(const struct job *job, const struct mircuda_linear_params *params)
{
    mircuda_linear *linear;
    const mircuda_status status = mircuda_linear_create(job->device, params, &linear);
    mircuda_linear_destroy(linear);
    return status;
}

static mircuda_status run(const struct job *job, const struct mircuda_linear_call *call)
{
    return mircuda_linear_run(job->trial.linear, call);
}

static void refuse_group_index(struct job *job, struct packing good)
{
    int32_t index[K] = {[K - 1] = K / 128};
    struct mircuda_tensor tensor = {index, sizeof index, "g_idx", MIRCUDA_I32, 1, {K}};
    REFUSED("g_idx: expected groups 0 to 1, got 2", bad.matrix.group_index = tensor);

    index[K - 1] = -1;
    mircuda_buffer *uploaded;
    if (!job_ok(job, mircuda_buffer_create(job->device,
                                           mircuda_buffer_params(.dtype = MIRCUDA_I32, .count = K,
                                                                 .stream = job->trial.stream,
                                                                 .from = index),
                                           &uploaded)))
        return;
    tensor.data = mircuda_buffer_data(uploaded);
    tensor.on_device = true;
    REFUSED("g_idx: expected groups 0 to 1, got -1", bad.matrix.group_index = tensor);
    mircuda_buffer_release(uploaded);
}

GPU_TEST(bad_weights_are_refused_and_leave_the_memory_alone, 1)
{
    struct trial_case layer = common_layer(K, N);
    layer.own_memory = true;
    if (!job_open(job, layer, MAX_TOKENS))
        return;
    const struct trial *trial = &job->trial;
    struct packing good = {trial->source, trial->generated[0]};
    good.params.memory = trial->memory.data;
    good.params.memory_bytes = trial->memory.columns;
    struct mircuda_matrix fewer_rows = good.matrix;
    fewer_rows.row_count = N / 2;

    REFUSED("zeros: expected I32 or U32 [2, 8], got no such", bad.matrix.zeros.data = NULL);
    REFUSED("[2, 64], got F16 [2, 63]", bad.matrix.scales.shape[1]--);
    REFUSED("got I64", bad.matrix.codes.dtype = MIRCUDA_I64);
    REFUSED("bias: expected 128 bytes", bad.matrix.bias.bytes--);
    REFUSED("outputs", bad.matrix.outputs = INT64_MAX);
    REFUSED("group_size", bad.matrix.group_size = 0);
    REFUSED("scales", bad.matrix.group_size = 64);
    REFUSED("codes", bad.matrix.bits = 8);
    REFUSED("bits", bad.matrix.bits = 7);
    REFUSED("format", bad.matrix.format = 0);
    REFUSED("row_count", bad.matrix.row_count = N + 1);
    REFUSED("first_input", bad.params.first_input = K);
    REFUSED("input_count", bad.params.input_count = K + 1);
    REFUSED("gated", bad.params.gated = true);
    REFUSED("gated", (bad.params.gated = true, bad.params.matrices[1] = &fewer_rows));
    REFUSED("memory_bytes", bad.params.memory_bytes--);
    REFUSED("memory", bad.params.memory = (char *)good.params.memory + 128);
    refuse_group_index(job, good);
    expect_refusal(
        job, __LINE__,
        mircuda_weights_repack(trial->weights, mircuda_weights_params(.matrices = {&fewer_rows})),
        "layout");
    job_check(job, (struct trial_call){TOKENS});
}

GPU_TEST(bad_options_are_refused, 3)
{
    struct trial_case layer = common_layer(K, N);
    layer.options.input_dtype = MIRCUDA_DTYPE_NONE;
    const bool gated = job->index == 2;
    layer.input_count = job->index ? K / 2 : 0;
    if (gated) {
        layer.recipes[1] = layer.recipes[0];
        layer.options.activation = MIRCUDA_ACTIVATION_SILU;
    }
    if (!job_open(job, layer, 0))
        return;
    struct mircuda_linear_params good =
        *mircuda_linear_params(.layout = mircuda_weights_layout(job->trial.weights),
                               .input_dtype = MIRCUDA_BF16);
    if (gated) {
        REFUSED("activation", bad.activation = 99);
        REFUSED("column shard", bad.activation = MIRCUDA_ACTIVATION_SILU);
    } else if (layer.input_count) {
        REFUSED("column shard", bad.rms_norm = true);
    } else {
        REFUSED("layout", bad.layout = NULL);
        REFUSED("input_dtype", bad.input_dtype = MIRCUDA_I8);
        REFUSED("output_dtype", bad.output_dtype = MIRCUDA_F16);
        REFUSED("max_tokens", bad.max_tokens = -1);
        REFUSED("activation", bad.activation = MIRCUDA_ACTIVATION_SILU);
        REFUSED("norm_adds_one", bad.norm_adds_one = true);
        REFUSED("norm_epsilon", (bad.rms_norm = true, bad.norm_epsilon = NAN));
    }
}

static void expect_untouched(struct job *job)
{
    struct guarded *output = &job->run.output;
    if (!job_ok(job, guarded_download(output)))
        return;
    struct guarded all_canary = *output;
    all_canary.rows = 0;
    if (!guarded_intact(&all_canary))
        job_fail(job, "something was written to the output");
}

GPU_TEST(bad_calls_and_empty_ones_launch_nothing, 1)
{
    struct trial_case layer = common_layer(K, N);
    layer.options.rms_norm = layer.options.residual = true;
    if (!job_open(job, layer, MAX_TOKENS) || !job_begin(job, (struct trial_call){TOKENS}))
        return;
    struct mircuda_linear_call good = job->run.call;
    REFUSED("weights", bad.weights = NULL);
    REFUSED("tokens", bad.tokens = -1);
    REFUSED("tokens", bad.tokens = MAX_TOKENS + 1);
    REFUSED("input", bad.input = NULL);
    REFUSED("input", bad.input = (const char *)good.input + 1);
    REFUSED("unaligned_input", bad.input = (const char *)good.input + 2);
    REFUSED("unaligned_input", bad.input_stride = K + 1);
    REFUSED("input_stride", bad.input_stride = K - 8);
    REFUSED("output_stride", bad.output_stride = -N);
    REFUSED("overflow", bad.output_stride = INT64_MAX / 2);
    REFUSED("output", bad.output = NULL);
    REFUSED("output overlaps input", bad.input = good.output);
    REFUSED("output overlaps residual", bad.residual = (const char *)good.output + 16);
    REFUSED("residual", bad.residual = NULL);
    REFUSED("norm_weight", bad.norm_weight = NULL);
    REFUSED("norm_weight", bad.norm_weight = (const char *)good.norm_weight + 2);
    REFUSED("scratch_bytes", bad.scratch_bytes--);
    REFUSED("scratch", bad.scratch = (char *)good.scratch + 16);

    struct trial other;
    layer = common_layer(K, N + 8);
    layer.options.input_dtype = MIRCUDA_DTYPE_NONE;
    if (job_ok(job, trial_open(&other, job->device, &layer)))
        REFUSED("layout", bad.weights = other.weights);
    trial_close(&other);

    struct mircuda_linear_call empty = good;
    empty.tokens = 0;
    job_ok(job, run(job, &empty));
    job_ok(job, run(job, mircuda_linear_call(.weights = good.weights)));
    expect_untouched(job);
}
