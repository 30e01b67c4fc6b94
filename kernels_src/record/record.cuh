// Where each bit of a record lies. pack.cu writes by these rules and converter.cuh reads by them.
//
// A record is eight fragments of 16 columns, each the A operand of one mma.sync, or one warp's part
// of a wgmma. Lane 4q + t holds rows 2q and 2q + 1, so that its sums are neighbouring outputs, or a
// gate and its up. Of fragment f it holds columns 16f + 2t + {0, 1, 8, 9}. Register i of a fragment
// has row i % 2 and the pair of columns i / 2.
//
// Plain weights are stored as those registers. The four codes of one row and fragment form a quad,
// numbered 2f + row, with a code in each byte of a word: columns 0, 8, 1, 9 in this order. A mask
// then gives one register, and a shift by 8 the other. A word carries as many quads as fit in a
// byte. At 3, 5 and 6 bits that leaves bits spare, and these, joined up, hold the last words.
//
// A table's codes are selectors for prmt: word f has the quads of fragment f, one after the other.
// E2M1's bits lie where few instructions make bf16 registers of them; see e2m1_register().
//
// The lanes' words alternate in runs of four, so that a warp's 16-byte loads are contiguous. Those
// of FP8 alternate singly: each word of a warp is then a block of 8 rows by 16 bytes, for wgmma.
// Scales, offsets and zeros follow, each ordered by q, then group, then row. Last come
// the super-scales and super-offsets, by q.
#pragma once

#include "common/numbers.cuh"
#include "record/format.h"

constexpr record_format FORMAT = {Config::code_type,     Config::group,      Config::scale_type,
                                  Config::zero_bits,     Config::fixed_zero, Config::offset_type,
                                  Config::shared_scales, Config::super_type};
constexpr int CODE_TYPE = Config::code_type, BITS = type_bits(CODE_TYPE), GROUP = Config::group;
constexpr int SCALE_TYPE = Config::scale_type, OFFSET_TYPE = Config::offset_type;
constexpr int ZERO_BITS = Config::zero_bits, FIXED_ZERO = Config::fixed_zero;

constexpr int RECORD_BYTES = record_bytes(FORMAT), BAND_RECORDS_BYTES = BAND_TILES * RECORD_BYTES;
constexpr int SCALES_AT = record_scales_at(FORMAT), OFFSETS_AT = record_offsets_at(FORMAT);
constexpr int ZEROS_AT = record_zeros_at(FORMAT), SUPERS_AT = record_supers_at(FORMAT);
constexpr int SUPER_TYPE = Config::super_type, SUPER_BYTES = record_super_bytes(FORMAT);

constexpr int CODE_KIND = number_type_of(CODE_TYPE).kind;
constexpr bool INTEGER = CODE_KIND == KIND_INTEGER, PLAIN = BITS > 8;
constexpr bool TABLE = CODE_KIND == KIND_INTEGER_TABLE || CODE_KIND == KIND_FLOAT_TABLE;
constexpr int FRAGMENTS = RECORD_COLUMNS / 16, GROUPS = RECORD_COLUMNS / GROUP;
constexpr int LANE_WORDS = 2 * BITS;
constexpr int WORD_QUADS = PLAIN ? 1 : 8 / BITS, QUAD_WORDS = 2 * FRAGMENTS / WORD_QUADS;
constexpr int USED_BITS = PLAIN ? 8 : WORD_QUADS * BITS, SPARE_BITS = 8 - USED_BITS;

DEVICE u64 record_offset(u32 tile, u32 k_tile, u32 k_tiles)
{
    return ((u64)(tile / BAND_TILES) * k_tiles + k_tile) * BAND_RECORDS_BYTES +
           tile % BAND_TILES * RECORD_BYTES;
}

// The column of byte `byte` of a quad, for lane % 4 == 0 of fragment 0.
DEVICE constexpr int quad_column(int byte)
{
    return byte % 2 * 8 + byte / 2;
}

DEVICE int word_offset(int lane, int word)
{
    if constexpr (CODE_TYPE == TYPE_E4M3)
        return (word * 32 + lane) * 4;
    const int run_words = word / 4 < LANE_WORDS / 4 ? 4 : LANE_WORDS % 4;
    return word / 4 * 512 + (lane * run_words + word % 4) * 4;
}

// The part of word `quad_word`, which is past the stored ones, that lies in stored word `word`:
// (stored >> shift) & mask.
struct SparePiece {
    u32 mask;
    int shift;

    DEVICE SparePiece(int quad_word, int word)
    {
        const int wanted = (quad_word - LANE_WORDS) * USED_BITS, offered = word * SPARE_BITS;
        const int begin = max(wanted, offered), end = min(wanted + USED_BITS, offered + SPARE_BITS);
        mask = begin < end ? (((1u << (end - begin)) - 1) << (begin - wanted)) * 0x01010101 : 0;
        shift = begin < end ? USED_BITS + wanted - offered : 0;
    }
};

// Register i of the fragment in `word`, as bf16 numbers 2^-126 times the codes' values.
DEVICE u32 e2m1_register(u32 word, int i)
{
    if (i == 3)
        return word << 6 & 0x80c080c0 | word >> 2 & 0x01000100;
    return (i == 2 ? __funnelshift_r(word, word, 6) : word << 4 * i) & 0x81c081c0;
}

// The inverse, for one code in the low or high half of the register.
DEVICE u32 e2m1_bits(u32 code, int i, int half)
{
    const u32 bits = (code / 8 << 15 | code % 8 << 6) << 16 * half;
    if (i == 3)
        return (bits & 0x80c080c0) >> 6 | (bits & 0x01000100) << 2;
    return i == 2 ? __funnelshift_r(bits, bits, 26) : bits >> 4 * i;
}

// The scale bytes of E2M1 codes are the top bits of the bf16 number scale * 2^SCALE_LIFT, so that
// one product lifts and scales such a register. E8M0 bytes are its exponent, and the row's scale
// makes up for their range. E5M3 bytes follow three more set bits, and are an f16's top bits too.
constexpr int SCALE_LIFT = 119;
constexpr int E8M0_LARGEST = 254, E5M3_BIAS = 22;
constexpr int E8M0_SHIFT = E8M0_LARGEST - 127 - SCALE_LIFT; // the exponent of that largest scale

// Among a record's scales, offsets or zeros, the number of the one for row 2q.
DEVICE int field_index(int q, int group)
{
    return ((Config::shared_scales ? 0 : q) * GROUPS + group) * 2;
}
