// Launching a dense or sorted product, and the input pass before it.
#include "gemm/gemm.h"
#include "gemm/wgmma/shape.h"
#include "mircuda/matrix.h"
#include "runtime/device.h"
#include "runtime/numbers.h"

enum { WIDEST_TILE = 256, CACHED_TOKEN_BYTES = 96 << 10 };

int64_t mc_sorted_rows(int experts, int slots, int64_t tokens)
{
    return tokens * slots + (EXPERT_ROW_ALIGNMENT - 1) * MIN(experts, tokens * slots);
}

int64_t mc_tile_room(int experts, int slots, int64_t tokens, int tile_tokens)
{
    const int64_t pairs = tokens * slots;
    return MIN(pairs, experts + pairs / tile_tokens) + 1;
}

static int64_t rows_of(const struct mc_problem *problem, int64_t tokens)
{
    return problem->kind == MC_GROUPED
               ? mc_sorted_rows(problem->experts, problem->selection.slots, tokens)
               : tokens;
}

static int64_t operand_row_bytes(const struct mc_problem *problem)
{
    return (int64_t)mc_column_bytes(problem) * problem->k_tiles * RECORD_COLUMNS;
}

// The last tile reads its factors whole.
static int64_t factor_stride(int64_t rows)
{
    return round_up(rows, 4) + WIDEST_TILE;
}

static size_t input_pass_bytes(const struct mc_problem *problem, int64_t tokens)
{
    const int group = mc_factor_group(problem);
    if (!group && !mc_transforms_input(problem))
        return 0;
    const int64_t rows = rows_of(problem, tokens);
    const int64_t groups = group ? (int64_t)problem->k_tiles * RECORD_COLUMNS / group : 0;
    return round_up(rows * operand_row_bytes(problem) + groups * factor_stride(rows) * 4, 256);
}

size_t mc_gemm_scratch_bytes(const struct mc_gemm *gemm, int64_t tokens)
{
    // FP8 input takes less room, but smaller calls do without it.
    const struct mc_problem few = mc_problem_at(gemm, 1), all = mc_problem_at(gemm, tokens);
    const size_t plain = input_pass_bytes(&few, tokens);
    const size_t rounded = all.fp8_input ? input_pass_bytes(&all, tokens) : 0;
    return MAX(plain, rounded);
}

static mircuda_status run_input_pass(const struct mc_token_range *range,
                                     const mircuda_device *device, const struct mc_gemm_call *call,
                                     struct wgmma_args *next)
{
    const struct mc_problem *problem = &range->problem;
    const struct gemm_input *input = &call->args.input;
    const int64_t rows = next->gemm.tokens, row_bytes = operand_row_bytes(problem);
    // A block reads a token once for all of its slots, unless they get different values.
    const int slots = problem->kind == MC_GROUPED ? problem->selection.slots : 1;
    const int block_pairs =
        call->pairs.per_source == slots && !call->pairs.weights && !problem->gather ? slots : 1;
    const int64_t sources = (int64_t)call->tokens * slots / block_pairs;
    const int64_t token_bytes = (int64_t)input->width * type_bits(problem->input_type) / 8;
    // A few tokens are spread over blocks, one turn of each, for the sake of latency.
    const int64_t turns =
        ceil_div((int64_t)problem->k_tiles * RECORD_COLUMNS, INPUT_PASS_THREADS * 8);
    const uint32_t spread = MIN(turns, ceil_div(4 * device->info.multiprocessors, sources));
    const bool cached = input->columns && spread < turns && token_bytes <= CACHED_TOKEN_BYTES;
    const struct input_pass_args args = {
        .input = *input,
        .pairs = call->pairs,
        .block_pairs = block_pairs,
        .power_of_two_scales = problem->fp8_input == MIRCUDA_FP8_INPUT_POWERS_OF_TWO,
        .k_tiles = problem->k_tiles,
        .cached = cached,
        .operands = call->scratch,
        .token_factors = (float *)((char *)call->scratch + rows * row_bytes),
        .factor_stride = factor_stride(rows),
    };
    const int width = mc_input_terms(problem) * problem->k_tiles * RECORD_COLUMNS;
    next->gemm.input = (struct gemm_input){call->scratch, width, .width = width};
    next->token_factors = args.token_factors;
    next->factor_stride = args.factor_stride;
    return input_pass_launch(range->input_pass,
                             mircuda_launch(.grid = {sources, spread},
                                            .block = {INPUT_PASS_THREADS},
                                            .shared_bytes = cached ? token_bytes : 0,
                                            .stream = call->stream, .chained = true),
                             args);
}

