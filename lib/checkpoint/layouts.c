#include "checkpoint/layouts.h"

#include <math.h>
#include <string.h>

#include "runtime/numbers.h"

// K and N come from `source`. A misfit may be its fault or the settings', so both are named.
static mircuda_status check(struct mc_layer *layer, const struct mircuda_tensor *source,
                            int64_t inputs, int64_t outputs)
{
    struct mircuda_matrix *m = &layer->matrix;
    m->inputs = inputs;
    m->outputs = outputs;
    const mircuda_status status = mircuda_matrix_check(m);
    if (status)
        mc_set_error("%s (%s gives %" PRId64 " inputs and %" PRId64 " outputs as %s with %d bits "
                     "and group_size %" PRId64 ")",
                     mircuda_last_error(), source->name, inputs, outputs,
                     mircuda_format_name(m->format), m->bits, m->group_size);
    return status;
}

static int32_t word_at(const struct mircuda_tensor *tensor, int64_t index)
{
    int32_t word;
    memcpy(&word, (const char *)tensor->data + index * sizeof word, sizeof word);
    return word;
}

static mircuda_status read_packed(struct mc_layer *layer, int64_t codes_per_element)
{
    const struct mircuda_tensor *codes = &layer->matrix.codes;
    const bool transposed = layer->module->transposed;
    return check(layer, codes, codes->shape[!transposed] * codes_per_element,
                 codes->shape[transposed]);
}

static mircuda_status read_plain(struct mc_layer *layer)
{
    layer->matrix.bits = 8 * (int)mircuda_dtype_size(layer->matrix.codes.dtype);
    return read_packed(layer, 1);
}

static mircuda_status read_fp8(struct mc_layer *layer)
{
    // ModelOpt keeps an axis of length 1 for each of a block's sides.
    struct mircuda_tensor *scales = &layer->matrix.scales;
    if (scales->rank == 4 && scales->shape[1] == 1 && scales->shape[3] == 1) {
        scales->rank = 2;
        scales->shape[1] = scales->shape[2];
        scales->shape[2] = scales->shape[3] = 0;
    }
    return read_packed(layer, layer->matrix.codes.dtype == MIRCUDA_U32 ? 4 : 1);
}

static mircuda_status read_float4(struct mc_layer *layer)
{
    return read_packed(layer, 2 * (int64_t)mircuda_dtype_size(layer->matrix.codes.dtype));
}

static mircuda_status read_awq(struct mc_layer *layer)
{
    const struct mircuda_tensor *codes = &layer->matrix.codes;
    return check(layer, codes, codes->shape[0], codes->shape[1] * 8);
}

static mircuda_status read_marlin(struct mc_layer *layer)
{
    const struct mircuda_tensor *codes = &layer->matrix.codes;
    return check(layer, codes, codes->shape[0] * 16, codes->shape[1] / 2);
}

static mircuda_status read_mlx(struct mc_layer *layer)
{
    const struct mircuda_tensor *codes = &layer->matrix.codes;
    return check(layer, codes, codes->shape[1] * 32 / layer->matrix.bits, codes->shape[0]);
}

// This is what exposes a v2 file labelled v1, or the reverse, which would shift every weight.
static mircuda_status check_symmetric_zeros(const struct mircuda_matrix *m)
{
    const uint32_t field = (1u << (m->bits - 1)) - (m->format == MIRCUDA_FORMAT_GPTQ_V1);
    uint32_t expected[3] = {0}; // every width repeats after three words
    for (int bit = 0; bit < 96; bit++)
        expected[bit / 32] |= (field >> bit % m->bits & 1) << bit % 32;
    for (int64_t group = 0; group < m->zeros.shape[0]; group++)
        for (int64_t i = 0; i < m->outputs * m->bits / 32; i++) {
            const uint32_t word = word_at(&m->zeros, group * m->zeros.shape[1] + i);
            REQUIRE(word == expected[i % 3],
                    "%s: expected 0x%08X for a symmetric %s layer, got 0x%08X; sym or "
                    "checkpoint_format is wrong",
                    m->zeros.name, expected[i % 3], mircuda_format_name(m->format), word);
        }
    return MIRCUDA_OK;
}

static mircuda_status read_gptq(struct mc_layer *layer)
{
    const struct mircuda_matrix *m = &layer->matrix;
    // Only g_idx can tell that the last word of a column is not full.
    const int64_t most = m->codes.shape[0] * 32 / m->bits, indexed = m->group_index.shape[0];
    const bool fits = indexed <= most && ceil_div(indexed * m->bits, 32) == m->codes.shape[0];
    TRY(check(layer, &m->codes, fits ? indexed : most, m->codes.shape[1]));
    return layer->scheme.symmetric && m->format != MIRCUDA_FORMAT_GPTQ_V1_GPTQMODEL_6
               ? check_symmetric_zeros(m)
               : MIRCUDA_OK;
}

