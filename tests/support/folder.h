// A temporary folder that is the working directory of one test.
#ifndef MC_TEST_FOLDER_H
#define MC_TEST_FOLDER_H

#include <ftw.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "support/testing.h"

static char test_folder[] = P_tmpdir "/mircuda-test-XXXXXX";

static inline int enter_folder(void **state)
{
    (void)state;
    memset(strrchr(test_folder, '-') + 1, 'X', strlen("XXXXXX"));
    return !mkdtemp(test_folder) || chdir(test_folder);
}

static inline int remove_entry(const char *path, const struct stat *info, int kind, struct FTW *at)
{
    (void)info, (void)kind, (void)at;
    return remove(path);
}

static inline int leave_folder(void **state)
{
    (void)state;
    return chdir("/") || nftw(test_folder, remove_entry, 8, FTW_DEPTH | FTW_PHYS);
}

#define folder_test(test) cmocka_unit_test_setup_teardown(test, enter_folder, leave_folder)

#endif
