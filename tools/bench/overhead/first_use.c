// Preparing layers with an empty kernel cache, and again from the disk.
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "bench/overhead/overhead.h"
#include "runtime/numbers.h"

struct layer {
    int64_t inputs, outputs[MIRCUDA_MAX_JOINED];
    struct mircuda_linear_params fusions;
};

static const struct layer alone = {HIDDEN, {HIDDEN}};
static const struct layer block[] = {
    {HIDDEN, {HIDDEN, KV_WIDTH, KV_WIDTH}, {.rms_norm = true}},
    {HIDDEN, {HIDDEN}, {.residual = true}},
    {HIDDEN, {INNER, INNER}, {.activation = MIRCUDA_ACTIVATION_SILU, .rms_norm = true}},
    {INNER, {HIDDEN}, {.residual = true}},
};

static const struct workload {
    const char *name;
    const struct layer *layers;
    int count;
    int64_t max_tokens;
    bool packs;
} workloads[] = {
    {"4096x4096 for 1 token", &alone, 1, 1},
    {"4096x4096 up to 256 tokens", &alone, 1, 256},
    {"an 8B model up to 8,192 tokens", block, COUNT_OF(block), 8192, .packs = true},
};

static mircuda_status create_layout(const struct layer *layer, mircuda_layout **layout)
{
    struct mircuda_matrix *matrices = allocate(MIRCUDA_MAX_JOINED, sizeof *matrices);
    struct mircuda_weights_params *source =
        mircuda_weights_params(.gated = trial_is_gated(layer->fusions.activation));
    for (int i = 0; layer->outputs[i]; i++) {
        const struct random_recipe recipe = awq_recipe(layer->inputs, layer->outputs[i]);
        matrices[i] = random_matrix(&recipe);
        source->matrices[i] = &matrices[i];
    }
    const mircuda_status status = mircuda_layout_create(NULL, source, layout);
    for (int i = 0; layer->outputs[i]; i++)
        random_matrix_free(&matrices[i]);
    free(matrices);
    return status;
}

static mircuda_status prepare(mircuda_device *device, const struct workload *workload,
                              const struct layer *layer, double *seconds)
{
    mircuda_layout *layout;
    RETURN_IF_FAILED(create_layout(layer, &layout));
    struct mircuda_linear_params options = layer->fusions;
    options.struct_size = sizeof options;
    options.layout = layout;
    options.input_dtype = MIRCUDA_BF16;
    options.max_tokens = workload->max_tokens;
    mircuda_linear *linear = NULL;
    const double start = mc_seconds();
    mircuda_status status = mircuda_linear_create(device, &options, &linear);
    if (!status && workload->packs)
        status = mircuda_layout_warm(device, layout);
    *seconds += mc_seconds() - start;
    mircuda_linear_destroy(linear);
    mircuda_layout_destroy(layout);
    return status;
}

// A new device has no kernels in memory.
static mircuda_status prepare_all(const struct workload *workload, const char *cache,
                                  double *seconds, struct mircuda_jit_counters *counters)
{
    mircuda_device *device;
    RETURN_IF_FAILED(mircuda_device_open(mircuda_device_params(.cache_dir = cache), &device));
    mircuda_status status = MIRCUDA_OK;
    for (int i = 0; i < workload->count && !status; i++)
        status = prepare(device, workload, &workload->layers[i], seconds);
    if (!status)
        status = mircuda_jit_get_counters(device, counters);
    mircuda_device_close(device);
    return status;
}

static mircuda_status time_workload(const struct workload *workload, const char *cache)
{
    double cold_seconds = 0, disk_seconds = 0;
    struct mircuda_jit_counters cold, disk;
    RETURN_IF_FAILED(mircuda_cache_clear(cache));
    RETURN_IF_FAILED(prepare_all(workload, cache, &cold_seconds, &cold));
    RETURN_IF_FAILED(prepare_all(workload, cache, &disk_seconds, &disk));
    printf("%-36s %9" PRId64 " %9.1f %9" PRId64 " %9.2f\n", workload->name, cold.misses,
           1e3 * cold_seconds, disk.disk_hits, 1e3 * disk_seconds);
    return MIRCUDA_OK;
}

int time_first_use(mircuda_device *device, const char *folder)
{
    (void)device;
    printf("%-36s %9s %9s %9s %9s\n", "Preparing", "compiled", "ms", "from disk", "ms");
    mircuda_status status = MIRCUDA_OK;
    for (size_t i = 0; i < COUNT_OF(workloads) && !status; i++)
        status = time_workload(&workloads[i], folder);
    return exit_status(status);
}
