#include "checkpoint/layer.h"

#include <string.h>

#include "checkpoint/layouts.h"
#include "runtime/numbers.h"

// Beside a bare tensor, most writers leave "weight" out of the names. ModelOpt keeps it.
static struct mc_name tensor_name(const struct mc_module *module, const char *suffix)
{
    const struct mc_name whole = mc_name("%s%c%s", module->path, module->bare ? '_' : '.', suffix);
    const size_t weight = strlen("weight");
    return !module->bare || strncmp(suffix, "weight", weight) != 0 ||
                   mc_tensors_find(module->tensors, whole.chars)
               ? whole
               : mc_name("%s%s", module->path, suffix + weight);
}

const struct mc_entry *mc_module_find(const struct mc_module *module, const char *suffix)
{
    return suffix ? mc_tensors_find(module->tensors, tensor_name(module, suffix).chars) : NULL;
}

static mircuda_status cut(struct mircuda_tensor *tensor, struct mc_slice slice)
{
    REQUIRE(tensor->rank && tensor->shape[0] == slice.count,
            "%s: expected a stack of the %d experts in the settings, got %" PRId64, tensor->name,
            slice.count, tensor->shape[0]);
    tensor->bytes /= slice.count;
    tensor->data = (const char *)tensor->data + slice.index * tensor->bytes;
    memmove(tensor->shape, tensor->shape + 1, --tensor->rank * sizeof *tensor->shape);
    tensor->shape[tensor->rank] = 0;
    return MIRCUDA_OK;
}

mircuda_status mc_layer_take(const struct mc_layer *layer, const char *suffix, bool required,
                             struct mircuda_tensor *tensor)
{
    const struct mc_entry *entry = mc_module_find(layer->module, suffix);
    REQUIRE(entry || !required, "%s: expected this tensor in a %s layer, but it is missing",
            tensor_name(layer->module, suffix).chars, mircuda_format_name(layer->scheme.format));
    if (!entry)
        return MIRCUDA_OK;
    TRY(mc_entry_tensor(entry, tensor));
    // A single number serves all experts of a stack.
    const bool single = tensor->rank < 2 && tensor->bytes == mircuda_dtype_size(tensor->dtype);
    return layer->module->slice.count && !single ? cut(tensor, layer->module->slice) : MIRCUDA_OK;
}

// What a layer may hold besides: none of it changes the product of the weights and an input.
static const char harmless[] =
    // For rounding activations, which mircuda does with scales of its own or not at all.
    "input_scale|input_zero_point|input_global_scale|activation_scale|"
    "activation_global_scale_bits|output_scale|output_zero_point|output_global_scale|"
    // For the attention that follows.
    "q_scale|k_scale|v_scale|kv_scale|q_zero_point|k_zero_point|v_zero_point|k_bias|v_bias|"
    // Marlin's locks, and what is read elsewhere.
    "workspace|weight_shape|" MC_ROUTER_TENSORS;

static bool is_unquantized(mircuda_dtype dtype)
{
    return dtype >= MIRCUDA_BF16 && dtype <= MIRCUDA_F64;
}

// GGUF has no settings: a tensor's type says all. Its stacks are only ever parts of blocks.
static bool is_quantized_gguf(const struct mc_module *module)
{
    const struct mc_entry *codes = mc_module_find(module, "weight");
    return codes && codes->tensor.rank == 2 &&
           (codes->format || !codes->tensor.dtype || codes->tensor.dtype == MIRCUDA_F8_E4M3);
}

static struct mc_scheme gguf_scheme(const struct mc_entry *codes)
{
    return codes->format ? (struct mc_scheme){codes->format}
           : codes->tensor.dtype == MIRCUDA_F8_E4M3
               ? (struct mc_scheme){MIRCUDA_FORMAT_FP8, 8, -1, -1}
               : MC_UNQUANTIZED;
}

// Codes count in any format. Names such as "s" could be anything, and count only in one in use.
bool mc_module_is_quantized(const struct mc_module *module)
{
    if (module->rules->gguf)
        return is_quantized_gguf(module);
    for (const struct mc_layout *layout = mc_layouts; layout->format; layout++) {
        const struct mc_entry *codes = mc_module_find(module, layout->codes);
        if (codes && !is_unquantized(codes->tensor.dtype))
            return true;
        if (!mc_rules_use(module->rules, layout->format) || layout->common_name)
            continue;
        // AWQ gives an activation a vector of `scales`, which divides its output.
        const struct mc_entry *scales = mc_module_find(module, layout->scales);
        if ((scales && (layout->format != MIRCUDA_FORMAT_AWQ || scales->tensor.rank != 1)) ||
            mc_module_find(module, layout->zeros) || mc_module_find(module, layout->offsets))
            return true;
    }
    return false;
}

