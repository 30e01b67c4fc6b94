// Fitted to timings on an H100 by `mircuda-plans`; see docs/performance.md.
#include "ops/rates.h"

// clang-format off
const struct mc_rates mc_fitted_rates[MC_FAMILIES] = {
    [MC_DECODE] = {
        .pipe_tensor = 1.061, .pipe_instruction = 0.4019, .pipe_record = 11.95,
        .chain_tensor = 0.3036, .chain_instruction = 0.4032, .chain_step = 83.64,
        .refill = 315.2, .intake_input = 3.307, .intake_weights = 22.09,
        .fused_instructions = 35.87, .shallow = 0.399, .place = 1099,
        .place_unit = 11.09, .sender = 20.15, .inbox_kib = 1.246,
        .late = 298.9, .launch = 17.07, .first_load = 19.64,
        .cluster = 300.6, .input_pass = 1505, .cold_work = 222.4,
        .cold_launch = 43.91, .head_start = 0.04432, .piling = 0.2951,
        .latency = 588, .queue = 0.08197, .imbalance = 0.4705,
        .reread = 0.3008, .sharpness = 6.29,
    },
    [MC_PORTABLE] = {
        .pipe_tensor = 0.9319, .pipe_instruction = 0.5605, .pipe_record = 5.074,
        .chain_tensor = 0.8052, .chain_instruction = 0.06799, .chain_step = 342,
        .refill = 35.4, .intake_input = 11.02, .intake_weights = 8.422,
        .fused_instructions = 36.03, .shallow = 0.3309, .place = 375.2,
        .place_unit = 62.41, .sender = 12.06, .inbox_kib = 33.86,
        .late = 299.3, .launch = 929.5, .first_load = 52.16,
        .cluster = 299.3, .input_pass = 1489, .cold_work = 552.2,
        .cold_launch = 82.43, .head_start = 0.1374, .piling = 0.05527,
        .latency = 743.1, .queue = 0.08856, .imbalance = 0.08923,
        .reread = 0.1307, .sharpness = 4.774,
    },
    [MC_WGMMA] = {
        .pipe_tensor = 0.5193, .pipe_instruction = 0.2882, .pipe_record = 36.55,
        .chain_tensor = 0.02002, .chain_instruction = 0.2555, .chain_step = 152.2,
        .refill = 11.79, .intake_input = 6.592, .intake_weights = 18.9,
        .fused_instructions = 36.03, .shallow = 0.01863, .place = 1024,
        .place_unit = 43.35, .sender = 23.72, .inbox_kib = 27.36,
        .late = 714.5, .launch = 230.1, .first_load = 29.29,
        .cluster = 622.1, .input_pass = 1252, .cold_work = 218.9,
        .cold_launch = 147.1, .head_start = 0.3727, .piling = 0.01737,
        .latency = 821, .queue = 0.07977, .imbalance = 0.02661,
        .reread = 0.8192, .sharpness = 3.151,
    },
    [MC_WGMMA_FP8] = {
        .pipe_tensor = 0.5464, .pipe_instruction = 0.6367, .pipe_record = 52.22,
        .chain_tensor = 0.104, .chain_instruction = 0.2, .chain_step = 156.6,
        .refill = 327, .intake_input = 4.172, .intake_weights = 7.421,
        .fused_instructions = 35.86, .shallow = 0.5768, .place = 1316,
        .place_unit = 27.84, .sender = 13.39, .inbox_kib = 27.06,
        .late = 555.6, .launch = 778.6, .first_load = 8.304,
        .cluster = 747.2, .input_pass = 1419, .cold_work = 991.2,
        .cold_launch = 294.3, .head_start = 4.681, .piling = 0.02033,
        .latency = 229.9, .queue = 0.6563, .imbalance = 0.1581,
        .reread = 0.3292, .sharpness = 3.429,
    },
};
// clang-format on
