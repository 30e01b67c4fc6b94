// cmocka 1.1.5 reports a skipped test as "not ok 3 # SKIP", which TAP counts as a failure.
// Linked into every test program, this drops the "not".
#include <fnmatch.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

static ssize_t write_line(void *unused, const char *line, size_t bytes)
{
    (void)unused;
    char start[32] = "";
    memcpy(start, line, bytes < sizeof start ? bytes : sizeof start - 1);
    const size_t dropped = fnmatch("not ok *[0-9] # SKIP*", start, 0) ? 0 : strlen("not ");
    return write(STDOUT_FILENO, line + dropped, bytes - dropped) < 0 ? 0 : (ssize_t)bytes;
}

__attribute__((constructor)) static void filter_output(void)
{
    stdout = fopencookie(NULL, "w", (cookie_io_functions_t){.write = write_line});
    setlinebuf(stdout);
}
