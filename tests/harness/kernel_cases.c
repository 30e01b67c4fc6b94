#include "harness/kernel_cases.h"

struct exercise_case matrix_case(const struct exercise_kind *kind, int64_t tokens, int64_t inputs,
                                 int64_t outputs)
{
    return (struct exercise_case){
        kind, tokens, MIRCUDA_BF16, common_layer(inputs, outputs), .top_k = 5, .multiplier = 0.7f};
}

struct exercise_case mixture_case(const struct exercise_kind *kind, int64_t tokens, int64_t hidden,
                                  int64_t width, int32_t experts, int32_t top_k)
{
    struct moe_case layer = common_mixture(MIRCUDA_MOE_FROM_SCORES);
    layer.recipe.hidden = hidden;
    layer.recipe.width = width;
    layer.recipe.routing.experts = experts;
    layer.recipe.routing.top_k = top_k;
    layer.recipe.shared_width = layer.recipe.shared_gate = layer.options.residual = false;
    return (struct exercise_case){kind, tokens, MIRCUDA_BF16, .mixture = layer};
}

struct exercise_case gathered(struct exercise_case asked)
{
    asked.layer.recipes[0].order = asked.mixture.recipe.up.order = ORDER_SHUFFLED;
    return asked;
}

struct exercise_case with_fp8(struct exercise_case asked)
{
    struct random_recipe *recipe =
        asked.mixture.recipe.up.format ? &asked.mixture.recipe.up : asked.layer.recipes;
    *recipe = (struct random_recipe){MIRCUDA_FORMAT_FP8,
                                     .inputs = recipe->inputs,
                                     recipe->outputs,
                                     128,
                                     MIRCUDA_F32,
                                     .block_rows = 128,
                                     .fp8_input = MIRCUDA_FP8_INPUT_SCALED};
    return asked;
}

struct exercise_case with_norm(struct exercise_case asked)
{
    asked.layer.options.rms_norm = asked.layer.options.residual = true;
    return asked;
}

struct exercise_case from_input(struct exercise_case asked)
{
    asked.mixture.options.start = MIRCUDA_MOE_FROM_INPUT;
    asked.mixture.recipe.shared_width = asked.mixture.recipe.width;
    asked.mixture.recipe.shared_gate = asked.mixture.options.residual = true;
    return asked;
}

struct exercise_case of_type(mircuda_dtype dtype, struct exercise_case asked)
{
    asked.dtype = dtype;
    return asked;
}

struct exercise_case of_kind(mircuda_experts_kind kind, struct exercise_case asked)
{
    asked.experts = kind;
    return asked;
}

struct exercise_case repertoire(int index)
{
    const struct exercise_case all[] = {
        matrix_case(&linear_kind, 1, 4096, 136),
        matrix_case(&linear_kind, 13, 4096, 136),
        matrix_case(&linear_kind, 70, 1160, 136),
        matrix_case(&linear_kind, 3, 333, 75),
        with_norm(matrix_case(&linear_kind, 2, 1160, 136)),
        gathered(matrix_case(&linear_kind, 20, 1160, 136)),
        of_type(MIRCUDA_F32, matrix_case(&linear_kind, 9, 1160, 136)),
        with_fp8(matrix_case(&linear_kind, 70, 1160, 136)),
        gathered(matrix_case(&dequantize_kind, 9, 333, 75)),
        matrix_case(&normalize_kind, 5, 2816, 0),
        matrix_case(&quantize_kind, 37, 328, 0),
        matrix_case(&refine_kind, 2, 328, 2100),
        matrix_case(&head_kind, 2, 136, 1100),
        matrix_case(&head_kind, 1, 131, 300),
        mixture_case(&select_kind, 9, 0, 0, 60, 4),
        of_kind(MIRCUDA_EXPERTS_PAIR, mixture_case(&experts_kind, 18, 264, 72, 4, 2)),
        of_kind(MIRCUDA_EXPERTS_GATED, mixture_case(&experts_kind, 2, 264, 72, 4, 2)),
        of_kind(MIRCUDA_EXPERTS_REDUCE, mixture_case(&experts_kind, 2, 136, 264, 4, 2)),
        from_input(mixture_case(&moe_kind, 1, 264, 136, 4, 2)),
        mixture_case(&moe_kind, 3, 264, 136, 36, 33), // one block selects and sorts
        mixture_case(&moe_kind, 24, 264, 136, 4, 2),
        gathered(mixture_case(&moe_kind, 18, 264, 136, 4, 2)),
    };
    _Static_assert(LENGTH(all) == REPERTOIRE, "the header counts them");
    return all[index];
}
