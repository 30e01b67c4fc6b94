// Typed exports, specs and launches.
#include "jit/kernel.h"
#include <stdio.h>

#include "jit/scale.h"
#include "jit/spec.h"
#include "mock/fixture.h"
#include "runtime/numbers.h"

#define GLOBAL "extern \"C\" __global__ void "

static mircuda_status load_text(const char *text, struct scale_kernel *loaded)
{
    return scale_load(device, mircuda_kernel_params(.source = {"user.cu", text}), loaded);
}

static struct scale_kernel load_on(mircuda_device *target)
{
    struct scale_kernel loaded;
    assert_ok(scale_load(target, scale_params(), &loaded));
    return loaded;
}

static void a_kernel_must_have_the_exported_signature(void **state)
{
    (void)state;
    static const char *const wrong[] = {
        "",
        GLOBAL "other(scale_args) {}",
        GLOBAL "scale(float *, float, int) {}",
        GLOBAL "scale(scale_args *) {}",
        GLOBAL "scale(scale_args, int) {}",
        "__global__ void scale(scale_args) {}",
        "__global__ void scale(int) {}",
        "extern \"C\" __device__ void scale(scale_args) {}",
    };
    struct scale_kernel loaded;
    for (size_t i = 0; i < COUNT_OF(wrong); i++) {
        assert_refused(load_text(wrong[i], &loaded), MIRCUDA_ERROR_COMPILE, "exported signature");
        assert_null(loaded.kernel);
    }
    assert_ok(load_text(GLOBAL "__launch_bounds__(64) scale(const __grid_constant__ scale_args) {}",
                        &loaded));
}

static void a_shared_struct_must_have_the_hosts_size(void **state)
{
    (void)state;
    struct mircuda_source header = {"args.h", "struct scale_args { float *p, f; int n; };"};
    const struct mircuda_kernel_params *params =
        mircuda_kernel_params(.source = {"shared.cu",
                                         "#include \"args.h\"\n" GLOBAL "scale(scale_args) {}"},
                              .headers = &header, .header_count = 1);
    const struct mircuda_export entry = {"scale", "scale_args", NULL, sizeof(struct scale_args)};
    const mircuda_kernel *kernel;
    assert_ok(mircuda_kernel_load(device, &entry, params, &kernel));
    header.text = "struct scale_args { float *p, f; long n; };";
    assert_refused(mircuda_kernel_load(device, &entry, params, &kernel), MIRCUDA_ERROR_COMPILE,
                   "differ in size");
}

static void bad_sources_are_refused_with_the_reason(void **state)
{
    (void)state;
    const struct {
        const struct mircuda_kernel_params *params;
        mircuda_status status;
        const char *words;
    } cases[] = {
        {mircuda_kernel_params(.source = {"bad.cu", "\nint x = y;"}), MIRCUDA_ERROR_COMPILE,
         "bad.cu(2): error"},
        // A file beside the source would escape the cache key.
        {mircuda_kernel_params(.source = {"/dev/bad.cu", "#include \"null\"\n" SCALE_SOURCE}),
         MIRCUDA_ERROR_COMPILE, "could not open source file"},
        {scale_params(.options = (const char *[]){"--fast"}, .option_count = 1),
         MIRCUDA_ERROR_COMPILE, "--fast"},
        {scale_params(.option_count = 1), MIRCUDA_ERROR_ARGUMENT, "options[0]: expected"},
        {scale_params(.header_count = 1), MIRCUDA_ERROR_ARGUMENT, "headers[0]: expected"},
        {mircuda_kernel_params(), MIRCUDA_ERROR_ARGUMENT, "source: expected"},
        {NULL, MIRCUDA_ERROR_ARGUMENT, "params: expected"},
    };
    struct scale_kernel loaded;
    for (size_t i = 0; i < COUNT_OF(cases); i++)
        assert_refused(scale_load(device, cases[i].params, &loaded), cases[i].status,
                       cases[i].words);
    assert_refused(mircuda_kernel_load(device, NULL, scale_params(), &loaded.kernel),
                   MIRCUDA_ERROR_ARGUMENT, "entry: expected");
}

static void a_spec_compiles_with_and_without_constants(void **state)
{
    (void)state;
    for (int width = 0; width <= 1; width++) {
        struct mc_spec spec;
        char preamble[1024];
        snprintf(preamble, sizeof preamble, "static_assert(Config::tokens == %d);\n%s", width,
                 SCALE_SOURCE);
        struct scale_kernel loaded;
        assert_ok(scale_load(
            device, mc_spec(&spec, "common/types.h", (struct mc_config){.tokens = width}, preamble),
            &loaded));
        assert_string_equal(spec.name,
                            width ? "common/types.h for tokens=1" : "common/types.h for");
    }
}

static struct scale_args launched_args;

static void keep_args(const struct mock_launch *launch, const void *args)
{
    (void)launch;
    memcpy(&launched_args, args, sizeof launched_args);
}

static void a_launch_reaches_the_driver_as_given(void **state)
{
    (void)state;
    const struct scale_kernel kernel = load_on(device);
    float value;
    mock.on_launch = keep_args;
    const int calls = mock.calls;
    assert_ok(scale_launch(kernel,
                           mircuda_launch({8, 3}, {32, 0, 2}, 4, 1000, stream, .chained = true),
                           (struct scale_args){&value, 0.5f, 7}));
    assert_int_equal(mock.calls - calls, 4); // the launch, and three for the context
    const struct mock_launch *got = &mock.last_launch;
    assert_string_equal(got->symbol, "scale");
    assert_memory_equal(got->grid, ((unsigned[]){8, 3, 1}), sizeof got->grid);
    assert_memory_equal(got->block, ((unsigned[]){32, 1, 2}), sizeof got->block);
    assert_true(got->cluster == 4 && got->shared_bytes == 1000 && got->chained);
    assert_ptr_equal(got->stream, stream);
    assert_true(launched_args.values == &value && launched_args.factor == 0.5f &&
                launched_args.count == 7);

    assert_ok(scale_launch(kernel, mircuda_launch({1}, {1}), launched_args));
    assert_true(got->cluster == 1 && !got->chained && !got->stream);
}

