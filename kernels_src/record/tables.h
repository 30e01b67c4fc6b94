// What the codes of the table types mean.
#ifndef MC_RECORD_TABLES_H
#define MC_RECORD_TABLES_H

#include "common/types.h"

// An integer table has eight entries of -127 to 0, then eight of 0 to 127.
SHARED_FUNCTION float table_entry(int type, int code)
{
    // clang-format off
    SHARED_TABLE float tables[][16] = {
        // IQ4: GGUF's IQ4_NL and IQ4_XS
        {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113},
        // IQ3, IQ2 and ODD: the numbers that GGUF's codebooks expand to
        {-62, -52, -44, -36, -28, -20, -12, -4, 4, 12, 20, 28, 36, 44, 52, 62},
        {-43, -25, -8, 0, 0, 0, 0, 0, 8, 25, 43, 0, 0, 0, 0, 0},
        {-15, -13, -11, -9, -7, -5, -3, -1, 1, 3, 5, 7, 9, 11, 13, 15},
        // NF4
        {-1, -0.6961928009986877F, -0.5250730514526367F, -0.39491748809814453F,
         -0.28444138169288635F, -0.18477343022823334F, -0.09105003625154495F, 0,
         0.07958029955625534F, 0.16093020141124725F, 0.24611230194568634F, 0.33791524171829224F,
         0.44070982933044434F, 0.5626170039176941F, 0.7229568362236023F, 1},
        // BNB_FP4, times 12 so that 16 bits hold it exactly
        {0, 0.0625F, 8, 12, 4, 6, 2, 3, 0, -0.0625F, -8, -12, -4, -6, -2, -3},
    };
    // clang-format on
    return tables[type - TYPE_IQ4][code];
}

#endif
