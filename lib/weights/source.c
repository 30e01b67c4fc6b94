#include "weights/source.h"

#include <stdio.h>
#include <string.h>

#include "runtime/error.h"
#include "runtime/numbers.h"
#include "weights/formats.h"

enum { MAX_DIMENSION = 1 << 24 };

static const char *const role_names[MC_ROLES] = {
    "codes", "scales", "zeros", "offsets", "bias", "global_scale", "nested_table", "nested_scales"};

const struct mircuda_tensor *mc_source_tensor(const struct mc_source *source, enum mc_role role)
{
    const struct mircuda_matrix *m = &source->matrix;
    return (const struct mircuda_tensor *[]){&m->codes,        &m->scales,       &m->zeros,
                                             &m->offsets,      &m->bias,         &m->global_scale,
                                             &m->nested_table, &m->nested_scales}[role];
}

struct pack_field *mc_source_field(struct pack_source *where, enum mc_role role)
{
    return (struct pack_field *[]){&where->codes,        &where->scales,       &where->zeros,
                                   &where->offsets,      &where->bias,         &where->factors,
                                   &where->nested_table, &where->nested_scales}[role];
}

const char *mc_tensor_name(const struct mircuda_tensor *tensor, const char *role)
{
    return tensor->name ? tensor->name : role;
}

struct text {
    char chars[256];
};

// Such as "BF16 or F16 [4, 128]".
static struct text describe(unsigned dtypes, int rank, const int64_t *shape)
{
    struct text text = {""};
    FILE *out = fmemopen(text.chars, sizeof text.chars, "w");
    if (!out)
        return text;
    for (int dtype = 0; dtype < MIRCUDA_DTYPE_COUNT; dtype++)
        if (dtypes & BIT(dtype))
            fprintf(out, "%s%s", mircuda_dtype_name(dtype), dtypes >> dtype > 1 ? " or " : " [");
    for (int i = 0; i < MIN(rank, MIRCUDA_MAX_RANK); i++)
        fprintf(out, "%s%" PRId64, i ? ", " : "", shape[i]);
    fputc(']', out);
    fclose(out);
    return text;
}

mircuda_status mc_check_tensor(const struct mircuda_tensor *tensor, const char *role,
                               unsigned dtypes, int rank, const int64_t *shape, size_t *bytes)
{
    const char *name = mc_tensor_name(tensor, role);
    REQUIRE(tensor->data, "%s: expected %s, got no such tensor", name,
            describe(dtypes, rank, shape).chars);
    TRY(CHECK_RESERVED(*tensor, name));
    const size_t each = mircuda_dtype_size(tensor->dtype);
    const unsigned given = BIT(each ? tensor->dtype : MIRCUDA_DTYPE_NONE);
    REQUIRE(dtypes & given && tensor->rank == rank &&
                !memcmp(tensor->shape, shape, rank * sizeof *shape),
            "%s: expected %s, got %s", name, describe(dtypes, rank, shape).chars,
            describe(given, tensor->rank, tensor->shape).chars);
    *bytes = each;
    for (int i = 0; i < rank; i++)
        *bytes *= shape[i];
    REQUIRE(tensor->bytes >= *bytes, "%s: expected %zu bytes, got a buffer of %zu", name, *bytes,
            tensor->bytes);
    REQUIRE(!tensor->on_device || is_aligned(tensor->data, each),
            "%s: expected a device address aligned to %zu bytes, got %p", name, each, tensor->data);
    return MIRCUDA_OK;
}

mircuda_status mc_check_role(struct mc_source *source, enum mc_role role, unsigned dtypes, int rank,
                             const int64_t *shape)
{
    return mc_check_tensor(mc_source_tensor(source, role), role_names[role], dtypes, rank, shape,
                           &source->bytes[role]);
}

mircuda_status mc_check_vector(const struct mircuda_tensor *vector, const char *role,
                               int64_t length)
{
    size_t bytes;
    return mc_check_tensor(vector, role, FLOATS, 1, &length, &bytes);
}

// What quantizing gives. `group` is the default group_size.
static const struct record_format schemes[] = {
    [MIRCUDA_QUANTIZE_NONE] = {.group = -1},
    [MIRCUDA_QUANTIZE_FP8] = {TYPE_E4M3, -1, TYPE_F32},
    [MIRCUDA_QUANTIZE_INT8] = {TYPE_U8, -1, TYPE_F32, .fixed_zero = 128},
    [MIRCUDA_QUANTIZE_INT4] = {TYPE_U4, 128, TYPE_BF16, .zero_bits = 4},
    [MIRCUDA_QUANTIZE_NVFP4] = {TYPE_E2M1, 16, TYPE_E5M3},
};

