// Compiles kernels of every family for each architecture, and reads what ptxas says about them.
// The tile tables are too long for every run, so this takes a sample; MIRCUDA_TEST_STRIDE=1 takes
// all.
#include "gemm/search.h"
#include "mock/settings.h"
#include "moe/routing.h"
#include "reference/random.h"
#include "runtime/numbers.h"
#include "runtime/parallel.h"
#include "support/folder.h"

#define INT4                                                                                       \
    {                                                                                              \
        TYPE_U4, 128, TYPE_F16, 4                                                                  \
    }
#define FP8                                                                                        \
    {                                                                                              \
        TYPE_E4M3, 128, TYPE_F32, .shared_scales = true                                            \
    }
#define MXFP4                                                                                      \
    {                                                                                              \
        TYPE_E2M1, 32, TYPE_E8M0                                                                   \
    }
#define NVFP4                                                                                      \
    {                                                                                              \
        TYPE_E2M1, 16, TYPE_E5M3                                                                   \
    }
#define Q4_K                                                                                       \
    {                                                                                              \
        TYPE_U4, 32, TYPE_U8, .offset_type = TYPE_U8, .super_type = TYPE_F16                       \
    }
#define Q6_K                                                                                       \
    {                                                                                              \
        TYPE_U6, 16, TYPE_U8, .fixed_zero = 32, .super_type = TYPE_F16                             \
    }
#define TYPES(type) .input_type = (type), .output_type = (type)
#define SWIGLU .gating = GATING_PAIRED, .activation = ACTIVATION_SILU
#define EXPERTS                                                                                    \
    .selection = {8, TYPE_F32, 128, .renormalize = true}, .experts = 128, .hit_rate = 0.0625

static const struct mc_problem problems[] = {
    {MC_DENSE, INT4, TYPES(TYPE_BF16)},
    {MC_DENSE, FP8, TYPES(TYPE_BF16), .quantization = {TYPE_E4M3}},
    {MC_GROUPED, INT4, TYPES(TYPE_BF16), SWIGLU, EXPERTS, .unsorted_input = true},
    {MC_DIRECT_UP, INT4, TYPES(TYPE_BF16), SWIGLU, EXPERTS},
    {MC_DIRECT_UP, INT4, TYPES(TYPE_BF16), SWIGLU, EXPERTS, .norm = true},
    {MC_DENSE, INT4, TYPES(TYPE_BF16), SWIGLU, .norm = true},
    {MC_DIRECT_DOWN, INT4, TYPES(TYPE_BF16), EXPERTS},
    {MC_DENSE, FP8, TYPES(TYPE_BF16)},
    {MC_DENSE, INT4, TYPES(TYPE_F16), SWIGLU, .norm = true, .gather = true},
    {MC_DENSE, {TYPE_U4, 128, TYPE_F32, .offset_type = TYPE_F32}, TYPES(TYPE_F32), .precise = true},
    {MC_DENSE, {TYPE_U8, 32, TYPE_F16, 8}, TYPES(TYPE_F16), .residual = true},
    {MC_DENSE, {TYPE_U3, 64, TYPE_BF16, .offset_type = TYPE_BF16}, TYPES(TYPE_BF16)},
    {MC_DENSE, {TYPE_BF16, 128}, TYPES(TYPE_BF16)},
    {MC_GROUPED, FP8, TYPES(TYPE_BF16), EXPERTS},
    {MC_GROUPED, FP8, TYPES(TYPE_BF16), SWIGLU, EXPERTS, .quantization = {TYPE_E4M3}},
    {MC_GROUPED, {TYPE_U4, 64, TYPE_F16, 4}, TYPES(TYPE_BF16), EXPERTS},
    {MC_GROUPED, MXFP4, TYPES(TYPE_BF16), SWIGLU, EXPERTS},
    {MC_DENSE, INT4, TYPES(TYPE_BF16), .norm = true, .quantization = {TYPE_I8, .by_token = true}},
    {MC_GROUPED, MXFP4, TYPES(TYPE_BF16), EXPERTS, .quantization = {TYPE_E4M3, .by_token = true}},
    {MC_DENSE, {TYPE_E4M3, 128}, TYPES(TYPE_BF16), .quantization = {TYPE_E4M3, .by_token = true}},
    {MC_DENSE, Q6_K, TYPES(TYPE_F16)},
    {MC_DENSE, NVFP4, TYPES(TYPE_F16)},
    {MC_DENSE, Q4_K, TYPES(TYPE_BF16), .norm = true},
    {MC_DIRECT_DOWN, Q6_K, TYPES(TYPE_BF16), EXPERTS},
    {MC_DENSE, {TYPE_NF4, 64, TYPE_F32}, TYPES(TYPE_BF16)},
    {MC_DIRECT_UP, FP8, TYPES(TYPE_BF16), .gating = GATING_PAIRED,
     .activation = ACTIVATION_CLAMPED_SILU,
     .selection = {6, TYPE_F32, 256, .choice_bias_type = TYPE_F32, .scoring = SCORING_SQRT_SOFTPLUS,
                   .renormalize = true},
     .experts = 256, .hit_rate = 0.0234},
};

