// From a source to a loaded kernel: memory, then disk, then NVRTC.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

#include "jit/kernel.h"
#include "runtime/error.h"

// Guarded by the device's lock, which is never held while a kernel is built.
struct kernel_cache {
    mircuda_kernel *kernels;
    pthread_cond_t changed;
    struct mircuda_jit_counters counters;
};

static void destroy_kernel(mircuda_kernel *kernel)
{
    if (kernel->module)
        CU_QUIETLY(kernel->device, ModuleUnload, kernel->module);
    free(kernel);
}

static void destroy_cache(mircuda_device *device, void *state)
{
    (void)device;
    struct kernel_cache *cache = state;
    for (mircuda_kernel *kernel; (kernel = cache->kernels);) {
        cache->kernels = kernel->next;
        destroy_kernel(kernel);
    }
    pthread_cond_destroy(&cache->changed);
    free(cache);
}

static struct kernel_cache *cache_of(mircuda_device *device)
{
    struct kernel_cache *cache = device->kernels.state;
    if (!cache && (cache = calloc(1, sizeof *cache))) {
        pthread_cond_init(&cache->changed, NULL);
        device->kernels = (struct mc_attachment){cache, destroy_cache};
    }
    return cache;
}

static void hash_text(XXH3_state_t *state, const char *text)
{
    XXH3_128bits_update(state, text, strlen(text) + 1);
}

static struct mc_key key_of(const struct mircuda_kernel_params *params, int architecture)
{
    XXH3_state_t state;
    XXH3_128bits_reset(&state);
    const int64_t numbers[] = {architecture, params->max_registers, (int64_t)params->header_count};
    XXH3_128bits_update(&state, numbers, sizeof numbers);
    hash_text(&state, MIRCUDA_VERSION); // stands for the options that mc_compile() adds
    hash_text(&state, params->source.text);
    for (size_t i = 0; i < params->header_count; i++) {
        hash_text(&state, params->headers[i].name);
        hash_text(&state, params->headers[i].text);
    }
    for (size_t i = 0; i < params->option_count; i++)
        hash_text(&state, params->options[i]);
    const XXH128_hash_t hash = XXH3_128bits_digest(&state);
    return (struct mc_key){hash.low64, hash.high64};
}

static mircuda_status find_function(mircuda_kernel *kernel, const char *symbol)
{
    mircuda_device *device = kernel->device;
    TRY(CU_ON(device, ModuleGetFunction, &kernel->function, kernel->module, symbol));
    int static_bytes = 0;
    TRY(CU_ON(device, FuncGetAttribute, &static_bytes, CU_FUNCTION_STATIC_SHARED_BYTES,
              kernel->function));
    TRY(CU_ON(device, FuncSetAttribute, kernel->function, CU_FUNCTION_MAX_DYNAMIC_SHARED_BYTES,
              (int)device->info.shared_bytes - static_bytes));
    // With one carve-out for all, the next kernel's blocks fit beside the running kernel's.
    return CU_ON(device, FuncSetAttribute, kernel->function, CU_FUNCTION_SHARED_CARVEOUT, 100);
}

static mircuda_status load_module(mircuda_kernel *kernel, const char *symbol, const char *cubin)
{
    mircuda_device *device = kernel->device;
    if (!device->context)
        return MIRCUDA_OK;
    mircuda_status status = CU_ON(device, ModuleLoadData, &kernel->module, cubin);
    if (!status)
        status = find_function(kernel, symbol);
    if (status && kernel->module) {
        CU_QUIETLY(device, ModuleUnload, kernel->module);
        kernel->module = NULL;
    }
    return status;
}

// Warns of the first error only.
static void count_disk_error(mircuda_device *device)
{
    pthread_mutex_lock(&device->lock);
    const bool first = !((struct kernel_cache *)device->kernels.state)->counters.disk_errors++;
    pthread_mutex_unlock(&device->lock);
    if (first)
        mc_log(MIRCUDA_LOG_WARNING, "%s", mircuda_last_error());
}

static bool load_from_disk(mircuda_kernel *kernel, const char *symbol)
{
    mircuda_device *device = kernel->device;
    struct mc_bytes cubin = {0};
    const uint64_t compiler = device->cache_only ? 0 : mc_compiler_identity();
    const enum mc_lookup lookup = mc_disk_read(device->cache_dir, kernel->key, compiler, &cubin);
    const bool loaded = lookup == MC_FOUND && !load_module(kernel, symbol, cubin.data);
    free(cubin.data);
    if (!loaded && lookup != MC_ABSENT)
        count_disk_error(device);
    return loaded;
}

static mircuda_status compile_and_load(mircuda_kernel *kernel, const char *symbol,
                                       const struct mircuda_kernel_params *params)
{
    mircuda_device *device = kernel->device;
    if (device->cache_only)
        return FAIL(MIRCUDA_ERROR_NO_COMPILER,
                    "%s is not in the kernel cache, and cache-only mode forbids compiling: run "
                    "`mircuda warm`",
                    params->source.name);
    struct mc_bytes cubin = {0};
    mircuda_status status = mc_compile(params, device->info.architecture, &cubin);
    if (!status && mc_disk_write(device->cache_dir, kernel->key, mc_compiler_identity(), cubin))
        count_disk_error(device);
    if (!status)
        status = load_module(kernel, symbol, cubin.data);
    free(cubin.data);
    return status;
}

