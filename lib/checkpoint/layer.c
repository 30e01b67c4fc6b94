#include "checkpoint/layer.h"

#include <string.h>

#include "runtime/numbers.h"

struct layer {
    const struct mc_module *module;
    struct mc_scheme scheme;
    struct mircuda_matrix matrix;
};

static struct mc_name tensor_name(const struct mc_module *module, const char *suffix)
{
    if (!module->bare)
        return mc_name("%s.%s", module->path, suffix);
    const size_t weight = strlen("weight");
    return strncmp(suffix, "weight", weight) ? mc_name("%s_%s", module->path, suffix)
                                             : mc_name("%s%s", module->path, suffix + weight);
}

const struct mc_entry *mc_module_find(const struct mc_module *module, const char *suffix)
{
    return suffix ? mc_tensors_find(module->tensors, tensor_name(module, suffix).chars) : NULL;
}

static mircuda_status cut(struct mircuda_tensor *tensor, struct mc_slice slice)
{
    REQUIRE(tensor->rank && tensor->shape[0] == slice.count,
            "%s: expected a stack of the %d experts in config.json, got %" PRId64, tensor->name,
            slice.count, tensor->shape[0]);
    tensor->bytes /= slice.count;
    tensor->data = (const char *)tensor->data + slice.index * tensor->bytes;
    memmove(tensor->shape, tensor->shape + 1, --tensor->rank * sizeof *tensor->shape);
    tensor->shape[tensor->rank] = 0;
    return MIRCUDA_OK;
}

// Every tensor of a layer is fetched here.
static mircuda_status take(const struct layer *layer, const char *suffix, bool required,
                           struct mircuda_tensor *tensor)
{
    const struct mc_entry *entry = mc_module_find(layer->module, suffix);
    REQUIRE(entry || !required, "%s: expected this tensor in a %s layer, but it is missing",
            tensor_name(layer->module, suffix).chars, mircuda_format_name(layer->scheme.format));
    if (!entry)
        return MIRCUDA_OK;
    TRY(mc_entry_tensor(entry, tensor));
    return layer->module->slice.count ? cut(tensor, layer->module->slice) : MIRCUDA_OK;
}

