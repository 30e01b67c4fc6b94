#include "harness/mock_scenarios.h"

mircuda_status scenario_open(struct job *job)
{
    struct op_case asked = operation_case(job->index);
    // Smaller, as each planted fault repeats all that comes before it.
    asked.moe.recipe.routing = (struct mircuda_routing){.experts = 2, .top_k = 2};
    asked.moe.recipe.norm_dtype = MIRCUDA_DTYPE_NONE;
    asked.layer.recipes[0].inputs = asked.layer.recipes[0].outputs = 256;
    const bool linear = asked.kind == &linear_op;
    asked.layer.own_memory = asked.kind == &dequantize_op;
    RETURN_IF_FAILED(op_open(job, linear ? gathered(asked) : asked));
    // Act-order, with its index on the device, has the most to allocate and to copy.
    if (linear) {
        job->trial.generated[0].group_index.on_device = true; // the mock's memory is the host's
        RETURN_IF_FAILED(mircuda_weights_repack(job->trial.weights, &job->trial.source));
    }
    return op_begin(job, (struct trial_call){OPERATION_TOKENS}, NULL);
}

mircuda_status scenario_run(const struct job *job, void *on_stream)
{
    struct binding binding = op_binding(job);
    binding.stream = on_stream;
    for (binding.tokens = 1; binding.tokens <= OPERATION_TOKENS; binding.tokens *= OPERATION_TOKENS)
        RETURN_IF_FAILED(op_launch(job, &binding));
    return MIRCUDA_OK;
}

void list_scenarios(struct CMUnitTest tests[OPERATION_CASES], struct CMUnitTest test)
{
    static int indices[OPERATION_CASES];
    for (int i = 0; i < OPERATION_CASES; i++) {
        indices[i] = i;
        tests[i] = test;
        tests[i].name = operation_case(i).kind->name;
        tests[i].initial_state = &indices[i];
    }
}
