// From a block to a layer, on the mock driver. The GPU's MoE tests all build their layers this way.
#include <stdlib.h>

#include "mock/faults.h"
#include "mock/fixture.h"
#include "reference/random_block.h"

enum { HIDDEN = 128, WIDTH = 64, EXPERTS = 4 };

static struct reference_block block;
static const struct mircuda_moe_params bf16 = {sizeof bf16, .dtype = MIRCUDA_BF16, .max_tokens = 1};

#define CREATE(device, layer, ...)                                                                 \
    mircuda_moe_layer_create(device, &block.common, block.experts,                                 \
                             mircuda_moe_layer_params(__VA_ARGS__), layer)

static void a_shard_fills_the_callers_memory_to_the_size_told_without_a_gpu(void **state)
{
    (void)state;
#define SHARD                                                                                      \
    .first_expert = 1, .expert_count = 2, .first_width = 32, .norm_weight = &block.norm_weight
    mircuda_moe_layer *layer;
    assert_ok(CREATE(NULL, &layer, SHARD));
    const size_t bytes = mircuda_moe_layer_bytes(layer);
    assert_null(mircuda_moe_layer_operation(layer));
    assert_refused(mircuda_moe_layer_fill(layer, 1, block.experts, NULL), MIRCUDA_ERROR_ARGUMENT,
                   "device");
    mircuda_moe_layer_destroy(layer);

    mircuda_buffer *buffer;
    assert_ok(mircuda_buffer_create(device, mircuda_buffer_params(MIRCUDA_U8, bytes), &buffer));
    char *memory = mircuda_buffer_data(buffer);
    assert_refused(
        CREATE(device, &layer, &bf16, SHARD, .memory = memory, .memory_bytes = bytes - 1),
        MIRCUDA_ERROR_ARGUMENT, "memory_bytes");
    assert_ok(CREATE(device, &layer, &bf16, SHARD, .memory = memory, .memory_bytes = bytes));
    assert_ok(mircuda_pool_trim(device, 0));
    assert_int_equal(mock.live[MOCK_MEMORY], 1);
    struct mircuda_moe_params params = {sizeof params};
    struct mircuda_moe_call call = {sizeof call};
    assert_ok(mircuda_moe_layer_get_params(layer, &params));
    assert_ok(mircuda_moe_layer_get_call(layer, &call));
    assert_true(params.rms_norm && params.router_norm && params.shared_gate);
    assert_int_equal(params.bank_experts, 2);
    assert_int_equal(mircuda_layout_outputs(params.up), WIDTH - 32);
    assert_int_equal(mircuda_layout_inputs(params.shared_down), WIDTH);
    assert_memory_equal(call.choice_bias, block.common.choice_bias.data, EXPERTS * sizeof(float));
    assert_ptr_equal((const char *)call.norm_weight + HIDDEN * 2, memory + bytes);
    mircuda_moe_layer_destroy(layer);
    mircuda_buffer_release(buffer);
}

// Every 16-bit number, and F32 numbers on and around the ties between them.
static void a_norm_weight_is_rounded_to_the_layers_type(void **state)
{
    (void)state;
    enum { COUNT = 1 << 16 };
    struct reference_block wide = random_block(
        &(struct random_block_recipe){COUNT,
                                      1,
                                      {.experts = 1, .top_k = 1},
                                      MIRCUDA_ACTIVATION_RELU_SQUARED,
                                      {MIRCUDA_FORMAT_PLAIN, .scale_dtype = MIRCUDA_BF16}});
    static uint16_t halves[COUNT];
    static uint32_t words[COUNT];
    for (uint32_t i = 0; i < COUNT; i++) {
        halves[i] = i;
        words[i] = i << 16 | (random_bits(0, i) & 0xf001);
    }
    for (mircuda_dtype from = MIRCUDA_BF16; from <= MIRCUDA_F32; from++)
        for (mircuda_dtype to = MIRCUDA_BF16; to <= MIRCUDA_F16; to++) {
            const struct mircuda_tensor norm = {from == MIRCUDA_F32 ? (void *)words : halves,
                                                sizeof words,
                                                .dtype = from,
                                                1,
                                                {COUNT},
                                                .on_device = to == MIRCUDA_F16};
            mircuda_moe_layer *layer;
            struct mircuda_moe_call call = {sizeof call};
            assert_ok(mircuda_moe_layer_create(
                device, &wide.common, wide.experts,
                mircuda_moe_layer_params(mircuda_moe_params(.dtype = to), &norm, .pack_only = true),
                &layer));
            assert_ok(mircuda_moe_layer_get_call(layer, &call));
            void *expected = elements_convert(norm.data, from, to, COUNT);
            assert_memory_equal(call.norm_weight, from == to ? halves : expected, sizeof halves);
            free(expected);
            mircuda_moe_layer_destroy(layer);
        }
    random_block_free(&wide);
}

