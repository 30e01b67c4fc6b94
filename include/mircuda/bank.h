// A bank: the packed weights of many experts, all with one layout.
#ifndef MIRCUDA_BANK_H
#define MIRCUDA_BANK_H

#include "weights.h"

typedef struct mircuda_bank mircuda_bank;

// Widens `layout` so that it also holds weights of layout `other`, which must agree in shape, bits
// and types. Experts need this where they differ in group_index or in having a bias. A refusal
// gives the names of the codes that disagree.
MIRCUDA_API mircuda_status mircuda_layout_merge(mircuda_layout *layout,
                                                const mircuda_layout *other);

struct mircuda_bank_params {
    uint32_t struct_size;
    const mircuda_layout *layout; // of one expert: a gated pair or one matrix. Not kept.

    // The bank holds this range of the layer's experts. Other ids are skipped.
    int32_t first_expert, experts;

    // As in mircuda_weights_params. The size is `experts` times mircuda_layout_bytes().
    void *memory;
    size_t memory_bytes;
    void *stream;
};
#define mircuda_bank_params(...) MIRCUDA_PARAMS(mircuda_bank_params, __VA_ARGS__)

// An operation refuses the bank until all of its experts have been filled.
MIRCUDA_API mircuda_status mircuda_bank_create(mircuda_device *device,
                                               const struct mircuda_bank_params *params,
                                               mircuda_bank **bank);

// Packs, or packs again, the expert with this id in the whole layer, and waits for it. All experts
// take the same column range. No call that uses the bank may be in flight.
MIRCUDA_API mircuda_status mircuda_bank_fill(mircuda_bank *bank, int32_t expert,
                                             const struct mircuda_weights_params *params);

MIRCUDA_API void mircuda_bank_destroy(mircuda_bank *bank);
MIRCUDA_API const mircuda_layout *mircuda_bank_layout(const mircuda_bank *bank);

#endif
