#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "command/command.h"
#include "verify/attention.h"
#include "verify/moe.h"

static const int64_t token_counts[] = {1, 4, 17, 150}; // 8-bit activations start above 128
enum { COUNTS = sizeof token_counts / sizeof *token_counts };

struct subject {
    mircuda_device *device;
    const mircuda_checkpoint *checkpoint; // NULL for the built-in cases
    mircuda_dtype dtype;                  // none keeps each built-in case's own
};

struct outcome {
    struct trial_label name;
    struct trial_verdict opened, verdicts[COUNTS];
};

static struct outcome check_layer(const struct subject *subject, int64_t index)
{
    struct outcome outcome = {.opened.passed = true};
    struct mircuda_matrix matrix = {sizeof matrix};
    struct trial_case layer = {.matrix = &matrix};
    if (!subject->checkpoint)
        layer = trial_catalog((int)index);
    if (subject->dtype)
        layer.options.input_dtype = subject->dtype;
    layer.options.max_tokens = token_counts[COUNTS - 1];

    mircuda_status status = MIRCUDA_OK;
    if (subject->checkpoint) {
        const char *name = mircuda_checkpoint_layer_name(subject->checkpoint, index);
        snprintf(outcome.name.text, sizeof outcome.name.text, "%s", name);
        status = mircuda_checkpoint_matrix(subject->checkpoint, name, &matrix);
    } else {
        outcome.name = trial_label(&layer, NULL);
    }
    struct trial trial = {0};
    if (status || (status = trial_open(&trial, subject->device, &layer)))
        outcome.opened = trial_failure(status);
    for (int i = 0; !status && i < COUNTS; i++)
        outcome.verdicts[i] =
            trial_check(&trial, &(struct trial_call){.tokens = token_counts[i], .seed = index + i});
    trial_close(&trial);
    return outcome;
}

static struct outcome check_block(const struct subject *subject, int64_t index)
{
    struct outcome outcome = {.opened.passed = true};
    struct reference_block block = {0};
    struct moe_case layer = {.block = &block};
    if (!subject->checkpoint)
        layer = moe_catalog((int)index);
    if (subject->dtype)
        layer.options.dtype = subject->dtype;
    layer.options.max_tokens = token_counts[COUNTS - 1];

    mircuda_status status = MIRCUDA_OK;
    if (subject->checkpoint) {
        const char *name = mircuda_checkpoint_block_name(subject->checkpoint, index);
        snprintf(outcome.name.text, sizeof outcome.name.text, "%s", name);
        status = block_read(subject->checkpoint, name, &block);
        layer.options.start = block_start(&block.common);
    } else {
        outcome.name = moe_label(&layer, NULL);
    }
    struct moe_trial trial = {0};
    if (status || (status = moe_open(&trial, subject->device, NULL, &layer)))
        outcome.opened = trial_failure(status);
    for (int i = 0; !status && i < COUNTS; i++)
        outcome.verdicts[i] =
            moe_check(&trial, &(struct moe_call){.tokens = token_counts[i], .seed = index + i});
    moe_close(&trial);
    free(block.experts);
    return outcome;
}

// Each token count is a number of sequences.
static struct outcome check_attention(const struct subject *subject, int64_t index)
{
    struct attention_case asked = attention_catalog((int)index);
    if (subject->dtype && asked.params.angles_dtype)
        asked.params.angles_dtype = subject->dtype;
    if (subject->dtype)
        asked.params.dtype = subject->dtype;
    struct outcome outcome = {attention_label(&asked.params, NULL), .opened.passed = true};
    struct attention_trial trial;
    const mircuda_status status = attention_open(&trial, subject->device, NULL, asked.params);
    if (status)
        outcome.opened = trial_failure(status);
    for (int i = 0; !status && i < COUNTS; i++) {
        asked.call.sequences = (int32_t)token_counts[i];
        asked.call.seed = index + i;
        outcome.verdicts[i] = attention_check(&trial, &asked.call);
    }
    attention_close(&trial);
    return outcome;
}

