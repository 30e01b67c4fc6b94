// Quantize, project and refine, and FP8 activations.
#include <math.h>
#include <stdlib.h>

#include "harness/jobs.h"
#include "verify/head.h"

// The operations over one source, on the default stream.
struct pipeline {
    struct job *job;
    mircuda_fp8 *fp8;
    struct mircuda_matrix source, tokens, quantized; // the last is the reference's
    struct guarded on_gpu, codes, scales, input, logits, scratch;
};

static void close_pipeline(struct pipeline *pipe)
{
    struct guarded *arrays[] = {&pipe->on_gpu, &pipe->codes,  &pipe->scales,
                                &pipe->input,  &pipe->logits, &pipe->scratch};
    for (int i = 0; i < LENGTH(arrays); i++)
        guarded_destroy(arrays[i]);
    random_matrix_free(&pipe->source);
    random_matrix_free(&pipe->tokens);
    random_matrix_free(&pipe->quantized);
    mircuda_fp8_destroy(pipe->fp8);
}

#define FP8_TEST(name, count)                                                                      \
    static void name##_body(struct job *job, struct pipeline *pipe);                               \
    GPU_TEST(name, count)                                                                          \
    {                                                                                              \
        struct pipeline pipe = {job};                                                              \
        name##_body(job, &pipe);                                                                   \
        close_pipeline(&pipe);                                                                     \
    }                                                                                              \
    static void name##_body(struct job *job, struct pipeline *pipe)

#define EXPECT(job, condition) ((condition) || (job_fail(job, "expected %s", #condition), false))

// Uploads the source and the tokens, if there are any. Odd rows need no more than their type's
// alignment.
static mircuda_status prepare(struct pipeline *pipe)
{
    mircuda_device *device = pipe->job->device;
    const struct mircuda_matrix *source = &pipe->source;
    const int64_t tokens = pipe->tokens.outputs;
    const struct placement placement = {.shift = source->inputs % 2};
    RETURN_IF_FAILED(
        mircuda_fp8_create(device,
                           mircuda_fp8_params(.dtype = source->codes.dtype,
                                              .inputs = source->inputs, .outputs = source->outputs),
                           &pipe->fp8));
    RETURN_IF_FAILED(
        upload_plain(&pipe->on_gpu, device, NULL, source, NULL, source->outputs, placement));
    if (!tokens)
        return MIRCUDA_OK;
    RETURN_IF_FAILED(
        upload_plain(&pipe->input, device, NULL, &pipe->tokens, NULL, tokens, placement));
    RETURN_IF_FAILED(
        upload_poison(&pipe->logits, device, NULL, source->codes.dtype, tokens, source->outputs));
    return upload_poison(&pipe->scratch, device, NULL, MIRCUDA_U8, 1,
                         mircuda_fp8_refine_scratch_bytes(pipe->fp8, tokens));
}

static mircuda_status quantize(struct pipeline *pipe)
{
    mircuda_device *device = pipe->job->device;
    const int64_t *shape = pipe->quantized.scales.shape;
    RETURN_IF_FAILED(
        upload_poison(&pipe->codes, device, NULL, MIRCUDA_U8, shape[0], pipe->source.inputs));
    RETURN_IF_FAILED(upload_poison(&pipe->scales, device, NULL, MIRCUDA_F32, shape[0], shape[1]));
    RETURN_IF_FAILED(mircuda_fp8_quantize(
        pipe->fp8, mircuda_fp8_quantize_call(.source = pipe->on_gpu.data, .codes = pipe->codes.data,
                                             .scales = pipe->scales.data)));
    RETURN_IF_FAILED(guarded_download(&pipe->codes));
    return guarded_download(&pipe->scales);
}

static bool same_bytes(const struct job *job, const char *name, const struct guarded *got,
                       const struct mircuda_tensor *expected)
{
    const uint8_t *a = guarded_row(got, 0), *b = expected->data;
    for (size_t i = 0; i < expected->bytes; i++)
        if (a[i] != b[i]) {
            job_fail(job, "%s: expected %02x at byte %zu, got %02x", name, b[i], i, a[i]);
            return false;
        }
    return EXPECT(job, guarded_intact(got));
}

