// The selected experts' pair, gated and reduce operations.
#include <math.h>
#include <stdlib.h>

#include "harness/jobs.h"

#define PAIR MIRCUDA_EXPERTS_PAIR
#define GATED MIRCUDA_EXPERTS_GATED
#define REDUCE MIRCUDA_EXPERTS_REDUCE

// Few tokens read each slot's weights directly, and many are sorted by expert.
enum { FEW = 3, MANY = 30, EXPERTS = 4, SLOTS = 2, GROUP = 64 };

enum array { INPUT, IDS, WEIGHTS, OUTPUT, UP_OUTPUT, SCRATCH, ARRAYS };

struct operation {
    struct job *job;
    struct mircuda_experts_params params;
    mircuda_experts *experts;
    struct guarded arrays[ARRAYS];
};

static struct moe_case affine_banks(int bits, int64_t hidden, int64_t width)
{
    return (struct moe_case){
        .recipe = {hidden,
                   width,
                   {.experts = EXPERTS, .top_k = SLOTS},
                   MIRCUDA_ACTIVATION_SILU,
                   {MIRCUDA_FORMAT_MLX_AFFINE, bits, .group_size = GROUP, MIRCUDA_BF16}},
        .options = {.start = MIRCUDA_MOE_FROM_IDS, .dtype = MIRCUDA_BF16},
        .banks_only = true};
}

static const mircuda_bank *bank_of(const struct operation *op)
{
    return op->job->moe.packed.banks[op->params.kind == REDUCE ? BLOCK_DOWN : BLOCK_UP];
}

// On the job's banks. Finish the operation after a failure too.
static bool prepare(struct operation *op, struct job *job, mircuda_experts_kind kind,
                    mircuda_activation activation)
{
    const struct mircuda_moe_params *layer = &job->moe.plan.params;
    *op = (struct operation){
        job, *mircuda_experts_params(kind, kind == REDUCE ? layer->down : layer->up,
                                     layer->bank_experts, layer->routing->top_k, layer->dtype,
                                     activation, .max_tokens = layer->max_tokens)};
    return job_ok(job, mircuda_experts_create(job->device, &op->params, &op->experts));
}

static void end_call(struct operation *op)
{
    for (enum array i = 0; i < ARRAYS; i++)
        guarded_destroy(&op->arrays[i]);
}

static void finish(struct operation *op)
{
    end_call(op);
    mircuda_experts_destroy(op->experts);
}

// Leaves a random call in the mirrors. A quarter of its slots are skipped.
static bool begin_call(struct operation *op, int64_t tokens, enum moe_spread spread)
{
    const struct mircuda_experts_params *params = &op->params;
    const struct job *job = op->job;
    const int64_t pairs = tokens * params->slots, outputs = mircuda_layout_outputs(params->layout);
    const bool reduces = params->kind == REDUCE;
    const int64_t shapes[ARRAYS][2] = {
        [INPUT] = {reduces ? pairs : tokens, mircuda_layout_inputs(params->layout)},
        [IDS] = {tokens, params->slots},
        [WEIGHTS] = {tokens, params->slots},
        [OUTPUT] = {reduces ? tokens : pairs, outputs},
        [UP_OUTPUT] = {pairs, params->kind == PAIR ? outputs : 0},
        [SCRATCH] = {1, mircuda_experts_scratch_bytes(op->experts, tokens)},
    };
    end_call(op);
    for (enum array i = 0; i < ARRAYS; i++) {
        const mircuda_dtype dtype = i == IDS       ? MIRCUDA_I32
                                    : i == SCRATCH ? MIRCUDA_U8
                                                   : params->dtype;
        if (shapes[i][1] &&
            !job_ok(job, guarded_create(&op->arrays[i], job->device, job->moe.stream, dtype,
                                        shapes[i][0], shapes[i][1], (struct placement){0})))
            return false;
    }
    moe_randomize(&op->arrays[INPUT], tokens, SPREAD_UNIFORM);
    moe_random_route(&op->arrays[IDS], &op->arrays[WEIGHTS], job->mixture.recipe.routing.experts,
                     ~tokens, spread, true);
    return true;
}

