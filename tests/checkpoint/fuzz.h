// Fuzz targets for the three readers, shared by libFuzzer and the seeded run of the host suite.
#ifndef MC_TEST_FUZZ_H
#define MC_TEST_FUZZ_H

#include "checkpoint/fixture.h"

enum fuzz_target { FUZZ_SAFETENSORS, FUZZ_SETTINGS, FUZZ_GGUF };
enum { FUZZ_SEEDS = 24, FUZZ_MAX_BYTES = 8192 };

// The first byte picks a good checkpoint, and the rest replaces its weights or its settings.
// In safetensors, a newline ends the header, whose length is then filled in, so that it can grow.
struct fuzz_input {
    uint8_t data[FUZZ_MAX_BYTES];
    size_t bytes;
};

// Writes the checkpoints into the working directory, and gives the input that completes each.
void fuzz_prepare(enum fuzz_target target, struct fuzz_input seeds[FUZZ_SEEDS]);

// Asks for all that the checkpoint lists and gives the last refusal, if any. Fails the test if an
// answer is unsound.
mircuda_status fuzz_run(enum fuzz_target target, const uint8_t *data, size_t bytes);

#endif
