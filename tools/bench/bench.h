// Timing by the method of docs/performance.md.
#ifndef BENCH_H
#define BENCH_H

#include "mircuda/checkpoint.h"
#include "verify/trial.h"

struct bench_result {
    double plain_us, chained_us, floor_us;
    double error;      // relative L2
    double recomputed; // by the head: rows for a token
};

int command_bench(int argc, char **argv);
int bench_model_command(int argc, char **argv);

// GPU 0, opened once with dependent launch and once without.
enum bench_mode { PLAIN, CHAINED, BENCH_MODES };
struct bench_gpu {
    mircuda_device *devices[BENCH_MODES];
    void *stream;
};
mircuda_status bench_gpu_open(struct bench_gpu *gpu); // close it after a failure too
void bench_gpu_close(struct bench_gpu *gpu);

// As a checkpoint stores them.
double bench_source_bytes(const struct mircuda_weights_params *source);
double bench_expert_bytes(const struct mircuda_expert *expert);

// The least time in which the card can move the bytes and do the 16-bit operations.
double bench_floor_us(const struct bench_gpu *gpu, double bytes, double operations);
double bench_linear_floor_us(const struct bench_gpu *gpu, const struct trial *trial,
                             int64_t tokens);

// An operation on two 8-bit operands counts as this much of a 16-bit one.
#define BENCH_FP8_OPERATION (850.0 / 1550)

static inline double bench_operation_cost(struct trial_rounding rounding)
{
    return rounding.activations > MIRCUDA_ACTIVATIONS_16_BITS ? BENCH_FP8_OPERATION : 1;
}

enum { BENCH_LINEARS = 4 };

struct bench_work {
    mircuda_status (*enqueue)(void *user, int call); // on the GPU's stream
    void *user;
    int copies; // that the calls rotate through
    double floor_us;

    // What the calls run, where that has plans to choose from.
    const mircuda_linear *linears[BENCH_LINEARS];
    const mircuda_moe *moe;
    int64_t tokens;

    int blocks; // of a model's step, of which a graph has only one
};

enum { BENCH_REPLAYS = 7 };

// Captures calls back to back in one graph, for `least_us` or longer, and gives the median replay
// over their number.
mircuda_status bench_replay(const struct bench_gpu *gpu, const struct bench_work *work,
                            double least_us, int replays, double *us);

// The command and the survey of plans each have their own of these three. The last gives the figure
// to report.
mircuda_status bench_open_stream(struct bench_gpu *gpu);
void bench_close_stream(struct bench_gpu *gpu);
mircuda_status bench_time(const struct bench_gpu *gpu, const struct bench_work *work, double *us);

// Checks and times a matrix in host memory. Returns the exit status.
int bench_linear_once(const struct mircuda_matrix *matrix, mircuda_dtype dtype, int64_t tokens,
                      struct bench_result *result);

#endif
