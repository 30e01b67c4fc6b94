#include "weights/formats.h"

#include <stdio.h>
#include <string.h>

#include "runtime/error.h"
#include "runtime/numbers.h"

enum { MAX_DIMENSION = 1 << 24 };

// Sets of dtypes and of bit widths.
#define BIT(n) (1u << (n))
#define WORDS (BIT(MIRCUDA_I32) | BIT(MIRCUDA_U32))
#define FLOATS (BIT(MIRCUDA_BF16) | BIT(MIRCUDA_F16) | BIT(MIRCUDA_F32))
#define EXPONENTS (BIT(MIRCUDA_F8_E8M0) | BIT(MIRCUDA_U8))
#define GPTQ_WIDTHS (BIT(2) | BIT(3) | BIT(4) | BIT(8))
#define ALL_WIDTHS (GPTQ_WIDTHS | BIT(5) | BIT(6))

static const char *const role_names[MC_ROLES] = {"codes", "scales", "zeros", "offsets", "bias"};

const struct mircuda_tensor *mc_source_tensor(const struct mc_source *source, enum mc_role role)
{
    const struct mircuda_matrix *m = &source->matrix;
    return (const struct mircuda_tensor *[]){&m->codes, &m->scales, &m->zeros, &m->offsets,
                                             &m->bias}[role];
}

struct pack_field *mc_source_field(struct pack_source *where, enum mc_role role)
{
    return (struct pack_field *[]){&where->codes, &where->scales, &where->zeros, &where->offsets,
                                   &where->bias}[role];
}

static const char *name_of(const struct mircuda_tensor *tensor, const char *role)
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

