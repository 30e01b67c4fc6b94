// 8-bit activations with a scale for each token. Their bounds are wide, so each layer is also run
// on numbers that its operands hold exactly, which must give the exact result.
#include <math.h>
#include <stdio.h>

#include "harness/exact_bytes.h"
#include "harness/jobs.h"

#define BF16 MIRCUDA_BF16
#define F16 MIRCUDA_F16
#define F32 MIRCUDA_F32

// Ragged in tokens, K tiles and rows.
enum { TOKENS = 391, FEWER_TOKENS = 257, INPUTS = 672, OUTPUTS = 203 };

// Each case runs with both types.
static mircuda_activations activations_of(const struct job *job)
{
    return job->index % 2 ? MIRCUDA_ACTIVATIONS_INT8 : MIRCUDA_ACTIVATIONS_FP8;
}

static struct trial_case layer_of(const struct job *job, enum byte_kind kind, int64_t inputs)
{
    struct trial_case layer = {
        {byte_weights[kind].recipe},
        .options = {.input_dtype = BF16, .output_dtype = F32, .activations = activations_of(job)}};
    layer.recipes[0].inputs = inputs;
    layer.recipes[0].outputs = OUTPUTS;
    return layer;
}

// 16 bits err by less than `least`.
static void expect_rounding(struct job *job, double least, double most)
{
    if (!job_launch(job))
        return;
    const struct trial_verdict verdict = op_judge(job);
    if (!job->portable)
        printf("# error %.2f%%: %s\n", 100 * verdict.error, op_label(job).text);
    if (job_passed(job, verdict))
        job_expect(job, verdict.error > least && verdict.error < most,
                   "expected an error from %g to %g: %s", least, most, verdict.text);
}

static void expect_rounding_of(struct job *job, enum byte_kind kind)
{
    const struct error_range range = expected_error(kind, activations_of(job));
    expect_rounding(job, range.least, range.most);
}

// After a run on random input. A `plain` layer has no bias, residual or activation.
static void expect_bad_tokens_to_stay_apart(struct job *job, bool plain)
{
    enum { ZEROS, OUTLIER, NOT_A_NUMBER, INFINITE, BAD_TOKENS, APART = 67 };
    const struct guarded *input = op_array(job, OP_INPUT), *output = op_array(job, OP_OUTPUT);
    job->when = "bad tokens";
    if (!job_keep(job))
        return;
    memset(op_row(job, OP_INPUT, ZEROS * APART), 0, guarded_row_bytes(input));
    op_store(job, OP_INPUT, OUTLIER * APART, 3, 10000);
    op_store(job, OP_INPUT, NOT_A_NUMBER * APART, input->columns - 1, NAN);
    op_store(job, OP_INPUT, INFINITE * APART, 300, -INFINITY);
    bool right = job_rerun(job);
    for (int64_t token = 0; right && token < output->rows; token++) {
        const int64_t bad = token % APART ? BAD_TOKENS : token / APART;
        if (bad >= BAD_TOKENS)
            right =
                job_expect(job, is_kept(job, OP_OUTPUT, token), "token %d has changed", (int)token);
        for (int64_t n = 0; right && bad < BAD_TOKENS && n < output->columns; n++) {
            const double got = op_load(job, OP_OUTPUT, token, n);
            const bool fits = bad == ZEROS && plain ? got == 0
                              : bad <= OUTLIER      ? isfinite(got)
                                                    : !isfinite(got);
            right = job_expect(job, fits, "bad token %d gave %g", (int)bad, got);
        }
    }
}

// The bounds are then those of 16 bits, and only the roundings of f32 are left in a plain f32
// output.
static void expect_exact(struct job *job, bool in_blocks)
{
    struct trial *trial = &job->trial;
    const struct mircuda_linear_params *options = &trial->options;
    const mircuda_activations type =
        in_blocks ? MIRCUDA_ACTIVATIONS_FP8_BLOCKS : options->activations;
    job->when = "exact operands";
    for (int i = 0; trial->source.matrices[i]; i++)
        make_weights_exact(&trial->generated[i], type, trial->source.first_input,
                           reference_inputs(&trial->source), i);
    if (!job_ok(job, mircuda_weights_repack(trial->weights, &trial->source)))
        return;
    trial->options.activations = MIRCUDA_ACTIVATIONS_16_BITS;
    for (int pass = 0; pass < 2; pass++) {
        if (!job_begin(job, (struct trial_call){pass ? FEWER_TOKENS : TOKENS}))
            return;
        make_tokens_exact(&job->run.input, type, 1,
                          options->rms_norm ? &job->run.norm_weight : NULL);
        if (!job_upload(job) || !job_launch(job))
            return;
        const struct trial_verdict verdict = op_judge(job);
        if (job_passed(job, verdict) && options->output_dtype == F32 && !options->rms_norm &&
            !options->activation)
            job_expect(job, verdict.error < 1e-6, "%s", verdict.text);
    }
}