static void bad_shards_and_blocks_are_refused_by_name(void **state)
{
    (void)state;
    mircuda_moe_layer *layer;
#define REFUSED(words, ...)                                                                        \
    assert_refused(CREATE(device, &layer, __VA_ARGS__), MIRCUDA_ERROR_ARGUMENT, words)
    REFUSED("options: expected a pointer", NULL);
    REFUSED("dtype: expected BF16 or F16", mircuda_moe_params(), .pack_only = true);
    REFUSED("experts: expected a range within 4, got 2 from 3 on", &bf16, .first_expert = 3, 2);
    REFUSED("expert 0: width: expected a range within 64", &bf16, .first_width = -1);
    REFUSED("shared expert: width: expected a range", &bf16, .shared_width_count = WIDTH + 1);
    REFUSED("norm_weight: expected BF16 or F16 or F32 [128]", &bf16, &block.common.choice_bias);
    struct mircuda_expert *expert = &block.experts[2];
    expert->up.row_count = WIDTH / 2;
    REFUSED("expert 2: up: expected 64 outputs", &bf16, .width_count = 8);
    expert->up.row_count = 0;

    void *reserved[] = {expert->reserved, expert->gate.reserved, expert->down.codes.reserved,
                        block.common.routing.reserved};
    for (size_t i = 0; i < sizeof reserved / sizeof *reserved; i++) {
        *(char *)reserved[i] = 1;
        assert_refused(CREATE(NULL, &layer, NULL), MIRCUDA_ERROR_UNSUPPORTED, "sets a field");
        *(char *)reserved[i] = 0;
    }
    assert_null(layer);
}

static void no_failure_leaks(void **state)
{
    (void)state;
    for (enum fault kind = FAULT_DRIVER; kind <= FAULT_ALLOCATION; kind++)
        for (int n = 1, struck = true; struck; n++) {
            mircuda_moe_layer *layer;
            fault_arm(kind, n);
            const mircuda_status status = CREATE(device, &layer, &bf16, &block.norm_weight,
                                                 .stream = stream, .pack_only = true);
            struck = fault_disarm();
            assert_int_equal(status, layer ? MIRCUDA_OK : MIRCUDA_ERROR_MEMORY);
            assert_true(struck || layer);
            mircuda_moe_layer_destroy(layer);
        }
}

int main(void)
{
    block = random_block(&(struct random_block_recipe){
        HIDDEN,
        WIDTH,
        {.experts = EXPERTS, .top_k = 2, .choice_bias_dtype = MIRCUDA_F32},
        MIRCUDA_ACTIVATION_SILU,
        {MIRCUDA_FORMAT_AWQ, 4, .group_size = 32, MIRCUDA_F16},
        .shared_width = WIDTH,
        .shared_gate = true,
        .norm_dtype = MIRCUDA_F32,
        .input_norm = true});
    const struct CMUnitTest tests[] = {
        mock_test(a_shard_fills_the_callers_memory_to_the_size_told_without_a_gpu),
        mock_test(a_norm_weight_is_rounded_to_the_layers_type),
        mock_test(bad_shards_and_blocks_are_refused_by_name),
        mock_test(no_failure_leaks),
    };
    const int failed = cmocka_run_group_tests(tests, NULL, NULL);
    random_block_free(&block);
    return failed;
}
