#include "mircuda/fp8.h"

#include <stdlib.h>

#include "head/exact_args.h"
#include "head/fp8_args.h"
#include "jit/spec.h"
#include "ops/checks.h"
#include "runtime/device.h"
#include "runtime/numbers.h"
#include "runtime/parallel.h"

MIRCUDA_EXPORT_STRUCT(fp8_quantize, fp8_quantize_args, NULL)
MIRCUDA_EXPORT_STRUCT(fp8_shortlist, fp8_refine_args, NULL)
MIRCUDA_EXPORT_STRUCT(fp8_refine, fp8_refine_args, NULL)

_Static_assert((int)FP8_BLOCK == MIRCUDA_FP8_BLOCK && (int)REFINED_LOGITS == MIRCUDA_REFINED_LOGITS,
               "the kernels follow the public header");

enum { LARGEST_DIMENSION = 1 << 24, MOST_TOKENS = 1 << 30 };

// Merging the shortlists then takes about as long as making one, for a large vocabulary.
enum { MOST_RANGES = 32, FEWEST_RANGE_ROWS = 2048 };

struct mircuda_fp8 {
    mircuda_device *device;
    struct mircuda_fp8_params params;
    int ranges, range_rows;
    struct fp8_quantize_kernel quantize;
    struct fp8_shortlist_kernel shortlist;
    struct fp8_refine_kernel refine;
};

static mircuda_status check_params(const struct mircuda_fp8_params *params)
{
    TRY(mc_require_half_type("dtype", params->dtype));
    REQUIRE(params->inputs >= 1 && params->inputs <= LARGEST_DIMENSION,
            "inputs: expected 1 to %d, got %" PRId64, LARGEST_DIMENSION, params->inputs);
    const int64_t most = MIN(LARGEST_DIMENSION, (1LL << 40) / params->inputs);
    REQUIRE(params->outputs >= 1 && params->outputs <= most,
            "outputs: expected 1 to %" PRId64 ", got %" PRId64, most, params->outputs);
    return MIRCUDA_OK;
}

static const char *const files[] = {"head/fp8_quantize.cu", "head/fp8_shortlist.cu",
                                    "head/fp8_refine.cu"};

static mircuda_status load_job(void *context, int index)
{
    mircuda_fp8 *fp8 = context;
    const struct mc_config config = {.input_type = fp8->params.dtype,
                                     .gather = fp8->params.inputs % 8};
    const struct mircuda_kernel_params *source = MC_SPEC(files[index], config);
    return index == 0   ? fp8_quantize_load(fp8->device, source, &fp8->quantize)
           : index == 1 ? fp8_shortlist_load(fp8->device, source, &fp8->shortlist)
                        : fp8_refine_load(fp8->device, source, &fp8->refine);
}

mircuda_status mircuda_fp8_create(mircuda_device *device, const struct mircuda_fp8_params *params,
                                  mircuda_fp8 **fp8)
{
    REQUIRE_GIVEN(fp8);
    *fp8 = NULL;
    REQUIRE_GIVEN(device);
    mircuda_fp8 made = {device};
    TRY(READ_PARAMS(made.params, params));
    TRY(check_params(&made.params));
    made.range_rows = (int)MAX(ceil_div(made.params.outputs, MOST_RANGES), FEWEST_RANGE_ROWS);
    made.ranges = (int)ceil_div(made.params.outputs, made.range_rows);
    TRY(mc_parallel_for(COUNT_OF(files), load_job, &made));
    if (!(*fp8 = malloc(sizeof made)))
        return OUT_OF_MEMORY;
    **fp8 = made;
    mc_device_retain(device);
    return MIRCUDA_OK;
}

void mircuda_fp8_destroy(mircuda_fp8 *fp8)
{
    if (fp8)
        mircuda_device_close(fp8->device);
    free(fp8);
}

