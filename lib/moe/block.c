// From a block, or a shard of it, to packed weights and a prepared layer.
#include "mircuda/moe_layer.h"

#include <stdlib.h>

#include "ops/checks.h"
#include "runtime/error.h"
#include "runtime/numbers.h"
#include "runtime/pool.h"
#include "weights/formats.h"
#include "weights/vector.h"

// An expert's down follows its up. The first two parts are banks.
enum part { UP, DOWN, SHARED_UP, SHARED_DOWN, ROUTER, PARTS };
enum vector { CHOICE_BIAS, EXPERT_SCALE, ROUTER_NORM, NORM, VECTORS };
enum { ALIGNMENT = 256 };

struct mircuda_moe_layer {
    mircuda_device *device;
    struct mircuda_moe_layer_params asked; // with positive counts; its pointers are not kept
    struct mircuda_routing routing;
    struct mircuda_moe_params params;
    mircuda_moe *moe;

    // NULL, or 0, for what the layer lacks.
    mircuda_layout *layouts[PARTS];
    size_t vector_bytes[VECTORS];
    mircuda_bank *banks[DOWN + 1];
    mircuda_weights *dense[PARTS];
    void *vectors[VECTORS];
};

// What a part is packed from. It points into itself.
struct source {
    struct mircuda_weights_params params;
    struct mircuda_matrix rows[2];
};

// A width is a range of the rows of gate and up, and of the columns of down.
static mircuda_status cut_expert(const mircuda_moe_layer *layer, enum part part,
                                 const struct mircuda_expert *expert, struct source *source)
{
    const struct mircuda_moe_layer_params *asked = &layer->asked;
    const int64_t first = part <= DOWN ? asked->first_width : asked->first_shared_width;
    int64_t count = part <= DOWN ? asked->width_count : asked->shared_width_count;
    TRY(CHECK_RESERVED(*expert, "expert"));
    REQUIRE(expert->up.format && expert->down.format, "expected an up and a down matrix");
    TRY(mc_check_range("width", first, &count, expert->down.inputs));
    if (part == DOWN || part == SHARED_DOWN) {
        source->params = *mircuda_weights_params(.matrices = {&expert->down}, .first_input = first,
                                                 .input_count = count);
        return MIRCUDA_OK;
    }
    const bool gated = expert->gate.format;
    source->params = *mircuda_weights_params(.gated = gated);
    for (int i = 0; i <= gated; i++) {
        struct mircuda_matrix *rows = &source->rows[i];
        struct mc_source checked;
        *rows = i == gated ? expert->up : expert->gate;
        TRY(mc_source_init(&checked, rows));
        REQUIRE(checked.matrix.row_count == expert->down.inputs,
                "%s: expected %" PRId64 " outputs, the inputs of down, got %" PRId64,
                i == gated ? "up" : "gate", expert->down.inputs, checked.matrix.row_count);
        rows->first_row += first * checked.matrix.row_step;
        rows->row_count = count;
        source->params.matrices[i] = rows;
    }
    return MIRCUDA_OK;
}

// Of a part that is no bank.
static mircuda_status find_source(const mircuda_moe_layer *layer, enum part part,
                                  const struct mircuda_block *block, struct source *source)
{
    if (part != ROUTER)
        return cut_expert(layer, part, &block->shared, source);
    source->params = *mircuda_weights_params(.matrices = {&block->router, block->shared_gate.format
                                                                              ? &block->shared_gate
                                                                              : NULL});
    return MIRCUDA_OK;
}

// Experts may differ, as in their column order, and one layout has to hold them all.
static mircuda_status add_layout(mircuda_moe_layer *layer, enum part part, struct source *source)
{
    mircuda_layout **merged = &layer->layouts[part], *own = NULL;
    source->params.stream = layer->asked.stream;
    TRY(mircuda_layout_create(layer->device, &source->params, *merged ? &own : merged));
    const mircuda_status status = own ? mircuda_layout_merge(*merged, own) : MIRCUDA_OK;
    mircuda_layout_destroy(own);
    return status;
}

