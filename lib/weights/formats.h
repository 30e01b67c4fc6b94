// What each checkpoint format's tensors must be, and where they keep each number.
#ifndef MC_FORMATS_H
#define MC_FORMATS_H

#include "mircuda/matrix.h"
#include "record/format.h"
#include "record/pack_args.h"

enum mc_role { MC_CODES, MC_SCALES, MC_ZEROS, MC_OFFSETS, MC_BIAS, MC_ROLES };

// A checked matrix.
struct mc_source {
    struct mircuda_matrix matrix; // with positive group_size, block_rows, row_count and row_step
    int64_t groups;
    struct record_format format; // all but `group`, which depends on the columns
    struct pack_source where;    // `data` are the caller's pointers, possibly in host memory
    size_t bytes[MC_ROLES];      // that each tensor's shape covers; 0 if it is absent
};

mircuda_status mc_source_init(struct mc_source *source, const struct mircuda_matrix *matrix);

const struct mircuda_tensor *mc_source_tensor(const struct mc_source *source, enum mc_role role);
struct pack_field *mc_source_field(struct pack_source *where, enum mc_role role);

// Expects `length` numbers in BF16, F16 or F32.
mircuda_status mc_check_vector(const struct mircuda_tensor *vector, const char *role,
                               int64_t length);

// Checks a copy, in host memory, of the source's group_index. `ordered` tells whether it says no
// more than group_size does.
mircuda_status mc_check_group_index(const struct mc_source *source, const void *index,
                                    bool *ordered);

#endif
