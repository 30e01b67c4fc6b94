// Bad arguments to attention, and what it launches, on the mock driver.
#include <math.h>

#include "harness/kernel_cases.h"
#include "mock/fixture.h"

#define REFUSED(call, words) assert_refused(call, MIRCUDA_ERROR_ARGUMENT, words)

enum { SEQUENCES = 3 };

static void *shifted(const void *pointer, int bytes)
{
    return (char *)pointer + bytes;
}

static void preparing_checks_every_setting(void **state)
{
    (void)state;
    mircuda_attention *attention;
    struct mircuda_attention_params good =
        *mircuda_attention_params(.dtype = MIRCUDA_BF16, .heads = 8, .head_size = 72);
#define BAD(words, change)                                                                         \
    REFUSED_WITH(mircuda_attention_create(device, &bad, &attention), words, change)
    BAD("struct_size", bad.struct_size = 0);
    BAD("dtype: expected BF16 or F16, got F32", bad.dtype = MIRCUDA_F32);
    BAD("heads: expected 1 to 256, got 0", bad.heads = 0);
    BAD("heads: expected 1 to 256, got 257", bad.heads = 257);
    BAD("kv_heads: expected a divisor of the 8 heads, got 3", bad.kv_heads = 3);
    BAD("kv_heads", bad.kv_heads = -2);
    BAD("head_size", bad.head_size = 56);
    BAD("head_size", bad.head_size = 100);
    BAD("head_size", bad.head_size = 264);
    BAD("max_new_tokens: expected 1 to 16, got 17", bad.max_new_tokens = 17);
    BAD("max_new_tokens", bad.max_new_tokens = -1);
    BAD("scale", bad.scale = NAN);
    BAD("scale", bad.scale = INFINITY);
    BAD("norm_adds_one", bad.norm_adds_one = true);
    BAD("norm_epsilon", (bad.qk_norm = true, bad.norm_epsilon = -1));
    BAD("rotary_size", bad.rotary_size = -16);
    BAD("rotary_size", bad.rotary_size = 72);
    BAD("rotary_size", bad.rotary_size = 80);
    BAD("angles_dtype: expected BF16 or F32, got F16", bad.angles_dtype = MIRCUDA_F16);
    BAD("window", bad.window = -1);
    BAD("soft_cap", bad.soft_cap = -1);
    BAD("soft_cap", bad.soft_cap = INFINITY);
    BAD("sinks_dtype", bad.sinks_dtype = MIRCUDA_I32);
#undef BAD
    assert_null(attention);
    REFUSED(mircuda_attention_create(NULL, &good, &attention), "device");
    REFUSED(mircuda_attention_create(device, NULL, &attention), "params");
    REFUSED(mircuda_attention_create(device, &good, NULL), "attention");
    assert_int_equal(mircuda_attention_scratch_bytes(NULL), 0);
    mircuda_attention_destroy(NULL);
}

// A call that has every optional array.
static struct mircuda_attention_call begin(struct job *job)
{
    struct op_case asked = with_new_tokens(2, attention_op_case(IN_ONE_BLOCK, 0));
    asked.attention.call.ragged = true;
    asked.attention.call.angle_id_dtype = MIRCUDA_I64;
    assert_ok(op_open(job, asked));
    assert_ok(op_begin(job, (struct trial_call){SEQUENCES}, NULL));
    assert_ok(mircuda_attention_run(job->attention.attention, &job->attention_run.call));
    return job->attention_run.call;
}

#define BAD(words, change)                                                                         \
    REFUSED_WITH(mircuda_attention_run(job.attention.attention, &bad), words, change)