mircuda_status mircuda_fp8_quantize(const mircuda_fp8 *fp8,
                                    const struct mircuda_fp8_quantize_call *call)
{
    REQUIRE_GIVEN(fp8);
    struct mircuda_fp8_quantize_call given;
    TRY(READ_PARAMS(given, call));
    const int inputs = (int)fp8->params.inputs, outputs = (int)fp8->params.outputs;
    const int blocks = (int)ceil_div(inputs, FP8_BLOCK);
    enum { CODES, SCALES, SOURCE, ARRAYS };
    struct mc_rows arrays[ARRAYS] = {
        [CODES] = {"codes", given.codes, outputs, inputs, 0, 1},
        [SCALES] = {"scales", given.scales, outputs, blocks, 0, sizeof(float)},
        [SOURCE] = {"source", given.source, outputs, inputs, 0, 2},
    };
    for (int i = 0; i < ARRAYS; i++)
        TRY(mc_check_rows(&arrays[i]));
    TRY(mc_require_vector_rows(&arrays[SOURCE]));
    REQUIRE(inputs % 8 || is_aligned(given.codes, 8),
            "codes: expected alignment to 8 bytes, got %p", (void *)given.codes);
    TRY(mc_require_all_apart(arrays, SOURCE, ARRAYS));

    const int64_t threads = ceil_div(outputs, QUANTIZE_ROWS) * blocks * (FP8_BLOCK / 8);
    return fp8_quantize_launch(fp8->quantize,
                               mircuda_launch(.grid = {ceil_div(threads, QUANTIZE_THREADS)},
                                              .block = {QUANTIZE_THREADS}, .stream = given.stream,
                                              .chained = true),
                               (struct fp8_quantize_args){given.source, given.codes, given.scales,
                                                          inputs, outputs, blocks});
}

size_t mircuda_fp8_refine_scratch_bytes(const mircuda_fp8 *fp8, int64_t tokens)
{
    if (!fp8 || tokens <= 0)
        return 0;
    return MIN(tokens, MOST_TOKENS) * fp8->ranges * REFINED_LOGITS * sizeof(uint64_t);
}

static mircuda_status check_refine(const mircuda_fp8 *fp8,
                                   const struct mircuda_fp8_refine_call *call)
{
    const int64_t tokens = call->tokens, inputs = fp8->params.inputs, outputs = fp8->params.outputs;
    REQUIRE(tokens > 0 && tokens <= MOST_TOKENS, "tokens: expected 0 to %d, got %" PRId64,
            MOST_TOKENS, tokens);
    enum { SCRATCH, LOGITS, SOURCE, INPUT, ARRAYS };
    struct mc_rows arrays[ARRAYS] = {
        [LOGITS] = {"logits", call->logits, tokens, outputs, 0, 2},
        [SOURCE] = {"source", call->source, outputs, inputs, 0, 2},
        [INPUT] = {"input", call->input, tokens, inputs, 0, 2},
    };
    for (int i = LOGITS; i < ARRAYS; i++)
        TRY(mc_check_rows(&arrays[i]));
    TRY(mc_require_vector_rows(&arrays[SOURCE]));
    TRY(mc_require_vector_rows(&arrays[INPUT]));
    TRY(mc_check_scratch(&arrays[SCRATCH], call->scratch, call->scratch_bytes,
                         mircuda_fp8_refine_scratch_bytes(fp8, tokens)));
    return mc_require_all_apart(arrays, SOURCE, ARRAYS);
}

mircuda_status mircuda_fp8_refine(const mircuda_fp8 *fp8,
                                  const struct mircuda_fp8_refine_call *call)
{
    REQUIRE_GIVEN(fp8);
    struct mircuda_fp8_refine_call given;
    TRY(READ_PARAMS(given, call));
    if (given.tokens == 0)
        return MIRCUDA_OK;
    TRY(check_refine(fp8, &given));
    const int inputs = (int)fp8->params.inputs;
    const struct fp8_refine_args args = {
        .exact = {given.source, given.input, inputs, inputs, (int)fp8->params.outputs},
        .logits = given.logits,
        .shortlists = given.scratch,
        .ranges = fp8->ranges,
        .range_rows = fp8->range_rows,
    };
    struct mircuda_launch *launch =
        mircuda_launch(.grid = {given.tokens, fp8->ranges}, .block = {TOP_K_THREADS},
                       .stream = given.stream, .chained = true);
    TRY(fp8_shortlist_launch(fp8->shortlist, launch, args));
    launch->grid[1] = REFINED_LOGITS / TOP_K_WARPS;
    launch->shared_bytes = TOP_K_WARPS * EXACT_WARP_BYTES;
    return fp8_refine_launch(fp8->refine, launch, args);
}
