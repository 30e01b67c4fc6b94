// A whole mixture-of-experts layer: hostile routing, independent tokens and shards.
#include <math.h>

#include "harness/jobs.h"

// One token and a few read each slot's weights directly. More are grouped by expert, at first by
// the block that also selects.
enum { MAX_TOKENS = 50, STARTS = 3 };
static const int64_t token_counts[] = {1, 7, 20, MAX_TOKENS};

GPU_TEST(every_start_matches_the_reference_at_every_spread, STARTS *SPREADS)
{
    static const int64_t counts[] = {1, 2, 9, 16, 17, 32, 33, MAX_TOKENS};
    if (job_open_moe(job, common_moe(job->index / SPREADS), MAX_TOKENS))
        for (int i = 0; i < LENGTH(counts); i++)
            job_check_moe(job,
                          (struct moe_call){counts[i], i, job->index % SPREADS, .in_place = i % 2,
                                            .router_input = i % 3 == 0, .skips = i % 3 == 1});
}

GPU_TEST(a_layer_with_its_norm_can_update_the_hidden_state_in_place, 2 * LENGTH(token_counts))
{
    struct moe_case layer = common_moe(MIRCUDA_MOE_FROM_INPUT);
    layer.recipe.input_norm = true;
    layer.options.norm_adds_one = job->index % 2;
    if (job_open_moe(job, layer, MAX_TOKENS))
        job_check_moe(job, (struct moe_call){token_counts[job->index / 2], .in_place = true,
                                             .over_input = true});
}

GPU_TEST(more_slots_than_a_grid_has_rows, 2)
{
    enum { TOKENS = 8192 };
    struct moe_case layer = common_moe(MIRCUDA_MOE_FROM_SCORES);
    layer.recipe.hidden = layer.recipe.width = 136;
    layer.recipe.shared_width = layer.recipe.shared_gate = 0;
    if (job_open_moe(job, layer, TOKENS))
        job_check_moe(job, (struct moe_call){TOKENS, .spread = job->index ? SPREAD_ALL_ON_ONE
                                                                          : SPREAD_UNIFORM});
}

static void spoil(const struct guarded *rows, int64_t token, int kind)
{
    static const struct {
        float value;
        int count;
    } kinds[] = {{NAN, INT32_MAX}, {NAN, 1}, {-INFINITY, INT32_MAX}, {INFINITY, 2}};
    kind %= LENGTH(kinds);
    for (int64_t i = 0; i < kinds[kind].count && i < rows->columns; i++)
        element_store(guarded_row(rows, token), rows->dtype, (token + 5 * i) % rows->columns,
                      kinds[kind].value);
}

static bool are_distinct_experts(const int32_t *ids, const struct mircuda_routing *routing)
{
    for (int slot = 0; slot < routing->top_k; slot++)
        for (int earlier = -1; earlier < slot; earlier++)
            if (earlier < 0 ? ids[slot] < 0 || ids[slot] >= routing->experts
                            : ids[slot] == ids[earlier])
                return false;
    return true;
}

// Spoils the even tokens. Bad scores still give finite outputs, and a bad input none.
static void check_spoiled(struct job *job, enum operand_id spoiled)
{
    if (!job_keep(job))
        return;
    for (int64_t token = 0; token < job->call.tokens; token += 2)
        spoil(op_array(job, spoiled), token, token / 2);
    bool right = job_rerun(job) && (spoiled != OP_SCORES || job_judge(job));
    for (int64_t token = 0; right && token < job->call.tokens; token++) {
        const bool finite = isfinite(op_load(job, OP_OUTPUT, token, 0));
        const char *fault =
            !are_distinct_experts(op_row(job, OP_IDS, token), job->moe.plan.params.routing)
                ? "has ids that repeat or are out of range"
            : token % 2 && !is_kept(job, OP_OUTPUT, token)    ? "changed with its neighbours"
            : token % 2 == 0 && spoiled == OP_INPUT && finite ? "lost its NaN"
                                                              : NULL;
        if (!(right = !fault))
            job_fail(job, "with spoiled %s, token %d %s", spoiled == OP_INPUT ? "inputs" : "scores",
                     (int)token, fault);
    }
}

GPU_TEST(nan_and_infinity_stay_in_their_token, 3)
{
    const mircuda_moe_start start = job->index ? MIRCUDA_MOE_FROM_SCORES : MIRCUDA_MOE_FROM_INPUT;
    if (job_open_moe(job, common_moe(start), MAX_TOKENS))
        for (int i = 0; i < LENGTH(token_counts); i++)
            if (job_check_moe(job, (struct moe_call){token_counts[i]}))
                check_spoiled(job, job->index == 2 ? OP_SCORES : OP_INPUT);
}