static void a_call_checks_its_counts_and_its_cache(void **state)
{
    (void)state;
    struct job job = {.device = device};
    struct mircuda_attention_call good = begin(&job);
    BAD("struct_size", bad.struct_size = 0);
    BAD("sequences: expected 1 to 256, got 0", bad.sequences = 0);
    BAD("sequences: expected 1 to 256, got 257", bad.sequences = 257);
    BAD("tokens", bad.tokens = -1);
    BAD("tokens", bad.tokens = 1LL << 32);
    BAD("tokens: expected 0 to 6, got 9", (bad.token_starts = NULL, bad.tokens = 9));
    BAD("tokens: expected a multiple of the 3", (bad.token_starts = NULL, bad.tokens = 4));
    BAD("angle_rows", bad.angle_rows = 0);
    BAD("angle_rows", bad.angle_rows = 1LL << 31);
    BAD("angle_id_dtype: expected I32 or I64, got none", bad.angle_id_dtype = MIRCUDA_DTYPE_NONE);

    BAD("pages: expected at least 1", bad.pages = 0);
    BAD("page_size: expected at least 1", bad.page_size = -16);
    BAD("page_stride: expected a multiple of 8", bad.page_stride += 4);
    BAD("position_stride: expected a multiple of 8 of at least", bad.position_stride = 0);
    BAD("head_stride", bad.head_stride = -64);
    BAD("page_stride: the cache spans 64 GiB", bad.page_stride = 1LL << 34);
    BAD("head_stride: the cache spans 64 GiB", bad.head_stride = INT64_MAX - 7);
    BAD("pages: expected one for each of the 3", (bad.page_table = NULL, bad.pages = 2));
    BAD("table_pages and page_size", bad.table_pages = 0);
    BAD("table_pages and page_size", bad.table_pages = (1 << 16) + 1);
    BAD("table_pages and page_size", bad.table_pages = INT32_MAX);
    BAD("table_stride", bad.table_stride = good.table_pages - 1);
    REFUSED(mircuda_attention_run(NULL, &good), "attention");
    REFUSED(mircuda_attention_run(job.attention.attention, NULL), "call");

    const int launches = mock.launches;
    assert_ok(mircuda_attention_run(job.attention.attention, mircuda_attention_call(.tokens = 0)));
    assert_int_equal(mock.launches, launches);
    op_close(&job);
}

