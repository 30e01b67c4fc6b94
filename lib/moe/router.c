// The router's separate operations: select and normalize.
#include <math.h>
#include <stdlib.h>

#include "moe/routing.h"
#include "runtime/device.h"
#include "runtime/numbers.h"

MIRCUDA_EXPORT_STRUCT(normalize, normalize_args, NULL)

enum { MOST_TOKENS = 1 << 30, WIDEST = 1 << 24 };

struct mircuda_select {
    mircuda_device *device;
    struct mircuda_routing routing;
    mircuda_dtype weight_dtype;
    struct route_tokens_kernel kernel;
};

struct mircuda_normalize {
    mircuda_device *device;
    struct mircuda_normalize_params params;
    struct normalize_kernel kernel;
};

mircuda_status mircuda_select_create(mircuda_device *device,
                                     const struct mircuda_select_params *params,
                                     mircuda_select **select)
{
    REQUIRE_GIVEN(select);
    *select = NULL;
    struct mircuda_select_params options;
    TRY(READ_PARAMS(options, params));
    TRY(mc_require_float_type("weight_dtype", options.weight_dtype));
    mircuda_select made = {device, .weight_dtype = options.weight_dtype};
    TRY(mc_read_routing(&made.routing, options.routing));
    struct mc_selection selection = mc_selection_of(&made.routing, options.weight_dtype);
    selection.rounds_scores = options.round_scores;
    TRY(mc_route_load(device, &selection, false, &made.kernel));
    if (!(*select = malloc(sizeof made)))
        return OUT_OF_MEMORY;
    **select = made;
    mc_device_retain(device);
    return MIRCUDA_OK;
}

void mircuda_select_destroy(mircuda_select *select)
{
    if (select)
        mircuda_device_close(select->device);
    free(select);
}

mircuda_status mircuda_select_run(const mircuda_select *select,
                                  const struct mircuda_select_call *call)
{
    REQUIRE_GIVEN(select);
    struct mircuda_select_call given;
    TRY(READ_PARAMS(given, call));
    if (given.tokens == 0)
        return MIRCUDA_OK;
    TRY(mc_check_tokens(given.tokens, MOST_TOKENS));
    const struct mircuda_routing *routing = &select->routing;
    struct mc_rows arrays[] = {
        {"ids", given.ids, given.tokens, routing->top_k, 0, 4},
        {"weights", given.weights, given.tokens, routing->top_k, 0,
         type_bits(select->weight_dtype) / 8},
        {"scores", given.scores, given.tokens, routing->experts, 0, 4},
    };
    for (size_t i = 0; i < COUNT_OF(arrays); i++)
        TRY(mc_check_rows(&arrays[i]));
    TRY(mc_require_all_apart(arrays, 2, COUNT_OF(arrays)));
    struct route_args args = {0};
    TRY(mc_route_of(routing, given.choice_bias, given.expert_scale, &args.route));
    args.route.scores = given.scores;
    args.route.score_stride = routing->experts;
    args.route.ids = given.ids;
    args.route.weights = given.weights;
    args.route.tokens = (int)given.tokens;
    return mc_route_launch(select->kernel, true, false, &args, given.stream);
}

mircuda_status mircuda_normalize_create(mircuda_device *device,
                                        const struct mircuda_normalize_params *params,
                                        mircuda_normalize **normalize)
{
    REQUIRE_GIVEN(normalize);
    *normalize = NULL;
    mircuda_normalize made = {device};
    const struct mircuda_normalize_params *options = &made.params;
    TRY(READ_PARAMS(made.params, params));
    TRY(mc_require_float_type("dtype", options->dtype));
    REQUIRE(options->width >= 1 && options->width <= WIDEST,
            "width: expected 1 to %d, got %" PRId64, WIDEST, options->width);
    REQUIRE(isfinite(options->epsilon) && options->epsilon >= 0,
            "epsilon: expected a finite number of at least 0, got %g", options->epsilon);
    REQUIRE(isfinite(options->multiplier), "multiplier: expected a finite number, got %g",
            options->multiplier);
    const struct mc_config config = {.input_type = options->dtype,
                                     .operand_type =
                                         options->dtype == MIRCUDA_F16 ? TYPE_F16 : TYPE_BF16,
                                     .gather = options->width % 8,
                                     .norm = true};
    TRY(normalize_load(device, MC_SPEC("moe/normalize.cu", config), &made.kernel));
    if (!(*normalize = malloc(sizeof made)))
        return OUT_OF_MEMORY;
    **normalize = made;
    mc_device_retain(device);
    return MIRCUDA_OK;
}

void mircuda_normalize_destroy(mircuda_normalize *normalize)
{
    if (normalize)
        mircuda_device_close(normalize->device);
    free(normalize);
}

mircuda_status mircuda_normalize_run(const mircuda_normalize *normalize,
                                     const struct mircuda_normalize_call *call)
{
    REQUIRE_GIVEN(normalize);
    struct mircuda_normalize_call given;
    TRY(READ_PARAMS(given, call));
    if (given.tokens == 0)
        return MIRCUDA_OK;
    TRY(mc_check_tokens(given.tokens, MOST_TOKENS));
    const struct mircuda_normalize_params *options = &normalize->params;
    const int width = (int)options->width, bytes = type_bits(options->dtype) / 8;
    struct mc_rows arrays[] = {
        {"output", given.output, given.tokens, width, 0, bytes},
        {"input", given.input, given.tokens, width, 0, bytes},
        {"scale", given.scale, 1, width, 0, bytes},
    };
    for (size_t i = 0; i < COUNT_OF(arrays); i++) {
        TRY(mc_check_rows(&arrays[i]));
        TRY(mc_require_vector_rows(&arrays[i]));
    }
    TRY(mc_require_all_apart(arrays, 1, COUNT_OF(arrays)));
    const struct normalize_args args = {
        {given.input, width, .norm_weight = given.scale, .width = width,
         .norm_epsilon = options->epsilon},
        given.output,
        options->multiplier,
    };
    return normalize_launch(normalize->kernel,
                            mircuda_launch(.grid = {given.tokens}, .block = {INPUT_PASS_THREADS},
                                           .stream = given.stream, .chained = true),
                            args);
}
