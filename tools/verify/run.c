// The buffers of one call, and what goes into them.
#include <math.h>
#include <string.h>

#include "verify/trial.h"

enum sequence { INPUT, RESIDUAL, NORM_WEIGHT };

int64_t trial_original_token(int64_t token)
{
    return token < TRIAL_DISTINCT_TOKENS ? token
                                         : (int64_t)(random_bits(0, token) % TRIAL_DISTINCT_TOKENS);
}

static mircuda_status fill(struct guarded *rows, uint64_t seed, int64_t first_column)
{
    for (int64_t token = 0; token < rows->rows; token++) {
        void *row = guarded_row(rows, token);
        const int64_t original = trial_original_token(token);
        if (original != token) {
            memcpy(row, guarded_row(rows, original), guarded_row_bytes(rows));
            continue;
        }
        // Tokens differ in size, so that one token's norm does not fit another.
        const uint64_t token_seed = random_bits(seed, token);
        const double size = exp2(random_uniform(token_seed) - 0.5);
        for (int64_t i = 0; i < rows->columns; i++)
            element_store(row, rows->dtype, i,
                          size * random_bell(random_bits(token_seed, first_column + i)));
    }
    return guarded_upload(rows);
}

mircuda_status trial_begin(const struct trial *trial, const struct trial_call *call,
                           struct trial_run *run)
{
    *run = (struct trial_run){.asked = *call};
    mircuda_device *device = trial->device;
    void *stream = trial->stream;
    const struct mircuda_linear_params *options = &trial->options;
    const mircuda_dtype in = options->input_dtype;
    const mircuda_dtype out = options->output_dtype ? options->output_dtype : in;
    const int64_t tokens = call->tokens, k = reference_inputs(&trial->source);
    const int64_t n = reference_outputs(&trial->source);
    const size_t scratch_bytes = mircuda_linear_scratch_bytes(trial->linear, tokens);
    const struct placement aligned = {0};

    RETURN_IF_FAILED(guarded_create(&run->input, device, stream, in, tokens, k, call->input));
    RETURN_IF_FAILED(fill(&run->input, random_bits(call->seed, INPUT), trial->source.first_input));
    if (options->residual) {
        RETURN_IF_FAILED(
            guarded_create(&run->residual, device, stream, out, tokens, n, call->residual));
        RETURN_IF_FAILED(fill(&run->residual, random_bits(call->seed, RESIDUAL), 0));
    }
    if (options->rms_norm) {
        RETURN_IF_FAILED(guarded_create(&run->norm_weight, device, stream, in, 1, k, aligned));
        RETURN_IF_FAILED(fill(&run->norm_weight, random_bits(call->seed, NORM_WEIGHT), 0));
    }
    RETURN_IF_FAILED(guarded_create(&run->output, device, stream, out, tokens, n, call->output));
    if (scratch_bytes)
        RETURN_IF_FAILED(
            guarded_create(&run->scratch, device, stream, MIRCUDA_U8, 1, scratch_bytes, aligned));

    run->asked.in_place &= options->residual;
    const struct guarded *residual = run->asked.in_place ? &run->output : &run->residual;
    run->call = (struct mircuda_linear_call){
        .struct_size = sizeof run->call,
        .weights = trial->weights,
        .tokens = tokens,
        .input = run->input.data,
        .input_stride = guarded_stride_argument(&run->input),
        .output = run->output.data,
        .output_stride = guarded_stride_argument(&run->output),
        .residual = residual->data,
        .residual_stride = guarded_stride_argument(residual),
        .norm_weight = run->norm_weight.data,
        .scratch = run->scratch.data,
        .scratch_bytes = scratch_bytes,
        .stream = stream,
    };
    return trial_poison(run);
}

mircuda_status trial_poison(struct trial_run *run)
{
    guarded_poison(&run->output);
    for (int64_t token = 0; run->asked.in_place && token < run->output.rows; token++)
        memcpy(guarded_row(&run->output, token), guarded_row(&run->residual, token),
               guarded_row_bytes(&run->output));
    RETURN_IF_FAILED(guarded_upload(&run->output));
    guarded_poison(&run->scratch);
    return guarded_upload(&run->scratch);
}

struct mircuda_linear_call trial_host_call(const struct trial_run *run)
{
    const int64_t tokens = run->input.rows;
    return (struct mircuda_linear_call){
        .tokens = tokens < TRIAL_DISTINCT_TOKENS ? tokens : TRIAL_DISTINCT_TOKENS,
        .input = guarded_row(&run->input, 0),
        .input_stride = run->input.stride,
        .residual = guarded_row(&run->residual, 0),
        .residual_stride = run->residual.stride,
        .norm_weight = guarded_row(&run->norm_weight, 0),
    };
}

void trial_end(struct trial_run *run)
{
    guarded_destroy(&run->input);
    guarded_destroy(&run->residual);
    guarded_destroy(&run->norm_weight);
    guarded_destroy(&run->output);
    guarded_destroy(&run->scratch);
}
