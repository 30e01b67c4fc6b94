// Writes safetensors files. A file appears whole or not at all, and a failure leaves an earlier
// one as it was. Each function returns the exit status, having printed the cause of a failure.
#ifndef COMMAND_SAVE_H
#define COMMAND_SAVE_H

#include <limits.h>

#include "mircuda/matrix.h"

// The tensors are in host memory, and their names need no escaping in JSON.
int save_tensors(const char *path, const struct mircuda_tensor *tensors, int count);

// config.json and model.safetensors of an F16 model with this one AWQ matrix, named "layer".
int save_awq_checkpoint(const char *folder, const struct mircuda_matrix *matrix);

// The same with several, of equal settings: "layer", "layer1" and so on.
int save_awq_layers(const char *folder, const struct mircuda_matrix *matrices, int count);

// A new folder under $TMPDIR, and its removal with all that it holds.
int make_temporary_folder(char path[PATH_MAX]);
void remove_folder(const char *path);

#endif
