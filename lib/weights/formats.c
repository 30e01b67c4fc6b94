// What each format's tensors must be, and where they keep each number.
#include "weights/formats.h"

#include <math.h>
#include <string.h>

#include "record/tables.h"
#include "runtime/error.h"
#include "runtime/numbers.h"
#include "weights/gguf_types.h"

#define WORDS (BIT(MIRCUDA_I32) | BIT(MIRCUDA_U32))
#define EXPONENTS (BIT(MIRCUDA_F8_E8M0) | BIT(MIRCUDA_U8))
#define FP8_BYTES (BIT(MIRCUDA_F8_E4M3) | BIT(MIRCUDA_U8))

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
    TRY(mc_check_role(source, role, elements.dtypes, 2, shape));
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

// Rows of bytes, which a stream of words is too.
static mircuda_status take_code_bytes(struct mc_source *source, struct elements elements,
                                      int arrangement, enum order order, int64_t bytes)
{
    const struct mircuda_matrix *m = &source->matrix;
    const bool in_words = m->codes.dtype == MIRCUDA_U32 && order == ROWS_FIRST && bytes % 4 == 0;
    elements.dtypes |= in_words ? WORDS : 0;
    TRY(take(source, MC_CODES, elements, arrangement, order, m->outputs,
             bytes / (in_words ? 4 : 1)));
    source->where.codes.row_stride *= in_words ? 4 : 1;
    return MIRCUDA_OK;
}

// One for each group and block of rows. Trailing dimensions of 1 are often left out.
static mircuda_status take_per_block(struct mc_source *source, enum mc_role role,
                                     struct elements elements, int arrangement, enum order order)
{
    struct mircuda_matrix *m = &source->matrix;
    struct mircuda_tensor *tensor = role == MC_SCALES ? &m->scales : &m->zeros;
    source->where.scale_rows = (int)m->block_rows;
    const int64_t rows = ceil_div(m->outputs, m->block_rows);
    if (source->groups == 1 &&
        (tensor->rank == 0 ? rows == 1 : tensor->rank == 1 && tensor->shape[0] == rows)) {
        tensor->rank = 2;
        tensor->shape[order == ROWS_LAST] = rows;
        tensor->shape[order == ROWS_FIRST] = 1;
    }
    return take(source, role, elements, arrangement, order, rows, source->groups);
}

static mircuda_status read_fp8(struct mc_source *source)
{
    const struct mircuda_matrix *m = &source->matrix;
    const enum order order = m->format == MIRCUDA_FORMAT_FP8_TRANSPOSED ? ROWS_LAST : ROWS_FIRST;
    const bool divides = m->format == MIRCUDA_FORMAT_FP8_DIVIDING;
    TRY(take_code_bytes(source, (struct elements){FP8_BYTES, TYPE_E4M3}, ARRAY, order, m->inputs));
    TRY(take_per_block(source, MC_SCALES, (struct elements){FLOATS | EXPONENTS, TYPE_E8M0},
                       divides ? DIVISORS : ARRAY, order));
    // bf16 holds a power of two as well, which matters where there are many.
    if (source->where.scales.type == TYPE_E8M0 && m->group_size < RECORD_COLUMNS && !divides)
        source->format.scale_type = TYPE_BF16;
    else if (source->where.scales.type == TYPE_E8M0 || divides)
        source->format.scale_type = TYPE_F32;
    return MIRCUDA_OK;
}

static mircuda_status read_float4(struct mc_source *source)
{
    const struct mircuda_matrix *m = &source->matrix;
    const enum order order = m->format == MIRCUDA_FORMAT_NVFP4_TRANSPOSED ? ROWS_LAST : ROWS_FIRST;
    const bool microscaled = m->format == MIRCUDA_FORMAT_MXFP4;
    TRY(require_multiple("inputs", m->inputs, 2));
    TRY(take_code_bytes(source, (struct elements){BIT(MIRCUDA_U8) | BIT(MIRCUDA_I8), TYPE_E2M1},
                        PAIRS, order, m->inputs / 2));
    source->format.scale_type = microscaled ? TYPE_E8M0 : TYPE_E5M3;
    return take(source, MC_SCALES, (struct elements){microscaled ? EXPONENTS : FP8_BYTES}, ARRAY,
                order, m->outputs, source->groups);
}