// The planner's counts of registers are this release's. Others may spill a few.
enum { CALIBRATED_NVRTC = 13000 };

static int32_t version;
static int kernels, faults;

static void read_report(void *user, mircuda_log_level level, const char *message)
{
    (void)user;
    if (level != MIRCUDA_LOG_INFO)
        return;
    kernels++;
    if (version != CALIBRATED_NVRTC)
        return;
    // Every remark from C7500 on is about a wgmma that cannot overlap with others.
    if (!strstr(message, " 0 bytes stack frame, 0 bytes spill stores") || strstr(message, "(C75")) {
        faults++;
        fprintf(stderr, "%s\n", message);
    }
}

struct batch {
    mircuda_device *device;
    struct mc_problem problem;
    struct mc_kernel_config configs[MC_MAX_KERNELS];
    int count, first, stride;
};

static void add_kernels(struct batch *batch, int tokens)
{
    struct mc_kernel_list list;
    mc_list_kernels(&batch->problem, tokens, &list);
    const struct mc_kernel_config *offered = list.configs;
    for (int i = 0; i < list.count; i++) {
        int known = 0;
        while (known < batch->count &&
               memcmp(&batch->configs[known], &offered[i], sizeof *offered) != 0)
            known++;
        assert_in_range(known, 0, MC_MAX_KERNELS - 1);
        batch->configs[known] = offered[i];
        batch->count += known == batch->count;
    }
}

static mircuda_status compile_kernel(void *context, int index)
{
    const struct batch *batch = context;
    const struct mc_kernel_config *config =
        &batch->configs[(batch->first + index * batch->stride) % batch->count];
    union mc_gemm_kernel kernel;
    return mc_families[config->family]->load(batch->device, &batch->problem, config, &kernel);
}

static void compile_products(mircuda_device *device, int architecture)
{
    for (int i = 0; i < (int)COUNT_OF(problems); i++) {
        const struct mc_quantization bytes = problems[i].quantization;
        if (bytes.type &&
            (bytes.by_token ? !mc_batch_family(architecture)->multiplies(architecture, bytes.type)
                            : architecture != 90))
            continue;
        struct batch batch = {device, problems[i], .first = i + architecture,
                              .stride =
                                  setting("MIRCUDA_TEST_STRIDE", architecture == 90 ? 7 : 23)};
        batch.problem.features = architecture;
        for (int tokens = problems[i].quantization.type ? 32 : 1; tokens <= 4096; tokens *= 2)
            add_kernels(&batch, tokens);
        assert_true(batch.count > 0);
        assert_ok(
            mc_parallel_for((int)ceil_div(batch.count, batch.stride), compile_kernel, &batch));
        struct input_pass_kernel pass;
        if (!mc_is_direct(&problems[i]) && mc_transforms_input(&problems[i]))
            assert_ok(
                mc_input_pass_load(device, &batch.problem, mc_factor_group(&batch.problem), &pass));
    }
}

