// Reads checkpoints: safetensors files with their quantization settings, and GGUF files.
// Files are mapped, not copied. Names and tensors are borrowed from the checkpoint and valid until
// it is closed. An open checkpoint is immutable, so threads may share it.
#ifndef MIRCUDA_CHECKPOINT_H
#define MIRCUDA_CHECKPOINT_H

#include "config.h"

typedef struct mircuda_checkpoint mircuda_checkpoint;

// `path` is a checkpoint's folder, or one safetensors file, which is then read without settings.
// Or it is a GGUF file, any part of a split one, or a folder with one GGUF model and no
// safetensors. A setting that mircuda does not know gets a warning in the log.
MIRCUDA_API mircuda_status mircuda_checkpoint_open(const char *path,
                                                   mircuda_checkpoint **checkpoint);
MIRCUDA_API void mircuda_checkpoint_close(mircuda_checkpoint *checkpoint);

// The module paths of the quantized layers, sorted. An index out of range gives NULL.
MIRCUDA_API int64_t mircuda_checkpoint_layer_count(const mircuda_checkpoint *checkpoint);
MIRCUDA_API const char *mircuda_checkpoint_layer_name(const mircuda_checkpoint *checkpoint,
                                                      int64_t index);

// Describes and checks the layer, quantized or plain, whose tensors start with `name`.
// Set `matrix->struct_size` first.
MIRCUDA_API mircuda_status mircuda_checkpoint_matrix(const mircuda_checkpoint *checkpoint,
                                                     const char *name,
                                                     struct mircuda_matrix *matrix);

// The module paths of the mixture-of-experts blocks, sorted.
MIRCUDA_API int64_t mircuda_checkpoint_block_count(const mircuda_checkpoint *checkpoint);
MIRCUDA_API const char *mircuda_checkpoint_block_name(const mircuda_checkpoint *checkpoint,
                                                      int64_t index);

// Set `block->struct_size` first.
MIRCUDA_API mircuda_status mircuda_checkpoint_block(const mircuda_checkpoint *checkpoint,
                                                    const char *name, struct mircuda_block *block);

// One routed expert, whether it has tensors of its own or is a slice of stacked ones.
MIRCUDA_API mircuda_status mircuda_checkpoint_expert(const mircuda_checkpoint *checkpoint,
                                                     const char *name, int32_t index,
                                                     struct mircuda_expert *expert);

// The gate's rows in a matrix that has both gate and up.
typedef int32_t mircuda_gate_rows;
enum {
    MIRCUDA_GATE_ROWS_DEFAULT = 0, // by the model_type; such a matrix of an unknown one is refused
    MIRCUDA_GATE_ROWS_FIRST = 1,   // the first half
    MIRCUDA_GATE_ROWS_EVEN = 2,
};

// The routed experts as the tensors alone show them, also where mircuda_checkpoint_block() does not
// know the routing. The caller then knows the activation, and runs them from its own router's ids.
// Counting refuses a tensor among them that is part of no matrix. `gate_rows` is for gate_up_proj:
// the other names of fused matrices have one meaning each.
MIRCUDA_API mircuda_status mircuda_checkpoint_expert_count(const mircuda_checkpoint *checkpoint,
                                                           const char *name, int32_t *count);
MIRCUDA_API mircuda_status mircuda_checkpoint_stored_expert(const mircuda_checkpoint *checkpoint,
                                                            const char *name, int32_t index,
                                                            mircuda_gate_rows gate_rows,
                                                            struct mircuda_expert *expert);

// Reads the block and the shard's experts, and gives them to mircuda_moe_layer_create().
MIRCUDA_API mircuda_status mircuda_checkpoint_moe_layer(
    const mircuda_checkpoint *checkpoint, const char *name, mircuda_device *device,
    const struct mircuda_moe_layer_params *params, mircuda_moe_layer **layer);

// The names of all tensors, sorted, for loading the rest of a model. That includes AWQ's vectors
// such as mlp.act.scales, by which the caller must divide the activation's output.
MIRCUDA_API int64_t mircuda_checkpoint_tensor_count(const mircuda_checkpoint *checkpoint);
MIRCUDA_API const char *mircuda_checkpoint_tensor_name(const mircuda_checkpoint *checkpoint,
                                                       int64_t index);

// Any tensor by its full name. Its data is host memory and need not be aligned.
MIRCUDA_API mircuda_status mircuda_checkpoint_tensor(const mircuda_checkpoint *checkpoint,
                                                     const char *name,
                                                     struct mircuda_tensor *tensor);

// A quantized GGUF tensor comes as U8 [.., bytes of a row], and this gives its format. It is 0 for
// any other tensor, and for a name that is not there.
MIRCUDA_API mircuda_format mircuda_checkpoint_tensor_format(const mircuda_checkpoint *checkpoint,
                                                            const char *name);

// Borrowed from the checkpoint: its config.json or GGUF keys. NULL if it has neither.
MIRCUDA_API const mircuda_config *mircuda_checkpoint_config(const mircuda_checkpoint *checkpoint);

// The model's floating-point type as config.json states it, or MIRCUDA_DTYPE_NONE.
MIRCUDA_API mircuda_dtype mircuda_checkpoint_dtype(const mircuda_checkpoint *checkpoint);

#endif
