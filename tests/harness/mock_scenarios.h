// Every operation from its creation to its launches, on the mock driver. A tour asserts nothing,
// so any thread may take one.
#ifndef TEST_MOCK_SCENARIOS_H
#define TEST_MOCK_SCENARIOS_H

#include "mircuda/mircuda.h"

struct tour {
    mircuda_device *device;
    void *stream;

    // A call that fails is noted here and made once more. If that fails too, the tour stops.
    int failures;
    mircuda_status failure;
    char message[1024];

    mircuda_layout *up_layout, *down_layout;
    mircuda_weights *weights, *shared_up, *shared_down;
    mircuda_bank *up, *down;
    mircuda_linear *linear;
    mircuda_dequantize *dequantize;
    mircuda_normalize *normalize;
    mircuda_select *select;
    mircuda_experts *gated, *reduce;
    mircuda_moe *moe;
    mircuda_fp8 *fp8;
    mircuda_head *head;
};

struct route {
    const char *name;
    mircuda_status (*prepare)(struct tour *tour);
    mircuda_status (*run)(struct tour *tour); // changes none of the objects
};

enum { ROUTES = 7 };
extern const struct route routes[ROUTES];

// Destroys what was prepared, and leaves the device and the stream.
void tour_end(struct tour *tour);

// A small matrix in host memory, which is never freed.
const struct mircuda_matrix *tour_matrix(void);

#endif
