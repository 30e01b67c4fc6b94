#include "harness/random_cases.h"

#include <math.h>
#include <stdlib.h>

int64_t test_setting(const char *name, int64_t otherwise)
{
    const char *text = getenv(name);
    return text && *text ? strtoll(text, NULL, 0) : otherwise;
}

uint64_t draw_bits(struct rng *rng)
{
    return random_bits(rng->seed, rng->draws++);
}

int64_t between(struct rng *rng, int64_t least, int64_t most)
{
    return least + (int64_t)(draw_bits(rng) % (most - least + 1));
}

bool one_in(struct rng *rng, int chances)
{
    return draw_bits(rng) % chances == 0;
}

int64_t common_multiple(int64_t a, int64_t b)
{
    int64_t multiple = a;
    while (multiple % b)
        multiple += a;
    return multiple;
}

mircuda_dtype draw_type(struct rng *rng)
{
    return PICK(rng, MIRCUDA_BF16, MIRCUDA_F16, MIRCUDA_F32);
}

int64_t draw_tokens(struct rng *rng, int64_t most, int number, int calls)
{
    const double share = (number + sqrt(random_uniform(draw_bits(rng)))) / calls;
    return (int64_t)pow(most + 1, share);
}

void draw_groups(struct rng *rng, struct mircuda_routing *routing)
{
    routing->groups = PICK(rng, 2, 4, 8, 32);
    routing->experts = roundup(routing->experts, routing->groups);
    const int least = howmany(routing->top_k, routing->experts / routing->groups);
    routing->top_groups = between(rng, least, MAX(least, routing->groups / 2));
}

#define FORMAT(name) MIRCUDA_FORMAT_##name

static const struct random_recipe decoder_recipes[] = {
    {FORMAT(MXFP4), .group_size = 32, MIRCUDA_U8, MIRCUDA_BF16},
    {FORMAT(NVFP4), .group_size = 16, MIRCUDA_F8_E4M3, MIRCUDA_BF16, .global = GLOBAL_FACTOR},
    {FORMAT(FP8), .group_size = 32, MIRCUDA_U8},
    {FORMAT(BITSANDBYTES_4BIT), .group_size = 64, MIRCUDA_U8},
    {GGUF_FORMAT(Q4_K), .bias_dtype = MIRCUDA_F32},
    {GGUF_FORMAT(Q6_K)},
    {GGUF_FORMAT(Q2_K)},
    {GGUF_FORMAT(IQ4_XS)},
    {GGUF_FORMAT(IQ2_XS)},

    {FORMAT(MXFP4), .group_size = 32, MIRCUDA_F8_E8M0},
    {FORMAT(NVFP4), .group_size = 16, MIRCUDA_F8_E4M3, .global = GLOBAL_DIVISOR},
    {FORMAT(NVFP4), .group_size = 16, MIRCUDA_U8},
    {FORMAT(NVFP4), .group_size = 32, MIRCUDA_U8, .global = GLOBAL_MAXIMUM},
    {FORMAT(NVFP4_TRANSPOSED), .group_size = 16, MIRCUDA_F8_E4M3, .global = GLOBAL_FACTOR},
    {FORMAT(INT_QUANTIZED), 8, .group_size = -1, MIRCUDA_BF16, .symmetric = true},
    {FORMAT(INT_QUANTIZED), 4, .group_size = 128, MIRCUDA_F16, MIRCUDA_F16},
    {FORMAT(BITSANDBYTES_4BIT), .group_size = 64, MIRCUDA_F32},
    {FORMAT(BITSANDBYTES_4BIT), .group_size = 128, MIRCUDA_F32, MIRCUDA_F16, .symmetric = true},
    {GGUF_FORMAT(NVFP4), .global = GLOBAL_FACTOR},
};

// After those recipes come the GGUF types that they lack.
static struct random_recipe decoder_recipe(int index)
{
    if (index < LENGTH(decoder_recipes))
        return decoder_recipes[index];
    index -= LENGTH(decoder_recipes);
    for (const struct gguf_type *type = gguf_types;; type++) {
        bool listed = false;
        for (int i = 0; i < LENGTH(decoder_recipes); i++)
            listed |= gguf_type_of(decoder_recipes[i].format) == type;
        if (!listed && !index--)
            return (struct random_recipe){MIRCUDA_FORMAT_GGUF + type->id};
    }
}

// Only NF4 without nesting keeps to whole groups. The others' run on into the next row.
struct drawn_format decoder_format(int index)
{
    const struct random_recipe recipe = decoder_recipe(index);
    const struct gguf_type *type = gguf_type_of(recipe.format);
    const bool runs_on = recipe.format == FORMAT(BITSANDBYTES_4BIT) &&
                         (recipe.symmetric || recipe.scale_dtype == MIRCUDA_U8);
    const int64_t multiple = type ? type->weights : runs_on ? 1 : MAX(recipe.group_size, 1);
    return (struct drawn_format){recipe, multiple, 1};
}

