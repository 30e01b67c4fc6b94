// Packing on the GPU.
#include "weights/weights.h"

#include <stdlib.h>

#include "runtime/numbers.h"
#include "runtime/pool.h"
#include "runtime/staging.h"

MIRCUDA_EXPORT_STRUCT(pack, pack_args, NULL)
MIRCUDA_EXPORT_STRUCT(quantize, quantize_args, NULL)

// A member's uploads: its tensors by role, then these. The rooms are for kernels to write.
enum {
    GROUPS_UPLOAD = MC_ROLES,
    MAP_UPLOAD,
    EXPONENTS_ROOM,
    CODES_ROOM,
    SCALES_ROOM,
    ZEROS_ROOM,
    FACTORS_ROOM,
    MEMBER_UPLOADS
};

struct kernels {
    struct pack_kernel pack;
    struct quantize_kernel quantize;
};

static mircuda_status load_kernels(mircuda_device *device, const mircuda_layout *layout,
                                   struct kernels kernels[MIRCUDA_MAX_JOINED])
{
    for (int i = 0; i < layout->member_count; i++) {
        struct mc_config config =
            mc_config_of_format(layout->parts[layout->packers[i].part].format);
        config.source = layout->packers[i].source_kind;
        TRY(pack_load(device, MC_SPEC("record/pack.cu", config), &kernels[i].pack));
        if (config.source == SOURCE_QUANTIZED)
            TRY(quantize_load(device, MC_SPEC("record/quantize.cu", config), &kernels[i].quantize));
    }
    return MIRCUDA_OK;
}

mircuda_status mircuda_layout_warm(mircuda_device *device, const mircuda_layout *layout)
{
    REQUIRE_GIVEN(layout);
    struct kernels kernels[MIRCUDA_MAX_JOINED];
    return load_kernels(device, layout, kernels);
}

static void list_uploads(const struct mc_member *member, const struct mc_part *part,
                         struct mc_upload uploads[MEMBER_UPLOADS])
{
    const struct mc_source *source = &member->source;
    for (enum mc_role role = 0; role < MC_ROLES; role++) {
        const struct mircuda_tensor *tensor = mc_source_tensor(source, role);
        uploads[role] =
            (struct mc_upload){tensor->data, tensor->on_device ? 0 : source->bytes[role]};
    }
    const struct mc_columns *columns = &member->columns;
    uploads[GROUPS_UPLOAD] = (struct mc_upload){columns->groups, mc_columns_groups_bytes(columns)};
    uploads[MAP_UPLOAD] =
        (struct mc_upload){columns->map, columns->map ? mc_columns_map_bytes(columns) : 0};
    if (part->format.scale_type == TYPE_E8M0)
        uploads[EXPONENTS_ROOM].bytes = part->rows * sizeof(unsigned);
    const size_t rows = source->kind == SOURCE_QUANTIZED ? source->matrix.outputs : 0;
    uploads[CODES_ROOM].bytes = rows * source->matrix.inputs;
    uploads[SCALES_ROOM].bytes = rows * source->groups * sizeof(float);
    uploads[ZEROS_ROOM].bytes = rows * source->groups;
    uploads[FACTORS_ROOM].bytes = rows * sizeof(float);
}

// Quantizes the rows that `pack` reads, and makes it read the result.
static mircuda_status quantize_member(const struct mc_source *source, struct quantize_kernel kernel,
                                      const struct mc_upload uploads[MEMBER_UPLOADS],
                                      struct pack_args *pack, void *stream)
{
    struct pack_source *where = &pack->source;
    const struct quantize_args args = {
        where->codes,
        pack->first_row,
        pack->row_step,
        pack->rows,
        .inputs = (int)source->matrix.inputs,
        .group_size = where->group_size,
        .groups = (int)source->groups,
        .codes = uploads[CODES_ROOM].to,
        .zeros = uploads[ZEROS_ROOM].to,
        .scales = uploads[SCALES_ROOM].to,
        .factors = uploads[FACTORS_ROOM].to,
    };
    where->codes = (struct pack_field){args.codes, args.inputs, 1};
    where->zeros = (struct pack_field){args.zeros, args.groups, 1};
    where->zero_mask = 0xff;
    where->scales = (struct pack_field){args.scales, args.groups, 1, .type = TYPE_F32};
    if (source->matrix.quantize == MIRCUDA_QUANTIZE_NVFP4)
        where->factors = (struct pack_field){args.factors, 1, .type = TYPE_F32};
    return quantize_launch(kernel,
                           mircuda_launch(.grid = {ceil_div(args.rows, QUANTIZE_THREADS / 32)},
                                          .block = {QUANTIZE_THREADS}, .stream = stream),
                           args);
}

