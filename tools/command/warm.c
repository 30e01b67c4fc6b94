#include <inttypes.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "command/command.h"
#include "command/linears.h"
#include "verify/moe.h"

struct warming {
    struct mircuda_linear_params options;
    struct model_linears linears;
    const mircuda_checkpoint *checkpoint;
    int64_t blocks;
};

static int parse_architecture(const char *text, int32_t *architecture)
{
    if (!text)
        return EXIT_OK;
    char *end;
    const long number = strtol(text + (strncmp(text, "sm_", 3) ? 0 : 3), &end, 10);
    if (number < 80 || number > 999 || (*end && strcmp(end, "a") != 0))
        return usage_error("--arch: expected sm_80 or later, such as sm_90a, got \"%s\"", text);
    *architecture = (int32_t)number;
    return EXIT_OK;
}

mircuda_status warm_layout(mircuda_device *device, const struct mircuda_linear_params *options)
{
    mircuda_linear *linear = NULL;
    mircuda_status status = mircuda_layout_warm(device, options->layout);
    if (!status)
        status = mircuda_linear_create(device, options, &linear);
    mircuda_linear_destroy(linear);
    return status;
}

static mircuda_status warm_block(mircuda_device *device, const struct warming *warming,
                                 int64_t index)
{
    const char *name = mircuda_checkpoint_block_name(warming->checkpoint, index);
    struct mircuda_block block = {sizeof block};
    RETURN_IF_FAILED(mircuda_checkpoint_block(warming->checkpoint, name, &block));
    const struct mircuda_moe_params *options =
        mircuda_moe_params(.start = block_start(&block), .dtype = warming->options.input_dtype,
                           .max_tokens = warming->options.max_tokens);
    mircuda_moe_layer *layer;
    const mircuda_status status = mircuda_checkpoint_moe_layer(
        warming->checkpoint, name, device, mircuda_moe_layer_params(.options = options), &layer);
    mircuda_moe_layer_destroy(layer);
    return status;
}

// The layouts, then the blocks.
static mircuda_status warm_one(mircuda_device *device, const struct warming *warming, int64_t index)
{
    if (index >= warming->linears.count)
        return warm_block(device, warming, index - warming->linears.count);
    struct mircuda_linear_params options = warming->options;
    options.layout = warming->linears.all[index].layout;
    return warm_layout(device, &options);
}

static int prepare_all(const struct warming *warming, const struct mircuda_device_params *params,
                       struct mircuda_jit_counters *counters)
{
    mircuda_device *device;
    int status = exit_status(mircuda_device_open(params, &device));
    if (status)
        return status;
    const int64_t count = warming->linears.count + warming->blocks;
    progress("compiling for %" PRId64 " layouts and blocks", count);
    int64_t done = 0;
    atomic_bool stopped = false;
#pragma omp parallel for schedule(dynamic)
    for (int64_t i = 0; i < count; i++) {
        const mircuda_status prepared = stopped ? MIRCUDA_OK : warm_one(device, warming, i);
#pragma omp critical
        if (!status) {
            progress("compiled %" PRId64 " of %" PRId64 " layouts and blocks", ++done, count);
            status = exit_status(prepared);
            stopped = status != EXIT_OK;
        }
    }
    progress_clear();
    if (!status)
        status = exit_status(mircuda_jit_get_counters(device, counters));
    mircuda_device_close(device);
    return status;
}

static int warm(const struct warming *warming, struct mircuda_device_params *params)
{
    struct mircuda_device_info gpu = {sizeof gpu};
    if (!params->architecture && mircuda_device_query(0, &gpu)) {
        complain("there is no GPU here, so this compiles for sm_90a; --arch names another");
        params->architecture = 90;
    }
    struct mircuda_jit_counters counters;
    const int status = prepare_all(warming, params, &counters);
    if (status)
        return status;
    // The library shrugs off a cache that it cannot write, but here the cache is the whole point.
    params->cache_only = true;
    if (counters.disk_errors && prepare_all(warming, params, &(struct mircuda_jit_counters){0}))
        return input_error("the kernels did not reach the cache; set MIRCUDA_CACHE_DIR to a folder "
                           "that can be written");
    printf("%" PRId64 " kernels for %" PRId64 " layouts and %" PRId64
           " MoE blocks in %s on sm_%d: %" PRId64 " compiled, %" PRId64 " already cached\n",
           counters.entries, warming->linears.count, warming->blocks,
           mircuda_dtype_name(warming->options.input_dtype),
           params->architecture ? params->architecture : gpu.architecture, counters.misses,
           counters.disk_hits);
    return EXIT_OK;
}

int command_warm(int argc, char **argv)
{
    const char *path = NULL, *architecture = NULL, *dtype = NULL, *max_tokens = NULL;
    const struct argument arguments[] = {{"DIR", &path, true},
                                         {"--arch", &architecture},
                                         {"--dtype", &dtype},
                                         {"--max-tokens", &max_tokens},
                                         {0}};
    struct mircuda_device_params device = {sizeof device};
    struct warming warming = {.options.struct_size = sizeof warming.options};
    if (parse_arguments(argc, argv, arguments) ||
        parse_architecture(architecture, &device.architecture) ||
        parse_dtype(dtype, &warming.options.input_dtype) ||
        parse_count("--max-tokens", max_tokens, 1 << 30, &warming.options.max_tokens))
        return EXIT_USAGE;
    mircuda_checkpoint *checkpoint;
    int status = open_model(path, &checkpoint, &warming.options.input_dtype);
    if (status)
        return status;

    warming.checkpoint = checkpoint;
    warming.blocks = mircuda_checkpoint_block_count(checkpoint);
    status = exit_status(list_linears(checkpoint, false, &warming.linears));
    if (!status)
        status = warm(&warming, &device);
    free_linears(&warming.linears);
    mircuda_checkpoint_close(checkpoint);
    return status;
}
