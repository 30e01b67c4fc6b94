#include "tune/workload.h"

#include <stdlib.h>

#include "mircuda/stream.h"
#include "runtime/numbers.h"

// Calls start at different rows of the inputs, to get different routings.
enum { FIRST_ROWS = 64, MOST_COPIES = 256, FEWEST_CALLS = 4 };

static int64_t cold_bytes(const struct mc_workload *work)
{
    return 4 * work->device->info.l2_bytes;
}

static uint32_t next_random(uint64_t *state)
{
    *state = *state * 6364136223846793005U + 1442695040888963407U;
    return (uint32_t)(*state >> 32);
}

// Either sign, from 1/16 to 1.
static void fill_floats(void *data, int64_t count, int type, uint64_t seed)
{
    const int bits = type_bits(type), exponent_bits = type == TYPE_F16 ? 5 : 8;
    const int fraction_bits = bits - 1 - exponent_bits;
    const uint32_t least = ((1U << (exponent_bits - 1)) - 5) << fraction_bits;
    for (int64_t i = 0; i < count; i++) {
        const uint32_t random = next_random(&seed);
        const uint32_t value = (least + (random >> (30 - fraction_bits))) | random << (bits - 1);
        if (bits == 32)
            ((uint32_t *)data)[i] = value;
        else
            ((uint16_t *)data)[i] = (uint16_t)value;
    }
}

// A token's ids lie in different stretches of the experts, so they differ.
static void fill_ids(int32_t *ids, int64_t count, const struct mircuda_routing *routing)
{
    uint64_t seed = MC_IDS;
    for (int64_t i = 0; i < count; i++) {
        const int slot = (int)(i % routing->top_k);
        const int first = slot * routing->experts / routing->top_k,
                  end = (slot + 1) * routing->experts / routing->top_k;
        ids[i] = first + (int32_t)(next_random(&seed) % (uint32_t)(end - first));
    }
}

static mircuda_status add_array(struct mc_workload *work, enum mc_workload_array which,
                                int64_t bytes, const void *from)
{
    return bytes
               ? mircuda_buffer_create(work->device,
                                       mircuda_buffer_params(.dtype = MIRCUDA_U8, .count = bytes,
                                                             .stream = work->stream, .from = from),
                                       &work->arrays[which])
               : MIRCUDA_OK;
}

static mircuda_status add_random_rows(struct mc_workload *work, enum mc_workload_array which,
                                      int type, int64_t width)
{
    const int64_t count = (work->max_tokens + FIRST_ROWS) * width;
    const int64_t bytes = count * (which == MC_IDS ? 4 : type_bits(type) / 8);
    void *data = malloc(bytes);
    if (!data)
        return OUT_OF_MEMORY;
    if (which == MC_IDS)
        fill_ids(data, count, &work->moe->routing);
    else
        fill_floats(data, count, type, which);
    const mircuda_status status = add_array(work, which, bytes, data);
    free(data);
    return status;
}

static char *address_of(const struct mc_workload *work, enum mc_workload_array which)
{
    return work->arrays[which] ? mircuda_buffer_data(work->arrays[which]) : NULL;
}

static int64_t bank_bytes(const mircuda_bank *bank)
{
    return bank->experts * bank->weights.layout.bytes;
}

// A copy is the linear layer's weights, or the bank of up and then that of down.
static unsigned char *copy_at(const struct mc_workload *work, int copy)
{
    return (unsigned char *)address_of(work, MC_COPIES) + (copy - 1) * work->copy_bytes;
}

