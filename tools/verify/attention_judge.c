// Holds what attention left in its output and its cache against the reference.
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#include "verify/attention.h"

// The sample of heads is sized for this many elements of keys, about a second on one core.
enum { KEY_BUDGET = 1 << 26, FEWEST_SAMPLES = 32 };

struct mircuda_attention_call attention_host_call(const struct attention_run *run)
{
    void *at[ATTENTION_ARRAYS];
    for (enum attention_array i = 0; i < ATTENTION_ARRAYS; i++)
        at[i] = guarded_row(i == ATTENTION_CACHE ? &run->cache_before : &run->arrays[i], 0);
    return attention_bind(run, at);
}

// Where the reference has NaN, so must the result.
static void compare_element(struct reference_tally *tally, int64_t row, int64_t column, double got,
                            struct reference_value value)
{
    if (!isnan(value.exact) || !isnan(got))
        reference_compare(tally, row, column, got, value);
}

static int64_t count_samples(const struct reference_attention *attention)
{
    const struct mircuda_attention_params *params = attention->params;
    const int64_t heads = attention->call->tokens * params->heads;
    double cost = 1;
    for (int64_t token = 0; token < attention->call->tokens; token++) {
        const int32_t seen = reference_token_place(attention, token).position + 1;
        cost += (double)(params->window ? MIN(seen, params->window) : seen) * params->heads *
                params->head_size;
    }
    return (int64_t)fmin((double)heads, fmax((double)heads * KEY_BUDGET / cost, FEWEST_SAMPLES));
}

static struct trial_verdict compare_output(const struct reference_attention *attention,
                                           const struct attention_run *run)
{
    const struct guarded *output = &run->arrays[ATTENTION_OUTPUT];
    const int64_t heads = attention->params->heads, size = attention->params->head_size;
    const int64_t count = count_samples(attention);
    int64_t *sample = trial_sample(output->rows * heads, count, run->asked.seed);
    struct reference_value *values = allocate(count * size, sizeof *values);
#pragma omp parallel for schedule(dynamic)
    for (int64_t i = 0; i < count; i++)
        reference_attend(attention, sample[i] / heads, sample[i] % heads, values + i * size);

    struct reference_tally tally = {0};
    for (int64_t head = 0, i = 0; head < output->rows * heads; head++) {
        const bool sampled = i < count && sample[i] == head;
        for (int64_t j = 0; j < size; j++) {
            const int64_t token = head / heads, column = head % heads * size + j;
            const double got = element_load(guarded_row(output, token), output->dtype, column);
            if (sampled)
                compare_element(&tally, token, column, got, values[i * size + j]);
            else if (!isfinite(got))
                reference_compare(&tally, token, column, got, (struct reference_value){0});
        }
        i += sampled;
    }
    free(values);
    free(sample);
    return trial_summary(&tally, reference_attention_l2_limit(attention->params));
}

// Compares a token's keys or values in `cache`, and then gives them their earlier bits again.
static void take_back(const struct reference_attention *attention, const struct attention_run *run,
                      int64_t token, bool key, struct guarded *cache, struct reference_tally *tally)
{
    const struct mircuda_attention_call *call = attention->call;
    const struct reference_place place = reference_token_place(attention, token);
    const int64_t size = attention->params->head_size;
    for (int32_t head = 0; place.sequence >= 0 && head < attention->params->kv_heads; head++) {
        const int64_t index =
            reference_cache_index(attention, place.sequence, place.position, head);
        if (index < 0)
            return;
        const uint16_t *before = (uint16_t *)(key ? call->key_cache : call->value_cache) + index;
        void *now = cache->mirror + ((const unsigned char *)before - run->cache_before.mirror);
        struct reference_value values[REFERENCE_LARGEST_HEAD];
        (key ? reference_new_key : reference_new_value)(attention, token, head, values);
        for (int64_t i = 0; i < size; i++)
            compare_element(tally, token, head * size + i, element_load(now, cache->dtype, i),
                            values[i]);
        memcpy(now, before, size * sizeof *before);
    }
}

static struct trial_verdict compare_cache(const struct reference_attention *attention,
                                          const struct attention_run *run)
{
    struct guarded cache = guarded_snapshot(&run->arrays[ATTENTION_CACHE]);
    struct trial_verdict verdict = {.passed = true};
    for (int key = 0; key < 2 && verdict.passed; key++) {
        struct reference_tally tally = {0};
        for (int64_t token = 0; token < attention->call->tokens; token++)
            take_back(attention, run, token, key, &cache, &tally);
        verdict.passed = !tally.wrong;
        snprintf(verdict.text, sizeof verdict.text, "appended %s: %.480s", key ? "keys" : "values",
                 trial_summary(&tally, INFINITY).text);
    }
    if (verdict.passed && memcmp(cache.mirror, run->cache_before.mirror, cache.bytes) != 0)
        verdict = (struct trial_verdict){.text = "wrote outside the cache's appended rows"};
    guarded_destroy(&cache);
    return verdict;
}

struct trial_verdict attention_judge(const struct attention_trial *trial, struct attention_run *run)
{
    for (enum attention_array i = ATTENTION_CACHE; i <= ATTENTION_SCRATCH; i++) {
        const mircuda_status status = guarded_download(&run->arrays[i]);
        if (status)
            return trial_failure(status);
    }
    const struct mircuda_attention_call call = attention_host_call(run);
    const struct reference_attention attention = {&trial->params, &call};
    const struct trial_verdict output = compare_output(&attention, run);
    struct trial_verdict cache = compare_cache(&attention, run);
    cache.error = output.error;
    return trial_overrun(cache.passed ? output : cache,
                         !guarded_intact(&run->arrays[ATTENTION_OUTPUT])    ? "the output's rows"
                         : !guarded_intact(&run->arrays[ATTENTION_SCRATCH]) ? "the scratch"
                                                                            : NULL);
}

struct trial_verdict attention_check(const struct attention_trial *trial,
                                     const struct attention_call *call)
{
    struct attention_run run;
    mircuda_status status = attention_begin(trial, call, &run);
    if (!status)
        status = mircuda_attention_run(trial->attention, &run.call);
    const struct trial_verdict verdict =
        status ? trial_failure(status) : attention_judge(trial, &run);
    attention_end(&run);
    return verdict;
}