static mircuda_status read_int_quantized(struct mc_source *source)
{
    const struct mircuda_matrix *m = &source->matrix;
    const struct elements bytes = {BIT(MIRCUDA_I8), integer_type(m->bits)};
    source->kind = SOURCE_BYTES;
    source->where.zero_addend = BIT(m->bits - 1);
    TRY(take(source, MC_CODES, bytes, ARRAY, ROWS_FIRST, m->outputs, m->inputs));
    TRY(take_per_block(source, MC_SCALES, floats, ARRAY, ROWS_FIRST));
    if (!m->zeros.data) {
        source->format.fixed_zero = (int)BIT(m->bits - 1);
        return MIRCUDA_OK;
    }
    source->format.zero_bits = m->bits <= 4 ? 4 : 8;
    source->where.zero_mask = BIT(m->bits) - 1;
    return take_per_block(source, MC_ZEROS, bytes, ARRAY, ROWS_FIRST);
}

static mircuda_status take_vector(struct mc_source *source, enum mc_role role, mircuda_dtype dtype,
                                  int64_t length)
{
    mc_source_field(&source->where, role)->data = mc_source_tensor(source, role)->data;
    return mc_check_role(source, role, BIT(dtype), 1, &length);
}

// The kernels have the tables compiled in.
static mircuda_status recognize_table(struct mc_source *source)
{
    const struct mircuda_tensor *table = &source->matrix.table;
    float entries[16];
    size_t bytes;
    TRY(mc_check_tensor(table, "table", BIT(MIRCUDA_F32), 1, (int64_t[]){COUNT_OF(entries)},
                        &bytes));
    REQUIRE(!table->on_device, "%s: expected host memory", mc_tensor_name(table, "table"));
    memcpy(entries, table->data, bytes);
    const int type = entries[0] < 0 ? TYPE_NF4 : TYPE_BNB_FP4;
    source->where.codes.type = type;
    source->where.divisor = type == TYPE_NF4 ? 1 : 12;
    for (int code = 0; code < (int)COUNT_OF(entries); code++) {
        const float expected = table_entry(type, code) / source->where.divisor;
        if (!(fabsf(entries[code] - expected) <= 0x1p-23F * fabsf(expected)))
            return FAIL(MIRCUDA_ERROR_UNSUPPORTED,
                        "%s: expected the table of NF4 or FP4, got %.9g for code %d",
                        mc_tensor_name(table, "table"), entries[code], code);
    }
    return MIRCUDA_OK;
}

static mircuda_status read_bitsandbytes(struct mc_source *source)
{
    struct mircuda_matrix *m = &source->matrix;
    struct pack_source *where = &source->where;
    const int64_t weights = m->outputs * m->inputs, scales = ceil_div(weights, m->group_size);
    const int64_t each = MAX(mircuda_dtype_size(m->codes.dtype), 1);
    TRY(take(source, MC_CODES, (struct elements){FLOATS | BIT(MIRCUDA_U8) | BIT(MIRCUDA_I8)},
             FLATTENED, ROWS_FIRST, ceil_div(weights, 2 * each), 1));
    where->codes.row_stride = m->inputs;
    TRY(recognize_table(source));

    // Where blocks run on into the next row, they start at multiples of a common divisor.
    where->block_size = (int)m->group_size;
    for (int64_t other = m->inputs, rest; other; other = rest) {
        rest = m->group_size % other;
        m->group_size = other;
    }
    source->groups = m->inputs / m->group_size;
    where->scales = (struct pack_field){NULL, m->inputs, m->group_size, FLATTENED, TYPE_F32};
    TRY(take_vector(source, MC_SCALES, m->nested_table.data ? MIRCUDA_U8 : MIRCUDA_F32, scales));
    if (!m->nested_table.data)
        return MIRCUDA_OK;
    REQUIRE(m->nested_group_size >= 1, "nested_group_size: expected at least 1, got %" PRId64,
            m->nested_group_size);
    where->nested_group_size = MIN(m->nested_group_size, scales);
    where->nested_offset = m->nested_offset;
    TRY(take_vector(source, MC_NESTED_TABLE, MIRCUDA_F32, 256));
    return take_vector(source, MC_NESTED_SCALES, MIRCUDA_F32,
                       ceil_div(scales, where->nested_group_size));
}

