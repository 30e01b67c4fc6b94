// The order of a matrix's columns once packed: sorted by group, each group padded to whole groups
// of a record. That one rule covers act-order, odd group sizes and shards that cut a group.
#ifndef MC_COLUMNS_H
#define MC_COLUMNS_H

#include "weights/source.h"

struct mc_columns {
    struct record_format format; // the source's, completed
    int k_tiles;                 // records along K
    int lead;                    // without a map: the padding before the first column
    int32_t *map;                // as `columns` in pack_args; NULL where the order is kept
    int32_t *groups;             // as in pack_args
};

// The columns of a part that holds several experts.
struct mc_column_room {
    int group, k_tiles;
    bool mapped;
};

// `index` is the source's group_index in host memory, or NULL. With `room`, the columns are laid
// out to fill it, as far as they can be.
mircuda_status mc_columns_init(struct mc_columns *columns, const struct mc_source *source,
                               const void *index, int first_input, int inputs,
                               const struct mc_column_room *room);
void mc_columns_free(struct mc_columns *columns);

// Whether two matrices can be rows of the same records.
bool mc_columns_match(const struct mc_columns *a, const struct mc_columns *b);

size_t mc_columns_map_bytes(const struct mc_columns *columns);
size_t mc_columns_groups_bytes(const struct mc_columns *columns);

#endif
