// Attention for decoding: checking a call, and choosing how its positions are split.
#include "mircuda/attention.h"

#include <math.h>
#include <stdlib.h>

#include "attention/args.h"
#include "jit/kernel.h"
#include "jit/spec.h"
#include "ops/checks.h"
#include "runtime/parallel.h"

MIRCUDA_EXPORT_STRUCT(attention, attention_args, NULL)

_Static_assert((int)MAX_SEQUENCES == MIRCUDA_ATTENTION_MAX_SEQUENCES &&
                   (int)KV_TILE >= MIRCUDA_ATTENTION_MAX_NEW_TOKENS,
               "the kernels have room for the public limits");

enum {
    WARPS = 4,
    MAX_HEADS = 256,
    PORTABLE_CLUSTER = 8,       // the largest that every context has room for
    MAX_BLOCK_POSITIONS = 1280, // beyond which evening out the work repays a second launch
    BLOCKS_PER_SM = 3,          // of stream-K, which are enough to keep the memory busy
    MAX_STREAM_K_BLOCKS = 512,
    RESERVED_BYTES = 1024,
};

// A row group has 8, 16 or 32 rows.
enum { ROW_SIZES = 3 };
enum kernel { WHOLE, CLUSTER, STREAM_K, MERGE, KERNELS };

struct launcher {
    struct attention_kernel kernel;
    int threads, shared_bytes;
};

struct mircuda_attention {
    mircuda_device *device;
    struct mircuda_attention_params params; // with the defaults filled in
    int row_sizes;                          // that calls can need
    int largest_cluster;
    struct launcher launchers[ROW_SIZES][KERNELS];
};

static mircuda_status check_params(struct mircuda_attention_params *params)
{
    TRY(mc_require_half_type("dtype", params->dtype));
    REQUIRE(params->heads >= 1 && params->heads <= MAX_HEADS, "heads: expected 1 to %d, got %d",
            MAX_HEADS, params->heads);
    params->kv_heads = params->kv_heads ? params->kv_heads : params->heads;
    REQUIRE(params->kv_heads >= 1 && params->heads % params->kv_heads == 0,
            "kv_heads: expected a divisor of the %d heads, got %d", params->heads,
            params->kv_heads);
    REQUIRE(params->head_size >= 64 && params->head_size <= 256 && params->head_size % 8 == 0,
            "head_size: expected a multiple of 8 from 64 to 256, got %d", params->head_size);
    params->max_new_tokens = params->max_new_tokens ? params->max_new_tokens : 1;
    REQUIRE(params->max_new_tokens >= 1 &&
                params->max_new_tokens <= MIRCUDA_ATTENTION_MAX_NEW_TOKENS,
            "max_new_tokens: expected 1 to %d, got %d", MIRCUDA_ATTENTION_MAX_NEW_TOKENS,
            params->max_new_tokens);
    REQUIRE(isfinite(params->scale), "scale: expected a finite number, got %g", params->scale);
    params->scale = params->scale == 0 ? (float)(1 / sqrt(params->head_size)) : params->scale;
    TRY(mc_check_norm(params->qk_norm, params->norm_adds_one, params->norm_epsilon));
    REQUIRE(params->rotary_size >= 0 && params->rotary_size <= params->head_size &&
                params->rotary_size % 16 == 0,
            "rotary_size: expected a multiple of 16 up to head_size, %d, got %d", params->head_size,
            params->rotary_size);
    params->angles_dtype = params->angles_dtype ? params->angles_dtype : MIRCUDA_F32;
    REQUIRE(params->angles_dtype == params->dtype || params->angles_dtype == MIRCUDA_F32,
            "angles_dtype: expected %s or F32, got %s", mircuda_dtype_name(params->dtype),
            mircuda_dtype_name(params->angles_dtype));
    REQUIRE(params->window >= 0, "window: expected at least 0, got %d", params->window);
    params->window = params->window ? MIN(params->window, MIRCUDA_ATTENTION_MAX_POSITIONS)
                                    : MIRCUDA_ATTENTION_MAX_POSITIONS;
    REQUIRE(isfinite(params->soft_cap) && params->soft_cap >= 0,
            "soft_cap: expected a finite number of at least 0, got %g", params->soft_cap);
    return params->sinks_dtype ? mc_require_float_type("sinks_dtype", params->sinks_dtype)
                               : MIRCUDA_OK;
}

