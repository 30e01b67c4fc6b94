// What tuning reported, and whether operations that are prepared afterwards follow it.
#ifndef TEST_TUNE_RESULTS_H
#define TEST_TUNE_RESULTS_H

#include <stdio.h>

#include "harness/jobs.h"
#include "mircuda/tune.h"
#include "support/folder.h"
#include "tune/candidates.h"

struct results {
    int count, winners, wrong;
    struct result {
        char product[16], planned[96], chosen[96];
        int tokens, timed;
        double planned_us, winner_us;
    } all[32];
};

static inline void keep_result(void *user, const struct mircuda_tune_result *result)
{
    struct results *results = user;
    assert_in_range(results->count, 0, 31);
    struct result *kept = &results->all[results->count++];
    *kept = (struct result){
        .tokens = (int)result->tokens, result->timed, result->planned_us, result->winner_us};
    snprintf(kept->product, sizeof kept->product, "%s", result->product);
    snprintf(kept->planned, sizeof kept->planned, "%s", result->planned);
    snprintf(kept->chosen, sizeof kept->chosen, "%s",
             result->winner ? result->winner : result->planned);
    results->winners += result->winner != NULL;
    results->wrong += result->wrong;
}

#define AT_COUNTS(results, ...)                                                                    \
    mircuda_tune_params(.tokens = (int64_t[]){__VA_ARGS__},                                        \
                        .token_count = sizeof((int64_t[]){__VA_ARGS__}) / sizeof(int64_t),         \
                        .report = keep_result, .user = (results))

// The first `count` results are those of the operation's own products, in their order.
static inline void expect_plans(const mircuda_linear *linear, const mircuda_moe *moe,
                                const struct results *results, int count, bool tuned)
{
    for (const struct result *result = results->all; result < results->all + count;) {
        struct mc_tuning_point points[MC_MAX_TUNING_POINTS];
        const int products = mc_list_tuning_points(linear, moe, result->tokens, points);
        for (int i = 0; i < products; i++, result++)
            assert_string_equal(mc_plan_name(mc_range_at_point(&points[i])->launches.plans).text,
                                tuned ? result->chosen : result->planned);
    }
}

// Winners must not reach the cache that all tests share, but its kernels save compiling. So the
// test's own folder is the cache, with links to them. New kernels are handed back.
static inline int enter_own_cache(void **state)
{
    return enter_folder(state) ||
           (system("cp -s \"$MIRCUDA_CACHE_DIR\"/*.mircuda-kernel . 2>/dev/null") < 0);
}

static inline int leave_own_cache(void **state)
{
    return system("test -d \"$MIRCUDA_CACHE_DIR\" && find . -type f -name '*.mircuda-kernel' "
                  "-exec mv -n -t \"$MIRCUDA_CACHE_DIR\" {} +") < 0 ||
           leave_folder(state);
}

#endif
