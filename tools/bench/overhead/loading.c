// From a checkpoint in the page cache to packed weights, beside a pinned copy.
#include <stdio.h>
#include <stdlib.h>

#include "bench/overhead/overhead.h"
#include "command/save.h"

enum { BLOCKS = 8, KINDS = 7, LAYERS = BLOCKS * KINDS, ROUNDS = 5 };
enum { PINNED_BYTES = 256 << 20 };

// Each spares the library one more cost than the one before.
enum way { FRESH, MAPPED, IN_PLACE, WAYS };
static const char *const way_names[WAYS] = {"creating, from a new checkpoint",
                                            "creating, its pages being mapped",
                                            "repacking, which allocates nothing"};

static int write_checkpoint(const char *folder, double *bytes)
{
    static const int shapes[KINDS][2] = {{HIDDEN, HIDDEN}, {HIDDEN, KV_WIDTH}, {HIDDEN, KV_WIDTH},
                                         {HIDDEN, HIDDEN}, {HIDDEN, INNER},    {HIDDEN, INNER},
                                         {INNER, HIDDEN}};
    struct mircuda_matrix *layers = allocate(LAYERS, sizeof *layers);
    for (int i = 0; i < KINDS; i++) {
        const struct random_recipe recipe = awq_recipe(shapes[i][0], shapes[i][1]);
        layers[i] = random_matrix(&recipe);
        *bytes += BLOCKS * (double)reference_matrix_bytes(&layers[i]);
    }
    for (int i = KINDS; i < LAYERS; i++)
        layers[i] = layers[i - KINDS];
    const int status = save_awq_layers(folder, layers, LAYERS);
    for (int i = 0; i < KINDS; i++)
        random_matrix_free(&layers[i]);
    free(layers);
    return status;
}

static mircuda_status pack_all(mircuda_device *device, const mircuda_checkpoint *checkpoint,
                               mircuda_weights **packed, double *seconds)
{
    const double start = mc_seconds();
    for (int i = 0; i < LAYERS; i++) {
        struct mircuda_matrix *matrix = mircuda_matrix();
        RETURN_IF_FAILED(mircuda_checkpoint_matrix(
            checkpoint, mircuda_checkpoint_layer_name(checkpoint, i), matrix));
        const struct mircuda_weights_params *source = mircuda_weights_params(.matrices = {matrix});
        RETURN_IF_FAILED(packed[i] ? mircuda_weights_repack(packed[i], source)
                                   : mircuda_weights_create(device, source, &packed[i]));
    }
    *seconds = mc_seconds() - start;
    return MIRCUDA_OK;
}

// The pool must give the memory back, or the next round would find it there.
static mircuda_status discard(mircuda_device *device, mircuda_weights **packed)
{
    for (int i = 0; i < LAYERS; i++) {
        mircuda_weights_destroy(packed[i]);
        packed[i] = NULL;
    }
    RETURN_IF_FAILED(mircuda_stream_synchronize(device, NULL));
    return mircuda_pool_trim(device, 0);
}

static mircuda_status load_round(mircuda_device *device, const char *folder, int round,
                                 double seconds[WAYS][ROUNDS])
{
    mircuda_checkpoint *checkpoint;
    RETURN_IF_FAILED(mircuda_checkpoint_open(folder, &checkpoint));
    mircuda_weights *packed[LAYERS] = {0};
    mircuda_status status = MIRCUDA_OK;
    for (enum way way = 0; way < WAYS && !status; way++) {
        status = pack_all(device, checkpoint, packed, &seconds[way][round]);
        if (status || way != MAPPED) {
            const mircuda_status discarded = discard(device, packed);
            status = status ? status : discarded;
        }
    }
    mircuda_checkpoint_close(checkpoint);
    return status;
}

static mircuda_status copy_pinned(mircuda_device *device, double seconds[ROUNDS])
{
    mircuda_pinned *pinned;
    mircuda_buffer *buffer = NULL;
    RETURN_IF_FAILED(mircuda_pinned_create(device, PINNED_BYTES, &pinned));
    mircuda_status status = mircuda_buffer_create(
        device, mircuda_buffer_params(.dtype = MIRCUDA_U8, .count = PINNED_BYTES), &buffer);
    for (int round = 0; round < ROUNDS && !status; round++) {
        const double start = mc_seconds();
        status = mircuda_buffer_upload(buffer, pinned);
        if (!status)
            status = mircuda_stream_synchronize(device, NULL);
        seconds[round] = mc_seconds() - start;
    }
    mircuda_buffer_release(buffer);
    mircuda_pinned_destroy(pinned);
    return status;
}

static void print_rate(const char *name, double bytes, double seconds[ROUNDS])
{
    const double typical = median(seconds, ROUNDS);
    printf("%-36s %9.0f %9.1f %9.1f\n", name, bytes / 1e6, 1e3 * typical, bytes / typical / 1e9);
}

int time_loading(mircuda_device *device, const char *folder)
{
    double bytes = 0, pinned[ROUNDS], seconds[WAYS][ROUNDS];
    int status = write_checkpoint(folder, &bytes);
    if (!status)
        status = exit_status(copy_pinned(device, pinned));
    // The median leaves out the first round, which loads the kernel and pins the staging memory.
    for (int round = 0; round < ROUNDS && !status; round++)
        status = exit_status(load_round(device, folder, round, seconds));
    if (status)
        return status;
    printf("%-36s %9s %9s %9s\n", "Loading AWQ layers", "MB", "ms", "GB/s");
    print_rate("a pinned copy", PINNED_BYTES, pinned);
    for (enum way way = 0; way < WAYS; way++)
        print_rate(way_names[way], bytes, seconds[way]);
    return EXIT_OK;
}
