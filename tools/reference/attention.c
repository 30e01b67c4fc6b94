// Attention for decoding, and the error that each of its roundings may add.
#include "reference/attention.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

// Twice f32's rounding, as tensor cores truncate and fast functions are off by a step or two.
static const double f32_step = 0x1p-23;

// Of independent errors within +-e each, the sum stays within this many times the root of the sum
// of e^2. For evenly spread ones that is 7 standard deviations.
static const double deviations = 4;

static int32_t kv_heads_of(const struct mircuda_attention_params *params)
{
    return params->kv_heads ? params->kv_heads : params->heads;
}

struct reference_place reference_token_place(const struct reference_attention *attention,
                                             int64_t token)
{
    const struct mircuda_attention_call *call = attention->call;
    const int64_t each = call->tokens / call->sequences;
    const int64_t room = (int64_t)call->page_size * (call->page_table ? call->table_pages : 1);
    for (int32_t s = 0; s < call->sequences; s++) {
        const int64_t first = call->token_starts ? call->token_starts[s] : s * each;
        const int64_t end = call->token_starts ? call->token_starts[s + 1] : first + each;
        const int64_t length = call->lengths[s], count = end - first;
        if (first < 0 || token < first || token >= end || end > call->tokens)
            continue;
        if (count <= MAX(attention->params->max_new_tokens, 1) && count <= length && length <= room)
            return (struct reference_place){s, length - (end - token), length - count};
    }
    return (struct reference_place){-1};
}

int64_t reference_cache_index(const struct reference_attention *attention, int32_t sequence,
                              int32_t position, int32_t kv_head)
{
    const struct mircuda_attention_call *call = attention->call;
    const int64_t stride = call->table_stride ? call->table_stride : call->table_pages;
    const int64_t page = call->page_table
                             ? call->page_table[sequence * stride + position / call->page_size]
                             : sequence;
    if (page < 0 || page >= call->pages)
        return -1;
    return page * call->page_stride + position % call->page_size * call->position_stride +
           kv_head * call->head_stride;
}

static void load_head(const struct mircuda_attention_params *params, const void *array,
                      int64_t first, struct reference_value *head)
{
    for (int i = 0; i < params->head_size; i++)
        head[i] = (struct reference_value){element_load(array, params->dtype, first + i)};
}

static void normalize(const struct mircuda_attention_params *params, const void *weight,
                      struct reference_value *head)
{
    double squares = 0;
    for (int i = 0; i < params->head_size; i++)
        squares += head[i].exact * head[i].exact;
    const double factor = 1 / sqrt(squares / params->head_size + params->norm_epsilon);
    // The root halves the error of the sum.
    const double precision = (params->head_size / 4.0 + 8) * f32_step;
    for (int i = 0; i < params->head_size; i++) {
        head[i].exact *= factor * (element_load(weight, params->dtype, i) + params->norm_adds_one);
        head[i].allowed = precision * fabs(head[i].exact);
    }
}

static int64_t angle_row(const struct reference_attention *attention, int64_t token)
{
    const struct mircuda_attention_call *call = attention->call;
    return !call->angle_ids                      ? reference_token_place(attention, token).position
           : call->angle_id_dtype == MIRCUDA_I64 ? ((const int64_t *)call->angle_ids)[token]
                                                 : ((const int32_t *)call->angle_ids)[token];
}

static struct reference_value combine(double a, struct reference_value x, double b,
                                      struct reference_value y)
{
    return (struct reference_value){a * x.exact + b * y.exact,
                                    fabs(a) * (x.allowed + f32_step * fabs(x.exact)) +
                                        fabs(b) * (y.allowed + f32_step * fabs(y.exact))};
}

static void rotate(const struct reference_attention *attention, int64_t row,
                   struct reference_value *head)
{
    const struct mircuda_attention_params *params = attention->params;
    const struct mircuda_attention_call *call = attention->call;
    const mircuda_dtype dtype = params->angles_dtype ? params->angles_dtype : MIRCUDA_F32;
    const bool exists = row >= 0 && row < call->angle_rows;
    const int half = params->rotary_size / 2;
    for (int i = 0; i < half; i++) {
        const double cosine = exists ? element_load(call->angles, dtype, 2 * row * half + i) : NAN;
        const double sine =
            exists ? element_load(call->angles, dtype, (2 * row + 1) * half + i) : NAN;
        struct reference_value *first = &head[params->rotary_pairs ? 2 * i : i];
        struct reference_value *second = first + (params->rotary_pairs ? 1 : half);
        const struct reference_value x = *first, y = *second;
        *first = combine(cosine, x, -sine, y);
        *second = combine(sine, x, cosine, y);
    }
}

