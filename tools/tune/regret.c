// How much longer the model's choice takes than the best plan.
#include "command/command.h"
#include "tune/cases.h"

static void print_plan(const struct timed_plan *timed)
{
    const struct mc_launch_config *config = &timed->sample.config;
    const struct mc_kernel_config *kernel_config = &config->kernel_config;
    printf(",%.2f,%s%d tiles %d members %d teams %d split %d residents %d stages %d%s", timed->us,
           kernel_config->swapped ? "swapped"
           : kernel_config->wgmma ? "wgmma"
                                  : "mma",
           kernel_config->tokens, kernel_config->tiles, kernel_config->row_warps,
           kernel_config->k_slices, config->split_k, config->blocks_per_sm,
           timed->plan.tiling.weight_stages,
           kernel_config->fused          ? " fused"
           : kernel_config->staged_store ? " outbox"
                                         : "");
}

static double print_case(const struct timed_case *timed)
{
    static const char *const kinds[] = {"dense", "sorted", "direct up", "direct down"};
    predict_case(timed, mc_fitted_rates, MC_FAMILIES);
    const struct timed_plan *chosen = timed->plans, *best = chosen;
    for (const struct timed_plan *plan = chosen; plan < timed->plans + timed->count; plan++) {
        chosen = plan->predicted_us < chosen->predicted_us ? plan : chosen;
        best = plan->us < best->us ? plan : best;
    }
    const struct mc_problem *problem = &best->sample.problem;
    printf("%d,%s,%d,%d,%dx%d,%d,%.3f", best->sample.problem.features, kinds[problem->kind],
           type_bits(problem->format.code_type), mc_column_bytes(problem) * 8,
           problem->k_tiles * RECORD_COLUMNS, problem->rows, best->sample.tokens,
           chosen->us / best->us);
    print_plan(chosen);
    print_plan(best);
    printf(",%d\n", best->sample.in_step);
    return chosen->us / best->us;
}

int report_regret(const char *path)
{
    struct cases cases;
    if (read_cases(path, &cases))
        return EXIT_BAD_INPUT;
    double regrets[cases.count];
    puts("features,kind,weight_bits,input_bits,shape,tokens,regret,chosen_us,chosen,best_us,best,"
         "in_step");
    for (int i = 0; i < cases.count; i++)
        regrets[i] = print_case(&cases.all[i]);
    const double typical = median(regrets, cases.count); // sorts them
    complain("%d cases: median %.3f, 95th percentile %.3f, worst %.3f", cases.count, typical,
             regrets[cases.count * 95 / 100], regrets[cases.count - 1]);
    free_cases(&cases);
    return EXIT_OK;
}
