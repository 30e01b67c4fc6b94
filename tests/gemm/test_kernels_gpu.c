// Every kernel, and every structure of the matrix kernels, in few and small enough launches for
// scripts/sanitize-gpu.
//
// Canaries and poison would hide faults from the sanitizers. So here each array is an allocation of
// its exact size, and what a call writes starts out unwritten.
#include <math.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>

#include "gemm/wgmma/shape.h"
#include "harness/kernel_cases.h"
#include "jit/spec.h"
#include "runtime/device.h"
#include "tune/candidates.h"
#include "tune/cases.h"

enum { MOST_KERNELS = 2048 };

// The linker sends the library's loads and launches through the two functions below.
static struct {
    pthread_mutex_t lock;
    int count, launches;
    struct record {
        const mircuda_kernel *kernel;
        const mircuda_device *device;
        char file[64];
        bool launched[2]; // without and with clusters
    } records[MOST_KERNELS];
} seen = {PTHREAD_MUTEX_INITIALIZER};

static struct record *record_of(const mircuda_kernel *kernel)
{
    for (int i = 0; i < seen.count; i++)
        if (seen.records[i].kernel == kernel)
            return &seen.records[i];
    return NULL;
}

// NOLINTBEGIN(bugprone-reserved-identifier)
__typeof__(mircuda_kernel_load) __real_mircuda_kernel_load;
__typeof__(mircuda_kernel_launch) __real_mircuda_kernel_launch;

mircuda_status __wrap_mircuda_kernel_load(mircuda_device *device,
                                          const struct mircuda_export *entry,
                                          const struct mircuda_kernel_params *params,
                                          const mircuda_kernel **kernel)
{
    RETURN_IF_FAILED(__real_mircuda_kernel_load(device, entry, params, kernel));
    pthread_mutex_lock(&seen.lock);
    if (!record_of(*kernel) && seen.count < MOST_KERNELS) {
        struct record *record = &seen.records[seen.count++];
        *record = (struct record){*kernel, device};
        const char *name = params->source.name;
        snprintf(record->file, sizeof record->file, "%.*s", (int)strcspn(name, " "), name);
    }
    pthread_mutex_unlock(&seen.lock);
    return MIRCUDA_OK;
}

mircuda_status __wrap_mircuda_kernel_launch(const mircuda_kernel *kernel,
                                            const struct mircuda_launch *launch, const void *args)
{
    RETURN_IF_FAILED(__real_mircuda_kernel_launch(kernel, launch, args));
    pthread_mutex_lock(&seen.lock);
    struct record *record = record_of(kernel);
    if (record)
        record->launched[launch->cluster > 1] = true;
    seen.launches++;
    pthread_mutex_unlock(&seen.lock);
    return MIRCUDA_OK;
}
// NOLINTEND(bugprone-reserved-identifier)

// Hopper's copies fetch whole tiles, with rows of scratch that nothing wrote and whose sums are
// dropped. So only the portable kernels get scratch that is unwritten.
static bool starts_unwritten(const struct job *job, enum role role)
{
    return role == WRITTEN || (role == SCRATCH && job->device->features != 90);
}

static mircuda_status copy_out(const struct operand *operand, mircuda_buffer *bare)
{
    mircuda_buffer *view;
    RETURN_IF_FAILED(mircuda_buffer_view(operand->array->buffer, operand->array->first_byte,
                                         MIRCUDA_U8, operand_bytes(operand), &view));
    const mircuda_status status = mircuda_buffer_copy(view, bare);
    mircuda_buffer_release(view);
    return status;
}

// A new seed each time, or recycled memory could hold the right result already.
static bool check_bare(struct job *job)
{
    static atomic_int seeds;
    bool right = job_begin(job, (struct trial_call){job->asked.max_tokens, SPREADS * seeds++});
    struct binding binding = op_binding(job);
    mircuda_buffer *buffers[OPERANDS] = {0};
    for (int i = 0; right && i < OPERANDS; i++) {
        const struct operand *operand = &job->operands[i];
        if (!operand->role)
            continue;
        const void *from =
            starts_unwritten(job, operand->role) ? NULL : guarded_row(operand->array, 0);
        right = job_ok(
            job, mircuda_buffer_create(job->device,
                                       mircuda_buffer_params(MIRCUDA_U8, operand_bytes(operand),
                                                             binding.stream, from),
                                       &buffers[i]));
        binding.at[i] = mircuda_buffer_data(buffers[i]);
    }
    right = right && job_ok(job, op_launch(job, &binding));
    for (int i = 0; i < OPERANDS; i++) {
        const struct operand *operand = &job->operands[i];
        if (right && is_result(operand))
            right = job_ok(job, copy_out(operand, buffers[i]));
        mircuda_buffer_release(buffers[i]);
    }
    return right && job_judge(job);
}

