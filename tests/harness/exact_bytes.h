// The kinds of weight that become 8-bit operands, and weights and tokens that 8-bit operands of a
// type hold exactly. With FP8, their sums over some thousand inputs fit in the 14 bits that tensor
// cores keep.
#ifndef TEST_EXACT_BYTES_H
#define TEST_EXACT_BYTES_H

#include "verify/trial.h"

enum byte_kind {
    INT4,
    INT4_ZEROS,
    INT8_GROUPS,
    INT8_ROWS,
    FP8_ROWS,
    FP8_BLOCKS,
    MXFP8,
    MXFP4,
    NVFP4,
    Q4_0,
    Q8_0,
    BYTE_KINDS
};
extern const struct byte_weights {
    struct random_recipe recipe; // without a shape
    bool fp8_holds_it;           // so that only the activations are rounded
} byte_weights[BYTE_KINDS];

// The relative L2 error of random weights of that kind on random tokens.
struct error_range {
    double least, most;
};
struct error_range expected_error(enum byte_kind kind, mircuda_activations type);

// Rewrites the codes and scales of a random matrix, of which `count` inputs from `first` on will be
// packed. It is of one of those kinds.
void make_weights_exact(struct mircuda_matrix *matrix, mircuda_activations type, int64_t first,
                        int64_t count, uint64_t seed);

// Rewrites the mirror with values of about `size`, a power of two. If there is a `norm_weight`,
// that is rewritten too, and its products with the tokens are what is exact.
void make_tokens_exact(struct guarded *tokens, mircuda_activations type, double size,
                       struct guarded *norm_weight);

#endif
