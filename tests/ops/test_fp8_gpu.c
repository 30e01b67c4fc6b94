// Quantize, project and refine, and FP8 activations.
#include <math.h>

#include "harness/kernel_cases.h"

#define EXPECT(job, condition) job_expect(job, condition, "expected %s", #condition)

// On the default stream. Odd rows need no more than their type's alignment.
static bool begin(struct job *job, const struct op_kind *kind, mircuda_dtype dtype, int64_t tokens,
                  int64_t inputs, int64_t outputs)
{
    return job_open_op(job, of_type(dtype, matrix_op_case(kind, tokens, inputs, outputs))) &&
           job_begin(job, (struct trial_call){tokens, .input.shift = inputs % 2});
}

// A call of refine, with a source and one token of zeros for the test to fill.
static bool begin_pipeline(struct job *job, int64_t inputs, int64_t outputs)
{
    if (!begin(job, &refine_op, MIRCUDA_BF16, 1, inputs, outputs))
        return false;
    memset(op_row(job, OP_ORIGINAL, 0), 0, operand_bytes(&job->operands[OP_ORIGINAL]));
    memset(op_row(job, OP_INPUT, 0), 0, operand_bytes(&job->operands[OP_INPUT]));
    return true;
}

static struct mircuda_tensor on_gpu(const struct job *job, enum operand_id id)
{
    const struct guarded *array = op_array(job, id);
    return (struct mircuda_tensor){
        array->data, operand_bytes(&job->operands[id]), .dtype = array->dtype,
        2,           {array->rows, array->columns},     .on_device = true};
}

// Quantizes that source, packs the codes and scales from where the GPU wrote them, and makes the
// call's logits. Returns the job that quantized, or NULL after a failure.
static const struct job *project(struct job *job)
{
    const struct guarded *source = op_array(job, OP_ORIGINAL);
    struct job *quantize = op_spawn(job, false), *linear = op_spawn(job, false);
    if (!begin(quantize, &quantize_op, source->dtype, source->rows, source->columns, 0))
        return NULL;
    memcpy(op_row(quantize, OP_ORIGINAL, 0), guarded_row(source, 0),
           source->rows * guarded_row_bytes(source));
    const struct mircuda_matrix *matrix =
        mircuda_matrix(.format = MIRCUDA_FORMAT_FP8, .inputs = source->columns,
                       .outputs = source->rows, .group_size = MIRCUDA_FP8_BLOCK,
                       .codes = on_gpu(quantize, OP_OUTPUT), .scales = on_gpu(quantize, OP_SCALES));
    const struct trial_case layer = {.matrix = matrix, .options.input_dtype = source->dtype};
    const bool right =
        job_recheck(quantize) && job_open(linear, layer, 1) && job_upload(job) &&
        job_ok(job, mircuda_linear_run(
                        linear->trial.linear,
                        mircuda_linear_call(linear->trial.weights, 1, op_array(job, OP_INPUT)->data,
                                            .output = op_array(job, OP_OUTPUT)->data))) &&
        job_download(job);
    op_close(linear);
    return right ? quantize : NULL;
}

static double logit_at(const struct job *job, int64_t row)
{
    return op_load(job, OP_OUTPUT, 0, row);
}

