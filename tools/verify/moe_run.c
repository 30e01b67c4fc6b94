// The arrays of one call of a mixture of experts, and what goes into them.
#include <math.h>
#include <string.h>
#include <sys/param.h>

#include "verify/moe.h"

void moe_randomize(struct guarded *rows, uint64_t seed, enum moe_spread spread)
{
    // Scores are F32. Inputs must still differ, or one token could pass for another.
    const double shared_variance[SPREADS] = {0, 0.5, rows->dtype == MIRCUDA_F32 ? 1 : 0.98};
    const double common = sqrt(shared_variance[spread]), own = sqrt(1 - shared_variance[spread]);
#pragma omp parallel for if (rows->rows * rows->columns > 1 << 18)
    for (int64_t token = 0; token < rows->rows; token++) {
        // Tokens differ in size, so that one token's norm or weights do not fit another.
        const uint64_t token_seed = random_bits(seed, token);
        const double size = exp2(random_uniform(token_seed) - 0.5);
        void *row = guarded_row(rows, token);
        for (int64_t i = 0; i < rows->columns; i++)
            element_store(row, rows->dtype, i,
                          size * (own * random_bell(random_bits(token_seed, i)) +
                                  common * random_bell(random_bits(~seed, i))));
    }
}

void moe_random_route(struct guarded *ids, struct guarded *weights, int32_t experts, uint64_t seed,
                      enum moe_spread spread, bool skips)
{
    const int32_t outside[] = {-1, experts, INT32_MAX, INT32_MIN};
    for (int64_t pair = 0; pair < ids->rows * ids->columns; pair++) {
        const uint64_t bits = random_bits(seed, pair);
        const double place =
            random_uniform(spread == SPREAD_ALL_ON_ONE ? random_bits(~seed, 0) : bits);
        const bool skipped = skips && bits % 4 == 0;
        ((int32_t *)guarded_row(ids, 0))[pair] =
            skipped ? outside[bits / 4 % 4]
                    : (int32_t)(pow(place, spread == SPREAD_SKEWED ? 4 : 1) * experts);
        element_store(guarded_row(weights, 0), weights->dtype, pair,
                      skipped ? NAN
                              : (0.25 + random_uniform(random_bits(bits, 0))) / sqrt(ids->columns));
    }
}

void moe_draw(const struct moe_trial *trial, struct moe_run *run)
{
    const struct moe_call *asked = &run->asked;
    const struct mircuda_moe_params *params = &trial->plan.params;
    const enum moe_array ranked = params->start != MIRCUDA_MOE_FROM_INPUT ? MOE_SCORES
                                  : asked->router_input                   ? MOE_ROUTER_INPUT
                                                                          : MOE_INPUT;
    for (enum moe_array i = 0; i < MOE_IDS; i++) {
        const enum moe_array like = i == MOE_RESIDUAL && asked->over_input ? MOE_INPUT : i;
        moe_randomize(&run->arrays[i], random_bits(asked->seed, like),
                      like == ranked ? asked->spread : SPREAD_UNIFORM);
    }
    if (params->start == MIRCUDA_MOE_FROM_IDS)
        moe_random_route(&run->arrays[MOE_IDS], &run->arrays[MOE_WEIGHTS], params->routing->experts,
                         random_bits(asked->seed, MOE_IDS), asked->spread, asked->skips);
}

mircuda_status moe_upload(const struct moe_trial *trial, struct moe_run *run)
{
    const bool from_ids = trial->plan.params.start == MIRCUDA_MOE_FROM_IDS;
    for (enum moe_array i = from_ids ? MOE_OUTPUT : MOE_IDS; i < MOE_ARRAYS; i++)
        guarded_poison(&run->arrays[i]);
    const struct guarded *output = &run->arrays[MOE_OUTPUT];
    for (int64_t token = 0; run->asked.in_place && token < output->rows; token++)
        memcpy(guarded_row(output, token), guarded_row(&run->arrays[MOE_RESIDUAL], token),
               guarded_row_bytes(output));
    for (enum moe_array i = 0; i < MOE_ARRAYS; i++)
        RETURN_IF_FAILED(guarded_upload(&run->arrays[i]));
    return MIRCUDA_OK;
}