static mircuda_status find_layouts(mircuda_moe_layer *layer, const struct mircuda_block *block,
                                   const struct mircuda_expert *experts)
{
    const struct mircuda_moe_layer_params *asked = &layer->asked;
    struct source source;
    mircuda_status status;
    for (int64_t e = asked->first_expert; e < asked->first_expert + asked->expert_count; e++)
        for (enum part part = UP; part <= DOWN; part++)
            if ((status = cut_expert(layer, part, &experts[e], &source)) ||
                (status = add_layout(layer, part, &source)))
                return mc_prefix_error("expert %" PRId64, e), status;
    const bool routes = layer->params.start == MIRCUDA_MOE_FROM_INPUT;
    for (enum part part = SHARED_UP; part < PARTS; part++)
        if ((part == ROUTER ? routes : block->shared.up.format || block->shared.down.format) &&
            ((status = find_source(layer, part, block, &source)) ||
             (status = add_layout(layer, part, &source))))
            return mc_prefix_error("%s", part == ROUTER ? "router" : "shared expert"), status;
    return MIRCUDA_OK;
}

// NULL if the layer has no use for it.
static const struct mircuda_tensor *find_vector(const mircuda_moe_layer *layer, enum vector which,
                                                const struct mircuda_block *block)
{
    const mircuda_moe_start start = layer->params.start;
    const struct mircuda_tensor *vectors[VECTORS] = {
        [CHOICE_BIAS] = start != MIRCUDA_MOE_FROM_IDS ? &block->choice_bias : NULL,
        [EXPERT_SCALE] = start != MIRCUDA_MOE_FROM_IDS ? &block->expert_scale : NULL,
        [ROUTER_NORM] = start == MIRCUDA_MOE_FROM_INPUT ? &block->router_norm_weight : NULL,
        [NORM] = layer->asked.norm_weight,
    };
    return vectors[which] && vectors[which]->data ? vectors[which] : NULL;
}

// The norms' weights take the layer's type, which has two bytes, and the others keep their own.
static mircuda_status check_vectors(mircuda_moe_layer *layer, const struct mircuda_block *block)
{
    static const char *const names[VECTORS] = {"choice_bias", "expert_scale", "router_norm_weight",
                                               "norm_weight"};
    for (enum vector i = 0; i < VECTORS; i++) {
        const struct mircuda_tensor *vector = find_vector(layer, i, block);
        const int64_t length =
            i < ROUTER_NORM ? layer->routing.experts : mircuda_layout_inputs(layer->layouts[UP]);
        if (!vector)
            continue;
        TRY(mc_check_vector(vector, names[i], length));
        layer->vector_bytes[i] = length * (i < ROUTER_NORM ? mircuda_dtype_size(vector->dtype) : 2);
    }
    return MIRCUDA_OK;
}

static void complete_params(mircuda_moe_layer *layer, const struct mircuda_block *block)
{
    if (block->choice_bias.data)
        layer->routing.choice_bias_dtype = block->choice_bias.dtype;
    if (block->expert_scale.data)
        layer->routing.expert_scale_dtype = block->expert_scale.dtype;
    struct mircuda_moe_params *params = &layer->params;
    params->struct_size = sizeof *params;
    params->routing = &layer->routing;
    params->bank_experts = (int32_t)layer->asked.expert_count;
    params->router = layer->layouts[ROUTER];
    params->up = layer->layouts[UP];
    params->down = layer->layouts[DOWN];
    params->shared_up = layer->layouts[SHARED_UP];
    params->shared_down = layer->layouts[SHARED_DOWN];
    params->activation = block->activation;
    params->activation_limit = block->activation_limit;
    params->rms_norm |= layer->vector_bytes[NORM] > 0;
    params->router_norm = layer->vector_bytes[ROUTER_NORM] > 0;
    params->norm_epsilon = params->norm_epsilon == 0 ? block->norm_epsilon : params->norm_epsilon;
    params->weight_on_input = block->weight_on_input;
    params->shared_gate = block->shared_gate.format;
}

