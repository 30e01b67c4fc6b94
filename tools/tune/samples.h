// Timings of plans, as lines of numbers.
#ifndef TUNE_SAMPLES_H
#define TUNE_SAMPLES_H

#include <stdio.h>

#include "gemm/plan.h"

// UNTRIGGERED is a chained step whose attention does not trigger.
enum sample_mode { SAMPLE_PLAIN, SAMPLE_CHAINED, SAMPLE_UNTRIGGERED, SAMPLE_MODES };

struct sample {
    struct mc_hardware hardware;
    struct mc_problem problem;
    int tokens;
    struct mc_launch_config config;
    enum sample_mode mode;
    int in_step; // of a model
    double us;   // of the product's whole MoE layer, or in a step of its whole block
};

void write_sample(FILE *file, const struct sample *sample);
bool read_sample(FILE *file, struct sample *sample); // false at the end, or at a bad line

// Orders by what was multiplied, whatever the mode; the second then also by the choice.
int compare_cases(const struct sample *a, const struct sample *b);
int compare_choices(const struct sample *a, const struct sample *b);

// The subcommands. Each returns the exit status.
int survey_plans(const char *path, int argc, char **argv);
int report_regret(const char *path);
int fit_rates(const char *path);

#endif
