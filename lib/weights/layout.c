#include "weights/layout.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "mircuda/bank.h"
#include "runtime/numbers.h"
#include "runtime/pool.h"

static mircuda_status order_columns(struct mc_member *member, mircuda_device *device,
                                    const struct mircuda_weights_params *params,
                                    const struct mc_part *into)
{
    const struct mc_column_room room =
        into ? (struct mc_column_room){into->format.group, into->k_tiles, into->columns_at}
             : (struct mc_column_room){0};
    const struct mircuda_tensor *index = &member->source.matrix.group_index;
    void *copy = NULL;
    mircuda_status status = MIRCUDA_OK;
    if (index->data && index->on_device) {
        REQUIRE(device && device->context,
                "device: expected a GPU, as group_index is in device memory");
        const size_t bytes = sizeof(int32_t) * member->source.matrix.inputs;
        status = (copy = malloc(bytes))
                     ? mc_copy_and_wait(device, copy, index->data, bytes, params->stream)
                     : OUT_OF_MEMORY;
    }
    if (!status)
        status = mc_columns_init(&member->columns, &member->source, copy ? copy : index->data,
                                 (int)params->first_input, (int)params->input_count,
                                 into ? &room : NULL);
    free(copy);
    return status;
}

static mircuda_status read_matrices(struct mc_packing *packing)
{
    struct mircuda_weights_params *params = &packing->params;
    const struct mircuda_matrix *first = &packing->members[0].source.matrix;
    REQUIRE(params->matrices[0], "matrices[0]: expected a matrix, got NULL");
    for (int i = 0; i < MIRCUDA_MAX_JOINED; i++) {
        if (!params->matrices[i])
            continue;
        REQUIRE(i == packing->count, "matrices[%d]: expected a matrix, got NULL", packing->count);
        struct mc_source *source = &packing->members[packing->count++].source;
        TRY(mc_source_init(source, params->matrices[i]));
        REQUIRE(source->matrix.inputs == first->inputs,
                "matrices[%d]: expected %" PRId64 " inputs like the first, got %" PRId64, i,
                first->inputs, source->matrix.inputs);
    }
    if (params->gated) {
        REQUIRE(packing->count == 2, "gated: expected 2 matrices, got %d", packing->count);
        const int64_t up_rows = packing->members[1].source.matrix.row_count;
        REQUIRE(up_rows == first->row_count,
                "gated: expected equally many rows, got %" PRId64 " and %" PRId64, first->row_count,
                up_rows);
    }

    REQUIRE(params->first_input >= 0 && params->first_input < first->inputs,
            "first_input: expected 0 to %" PRId64 ", got %" PRId64, first->inputs - 1,
            params->first_input);
    const int64_t left = first->inputs - params->first_input;
    REQUIRE(params->input_count >= 0 && params->input_count <= left,
            "input_count: expected at most %" PRId64 ", got %" PRId64, left, params->input_count);
    if (!params->input_count)
        params->input_count = left;
    return MIRCUDA_OK;
}

// Whether each band takes this member's rows from one block of FP8 scales.
static bool can_share_scales(const struct mc_member *member, bool gated)
{
    const struct mircuda_matrix *matrix = &member->source.matrix;
    const struct record_format *format = &member->columns.format;
    return format->code_type == TYPE_E4M3 && format->scale_type != TYPE_NONE &&
           matrix->row_step == 1 && matrix->first_row % BAND_ROWS == 0 &&
           matrix->block_rows % BAND_ROWS == 0 &&
           (gated || member->first_packed_row % BAND_ROWS == 0);
}

// Whether a row has a factor that its records lack.
static bool has_row_scales(const struct mc_member *member)
{
    const struct mc_source *source = &member->source;
    const struct record_format *format = &member->columns.format;
    return source->bytes[MC_GLOBAL_SCALE] || source->where.divisor != 1 ||
           source->matrix.quantize == MIRCUDA_QUANTIZE_NVFP4 || format->scale_type == TYPE_E8M0 ||
           (format->scale_type == TYPE_NONE && source->format.scale_type != TYPE_NONE);
}

