// A survey's timings, by what was multiplied.
#ifndef TUNE_CASES_H
#define TUNE_CASES_H

#include "gemm/search.h"
#include "tune/samples.h"

struct timed_plan {
    struct sample sample;
    struct mc_plan plan;
    double us, predicted_us;
};

struct timed_case {
    struct timed_plan *plans;
    int count;
    double best_us;
};

struct cases {
    struct timed_plan *plans;
    struct timed_case *all;
    int count;
};

// Keeps the plans that were timed in every mode and are still offered. Returns the exit status.
int read_cases(const char *path, struct cases *cases);
void free_cases(struct cases *cases);

// Renews the predictions for one family, or for all with MC_FAMILIES. False if it has no plan here.
bool predict_case(const struct timed_case *timed, const struct mc_rates *rates,
                  enum mc_family family);

#endif
