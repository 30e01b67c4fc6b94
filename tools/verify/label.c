#include <inttypes.h>
#include <stdio.h>

#include "verify/attention.h"
#include "verify/moe.h"

static const char *const activations[] = {"",         " silu",  " gelu",
                                          " clamped", " relu2", " clamped silu"};
static const char *const scorings[] = {"softmax", "sigmoid", "sqrt softplus"};
static const char *const operand_types[] = {
    "", " x 16 bits", " x fp8 blocks", " x ue8m0 blocks", " x fp8", " x int8"};

static void print_recipe(FILE *out, const struct random_recipe *recipe)
{
    static const char *const orders[] = {"", " ascending", " shuffled", " uneven"};
    static const char *const globals[] = {"", " global factor", " global divisor",
                                          " global maximum"};
    static const char *const schemes[] = {"", " to fp8", " to int8", " to int4", " to nvfp4"};
    fputs(mircuda_format_name(recipe->format), out);
    if (recipe->inputs)
        fprintf(out, " %" PRId64 "x%" PRId64, recipe->inputs, recipe->outputs);
    if (recipe->bits)
        fprintf(out, " %d-bit", recipe->bits);
    if (recipe->group_size)
        fprintf(out, " g%" PRId64, recipe->group_size);
    if (recipe->block_rows)
        fprintf(out, " block_rows %" PRId64, recipe->block_rows);
    if (recipe->scale_dtype)
        fprintf(out, " %s", mircuda_dtype_name(recipe->scale_dtype));
    fprintf(out, "%s%s%s%s%s", orders[recipe->order], recipe->symmetric ? " symmetric" : "",
            globals[recipe->global], schemes[recipe->quantize],
            recipe->extremes ? " extremes" : "");
    if (recipe->bias_dtype)
        fprintf(out, " bias %s", mircuda_dtype_name(recipe->bias_dtype));
    if (recipe->first_row || recipe->row_count)
        fprintf(out, " rows %" PRId64 "+%" PRId64, recipe->first_row, recipe->row_count);
    if (recipe->row_step)
        fprintf(out, " step %" PRId64, recipe->row_step);
    fputs(operand_types[recipe->activations], out);
}

