#include "jit/disk_cache.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>
#include <sys/stat.h>
#include <unistd.h>
#include <xxhash.h>

#include "runtime/error.h"

static const char *const suffixes[] = {
    [MC_KERNEL] = ".mircuda-kernel", [MC_WINNERS] = ".mircuda-plans"};
enum { NAME_BYTES = 96, MAX_ENTRY_BYTES = 256 << 20 };

// The contents follow this.
struct entry_header {
    char magic[8];
    uint64_t key[2];
    uint64_t compiler, size;
    uint64_t checksum; // of the contents, seeded with the compiler
};

static struct entry_header header_for(struct mc_key key, uint64_t compiler,
                                      struct mc_bytes contents)
{
    return (struct entry_header){"mircuda",
                                 {key.low, key.high},
                                 compiler,
                                 contents.size,
                                 XXH3_64bits_withSeed(contents.data, contents.size, compiler)};
}

static mircuda_status failure(const char *action, const char *path)
{
    return FAIL(MIRCUDA_ERROR_FILE, "cannot %s the kernel cache %s: %s", action, path,
                strerror(errno));
}

static mircuda_status resolve_folder(const char *chosen, char path[PATH_MAX])
{
    const struct {
        const char *base, *tail;
    } folders[] = {{chosen, ""},
                   {getenv("MIRCUDA_CACHE_DIR"), ""},
                   {getenv("XDG_CACHE_HOME"), "/mircuda"},
                   {getenv("HOME"), "/.cache/mircuda"}};
    for (size_t i = 0; i < sizeof folders / sizeof *folders; i++) {
        if (!folders[i].base || !*folders[i].base)
            continue;
        if (snprintf(path, PATH_MAX, "%s%s", folders[i].base, folders[i].tail) >= PATH_MAX)
            return FAIL(MIRCUDA_ERROR_FILE, "the kernel cache's path is too long");
        return MIRCUDA_OK;
    }
    return FAIL(MIRCUDA_ERROR_FILE, "no folder for the kernel cache: set MIRCUDA_CACHE_DIR");
}

// Failures show when the folder is opened.
static void make_folders(char *path)
{
    for (char *slash = path; (slash = strchr(slash + 1, '/'));) {
        *slash = '\0';
        mkdir(path, 0700);
        *slash = '/';
    }
    mkdir(path, 0700);
}

// A folder that does not exist, and is not to be made, gives success and -1.
static mircuda_status open_folder(const char *chosen, bool make, char path[PATH_MAX], int *folder)
{
    TRY(resolve_folder(chosen, path));
    if (make)
        make_folders(path);
    if ((*folder = open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC)) < 0)
        return errno == ENOENT && !make ? MIRCUDA_OK : failure("open", path);
    struct stat info;
    if (!fstat(*folder, &info) && !(info.st_mode & S_IWOTH))
        return MIRCUDA_OK;
    close(*folder);
    return FAIL(MIRCUDA_ERROR_FILE,
                "the kernel cache %s is not trusted, as anybody can write to it", path);
}

static void entry_name(struct mc_key key, char name[NAME_BYTES])
{
    snprintf(name, NAME_BYTES, "%016" PRIx64 "%016" PRIx64 "%s", key.high, key.low,
             suffixes[key.kind]);
}

static enum mc_lookup read_entry(int file, struct mc_key key, uint64_t compiler,
                                 struct mc_bytes *contents)
{
    struct entry_header stored;
    if (read(file, &stored, sizeof stored) != sizeof stored || stored.size > MAX_ENTRY_BYTES)
        return MC_UNUSABLE;
    *contents = (struct mc_bytes){malloc(stored.size + 1), stored.size};
    if (!contents->data ||
        read(file, contents->data, contents->size + 1) != (ssize_t)contents->size)
        return MC_UNUSABLE;
    const struct entry_header expected = header_for(key, stored.compiler, *contents);
    if (memcmp(&stored, &expected, sizeof stored) != 0)
        return MC_UNUSABLE;
    return !compiler || compiler == stored.compiler ? MC_FOUND : MC_ABSENT;
}