static mircuda_status read_gguf(struct mc_source *source)
{
    const struct mircuda_matrix *m = &source->matrix;
    const struct mc_gguf_type *type = mc_gguf_type_of(m->format);
    TRY(require_multiple("inputs", m->inputs, type->block_size));
    TRY(take(source, MC_CODES, (struct elements){BIT(MIRCUDA_U8), type->format.code_type}, ARRAY,
             ROWS_FIRST, m->outputs, m->inputs / type->block_size * type->block_bytes));
    source->kind = SOURCE_GGUF + m->format - MIRCUDA_FORMAT_GGUF;
    source->format = type->format;
    source->where.codes.column_stride = type->block_bytes;
    source->where.block_size = type->block_size;
    source->where.divisor = (float)MAX(type->divisor, 1);
    return MIRCUDA_OK;
}

static const struct mc_format formats[] = {
    [MIRCUDA_FORMAT_AWQ] = {"awq", read_awq, BIT(4), true},
    [MIRCUDA_FORMAT_GPTQ_V1] = {"gptq", read_gptq, GPTQ_WIDTHS, false, true},
    [MIRCUDA_FORMAT_GPTQ_V2] = {"gptq_v2", read_gptq, GPTQ_WIDTHS, false, true},
    [MIRCUDA_FORMAT_GPTQ_V1_GPTQMODEL_6] = {"gptq_gptqmodel6", read_gptq, GPTQ_WIDTHS, false, true},
    [MIRCUDA_FORMAT_MARLIN] = {"marlin", read_marlin, BIT(4), true},
    [MIRCUDA_FORMAT_COMPRESSED_TENSORS] = {"compressed-tensors", read_compressed_tensors,
                                           ALL_WIDTHS, false, true},
    [MIRCUDA_FORMAT_MLX_AFFINE] = {"mlx", read_affine, ALL_WIDTHS, true},
    [MIRCUDA_FORMAT_PLAIN] = {"plain", read_plain, .is_plain = true},
    [MIRCUDA_FORMAT_PLAIN_TRANSPOSED] = {"plain_transposed", read_plain, .is_plain = true},
    [MIRCUDA_FORMAT_FP8] = {"fp8", read_fp8},
    [MIRCUDA_FORMAT_BOOSTR_AWQ_FLOAT_ZEROS] = {"boostr_awq", read_awq, BIT(4), true},
    [MIRCUDA_FORMAT_BOOSTR_GPTQ_UNWRAPPED_ZEROS] = {"boostr_gptq", read_gptq, BIT(4), false, true},
    [MIRCUDA_FORMAT_BOOSTR_SEQUENTIAL_OFFSETS] = {"boostr_sequential", read_affine, BIT(4), true},
    [MIRCUDA_FORMAT_FP8_DIVIDING] = {"fp8_dividing", read_fp8},
    [MIRCUDA_FORMAT_FP8_TRANSPOSED] = {"fp8_transposed", read_fp8},
    [MIRCUDA_FORMAT_MXFP4] = {"mxfp4", read_float4, 0, true, .default_group = 32},
    [MIRCUDA_FORMAT_NVFP4] = {"nvfp4", read_float4, 0, true, .default_group = 16},
    [MIRCUDA_FORMAT_NVFP4_TRANSPOSED] = {"nvfp4_transposed", read_float4, 0, true,
                                         .default_group = 16},
    [MIRCUDA_FORMAT_INT_QUANTIZED] = {"int-quantized", read_int_quantized, ALL_WIDTHS},
    [MIRCUDA_FORMAT_BITSANDBYTES_4BIT] = {"bitsandbytes", read_bitsandbytes, .default_group = 64},
};

struct mc_format mc_format_of(mircuda_format format)
{
    const struct mc_gguf_type *type = mc_gguf_type_of(format);
    if (type)
        return (struct mc_format){type->name, read_gguf, .default_group = type->format.group};
    return formats[format > 0 && format < (int)COUNT_OF(formats) ? format : 0];
}

const char *mircuda_format_name(mircuda_format format)
{
    const char *name = mc_format_of(format).name;
    return name ? name : "none";
}

mircuda_format mircuda_format_named(const char *name)
{
    for (mircuda_format format = 1; name && format < MIRCUDA_FORMAT_GGUF + MC_GGUF_TYPES; format++)
        if (mc_format_of(format).name && !strcmp(mc_format_of(format).name, name))
            return format;
    return 0;
}
