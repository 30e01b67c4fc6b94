#include "moe/paths.h"
#include "runtime/numbers.h"

struct gemm_args mc_up_args(const struct mc_expert_gemms *gemms, const struct mc_expert_call *call,
                            const mircuda_weights *weights, enum mc_projection projection,
                            struct mc_hidden hidden, void *gates)
{
    struct gemm_args args = mc_args_of_part(weights, projection, call->input, call->input_stride);
    args.input.norm_weight = call->norm_weight;
    args.input.norm_epsilon = gemms->norm_epsilon;
    struct gemm_output *output = &args.output;
    const bool activates = gemms->activation;
    output->data = hidden.data[activates ? 0 : projection];
    output->stride = hidden.stride;
    output->other = activates ? gates : hidden.data[1];
    output->activation_limit = gemms->activation_limit;
    if (activates && mc_stores_gate(&weights->layout) && projection == MC_FIRST_UP) {
        output->data = gates;
        output->stride = output->rows;
    }
    output->in_pairs = output->stride % 2 == 0 && is_aligned(output->data, 8);
    return args;
}

struct gemm_args mc_down_args(const struct mc_expert_call *call, const void *hidden)
{
    const mircuda_weights *weights = &call->down->weights;
    return call->up ? mc_args_of_part(weights, 0, hidden, mc_padded_width(weights->layout.inputs))
                    : mc_args_of_part(weights, 0, call->input, call->input_stride);
}
