// How experts are named and stored. The tensors show that, whatever the model's family.
#ifndef MC_EXPERTS_H
#define MC_EXPERTS_H

#include "checkpoint/layer.h"
#include "mircuda/checkpoint.h"

// The routed experts of a block, or its shared one.
struct mc_experts {
    const struct mc_module *block;
    const char *holder;           // the module below the block that has them; NULL for the block
    bool numbered;                // each has tensors of its own, and no slice of a stack
    int32_t count;                // 0 for a shared expert
    const char *gate, *up, *down; // a fused matrix is both gate and up
    bool gated;
    mircuda_gate_rows gate_rows; // DEFAULT where the names leave that open
};

// Where the block's path ends in the name of a routed expert's tensor; NULL for any other.
const char *mc_block_path_end(const struct mircuda_tensor *tensor);

// False if the module is no block. The count is left to the caller, or to mc_experts_count().
bool mc_experts_find(const struct mc_module *block, struct mc_experts *experts);
struct mc_experts mc_experts_shared(const struct mc_module *block, const char *holder);
mircuda_status mc_experts_count(struct mc_experts *experts);

// Both take what follows the block's path in a name. The first is true for all that is stored among
// the experts, and the second for the tensors of their matrices.
bool mc_experts_enclose(const struct mc_experts *experts, const char *name);
bool mc_experts_use(const struct mc_experts *experts, const char *name);

// The module that has the matrices of this expert, with a dot at its end unless it is the block.
struct mc_name mc_expert_prefix(const struct mc_experts *experts, long index);

mircuda_status mc_experts_read(const struct mc_experts *experts, int32_t index,
                               struct mircuda_expert *expert);

#endif
