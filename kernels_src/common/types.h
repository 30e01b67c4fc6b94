// Element types, for the headers that the C compiler and NVRTC both read.
#ifndef MC_COMMON_TYPES_H
#define MC_COMMON_TYPES_H

#ifdef __cplusplus
#define SHARED_FUNCTION __host__ __device__ constexpr
#else
#define SHARED_FUNCTION __attribute__((unused)) static inline
#endif

// The first four equal their mircuda_dtype.
enum { TYPE_NONE, TYPE_BF16, TYPE_F16, TYPE_F32, TYPE_INTEGER, TYPE_E4M3, TYPE_E8M0 };

// Of the float types; 0 for TYPE_NONE.
SHARED_FUNCTION int type_bits(int type)
{
    return type == TYPE_NONE ? 0 : type == TYPE_E4M3 ? 8 : type == TYPE_F32 ? 32 : 16;
}

// How many tensor-core operands stand for one float: several bf16 add up to another type exactly.
SHARED_FUNCTION int terms_of(int type, int operand_type)
{
    return type == operand_type || operand_type != TYPE_BF16 ? 1 : type == TYPE_F16 ? 2 : 3;
}

#endif
