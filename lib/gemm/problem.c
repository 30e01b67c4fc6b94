#include "gemm/problem.h"

#include <math.h>

#include "gemm/wgmma/shape.h"
#include "moe/args.h"
#include "runtime/numbers.h"

// Up to here the input pass costs more than narrow operands gain. Weights that must be converted to
// them need more tokens, or pairs for each expert, to repay that.
enum { MOST_UNQUANTIZED_TOKENS = 64, MOST_UNCONVERTED_TOKENS = 128, MOST_UNCONVERTED_PAIRS = 64 };

bool mc_converts_to_bytes(const struct mc_problem *problem)
{
    const struct record_format *format = &problem->format;
    return problem->quantization.by_token &&
           !(codes_are_operands(*format, problem->quantization.type) &&
             format->scale_type == TYPE_NONE);
}

struct mc_problem mc_problem_at(const struct mc_problem *problem, int64_t tokens)
{
    struct mc_problem solved = *problem;
    const bool repays = problem->kind == MC_DENSE
                            ? tokens > MOST_UNCONVERTED_TOKENS
                            : (double)tokens * problem->hit_rate > MOST_UNCONVERTED_PAIRS;
    if (tokens <= MOST_UNQUANTIZED_TOKENS || (mc_converts_to_bytes(problem) && !repays))
        solved.quantization = (struct mc_quantization){TYPE_NONE};
    return solved;
}

bool mc_rounds_table(const struct mc_problem *problem)
{
    return number_type_of(problem->format.code_type).kind == KIND_FLOAT_TABLE && !problem->precise;
}

int mc_operand_type(const struct mc_problem *problem)
{
    if (problem->quantization.type)
        return problem->quantization.type;
    const int codes = problem->format.code_type;
    const bool f16_holds_codes = terms_of(codes, TYPE_BF16) == 1
                                     ? type_bits(codes) <= 8
                                     : codes == TYPE_F16 || mc_rounds_table(problem);
    return problem->input_type == TYPE_F16 && f16_holds_codes ? TYPE_F16 : TYPE_BF16;
}

int mc_input_terms(const struct mc_problem *problem)
{
    return terms_of(problem->input_type, mc_operand_type(problem));
}

int mc_weight_terms(const struct mc_problem *problem)
{
    return mc_rounds_table(problem) ? 1
                                    : terms_of(problem->format.code_type, mc_operand_type(problem));
}

int mc_column_bytes(const struct mc_problem *problem)
{
    return mc_input_terms(problem) * type_bits(mc_operand_type(problem)) / 8;
}

bool mc_transforms_input(const struct mc_problem *problem)
{
    return problem->norm || problem->gather || problem->unsorted_input ||
           problem->input_type != mc_operand_type(problem);
}

bool mc_must_scale_sums(const struct mc_problem *problem)
{
    const struct record_format *format = &problem->format;
    const int operand = mc_operand_type(problem);
    // Sums of bytes are scaled for each K tile, or once at the end.
    if (problem->quantization.type)
        return !problem->quantization.by_token;
    const bool has_offset = format->offset_type != TYPE_NONE;
    const bool foreign = (format->scale_type != TYPE_NONE && format->scale_type != operand) ||
                         (has_offset && format->offset_type != operand);
    // A rounded offset shifts its whole group, which only small groups are worth.
    if (has_offset && foreign && format->group > 32)
        return true;
    const bool within_f16 = format->super_type == TYPE_F16 || format->scale_type == TYPE_E5M3;
    return problem->precise || (foreign && operand == TYPE_F16 && !within_f16);
}

// The sums of a few tokens are quick to scale. An offset over its super-scale might overflow f16.
bool mc_sums_supers(const struct mc_problem *problem, int tile_tokens)
{
    return problem->format.super_type && tile_tokens > MMA_TOKENS && !problem->precise &&
           (!problem->format.offset_type || mc_operand_type(problem) == TYPE_BF16);
}

struct record_format mc_summed_format(const struct mc_problem *problem, int tile_tokens)
{
    const struct record_format *format = &problem->format;
    return mc_sums_supers(problem, tile_tokens)
               ? (struct record_format){format->code_type, RECORD_COLUMNS, format->super_type}
               : *format;
}

// An expert's load is binomial. It is taken as normal, between whole tokens.
static struct mc_token_tiles grouped_tiles(const struct mc_problem *problem, int tokens,
                                           int tile_tokens, int widths)
{
    const double mean = tokens * problem->hit_rate;
    const double deviation = sqrt(mean * (1 - problem->hit_rate)) + 0.1;
    const double used = 1 - pow(1 - problem->hit_rate, tokens);
    double count = 0, total_width = 0;
    for (int done = 0; done < mean + 4 * deviation; done += tile_tokens)
        for (int i = widths - 1, below = 0; i >= 0; i--) {
            const int width = MMA_TOKENS * wgmma_width(tile_tokens, i);
            const double reached =
                done + below ? erfc((done + below + 0.5 - mean) / deviation / sqrt(2)) / 2 : used;
            count += below ? 0 : reached;
            total_width += reached * (width - below);
            below = width;
        }
    return (struct mc_token_tiles){problem->experts * count, total_width / count,
                                   problem->experts * used};
}

struct mc_token_tiles mc_token_tiles(const struct mc_problem *problem, int tokens, int tile_tokens,
                                     int widths)
{
    if (problem->kind == MC_GROUPED)
        return grouped_tiles(problem, tokens, tile_tokens, widths);
    const double width = MAX(tile_tokens, MMA_TOKENS);
    const double pairs = tokens * problem->hit_rate * problem->experts;
    if (problem->kind == MC_DENSE)
        return (struct mc_token_tiles){(double)ceil_div(tokens, tile_tokens), width, 1};
    return (struct mc_token_tiles){problem->kind == MC_DIRECT_UP ? pairs : tokens, width, pairs};
}

int64_t mc_sorted_rows(int experts, int slots, int64_t tokens)
{
    return tokens * slots + (EXPERT_ROW_ALIGNMENT - 1) * MIN(experts, tokens * slots);
}

int64_t mc_tile_room(int experts, int slots, int64_t tokens, int tile_tokens)
{
    const int64_t pairs = tokens * slots;
    return MIN(pairs, experts + pairs / tile_tokens) + 1;
}