static mircuda_status pack_member(const mircuda_weights *weights, const struct mc_packing *packing,
                                  const struct mc_member *member, struct kernels kernels,
                                  const struct mc_upload uploads[MEMBER_UPLOADS])
{
    const mircuda_layout *layout = &weights->layout;
    const struct mc_part *part = &layout->parts[member->part];
    void *stream = packing->params.stream, *map = mc_weights_array(weights, part->columns_at);
    if (map)
        TRY(CU_ON(weights->device, MemcpyAsync, map, uploads[MAP_UPLOAD].to,
                  uploads[MAP_UPLOAD].bytes, stream));
    struct pack_args args = {
        .source = member->source.where,
        .first_row = (int)member->source.matrix.first_row,
        .row_step = (int)member->source.matrix.row_step,
        .rows = (int)member->source.matrix.row_count,
        .first_packed_row = member->first_packed_row,
        .packed_row_step = layout->gated && layout->part_count == 1 ? 2 : 1,
        .columns = map,
        .first_column = (int)packing->params.first_input,
        .lead = part->lead,
        .inputs = layout->inputs,
        .groups = uploads[GROUPS_UPLOAD].to,
        .k_tiles = part->k_tiles,
        .records = weights->memory + part->records_at,
        .row_scales = mc_weights_array(weights, part->row_scales_at),
        .biases = mc_weights_array(weights, part->biases_at),
        .peaks = mc_weights_array(weights, part->peaks_at),
        .largest_exponents = uploads[EXPONENTS_ROOM].to,
    };
    for (enum mc_role role = 0; role < MC_ROLES; role++)
        if (uploads[role].bytes)
            mc_source_field(&args.source, role)->data = uploads[role].to;
    if (member->source.kind == SOURCE_QUANTIZED)
        TRY(quantize_member(&member->source, kernels.quantize, uploads, &args, stream));
    const int last_row = args.first_packed_row + (args.rows - 1) * args.packed_row_step;
    const uint32_t bands = last_row / BAND_ROWS - args.first_packed_row / BAND_ROWS + 1;
    const struct mircuda_launch *shape =
        mircuda_launch(.grid = {bands * part->k_tiles}, .block = {BAND_TILES * 32},
                       .stream = stream);
    if (uploads[EXPONENTS_ROOM].bytes) {
        struct pack_args first = args;
        first.finds_exponents = true;
        TRY(CU_ON(weights->device, MemsetD8Async, args.largest_exponents, 0,
                  uploads[EXPONENTS_ROOM].bytes, stream));
        TRY(pack_launch(kernels.pack, shape, first));
    }
    return pack_launch(kernels.pack, shape, args);
}

static mircuda_status fill(mircuda_weights *weights, const struct mc_packing *packing)
{
    mircuda_device *device = weights->device;
    void *stream = packing->params.stream;
    struct kernels kernels[MIRCUDA_MAX_JOINED];
    TRY(load_kernels(device, &packing->layout, kernels));
    struct mc_upload uploads[MIRCUDA_MAX_JOINED * MEMBER_UPLOADS] = {0};
    for (int i = 0; i < packing->count; i++)
        list_uploads(&packing->members[i], &weights->layout.parts[packing->members[i].part],
                     &uploads[i * MEMBER_UPLOADS]);

    TRY(mc_staging_begin(device, uploads, packing->count * MEMBER_UPLOADS, stream));
    mircuda_status status =
        CU_ON(device, MemsetD8Async, weights->memory, 0, weights->layout.bytes, stream);
    for (int i = 0; i < packing->count && !status; i++)
        status = pack_member(weights, packing, &packing->members[i], kernels[i],
                             &uploads[i * MEMBER_UPLOADS]);
    const mircuda_status finished = mc_staging_end(device, stream);
    weights->adds_residual = packing->params.first_input == 0;
    weights->incomplete = status || finished;
    return status ? status : finished;
}

