#include "harness/mock_scenarios.h"

#include <stdio.h>

#include "runtime/error.h"

// Tokens for both kinds of matrix kernel, and for both paths through the experts.
enum { WIDTH = 256, GROUP = 128, EXPERTS = 2, SLOTS = 2, TOKENS = 64, ROOM = 4 << 20 };

static bool note(struct tour *tour, mircuda_status status)
{
    if (!status)
        return false;
    tour->failures++;
    tour->failure = status;
    snprintf(tour->message, sizeof tour->message, "%s", mircuda_last_error());
    return true;
}

#define STEP(call) TRY(note(tour, call) ? (call) : MIRCUDA_OK)

// Kernels never run here, so arrays need only addresses, and matrices only zeros.
static _Alignas(256) char arrays[6][ROOM];
static const char zeros[WIDTH * WIDTH];

#define ARRAY(index) ((void *)arrays[index])
#define ON_STREAM .stream = tour->stream
#define WITH_SCRATCH .scratch = ARRAY(0), .scratch_bytes = ROOM, ON_STREAM
#define TENSOR(type, rows, columns)                                                                \
    {                                                                                              \
        zeros, sizeof zeros, .dtype = (type), .rank = 2, .shape = { rows, columns }                \
    }

static const struct mircuda_matrix square = {
    sizeof square,
    MIRCUDA_FORMAT_GPTQ_V2,
    .bits = 4,
    .inputs = WIDTH,
    .outputs = WIDTH,
    .group_size = GROUP,
    .codes = TENSOR(MIRCUDA_I32, WIDTH / 8, WIDTH),
    .scales = TENSOR(MIRCUDA_F16, WIDTH / GROUP, WIDTH),
    .zeros = TENSOR(MIRCUDA_I32, WIDTH / GROUP, WIDTH / 8),
};

#define SINGLE mircuda_weights_params({&square}, ON_STREAM)
#define PAIR mircuda_weights_params({&square, &square}, .gated = true, ON_STREAM)
#define ROUTING mircuda_routing(EXPERTS, SLOTS)
#define LAYOUT(weights) mircuda_weights_layout(tour->weights)

const struct mircuda_matrix *tour_matrix(void)
{
    return &square;
}

// Act-order, with its index on the device, has the most to allocate and to copy.
static mircuda_status prepare_linear(struct tour *tour)
{
    int32_t groups[WIDTH];
    for (int i = 0; i < WIDTH; i++)
        groups[i] = i % (WIDTH / GROUP);
    struct mircuda_matrix shuffled = square;
    shuffled.group_index =
        (struct mircuda_tensor){groups,    sizeof groups,    .dtype = MIRCUDA_I32,
                                .rank = 1, .shape = {WIDTH}, .on_device = true};
    const struct mircuda_weights_params *source = mircuda_weights_params({&shuffled}, ON_STREAM);
    STEP(mircuda_weights_create(tour->device, source, &tour->weights));
    STEP(mircuda_weights_repack(tour->weights, source));
    STEP(mircuda_linear_create(
        tour->device, mircuda_linear_params(LAYOUT(weights), MIRCUDA_F16, .max_tokens = TOKENS),
        &tour->linear));
    return MIRCUDA_OK;
}

static mircuda_status run_linear(struct tour *tour)
{
    for (int tokens = 1; tokens <= TOKENS; tokens *= TOKENS)
        STEP(mircuda_linear_run(tour->linear,
                                mircuda_linear_call(tour->weights, tokens, .input = ARRAY(1),
                                                    .output = ARRAY(2), WITH_SCRATCH)));
    return MIRCUDA_OK;
}

static mircuda_status prepare_dequantize(struct tour *tour)
{
    STEP(mircuda_weights_create(tour->device, SINGLE, &tour->weights));
    STEP(mircuda_dequantize_create(
        tour->device, mircuda_dequantize_params(LAYOUT(weights), MIRCUDA_F16), &tour->dequantize));
    return MIRCUDA_OK;
}