GPU_TEST(a_token_gives_the_same_bits_in_any_position, LENGTH(token_counts) - 1)
{
    const int64_t tokens = token_counts[job->index + 1];
    if (!job_open_moe(job, common_moe(MIRCUDA_MOE_FROM_INPUT), MAX_TOKENS) ||
        !job_begin_moe(job, (struct moe_call){tokens}))
        return;
    for (enum operand_id i = OP_INPUT; i <= OP_RESIDUAL; i += OP_RESIDUAL - OP_INPUT)
        memcpy(op_row(job, i, tokens - 1), op_row(job, i, 0), guarded_row_bytes(op_array(job, i)));
    const struct guarded *output = op_array(job, OP_OUTPUT);
    if (job_recheck(job) && !same_row(output, 0, output, tokens - 1))
        job_fail(job, "the first token gave other bits as the last");
}

// A row's values depend only on its number, so each call is the start of the longest.
GPU_TEST(batch_invariance_pins_the_bits, STARTS + 1)
{
    enum { MOST = 600 };
    static const int64_t counts[] = {1, 4, 16, 17, 33, 64, 130, 257};
    struct moe_case layer = common_moe(job->index % STARTS);
    layer.options.batch_invariant = true;
    if (job->index == STARTS) { // few large experts, whose sums could be split
        layer.recipe.hidden = 1024, layer.recipe.width = 2048;
        layer.recipe.routing = (struct mircuda_routing){.experts = 4, .top_k = 2};
        layer.recipe.input_norm = true;
    }
    bool same = job_open_moe(job, layer, MOST) && job_check_moe(job, (struct moe_call){MOST}) &&
                job_keep(job);
    for (int i = 0; same && i < LENGTH(counts); i++) {
        same = job_check_moe(job, (struct moe_call){counts[i]});
        for (int64_t token = 0; same && token < counts[i]; token++)
            same = job_expect(job, is_kept(job, OP_OUTPUT, token),
                              "token %d has other bits among %d", (int)token, (int)counts[i]);
    }
}

static void expect_only_padding_changed(struct job *job, const bool *padding)
{
    const struct guarded *ids = op_array(job, OP_IDS);
    bool right = true;
    for (int64_t token = 0; right && token < ids->rows; token++) {
        right = padding[token]
                    ? same_row(op_array(job, OP_OUTPUT), token, op_array(job, OP_RESIDUAL), token)
                    : is_kept(job, OP_OUTPUT, token) && is_kept(job, OP_IDS, token);
        for (int slot = 0; padding[token] && slot < ids->columns; slot++)
            right &= op_load(job, OP_IDS, token, slot) == -1;
        job_expect(job, right, "token %d is wrong %s padding", (int)token,
                   padding[token] ? "as" : "beside");
    }
}

// Every third token is padding, with NaN for its input. Without a shared expert, it then gets just
// its residual.
GPU_TEST(padding_chooses_no_expert, 2 * LENGTH(token_counts))
{
    const int64_t tokens = token_counts[job->index / 2];
    struct moe_case layer = common_moe(job->index % 2);
    layer.recipe.shared_width = layer.recipe.shared_gate = 0;
    struct guarded padding = {0};
    if (job_open_moe(job, layer, MAX_TOKENS) && job_check_moe(job, (struct moe_call){tokens}) &&
        job_keep(job) &&
        job_ok(job, guarded_create(&padding, job->device, job->moe.stream, MIRCUDA_U8, 1, tokens,
                                   (struct placement){.shift = 1}))) {
        bool *is_padding = guarded_row(&padding, 0);
        for (int64_t token = 0; token < tokens; token++)
            if ((is_padding[token] = token % 3 == 0))
                spoil(op_array(job, OP_INPUT), token, 0);
        struct mircuda_moe_call call = job->moe_run.call;
        call.padding = padding.data;
        if (job_ok(job, guarded_upload(&padding)) && job_upload(job) &&
            job_ok(job, mircuda_moe_run(job->moe.moe, &call)) && job_download(job))
            expect_only_padding_changed(job, is_padding);
    }
    guarded_destroy(&padding);
}

GPU_TEST(ids_and_weights_need_not_be_asked_for, 2 * LENGTH(token_counts))
{
    if (!job_open_moe(job, common_moe(job->index % 2), MAX_TOKENS) ||
        !job_check_moe(job, (struct moe_call){token_counts[job->index / 2]}) || !job_keep(job))
        return;
    job->operands[OP_IDS].role = job->operands[OP_WEIGHTS].role = ABSENT;
    if (job_upload(job) && job_launch(job))
        job_same_bits(job);
}

// Four experts with two slots, and nothing besides them.
static struct moe_case bare_moe(void)
{
    struct moe_case layer = common_moe(MIRCUDA_MOE_FROM_IDS);
    layer.recipe.routing = (struct mircuda_routing){.experts = 4, .top_k = 2};
    layer.recipe.shared_width = layer.recipe.shared_gate = layer.options.residual = false;
    return layer;
}

