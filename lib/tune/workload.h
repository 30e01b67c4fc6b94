// Calls of one operation as a model makes them: on weights that are not in L2, and for an MoE layer
// with another routing each time.
#ifndef MC_TUNE_WORKLOAD_H
#define MC_TUNE_WORKLOAD_H

#include "mircuda/memory.h"
#include "moe/layer.h"

enum mc_workload_array {
    MC_INPUT, // also the norms' weights
    MC_RESIDUAL,
    MC_SCORES, // also the slots' weights and the shared gate's scores
    MC_IDS,
    MC_OUTPUT,
    MC_SCRATCH,
    MC_COPIES,
    MC_WORKLOAD_ARRAYS
};

struct mc_workload {
    // The caller sets the device, the most tokens, and one of the operations with its weights.
    mircuda_device *device;
    int max_tokens;
    const mircuda_linear *linear;
    const mircuda_weights *weights;
    const mircuda_moe *moe;
    struct mircuda_moe_call moe_weights;

    int tokens; // of the calls; the caller changes it

    void *stream;
    int input_type, output_type;
    int64_t inputs, outputs;
    mircuda_buffer *arrays[MC_WORKLOAD_ARRAYS];
    size_t scratch_bytes;
    int64_t copy_bytes;
    int copies; // of the weights, counting the caller's
};

// Close it even after a failure.
mircuda_status mc_workload_open(struct mc_workload *work);
void mc_workload_close(struct mc_workload *work);

// How many calls it takes to push the first one's weights out of L2.
int mc_workload_lap(const struct mc_workload *work);

// With `apart`, no call overlaps the one before.
mircuda_status mc_workload_capture(const struct mc_workload *work, int calls, bool apart,
                                   mircuda_graph **graph);

// Runs the first call, and copies its output to the host. What it does not write is NaN.
size_t mc_workload_output_bytes(const struct mc_workload *work);
mircuda_status mc_workload_run(const struct mc_workload *work, void *output);

#endif
