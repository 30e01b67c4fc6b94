// Selecting alone.
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "verify/moe.h"

static void fill_vector(struct guarded *vector, double mean, double deviation, uint64_t seed)
{
    for (int64_t e = 0; e < vector->columns; e++)
        element_store(guarded_row(vector, 0), vector->dtype, e,
                      mean + deviation * random_bell(random_bits(seed, e)));
}

mircuda_status select_open(struct select_trial *trial, mircuda_device *device, void *stream,
                           struct mircuda_select_params params, int64_t tokens,
                           enum moe_spread spread)
{
    *trial = (struct select_trial){*params.routing, params};
    struct mircuda_routing *routing = &trial->routing;
    routing->struct_size = sizeof *routing;
    trial->params.struct_size = sizeof params;
    trial->params.routing = routing;
    RETURN_IF_FAILED(mircuda_select_create(device, &trial->params, &trial->select));
    const struct {
        struct guarded *array;
        mircuda_dtype dtype;
        int64_t rows, columns;
    } shapes[] = {
        {&trial->scores, MIRCUDA_F32, tokens, routing->experts},
        {&trial->choice_bias, routing->choice_bias_dtype, 1, routing->experts},
        {&trial->expert_scale, routing->expert_scale_dtype, 1, routing->experts},
        {&trial->ids, MIRCUDA_I32, tokens, routing->top_k},
        {&trial->weights, params.weight_dtype, tokens, routing->top_k},
    };
    for (size_t i = 0; i < sizeof shapes / sizeof *shapes; i++)
        if (shapes[i].dtype)
            RETURN_IF_FAILED(guarded_create(shapes[i].array, device, stream, shapes[i].dtype,
                                            shapes[i].rows, shapes[i].columns,
                                            (struct placement){0}));
    moe_randomize(&trial->scores, 0, spread);
    fill_vector(&trial->choice_bias, 0, random_choice_bias_size(routing), 1);
    fill_vector(&trial->expert_scale, 1, 0.25, 2);
    trial->call =
        *mircuda_select_call(.tokens = tokens, .scores = trial->scores.data,
                             .choice_bias = trial->choice_bias.data,
                             .expert_scale = trial->expert_scale.data, .ids = trial->ids.data,
                             .weights = trial->weights.data, .stream = stream);
    return select_upload(trial);
}

mircuda_status select_upload(struct select_trial *trial)
{
    guarded_poison(&trial->ids);
    guarded_poison(&trial->weights);
    RETURN_IF_FAILED(guarded_upload(&trial->scores));
    RETURN_IF_FAILED(guarded_upload(&trial->choice_bias));
    RETURN_IF_FAILED(guarded_upload(&trial->expert_scale));
    RETURN_IF_FAILED(guarded_upload(&trial->ids));
    return guarded_upload(&trial->weights);
}

struct trial_verdict select_compare(const struct guarded *ids, const struct guarded *weights,
                                    const struct reference_route *route, const int64_t *tokens,
                                    int64_t count)
{
    struct reference_tally tally = {0};
    for (int64_t pair = 0; pair < count * ids->columns; pair++) {
        const int64_t token = tokens ? tokens[pair / ids->columns] : pair / ids->columns,
                      slot = pair % ids->columns;
        const int32_t id = ((const int32_t *)guarded_row(ids, token))[slot];
        if (id != route->ids[pair]) {
            struct trial_verdict verdict = {.error = NAN};
            snprintf(verdict.text, sizeof verdict.text,
                     "id [%" PRId64 ", %" PRId64 "] is %d for %d", token, slot, id,
                     route->ids[pair]);
            return verdict;
        }
        reference_compare(&tally, token, slot,
                          element_load(guarded_row(weights, token), weights->dtype, slot),
                          route->weights[pair]);
    }
    const struct trial_verdict summary = trial_summary(&tally, INFINITY);
    struct trial_verdict verdict = summary;
    snprintf(verdict.text, sizeof verdict.text, "weights: %.400s", summary.text);
    return verdict;
}

struct trial_verdict select_judge(struct select_trial *trial)
{
    mircuda_status status = guarded_download(&trial->ids);
    if (!status)
        status = guarded_download(&trial->weights);
    if (status)
        return trial_failure(status);
    const int64_t tokens = trial->scores.rows, experts = trial->scores.columns;
    struct reference_value *scores =
        reference_values(guarded_row(&trial->scores, 0), MIRCUDA_F32, tokens * experts);
    struct reference_route route = reference_select(
        &trial->params,
        mircuda_select_call(.tokens = tokens, .choice_bias = guarded_row(&trial->choice_bias, 0),
                            .expert_scale = guarded_row(&trial->expert_scale, 0),
                            .ids = guarded_row(&trial->ids, 0)),
        scores, experts);
    const struct trial_verdict verdict =
        select_compare(&trial->ids, &trial->weights, &route, NULL, tokens);
    reference_route_free(&route);
    free(scores);
    return trial_overrun(verdict, !guarded_intact(&trial->ids)       ? "the ids"
                                  : !guarded_intact(&trial->weights) ? "the weights"
                                                                     : NULL);
}

void select_close(struct select_trial *trial)
{
    guarded_destroy(&trial->scores);
    guarded_destroy(&trial->choice_bias);
    guarded_destroy(&trial->expert_scale);
    guarded_destroy(&trial->ids);
    guarded_destroy(&trial->weights);
    mircuda_select_destroy(trial->select);
    *trial = (struct select_trial){0};
}