static bool check_quantize(struct pipeline *pipe)
{
    pipe->quantized = reference_fp8_quantize(&pipe->source);
    return job_ok(pipe->job, prepare(pipe)) && job_ok(pipe->job, quantize(pipe)) &&
           same_bytes(pipe->job, "scales", &pipe->scales, &pipe->quantized.scales) &&
           same_bytes(pipe->job, "codes", &pipe->codes, &pipe->quantized.codes);
}

// Packs the codes and scales from where the GPU wrote them.
static bool project(struct pipeline *pipe)
{
    struct job *job = pipe->job;
    struct mircuda_matrix matrix = pipe->quantized;
    matrix.codes.data = pipe->codes.data;
    matrix.scales.data = pipe->scales.data;
    matrix.codes.on_device = matrix.scales.on_device = true;
    const struct trial_case layer = {.matrix = &matrix, .options.input_dtype = pipe->input.dtype};
    return job_open(job, layer, pipe->input.rows) &&
           job_ok(job, mircuda_linear_run(job->trial.linear,
                                          mircuda_linear_call(.weights = job->trial.weights,
                                                              .tokens = pipe->input.rows,
                                                              .input = pipe->input.data,
                                                              .output = pipe->logits.data))) &&
           job_ok(job, guarded_download(&pipe->logits));
}

static bool refine(struct pipeline *pipe)
{
    const struct job *job = pipe->job;
    return job_ok(
               job,
               mircuda_fp8_refine(
                   pipe->fp8,
                   mircuda_fp8_refine_call(.tokens = pipe->input.rows, .source = pipe->on_gpu.data,
                                           .input = pipe->input.data, .logits = pipe->logits.data,
                                           .scratch = pipe->scratch.data,
                                           .scratch_bytes = guarded_row_bytes(&pipe->scratch)))) &&
           job_ok(job, guarded_download(&pipe->logits)) &&
           job_ok(job, guarded_download(&pipe->scratch)) &&
           EXPECT(job, guarded_intact(&pipe->logits) && guarded_intact(&pipe->scratch));
}

static double logit_at(const struct pipeline *pipe, int64_t row)
{
    return element_load(guarded_row(&pipe->logits, 0), pipe->logits.dtype, row);
}

static int first_maximum(const struct pipeline *pipe)
{
    int best = 0;
    for (int row = 1; row < pipe->logits.columns; row++)
        best = logit_at(pipe, row) > logit_at(pipe, best) ? row : best;
    return best;
}

// As zlib computes it.
static uint32_t crc32_of(const uint8_t *bytes, size_t count)
{
    uint32_t crc = ~0U;
    for (size_t bit = 0; bit < 8 * count; bit++)
        crc = crc >> 1 ^ ((crc ^ bytes[bit / 8] >> bit % 8) & 1 ? 0xedb88320 : 0);
    return ~crc;
}

FP8_TEST(the_acceptance_case, 1)
{
    enum { SIZE = 256, PERIOD = 19, BEST = 5 };
    pipe->source = plain_matrix(MIRCUDA_BF16, SIZE, SIZE);
    pipe->tokens = plain_matrix(MIRCUDA_BF16, 1, SIZE);
    float exact[SIZE] = {0};
    for (int k = 0; k < SIZE; k++) {
        plain_store(&pipe->tokens, 0, k, fmaf(k % 17, 0.04F, -0.3F));
        for (int n = 0; n < SIZE; n++) {
            plain_store(&pipe->source, n, k, ((n + k) % PERIOD - 4) * (k < 128 ? 0.01F : 0.2F));
            exact[n] =
                fmaf(plain_load(&pipe->tokens, 0, k), plain_load(&pipe->source, n, k), exact[n]);
        }
    }
    if (!check_quantize(pipe) || !project(pipe))
        return;
    EXPECT(job, crc32_of(guarded_row(&pipe->codes, 0), SIZE * SIZE) == 0x2e76598c);
    for (int n = 0; n < SIZE; n++) {
        const uint32_t *scales = guarded_row(&pipe->scales, n);
        if (!EXPECT(job, scales[0] == 0x39a36db7 && scales[1] == 0x3bcc9249) ||
            !EXPECT(job,
                    fabs(logit_at(pipe, n) - exact[n]) < 0.01 * fmaxf(fabsf(exact[n]), 0.01F)) ||
            !EXPECT(job, exact[n] <= exact[BEST]))
            return;
    }
    if (refine(pipe) && EXPECT(job, first_maximum(pipe) == BEST))
        for (int n = BEST; n < SIZE; n += PERIOD)
            EXPECT(job, logit_at(pipe, n) == 7.625);
}

