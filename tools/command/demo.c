// The main job from end to end, with nothing to download.
#include <errno.h>
#include <inttypes.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "bench/bench.h"
#include "command/command.h"
#include "command/save.h"
#include "verify/trial.h"

enum { WIDTH = 4096, GROUP = 128 };
static const int64_t token_counts[] = {1, 16, 256};
enum { COUNTS = sizeof token_counts / sizeof *token_counts };

static int write_and_open(const char *folder, mircuda_checkpoint **checkpoint)
{
    struct mircuda_matrix matrix = random_matrix(
        &(struct random_recipe){MIRCUDA_FORMAT_AWQ, 4, WIDTH, WIDTH, GROUP, MIRCUDA_F16});
    const int status = save_awq_checkpoint(folder, &matrix);
    random_matrix_free(&matrix);
    return status ? status : exit_status(mircuda_checkpoint_open(folder, checkpoint));
}

// `kept` is a new folder, so that no real checkpoint is overwritten, or NULL for a temporary one.
static int make_checkpoint(const char *kept, mircuda_checkpoint **checkpoint)
{
    char folder[PATH_MAX];
    if (kept && mkdir(kept, 0777))
        return input_error("cannot make %s: %s", kept, strerror(errno));
    if (!kept && make_temporary_folder(folder))
        return EXIT_BAD_INPUT;
    const int status = write_and_open(kept ? kept : folder, checkpoint);
    // An open checkpoint has its files mapped and no longer needs their names.
    if (!kept)
        remove_folder(folder);
    return status;
}

static int show_on_gpu(const mircuda_device *device, const struct mircuda_matrix *matrix)
{
    printf("On %s, with BF16 activations and cold weights:\n\n"
           "tokens   L2 error   plain us   chained us   floor us   floor/chained\n",
           mircuda_device_get_info(device)->name);
    for (int i = 0; i < COUNTS; i++) {
        progress("compiling, checking and timing");
        struct bench_result result;
        RETURN_IF_FAILED(bench_linear_once(matrix, MIRCUDA_BF16, token_counts[i], &result));
        progress_clear();
        printf("%6" PRId64 " %10.2e %10.2f %12.2f %10.2f %14.0f%%\n", token_counts[i], result.error,
               result.plain_us, result.chained_us, result.floor_us,
               100 * result.floor_us / result.chained_us);
    }
    puts("\nThe error is relative to an f64 reference. Chained calls overlap their launches. The "
         "floor\nis the time that the memory or the tensor cores need at the least.");
    return EXIT_OK;
}

static void show_reference(const struct mircuda_weights_params *source)
{
    uint16_t input[WIDTH];
    for (int k = 0; k < WIDTH; k++)
        element_store(input, MIRCUDA_BF16, k, random_bell(random_bits(0, k)));
    struct reference_value *values =
        reference_linear(source, mircuda_linear_params(.input_dtype = MIRCUDA_BF16),
                         mircuda_linear_call(.tokens = 1, .input = input), NULL, WIDTH);
    printf("Ran the f64 reference on one token: %.4f, %.4f, %.4f and %d more outputs.\n",
           values[0].exact, values[1].exact, values[2].exact, WIDTH - 3);
    free(values);
}

static mircuda_status show_without_gpu(const struct mircuda_matrix *matrix)
{
    printf("No GPU can be used: %s\n", mircuda_last_error());
    const struct mircuda_weights_params *source = mircuda_weights_params(.matrices = {matrix});
    show_reference(source);
    progress("compiling for sm_90a");
    mircuda_device *device;
    mircuda_layout *layout = NULL;
    struct mircuda_jit_counters counters;
    mircuda_status status = mircuda_device_open(mircuda_device_params(.architecture = 90), &device);
    if (!status)
        status = mircuda_layout_create(device, source, &layout);
    if (!status)
        status =
            warm_layout(device, mircuda_linear_params(.layout = layout, .input_dtype = MIRCUDA_BF16,
                                                      .max_tokens = token_counts[COUNTS - 1]));
    if (!status)
        status = mircuda_jit_get_counters(device, &counters);
    progress_clear();
    if (!status)
        printf("Compiled the layer's %" PRId64 " kernels for sm_90a (%" PRId64 " were cached).\n"
               "Skipped: running the layer on a GPU, so there is no error or time to show.\n",
               counters.entries, counters.disk_hits);
    mircuda_layout_destroy(layout);
    mircuda_device_close(device);
    return status;
}

int command_demo(int argc, char **argv)
{
    const char *kept = NULL;
    if (parse_arguments(argc, argv, (struct argument[]){{"--keep", &kept}, {0}}))
        return EXIT_USAGE;
    mircuda_checkpoint *checkpoint;
    const int made = make_checkpoint(kept, &checkpoint);
    if (made)
        return made;
    struct mircuda_matrix matrix = {sizeof matrix};
    mircuda_device *device = NULL;
    mircuda_status status = mircuda_checkpoint_matrix(checkpoint, "layer", &matrix);
    if (!status) {
        printf("Wrote and read back an AWQ checkpoint: one %" PRId64 "x%" PRId64
               " layer, %d bits, groups of %" PRId64 ".\n",
               matrix.inputs, matrix.outputs, matrix.bits, matrix.group_size);
        status = mircuda_device_open(NULL, &device);
    }
    if (status == MIRCUDA_ERROR_NO_DEVICE)
        status = show_without_gpu(&matrix);
    const int code = device ? show_on_gpu(device, &matrix) : exit_status(status);
    mircuda_device_close(device);
    mircuda_checkpoint_close(checkpoint);
    return code;
}
