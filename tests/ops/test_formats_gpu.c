// Every format and awkward shape, through packing and the linear layer.
#include "harness/jobs.h"

GPU_TEST(every_format_matches_the_reference, trial_catalog_count)
{
    static const int64_t token_counts[] = {1, 4, 16, 17, 30};
    for (int pass = 0; pass < 2; pass++) {
        struct trial_case layer = trial_catalog(job->index);
        if (pass) {
            // The row range starts inside a packed word, a Marlin tile or an FP8 block.
            struct random_recipe *recipe = &layer.recipes[0];
            recipe->first_row = 3;
            recipe->row_count = recipe->outputs - 5;
            recipe->extremes = layer.from_device = layer.own_memory = true;
        }
        if (!job_open(job, layer, token_counts[LENGTH(token_counts) - 1]))
            continue;
        for (int i = 0; i < LENGTH(token_counts); i++)
            job_check(job, (struct trial_call){token_counts[i], .seed = i, .unit_scale = !pass});
    }
}

static const struct {
    int64_t inputs, outputs, group_size;
} shapes[] = {
    {1, 1, 128},      {7, 3, 128},       {127, 15, 128},   {129, 17, 128},    {136, 63, 128},
    {255, 65, 128},   {257, 129, 128},   {1000, 1, 128},   {8, 1000, 128},    {7392, 360, 128},
    {896, 4864, 128}, {10944, 176, 128}, {1280, 200, 256}, {2880, 1440, 128}, {160, 72, 32},
    {96, 72, 32},     {600, 40, 48},     {333, 70, 5},     {50, 33, 1},       {700, 24, 200},
};

GPU_TEST(any_shape_and_group_size_works, LENGTH(shapes))
{
    static const int64_t token_counts[] = {1, 3, 17, 50};
    struct trial_case layer = common_layer(shapes[job->index].inputs, shapes[job->index].outputs);
    layer.recipes[0].group_size = shapes[job->index].group_size;
    layer.from_device = layer.own_memory = true;
    if (job_open(job, layer, token_counts[LENGTH(token_counts) - 1]))
        for (int i = 0; i < LENGTH(token_counts); i++)
            job_check(job, (struct trial_call){token_counts[i], .seed = i});
}

static const int64_t model_shapes[][2] = {{4096, 4096}, {14336, 4096}, {4096, 28672}, {2048, 512}};

GPU_TEST(layers_of_real_size_work_at_every_tile, LENGTH(model_shapes))
{
    static const int64_t token_counts[] = {1, 8, 9, 16, 32, 33, 64, 100, 129, 256, 600};
    const int64_t *shape = model_shapes[job->index];
    if (job_open(job, common_layer(shape[0], shape[1]), token_counts[LENGTH(token_counts) - 1]))
        for (int i = 0; i < LENGTH(token_counts); i++)
            job_check(job, (struct trial_call){token_counts[i], .seed = i});
}

// The tensor cores' own sums are too coarse for this, above all in one long group.
GPU_TEST(f32_stays_exact_over_many_inputs, 2)
{
    const struct trial_case layer = {.recipes = {{MIRCUDA_FORMAT_BOOSTR_AWQ_FLOAT_ZEROS, 4, 14336,
                                                  512, job->index ? -1 : 128, MIRCUDA_F32}},
                                     .options.input_dtype = MIRCUDA_F32};
    static const int64_t token_counts[] = {1, 5, 30};
    if (job_open(job, layer, token_counts[LENGTH(token_counts) - 1]))
        for (int i = 0; i < LENGTH(token_counts); i++)
            job_check(job, (struct trial_call){token_counts[i], .unit_scale = true});
}

static const struct known_zeros {
    mircuda_format format;
    uint32_t words[2];
    int zeros[16];
} known_zeros[] = {
#define EIGHTS 8, 8, 8, 8, 8, 8, 8
#define COUNTING                                                                                   \
    {                                                                                              \
        0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15                                       \
    }
    {MIRCUDA_FORMAT_GPTQ_V1, {0x77777777, 0x7777776f}, {8, EIGHTS, 0, EIGHTS}},
    {MIRCUDA_FORMAT_GPTQ_V2, {0x88888888, 0x88888880}, {8, EIGHTS, 0, EIGHTS}},
    {MIRCUDA_FORMAT_GPTQ_V2, {0x76543210, 0xfedcba98}, COUNTING},
    {MIRCUDA_FORMAT_AWQ, {0x75316420, 0xfdb9eca8}, COUNTING},
};

// Every code is 8, and every scale and input 1.
GPU_TEST(zero_points_follow_their_convention_exactly, LENGTH(known_zeros))
{
    enum { K = 128, N = 16 };
    const struct known_zeros *known = &known_zeros[job->index];
    const struct trial_case layer = {.recipes = {{known->format, 4, K, N, K, MIRCUDA_F16}},
                                     .options.input_dtype = MIRCUDA_BF16};
    if (!job_open(job, layer, 1) || !job_begin(job, (struct trial_call){1}))
        return;
    const struct mircuda_matrix *matrix = &job->trial.generated[0];
    memset((void *)matrix->codes.data, 0x88, matrix->codes.bytes);
    memcpy((void *)matrix->zeros.data, known->words, sizeof known->words);
    for (int n = 0; n < N; n++)
        element_store((void *)matrix->scales.data, MIRCUDA_F16, n, 1);
    for (int k = 0; k < K; k++)
        op_store(job, OP_INPUT, 0, k, 1);
    if (!job_ok(job, mircuda_weights_repack(job->trial.weights, &job->trial.source)) ||
        !job_rerun(job))
        return;
    for (int n = 0; n < N; n++) {
        const double got = op_load(job, OP_OUTPUT, 0, n);
        if (got != K * (8 - known->zeros[n]))
            job_fail(job, "output %d: expected %d, got %g", n, K * (8 - known->zeros[n]), got);
    }
}
