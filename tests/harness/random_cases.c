#include "harness/random_cases.h"

#include <math.h>
#include <stdlib.h>
#include <sys/param.h>

int64_t test_setting(const char *name, int64_t otherwise)
{
    const char *text = getenv(name);
    return text && *text ? strtoll(text, NULL, 0) : otherwise;
}

uint64_t throw_bits(struct dice *dice)
{
    return random_bits(dice->seed, dice->throws++);
}

int64_t between(struct dice *dice, int64_t least, int64_t most)
{
    return least + (int64_t)(throw_bits(dice) % (most - least + 1));
}

bool one_in(struct dice *dice, int chances)
{
    return throw_bits(dice) % chances == 0;
}

int64_t common_multiple(int64_t a, int64_t b)
{
    int64_t multiple = a;
    while (multiple % b)
        multiple += a;
    return multiple;
}

mircuda_dtype draw_type(struct dice *dice)
{
    return PICK(dice, MIRCUDA_BF16, MIRCUDA_F16, MIRCUDA_F32);
}

int64_t draw_tokens(struct dice *dice, int64_t most, int number, int calls)
{
    const double place = (number + sqrt(random_uniform(throw_bits(dice)))) / calls;
    return (int64_t)pow(most + 1, place);
}

void draw_groups(struct dice *dice, struct mircuda_routing *routing)
{
    routing->groups = PICK(dice, 2, 4, 8, 32);
    routing->experts = roundup(routing->experts, routing->groups);
    const int least = howmany(routing->top_k, routing->experts / routing->groups);
    routing->top_groups = between(dice, least, MAX(least, routing->groups / 2));
}

struct drawn_format draw_format(struct dice *dice, mircuda_format format)
{
    struct drawn_format drawn = {{format, .bits = 4}, 1, 1};
    struct random_recipe *recipe = &drawn.recipe;
    recipe->group_size = PICK(dice, 16, 32, 64, 128, 128, 128, 256, -1, 48, 37);
    recipe->scale_dtype = PICK(dice, MIRCUDA_BF16, MIRCUDA_F16, MIRCUDA_F32);
    const enum random_order order =
        PICK(dice, ORDER_NONE, ORDER_NONE, ORDER_ASCENDING, ORDER_SHUFFLED, ORDER_UNEVEN);
    switch (format) {
    case MIRCUDA_FORMAT_MARLIN:
        recipe->group_size = PICK(dice, 128, -1);
        drawn.input_multiple = 128;
        drawn.output_multiple = 256;
        break;
    case MIRCUDA_FORMAT_MLX_AFFINE:
        recipe->bits = PICK(dice, 2, 3, 4, 5, 6, 8);
        drawn.input_multiple = recipe->group_size = PICK(dice, 32, 64, 128);
        break;
    case MIRCUDA_FORMAT_AWQ:
    case MIRCUDA_FORMAT_BOOSTR_AWQ_FLOAT_ZEROS:
    case MIRCUDA_FORMAT_BOOSTR_SEQUENTIAL_OFFSETS:
        drawn.input_multiple = MAX(recipe->group_size, 1);
        drawn.output_multiple = 8;
        break;
    case MIRCUDA_FORMAT_COMPRESSED_TENSORS:
        recipe->bits = PICK(dice, 2, 3, 4, 4, 5, 6, 8, 8);
        recipe->symmetric = one_in(dice, 2);
        recipe->order = order;
        break;
    case MIRCUDA_FORMAT_PLAIN:
    case MIRCUDA_FORMAT_PLAIN_TRANSPOSED:
        recipe->bits = recipe->group_size = 0;
        break;
    case MIRCUDA_FORMAT_FP8:
        recipe->bits = 0;
        recipe->block_rows = PICK(dice, 128, 128, 1, -1);
        recipe->group_size = recipe->block_rows == 128 ? 128 : -1;
        recipe->fp8_input =
            PICK(dice, 0, MIRCUDA_FP8_INPUT_SCALED, MIRCUDA_FP8_INPUT_POWERS_OF_TWO);
        break;
    default:
        if (format != MIRCUDA_FORMAT_BOOSTR_GPTQ_UNWRAPPED_ZEROS)
            recipe->bits = PICK(dice, 2, 3, 4, 8);
        recipe->order = order;
    }
    return drawn;
}

struct placement draw_placement(struct dice *dice, bool aligned)
{
    if (one_in(dice, 2))
        return (struct placement){0};
    const int64_t unit = aligned || one_in(dice, 2) ? 8 : 1;
    const int64_t padding = unit * between(dice, 0, 9);
    return (struct placement){padding, unit * between(dice, 0, 3)};
}