// The smallest size of row group that holds a key head's rows, as far as its sums fit in registers.
static int row_size_for(const struct mircuda_attention_params *params, int new_tokens)
{
    const int rows = params->heads / params->kv_heads * new_tokens;
    return rows <= 8 ? 0 : rows <= 16 || params->head_size > 128 ? 1 : 2;
}

// Hopper's alone: no later GPU that has them could be tried.
static bool uses_clusters(const mircuda_device *device)
{
    return device->features == 90;
}

static int shared_bytes_of(enum kernel kernel, const struct mc_config *config)
{
    const int rings = config->k_slices *
                      attention_warp_bytes(config->head_size, config->tokens, config->input_stages);
    const int items = config->tokens * config->head_size / 4;
    const int own = kernel == CLUSTER    ? 16 + (int)(round_up(items, 16) * sizeof(struct partial))
                    : kernel == STREAM_K ? (int)sizeof(struct split_group) + (MAX_SEQUENCES + 1) * 4
                                         : 0;
    return kernel == MERGE ? 0 : rings + config->tokens * head_row_bytes(config->head_size) + own;
}

static mircuda_status load_job(void *context, int job)
{
    static const char *const files[] = {
        "attention/attention_split.cu", "attention/attention_split.cu",
        "attention/attention_stream_k.cu", "attention/attention_merge.cu"};
    mircuda_attention *attention = context;
    const struct mircuda_attention_params *params = &attention->params;
    const enum kernel kernel = job % KERNELS;
    if (kernel == CLUSTER && !uses_clusters(attention->device))
        return MIRCUDA_OK;
    struct mc_config config = {.input_type = params->dtype,
                               .head_size = params->head_size,
                               .query_heads = params->heads / params->kv_heads,
                               .tokens = 8 << job / KERNELS,
                               .sink_type = params->sinks_dtype};
    if (kernel != MERGE) {
        config.norm = params->qk_norm;
        config.norm_adds_one = params->norm_adds_one;
        config.rotary_size = params->rotary_size;
        config.rotary_pairs = params->rotary_pairs;
        config.angle_type = params->angles_dtype;
        config.soft_cap = params->soft_cap > 0;
        config.is_split_k = kernel == CLUSTER;
        config.k_slices = WARPS;
        // Clusters serve few sequences, where room for the neighbouring kernels counts for more.
        config.input_stages = kernel == CLUSTER ? 1 : 2;
        config.blocks = config.tokens * config.head_size <= 1024 ? 4 : 1;
        while (shared_bytes_of(kernel, &config) > attention->device->info.shared_bytes &&
               config.input_stages > 1)
            config.input_stages--;
    }
    struct launcher *launcher = &attention->launchers[job / KERNELS][kernel];
    launcher->threads = kernel == MERGE ? MERGE_THREADS : 32 * config.k_slices;
    launcher->shared_bytes = shared_bytes_of(kernel, &config);
    return attention_load(attention->device, MC_SPEC(files[kernel], config), &launcher->kernel);
}

// Clusters of 16 blocks need the kernel's consent, and a card with that many multiprocessors in a
// GPC.
static mircuda_status find_largest_cluster(mircuda_attention *attention)
{
    attention->largest_cluster = 1;
    if (!uses_clusters(attention->device) || !attention->device->context)
        return MIRCUDA_OK;
    attention->largest_cluster = 16;
    for (int size = 0; size < attention->row_sizes; size++) {
        const struct launcher *launcher = &attention->launchers[size][CLUSTER];
        TRY(mc_allow_large_clusters(launcher->kernel.kernel));
        for (int fitting = 0; !fitting && attention->largest_cluster > 1;
             attention->largest_cluster /= fitting ? 1 : 2)
            TRY(mc_resident_clusters(launcher->kernel.kernel,
                                     mircuda_launch(.grid = {attention->largest_cluster},
                                                    .block = {launcher->threads},
                                                    .cluster = attention->largest_cluster,
                                                    .shared_bytes = launcher->shared_bytes),
                                     &fitting));
    }
    return MIRCUDA_OK;
}

mircuda_status mircuda_attention_create(mircuda_device *device,
                                        const struct mircuda_attention_params *params,
                                        mircuda_attention **attention)
{
    REQUIRE_GIVEN(attention);
    *attention = NULL;
    REQUIRE_GIVEN(device);
    mircuda_attention made = {device};
    TRY(READ_PARAMS(made.params, params));
    TRY(check_params(&made.params));
    made.row_sizes = 1 + row_size_for(&made.params, made.params.max_new_tokens);
    TRY(mc_parallel_for(made.row_sizes * KERNELS, load_job, &made));
    TRY(find_largest_cluster(&made));
    if (!(*attention = malloc(sizeof made)))
        return OUT_OF_MEMORY;
    **attention = made;
    mc_device_retain(device);
    return MIRCUDA_OK;
}

