// The reference's router. As everywhere in the reference, pointers are to host memory.
#ifndef REFERENCE_ROUTER_H
#define REFERENCE_ROUTER_H

#include "mircuda/router.h"
#include "reference/reference.h"

// A new array of values that allow no error. Free it.
struct reference_value *reference_values(const void *array, mircuda_dtype dtype, int64_t count);

// [call->tokens][width] values. The scale times the multiplier is rounded, as it is by definition.
struct reference_value *reference_normalize(const struct mircuda_normalize_params *options,
                                            const struct mircuda_normalize_call *call);

struct reference_value reference_sigmoid(struct reference_value score);

// Each is [tokens][top_k].
struct reference_route {
    int32_t *ids;
    struct reference_value *weights;
};

// Takes `scores`, with `stride` values from one token to the next, in place of the call's own.
// `call->ids` may hold a kernel's choice. A token follows that where it differs from the exact one
// only in the order of experts, or groups, that are closer than their errors.
struct reference_route reference_select(const struct mircuda_select_params *options,
                                        const struct mircuda_select_call *call,
                                        const struct reference_value *scores, int64_t stride);
void reference_route_free(struct reference_route *route);

#endif