static mircuda_status map_input(const struct mc_token_range *range, const mircuda_device *device,
                                int which, int box_tokens, struct wgmma_args *args)
{
    const struct gemm_input *input = &args->gemm.input;
    const int bytes = range->problem.fp8_input ? 1 : 2;
    const uint64_t sizes[] = {input->width, args->gemm.tokens}, strides[] = {input->stride * bytes};
    const uint32_t box[] = {BOX_ROW_BYTES / bytes, box_tokens}, element_strides[] = {1, 1};
    return CU_CAPTURABLE(device, TensorMapEncodeTiled, args->input_maps[which],
                         bytes == 1 ? CU_MAP_U8 : CU_MAP_U16, 2, input->data, sizes, strides, box,
                         element_strides, 0, CU_MAP_SWIZZLE_128B, CU_MAP_PROMOTE_128B, 0);
}

static mircuda_status launch_rows(const struct mc_token_range *range, int index,
                                  const mircuda_device *device, const struct mc_gemm_call *call,
                                  struct wgmma_args *args)
{
    const struct mc_problem *problem = &range->problem;
    const struct mc_plan *plan = &range->plans[index];
    const struct mc_launch_config *config = &plan->config;
    const struct mc_kernel_config *kernel_config = &config->kernel_config;
    struct gemm_tiling *tiling = &args->gemm.tiling;
    *tiling = plan->tiling;
    tiling->token_blocks =
        (int)(problem->kind == MC_GROUPED ? mc_tile_room(problem->experts, problem->selection.slots,
                                                         call->tokens, kernel_config->tokens)
                                          : ceil_div(call->tokens, kernel_config->tokens));
    const int64_t blocks = (int64_t)tiling->row_blocks * tiling->token_blocks * config->split_k;
    REQUIRE(blocks <= INT32_MAX / 2, "tokens: %d are too many for one call", call->tokens);

    const int row_warps = kernel_config->row_warps * kernel_config->k_slices;
    struct mircuda_launch *launch =
        mircuda_launch(.grid = {blocks}, .block = {32 * row_warps}, .cluster = config->split_k,
                       .shared_bytes = plan->shared_bytes, .stream = call->stream, .chained = true);
    if (!kernel_config->wgmma)
        return gemm_mma_launch(range->kernels[index].mma, launch, args->gemm);
    if (config->split_k * kernel_config->k_slices == 1)
        launch->grid[0] = MIN(blocks, device->info.multiprocessors * config->blocks_per_sm);
    launch->block[0] = (row_warps + 1) * WARPGROUP_THREADS;
    if (problem->kind == MC_GROUPED || call->tokens >= kernel_config->tokens)
        TRY(map_input(range, device, WHOLE_TILE, kernel_config->tokens, args));
    if (problem->kind != MC_GROUPED && call->tokens % kernel_config->tokens)
        TRY(map_input(range, device, SHORT_TILE, call->tokens % kernel_config->tokens, args));
    return gemm_wgmma_launch(range->kernels[index].wgmma, launch, *args);
}

mircuda_status mc_gemm_launch(const struct mc_token_range *range, const mircuda_device *device,
                              const struct mc_gemm_call *call)
{
    struct wgmma_args args = {.gemm = call->args};
    args.gemm.tokens = (int)rows_of(&range->problem, call->tokens);
    if (range->plans->has_input_pass)
        TRY(run_input_pass(range, device, call, &args));
    for (int i = 0; i < range->launch_count; i++) {
        TRY(launch_rows(range, i, device, call, &args));
        args.gemm.prefetch.chunks = 0;
    }
    return MIRCUDA_OK;
}
