// The memory and disk caches, with the real NVRTC.
#include <fcntl.h>
#include <glob.h>
#include <limits.h>
#include <pthread.h>
#include <signal.h>
#include <sys/fsuid.h>
#include <sys/resource.h>
#include <sys/stat.h>

#include "mock/mock.h"
#include "runtime/numbers.h"
#include "scale.h"
#include "support/folder.h"

#define CACHE "deep/cache"

static int compiles, warnings;
static char warning[4096];

static void count_message(void *unused, mircuda_log_level level, const char *message)
{
    (void)unused;
    compiles += level == MIRCUDA_LOG_INFO;
    warnings += level == MIRCUDA_LOG_WARNING;
    if (level == MIRCUDA_LOG_WARNING)
        snprintf(warning, sizeof warning, "%s", message);
}

static mircuda_device *open_device(struct mircuda_device_params *params)
{
    mircuda_device *device;
    params->cache_dir = params->cache_dir ? params->cache_dir : CACHE;
    assert_ok(mircuda_device_open(params, &device));
    compiles = warnings = 0;
    return device;
}

static const mircuda_kernel *load(mircuda_device *device,
                                  const struct mircuda_kernel_params *params)
{
    struct scale_kernel loaded;
    assert_ok(scale_load(device, params, &loaded));
    return loaded.kernel;
}

static struct mircuda_jit_counters close_device(mircuda_device *device)
{
    struct mircuda_jit_counters counters;
    assert_ok(mircuda_jit_get_counters(device, &counters));
    mircuda_device_close(device);
    assert_int_equal(mock_live_total() + mock.misuses, 0);
    return counters;
}

// What a new process would do: open a device, load one kernel and close it.
static struct mircuda_jit_counters load_afresh(struct mircuda_device_params *device_params,
                                               const struct mircuda_kernel_params *params)
{
    mircuda_device *device = open_device(device_params);
    load(device, params);
    return close_device(device);
}

static struct mircuda_jit_counters load_plain(void)
{
    return load_afresh(mircuda_device_params(), scale_params());
}

#define assert_counters(actual, ...)                                                               \
    do {                                                                                           \
        const struct mircuda_jit_counters got = (actual), expected = {__VA_ARGS__};                \
        assert_memory_equal(&got, &expected, sizeof got);                                          \
    } while (0)

static struct mircuda_cache_info query(const char *folder)
{
    struct mircuda_cache_info info;
    assert_ok(mircuda_cache_query(folder, &info));
    return info;
}

static void find_only_entry(char path[PATH_MAX])
{
    glob_t found;
    assert_int_equal(glob(CACHE "/*", 0, NULL, &found), 0);
    assert_int_equal(found.gl_pathc, 1);
    snprintf(path, PATH_MAX, "%s", found.gl_pathv[0]);
    globfree(&found);
}

// Runs first: a process that has only compiled may still fork.
static void a_described_device_warms_the_cache_without_starting_the_driver(void **state)
{
    (void)state;
    assert_counters(load_afresh(mircuda_device_params(.architecture = 90), scale_params()),
                    .misses = 1, .entries = 1);
    assert_false(mock.initialized);
    assert_counters(load_plain(), .hits = 1, .disk_hits = 1, .entries = 1);
    assert_int_equal(compiles, 0);
}

static void a_kernel_is_found_in_memory_after_its_first_use(void **state)
{
    (void)state;
    assert_counters(close_device(open_device(mircuda_device_params())), 0);
    mircuda_device *device = open_device(mircuda_device_params());
    const mircuda_kernel *first = load(device, scale_params());
    assert_ok(mircuda_cache_clear(CACHE));
    assert_ptr_equal(load(device, scale_params()), first);
    assert_int_equal(mock.live[MOCK_MODULE], 1);
    assert_counters(close_device(device), .hits = 1, .misses = 1, .entries = 1);
    assert_int_equal(compiles, 1);
}

struct racer {
    pthread_t thread;
    pthread_barrier_t *start;
    mircuda_device *device;
    struct scale_kernel loaded;
    const struct mircuda_kernel_params *params;
    mircuda_status status;
};

static void *race(void *argument)
{
    struct racer *racer = argument;
    pthread_barrier_wait(racer->start);
    racer->status = scale_load(racer->device, racer->params, &racer->loaded);
    return NULL;
}

static void racing_threads_share_one_compile_or_all_fail(void **state)
{
    (void)state;
    enum { THREADS = 16 };
    mircuda_device *device = open_device(mircuda_device_params());
    const struct mircuda_kernel_params *const good_and_bad[] = {
        scale_params(), mircuda_kernel_params(.source = {"bad.cu", "nonsense"})};
    pthread_barrier_t start;
    pthread_barrier_init(&start, NULL, THREADS);
    struct racer racers[THREADS];
    for (int i = 0; i < THREADS; i++) {
        racers[i] =
            (struct racer){.start = &start, .device = device, .params = good_and_bad[i % 2]};
        assert_int_equal(pthread_create(&racers[i].thread, NULL, race, &racers[i]), 0);
    }
    for (int i = 0; i < THREADS; i++) {
        pthread_join(racers[i].thread, NULL);
        assert_int_equal(racers[i].status, i % 2 ? MIRCUDA_ERROR_COMPILE : MIRCUDA_OK);
        assert_ptr_equal(racers[i].loaded.kernel, i % 2 ? NULL : racers[0].loaded.kernel);
    }
    assert_counters(close_device(device), .hits = THREADS / 2 - 1, .misses = 1 + THREADS / 2,
                    .entries = 1);
    assert_int_equal(compiles, 1);
}