static void compile_routing(mircuda_device *device)
{
    const struct mc_selection selection = mc_selection_of(
        mircuda_routing(256, 8, MIRCUDA_SCORING_SIGMOID, 8, 4, .choice_bias_dtype = MIRCUDA_F32,
                        .renormalize = true, .groups_by_best_two = true),
        TYPE_F32);
    struct route_tokens_kernel route;
    struct combine_kernel combine;
    mircuda_normalize *normalize;
    assert_ok(mc_route_load(device, &selection, true, &route));
    assert_ok(mc_route_load(device, &problems[COUNT_OF(problems) - 1].selection, true, &route));
    assert_ok(mc_combine_load(device, selection.slots, TYPE_F32, TYPE_BF16, &combine));
    assert_ok(
        mircuda_normalize_create(device, mircuda_normalize_params(MIRCUDA_BF16, 2816), &normalize));
    mircuda_normalize_destroy(normalize);
}

static void compile_around_weights(mircuda_device *device)
{
    struct mircuda_matrix matrix =
        random_matrix(&(struct random_recipe){MIRCUDA_FORMAT_AWQ, 4, 256, 256, 64, MIRCUDA_F16});
    mircuda_layout *layout;
    mircuda_dequantize *dequantize;
    mircuda_fp8 *fp8;
    mircuda_head *head;
    assert_ok(mircuda_layout_create(NULL, mircuda_weights_params(.matrices = {&matrix}), &layout));
    assert_ok(mircuda_layout_warm(device, layout));
    assert_ok(mircuda_dequantize_create(device, mircuda_dequantize_params(layout, MIRCUDA_BF16),
                                        &dequantize));
    assert_ok(mircuda_fp8_create(device, mircuda_fp8_params(MIRCUDA_BF16, 256, 256), &fp8));
    assert_ok(mircuda_head_create(
        device, mircuda_head_params(MIRCUDA_BF16, layout, .max_tokens = 1), &head));
    mircuda_head_destroy(head);
    mircuda_fp8_destroy(fp8);
    mircuda_dequantize_destroy(dequantize);
    mircuda_layout_destroy(layout);
    random_matrix_free(&matrix);
}

// Registers are scarcest with the most rows that each head size gets.
static void compile_attention(mircuda_device *device)
{
    const struct mircuda_attention_params *const cases[] = {
        mircuda_attention_params(MIRCUDA_BF16, 4, 1, 128, .rotary_size = 128),
        mircuda_attention_params(MIRCUDA_BF16, 8, 1, 128, 4, .qk_norm = true, .rotary_size = 128),
        mircuda_attention_params(MIRCUDA_F16, 8, 1, 64, 4, .rotary_size = 32, .rotary_pairs = true,
                                 .sinks_dtype = MIRCUDA_BF16),
        mircuda_attention_params(MIRCUDA_BF16, 16, 1, 256, .qk_norm = true, .rotary_size = 256,
                                 .soft_cap = 50),
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        mircuda_attention *attention;
        assert_ok(mircuda_attention_create(device, cases[i], &attention));
        mircuda_attention_destroy(attention);
    }
}

static void compile_cleanly(int architecture)
{
    const char *path;
    assert_ok(mircuda_compiler_query(&version, &path));
    if (architecture >= 100 && version < 12080)
        skip();
    mircuda_device *device;
    kernels = faults = 0;
    mircuda_set_log(read_report, NULL);
    assert_ok(mircuda_device_open(
        mircuda_device_params(.architecture = architecture, .cache_dir = "cache"), &device));
    compile_products(device, architecture);
    compile_routing(device);
    compile_around_weights(device);
    compile_attention(device);
    mircuda_device_close(device);
    if (faults || kernels < (int)COUNT_OF(problems))
        stop_test("%d of %d kernels spill or serialize wgmma; see standard error", faults, kernels);
}

#define ARCHITECTURE_TEST(architecture)                                                            \
    static void kernels_are_clean_for_sm_##architecture(void **state)                              \
    {                                                                                              \
        (void)state;                                                                               \
        compile_cleanly(architecture);                                                             \
    }
ARCHITECTURE_TEST(80)
ARCHITECTURE_TEST(89)
ARCHITECTURE_TEST(90)
ARCHITECTURE_TEST(100)
ARCHITECTURE_TEST(120)

int main(void)
{
    const struct CMUnitTest tests[] = {
        folder_test(kernels_are_clean_for_sm_90),  folder_test(kernels_are_clean_for_sm_80),
        folder_test(kernels_are_clean_for_sm_89),  folder_test(kernels_are_clean_for_sm_100),
        folder_test(kernels_are_clean_for_sm_120),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
