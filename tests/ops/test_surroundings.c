// Every operation beside a capture, and under the switch for chaining.
#include "harness/mock_scenarios.h"
#include "mock/fixture.h"

// From opening a device to closing it.
static void run_scenario(int index, const struct mircuda_device_params *params)
{
    struct job job = {index};
    assert_ok(mircuda_device_open(params, &job.device));
    assert_ok(scenario_open(&job));
    assert_ok(scenario_run(&job, job.stream));
    op_close(&job);
    mircuda_device_close(job.device);
}

static mircuda_status run_elsewhere(void *index, void *captured)
{
    (void)captured;
    run_scenario(*(int *)index, NULL);
    return MIRCUDA_OK;
}

static void no_work_on_another_stream_spoils_a_capture(void **state)
{
    (void)state;
    for (int i = 0; i < OPERATION_CASES; i++) {
        mircuda_graph *graph;
        assert_ok(mircuda_graph_capture(
            device, mircuda_graph_params(MIRCUDA_CAPTURE_GLOBAL, stream, run_elsewhere, &i),
            &graph));
        mircuda_graph_destroy(graph);
    }
}

static int chained_launches;

static void count_chained(const struct mock_launch *launch, const void *args)
{
    (void)args;
    chained_launches += launch->chained;
}

static void one_switch_unchains_every_launch(void **state)
{
    (void)state;
    mock.on_launch = count_chained;
    for (int i = 0; i < 2 * OPERATION_CASES; i++) {
        const bool off = i % 2;
        chained_launches = 0;
        run_scenario(i / 2, mircuda_device_params(.no_chaining = off));
        if (off != !chained_launches)
            stop_test("%s: %d chained launches with chaining %s", operation_case(i / 2).kind->name,
                      chained_launches, off ? "off" : "on");
    }
}

// As Jetson Thor does.
static void a_card_that_reports_no_memory_rate_runs_every_operation(void **state)
{
    (void)state;
    mock.no_memory_rate = true;
    for (int i = 0; i < OPERATION_CASES; i++)
        run_scenario(i, NULL);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        mock_test(no_work_on_another_stream_spoils_a_capture),
        mock_test(a_card_that_reports_no_memory_rate_runs_every_operation),
        mock_test(one_switch_unchains_every_launch),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
