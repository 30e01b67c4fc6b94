// Number types, for both the C compiler and NVRTC.
#ifndef MC_COMMON_TYPES_H
#define MC_COMMON_TYPES_H

#ifdef __cplusplus
#define SHARED_FUNCTION __host__ __device__ constexpr
#define SHARED_TABLE constexpr
#else
#define SHARED_FUNCTION __attribute__((unused)) static inline
#define SHARED_TABLE static const
#endif

// clang-format off
enum {
    TYPE_NONE, TYPE_BF16, TYPE_F16, TYPE_F32, // these equal their mircuda_dtype
    TYPE_E4M3, TYPE_E8M0, TYPE_U2, TYPE_U3, TYPE_U4, TYPE_U5, TYPE_U6, TYPE_U8,
    TYPE_E2M1, TYPE_E5M3, TYPE_IQ4, TYPE_IQ3, TYPE_IQ2, TYPE_ODD, TYPE_NF4, TYPE_BNB_FP4,
    TYPE_I8, TYPE_COUNT
};
// clang-format on

// The tables are in record/tables.h.
enum { KIND_NONE, KIND_INTEGER, KIND_SIGNED, KIND_FLOAT, KIND_INTEGER_TABLE, KIND_FLOAT_TABLE };

struct number_type {
    int kind, bits;
    int bf16_terms; // how many bf16 add up to any value exactly

    // For the planner: what converter.cuh needs where weights have this type and operands another.
    int instructions;                        // of a warp, for one record and term
    int record_registers, decoder_registers; // beyond the codes: for each record, and once
};

SHARED_FUNCTION struct number_type number_type_of(int type)
{
    // clang-format off
    SHARED_TABLE struct number_type table[TYPE_COUNT] = {
        // kind            bits terms instructions registers
        {KIND_NONE,           0,  0,     0,   0, 0},
        {KIND_FLOAT,         16,  1,   128,   0, 0}, // BF16
        {KIND_FLOAT,         16,  2,   128,   0, 0}, // F16
        {KIND_FLOAT,         32,  3,   128,   0, 0}, // F32
        {KIND_FLOAT,          8,  1,   128,   0, 4}, // E4M3
        {KIND_FLOAT,          8,  1,     0,   0, 0}, // E8M0, which only scales have
        {KIND_INTEGER,        2,  1,    72,   0, 0}, // U2
        {KIND_INTEGER,        3,  1,    84,   2, 0}, // U3
        {KIND_INTEGER,        4,  1,    72,   0, 0}, // U4
        {KIND_INTEGER,        5,  1,   132,   0, 0}, // U5
        {KIND_INTEGER,        6,  1,    96,   0, 0}, // U6
        {KIND_INTEGER,        8,  1,    72,   0, 0}, // U8
        {KIND_FLOAT,          4,  1,   104,   2, 0}, // E2M1
        {KIND_FLOAT,          8,  1,     0,   0, 0}, // E5M3: a record's form of an E4M3 scale
        {KIND_INTEGER_TABLE,  4,  1,   152,   0, 4}, // IQ4
        {KIND_INTEGER_TABLE,  4,  1,   152,   0, 4}, // IQ3
        {KIND_INTEGER_TABLE,  4,  1,   152,   0, 4}, // IQ2
        {KIND_INTEGER_TABLE,  4,  1,   152,   0, 4}, // ODD
        {KIND_FLOAT_TABLE,    4,  3,   168,   0, 8}, // NF4
        {KIND_FLOAT_TABLE,    4,  1,   168,   0, 8}, // BNB_FP4
        {KIND_SIGNED,         8,  1,     0,   0, 0}, // I8, which only operands have
    };
    // clang-format on
    return table[type];
}

SHARED_FUNCTION int type_bits(int type)
{
    return number_type_of(type).bits;
}

// TYPE_NONE if there is none of that width.
SHARED_FUNCTION int integer_type(int bits)
{
    int type = TYPE_COUNT - 1;
    while (type && (number_type_of(type).kind != KIND_INTEGER || type_bits(type) != bits))
        type--;
    return type;
}

// How many tensor-core operands stand for one number.
SHARED_FUNCTION int terms_of(int type, int operand_type)
{
    return operand_type == TYPE_BF16 ? number_type_of(type).bf16_terms : 1;
}

#endif