mircuda_format format_in_turn(uint64_t turn)
{
    return turn % FORMAT_TURNS ? (mircuda_format)(turn % FORMAT_TURNS) : MIRCUDA_FORMAT_GGUF;
}

static struct drawn_format draw_variant(struct rng *rng, mircuda_format format)
{
    for (;;) {
        const struct drawn_format drawn = decoder_format(between(rng, 0, DECODER_FORMATS - 1));
        if (MIN(drawn.recipe.format, MIRCUDA_FORMAT_GGUF) == format)
            return drawn;
    }
}

struct drawn_format draw_format(struct rng *rng, mircuda_format format)
{
    if (is_fp4(format) || format >= MIRCUDA_FORMAT_BITSANDBYTES_4BIT)
        return draw_variant(rng, format);
    struct drawn_format drawn = {{format, .bits = 4}, 1, 1};
    struct random_recipe *recipe = &drawn.recipe;
    recipe->group_size = PICK(rng, 16, 32, 64, 128, 128, 128, 256, -1, 48, 37);
    recipe->scale_dtype = PICK(rng, MIRCUDA_BF16, MIRCUDA_F16, MIRCUDA_F32);
    const enum random_order order =
        PICK(rng, ORDER_NONE, ORDER_NONE, ORDER_ASCENDING, ORDER_SHUFFLED, ORDER_UNEVEN);
    switch (format) {
    case MIRCUDA_FORMAT_MARLIN:
        recipe->group_size = PICK(rng, 128, -1);
        drawn.input_multiple = 128;
        drawn.output_multiple = 256;
        break;
    case MIRCUDA_FORMAT_MLX_AFFINE:
        recipe->bits = PICK(rng, 2, 3, 4, 5, 6, 8);
        drawn.input_multiple = recipe->group_size = PICK(rng, 32, 64, 128);
        break;
    case MIRCUDA_FORMAT_AWQ:
    case MIRCUDA_FORMAT_BOOSTR_AWQ_FLOAT_ZEROS:
    case MIRCUDA_FORMAT_BOOSTR_SEQUENTIAL_OFFSETS:
        drawn.input_multiple = MAX(recipe->group_size, 1);
        drawn.output_multiple = 8;
        break;
    case MIRCUDA_FORMAT_COMPRESSED_TENSORS:
        recipe->bits = PICK(rng, 2, 3, 4, 4, 5, 6, 8, 8);
        recipe->symmetric = one_in(rng, 2);
        recipe->order = order;
        break;
    case MIRCUDA_FORMAT_PLAIN:
    case MIRCUDA_FORMAT_PLAIN_TRANSPOSED:
        recipe->bits = recipe->group_size = 0;
        break;
    case MIRCUDA_FORMAT_INT_QUANTIZED:
        recipe->bits = PICK(rng, 2, 3, 4, 4, 5, 6, 8, 8);
        recipe->symmetric = one_in(rng, 2);
        recipe->block_rows = recipe->group_size < 0 && one_in(rng, 2) ? -1 : 0;
        break;
    case MIRCUDA_FORMAT_FP8:
    case MIRCUDA_FORMAT_FP8_DIVIDING:
    case MIRCUDA_FORMAT_FP8_TRANSPOSED:
        recipe->bits = 0;
        recipe->block_rows = PICK(rng, 128, 128, 1, -1);
        recipe->group_size = recipe->block_rows == 128 ? 128 : -1;
        recipe->activations =
            PICK(rng, 0, MIRCUDA_ACTIVATIONS_FP8_BLOCKS, MIRCUDA_ACTIVATIONS_FP8_UE8M0);
        if (format == MIRCUDA_FORMAT_FP8 && recipe->block_rows == 1 && !recipe->activations)
            return draw_variant(rng, format); // MXFP8
        break;
    default:
        if (format != MIRCUDA_FORMAT_BOOSTR_GPTQ_UNWRAPPED_ZEROS)
            recipe->bits = PICK(rng, 2, 3, 4, 8);
        recipe->order = order;
    }
    return drawn;
}

struct placement draw_placement(struct rng *rng, bool aligned)
{
    if (one_in(rng, 2))
        return (struct placement){0};
    const int64_t unit = aligned || one_in(rng, 2) ? 8 : 1;
    const int64_t padding = unit * between(rng, 0, 9);
    return (struct placement){padding, unit * between(rng, 0, 3)};
}