static int first_maximum(const struct job *job)
{
    int best = 0;
    for (int row = 1; row < op_array(job, OP_OUTPUT)->columns; row++)
        best = logit_at(job, row) > logit_at(job, best) ? row : best;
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

GPU_TEST(the_acceptance_case, 1)
{
    enum { SIZE = 256, PERIOD = 19, BEST = 5 };
    if (!begin_pipeline(job, SIZE, SIZE))
        return;
    float exact[SIZE] = {0};
    for (int k = 0; k < SIZE; k++) {
        op_store(job, OP_INPUT, 0, k, fmaf(k % 17, 0.04F, -0.3F));
        for (int n = 0; n < SIZE; n++) {
            op_store(job, OP_ORIGINAL, n, k, ((n + k) % PERIOD - 4) * (k < 128 ? 0.01F : 0.2F));
            exact[n] =
                fmaf(op_load(job, OP_INPUT, 0, k), op_load(job, OP_ORIGINAL, n, k), exact[n]);
        }
    }
    const struct job *quantized = project(job);
    if (!quantized)
        return;
    EXPECT(job, crc32_of(op_row(quantized, OP_OUTPUT, 0), SIZE * SIZE) == 0x2e76598c);
    for (int n = 0; n < SIZE; n++) {
        const uint32_t *scales = op_row(quantized, OP_SCALES, n);
        if (!EXPECT(job, scales[0] == 0x39a36db7 && scales[1] == 0x3bcc9249) ||
            !EXPECT(job,
                    fabs(logit_at(job, n) - exact[n]) < 0.01 * fmaxf(fabsf(exact[n]), 0.01F)) ||
            !EXPECT(job, exact[n] <= exact[BEST]))
            return;
    }
    if (job_recheck(job) && EXPECT(job, first_maximum(job) == BEST))
        for (int n = BEST; n < SIZE; n += PERIOD)
            EXPECT(job, logit_at(job, n) == 7.625);
}

GPU_TEST(refinement_moves_the_arg_max, 1)
{
    if (!begin_pipeline(job, 128, 128))
        return;
    for (int n = 0; n < 128; n++)
        op_store(job, OP_ORIGINAL, n, 0, 448);
    op_store(job, OP_ORIGINAL, 3, 1, 17.25F);
    op_store(job, OP_ORIGINAL, 7, 1, 16.75F);
    op_store(job, OP_ORIGINAL, 7, 2, 1);
    op_store(job, OP_INPUT, 0, 1, 1);
    op_store(job, OP_INPUT, 0, 2, 1);
    if (project(job) && EXPECT(job, logit_at(job, 3) == 18 && logit_at(job, 7) == 17) &&
        job_recheck(job))
        EXPECT(job,
               logit_at(job, 3) == 17.25 && logit_at(job, 7) == 17.75 && first_maximum(job) == 7);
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

GPU_TEST(special_values_get_their_codes_and_spoil_only_their_rows, 1)
{
    enum { INPUTS = 512 };
    if (!begin_pipeline(job, INPUTS, LENGTH(specials)))
        return;
    for (int k = 0; k < INPUTS; k++) {
        op_store(job, OP_INPUT, 0, k, 1);
        for (int n = 0; n < LENGTH(specials); n++)
            op_store(job, OP_ORIGINAL, n, k,
                     k == 0    ? specials[n].value
                     : k == 77 ? specials[n].beside
                               : k >= 128);
    }
    const struct job *quantized = project(job);
    if (!quantized)
        return;
    for (int n = 0; n < LENGTH(specials); n++) {
        const uint8_t code = *(const uint8_t *)op_row(quantized, OP_OUTPUT, n);
        const float scale = *(const float *)op_row(quantized, OP_SCALES, n);
        const float largest = fmaxf(fabsf(specials[n].value), fabsf(specials[n].beside));
        const double sum = INPUTS - 128.0 + specials[n].value + specials[n].beside;
        const double logit = logit_at(job, n);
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
GPU_TEST(quantize_is_bit_exact_at_any_shape, LENGTH(shapes))
{
    const struct shape *shape = &shapes[job->index];
    if (!begin(job, &quantize_op, shape->dtype, shape->outputs, shape->inputs, 0))
        return;
    const int span = shape->dtype == MIRCUDA_BF16 ? 20 << 7 : 20 << 10;
    for (int n = 0; n < shape->outputs; n++)
        for (int k = 0; k < shape->inputs; k++) {
            const uint64_t block = random_bits(n, k / 128), bits = random_bits(block, k);
            const uint64_t ceiling = block % 0x8000;
            ((uint16_t *)op_row(job, OP_ORIGINAL, n))[k] =
                (ceiling - bits % span % (ceiling + 1)) | bits >> 63 << 15;
        }
    job_recheck(job);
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

// Replaces an operand by a random matrix whose rows have a norm of about 1.
static void draw_rows(struct job *job, enum operand_id id, uint64_t seed)
{
    const struct guarded *array = op_array(job, id);
    struct mircuda_matrix matrix = random_matrix(&(struct random_recipe){
        MIRCUDA_FORMAT_PLAIN, 0, array->columns, array->rows, 0, array->dtype, .seed = seed});
    memcpy(guarded_row(array, 0), matrix.codes.data, matrix.codes.bytes);
    random_matrix_free(&matrix);
}

GPU_TEST(refine_takes_the_largest_finite_logits_and_keeps_the_rest, LENGTH(shapes))
{
    const struct shape *shape = &shapes[job->index];
    if (!begin(job, &refine_op, shape->dtype, PATTERNS, shape->inputs, shape->outputs))
        return;
    draw_rows(job, OP_ORIGINAL, 0);
    draw_rows(job, OP_INPUT, 1);
    for (int token = 0; token < PATTERNS; token++)
        for (int row = 0; row < shape->outputs; row++)
            op_store(job, OP_OUTPUT, token, row, pattern_logit(token, row, shape->outputs));
    job_recheck(job);
}

#define FP8(inputs, outputs, group_size, ...)                                                      \
    .recipes = {{MIRCUDA_FORMAT_FP8, 0, inputs, outputs, group_size, MIRCUDA_F32, __VA_ARGS__}}
#define BLOCKS .block_rows = 128
#define ASKS(scaling) .activations = MIRCUDA_FP8_INPUT_##scaling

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
    if (!job_open(job, layer, TOKENS) || !job_check(job, (struct trial_call){TOKENS}) ||
        !job_keep(job))
        return;
    for (int token = 0; token < LENGTH(extreme_inputs); token++) {
        memset(op_row(job, OP_INPUT, token), 0, guarded_row_bytes(&job->run.input));
        op_store(job, OP_INPUT, token, 0, extreme_inputs[token]);
    }
    bool right = job_rerun(job);
    for (int token = 0; token < LENGTH(extreme_inputs); token++)
        for (int64_t n = 0; right && n < job->run.output.columns; n++) {
            const double got = op_load(job, OP_OUTPUT, token, n);
            right = job_expect(job, is_fitting(extreme_inputs[token], got),
                               "an input of %g gave %g", extreme_inputs[token], got);
        }
    for (int token = LENGTH(extreme_inputs); right && token < TOKENS; token++)
        right = EXPECT(job, is_kept(job, OP_OUTPUT, token));
}

// The first row's scale stands for its whole band in the kernel for large batches.
GPU_TEST(a_nan_among_block_scaled_weights_spoils_only_its_row, 2)
{
    enum { INPUTS = 256, ROWS = 2560, SPOILED = 64 };
    const int tokens = job->index ? 2048 : 1;
    const struct trial_case layer = {
        {{MIRCUDA_FORMAT_FP8, 8, INPUTS, ROWS, 128, MIRCUDA_F32, .block_rows = 128}},
        .options = {.input_dtype = MIRCUDA_BF16, .fp8_input = MIRCUDA_FP8_INPUT_SCALED}};
    if (!job_open(job, layer, tokens) || !job_check(job, (struct trial_call){tokens}) ||
        !job_keep(job))
        return;
    ((uint8_t *)job->trial.source.matrices[0]->codes.data)[SPOILED * INPUTS + 200] = 0x7f;
    bool right = job_ok(job, mircuda_weights_repack(job->trial.weights, &job->trial.source)) &&
                 job_launch(job) && job_download(job);
    for (int i = 0; right && i < tokens * ROWS; i++) {
        const double got = op_load(job, OP_OUTPUT, 0, i);
        const double before = element_load(guarded_row(&job->kept[OP_OUTPUT], 0), MIRCUDA_BF16, i);
        if (!(right = i % ROWS == SPOILED ? isnan(got) : got == before))
            job_fail(job, "token %d has %g in row %d, and had %g", i / ROWS, got, i % ROWS, before);
    }
}
