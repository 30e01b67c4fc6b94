// Launching a dense or grouped product, and the input pass before it.
#include "gemm/gemm.h"
#include "runtime/device.h"
#include "runtime/numbers.h"

enum { WIDEST_TILE = 256, CACHED_TOKEN_BYTES = 96 << 10 };

const struct mc_token_range *mc_gemm_range(const struct mc_gemm *gemm, int tokens)
{
    const struct mc_token_range *range = gemm->ranges;
    while (range->max_tokens < tokens)
        range++;
    return range;
}

struct gemm_args mc_args_of_part(const mircuda_weights *weights, int part, const void *input,
                                 int64_t stride)
{
    const struct mc_part *from = &weights->layout.parts[part];
    return (struct gemm_args){
        .records = weights->memory + from->records_at,
        .k_tiles = from->k_tiles,
        .input = {input, stride, mc_weights_array(weights, from->columns_at),
                  .width = weights->layout.inputs, .lead = from->lead},
        .output = {.row_scales = mc_weights_array(weights, from->row_scales_at),
                   .biases = mc_weights_array(weights, from->biases_at),
                   .rows = from->rows,
                   .peaks = mc_weights_array(weights, from->peaks_at)},
        .expert_bytes = weights->layout.bytes,
    };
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
    const int64_t groups =
        group ? (int64_t)problem->k_tiles * RECORD_COLUMNS / group : problem->quantization.by_token;
    return round_up(rows * operand_row_bytes(problem) + groups * factor_stride(rows) * 4, 256);
}

size_t mc_gemm_scratch_bytes(const struct mc_gemm *gemm, int64_t tokens)
{
    // Quantized input takes less room, but smaller calls do without it.
    const struct mc_problem few = mc_problem_at(&gemm->problem, 1),
                            all = mc_problem_at(&gemm->problem, tokens);
    const size_t plain = input_pass_bytes(&few, tokens);
    const size_t rounded = all.quantization.type ? input_pass_bytes(&all, tokens) : 0;
    return mc_partial_sum_room(&gemm->problem, tokens) + MAX(plain, rounded);
}

static mircuda_status run_input_pass(const struct mc_token_range *range,
                                     const mircuda_device *device, const struct mc_gemm_call *call,
                                     struct mc_gemm_operands *next)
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
    // A few tokens are spread over blocks, one pass of each, for the sake of latency.
    const int64_t passes =
        ceil_div((int64_t)problem->k_tiles * RECORD_COLUMNS, INPUT_PASS_THREADS * 8);
    const uint32_t spread = problem->quantization.by_token
                                ? 1
                                : MIN(passes, ceil_div(4 * device->info.multiprocessors, sources));
    const bool cached = input->columns && spread < passes && token_bytes <= CACHED_TOKEN_BYTES;
    char *staged = (char *)call->scratch + mc_partial_sum_room(problem, call->tokens);
    const struct input_pass_args args = {
        .input = *input,
        .pairs = call->pairs,
        .block_pairs = block_pairs,
        .power_of_two_scales = problem->quantization.power_of_two_scales,
        .k_tiles = problem->k_tiles,
        .cached = cached,
        .operands = staged,
        .token_factors = (float *)(staged + rows * row_bytes),
        .factor_stride = factor_stride(rows),
    };
    const int width = mc_input_terms(problem) * problem->k_tiles * RECORD_COLUMNS;
    next->gemm.input = (struct gemm_input){staged, width, .width = width};
    next->token_factors = next->gemm.output.token_scales = args.token_factors;
    next->factor_stride = args.factor_stride;
    return input_pass_launch(range->input_pass,
                             mircuda_launch(.grid = {sources, spread},
                                            .block = {32 * mc_input_pass_warps(problem)},
                                            .shared_bytes = cached ? token_bytes : 0,
                                            .stream = call->stream, .chained = true),
                             args);
}

static int64_t token_blocks(const struct mc_problem *problem, const struct mc_plan *plan,
                            int tokens)
{
    const int tile_tokens = plan->config.kernel.tokens;
    return problem->kind == MC_GROUPED
               ? mc_tile_room(problem->experts, problem->selection.slots, tokens, tile_tokens)
               : ceil_div(tokens, tile_tokens);
}

mircuda_status mc_gemm_run(const struct mc_gemm *gemm, const mircuda_device *device,
                           const struct mc_gemm_call *call)
{
    const struct mc_token_range *range = mc_gemm_range(gemm, call->tokens);
    const struct mc_problem *problem = &range->problem;
    const struct mc_plan *plans = range->launches.plans;
    int64_t blocks[MC_MAX_LAUNCHES] = {0};
    for (int i = 0; i < range->launches.count; i++) {
        blocks[i] = token_blocks(problem, &plans[i], call->tokens) * plans[i].tiling.row_blocks;
        REQUIRE(blocks[i] * plans[i].config.split_k <= INT32_MAX / 2,
                "tokens: %d are too many for one call", call->tokens);
    }
    struct mc_gemm_operands operands = {call->args};
    operands.gemm.tokens = (int)rows_of(problem, call->tokens);
    operands.gemm.partial_sums = call->scratch;
    if (plans->has_input_pass)
        TRY(run_input_pass(range, device, call, &operands));
    for (int i = 0; i < range->launches.count; i++) {
        const struct mc_launch_config *config = &plans[i].config;
        operands.gemm.tiling = plans[i].tiling;
        operands.gemm.tiling.token_blocks = (int)token_blocks(problem, &plans[i], call->tokens);
        struct mircuda_launch *shape =
            mircuda_launch(.grid = {blocks[i]},
                           .block = {32 * config->kernel.row_warps * config->kernel.k_slices},
                           .shared_bytes = plans[i].shared_bytes, .stream = call->stream,
                           .chained = true);
        TRY(mc_families[config->kernel.family]->launch(device, problem, &plans[i],
                                                       range->kernels[i], &operands, shape));
        operands.gemm.prefetch.chunks = 0;
    }
    return MIRCUDA_OK;
}