static void print_options(FILE *out, const struct mircuda_linear_params *options)
{
    fprintf(out, "; %s", mircuda_dtype_name(options->input_dtype));
    if (options->output_dtype)
        fprintf(out, " to %s", mircuda_dtype_name(options->output_dtype));
    fprintf(out, "%s%s%s%s%s%s", activations[options->activation],
            operand_types[options->activations], options->residual ? " residual" : "",
            options->norm_adds_one ? " 1+w norm"
            : options->rms_norm    ? " norm"
                                   : "",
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

static void print_routing(FILE *out, const struct mircuda_routing *routing)
{
    fprintf(out, "top %d of %d, %s%s", routing->top_k, routing->experts, scorings[routing->scoring],
            routing->renormalize ? " renormalized" : "");
    if (routing->groups)
        fprintf(out, ", %d of %d groups%s", routing->top_groups, routing->groups,
                routing->groups_by_best_two ? " by best two" : "");
    fprintf(out, "%s%s", routing->choice_bias_dtype ? ", choice bias" : "",
            routing->expert_scale_dtype ? ", expert scales" : "");
}

static void print_part(FILE *out, const char *name, const struct random_recipe *recipe)
{
    if (!recipe->format)
        return;
    fprintf(out, "; %s", name);
    print_recipe(out, recipe);
}

static void print_range(FILE *out, const char *name, struct reference_range range)
{
    if (range.first || range.count)
        fprintf(out, ", %s %" PRId64 "+%" PRId64, name, range.first, range.count);
}

static void print_block(FILE *out, const struct random_block_recipe *recipe)
{
    fprintf(out, "moe %" PRId64 "x%" PRId64 "%s, ", recipe->hidden, recipe->width,
            activations[recipe->activation]);
    print_routing(out, &recipe->routing);
    if (recipe->shared_width)
        fprintf(out, ", %sshared %" PRId64, recipe->shared_gate ? "gated " : "",
                recipe->shared_width);
    fprintf(out, "%s%s%s%s", recipe->input_norm ? ", norm" : "",
            recipe->norm_dtype ? ", router norm" : "",
            recipe->weight_on_input ? ", weight on input" : "", recipe->mixed ? ", mixed" : "");
    print_part(out, "", &recipe->up);
    print_part(out, "gate ", &recipe->gate);
    print_part(out, "down ", &recipe->down);
    print_part(out, "shared ", &recipe->shared);
    print_part(out, "router ", &recipe->router);
}

struct trial_label moe_label(const struct moe_case *layer, const struct moe_call *call)
{
    static const char *const starts[] = {"", " from scores", " from ids"};
    static const char *const spreads[] = {"uniform", "skewed", "all on one"};
    struct trial_label label = {""};
    FILE *out = fmemopen(label.text, sizeof label.text, "w");
    if (!out)
        return label;
    print_block(out, &layer->recipe);
    print_range(out, "experts", layer->shard.experts);
    print_range(out, "width", layer->shard.width);
    print_range(out, "shared width", layer->shard.shared_width);
    const struct mircuda_moe_params *options = &layer->options;
    fprintf(out, "; %s%s%s%s%s", mircuda_dtype_name(options->dtype), starts[options->start],
            operand_types[options->activations], options->residual ? " residual" : "",
            layer->from_device ? ", from device" : "");
    if (call) {
        fprintf(out, "; %" PRId64 " tokens %s%s%s%s", call->tokens, spreads[call->spread],
                call->skips ? " with skips" : "", call->in_place ? " in place" : "",
                call->router_input ? ", router input" : "");
        print_placement(out, "input", call->input);
        print_placement(out, "output", call->output);
        print_placement(out, "residual", call->residual);
    }
    fclose(out);
    return label;
}

struct trial_label select_label(const struct mircuda_routing *routing)
{
    struct trial_label label = {""};
    FILE *out = fmemopen(label.text, sizeof label.text, "w");
    if (out) {
        print_routing(out, routing);
        fclose(out);
    }
    return label;
}

static void print_attention(FILE *out, const struct mircuda_attention_params *params)
{
    fprintf(out, "attention %dx%dx%d %s%s%s", params->heads, params->kv_heads, params->head_size,
            mircuda_dtype_name(params->dtype), params->qk_norm ? ", norm" : "",
            params->norm_adds_one ? " 1 + w" : "");
    if (params->rotary_size)
        fprintf(out, ", rotary %d%s %s", params->rotary_size, params->rotary_pairs ? " pairs" : "",
                mircuda_dtype_name(params->angles_dtype ? params->angles_dtype : MIRCUDA_F32));
    if (params->window)
        fprintf(out, ", window %d", params->window);
    if (params->scale)
        fprintf(out, ", scale %g", params->scale);
    if (params->soft_cap)
        fprintf(out, ", soft cap %g", params->soft_cap);
    if (params->sinks_dtype)
        fprintf(out, ", sinks %s", mircuda_dtype_name(params->sinks_dtype));
    if (params->max_new_tokens > 1)
        fprintf(out, ", up to %d new tokens", params->max_new_tokens);
    fputs(params->follows_projection ? ", follows projection" : "", out);
}

struct trial_label attention_label(const struct mircuda_attention_params *params,
                                   const struct attention_call *call)
{
    static const char *const lengths[] = {"equal", "falling", "random"};
    static const char *const layouts[] = {"by position", "by head", "interleaved"};
    struct trial_label label = {""};
    FILE *out = fmemopen(label.text, sizeof label.text, "w");
    if (!out)
        return label;
    print_attention(out, params);
    if (call)
        fprintf(out,
                "; %d sequences of %s%d new, %s lengths to %d, room for %d, pages of %d %s%s%s%s",
                call->sequences, call->ragged ? "up to " : "", call->new_tokens,
                lengths[call->lengths], call->context, call->capacity, call->page_size,
                layouts[call->layout], call->distinct ? ", shared" : "",
                call->angle_id_dtype ? ", angle ids" : "", call->padded ? ", padded" : "");
    fclose(out);
    return label;
}
