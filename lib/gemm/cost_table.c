// Fitted to the timings in tools/tune/survey.csv; see docs/performance.md.
#include "gemm/cost_table.h"

// clang-format off
const struct mc_rates mc_fitted_rates[MC_COST_CLASSES] = {
    [MC_COST_DEFAULT] = {
        .tensor_cycle = 1.059, .instruction = 0.3251, .record = 21.36,
        .fused_instructions = 150.9, .k_tile_latency = 292.5, .dependent_instruction = 1.407,
        .refill_latency = 97.94, .input_kib = 11.87, .weight_kib = 10.95,
        .shallow_ring = 0.1429, .contention = 0.1735, .epilogue = 716.7,
        .accum_store = 34.05, .staged_accum_store = 17.08, .reduce_sender = 77.63,
        .reduce_kib = 15.74, .ring_drain = 408.6, .launch = 215.1,
        .input_pass = 1690, .first_load = 30.06, .exclusive_block = 100.3,
        .cold_start = 478.8, .prefetched = 0.1985, .piling = 0.06093,
        .piled_work = 0.04456, .memory_latency = 864.7, .queueing = 0.1986,
        .idle_slots = 0.3344, .idle_sms = 0.1878, .reread = 0.2428,
    },
    [MC_COST_BATCH] = {
        .instruction = 0.2122, .record = 11.99, .k_tile_latency = 375.7,
        .dependent_instruction = 0.4878, .refill_latency = 63.3, .input_kib = 15.23,
        .contention = 0.3248, .epilogue = 359.9, .accum_store = 96.31,
        .partial_kib = 0.2211, .split_launch = 1802, .first_load = 48.29,
        .cold_start = 368.4, .memory_latency = 383.9,
    },
    [MC_COST_DECODE] = {
        .instruction = 0.5415, .k_tile_latency = 72.75, .refill_latency = 366.1,
        .input_kib = 6.122, .weight_kib = 27.16, .contention = 0.1126,
        .epilogue = 387.7, .reduce_sender = 25.18, .reduce_kib = 7.318,
        .launch = 100.1, .input_pass = 3199, .first_load = 29.32,
        .exclusive_block = 136.8, .cold_start = 227.9, .piling = 0.3625,
        .memory_latency = 759.2, .queueing = 0.04968,
    },
    [MC_COST_DECODE_FUSED] = {
        .instruction = 0.8157, .fused_instructions = 38.09, .k_tile_latency = 54.4,
        .dependent_instruction = 2.428, .refill_latency = 39.27, .input_kib = 18.21,
        .weight_kib = 2.567, .reduce_sender = 53.39, .input_pass = 1754,
        .first_load = 28.96, .exclusive_block = 326.8, .cold_start = 12.52,
        .prefetched = 0.08707, .piling = 0.2451, .piled_work = 0.225,
        .memory_latency = 928.2, .idle_slots = 0.4922, .idle_sms = 0.1576,
    },
    [MC_COST_EXPERTS_UP] = {
        .dependent_instruction = 1.997, .first_load = 55.37, .cold_start = 3432,
        .piling = 0.1325,
    },
    [MC_COST_EXPERTS_DOWN] = {
        .dependent_instruction = 3.188, .input_kib = 13.92, .weight_kib = 15.1,
        .epilogue = 1365, .reduce_sender = 23.18, .exclusive_block = 270.4,
        .cold_start = 1884, .piling = 0.167, .memory_latency = 1003,
    },
    [MC_COST_WGMMA] = {
        .tensor_cycle = 0.4174, .instruction = 0.5498, .k_tile_latency = 118.9,
        .dependent_instruction = 0.7893, .refill_latency = 45.74, .input_kib = 5.738,
        .weight_kib = 14.34, .contention = 0.2654, .split_launch = 781,
        .first_load = 4.769, .memory_latency = 298,
    },
    [MC_COST_WGMMA_NARROW] = {
        .instruction = 0.71, .dependent_instruction = 0.8084, .weight_kib = 12.69,
        .contention = 0.2217, .accum_store = 38.99, .split_launch = 684.8,
        .first_load = 10.94, .prefetched = 0.1161, .piling = 0.2396,
    },
    [MC_COST_WGMMA_FUSED] = {
        .weight_kib = 9.58, .piling = 0.1901, .piled_work = 0.2229,
    },
    [MC_COST_WGMMA_WIDE] = {
        .tensor_cycle = 0.4698, .instruction = 0.3934, .input_kib = 6.758,
        .reduce_sender = 107.4, .first_load = 3.142, .cold_start = 617.7,
    },
    [MC_COST_WGMMA_GROUPED] = {
        .instruction = 1.182,
    },
    [MC_COST_WGMMA_FP8] = {
        .instruction = 1.081, .k_tile_latency = 157.5, .contention = 0.1942,
    },
    [MC_COST_WGMMA_SWAPPED] = {
        .instruction = 0.6054, .accum_store = 93.98, .idle_slots = 1.102,
    },
};
// clang-format on