GPU_TEST(every_operation_is_right_on_bare_memory, KERNEL_CASES)
{
    if (job_open_op(job, kernel_case(job->index)))
        check_bare(job);
}

// No single weight has a bound here. The limits are about those of rounding to nearest.
GPU_TEST(quantized_weights_are_close, MIRCUDA_QUANTIZE_NVFP4)
{
    static const double l2_limits[] = {[MIRCUDA_QUANTIZE_FP8] = 0.03,
                                       [MIRCUDA_QUANTIZE_INT8] = 0.01,
                                       [MIRCUDA_QUANTIZE_INT4] = 0.11,
                                       [MIRCUDA_QUANTIZE_NVFP4] = 0.11};
    const mircuda_quantize quantize = job->index + 1;
    const struct random_recipe recipe = {MIRCUDA_FORMAT_PLAIN, .inputs = 333, .outputs = 75,
                                         .scale_dtype = MIRCUDA_BF16, .quantize = quantize};
    const struct op_case asked = {&dequantize_op, .dtype = MIRCUDA_F32,
                                  .layer = {.recipes = {recipe}, .from_device = true}};
    if (!job_open_op(job, asked) || !job_begin(job, (struct trial_call){recipe.outputs}) ||
        !job_launch(job))
        return;
    const struct trial_verdict verdict = op_judge(job);
    job_expect(job, verdict.error > 0 && verdict.error <= l2_limits[quantize], "%s", verdict.text);
}

// What changes who waits for whom within a kernel.
enum trait {
    WGMMA = 1 << 0,
    ROW_WARPS = 1 << 1,
    K_SLICES = 1 << 2,
    SPLIT_K = 1 << 3, // over blocks
    OVER_RINGS = 1 << 4,
    FUSED = 1 << 5,
    WIDE = 1 << 6, // a stage of input holds half a step
    TILES = 1 << 7,
    SWAPPED = 1 << 8,
    STAGED_STORE = 1 << 9,
    STRUCTURES = 1 << 10
};

struct survey {
    struct job *job;
    unsigned varied; // one plan is run for each combination of these traits
    bool taken[STRUCTURES];
    int runs;
};

enum { FEWEST_STAGES = 2 };

static unsigned traits_of(const struct mc_problem *problem, const struct mc_launch_config *config)
{
    const struct mc_kernel_config *kernel = &config->kernel;
    const bool wgmma = kernel->family == MC_WGMMA;
    const bool wide =
        wgmma && wgmma_stage_columns(kernel->tokens, mc_column_bytes(problem)) < RECORD_COLUMNS;
    return wgmma * WGMMA | (kernel->row_warps > (wgmma ? 4 : 1)) * ROW_WARPS |
           (kernel->k_slices > 1) * K_SLICES | (config->split_k > 1) * SPLIT_K |
           config->reduce_over_rings * OVER_RINGS | kernel->fused * FUSED | wide * WIDE |
           (kernel->tiles > 1) * TILES | kernel->swapped * SWAPPED |
           kernel->staged_store * STAGED_STORE;
}

// The shallowest rings go round even on a small matrix. The planner lays the split-K buffer over
// them only where memory is short, so here the larger clusters do.
static bool admit(void *user, const struct mc_plan_query *query, struct mc_plan *plan)
{
    struct survey *survey = user;
    struct mc_launch_config config = plan->config;
    if (config.kernel.family == MC_WGMMA) {
        config.weight_stages = config.input_stages = FEWEST_STAGES * config.kernel.k_slices;
        config.reduce_over_rings = config.split_k > 2;
    }
    bool *taken = &survey->taken[traits_of(&query->problem, &config) & survey->varied];
    // An expert's other product is only one K tile long.
    if (*taken || query->problem.k_tiles == 1 || !mc_fit_plan(query, &config, plan))
        return false;
    return *taken = true;
}

