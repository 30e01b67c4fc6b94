// The operation cases as the tests on the mock driver take them.
#ifndef TEST_MOCK_SCENARIOS_H
#define TEST_MOCK_SCENARIOS_H

#include "harness/kernel_cases.h"

// Opens the case of the job's index, and begins a call. Close the job after a failure too.
mircuda_status scenario_open(struct job *job);

// With one token, and with the most. It changes nothing in the job.
mircuda_status scenario_run(const struct job *job, void *on_stream);

// Fills in a copy of `test` for each case, under its kind's name. The state points to its index.
void list_scenarios(struct CMUnitTest tests[OPERATION_CASES], struct CMUnitTest test);

#endif