static mircuda_status launch(struct operation *op)
{
    struct guarded *arrays = op->arrays;
    for (enum array i = 0; i < ARRAYS; i++)
        RETURN_IF_FAILED(guarded_upload(&arrays[i]));
    RETURN_IF_FAILED(mircuda_experts_run(
        op->experts,
        mircuda_experts_call(bank_of(op), arrays[IDS].rows, arrays[INPUT].data, arrays[IDS].data,
                             op->params.kind == REDUCE ? arrays[WEIGHTS].data : NULL,
                             arrays[OUTPUT].data, arrays[UP_OUTPUT].data, arrays[SCRATCH].data,
                             arrays[SCRATCH].columns, op->job->moe.stream)));
    for (enum array i = OUTPUT; i < ARRAYS; i++)
        RETURN_IF_FAILED(guarded_download(&arrays[i]));
    return MIRCUDA_OK;
}

static struct trial_verdict judge(const struct operation *op, enum array which)
{
    const struct guarded *arrays = op->arrays, *output = &arrays[which];
    struct reference_value *values = reference_experts(
        &op->job->moe.block, &op->params,
        mircuda_experts_call(.tokens = arrays[IDS].rows, guarded_row(&arrays[INPUT], 0),
                             guarded_row(&arrays[IDS], 0), guarded_row(&arrays[WEIGHTS], 0)),
        which == UP_OUTPUT);
    struct reference_tally tally = {0};
    for (int64_t at = 0; at < output->rows * output->columns; at++) {
        const double got = element_load(guarded_row(output, 0), output->dtype, at);
        const bool negative_skip = !values[at].allowed && signbit(got); // that must be +0
        reference_compare(&tally, at / output->columns, at % output->columns,
                          negative_skip ? NAN : got, values[at]);
    }
    const double limit = reference_l2_limit(mircuda_linear_params(.input_dtype = output->dtype),
                                            values, output->rows, output->columns);
    free(values);
    return trial_overrun(trial_summary(&tally, op->params.kind == PAIR ? limit : 2 * limit),
                         !guarded_intact(output)             ? "the output"
                         : !guarded_intact(&arrays[SCRATCH]) ? "the scratch"
                                                             : NULL);
}

static bool check_call(struct operation *op)
{
    static const char *const kinds[] = {[PAIR] = "pair", "gated", "reduce"};
    const mircuda_status status = launch(op);
    struct trial_verdict verdict = status ? trial_failure(status) : judge(op, OUTPUT);
    if (verdict.passed && op->params.kind == PAIR)
        verdict = judge(op, UP_OUTPUT);
    if (!verdict.passed)
        job_fail(op->job, "%s of %d tokens: %s", kinds[op->params.kind], (int)op->arrays[IDS].rows,
                 verdict.text);
    return verdict.passed;
}

static const struct {
    mircuda_experts_kind kind;
    mircuda_activation activation;
    int bits;
} operations[] = {
    {PAIR, .bits = 4},
    {GATED, MIRCUDA_ACTIVATION_GELU_TANH, 4},
    {GATED, MIRCUDA_ACTIVATION_SILU, 4},
    {REDUCE, .bits = 4},
    {PAIR, .bits = 3},
    {GATED, MIRCUDA_ACTIVATION_SILU, 8},
    {REDUCE, .bits = 3},
};
enum { FOUR_BIT_OPERATIONS = 4 };

static bool prepare_listed(struct operation *op, struct job *job, int index)
{
    return prepare(op, job, operations[index].kind, operations[index].activation);
}

