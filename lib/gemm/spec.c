#include "gemm/spec.h"

#include "runtime/device.h"

#include "gemm/wgmma/shape.h"
#include "weights/layout.h"

void mc_spec_input(struct mc_spec *spec, const struct mc_problem *problem, bool transforms)
{
    mc_spec_define(spec, "INPUT_TYPE", problem->input_type);
    mc_spec_define(spec, "OPERAND_TYPE", mc_operand_type(problem));
    mc_spec_define(spec, "GATHER", transforms && problem->gather);
    mc_spec_define(spec, "NORM", transforms && problem->norm);
}

void mc_spec_selection(struct mc_spec *spec, const struct mc_selection *selection)
{
    const struct mc_selection given = {selection->slots, selection->weight_type};
    const struct mc_selection *used = selection->experts ? selection : &given;
    mc_spec_define(spec, "SLOTS", used->slots);
    mc_spec_define(spec, "WEIGHT_TYPE", used->weight_type);
    mc_spec_define(spec, "EXPERTS", used->experts);
    mc_spec_define(spec, "EXPERT_GROUPS", used->groups);
    mc_spec_define(spec, "TOP_GROUPS", used->top_groups);
    mc_spec_define(spec, "CHOICE_BIAS_TYPE", used->choice_bias_type);
    mc_spec_define(spec, "EXPERT_SCALE_TYPE", used->expert_scale_type);
    mc_spec_define(spec, "SIGMOID", used->sigmoid);
    mc_spec_define(spec, "RENORMALIZE", used->renormalize);
    mc_spec_define(spec, "BEST_TWO", used->best_two);
    mc_spec_define(spec, "ROUNDS_SCORES", used->rounds_scores);
}

static void write_wgmma(struct mc_spec *spec, int octets, int operand_type)
{
    const bool fp8 = operand_type == TYPE_E4M3;
    const char *type = fp8 ? "e4m3" : operand_type == TYPE_BF16 ? "bf16" : "f16";
    const int sums = 4 * octets;
    mc_spec_append(
        spec,
        " DEVICE void wgmma(AccumFragment (&d)[%d], const u32 (&a)[4], u64 b, bool accumulate) {"
        " asm volatile(\"{ .reg .pred p; setp.ne.b32 p, %%%d, 0;"
        " wgmma.mma_async.sync.aligned.m64n%dk%d.f32.%s.%s {",
        octets, sums + 5, octets * MMA_TOKENS, fp8 ? 32 : 16, type, type);
    for (int i = 0; i < sums; i++)
        mc_spec_append(spec, "%s%%%d", i ? "," : "", i);
    mc_spec_append(spec, "}, {%%%d,%%%d,%%%d,%%%d}, %%%d, p, 1, 1%s; }\" :", sums, sums + 1,
                   sums + 2, sums + 3, sums + 4, fp8 ? "" : ", 0");
    for (int i = 0; i < sums; i++)
        mc_spec_append(spec, "%s\"+f\"(d[%d][%d])", i ? "," : "", i / 4, i % 4);
    mc_spec_append(
        spec,
        ": \"r\"(a[0]), \"r\"(a[1]), \"r\"(a[2]), \"r\"(a[3]), \"l\"(b), \"r\"(+accumulate)); }");
}

static void write_wgmma_functions(struct mc_spec *spec, const struct mc_problem *problem,
                                  const struct mc_kernel_config *kernel_config)
{
    mc_spec_append(spec, "#define WGMMA_FUNCTIONS");
    for (int i = 0; i < mc_wgmma_widths(problem, kernel_config); i++)
        write_wgmma(spec,
                    kernel_config->swapped ? mc_block_tiles(kernel_config)
                                           : wgmma_width(kernel_config->tokens, i),
                    mc_operand_type(problem));
    mc_spec_append(spec, "\n");
}

