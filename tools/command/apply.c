#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#include "command/command.h"
#include "command/save.h"
#include "verify/moe.h"

enum { REFERENCE_BATCH = 64 };

enum { INPUT, OUTPUT, IDS, SCRATCH, BUFFERS };

// A linear layer or, if the block has experts, an MoE layer.
struct application {
    struct mircuda_matrix matrix;
    struct reference_block block;
    struct mircuda_tensor tensors[SCRATCH];
    int64_t inputs, outputs, tokens;
};

// In F32, which holds every input exactly, so that nothing is rounded to the input's type.
static struct reference_value *compute(const struct application *job, const float *input,
                                       int64_t first, int64_t tokens)
{
    if (!job->block.experts)
        return reference_linear(mircuda_weights_params(.matrices = {&job->matrix}),
                                mircuda_linear_params(.input_dtype = MIRCUDA_F32),
                                mircuda_linear_call(.tokens = tokens, .input = input), NULL,
                                job->outputs);
    struct reference_moe result =
        reference_moe(&job->block, mircuda_moe_params(.dtype = MIRCUDA_F32),
                      mircuda_moe_call(.tokens = tokens, .input = input));
    const int64_t top_k = job->block.common.routing.top_k;
    memcpy((int32_t *)job->tensors[IDS].data + first * top_k, result.route.ids,
           tokens * top_k * sizeof(int32_t));
    reference_route_free(&result.route);
    return result.output;
}

static void run_reference(const struct application *job)
{
    const struct mircuda_tensor *input = &job->tensors[INPUT];
    const size_t token_bytes = job->inputs * mircuda_dtype_size(input->dtype);
    for (int64_t first = 0; first < job->tokens; first += REFERENCE_BATCH) {
        progress("token %" PRId64 " of %" PRId64, first + 1, job->tokens);
        const int64_t tokens = MIN(REFERENCE_BATCH, job->tokens - first);
        float *batch = elements_convert((const char *)input->data + first * token_bytes,
                                        input->dtype, MIRCUDA_F32, tokens * job->inputs);
        struct reference_value *values = compute(job, batch, first, tokens);
        for (int64_t i = 0; i < tokens * job->outputs; i++)
            element_store((void *)job->tensors[OUTPUT].data, MIRCUDA_F32, first * job->outputs + i,
                          values[i].exact);
        free(values);
        free(batch);
    }
}

// One of the two is prepared.
struct on_gpu {
    mircuda_device *device;
    struct trial layer;
    struct moe_trial block;
    mircuda_buffer *buffers[BUFFERS];
};

static mircuda_status prepare(const struct application *job, struct on_gpu *gpu)
{
    const mircuda_dtype dtype = job->tensors[INPUT].dtype;
    if (job->block.experts)
        return moe_open(&gpu->block, gpu->device, NULL,
                        &(struct moe_case){.block = &job->block,
                                           .options = {.dtype = dtype, .max_tokens = job->tokens}});
    return trial_open(
        &gpu->layer, gpu->device,
        &(struct trial_case){.matrix = &job->matrix,
                             .options = {.input_dtype = dtype, .max_tokens = job->tokens}});
}

static mircuda_status launch(const struct application *job, struct on_gpu *gpu)
{
    const mircuda_moe *moe = gpu->block.moe;
    void *stream = moe ? gpu->block.stream : gpu->layer.stream, *at[BUFFERS] = {0};
    const size_t scratch_bytes = moe ? mircuda_moe_scratch_bytes(moe, job->tokens)
                                     : mircuda_linear_scratch_bytes(gpu->layer.linear, job->tokens);
    for (int i = 0; i < BUFFERS; i++) {
        const size_t bytes = i == SCRATCH ? scratch_bytes : job->tensors[i].bytes;
        if (bytes)
            RETURN_IF_FAILED(mircuda_buffer_create(
                gpu->device,
                mircuda_buffer_params(.dtype = MIRCUDA_U8, .count = bytes, .stream = stream,
                                      .from = i == INPUT ? job->tensors[i].data : NULL),
                &gpu->buffers[i]));
        at[i] = mircuda_buffer_data(gpu->buffers[i]);
    }
    if (!moe)
        return mircuda_linear_run(
            gpu->layer.linear,
            mircuda_linear_call(.weights = gpu->layer.weights, .tokens = job->tokens,
                                .input = at[INPUT], .output = at[OUTPUT], .scratch = at[SCRATCH],
                                .scratch_bytes = scratch_bytes, .stream = stream));
    struct mircuda_moe_call call = gpu->block.packed.call;
    call.tokens = job->tokens;
    call.input = at[INPUT];
    call.output = at[OUTPUT];
    call.ids = at[IDS];
    call.scratch = at[SCRATCH];
    call.scratch_bytes = scratch_bytes;
    return mircuda_moe_run(moe, &call);
}

