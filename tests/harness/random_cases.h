// The seeded choices of the property tests.
#ifndef TEST_RANDOM_CASES_H
#define TEST_RANDOM_CASES_H

#include <sys/param.h>

#include "harness/jobs.h"
#include "reference/gguf.h"

// A number from the environment.
int64_t test_setting(const char *name, int64_t otherwise);

struct rng {
    uint64_t seed, draws;
};

uint64_t draw_bits(struct rng *rng);
int64_t between(struct rng *rng, int64_t least, int64_t most);
bool one_in(struct rng *rng, int chances);

#define PICK(rng, ...)                                                                             \
    ((const int[]){__VA_ARGS__})[between(rng, 0, LENGTH(((const int[]){__VA_ARGS__})) - 1)]

int64_t common_multiple(int64_t a, int64_t b);
mircuda_dtype draw_type(struct rng *rng); // BF16, F16 or F32

// Each of the calls takes its token count from the next stretch of a logarithmic scale.
int64_t draw_tokens(struct rng *rng, int64_t most, int number, int calls);

// Groups that hold the routing's top k. It rounds the experts up to fill them.
void draw_groups(struct rng *rng, struct mircuda_routing *routing);

// A recipe without a shape, and the shapes that it can have.
struct drawn_format {
    struct random_recipe recipe;
    int64_t input_multiple, output_multiple;
};
struct drawn_format draw_format(struct rng *rng, mircuda_format format);

// Formats by number, for taking turns. All of GGUF's types count as one, which draw_format() draws
// from.
enum { FORMAT_TURNS = MIRCUDA_FORMAT_BITSANDBYTES_4BIT + 1 };
mircuda_format format_in_turn(uint64_t turn);

// Every variant of the 4-bit floats, MXFP8, int-quantized and bitsandbytes, and every GGUF type.
// The first DECODER_KINDS have each kind of code and of scale once.
enum { DECODER_KINDS = 9, DECODER_FORMATS = 13 + GGUF_TYPES };
struct drawn_format decoder_format(int index);

// `aligned` keeps 16-bit rows on multiples of 16 bytes.
struct placement draw_placement(struct rng *rng, bool aligned);

#endif
