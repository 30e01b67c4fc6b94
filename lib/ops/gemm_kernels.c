#include "ops/gemm_kernels.h"

#include "runtime/device.h"
#include "runtime/numbers.h"
#include "weights/layout.h"
#include "wgmma_shape.h"

enum { WIDEST_TILE = 256, CACHED_TOKEN_BYTES = 96 << 10 };

static void define_input(struct mc_spec *spec, const struct mc_problem *problem, bool transforms)
{
    mc_spec_define(spec, "INPUT_TYPE", problem->input_type);
    mc_spec_define(spec, "OPERAND_TYPE", mc_operand_type(problem));
    mc_spec_define(spec, "GATHER", transforms && problem->gather);
    mc_spec_define(spec, "NORM", transforms && problem->norm);
}

static void write_wgmma(struct mc_spec *spec, int tokens, int operand_type)
{
    const char *type = operand_type == TYPE_BF16 ? "bf16" : "f16";
    const int sums = tokens / 2;
    mc_spec_append(spec,
                   "#define WGMMA_INSTRUCTION \"{ .reg .pred p; setp.ne.b32 p, %%%d, 0; "
                   "wgmma.mma_async.sync.aligned.m64n%dk16.f32.%s.%s {",
                   sums + 5, tokens, type, type);
    for (int i = 0; i < sums; i++)
        mc_spec_append(spec, "%s%%%d", i ? "," : "", i);
    mc_spec_append(spec, "}, {%%%d,%%%d,%%%d,%%%d}, %%%d, p, 1, 1, 0; }\"\n#define WGMMA_SUMS(d) ",
                   sums, sums + 1, sums + 2, sums + 3, sums + 4);
    for (int i = 0; i < sums; i++)
        mc_spec_append(spec, "%s\"+f\"(d[%d][%d])", i ? "," : "", i / 4, i % 4);
    mc_spec_append(spec, "\n");
}

mircuda_status mc_gemm_kernel_load(mircuda_device *device, const struct mc_problem *problem,
                                   const struct mc_variant *variant, struct mc_gemm_kernel *kernel)
{
    struct mc_spec spec;
    mc_spec_begin(&spec, variant->wgmma ? "gemm_wgmma.cu" : "gemm_mma.cu");
    mc_spec_format(&spec, problem->format);
    define_input(&spec, problem, variant->fused);
    mc_spec_define(&spec, "OUTPUT_TYPE", problem->output_type);
    mc_spec_define(&spec, "GATING", problem->gating);
    mc_spec_define(&spec, "ACTIVATION", problem->activation);
    mc_spec_define(&spec, "RESIDUAL", problem->residual);
    mc_spec_define(&spec, "TOKENS", variant->tokens);
    mc_spec_define(&spec, "TILES", variant->tiles);
    mc_spec_define(&spec, "SCALE_SUMS", variant->scale_sums);
    mc_spec_define(&spec, "TEAMS", variant->teams);
    if (!variant->wgmma) {
        mc_spec_define(&spec, "FUSED", variant->fused);
        mc_spec_define(&spec, "ROW_WARPS", variant->members);
        mc_spec_define(&spec, "INPUT_STAGES", variant->input_stages);
        spec.params.max_registers = mc_variant_registers(problem, variant);
        return gemm_mma_load(device, mc_spec_finish(&spec), &kernel->mma);
    }
    mc_spec_define(&spec, "WARPGROUPS", variant->members * variant->teams);
    mc_spec_define(&spec, "SPLIT", variant->splits);
    mc_spec_define(&spec, "BLOCKS", variant->blocks);
    mc_spec_define(&spec, "BATCH", mc_wgmma_batch(problem, variant));
    write_wgmma(&spec, variant->tokens, mc_operand_type(problem));
    return gemm_wgmma_load(device, mc_spec_finish(&spec), &kernel->wgmma);
}

mircuda_status mc_input_pass_load(mircuda_device *device, const struct mc_problem *problem,
                                  struct stage_input_kernel *kernel)
{
    struct mc_spec spec;
    mc_spec_begin(&spec, "stage_input.cu");
    define_input(&spec, problem, true);
    mc_spec_define(&spec, "SUM_GROUP", mc_factor_group(problem, device->features));
    return stage_input_load(device, mc_spec_finish(&spec), kernel);
}

static int64_t staged_width(const struct mc_problem *problem)
{
    return (int64_t)mc_input_terms(problem) * problem->steps * RECORD_COLUMNS;
}

// The last tile reads its factors whole.
static int64_t factor_stride(int64_t tokens)
{
    return round_up(tokens, 4) + WIDEST_TILE;
}