static void transform(const struct reference_attention *attention, int64_t token,
                      const void *norm_weight, struct reference_value *head)
{
    const struct mircuda_attention_params *params = attention->params;
    if (params->qk_norm)
        normalize(params, norm_weight, head);
    if (params->rotary_size)
        rotate(attention, angle_row(attention, token), head);
    for (int i = 0; i < params->head_size; i++) {
        const struct reference_value x = head[i];
        head[i].exact = element_round(params->dtype, x.exact);
        head[i].allowed = fmax(element_round(params->dtype, x.exact + x.allowed) - head[i].exact,
                               head[i].exact - element_round(params->dtype, x.exact - x.allowed));
    }
}

static void load_new(const struct mircuda_attention_params *params, const void *rows,
                     int64_t stride, int32_t heads, int64_t token, int32_t head,
                     struct reference_value *values)
{
    const int64_t size = params->head_size;
    load_head(params, rows, token * (stride ? stride : heads * size) + head * size, values);
}

void reference_new_key(const struct reference_attention *attention, int64_t token, int32_t kv_head,
                       struct reference_value *key)
{
    const struct mircuda_attention_call *call = attention->call;
    load_new(attention->params, call->key, call->key_stride, kv_heads_of(attention->params), token,
             kv_head, key);
    transform(attention, token, call->key_norm_weight, key);
}

void reference_new_value(const struct reference_attention *attention, int64_t token,
                         int32_t kv_head, struct reference_value *value)
{
    const struct mircuda_attention_call *call = attention->call;
    load_new(attention->params, call->value, call->value_stride, kv_heads_of(attention->params),
             token, kv_head, value);
}

// One head of one token, and the positions that it sees.
struct row {
    const struct reference_attention *attention;
    int64_t token;
    struct reference_place place;
    int32_t kv_head, count, *positions;
};

static void fetch(const struct row *row, int32_t position, bool key, struct reference_value *head)
{
    const struct reference_attention *attention = row->attention;
    if (position >= row->place.earlier)
        (key ? reference_new_key : reference_new_value)(
            attention, row->token - (row->place.position - position), row->kv_head, head);
    else
        load_head(
            attention->params, key ? attention->call->key_cache : attention->call->value_cache,
            reference_cache_index(attention, row->place.sequence, position, row->kv_head), head);
}

static struct reference_value score_of(const struct mircuda_attention_params *params,
                                       const struct reference_value *query,
                                       const struct reference_value *key)
{
    double sum = 0, magnitudes = 0, moved = 0;
    for (int i = 0; i < params->head_size; i++) {
        sum += query[i].exact * key[i].exact;
        magnitudes += fabs(query[i].exact * key[i].exact);
        moved += query[i].allowed * (fabs(key[i].exact) + key[i].allowed) +
                 key[i].allowed * fabs(query[i].exact);
    }
    const double scale = params->scale ? params->scale : 1 / sqrt(params->head_size);
    const double cap = params->soft_cap;
    // tanh has a slope of at most 1, and its own error is a few steps of the cap.
    return (struct reference_value){
        cap ? cap * tanh(scale * sum / cap) : scale * sum,
        fabs(scale) * (moved + (params->head_size + 8) * f32_step * magnitudes) +
            8 * f32_step * cap};
}