// The link that points at the kernel, or at the list's end.
static mircuda_kernel **find(struct kernel_cache *cache, struct mc_key key)
{
    mircuda_kernel **link = &cache->kernels;
    while (*link && ((*link)->key.low != key.low || (*link)->key.high != key.high))
        link = &(*link)->next;
    return link;
}

// Called, and returns, with the device's lock held.
static mircuda_status find_or_build(mircuda_device *device, struct mc_key key, const char *symbol,
                                    const struct mircuda_kernel_params *params,
                                    const mircuda_kernel **found)
{
    struct kernel_cache *cache = cache_of(device);
    if (!cache)
        return OUT_OF_MEMORY;
    mircuda_kernel *kernel;
    while ((kernel = *find(cache, key)) && !kernel->ready)
        pthread_cond_wait(&cache->changed, &device->lock);
    if (kernel) {
        cache->counters.hits++;
        *found = kernel;
        return MIRCUDA_OK;
    }
    if (!(kernel = malloc(sizeof *kernel)))
        return OUT_OF_MEMORY;
    *kernel = (mircuda_kernel){.device = device, .key = key, .next = cache->kernels};
    cache->kernels = kernel;

    pthread_mutex_unlock(&device->lock);
    const bool on_disk = load_from_disk(kernel, symbol);
    const mircuda_status status = on_disk ? MIRCUDA_OK : compile_and_load(kernel, symbol, params);
    pthread_mutex_lock(&device->lock);

    cache->counters.hits += on_disk;
    cache->counters.disk_hits += on_disk;
    cache->counters.misses += !on_disk;
    if (status) {
        *find(cache, key) = kernel->next;
        destroy_kernel(kernel);
    } else {
        kernel->ready = true;
        cache->counters.entries++;
        *found = kernel;
    }
    pthread_cond_broadcast(&cache->changed);
    return status;
}

static mircuda_status check_texts(const struct mircuda_kernel_params *params)
{
    REQUIRE(params->source.name && params->source.text, "source: expected a name and a text");
    for (size_t i = 0; i < params->header_count; i++)
        REQUIRE(params->headers && params->headers[i].name && params->headers[i].text,
                "headers[%zu]: expected a name and a text", i);
    for (size_t i = 0; i < params->option_count; i++)
        REQUIRE(params->options && params->options[i], "options[%zu]: expected a text", i);
    return MIRCUDA_OK;
}

// The closing lines compile only if an extern "C" kernel takes the struct that the host will pass.
// They name its type by decltype, as a second declaration would have to repeat __grid_constant__.
static char *checked_source(const struct mircuda_export *entry, const char *source, int features)
{
    const char *symbol = entry->symbol, *type = entry->args_type;
    char *text;
    const int length =
        asprintf(&text,
                 "#define MIRCUDA_ARCH %d\n%s\n#line 1\n%s\n#line 1 \"the exported signature\"\n"
                 "static_assert(sizeof(static_cast<void (*)(%s)>(%s)));\n"
                 "extern \"C\" __global__ decltype(%s) %s;\n"
                 "static_assert(sizeof(%s) == %zu, \"the host's arguments differ in size\");\n",
                 features, entry->declaration ? entry->declaration : "", source, type, symbol,
                 symbol, symbol, type, entry->args_bytes);
    return length < 0 ? NULL : text;
}

mircuda_status mircuda_kernel_load(mircuda_device *device, const struct mircuda_export *entry,
                                   const struct mircuda_kernel_params *params,
                                   const mircuda_kernel **kernel)
{
    REQUIRE_GIVEN(device);
    REQUIRE_GIVEN(kernel);
    *kernel = NULL;
    REQUIRE(entry && entry->symbol && entry->args_type, "entry: expected a symbol and a type");
    struct mircuda_kernel_params whole;
    TRY(READ_PARAMS(whole, params));
    TRY(check_texts(&whole));

    char *text = checked_source(entry, whole.source.text, device->features);
    if (!text)
        return OUT_OF_MEMORY;
    whole.source.text = text;
    const struct mc_key key = key_of(&whole, device->info.architecture);
    pthread_mutex_lock(&device->lock);
    const mircuda_status status = find_or_build(device, key, entry->symbol, &whole, kernel);
    pthread_mutex_unlock(&device->lock);
    free(text);
    return status;
}

mircuda_status mircuda_jit_get_counters(mircuda_device *device,
                                        struct mircuda_jit_counters *counters)
{
    REQUIRE_GIVEN(device);
    REQUIRE_GIVEN(counters);
    pthread_mutex_lock(&device->lock);
    const struct kernel_cache *cache = device->kernels.state;
    *counters = cache ? cache->counters : (struct mircuda_jit_counters){0};
    pthread_mutex_unlock(&device->lock);
    return MIRCUDA_OK;
}
