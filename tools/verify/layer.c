// From a case to packed weights and a prepared operation.
#include <string.h>

#include "verify/trial.h"

mircuda_status trial_upload_matrix(struct device_matrix *to, mircuda_device *device, void *stream,
                                   const struct mircuda_matrix *matrix)
{
    *to = (struct device_matrix){*matrix};
    struct mircuda_tensor *tensors[MATRIX_TENSOR_COUNT] = MATRIX_TENSORS(&to->matrix);
    for (int i = 0; i < MATRIX_TENSOR_COUNT; i++) {
        struct mircuda_tensor *tensor = tensors[i];
        struct guarded *copy = &to->copies[i];
        if (!tensor->data || tensor == &to->matrix.table) // the host reads that
            continue;
        const struct placement shifted = {.shift = mircuda_dtype_size(tensor->dtype)};
        RETURN_IF_FAILED(
            guarded_create(copy, device, stream, MIRCUDA_U8, 1, tensor->bytes, shifted));
        memcpy(guarded_row(copy, 0), tensor->data, tensor->bytes);
        RETURN_IF_FAILED(guarded_upload(copy));
        tensor->data = copy->data;
        tensor->on_device = true;
    }
    return MIRCUDA_OK;
}

void trial_release_matrix(struct device_matrix *matrix)
{
    for (int i = 0; i < MATRIX_TENSOR_COUNT; i++)
        guarded_destroy(&matrix->copies[i]);
}

static mircuda_status provide_memory(struct trial *trial, struct mircuda_weights_params *params)
{
    mircuda_layout *layout;
    RETURN_IF_FAILED(mircuda_layout_create(trial->device, params, &layout));
    params->memory_bytes = mircuda_layout_bytes(layout);
    mircuda_layout_destroy(layout);
    RETURN_IF_FAILED(guarded_create(&trial->memory, trial->device, trial->stream, MIRCUDA_U8, 1,
                                    params->memory_bytes, (struct placement){0}));
    params->memory = trial->memory.data;
    return guarded_upload(&trial->memory);
}

static mircuda_status pack(struct trial *trial, const struct trial_case *layer,
                           struct device_matrix *uploaded)
{
    struct mircuda_weights_params params = trial->source;
    for (int i = 0; layer->from_device && i < MIRCUDA_MAX_JOINED && params.matrices[i]; i++) {
        RETURN_IF_FAILED(
            trial_upload_matrix(&uploaded[i], trial->device, trial->stream, params.matrices[i]));
        params.matrices[i] = &uploaded[i].matrix;
    }
    if (layer->own_memory)
        RETURN_IF_FAILED(provide_memory(trial, &params));
    RETURN_IF_FAILED(mircuda_weights_create(trial->device, &params, &trial->weights));
    return guarded_download(&trial->memory);
}

mircuda_status trial_open(struct trial *trial, mircuda_device *device,
                          const struct trial_case *layer)
{
    *trial = (struct trial){device, layer->stream, .options = layer->options,
                            .own_stream = !layer->stream};
    if (trial->own_stream)
        RETURN_IF_FAILED(mircuda_stream_create(device, &trial->stream));
    trial->source =
        *mircuda_weights_params(.matrices = {layer->matrix},
                                .gated = trial_is_gated(layer->options.activation),
                                .first_input = layer->first_input,
                                .input_count = layer->input_count, .stream = trial->stream);
    for (int i = 0; i < MIRCUDA_MAX_JOINED && layer->recipes[i].format; i++) {
        struct random_recipe recipe = layer->recipes[i];
        recipe.seed = random_bits(recipe.seed, i); // equal recipes must not give equal members
        trial->generated[i] = random_matrix(&recipe);
        trial->source.matrices[i] = &trial->generated[i];
    }

    struct device_matrix uploaded[MIRCUDA_MAX_JOINED] = {0};
    const mircuda_status status = pack(trial, layer, uploaded);
    for (int i = 0; i < MIRCUDA_MAX_JOINED; i++)
        trial_release_matrix(&uploaded[i]);
    if (status || !trial->options.input_dtype)
        return status;
    trial->options.struct_size = sizeof trial->options;
    trial->options.layout = mircuda_weights_layout(trial->weights);
    return mircuda_linear_create(device, &trial->options, &trial->linear);
}

void trial_close(struct trial *trial)
{
    if (trial->stream)
        mircuda_stream_synchronize(trial->device, trial->stream);
    mircuda_linear_destroy(trial->linear);
    mircuda_weights_destroy(trial->weights);
    guarded_destroy(&trial->memory);
    if (trial->own_stream)
        mircuda_stream_destroy(trial->device, trial->stream);
    for (int i = 0; i < MIRCUDA_MAX_JOINED; i++)
        random_matrix_free(&trial->generated[i]);
    *trial = (struct trial){0};
}
