// The arguments that all benchmarks share. The parsers return EXIT_OK or a usage error.
#ifndef BENCH_TEXT_H
#define BENCH_TEXT_H

#include "bench/bench.h"

enum { MOST_SHAPES = 64, MOST_COUNTS = 1024 };

// Lists with commas between their items. A shape has as many numbers as its `form`, such as "KxN".
int count_axes(const char *form);
int parse_shapes(const char *text, const char *form, int64_t *numbers, int *count);
int parse_tokens(const char *text, int64_t *tokens, int *count);

// From --context and --capacity, each NULL if not given.
struct bench_contexts {
    int64_t positions[MOST_COUNTS], capacity; // that the page table has room for, or 0
    int count;
};
int parse_contexts(const char *positions, const char *capacity, struct bench_contexts *contexts);

int check_sequences(int64_t sequences, mircuda_dtype dtype); // that attention takes them
int check_first_pass(const char *option, int bits);

// From --format, --bits and --group, each NULL if not given, for activations of `dtype`.
int parse_recipe(const char *format, const char *bits, const char *group, bool act_order,
                 mircuda_dtype dtype, struct random_recipe *recipe);

int parse_activations(const char *text, mircuda_activations *activations);

#endif
