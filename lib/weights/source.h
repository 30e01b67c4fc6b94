// A matrix of any format, checked and described for the pack kernel.
#ifndef MC_SOURCE_H
#define MC_SOURCE_H

#include "mircuda/matrix.h"
#include "record/format.h"
#include "record/pack_args.h"

enum mc_role {
    MC_CODES,
    MC_SCALES,
    MC_ZEROS,
    MC_OFFSETS,
    MC_BIAS,
    MC_GLOBAL_SCALE,
    MC_NESTED_TABLE,
    MC_NESTED_SCALES,
    MC_ROLES
};

// Sets of dtypes and of bit widths.
#define BIT(n) (1u << (n))
#define FLOATS (BIT(MIRCUDA_BF16) | BIT(MIRCUDA_F16) | BIT(MIRCUDA_F32))

// A checked matrix.
struct mc_source {
    struct mircuda_matrix matrix; // with positive group_size, block_rows, row_count and row_step
    int64_t groups;
    int kind;                    // a SOURCE_ value
    struct record_format format; // all but `group`, which depends on the columns
    struct pack_source where;    // `data` are the caller's pointers, possibly in host memory
    size_t bytes[MC_ROLES];      // that each tensor's shape covers; 0 if it is absent
};

mircuda_status mc_source_init(struct mc_source *source, const struct mircuda_matrix *matrix);

const struct mircuda_tensor *mc_source_tensor(const struct mc_source *source, enum mc_role role);
struct pack_field *mc_source_field(struct pack_source *where, enum mc_role role);

const char *mc_tensor_name(const struct mircuda_tensor *tensor, const char *role);

// `bytes` receives what the shape covers.
mircuda_status mc_check_tensor(const struct mircuda_tensor *tensor, const char *role,
                               unsigned dtypes, int rank, const int64_t *shape, size_t *bytes);
mircuda_status mc_check_role(struct mc_source *source, enum mc_role role, unsigned dtypes, int rank,
                             const int64_t *shape);

// Expects `length` numbers in BF16, F16 or F32.
mircuda_status mc_check_vector(const struct mircuda_tensor *vector, const char *role,
                               int64_t length);

// Checks a copy, in host memory, of the source's group_index. `ordered` tells whether it says no
// more than group_size does.
mircuda_status mc_check_group_index(const struct mc_source *source, const void *index,
                                    bool *ordered);

#endif
