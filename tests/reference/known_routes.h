// Scores whose ids and BF16 weights are known, for the reference and the GPU alike.
#ifndef TEST_KNOWN_ROUTES_H
#define TEST_KNOWN_ROUTES_H

#include <math.h>

#include "mircuda/router.h"

enum { KNOWN_EXPERTS = 8, KNOWN_SLOTS = 3 };

#define LIBMIR(all, chosen)                                                                        \
    {                                                                                              \
        .experts = (all), .top_k = (chosen), .expert_scale_dtype = MIRCUDA_BF16,                   \
        .renormalize = true                                                                        \
    }
#define SIGMOID_OF_8                                                                               \
    {                                                                                              \
        .experts = 8, .top_k = 2, .scoring = MIRCUDA_SCORING_SIGMOID, .renormalize = true          \
    }
#define SOFTPLUS(all, chosen, renormalized)                                                        \
    {                                                                                              \
        .experts = (all), .top_k = (chosen), .scoring = MIRCUDA_SCORING_SQRT_SOFTPLUS,             \
        .renormalize = (renormalized)                                                              \
    }
#define ALL_EIGHT(score)                                                                           \
    {                                                                                              \
        score, score, score, score, score, score, score, score                                     \
    }

static const struct known_route {
    struct mircuda_routing routing;
    bool round_scores;
    float scores[KNOWN_EXPERTS];
    int32_t ids[KNOWN_SLOTS];
    float weights[KNOWN_SLOTS], tolerance;
    float scales[KNOWN_EXPERTS]; // 0 means 1
} known_routes[] = {
    {LIBMIR(4, 3),
     true,
     {1, 3, 3, 2},
     {1, 2, 3},
     {0.421875f, 0.84375f, 0.07763671875f},
     .scales = {1, 1, 2, 0.5f}},
    // The scores rank before they are rounded, and weigh after it.
    {LIBMIR(4, 2), true, {20.06f, 19.95f}, {0, 1}, {0.5f, 0.5f}},
    {LIBMIR(4, 2), true, {19.95f, 20.06f}, {1, 0}, {0.5f, 0.5f}},
    {LIBMIR(4, 2), false, {20.06f, 19.95f}, {0, 1}, {0.527f, 0.473f}, 0.0005f},
    {LIBMIR(4, 2), true, {-1, -0.0f, 0.0f, -0.0f}, {1, 2}, {0.5f, 0.5f}},
    {LIBMIR(4, 2), true, {1, -INFINITY, -INFINITY, -INFINITY}, {0, 1}, {1, 0}},
    {LIBMIR(4, 2), true, {-INFINITY, -INFINITY, -INFINITY, -INFINITY}, {0, 1}, {0, 0}},
    {LIBMIR(4, 2), true, {NAN, -INFINITY, NAN, -3e38f}, {3, 0}, {1, 0}},
    {LIBMIR(4, 3), true, {5, INFINITY, 7, INFINITY}, {1, 3, 2}, {0.5f, 0.5f, 0}},
    {LIBMIR(8, 2), true, {0, NAN, 1, 9}, {3, 2}, {1, 0.000335f}, 1e-6f},
    // Underflow gives no NaN, and the models' guard of 1e-20 leaves a sum of 0.037 at -50.
    {SIGMOID_OF_8, false, ALL_EIGHT(-100), {0, 1}, {0, 0}, 1e-20f},
    {SIGMOID_OF_8, false, ALL_EIGHT(-50), {0, 1}, {0.01857f, 0.01857f}, 1e-4f},
    // The root of the softplus neither overflows nor underflows before its result does.
    {SOFTPLUS(4, 3, false), false, {0, 100, -200, -60}, {1, 0, 3}, {10, 0.83203125f, 0x1.a6p-44f}},
    {SOFTPLUS(8, 2, true), false, ALL_EIGHT(-100), {0, 1}, {0.01857f, 0.01857f}, 1e-4f},
    {SOFTPLUS(4, 3, true), false, {5, INFINITY, NAN, INFINITY}, {1, 3, 0}, {0.5f, 0.5f, 0}, 1e-18f},
    {SOFTPLUS(4, 3, true), false, {NAN, -INFINITY, 3, NAN}, {2, 0, 1}, {1, 0, 0}},
};

#endif
