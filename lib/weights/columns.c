#include "weights/columns.h"

#include <stdlib.h>
#include <string.h>

#include "runtime/error.h"
#include "runtime/numbers.h"

// The range of columns to pack, and how its groups lie.
struct census {
    const struct mc_source *source;
    const char *index;
    int first, inputs;
    int32_t *sizes; // by group
    int first_group, last_group;
    bool sorted;
};

static int group_of(const struct census *census, int column)
{
    const int32_t input = census->first + column;
    int32_t group = input / (int32_t)census->source->matrix.group_size;
    if (census->index)
        memcpy(&group, census->index + sizeof group * input, sizeof group);
    return group;
}

static void count_groups(struct census *census)
{
    census->first_group = census->last_group = group_of(census, 0);
    census->sorted = true;
    for (int column = 0; column < census->inputs; column++) {
        const int group = group_of(census, column);
        census->sizes[group]++;
        census->sorted &= group >= census->last_group;
        census->first_group = MIN(census->first_group, group);
        census->last_group = MAX(census->last_group, group);
    }
}

// Padding before the first group and after the last leaves the columns in one run.
static bool keeps_order(const struct census *census, int record_group)
{
    bool kept = census->sorted;
    for (int group = census->first_group + 1; group < census->last_group; group++)
        kept &= census->sizes[group] % record_group == 0;
    return kept;
}

// A record has one super-scale for a row, so a shard keeps its columns' places within records.
static int skipped_columns(const struct census *census)
{
    const struct mc_source *source = census->source;
    return source->format.super_type ? census->first_group * source->format.group % RECORD_COLUMNS
                                     : 0;
}

static int count_k_tiles(const struct census *census, int record_group)
{
    int64_t padded = skipped_columns(census);
    for (int group = census->first_group; group <= census->last_group; group++)
        padded += round_up(census->sizes[group], record_group);
    return (int)ceil_div(padded, RECORD_COLUMNS);
}

// Small groups cost more scales, and large ones more padding.
static void choose_group(const struct census *census, struct record_format *format)
{
    const double gather_penalty = 1.15;
    double least = 0;
    for (struct record_format tried = *format; tried.group >= 16; tried.group /= 2) {
        const double cost = (double)count_k_tiles(census, tried.group) * record_bytes(tried) *
                            (keeps_order(census, tried.group) ? 1 : gather_penalty);
        if (least == 0 || cost < least) {
            least = cost;
            *format = tried;
        }
    }
}

static mircuda_status arrange(struct mc_columns *columns, struct census *census,
                              struct mc_column_room room)
{
    const int record_group = columns->format.group, k_tiles = count_k_tiles(census, record_group);
    const bool kept = !room.mapped && keeps_order(census, record_group);
    columns->k_tiles = MAX(MAX(k_tiles, room.k_tiles), 1);
    if (kept && columns->format.super_type)
        columns->lead = census->first % RECORD_COLUMNS;
    else if (kept && census->first_group != census->last_group)
        columns->lead = -census->sizes[census->first_group] & (record_group - 1);
    if (!(columns->groups = malloc(mc_columns_groups_bytes(columns))) ||
        (!kept && !(columns->map = malloc(mc_columns_map_bytes(columns)))))
        return OUT_OF_MEMORY;

    // From here on `sizes` holds the next free column of each group.
    memset(columns->groups, -1, mc_columns_groups_bytes(columns));
    int slot = skipped_columns(census) / record_group;
    for (int group = census->first_group; group <= census->last_group; group++) {
        const int end = slot + (int)ceil_div(census->sizes[group], record_group);
        census->sizes[group] = slot * record_group;
        while (slot < end)
            columns->groups[slot++] = group;
    }
    if (kept)
        return MIRCUDA_OK;
    memset(columns->map, -1, mc_columns_map_bytes(columns));
    for (int column = 0; column < census->inputs; column++)
        columns->map[census->sizes[group_of(census, column)]++] = column;
    return MIRCUDA_OK;
}

mircuda_status mc_columns_init(struct mc_columns *columns, const struct mc_source *source,
                               const void *index, int first_input, int inputs,
                               const struct mc_column_room *room)
{
    *columns = (struct mc_columns){.format = source->format};
    bool ordered = true;
    if (index)
        TRY(mc_check_group_index(source, index, &ordered));
    struct census census = {source, ordered ? NULL : index, first_input, inputs};
    if (!(census.sizes = calloc(source->groups, sizeof *census.sizes)))
        return OUT_OF_MEMORY;
    count_groups(&census);

    // Scales of one byte are loaded in whole words, so a record has at least two groups of them.
    const bool byte_scales = type_bits(source->format.scale_type) == 8;
    if (!source->format.super_type)
        columns->format.group = RECORD_COLUMNS / (byte_scales ? 2 : 1);
    if (source->groups == 1 && columns->format.offset_type == TYPE_NONE && !byte_scales)
        columns->format.scale_type = TYPE_NONE;
    // FP8 input has a scale for each whole record, so FP8 weights keep theirs that way if they can.
    const bool whole = source->format.code_type == TYPE_E4M3 &&
                       (source->groups == 1 || source->matrix.group_size % RECORD_COLUMNS == 0);
    if (room && !source->format.super_type)
        columns->format.group = room->group;
    else if (!whole && !source->format.super_type)
        choose_group(&census, &columns->format);
    const mircuda_status status =
        arrange(columns, &census, room ? *room : (struct mc_column_room){0});
    free(census.sizes);
    return status;
}

void mc_columns_free(struct mc_columns *columns)
{
    free(columns->map);
    free(columns->groups);
}

bool mc_columns_match(const struct mc_columns *a, const struct mc_columns *b)
{
    if (memcmp(&a->format, &b->format, sizeof a->format) != 0 || a->k_tiles != b->k_tiles ||
        a->lead != b->lead)
        return false;
    return a->map && b->map ? !memcmp(a->map, b->map, mc_columns_map_bytes(a)) : a->map == b->map;
}

size_t mc_columns_map_bytes(const struct mc_columns *columns)
{
    return sizeof(int32_t) * columns->k_tiles * RECORD_COLUMNS;
}

size_t mc_columns_groups_bytes(const struct mc_columns *columns)
{
    return mc_columns_map_bytes(columns) / columns->format.group;
}