static bool begin(struct job *job, struct trial_case layer)
{
    return job_take_device_for(job, layer.options.activations) && job_open(job, layer, TOKENS) &&
           job_begin(job, (struct trial_call){TOKENS});
}

GPU_TEST(each_kind_of_weight, 2 * BYTE_KINDS)
{
    const enum byte_kind kind = job->index / 2;
    const bool hopper = mircuda_device_get_info(job->device)->architecture == 90 && !job->portable;
    if ((kind == FP8_BLOCKS && !hopper) || !begin(job, layer_of(job, kind, INPUTS)))
        return;
    expect_rounding_of(job, kind);
    expect_bad_tokens_to_stay_apart(job, true);
    expect_exact(job, kind == FP8_BLOCKS);
}

enum fusion { GATED, NORM, ACT_ORDER, SHARD, IN_F16, FUSIONS };

GPU_TEST(each_fusion, 2 * FUSIONS)
{
    const enum fusion fusion = job->index / 2;
    const enum byte_kind as_it_is =
        activations_of(job) == MIRCUDA_ACTIVATIONS_FP8 ? FP8_ROWS : INT8_ROWS;
    struct trial_case layer =
        layer_of(job, fusion == IN_F16 ? as_it_is : INT4, fusion == SHARD ? 1000 : INPUTS);
    struct random_recipe *recipe = layer.recipes;
    struct mircuda_linear_params *options = &layer.options;
    if (fusion == GATED) {
        recipe->bias_dtype = BF16;
        layer.recipes[1] = *recipe;
        options->activation = MIRCUDA_ACTIVATION_SILU;
        options->output_dtype = BF16;
    } else if (fusion == NORM) {
        options->rms_norm = true;
        options->norm_epsilon = 1e-6F;
    } else if (fusion == ACT_ORDER) {
        recipe->order = ORDER_SHUFFLED;
        recipe->bias_dtype = F32;
        options->residual = true;
    } else if (fusion == SHARD) {
        layer.first_input = 203;
        layer.input_count = 651;
    } else {
        options->input_dtype = options->output_dtype = F16;
        options->residual = true;
    }
    if (!begin(job, layer))
        return;
    expect_rounding(job, 4e-3, INFINITY);
    expect_bad_tokens_to_stay_apart(job, fusion == NORM || fusion == SHARD);
    expect_exact(job, false);
}

// Tensor cores keep only 14 bits of a sum of FP8 products.
GPU_TEST(long_rows_err_no_more_than_short_ones, 4)
{
    const enum byte_kind kind = job->index < 2 ? INT4 : job->index == 2 ? FP8_ROWS : INT8_ROWS;
    if (begin(job, layer_of(job, kind, 14336)))
        expect_rounding_of(job, kind);
}

static struct moe_case experts_of(const struct job *job, enum byte_kind kind,
                                  mircuda_activation activation)
{
    return (struct moe_case){{544,
                              672,
                              {.experts = 5, .top_k = 2, .renormalize = true},
                              activation,
                              byte_weights[kind].recipe},
                             .options = {.start = MIRCUDA_MOE_FROM_SCORES,
                                         .dtype = BF16,
                                         .activations = activations_of(job)}};
}

static bool begin_experts(struct job *job, struct moe_case layer)
{
    return job_take_device_for(job, layer.options.activations) &&
           job_open_moe(job, layer, TOKENS) &&
           job_begin_moe(job, (struct moe_call){TOKENS, .spread = SPREAD_SKEWED});
}

GPU_TEST(experts, 4)
{
    const enum byte_kind kind = (enum byte_kind[]){INT4, INT4, FP8_ROWS, INT8_ROWS}[job->index];
    if (!begin_experts(job, experts_of(job, kind, MIRCUDA_ACTIVATION_SILU)))
        return;
    expect_rounding(job, 1e-2, INFINITY);
    expect_bad_tokens_to_stay_apart(job, true);
}

// Gate and up are 0 or far past the clamp, so all that `down` gets has one magnitude or is 0.
GPU_TEST(experts_on_exact_operands, 4)
{
    const enum byte_kind kind = (enum byte_kind[]){MXFP4, INT4, FP8_ROWS, INT8_ROWS}[job->index];
    struct moe_case layer = experts_of(job, kind, MIRCUDA_ACTIVATION_CLAMPED_SILU);
    struct reference_block block = random_block(&layer.recipe);
    layer.block = &block;
    for (int i = 0; i < 3 * layer.recipe.routing.experts; i++) {
        struct mircuda_expert *expert = &block.experts[i / 3];
        struct mircuda_matrix *matrix =
            (struct mircuda_matrix *[]){&expert->gate, &expert->up, &expert->down}[i % 3];
        make_weights_exact(matrix, activations_of(job), 0, matrix->inputs, i);
    }
    if (begin_experts(job, layer)) {
        make_tokens_exact(op_array(job, OP_INPUT), activations_of(job), 0x1p24, NULL);
        job->moe.plan.params.activations = MIRCUDA_ACTIVATIONS_16_BITS;
        job_recheck(job);
    }
    op_close(job);
    random_block_free(&block);
}
