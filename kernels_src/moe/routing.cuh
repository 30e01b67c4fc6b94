// One warp chooses a token's experts and weighs them, by the steps in mircuda/router.h.
#pragma once

#include "common/numbers.cuh"
#include "moe/args.h"

constexpr int SLOTS = Config::slots, WEIGHT_TYPE = Config::weight_type;
constexpr int EXPERTS = Config::experts; // 0 where the kernel is given the ids
constexpr bool SELECTS = EXPERTS > 0;
constexpr int LANE_SLOTS = (SLOTS + 31) / 32;

DEVICE float sigmoid(float value)
{
    return __frcp_rn(1 + __expf(-value));
}

// Far below 0, the softplus is e^x to the last bit, and would underflow long before its root does.
// Infinity is capped so that weights can be renormalized.
DEVICE float sqrt_softplus(float value)
{
    const float softplus = fminf(fmaxf(value, 0), 0x1p126f) + log1pf(__expf(-fabsf(value)));
    return value < -20 ? __expf(0.5f * value) : __fmul_rn(softplus, rsqrtf(softplus));
}

// Of the scorings that take each expert alone.
DEVICE float own_share(float score)
{
    return Config::scoring == SCORING_SQRT_SOFTPLUS ? sqrt_softplus(score) : sigmoid(score);
}

// The expert's number within the bank, or -1.
DEVICE int in_bank(const route &route, int id)
{
    const u32 local = (u32)id - route.first_expert;
    return local < (u32)route.experts ? (int)local : -1;
}

// Lane l has experts l, l + 32 and so on, and receives the slots with those numbers. Every block
// reads the same few lines of scores, so each line must take only one request.
class Selection {
    static constexpr int EACH = SELECTS ? (EXPERTS + 31) / 32 : 1;
    static constexpr int EXPERT_GROUPS = Config::expert_groups,
                         BIAS_TYPE = Config::choice_bias_type;
    // Otherwise the scores rank the experts just as well, and without rounding.
    static constexpr bool RANKS_BY_SHARE = BIAS_TYPE != TYPE_NONE || Config::best_two;
    static constexpr bool SOFTMAX = Config::scoring == SCORING_SOFTMAX;
    // Keys order as the floats do. These two lie below -infinity.
    static constexpr u32 TAKEN = 0, EXCLUDED = 1;

    const route &from;
    const int lane;
    float scores[EACH] = {}, biases[EACH] = {};
    u32 keys[EACH] = {};
    u32 is_padding = 0;

    DEVICE int expert(int index) const { return 32 * index + lane; }

    static DEVICE float infinity() { return __uint_as_float(0x7f800000); }

    static DEVICE u32 key_of(float value)
    {
        const int bits = __float_as_int(fmaxf(value, -infinity()) + 0.0f); // no NaN, and no -0
        return bits ^ (bits >> 31 | 0x80000000);
    }

    static DEVICE float value_of(u32 key)
    {
        return __uint_as_float(key ^ (~(int)key >> 31 | 0x80000000));
    }

    static DEVICE bool is_first(bool candidate, int lane)
    {
        return lane == __ffs(__ballot_sync(~0u, candidate)) - 1;
    }

    // A softmax over what the warp holds.
    struct Softmax {
        float top = -infinity(), sum = 0;

        template <int COUNT>
        DEVICE explicit Softmax(const float (&values)[COUNT])
        {
            UNROLL
            for (int i = 0; i < COUNT; i++)
                top = fmaxf(top, values[i]);
            top = value_of(__reduce_max_sync(~0u, key_of(top)));
            UNROLL
            for (int i = 0; i < COUNT; i++)
                sum += power(values[i]);
            sum = fmaxf(warp_sum(sum), 1); // less only if all are -infinity
        }
        DEVICE float power(float value) const
        {
            return value == -infinity() ? 0 : value == top ? 1 : __expf(value - top);
        }
        DEVICE float share(float value) const { return power(value) / sum; }
    };

    DEVICE void exclude_groups()
    {
        constexpr int SIZE = EXPERT_GROUPS ? EXPERTS / EXPERT_GROUPS : 1;
        u32 my_group = TAKEN; // lane g gets the key of group g
        _Pragma("unroll (EXPERT_GROUPS * EACH <= 64 ? 32 : 1)") for (int group = 0;
                                                                     group < EXPERT_GROUPS; group++)
        {
            u32 first = TAKEN, second = TAKEN;
            UNROLL
            for (int i = 0; i < EACH; i++) {
                const u32 key = expert(i) / SIZE == group ? keys[i] : TAKEN;
                second = max(second, min(first, key)), first = max(first, key);
            }
            u32 best = __reduce_max_sync(~0u, first);
            if constexpr (Config::best_two && SIZE > 1) {
                const u32 rest = is_first(first == best, lane) ? second : first;
                best = key_of(value_of(best) + value_of(__reduce_max_sync(~0u, rest)));
            }
            my_group = lane == group ? best : my_group;
        }
        int rank = 0;
        UNROLL
        for (int group = 0; group < EXPERT_GROUPS; group++) {
            const u32 other = __shfl_sync(~0u, my_group, group);
            rank += other > my_group || (other == my_group && group < lane);
        }
        const u32 kept = __ballot_sync(~0u, rank < Config::top_groups);
        UNROLL
        for (int i = 0; i < EACH; i++)
            if (!(kept >> expert(i) / SIZE % 32 & 1))
                keys[i] = min(keys[i], EXCLUDED);
    }