// Packing clears its destination first.
static mircuda_status require_separate(const mircuda_weights *weights,
                                       const struct mc_packing *packing)
{
    const uintptr_t begin = (uintptr_t)weights->memory, end = begin + weights->layout.bytes;
    for (int i = 0; i < packing->count * MC_ROLES; i++) {
        const struct mc_source *source = &packing->members[i / MC_ROLES].source;
        const struct mircuda_tensor *tensor = mc_source_tensor(source, i % MC_ROLES);
        const uintptr_t at = (uintptr_t)tensor->data;
        REQUIRE(!tensor->on_device || at >= end || at + source->bytes[i % MC_ROLES] <= begin,
                "memory: overlaps a tensor that is to be packed into it");
    }
    return MIRCUDA_OK;
}

mircuda_status mc_weights_fill(mircuda_weights *weights, const struct mc_packing *packing)
{
    TRY(mc_require_uncaptured(weights->device, packing->params.stream));
    TRY(mc_require_layout(&weights->layout, &packing->layout));
    TRY(require_separate(weights, packing));
    return fill(weights, packing);
}

mircuda_status mc_weights_init(mircuda_weights *weights, mircuda_device *device,
                               const mircuda_layout *layout, int copies, void *memory,
                               size_t memory_bytes, void *stream)
{
    *weights = (mircuda_weights){mc_device_retain(device), *layout, memory, .owns_memory = !memory};
    const size_t bytes = (size_t)layout->bytes * copies;
    if (!memory)
        return mc_allocate(device, bytes, stream, (void **)&weights->memory);
    REQUIRE(memory_bytes >= bytes, "memory_bytes: expected at least %zu, got %zu", bytes,
            memory_bytes);
    REQUIRE(is_aligned(memory, 256), "memory: expected alignment to 256 bytes, got %p", memory);
    return MIRCUDA_OK;
}

void mc_weights_release(mircuda_weights *weights)
{
    if (weights->owns_memory)
        mc_free(weights->device, weights->memory, NULL);
    mircuda_device_close(weights->device);
}

static mircuda_status create(mircuda_device *device, const struct mc_packing *packing,
                             mircuda_weights **weights)
{
    const struct mircuda_weights_params *params = &packing->params;
    mircuda_weights *made = malloc(sizeof *made);
    if (!made)
        return OUT_OF_MEMORY;
    mircuda_status status = mc_weights_init(made, device, &packing->layout, 1, params->memory,
                                            params->memory_bytes, params->stream);
    if (!status)
        status = mc_weights_fill(made, packing);
    // The memory is freed on another stream, which must not overtake its allocation.
    if (status && made->owns_memory && made->memory)
        CU_QUIETLY(device, StreamSynchronize, params->stream);
    if (status)
        mircuda_weights_destroy(made);
    else
        *weights = made;
    return status;
}

mircuda_status mircuda_weights_create(mircuda_device *device,
                                      const struct mircuda_weights_params *params,
                                      mircuda_weights **weights)
{
    REQUIRE_GIVEN(weights);
    *weights = NULL;
    TRY(mc_require_gpu(device));
    struct mc_packing packing;
    mircuda_status status = mc_packing_init(&packing, device, params, NULL);
    if (!status)
        status = create(device, &packing, weights);
    mc_packing_free(&packing);
    return status;
}

mircuda_status mircuda_weights_repack(mircuda_weights *weights,
                                      const struct mircuda_weights_params *params)
{
    REQUIRE_GIVEN(weights);
    struct mc_packing packing;
    mircuda_status status = mc_packing_init(&packing, weights->device, params, NULL);
    if (!status)
        status = mc_weights_fill(weights, &packing);
    mc_packing_free(&packing);
    return status;
}

void mircuda_weights_destroy(mircuda_weights *weights)
{
    if (weights)
        mc_weights_release(weights);
    free(weights);
}

const mircuda_layout *mircuda_weights_layout(const mircuda_weights *weights)
{
    return weights ? &weights->layout : NULL;
}

mircuda_status mc_require_weights(const mircuda_weights *weights, const mircuda_device *device,
                                  const mircuda_layout *layout)
{
    TRY(mc_require_gpu(device));
    REQUIRE_GIVEN(weights);
    REQUIRE(weights->device->context == device->context,
            "weights: expected them on GPU %d, got GPU %d", device->info.ordinal,
            weights->device->info.ordinal);
    REQUIRE(!weights->incomplete, "weights: their last packing failed, so pack them again");
    return mc_require_layout(layout, &weights->layout);
}