static bool report(const struct outcome *outcome)
{
    const char *name = outcome->name.text;
    if (!outcome->opened.passed) {
        complain("%s: %s", name, outcome->opened.text);
        return false;
    }
    bool passed = true;
    progress_clear();
    for (int i = 0; i < COUNTS; i++) {
        printf("%9.2e ", outcome->verdicts[i].error);
        passed &= outcome->verdicts[i].passed;
    }
    printf(" %-6s  %s\n", passed ? "ok" : "FAILED", name);
    fflush(stdout);
    for (int i = 0; i < COUNTS; i++)
        if (!outcome->verdicts[i].passed)
            complain("%s at %" PRId64 " tokens: %s", name, token_counts[i],
                     outcome->verdicts[i].text);
    return passed;
}

struct score {
    int64_t done, failed, count;
};

static void record(const struct outcome *outcome, struct score *score)
{
    score->failed += !report(outcome);
    progress("checked %" PRId64 " of %" PRId64 " layers", ++score->done, score->count);
}

static int check_all(const struct subject *subject)
{
    const mircuda_checkpoint *checkpoint = subject->checkpoint;
    const int64_t layers =
        checkpoint ? mircuda_checkpoint_layer_count(checkpoint) : trial_catalog_count;
    // Mixtures and attention take no F32, so the built-in ones are left out then.
    const bool all_built_in = !checkpoint && subject->dtype != MIRCUDA_F32;
    const int64_t blocks = all_built_in ? moe_catalog_count
                           : checkpoint ? mircuda_checkpoint_block_count(checkpoint)
                                        : 0;
    printf("Relative L2 error against the f64 reference on %s, by token count\n",
           mircuda_device_get_info(subject->device)->name);
    for (int i = 0; i < COUNTS; i++)
        printf("%9" PRId64 " ", token_counts[i]);
    putchar('\n');
    progress("preparing the kernels");
    struct score score = {.count = layers + blocks + (all_built_in ? attention_catalog_count : 0)};
    // A real block takes gigabytes of GPU memory, so those go one at a time.
    const int64_t side_by_side = checkpoint ? layers : score.count;
#pragma omp parallel for ordered schedule(dynamic)
    for (int64_t i = 0; i < side_by_side; i++) {
        const struct outcome outcome = i < layers ? check_layer(subject, i)
                                       : i < layers + blocks
                                           ? check_block(subject, i - layers)
                                           : check_attention(subject, i - layers - blocks);
#pragma omp ordered
        record(&outcome, &score);
    }
    for (int64_t i = side_by_side; i < score.count; i++) {
        const struct outcome outcome = check_block(subject, i - layers);
        record(&outcome, &score);
    }
    progress_clear();
    if (score.failed)
        return input_error("%" PRId64 " of %" PRId64 " layers failed", score.failed, score.count);
    printf("%" PRId64 " of %" PRId64 " layers passed\n", score.count, score.count);
    return EXIT_OK;
}

int command_check(int argc, char **argv)
{
    const char *path = NULL, *dtype = NULL;
    struct subject subject = {0};
    if (parse_arguments(argc, argv,
                        (struct argument[]){{"DIR", &path}, {"--dtype", &dtype}, {0}}) ||
        parse_dtype(dtype, &subject.dtype))
        return EXIT_USAGE;
    mircuda_checkpoint *checkpoint = NULL;
    int status = path ? open_model(path, &checkpoint, &subject.dtype) : EXIT_OK;
    if (status)
        return status;
    subject.checkpoint = checkpoint;
    status = exit_status(mircuda_device_open(NULL, &subject.device));
    if (!status)
        status = check_all(&subject);
    mircuda_device_close(subject.device);
    mircuda_checkpoint_close(checkpoint);
    return status;
}
