// What `mircuda bench` needs of an operation to time it at each shape and token count. What returns
// an int returns the exit status, having printed the cause of a failure.
#ifndef BENCH_OPERATION_H
#define BENCH_OPERATION_H

#include "bench/bench_layers.h"
#include "bench/bench_text.h"
#include "command/command.h"

enum { MOST_AXES = 4 };

struct bench_request {
    int64_t shapes[MOST_SHAPES * MOST_AXES], tokens[MOST_COUNTS], max_tokens, top_k, new_tokens,
        window;
    struct bench_contexts contexts;
    int shape_count, token_count;
    struct random_recipe recipe;
    mircuda_dtype dtype;
    mircuda_activations activations;
    double share;
    const char *gated, *norm, *residual, *invariant, *with_router, *skewed, *ragged,
        *csv; // or NULL
};

// One shape, and the token count, context and mode that it is being timed in.
struct bench {
    const struct bench_request *request;
    const struct bench_gpu *gpu;
    const int64_t *shape;
    int64_t tokens, context;
    enum bench_mode mode;
    struct bench_result result; // starts as zeros
};

// Its state is a struct of `bytes` that starts with a struct bench, and is otherwise zero at first.
struct bench_operation {
    size_t bytes;
    mircuda_status (*open)(void *state);
    int (*measure)(void *state);                  // checks, times and fills in the result
    void (*close)(void *state);                   // after a failure too
    int (*adjust)(struct bench_request *request); // optional: refuses what it cannot time
};
extern const struct bench_operation linear_bench, head_bench, moe_bench, router_bench,
    attention_bench;

// A wrong result is bad input.
int bench_accept(struct bench *bench, struct trial_verdict verdict);

// Times `enqueue`, which gets the state, in each mode. `linears` and `moes` are optional, by mode.
int bench_time_modes(struct bench *bench, mircuda_status (*enqueue)(void *state, int call),
                     int copies, mircuda_linear *const *linears, const mircuda_moe *const *moes);

#endif