GPU_TEST(random_calls_match_the_reference, LENGTH(operations))
{
    static const int64_t token_counts[] = {1, FEW, 16, 17, MANY, 150};
    if (!job_open_moe(job, affine_banks(operations[job->index].bits, 320, 192), 150))
        return;
    struct operation op;
    const bool prepared = prepare_listed(&op, job, job->index);
    for (int i = 0; prepared && i < LENGTH(token_counts) * SPREADS; i++)
        if (begin_call(&op, token_counts[i / SPREADS], i % SPREADS))
            check_call(&op);
    finish(&op);
}

// Gate and up have their own formats and each expert its own column order, in odd sizes.
GPU_TEST(pair_takes_any_bank, 1)
{
    struct moe_case layer = affine_banks(4, 203, 75);
    layer.recipe.up = common_matrix(0, 0, ORDER_SHUFFLED);
    layer.recipe.gate = common_matrix(0, 0, ORDER_NONE);
    if (!job_open_moe(job, layer, MANY))
        return;
    struct operation op;
    if (prepare(&op, job, PAIR, MIRCUDA_ACTIVATION_NONE) && begin_call(&op, FEW, SPREAD_UNIFORM) &&
        check_call(&op) && begin_call(&op, MANY, SPREAD_UNIFORM))
        check_call(&op);
    finish(&op);
}

// On a whole bank, and on one that holds only the last two experts.
GPU_TEST(ids_outside_the_bank_are_skipped_and_repeats_count, 2 * FOUR_BIT_OPERATIONS)
{
    static const int32_t ids[][SLOTS] = {{0, -1}, {-1, -1}, {EXPERTS, 2}, {3, 3}, {1, 3}};
    struct moe_case layer = affine_banks(4, 320, 192);
    const int32_t first = layer.shard.experts.first = job->index % 2 * 2;
    if (!job_open_moe(job, layer, MANY))
        return;
    struct operation op;
    bool running = prepare_listed(&op, job, job->index / 2);
    for (int64_t tokens = LENGTH(ids); running && tokens <= MANY; tokens *= 5) {
        running = begin_call(&op, tokens, SPREAD_UNIFORM);
        for (int64_t pair = 0; running && pair < tokens * SLOTS; pair++) {
            const int32_t id = ids[pair / SLOTS % LENGTH(ids)][pair % SLOTS];
            const bool skipped = id < first || id >= EXPERTS;
            ((int32_t *)guarded_row(&op.arrays[IDS], 0))[pair] = id;
            element_store(guarded_row(&op.arrays[WEIGHTS], 0), MIRCUDA_BF16, pair,
                          skipped ? NAN : 0.75f);
            if (skipped && op.params.kind == REDUCE)
                memset(guarded_row(&op.arrays[INPUT], pair), 0xff,
                       guarded_row_bytes(&op.arrays[INPUT]));
        }
        running = running && check_call(&op);
    }
    finish(&op);
}

static void set_groups(const struct mircuda_matrix *matrix, float scale, float offset)
{
    for (int64_t i = 0; i < matrix->scales.shape[0] * matrix->scales.shape[1]; i++) {
        element_store((void *)matrix->scales.data, MIRCUDA_BF16, i, scale);
        element_store((void *)matrix->offsets.data, MIRCUDA_BF16, i, offset);
    }
}

// Every slot names expert 0 with the weight 1, and every input is 0.
static bool begin_blank_call(struct operation *op, int64_t tokens)
{
    if (!begin_call(op, tokens, SPREAD_UNIFORM))
        return false;
    for (enum array i = INPUT; i <= IDS; i++)
        memset(guarded_row(&op->arrays[i], 0), 0,
               op->arrays[i].rows * guarded_row_bytes(&op->arrays[i]));
    for (int64_t pair = 0; pair < tokens * SLOTS; pair++)
        element_store(guarded_row(&op->arrays[WEIGHTS], 0), MIRCUDA_BF16, pair, 1);
    return true;
}

static bool expect_output(const struct operation *op, int64_t row, int64_t column, double expected)
{
    const double got = element_load(guarded_row(&op->arrays[OUTPUT], row), MIRCUDA_BF16, column);
    if (got != expected)
        job_fail(op->job, "%d tokens, output [%d, %d]: expected %.9g, got %.9g",
                 (int)op->arrays[IDS].rows, (int)row, (int)column, expected, got);
    return got == expected;
}

