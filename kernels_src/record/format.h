// The packed layout, as the host and the kernels both see it. record.cuh has the details.
//
// A record holds a tile of 16 rows by one K tile of 128 columns. Four tiles of rows make a band.
// Memory holds band after band, and within a band the four records of one K tile lie together.
#ifndef MC_RECORD_FORMAT_H
#define MC_RECORD_FORMAT_H

#include "common/types.h"

enum { TILE_ROWS = 16, BAND_TILES = 4, BAND_ROWS = 64, RECORD_COLUMNS = 128 };

// A weight is (code - zero) * scale + offset. A record omits the fields that its format lacks.
struct record_format {
    int code_type;
    int group;      // columns of the record that share a scale: 16, 32, 64 or 128
    int scale_type; // TYPE_NONE where there is one scale per row, or none at all
    int zero_bits;  // 4 or 8; 0 where every zero is `fixed_zero`
    int fixed_zero;
    int offset_type;
    int shared_scales; // the even rows of a band have one scale, and so have the odd ones
    // GGUF's two levels. Scales and offsets are then bytes, which less 128 multiply a row's
    // super-scale and super-offset. A record has one of each for a row.
    int super_type;
};

SHARED_FUNCTION int record_scales_at(struct record_format format)
{
    return TILE_ROWS * RECORD_COLUMNS * type_bits(format.code_type) / 8;
}

SHARED_FUNCTION int record_field_bytes(struct record_format format, int bits)
{
    return (format.shared_scales ? 2 : TILE_ROWS) * (RECORD_COLUMNS / format.group) * bits / 8;
}

SHARED_FUNCTION int record_offsets_at(struct record_format format)
{
    return record_scales_at(format) + record_field_bytes(format, type_bits(format.scale_type));
}

SHARED_FUNCTION int record_zeros_at(struct record_format format)
{
    return record_offsets_at(format) + record_field_bytes(format, type_bits(format.offset_type));
}

SHARED_FUNCTION int record_supers_at(struct record_format format)
{
    return record_zeros_at(format) + record_field_bytes(format, format.zero_bits);
}

// Those of two rows.
SHARED_FUNCTION int record_super_bytes(struct record_format format)
{
    return (format.offset_type == TYPE_NONE ? 2 : 4) * type_bits(format.super_type) / 8;
}

// A multiple of 16, as asynchronous copies need.
SHARED_FUNCTION int record_bytes(struct record_format format)
{
    return (record_supers_at(format) + TILE_ROWS / 2 * record_super_bytes(format) + 15) / 16 * 16;
}

// Whether the codes are 8-bit operands of this type as they lie, but for the sign of integers.
SHARED_FUNCTION int codes_are_operands(struct record_format format, int operand_type)
{
    return operand_type == TYPE_I8 ? format.code_type == TYPE_U8 &&
                                         format.scale_type == TYPE_NONE && format.fixed_zero == 128
                                   : format.code_type == operand_type;
}

#endif
