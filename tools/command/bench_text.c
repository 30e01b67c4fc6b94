#include "command/bench_text.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "command/command.h"

enum { LARGEST_DIMENSION = 1 << 24, MOST_TOKENS = 1 << 20 };

// Items are separated by commas, and the numbers of an item by x, as in `form`.
static int parse_list(const char *name, const char *text, const char *form, int64_t most, int room,
                      int64_t *numbers, int *count)
{
    int rank = 1;
    for (const char *x = form; (x = strchr(x, 'x')); x++)
        rank++;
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

static int parse_format(const char *text, mircuda_format *format)
{
    for (*format = MIRCUDA_FORMAT_AWQ; strcmp(mircuda_format_name(*format), "none") != 0; ++*format)
        if (!strcmp(text, mircuda_format_name(*format)))
            return EXIT_OK;
    return usage_error("--format: expected a name such as awq, gptq or mlx, got \"%s\"", text);
}

// Each format gets the type of scale that its checkpoints have.
int parse_recipe(const char *format, const char *bits, const char *group, bool act_order,
                 mircuda_dtype dtype, struct random_recipe *recipe)
{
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
    recipe->scale_dtype = recipe->format <= MIRCUDA_FORMAT_MARLIN ? MIRCUDA_F16
                          : recipe->format >= MIRCUDA_FORMAT_FP8  ? MIRCUDA_F32
                                                                  : dtype;
    recipe->block_rows = is_fp8(recipe->format) ? 128 : 0;
    return EXIT_OK;
}

void bench_print_header(bool csv, const struct bench_gpu *gpu)
{
    if (csv)
        puts("op,shape,tokens,plain_us,chained_us,floor_us,error");
    else
        printf("%s, microseconds a call\n%-16s %7s %10s %10s %10s %10s\n",
               mircuda_device_get_info(gpu->devices[PLAIN])->name, "shape", "tokens", "plain",
               "chained", "floor", "error");
}

int bench_print_row(bool csv, const char *operation, const char *shape, int64_t tokens,
                    const struct bench_result *result)
{
    progress_clear();
    if (isnan(result->error))
        return EXIT_BAD_INPUT;
    if (csv)
        printf("%s,", operation);
    printf(csv ? "%s,%" PRId64 ",%.2f,%.2f,%.2f,%.1e\n"
               : "%-16s %7" PRId64 " %10.2f %10.2f %10.2f %10.1e\n",
           shape, tokens, result->plain_us, result->chained_us, result->floor_us, result->error);
    fflush(stdout);
    return EXIT_OK;
}
