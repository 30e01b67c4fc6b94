#include "tune/cases.h"

#include <errno.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "command/command.h"
#include "reference/elements.h"
#include "runtime/numbers.h"

// Calls are chained by default, but gain from it only behind some kernels.
static const double chained_weight = 2.0 / 3;

// What a good plan takes alone, beyond reading its weights.
static const double launch_us = 2.5;

// clang-format off
#define EACH_COLUMN(X) \
    X(problem., kind) X(problem., k_tiles) X(problem., rows) X(, tokens) X(, in_step) \
    X(problem.format., code_type) X(problem.format., group) X(problem.format., scale_type) \
    X(problem.format., zero_bits) X(problem.format., offset_type) X(problem.format., shared_scales) \
    X(problem.format., super_type) X(problem.format., fixed_zero) X(problem., quantization.by_token) \
    X(problem., input_type) X(problem., quantization.type) X(problem., output_type) \
    X(problem., norm) X(problem., residual) X(problem., gating) X(problem., gather) \
    X(problem., precise) X(problem., unsorted_input) X(problem.selection., slots) \
    X(problem., experts) X(problem., hit_rate) X(problem., features) \
    X(hardware., multiprocessors) X(hardware., block_bytes) X(hardware., multiprocessor_bytes) \
    X(hardware., bytes_per_us) X(hardware., clusters[1]) X(hardware., clusters[2]) \
    X(hardware., clusters[3]) X(hardware., clusters[4]) X(hardware., clusters[5]) \
    X(hardware., clusters[6]) X(hardware., clusters[7]) X(hardware., clusters[8])
// clang-format on

// The last column has a word for each timed plan: its name=plain_us/chained_us.
#define NAME_COLUMN(owner, name) #name ","
static const char header[] = EACH_COLUMN(NAME_COLUMN) "plans\n";

static void *grown(void *array, int count, size_t bytes)
{
    void *larger = realloc(array, (count + 1) * bytes);
    if (!larger)
        exit(input_error("out of memory"));
    return larger;
}

static void add_plan(void *context, const struct mc_plan *plan)
{
    struct timed_case *timed = context;
    timed->plans = grown(timed->plans, timed->count, sizeof *timed->plans);
    timed->plans[timed->count++] = (struct timed_plan){*plan};
}

static struct mc_plan_query query_of(const struct timed_case *timed)
{
    return (struct mc_plan_query){&timed->hardware, timed->problem, timed->tokens};
}

struct timed_case *find_case(struct cases *cases, struct timed_case wanted)
{
#define AND_EQUAL(owner, name) &&(float)timed->owner name == (float)wanted.owner name
    for (struct timed_case *timed = cases->all; timed < cases->all + cases->count; timed++)
        if (true EACH_COLUMN(AND_EQUAL))
            return timed;
    wanted.problem.selection.experts = wanted.problem.experts; // as when chained
    const struct mc_plan_query query = query_of(&wanted);
    mc_for_each_plan(&query, add_plan, &wanted);
    cases->all = grown(cases->all, cases->count, sizeof *cases->all);
    cases->all[cases->count] = wanted;
    return &cases->all[cases->count++];
}

static void blend(struct timed_case *timed)
{
    timed->best_us = INFINITY;
    for (struct timed_plan *plan = timed->plans; plan < timed->plans + timed->count; plan++) {
        plan->us = plan->plain_us
                       ? chained_weight * plan->chained_us + (1 - chained_weight) * plan->plain_us
                       : INFINITY;
        timed->best_us = fmin(timed->best_us, plan->us);
    }
    // A step shows only how its plans differ. So the best is taken to need what a good one does
    // alone.
    const struct mc_problem *problem = &timed->problem;
    const int matrices = problem->kind == MC_DENSE ? 1 : timed->tokens * problem->selection.slots;
    const double bytes = (double)matrices * problem->rows / TILE_ROWS * problem->k_tiles *
                         record_bytes(problem->format);
    const double rest_us =
        timed->in_step ? timed->best_us - bytes / timed->hardware.bytes_per_us - launch_us : 0;
    timed->best_us -= rest_us;
    for (struct timed_plan *plan = timed->plans; plan < timed->plans + timed->count; plan++)
        plan->us = plan->plain_us ? plan->us - rest_us : MC_LIKELY_MARGIN * timed->best_us;
}