static void the_key_covers_contents_and_not_places(void **state)
{
    (void)state;
#define HEADER(name, text) .headers = &(struct mircuda_source){name, text}, .header_count = 1
#define OPTIONS(count, ...) .options = (const char *[]){__VA_ARGS__}, .option_count = count
    const struct mircuda_kernel_params *const kernels[] = {
        scale_params(),
        mircuda_kernel_params(.source = {"scale.cu", SCALE_SOURCE " "}),
        scale_params(.max_registers = 64),
        scale_params(HEADER("a.h", "// 1")),
        scale_params(HEADER("a.h", "// 2")),
        scale_params(HEADER("b.h", "// 2")),
        scale_params(OPTIONS(1, "-DA=1-DB")),
        scale_params(OPTIONS(2, "-DA=1", "-DB")),
        scale_params(OPTIONS(2, "-DB", "-DA=1")),
    };
    struct mircuda_device_params *const devices[] = {
        mircuda_device_params(.architecture = 80), mircuda_device_params(.architecture = 89),
        mircuda_device_params(.architecture = 89, .portable = true),
        mircuda_device_params(.portable = true)};
    for (size_t i = 0; i < COUNT_OF(kernels); i++)
        assert_int_equal(load_afresh(mircuda_device_params(), kernels[i]).misses, 1);
    for (size_t i = 0; i < COUNT_OF(devices); i++)
        assert_int_equal(load_afresh(devices[i], scale_params()).misses, 1);

    assert_int_equal(rename(CACHE, "moved"), 0);
    for (size_t i = 0; i < COUNT_OF(kernels); i++)
        assert_counters(
            load_afresh(mircuda_device_params(.ordinal = 1, .cache_dir = "moved"), kernels[i]),
            .hits = 1, .disk_hits = 1, .entries = 1);
}

static void assert_rebuilt(void)
{
    assert_counters(load_plain(), .misses = 1, .disk_errors = 1, .entries = 1);
    assert_non_null(strstr(warning, "is damaged"));
    assert_counters(load_plain(), .hits = 1, .disk_hits = 1, .entries = 1);
}

static void a_damaged_entry_is_rebuilt(void **state)
{
    (void)state;
    char path[PATH_MAX];
    load_plain();
    find_only_entry(path);
    const off_t bytes = query(CACHE).bytes;
    const off_t lengths[] = {0, 20, bytes / 2, bytes - 1, bytes + 1};
    for (size_t i = 0; i < COUNT_OF(lengths); i++) {
        assert_int_equal(truncate(path, lengths[i]), 0);
        assert_rebuilt();
    }
    // One bit of each field of the header, and of the CUBIN's first and last bytes.
    const off_t offsets[] = {0, 8, 16, 24, 32, 39, 40, 48, bytes - 1};
    for (size_t i = 0; i < COUNT_OF(offsets); i++) {
        const int file = open(path, O_RDWR);
        char byte = 0;
        assert_int_equal(pread(file, &byte, 1, offsets[i]), 1);
        assert_int_equal(pwrite(file, &(char){byte ^ 1}, 1, offsets[i]), 1);
        close(file);
        assert_rebuilt();
    }
    // A pipe that nobody writes to must not block the reader.
    assert_false(unlink(path) || mkfifo(path, 0600));
    assert_rebuilt();
}

static void assert_falls_back_to_memory(const char *folder, const char *words)
{
    mircuda_device *device = open_device(mircuda_device_params(.cache_dir = folder));
    assert_ptr_equal(load(device, scale_params()), load(device, scale_params()));
    load(device, scale_params(.max_registers = 64));
    const struct mircuda_jit_counters counters = close_device(device);
    assert_int_equal(counters.misses, 2);
    assert_true(counters.disk_errors >= 2);
    assert_int_equal(warnings, 1);
    if (!strstr(warning, words))
        stop_test("expected a warning with \"%s\", got \"%s\"", words, warning);
}

static void an_unusable_folder_is_reported_once_and_never_fatal(void **state)
{
    (void)state;
    close(creat("file", 0600));
    assert_falls_back_to_memory("file", "cannot open the kernel cache file: Not a directory");
    assert_falls_back_to_memory("file/below", "Not a directory");

    load_plain();
    assert_int_equal(chmod(CACHE, 0777), 0);
    assert_falls_back_to_memory(CACHE, "anybody can write to it");
    assert_refused(mircuda_cache_clear(CACHE), MIRCUDA_ERROR_FILE, "not trusted");
}