static mircuda_status load_mma(mircuda_device *device, const struct mc_problem *problem,
                               const struct mc_kernel_config *kernel_config, struct mc_spec *spec,
                               struct mc_gemm_kernel *kernel)
{
    mc_spec_define(spec, "ALTERNATES",
                   mc_warp_accums(kernel_config) == 1 && !problem->invariant &&
                       problem->format.group == RECORD_COLUMNS);
    mc_spec_define(spec, "FUSED", kernel_config->fused);
    mc_spec_define(spec, "ROW_WARPS", kernel_config->row_warps);
    mc_spec_define(spec, "INPUT_STAGES", kernel_config->input_stages);
    spec->params.max_registers = mc_kernel_registers(problem, kernel_config);
    if (problem->kind < MC_DIRECT_UP)
        return gemm_mma_load(device, mc_spec_finish(spec), &kernel->mma);
    mc_spec_selection(spec, &problem->selection);
    if (problem->kind == MC_DIRECT_DOWN)
        return experts_down_load(device, mc_spec_finish(spec), &kernel->down);
    mc_spec_define(spec, "WEIGHS_INPUT", problem->weighs_input);
    return experts_up_load(device, mc_spec_finish(spec), &kernel->up);
}

mircuda_status mc_gemm_kernel_load(mircuda_device *device, const struct mc_problem *problem,
                                   const struct mc_kernel_config *kernel_config,
                                   struct mc_gemm_kernel *kernel)
{
    struct mc_spec spec;
    mc_spec_begin(&spec, problem->kind == MC_DIRECT_UP     ? "moe/experts_up.cu"
                         : problem->kind == MC_DIRECT_DOWN ? "moe/experts_down.cu"
                         : kernel_config->wgmma            ? "gemm/wgmma/gemm_wgmma.cu"
                                                           : "gemm/mma_sync/gemm_mma.cu");
    mc_spec_format(&spec, problem->format);
    mc_spec_input(&spec, problem, kernel_config->fused);
    mc_spec_define(&spec, "OUTPUT_TYPE", problem->output_type);
    mc_spec_define(&spec, "GATING", problem->gating);
    mc_spec_define(&spec, "ACTIVATION", problem->activation);
    mc_spec_define(&spec, "RESIDUAL", problem->residual);
    mc_spec_define(&spec, "ROUNDS_INNER", problem->rounds_inner);
    mc_spec_define(&spec, "GROUPED", problem->kind == MC_GROUPED);
    mc_spec_define(&spec, "TOKENS", kernel_config->tokens);
    mc_spec_define(&spec, "TILES", kernel_config->tiles);
    mc_spec_define(&spec, "SCALE_SUMS", kernel_config->scale_sums);
    mc_spec_define(&spec, "OUTBOX", kernel_config->staged_store);
    mc_spec_define(&spec, "TEAMS", kernel_config->k_slices);
    if (!kernel_config->wgmma)
        return load_mma(device, problem, kernel_config, &spec, kernel);
    mc_spec_define(&spec, "WARPGROUPS", kernel_config->row_warps * kernel_config->k_slices);
    mc_spec_define(&spec, "WIDTHS", mc_wgmma_widths(problem, kernel_config));
    mc_spec_define(&spec, "SWAPPED", kernel_config->swapped);
    mc_spec_define(&spec, "SPLIT", kernel_config->is_split_k);
    mc_spec_define(&spec, "BLOCKS", kernel_config->blocks);
    mc_spec_define(&spec, "BATCH", mc_wgmma_batch(problem, kernel_config));
    write_wgmma_functions(&spec, problem, kernel_config);
    return gemm_wgmma_load(device, mc_spec_finish(&spec), &kernel->wgmma);
}

mircuda_status mc_input_pass_load(mircuda_device *device, const struct mc_problem *problem,
                                  struct input_pass_kernel *kernel)
{
    struct mc_spec spec;
    mc_spec_begin(&spec, "gemm/input_pass.cu");
    mc_spec_input(&spec, problem, true);
    mc_spec_define(&spec, "FACTOR_GROUP", mc_factor_group(problem));
    mc_spec_define(&spec, "GROUPED", problem->kind == MC_GROUPED);
    return input_pass_load(device, mc_spec_finish(&spec), kernel);
}
