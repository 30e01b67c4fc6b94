#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <sys/param.h>

#include "command/command.h"

static void print_layer(const char *name, int width, const struct mircuda_matrix *matrix)
{
    char group[32] = "channel";
    if (matrix->group_size > 0)
        snprintf(group, sizeof group, "%" PRId64, matrix->group_size);
    else if (matrix->block_rows < 0)
        snprintf(group, sizeof group, "tensor");
    printf("%-*s  %-18s  %4d  %7s  %" PRId64 "x%" PRId64 "%s\n", width, name,
           mircuda_format_name(matrix->format),
           matrix->format == MIRCUDA_FORMAT_FP8 ? 8 : matrix->bits, group, matrix->inputs,
           matrix->outputs, matrix->bias.data ? " + bias" : "");
}

int command_inspect(int argc, char **argv)
{
    const char *path = NULL;
    if (parse_arguments(argc, argv, (struct argument[]){{"DIR", &path, true}, {0}}))
        return EXIT_USAGE;
    mircuda_checkpoint *checkpoint;
    const mircuda_status status = mircuda_checkpoint_open(path, &checkpoint);
    if (status)
        return exit_status(status);

    const int64_t count = mircuda_checkpoint_layer_count(checkpoint);
    int width = (int)strlen("layer");
    for (int64_t i = 0; i < count; i++)
        width = MAX(width, (int)strlen(mircuda_checkpoint_layer_name(checkpoint, i)));
    printf("%-*s  %-18s  %4s  %7s  %s\n", width, "layer", "format", "bits", "group", "KxN");
    int64_t refused = 0;
    for (int64_t i = 0; i < count; i++) {
        const char *name = mircuda_checkpoint_layer_name(checkpoint, i);
        struct mircuda_matrix matrix = {sizeof matrix};
        if (exit_status(mircuda_checkpoint_matrix(checkpoint, name, &matrix)))
            refused++;
        else
            print_layer(name, width, &matrix);
    }
    mircuda_checkpoint_close(checkpoint);
    if (refused)
        return input_error("%" PRId64 " of %" PRId64 " layers were refused", refused, count);
    printf("%" PRId64 " quantized layer%s\n", count, count == 1 ? "" : "s");
    return EXIT_OK;
}
