#include <stdlib.h>

#include "mock/fixture.h"
#include "runtime/error.h"
#include "runtime/numbers.h"
#include "runtime/parallel.h"
#include "runtime/staging.h"

enum { MIB = 1 << 20, SOURCE_BYTES = 130 * MIB, PARTS = 3 };

static uint32_t *source; // no two words alike

static int fill_source(void **state)
{
    (void)state;
    source = malloc(SOURCE_BYTES);
    for (uint32_t i = 0; source && i < SOURCE_BYTES / sizeof *source; i++)
        source[i] = i * 2654435761U;
    return !source;
}

// Returns a status where others would assert, as threads call it too.
static mircuda_status stage(const size_t sizes[PARTS], size_t first_byte, void *on)
{
    struct mc_upload uploads[PARTS];
    for (int i = 0; i < PARTS; i++)
        uploads[i] = (struct mc_upload){(char *)source + first_byte + i, sizes[i]};
    TRY(mc_staging_begin(device, uploads, PARTS, on));
    bool right = !mircuda_stream_synchronize(device, on);
    for (int i = 0; i < PARTS; i++)
        right &= !sizes[i] || (is_aligned(uploads[i].to, 256) &&
                               !memcmp(uploads[i].to, uploads[i].from, sizes[i]));
    TRY(mc_staging_end(device, on));
    REQUIRE(right, "%zu + %zu + %zu bytes arrived wrong", sizes[0], sizes[1], sizes[2]);
    return MIRCUDA_OK;
}

static void uploads_of_any_size_arrive_on_any_stream(void **state)
{
    (void)state;
    static const size_t sizes[][PARTS] = {
        {0, 0, 0}, {1, 0, 257}, {MIB - 1, 2, MIB}, {21 * MIB + 3, 100, 17 * MIB}, {5, 5, 5}};
    // NOLINTNEXTLINE(performance-no-int-to-ptr): the driver's name for the per-thread stream
    void *const streams[] = {stream, NULL, (void *)2};
    for (size_t i = 0; i < COUNT_OF(sizes); i++)
        for (size_t j = 0; j < COUNT_OF(streams); j++)
            assert_ok(stage(sizes[i], j, streams[j]));
}

static void ending_waits_for_the_stream(void **state)
{
    (void)state;
    struct mc_upload upload = {source, 100};
    assert_ok(mc_staging_begin(device, &upload, 1, stream));
    assert_memory_not_equal(upload.to, source, 100);
    assert_ok(mc_staging_end(device, stream));
    assert_memory_equal(upload.to, source, 100);
}

static void small_memory_is_kept_until_trimmed_and_large_is_not(void **state)
{
    (void)state;
    assert_ok(stage((size_t[PARTS]){MIB}, 0, stream));
    assert_int_equal(mock.live[MOCK_MEMORY], 1);
    mock.fail_name = "MemAlloc";
    mock.fail_call = 1;
    assert_ok(stage((size_t[PARTS]){MIB / 2}, 0, stream));
    assert_ok(mircuda_pool_trim(device, 0));
    assert_int_equal(mock.live[MOCK_MEMORY], 0);
    assert_refused(stage((size_t[PARTS]){MIB}, 0, stream), MIRCUDA_ERROR_MEMORY, "1048576 bytes");
    assert_ok(stage((size_t[PARTS]){129 * MIB}, 0, stream));
    assert_int_equal(mock.live[MOCK_MEMORY], 0);
}

static mircuda_status stage_own_bytes(void *unused, int index)
{
    (void)unused;
    return stage((size_t[PARTS]){3 * MIB, 1000, index}, index, stream);
}

static void threads_take_turns(void **state)
{
    (void)state;
    assert_ok(mc_parallel_for(16, stage_own_bytes, NULL));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        mock_test(uploads_of_any_size_arrive_on_any_stream),
        mock_test(ending_waits_for_the_stream),
        mock_test(small_memory_is_kept_until_trimmed_and_large_is_not),
        mock_test(threads_take_turns),
    };
    return cmocka_run_group_tests(tests, fill_source, NULL);
}
