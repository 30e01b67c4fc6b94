// Every operation beside a capture, and under the switch for chaining.
#include "harness/mock_scenarios.h"
#include "mock/fixture.h"

// From opening a device to closing it.
static void take_tour(const struct route *route, const struct mircuda_device_params *params)
{
    struct tour tour = {0};
    assert_ok(mircuda_device_open(params, &tour.device));
    assert_ok(mircuda_stream_create(tour.device, &tour.stream));
    assert_ok(route->prepare(&tour));
    assert_ok(route->run(&tour));
    assert_int_equal(tour.failures, 0);
    tour_end(&tour);
    mircuda_stream_destroy(tour.device, tour.stream);
    mircuda_device_close(tour.device);
}

static mircuda_status tour_elsewhere(void *route, void *captured)
{
    (void)captured;
    take_tour(route, NULL);
    return MIRCUDA_OK;
}

static void no_work_on_another_stream_spoils_a_capture(void **state)
{
    (void)state;
    for (int i = 0; i < ROUTES; i++) {
        mircuda_graph *graph;
        assert_ok(mircuda_graph_capture(device,
                                        mircuda_graph_params(MIRCUDA_CAPTURE_GLOBAL, stream,
                                                             tour_elsewhere, (void *)&routes[i]),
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
    for (int i = 0; i < 2 * ROUTES; i++) {
        const bool off = i % 2;
        chained_launches = 0;
        take_tour(&routes[i / 2], mircuda_device_params(.no_chaining = off));
        if (off != !chained_launches)
            stop_test("%s: %d chained launches with chaining %s", routes[i / 2].name,
                      chained_launches, off ? "off" : "on");
    }
}

// As Jetson Thor does.
static void a_card_that_reports_no_memory_rate_runs_every_operation(void **state)
{
    (void)state;
    mock.no_memory_rate = true;
    for (int i = 0; i < ROUTES; i++)
        take_tour(&routes[i], NULL);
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
