// The tensors of a checkpoint's files, in one table sorted by name.
#ifndef MC_TENSORS_H
#define MC_TENSORS_H

#include "checkpoint/file.h"
#include "mircuda/matrix.h"

enum { MC_MAX_NAME_BYTES = 1024 };

struct mc_name {
    char chars[MC_MAX_NAME_BYTES + 2]; // so a name that was cut to fit is longer than any tensor's
};
MC_PRINTF(1) struct mc_name mc_name(const char *format, ...);

// What follows `module` and a dot in `name`, or NULL. Either may be NULL.
const char *mc_below(const char *name, const char *module);

struct mc_entry {
    struct mircuda_tensor tensor;
    char dtype[16]; // as the file spells it, which mircuda may not know
    size_t file;
    mircuda_format format; // of a quantized tensor of a GGUF file, which is then rows of bytes
};

struct mc_tensors {
    struct mc_file *files;
    char **names; // for each file, the names of its tensors end to end
    size_t file_count;
    struct mc_entry *entries;
    size_t count;
};

// The limits on all of a checkpoint's files together.
mircuda_status mc_check_totals(size_t tensors, size_t header_bytes);

// What the tensor's type and shape take, which is under 2^63.
mircuda_status mc_tensor_size(const struct mircuda_tensor *tensor, size_t *bytes);

mircuda_status mc_tensors_add_files(struct mc_tensors *tensors, size_t count); // once, unmapped
void mc_tensors_sort(struct mc_tensors *tensors);
void mc_tensors_free(struct mc_tensors *tensors);

// NULL if there is no such tensor.
const struct mc_entry *mc_tensors_find(const struct mc_tensors *tensors, const char *name);

// Walks the tensors whose names start with `prefix`. NULL begins the walk, and ends it.
const struct mc_entry *mc_tensors_next(const struct mc_tensors *tensors, const char *prefix,
                                       const struct mc_entry *previous);

// Refuses a tensor whose type mircuda has no name for.
mircuda_status mc_entry_tensor(const struct mc_entry *entry, struct mircuda_tensor *tensor);

#endif
