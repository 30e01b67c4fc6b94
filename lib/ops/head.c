// The output head. kernels_src/head/head.cuh describes the method.
#include "mircuda/head.h"

#include <stdlib.h>

#include "head/exact_args.h"
#include "head/head_args.h"
#include "jit/spec.h"
#include "mircuda/linear.h"
#include "ops/checks.h"
#include "runtime/numbers.h"
#include "runtime/parallel.h"
#include "weights/weights.h"

MIRCUDA_EXPORT_STRUCT(head_leaders, head_args, NULL)
MIRCUDA_EXPORT_STRUCT(head_candidates, head_args, NULL)
MIRCUDA_EXPORT_STRUCT(head_top_k, head_args, NULL)
MIRCUDA_EXPORT_STRUCT(head_measure, head_measure_args, NULL)

enum { DEFAULT_MAX_TOKENS = 64, MOST_ROWS = 1 << 24 };

struct mircuda_head {
    mircuda_device *device;
    struct mircuda_head_params params; // with the defaults filled in
    struct mircuda_layout layout;
    mircuda_linear *first_pass;
    struct head_leaders_kernel leaders;
    struct head_candidates_kernel candidates;
    struct head_top_k_kernel top_k;
    struct head_measure_kernel measure;
};

static mircuda_status check_params(struct mircuda_head_params *params)
{
    const mircuda_layout *layout = params->layout;
    REQUIRE_GIVEN(layout);
    REQUIRE(layout->part_count == 1 && !layout->gated && !layout->column_shard,
            "layout: expected one matrix with all its columns, got %s",
            layout->gated          ? "a gated pair"
            : layout->column_shard ? "a column shard"
                                   : "matrices that differ in format or column order");
    REQUIRE(layout->rows <= MOST_ROWS, "layout: expected at most %d rows, got %d", MOST_ROWS,
            layout->rows);
    TRY(mc_require_half_type("dtype", params->dtype));
    params->max_tokens = params->max_tokens ? params->max_tokens : DEFAULT_MAX_TOKENS;
    TRY(mc_check_max_tokens(&params->max_tokens, 1));
    const int most = MIN(MIRCUDA_HEAD_MAX_TOP_K, layout->rows);
    params->top_k = params->top_k ? params->top_k : 1;
    REQUIRE(params->top_k >= 1 && params->top_k <= most, "top_k: expected 1 to %d, got %d", most,
            params->top_k);
    const int last_offset = INT32_MAX - (layout->rows - 1);
    REQUIRE(params->vocabulary_offset >= 0 && params->vocabulary_offset <= last_offset,
            "vocabulary_offset: expected 0 to %d, got %d", last_offset, params->vocabulary_offset);
    return MIRCUDA_OK;
}

enum job { LEADERS, CANDIDATES, TOP_K, MEASURE, FIRST_PASS, JOBS };

static mircuda_status load_job(void *context, int job)
{
    mircuda_head *head = context;
    mircuda_device *device = head->device;
    // An F32 output also keeps the layer from rounding its weights.
    if (job == FIRST_PASS)
        return mircuda_linear_create(
            device,
            mircuda_linear_params(.layout = &head->layout, .input_dtype = head->params.dtype,
                                  .output_dtype = MIRCUDA_F32,
                                  .max_tokens = head->params.max_tokens,
                                  .activations = MIRCUDA_ACTIVATIONS_16_BITS),
            &head->first_pass);
    static const char *const files[] = {"head/head_leaders.cu", "head/head_candidates.cu",
                                        "head/head_top_k.cu", "head/head_measure.cu"};
    struct mc_config config = mc_config_of_format(job == MEASURE ? head->layout.parts[0].format
                                                                 : (struct record_format){0});
    config.input_type = head->params.dtype;
    config.gather = head->layout.inputs % 8;
    const struct mircuda_kernel_params *source = MC_SPEC(files[job], config);
    return job == LEADERS      ? head_leaders_load(device, source, &head->leaders)
           : job == CANDIDATES ? head_candidates_load(device, source, &head->candidates)
           : job == TOP_K      ? head_top_k_load(device, source, &head->top_k)
                               : head_measure_load(device, source, &head->measure);
}