// Until assign_memory(), a part's offsets only say whether it has the array.
static void assign_parts(struct mc_packing *packing, bool apart)
{
    mircuda_layout *layout = &packing->layout;
    for (int i = 0; i < packing->count; i++) {
        struct mc_member *member = &packing->members[i];
        const struct mc_columns *columns = &member->columns;
        if (i == 0 || apart || !mc_columns_match(columns, &member[-1].columns))
            layout->parts[layout->part_count++] = (struct mc_part){
                columns->format, columns->k_tiles, columns->lead, .first_row = layout->rows};
        member->part = layout->part_count - 1;
        layout->packers[layout->member_count++] =
            (struct mc_packer){member->part, member->source.kind};
        struct mc_part *part = &layout->parts[member->part];
        if (!part->rows && member->source.matrix.codes.name)
            snprintf(layout->names[member->part], sizeof *layout->names, "%s",
                     member->source.matrix.codes.name);
        member->first_packed_row = layout->gated ? part->rows > 0 : part->rows;
        part->rows += (int)member->source.matrix.row_count;
        layout->rows += (int)member->source.matrix.row_count;

        if (packing->params.first_input) {
            member->source.bytes[MC_BIAS] = 0;
            member->source.where.bias.data = NULL;
        }
        part->format.shared_scales = (!member->first_packed_row || part->format.shared_scales) &&
                                     can_share_scales(member, layout->gated);
        part->row_scales_at |= has_row_scales(member);
        part->biases_at |= member->source.bytes[MC_BIAS] > 0;
        part->columns_at = columns->map != NULL;
        layout->activations = MAX(layout->activations, member->source.matrix.activations);
    }
}

// Peaks let weights become 8-bit operands with a scale for each token. That does not pay for short
// rows, and int32 might not hold the sums of very long ones.
static bool has_peaks(const struct mc_part *part)
{
    const struct record_format *format = &part->format;
    const bool in_blocks = format->code_type == TYPE_E4M3 && format->scale_type != TYPE_NONE &&
                           format->group == RECORD_COLUMNS;
    const int kind = number_type_of(format->code_type).kind;
    return (kind == KIND_INTEGER || kind == KIND_FLOAT) && type_bits(format->code_type) % 4 == 0 &&
           type_bits(format->code_type) <= 8 && !format->offset_type && !format->super_type &&
           !in_blocks && part->k_tiles >= 4 && part->k_tiles <= 1024;
}

static void assign_memory(mircuda_layout *layout)
{
    layout->bytes = 0;
    for (struct mc_part *part = layout->parts; part < layout->parts + layout->part_count; part++) {
        const int64_t rows = round_up(part->rows, BAND_ROWS);
        part->records_at = 1;
        part->row_scales_at |= part->format.shared_scales;
        part->peaks_at = has_peaks(part);
        const struct {
            int64_t *at, bytes;
        } arrays[] = {
            {&part->records_at, rows / TILE_ROWS * part->k_tiles * record_bytes(part->format)},
            {&part->row_scales_at, rows * (int)sizeof(float)},
            {&part->biases_at, rows * (int)sizeof(float)},
            {&part->peaks_at, rows * (int)sizeof(float)},
            {&part->columns_at, (int64_t)part->k_tiles * RECORD_COLUMNS * (int)sizeof(int32_t)},
        };
        for (size_t i = 0; i < COUNT_OF(arrays); i++) {
            if (!*arrays[i].at)
                continue;
            *arrays[i].at = layout->bytes;
            layout->bytes += round_up(arrays[i].bytes, 256);
        }
    }
}

mircuda_status mc_packing_init(struct mc_packing *packing, mircuda_device *device,
                               const struct mircuda_weights_params *params,
                               const mircuda_layout *into)
{
    *packing = (struct mc_packing){0};
    TRY(READ_PARAMS(packing->params, params));
    TRY(read_matrices(packing));
    for (int i = 0; i < packing->count; i++)
        TRY(order_columns(&packing->members[i], device, &packing->params,
                          into ? &into->parts[MIN(i, into->part_count - 1)] : NULL));
    mircuda_layout *layout = &packing->layout;
    layout->inputs = (int)packing->params.input_count;
    layout->gated = packing->params.gated;
    layout->column_shard = layout->inputs != packing->members[0].source.matrix.inputs;
    assign_parts(packing, into && into->part_count > 1);
    for (int i = 0; into && i < layout->part_count; i++) {
        layout->parts[i].biases_at |= into->parts[i].biases_at;
        layout->parts[i].row_scales_at |= into->parts[i].row_scales_at;
        layout->parts[i].format.shared_scales &= into->parts[i].format.shared_scales;
    }
    assign_memory(layout);
    return MIRCUDA_OK;
}

void mc_packing_free(struct mc_packing *packing)
{
    for (int i = 0; i < packing->count; i++)
        mc_columns_free(&packing->members[i].columns);
}