#define MISALIGNED(array, bytes) BAD(#array ": expected", bad.array = shifted(good.array, bytes))
#define REQUIRED(array, bytes)                                                                     \
    BAD(#array ": expected a device pointer", bad.array = NULL);                                   \
    MISALIGNED(array, bytes)
#define STRIDED(array)                                                                             \
    REQUIRED(array, 8);                                                                            \
    BAD(#array "_stride: expected 0 or at least", bad.array##_stride = 64);                        \
    BAD(#array ": expected rows aligned to 16", bad.array##_stride = 1028)

static void a_call_checks_its_arrays(void **state)
{
    (void)state;
    struct job job = {.device = device};
    struct mircuda_attention_call good = begin(&job);
    STRIDED(query);
    STRIDED(key);
    STRIDED(value);
    STRIDED(output);
    REQUIRED(key_cache, 8);
    REQUIRED(value_cache, 8);
    REQUIRED(angles, 8);
    REQUIRED(query_norm_weight, 8);
    REQUIRED(key_norm_weight, 8);
    REQUIRED(sinks, 2);
    REQUIRED(lengths, 2);
    REQUIRED(scratch, 128);
    MISALIGNED(token_starts, 2);
    MISALIGNED(angle_ids, 4);
    BAD("table: expected alignment", bad.page_table = shifted(good.page_table, 2));
    BAD("scratch_bytes", bad.scratch_bytes--);
    op_close(&job);
}

static void nothing_that_is_written_may_overlap(void **state)
{
    (void)state;
    struct job job = {.device = device};
    struct mircuda_attention_call good = begin(&job);
    BAD("output overlaps query", bad.output = (void *)good.query);
    BAD("output overlaps key_cache", bad.output = good.key_cache);
    BAD("output overlaps lengths", bad.lengths = good.output);
    BAD("scratch overlaps output", bad.output = shifted(good.scratch, 256));
    BAD("scratch overlaps angles", bad.angles = good.scratch);
    BAD("key_cache overlaps value_cache", bad.value_cache = good.key_cache);
    BAD("key_cache overlaps key", bad.key = good.key_cache);
    BAD("key_cache overlaps table", bad.page_table = good.key_cache);
    const struct guarded *cache = &job.attention_run.arrays[ATTENTION_CACHE];
    BAD("value_cache overlaps sinks",
        bad.sinks = shifted(cache->data, (int)((cache->rows - 1) * guarded_row_bytes(cache))));
    op_close(&job);
}

static void an_array_that_was_not_prepared_for_is_refused(void **state)
{
    (void)state;
    struct job job = {.device = device};
    struct op_case asked = attention_op_case(IN_ONE_BLOCK, 0);
    asked.attention.params = (struct mircuda_attention_params){.heads = 2, .head_size = 64};
    assert_ok(op_open(&job, asked));
    assert_ok(op_begin(&job, (struct trial_call){SEQUENCES}, NULL));
    struct mircuda_attention_call good = job.attention_run.call;
#define UNEXPECTED(array)                                                                          \
    BAD(#array ": expected NULL", (bad.array = good.query, bad.angle_id_dtype = MIRCUDA_I32))
    UNEXPECTED(angles);
    UNEXPECTED(angle_ids);
    UNEXPECTED(query_norm_weight);
    UNEXPECTED(key_norm_weight);
    UNEXPECTED(sinks);

    mircuda_device *described;
    mircuda_attention *attention;
    assert_ok(mircuda_device_open(mircuda_device_params(.architecture = 90), &described));
    assert_ok(mircuda_attention_create(described, &job.attention.params, &attention));
    assert_int_equal(mircuda_attention_scratch_bytes(attention), good.scratch_bytes);
    assert_int_not_equal(mircuda_attention_run(attention, &good), MIRCUDA_OK);
    assert_non_null(strstr(mircuda_last_error(), "described"));
    mircuda_attention_destroy(attention);
    mircuda_device_close(described);
    op_close(&job);
}

// The GPU tests rely on these cases to reach every kernel.
static void each_path_has_its_launches(void **state)
{
    (void)state;
    mircuda_device *portable;
    assert_ok(mircuda_device_open(mircuda_device_params(.portable = true), &portable));
    for (int i = 0; i < 2 * ATTENTION_PATHS; i++) {
        const enum attention_path path = i / 2;
        struct job job = {.device = i % 2 ? portable : device};
        assert_ok(op_open(&job, attention_op_case(path, 0)));
        for (int sequences = 1; sequences <= 5; sequences += 2) {
            assert_ok(op_begin(&job, (struct trial_call){sequences}, NULL));
            mock.launches = 0;
            assert_ok(mircuda_attention_run(job.attention.attention, &job.attention_run.call));
            assert_int_equal(mock.launches, path == BY_STREAM_K ? 2 : 1);
            assert_int_equal(mock.last_launch.cluster > 1, path == IN_A_CLUSTER && i % 2 == 0);
        }
        op_close(&job);
    }
    mircuda_device_close(portable);
}

static void a_green_context_gets_clusters_of_the_portable_size(void **state)
{
    (void)state;
    struct op_case long_enough = attention_op_case(IN_A_CLUSTER, 0);
    long_enough.attention.call.capacity = 2048;
    struct job job = {.device = device};
    assert_ok(op_open(&job, long_enough));
    assert_ok(op_begin(&job, (struct trial_call){1}, NULL));
    for (int green = 0; green < 2; green++) {
        mock.streams_are_green = green;
        assert_ok(mircuda_attention_run(job.attention.attention, &job.attention_run.call));
        assert_int_equal(mock.last_launch.cluster, green ? 8 : 16);
    }
    op_close(&job);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        mock_test(preparing_checks_every_setting),
        mock_test(a_call_checks_its_counts_and_its_cache),
        mock_test(a_call_checks_its_arrays),
        mock_test(nothing_that_is_written_may_overlap),
        mock_test(an_array_that_was_not_prepared_for_is_refused),
        mock_test(each_path_has_its_launches),
        mock_test(a_green_context_gets_clusters_of_the_portable_size),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
