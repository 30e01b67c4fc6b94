#include "command/command.h"

#include <getopt.h>
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <strings.h>
#include <unistd.h>

enum { MAX_OPTIONS = 32 };

void progress_clear(void)
{
    if (isatty(STDERR_FILENO))
        fputs("\r\033[K", stderr);
}

__attribute__((nonnull(2))) static void print_line(const char *start, const char *format,
                                                   va_list values, const char *end)
{
    flockfile(stderr);
    progress_clear();
    fputs(start, stderr);
    vfprintf(stderr, format, values);
    fputs(end, stderr);
    funlockfile(stderr);
}

void complain(const char *format, ...)
{
    va_list values;
    va_start(values, format);
    print_line("mircuda: ", format, values, "\n");
    va_end(values);
}

void progress(const char *format, ...)
{
    va_list values;
    va_start(values, format);
    if (isatty(STDERR_FILENO))
        print_line("", format, values, "");
    va_end(values);
}

static int parse_options(int argc, char **argv, const struct argument *arguments)
{
    struct option options[MAX_OPTIONS + 1] = {0};
    const char **values[MAX_OPTIONS];
    int count = 0;
    for (const struct argument *each = arguments; each->name && count < MAX_OPTIONS; each++) {
        if (each->name[0] != '-')
            continue;
        values[count] = each->value;
        options[count++] =
            (struct option){each->name + 2, each->is_switch ? no_argument : required_argument};
    }
    for (int found, index; (found = getopt_long(argc, argv, ":", options, &index)) != -1;) {
        if (found == ':')
            return usage_error("%s: expected a value", argv[optind - 1]);
        if (found && optopt)
            return usage_error("unknown option -%c", optopt);
        if (found)
            return usage_error("unknown option %s", argv[optind - 1]);
        *values[index] = optarg ? optarg : "";
    }
    return EXIT_OK;
}

int parse_arguments(int argc, char **argv, const struct argument *arguments)
{
    if (parse_options(argc, argv, arguments))
        return EXIT_USAGE;
    for (const struct argument *each = arguments; each->name; each++) {
        if (each->name[0] != '-' && optind < argc)
            *each->value = argv[optind++];
        if (each->required && !*each->value)
            return usage_error("%s is missing", each->name);
    }
    return optind < argc ? usage_error("unexpected argument \"%s\"", argv[optind]) : EXIT_OK;
}

int parse_dtype(const char *text, mircuda_dtype *dtype)
{
    if (!text)
        return EXIT_OK;
    for (*dtype = MIRCUDA_BF16; *dtype <= MIRCUDA_F32; ++*dtype)
        if (!strcasecmp(text, mircuda_dtype_name(*dtype)))
            return EXIT_OK;
    return usage_error("--dtype: expected bf16, f16 or f32, got \"%s\"", text);
}

int parse_count(const char *name, const char *text, int64_t most, int64_t *count)
{
    if (!text)
        return EXIT_OK;
    char *end;
    *count = strtoll(text, &end, 10);
    if (*end || *count < 1 || *count > most)
        return usage_error("%s: expected a number from 1 to %" PRId64 ", got \"%s\"", name, most,
                           text);
    return EXIT_OK;
}

int open_model(const char *path, mircuda_checkpoint **checkpoint, mircuda_dtype *dtype)
{
    const int status = exit_status(mircuda_checkpoint_open(path, checkpoint));
    if (status)
        return status;
    if (!mircuda_checkpoint_layer_count(*checkpoint) &&
        !mircuda_checkpoint_block_count(*checkpoint)) {
        mircuda_checkpoint_close(*checkpoint);
        return input_error("%s: expected quantized layers or MoE blocks, found none", path);
    }
    if (!*dtype)
        *dtype = mircuda_checkpoint_dtype(*checkpoint);
    if (!*dtype)
        *dtype = MIRCUDA_BF16;
    return EXIT_OK;
}

static int compare_doubles(const void *a, const void *b)
{
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

double median(double *values, int count)
{
    qsort(values, count, sizeof *values, compare_doubles);
    return values[count / 2];
}
