// Fitted to the H100 timings of tools/tune/survey.csv; see docs/performance.md.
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
        .cluster_launch = 413.3, .input_pass = 1690, .first_load = 30.06,
        .exclusive_block = 100.3, .cold_start = 478.8, .prefetched = 0.1985,
        .piling = 0.06093, .piled_work = 0.04456, .memory_latency = 864.7,
        .queueing = 0.1986, .idle_slots = 0.3344, .idle_sms = 0.1878,
        .reread = 0.2428,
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
        .instruction = 0.6672, .fused_instructions = 60.39, .k_tile_latency = 98.93,
        .dependent_instruction = 2.39, .refill_latency = 62.54, .input_kib = 19.11,
        .weight_kib = 3.877, .reduce_sender = 71.63, .input_pass = 1478,
        .first_load = 32.78, .exclusive_block = 237.8, .crowding = 1205,
        .cold_start = 15.43, .prefetched = 0.1616, .piling = 0.2424,
        .piled_work = 0.07421, .memory_latency = 903.6, .idle_slots = 0.5235,
        .idle_sms = 0.07816,
    },
    [MC_COST_EXPERTS_UP] = {
        .dependent_instruction = 1.969, .first_load = 59.99, .cold_start = 2686,
        .piling = 0.1544,
    },
    [MC_COST_EXPERTS_DOWN] = {
        .dependent_instruction = 2.532, .input_kib = 14.24, .weight_kib = 16.25,
        .epilogue = 1436, .reduce_sender = 28.31, .exclusive_block = 260.2,
        .cold_start = 1887, .piling = 0.2685, .memory_latency = 977.1,
    },
    [MC_COST_WGMMA] = {
        .tensor_cycle = 0.4174, .instruction = 0.5498, .k_tile_latency = 118.9,
        .dependent_instruction = 0.7893, .refill_latency = 45.74, .input_kib = 5.738,
        .weight_kib = 14.34, .contention = 0.2654, .cluster_launch = 781,
        .first_load = 4.769, .memory_latency = 298,
    },
    [MC_COST_WGMMA_NARROW] = {
        .instruction = 0.71, .dependent_instruction = 0.8084, .weight_kib = 12.69,
        .contention = 0.2217, .accum_store = 38.99, .cluster_launch = 684.8,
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
