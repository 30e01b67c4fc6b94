#include "mircuda/base.h"

static const struct {
    const char *name;
    size_t bytes;
} dtypes[MIRCUDA_DTYPE_COUNT] = {
    [MIRCUDA_DTYPE_NONE] = {"none", 0}, [MIRCUDA_BF16] = {"BF16", 2},
    [MIRCUDA_F16] = {"F16", 2},         [MIRCUDA_F32] = {"F32", 4},
    [MIRCUDA_F64] = {"F64", 8},         [MIRCUDA_I8] = {"I8", 1},
    [MIRCUDA_U8] = {"U8", 1},           [MIRCUDA_I16] = {"I16", 2},
    [MIRCUDA_U16] = {"U16", 2},         [MIRCUDA_I32] = {"I32", 4},
    [MIRCUDA_U32] = {"U32", 4},         [MIRCUDA_I64] = {"I64", 8},
    [MIRCUDA_U64] = {"U64", 8},         [MIRCUDA_BOOL] = {"BOOL", 1},
    [MIRCUDA_F8_E4M3] = {"F8_E4M3", 1}, [MIRCUDA_F8_E5M2] = {"F8_E5M2", 1},
    [MIRCUDA_F8_E8M0] = {"F8_E8M0", 1},
};

static mircuda_dtype known(mircuda_dtype dtype)
{
    return dtype > 0 && dtype < MIRCUDA_DTYPE_COUNT ? dtype : MIRCUDA_DTYPE_NONE;
}

size_t mircuda_dtype_size(mircuda_dtype dtype)
{
    return dtypes[known(dtype)].bytes;
}

const char *mircuda_dtype_name(mircuda_dtype dtype)
{
    return dtypes[known(dtype)].name;
}