static mircuda_status check_plan(void *user, const struct mc_plan_query *query,
                                 const struct mc_plan *installed)
{
    struct survey *survey = user;
    char text[128];
    snprintf(text, sizeof text, "kind %d, %s", query->problem.kind, mc_plan_name(installed).text);
    job_announce(survey->job, text);
    if (!check_bare(survey->job))
        job_fail(survey->job, "with %s", text);
    survey->runs++;
    return MIRCUDA_OK;
}

GPU_TEST(every_structure_of_a_matrix_kernel_is_right_on_bare_memory, 16)
{
    enum { LONG = 19 * RECORD_COLUMNS - 8, MEDIUM = 10 * RECORD_COLUMNS - 8, ROWS = 136 };
    enum { SPLITTING_K = WGMMA | K_SLICES | SPLIT_K | FUSED };
    const struct {
        unsigned varied;
        struct op_case asked;
    } cases[] = {
        {WGMMA, matrix_op_case(&linear_op, 1, LONG, ROWS)},
        {SPLITTING_K | ROW_WARPS | OVER_RINGS, matrix_op_case(&linear_op, 20, LONG, ROWS)},
        {WIDE, matrix_op_case(&linear_op, 130, MEDIUM, ROWS)},
        {TILES | WGMMA | ROW_WARPS | K_SLICES, matrix_op_case(&linear_op, 13, MEDIUM, ROWS)},
        {K_SLICES, matrix_op_case(&linear_op, 20, 136, 20000)}, // blocks take several work tiles
        {FUSED, gathered(matrix_op_case(&linear_op, 2, LONG, ROWS))},
        {FUSED, with_norm(matrix_op_case(&linear_op, 2, LONG, ROWS))},
        {WIDE | K_SLICES, of_type(MIRCUDA_F32, matrix_op_case(&linear_op, 20, MEDIUM, ROWS))},
        {SPLITTING_K, with_fp8(matrix_op_case(&linear_op, 66, MEDIUM, ROWS))},
        {SWAPPED | SPLIT_K, with_fp8(matrix_op_case(&linear_op, 70, MEDIUM, ROWS))},
        {SWAPPED | STAGED_STORE, with_fp8(matrix_op_case(&linear_op, 70, 136, 17160))},
        {STAGED_STORE, matrix_op_case(&linear_op, 100, 136, 17160)},
        {TILES, moe_op_case(&moe_op, 1, LONG, 72, 4, 2)},
        {TILES, moe_op_case(&moe_op, 1, 72, LONG, 4, 2)},
        {SPLITTING_K | ROW_WARPS, moe_op_case(&moe_op, 24, MEDIUM, 72, 4, 2)},
        {WGMMA, with_fp8(moe_op_case(&moe_op, 66, 128, MEDIUM, 4, 2))},
    };
    if (job_open_op(job, cases[job->index].asked)) {
        struct survey survey = {job, cases[job->index].varied};
        struct mc_tuning_point points[MC_MAX_TUNING_POINTS];
        const int count =
            mc_list_tuning_points(job->trial.linear, job->moe.moe, job->asked.max_tokens, points);
        for (int i = 0; i < count; i++) {
            points[i].admit = admit;
            job_ok(job, mc_for_each_candidate(&points[i], INFINITY, check_plan, &survey));
        }
        if (!survey.runs)
            job_fail(job, "no plan was admitted");
    }
}

static bool was_launched(const char *file, const mircuda_device *device, bool clusters)
{
    for (const struct record *record = seen.records; record < seen.records + seen.count; record++)
        if (record->launched[clusters] && record->device == device && !strcmp(record->file, file))
            return true;
    return false;
}

GPU_TEST(every_kernel_was_launched, 1)
{
    int files = 0;
    for (size_t i = 0; i < mc_source_count; i++) {
        const char *file = mc_sources[i].name;
        const char *of_other_gpus = job->device->features == 90 ? "/split_k_sum" : "/wgmma/";
        if (strcmp(strrchr(file, '.'), ".cu") != 0 || strstr(file, of_other_gpus))
            continue;
        const bool alone = was_launched(file, job->device, false);
        const bool clustered = was_launched(file, job->device, true);
        job_expect(job, alone || clustered, "%s was never launched", file);
        if (strstr(file, "attention_split") && job->device->features == 90)
            job_expect(job, alone && clustered, "%s did not run with and without clusters", file);
        files++;
    }
    if (!job->portable)
        printf("# launched %d kernel files; %d launches, %d kernels loaded\n", files, seen.launches,
               seen.count);
}