static mircuda_status run_dequantize(struct tour *tour)
{
    STEP(mircuda_dequantize_run(
        tour->dequantize,
        mircuda_dequantize_call(tour->weights, .rows = WIDTH, .output = ARRAY(1), ON_STREAM)));
    return MIRCUDA_OK;
}

static mircuda_status prepare_router(struct tour *tour)
{
    STEP(mircuda_normalize_create(tour->device, mircuda_normalize_params(MIRCUDA_F16, WIDTH, 0, 1),
                                  &tour->normalize));
    STEP(mircuda_select_create(tour->device, mircuda_select_params(MIRCUDA_F32, ROUTING),
                               &tour->select));
    return MIRCUDA_OK;
}

static mircuda_status run_router(struct tour *tour)
{
    STEP(mircuda_normalize_run(
        tour->normalize, mircuda_normalize_call(TOKENS, ARRAY(1), ARRAY(2), ARRAY(3), ON_STREAM)));
    STEP(mircuda_select_run(tour->select, mircuda_select_call(TOKENS, ARRAY(1), .ids = ARRAY(2),
                                                              .weights = ARRAY(3), ON_STREAM)));
    return MIRCUDA_OK;
}

static mircuda_status prepare_bank(struct tour *tour, const struct mircuda_weights_params *source,
                                   mircuda_layout **layout, mircuda_bank **bank)
{
    STEP(mircuda_layout_create(tour->device, source, layout));
    STEP(mircuda_bank_create(tour->device, mircuda_bank_params(*layout, 0, EXPERTS, ON_STREAM),
                             bank));
    for (int expert = 0; expert < EXPERTS; expert++)
        STEP(mircuda_bank_fill(*bank, expert, source));
    return MIRCUDA_OK;
}

static mircuda_status prepare_banks(struct tour *tour)
{
    TRY(prepare_bank(tour, PAIR, &tour->up_layout, &tour->up));
    return prepare_bank(tour, SINGLE, &tour->down_layout, &tour->down);
}

static mircuda_status prepare_experts(struct tour *tour)
{
    TRY(prepare_banks(tour));
    STEP(mircuda_experts_create(tour->device,
                                mircuda_experts_params(MIRCUDA_EXPERTS_GATED, tour->up_layout,
                                                       EXPERTS, SLOTS, MIRCUDA_F16,
                                                       MIRCUDA_ACTIVATION_SILU, 0, TOKENS),
                                &tour->gated));
    STEP(mircuda_experts_create(tour->device,
                                mircuda_experts_params(MIRCUDA_EXPERTS_REDUCE, tour->down_layout,
                                                       EXPERTS, SLOTS, MIRCUDA_F16,
                                                       .max_tokens = TOKENS),
                                &tour->reduce));
    return MIRCUDA_OK;
}

static mircuda_status run_experts(struct tour *tour)
{
    for (int tokens = 1; tokens <= TOKENS; tokens *= TOKENS) {
        STEP(mircuda_experts_run(tour->gated,
                                 mircuda_experts_call(tour->up, tokens, ARRAY(1), ARRAY(2),
                                                      .output = ARRAY(3), WITH_SCRATCH)));
        STEP(mircuda_experts_run(tour->reduce,
                                 mircuda_experts_call(tour->down, tokens, ARRAY(3), ARRAY(2),
                                                      ARRAY(4), ARRAY(5), WITH_SCRATCH)));
    }
    return MIRCUDA_OK;
}