FP8_TEST(refinement_moves_the_arg_max, 1)
{
    pipe->source = plain_matrix(MIRCUDA_BF16, 128, 128);
    pipe->tokens = plain_matrix(MIRCUDA_BF16, 1, 128);
    for (int n = 0; n < 128; n++)
        plain_store(&pipe->source, n, 0, 448);
    plain_store(&pipe->source, 3, 1, 17.25F);
    plain_store(&pipe->source, 7, 1, 16.75F);
    plain_store(&pipe->source, 7, 2, 1);
    plain_store(&pipe->tokens, 0, 1, 1);
    plain_store(&pipe->tokens, 0, 2, 1);
    if (check_quantize(pipe) && project(pipe) &&
        EXPECT(job, logit_at(pipe, 3) == 18 && logit_at(pipe, 7) == 17) && refine(pipe))
        EXPECT(job, logit_at(pipe, 3) == 17.25 && logit_at(pipe, 7) == 17.75 &&
                        first_maximum(pipe) == 7);
}

// Each has a row, and shares its first block with `beside`. The other blocks hold ones.
static const struct {
    float value, beside;
    uint8_t code;
} specials[] = {
    {448, 0, 0x7e},
    {1, 448, 0x38},
    {17, 448, 0x58},
    {19, 448, 0x5a},
    {0x1p-9F, 448, 0x01},
    {0x1p-10F, 448, 0},
    {-0.0F, 448, 0x80},
    {1.3671875F, 1.53125F, 0x7c},
    {0, 0, 0},
    {1e-38F, 0, 0x7e},
    {65504, 1, 0x7e},
    {-0x1p-133F, 0, 0xfe},
    {INFINITY, 1, 0x7f},
    {3, -INFINITY, 0},
    {NAN, 2, 0x7f},
    {NAN, 0, 0x7f},
};

FP8_TEST(special_values_get_their_codes_and_spoil_only_their_rows, 1)
{
    enum { INPUTS = 512 };
    pipe->source = plain_matrix(MIRCUDA_BF16, LENGTH(specials), INPUTS);
    pipe->tokens = plain_matrix(MIRCUDA_BF16, 1, INPUTS);
    for (int k = 0; k < INPUTS; k++) {
        plain_store(&pipe->tokens, 0, k, 1);
        for (int n = 0; n < LENGTH(specials); n++)
            plain_store(&pipe->source, n, k,
                        k == 0    ? specials[n].value
                        : k == 77 ? specials[n].beside
                                  : k >= 128);
    }
    if (!check_quantize(pipe) || !project(pipe))
        return;
    for (int n = 0; n < LENGTH(specials); n++) {
        const uint8_t code = *(const uint8_t *)guarded_row(&pipe->codes, n);
        const float scale = *(const float *)guarded_row(&pipe->scales, n);
        const float largest = fmaxf(fabsf(specials[n].value), fabsf(specials[n].beside));
        const double sum = INPUTS - 128.0 + specials[n].value + specials[n].beside;
        const double logit = logit_at(pipe, n);
        if (code != specials[n].code || (largest == 0 && scale != 1) ||
            isinf(largest) != isinf(scale) ||
            !(isfinite(sum) ? fabs(logit - sum) < 0.01 * sum : isnan(logit)))
            job_fail(job, "%g beside %g: got code %02x, scale %g and a sum of %g",
                     specials[n].value, specials[n].beside, code, scale, logit);
    }
}

