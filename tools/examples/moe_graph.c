// Captures a mixture-of-experts layer in a graph, and replays it for one token after another.
//     moe_graph DIR BLOCK INPUT OUTPUT
// INPUT is a safetensors file whose tensor "input" is BF16 or F16, [tokens][hidden]. OUTPUT gets
// the bare results in the same form. It takes blocks like Mixtral's and Qwen3's: docs/moe.md has
// the fields that the others need.
#include <err.h>
#include <mircuda/mircuda.h>
#include <stdio.h>

#define TRY(call) ((call) ? errx(1, "%s", mircuda_last_error()) : (void)0)

enum half { UP, DOWN };

struct layer {
    mircuda_weights *router;
    mircuda_bank *up, *down;
    mircuda_moe *moe;
    mircuda_buffer *input, *output, *ids, *scratch;
};

static struct mircuda_weights_params source_of(const struct mircuda_expert *expert, enum half half)
{
    return half == UP
               ? *mircuda_weights_params(.matrices = {&expert->gate, &expert->up}, .gated = true)
               : *mircuda_weights_params(.matrices = {&expert->down});
}

static mircuda_bank *pack_bank(mircuda_device *gpu, const struct mircuda_expert *experts,
                               int32_t count, enum half half)
{
    // Experts may differ, as in their column order, and one layout has to hold them all.
    mircuda_layout *merged, *layout;
    struct mircuda_weights_params source = source_of(&experts[0], half);
    TRY(mircuda_layout_create(gpu, &source, &merged));
    for (int32_t e = 1; e < count; e++) {
        source = source_of(&experts[e], half);
        TRY(mircuda_layout_create(gpu, &source, &layout));
        TRY(mircuda_layout_merge(merged, layout));
        mircuda_layout_destroy(layout);
    }
    mircuda_bank *bank;
    TRY(mircuda_bank_create(gpu, mircuda_bank_params(.layout = merged, .experts = count), &bank));
    mircuda_layout_destroy(merged);
    for (int32_t e = 0; e < count; e++) {
        source = source_of(&experts[e], half);
        TRY(mircuda_bank_fill(bank, e, &source));
    }
    return bank;
}

static void pack(struct layer *layer, mircuda_device *gpu, const mircuda_checkpoint *model,
                 const char *name, const struct mircuda_block *block)
{
    const int32_t count = block->routing.experts;
    struct mircuda_expert experts[count];
    for (int32_t e = 0; e < count; e++)
        TRY(mircuda_checkpoint_expert(model, name, e, &experts[e]));
    layer->up = pack_bank(gpu, experts, count, UP);
    layer->down = pack_bank(gpu, experts, count, DOWN);
    TRY(mircuda_weights_create(gpu, mircuda_weights_params(.matrices = {&block->router}),
                               &layer->router));
}

static mircuda_buffer *new_buffer(mircuda_device *gpu, void *stream, mircuda_dtype dtype,
                                  int64_t count)
{
    mircuda_buffer *buffer;
    TRY(mircuda_buffer_create(
        gpu, mircuda_buffer_params(.dtype = dtype, .count = count, .stream = stream), &buffer));
    return buffer;
}

// All compiling and allocating happens here, before the capture.
static void prepare(struct layer *layer, mircuda_device *gpu, void *stream,
                    const struct mircuda_block *block, mircuda_dtype dtype)
{
    TRY(mircuda_moe_create(gpu,
                           mircuda_moe_params(.routing = &block->routing, .dtype = dtype,
                                              .max_tokens = 1,
                                              .router = mircuda_weights_layout(layer->router),
                                              .up = mircuda_bank_layout(layer->up),
                                              .down = mircuda_bank_layout(layer->down),
                                              .activation = block->activation,
                                              .activation_limit = block->activation_limit),
                           &layer->moe));
    layer->input = new_buffer(gpu, stream, dtype, block->router.inputs);
    layer->output = new_buffer(gpu, stream, dtype, block->router.inputs);
    layer->ids = new_buffer(gpu, stream, MIRCUDA_I32, block->routing.top_k);
    layer->scratch = new_buffer(gpu, stream, MIRCUDA_U8, mircuda_moe_scratch_bytes(layer->moe, 1));
}

