// The host's time in a prepared call, and in the driver's launches of the very same kernels.
#include <stdio.h>

#include "bench/overhead/overhead.h"
#include "runtime/device.h"
#include "verify/moe.h"

// Few enough calls in a round that the driver's queue never fills.
enum { ROUNDS = 101, CALLS = 50 };

struct subject {
    mircuda_device *device;
    void *stream;
    const mircuda_linear *linear; // or else:
    const mircuda_moe *moe;
    const void *call;
};

static struct mc_driver real;
static double bare_seconds;
static int launches;

static cu_result launch_repeatedly(const struct cu_launch_config *config, void *function,
                                   void **parameters, void **extra)
{
    cu_result result = CU_SUCCESS;
    const double start = mc_seconds();
    for (int i = 0; i < CALLS && !result; i++)
        result = real.LaunchKernelEx(config, function, parameters, extra);
    bare_seconds += mc_seconds() - start;
    launches++;
    return result;
}

static cu_result launch_nothing(const struct cu_launch_config *config, void *function,
                                void **parameters, void **extra)
{
    (void)config, (void)function, (void)parameters, (void)extra;
    return CU_SUCCESS;
}

static mircuda_status call_with(const struct subject *subject,
                                __typeof__(real.LaunchKernelEx) launch, int calls, double *us)
{
    mircuda_status status = MIRCUDA_OK;
    mc_cu.LaunchKernelEx = launch;
    const double start = mc_seconds();
    for (int i = 0; i < calls && !status; i++)
        status = subject->linear ? mircuda_linear_run(subject->linear, subject->call)
                                 : mircuda_moe_run(subject->moe, subject->call);
    *us = 1e6 * (mc_seconds() - start) / calls;
    mc_cu.LaunchKernelEx = real.LaunchKernelEx;
    return status ? status : mircuda_stream_synchronize(subject->device, subject->stream);
}

static mircuda_status time_subject(const char *name, const struct subject *subject)
{
    double whole[ROUNDS], bare[ROUNDS], stubbed[ROUNDS];
    for (int round = 0; round < ROUNDS; round++) {
        RETURN_IF_FAILED(call_with(subject, real.LaunchKernelEx, CALLS, &whole[round]));
        RETURN_IF_FAILED(call_with(subject, launch_nothing, CALLS, &stubbed[round]));
        bare_seconds = launches = 0;
        RETURN_IF_FAILED(call_with(subject, launch_repeatedly, 1, &bare[round]));
        bare[round] = 1e6 * bare_seconds / CALLS;
    }
    const double call_us = median(whole, ROUNDS), bare_us = median(bare, ROUNDS);
    printf("%-36s %9d %9.2f %9.2f %14.2f %14.2f\n", name, launches, call_us, bare_us,
           (call_us - bare_us) / launches, median(stubbed, ROUNDS));
    return MIRCUDA_OK;
}

static mircuda_status time_linear(mircuda_device *device, const char *name, int64_t tokens)
{
    const struct trial_case layer = {
        {awq_recipe(HIDDEN, HIDDEN)},
        .options = {.input_dtype = MIRCUDA_BF16, .max_tokens = tokens}};
    struct trial trial;
    struct trial_run run = {0};
    mircuda_status status = trial_open(&trial, device, &layer);
    if (!status)
        status = trial_begin(&trial, &(struct trial_call){tokens}, &run);
    if (!status)
        status = time_subject(
            name, &(struct subject){device, trial.stream, trial.linear, .call = &run.call});
    trial_end(&run);
    trial_close(&trial);
    return status;
}

static mircuda_status time_moe(mircuda_device *device, const char *name)
{
    const struct moe_case layer = {.recipe = {2048,
                                              768,
                                              {.experts = 128, .top_k = 8, .renormalize = true},
                                              MIRCUDA_ACTIVATION_SILU,
                                              awq_recipe(0, 0),
                                              .distinct = 1},
                                   .options = {.dtype = MIRCUDA_BF16, .max_tokens = 1},
                                   .from_device = true};
    struct moe_trial trial;
    struct moe_run run = {0};
    mircuda_status status = moe_open(&trial, device, NULL, &layer);
    if (!status)
        status = moe_begin(&trial, &(struct moe_call){.tokens = 1}, &run);
    if (!status)
        status =
            time_subject(name, &(struct subject){device, trial.stream, NULL, trial.moe, &run.call});
    moe_end(&run);
    moe_close(&trial);
    return status;
}

static mircuda_status time_all(mircuda_device *device, bool current)
{
    printf("%-36s %9s %9s %9s %14s %14s\n",
           current ? "Host us, the context being current" : "Host us, no context being current",
           "launches", "call", "bare", "over a launch", "not launching");
    RETURN_IF_FAILED(time_linear(device, "linear 4096x4096, 1 token", 1));
    RETURN_IF_FAILED(time_linear(device, "linear 4096x4096, 256 tokens", 256));
    return time_moe(device, "MoE 2048x768x128x8, 1 token");
}

// A program that uses CUDA itself has the context current, which spares each launch two calls.
int time_calls(mircuda_device *device, const char *folder)
{
    (void)folder;
    real = mc_cu;
    mircuda_status status = time_all(device, false);
    if (!status)
        status = CU(CtxPushCurrent, device->context);
    if (status)
        return exit_status(status);
    status = time_all(device, true);
    mc_cu.CtxPopCurrent(&(void *){NULL});
    return exit_status(status);
}
