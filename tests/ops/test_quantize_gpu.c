// Quantizing a plain matrix while packing it.
#include <math.h>
#include <stdlib.h>
#include <sys/param.h>

#include "harness/jobs.h"
#include "reference/fp8.h"

enum { ROWS = 150, ZERO_ROW = 5, NAN_ROW = 9, TINY_ROW = 70, NAN_COLUMN = 200 };

static const struct scheme {
    mircuda_quantize quantize;
    int64_t group_size; // as asked for
    int64_t group;      // inputs that then share a scale; 0 for all
    double most_bits;   // for each weight, padding aside
} schemes[] = {
    {MIRCUDA_QUANTIZE_FP8, 0, 0, 8.3},    {MIRCUDA_QUANTIZE_INT8, 0, 0, 8.3},
    {MIRCUDA_QUANTIZE_INT4, 0, 128, 4.4}, {MIRCUDA_QUANTIZE_INT4, 32, 32, 5.2},
    {MIRCUDA_QUANTIZE_NVFP4, 0, 16, 4.8},
};

// Heavy tails, and rows of very different sizes.
static struct mircuda_matrix make_original(mircuda_dtype dtype, int64_t inputs)
{
    const struct mircuda_matrix matrix = plain_matrix(dtype, ROWS, inputs);
    for (int64_t row = 0; row < ROWS; row++) {
        const uint64_t seed = random_bits(inputs, row);
        const double size = row == TINY_ROW ? 0x1p-12 : exp2(-7 + 4 * random_uniform(seed));
        for (int64_t k = 0; row != ZERO_ROW && k < inputs; k++) {
            const double value = size * random_bell(random_bits(seed, k)) *
                                 exp(0.5 * random_bell(random_bits(~seed, k)));
            // The first group has one sign, and the second only zeros.
            plain_store(&matrix, row, k, row % 4 || k >= 256 ? value : k < 128 ? fabs(value) : 0);
        }
    }
    return matrix;
}

static double nearest_e2m1(double value)
{
    double best = 0;
    for (unsigned code = 0; code < 16; code++)
        best = fabs(e2m1_value(code) - value) < fabs(best - value) ? e2m1_value(code) : best;
    return best;
}

// What a weight becomes if the scale merely spans its group, from `low` to `high`, and 0.
static double round_to_nearest(mircuda_quantize quantize, double weight, double low, double high,
                               double largest_of_row)
{
    const double largest = fmax(high, -low);
    if (!largest)
        return 0;
    if (quantize == MIRCUDA_QUANTIZE_FP8)
        return element_round(MIRCUDA_F8_E4M3, weight * 448 / largest) * largest / 448;
    if (quantize == MIRCUDA_QUANTIZE_INT8)
        return rint(weight * 127 / largest) * largest / 127;
    if (quantize == MIRCUDA_QUANTIZE_INT4) {
        const double scale = (high - low) / 15, zero = rint(-low / scale);
        return (fmin(fmax(rint(weight / scale) + zero, 0), 15) - zero) * scale;
    }
    const double factor = largest_of_row / (6 * 448);
    const double scale = element_round(MIRCUDA_F8_E4M3, largest / (6 * factor)) * factor;
    return scale ? nearest_e2m1(weight / scale) * scale : 0;
}

static double rounding_squares(const struct scheme *scheme, const double *weights, int64_t inputs)
{
    const int64_t group = scheme->group ? scheme->group : inputs;
    double largest = 0, squares = 0;
    for (int64_t k = 0; k < inputs; k++)
        largest = fmax(largest, fabs(weights[k]));
    for (int64_t first = 0; first < inputs; first += group) {
        const int64_t end = MIN(first + group, inputs);
        double low = 0, high = 0;
        for (int64_t k = first; k < end; k++) {
            low = fmin(low, weights[k]);
            high = fmax(high, weights[k]);
        }
        for (int64_t k = first; k < end; k++)
            squares += pow(
                round_to_nearest(scheme->quantize, weights[k], low, high, largest) - weights[k], 2);
    }
    return squares;
}