// On whole banks, and on ones that hold only the last two experts. The reference allows no error
// in the zeros of a token that skips every slot.
GPU_TEST(ids_outside_the_banks_are_skipped_and_repeats_count, 2)
{
    static const int32_t ids[][2] = {{0, -1}, {-1, -1}, {4, 2}, {0, 0}, {3, 3}};
    struct moe_case layer = bare_moe();
    const int32_t first = layer.shard.experts.first = 2 * job->index;
    if (!job_open_moe(job, layer, MAX_TOKENS))
        return;
    // The last call skips every slot of every token.
    for (int i = 0; i <= LENGTH(token_counts); i++) {
        const bool none = i == LENGTH(token_counts);
        if (!job_begin_moe(job, (struct moe_call){none ? MAX_TOKENS : token_counts[i]}))
            return;
        for (int64_t pair = 0; pair < 2 * job->call.tokens; pair++) {
            const int32_t id = none ? -1 : ids[pair / 2 % LENGTH(ids)][pair % 2];
            op_store(job, OP_IDS, 0, pair, id);
            if (id < first || id >= layer.recipe.routing.experts)
                op_store(job, OP_WEIGHTS, 0, pair, NAN);
        }
        job_recheck(job);
    }
}

GPU_TEST(unused_experts_never_reach_the_output, 1)
{
    enum { EXPERTS = 64, USED = EXPERTS - 1, TOKENS = 33 };
    struct moe_case layer = bare_moe();
    layer.recipe.routing = (struct mircuda_routing){.experts = EXPERTS, .top_k = 1};
    bool running = job_open_moe(job, layer, TOKENS);
    for (int32_t e = 0; running && e < USED; e++) {
        const struct mircuda_expert *expert = &job->moe.block.experts[e];
        const struct mircuda_matrix *matrices[] = {&expert->gate, &expert->up, &expert->down};
        for (int i = 0; i < LENGTH(matrices); i++) {
            memset((void *)matrices[i]->scales.data, 0xff, matrices[i]->scales.bytes);
            memset((void *)matrices[i]->bias.data, 0xff, matrices[i]->bias.bytes);
        }
        running = job_ok(job, block_fill(&job->moe.packed, &job->moe.block, e));
    }
    for (int64_t tokens = 1; running && tokens <= TOKENS; tokens += TOKENS - 1) {
        running = job_begin_moe(job, (struct moe_call){tokens});
        for (int64_t token = 0; running && token < tokens; token++)
            op_store(job, OP_IDS, token, 0, USED);
        running = running && job_recheck(job);
    }
}

enum { MOST_RANKS = 4 };
enum weights { COMMON, ACT_ORDER, BLOCK_FP8 };

static const struct split {
    enum weights weights;
    int ranks;
    struct reference_shard shards[MOST_RANKS];
} splits[] = {
    {COMMON, 3, {{.experts = {0, 5}}, {.experts = {5, 1}}, {.experts = {6}}}},
    {COMMON, 2, {{.width = {0, 256}}, {.width = {256}}}},
    // Experts, width and the shared expert at once, with cuts inside groups.
    {COMMON,
     4,
     {{{0, 8}, {0, 200}, {0, 160}},
      {{0, 8}, {200}, {160, 160}},
      {{8}, {0, 200}, {320, 160}},
      {{8}, {200}, {480}}}},
    {ACT_ORDER, 2, {{.width = {0, 192}}, {.width = {192}}}},
    // The second half starts 64 columns into a block.
    {BLOCK_FP8, 2, {{.width = {0, 192}}, {.width = {192}}}},
};

static struct moe_case split_layer(enum weights weights)
{
    struct moe_case layer = weights == COMMON ? common_moe(MIRCUDA_MOE_FROM_SCORES) : bare_moe();
    layer.recipe.hidden = 256;
    layer.recipe.width = weights == COMMON ? 512 : 384;
    layer.recipe.shared_width = weights == COMMON ? 640 : 0;
    if (weights == ACT_ORDER)
        layer.recipe.down = common_matrix(0, 0, ORDER_SHUFFLED);
    if (weights == BLOCK_FP8)
        layer.recipe.up = (struct random_recipe){MIRCUDA_FORMAT_FP8, .group_size = 128, MIRCUDA_F32,
                                                 .block_rows = 128};
    return layer;
}

GPU_TEST(shards_add_up_with_biases_residual_and_shared_expert, 2 * LENGTH(splits))
{
    const struct split *split = &splits[job->index / 2];
    const struct moe_call call = {job->index % 2 ? 20 : 3};
    if (!job_open_moe(job, split_layer(split->weights), call.tokens) || !job_check_moe(job, call))
        return;
    const struct mircuda_moe_params options = job->asked.moe.options;
    void *rows[MOE_OUTPUT];
    for (enum moe_array i = 0; i < MOE_OUTPUT; i++)
        rows[i] = guarded_row(&job->moe_run.arrays[i], 0);
    struct reference_moe whole = moe_expected(&job->moe, &options, rows, call.tokens);
    bool right = true;
    for (int i = 0; right && i < split->ranks; i++) {
        struct op_case asked = job->asked;
        asked.moe.shard = split->shards[i];
        struct job *rank = op_spawn(job, false);
        right = job_open_op(rank, asked) && job_check_moe(rank, call);
    }
    if (right)
        job_judge_shards(job, whole.output, 2,
                         reference_moe_l2_limit(&options, whole.output, call.tokens,
                                                job->asked.moe.recipe.hidden));
    reference_moe_free(&whole);
}