// Scores become weights with a largest of 1, each with the error of its score, of the exponential
// and of the rounding to 16 bits. Returns their sum, the sink's included.
static double exponentiate(const struct row *row, int32_t head, struct reference_value *weights)
{
    const struct mircuda_attention_params *params = row->attention->params;
    const double sink = params->sinks_dtype
                            ? element_load(row->attention->call->sinks, params->sinks_dtype, head)
                            : -INFINITY;
    double top = sink;
    for (int32_t j = 0; j < row->count; j++)
        top = fmax(top, weights[j].exact);
    double total = exp(sink - top);
    for (int32_t j = 0; j < row->count; j++) {
        const struct reference_value score = weights[j];
        const double error = score.allowed + 2 * f32_step * (fabs(score.exact) + fabs(top) + 2);
        total += weights[j].exact = exp(score.exact - top);
        weights[j].allowed = weights[j].exact * (expm1(error) + element_precision(params->dtype));
    }
    return total;
}

// What positions add to a column: in all, and then their errors one by one and as squares.
struct column {
    double sum, magnitudes, errors, error_squares;
};

static void add_term(struct column *column, struct reference_value weight, double value)
{
    const double error = weight.allowed * fabs(value);
    column->sum += weight.exact * value;
    column->magnitudes += weight.exact * fabs(value);
    column->errors += error;
    column->error_squares += error * error;
}

// The worst case of a long context would hide the output itself, so errors count as independent.
// That goes for the f32 additions too.
static double error_of(const struct column *column, int32_t count)
{
    return fmin(column->errors, deviations * sqrt(column->error_squares)) +
           (2 * sqrt(count) + 16) * f32_step * column->magnitudes;
}

static void average(const struct row *row, const struct reference_value *weights, double total,
                    struct reference_value *output)
{
    const struct mircuda_attention_params *params = row->attention->params;
    struct column columns[REFERENCE_LARGEST_HEAD] = {0}, ones = {0};
    double largest = 0;
    for (int32_t j = 0; j < row->count; j++) {
        fetch(row, row->positions[j], false, output);
        add_term(&ones, weights[j], 1);
        for (int i = 0; i < params->head_size; i++) {
            add_term(&columns[i], weights[j], output[i].exact);
            largest = MAX(largest, fabs(output[i].exact));
        }
    }
    // An F16 weight has an absolute error too, where it is subnormal.
    const double flushed = fmin(row->count, deviations * sqrt(row->count)) *
                           element_rounding(params->dtype, 0) * largest;
    for (int i = 0; i < params->head_size; i++) {
        const double exact = columns[i].sum / total;
        const double error = (error_of(&columns[i], row->count) + flushed +
                              fabs(exact) * error_of(&ones, row->count)) /
                             total;
        output[i] = (struct reference_value){
            exact, error + element_rounding(params->dtype, fabs(exact) + error)};
    }
}

// Returns their number.
static int32_t list_positions(const struct row *row, int32_t *positions)
{
    const int32_t window = row->attention->params->window, last = row->place.position;
    int32_t count = 0;
    for (int32_t p = window ? MAX(last + 1 - window, 0) : 0; p <= last; p++)
        if (p >= row->place.earlier ||
            reference_cache_index(row->attention, row->place.sequence, p, 0) >= 0)
            positions[count++] = p;
    return count;
}

void reference_attend(const struct reference_attention *attention, int64_t token, int32_t head,
                      struct reference_value *output)
{
    const struct mircuda_attention_params *params = attention->params;
    const struct mircuda_attention_call *call = attention->call;
    struct row row = {attention, token, reference_token_place(attention, token),
                      head / (params->heads / kv_heads_of(params))};
    if (row.place.sequence < 0) {
        memset(output, 0, params->head_size * sizeof *output);
        return;
    }
    row.positions = allocate(row.place.position + 1, sizeof *row.positions);
    row.count = list_positions(&row, row.positions);
    struct reference_value query[REFERENCE_LARGEST_HEAD], key[REFERENCE_LARGEST_HEAD];
    load_new(params, call->query, call->query_stride, params->heads, token, head, query);
    transform(attention, token, call->query_norm_weight, query);
    struct reference_value *weights = allocate(row.count, sizeof *weights);
    for (int32_t j = 0; j < row.count; j++) {
        fetch(&row, row.positions[j], true, key);
        weights[j] = score_of(params, query, key);
    }
    average(&row, weights, exponentiate(&row, head, weights), output);
    free(weights);
    free(row.positions);
}

double reference_attention_l2_limit(const struct mircuda_attention_params *params)
{
    return params->dtype == MIRCUDA_BF16 ? 5e-3 : 8e-4;
}