static const struct shape {
    mircuda_dtype dtype;
    int inputs, outputs;
} shapes[] = {{MIRCUDA_BF16, 1, 1},      {MIRCUDA_BF16, 8, 70001}, {MIRCUDA_BF16, 333, 127},
              {MIRCUDA_BF16, 192, 2049}, {MIRCUDA_F16, 1000, 301}, {MIRCUDA_BF16, 4096 + 264, 150},
              {MIRCUDA_F16, 130, 4500}};

// Blocks of random bits below a random ceiling have every size, and now and then NaN or infinity.
FP8_TEST(quantize_is_bit_exact_at_any_shape, LENGTH(shapes))
{
    const struct shape *shape = &shapes[job->index];
    pipe->source = plain_matrix(shape->dtype, shape->outputs, shape->inputs);
    const int span = shape->dtype == MIRCUDA_BF16 ? 20 << 7 : 20 << 10;
    for (int n = 0; n < shape->outputs; n++)
        for (int k = 0; k < shape->inputs; k++) {
            const uint64_t block = random_bits(n, k / 128), bits = random_bits(block, k);
            const uint64_t ceiling = block % 0x8000;
            ((uint16_t *)plain_row(&pipe->source, n))[k] =
                (ceiling - bits % span % (ceiling + 1)) | bits >> 63 << 15;
        }
    check_quantize(pipe);
}

enum pattern { RANDOM, TIED, SIGNED_ZEROS, MOSTLY_MASKED, ALL_NAN, PATTERNS };

static float pattern_logit(enum pattern pattern, int64_t row, int64_t rows)
{
    const uint64_t bits = random_bits(pattern, row);
    const float masks[] = {-INFINITY, NAN, INFINITY};
    switch (pattern) {
    case RANDOM:
        return 100 + 10 * (float)random_bell(bits);
    case TIED:
        return 100;
    case SIGNED_ZEROS:
        return bits % rows < 50 ? 0.0F : -0.0F;
    case MOSTLY_MASKED:
        return bits % rows < 50 ? -100 : masks[row % 3];
    default:
        return NAN;
    }
}

// Takes the largest finite logit that is left, 128 times over.
static void choose(const struct mircuda_matrix *logits, int64_t token, bool *chosen)
{
    for (int i = 0; i < MIRCUDA_REFINED_LOGITS; i++) {
        int64_t best = -1;
        double top = -INFINITY;
        for (int64_t row = 0; row < logits->inputs; row++) {
            const double logit = chosen[row] ? NAN : plain_load(logits, token, row);
            if (isfinite(logit) &&
                (logit > top || (logit == top && signbit(top) && !signbit(logit))))
                best = row, top = logit;
        }
        if (best >= 0)
            chosen[best] = true;
    }
}

static struct trial_verdict compare_refined(const struct pipeline *pipe,
                                            const struct mircuda_matrix *before)
{
    const int64_t rows = before->inputs;
    struct reference_value *values = reference_logits(&pipe->source, &pipe->tokens, PATTERNS);
    bool *chosen = allocate(PATTERNS * rows, sizeof *chosen);
    struct reference_tally tally = {0};
    for (int token = 0; token < PATTERNS; token++) {
        choose(before, token, chosen + token * rows);
        const uint16_t *got = guarded_row(&pipe->logits, token), *old = plain_row(before, token);
        for (int64_t row = 0; row < rows; row++) {
            struct reference_value value = values[token * rows + row];
            value.allowed +=
                element_rounding(pipe->logits.dtype, fabs(value.exact) + value.allowed);
            if (chosen[token * rows + row])
                reference_compare(&tally, token, row, element_load(got, pipe->logits.dtype, row),
                                  value);
            else // its bits must stay
                reference_compare(&tally, token, row, got[row], (struct reference_value){old[row]});
        }
    }
    free(chosen);
    free(values);
    return trial_summary(&tally, INFINITY);
}