// Leaves the packed weights in the mirror of the job's output, in F32.
static bool read_back(struct job *job, const struct mircuda_matrix *original)
{
    return job_open_op(job, (struct op_case){&dequantize_op,
                                             .dtype = MIRCUDA_F32,
                                             {.matrix = original, .from_device = job->portable}}) &&
           job_begin(job, (struct trial_call){ROWS}) && job_launch(job) && job_download(job);
}

// The search need not try the very scale of plain rounding, so single rows may lose a little.
static void compare_errors(struct job *job, const struct scheme *scheme,
                           const struct mircuda_matrix *original)
{
    const int64_t inputs = original->inputs;
    double *weights = allocate(2 * inputs, sizeof *weights), shares = 0;
    for (int64_t row = 0; row < ROWS; row++) {
        reference_decode_row(original, row, weights, weights + inputs);
        double squares = 0;
        for (int64_t k = 0; k < inputs; k++)
            squares += pow(op_load(job, OP_OUTPUT, row, k) - weights[k], 2);
        if (row == NAN_ROW) {
            job_expect(job, !isfinite(op_load(job, OP_OUTPUT, row, NAN_COLUMN)),
                       "a NaN was hidden");
            continue;
        }
        const double rounding = rounding_squares(scheme, weights, inputs);
        shares += rounding ? squares / rounding / (ROWS - 2) : 0;
        if (!job_expect(job, squares <= 1.1 * rounding,
                        "scheme %d, row %d: squared error %g, but %g from plain rounding",
                        scheme->quantize, (int)row, squares, rounding))
            break;
    }
    job_expect(job, shares <= 1, "scheme %d: %g times the squared error of plain rounding",
               scheme->quantize, shares);
    free(weights);
}

static struct mircuda_matrix scheme_case(const struct job *job, int64_t inputs)
{
    const struct scheme *scheme = &schemes[job->index / 2];
    struct mircuda_matrix original =
        make_original(job->index % 2 ? MIRCUDA_F16 : MIRCUDA_BF16, inputs);
    original.quantize = scheme->quantize;
    original.group_size = scheme->group_size;
    return original;
}

GPU_TEST(no_scheme_errs_more_than_plain_rounding, 2 * LENGTH(schemes))
{
    const struct scheme *scheme = &schemes[job->index / 2];
    struct mircuda_matrix original = scheme_case(job, job->portable ? 1001 : 1024);
    plain_store(&original, NAN_ROW, NAN_COLUMN, NAN);
    if (read_back(job, &original)) {
        compare_errors(job, scheme, &original);
        const double bits = 8.0 * mircuda_layout_bytes(mircuda_weights_layout(job->trial.weights)) /
                            (roundup(ROWS, 64) * 1024);
        job_expect(job, bits <= scheme->most_bits, "scheme %d takes %g bits", scheme->quantize,
                   bits);
    }
    random_matrix_free(&original);
}

GPU_TEST(products_use_the_quantized_weights, 2 * LENGTH(schemes))
{
    static const int64_t token_counts[] = {1, 16, 100};
    struct mircuda_matrix original = scheme_case(job, 1024);
    struct mircuda_matrix quantized = plain_matrix(MIRCUDA_F32, ROWS, original.inputs);
    if (read_back(job, &original)) {
        memcpy((void *)quantized.codes.data, op_row(job, OP_OUTPUT, 0), quantized.codes.bytes);
        const struct trial_case layer = {.matrix = &original,
                                         .options.input_dtype = original.codes.dtype};
        const bool opened = job_open(job, layer, token_counts[LENGTH(token_counts) - 1]);
        job->trial.source.matrices[0] = &quantized; // for the reference
        for (int i = 0; opened && i < LENGTH(token_counts); i++)
            job_check(job, (struct trial_call){token_counts[i], .seed = i});
    }
    random_matrix_free(&quantized);
    random_matrix_free(&original);
}
