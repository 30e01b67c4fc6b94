#include "harness/sweep.h"

#include <sys/param.h>

#define QUOTED(...) #__VA_ARGS__
#define EXPANDED(...) QUOTED(__VA_ARGS__)

enum { THREADS = 256, BLOCK_BYTES = 32 << 10, MOST_BLOCKS = 8192 };

MIRCUDA_EXPORT(sweep_spans, void *spans;)
// clang-format off
static const char source[] =
    "struct span {" EXPANDED(SPAN_FIELDS) "};\n"
    "extern \"C\" __global__ void sweep_spans(sweep_spans_args args) {\n"
    "    span *const counted = (span *)args.spans + blockIdx.y;\n"
    "    const span mine = *counted;\n"
    "    const unsigned first = blockIdx.x * blockDim.x + threadIdx.x;\n"
    "    const unsigned stride = gridDim.x * blockDim.x, advance = stride % mine.period;\n"
    "    unsigned long long differences = 0, at = first % mine.period;\n"
    "    for (unsigned long long i = first; i < mine.bytes; i += stride) {\n"
    "        if (mine.expected) differences += mine.data[i] != mine.expected[at];\n"
    "        if (mine.refill) mine.data[i] = mine.refill[at];\n"
    "        if ((at += advance) >= mine.period) at -= mine.period;\n"
    "    }\n"
    "    if (differences) atomicAdd(&counted->differences, differences);\n"
    "    if (first == 0) counted->visits++;\n"
    "}\n";
// clang-format on

mircuda_status sweep_open(struct sweep *sweep, mircuda_device *device, void *stream,
                          const struct span *spans, int count)
{
    uint32_t blocks = 1;
    for (int i = 0; i < count; i++)
        blocks = MAX(blocks, MIN(spans[i].bytes / BLOCK_BYTES, MOST_BLOCKS));
    *sweep = (struct sweep){
        .launch = *mircuda_launch(.grid = {blocks, count}, .block = {THREADS}, .stream = stream)};
    struct sweep_spans_kernel loaded;
    RETURN_IF_FAILED(
        sweep_spans_load(device, mircuda_kernel_params(.source = {"sweep.cu", source}), &loaded));
    sweep->kernel = loaded.kernel;
    return mircuda_buffer_create(
        device, mircuda_buffer_params(MIRCUDA_U8, count * sizeof *spans, stream, .from = spans),
        &sweep->table);
}

mircuda_status sweep_launch(const struct sweep *sweep)
{
    return sweep_spans_launch((struct sweep_spans_kernel){sweep->kernel}, &sweep->launch,
                              (struct sweep_spans_args){mircuda_buffer_data(sweep->table)});
}

mircuda_status sweep_read(const struct sweep *sweep, struct span *spans)
{
    return mircuda_buffer_read(sweep->table, spans, mircuda_buffer_count(sweep->table));
}

void sweep_close(struct sweep *sweep)
{
    mircuda_buffer_release(sweep->table);
    *sweep = (struct sweep){0};
}

mircuda_status sweep_once(mircuda_device *device, void *stream, struct span *span)
{
    struct sweep sweep;
    mircuda_status status = sweep_open(&sweep, device, stream, span, 1);
    if (!status)
        status = sweep_launch(&sweep);
    if (!status)
        status = sweep_read(&sweep, span);
    sweep_close(&sweep);
    return status;
}