static void a_failed_write_leaves_nothing_behind(void **state)
{
    (void)state;
    struct rlimit usual;
    getrlimit(RLIMIT_FSIZE, &usual);
    signal(SIGXFSZ, SIG_IGN);
    setrlimit(RLIMIT_FSIZE, &(struct rlimit){100, usual.rlim_max});
    const struct mircuda_jit_counters full_disk = load_plain();
    setrlimit(RLIMIT_FSIZE, &usual);
    assert_counters(full_disk, .misses = 1, .disk_errors = 1, .entries = 1);
    assert_non_null(strstr(warning, "cannot write to the kernel cache"));
    assert_int_equal(query(CACHE).entries, 0);

    // A folder in the entry's place fails the read, and then the rename.
    char path[PATH_MAX];
    load_plain();
    find_only_entry(path);
    assert_false(unlink(path) || mkdir(path, 0700));
    assert_counters(load_plain(), .misses = 1, .disk_errors = 2, .entries = 1);
    find_only_entry(path);
}

enum { NOBODY = 65534 };

static void an_empty_read_only_folder_is_reported_once(void **state)
{
    (void)state;
    assert_false(chmod(".", 0755) || mkdir("closed", 0555));
    setfsuid(NOBODY);
    assert_falls_back_to_memory("closed", "Permission denied");
    setfsuid(geteuid());
}

static void a_read_only_folder_serves_what_it_has(void **state)
{
    (void)state;
    char path[PATH_MAX];
    load_plain();
    find_only_entry(path);
    assert_false(chmod(".", 0755) || chmod("deep", 0755) || chmod(CACHE, 0555) ||
                 chmod(path, 0444));
    setfsuid(NOBODY); // root may write anywhere; for other users this does nothing
    const struct mircuda_jit_counters known = load_plain();
    const struct mircuda_jit_counters unknown =
        load_afresh(mircuda_device_params(), scale_params(.max_registers = 64));
    setfsuid(geteuid());
    assert_int_equal(chmod(CACHE, 0700), 0);
    assert_counters(known, .hits = 1, .disk_hits = 1, .entries = 1);
    assert_counters(unknown, .misses = 1, .disk_errors = 1, .entries = 1);
    assert_non_null(strstr(warning, "Permission denied"));
    assert_int_equal(query(CACHE).entries, 1);
}

static void cache_only_mode_loads_and_never_compiles(void **state)
{
    (void)state;
    load_plain();
    mircuda_device *device = open_device(mircuda_device_params(.cache_only = true));
    struct scale_kernel loaded;
    load(device, scale_params());
    assert_refused(scale_load(device, scale_params(.max_registers = 64), &loaded),
                   MIRCUDA_ERROR_NO_COMPILER, "scale.cu is not in the kernel cache");
    assert_counters(close_device(device), .hits = 1, .disk_hits = 1, .misses = 1, .entries = 1);
    assert_int_equal(compiles, 0);
}

static void clearing_removes_only_entries(void **state)
{
    (void)state;
    assert_ok(mircuda_cache_clear(CACHE));
    assert_int_equal(query(CACHE).entries, 0);
    assert_int_not_equal(access("deep", F_OK), 0);
    load_plain();
    load_afresh(mircuda_device_params(), scale_params(.max_registers = 64));
    close(creat(CACHE "/notes.txt", 0600));
    assert_int_equal(query(CACHE).entries, 2);
    assert_ok(mircuda_cache_clear(CACHE));
    char path[PATH_MAX];
    find_only_entry(path);
    assert_string_equal(path, CACHE "/notes.txt");
}

static void the_most_explicit_folder_wins(void **state)
{
    (void)state;
    static const char *const places[][2] = {
        {"HOME", "x/.cache/mircuda"}, {"XDG_CACHE_HOME", "x/mircuda"}, {"MIRCUDA_CACHE_DIR", "x"}};
    for (size_t i = 0; i < COUNT_OF(places); i++)
        setenv(places[i][0], "", 1);
    unsetenv("HOME");
    assert_falls_back_to_memory("", "set MIRCUDA_CACHE_DIR");
    for (size_t i = 0; i < COUNT_OF(places); i++) {
        setenv(places[i][0], "x", 1);
        const struct mircuda_cache_info info = query(NULL);
        assert_string_equal(info.path, places[i][1]);
    }
    const struct mircuda_cache_info info = query("given");
    assert_string_equal(info.path, "given");
}

int main(void)
{
    mircuda_set_log(count_message, NULL);
    const struct CMUnitTest tests[] = {
        folder_test(a_described_device_warms_the_cache_without_starting_the_driver),
        folder_test(a_kernel_is_found_in_memory_after_its_first_use),
        folder_test(racing_threads_share_one_compile_or_all_fail),
        folder_test(the_key_covers_contents_and_not_places),
        folder_test(a_damaged_entry_is_rebuilt),
        folder_test(an_unusable_folder_is_reported_once_and_never_fatal),
        folder_test(a_failed_write_leaves_nothing_behind),
        folder_test(an_empty_read_only_folder_is_reported_once),
        folder_test(a_read_only_folder_serves_what_it_has),
        folder_test(cache_only_mode_loads_and_never_compiles),
        folder_test(clearing_removes_only_entries),
        folder_test(the_most_explicit_folder_wins),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