static mircuda_status plan(mircuda_moe_layer *layer, const struct mircuda_block *block,
                           const struct mircuda_expert *experts)
{
    struct mircuda_moe_layer_params *asked = &layer->asked;
    if (asked->options || layer->device)
        TRY(mc_read_params(&layer->params, sizeof layer->params, asked->options, "options"));
    if (block->token_experts.data && layer->params.start != MIRCUDA_MOE_FROM_IDS)
        return FAIL(MIRCUDA_ERROR_UNSUPPORTED,
                    "start: this block looks its experts up by token, so it must start from ids");
    layer->routing = block->routing;
    layer->routing.struct_size = sizeof layer->routing;
    TRY(CHECK_RESERVED(layer->routing, "routing"));
    REQUIRE(!asked->norm_weight || asked->norm_weight->data,
            "norm_weight: expected data, got NULL");
    TRY(mc_check_range("experts", asked->first_expert, &asked->expert_count,
                       block->routing.experts));
    TRY(find_layouts(layer, block, experts));
    TRY(check_vectors(layer, block));
    complete_params(layer, block);
    return MIRCUDA_OK;
}

static size_t part_bytes(const mircuda_moe_layer *layer, enum part part)
{
    return mircuda_layout_bytes(layer->layouts[part]) *
           (part <= DOWN ? layer->asked.expert_count : 1);
}

size_t mircuda_moe_layer_bytes(const mircuda_moe_layer *layer)
{
    size_t bytes = 0;
    for (enum part part = 0; layer && part < PARTS; part++)
        bytes += part_bytes(layer, part);
    for (enum vector i = 0; layer && i < VECTORS; i++)
        bytes += round_up(layer->vector_bytes[i], ALIGNMENT);
    return bytes;
}

// The next piece of the caller's memory or, without any, NULL: the piece then allocates its own.
static void *take(char **memory, size_t bytes)
{
    char *piece = *memory;
    *memory = piece ? piece + round_up(bytes, ALIGNMENT) : NULL;
    return piece;
}

mircuda_status mircuda_moe_layer_fill(mircuda_moe_layer *layer, int32_t id,
                                      const struct mircuda_expert *expert, void *stream)
{
    REQUIRE_GIVEN(layer);
    REQUIRE_GIVEN(expert);
    TRY(mc_require_gpu(layer->device));
    for (enum part part = UP; part <= DOWN; part++) {
        struct source source;
        TRY(cut_expert(layer, part, expert, &source));
        source.params.stream = stream;
        TRY(mircuda_bank_fill(layer->banks[part], id, &source.params));
    }
    return MIRCUDA_OK;
}

static mircuda_status pack_vectors(mircuda_moe_layer *layer, const struct mircuda_block *block,
                                   char *memory)
{
    void *stream = layer->asked.stream;
    for (enum vector i = 0; i < VECTORS; i++) {
        const struct mircuda_tensor *vector = find_vector(layer, i, block);
        if (!vector)
            continue;
        if (!(layer->vectors[i] = take(&memory, layer->vector_bytes[i])))
            TRY(mc_allocate(layer->device, layer->vector_bytes[i], stream, &layer->vectors[i]));
        const mircuda_status status = mc_vector_pack(
            layer->device, vector, i < ROUTER_NORM ? vector->dtype : layer->params.dtype,
            layer->vectors[i], stream);
        // The memory is freed on another stream, which must not overtake its allocation.
        if (status)
            return CU_QUIETLY(layer->device, StreamSynchronize, stream), status;
    }
    return MIRCUDA_OK;
}

static mircuda_status pack(mircuda_moe_layer *layer, const struct mircuda_block *block,
                           const struct mircuda_expert *experts)
{
    const struct mircuda_moe_layer_params *asked = &layer->asked;
    const int32_t first = (int32_t)asked->first_expert, count = (int32_t)asked->expert_count;
    char *memory = asked->memory;
    REQUIRE(!memory || asked->memory_bytes >= mircuda_moe_layer_bytes(layer),
            "memory_bytes: expected at least %zu, got %zu", mircuda_moe_layer_bytes(layer),
            asked->memory_bytes);
    for (enum part part = UP; part <= DOWN; part++) {
        const size_t bytes = part_bytes(layer, part);
        TRY(mircuda_bank_create(layer->device,
                                mircuda_bank_params(.layout = layer->layouts[part],
                                                    .first_expert = first, .experts = count,
                                                    .memory = take(&memory, bytes),
                                                    .memory_bytes = bytes, .stream = asked->stream),
                                &layer->banks[part]));
    }
    for (int32_t e = first; e < first + count; e++)
        TRY(mircuda_moe_layer_fill(layer, e, &experts[e], asked->stream));
    for (enum part part = SHARED_UP; part < PARTS; part++) {
        struct source source;
        if (!layer->layouts[part])
            continue;
        TRY(find_source(layer, part, block, &source));
        source.params.memory_bytes = part_bytes(layer, part);
        source.params.memory = take(&memory, source.params.memory_bytes);
        source.params.stream = asked->stream;
        TRY(mircuda_weights_create(layer->device, &source.params, &layer->dense[part]));
    }
    return pack_vectors(layer, block, memory);
}