enum mc_lookup mc_disk_read(const char *chosen, struct mc_key key, uint64_t compiler,
                            struct mc_bytes *contents)
{
    char path[PATH_MAX], name[NAME_BYTES];
    int folder;
    if (open_folder(chosen, false, path, &folder))
        return MC_UNUSABLE;
    if (folder < 0)
        return MC_ABSENT;
    entry_name(key, name);
    const int file = openat(folder, name, O_RDONLY | O_NONBLOCK | O_CLOEXEC);
    enum mc_lookup result = errno == ENOENT ? MC_ABSENT : MC_UNUSABLE;
    if (file >= 0) {
        result = read_entry(file, key, compiler, contents);
        close(file);
    }
    close(folder);
    if (result == MC_UNUSABLE)
        mc_set_error("the cached kernel %s/%s is damaged or unreadable", path, name);
    if (result != MC_FOUND) {
        free(contents->data);
        *contents = (struct mc_bytes){0};
    }
    return result;
}

static bool write_entry(int folder, const char *name, struct entry_header header,
                        struct mc_bytes contents)
{
    const int file = openat(folder, name, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0644);
    if (file < 0)
        return false;
    errno = ENOSPC; // a short write sets none
    const bool written = write(file, &header, sizeof header) == sizeof header &&
                         write(file, contents.data, contents.size) == (ssize_t)contents.size;
    // No fsync: an entry that a power cut tears fails its checksum and is built again.
    return !close(file) && written;
}

mircuda_status mc_disk_write(const char *chosen, struct mc_key key, uint64_t compiler,
                             struct mc_bytes contents)
{
    char path[PATH_MAX], name[NAME_BYTES], temporary[NAME_BYTES + 20];
    int folder;
    TRY(open_folder(chosen, true, path, &folder));
    uint64_t unique = 0;
    const bool drawn = getrandom(&unique, sizeof unique, 0) > 0;
    entry_name(key, name);
    snprintf(temporary, sizeof temporary, "%s.%016" PRIx64, name, unique);
    mircuda_status status = MIRCUDA_OK;
    if (!drawn || !write_entry(folder, temporary, header_for(key, compiler, contents), contents) ||
        renameat(folder, temporary, folder, name)) {
        status = failure("write to", path);
        unlinkat(folder, temporary, 0);
    }
    close(folder);
    return status;
}

// Counts the entries of a kind, unfinished ones included, and removes them if asked to.
static mircuda_status scan(const char *chosen, enum mc_entry_kind kind, bool remove,
                           struct mircuda_cache_info *info)
{
    info->entries = info->bytes = 0;
    int folder;
    TRY(open_folder(chosen, false, info->path, &folder));
    if (folder < 0)
        return MIRCUDA_OK;
    DIR *listing = fdopendir(folder);
    if (!listing) {
        close(folder);
        return failure("list", info->path);
    }
    mircuda_status status = MIRCUDA_OK;
    for (const struct dirent *entry; !status && (entry = readdir(listing));) {
        struct stat file;
        if (!strstr(entry->d_name, suffixes[kind]) || fstatat(folder, entry->d_name, &file, 0))
            continue;
        info->entries++;
        info->bytes += file.st_size;
        if (remove && unlinkat(folder, entry->d_name, 0) && errno != ENOENT)
            status = failure("clear", info->path);
    }
    closedir(listing);
    return status;
}

mircuda_status mircuda_cache_query(const char *cache_dir, struct mircuda_cache_info *info)
{
    REQUIRE_GIVEN(info);
    return scan(cache_dir, MC_KERNEL, false, info);
}

mircuda_status mc_disk_remove(const char *chosen, enum mc_entry_kind kind)
{
    struct mircuda_cache_info info;
    return scan(chosen, kind, true, &info);
}

mircuda_status mircuda_cache_clear(const char *cache_dir)
{
    TRY(mc_disk_remove(cache_dir, MC_WINNERS));
    return mc_disk_remove(cache_dir, MC_KERNEL);
}