static mircuda_status check_settings(struct mircuda_matrix *m, const struct mc_format *format)
{
    if (format->widths && (m->bits < 1 || m->bits > 8 || !(format->widths & BIT(m->bits))))
        return FAIL(MIRCUDA_ERROR_UNSUPPORTED, "bits: expected %s for %s, got %d",
                    format->widths == ALL_WIDTHS    ? "2, 3, 4, 5, 6 or 8"
                    : format->widths == GPTQ_WIDTHS ? "2, 3, 4 or 8"
                                                    : "4",
                    format->name, m->bits);
    REQUIRE(m->inputs >= 1 && m->inputs <= MAX_DIMENSION, "inputs: expected 1 to %d, got %" PRId64,
            MAX_DIMENSION, m->inputs);
    REQUIRE(m->outputs >= 1 && m->outputs <= MAX_DIMENSION,
            "outputs: expected 1 to %d, got %" PRId64, MAX_DIMENSION, m->outputs);

    REQUIRE(m->quantize >= 0 && m->quantize <= (format->is_plain ? MIRCUDA_QUANTIZE_NVFP4 : 0),
            "quantize: expected a MIRCUDA_QUANTIZE value that suits the format %s, got %d",
            format->name, m->quantize);
    if (format->is_plain && (m->quantize != MIRCUDA_QUANTIZE_INT4 || !m->group_size))
        m->group_size = schemes[m->quantize].group;
    else if (!m->group_size || m->format >= MIRCUDA_FORMAT_GGUF)
        m->group_size = format->default_group;
    if (m->group_size == -1)
        m->group_size = m->inputs;
    REQUIRE(m->group_size >= 1, "group_size: expected at least 1, or -1 for all, got %" PRId64,
            m->group_size);
    REQUIRE(!format->whole_groups || m->inputs % m->group_size == 0,
            "group_size: expected a divisor of the %" PRId64 " inputs for %s, got %" PRId64,
            m->inputs, format->name, m->group_size);
    m->group_size = MIN(m->group_size, m->format == MIRCUDA_FORMAT_BITSANDBYTES_4BIT
                                           ? MIN(m->inputs * m->outputs, INT32_MAX)
                                           : m->inputs);
    REQUIRE(m->block_rows >= -1, "block_rows: expected at least -1, got %" PRId64, m->block_rows);
    m->block_rows = m->block_rows == -1 ? m->outputs : MIN(MAX(m->block_rows, 1), m->outputs);

    REQUIRE(m->first_row >= 0 && m->first_row < m->outputs,
            "first_row: expected 0 to %" PRId64 ", got %" PRId64, m->outputs - 1, m->first_row);
    REQUIRE(m->row_step >= 0 && m->row_step <= MAX_DIMENSION,
            "row_step: expected 0 to %d, got %" PRId64, MAX_DIMENSION, m->row_step);
    m->row_step = MAX(m->row_step, 1);
    const int64_t left = ceil_div(m->outputs - m->first_row, m->row_step);
    REQUIRE(m->row_count >= 0 && m->row_count <= left,
            "row_count: expected at most %" PRId64 ", got %" PRId64, left, m->row_count);
    if (!m->row_count)
        m->row_count = left;
    return MIRCUDA_OK;
}

static mircuda_status take_bias(struct mc_source *source)
{
    const struct mircuda_matrix *m = &source->matrix;
    source->where.bias = (struct pack_field){m->bias.data, 1, .type = m->bias.dtype};
    return mc_check_role(source, MC_BIAS, FLOATS, 1, &m->outputs);
}

static mircuda_status take_global_scale(struct mc_source *source)
{
    const struct mircuda_tensor *scale = &source->matrix.global_scale;
    const mircuda_global_scale kind = source->matrix.global_scale_kind;
    REQUIRE(kind >= 0 && kind <= MIRCUDA_GLOBAL_MAXIMUM,
            "global_scale_kind: expected a MIRCUDA_GLOBAL value, got %d", kind);
    REQUIRE(!source->matrix.quantize,
            "%s: a matrix that is to be quantized can have no global_scale",
            mc_tensor_name(scale, "global_scale"));
    source->where.factors = (struct pack_field){
        scale->data, .arrangement = kind == MIRCUDA_GLOBAL_DIVISOR ? DIVISORS : ARRAY,
        .type = scale->dtype};
    source->where.divisor *= kind == MIRCUDA_GLOBAL_MAXIMUM ? 6 * 448 : 1;
    return mc_check_role(source, MC_GLOBAL_SCALE, FLOATS, MIN(MAX(scale->rank, 0), 2),
                         (int64_t[]){1, 1});
}

