// Fails one of the things that the library asks for. The program must link the static library.
#ifndef MC_MOCK_FAULTS_H
#define MC_MOCK_FAULTS_H

#include <stdbool.h>

#include "mircuda/mircuda.h"

enum fault {
    FAULT_DRIVER,     // as mock.fail_call
    FAULT_ALLOCATION, // of host memory; what then leaks there shows under scripts/sanitize
    FAULT_THREAD,
    FAULT_COMPILE, // a kernel is missing from the disk cache, and NVRTC refuses it
};

// Fails the n-th of that kind from now, on whichever thread.
void fault_arm(enum fault kind, int n);

// Returns whether there was an n-th.
bool fault_disarm(void);

// Fails the test unless a fault that struck shows in `status` and `message`, or is one that the
// library may make good. `device` must have been opened after the last fault.
void assert_fault_handled(bool struck, mircuda_status status, const char *message,
                          mircuda_device *device);

#endif