mircuda_status mircuda_layout_create(mircuda_device *device,
                                     const struct mircuda_weights_params *params,
                                     mircuda_layout **layout)
{
    REQUIRE_GIVEN(layout);
    *layout = NULL;
    struct mc_packing packing;
    const mircuda_status status = mc_packing_init(&packing, device, params, NULL);
    mc_packing_free(&packing);
    TRY(status);
    if (!(*layout = malloc(sizeof **layout)))
        return OUT_OF_MEMORY;
    **layout = packing.layout;
    return MIRCUDA_OK;
}

static void part_gate_from_up(mircuda_layout *layout)
{
    if (!layout->gated || layout->part_count > 1)
        return;
    layout->parts[0].rows /= 2;
    layout->parts[layout->part_count++] = layout->parts[0];
    layout->parts[1].first_row = layout->parts[0].rows;
    memcpy(layout->names[1], layout->names[0], sizeof *layout->names);
}

static bool merge_parts(struct mc_part *part, struct mc_part other)
{
    const bool mapped =
        other.columns_at || part->format.group != other.format.group || part->lead != other.lead;
    part->format.group = other.format.group = MIN(part->format.group, other.format.group);
    part->format.shared_scales = other.format.shared_scales &= part->format.shared_scales;
    part->k_tiles = MAX(part->k_tiles, other.k_tiles); // a smaller group never needs more
    part->biases_at |= other.biases_at;
    part->row_scales_at |= other.row_scales_at;
    part->columns_at |= mapped;
    part->lead = part->columns_at ? 0 : part->lead;
    return part->rows == other.rows && !memcmp(&part->format, &other.format, sizeof other.format);
}

mircuda_status mircuda_layout_merge(mircuda_layout *layout, const mircuda_layout *other)
{
    REQUIRE_GIVEN(layout);
    REQUIRE_GIVEN(other);
    mircuda_layout merged = *layout, added = *other;
    if (merged.part_count != added.part_count) {
        part_gate_from_up(&merged);
        part_gate_from_up(&added);
    }
    bool alike = merged.inputs == added.inputs && merged.gated == added.gated &&
                 merged.column_shard == added.column_shard &&
                 merged.part_count == added.part_count && merged.activations == added.activations;
    int i = 0;
    for (int next = 0; next < merged.part_count && alike; next++) {
        i = next;
        alike = merge_parts(&merged.parts[i], added.parts[i]);
    }
    if (!alike)
        return FAIL(MIRCUDA_ERROR_UNSUPPORTED,
                    "%s: expected the same shape, bits and types as %s, got %d-bit %dx%d beside "
                    "%d-bit %dx%d",
                    *added.names[i] ? added.names[i] : "other",
                    *merged.names[i] ? merged.names[i] : "layout",
                    type_bits(added.parts[i].format.code_type), other->inputs, other->rows,
                    type_bits(merged.parts[i].format.code_type), layout->inputs, layout->rows);
    assign_memory(&merged);
    *layout = merged;
    return MIRCUDA_OK;
}

void mircuda_layout_destroy(mircuda_layout *layout)
{
    free(layout);
}

bool mircuda_layout_equal(const mircuda_layout *a, const mircuda_layout *b)
{
    return a && b && !memcmp((const char *)a, (const char *)b, offsetof(mircuda_layout, names));
}

size_t mircuda_layout_bytes(const mircuda_layout *layout)
{
    return layout ? layout->bytes : 0;
}

int64_t mircuda_layout_inputs(const mircuda_layout *layout)
{
    return layout ? layout->inputs : 0;
}

int64_t mircuda_layout_outputs(const mircuda_layout *layout)
{
    return layout ? layout->rows / (layout->gated ? 2 : 1) : 0;
}

mircuda_status mc_require_layout(const mircuda_layout *expected, const mircuda_layout *given)
{
    if (mircuda_layout_equal(expected, given))
        return MIRCUDA_OK;
    REQUIRE(expected->inputs == given->inputs && expected->rows == given->rows,
            "weights: expected a layout of %d inputs and %d rows, got %d and %d", expected->inputs,
            expected->rows, given->inputs, given->rows);
    return FAIL(MIRCUDA_ERROR_ARGUMENT,
                "weights: expected the same layout, got one that differs in "
                "format, group, bias, column order or joining");
}

struct mc_config mc_config_of_format(struct record_format format)
{
    return (struct mc_config){format.code_type,     format.group,      format.scale_type,
                              format.zero_bits,     format.fixed_zero, format.offset_type,
                              format.shared_scales, format.super_type};
}