static void choose_record(struct mc_source *source)
{
    struct record_format *format = &source->format;
    format->code_type = source->where.codes.type;
    if (!format->scale_type)
        format->scale_type = source->where.scales.type;
    source->where.group_size = (int)source->matrix.group_size;
    if (!source->matrix.quantize)
        return;
    source->kind = SOURCE_QUANTIZED;
    *format = schemes[source->matrix.quantize];
    // Scales of the activations' type cost the kernels least.
    if (format->scale_type == TYPE_BF16 && source->where.codes.type == TYPE_F16)
        format->scale_type = TYPE_F16;
}

mircuda_status mc_source_init(struct mc_source *source, const struct mircuda_matrix *matrix)
{
    *source = (struct mc_source){.where = {.scale_rows = 1, .divisor = 1}};
    struct mircuda_matrix *m = &source->matrix;
    TRY(READ_PARAMS(*m, matrix));
    TRY(CHECK_RESERVED(*m, "matrix"));
    const struct mc_format found = mc_format_of(m->format), *format = &found;
    REQUIRE(format->name, "format: expected a MIRCUDA_FORMAT value, got %d", m->format);
    TRY(check_settings(m, format));
    source->groups = ceil_div(m->inputs, m->group_size);
    TRY(format->read(source));
    choose_record(source);
    const bool in_blocks = m->activations == MIRCUDA_ACTIVATIONS_FP8_BLOCKS ||
                           m->activations == MIRCUDA_ACTIVATIONS_FP8_UE8M0;
    REQUIRE(m->activations >= 0 && m->activations <= MIRCUDA_ACTIVATIONS_INT8 &&
                (!in_blocks || source->format.code_type == TYPE_E4M3),
            "activations: expected a MIRCUDA_ACTIVATIONS value that suits the format %s, got %d",
            format->name, m->activations);

    if (m->bias.data)
        TRY(take_bias(source));
    if (m->global_scale.data)
        TRY(take_global_scale(source));
    for (enum mc_role role = 0; role < MC_ROLES; role++) {
        const struct mircuda_tensor *tensor = mc_source_tensor(source, role);
        REQUIRE(source->bytes[role] || !tensor->data, "%s: the format %s has no %s",
                mc_tensor_name(tensor, role_names[role]), format->name, role_names[role]);
    }
    REQUIRE(!m->table.data || m->format == MIRCUDA_FORMAT_BITSANDBYTES_4BIT,
            "%s: the format %s has no table", mc_tensor_name(&m->table, "table"), format->name);
    if (!m->group_index.data)
        return MIRCUDA_OK;
    REQUIRE(format->has_group_index, "%s: the format %s has no group_index",
            mc_tensor_name(&m->group_index, "group_index"), format->name);
    size_t bytes;
    return mc_check_tensor(&m->group_index, "group_index", BIT(MIRCUDA_I32), 1, &m->inputs, &bytes);
}

mircuda_status mc_check_group_index(const struct mc_source *source, const void *index,
                                    bool *ordered)
{
    const struct mircuda_matrix *m = &source->matrix;
    bool unset = m->format == MIRCUDA_FORMAT_COMPRESSED_TENSORS;
    *ordered = true;
    for (int32_t k = 0, group; k < m->inputs; k++) {
        memcpy(&group, (const char *)index + sizeof group * k, sizeof group);
        unset &= k == 0 ? group == -1 : true;
        REQUIRE(unset ? group == -1 : group >= 0 && group < source->groups,
                "%s: expected groups 0 to %" PRId64 ", got %d at input %d",
                mc_tensor_name(&m->group_index, "group_index"), source->groups - 1,
                unset ? -1 : group, unset ? 0 : k);
        *ordered &= unset || group == k / (int32_t)m->group_size;
    }
    return MIRCUDA_OK;
}

mircuda_status mircuda_matrix_check(const struct mircuda_matrix *matrix)
{
    struct mc_source source;
    TRY(mc_source_init(&source, matrix));
    const struct mircuda_tensor *index = &source.matrix.group_index;
    bool ordered;
    return index->data && !index->on_device ? mc_check_group_index(&source, index->data, &ordered)
                                            : MIRCUDA_OK;
}
