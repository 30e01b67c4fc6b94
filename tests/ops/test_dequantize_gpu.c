#include "harness/jobs.h"

// Rows chosen by ids, into strided and shifted memory.
static void check_chosen_rows(struct job *job, int64_t rows, mircuda_dtype id_dtype)
{
    const int64_t far = id_dtype == MIRCUDA_I64 ? (1LL << 32) + 1 : INT32_MAX;
    const int64_t ids[] = {rows - 1, 0, rows / 2, -1, rows / 2, rows, far, rows / 3, -far};
    job->asked.id_dtype = id_dtype;
    job->when = mircuda_dtype_name(id_dtype);
    if (!job_begin(job, (struct trial_call){LENGTH(ids), .output = {3, 1}}))
        return;
    for (int i = 0; i < LENGTH(ids); i++)
        op_store(job, OP_IDS, i, 0, ids[i]);
    job_recheck(job);
}

static void check_layer(struct job *job, struct trial_case layer, mircuda_dtype dtype)
{
    if (!job_open_op(job, (struct op_case){&dequantize_op, .dtype = dtype, layer,
                                           .l2_limit = element_precision(dtype) + 1e-6}))
        return;
    const int64_t rows = reference_outputs(&job->trial.source) * (job->trial.source.gated ? 2 : 1);
    job_check(job, (struct trial_call){rows});
    check_chosen_rows(job, rows, MIRCUDA_I32);
    check_chosen_rows(job, rows, MIRCUDA_I64);
    job_ok(job,
           mircuda_dequantize_run(
               job->dequantize, mircuda_dequantize_call(.weights = job->trial.weights, .rows = 0)));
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
