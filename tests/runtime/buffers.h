// Small buffers that hold a text, so that a failed comparison is easy to read.
#ifndef MC_TEST_BUFFERS_H
#define MC_TEST_BUFFERS_H

#include "mock/fixture.h"

enum { TEXT_BYTES = 8 };

static inline mircuda_buffer *text_buffer(void *on, const char text[TEXT_BYTES])
{
    mircuda_buffer *buffer;
    assert_ok(mircuda_buffer_create(
        device, mircuda_buffer_params(MIRCUDA_U8, TEXT_BYTES, .stream = on, .from = text),
        &buffer));
    return buffer;
}

static inline char *pinned_data(mircuda_pinned *pinned)
{
    void *data;
    assert_ok(mircuda_pinned_access(pinned, &data));
    return data;
}

static inline mircuda_pinned *pinned_text(const char text[TEXT_BYTES])
{
    mircuda_pinned *pinned;
    assert_ok(mircuda_pinned_create(device, TEXT_BYTES, &pinned));
    memcpy(pinned_data(pinned), text, TEXT_BYTES);
    return pinned;
}

// What the buffer holds at this moment, whatever work is still queued.
#define assert_holds(buffer, text) assert_string_equal(mircuda_buffer_data(buffer), text)

#endif