static mircuda_status check_tensor(const struct mircuda_tensor *tensor, const char *role,
                                   unsigned dtypes, int rank, const int64_t *shape, size_t *bytes)
{
    const char *name = name_of(tensor, role);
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

mircuda_status mc_check_vector(const struct mircuda_tensor *vector, const char *role,
                               int64_t length)
{
    size_t bytes;
    return check_tensor(vector, role, FLOATS, 1, &length, &bytes);
}

// Which of a tensor's two dimensions runs over the matrix's rows.
enum order { ROWS_FIRST, ROWS_LAST };

// The dtypes that a tensor may have, and what its elements are unless it has a float's dtype.
struct elements {
    unsigned dtypes;
    int type;
};
static const struct elements floats = {FLOATS};

static struct elements integers(const struct mc_source *source)
{
    return (struct elements){WORDS, integer_type(source->matrix.bits)};
}

// Checks a tensor and notes where its numbers are. `rows` and `columns` count its elements.
static mircuda_status take(struct mc_source *source, enum mc_role role, struct elements elements,
                           int arrangement, enum order order, int64_t rows, int64_t columns)
{
    const struct mircuda_tensor *tensor = mc_source_tensor(source, role);
    const int64_t shape[] = {order == ROWS_FIRST ? rows : columns,
                             order == ROWS_FIRST ? columns : rows};
    TRY(check_tensor(tensor, role_names[role], elements.dtypes, role == MC_BIAS ? 1 : 2, shape,
                     &source->bytes[role]));
    *mc_source_field(&source->where, role) = (struct pack_field){
        .data = tensor->data,
        .row_stride = order == ROWS_FIRST ? columns : 1,
        .column_stride = order == ROWS_FIRST ? 1 : rows,
        .arrangement = arrangement,
        .type = BIT(tensor->dtype) & FLOATS ? tensor->dtype : elements.type,
    };
    return MIRCUDA_OK;
}

static int64_t words(const struct mc_source *source, int64_t count)
{
    return ceil_div(count * source->matrix.bits, 32);
}

static mircuda_status take_per_group(struct mc_source *source, enum mc_role role, enum order order)
{
    return take(source, role, floats, ARRAY, order, source->matrix.outputs, source->groups);
}

static mircuda_status take_code_streams(struct mc_source *source, enum order order)
{
    return take(source, MC_CODES, integers(source), STREAM_ALONG_COLUMNS, order,
                source->matrix.outputs, words(source, source->matrix.inputs));
}

static mircuda_status take_zero_streams(struct mc_source *source, int arrangement, enum order order)
{
    source->format.zero_bits = source->matrix.bits <= 4 ? 4 : 8;
    source->where.zero_mask = BIT(source->matrix.bits) - 1;
    return take(source, MC_ZEROS, integers(source), arrangement, order,
                words(source, source->matrix.outputs), source->groups);
}

static mircuda_status require_multiple(const char *what, int64_t value, int64_t multiple)
{
    REQUIRE(value % multiple == 0, "%s: expected a multiple of %" PRId64 ", got %" PRId64, what,
            multiple, value);
    return MIRCUDA_OK;
}

static mircuda_status read_awq(struct mc_source *source)
{
    const struct mircuda_matrix *m = &source->matrix;
    TRY(require_multiple("outputs", m->outputs, 8));
    TRY(take(source, MC_CODES, integers(source), AWQ_NIBBLES, ROWS_LAST, m->outputs / 8,
             m->inputs));
    TRY(take_per_group(source, MC_SCALES, ROWS_LAST));
    if (m->format == MIRCUDA_FORMAT_AWQ)
        return take_zero_streams(source, AWQ_NIBBLES, ROWS_LAST);
    // A zero that is no integer becomes the offset (8 - zero) * scale.
    source->format.fixed_zero = 8;
    source->format.offset_type = TYPE_F32;
    return take(source, MC_ZEROS, (struct elements){BIT(MIRCUDA_F32)}, ARRAY, ROWS_LAST, m->outputs,
                source->groups);
}

static mircuda_status read_gptq(struct mc_source *source)
{
    const struct mircuda_matrix *m = &source->matrix;
    struct pack_source *where = &source->where;
    TRY(take_code_streams(source, ROWS_LAST));
    TRY(take_per_group(source, MC_SCALES, ROWS_LAST));
    TRY(take_zero_streams(source, STREAM_ALONG_ROWS, ROWS_LAST));
    if (m->format == MIRCUDA_FORMAT_GPTQ_V2)
        return MIRCUDA_OK;
    if (m->format == MIRCUDA_FORMAT_BOOSTR_GPTQ_UNWRAPPED_ZEROS) {
        source->format.zero_bits = 8;
        where->zero_addend = 1;
        where->zero_mask = 0xff;
    } else if (m->bits != 3) {
        // V1 subtracted a one from every field of a word at once, so a zero point of 0 borrowed.
        for (int i = 0; i < 3; i++)
            where->zero_word_addends[i] = UINT32_MAX / where->zero_mask;
    } else if (m->format == MIRCUDA_FORMAT_GPTQ_V1_GPTQMODEL_6) {
        memcpy(where->zero_word_addends, (unsigned[]){0x24924924, 0x92492492, 0x49249249},
               sizeof where->zero_word_addends);
    } else {
        where->zero_addend = 1;
    }
    return MIRCUDA_OK;
}

static mircuda_status read_marlin(struct mc_source *source)
{
    const struct mircuda_matrix *m = &source->matrix;
    TRY(require_multiple("inputs", m->inputs, 16));
    TRY(require_multiple("outputs", m->outputs, 64));
    source->format.fixed_zero = 8;
    TRY(take(source, MC_CODES, integers(source), MARLIN_CODES, ROWS_LAST, 2 * m->outputs,
             m->inputs / 16));
    return take(source, MC_SCALES, floats,
                source->groups > 1 ? MARLIN_GROUP_SCALES : MARLIN_CHANNEL_SCALES, ROWS_LAST,
                m->outputs, source->groups);
}

static mircuda_status read_compressed_tensors(struct mc_source *source)
{
    TRY(take_code_streams(source, ROWS_FIRST));
    TRY(take_per_group(source, MC_SCALES, ROWS_FIRST));
    if (source->matrix.zeros.data)
        return take_zero_streams(source, STREAM_ALONG_ROWS, ROWS_FIRST);
    source->format.fixed_zero = (int)BIT(source->matrix.bits - 1);
    return MIRCUDA_OK;
}

static mircuda_status read_affine(struct mc_source *source)
{
    const bool mlx = source->matrix.format == MIRCUDA_FORMAT_MLX_AFFINE;
    const enum order order = mlx ? ROWS_FIRST : ROWS_LAST;
    TRY(take_code_streams(source, order));
    TRY(take_per_group(source, MC_SCALES, order));
    TRY(take_per_group(source, MC_OFFSETS, order));
    source->format.fixed_zero = mlx ? 0 : 8;
    source->format.offset_type = source->where.offsets.type;
    return MIRCUDA_OK;
}

static mircuda_status read_plain(struct mc_source *source)
{
    const struct mircuda_matrix *m = &source->matrix;
    return take(source, MC_CODES, floats, ARRAY,
                m->format == MIRCUDA_FORMAT_PLAIN ? ROWS_FIRST : ROWS_LAST, m->outputs, m->inputs);
}

static mircuda_status read_fp8(struct mc_source *source)
{
    struct mircuda_matrix *m = &source->matrix;
    const enum order order = m->format == MIRCUDA_FORMAT_FP8_TRANSPOSED ? ROWS_LAST : ROWS_FIRST;
    TRY(take(source, MC_CODES, (struct elements){BIT(MIRCUDA_F8_E4M3) | BIT(MIRCUDA_U8), TYPE_E4M3},
             ARRAY, order, m->outputs, m->inputs));
    source->where.scale_rows = (int)m->block_rows;
    const int64_t rows = ceil_div(m->outputs, m->block_rows);
    // Trailing dimensions of 1 are often left out.
    if (source->groups == 1 &&
        (m->scales.rank == 0 ? rows == 1 : m->scales.rank == 1 && m->scales.shape[0] == rows)) {
        m->scales.rank = 2;
        m->scales.shape[order == ROWS_LAST] = rows;
        m->scales.shape[order == ROWS_FIRST] = 1;
    }
    return take(source, MC_SCALES, (struct elements){FLOATS | EXPONENTS, TYPE_E8M0},
                m->format == MIRCUDA_FORMAT_FP8_DIVIDING ? DIVISORS : ARRAY, order, rows,
                source->groups);
}

static const struct format {
    const char *name;
    mircuda_status (*read)(struct mc_source *source);
    unsigned widths; // 0 where the codes' type decides
    bool whole_groups, has_group_index;
} formats[] = {
    [MIRCUDA_FORMAT_AWQ] = {"awq", read_awq, BIT(4), true},
    [MIRCUDA_FORMAT_GPTQ_V1] = {"gptq", read_gptq, GPTQ_WIDTHS, false, true},
    [MIRCUDA_FORMAT_GPTQ_V2] = {"gptq_v2", read_gptq, GPTQ_WIDTHS, false, true},
    [MIRCUDA_FORMAT_GPTQ_V1_GPTQMODEL_6] = {"gptq_gptqmodel6", read_gptq, GPTQ_WIDTHS, false, true},
    [MIRCUDA_FORMAT_MARLIN] = {"marlin", read_marlin, BIT(4), true},
    [MIRCUDA_FORMAT_COMPRESSED_TENSORS] = {"compressed-tensors", read_compressed_tensors,
                                           ALL_WIDTHS, false, true},
    [MIRCUDA_FORMAT_MLX_AFFINE] = {"mlx", read_affine, ALL_WIDTHS, true},
    [MIRCUDA_FORMAT_PLAIN] = {"plain", read_plain},
    [MIRCUDA_FORMAT_PLAIN_TRANSPOSED] = {"plain_transposed", read_plain},
    [MIRCUDA_FORMAT_FP8] = {"fp8", read_fp8},
    [MIRCUDA_FORMAT_BOOSTR_AWQ_FLOAT_ZEROS] = {"boostr_awq", read_awq, BIT(4), true},
    [MIRCUDA_FORMAT_BOOSTR_GPTQ_UNWRAPPED_ZEROS] = {"boostr_gptq", read_gptq, BIT(4), false, true},
    [MIRCUDA_FORMAT_BOOSTR_SEQUENTIAL_OFFSETS] = {"boostr_sequential", read_affine, BIT(4), true},
    [MIRCUDA_FORMAT_FP8_DIVIDING] = {"fp8_dividing", read_fp8},
    [MIRCUDA_FORMAT_FP8_TRANSPOSED] = {"fp8_transposed", read_fp8},
};

static const struct format *find_format(mircuda_format format)
{
    return format > 0 && format < (int)COUNT_OF(formats) ? &formats[format] : NULL;
}

const char *mircuda_format_name(mircuda_format format)
{
    return find_format(format) ? find_format(format)->name : "none";
}

static mircuda_status check_settings(struct mircuda_matrix *m, const struct format *format)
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

    if (m->group_size == -1 || format->read == read_plain)
        m->group_size = m->inputs;
    REQUIRE(m->group_size >= 1, "group_size: expected at least 1, or -1 for all, got %" PRId64,
            m->group_size);
    REQUIRE(!format->whole_groups || m->inputs % m->group_size == 0,
            "group_size: expected a divisor of the %" PRId64 " inputs for %s, got %" PRId64,
            m->inputs, format->name, m->group_size);
    m->group_size = MIN(m->group_size, m->inputs);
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
    REQUIRE(m->fp8_input >= 0 &&
                m->fp8_input <= (format->read == read_fp8 ? MIRCUDA_FP8_INPUT_POWERS_OF_TWO
                                                          : MIRCUDA_FP8_INPUT_NEVER),
            "fp8_input: expected a MIRCUDA_FP8_INPUT value that suits the format %s, got %d",
            format->name, m->fp8_input);
    return MIRCUDA_OK;
}