void mircuda_attention_destroy(mircuda_attention *attention)
{
    if (attention)
        mircuda_device_close(attention->device);
    free(attention);
}

static size_t lay_out(const mircuda_attention *attention, void *scratch,
                      struct attention_args *args)
{
    struct mc_arena arena = {scratch};
    const int64_t items = (8 << (attention->row_sizes - 1)) * attention->params.head_size / 4;
    args->split_groups = mc_arena_take(&arena, MAX_STREAM_K_BLOCKS * sizeof *args->split_groups);
    args->partials =
        mc_arena_take(&arena, items * MAX_STREAM_K_BLOCKS * 2 * sizeof *args->partials);
    return arena.used;
}

size_t mircuda_attention_scratch_bytes(const mircuda_attention *attention)
{
    struct attention_args unused;
    return attention ? lay_out(attention, NULL, &unused) : 0;
}

// Gives the elements that either cache spans.
static mircuda_status check_cache(const struct mircuda_attention_params *params,
                                  const struct mircuda_attention_call *call,
                                  struct attention_cache *cache, int64_t *span)
{
    const int64_t most = 1LL << 35, table_pages = call->page_table ? call->table_pages : 1;
    const struct {
        const char *stride_name, *count_name;
        int64_t stride, count;
    } axes[] = {{"page_stride", "pages", call->page_stride, call->pages},
                {"position_stride", "page_size", call->position_stride, call->page_size},
                {"head_stride", "kv_heads", call->head_stride, params->kv_heads}};
    *span = params->head_size;
    for (size_t i = 0; i < COUNT_OF(axes); i++) {
        REQUIRE(axes[i].count >= 1, "%s: expected at least 1, got %" PRId64, axes[i].count_name,
                axes[i].count);
        if (axes[i].count == 1)
            continue;
        REQUIRE(axes[i].stride >= params->head_size && axes[i].stride % 8 == 0,
                "%s: expected a multiple of 8 of at least head_size, %d, got %" PRId64,
                axes[i].stride_name, params->head_size, axes[i].stride);
        REQUIRE(axes[i].stride < (most - *span) / (axes[i].count - 1),
                "%s: the cache spans 64 GiB or more", axes[i].stride_name);
        *span += axes[i].stride * (axes[i].count - 1);
    }
    REQUIRE(call->page_table || call->pages >= call->sequences,
            "pages: expected one for each of the %d sequences, as there is no page_table, got %d",
            call->sequences, call->pages);
    REQUIRE(table_pages >= 1 && table_pages * call->page_size <= MIRCUDA_ATTENTION_MAX_POSITIONS,
            "table_pages and page_size: expected room for 1 to %d positions, got %" PRId64
            " pages of %d",
            MIRCUDA_ATTENTION_MAX_POSITIONS, table_pages, call->page_size);
    *cache = (struct attention_cache){.keys = call->key_cache,
                                      .values = call->value_cache,
                                      .page_stride = (uint32_t)(call->page_stride / 8),
                                      .position_stride = (uint32_t)(call->position_stride / 8),
                                      .head_stride = (uint32_t)(call->head_stride / 8),
                                      .pages = call->pages,
                                      .page_size = call->page_size,
                                      .table = call->page_table,
                                      .table_stride =
                                          call->table_stride ? call->table_stride : table_pages,
                                      .capacity = (int)table_pages * call->page_size};
    return MIRCUDA_OK;
}

