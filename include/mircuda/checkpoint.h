// Reads Hugging Face checkpoints: safetensors files and their quantization settings.
// Files are mapped, not copied. Names and tensors are borrowed from the checkpoint and valid until
// it is closed. An open checkpoint is immutable, so threads may share it.
#ifndef MIRCUDA_CHECKPOINT_H
#define MIRCUDA_CHECKPOINT_H

#include "matrix.h"

typedef struct mircuda_checkpoint mircuda_checkpoint;

// `path` is a checkpoint's folder, or one safetensors file, which is then read without settings.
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

// Any tensor by its full name. Its data is host memory and need not be aligned.
MIRCUDA_API mircuda_status mircuda_checkpoint_tensor(const mircuda_checkpoint *checkpoint,
                                                     const char *name,
                                                     struct mircuda_tensor *tensor);

// The model's floating-point type as config.json states it, or MIRCUDA_DTYPE_NONE.
MIRCUDA_API mircuda_dtype mircuda_checkpoint_dtype(const mircuda_checkpoint *checkpoint);

#endif