    DEVICE int take_best()
    {
        u32 mine = TAKEN;
        int index = 0;
        UNROLL
        for (int i = 0; i < EACH; i++)
            mine = max(mine, keys[i]);
        const u32 best = __reduce_max_sync(~0u, mine);
        UNROLL
        for (int i = EACH - 1; i >= 0; i--)
            index = keys[i] == mine ? i : index;
        const int id = (int)__reduce_min_sync(~0u, mine == best ? expert(index) : ~0u);
        UNROLL
        for (int i = 0; i < EACH; i++)
            keys[i] = expert(i) == id ? TAKEN : keys[i];
        return id;
    }

    DEVICE float score_of(int id) const
    {
        float score = 0;
        UNROLL
        for (int i = 0; i < EACH; i++) {
            const float offered = __shfl_sync(~0u, scores[i], id % 32);
            score = id / 32 == i ? offered : score;
        }
        return Config::rounds_scores ? rounded<TYPE_BF16>(score) : score;
    }

  public:
    int ids[LANE_SLOTS] = {};
    float weights[LANE_SLOTS] = {};

    DEVICE int id(int index) const { return is_padding ? -1 : ids[index]; }

    // A kernel can work this out before its wait.
    DEVICE const u8 *first_score(i64 token) const
    {
        return (const u8 *)(from.scores + token * from.score_stride + lane);
    }

    DEVICE Selection(const route &from, int lane) : from(from), lane(lane)
    {
        __builtin_assume(lane >= 0 && lane < 32);
    }

    // Does not wait for the scores.
    DEVICE void load(const u8 *first_score)
    {
        UNROLL
        for (int i = 0; i < EACH; i++) {
            const int at = min(expert(i), EXPERTS - 1);
            scores[i] =
                load_fresh<TYPE_F32>(first_score, 32 * i + 31 < EXPERTS ? 32 * i : at - lane);
            if constexpr (BIAS_TYPE != TYPE_NONE)
                biases[i] = load_fresh<BIAS_TYPE>(from.choice_bias, at);
        }
    }

    // Likewise. Without it no token is padding.
    DEVICE void load_padding(i64 token)
    {
        asm volatile("{ .reg .pred p; setp.ne.b64 p, %1, 0; @p ld.relaxed.gpu.global.u8 %0, [%2]; }"
                     : "+r"(is_padding)
                     : "l"(from.padding), "l"(from.padding + token)
                     : "memory");
    }

    // The first `count` slots.
    DEVICE void choose(int count)
    {
        UNROLL
        for (int i = 0; i < EACH; i++)
            scores[i] = expert(i) < EXPERTS ? fmaxf(scores[i] * from.score_scale, -infinity())
                                            : -infinity();
        float ranked[EACH];
        UNROLL
        for (int i = 0; i < EACH; i++)
            ranked[i] = RANKS_BY_SHARE && !SOFTMAX ? own_share(scores[i]) : scores[i];
        if constexpr (RANKS_BY_SHARE && SOFTMAX) {
            const Softmax all(scores);
            UNROLL
            for (int i = 0; i < EACH; i++)
                ranked[i] = all.share(scores[i]);
        }
        UNROLL
        for (int i = 0; i < EACH; i++)
            keys[i] = expert(i) < EXPERTS ? key_of(ranked[i] + biases[i]) : TAKEN;
        if constexpr (EXPERT_GROUPS > 1)
            exclude_groups();
        UNROLL
        for (int i = 0; i < LANE_SLOTS; i++) {
            NO_UNROLL
            for (int slot = 0; slot < min(count - 32 * i, 32); slot++) {
                const int id = take_best();
                ids[i] = lane == slot ? id : ids[i];
            }
        }
    }

    // Needs all slots to have been chosen.
    DEVICE void weigh()
    {
        float chosen[LANE_SLOTS], sum = 0;
        UNROLL
        for (int i = 0; i < LANE_SLOTS; i++) {
            const float score = score_of(ids[i]);
            chosen[i] = 32 * i + lane < SLOTS ? score : -infinity();
            weights[i] = own_share(chosen[i]);
            sum += weights[i];
        }
        if constexpr (SOFTMAX) {
            const Softmax softmax = Config::renormalize ? Softmax(chosen) : Softmax(scores);
            UNROLL
            for (int i = 0; i < LANE_SLOTS; i++)
                weights[i] = softmax.share(chosen[i]);
        }
        const float divisor = !SOFTMAX && Config::renormalize ? warp_sum(sum) + 1e-20f : 1;
        UNROLL
        for (int i = 0; i < LANE_SLOTS; i++) {
            weights[i] = weights[i] / divisor * from.weight_scale;
            if constexpr (Config::expert_scale_type != TYPE_NONE)
                weights[i] *= load_fresh<Config::expert_scale_type>(from.expert_scale, ids[i]);
        }
    }

    DEVICE void choose_and_weigh(i64 token)
    {
        load(first_score(token));
        load_padding(token);
        choose(SLOTS);
        weigh();
    }

    DEVICE void store(i64 token) const
    {
        UNROLL
        for (int i = 0; i < LANE_SLOTS; i++) {
            if (32 * i + lane >= SLOTS)
                break;
            from.ids[token * SLOTS + 32 * i + lane] = id(i);
            store_number<WEIGHT_TYPE>(from.weights, token * SLOTS + 32 * i + lane, weights[i]);
        }
    }
};

// Of the shared expert.
class SharedWeight {
    Pending<TYPE_F32> score;

  public:
    DEVICE void load(const layer_output &to, i64 token)
    {
        score.load(to.gate_scores, to.gate_scores, token * to.gate_stride);
    }
    DEVICE float value(const layer_output &to) const
    {
        return to.gate_scores ? sigmoid(score.value()) : 1;
    }
};