// That of a stack may be the whole's, [E, N, K], which then ends like each expert's.
static mircuda_status take_shape(const struct mc_layer *layer, struct mircuda_tensor *shape)
{
    const struct mc_entry *whole = mc_module_find(layer->module, "weight_shape");
    if (!layer->module->slice.count || !whole || whole->tensor.rank != 1 ||
        whole->tensor.shape[0] != 3)
        return mc_layer_take(layer, "weight_shape", true, shape);
    TRY(mc_entry_tensor(whole, shape));
    shape->data = (const char *)shape->data + mircuda_dtype_size(shape->dtype);
    shape->bytes -= mircuda_dtype_size(shape->dtype);
    shape->shape[0] = 2;
    return MIRCUDA_OK;
}

static mircuda_status read_pack_quantized(struct mc_layer *layer)
{
    const struct mircuda_matrix *m = &layer->matrix;
    REQUIRE(layer->scheme.symmetric == !m->zeros.data,
            "%s.weight_zero_point: the settings say symmetric: %s", layer->module->path,
            m->zeros.data ? "true, but this tensor is there" : "false, but this tensor is missing");
    struct mircuda_tensor shape = {0};
    TRY(take_shape(layer, &shape));
    const bool wide = shape.dtype == MIRCUDA_I64;
    REQUIRE((wide || shape.dtype == MIRCUDA_I32) && shape.rank == 1 && shape.shape[0] == 2,
            "%s: expected I64 or I32 [2], got %zu bytes of %s with rank %d", shape.name,
            shape.bytes, mircuda_dtype_name(shape.dtype), shape.rank);
    int64_t sizes[] = {word_at(&shape, 0), word_at(&shape, 1)};
    if (wide)
        memcpy(sizes, shape.data, sizeof sizes);
    TRY(check(layer, &shape, sizes[1], sizes[0]));

    const int64_t group_size = m->group_size == -1 ? m->inputs : m->group_size;
    for (int64_t k = 0; m->group_index.data && !layer->scheme.shuffled && k < m->inputs; k++) {
        const int32_t group = word_at(&m->group_index, k);
        REQUIRE(group == -1 || group == k / group_size,
                "%s: expected groups in order, as actorder is not \"group\", got %d at input "
                "%" PRId64,
                m->group_index.name, group, k);
    }
    return MIRCUDA_OK;
}

static mircuda_status read_int_quantized(struct mc_layer *layer)
{
    REQUIRE(layer->scheme.symmetric || layer->matrix.zeros.data,
            "%s.weight_zero_point: the settings say symmetric: false, but this tensor is missing",
            layer->module->path);
    return read_packed(layer, 1);
}

// The tensor of JSON text, which alone has the matrix's shape.
static mircuda_status read_quant_state(struct mc_layer *layer, json_object *state)
{
    struct mircuda_matrix *m = &layer->matrix;
    int inputs = 0, outputs = 0, group = MC_REQUIRED, nested_group = MC_REQUIRED;
    TRY(mc_json_pair(state, "shape", &outputs, &inputs));
    TRY(mc_json_count(state, "blocksize", 1, INT_MAX, &group));
    m->inputs = inputs;
    m->outputs = outputs;
    m->group_size = group;
    if (!m->nested_scales.data)
        return MIRCUDA_OK;
    json_object *offset = json_object_object_get(state, "nested_offset");
    TRY(mc_json_count(state, "nested_blocksize", 1, INT_MAX, &nested_group));
    TRY(mc_json_expect("nested_offset", offset, json_type_double));
    m->nested_group_size = nested_group;
    m->nested_offset = (float)json_object_get_double(offset);
    return isfinite(m->nested_offset) ? MIRCUDA_OK
                                      : BAD_FILE("nested_offset: expected a finite number");
}

static mircuda_status read_bitsandbytes(struct mc_layer *layer)
{
    struct mircuda_matrix *m = &layer->matrix;
    const bool nested = m->scales.dtype == MIRCUDA_U8;
    TRY(mc_layer_take(layer, "weight.quant_map", true, &m->table));
    if (nested) {
        TRY(mc_layer_take(layer, "weight.nested_quant_map", true, &m->nested_table));
        TRY(mc_layer_take(layer, "weight.nested_absmax", true, &m->nested_scales));
    }
    const char *fp4 = "weight.quant_state.bitsandbytes__fp4";
    const char *name =
        mc_module_find(layer->module, fp4) ? fp4 : "weight.quant_state.bitsandbytes__nf4";
    struct mircuda_tensor text = {0};
    TRY(mc_layer_take(layer, name, true, &text));
    layer->state = text.name;

    const struct mc_file *file =
        &layer->module->tensors->files[mc_module_find(layer->module, name)->file];
    const struct mc_json_text place = {file, (const char *)text.data - file->data, text.bytes};
    json_object *state;
    TRY_IN(text.name, mc_json_parse(place, &state));
    const mircuda_status status = read_quant_state(layer, state);
    json_object_put(state);
    TRY_IN(text.name, status);
    return check(layer, &text, m->inputs, m->outputs);
}

