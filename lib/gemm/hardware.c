#include "gemm/hardware.h"

#include "jit/kernel.h"
#include "runtime/error.h"

MIRCUDA_EXPORT(empty, int unused;)

mircuda_status mc_empty_kernel(mircuda_device *device, const mircuda_kernel **kernel)
{
    struct empty_kernel empty;
    TRY(empty_load(
        device,
        mircuda_kernel_params(.source = {"empty.cu",
                                         "extern \"C\" __global__ void empty(empty_args) {}"}),
        &empty));
    *kernel = empty.kernel;
    return MIRCUDA_OK;
}

mircuda_status mc_hardware_of(mircuda_device *device, struct mc_hardware *hardware)
{
    const struct mircuda_device_info *info = &device->info;
    *hardware = (struct mc_hardware){
        .multiprocessors = info->multiprocessors,
        .block_bytes = (int)info->shared_bytes,
        .multiprocessor_bytes = device->block_bytes + MC_RESERVED_BYTES,
        .bytes_per_us = 0.955e-6 * (double)info->bytes_per_second, // what streaming reaches
        .clusters[1] = info->multiprocessors,
    };
    if (device->features < 90)
        return MIRCUDA_OK;

    // A cluster stays within one group of multiprocessors, whose sizes vary from card to card.
    // The driver tells how many fit only for a kernel.
    const mircuda_kernel *empty;
    TRY(mc_empty_kernel(device, &empty));
    for (uint32_t size = 2; device->context && size <= MAX_SPLIT_K; size++)
        TRY(mc_resident_clusters(empty,
                                 mircuda_launch(.grid = {size}, .block = {32}, .cluster = size,
                                                .shared_bytes = hardware->block_bytes),
                                 &hardware->clusters[size]));
    return MIRCUDA_OK;
}
