// libFuzzer's entry points for the target that FUZZ_TARGET names. scripts/fuzz runs them.
#include "checkpoint/fuzz.h"

// Adds the seeds to the folder "corpus" of the working directory.
int LLVMFuzzerInitialize(int *argc, char ***argv)
{
    (void)argc, (void)argv;
    setenv("CMOCKA_TEST_ABORT", "1", true); // libFuzzer keeps the input of an abort
    static struct fuzz_input seeds[FUZZ_SEEDS];
    fuzz_prepare(FUZZ_TARGET, seeds);
    for (int i = 0; i < FUZZ_SEEDS; i++) {
        char path[32];
        snprintf(path, sizeof path, "corpus/seed-%d", i);
        FILE *file = create_file(path);
        fwrite(seeds[i].data, 1, seeds[i].bytes, file);
        fclose(file);
    }
    return 0;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t bytes)
{
    fuzz_run(FUZZ_TARGET, data, bytes);
    return 0;
}
