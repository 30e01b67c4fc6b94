#include "reference/random_block.h"

#include <stdlib.h>

// Routed experts take the sequences from EXPERTS on.
enum sequence { ROUTER, SHARED_GATE, CHOICE_BIAS, EXPERT_SCALE, NORM_WEIGHT, SHARED, EXPERTS };

static struct mircuda_matrix shaped(struct random_recipe recipe, int64_t inputs, int64_t outputs,
                                    uint64_t seed, uint64_t order_seed)
{
    recipe.inputs = inputs;
    recipe.outputs = outputs;
    recipe.seed = seed;
    recipe.order_seed = order_seed;
    return random_matrix(&recipe);
}

static struct random_recipe projection(const struct random_block_recipe *recipe, int sequence,
                                       const struct random_recipe *own)
{
    if (sequence == SHARED && recipe->shared.format)
        return recipe->shared;
    struct random_recipe matrix = own->format ? *own : recipe->up;
    if (recipe->mixed && sequence >= EXPERTS && (sequence - EXPERTS) % 3 == 0) {
        matrix.bias_dtype = MIRCUDA_DTYPE_NONE;
        matrix.order = ORDER_NONE;
    }
    return matrix;
}

static struct mircuda_expert random_expert(const struct random_block_recipe *recipe, int sequence)
{
    const struct random_recipe up = projection(recipe, sequence, &recipe->up);
    const struct random_recipe gate = projection(recipe, sequence, &recipe->gate);
    const struct random_recipe down = projection(recipe, sequence, &recipe->down);
    const int64_t hidden = recipe->hidden,
                  width = sequence == SHARED ? recipe->shared_width : recipe->width;
    const uint64_t seed = random_bits(recipe->seed, sequence);
    struct mircuda_expert expert = {.up = shaped(up, hidden, width, random_bits(seed, 0), ~seed),
                                    .down =
                                        shaped(down, width, hidden, random_bits(seed, 1), -seed)};
    if (recipe->activation != MIRCUDA_ACTIVATION_RELU_SQUARED)
        expert.gate = shaped(gate, hidden, width, random_bits(seed, 2), ~seed);
    return expert;
}

double random_choice_bias_size(const struct mircuda_routing *routing)
{
    return routing->scoring == MIRCUDA_SCORING_SOFTMAX ? 1.0 / routing->experts : 0.1;
}

static struct mircuda_block random_common(const struct random_block_recipe *recipe)
{
    const struct mircuda_routing *routing = &recipe->routing;
    const struct random_recipe router =
        recipe->router.format
            ? recipe->router
            : (struct random_recipe){MIRCUDA_FORMAT_PLAIN, .scale_dtype = MIRCUDA_BF16};
    const uint64_t seed = recipe->seed;
    struct mircuda_block block = {
        .struct_size = sizeof block,
        .routing = *routing,
        .activation = recipe->activation,
        .activation_limit = is_clamped(recipe->activation) ? 1.25f : 0,
        .norm_epsilon = recipe->norm_dtype || recipe->input_norm ? 0.01f : 0,
        .weight_on_input = recipe->weight_on_input,
        .router = shaped(router, recipe->hidden, routing->experts, random_bits(seed, ROUTER), seed),
        .choice_bias =
            random_vector(routing->choice_bias_dtype, routing->experts, 0,
                          random_choice_bias_size(routing), random_bits(seed, CHOICE_BIAS)),
        .expert_scale = random_vector(routing->expert_scale_dtype, routing->experts, 1, 0.25,
                                      random_bits(seed, EXPERT_SCALE)),
        .router_norm_weight = random_vector(recipe->norm_dtype, recipe->hidden, 1, 0.25,
                                            random_bits(seed, NORM_WEIGHT)),
    };
    block.routing.struct_size = sizeof block.routing;
    if (recipe->shared_width)
        block.shared = random_expert(recipe, SHARED);
    if (recipe->shared_gate)
        block.shared_gate = shaped(router, recipe->hidden, 1, random_bits(seed, SHARED_GATE), seed);
    return block;
}

struct reference_block random_block(const struct random_block_recipe *recipe)
{
    const int32_t count = recipe->routing.experts,
                  distinct = recipe->distinct ? recipe->distinct : count;
    struct mircuda_expert *experts = allocate(count, sizeof *experts);
    for (int32_t e = 0; e < count; e++)
        experts[e] = e < distinct ? random_expert(recipe, EXPERTS + e) : experts[e - distinct];
    return (struct reference_block){
        random_common(recipe), experts,
        .norm_weight =
            random_vector(recipe->input_norm ? MIRCUDA_F32 : MIRCUDA_DTYPE_NONE, recipe->hidden, 1,
                          0.25, ~random_bits(recipe->seed, NORM_WEIGHT))};
}

int32_t random_block_distinct(const struct reference_block *block)
{
    int32_t count = 1;
    while (count < block->common.routing.experts &&
           block->experts[count].down.codes.data != block->experts->down.codes.data)
        count++;
    return count;
}

static void free_expert(struct mircuda_expert *expert)
{
    random_matrix_free(&expert->gate);
    random_matrix_free(&expert->up);
    random_matrix_free(&expert->down);
}

void random_block_free(struct reference_block *block)
{
    for (int32_t e = block->experts ? random_block_distinct(block) : 0; e--;)
        free_expert(&block->experts[e]);
    free(block->experts);
    struct mircuda_block *common = &block->common;
    free_expert(&common->shared);
    random_matrix_free(&common->router);
    random_matrix_free(&common->shared_gate);
    free((void *)common->choice_bias.data);
    free((void *)common->expert_scale.data);
    free((void *)common->router_norm_weight.data);
    free((void *)block->norm_weight.data);
    *block = (struct reference_block){0};
}
