#include <inttypes.h>
#include <stdlib.h>
#include <sys/param.h>

#include "command/command.h"
#include "command/save.h"
#include "trial/trial.h"

enum { REFERENCE_BATCH = 64 };

struct application {
    struct mircuda_matrix matrix;
    struct mircuda_tensor input, output;
    int64_t tokens;
};

static void run_reference(const struct application *job)
{
    const int64_t n = job->matrix.outputs;
    const size_t token_bytes = job->matrix.inputs * mircuda_dtype_size(job->input.dtype);
    for (int64_t first = 0; first < job->tokens; first += REFERENCE_BATCH) {
        progress("token %" PRId64 " of %" PRId64, first + 1, job->tokens);
        const int64_t tokens = MIN(REFERENCE_BATCH, job->tokens - first);
        struct reference_value *values = reference_linear(
            mircuda_weights_params(.matrices = {&job->matrix}),
            mircuda_linear_params(.input_dtype = job->input.dtype),
            mircuda_linear_call(.tokens = tokens,
                                .input = (const char *)job->input.data + first * token_bytes),
            NULL, n);
        for (int64_t i = 0; i < tokens * n; i++)
            element_store((void *)job->output.data, MIRCUDA_F32, first * n + i, values[i].exact);
        free(values);
    }
}

enum { INPUT, OUTPUT, SCRATCH, BUFFERS };

static mircuda_status launch(const struct application *job, const struct trial *layer,
                             mircuda_buffer **buffers)
{
    const size_t bytes[BUFFERS] = {job->input.bytes, job->output.bytes,
                                   mircuda_linear_scratch_bytes(layer->linear, job->tokens)};
    for (int i = 0; i < BUFFERS && bytes[i]; i++)
        RETURN_IF_FAILED(mircuda_buffer_create(
            layer->device,
            mircuda_buffer_params(.dtype = MIRCUDA_U8, .count = bytes[i], .stream = layer->stream,
                                  .from = i == INPUT ? job->input.data : NULL),
            &buffers[i]));
    RETURN_IF_FAILED(mircuda_linear_run(
        layer->linear,
        mircuda_linear_call(.weights = layer->weights, .tokens = job->tokens,
                            .input = mircuda_buffer_data(buffers[INPUT]),
                            .output = mircuda_buffer_data(buffers[OUTPUT]),
                            .scratch = mircuda_buffer_data(buffers[SCRATCH]),
                            .scratch_bytes = bytes[SCRATCH], .stream = layer->stream)));
    return mircuda_buffer_read(buffers[OUTPUT], (void *)job->output.data, bytes[OUTPUT]);
}

static int run_on_gpu(const struct application *job)
{
    mircuda_device *device;
    int status = exit_status(mircuda_device_open(NULL, &device));
    if (!status && job->tokens) {
        progress("packing the weights and preparing the kernels");
        const struct trial_case wanted = {
            .matrix = &job->matrix,
            .options = {.input_dtype = job->input.dtype, .max_tokens = job->tokens}};
        struct trial layer;
        mircuda_buffer *buffers[BUFFERS] = {0};
        status = exit_status(trial_open(&layer, device, &wanted));
        if (!status)
            status = exit_status(launch(job, &layer, buffers));
        for (int i = 0; i < BUFFERS; i++)
            mircuda_buffer_release(buffers[i]);
        trial_close(&layer);
    }
    mircuda_device_close(device);
    return status;
}

static int check_input(const struct mircuda_tensor *input, int64_t inputs)
{
    if (input->dtype != MIRCUDA_BF16 && input->dtype != MIRCUDA_F16 && input->dtype != MIRCUDA_F32)
        return input_error("input: expected BF16, F16 or F32, got %s",
                           mircuda_dtype_name(input->dtype));
    if (input->rank < 1)
        return input_error("input: expected a last dimension of %" PRId64 ", got a scalar", inputs);
    if (input->shape[input->rank - 1] != inputs)
        return input_error("input: expected a last dimension of %" PRId64 ", got %" PRId64, inputs,
                           input->shape[input->rank - 1]);
    return EXIT_OK;
}

static int apply(struct application *job, bool reference, const char *output_path)
{
    if (check_input(&job->input, job->matrix.inputs))
        return EXIT_BAD_INPUT;
    job->tokens = job->input.bytes / mircuda_dtype_size(job->input.dtype) / job->matrix.inputs;
    struct mircuda_tensor *output = &job->output;
    *output = job->input;
    output->name = "output";
    output->dtype = reference ? MIRCUDA_F32 : job->input.dtype;
    output->shape[output->rank - 1] = job->matrix.outputs;
    const size_t token_bytes = job->matrix.outputs * mircuda_dtype_size(output->dtype);
    output->data = allocate(job->tokens, token_bytes);
    output->bytes = job->tokens * token_bytes;

    int status = EXIT_OK;
    if (reference)
        run_reference(job);
    else
        status = run_on_gpu(job);
    progress_clear();
    if (!status)
        status = save_tensors(output_path, output, 1);
    free((void *)output->data);
    return status;
}

int command_apply(int argc, char **argv)
{
    const char *path = NULL, *layer = NULL, *input = NULL, *output = NULL, *reference = NULL;
    const struct argument arguments[] = {{"DIR", &path, true},
                                         {"LAYER", &layer, true},
                                         {"--input", &input, true},
                                         {"--output", &output, true},
                                         {"--reference", &reference, .is_switch = true},
                                         {0}};
    if (parse_arguments(argc, argv, arguments))
        return EXIT_USAGE;
    struct application job = {.matrix.struct_size = sizeof job.matrix};
    mircuda_checkpoint *checkpoint = NULL, *input_file = NULL;
    mircuda_status read = mircuda_checkpoint_open(path, &checkpoint);
    if (!read)
        read = mircuda_checkpoint_matrix(checkpoint, layer, &job.matrix);
    if (!read)
        read = mircuda_checkpoint_open(input, &input_file);
    if (!read)
        read = mircuda_checkpoint_tensor(input_file, "input", &job.input);
    const int status = read ? exit_status(read) : apply(&job, reference, output);
    mircuda_checkpoint_close(input_file);
    mircuda_checkpoint_close(checkpoint);
    return status;
}
