#include "tune/cases.h"

#include <errno.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "command/command.h"
#include "reference/elements.h"

// Calls are chained by default, but gain from it only behind some kernels.
static const double chained_weight = 2.0 / 3;

// What a good plan takes alone, beyond reading its weights.
static const double launch_us = 2.5;

static int by_choice(const void *a, const void *b)
{
    return compare_choices(a, b);
}

static struct timed_plan *read_plans(FILE *file, int *count)
{
    struct sample sample;
    for (*count = 0; read_sample(file, &sample);)
        ++*count;
    struct timed_plan *plans = allocate(*count + 1, sizeof *plans);
    rewind(file);
    for (int i = 0; i < *count; i++)
        read_sample(file, &plans[i].sample);
    qsort(plans, *count, sizeof *plans, by_choice);
    return plans;
}

static void take_if_same(void *context, const struct mc_plan *plan)
{
    struct timed_plan *timed = context;
    struct sample offered = timed->sample;
    offered.config = plan->config;
    if (!compare_choices(&offered, &timed->sample))
        timed->plan = *plan;
}

// Joins the timings of one plan, which start at `plans`, and returns how many there were.
static int join_modes(const struct timed_plan *plans, int count, struct timed_plan *joined)
{
    double least[SAMPLE_MODES] = {INFINITY, INFINITY, INFINITY};
    int used = 0;
    for (; used < count && !compare_choices(&plans[used].sample, &plans->sample); used++) {
        const struct sample *sample = &plans[used].sample;
        least[sample->mode] = fmin(least[sample->mode], sample->us);
    }
    const struct sample first = plans->sample;
    const double chained = first.in_step ? (least[SAMPLE_CHAINED] + least[SAMPLE_UNTRIGGERED]) / 2
                                         : least[SAMPLE_CHAINED];
    *joined = (struct timed_plan){first, .us = chained_weight * chained +
                                               (1 - chained_weight) * least[SAMPLE_PLAIN]};
    mc_for_each_plan(&first.hardware, &first.problem, first.tokens, take_if_same, joined);
    return used;
}

// A step shows only how its plans differ. So the best is taken to need what a good one does alone.
static void take_out_of_step(struct timed_case *timed)
{
    const struct sample *sample = &timed->plans->sample;
    const struct mc_problem *problem = &sample->problem;
    const int matrices = problem->kind == MC_DENSE ? 1 : sample->tokens * problem->selection.slots;
    const double bytes = (double)matrices * problem->rows / TILE_ROWS * problem->k_tiles *
                         record_bytes(problem->format);
    const double rest = timed->best_us - (bytes / sample->hardware.bytes_per_us + launch_us);
    for (int i = 0; i < timed->count; i++)
        timed->plans[i].us -= rest;
    timed->best_us -= rest;
}

int read_cases(const char *path, struct cases *cases)
{
    FILE *file = fopen(path, "r");
    if (!file)
        return input_error("cannot open %s: %s", path, strerror(errno));
    int count;
    struct timed_plan *plans = read_plans(file, &count), *kept = plans;
    fclose(file);
    *cases = (struct cases){plans, allocate(count + 1, sizeof *cases->all)};
    struct timed_case *last = NULL;
    for (int i = 0; i < count;) {
        i += join_modes(plans + i, count - i, kept);
        if (isinf(kept->us) || !kept->plan.shared_bytes)
            continue;
        if (!last || compare_cases(&last->plans->sample, &kept->sample))
            *(last = &cases->all[cases->count++]) = (struct timed_case){kept, .best_us = INFINITY};
        last->count++;
        last->best_us = fmin(last->best_us, kept++->us);
    }
    for (int i = 0; i < cases->count; i++)
        if (cases->all[i].plans->sample.in_step)
            take_out_of_step(&cases->all[i]);
    if (cases->count)
        return EXIT_OK;
    free_cases(cases);
    return input_error("%s holds no timings of a survey", path);
}

void free_cases(struct cases *cases)
{
    free(cases->plans);
    free(cases->all);
}

bool predict_case(const struct timed_case *timed, const struct mc_rates *rates,
                  enum mc_family family)
{
    bool renewed = false;
    for (struct timed_plan *plan = timed->plans; plan < timed->plans + timed->count; plan++) {
        const struct sample *sample = &plan->sample;
        if (family != MC_FAMILIES &&
            family != mc_family_of(&sample->problem, &sample->config.kernel_config, sample->tokens))
            continue;
        plan->predicted_us =
            mc_plan_cost(rates, &sample->hardware, &sample->problem, sample->tokens, &plan->plan);
        renewed = true;
    }
    return renewed;
}
