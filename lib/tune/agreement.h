// Whether two plans gave the same result, but for the order and rounding of their sums.
#ifndef MC_TUNE_AGREEMENT_H
#define MC_TUNE_AGREEMENT_H

#include "tune/workload.h"

// Both are outputs of mc_workload_run(). `problem` is that of the product whose plans differ.
bool mc_outputs_agree(const struct mc_workload *work, const struct mc_problem *problem,
                      const void *expected, const void *got);

#endif
