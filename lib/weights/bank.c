#include <stdlib.h>

#include "mircuda/router.h"
#include "weights/weights.h"

mircuda_status mircuda_bank_create(mircuda_device *device, const struct mircuda_bank_params *params,
                                   mircuda_bank **bank)
{
    REQUIRE_GIVEN(bank);
    *bank = NULL;
    TRY(mc_require_gpu(device));
    struct mircuda_bank_params options;
    TRY(READ_PARAMS(options, params));
    const mircuda_layout *layout = options.layout;
    REQUIRE_GIVEN(layout);
    REQUIRE(layout->gated || layout->part_count == 1,
            "layout: expected a gated pair or one matrix, got %d that differ", layout->part_count);
    REQUIRE(options.first_expert >= 0 && options.first_expert < MIRCUDA_MAX_EXPERTS,
            "first_expert: expected 0 to %d, got %d", MIRCUDA_MAX_EXPERTS - 1,
            options.first_expert);
    const int most = MIRCUDA_MAX_EXPERTS - options.first_expert;
    REQUIRE(options.experts >= 1 && options.experts <= most, "experts: expected 1 to %d, got %d",
            most, options.experts);
    mircuda_bank *made = calloc(1, sizeof *made + options.experts * sizeof *made->filled);
    if (!made)
        return OUT_OF_MEMORY;
    made->first_expert = options.first_expert;
    made->experts = made->unfilled = options.experts;
    mircuda_status status = mc_weights_init(&made->weights, device, layout, options.experts,
                                            options.memory, options.memory_bytes, options.stream);
    // Experts may be filled, and the bank is freed, on other streams than the one that allocates.
    if (!status && !options.memory)
        status = CU_ON(device, StreamSynchronize, options.stream);
    if (status)
        mircuda_bank_destroy(made);
    else
        *bank = made;
    return status;
}

static mircuda_status fill(mircuda_bank *bank, int index, const struct mc_packing *packing)
{
    const int64_t first_input = packing->params.first_input;
    REQUIRE(bank->unfilled == bank->experts || first_input == bank->first_input,
            "first_input: expected %" PRId64 " like the other experts', got %" PRId64,
            bank->first_input, first_input);
    mircuda_weights expert = bank->weights;
    expert.memory += index * expert.layout.bytes;
    if (mc_require_layout(&expert.layout, &packing->layout))
        return FAIL(MIRCUDA_ERROR_ARGUMENT,
                    "expert %d: %s; mircuda_layout_merge() makes a layout that holds every expert",
                    bank->first_expert + index, mircuda_last_error());
    const mircuda_status status = mc_weights_fill(&expert, packing);
    if (expert.incomplete) {
        bank->unfilled += bank->filled[index];
        bank->filled[index] = false;
    }
    TRY(status);
    bank->first_input = first_input;
    bank->unfilled -= !bank->filled[index];
    bank->filled[index] = true;
    return MIRCUDA_OK;
}

mircuda_status mircuda_bank_fill(mircuda_bank *bank, int32_t expert,
                                 const struct mircuda_weights_params *params)
{
    REQUIRE_GIVEN(bank);
    const int first = bank->first_expert;
    REQUIRE(expert >= first && expert - first < bank->experts, "expert: expected %d to %d, got %d",
            first, first + bank->experts - 1, expert);
    struct mc_packing packing;
    mircuda_status status =
        mc_packing_init(&packing, bank->weights.device, params, &bank->weights.layout);
    if (!status)
        status = fill(bank, expert - first, &packing);
    mc_packing_free(&packing);
    return status;
}

void mircuda_bank_destroy(mircuda_bank *bank)
{
    if (bank)
        mc_weights_release(&bank->weights);
    free(bank);
}

const mircuda_layout *mircuda_bank_layout(const mircuda_bank *bank)
{
    return bank ? &bank->weights.layout : NULL;
}

mircuda_status mc_require_bank(const mircuda_bank *bank, const mircuda_device *device,
                               const mircuda_layout *layout, int experts)
{
    REQUIRE_GIVEN(bank);
    TRY(mc_require_weights(&bank->weights, device, layout));
    REQUIRE(bank->experts == experts, "bank: expected %d experts, got %d", experts, bank->experts);
    REQUIRE(!bank->unfilled, "bank: %d of its %d experts have not been filled", bank->unfilled,
            experts);
    return MIRCUDA_OK;
}