FP8_TEST(refine_takes_the_largest_finite_logits_and_keeps_the_rest, LENGTH(shapes))
{
    const struct shape *shape = &shapes[job->index];
    struct random_recipe recipe = {MIRCUDA_FORMAT_PLAIN, 0, shape->inputs,
                                   shape->outputs,       0, shape->dtype};
    pipe->source = random_matrix(&recipe);
    recipe.outputs = PATTERNS;
    recipe.seed = 1;
    pipe->tokens = random_matrix(&recipe);
    if (!job_ok(job, prepare(pipe)))
        return;
    struct mircuda_matrix before = plain_matrix(shape->dtype, PATTERNS, shape->outputs);
    for (int token = 0; token < PATTERNS; token++)
        for (int row = 0; row < shape->outputs; row++)
            plain_store(&before, token, row, pattern_logit(token, row, shape->outputs));
    memcpy(guarded_row(&pipe->logits, 0), before.codes.data, before.codes.bytes);
    if (job_ok(job, guarded_upload(&pipe->logits)) && refine(pipe))
        job_passed(job, compare_refined(pipe, &before));
    random_matrix_free(&before);
}

#define FP8(inputs, outputs, group_size, ...)                                                      \
    .recipes = {{MIRCUDA_FORMAT_FP8, 0, inputs, outputs, group_size, MIRCUDA_F32, __VA_ARGS__}}
#define BLOCKS .block_rows = 128
#define ASKS(scaling) .fp8_input = MIRCUDA_FP8_INPUT_##scaling

static const struct activation_case {
    bool rounded; // on Hopper
    struct trial_case layer;
} activation_cases[] = {
    {true, {FP8(448, 200, 128, BLOCKS, ASKS(SCALED))}},
    {true, {FP8(448, 200, 128, BLOCKS, ASKS(POWERS_OF_TWO))}},
    {true, {FP8(448, 200, 128, BLOCKS), .options = {ASKS(SCALED)}}},
    {true, {FP8(448, 200, -1, ASKS(SCALED))}},
    {true, {FP8(448, 200, -1, .block_rows = -1, ASKS(SCALED))}},
    {true, {FP8(448, 392, 128, BLOCKS, .first_row = 192, ASKS(SCALED))}},
    {true, {FP8(640, 200, 128, BLOCKS, ASKS(SCALED)), .first_input = 192}},
    {false, {FP8(448, 200, 128, BLOCKS)}},
    {false, {FP8(448, 200, 128, BLOCKS, ASKS(SCALED)), .options = {ASKS(NEVER)}}},
    {false, {FP8(448, 200, 128, BLOCKS, ASKS(SCALED)), .options.batch_invariant = true}},
};

// Rounding the activations to E4M3 shows as ten times the error of a BF16 result.
GPU_TEST(activations_are_rounded_above_64_tokens_when_asked, LENGTH(activation_cases))
{
    const struct activation_case *asked = &activation_cases[job->index];
    const bool hopper = mircuda_device_get_info(job->device)->architecture == 90 && !job->portable;
    struct trial_case layer = asked->layer;
    layer.options.input_dtype = MIRCUDA_BF16;
    const int counts[] = {64, 65, 140};
    if (!job_open(job, layer, 140))
        return;
    for (int i = 0; i < LENGTH(counts); i++) {
        if (!job_begin(job, (struct trial_call){.tokens = counts[i]}) || !job_launch(job))
            return;
        const struct trial_verdict verdict = trial_judge(&job->trial, &job->run);
        const bool rounded = asked->rounded && hopper && counts[i] > 64;
        if (job_passed(job, verdict) && (verdict.error > 8e-3) != rounded)
            job_fail(job, "expected %s activations: %s", rounded ? "rounded" : "exact",
                     verdict.text);
    }
}

// A token each, which is 0 but for this first input.
static const float extreme_inputs[] = {0, 1e-38F, 65504, 500, INFINITY, NAN};

