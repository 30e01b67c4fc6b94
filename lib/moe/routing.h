// The kernels that select experts, sort pairs and add up the experts' results.
#ifndef MC_MOE_ROUTING_H
#define MC_MOE_ROUTING_H

#include "gemm/spec.h"
#include "mircuda/router.h"
#include "ops/checks.h"

MIRCUDA_EXPORT_STRUCT(route_tokens, route_args, NULL)
MIRCUDA_EXPORT_STRUCT(combine, combine_args, NULL)

// Checks the caller's routing, and fills in its defaults.
mircuda_status mc_read_routing(struct mircuda_routing *routing,
                               const struct mircuda_routing *given);

struct mc_selection mc_selection_of(const struct mircuda_routing *routing, int weight_type);

// Checks a call's two vectors, and gives a route with them, the scales and no scores.
mircuda_status mc_route_of(const struct mircuda_routing *routing, const void *choice_bias,
                           const void *expert_scale, struct route *route);

mircuda_status mc_route_load(mircuda_device *device, const struct mc_selection *selection,
                             bool sorts, struct route_tokens_kernel *kernel);
mircuda_status mc_route_launch(struct route_tokens_kernel kernel, bool selects, bool sorts,
                               const struct route_args *args, void *stream);

mircuda_status mc_combine_load(mircuda_device *device, int slots, int weight_type, int type,
                               struct combine_kernel *kernel);
mircuda_status mc_combine_launch(struct combine_kernel kernel, int64_t tokens,
                                 struct combine_args args, void *stream);

#endif
