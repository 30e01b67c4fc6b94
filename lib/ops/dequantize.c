#include "mircuda/dequantize.h"

#include <stdlib.h>

#include "ops/checks.h"
#include "record/dequantize_args.h"
#include "runtime/numbers.h"
#include "weights/weights.h"

MIRCUDA_EXPORT_STRUCT(dequantize, dequantize_args, NULL)

struct mircuda_dequantize {
    mircuda_device *device;
    struct mircuda_layout layout;
    mircuda_dtype dtype;
    struct dequantize_kernel kernels[MIRCUDA_MAX_JOINED];
};

mircuda_status mircuda_dequantize_create(mircuda_device *device,
                                         const struct mircuda_dequantize_params *params,
                                         mircuda_dequantize **dequantize)
{
    REQUIRE_GIVEN(dequantize);
    *dequantize = NULL;
    struct mircuda_dequantize_params options;
    TRY(READ_PARAMS(options, params));
    REQUIRE(options.layout, "layout: expected a pointer, got NULL");
    TRY(mc_require_float_type("output_dtype", options.output_dtype));
    mircuda_dequantize made = {device, *options.layout, options.output_dtype};
    for (int i = 0; i < made.layout.part_count; i++) {
        struct mc_config config = mc_config_of_format(made.layout.parts[i].format);
        config.output_type = made.dtype;
        TRY(dequantize_load(device, MC_SPEC("record/dequantize.cu", config), &made.kernels[i]));
    }
    if (!(*dequantize = malloc(sizeof made)))
        return OUT_OF_MEMORY;
    **dequantize = made;
    mc_device_retain(device);
    return MIRCUDA_OK;
}

void mircuda_dequantize_destroy(mircuda_dequantize *dequantize)
{
    if (dequantize)
        mircuda_device_close(dequantize->device);
    free(dequantize);
}

static mircuda_status check_call(const mircuda_dequantize *dequantize,
                                 const struct mircuda_dequantize_call *call, struct mc_rows *output)
{
    const mircuda_layout *layout = &dequantize->layout;
    TRY(mc_require_weights(call->weights, dequantize->device, layout));
    int64_t most = call->ids ? INT32_MAX : layout->rows;
    for (int i = 0; i < layout->part_count; i++) // the grid's limit
        most = MIN(most, (int64_t)INT32_MAX * (DEQUANTIZE_THREADS / 4) / layout->parts[i].k_tiles);
    REQUIRE(call->rows > 0 && call->rows <= most, "rows: expected 0 to %" PRId64 ", got %" PRId64,
            most, call->rows);
    *output =
        (struct mc_rows){"output",       call->output,        call->rows,
                         layout->inputs, call->output_stride, type_bits(dequantize->dtype) / 8};
    TRY(mc_check_rows(output));
    if (!call->ids)
        return MIRCUDA_OK;
    REQUIRE(call->id_dtype == MIRCUDA_I32 || call->id_dtype == MIRCUDA_I64,
            "id_dtype: expected I32 or I64, got %s", mircuda_dtype_name(call->id_dtype));
    struct mc_rows ids = {"ids",      call->ids, 1,
                          call->rows, 0,         call->id_dtype == MIRCUDA_I64 ? 8 : 4};
    TRY(mc_check_rows(&ids));
    return mc_require_apart(output, &ids);
}

mircuda_status mircuda_dequantize_run(const mircuda_dequantize *dequantize,
                                      const struct mircuda_dequantize_call *call)
{
    REQUIRE_GIVEN(dequantize);
    struct mircuda_dequantize_call given;
    TRY(READ_PARAMS(given, call));
    if (given.rows == 0)
        return MIRCUDA_OK;
    struct mc_rows output;
    TRY(check_call(dequantize, &given, &output));
    const mircuda_layout *layout = &dequantize->layout;
    for (int i = 0; i < layout->part_count; i++) {
        const struct mc_part *part = &layout->parts[i];
        const uint32_t blocks = ceil_div(given.rows * part->k_tiles * 4, DEQUANTIZE_THREADS);
        const struct dequantize_args args = {
            .records = given.weights->memory + part->records_at,
            .row_scales = mc_weights_array(given.weights, part->row_scales_at),
            .columns = mc_weights_array(given.weights, part->columns_at),
            .k_tiles = part->k_tiles,
            .lead = part->lead,
            .inputs = layout->inputs,
            .first_row = part->first_row,
            .rows = part->rows,
            .all_rows = layout->rows,
            .interleaved = layout->gated && layout->part_count == 1,
            .ids = given.ids,
            .wide_ids = given.id_dtype == MIRCUDA_I64,
            .count = given.rows,
            .output = given.output,
            .stride = output.stride,
        };
        TRY(dequantize_launch(dequantize->kernels[i],
                              mircuda_launch(.grid = {blocks}, .block = {DEQUANTIZE_THREADS},
                                             .stream = given.stream, .chained = true),
                              args));
    }
    return MIRCUDA_OK;
}
