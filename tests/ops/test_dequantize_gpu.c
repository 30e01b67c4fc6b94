#include <stdlib.h>

#include "harness/jobs.h"

static int64_t joined_rows(const struct trial *trial)
{
    return reference_outputs(&trial->source) * (trial->source.gated ? 2 : 1);
}

static struct trial_verdict compare(const struct trial *trial, const struct guarded *output,
                                    const int64_t *ids)
{
    const int64_t inputs = trial->source.matrices[0]->inputs, first = trial->source.first_input;
    double *weights = allocate(2 * inputs, sizeof *weights), *sizes = weights + inputs;
    struct reference_tally tally = {0};
    for (int64_t i = 0; i < output->rows; i++) {
        int64_t row = ids ? ids[i] : i;
        const struct mircuda_matrix *matrix = reference_find_row(&trial->source, &row);
        if (matrix)
            reference_decode_row(matrix, row, weights, sizes);
        for (int64_t k = 0; k < output->columns; k++) {
            struct reference_value value = {0};
            if (matrix)
                value = (struct reference_value){
                    weights[first + k], element_rounding(output->dtype, weights[first + k]) +
                                            4 * element_rounding(MIRCUDA_F32, sizes[first + k])};
            reference_compare(&tally, i, k, element_load(guarded_row(output, i), output->dtype, k),
                              value);
        }
    }
    free(weights);
    return trial_summary(&tally, element_precision(output->dtype) + 1e-6);
}

static mircuda_status dequantize_into(const struct trial *trial,
                                      const mircuda_dequantize *operation,
                                      const mircuda_buffer *ids, struct guarded *output)
{
    RETURN_IF_FAILED(guarded_upload(output));
    RETURN_IF_FAILED(mircuda_dequantize_run(
        operation,
        mircuda_dequantize_call(.weights = trial->weights, .ids = mircuda_buffer_data(ids),
                                .id_dtype = mircuda_buffer_dtype(ids), .rows = output->rows,
                                .output = output->data, .output_stride = ids ? output->stride : 0,
                                .stream = trial->stream)));
    return guarded_download(output);
}

// All rows, densely, or rows chosen by ids of `id_dtype` into strided and shifted memory.
static void check_rows(struct job *job, const mircuda_dequantize *operation, mircuda_dtype dtype,
                       mircuda_dtype id_dtype)
{
    const struct trial *trial = &job->trial;
    const int64_t rows = joined_rows(trial);
    const int64_t far = id_dtype == MIRCUDA_I64 ? (1LL << 32) + 1 : INT32_MAX;
    const int64_t ids[] = {rows - 1, 0, rows / 2, -1, rows / 2, rows, far, rows / 3, -far};
    int32_t narrow_ids[LENGTH(ids)];
    for (int i = 0; i < LENGTH(ids); i++)
        narrow_ids[i] = (int32_t)ids[i];

    mircuda_buffer *id_buffer = NULL;
    struct guarded output;
    mircuda_status status =
        guarded_create(&output, job->device, trial->stream, dtype, id_dtype ? LENGTH(ids) : rows,
                       reference_inputs(&trial->source),
                       id_dtype ? (struct placement){3, 1} : (struct placement){0});
    if (!status && id_dtype)
        status = mircuda_buffer_create(
            job->device,
            mircuda_buffer_params(.dtype = id_dtype, .count = LENGTH(ids), .stream = trial->stream,
                                  .from = id_dtype == MIRCUDA_I64 ? (const void *)ids : narrow_ids),
            &id_buffer);
    if (!status)
        status = dequantize_into(trial, operation, id_buffer, &output);
    const struct trial_verdict verdict =
        status ? trial_failure(status) : compare(trial, &output, id_dtype ? ids : NULL);
    if (!verdict.passed || !guarded_intact(&output))
        job_fail(job, "to %s with ids %s: %s%s", mircuda_dtype_name(dtype),
                 mircuda_dtype_name(id_dtype), guarded_intact(&output) ? "" : "wrote outside; ",
                 verdict.text);
    mircuda_buffer_release(id_buffer);
    guarded_destroy(&output);
}

static void check_layer(struct job *job, struct trial_case layer, mircuda_dtype dtype)
{
    layer.options.input_dtype = MIRCUDA_DTYPE_NONE;
    mircuda_dequantize *operation;
    if (!job_open(job, layer, 0) ||
        !job_ok(job,
                mircuda_dequantize_create(
                    job->device,
                    mircuda_dequantize_params(.layout = mircuda_weights_layout(job->trial.weights),
                                              .output_dtype = dtype),
                    &operation)))
        return;
    check_rows(job, operation, dtype, MIRCUDA_DTYPE_NONE);
    check_rows(job, operation, dtype, MIRCUDA_I32);
    check_rows(job, operation, dtype, MIRCUDA_I64);
    job_ok(job, mircuda_dequantize_run(
                    operation, mircuda_dequantize_call(.weights = job->trial.weights, .rows = 0)));
    mircuda_dequantize_destroy(operation);
}

GPU_TEST(every_format_dequantizes, trial_catalog_count)
{
    struct trial_case layer = trial_catalog(job->index);
    layer.recipes[0].extremes = true;
    check_layer(job, layer, job->portable ? layer.options.input_dtype : MIRCUDA_F32);
}

enum arrangement { JOINED, GATED, SHARD, ARRANGEMENTS };

GPU_TEST(rows_count_through_joined_gated_and_sharded_weights, ARRANGEMENTS)
{
    struct trial_case layer = common_layer(384, 100);
    if (job->index == JOINED) {
        layer.recipes[1] = common_matrix(384, 37, ORDER_NONE);
        layer.recipes[2] = common_matrix(384, 70, ORDER_SHUFFLED);
        layer.recipes[3] = (struct random_recipe){MIRCUDA_FORMAT_PLAIN, 0, 384, 9, 0, MIRCUDA_BF16};
    } else if (job->index == GATED) {
        layer.recipes[1] = layer.recipes[0];
        layer.options.activation = MIRCUDA_ACTIVATION_SILU;
    } else {
        layer.recipes[0].order = ORDER_SHUFFLED;
        layer.recipes[0].first_row = 13;
        layer.recipes[0].row_count = 70;
        layer.first_input = 101;
        layer.input_count = 200;
    }
    check_layer(job, layer, job->portable ? MIRCUDA_BF16 : MIRCUDA_F32);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_format_dequantizes),
        cmocka_unit_test(rows_count_through_joined_gated_and_sharded_weights),
    };
    return cmocka_run_group_tests(tests, NULL, close_devices);
}
