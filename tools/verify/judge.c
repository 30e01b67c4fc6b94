// Holds what a run left in GPU memory against the reference.
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/param.h>

#include "reference/gguf.h"
#include "verify/trial.h"

// The sample of outputs is sized for this many f64 products, about a third of a second on one core.
// Decoding a weight costs as much as using it for several tokens.
enum { PRODUCT_BUDGET = 1 << 28, DECODING_COST = 8, FEWEST_SAMPLES = 256 };

struct trial_verdict trial_failure(mircuda_status status)
{
    struct trial_verdict verdict = {.status = status, .error = NAN};
    snprintf(verdict.text, sizeof verdict.text, "%s", mircuda_last_error());
    return verdict;
}

struct trial_verdict trial_summary(const struct reference_tally *tally, double l2_limit)
{
    const struct reference_element *worst = &tally->worst;
    struct trial_verdict verdict = {.error = reference_l2_error(tally)};
    verdict.passed = !tally->wrong && verdict.error <= l2_limit;
    snprintf(verdict.text, sizeof verdict.text,
             "L2 error %.2e (limit %.1e), %" PRId64 " of %" PRId64 " out of bounds, worst [%" PRId64
             ", %" PRId64 "] is %.7g for %.7g +- %.2g",
             verdict.error, l2_limit, tally->wrong, tally->count, worst->row, worst->column,
             worst->got, worst->value.exact, worst->value.allowed);
    return verdict;
}

static bool may_become_bytes(const struct mircuda_matrix *m)
{
    if (m->format > MIRCUDA_FORMAT_GGUF)
        return m->format == GGUF_FORMAT(Q4_0) || m->format == GGUF_FORMAT(Q8_0) ||
               m->format == GGUF_FORMAT(MXFP4) || m->format == GGUF_FORMAT(NVFP4);
    if (m->quantize || is_fp4(m->format) || is_fp8(m->format))
        return true;
    return (m->bits == 4 || m->bits == 8) && m->scales.data && !m->offsets.data && !m->table.data;
}

static mircuda_activations activations_of(const struct mircuda_device_info *info,
                                          const struct mircuda_matrix *m, mircuda_activations asked)
{
    // A portable device keeps its architecture, and shows by its shared memory.
    const bool hopper = info->architecture == 90 && info->shared_bytes > 99 << 10;
    if (may_become_bytes(m) && (asked == MIRCUDA_ACTIVATIONS_INT8 ||
                                (asked == MIRCUDA_ACTIVATIONS_FP8 && info->architecture >= 89)))
        return asked;
    const bool in_blocks =
        (is_fp8(m->format) || m->quantize == MIRCUDA_QUANTIZE_FP8) &&
        (m->group_size % 128 == 0 || m->group_size < 0 || m->group_size >= m->inputs);
    return hopper && in_blocks ? asked : MIRCUDA_ACTIVATIONS_16_BITS;
}

struct trial_rounding trial_rounding(const mircuda_device *device,
                                     const struct mircuda_weights_params *source,
                                     const struct mircuda_linear_params *options, int64_t tokens)
{
    struct trial_rounding rounding = {MIRCUDA_ACTIVATIONS_16_BITS};
    if (tokens <= 64 || options->batch_invariant || options->input_dtype == MIRCUDA_F32)
        return rounding;
    mircuda_activations asked = options->activations;
    for (int i = 0; !options->activations && i < MIRCUDA_MAX_JOINED && source->matrices[i]; i++)
        asked = MAX(asked, source->matrices[i]->activations);
    for (int i = 0; i < MIRCUDA_MAX_JOINED && source->matrices[i]; i++) {
        const struct mircuda_matrix *m = source->matrices[i];
        const mircuda_activations used = activations_of(mircuda_device_get_info(device), m, asked);
        rounding.activations = MAX(rounding.activations, used);
        rounding.fp8_weights |= is_fp8(m->format);
    }
    return rounding;
}

int64_t *trial_sample(int64_t end, int64_t count, uint64_t seed)
{
    int64_t *sample = allocate(count, sizeof *sample);
    for (int64_t i = 1; i < count; i++) {
        const int64_t first = i * end / count, next = (i + 1) * end / count;
        sample[i] =
            next == end ? end - 1 : first + (int64_t)(random_bits(seed, i) % (next - first));
    }
    return sample;
}

struct trial_verdict trial_overrun(struct trial_verdict compared, const char *overrun)
{
    if (!overrun)
        return compared;
    struct trial_verdict verdict = {.error = compared.error};
    snprintf(verdict.text, sizeof verdict.text, "wrote outside %s; %.400s", overrun, compared.text);
    return verdict;
}

static struct trial_verdict compare(const struct trial *trial, const struct trial_run *run)
{
    const struct guarded *output = &run->output;
    const struct mircuda_linear_call call = trial_host_call(run);
    const int64_t cost = trial->source.matrices[0]->inputs * (call.tokens + DECODING_COST);
    const int64_t count = MIN(output->columns, MAX(PRODUCT_BUDGET / cost, FEWEST_SAMPLES));
    int64_t *sample = trial_sample(output->columns, count, run->asked.seed + output->rows);
    struct mircuda_linear_params options = trial->options;
    const struct trial_rounding rounding =
        trial_rounding(trial->device, &trial->source, &options, output->rows);
    options.activations = rounding.activations;
    struct reference_value *values =
        reference_linear(&trial->source, &options, &call, sample, count);
    if (run->asked.unit_scale && trial->options.input_dtype == MIRCUDA_F32)
        for (int64_t i = 0; i < call.tokens * count; i++)
            values[i].allowed = fmin(values[i].allowed, 1e-5 + 1e-4 * fabs(values[i].exact));

    struct reference_tally tally = {0};
    for (int64_t token = 0; token < output->rows; token++) {
        const void *row = guarded_row(output, token);
        const struct reference_value *expected = values + trial_original_token(token) * count;
        for (int64_t n = 0, i = 0; n < output->columns; n++) {
            const double got = element_load(row, output->dtype, n);
            if (i < count && sample[i] == n)
                reference_compare(&tally, token, n, got, expected[i++]);
            else if (!isfinite(got))
                reference_compare(&tally, token, n, got, (struct reference_value){0, INFINITY});
        }
    }
    options.activations = trial_coarsest(rounding);
    const double l2_limit = reference_l2_limit(&options, values, call.tokens, count);
    free(values);
    free(sample);
    return trial_summary(&tally, l2_limit);
}

struct trial_verdict trial_judge(const struct trial *trial, struct trial_run *run)
{
    mircuda_status status = guarded_download(&run->output);
    if (!status)
        status = guarded_download(&run->scratch);
    if (status)
        return trial_failure(status);
    const char *overrun = !guarded_intact(&run->output)     ? "the output's rows"
                          : !guarded_intact(&run->scratch)  ? "the scratch"
                          : !guarded_intact(&trial->memory) ? "the packed weights"
                                                            : NULL;
    return trial_overrun(compare(trial, run), overrun);
}

struct trial_verdict trial_check(const struct trial *trial, const struct trial_call *call)
{
    struct trial_run run;
    mircuda_status status = trial_begin(trial, call, &run);
    if (!status)
        status = mircuda_linear_run(trial->linear, &run.call);
    const struct trial_verdict verdict = status ? trial_failure(status) : trial_judge(trial, &run);
    trial_end(&run);
    return verdict;
}
