// The scan that tests/gemm/test_compile.c puts every kernel through must be able to fail.
#include "jit/scale.h"
#include "support/folder.h"

#define KERNEL(body) "extern \"C\" __global__ void scale(scale_args a) {" body "}"
#define WAIT "asm volatile(\"griddepcontrol.wait;\" ::: \"memory\");"

#define COPY_TO_CLUSTER                                                                            \
    "asm volatile(\"cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes \""          \
    "\"[%0], [%1], 16, [%0];\" :: \"r\"(threadIdx.x), \"l\"(a.values));"

static void a_missing_wait_a_non_coherent_load_and_a_driver_call_are_found(void **state)
{
    (void)state;
    static const char *const unsafe[] = {KERNEL("*a.values = 0;"),
                                         KERNEL(WAIT "*a.values = __ldg(a.values + 1);"),
                                         KERNEL(WAIT COPY_TO_CLUSTER)};
    mircuda_device *device;
    struct scale_kernel kernel;
    assert_ok(mircuda_device_open(mircuda_device_params(.architecture = 120, .cache_dir = "cache"),
                                  &device));
    assert_ok(scale_load(device, scale_params(), &kernel));
    for (size_t i = 0; i < sizeof unsafe / sizeof *unsafe; i++)
        assert_refused(
            scale_load(device, mircuda_kernel_params(.source = {"unsafe.cu", unsafe[i]}), &kernel),
            MIRCUDA_ERROR_COMPILE, "gave no result");
    mircuda_device_close(device);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        folder_test(a_missing_wait_a_non_coherent_load_and_a_driver_call_are_found)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
