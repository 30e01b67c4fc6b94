// Whole files, mapped for reading.
#ifndef MC_FILE_H
#define MC_FILE_H

#include <limits.h>

#include "runtime/error.h"

#define BAD_FILE(...) FAIL(MIRCUDA_ERROR_FILE, __VA_ARGS__)

// As TRY, and says where the failure was met.
#define TRY_IN(place, call)                                                                        \
    do {                                                                                           \
        const mircuda_status tried_in = (call);                                                    \
        if (tried_in) {                                                                            \
            mc_prefix_error("%s", place);                                                          \
            return tried_in;                                                                       \
        }                                                                                          \
    } while (0)

struct mc_path {
    char chars[PATH_MAX + 1]; // so a path that was cut to fit is one that the system refuses
};
struct mc_path mc_path(const char *folder, const char *name);

// A broken link counts, so that it is reported instead of passed over.
bool mc_file_exists(const char *path);
bool mc_is_folder(const char *path);

struct mc_file {
    const char *data;
    size_t bytes;
};

// Refuses what is empty, not a regular file, or a Git LFS pointer. Unmap after a failure too.
mircuda_status mc_file_map(const char *path, struct mc_file *file);
void mc_file_unmap(struct mc_file *file);

// Refuses a shorter file.
mircuda_status mc_file_require_bytes(const struct mc_file *file, uint64_t bytes);

// What was read no longer counts as the process's memory, and can still be read again.
void mc_file_release_pages(const struct mc_file *file);

#endif