mircuda_status mircuda_head_create(mircuda_device *device, const struct mircuda_head_params *params,
                                   mircuda_head **head)
{
    REQUIRE_GIVEN(head);
    *head = NULL;
    REQUIRE_GIVEN(device);
    struct mircuda_head_params options;
    TRY(READ_PARAMS(options, params));
    TRY(check_params(&options));
    mircuda_head *made = malloc(sizeof *made);
    if (!made)
        return OUT_OF_MEMORY;
    *made = (mircuda_head){mc_device_retain(device), options, *options.layout};
    made->params.layout = &made->layout;
    const mircuda_status status = mc_parallel_for(JOBS, load_job, made);
    if (status)
        mircuda_head_destroy(made);
    else
        *head = made;
    return status;
}

void mircuda_head_destroy(mircuda_head *head)
{
    if (!head)
        return;
    mircuda_linear_destroy(head->first_pass);
    mircuda_device_close(head->device);
    free(head);
}

// The share of its terms' magnitudes that rounding can move a logit by, over both passes. One f32
// step for each packed column is ample: the first pass rounds its totals twice for 16 columns at
// most, and the exact pass once for 64. The constant covers the tensor cores, which truncate within
// 128 columns for up to six pairs of terms, and the last additions of both passes.
static float rounding_of(const mircuda_head *head)
{
    return (float)(head->layout.parts[0].k_tiles * RECORD_COLUMNS + 1024) * 0x1p-23F;
}

static int64_t first_pass_stride(const mircuda_head *head)
{
    return round_up(head->layout.rows, HEAD_RUN_ROWS);
}

// The scratch begins with what the first pass needs for itself.
static size_t lay_out(const mircuda_head *head, int64_t tokens, void *scratch,
                      struct head_args *args)
{
    struct mc_arena arena = {scratch};
    mc_arena_take(&arena, (int64_t)mircuda_linear_scratch_bytes(head->first_pass, tokens));
    args->first_pass = mc_arena_take(&arena, tokens * first_pass_stride(head) * sizeof(float));
    args->input_norms = mc_arena_take(&arena, tokens * sizeof(float));
    args->counts = mc_arena_take(&arena, tokens * sizeof(struct head_counts));
    args->leaders = mc_arena_take(&arena, tokens * HEAD_LEADERS * sizeof(uint64_t));
    args->survivors = mc_arena_take(&arena, tokens * head->layout.rows * sizeof(uint64_t));
    return arena.used;
}

size_t mircuda_head_scratch_bytes(const mircuda_head *head, int64_t tokens)
{
    struct head_args unused;
    return head && tokens > 0 ? lay_out(head, MIN(tokens, head->params.max_tokens), NULL, &unused)
                              : 0;
}

static mircuda_status check_weights(const mircuda_head *head,
                                    const struct mircuda_head_weights *weights,
                                    struct mc_rows *error_norms, struct mc_rows *original)
{
    const mircuda_layout *layout = &head->layout;
    TRY(CHECK_RESERVED(*weights, "weights"));
    TRY(mc_require_weights(weights->quantized, head->device, layout));
    *original = (struct mc_rows){"original", weights->original, layout->rows, layout->inputs, 0, 2};
    *error_norms =
        (struct mc_rows){"error_norms", weights->error_norms, 1, layout->rows, 0, sizeof(float)};
    TRY(mc_check_rows(original));
    TRY(mc_require_vector_rows(original));
    TRY(mc_check_rows(error_norms));
    return mc_require_apart(error_norms, original);
}

mircuda_status mircuda_head_measure(const mircuda_head *head,
                                    const struct mircuda_head_weights *weights, void *stream)
{
    REQUIRE_GIVEN(head);
    REQUIRE_GIVEN(weights);
    struct mc_rows error_norms, original;
    TRY(check_weights(head, weights, &error_norms, &original));
    const struct mc_part *part = &head->layout.parts[0];
    const struct head_measure_args args = {
        .records = weights->quantized->memory + part->records_at,
        .row_scales = mc_weights_array(weights->quantized, part->row_scales_at),
        .columns = mc_weights_array(weights->quantized, part->columns_at),
        .k_tiles = part->k_tiles,
        .lead = part->lead,
        .inputs = head->layout.inputs,
        .rows = part->rows,
        .original = weights->original,
        .error_norms = weights->error_norms,
        .rounding = rounding_of(head),
    };
    return head_measure_launch(
        head->measure,
        mircuda_launch(.grid = {ceil_div(4 * part->rows, HEAD_MEASURE_THREADS)},
                       .block = {HEAD_MEASURE_THREADS}, .stream = stream, .chained = true),
        args);
}

