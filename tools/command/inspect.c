#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#include "command/command.h"
#include "verify/moe.h"

static void print_layer(const char *name, int width, const struct mircuda_matrix *matrix)
{
    // A GGUF type's group is its block, and its bits include the scales.
    int32_t block = 0, block_bytes;
    const double bits = mircuda_format_block(matrix->format, &block, &block_bytes)
                            ? 8.0 * block_bytes / block
                            : matrix->bits;
    char group[32] = "channel";
    if (block || matrix->group_size > 0)
        snprintf(group, sizeof group, "%" PRId64, block ? block : matrix->group_size);
    else if (matrix->block_rows < 0)
        snprintf(group, sizeof group, "tensor");
    printf("%-*s  %-18s  %4.3g  %7s  %" PRId64 "x%" PRId64 "%s\n", width, name,
           mircuda_format_name(matrix->format), bits, block || matrix->scales.data ? group : "-",
           matrix->inputs, reference_outputs(mircuda_weights_params(.matrices = {matrix})),
           matrix->bias.data ? " + bias" : "");
}

// The first routed expert stands for all, as a bank holds only those that agree.
static void print_block(const char *name, int width, const struct reference_block *block)
{
    const struct mircuda_block *common = &block->common;
    printf("%-*s  MoE: %s%s\n", width, name, select_label(&common->routing).text,
           common->token_experts.data ? ", looked up by token" : "");
    const struct {
        const char *name;
        const struct mircuda_matrix *matrix;
    } parts[] = {
        {"  router", &common->router},           {"  gate", &block->experts->gate},
        {"  up", &block->experts->up},           {"  down", &block->experts->down},
        {"  shared gate", &common->shared.gate}, {"  shared up", &common->shared.up},
        {"  shared down", &common->shared.down}, {"  shared score", &common->shared_gate},
    };
    for (size_t i = 0; i < sizeof parts / sizeof *parts; i++)
        if (parts[i].matrix->format)
            print_layer(parts[i].name, width, parts[i].matrix);
}

static int inspect_block(const mircuda_checkpoint *checkpoint, const char *name, int width)
{
    struct reference_block block;
    mircuda_moe_layer *layer = NULL;
    int status = exit_status(block_read(checkpoint, name, &block));
    if (!status && mircuda_moe_layer_create(
                       NULL, &block.common, block.experts,
                       mircuda_moe_layer_params(.options = mircuda_moe_params(.start = block_start(
                                                                                  &block.common))),
                       &layer))
        status = input_error("%s: %s", name, mircuda_last_error());
    if (!status)
        print_block(name, width, &block);
    mircuda_moe_layer_destroy(layer);
    free(block.experts);
    return status;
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
    const int64_t blocks = mircuda_checkpoint_block_count(checkpoint);
    int width = (int)strlen(blocks ? "  shared score" : "layer");
    for (int64_t i = 0; i < blocks; i++)
        width = MAX(width, (int)strlen(mircuda_checkpoint_block_name(checkpoint, i)));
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
    for (int64_t i = 0; i < blocks; i++)
        refused += inspect_block(checkpoint, mircuda_checkpoint_block_name(checkpoint, i), width) !=
                   EXIT_OK;
    mircuda_checkpoint_close(checkpoint);
    if (refused)
        return input_error("%" PRId64 " of %" PRId64 " layers were refused", refused,
                           count + blocks);
    printf("%" PRId64 " quantized layer%s and %" PRId64 " MoE block%s\n", count,
           count == 1 ? "" : "s", blocks, blocks == 1 ? "" : "s");
    return EXIT_OK;
}