static mircuda_status read_gguf(struct mc_layer *layer)
{
    const struct mircuda_tensor *codes = &layer->matrix.codes;
    int32_t weights = 0, bytes = 1;
    mircuda_format_block(layer->matrix.format, &weights, &bytes);
    return check(layer, codes, codes->shape[1] / bytes * weights, codes->shape[0]);
}

#define GPTQ_NAMES read_gptq, "qweight", "scales", "qzeros", NULL, "g_idx"
#define MODELOPT_NVFP4 read_float4, "weight", "weight_scale", .global_scale = "weight_scale_2"

const struct mc_layout mc_layouts[] = {
    {MIRCUDA_FORMAT_AWQ, read_awq, "qweight", "scales", "qzeros"},
    {MIRCUDA_FORMAT_GPTQ_V1, GPTQ_NAMES},
    {MIRCUDA_FORMAT_GPTQ_V2, GPTQ_NAMES},
    {MIRCUDA_FORMAT_GPTQ_V1_GPTQMODEL_6, GPTQ_NAMES},
    {MIRCUDA_FORMAT_MARLIN, read_marlin, "B", "s"},
    {MIRCUDA_FORMAT_COMPRESSED_TENSORS, read_pack_quantized, "weight_packed", "weight_scale",
     "weight_zero_point", NULL, "weight_g_idx", .zeros_optional = true},
    {MIRCUDA_FORMAT_INT_QUANTIZED, read_int_quantized, "weight", "weight_scale",
     "weight_zero_point", .zeros_optional = true},
    {MIRCUDA_FORMAT_MLX_AFFINE, read_mlx, "weight", "scales", NULL, "biases"},
    {MIRCUDA_FORMAT_PLAIN, read_plain, "weight"},
    {MIRCUDA_FORMAT_PLAIN_TRANSPOSED, read_plain, "weight"},

    {MIRCUDA_FORMAT_FP8, read_fp8, "weight", "weight_scale_inv"},
    {MIRCUDA_FORMAT_FP8, read_fp8, "weight", "weight_scale"},
    {MIRCUDA_FORMAT_FP8, read_fp8, "weight", "scale", .common_name = true},  // DeepSeek-V4, GGUF
    {MIRCUDA_FORMAT_FP8, read_fp8, "weight", "scales", .common_name = true}, // MLX
    {MIRCUDA_FORMAT_FP8_DIVIDING, read_fp8, "weight", "weight_scale_inv"},
    {MIRCUDA_FORMAT_FP8_TRANSPOSED, read_fp8, "weight", "weight_scale_inv"},
    {MIRCUDA_FORMAT_FP8_TRANSPOSED, read_fp8, "weight", "weight_scale"},
    {MIRCUDA_FORMAT_FP8_TRANSPOSED, read_fp8, "weight", "scale", .common_name = true},

    {MIRCUDA_FORMAT_MXFP4, read_float4, "weight", "weight_scale"},                // ModelOpt, Quark
    {MIRCUDA_FORMAT_MXFP4, read_float4, "weight", "scales", .common_name = true}, // MLX
    {MIRCUDA_FORMAT_MXFP4, read_float4, "weight", "scale", .common_name = true},  // DeepSeek-V4
    {MIRCUDA_FORMAT_MXFP4, read_float4, "weight", "weight_scale_inv"}, // as transformers saves that
    {MIRCUDA_FORMAT_MXFP4, read_float4, "weight_packed", "weight_scale"},
    {MIRCUDA_FORMAT_MXFP4, read_float4, MC_BLOCKS, "scales", .common_name = true},
    {MIRCUDA_FORMAT_NVFP4, MODELOPT_NVFP4},
    {MIRCUDA_FORMAT_NVFP4, read_float4, "weight_packed", "weight_scale",
     .global_scale = "weight_global_scale", MIRCUDA_GLOBAL_DIVISOR},
    {MIRCUDA_FORMAT_NVFP4, read_float4, "weight", "scales", .common_name = true,
     .global_scale = "global_scale", MIRCUDA_GLOBAL_MAXIMUM, .global_scale_optional = true},
    {MIRCUDA_FORMAT_NVFP4_TRANSPOSED, MODELOPT_NVFP4},

    {MIRCUDA_FORMAT_BITSANDBYTES_4BIT, read_bitsandbytes, "weight", "weight.absmax"},
    {MIRCUDA_FORMAT_GGUF, read_gguf, "weight"},
    {0},
};
