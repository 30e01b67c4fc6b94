// The sizes of the wgmma kernel's stages, which the host needs to lay out shared memory.
#ifndef MC_WGMMA_SHAPE_H
#define MC_WGMMA_SHAPE_H

#include "common/types.h"

enum { WARPGROUP_THREADS = 128, BOX_ROW_BYTES = 128, PRODUCER_REGISTERS = 32 };

// `token_bytes` are what one column of a token takes, all terms together. Large stages of input are
// halved, so that the producer can refill them sooner.
SHARED_FUNCTION int wgmma_stage_columns(int tokens, int token_bytes)
{
    return token_bytes > 1 && tokens * token_bytes > 192 ? 64 : 128;
}

SHARED_FUNCTION int wgmma_stage_factors(int columns, int group)
{
    return columns > group ? columns / group : 1;
}

// The boxes, [term][box][token][column], then the token factors; `factor_group` is 0 without them.
SHARED_FUNCTION int wgmma_stage_bytes(int tokens, int token_bytes, int factor_group)
{
    const int columns = wgmma_stage_columns(tokens, token_bytes);
    const int factors = factor_group ? wgmma_stage_factors(columns, factor_group) * tokens * 4 : 0;
    return token_bytes * tokens * columns + (factors + 1023) / 1024 * 1024;
}

// An expert seldom fills its tile, so a grouped GEMM has mainloops of up to this many widths, in
// fragments of 8 tokens, and takes the narrowest that will do. Most need just under the whole tile.
enum { WGMMA_WIDTHS = 4 };
SHARED_FUNCTION int wgmma_width(int tokens, int index)
{
    const int fragments = tokens / 8, step = (fragments + 5) / 10 > 1 ? (fragments + 5) / 10 : 1;
    const int width = index < WGMMA_WIDTHS - 1 ? fragments - index * step : fragments / 3;
    return width > 1 ? width : 1;
}

// Padded, so that tokens fall into different banks.
SHARED_FUNCTION int staged_row_bytes(int columns, int output_bytes)
{
    return columns * output_bytes + 16;
}

// A consumer thread's registers after setmaxnreg, once the producer warpgroup has given up its own.
SHARED_FUNCTION int wgmma_registers(int warpgroups, int blocks)
{
    const int at_launch = 512 / (blocks * (warpgroups + 1)) / 8 * 8;
    const int each = (at_launch * (warpgroups + 1) - PRODUCER_REGISTERS) / warpgroups / 8 * 8;
    return each < 240 ? each : 240;
}

#endif
