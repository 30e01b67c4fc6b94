// The separate expert operations.
#include "mircuda/experts.h"

#include <stdlib.h>

#include "moe/expert_gemms.h"
#include "runtime/numbers.h"

struct mircuda_experts {
    mircuda_experts_kind kind;
    struct mc_expert_gemms gemms;
};

static mircuda_status check_params(struct mircuda_experts_params *params)
{
    const mircuda_layout *layout = params->layout;
    REQUIRE_GIVEN(layout);
    REQUIRE(params->kind >= MIRCUDA_EXPERTS_PAIR && params->kind <= MIRCUDA_EXPERTS_REDUCE,
            "kind: expected PAIR, GATED or REDUCE, got %d", params->kind);
    const bool reduces = params->kind == MIRCUDA_EXPERTS_REDUCE;
    REQUIRE(reduces ? !layout->gated && layout->part_count == 1 : layout->gated,
            "layout: expected %s for this kind", reduces ? "one matrix" : "a gated pair");
    REQUIRE(params->experts >= 1 && params->experts <= MIRCUDA_MAX_EXPERTS,
            "experts: expected 1 to %d, got %d", MIRCUDA_MAX_EXPERTS, params->experts);
    REQUIRE(params->slots >= 1 && params->slots <= MIRCUDA_MAX_EXPERTS,
            "slots: expected 1 to %d, got %d", MIRCUDA_MAX_EXPERTS, params->slots);
    TRY(mc_require_half_type("dtype", params->dtype));
    if (params->kind == MIRCUDA_EXPERTS_GATED)
        TRY(mc_check_activation(layout, params->activation, params->activation_limit));
    else
        REQUIRE(!params->activation, "activation: expected none for this kind, got %d",
                params->activation);
    return mc_check_max_tokens(&params->max_tokens, params->slots);
}

mircuda_status mircuda_experts_create(mircuda_device *device,
                                      const struct mircuda_experts_params *params,
                                      mircuda_experts **experts)
{
    REQUIRE_GIVEN(experts);
    *experts = NULL;
    REQUIRE_GIVEN(device);
    struct mircuda_experts_params options;
    TRY(READ_PARAMS(options, params));
    TRY(check_params(&options));
    mircuda_experts *made = malloc(sizeof *made);
    if (!made)
        return OUT_OF_MEMORY;
    made->kind = options.kind;
    made->gemms = (struct mc_expert_gemms){
        .device = mc_device_retain(device),
        .selection = {options.slots, options.dtype},
        .experts = options.experts,
        .all_experts = options.experts,
        .dtype = options.dtype,
        .activation = options.activation,
        .activations = MIRCUDA_ACTIVATIONS_16_BITS,
        .max_tokens = (int)options.max_tokens,
        .activation_limit = options.activation_limit,
    };
    *(options.kind == MIRCUDA_EXPERTS_REDUCE ? &made->gemms.down : &made->gemms.up) =
        *options.layout;
    const mircuda_status status = mc_expert_gemms_prepare(&made->gemms);
    if (status)
        mircuda_experts_destroy(made);
    else
        *experts = made;
    return status;
}

void mircuda_experts_destroy(mircuda_experts *experts)
{
    if (!experts)
        return;
    mc_expert_gemms_free(&experts->gemms);
    mircuda_device_close(experts->gemms.device);
    free(experts);
}

size_t mircuda_experts_scratch_bytes(const mircuda_experts *experts, int64_t tokens)
{
    return experts ? mc_expert_gemms_scratch_bytes(&experts->gemms, tokens) : 0;
}

mircuda_status mircuda_experts_run(const mircuda_experts *experts,
                                   const struct mircuda_experts_call *call)
{
    REQUIRE_GIVEN(experts);
    struct mircuda_experts_call given;
    TRY(READ_PARAMS(given, call));
    if (given.tokens == 0)
        return MIRCUDA_OK;
    const struct mc_expert_gemms *gemms = &experts->gemms;
    const bool reduces = experts->kind == MIRCUDA_EXPERTS_REDUCE;
    const mircuda_layout *layout = reduces ? &gemms->down : &gemms->up;
    TRY(mc_require_bank(given.bank, gemms->device, layout, gemms->experts));
    TRY(mc_check_tokens(given.tokens, gemms->max_tokens));

    const int64_t pairs = given.tokens * gemms->selection.slots,
                  width = mircuda_layout_outputs(layout);
    enum { OUTPUT, UP_OUTPUT, SCRATCH, INPUT, IDS, WEIGHTS };
    struct mc_rows arrays[] = {
        [OUTPUT] = {"output", given.output, reduces ? given.tokens : pairs, width, 0, 2},
        [UP_OUTPUT] = {"up_output", given.up_output, pairs, width, 0, 2},
        [INPUT] = {"input", given.input, reduces ? pairs : given.tokens, layout->inputs, 0, 2},
        [IDS] = {"ids", given.ids, 1, pairs, 0, 4},
        [WEIGHTS] = {"weights", given.weights, 1, pairs, 0, 2},
    };
    TRY(mc_check_rows(&arrays[OUTPUT]));
    TRY(mc_check_optional(&arrays[UP_OUTPUT], experts->kind == MIRCUDA_EXPERTS_PAIR));
    TRY(mc_check_scratch(&arrays[SCRATCH], given.scratch, given.scratch_bytes,
                         mc_expert_gemms_scratch_bytes(gemms, given.tokens)));
    TRY(mc_check_rows(&arrays[INPUT]));
    TRY(mc_require_vector_rows(&arrays[INPUT]));
    TRY(mc_check_rows(&arrays[IDS]));
    TRY(mc_check_optional(&arrays[WEIGHTS], reduces));
    TRY(mc_require_all_apart(arrays, INPUT, COUNT_OF(arrays)));

    return mc_expert_gemms_run(
        gemms, &(struct mc_expert_call){
                   .up = reduces ? NULL : given.bank,
                   .down = reduces ? given.bank : NULL,
                   .route = {.ids = (int *)given.ids,
                             .weights = (void *)given.weights,
                             .tokens = (int)given.tokens,
                             .first_expert = given.bank->first_expert,
                             .experts = gemms->experts},
                   .input = given.input,
                   .input_stride = layout->inputs,
                   .to = {.output = given.output, .output_stride = width, .width = (int)width},
                   .up_output = given.up_output,
                   .scratch = given.scratch,
                   .stream = given.stream,
               });
}