// Settings are taken for MLX's only because they name no method, so the tensors must agree.
static mircuda_status require_mlx_names(const struct mc_module *module)
{
    if (mc_module_find(module, "weight") && mc_module_find(module, "scales"))
        return MIRCUDA_OK;
    for (const struct mc_layout *other = mc_layouts; other->format; other++) {
        const char *names[] = {other->codes, other->scales};
        for (size_t i = 0; i < COUNT_OF(names); i++)
            REQUIRE(!mc_module_find(module, names[i]) || mc_listed("weight|scales", names[i]),
                    "%s: expected a quant_method in the quantization settings; only MLX's have "
                    "none, and MLX has no tensor %s.%s",
                    module->path, module->path, names[i]);
    }
    return MIRCUDA_OK;
}

// Under the settings of FP8, only the tensors show which layers are 4-bit experts.
static struct mc_scheme refine_fp8(const struct mc_module *module, struct mc_scheme fp8)
{
    const struct mc_entry *codes = mc_module_find(module, "weight");
    if (fp8.nvfp4_experts &&
        (mc_module_find(module, "weight_scale_2") || mc_module_find(module, "weight_packed")))
        return MC_NVFP4_SCHEME;
    if (!codes || codes->tensor.dtype != MIRCUDA_I8)
        return fp8;
    struct mc_scheme mxfp4 = MC_MXFP4_SCHEME;
    if (fp8.activations)
        mxfp4.activations = MIRCUDA_ACTIVATIONS_FP8;
    return mxfp4;
}

static mircuda_status find_scheme(const struct mc_module *module, struct mc_scheme *scheme)
{
    if (module->rules->gguf || !mc_module_is_quantized(module)) {
        const struct mc_entry *codes = mc_module_find(module, "weight");
        REQUIRE(codes, "%s: the checkpoint has no such linear layer", module->path);
        *scheme = module->rules->gguf ? gguf_scheme(codes) : MC_UNQUANTIZED;
        return MIRCUDA_OK;
    }
    const struct mc_rule *rule;
    TRY_IN(module->path, mc_rules_find(module->rules, module->path, &rule));
    REQUIRE(rule, "%s: its tensors are quantized, but %s", module->path,
            module->rules->formats ? "no entry of config_groups or quantized_layers targets it"
                                   : "there are no quantization settings; expected a folder with "
                                     "them in config.json or quantize_config.json");
    REQUIRE(rule->scheme.format != MIRCUDA_FORMAT_PLAIN,
            "%s: its tensors are quantized, but the settings exclude it by \"%s\"", module->path,
            rule->text);
    *scheme =
        rule->scheme.format == MIRCUDA_FORMAT_FP8 ? refine_fp8(module, rule->scheme) : rule->scheme;
    return module->rules->mlx ? require_mlx_names(module) : MIRCUDA_OK;
}

// Of the format's layouts, the first of those whose names the module has most of.
static const struct mc_layout *find_layout(const struct mc_module *module, mircuda_format format)
{
    const struct mc_layout *best = mc_layouts;
    int most = -1;
    for (const struct mc_layout *layout = mc_layouts; layout->format; layout++) {
        if (layout->format != MIN(format, MIRCUDA_FORMAT_GGUF))
            continue;
        const int found = !!mc_module_find(module, layout->codes) +
                          !!mc_module_find(module, layout->scales) +
                          !!mc_module_find(module, layout->global_scale);
        if (found > most) {
            most = found;
            best = layout;
        }
    }
    return best;
}

static mircuda_status take_codes(struct mc_layer *layer, const struct mc_layout *layout)
{
    struct mircuda_tensor *codes = &layer->matrix.codes;
    TRY(mc_layer_take(layer, layout->codes, true, codes));
    if (codes->rank == 3 && codes->bytes && !strcmp(layout->codes, MC_BLOCKS)) {
        codes->shape[1] *= codes->shape[2];
        codes->shape[--codes->rank] = 0;
    } else if (codes->rank == 1 && layer->module->one_row) {
        codes->rank = 2;
        codes->shape[1] = codes->shape[0];
        codes->shape[0] = 1;
    }
    REQUIRE(codes->rank != 3 || layer->module->slice.count,
            "%s: expected a matrix, got rank 3; a stack of matrices is read only as the experts of "
            "a block",
            codes->name);
    REQUIRE(codes->rank == 2 && codes->bytes, "%s: expected a matrix, got rank %d and %zu bytes",
            codes->name, codes->rank, codes->bytes);
    return MIRCUDA_OK;
}