static mircuda_status enqueue(void *user, void *stream)
{
    const struct layer *layer = user;
    return mircuda_moe_run(
        layer->moe,
        mircuda_moe_call(.tokens = 1, .router = layer->router, .up = layer->up, .down = layer->down,
                         .input = mircuda_buffer_data(layer->input),
                         .output = mircuda_buffer_data(layer->output),
                         .ids = mircuda_buffer_data(layer->ids),
                         .scratch = mircuda_buffer_data(layer->scratch),
                         .scratch_bytes = mircuda_buffer_count(layer->scratch), .stream = stream));
}

// The graph holds addresses, not values: each replay routes whatever the input then holds.
static void replay(mircuda_graph *graph, const struct layer *layer,
                   const struct mircuda_tensor *input, FILE *results)
{
    const int64_t top_k = mircuda_buffer_count(layer->ids);
    uint16_t row[input->shape[1]];
    int32_t ids[top_k];
    for (int64_t token = 0; token < input->shape[0]; token++) {
        TRY(mircuda_buffer_write(layer->input, (const char *)input->data + token * sizeof row,
                                 sizeof row));
        TRY(mircuda_graph_launch(graph));
        TRY(mircuda_buffer_read(layer->output, row, sizeof row));
        TRY(mircuda_buffer_read(layer->ids, ids, sizeof ids));
        if (fwrite(row, sizeof row, 1, results) != 1)
            err(1, "cannot write the output");
        printf("token %lld went to experts", (long long)token);
        for (int64_t slot = 0; slot < top_k; slot++)
            printf(" %d", ids[slot]);
        putchar('\n');
    }
}

static void destroy(const struct layer *layer)
{
    mircuda_buffer_release(layer->input);
    mircuda_buffer_release(layer->output);
    mircuda_buffer_release(layer->ids);
    mircuda_buffer_release(layer->scratch);
    mircuda_moe_destroy(layer->moe);
    mircuda_bank_destroy(layer->up);
    mircuda_bank_destroy(layer->down);
    mircuda_weights_destroy(layer->router);
}

int main(int argc, char **argv)
{
    if (argc != 5)
        errx(2, "usage: moe_graph DIR BLOCK INPUT OUTPUT");
    mircuda_checkpoint *model, *tokens;
    struct mircuda_block block = {sizeof block};
    struct mircuda_tensor input;
    TRY(mircuda_checkpoint_open(argv[1], &model));
    TRY(mircuda_checkpoint_block(model, argv[2], &block));
    if (block.shared.down.format || block.choice_bias.data || block.router_norm_weight.data ||
        block.weight_on_input)
        errx(1, "%s has parts that this example leaves out; see docs/moe.md", argv[2]);
    TRY(mircuda_checkpoint_open(argv[3], &tokens));
    TRY(mircuda_checkpoint_tensor(tokens, "input", &input));
    if (input.rank != 2 || input.shape[1] != block.router.inputs)
        errx(1, "input: expected the shape [tokens][%lld]", (long long)block.router.inputs);

    mircuda_device *gpu;
    void *stream;
    struct layer layer;
    mircuda_graph *graph;
    TRY(mircuda_device_open(NULL, &gpu));
    TRY(mircuda_stream_create(gpu, &stream));
    pack(&layer, gpu, model, argv[2], &block);
    prepare(&layer, gpu, stream, &block, input.dtype);
    mircuda_checkpoint_close(model);
    TRY(mircuda_graph_capture(
        gpu, mircuda_graph_params(.stream = stream, .enqueue = enqueue, .user = &layer), &graph));

    FILE *results = fopen(argv[4], "wb");
    if (!results)
        err(1, "%s", argv[4]);
    replay(graph, &layer, &input, results);
    if (fclose(results))
        err(1, "%s", argv[4]);

    mircuda_graph_destroy(graph);
    destroy(&layer);
    mircuda_stream_destroy(gpu, stream);
    mircuda_device_close(gpu);
    mircuda_checkpoint_close(tokens);
}