// K and N come from `source`. A misfit may be its fault or the settings', so both are named.
static mircuda_status check(struct layer *layer, const struct mircuda_tensor *source,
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

static mircuda_status read_array(struct layer *layer)
{
    const struct mircuda_tensor *codes = &layer->matrix.codes;
    const bool transposed = layer->module->transposed;
    return check(layer, codes, codes->shape[!transposed], codes->shape[transposed]);
}

static mircuda_status read_plain(struct layer *layer)
{
    layer->matrix.bits = 8 * (int)mircuda_dtype_size(layer->matrix.codes.dtype);
    return read_array(layer);
}

static mircuda_status read_fp8(struct layer *layer)
{
    const struct mircuda_matrix *m = &layer->matrix;
    if (m->codes.dtype == MIRCUDA_I8 && m->scales.dtype == MIRCUDA_F8_E8M0)
        return FAIL(MIRCUDA_ERROR_UNSUPPORTED, "%s: MXFP4 weights are not supported",
                    m->codes.name);
    return read_array(layer);
}

static mircuda_status read_awq(struct layer *layer)
{
    const struct mircuda_tensor *codes = &layer->matrix.codes;
    return check(layer, codes, codes->shape[0], codes->shape[1] * 8);
}

static mircuda_status read_marlin(struct layer *layer)
{
    const struct mircuda_tensor *codes = &layer->matrix.codes;
    return check(layer, codes, codes->shape[0] * 16, codes->shape[1] / 2);
}

static mircuda_status read_mlx(struct layer *layer)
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

static mircuda_status read_gptq(struct layer *layer)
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
static mircuda_status take_shape(const struct layer *layer, struct mircuda_tensor *shape)
{
    const struct mc_entry *whole = mc_module_find(layer->module, "weight_shape");
    if (!layer->module->slice.count || !whole || whole->tensor.rank != 1 ||
        whole->tensor.shape[0] != 3)
        return take(layer, "weight_shape", true, shape);
    TRY(mc_entry_tensor(whole, shape));
    shape->data = (const char *)shape->data + mircuda_dtype_size(shape->dtype);
    shape->bytes -= mircuda_dtype_size(shape->dtype);
    shape->shape[0] = 2;
    return MIRCUDA_OK;
}

static mircuda_status read_pack_quantized(struct layer *layer)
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

#define GPTQ_NAMES "qweight", "scales", "qzeros", NULL, "g_idx"
#define FP8_NAMES "weight", "weight_scale_inv", .other_scales = "weight_scale"

static const struct layout {
    mircuda_status (*read)(struct layer *layer);
    const char *codes, *scales, *zeros, *offsets, *group_index;
    bool zeros_optional;
    const char *other_scales; // another name for the same tensor
} layouts[] = {
    [MIRCUDA_FORMAT_AWQ] = {read_awq, "qweight", "scales", "qzeros"},
    [MIRCUDA_FORMAT_GPTQ_V1] = {read_gptq, GPTQ_NAMES},
    [MIRCUDA_FORMAT_GPTQ_V2] = {read_gptq, GPTQ_NAMES},
    [MIRCUDA_FORMAT_GPTQ_V1_GPTQMODEL_6] = {read_gptq, GPTQ_NAMES},
    [MIRCUDA_FORMAT_MARLIN] = {read_marlin, "B", "s"},
    [MIRCUDA_FORMAT_COMPRESSED_TENSORS] = {read_pack_quantized, "weight_packed", "weight_scale",
                                           "weight_zero_point", NULL, "weight_g_idx", true},
    [MIRCUDA_FORMAT_MLX_AFFINE] = {read_mlx, "weight", "scales", NULL, "biases"},
    [MIRCUDA_FORMAT_PLAIN] = {read_plain, "weight"},
    [MIRCUDA_FORMAT_PLAIN_TRANSPOSED] = {read_plain, "weight"},
    [MIRCUDA_FORMAT_FP8] = {read_fp8, FP8_NAMES},
    [MIRCUDA_FORMAT_FP8_DIVIDING] = {read_fp8, "weight", "weight_scale_inv"},
    [MIRCUDA_FORMAT_FP8_TRANSPOSED] = {read_fp8, FP8_NAMES},
};

// What a layer may hold besides: none of it changes the product of the weights and an input.
static const char harmless[] =
    // For rounding activations, which mircuda does with scales of its own or not at all.
    "input_scale|input_zero_point|input_global_scale|activation_scale|"
    "activation_global_scale_bits|output_scale|output_zero_point|output_global_scale|"
    // For the attention that follows.
    "q_scale|k_scale|v_scale|kv_scale|q_zero_point|k_zero_point|v_zero_point|"
    // Marlin's locks, and what is read elsewhere.
    "workspace|weight_shape|" MC_ROUTER_TENSORS;

static bool is_unquantized(mircuda_dtype dtype)
{
    return dtype >= MIRCUDA_BF16 && dtype <= MIRCUDA_F64;
}

// Codes count in any format. Names such as "s" could be anything, and count only in one in use.
bool mc_module_is_quantized(const struct mc_module *module)
{
    for (size_t format = 0; format < COUNT_OF(layouts); format++) {
        const struct layout *layout = &layouts[format];
        const struct mc_entry *codes = mc_module_find(module, layout->codes);
        if (codes && !is_unquantized(codes->tensor.dtype))
            return true;
        if (!(module->rules->formats >> format & 1))
            continue;
        // AWQ gives an activation a vector of `scales`, which divides its output.
        const struct mc_entry *scales = mc_module_find(module, layout->scales);
        if ((scales && (format != MIRCUDA_FORMAT_AWQ || scales->tensor.rank != 1)) ||
            mc_module_find(module, layout->other_scales) || mc_module_find(module, layout->zeros) ||
            mc_module_find(module, layout->offsets))
            return true;
    }
    return false;
}

// Settings are taken for MLX's only because they name no method, so the tensors must agree.
static mircuda_status require_mlx_names(const struct mc_module *module)
{
    const struct layout *mlx = &layouts[MIRCUDA_FORMAT_MLX_AFFINE];
    if (mc_module_find(module, mlx->codes) && mc_module_find(module, mlx->scales))
        return MIRCUDA_OK;
    for (size_t format = 0; format < COUNT_OF(layouts); format++) {
        const struct layout *other = &layouts[format];
        const char *names[] = {other->codes, other->scales, other->other_scales};
        for (size_t i = 0; i < COUNT_OF(names); i++)
            REQUIRE(!mc_module_find(module, names[i]) || !strcmp(names[i], mlx->codes) ||
                        !strcmp(names[i], mlx->scales),
                    "%s: expected a quant_method in the quantization settings; only MLX's have "
                    "none, and MLX has no tensor %s.%s",
                    module->path, module->path, names[i]);
    }
    return MIRCUDA_OK;
}

static mircuda_status find_scheme(const struct mc_module *module, struct mc_scheme *scheme)
{
    if (!mc_module_is_quantized(module)) {
        REQUIRE(mc_module_find(module, "weight"), "%s: the checkpoint has no such linear layer",
                module->path);
        *scheme = MC_UNQUANTIZED;
        return MIRCUDA_OK;
    }
    const struct mc_rule *rule;
    TRY_IN(module->path, mc_rules_find(module->rules, module->path, &rule));
    REQUIRE(rule, "%s: its tensors are quantized, but %s", module->path,
            module->rules->formats ? "no entry of config_groups targets it"
                                   : "there are no quantization settings; expected a folder with "
                                     "them in config.json or quantize_config.json");
    REQUIRE(rule->scheme.format != MIRCUDA_FORMAT_PLAIN,
            "%s: its tensors are quantized, but the settings exclude it by \"%s\"", module->path,
            rule->text);
    *scheme = rule->scheme;
    return scheme->format == MIRCUDA_FORMAT_MLX_AFFINE ? require_mlx_names(module) : MIRCUDA_OK;
}

// DeepSeek-V4's "scale" is too common a name to mark a layer as quantized, so is in no layout.
static const char *scales_name(const struct mc_module *module, const struct layout *layout)
{
    if (!layout->other_scales || mc_module_find(module, layout->scales))
        return layout->scales;
    return mc_module_find(module, layout->other_scales) ? layout->other_scales : "scale";
}

static mircuda_status take_all(struct layer *layer, const struct layout *layout)
{
    struct mircuda_matrix *m = &layer->matrix;
    TRY(take(layer, layout->codes, true, &m->codes));
    REQUIRE(m->codes.rank != 3 || layer->module->slice.count,
            "%s: expected a matrix, got rank 3; a stack of matrices is read only as the experts of "
            "a block",
            m->codes.name);
    REQUIRE(m->codes.rank == 2 && m->codes.bytes,
            "%s: expected a matrix, got rank %d and %zu bytes", m->codes.name, m->codes.rank,
            m->codes.bytes);

    const char *scales = scales_name(layer->module, layout);
    REQUIRE(!layout->other_scales || mc_module_find(layer->module, scales),
            "%s: expected this tensor or %s, but both are missing",
            tensor_name(layer->module, layout->scales).chars,
            tensor_name(layer->module, layout->other_scales).chars);
    TRY(take(layer, scales, layout->scales, &m->scales));
    TRY(take(layer, layout->zeros, layout->zeros && !layout->zeros_optional, &m->zeros));
    TRY(take(layer, layout->offsets, layout->offsets, &m->offsets));
    TRY(take(layer, layout->group_index, false, &m->group_index));
    REQUIRE(m->group_index.data || !layer->scheme.shuffled,
            "%s.%s: the settings' desc_act or actorder needs this tensor, but it is missing",
            layer->module->path, layout->group_index ? layout->group_index : "g_idx");
    return take(layer, "bias", false, &m->bias);
}

// An adapter, a smoothing vector or a rotation would otherwise be left out without any sign.
static mircuda_status refuse_unused(const struct mc_module *module, const struct mircuda_matrix *m)
{
    const char *used[] = {m->codes.name,   m->scales.name,      m->zeros.name,
                          m->offsets.name, m->group_index.name, m->bias.name};
    const struct mc_name prefix = tensor_name(module, "");
    for (const struct mc_entry *entry = NULL;
         (entry = mc_tensors_next(module->tensors, prefix.chars, entry));) {
        const char *name = entry->tensor.name;
        bool known = false;
        for (size_t i = 0; i < COUNT_OF(used); i++)
            known |= name == used[i];
        REQUIRE(known || mc_listed(harmless, name + strlen(prefix.chars)),
                "%s: the format %s has no such tensor, and to skip it could change the result",
                name, mircuda_format_name(m->format));
    }
    return MIRCUDA_OK;
}

static mircuda_status transpose(const struct mc_module *module, struct mc_scheme *scheme)
{
    const bool plain = scheme->format == MIRCUDA_FORMAT_PLAIN;
    if (!plain && scheme->format != MIRCUDA_FORMAT_FP8)
        return FAIL(
            MIRCUDA_ERROR_UNSUPPORTED,
            "%s: %s experts that are stored as [experts, inputs, outputs] are not supported",
            module->path, mircuda_format_name(scheme->format));
    scheme->format = plain ? MIRCUDA_FORMAT_PLAIN_TRANSPOSED : MIRCUDA_FORMAT_FP8_TRANSPOSED;
    return MIRCUDA_OK;
}

mircuda_status mc_module_matrix(const struct mc_module *module, struct mircuda_matrix *matrix)
{
    struct layer layer = {module};
    TRY(find_scheme(module, &layer.scheme));
    if (module->transposed)
        TRY(transpose(module, &layer.scheme));
    const struct mc_scheme *scheme = &layer.scheme;
    layer.matrix =
        *mircuda_matrix(.format = scheme->format, .bits = scheme->bits,
                        .group_size = scheme->group_size, .block_rows = scheme->block_rows,
                        .fp8_input = scheme->fp8_input);
    TRY(take_all(&layer, &layouts[scheme->format]));
    TRY(layouts[scheme->format].read(&layer));
    *matrix = layer.matrix;
    return refuse_unused(module, matrix);
}
