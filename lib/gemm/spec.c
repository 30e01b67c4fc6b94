#include "gemm/spec.h"

#include "weights/layout.h"

static void configure_input(struct mc_config *config, const struct mc_problem *problem,
                            bool transforms)
{
    config->input_type = problem->input_type;
    config->operand_type = mc_operand_type(problem);
    config->token_scales = problem->quantization.by_token;
    config->gather = transforms && problem->gather;
    config->norm = transforms && problem->norm;
    config->norm_adds_one = config->norm && problem->norm_adds_one;
    config->grouped = problem->kind == MC_GROUPED;
}

struct mc_config mc_config_of_kernel(const struct mc_problem *problem,
                                     const struct mc_kernel_config *kernel)
{
    struct mc_config config = mc_config_of_format(problem->format);
    configure_input(&config, problem, kernel->fused);
    config.rounds_table = mc_rounds_table(problem);
    config.output_type = problem->output_type;
    config.gating = problem->gating;
    config.activation = problem->activation;
    config.residual = problem->residual;
    config.rounds_inner = problem->rounds_inner;
    config.tokens = kernel->tokens;
    config.tiles = kernel->tiles;
    config.row_warps = kernel->row_warps;
    config.k_slices = kernel->k_slices;
    config.scale_sums = kernel->scale_sums;
    config.is_split_k = kernel->is_split_k;
    config.sums_supers = kernel->scale_sums && mc_sums_supers(problem, kernel->tokens);
    return config;
}

void mc_configure_selection(struct mc_config *config, const struct mc_selection *selection)
{
    config->slots = selection->slots;
    config->weight_type = selection->weight_type;
    if (!(config->experts = selection->experts))
        return;
    config->expert_groups = selection->groups;
    config->top_groups = selection->top_groups;
    config->choice_bias_type = selection->choice_bias_type;
    config->expert_scale_type = selection->expert_scale_type;
    config->scoring = selection->scoring;
    config->renormalize = selection->renormalize;
    config->best_two = selection->best_two;
    config->rounds_scores = selection->rounds_scores;
}

// With one scale for a token, one block takes all of it, and a thread up to 32 columns.
int mc_input_pass_warps(const struct mc_problem *problem)
{
    int warps = problem->quantization.by_token ? 2 : INPUT_PASS_THREADS / 32;
    while (problem->quantization.by_token && warps < 16 &&
           warps * (problem->norm ? 4 : 8) < problem->k_tiles)
        warps *= 2;
    return warps;
}

mircuda_status mc_input_pass_load(mircuda_device *device, const struct mc_problem *problem,
                                  int factor_group, struct input_pass_kernel *kernel)
{
    struct mc_config config = {.factor_group = factor_group,
                               .row_warps = mc_input_pass_warps(problem)};
    configure_input(&config, problem, true);
    return input_pass_load(device, MC_SPEC("gemm/input_pass.cu", config), kernel);
}