static mircuda_status prepare_moe(struct tour *tour)
{
    struct mircuda_matrix router = square;
    router.row_count = EXPERTS;
    TRY(prepare_banks(tour));
    STEP(mircuda_weights_create(tour->device, mircuda_weights_params({&router}, ON_STREAM),
                                &tour->weights));
    STEP(mircuda_weights_create(tour->device, PAIR, &tour->shared_up));
    STEP(mircuda_weights_create(tour->device, SINGLE, &tour->shared_down));
    STEP(mircuda_moe_create(tour->device,
                            mircuda_moe_params(.routing = ROUTING, .dtype = MIRCUDA_F16,
                                               .max_tokens = TOKENS, .router = LAYOUT(weights),
                                               .up = tour->up_layout, .down = tour->down_layout,
                                               .shared_up = LAYOUT(shared_up),
                                               .shared_down = LAYOUT(shared_down),
                                               .activation = MIRCUDA_ACTIVATION_SILU),
                            &tour->moe));
    return MIRCUDA_OK;
}

static mircuda_status run_moe(struct tour *tour)
{
    for (int tokens = 1; tokens <= TOKENS; tokens *= TOKENS)
        STEP(mircuda_moe_run(tour->moe,
                             mircuda_moe_call(tokens, tour->weights, tour->up, tour->down,
                                              tour->shared_up, tour->shared_down, .input = ARRAY(1),
                                              .output = ARRAY(2), WITH_SCRATCH)));
    return MIRCUDA_OK;
}

static mircuda_status prepare_fp8(struct tour *tour)
{
    STEP(mircuda_fp8_create(tour->device, mircuda_fp8_params(MIRCUDA_F16, WIDTH, WIDTH),
                            &tour->fp8));
    return MIRCUDA_OK;
}

static mircuda_status run_fp8(struct tour *tour)
{
    STEP(mircuda_fp8_quantize(tour->fp8,
                              mircuda_fp8_quantize_call(ARRAY(1), ARRAY(2), ARRAY(3), ON_STREAM)));
    STEP(mircuda_fp8_refine(
        tour->fp8, mircuda_fp8_refine_call(TOKENS, ARRAY(1), ARRAY(2), ARRAY(3), WITH_SCRATCH)));
    return MIRCUDA_OK;
}

static mircuda_status prepare_head(struct tour *tour)
{
    STEP(mircuda_weights_create(tour->device, SINGLE, &tour->weights));
    STEP(mircuda_head_create(tour->device, mircuda_head_params(MIRCUDA_F16, LAYOUT(weights), 1),
                             &tour->head));
    return MIRCUDA_OK;
}

static mircuda_status run_head(struct tour *tour)
{
    const struct mircuda_head_weights weights = {tour->weights, ARRAY(1), ARRAY(2)};
    STEP(mircuda_head_measure(tour->head, &weights, tour->stream));
    STEP(mircuda_head_run(tour->head, mircuda_head_call(weights, 1, ARRAY(3), .ids = ARRAY(4),
                                                        .logits = ARRAY(5), WITH_SCRATCH)));
    return MIRCUDA_OK;
}

const struct route routes[ROUTES] = {
    {"linear", prepare_linear, run_linear}, {"dequantize", prepare_dequantize, run_dequantize},
    {"router", prepare_router, run_router}, {"experts", prepare_experts, run_experts},
    {"moe", prepare_moe, run_moe},          {"fp8", prepare_fp8, run_fp8},
    {"head", prepare_head, run_head},
};

void tour_end(struct tour *tour)
{
    mircuda_head_destroy(tour->head);
    mircuda_fp8_destroy(tour->fp8);
    mircuda_moe_destroy(tour->moe);
    mircuda_experts_destroy(tour->reduce);
    mircuda_experts_destroy(tour->gated);
    mircuda_select_destroy(tour->select);
    mircuda_normalize_destroy(tour->normalize);
    mircuda_dequantize_destroy(tour->dequantize);
    mircuda_linear_destroy(tour->linear);
    mircuda_bank_destroy(tour->down);
    mircuda_bank_destroy(tour->up);
    mircuda_weights_destroy(tour->shared_down);
    mircuda_weights_destroy(tour->shared_up);
    mircuda_weights_destroy(tour->weights);
    mircuda_layout_destroy(tour->down_layout);
    mircuda_layout_destroy(tour->up_layout);
    *tour = (struct tour){tour->device, tour->stream};
}
