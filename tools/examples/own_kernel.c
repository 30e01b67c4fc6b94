// A kernel of your own, compiled and cached like mircuda's, and chained to the launch before it.
// It evaluates x^3 + 2x^2 + 3x + 4 by Horner's rule, one launch for each coefficient.
#include <err.h>
#include <mircuda/mircuda.h>
#include <stdio.h>

#define CHECK(call) ((call) ? errx(1, "%s", mircuda_last_error()) : (void)0)

enum { COUNT = 200, THREADS = 128, COEFFICIENTS = 4 };

MIRCUDA_EXPORT(horner, float *sums; float coefficient; int count;)

static const char source[] =
    "extern \"C\" __global__ void horner(horner_args args)\n"
    "{\n"
    "#if MIRCUDA_ARCH >= 90\n"
    "    // Wait for the kernel before to end, then let the one after start early.\n"
    "    asm volatile(\"griddepcontrol.wait;\" ::: \"memory\");\n"
    "    asm volatile(\"griddepcontrol.launch_dependents;\");\n"
    "#endif\n"
    "    const int x = blockIdx.x * blockDim.x + threadIdx.x;\n"
    "    if (x < args.count)\n"
    "        args.sums[x] = args.sums[x] * x + args.coefficient;\n"
    "}\n";

int main(void)
{
    mircuda_device *gpu;
    struct horner_kernel kernel;
    mircuda_buffer *sums;
    CHECK(mircuda_device_open(NULL, &gpu));
    CHECK(horner_load(gpu, mircuda_kernel_params(.source = {"horner.cu", source}), &kernel));
    CHECK(mircuda_buffer_create(
        gpu, mircuda_buffer_params(.dtype = MIRCUDA_F32, .count = COUNT, .zeroed = true), &sums));

    const struct mircuda_launch *launch = mircuda_launch(.grid = {(COUNT + THREADS - 1) / THREADS},
                                                         .block = {THREADS}, .chained = true);
    for (int i = 1; i <= COEFFICIENTS; i++)
        CHECK(horner_launch(kernel, launch,
                            (struct horner_args){mircuda_buffer_data(sums), (float)i, COUNT}));

    float values[COUNT];
    CHECK(mircuda_buffer_read(sums, values, sizeof values));
    for (int x = 0; x < COUNT; x++)
        printf("p(%d) = %.0f\n", x, values[x]);
    mircuda_buffer_release(sums);
    mircuda_device_close(gpu);
}
