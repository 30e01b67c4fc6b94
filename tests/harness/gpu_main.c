// The linker takes this for any program of GPU tests that has no main() of its own.
#include "harness/jobs.h"

int main(void)
{
    size_t count = 0;
    while (count < MOST_GPU_TESTS && gpu_tests[count].name)
        count++;
    return _cmocka_run_group_tests("tests", gpu_tests, count, NULL, close_devices);
}
