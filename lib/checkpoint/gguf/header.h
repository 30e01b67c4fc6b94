// The header of one GGUF file, which is untrusted: its keys, and its list of tensors.
#ifndef MC_GGUF_HEADER_H
#define MC_GGUF_HEADER_H

#include "checkpoint/json_fields.h"
#include "checkpoint/tensors.h"

struct mc_gguf_header {
    const struct mc_file *file;
    uint64_t keys, tensors;
    size_t list_start, bytes; // of the tensors' list, and of the whole header
    size_t name_bytes;        // of all tensors, with terminators
    uint64_t alignment;
    uint64_t part, parts, all_tensors; // of a split file; otherwise `parts` is 0 or 1
};

// Walks the header and checks every limit, without allocating. The other two need its result.
mircuda_status mc_gguf_measure(const struct mc_file *file, struct mc_gguf_header *header);

// Adds each key to the object `keys`, under its whole name.
mircuda_status mc_gguf_read_keys(const struct mc_gguf_header *header, json_object *keys);

// Appends to the table, which has room. `file` is the header's place among its files.
mircuda_status mc_gguf_read_tensors(const struct mc_gguf_header *header, size_t file,
                                    struct mc_tensors *tensors);

#endif
