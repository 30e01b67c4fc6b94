// Bad input to the FP8 operations and the output head, and what they launch, on the mock driver.
#include "mock/fixture.h"
#include "reference/random.h"

enum { K = 256, N = 200, TOKENS = 1, ROOM = 1 << 18 };

#define REFUSED(call, words) assert_refused(call, MIRCUDA_ERROR_ARGUMENT, words)

// Kernels never run here, so arrays need only addresses.
static void *array(int index)
{
    _Alignas(256) static char memory[8][ROOM];
    return memory[index];
}

static void *shifted(const void *pointer, int bytes)
{
    return (char *)pointer + bytes;
}

static struct mircuda_matrix fp8_matrix(int64_t outputs)
{
    return random_matrix(&(struct random_recipe){MIRCUDA_FORMAT_FP8, 0, K, outputs, 128,
                                                 MIRCUDA_F32, .block_rows = 128});
}

static void wrong_scale_shapes_are_refused_by_name(void **state)
{
    (void)state;
    struct mircuda_matrix good = fp8_matrix(N);
    good.scales.name = "lm_head.weight_scale_inv";
    assert_ok(mircuda_matrix_check(&good));
    REFUSED_WITH(mircuda_matrix_check(&bad), "lm_head.weight_scale_inv", bad.scales.shape[0] = 1);
    REFUSED_WITH(mircuda_matrix_check(&bad), "[2, 2], got F32 [2, 1]", bad.scales.shape[1] = 1);
    REFUSED_WITH(mircuda_matrix_check(&bad), "[200, 2], got F32 [2, 2]", bad.block_rows = 1);
    REFUSED_WITH(mircuda_matrix_check(&bad), "[2, 1], got F32 [2, 2]", bad.group_size = -1);
    random_matrix_free(&good);
}

static mircuda_fp8 *create_fp8(void)
{
    mircuda_fp8 *fp8;
    struct mircuda_fp8_params good =
        *mircuda_fp8_params(.dtype = MIRCUDA_BF16, .inputs = K, .outputs = N);
#define BAD(words, change) REFUSED_WITH(mircuda_fp8_create(device, &bad, &fp8), words, change)
    BAD("dtype: expected BF16 or F16, got F32", bad.dtype = MIRCUDA_F32);
    BAD("inputs", bad.inputs = 0);
    BAD("inputs", bad.inputs = INT64_MAX);
    BAD("outputs", bad.outputs = -1);
    BAD("outputs: expected 1 to 65536", bad.inputs = bad.outputs = 1 << 24);
#undef BAD
    REFUSED(mircuda_fp8_create(NULL, &good, &fp8), "device");
    assert_ok(mircuda_fp8_create(device, &good, &fp8));
    return fp8;
}

static void quantize_checks_its_arrays(void **state)
{
    (void)state;
    mircuda_fp8 *fp8 = create_fp8();
    struct mircuda_fp8_quantize_call good =
        *mircuda_fp8_quantize_call(.source = array(0), .codes = array(1), .scales = array(2),
                                   .stream = stream);
#define BAD(words, change) REFUSED_WITH(mircuda_fp8_quantize(fp8, &bad), words, change)
    BAD("source: expected a device pointer", bad.source = NULL);
    BAD("source: expected rows aligned to 16", bad.source = shifted(good.source, 2));
    BAD("codes: expected alignment to 8", bad.codes++);
    BAD("scales: expected alignment to 4", bad.scales = shifted(good.scales, 2));
    BAD("codes overlaps source", bad.codes = shifted(good.source, 2 * K * N - 8));
    BAD("codes overlaps scales", bad.scales = shifted(good.codes, K));
#undef BAD
    REFUSED(mircuda_fp8_quantize(NULL, &good), "fp8");
    assert_ok(mircuda_fp8_quantize(fp8, &good));
    assert_int_equal(mock.launches, 1);
    mircuda_fp8_destroy(fp8);
}

static void refine_checks_its_arrays(void **state)
{
    (void)state;
    mircuda_fp8 *fp8 = create_fp8();
    struct mircuda_fp8_refine_call good =
        *mircuda_fp8_refine_call(.tokens = 2, .source = array(0), .input = array(1),
                                 .logits = array(2), .scratch = array(3),
                                 .scratch_bytes = mircuda_fp8_refine_scratch_bytes(fp8, 2),
                                 .stream = stream);
#define BAD(words, change) REFUSED_WITH(mircuda_fp8_refine(fp8, &bad), words, change)
    BAD("tokens", bad.tokens = -1);
    BAD("tokens", bad.tokens = INT64_MAX);
    BAD("logits: expected a device pointer", bad.logits = NULL);
    BAD("input: expected rows aligned to 16", bad.input = shifted(good.input, 8));
    BAD("scratch_bytes", bad.scratch_bytes--);
    BAD("scratch: expected alignment", bad.scratch = shifted(good.scratch, 8));
    BAD("logits overlaps input", bad.logits = shifted(good.input, 2 * K));
    BAD("scratch overlaps source", bad.scratch = shifted(good.source, 256));
#undef BAD
    assert_ok(mircuda_fp8_refine(fp8, mircuda_fp8_refine_call(.tokens = 0)));
    assert_int_equal(mock.launches, 0);
    assert_ok(mircuda_fp8_refine(fp8, &good));
    assert_int_equal(mock.launches, 2);
    mircuda_fp8_destroy(fp8);
}