size_t mc_staged_bytes(const struct mc_problem *problem, int features, int64_t tokens)
{
    const int group = mc_factor_group(problem, features);
    if (!group && !mc_transforms_input(problem))
        return 0;
    const int64_t groups = group ? (int64_t)problem->steps * RECORD_COLUMNS / group : 0;
    return round_up(tokens * staged_width(problem) * 2 + groups * factor_stride(tokens) * 4, 256);
}

static mircuda_status run_input_pass(const mircuda_device *device, const struct mc_problem *problem,
                                     struct stage_input_kernel kernel,
                                     const struct mc_gemm_call *call, struct wgmma_args *next)
{
    const int64_t width = staged_width(problem);
    const int64_t token_bytes = (int64_t)call->input.width * type_bits(problem->input_type) / 8;
    // A few tokens are spread over blocks, one turn of each, for the sake of latency.
    const int64_t turns =
        ceil_div((int64_t)problem->steps * RECORD_COLUMNS, STAGE_INPUT_THREADS * 8);
    const uint32_t spread = MIN(turns, ceil_div(2 * device->info.multiprocessors, call->tokens));
    const bool cached = call->input.columns && spread < turns && token_bytes <= CACHED_TOKEN_BYTES;
    const struct stage_input_args args = {
        .input = call->input,
        .steps = problem->steps,
        .cached = cached,
        .staged = call->scratch,
        .token_factors = (float *)((char *)call->scratch + call->tokens * width * 2),
        .factor_stride = factor_stride(call->tokens),
    };
    next->gemm.input = (struct gemm_input){call->scratch, width, .width = (int)width};
    next->token_factors = args.token_factors;
    next->factor_stride = args.factor_stride;
    return stage_input_launch(kernel,
                              mircuda_launch(.grid = {call->tokens, spread},
                                             .block = {STAGE_INPUT_THREADS},
                                             .shared_bytes = cached ? token_bytes : 0,
                                             .stream = call->stream, .chained = true),
                              args);
}

static mircuda_status map_input(const mircuda_device *device, struct wgmma_args *args,
                                int box_tokens)
{
    const struct gemm_input *input = &args->gemm.input;
    const uint64_t sizes[] = {input->width, args->gemm.tokens}, strides[] = {input->stride * 2};
    const uint32_t box[] = {BOX_COLUMNS, box_tokens}, steps[] = {1, 1};
    return CU_ON(device, TensorMapEncodeTiled, args->input_map, CU_MAP_U16, 2, input->data, sizes,
                 strides, box, steps, 0, CU_MAP_SWIZZLE_128B, CU_MAP_PROMOTE_128B, 0);
}

mircuda_status mc_gemm_launch(const mircuda_device *device, const struct mc_problem *problem,
                              const struct mc_plan *plan, struct mc_gemm_kernel kernel,
                              struct stage_input_kernel input_pass, const struct mc_gemm_call *call)
{
    const struct mc_choice *choice = &plan->choice;
    const struct mc_variant *variant = &choice->variant;
    struct wgmma_args args = {.gemm = {call->records, problem->steps, call->tokens, plan->tiling,
                                       call->input, call->output}};
    args.gemm.tiling.token_blocks = (call->tokens + variant->tokens - 1) / variant->tokens;
    const int64_t blocks =
        (int64_t)args.gemm.tiling.row_blocks * args.gemm.tiling.token_blocks * choice->split;
    REQUIRE(blocks <= INT32_MAX, "tokens: %d are too many for one call", call->tokens);
    if (plan->staged)
        TRY(run_input_pass(device, problem, input_pass, call, &args));

    struct mircuda_launch *launch =
        mircuda_launch(.grid = {blocks}, .cluster = choice->split,
                       .shared_bytes = plan->shared_bytes, .stream = call->stream, .chained = true);
    if (!variant->wgmma) {
        if (variant->tokens <= OCTET) {
            launch->grid[0] = args.gemm.tiling.row_blocks;
            launch->grid[1] = args.gemm.tiling.token_blocks;
        }
        if (plan->tiling.experiment & 2)
            launch->grid[0] = MAX(launch->grid[0], device->info.multiprocessors);
        launch->block[0] = 32 * variant->members * variant->teams;
        return gemm_mma_launch(kernel.mma, launch, args.gemm);
    }
    if (choice->split * variant->teams == 1)
        launch->grid[0] = MIN(blocks, device->info.multiprocessors *
                                          (plan->tiling.experiment & 2 ? 1 : choice->residents));
    launch->block[0] = (variant->members * variant->teams + 1) * WARPGROUP_THREADS;
    TRY(map_input(device, &args, variant->tokens));
    return gemm_wgmma_launch(kernel.wgmma, launch, args);
}
