// The selected experts' pair, gated and reduce operations.
#include <math.h>

#include "harness/jobs.h"

#define PAIR MIRCUDA_EXPERTS_PAIR
#define GATED MIRCUDA_EXPERTS_GATED
#define REDUCE MIRCUDA_EXPERTS_REDUCE

// Few tokens read each slot's weights directly, and many are grouped by expert.
enum { FEW = 3, MANY = 30, EXPERTS = 4, SLOTS = 2, GROUP = 64 };

static struct op_case affine_case(mircuda_experts_kind kind, int bits, int64_t max_tokens)
{
    return (struct op_case){
        &experts_op, max_tokens, MIRCUDA_BF16,
        .moe.recipe = {320,
                       192,
                       {.experts = EXPERTS, .top_k = SLOTS},
                       MIRCUDA_ACTIVATION_SILU,
                       {MIRCUDA_FORMAT_MLX_AFFINE, bits, .group_size = GROUP, MIRCUDA_BF16}},
        .experts = kind};
}

static bool begin_call(struct job *job, int64_t tokens, enum moe_spread spread)
{
    return job_begin_moe(job, (struct moe_call){tokens, .seed = tokens, spread});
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

static struct op_case listed_case(int index, int64_t max_tokens)
{
    struct op_case asked = affine_case(operations[index].kind, operations[index].bits, max_tokens);
    if (operations[index].activation)
        asked.moe.recipe.activation = operations[index].activation;
    return asked;
}

GPU_TEST(random_calls_match_the_reference, LENGTH(operations))
{
    static const int64_t token_counts[] = {1, FEW, 16, 17, MANY, 150};
    if (job_open_op(job, listed_case(job->index, 150)))
        for (int i = 0; i < LENGTH(token_counts) * SPREADS; i++)
            if (begin_call(job, token_counts[i / SPREADS], i % SPREADS) && job_launch(job))
                job_judge(job);
}

// Gate and up have their own formats and each expert its own column order, in odd sizes.
GPU_TEST(pair_takes_any_bank, 1)
{
    struct op_case asked = affine_case(PAIR, 4, MANY);
    asked.moe.recipe.hidden = 203;
    asked.moe.recipe.width = 75;
    asked.moe.recipe.up = common_matrix(0, 0, ORDER_SHUFFLED);
    asked.moe.recipe.gate = common_matrix(0, 0, ORDER_NONE);
    if (job_open_op(job, asked) && job_check_moe(job, (struct moe_call){FEW, .seed = FEW}))
        job_check_moe(job, (struct moe_call){MANY, .seed = MANY});
}

// On a whole bank, and on one that holds only the last two experts.
GPU_TEST(ids_outside_the_bank_are_skipped_and_repeats_count, 2 * FOUR_BIT_OPERATIONS)
{
    static const int32_t ids[][SLOTS] = {{0, -1}, {-1, -1}, {EXPERTS, 2}, {3, 3}, {1, 3}};
    struct op_case asked = listed_case(job->index / 2, MANY);
    const int32_t first = asked.moe.shard.experts.first = job->index % 2 * 2;
    bool running = job_open_op(job, asked);
    for (int64_t tokens = LENGTH(ids); running && tokens <= MANY; tokens *= 5) {
        running = begin_call(job, tokens, SPREAD_UNIFORM);
        for (int64_t pair = 0; running && pair < tokens * SLOTS; pair++) {
            const int32_t id = ids[pair / SLOTS % LENGTH(ids)][pair % SLOTS];
            const bool skipped = id < first || id >= EXPERTS;
            op_store(job, OP_IDS, 0, pair, id);
            op_store(job, OP_WEIGHTS, 0, pair, skipped ? NAN : 0.75);
            if (skipped && asked.experts == REDUCE)
                memset(op_row(job, OP_INPUT, pair), 0xff,
                       guarded_row_bytes(op_array(job, OP_INPUT)));
        }
        running = running && job_recheck(job);
    }
}

static void set_groups(const struct mircuda_matrix *matrix, float scale, float offset)
{
    for (int64_t i = 0; i < matrix->scales.shape[0] * matrix->scales.shape[1]; i++) {
        element_store((void *)matrix->scales.data, MIRCUDA_BF16, i, scale);
        element_store((void *)matrix->offsets.data, MIRCUDA_BF16, i, offset);
    }
}

// Every slot names expert 0 with the weight 1, and every input is 0.
static bool begin_blank_call(struct job *job, int64_t tokens)
{
    if (!begin_call(job, tokens, SPREAD_UNIFORM))
        return false;
    memset(op_row(job, OP_INPUT, 0), 0, operand_bytes(&job->operands[OP_INPUT]));
    for (int64_t pair = 0; pair < tokens * SLOTS; pair++) {
        op_store(job, OP_IDS, 0, pair, 0);
        op_store(job, OP_WEIGHTS, 0, pair, 1);
    }
    return true;
}

static bool expect_output(const struct job *job, int64_t at, double expected)
{
    const double got = op_load(job, OP_OUTPUT, 0, at);
    return job_expect(job, got == expected, "output %d: expected %.9g, got %.9g", (int)at, expected,
                      got);
}

// All weights of gate and down are 1, and those of up 2. An input row sums to 1 or to a little
// more, which the inner rounding must remove. Reduce subtracts the one from the other.
GPU_TEST(inner_values_are_rounded, FOUR_BIT_OPERATIONS)
{
    static const double expected[FOUR_BIT_OPERATIONS] = {1, 1.6796875, 1.4609375, 0};
    if (!job_open_op(job, listed_case(job->index, MANY)))
        return;
    const struct mircuda_expert *expert = job->moe.block.experts;
    set_groups(&expert->gate, 0, 1);
    set_groups(&expert->up, 0, 2);
    set_groups(&expert->down, 0, 1);
    bool right = job_ok(job, block_fill(&job->moe.packed, &job->moe.block, 0));
    for (int64_t tokens = FEW; right && tokens <= MANY; tokens += MANY - FEW) {
        right = begin_blank_call(job, tokens);
        for (int64_t row = 0; right && row < op_array(job, OP_INPUT)->rows; row++) {
            op_store(job, OP_INPUT, row, 0, 1);
            op_store(job, OP_INPUT, row, 150, row % 2 * 0x3p-10f);
            op_store(job, OP_WEIGHTS, 0, row, row % 2 ? 1 : -1);
        }
        right = right && job_rerun(job);
        const struct guarded *output = op_array(job, OP_OUTPUT);
        for (int64_t at = 0; right && at < output->rows * output->columns; at++)
            right = expect_output(job, at, expected[job->index]);
    }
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
    if (!job_open_op(job, affine_case(REDUCE, stream->bits, 1)))
        return;
    const struct mircuda_matrix *down = &job->moe.block.experts->down;
    memcpy((void *)down->codes.data, stream->words, stream->codes * stream->bits / 8);
    set_groups(down, 1, 0);
    bool right = job_ok(job, block_fill(&job->moe.packed, &job->moe.block, 0));
    for (int k = 0; right && k < stream->codes && begin_blank_call(job, 1); k++) {
        op_store(job, OP_INPUT, 0, k, 1);
        right = job_rerun(job) && expect_output(job, 0, k % (1 << stream->bits));
    }
}
