// Every operation behind one interface, for tests of what goes on around a call. Other tests hold
// the operations against the reference. These ask only for the bits of an undisturbed call.
#ifndef TEST_RIGS_H
#define TEST_RIGS_H

#include "harness/launching.h"

enum { RIGS = 11, RIG_MAX_TOKENS = 50 };

struct rig {
    struct job *job; // holds the weights and the stream
    const struct rig_kind *kind;
    mircuda_experts *experts;
    mircuda_select *select;
    mircuda_normalize *normalize;
    mircuda_dequantize *dequantize;
    mircuda_fp8 *fp8;
    mircuda_head *head;
};

// Prepares the operation of the job's index. Close the rig after a failure too.
bool rig_open(struct rig *rig, struct job *job);
void rig_close(struct rig *rig);

struct rig_call {
    const struct rig *rig;
    int64_t tokens;
    struct guarded inputs, outputs, scratch; // a row of bytes each, which holds all such arrays
    struct guarded expected;
    const void *read_from; // the inputs, or a copy of them
};

// Draws the inputs, runs the call for its expected outputs, and poisons those and the scratch.
// End the call after a failure too.
bool rig_begin(struct rig_call *call, const struct rig *rig, int64_t tokens, uint64_t seed);
void rig_end(struct rig_call *call);

mircuda_status rig_enqueue(void *call, void *stream);

// The work must have finished, unless it is on the job's stream. A failure's line ends in `when`.
bool rig_judge(struct rig_call *call, const char *when);
bool rig_poison(struct rig_call *call);

#endif
