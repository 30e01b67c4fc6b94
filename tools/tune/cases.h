// A survey: for each product and token count, the time of every plan that had a chance.
#ifndef TUNE_CASES_H
#define TUNE_CASES_H

#include <stdio.h>

#include "gemm/cost.h"
#include "tune/candidates.h"

struct timed_plan {
    struct mc_plan plan;
    double plain_us, chained_us; // 0 if it was not timed
    double us, predicted_us;     // the first is their blend, or else the margin over the best
};

// Experts are timed within their layer, and a product `in_step` within its block of a model.
struct timed_case {
    struct mc_hardware hardware;
    struct mc_problem problem;
    int tokens, in_step;
    struct timed_plan *plans; // all that the planner offers
    int count;
    double best_us;
};

struct cases {
    struct timed_case *all;
    int count;
};

// The case that is like `wanted`, which is added with untimed plans if there is none.
struct timed_case *find_case(struct cases *cases, struct timed_case wanted);

// As CSV, a case to a row. Reading starts from no cases, and returns the exit status.
int read_cases(const char *path, struct cases *cases);
void write_cases(FILE *file, const struct cases *cases);
void free_cases(struct cases *cases);

void predict_case(const struct timed_case *timed, const struct mc_rates *table);

// How much longer the library's choices take than the best plans. `report`, if given, gets each.
struct regret {
    double median, percentile_95, worst;
};
struct regret measure_regret(const struct cases *cases, FILE *report);

// The subcommands. Each returns the exit status.
int survey_plans(const char *path, int multiprocessors, int argc, char **argv); // 0 for all
int fit_rates(const struct cases *cases);

#endif
