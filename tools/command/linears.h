// The different linear layers of a checkpoint.
#ifndef COMMAND_LINEARS_H
#define COMMAND_LINEARS_H

#include "mircuda/mircuda.h"

// What lies around a layer in a transformer's block, and so what may be fused into it.
enum layer_role { ROLE_ALONE, ROLE_QKV, ROLE_GATE_UP, ROLE_RESIDUAL };

struct model_linear {
    enum layer_role role;
    char name[1024]; // of its matrices, in the first block that has it
    struct mircuda_matrix matrices[MIRCUDA_MAX_JOINED];
    int matrix_count;
    mircuda_layout *layout;
};

struct model_linears {
    struct model_linear *all; // each differs from the others in its role or layout
    int64_t count;
};

// Each quantized layer alone or, if `joined`, as a loader of whole models has them: q, k and v
// together, and gate and up as a pair. Free the list even after
// a failure.
mircuda_status list_linears(const mircuda_checkpoint *checkpoint, bool joined,
                            struct model_linears *linears);
void free_linears(struct model_linears *linears);

struct mircuda_weights_params source_of_linear(const struct model_linear *linear);

#endif
