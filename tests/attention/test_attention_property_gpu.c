// Random attention against the reference.
//
// MIRCUDA_TEST_CASES is the number of specs and MIRCUDA_TEST_SEED the seed of the first. A case's
// number added to that seed gives the seed that repeats it alone.
#include <math.h>
#include <sys/param.h>

#include "harness/random_cases.h"

enum { DEFAULT_CASES = 16, CALLS = 10, MOST_CACHE_ELEMENTS = 1 << 23 };

static struct mircuda_attention_params draw_params(struct rng *rng, mircuda_dtype dtype)
{
    struct mircuda_attention_params params = {.kv_heads = PICK(rng, 1, 2, 3, 8)};
    params.heads = params.kv_heads * PICK(rng, 1, 2, 4, 7, 8, 12, 32);
    params.head_size = one_in(rng, 2) ? PICK(rng, 64, 128, 256) : 8 * between(rng, 8, 32);
    params.max_new_tokens = PICK(rng, 1, 1, 2, 5, MIRCUDA_ATTENTION_MAX_NEW_TOKENS);
    params.scale = one_in(rng, 3) ? 0.04f : 0;
    params.qk_norm = one_in(rng, 2);
    params.norm_adds_one = params.qk_norm && one_in(rng, 2);
    params.norm_epsilon = one_in(rng, 2) ? 1e-6f : 0.25f;
    params.rotary_size =
        16 * (one_in(rng, 2) ? params.head_size / 16 : between(rng, 0, params.head_size / 16));
    params.rotary_pairs = one_in(rng, 3);
    params.angles_dtype = one_in(rng, 2) ? dtype : MIRCUDA_F32;
    params.window = one_in(rng, 3) ? PICK(rng, 5, 100, 1000, 4096) : 0;
    params.soft_cap = one_in(rng, 3) ? PICK(rng, 2, 50) : 0;
    params.sinks_dtype = one_in(rng, 3) ? draw_type(rng) : MIRCUDA_DTYPE_NONE;
    params.follows_projection = one_in(rng, 2);
    return params;
}

static struct attention_call
draw_call(struct rng *rng, const struct mircuda_attention_params *params, int64_t sequences)
{
    const double longest =
        (double)MOST_CACHE_ELEMENTS / (sequences * params->kv_heads * params->head_size);
    struct attention_call call = {.page_size = PICK(rng, 0, 1, 16, 16, 48, 256)};
    call.context = (int32_t)pow(longest, sqrt(random_uniform(draw_bits(rng))));
    call.new_tokens =
        between(rng, 1, sequences > 32 ? MIN(params->max_new_tokens, 2) : params->max_new_tokens);
    call.lengths = PICK(rng, LENGTHS_EQUAL, LENGTHS_FALLING, LENGTHS_RANDOM, LENGTHS_RANDOM);
    call.capacity =
        call.page_size > 1 && one_in(rng, 2) ? 131072 : call.context + between(rng, 0, 9);
    call.layout = between(rng, 0, CACHE_LAYOUTS - 1);
    call.angle_id_dtype = one_in(rng, 3) ? PICK(rng, MIRCUDA_I32, MIRCUDA_I64) : MIRCUDA_DTYPE_NONE;
    call.distinct = call.page_size && call.lengths != LENGTHS_RANDOM && one_in(rng, 3) ? 2 : 0;
    call.ragged = one_in(rng, 2);
    call.padded = one_in(rng, 2);
    return call;
}

GPU_TEST(random_attention_matches_the_reference,
         (int)MAX(test_setting("MIRCUDA_TEST_CASES", DEFAULT_CASES), 1))
{
    struct rng *rng = &(struct rng){test_setting("MIRCUDA_TEST_SEED", 0) + job->index};
    struct op_case asked = {&attention_op, .dtype = PICK(rng, MIRCUDA_BF16, MIRCUDA_F16)};
    asked.attention.params = draw_params(rng, asked.dtype);
    if (!job_open_op(job, asked))
        return;
    for (int i = 0; i < CALLS; i++) {
        const int64_t sequences = draw_tokens(rng, MIRCUDA_ATTENTION_MAX_SEQUENCES, i, CALLS);
        job->asked.attention.call = draw_call(rng, &asked.attention.params, sequences);
        job_check(job, (struct trial_call){sequences, draw_bits(rng)});
    }
}