static bool read_row(char *at, struct cases *cases)
{
    struct timed_case wanted = {0};
#define READ_COLUMN(owner, name)                                                                   \
    wanted.owner name = (__typeof__(wanted.owner name))strtod(at, &at);                            \
    if (*at++ != ',')                                                                              \
        return false;
    EACH_COLUMN(READ_COLUMN)
    struct timed_case *timed = find_case(cases, wanted);
    for (struct timed_plan *plan = timed->plans; plan < timed->plans + timed->count; plan++) {
        char key[sizeof(struct mc_plan_name) + 2];
        snprintf(key, sizeof key, " %s=", mc_plan_name(&plan->plan).text);
        char *word = strstr(at, key);
        if (!word)
            continue;
        plan->plain_us = strtod(word + strlen(key), &word);
        plan->chained_us = strtod(word + (*word == '/'), NULL);
    }
    blend(timed);
    return isfinite(timed->best_us);
}

int read_cases(const char *path, struct cases *cases)
{
    *cases = (struct cases){0};
    FILE *file = fopen(path, "r");
    if (!file)
        return input_error("cannot open %s: %s", path, strerror(errno));
    char *line = NULL;
    size_t room = 0;
    int number = 1;
    bool valid = getline(&line, &room, file) > 0 && !strcmp(line, header);
    for (; valid && getline(&line, &room, file) > 0; number++)
        valid = read_row(line, cases);
    free(line);
    fclose(file);
    return valid ? EXIT_OK
                 : input_error("%s: line %d is not a survey's, or times no plan on offer", path,
                               number);
}

void write_cases(FILE *file, const struct cases *cases)
{
    fputs(header, file);
    for (const struct timed_case *timed = cases->all; timed < cases->all + cases->count; timed++) {
#define WRITE_COLUMN(owner, name) fprintf(file, "%.9g,", (double)(float)timed->owner name);
        EACH_COLUMN(WRITE_COLUMN)
        for (const struct timed_plan *plan = timed->plans; plan < timed->plans + timed->count;
             plan++)
            if (plan->plain_us && plan->chained_us)
                fprintf(file, " %s=%.4g/%.4g", mc_plan_name(&plan->plan).text, plan->plain_us,
                        plan->chained_us);
        fputc('\n', file);
    }
}

void free_cases(struct cases *cases)
{
    for (int i = 0; i < cases->count; i++)
        free(cases->all[i].plans);
    free(cases->all);
}

void predict_case(const struct timed_case *timed, const struct mc_rates *table)
{
    const struct mc_plan_query query = query_of(timed);
    for (struct timed_plan *plan = timed->plans; plan < timed->plans + timed->count; plan++)
        plan->predicted_us = mc_plan_cost(table, &query, &plan->plan);
}

struct regret measure_regret(const struct cases *cases, FILE *report)
{
    static const char *const kinds[] = {"dense", "grouped", "direct up", "direct down"};
    double *regrets = allocate(cases->count + 1, sizeof *regrets);
    if (report)
        fputs("features,multiprocessors,kind,weight_bits,shape,tokens,in_step,regret,chosen,best\n",
              report);
    for (int i = 0; i < cases->count; i++) {
        const struct timed_case *timed = &cases->all[i];
        const struct mc_problem *problem = &timed->problem;
        predict_case(timed, mc_cost_table());
        const struct timed_plan *chosen = timed->plans, *best = chosen;
        for (const struct timed_plan *plan = chosen; plan < timed->plans + timed->count; plan++) {
            chosen = plan->predicted_us < chosen->predicted_us ? plan : chosen;
            best = plan->us < best->us ? plan : best;
        }
        regrets[i] = chosen->us / best->us;
        if (report)
            fprintf(report, "%d,%d,%s,%d,%dx%d,%d,%d,%.3f,%s,%s\n", problem->features,
                    timed->hardware.multiprocessors, kinds[problem->kind],
                    type_bits(problem->format.code_type), problem->k_tiles * RECORD_COLUMNS,
                    problem->rows, timed->tokens, timed->in_step, regrets[i],
                    mc_plan_name(&chosen->plan).text, mc_plan_name(&best->plan).text);
    }
    const double middle = median(regrets, cases->count); // sorts them
    const struct regret regret = {middle, regrets[cases->count * 95 / 100],
                                  regrets[MAX(cases->count - 1, 0)]};
    free(regrets);
    return regret;
}