// All weights of gate and down are 1, and those of up 2. An input row sums to 1 or to a little
// more, which the inner rounding must remove. Reduce subtracts the one from the other.
GPU_TEST(inner_values_are_rounded, FOUR_BIT_OPERATIONS)
{
    static const double expected[FOUR_BIT_OPERATIONS] = {1, 1.6796875, 1.4609375, 0};
    if (!job_open_moe(job, affine_banks(4, 320, 192), MANY))
        return;
    const struct mircuda_expert *expert = job->moe.block.experts;
    set_groups(&expert->gate, 0, 1);
    set_groups(&expert->up, 0, 2);
    set_groups(&expert->down, 0, 1);
    struct operation op;
    bool right = prepare_listed(&op, job, job->index) &&
                 job_ok(job, block_fill(&job->moe.packed, &job->moe.block, 0));
    for (int64_t tokens = FEW; right && tokens <= MANY; tokens += MANY - FEW) {
        right = begin_blank_call(&op, tokens);
        for (int64_t row = 0; right && row < op.arrays[INPUT].rows; row++) {
            element_store(guarded_row(&op.arrays[INPUT], row), MIRCUDA_BF16, 0, 1);
            element_store(guarded_row(&op.arrays[INPUT], row), MIRCUDA_BF16, 150,
                          row % 2 * 0x3p-10f);
            element_store(guarded_row(&op.arrays[WEIGHTS], 0), MIRCUDA_BF16, row, row % 2 ? 1 : -1);
        }
        right = right && job_ok(job, launch(&op));
        const struct guarded *output = &op.arrays[OUTPUT];
        for (int64_t at = 0; right && at < output->rows * output->columns; at++)
            right = expect_output(&op, at / output->columns, at % output->columns,
                                  expected[job->index]);
    }
    finish(&op);
}

// Each holds the codes 0, 1, 2 and so on, modulo 2^bits.
static const struct stream {
    int bits, codes;
    uint32_t words[5];
} streams[] = {
    {2, 16, {0xe4e4e4e4}},
    {3, 32, {0x88fac688, 0xc688fac6, 0xfac688fa}},
    {5, 32, {0x8a418820, 0xc5a92839, 0xca307b9a, 0x38bdab49, 0xffbbcdeb}},
    {6, 16, {0x440c2040, 0xa2481c61, 0x3ce34c2c}},
};

GPU_TEST(a_row_is_one_stream_of_bits, LENGTH(streams))
{
    const struct stream *stream = &streams[job->index];
    if (!job_open_moe(job, affine_banks(stream->bits, 320, 192), 1))
        return;
    const struct mircuda_matrix *down = &job->moe.block.experts->down;
    memcpy((void *)down->codes.data, stream->words, stream->codes * stream->bits / 8);
    set_groups(down, 1, 0);
    struct operation op;
    bool right = prepare(&op, job, REDUCE, MIRCUDA_ACTIVATION_NONE) &&
                 job_ok(job, block_fill(&job->moe.packed, &job->moe.block, 0));
    for (int k = 0; right && k < stream->codes && begin_blank_call(&op, 1); k++) {
        element_store(guarded_row(&op.arrays[INPUT], 0), MIRCUDA_BF16, k, 1);
        right = job_ok(job, launch(&op)) && expect_output(&op, 0, 0, k % (1 << stream->bits));
    }
    finish(&op);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(random_calls_match_the_reference),
        cmocka_unit_test(pair_takes_any_bank),
        cmocka_unit_test(ids_outside_the_bank_are_skipped_and_repeats_count),
        cmocka_unit_test(inner_values_are_rounded),
        cmocka_unit_test(a_row_is_one_stream_of_bits),
    };
    return cmocka_run_group_tests(tests, NULL, close_devices);
}
