// A whole process's life, for process_test.c: probe ARCHITECTURE KERNELS
// Opens a device (0 for GPU 0), loads that many kernels on a thread each, and prints the outcome.
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#include "scale.h"

enum { MAX_KERNELS = 8 };

static mircuda_device *device;

static void check(mircuda_status status)
{
    if (!status)
        return;
    printf("status %d: %s\n", status, mircuda_last_error());
    exit(1);
}

static void *load(void *registers)
{
    struct scale_kernel kernel;
    check(scale_load(device, scale_params(.max_registers = *(int *)registers), &kernel));
    return NULL;
}

int main(int count, char **arguments)
{
    const int kernels = count == 3 ? (int)strtol(arguments[2], NULL, 10) : -1;
    if (kernels < 0 || kernels > MAX_KERNELS)
        return 2;
    check(mircuda_device_open(
        mircuda_device_params(.architecture = strtol(arguments[1], NULL, 10), .cache_dir = "cache"),
        &device));
    pthread_t threads[MAX_KERNELS];
    int registers[MAX_KERNELS];
    for (int i = 0; i < kernels; i++) {
        registers[i] = 64 + i;
        pthread_create(&threads[i], NULL, load, &registers[i]);
    }
    for (int i = 0; i < kernels; i++)
        pthread_join(threads[i], NULL);

    struct mircuda_jit_counters counters;
    check(mircuda_jit_get_counters(device, &counters));
    printf("%d compiled, %d disk errors", (int)counters.misses, (int)counters.disk_errors);
    int32_t version;
    const char *path;
    if (!mircuda_compiler_query(&version, &path))
        printf(", NVRTC %d at %s", version, path);
    mircuda_device_close(device);
    return 0;
}
