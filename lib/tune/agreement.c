#include "tune/agreement.h"

#include <math.h>
#include <string.h>

#include "runtime/numbers.h"

static float value_at(const void *data, int type, int64_t index)
{
    if (type == TYPE_F32)
        return ((const float *)data)[index];
    const uint32_t bits = ((const uint16_t *)data)[index];
    union {
        uint32_t bits;
        float value;
    } wide = {type == TYPE_BF16 ? bits << 16 : (bits & 0x8000) << 16 | (bits & 0x7fff) << 13};
    return type == TYPE_BF16 ? wide.value : (bits & 0x7c00) == 0x7c00 ? NAN : wide.value * 0x1p112F;
}

// Twice the relative L2 error that either result may have against exact arithmetic. An activation
// multiplies two such results, and rounding what lies between up and down to 8 bits magnifies them.
static double tolerance(const struct mc_workload *work, const struct mc_problem *problem)
{
    if (work->moe)
        return work->moe->gemms.grouped[MC_DOWN].problem.quantization.type ? 4e-2 : 2e-2;
    const double bound = work->input_type == TYPE_BF16  ? 4e-3
                         : work->input_type == TYPE_F16 ? 6e-4
                                                        : 1e-5;
    return (problem->activation || problem->gating ? 4 : 2) * bound;
}

bool mc_outputs_agree(const struct mc_workload *work, const struct mc_problem *problem,
                      const void *expected, const void *got)
{
    if (!memcmp(expected, got, mc_workload_output_bytes(work)))
        return true;
    if (problem->invariant)
        return false;
    double squares = 0, squared_errors = 0, peak = 0, peak_error = 0;
    for (int64_t i = 0; i < work->tokens * work->outputs; i++) {
        const double value = value_at(expected, work->output_type, i);
        const double error = value_at(got, work->output_type, i) - value;
        if (!isfinite(value)) // the random input overflowed
            continue;
        squares += value * value;
        squared_errors += error * error;
        peak = MAX(peak, fabs(value));
        peak_error = MAX(peak_error, fabs(error));
    }
    // The first alone would miss a few wrong elements.
    const double limit = tolerance(work, problem);
    return squares > 0 && squared_errors <= limit * limit * squares &&
           peak_error <= 2 * limit * peak;
}
