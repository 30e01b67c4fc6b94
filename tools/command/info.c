// The subcommands that report on the machine: info and cache.
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "command/command.h"

static mircuda_status print_cache(void)
{
    struct mircuda_cache_info cache;
    const mircuda_status status = mircuda_cache_query(NULL, &cache);
    if (!status)
        printf("cache    %s: %" PRId64 " kernels, %.1f MB\n", cache.path, cache.entries,
               cache.bytes / 1e6);
    return status;
}

static void print_gpus(void)
{
    int32_t count;
    if (mircuda_device_count(&count))
        printf("GPU      none: %s\n", mircuda_last_error());
    for (int32_t ordinal = 0; ordinal < count; ordinal++) {
        struct mircuda_device_info gpu = {sizeof gpu};
        if (!mircuda_device_query(ordinal, &gpu))
            printf("GPU %-4d %s, sm_%d, %d multiprocessors, %.1f GiB, %.0f GB/s\n", ordinal,
                   gpu.name, gpu.architecture, gpu.multiprocessors, gpu.total_bytes / 0x1p30,
                   gpu.bytes_per_second / 1e9);
        mircuda_device *device;
        if (mircuda_device_open(mircuda_device_params(.ordinal = ordinal), &device))
            printf("GPU %-4d not usable: %s\n", ordinal, mircuda_last_error());
        mircuda_device_close(device);
    }
}

void print_machine(void)
{
    printf("mircuda  %s\n", mircuda_version());
    int32_t version;
    if (mircuda_driver_version(&version)) {
        printf("driver   none: %s\n", mircuda_last_error());
    } else {
        printf("driver   CUDA %d.%d\n", version / 1000, version % 1000 / 10);
        print_gpus();
    }
    const char *path;
    if (mircuda_compiler_query(&version, &path))
        printf("NVRTC    none: %s\n", mircuda_last_error());
    else
        printf("NVRTC    %d.%d, %s\n", version / 1000, version % 1000 / 10, path);
    if (print_cache())
        printf("cache    none: %s\n", mircuda_last_error());
}

int command_info(int argc, char **argv)
{
    if (parse_arguments(argc, argv, (struct argument[]){{0}}))
        return EXIT_USAGE;
    print_machine();
    return EXIT_OK;
}

int command_cache(int argc, char **argv)
{
    const char *action = NULL;
    if (parse_arguments(argc, argv, (struct argument[]){{"info or clear", &action, true}, {0}}))
        return EXIT_USAGE;
    const bool clear = !strcmp(action, "clear"); // NOLINT(*NonNullParamChecker): it is required
    if (!clear && strcmp(action, "info") != 0)
        return usage_error("expected info or clear, got \"%s\"", action);
    const mircuda_status status = clear ? mircuda_cache_clear(NULL) : MIRCUDA_OK;
    return exit_status(status ? status : print_cache());
}
