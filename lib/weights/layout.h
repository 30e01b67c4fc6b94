#ifndef MC_LAYOUT_H
#define MC_LAYOUT_H

#include "jit/spec.h"
#include "mircuda/weights.h"
#include "weights/columns.h"

// Rows that share a format and a column order, and so run as one launch.
struct mc_part {
    struct record_format format;
    int k_tiles, lead;
    int first_row, rows; // counted through all parts
    // Offsets into the packed memory. All but the first are 0 where the part has none.
    int64_t records_at, row_scales_at, biases_at, columns_at, peaks_at;
};

// Has no padding, so that layouts compare as bytes, up to the names.
struct mircuda_layout {
    int inputs, rows;
    int gated; // in one part gate and up rows alternate; two parts are the gate and the up
    int column_shard;
    mircuda_activations activations;
    int part_count;
    int64_t bytes;
    struct mc_part parts[MIRCUDA_MAX_JOINED];
    char names[MIRCUDA_MAX_JOINED][96]; // of each part's first codes, for messages; may be empty

    // What each matrix needs of the pack kernel, so that it can be compiled ahead.
    int member_count;
    struct mc_packer {
        int part, source_kind;
    } packers[MIRCUDA_MAX_JOINED];
};

// Checked params: the layout, and how each matrix goes into it.
struct mc_packing {
    struct mircuda_weights_params params;
    struct mircuda_layout layout;
    int count;
    struct mc_member {
        struct mc_source source;
        struct mc_columns columns;
        int part, first_packed_row;
    } members[MIRCUDA_MAX_JOINED];
};

// With `into`, the layout of a bank, the result is that layout if it has room for the matrices.
// Free the packing even after a failure.
mircuda_status mc_packing_init(struct mc_packing *packing, mircuda_device *device,
                               const struct mircuda_weights_params *params,
                               const mircuda_layout *into);
void mc_packing_free(struct mc_packing *packing);

// Fails with a message that names the difference.
mircuda_status mc_require_layout(const mircuda_layout *expected, const mircuda_layout *given);

struct mc_config mc_config_of_format(struct record_format format);

#endif
