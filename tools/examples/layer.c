#include <err.h>
#include <mircuda/mircuda.h>
#include <stdio.h>
#define TRY(call) ((call) ? errx(1, "%s", mircuda_last_error()) : (void)0)
#define NEW(kind, name, ...)                                                                       \
    mircuda_##kind *name;                                                                          \
    TRY(mircuda_##kind##_create(gpu, mircuda_##kind##_params(__VA_ARGS__), &(name)))

int main(int argc, char **argv)
{
    mircuda_checkpoint *model;
    mircuda_device *gpu;
    struct mircuda_matrix matrix = {sizeof matrix};
    TRY(mircuda_checkpoint_open(argv[1], &model) || mircuda_device_open(NULL, &gpu));
    TRY(mircuda_checkpoint_matrix(model, argc > 2 ? argv[2] : "layer", &matrix));
    NEW(weights, w, .matrices = {&matrix});
    NEW(linear, f, .layout = mircuda_weights_layout(w), MIRCUDA_F32, .max_tokens = 1);
    float in[matrix.inputs], out[matrix.outputs];
    for (int k = 0; k < matrix.inputs; k++)
        in[k] = 1;
    NEW(buffer, x, .dtype = MIRCUDA_F32, .count = matrix.inputs, .from = in);
    NEW(buffer, y, .dtype = MIRCUDA_F32, .count = matrix.outputs);
    NEW(buffer, s, .dtype = MIRCUDA_U8, .count = mircuda_linear_scratch_bytes(f, 1));
    TRY(mircuda_linear_run(
        f, mircuda_linear_call(.weights = w, .tokens = 1, .input = mircuda_buffer_data(x),
                               .output = mircuda_buffer_data(y), .scratch = mircuda_buffer_data(s),
                               .scratch_bytes = mircuda_buffer_count(s))));
    TRY(mircuda_buffer_read(y, out, sizeof out));
    printf("%g %g ... %g\n", out[0], out[1], out[matrix.outputs - 1]);
}
