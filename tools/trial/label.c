#include <inttypes.h>
#include <stdio.h>

#include "trial/trial.h"

static const char *const fp8_inputs[] = {"", " no fp8 input", " fp8 input", " ue8m0 input"};

static void print_recipe(FILE *out, const struct random_recipe *recipe)
{
    static const char *const orders[] = {"", " ascending", " shuffled", " uneven"};
    fprintf(out, "%s %" PRId64 "x%" PRId64, mircuda_format_name(recipe->format), recipe->inputs,
            recipe->outputs);
    if (recipe->bits)
        fprintf(out, " %d-bit", recipe->bits);
    if (recipe->group_size)
        fprintf(out, " g%" PRId64, recipe->group_size);
    if (recipe->block_rows)
        fprintf(out, " block_rows %" PRId64, recipe->block_rows);
    fprintf(out, " %s%s%s%s", mircuda_dtype_name(recipe->scale_dtype), orders[recipe->order],
            recipe->symmetric ? " symmetric" : "", recipe->extremes ? " extremes" : "");
    if (recipe->bias_dtype)
        fprintf(out, " bias %s", mircuda_dtype_name(recipe->bias_dtype));
    if (recipe->first_row || recipe->row_count)
        fprintf(out, " rows %" PRId64 "+%" PRId64, recipe->first_row, recipe->row_count);
    if (recipe->row_step)
        fprintf(out, " step %" PRId64, recipe->row_step);
    fputs(fp8_inputs[recipe->fp8_input], out);
}

static void print_options(FILE *out, const struct mircuda_linear_params *options)
{
    static const char *const activations[] = {"", " silu", " gelu", " clamped", " relu2"};
    fprintf(out, "; %s", mircuda_dtype_name(options->input_dtype));
    if (options->output_dtype)
        fprintf(out, " to %s", mircuda_dtype_name(options->output_dtype));
    fprintf(out, "%s%s%s%s%s%s", activations[options->activation], fp8_inputs[options->fp8_input],
            options->residual ? " residual" : "", options->rms_norm ? " norm" : "",
            options->unaligned_input ? " unaligned" : "",
            options->batch_invariant ? " invariant" : "");
}

static void print_placement(FILE *out, const char *name, struct placement placement)
{
    if (placement.padding || placement.shift)
        fprintf(out, ", %s padding %" PRId64 " shift %" PRId64, name, placement.padding,
                placement.shift);
}

struct trial_label trial_label(const struct trial_case *layer, const struct trial_call *call)
{
    struct trial_label label = {""};
    FILE *out = fmemopen(label.text, sizeof label.text, "w");
    if (!out)
        return label;
    for (int i = 0; i < MIRCUDA_MAX_JOINED && layer->recipes[i].format; i++) {
        fputs(i ? " | " : "", out);
        print_recipe(out, &layer->recipes[i]);
    }
    if (layer->first_input || layer->input_count)
        fprintf(out, ", columns %" PRId64 "+%" PRId64, layer->first_input, layer->input_count);
    fprintf(out, "%s%s", layer->from_device ? ", from device" : "",
            layer->own_memory ? ", own memory" : "");
    if (layer->options.input_dtype)
        print_options(out, &layer->options);
    if (call) {
        fprintf(out, "; %" PRId64 " tokens%s", call->tokens, call->in_place ? " in place" : "");
        print_placement(out, "input", call->input);
        print_placement(out, "output", call->output);
        print_placement(out, "residual", call->residual);
    }
    fclose(out);
    return label;
}