static void refuse_layout(const struct mircuda_weights_params *source, int top_k, const char *words)
{
    mircuda_layout *layout;
    mircuda_head *head;
    assert_ok(mircuda_layout_create(NULL, source, &layout));
    REFUSED(mircuda_head_create(
                device,
                mircuda_head_params(.dtype = MIRCUDA_BF16, .layout = layout, .top_k = top_k),
                &head),
            words);
    assert_null(head);
    mircuda_layout_destroy(layout);
}

static void the_head_takes_one_whole_matrix(void **state)
{
    (void)state;
    struct mircuda_matrix matrix = fp8_matrix(10);
    struct mircuda_matrix plain =
        random_matrix(&(struct random_recipe){MIRCUDA_FORMAT_PLAIN, 0, K, 10, 0, MIRCUDA_BF16});
    refuse_layout(mircuda_weights_params(.matrices = {&matrix, &matrix}, .gated = true), 1,
                  "a gated pair");
    refuse_layout(mircuda_weights_params(.matrices = {&matrix}, .first_input = 128), 1,
                  "a column shard");
    refuse_layout(mircuda_weights_params(.matrices = {&matrix, &plain}), 1, "differ in format");
    refuse_layout(mircuda_weights_params(.matrices = {&matrix}), 11, "top_k: expected 1 to 10");
    random_matrix_free(&matrix);
    random_matrix_free(&plain);
}

static mircuda_weights *create_weights(int64_t outputs)
{
    struct mircuda_matrix matrix = fp8_matrix(outputs);
    mircuda_weights *weights;
    assert_ok(mircuda_weights_create(
        device, mircuda_weights_params(.matrices = {&matrix}, .stream = stream), &weights));
    random_matrix_free(&matrix);
    return weights;
}

static mircuda_head *create_head(const mircuda_weights *weights)
{
    mircuda_head *head;
    struct mircuda_head_params good =
        *mircuda_head_params(.dtype = MIRCUDA_BF16, .layout = mircuda_weights_layout(weights),
                             .max_tokens = TOKENS, .top_k = 4);
#define BAD(words, change) REFUSED_WITH(mircuda_head_create(device, &bad, &head), words, change)
    BAD("layout", bad.layout = NULL);
    BAD("dtype", bad.dtype = MIRCUDA_F32);
    BAD("max_tokens", bad.max_tokens = -1);
    BAD("top_k: expected 1 to 64, got 65", bad.top_k = 65);
    BAD("top_k", bad.top_k = -1);
    BAD("vocabulary_offset", bad.vocabulary_offset = -1);
    BAD("vocabulary_offset", bad.vocabulary_offset = INT32_MAX - N + 2);
#undef BAD
    assert_ok(mircuda_head_create(device, &good, &head));
    return head;
}

static void the_head_checks_its_call_and_never_synchronizes(void **state)
{
    (void)state;
    mircuda_weights *weights = create_weights(N), *other = create_weights(N + 1);
    mircuda_head *head = create_head(weights);
    struct mircuda_head_call good =
        *mircuda_head_call(.weights = {weights, array(0), array(1)}, .tokens = TOKENS,
                           .input = array(2), .ids = array(3), .logits = array(4),
                           .recomputed = array(5), .scratch = array(6),
                           .scratch_bytes = mircuda_head_scratch_bytes(head, TOKENS),
                           .stream = stream);
#define BAD(words, change) REFUSED_WITH(mircuda_head_run(head, &bad), words, change)
    BAD("tokens: expected 0 to max_tokens", bad.tokens++);
    BAD("200 rows, got 256 and 201", bad.weights.quantized = other);
    BAD("original: expected a device pointer", bad.weights.original = NULL);
    BAD("original: expected rows aligned to 16", bad.weights.original = shifted(array(0), 2));
    BAD("error_norms: expected a device pointer", bad.weights.error_norms = NULL);
    BAD("input: expected rows aligned to 16", bad.input = shifted(good.input, 2));
    BAD("input_stride", bad.input_stride = K - 8);
    BAD("ids: expected a device pointer", bad.ids = NULL);
    BAD("recomputed: expected alignment", bad.recomputed = shifted(good.recomputed, 1));
    BAD("scratch_bytes", bad.scratch_bytes--);
    BAD("ids overlaps logits", bad.logits = shifted(good.ids, 12));
    BAD("scratch overlaps error_norms", bad.scratch = array(1));
#undef BAD
    REFUSED_WITH(mircuda_head_measure(head, &bad.weights, stream), "error_norms overlaps original",
                 bad.weights.error_norms = array(0));
    REFUSED(mircuda_head_measure(head, NULL, stream), "weights");

    const struct mock_driver before = mock;
    assert_ok(mircuda_head_run(head, mircuda_head_call(.tokens = 0)));
    assert_ok(mircuda_head_measure(head, &good.weights, stream));
    assert_ok(mircuda_head_run(head, &good));
    assert_int_equal(mock.launches - before.launches, 1 + 4);
    assert_int_equal(mock.synchronizations, before.synchronizations);
    assert_true(mock.last_launch.chained);
    mircuda_head_destroy(head);
    mircuda_weights_destroy(other);
    mircuda_weights_destroy(weights);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        mock_test(wrong_scale_shapes_are_refused_by_name),
        mock_test(quantize_checks_its_arrays),
        mock_test(refine_checks_its_arrays),
        mock_test(the_head_takes_one_whole_matrix),
        mock_test(the_head_checks_its_call_and_never_synchronizes),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