static mircuda_status copy_weights(struct mc_workload *work)
{
    const mircuda_bank *up = work->moe_weights.up, *down = work->moe_weights.down;
    const mircuda_weights *first = work->moe ? &up->weights : work->weights;
    const int64_t first_bytes = work->moe ? bank_bytes(up) : first->layout.bytes;
    work->copy_bytes = first_bytes + (work->moe ? bank_bytes(down) : 0);
    work->copies = (int)MIN(MAX(ceil_div(cold_bytes(work), work->copy_bytes), 1), MOST_COPIES);
    TRY(add_array(work, MC_COPIES, (work->copies - 1) * work->copy_bytes, NULL));
    for (int copy = 1; copy < work->copies; copy++) {
        TRY(CU_ON(work->device, MemcpyAsync, copy_at(work, copy), first->memory, first_bytes,
                  work->stream));
        if (work->moe)
            TRY(CU_ON(work->device, MemcpyAsync, copy_at(work, copy) + first_bytes,
                      down->weights.memory, bank_bytes(down), work->stream));
    }
    return MIRCUDA_OK;
}

mircuda_status mc_workload_open(struct mc_workload *work)
{
    const mircuda_linear *linear = work->linear;
    const mircuda_moe *moe = work->moe;
    work->input_type = moe ? moe->params.dtype : linear->params.input_dtype;
    work->output_type = moe ? moe->params.dtype : linear->params.output_dtype;
    work->inputs = moe ? moe->gemms.up.inputs : linear->layout.inputs;
    work->outputs = moe ? work->inputs : mircuda_layout_outputs(&linear->layout);
    work->tokens = work->max_tokens;
    work->scratch_bytes = moe ? mircuda_moe_scratch_bytes(moe, work->tokens)
                              : mircuda_linear_scratch_bytes(linear, work->tokens);
    TRY(mircuda_stream_create(work->device, &work->stream));
    TRY(add_random_rows(work, MC_INPUT, work->input_type, work->inputs));
    if (moe ? moe->params.residual : linear->params.residual)
        TRY(add_random_rows(work, MC_RESIDUAL, work->output_type, work->outputs));
    if (moe) {
        TRY(add_random_rows(work, MC_SCORES, TYPE_F32, moe->routing.experts + 1));
        TRY(add_random_rows(work, MC_IDS, TYPE_NONE, moe->routing.top_k));
    }
    TRY(add_array(work, MC_OUTPUT, (int64_t)mc_workload_output_bytes(work), NULL));
    TRY(add_array(work, MC_SCRATCH, (int64_t)work->scratch_bytes, NULL));
    return copy_weights(work);
}

void mc_workload_close(struct mc_workload *work)
{
    for (enum mc_workload_array which = 0; which < MC_WORKLOAD_ARRAYS; which++)
        mircuda_buffer_release(work->arrays[which]);
    if (work->stream)
        CU_QUIETLY(work->device, StreamSynchronize, work->stream);
    mircuda_stream_destroy(work->device, work->stream);
}

int mc_workload_lap(const struct mc_workload *work)
{
    if (!work->moe)
        return (int)round_up(FEWEST_CALLS, work->copies);
    const struct mircuda_routing *routing = &work->moe->routing;
    const int64_t pairs = MIN((int64_t)work->tokens * routing->top_k, routing->experts);
    const int64_t calls = ceil_div(cold_bytes(work) * routing->experts, work->copy_bytes * pairs);
    return (int)MIN(MAX(calls, FEWEST_CALLS), MOST_COPIES);
}

static mircuda_status call_linear(const struct mc_workload *work, int call)
{
    mircuda_weights weights = *work->weights;
    if (call % work->copies)
        weights.memory = copy_at(work, call % work->copies);
    const char *input = address_of(work, MC_INPUT);
    return mircuda_linear_run(
        work->linear,
        mircuda_linear_call(.weights = &weights, .tokens = work->tokens, .input = input,
                            .output = address_of(work, MC_OUTPUT),
                            .residual = address_of(work, MC_RESIDUAL),
                            .norm_weight = work->linear->params.rms_norm ? input : NULL,
                            .scratch = address_of(work, MC_SCRATCH),
                            .scratch_bytes = work->scratch_bytes, .stream = work->stream));
}

