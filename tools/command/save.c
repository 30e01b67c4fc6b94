#include "command/save.h"

#include <errno.h>
#include <ftw.h>
#include <inttypes.h>
#include <limits.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "command/command.h"
#include "reference/elements.h"

typedef void file_writer(FILE *file, const void *content);

// The file being written, which a signal handler has to reach.
static char temporary[PATH_MAX + sizeof ".XXXXXX"];

static void remove_and_stop(int number)
{
    unlink(temporary);
    signal(number, SIG_DFL);
    raise(number);
}

// A signal that is ignored, as under nohup, stays so.
static void swap_stop_handlers(sighandler_t old, sighandler_t new)
{
    static const int stops[] = {SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGXCPU, SIGXFSZ};
    for (size_t i = 0; i < sizeof stops / sizeof *stops; i++) {
        struct sigaction action;
        if (!sigaction(stops[i], NULL, &action) && action.sa_handler == old)
            signal(stops[i], new);
    }
}

static bool write_and_close(int descriptor, mode_t mode, file_writer *writer, const void *content)
{
    FILE *file = fchmod(descriptor, mode) ? NULL : fdopen(descriptor, "wb");
    if (!file) {
        close(descriptor);
        return false;
    }
    writer(file, content);
    const bool written = !fflush(file) && !ferror(file) && !fsync(descriptor);
    return !fclose(file) && written;
}

static int save_file(const char *path, file_writer *writer, const void *content)
{
    // The new file takes the place and the permissions of the old one, behind any link.
    char resolved[PATH_MAX];
    const char *target = realpath(path, resolved) ? resolved : path;
    const mode_t mask = umask(0);
    umask(mask);
    struct stat old = {.st_mode = 0666 & ~mask};
    if (!stat(target, &old) && !S_ISREG(old.st_mode))
        return input_error("cannot write %s: it is not a regular file", path);

    snprintf(temporary, sizeof temporary, "%s.XXXXXX", target);
    swap_stop_handlers(SIG_DFL, remove_and_stop);
    const int descriptor = mkstemp(temporary);
    const bool saved = descriptor >= 0 &&
                       write_and_close(descriptor, old.st_mode & 0777, writer, content) &&
                       !rename(temporary, target);
    if (!saved)
        complain("cannot write %s: %s", path, strerror(errno));
    if (!saved && descriptor >= 0)
        unlink(temporary);
    swap_stop_handlers(remove_and_stop, SIG_DFL);
    return saved ? EXIT_OK : EXIT_BAD_INPUT;
}

struct tensor_list {
    const struct mircuda_tensor *tensors;
    int count;
};

static void write_tensors(FILE *file, const void *content)
{
    const struct tensor_list *list = content;
    uint64_t header_bytes = 0;
    fwrite(&header_bytes, sizeof header_bytes, 1, file);
    size_t offset = 0;
    for (int i = 0; i < list->count; i++) {
        const struct mircuda_tensor *tensor = &list->tensors[i];
        header_bytes += fprintf(file, "%c\"%s\":{\"dtype\":\"%s\",\"shape\":[", i ? ',' : '{',
                                tensor->name, mircuda_dtype_name(tensor->dtype));
        for (int axis = 0; axis < tensor->rank; axis++)
            header_bytes += fprintf(file, "%s%" PRId64, axis ? "," : "", tensor->shape[axis]);
        header_bytes += fprintf(file, "],\"data_offsets\":[%zu,%zu]}%s", offset,
                                offset + tensor->bytes, i + 1 < list->count ? "" : "}");
        offset += tensor->bytes;
    }
    header_bytes += fprintf(file, "%*s", (int)(-header_bytes % 8), ""); // aligns the data
    for (int i = 0; i < list->count; i++)
        fwrite(list->tensors[i].data, 1, list->tensors[i].bytes, file);
    fseek(file, 0, SEEK_SET);
    fwrite(&header_bytes, sizeof header_bytes, 1, file);
}

int save_tensors(const char *path, const struct mircuda_tensor *tensors, int count)
{
    return save_file(path, write_tensors, &(struct tensor_list){tensors, count});
}

static void write_awq_config(FILE *file, const void *content)
{
    const struct mircuda_matrix *matrix = content;
    fprintf(file,
            "{\"torch_dtype\": \"float16\", \"quantization_config\": {\"quant_method\": \"awq\", "
            "\"version\": \"gemm\", \"zero_point\": true, \"bits\": %d, \"group_size\": %" PRId64
            "}}\n",
            matrix->bits, matrix->group_size);
}

int save_awq_layers(const char *folder, const struct mircuda_matrix *matrices, int count)
{
    static const char *const names[] = {"qweight", "qzeros", "scales", "bias"};
    enum { PARTS = sizeof names / sizeof *names };
    struct mircuda_tensor *tensors = allocate(count * PARTS, sizeof *tensors);
    char(*paths)[32] = allocate(count * PARTS, sizeof *paths);
    int used = 0;
    for (int i = 0; i < count; i++) {
        const struct mircuda_matrix *matrix = &matrices[i];
        const struct mircuda_tensor parts[PARTS] = {matrix->codes, matrix->zeros, matrix->scales,
                                                    matrix->bias};
        for (int part = 0; part < PARTS && parts[part].data; part++, used++) {
            // A precision of 0 prints nothing for layer 0.
            snprintf(paths[used], sizeof *paths, "layer%.0d.%s", i, names[part]);
            tensors[used] = parts[part];
            tensors[used].name = paths[used];
        }
    }
    char config[PATH_MAX], model[PATH_MAX];
    snprintf(config, sizeof config, "%s/config.json", folder);
    snprintf(model, sizeof model, "%s/model.safetensors", folder);
    int status = save_file(config, write_awq_config, matrices);
    if (!status)
        status = save_tensors(model, tensors, used);
    free(paths);
    free(tensors);
    return status;
}

int save_awq_checkpoint(const char *folder, const struct mircuda_matrix *matrix)
{
    return save_awq_layers(folder, matrix, 1);
}

int make_temporary_folder(char path[PATH_MAX])
{
    const char *parent = getenv("TMPDIR");
    snprintf(path, PATH_MAX, "%s/mircuda-XXXXXX", parent && *parent ? parent : "/tmp");
    return mkdtemp(path) ? EXIT_OK : input_error("cannot make %s: %s", path, strerror(errno));
}

static int remove_entry(const char *path, const struct stat *entry, int kind, struct FTW *walk)
{
    (void)entry, (void)kind, (void)walk;
    return remove(path);
}

void remove_folder(const char *path)
{
    nftw(path, remove_entry, 1, FTW_DEPTH | FTW_PHYS);
}