static void a_refused_launch_launches_nothing(void **state)
{
    (void)state;
    mircuda_device *portable, *described;
    assert_ok(mircuda_device_open(mircuda_device_params(.portable = true), &portable));
    assert_ok(mircuda_device_open(mircuda_device_params(.architecture = 90), &described));
    const struct {
        mircuda_device *device;
        const struct mircuda_launch *launch;
        const char *words;
    } cases[] = {
        {device, NULL, "launch: expected"},
        {device, mircuda_launch({0}, {32}), "expected at least 1, got 0 and 32"},
        {device, mircuda_launch({1}, {0}), "expected at least 1, got 1 and 0"},
        {device, mircuda_launch({3}, {32}, 2), "multiple of the cluster's 2 blocks, got 3"},
        {device, mircuda_launch({1}, {32}, .shared_bytes = 228 << 10), "at most 232448"},
        {portable, mircuda_launch({1}, {32}, .shared_bytes = 100 << 10), "at most 101376"},
        {portable, mircuda_launch({2}, {32}, 2), "sm_80 has no clusters"},
        {described, mircuda_launch({1}, {32}), "only compiles"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++)
        assert_refused(scale_launch(load_on(cases[i].device), cases[i].launch, launched_args),
                       MIRCUDA_ERROR_ARGUMENT, cases[i].words);
    assert_refused(scale_launch((struct scale_kernel){0}, mircuda_launch({1}, {1}), launched_args),
                   MIRCUDA_ERROR_ARGUMENT, "kernel: expected");
    assert_int_equal(mock.launches, 0);
    mircuda_device_close(portable);
    mircuda_device_close(described);
}

static void chaining_obeys_the_devices_switches(void **state)
{
    (void)state;
    const struct mircuda_device_params *const switches[] = {
        mircuda_device_params(.no_chaining = true), mircuda_device_params(.portable = true)};
    for (size_t i = 0; i < COUNT_OF(switches); i++) {
        mircuda_device *other;
        assert_ok(mircuda_device_open(switches[i], &other));
        assert_ok(
            scale_launch(load_on(other), mircuda_launch({1}, {1}, .chained = true), launched_args));
        assert_false(mock.last_launch.chained);
        mircuda_device_close(other);
    }
}

static void each_gpu_gives_a_kernel_all_its_shared_memory(void **state)
{
    (void)state;
    const struct mircuda_kernel_params *params =
        mircuda_kernel_params(.source = {"static.cu", GLOBAL
                                         "scale(scale_args a) { __shared__ volatile float s[256]; "
                                         "s[a.count] = a.factor; *a.values = s[0]; }"});
    mircuda_device *gpus[2] = {device};
    assert_ok(mircuda_device_open(mircuda_device_params(.ordinal = 1), &gpus[1]));
    assert_ok(CU(CtxPushCurrent, device->context));
    for (int i = 0; i < 2; i++) {
        struct scale_kernel kernel;
        assert_ok(scale_load(gpus[i], params, &kernel));
        assert_ok(scale_launch(kernel, mircuda_launch({1}, {1}, .shared_bytes = 226 << 10),
                               launched_args));
        assert_int_equal(mock.last_launch.gpu, i);
    }
    void *popped;
    assert_ok(CU(CtxPopCurrent, &popped));
    mircuda_device_close(gpus[1]);
}

static void resident_clusters_are_counted_for_any_size(void **state)
{
    (void)state;
    // Blocks per cluster, KiB per block, and the answer.
    static const int cases[][3] = {{0, 200, 132}, {2, 200, 66}, {4, 200, 32}, {4, 100, 66}};
    const struct scale_kernel kernel = load_on(device);
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        int clusters;
        assert_ok(mc_resident_clusters(
            kernel.kernel,
            mircuda_launch({8}, {128}, cases[i][0], cases[i][1] << 10, .chained = true),
            &clusters));
        assert_int_equal(clusters, cases[i][2]);
    }
}

static mircuda_status load_and_launch(void *unused, void *on)
{
    (void)unused;
    return scale_launch(load_on(device), mircuda_launch({1}, {1}, .stream = on), launched_args);
}

static void a_first_use_does_not_spoil_a_capture(void **state)
{
    (void)state;
    mircuda_graph *graph;
    assert_ok(
        mircuda_graph_capture(device, mircuda_graph_params(0, stream, load_and_launch), &graph));
    assert_true(mock.last_launch.captured);
    mircuda_graph_destroy(graph);
    int mode = CU_CAPTURE_GLOBAL;
    assert_ok(CU(ThreadExchangeStreamCaptureMode, &mode));
    assert_int_equal(mode, CU_CAPTURE_GLOBAL);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        mock_test(a_kernel_must_have_the_exported_signature),
        mock_test(a_shared_struct_must_have_the_hosts_size),
        mock_test(bad_sources_are_refused_with_the_reason),
        mock_test(a_spec_compiles_with_and_without_constants),
        mock_test(a_launch_reaches_the_driver_as_given),
        mock_test(a_refused_launch_launches_nothing),
        mock_test(chaining_obeys_the_devices_switches),
        mock_test(each_gpu_gives_a_kernel_all_its_shared_memory),
        mock_test(resident_clusters_are_counted_for_any_size),
        mock_test(a_first_use_does_not_spoil_a_capture),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
