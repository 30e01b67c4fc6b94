#include "gemm/plan.h"

#include "runtime/numbers.h"

int mc_block_tiles(const struct mc_kernel_config *kernel)
{
    return kernel->tiles * (kernel->swapped ? BAND_TILES : kernel->row_warps);
}

int mc_warp_accums(const struct mc_kernel_config *kernel)
{
    return kernel->tiles *
           (kernel->swapped ? 2 * BAND_TILES : (int)ceil_div(kernel->tokens, MMA_TOKENS));
}

void mc_slice_k(struct gemm_tiling *tiling, int k_tiles, int slices)
{
    tiling->slice_k_tiles = k_tiles / slices;
    tiling->longer_slices = k_tiles % slices;
}

int mc_sum_registers(const struct mc_kernel_config *kernel)
{
    return 4 * mc_warp_accums(kernel) * (kernel->scale_sums ? 2 : 1);
}

int mc_record_registers(const struct mc_problem *problem, const struct mc_kernel_config *kernel)
{
    const struct record_format format = problem->format;
    const struct number_type codes = number_type_of(format.code_type);
    const bool stay_narrow =
        kernel->scale_sums && mc_sums_supers(problem, kernel->tokens) && !format.offset_type;
    const int supers =
        format.super_type && !stay_narrow ? record_super_bytes(format) + 96 / format.group : 0;
    const int widened_fields = (format.group < RECORD_COLUMNS ? 6 : 0) + supers;
    return 2 * codes.bits + (int)ceil_div(record_bytes(format) - record_scales_at(format), 32) +
           widened_fields + codes.record_registers;
}

double mc_record_instructions(const struct mc_problem *problem,
                              const struct mc_kernel_config *kernel)
{
    const struct record_format *format = &problem->format;
    const int operand = mc_operand_type(problem), groups = RECORD_COLUMNS / format->group;
    const int each_term = codes_are_operands(*format, operand) && !mc_converts_to_bytes(problem)
                              ? 0
                              : number_type_of(format->code_type).instructions;
    const int decoding = each_term * mc_weight_terms(problem);
    const int fields = format->offset_type != TYPE_NONE ? 2 : 1;
    // Making floats of two rows' bytes.
    const int widening = type_bits(format->scale_type) == 8 ? 4 * fields * groups : 0;
    if (kernel->scale_sums && mc_sums_supers(problem, kernel->tokens))
        return decoding + 32 + (fields == 2 ? 14 : 2) * groups + 16 +
               MAX(kernel->tokens, MMA_TOKENS) / 2.0;
    if (kernel->scale_sums) {
        const int factors =
            problem->quantization.type && !problem->quantization.by_token ? 2 : fields;
        return decoding + widening +
               groups * (12 + factors * MAX(kernel->tokens, MMA_TOKENS) / 2.0);
    }
    if (mc_converts_to_bytes(problem))
        return decoding + (operand == TYPE_I8 ? 48 : 80) + 4 * groups;
    if (format->scale_type == TYPE_NONE)
        return decoding;
    if (format->code_type == TYPE_E2M1) // the decoder's own product scales
        return decoding + 2 * groups;
    return decoding +
           (format->scale_type == operand ? 32 + 2 * groups : 68 + 10 * groups + widening / 2);
}
