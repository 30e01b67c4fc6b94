#include "checkpoint/file.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

struct mc_path mc_path(const char *folder, const char *name)
{
    struct mc_path path;
    const char *last = strrchr(folder, '/');
    snprintf(path.chars, sizeof path.chars, "%s%s%s", folder, last && !last[1] ? "" : "/", name);
    return path;
}

bool mc_file_exists(const char *path)
{
    struct stat info;
    return !lstat(path, &info);
}

bool mc_is_folder(const char *path)
{
    struct stat info;
    return !stat(path, &info) && S_ISDIR(info.st_mode);
}

static mircuda_status map_descriptor(int descriptor, struct mc_file *file)
{
    struct stat info;
    if (fstat(descriptor, &info) || !S_ISREG(info.st_mode))
        return BAD_FILE("expected a regular file");
    if (!info.st_size)
        return BAD_FILE("the file is empty, like a download that was cut off");
    const char *data = mmap(NULL, info.st_size, PROT_READ, MAP_PRIVATE, descriptor, 0);
    if (data == MAP_FAILED)
        return FAIL(errno == ENOMEM ? MIRCUDA_ERROR_MEMORY : MIRCUDA_ERROR_FILE,
                    "cannot map the file: %m");
    *file = (struct mc_file){data, info.st_size};

    static const char pointer[] = "version https://git-lfs";
    if (file->bytes >= strlen(pointer) && !memcmp(data, pointer, strlen(pointer)))
        return BAD_FILE("this is a Git LFS pointer, not the file itself; run `git lfs pull`");
    return MIRCUDA_OK;
}

mircuda_status mc_file_map(const char *path, struct mc_file *file)
{
    *file = (struct mc_file){0};
    const int descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK); // a FIFO must not block
    if (descriptor < 0)
        return BAD_FILE("cannot open the file: %m");
    const mircuda_status status = map_descriptor(descriptor, file);
    close(descriptor);
    return status;
}

void mc_file_unmap(struct mc_file *file)
{
    if (file->data)
        munmap((void *)file->data, file->bytes);
}

mircuda_status mc_file_require_bytes(const struct mc_file *file, uint64_t bytes)
{
    if (file->bytes < bytes)
        return BAD_FILE("expected at least %" PRIu64 " bytes, got %zu: the file is truncated, like "
                        "a download that was cut off",
                        bytes, file->bytes);
    return MIRCUDA_OK;
}

void mc_file_release_pages(const struct mc_file *file)
{
    madvise((void *)file->data, file->bytes, MADV_DONTNEED);
}
