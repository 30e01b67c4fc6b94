// The time that the library takes around its kernels.
#ifndef OVERHEAD_H
#define OVERHEAD_H

#include "command/command.h"
#include "runtime/clock.h"
#include "verify/trial.h"

// The widths of Llama-3.1-8B.
enum { HIDDEN = 4096, KV_WIDTH = 1024, INNER = 14336 };

static inline struct random_recipe awq_recipe(int64_t inputs, int64_t outputs)
{
    return (struct random_recipe){MIRCUDA_FORMAT_AWQ, 4, inputs, outputs, 128, MIRCUDA_F16};
}

// Each prints its table and returns the exit status. `folder` is empty, and removed afterwards.
int time_first_use(mircuda_device *device, const char *folder);
int time_calls(mircuda_device *device, const char *folder);
int time_loading(mircuda_device *device, const char *folder);

#endif
