#include <stdio.h>
#include <string.h>

#include "bench/overhead/overhead.h"
#include "command/save.h"

// First use comes first, so that it includes loading NVRTC.
static const struct {
    const char *name;
    int (*time)(mircuda_device *device, const char *folder);
} parts[] = {{"first-use", time_first_use}, {"calls", time_calls}, {"loading", time_loading}};
enum { PARTS = sizeof parts / sizeof *parts };

static int run_part(int part, mircuda_device *device)
{
    char folder[PATH_MAX];
    if (make_temporary_folder(folder))
        return EXIT_BAD_INPUT;
    putchar('\n');
    const int status = parts[part].time(device, folder);
    remove_folder(folder);
    return status;
}

int main(int argc, char **argv)
{
    int first = 0;
    while (argc > 1 && first < PARTS && strcmp(argv[1], parts[first].name) != 0)
        first++;
    if (argc > 2 || first == PARTS)
        return usage_error("usage: mircuda-overhead [first-use|calls|loading]");
    setlinebuf(stdout);
    mircuda_device *device;
    int status = exit_status(mircuda_device_open(NULL, &device));
    if (status)
        return status;
    puts(mircuda_device_get_info(device)->name);
    for (int part = first; part < (argc > 1 ? first + 1 : PARTS) && !status; part++)
        status = run_part(part, device);
    mircuda_device_close(device);
    return status;
}