static mircuda_status check_counts(const struct mircuda_attention_params *params,
                                   const struct mircuda_attention_call *call)
{
    REQUIRE(call->sequences >= 1 && call->sequences <= MAX_SEQUENCES,
            "sequences: expected 1 to %d, got %d", MAX_SEQUENCES, call->sequences);
    const int most = call->token_starts ? 1 << 20 : call->sequences * params->max_new_tokens;
    REQUIRE(call->tokens > 0 && call->tokens <= most, "tokens: expected 0 to %d, got %" PRId64,
            most, call->tokens);
    REQUIRE(call->token_starts || call->tokens % call->sequences == 0,
            "tokens: expected a multiple of the %d sequences, as there are no token_starts, got "
            "%" PRId64,
            call->sequences, call->tokens);
    REQUIRE(!params->rotary_size || (call->angle_rows >= 1 && call->angle_rows <= INT32_MAX),
            "angle_rows: expected 1 to %d, got %" PRId64, INT32_MAX, call->angle_rows);
    REQUIRE(!call->angle_ids || call->angle_id_dtype == MIRCUDA_I32 ||
                call->angle_id_dtype == MIRCUDA_I64,
            "angle_id_dtype: expected I32 or I64, got %s",
            mircuda_dtype_name(call->angle_id_dtype));
    return MIRCUDA_OK;
}

// Those up to VALUE_CACHE are written, and those up to KEY_NORM are read 16 bytes at a time.
enum {
    SCRATCH,
    OUTPUT,
    KEY_CACHE,
    VALUE_CACHE,
    QUERY,
    KEY,
    VALUE,
    ANGLES,
    QUERY_NORM,
    KEY_NORM,
    SINKS,
    LENGTHS,
    STARTS,
    TABLE,
    ANGLE_IDS,
    ARRAYS
};

static mircuda_status check_arrays(const mircuda_attention *attention,
                                   const struct mircuda_attention_call *call, int64_t cache_span,
                                   struct mc_rows is[ARRAYS])
{
    const struct mircuda_attention_params *params = &attention->params;
    const int64_t tokens = call->tokens, size = params->head_size, width = params->heads * size,
                  kv_width = params->kv_heads * size;
    const struct {
        struct mc_rows rows;
        bool expected;
    } arrays[ARRAYS] = {
        [OUTPUT] = {{"output", call->output, tokens, width, call->output_stride, 2}, true},
        [KEY_CACHE] = {{"key_cache", call->key_cache, 1, cache_span, 0, 2}, true},
        [VALUE_CACHE] = {{"value_cache", call->value_cache, 1, cache_span, 0, 2}, true},
        [QUERY] = {{"query", call->query, tokens, width, call->query_stride, 2}, true},
        [KEY] = {{"key", call->key, tokens, kv_width, call->key_stride, 2}, true},
        [VALUE] = {{"value", call->value, tokens, kv_width, call->value_stride, 2}, true},
        [ANGLES] = {{"angles", call->angles, call->angle_rows, params->rotary_size, 0,
                     type_bits(params->angles_dtype) / 8},
                    params->rotary_size},
        [QUERY_NORM] = {{"query_norm_weight", call->query_norm_weight, 1, size, 0, 2},
                        params->qk_norm},
        [KEY_NORM] = {{"key_norm_weight", call->key_norm_weight, 1, size, 0, 2}, params->qk_norm},
        [SINKS] = {{"sinks", call->sinks, 1, params->heads, 0, type_bits(params->sinks_dtype) / 8},
                   params->sinks_dtype},
        [LENGTHS] = {{"lengths", call->lengths, 1, call->sequences, 0, 4}, true},
        [STARTS] = {{"token_starts", call->token_starts, 1, call->sequences + 1, 0, 4},
                    call->token_starts},
        [TABLE] = {{"table", call->page_table, call->sequences, call->table_pages,
                    call->table_stride, 4},
                   call->page_table},
        [ANGLE_IDS] = {{"angle_ids", call->angle_ids, 1, tokens, 0,
                        (int64_t)mircuda_dtype_size(call->angle_id_dtype)},
                       call->angle_ids && params->rotary_size},
    };
    for (int i = OUTPUT; i < ARRAYS; i++) {
        is[i] = arrays[i].rows;
        TRY(mc_check_optional(&is[i], arrays[i].expected));
        if (is[i].data && i <= KEY_NORM)
            TRY(mc_require_vector_rows(&is[i]));
    }
    TRY(mc_check_scratch(&is[SCRATCH], call->scratch, call->scratch_bytes,
                         mircuda_attention_scratch_bytes(attention)));
    // Keys and values may alternate within one allocation, page by page or head by head.
    REQUIRE(call->key_cache != call->value_cache, "key_cache overlaps value_cache");
    for (int i = 0; i <= VALUE_CACHE; i++)
        for (int j = i == KEY_CACHE ? QUERY : i + 1; j < ARRAYS; j++)
            TRY(mc_require_apart(&is[i], &is[j]));
    return MIRCUDA_OK;
}