static mircuda_status run_on(const struct application *job, struct on_gpu *gpu)
{
    RETURN_IF_FAILED(mircuda_device_open(NULL, &gpu->device));
    if (!job->tokens)
        return MIRCUDA_OK;
    progress("packing the weights and preparing the kernels");
    RETURN_IF_FAILED(prepare(job, gpu));
    RETURN_IF_FAILED(launch(job, gpu));
    for (int i = OUTPUT; i <= IDS && gpu->buffers[i]; i++)
        RETURN_IF_FAILED(mircuda_buffer_read(gpu->buffers[i], (void *)job->tensors[i].data,
                                             job->tensors[i].bytes));
    return MIRCUDA_OK;
}

static int run_on_gpu(const struct application *job)
{
    struct on_gpu gpu = {0};
    const int status = exit_status(run_on(job, &gpu));
    for (int i = 0; i < BUFFERS; i++)
        mircuda_buffer_release(gpu.buffers[i]);
    trial_close(&gpu.layer);
    moe_close(&gpu.block);
    mircuda_device_close(gpu.device);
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

// The input's shape with another last dimension.
static struct mircuda_tensor new_result(const struct application *job, const char *name,
                                        mircuda_dtype dtype, int64_t width)
{
    struct mircuda_tensor result = job->tensors[INPUT];
    result.name = name;
    result.dtype = dtype;
    result.shape[result.rank - 1] = width;
    result.bytes = job->tokens * width * mircuda_dtype_size(dtype);
    result.data = allocate(result.bytes, 1);
    return result;
}

static int compare_ids(const void *a, const void *b)
{
    return (*(const int32_t *)a > *(const int32_t *)b) -
           (*(const int32_t *)a < *(const int32_t *)b);
}

static int apply(struct application *job, bool reference, const char *output_path)
{
    struct mircuda_tensor *tensors = job->tensors;
    if (job->block.common.token_experts.data)
        return input_error(
            "%s: this block looks its experts up by token, and the input has no tokens",
            job->block.common.token_experts.name);
    if (check_input(&tensors[INPUT], job->inputs))
        return EXIT_BAD_INPUT;
    const mircuda_dtype dtype = tensors[INPUT].dtype;
    const int64_t top_k = job->block.common.routing.top_k;
    job->tokens = tensors[INPUT].bytes / mircuda_dtype_size(dtype) / job->inputs;
    tensors[OUTPUT] = new_result(job, "output", reference ? MIRCUDA_F32 : dtype, job->outputs);
    tensors[IDS] = new_result(job, "topk_ids", MIRCUDA_I32, top_k);

    int status = EXIT_OK;
    if (reference)
        run_reference(job);
    else
        status = run_on_gpu(job);
    progress_clear();
    // Unlike their ranks, the order of their numbers does not hang on the last bit of a score.
    for (int64_t token = 0; token < job->tokens; token++)
        qsort((int32_t *)tensors[IDS].data + token * top_k, top_k, sizeof(int32_t), compare_ids);
    if (!status)
        status = save_tensors(output_path, &tensors[OUTPUT], top_k ? 2 : 1);
    free((void *)tensors[OUTPUT].data);
    free((void *)tensors[IDS].data);
    return status;
}

static mircuda_status read_layer(const mircuda_checkpoint *checkpoint, const char *name,
                                 struct application *job)
{
    for (int64_t i = 0; i < mircuda_checkpoint_block_count(checkpoint); i++)
        if (!strcmp(name, mircuda_checkpoint_block_name(checkpoint, i))) {
            RETURN_IF_FAILED(block_read(checkpoint, name, &job->block));
            job->inputs = job->outputs = job->block.common.router.inputs;
            return MIRCUDA_OK;
        }
    RETURN_IF_FAILED(mircuda_checkpoint_matrix(checkpoint, name, &job->matrix));
    job->inputs = job->matrix.inputs;
    job->outputs = job->matrix.outputs;
    return MIRCUDA_OK;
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
        read = read_layer(checkpoint, layer, &job);
    if (!read)
        read = mircuda_checkpoint_open(input, &input_file);
    if (!read)
        read = mircuda_checkpoint_tensor(input_file, "input", &job.tensors[INPUT]);
    const int status = read ? exit_status(read) : apply(&job, reference, output);
    free(job.block.experts);
    mircuda_checkpoint_close(input_file);
    mircuda_checkpoint_close(checkpoint);
    return status;
}