static mircuda_status take_scales(struct mc_layer *layer, const struct mc_layout *layout)
{
    const struct mc_module *module = layer->module;
    struct mircuda_matrix *m = &layer->matrix;
    const struct mc_layout *next = layout + 1;
    REQUIRE(mc_module_find(module, layout->scales) || next->format != layout->format ||
                strcmp(next->codes, layout->codes) != 0,
            "%s: expected this tensor or %s, but both are missing",
            tensor_name(module, layout->scales).chars, tensor_name(module, next->scales).chars);
    TRY(mc_layer_take(layer, layout->scales, layout->scales, &m->scales));
    if (module->rules->gguf && !layout->scales) {
        if (!mc_rules_block_vector(module->rules, tensor_name(module, "scale").chars))
            TRY(mc_layer_take(layer, "scale", false, &m->global_scale));
        return MIRCUDA_OK;
    }
    TRY(mc_layer_take(layer, layout->global_scale,
                      layout->global_scale &&
                          (!layout->global_scale_optional || layer->scheme.global_scale),
                      &m->global_scale));
    m->global_scale_kind = m->global_scale.data ? layout->global_scale_kind : MIRCUDA_GLOBAL_FACTOR;
    return MIRCUDA_OK;
}

static mircuda_status take_all(struct mc_layer *layer, const struct mc_layout *layout)
{
    struct mircuda_matrix *m = &layer->matrix;
    TRY(take_codes(layer, layout));
    TRY(take_scales(layer, layout));
    TRY(mc_layer_take(layer, layout->zeros, layout->zeros && !layout->zeros_optional, &m->zeros));
    TRY(mc_layer_take(layer, layout->offsets, layout->offsets, &m->offsets));
    TRY(mc_layer_take(layer, layout->group_index, false, &m->group_index));
    REQUIRE(m->group_index.data || !layer->scheme.shuffled,
            "%s.%s: the settings' desc_act or actorder needs this tensor, but it is missing",
            layer->module->path, layout->group_index ? layout->group_index : "g_idx");
    return mc_layer_take(layer, "bias", false, &m->bias);
}

// An adapter, a smoothing vector or a rotation would otherwise be left out without any sign.
static mircuda_status refuse_unused(const struct mc_layer *layer)
{
    const struct mc_module *module = layer->module;
    const struct mircuda_matrix *m = &layer->matrix;
    const char *used[] = {m->codes.name,         m->scales.name,      m->zeros.name,
                          m->offsets.name,       m->group_index.name, m->bias.name,
                          m->global_scale.name,  m->table.name,       m->nested_table.name,
                          m->nested_scales.name, layer->state};
    const struct mc_name prefix = tensor_name(module, "");
    for (const struct mc_entry *entry = NULL;
         (entry = mc_tensors_next(module->tensors, prefix.chars, entry));) {
        const char *name = entry->tensor.name;
        bool known = mc_rules_block_vector(module->rules, name);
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
    static const mircuda_format pairs[][2] = {
        {MIRCUDA_FORMAT_PLAIN, MIRCUDA_FORMAT_PLAIN_TRANSPOSED},
        {MIRCUDA_FORMAT_FP8, MIRCUDA_FORMAT_FP8_TRANSPOSED},
        {MIRCUDA_FORMAT_NVFP4, MIRCUDA_FORMAT_NVFP4_TRANSPOSED}};
    for (size_t i = 0; i < COUNT_OF(pairs); i++)
        if (scheme->format == pairs[i][0]) {
            scheme->format = pairs[i][1];
            return MIRCUDA_OK;
        }
    return FAIL(MIRCUDA_ERROR_UNSUPPORTED,
                "%s: %s experts that are stored as [experts, inputs, outputs] are not supported",
                module->path, mircuda_format_name(scheme->format));
}

mircuda_status mc_module_matrix(const struct mc_module *module, struct mircuda_matrix *matrix)
{
    struct mc_layer layer = {module};
    TRY(find_scheme(module, &layer.scheme));
    if (module->transposed)
        TRY(transpose(module, &layer.scheme));
    const struct mc_scheme *scheme = &layer.scheme;
    layer.matrix =
        *mircuda_matrix(.format = scheme->format, .bits = scheme->bits,
                        .group_size = scheme->group_size, .block_rows = scheme->block_rows,
                        .activations = scheme->activations);
    const struct mc_layout *layout = find_layout(module, scheme->format);
    TRY(take_all(&layer, layout));
    TRY(layout->read(&layer));
    *matrix = layer.matrix;
    return refuse_unused(&layer);
}
