// Runs a linear layer of a checkpoint on one token of ones: layer DIR [LAYER]
#include <mircuda/mircuda.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define CHECK(call)                                                                                \
    do {                                                                                           \
        if ((call) != MIRCUDA_OK) {                                                                \
            fprintf(stderr, "%s\n", mircuda_last_error());                                         \
            goto cleanup;                                                                          \
        }                                                                                          \
    } while (0)

static float from_bf16(uint16_t half)
{
    const uint32_t bits = (uint32_t)half << 16;
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

int main(int argc, char **argv)
{
    int status = EXIT_FAILURE;
    mircuda_checkpoint *checkpoint = NULL;
    mircuda_device *gpu = NULL;
    mircuda_weights *weights = NULL;
    mircuda_linear *linear = NULL;
    mircuda_buffer *input = NULL, *output = NULL, *scratch = NULL;
    uint16_t *ones = NULL, *results = NULL;

    // Pack the weights on the GPU.
    struct mircuda_matrix matrix = {.struct_size = sizeof matrix};
    CHECK(mircuda_checkpoint_open(argv[1], &checkpoint));
    CHECK(mircuda_checkpoint_matrix(checkpoint, argc > 2 ? argv[2] : "layer", &matrix));
    CHECK(mircuda_device_open(NULL, &gpu));
    CHECK(mircuda_weights_create(gpu, mircuda_weights_params(.matrices = {&matrix}), &weights));

    // Prepare the kernels, and the memory of a call.
    CHECK(mircuda_linear_create(gpu,
                                mircuda_linear_params(.layout = mircuda_weights_layout(weights),
                                                      .input_dtype = MIRCUDA_BF16, .max_tokens = 1),
                                &linear));
    ones = calloc(matrix.inputs, sizeof *ones);
    results = calloc(matrix.outputs, sizeof *results);
    if (!ones || !results) {
        perror("calloc");
        goto cleanup;
    }
    for (int64_t k = 0; k < matrix.inputs; k++)
        ones[k] = 0x3f80; // 1 in BF16
    CHECK(mircuda_buffer_create(
        gpu, mircuda_buffer_params(.dtype = MIRCUDA_BF16, .count = matrix.inputs, .from = ones),
        &input));
    CHECK(mircuda_buffer_create(
        gpu, mircuda_buffer_params(.dtype = MIRCUDA_BF16, .count = matrix.outputs), &output));
    const size_t scratch_bytes = mircuda_linear_scratch_bytes(linear, 1);
    if (scratch_bytes > 0)
        CHECK(mircuda_buffer_create(
            gpu, mircuda_buffer_params(.dtype = MIRCUDA_U8, .count = scratch_bytes), &scratch));

    // Run. Reading the output waits for the GPU.
    CHECK(mircuda_linear_run(linear, mircuda_linear_call(.weights = weights, .tokens = 1,
                                                         .input = mircuda_buffer_data(input),
                                                         .output = mircuda_buffer_data(output),
                                                         .scratch = mircuda_buffer_data(scratch),
                                                         .scratch_bytes = scratch_bytes)));
    CHECK(mircuda_buffer_read(output, results, matrix.outputs * sizeof *results));
    printf("%g ... %g\n", from_bf16(results[0]), from_bf16(results[matrix.outputs - 1]));
    status = EXIT_SUCCESS;

cleanup:
    free(results);
    free(ones);
    mircuda_buffer_release(scratch);
    mircuda_buffer_release(output);
    mircuda_buffer_release(input);
    mircuda_linear_destroy(linear);
    mircuda_weights_destroy(weights);
    mircuda_device_close(gpu);
    mircuda_checkpoint_close(checkpoint);
    return status;
}
