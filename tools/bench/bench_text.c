#include "bench/bench_text.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "command/command.h"
#include "reference/gguf.h"

enum { LARGEST_DIMENSION = 1 << 24, MOST_TOKENS = 1 << 20 };

int count_axes(const char *form)
{
    int axes = 1;
    for (const char *x = form; (x = strchr(x, 'x')); x++)
        axes++;
    return axes;
}

// Items are separated by commas, and the numbers of an item by x, as in `form`.
static int parse_list(const char *name, const char *text, const char *form, int64_t most, int room,
                      int64_t *numbers, int *count)
{
    const int rank = count_axes(form);
    const char *at = text;
    for (int i = 0; i < rank * room; i++) {
        char *end;
        numbers[i] = strtoll(at, &end, 10);
        const bool last = (i + 1) % rank == 0;
        if (numbers[i] < 1 || numbers[i] > most || !(last ? !*end || *end == ',' : *end == 'x'))
            break;
        *count = (i + 1) / rank;
        if (!*end)
            return EXIT_OK;
        at = end + 1;
    }
    return usage_error("%s: expected up to %d of %s with numbers from 1 to %" PRId64 ", got \"%s\"",
                       name, room, form, most, text);
}

int parse_shapes(const char *text, const char *form, int64_t *numbers, int *count)
{
    return parse_list("--shape", text, form, LARGEST_DIMENSION, MOST_SHAPES, numbers, count);
}

int parse_tokens(const char *text, int64_t *tokens, int *count)
{
    return parse_list("--tokens", text, "1,16", MOST_TOKENS, MOST_COUNTS, tokens, count);
}

int parse_contexts(const char *positions, const char *capacity, struct bench_contexts *contexts)
{
    RETURN_IF_FAILED(
        parse_count("--capacity", capacity, MIRCUDA_ATTENTION_MAX_POSITIONS, &contexts->capacity));
    return parse_list("--context", positions ? positions : "1024", "128,1024",
                      capacity ? contexts->capacity : MIRCUDA_ATTENTION_MAX_POSITIONS, MOST_COUNTS,
                      contexts->positions, &contexts->count);
}

int check_sequences(int64_t sequences, mircuda_dtype dtype)
{
    if (sequences > MIRCUDA_ATTENTION_MAX_SEQUENCES)
        return usage_error("--tokens: expected at most %d sequences, got %" PRId64,
                           MIRCUDA_ATTENTION_MAX_SEQUENCES, sequences);
    if (dtype == MIRCUDA_F32)
        return usage_error("--dtype: expected bf16 or f16 for attention, got f32");
    return EXIT_OK;
}

int check_first_pass(const char *option, int bits)
{
    if (bits < 2 || bits == 7 || bits > 8)
        return usage_error("%s: expected 2 to 6, or 8 for FP8, got %d", option, bits);
    return EXIT_OK;
}

// Formats that bring their own bits and group, as do GGUF's types.
static bool find_fixed_recipe(const char *name, struct random_recipe *recipe)
{
    static const struct {
        const char *name;
        struct random_recipe recipe;
    } fixed[] = {
        {"mxfp4", {MIRCUDA_FORMAT_MXFP4, .group_size = 32, MIRCUDA_U8}},
        {"nvfp4",
         {MIRCUDA_FORMAT_NVFP4, .group_size = 16, MIRCUDA_F8_E4M3, .global = GLOBAL_FACTOR}},
        {"mxfp8", {MIRCUDA_FORMAT_FP8, .group_size = 32, MIRCUDA_U8}},
        {"nf4", {MIRCUDA_FORMAT_BITSANDBYTES_4BIT, .group_size = 64, MIRCUDA_F32}},
    };
    for (size_t i = 0; i < sizeof fixed / sizeof *fixed; i++)
        if (!strcmp(name, fixed[i].name)) {
            *recipe = fixed[i].recipe;
            return true;
        }
    *recipe = (struct random_recipe){mircuda_format_named(name)};
    return gguf_type_of(recipe->format);
}

static int parse_format(const char *text, mircuda_format *format)
{
    *format = mircuda_format_named(text);
    if (*format && !is_fp4(*format) && *format != MIRCUDA_FORMAT_BITSANDBYTES_4BIT)
        return EXIT_OK;
    return usage_error(
        "--format: expected a name such as awq, gptq, mlx, mxfp4, nvfp4, nf4 or q4_k, got \"%s\"",
        text);
}

// Each format gets the type of scale that its checkpoints have.
int parse_recipe(const char *format, const char *bits, const char *group, bool act_order,
                 mircuda_dtype dtype, struct random_recipe *recipe)
{
    if (format && find_fixed_recipe(format, recipe))
        return bits || group || act_order
                   ? usage_error("--format %s: --bits, --group and --act-order do not apply",
                                 format)
                   : EXIT_OK;
    int64_t width = 4;
    recipe->group_size = group && !strcmp(group, "-1") ? -1 : 128;
    if (parse_count("--bits", bits, 16, &width) ||
        (recipe->group_size > 0 &&
         parse_count("--group", group, LARGEST_DIMENSION, &recipe->group_size)))
        return EXIT_USAGE;
    recipe->bits = (int32_t)width;
    recipe->order = act_order ? ORDER_SHUFFLED : ORDER_NONE;
    recipe->format = width == 16                ? MIRCUDA_FORMAT_PLAIN
                     : width == 5 || width == 6 ? MIRCUDA_FORMAT_COMPRESSED_TENSORS
                                                : MIRCUDA_FORMAT_GPTQ_V2;
    if (format && parse_format(format, &recipe->format))
        return EXIT_USAGE;
    // Checkpoints with 8 bits and a scale for each row have no zero points.
    if (!format && !act_order && width == 8 && recipe->group_size < 0)
        recipe->format = MIRCUDA_FORMAT_INT_QUANTIZED;
    recipe->symmetric = recipe->format == MIRCUDA_FORMAT_INT_QUANTIZED;
    recipe->scale_dtype = recipe->format <= MIRCUDA_FORMAT_MARLIN                      ? MIRCUDA_F16
                          : recipe->format >= MIRCUDA_FORMAT_FP8 && !recipe->symmetric ? MIRCUDA_F32
                                                                                       : dtype;
    recipe->block_rows = is_fp8(recipe->format) && recipe->group_size > 0 ? 128 : 0;
    return EXIT_OK;
}

int parse_activations(const char *text, mircuda_activations *activations)
{
    static const char *const names[] = {[MIRCUDA_ACTIVATIONS_16_BITS] = "16",
                                        [MIRCUDA_ACTIVATIONS_FP8] = "fp8",
                                        [MIRCUDA_ACTIVATIONS_INT8] = "int8"};
    for (*activations = 0; *activations <= MIRCUDA_ACTIVATIONS_INT8; ++*activations)
        if (names[*activations] && !strcmp(text, names[*activations]))
            return EXIT_OK;
    return usage_error("--activations: expected 16, fp8 or int8, got \"%s\"", text);
}