static void route_call(const struct mc_workload *work, int64_t row, struct mircuda_moe_call *call)
{
    const mircuda_moe *moe = work->moe;
    float *scores = (float *)address_of(work, MC_SCORES);
    if (moe->params.start == MIRCUDA_MOE_FROM_INPUT) {
        call->input = (const char *)call->input + row * work->inputs * 2;
        return;
    }
    if (moe->params.start == MIRCUDA_MOE_FROM_SCORES) {
        call->scores = scores + row * moe->routing.experts;
    } else {
        call->ids = (int32_t *)address_of(work, MC_IDS) + row * moe->routing.top_k;
        call->weights = scores;
    }
    if (moe->params.shared_gate)
        call->shared_gate_scores =
            scores + (int64_t)(work->max_tokens + FIRST_ROWS) * moe->routing.experts;
}

static mircuda_status call_moe(const struct mc_workload *work, int index)
{
    const struct mircuda_moe_params *params = &work->moe->params;
    const struct mircuda_moe_call *given = &work->moe_weights;
    mircuda_bank up = *given->up, down = *given->down;
    if (index % work->copies) {
        up.weights.memory = copy_at(work, index % work->copies);
        down.weights.memory = up.weights.memory + bank_bytes(&up);
    }
    const char *input = address_of(work, MC_INPUT);
    struct mircuda_moe_call *call = mircuda_moe_call(
            .tokens = work->tokens,
            .router = params->start == MIRCUDA_MOE_FROM_INPUT ? given->router : NULL, .up = &up,
            .down = &down, .shared_up = given->shared_up, .shared_down = given->shared_down,
            .choice_bias = work->moe->routing.choice_bias_dtype ? given->choice_bias : NULL,
            .expert_scale = work->moe->routing.expert_scale_dtype ? given->expert_scale : NULL,
            .norm_weight = params->rms_norm ? input : NULL,
            .router_norm_weight = params->router_norm ? input : NULL, .input = input,
            .output = address_of(work, MC_OUTPUT), .residual = address_of(work, MC_RESIDUAL),
            .scratch = address_of(work, MC_SCRATCH), .scratch_bytes = work->scratch_bytes,
            .stream = work->stream);
    route_call(work, (int64_t)index * work->tokens % (FIRST_ROWS - 1), call);
    return mircuda_moe_run(work->moe, call);
}

struct capture {
    const struct mc_workload *work;
    int calls;
    const mircuda_kernel *separator; // or NULL; unchained, so it waits for the call before to end
};

static mircuda_status enqueue_calls(void *user, void *stream)
{
    (void)stream;
    const struct capture *capture = user;
    const struct mc_workload *work = capture->work;
    for (int call = 0; call < capture->calls; call++) {
        if (capture->separator)
            TRY(mircuda_kernel_launch(
                capture->separator,
                mircuda_launch(.grid = {1}, .block = {32}, .stream = work->stream), &(int){0}));
        TRY((work->moe ? call_moe : call_linear)(work, call));
    }
    return MIRCUDA_OK;
}

mircuda_status mc_workload_capture(const struct mc_workload *work, int calls, bool apart,
                                   mircuda_graph **graph)
{
    struct capture capture = {work, calls};
    if (apart)
        TRY(mc_empty_kernel(work->device, &capture.separator));
    return mircuda_graph_capture(
        work->device,
        mircuda_graph_params(.stream = work->stream, .enqueue = enqueue_calls, .user = &capture),
        graph);
}

size_t mc_workload_output_bytes(const struct mc_workload *work)
{
    return (size_t)work->tokens * work->outputs * type_bits(work->output_type) / 8;
}

mircuda_status mc_workload_run(const struct mc_workload *work, void *output)
{
    const size_t bytes = mc_workload_output_bytes(work);
    TRY(CU_ON(work->device, MemsetD8Async, address_of(work, MC_OUTPUT), 0xff, bytes, work->stream));
    TRY(enqueue_calls(&(struct capture){work, 1}, work->stream));
    TRY(CU_ON(work->device, MemcpyAsync, output, address_of(work, MC_OUTPUT), bytes, work->stream));
    return mircuda_stream_synchronize(work->device, work->stream);
}