static mircuda_status check_call(const mircuda_head *head, struct mircuda_head_call *call)
{
    const int64_t tokens = call->tokens, top_k = head->params.top_k;
    TRY(mc_check_tokens(tokens, head->params.max_tokens));
    enum { SCRATCH, RECOMPUTED, IDS, LOGITS, INPUT, ERROR_NORMS, ORIGINAL, ARRAYS };
    struct mc_rows arrays[ARRAYS] = {
        [RECOMPUTED] = {"recomputed", call->recomputed, 1, tokens, 0, sizeof(int32_t)},
        [IDS] = {"ids", call->ids, tokens, top_k, 0, sizeof(int32_t)},
        [LOGITS] = {"logits", call->logits, tokens, top_k, 0, sizeof(float)},
        [INPUT] = {"input", call->input, tokens, head->layout.inputs, call->input_stride, 2},
    };
    TRY(check_weights(head, &call->weights, &arrays[ERROR_NORMS], &arrays[ORIGINAL]));
    for (int i = call->recomputed ? RECOMPUTED : IDS; i <= INPUT; i++)
        TRY(mc_check_rows(&arrays[i]));
    TRY(mc_require_vector_rows(&arrays[INPUT]));
    call->input_stride = arrays[INPUT].stride;
    TRY(mc_check_scratch(&arrays[SCRATCH], call->scratch, call->scratch_bytes,
                         mircuda_head_scratch_bytes(head, tokens)));
    return mc_require_all_apart(arrays, INPUT, ARRAYS);
}

// Enough for one token to stream all the original weights at the memory's speed.
static int64_t scan_blocks(const mircuda_head *head, int64_t tokens)
{
    const int64_t rows = head->layout.rows;
    const int64_t filling = ceil_div(2 * head->device->info.multiprocessors, tokens);
    return MAX(ceil_div(rows, HEAD_SCAN_ROWS), MIN(filling, ceil_div(rows, HEAD_RUN_ROWS)));
}

static mircuda_status launch_steps(const mircuda_head *head, const struct head_args *args,
                                   int64_t tokens, void *stream)
{
    TRY(head_leaders_launch(head->leaders,
                            mircuda_launch(.grid = {tokens, HEAD_LEADERS + 1}, .block = {32},
                                           .shared_bytes = EXACT_WARP_BYTES, .stream = stream,
                                           .chained = true),
                            *args));
    TRY(head_candidates_launch(head->candidates,
                               mircuda_launch(.grid = {tokens, scan_blocks(head, tokens)},
                                              .block = {TOP_K_THREADS},
                                              .shared_bytes = TOP_K_WARPS * EXACT_WARP_BYTES,
                                              .stream = stream, .chained = true),
                               *args));
    return head_top_k_launch(head->top_k,
                             mircuda_launch(.grid = {tokens}, .block = {TOP_K_THREADS},
                                            .stream = stream, .chained = true),
                             *args);
}

mircuda_status mircuda_head_run(const mircuda_head *head, const struct mircuda_head_call *call)
{
    REQUIRE_GIVEN(head);
    struct mircuda_head_call given;
    TRY(READ_PARAMS(given, call));
    if (given.tokens == 0)
        return MIRCUDA_OK;
    TRY(check_call(head, &given));
    const mircuda_layout *layout = &head->layout;
    const struct mircuda_head_weights *weights = &given.weights;
    struct head_args args = {
        .exact = {weights->original, given.input, given.input_stride, layout->inputs, layout->rows},
        .biases = mc_weights_array(weights->quantized, layout->parts[0].biases_at),
        .error_norms = weights->error_norms,
        .rounding = rounding_of(head),
        .top_k = head->params.top_k,
        .vocabulary_offset = head->params.vocabulary_offset,
        .exhaustive = head->params.exhaustive,
        .first_pass_stride = first_pass_stride(head),
        .ids = given.ids,
        .logits = given.logits,
        .recomputed = given.recomputed,
    };
    lay_out(head, given.tokens, given.scratch, &args);
    TRY(mircuda_linear_run(
        head->first_pass,
        mircuda_linear_call(.weights = weights->quantized, .tokens = given.tokens,
                            .input = given.input, .input_stride = given.input_stride,
                            .output = (void *)args.first_pass,
                            .output_stride = args.first_pass_stride, .scratch = given.scratch,
                            .scratch_bytes =
                                mircuda_linear_scratch_bytes(head->first_pass, given.tokens),
                            .stream = given.stream)));
    return launch_steps(head, &args, given.tokens, given.stream);
}
