#include "jit/kernel.h"
#include "runtime/error.h"
#include "runtime/numbers.h"

struct configuration {
    struct cu_launch_config config;
    struct cu_launch_attribute attributes[2];
};

static mircuda_status require_clusters(const mircuda_device *device)
{
    REQUIRE(device->features >= 90, "cluster: sm_%d has no clusters", device->features);
    return MIRCUDA_OK;
}

static struct cu_launch_attribute cluster_of(unsigned blocks)
{
    return (struct cu_launch_attribute){CU_LAUNCH_CLUSTER, {blocks, 1, 1}};
}

static mircuda_status configure(const mircuda_kernel *kernel, const struct mircuda_launch *launch,
                                struct configuration *to)
{
    REQUIRE_GIVEN(kernel);
    const mircuda_device *device = kernel->device;
    TRY(mc_require_gpu(device));
    struct mircuda_launch shape;
    TRY(READ_PARAMS(shape, launch));
    REQUIRE(shape.grid[0] && shape.block[0], "grid and block: expected at least 1, got %u and %u",
            shape.grid[0], shape.block[0]);
    REQUIRE(shape.shared_bytes <= device->info.shared_bytes,
            "shared_bytes: expected at most %" PRId64 ", got %u", device->info.shared_bytes,
            shape.shared_bytes);

    struct cu_launch_config *config = &to->config;
    *config = (struct cu_launch_config){
        .shared_bytes = shape.shared_bytes, .stream = shape.stream, .attributes = to->attributes};
    for (int i = 0; i < 3; i++) {
        config->grid[i] = MAX(shape.grid[i], 1);
        config->block[i] = MAX(shape.block[i], 1);
    }
    if (shape.cluster > 1) {
        TRY(require_clusters(device));
        REQUIRE(shape.grid[0] % shape.cluster == 0,
                "grid: expected a multiple of the cluster's %u blocks, got %u", shape.cluster,
                shape.grid[0]);
        to->attributes[config->attribute_count++] = cluster_of(shape.cluster);
    }
    if (shape.chained && device->chaining)
        to->attributes[config->attribute_count++] =
            (struct cu_launch_attribute){CU_LAUNCH_PROGRAMMATIC, {1}};
    return MIRCUDA_OK;
}

mircuda_status mircuda_kernel_launch(const mircuda_kernel *kernel,
                                     const struct mircuda_launch *launch, const void *args)
{
    REQUIRE_GIVEN(args);
    struct configuration made;
    TRY(configure(kernel, launch, &made));
    void *parameters[] = {(void *)args};
    return CU_CAPTURABLE(kernel->device, LaunchKernelEx, &made.config, kernel->function, parameters,
                         NULL);
}

mircuda_status mc_resident_clusters(const mircuda_kernel *kernel,
                                    const struct mircuda_launch *launch, int *clusters)
{
    struct configuration made;
    TRY(configure(kernel, launch, &made));
    TRY(require_clusters(kernel->device));
    // The driver wants the size spelled out, even where it is one block.
    made.attributes[0] = cluster_of(MAX(launch->cluster, 1));
    made.config.attribute_count = 1;
    return CU_ON(kernel->device, OccupancyMaxActiveClusters, clusters, kernel->function,
                 &made.config);
}

mircuda_status mc_allow_large_clusters(const mircuda_kernel *kernel)
{
    return CU_ON(kernel->device, FuncSetAttribute, kernel->function, CU_FUNCTION_LARGE_CLUSTERS, 1);
}