static mircuda_status launch(const struct launcher *launcher, int blocks, int cluster,
                             const struct attention_args *args, void *stream)
{
    return attention_launch(
        launcher->kernel,
        mircuda_launch(.grid = {blocks}, .block = {launcher->threads}, .cluster = cluster,
                       .shared_bytes = launcher->shared_bytes, .stream = stream, .chained = true),
        *args);
}

// The lengths are not known here. One launch saves the merge's latency, but gives each sequence the
// same few blocks. It is for little room, and for a table where those blocks stream at most of the
// full rate: a server's table has room for its longest context, however short the sequences are.
static mircuda_status launch_best(const mircuda_attention *attention, struct attention_args *args,
                                  void *stream)
{
    const struct mircuda_attention_params *params = &attention->params;
    const mircuda_device *device = attention->device;
    const int size = row_size_for(params, args->new_tokens), sms = device->info.multiprocessors;
    const struct launcher *launchers = attention->launchers[size];
    args->row_groups =
        (int)ceil_div(params->heads / params->kv_heads * args->new_tokens, 8 << size);
    const int groups = params->kv_heads * args->row_groups, all_groups = args->sequences * groups;
    const int longest = MIN(args->cache.capacity, params->window);
    args->split = 1;
    while (args->split < attention->largest_cluster && 2 * args->split * all_groups <= sms &&
           args->split * WARPS * KV_TILE < longest)
        args->split *= 2;
    bool confined = false;
    if (args->split > PORTABLE_CLUSTER)
        TRY(mc_is_confined(device, stream, &confined));
    args->split = confined ? PORTABLE_CLUSTER : args->split;
    const bool may_be_short = args->cache.table && 3 * groups * args->split >= sms;
    if (may_be_short || longest <= MAX_BLOCK_POSITIONS * args->split)
        return launch(&launchers[args->split > 1 ? CLUSTER : WHOLE], all_groups * args->split,
                      args->split, args, stream);

    const int resident = (int)(device->info.shared_bytes + RESERVED_BYTES) /
                         (launchers[STREAM_K].shared_bytes + RESERVED_BYTES);
    args->split = MAX(MIN(MIN(resident, BLOCKS_PER_SM) * sms, MAX_STREAM_K_BLOCKS) / groups, 1);
    TRY(launch(&launchers[STREAM_K], args->split * groups, 1, args, stream));
    return launch(&launchers[MERGE], args->split * groups, 1, args, stream);
}

mircuda_status mircuda_attention_run(const mircuda_attention *attention,
                                     const struct mircuda_attention_call *call)
{
    REQUIRE_GIVEN(attention);
    struct mircuda_attention_call given;
    TRY(READ_PARAMS(given, call));
    if (given.tokens == 0)
        return MIRCUDA_OK;
    const struct mircuda_attention_params *params = &attention->params;
    struct attention_cache cache;
    struct mc_rows is[ARRAYS];
    int64_t cache_span;
    TRY(mc_require_gpu(attention->device));
    TRY(check_counts(params, &given));
    TRY(check_cache(params, &given, &cache, &cache_span));
    TRY(check_arrays(attention, &given, cache_span, is));
    struct attention_args args = {
        .lengths = given.lengths,
        .token_starts = given.token_starts,
        .sequences = given.sequences,
        .tokens = (int)given.tokens,
        .new_tokens = (int)(given.token_starts ? MIN(params->max_new_tokens, given.tokens)
                                               : given.tokens / given.sequences),
        .kv_heads = params->kv_heads,
        .window = params->window,
        .follows_projection = params->follows_projection,
        .cache = cache,
        .query = given.query,
        .key = given.key,
        .value = given.value,
        .output = given.output,
        .query_stride = is[QUERY].stride,
        .key_stride = is[KEY].stride,
        .value_stride = is[VALUE].stride,
        .output_stride = is[OUTPUT].stride,
        .angles = given.angles,
        .angle_ids = given.angle_ids,
        .query_norm_weight = given.query_norm_weight,
        .key_norm_weight = given.key_norm_weight,
        .sinks = given.sinks,
        .angle_rows = (int)given.angle_rows,
        .wide_angle_ids = given.angle_id_dtype == MIRCUDA_I64,
        .scale = params->scale,
        .soft_cap = params->soft_cap,
        .norm_epsilon = params->norm_epsilon,
    };
    lay_out(attention, given.scratch, &args);
    return launch_best(attention, &args, given.stream);
}