static bool is_fitting(float input, double output)
{
    return input == 0 ? output == 0 : !isfinite(input) == !isfinite(output);
}

GPU_TEST(extreme_activations_stay_finite_or_spoil_only_their_token, 2)
{
    enum { TOKENS = 70 };
    struct trial_case layer = activation_cases[job->index].layer;
    layer.options.input_dtype = MIRCUDA_BF16;
    if (!job_open(job, layer, TOKENS) || !job_check(job, (struct trial_call){TOKENS}))
        return;
    struct guarded *input = &job->run.input, *output = &job->run.output;
    struct guarded clean = guarded_snapshot(output);
    for (int token = 0; token < LENGTH(extreme_inputs); token++) {
        memset(guarded_row(input, token), 0, guarded_row_bytes(input));
        element_store(guarded_row(input, token), MIRCUDA_BF16, 0, extreme_inputs[token]);
    }
    bool right = job_ok(job, guarded_upload(input)) && job_ok(job, trial_poison(&job->run)) &&
                 job_launch(job) && job_ok(job, guarded_download(output));
    for (int token = 0; right && token < LENGTH(extreme_inputs); token++)
        for (int64_t n = 0; right && n < output->columns; n++) {
            const double got = element_load(guarded_row(output, token), MIRCUDA_BF16, n);
            if (!(right = is_fitting(extreme_inputs[token], got)))
                job_fail(job, "an input of %g gave %g", extreme_inputs[token], got);
        }
    for (int token = LENGTH(extreme_inputs); right && token < TOKENS; token++)
        right = EXPECT(job, same_row(&clean, token, output, token));
    guarded_destroy(&clean);
}

// The first row's scale stands for its whole band in the kernel for large batches.
GPU_TEST(a_nan_among_block_scaled_weights_spoils_only_its_row, 2)
{
    enum { INPUTS = 256, ROWS = 2560, SPOILED = 64 };
    const int tokens = job->index ? 2048 : 1;
    const struct trial_case layer = {
        {{MIRCUDA_FORMAT_FP8, 8, INPUTS, ROWS, 128, MIRCUDA_F32, .block_rows = 128}},
        .options = {.input_dtype = MIRCUDA_BF16, .fp8_input = MIRCUDA_FP8_INPUT_SCALED}};
    if (!job_open(job, layer, tokens) || !job_check(job, (struct trial_call){tokens}))
        return;
    struct guarded *output = &job->run.output, clean = guarded_snapshot(output);
    ((uint8_t *)job->trial.source.matrices[0]->codes.data)[SPOILED * INPUTS + 200] = 0x7f;
    bool right = job_ok(job, mircuda_weights_repack(job->trial.weights, &job->trial.source)) &&
                 job_launch(job) && job_ok(job, guarded_download(output));
    for (int i = 0; right && i < tokens * ROWS; i++) {
        const double got = element_load(guarded_row(output, i / ROWS), MIRCUDA_BF16, i % ROWS);
        const double before = element_load(guarded_row(&clean, i / ROWS), MIRCUDA_BF16, i % ROWS);
        if (!(right = i % ROWS == SPOILED ? isnan(got) : got == before))
            job_fail(job, "token %d has %g in row %d, and had %g", i / ROWS, got, i % ROWS, before);
    }
    guarded_destroy(&clean);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_acceptance_case),
        cmocka_unit_test(refinement_moves_the_arg_max),
        cmocka_unit_test(special_values_get_their_codes_and_spoil_only_their_rows),
        cmocka_unit_test(quantize_is_bit_exact_at_any_shape),
        cmocka_unit_test(refine_takes_the_largest_finite_logits_and_keeps_the_rest),
        cmocka_unit_test(activations_are_rounded_above_64_tokens_when_asked),
        cmocka_unit_test(extreme_activations_stay_finite_or_spoil_only_their_token),
        cmocka_unit_test(a_nan_among_block_scaled_weights_spoils_only_its_row),
    };
    return cmocka_run_group_tests(tests, NULL, close_devices);
}