struct mircuda_moe_call moe_batch(const struct moe_run *run, const struct packed_block *packed,
                                  int64_t batch)
{
    const struct guarded *arrays = run->arrays;
    void *at[MOE_ARRAYS] = {[MOE_SCRATCH] = arrays[MOE_SCRATCH].data};
    for (enum moe_array i = 0; i < MOE_SCRATCH; i++)
        if (arrays[i].data)
            at[i] = (char *)arrays[i].data + batch * run->asked.tokens * arrays[i].stride *
                                                 mircuda_dtype_size(arrays[i].dtype);
    const enum moe_array input = run->asked.over_input ? MOE_OUTPUT : MOE_INPUT;
    const enum moe_array residual = run->asked.in_place ? MOE_OUTPUT : MOE_RESIDUAL;
    struct mircuda_moe_call call = packed->call;
    call.tokens = run->asked.tokens;
    call.input = at[input];
    call.input_stride = guarded_stride_argument(&arrays[input]);
    call.router_input = at[MOE_ROUTER_INPUT];
    call.router_input_stride = guarded_stride_argument(&arrays[MOE_ROUTER_INPUT]);
    call.scores = at[MOE_SCORES];
    call.shared_gate_scores = at[MOE_GATE_SCORES];
    call.ids = at[MOE_IDS];
    call.weights = at[MOE_WEIGHTS];
    call.output = at[MOE_OUTPUT];
    call.output_stride = guarded_stride_argument(&arrays[MOE_OUTPUT]);
    call.residual = at[residual];
    call.residual_stride = guarded_stride_argument(&arrays[residual]);
    call.scratch = at[MOE_SCRATCH];
    call.scratch_bytes = arrays[MOE_SCRATCH].columns;
    return call;
}

mircuda_status moe_begin(const struct moe_trial *trial, const struct moe_call *call,
                         struct moe_run *run)
{
    const struct mircuda_moe_params *params = &trial->plan.params;
    const bool from_input = params->start == MIRCUDA_MOE_FROM_INPUT;
    *run = (struct moe_run){.asked = *call};
    run->asked.in_place &= params->residual;
    run->asked.over_input &= run->asked.in_place;
    run->asked.router_input &= from_input && (!params->rms_norm || params->router_norm);
    const int64_t hidden = mircuda_layout_inputs(params->up), top_k = params->routing->top_k;
    const struct {
        mircuda_dtype dtype;
        int64_t columns; // 0 for none
        struct placement placement;
    } shapes[MOE_ARRAYS] = {
        [MOE_INPUT] = {params->dtype, hidden, call->input},
        [MOE_ROUTER_INPUT] = {params->dtype,
                              run->asked.router_input * hidden,
                              {call->input.padding + 8}},
        [MOE_RESIDUAL] = {params->dtype, params->residual * hidden, call->residual},
        [MOE_SCORES] = {MIRCUDA_F32,
                        (params->start == MIRCUDA_MOE_FROM_SCORES) * params->routing->experts},
        [MOE_GATE_SCORES] = {MIRCUDA_F32, params->shared_gate && !from_input},
        [MOE_IDS] = {MIRCUDA_I32, top_k},
        [MOE_WEIGHTS] = {MIRCUDA_F32, top_k},
        [MOE_OUTPUT] = {params->dtype, hidden, call->output},
        [MOE_SCRATCH] = {MIRCUDA_U8, mircuda_moe_scratch_bytes(trial->moe, call->tokens)},
    };
    const int64_t rows = call->tokens * MAX(call->batches, 1);
    for (enum moe_array i = 0; i < MOE_ARRAYS; i++)
        if (shapes[i].columns)
            RETURN_IF_FAILED(guarded_create(&run->arrays[i], trial->device, trial->stream,
                                            shapes[i].dtype, i == MOE_SCRATCH ? 1 : rows,
                                            shapes[i].columns, shapes[i].placement));
    run->call = moe_batch(run, &trial->packed, 0);
    moe_draw(trial, run);
    return moe_upload(trial, run);
}

void moe_end(struct moe_run *run)
{
    for (enum moe_array i = 0; i < MOE_ARRAYS; i++)
        guarded_destroy(&run->arrays[i]);
    *run = (struct moe_run){0};
}