mircuda_status mc_source_init(struct mc_source *source, const struct mircuda_matrix *matrix)
{
    *source = (struct mc_source){.where.scale_rows = 1};
    struct mircuda_matrix *m = &source->matrix;
    TRY(READ_PARAMS(*m, matrix));
    TRY(CHECK_RESERVED(*m, "matrix"));
    const struct format *format = find_format(m->format);
    REQUIRE(format, "format: expected a MIRCUDA_FORMAT value, got %d", m->format);
    TRY(check_settings(m, format));
    source->groups = ceil_div(m->inputs, m->group_size);
    TRY(format->read(source));
    source->format.code_type = source->where.codes.type;
    const struct pack_field *scales = &source->where.scales;
    source->format.scale_type =
        scales->type == TYPE_E8M0 || scales->arrangement == DIVISORS ? TYPE_F32 : scales->type;

    if (m->bias.data)
        TRY(take(source, MC_BIAS, floats, ARRAY, ROWS_FIRST, m->outputs, 1));
    for (enum mc_role role = 0; role < MC_ROLES; role++) {
        const struct mircuda_tensor *tensor = mc_source_tensor(source, role);
        REQUIRE(source->bytes[role] || !tensor->data, "%s: the format %s has no %s",
                name_of(tensor, role_names[role]), format->name, role_names[role]);
    }
    if (!m->group_index.data)
        return MIRCUDA_OK;
    REQUIRE(format->has_group_index, "%s: the format %s has no group_index",
            name_of(&m->group_index, "group_index"), format->name);
    size_t bytes;
    return check_tensor(&m->group_index, "group_index", BIT(MIRCUDA_I32), 1, &m->inputs, &bytes);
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
                name_of(&m->group_index, "group_index"), source->groups - 1, unset ? -1 : group,
                unset ? 0 : k);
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