static mircuda_status build(mircuda_moe_layer *layer, const struct mircuda_block *block,
                            const struct mircuda_expert *experts)
{
    TRY(plan(layer, block, experts));
    if (!layer->device)
        return MIRCUDA_OK;
    if (layer->vector_bytes[ROUTER_NORM] || layer->vector_bytes[NORM])
        TRY(mc_require_half_type("dtype", layer->params.dtype));
    if (!layer->asked.pack_only)
        TRY(mircuda_moe_create(layer->device, &layer->params, &layer->moe));
    if (layer->device->context)
        return pack(layer, block, experts);
    for (enum part part = 0; part < PARTS; part++)
        if (layer->layouts[part])
            TRY(mircuda_layout_warm(layer->device, layer->layouts[part]));
    return MIRCUDA_OK;
}

mircuda_status mircuda_moe_layer_create(mircuda_device *device, const struct mircuda_block *block,
                                        const struct mircuda_expert *experts,
                                        const struct mircuda_moe_layer_params *params,
                                        mircuda_moe_layer **layer)
{
    REQUIRE_GIVEN(layer);
    *layer = NULL;
    REQUIRE_GIVEN(experts);
    struct mircuda_block common;
    struct mircuda_moe_layer_params asked;
    TRY(READ_PARAMS(common, block));
    TRY(READ_PARAMS(asked, params));
    mircuda_moe_layer *made = malloc(sizeof *made);
    if (!made)
        return OUT_OF_MEMORY;
    *made = (mircuda_moe_layer){device ? mc_device_retain(device) : NULL, asked};
    const mircuda_status status = build(made, &common, experts);
    if (status)
        mircuda_moe_layer_destroy(made);
    else
        *layer = made;
    return status;
}

void mircuda_moe_layer_destroy(mircuda_moe_layer *layer)
{
    if (!layer)
        return;
    mircuda_moe_destroy(layer->moe);
    mircuda_bank_destroy(layer->banks[UP]);
    mircuda_bank_destroy(layer->banks[DOWN]);
    for (enum part part = 0; part < PARTS; part++) {
        mircuda_weights_destroy(layer->dense[part]);
        mircuda_layout_destroy(layer->layouts[part]);
    }
    for (enum vector i = 0; i < VECTORS && !layer->asked.memory; i++)
        mc_free(layer->device, layer->vectors[i], NULL);
    mircuda_device_close(layer->device);
    free(layer);
}

const mircuda_moe *mircuda_moe_layer_operation(const mircuda_moe_layer *layer)
{
    return layer ? layer->moe : NULL;
}

mircuda_status mircuda_moe_layer_get_params(const mircuda_moe_layer *layer,
                                            struct mircuda_moe_params *params)
{
    REQUIRE_GIVEN(layer);
    return WRITE_PARAMS(params, layer->params);
}

mircuda_status mircuda_moe_layer_get_call(const mircuda_moe_layer *layer,
                                          struct mircuda_moe_call *call)
{
    REQUIRE_GIVEN(layer);
    const struct mircuda_moe_call packed = {
        .router = layer->dense[ROUTER],
        .up = layer->banks[UP],
        .down = layer->banks[DOWN],
        .shared_up = layer->dense[SHARED_UP],
        .shared_down = layer->dense[SHARED_DOWN],
        .choice_bias = layer->vectors[CHOICE_BIAS],
        .expert_scale = layer->vectors[EXPERT_SCALE],
        .norm_weight = layer->vectors[NORM],
        .router_norm_weight = layer->vectors[ROUTER_NORM],
    };
    return WRITE_PARAMS(call, packed);
}
