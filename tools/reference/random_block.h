// Random mixture-of-experts blocks.
#ifndef REFERENCE_RANDOM_BLOCK_H
#define REFERENCE_RANDOM_BLOCK_H

#include "reference/moe.h"
#include "reference/random.h"

struct random_block_recipe {
    int64_t hidden, width;
    struct mircuda_routing routing; // without struct_size; its types call for their vectors
    mircuda_activation activation;

    // Without shapes and seeds. Each expert has column orders of its own. Where a format is 0,
    // `gate` and `down` are as `up`, `shared` as those three, and the router plain BF16.
    struct random_recipe up, gate, down, shared, router;

    int64_t shared_width;     // 0 for no shared expert
    bool shared_gate;         // a row like the router's
    mircuda_dtype norm_dtype; // of the router's norm weight; none for no norm
    bool input_norm, weight_on_input;
    bool mixed;       // every third expert, the first among them, has no bias and no group_index
    int32_t distinct; // later experts have the tensors of these first few, in turn; 0 for all
    uint64_t seed;
};

// A whole layer in host memory, whose scores and outputs are of about unit scale.
struct reference_block random_block(const struct random_block_recipe *recipe);
void random_block_free(struct reference_block *block);

// A choice bias of this size counts about as much as the shares that it is added to.
double random_choice_bias_size(const struct mircuda_routing *routing);

// The number of experts before the first that repeats the tensors of expert 0.
int32_t random_block_distinct(const struct reference_block *block);

#endif
