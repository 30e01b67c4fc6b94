// The arguments and the table that all benchmarks share. What returns an int returns the exit
// status, having printed the cause of a failure.
#ifndef BENCH_TEXT_H
#define BENCH_TEXT_H

#include "bench/bench.h"

enum { MOST_SHAPES = 64, MOST_COUNTS = 1024 };

// Lists with commas between their items. A shape has as many numbers as its `form`, such as "KxN".
int parse_shapes(const char *text, const char *form, int64_t *numbers, int *count);
int parse_tokens(const char *text, int64_t *tokens, int *count);

// From --format, --bits and --group, each NULL if not given, for activations of `dtype`.
int parse_recipe(const char *format, const char *bits, const char *group, bool act_order,
                 mircuda_dtype dtype, struct random_recipe *recipe);

void bench_print_header(bool csv, const struct bench_gpu *gpu);

// A result that failed its check gets no row, and is bad input.
int bench_print_row(bool csv, const char *operation, const char *shape, int64_t tokens,
                    const struct bench_result *result);

#endif
