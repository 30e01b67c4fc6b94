// Captures a mixture-of-experts layer in a graph, and replays it for one token after another.
//     moe_graph DIR BLOCK INPUT OUTPUT
// INPUT is a safetensors file whose tensor "input" is BF16 or F16, [tokens][hidden]. OUTPUT gets
// the bare results in the same form.
#include <err.h>
#include <mircuda/mircuda.h>
#include <stdio.h>

#define CHECK(call) ((call) ? errx(1, "%s", mircuda_last_error()) : (void)0)

struct step {
    mircuda_moe_layer *layer;
    mircuda_buffer *input, *output, *ids, *scratch;
};

static mircuda_buffer *new_buffer(mircuda_device *gpu, void *stream, mircuda_dtype dtype,
                                  int64_t count)
{
    mircuda_buffer *buffer;
    CHECK(mircuda_buffer_create(
        gpu, mircuda_buffer_params(.dtype = dtype, .count = count, .stream = stream), &buffer));
    return buffer;
}

static mircuda_status enqueue(void *user, void *stream)
{
    const struct step *step = user;
    struct mircuda_moe_call call = {.struct_size = sizeof call};
    CHECK(mircuda_moe_layer_get_call(step->layer, &call));
    call.tokens = 1;
    call.input = mircuda_buffer_data(step->input);
    call.output = mircuda_buffer_data(step->output);
    call.ids = mircuda_buffer_data(step->ids);
    call.scratch = mircuda_buffer_data(step->scratch);
    call.scratch_bytes = mircuda_buffer_count(step->scratch);
    call.stream = stream;
    return mircuda_moe_run(mircuda_moe_layer_operation(step->layer), &call);
}

// The graph holds addresses, not values: each replay routes whatever the input then holds.
static void replay(mircuda_graph *graph, const struct step *step,
                   const struct mircuda_tensor *input, FILE *results)
{
    const int64_t top_k = mircuda_buffer_count(step->ids);
    uint16_t row[input->shape[1]];
    int32_t ids[top_k];
    for (int64_t token = 0; token < input->shape[0]; token++) {
        CHECK(mircuda_buffer_write(step->input, (const char *)input->data + token * sizeof row,
                                   sizeof row));
        CHECK(mircuda_graph_launch(graph));
        CHECK(mircuda_buffer_read(step->output, row, sizeof row));
        CHECK(mircuda_buffer_read(step->ids, ids, sizeof ids));
        if (fwrite(row, sizeof row, 1, results) != 1)
            err(1, "cannot write the output");
        printf("token %lld went to experts", (long long)token);
        for (int64_t slot = 0; slot < top_k; slot++)
            printf(" %d", ids[slot]);
        putchar('\n');
    }
}

int main(int argc, char **argv)
{
    if (argc != 5)
        errx(2, "usage: moe_graph DIR BLOCK INPUT OUTPUT");
    mircuda_checkpoint *model, *tokens;
    struct mircuda_block block = {.struct_size = sizeof block};
    struct mircuda_tensor input;
    CHECK(mircuda_checkpoint_open(argv[1], &model));
    CHECK(mircuda_checkpoint_block(model, argv[2], &block));
    CHECK(mircuda_checkpoint_open(argv[3], &tokens));
    CHECK(mircuda_checkpoint_tensor(tokens, "input", &input));
    const int64_t hidden = block.router.inputs;
    if (input.rank != 2 || input.shape[1] != hidden)
        errx(1, "input: expected the shape [tokens][%lld]", (long long)hidden);

    // All compiling and allocating happens before the capture.
    mircuda_device *gpu;
    void *stream;
    struct step step;
    mircuda_graph *graph;
    CHECK(mircuda_device_open(NULL, &gpu));
    CHECK(mircuda_stream_create(gpu, &stream));
    const struct mircuda_moe_params *options =
        mircuda_moe_params(.dtype = input.dtype, .max_tokens = 1);
    CHECK(mircuda_checkpoint_moe_layer(model, argv[2], gpu,
                                       mircuda_moe_layer_params(.options = options), &step.layer));
    mircuda_checkpoint_close(model);
    const size_t scratch_bytes =
        mircuda_moe_scratch_bytes(mircuda_moe_layer_operation(step.layer), 1);
    step.input = new_buffer(gpu, stream, input.dtype, hidden);
    step.output = new_buffer(gpu, stream, input.dtype, hidden);
    step.ids = new_buffer(gpu, stream, MIRCUDA_I32, block.routing.top_k);
    step.scratch = new_buffer(gpu, stream, MIRCUDA_U8, scratch_bytes);
    CHECK(mircuda_graph_capture(
        gpu, mircuda_graph_params(.stream = stream, .enqueue = enqueue, .user = &step), &graph));

    FILE *results = fopen(argv[4], "wb");
    if (!results)
        err(1, "%s", argv[4]);
    replay(graph, &step, &input, results);
    if (fclose(results))
        err(1, "%s", argv[4]);

    mircuda_graph_destroy(graph);
    mircuda_buffer_release(step.input);
    mircuda_buffer_release(step.output);
    mircuda_buffer_release(step.ids);
    mircuda_buffer_release(step.scratch);
    mircuda_moe_layer_destroy(step.layer);
    mircuda_stream_destroy(gpu, stream);
    mircuda_device_close(gpu);
    mircuda_checkpoint_close(tokens);
}
