#include "bench/bench_layers.h"

#include <math.h>
#include <stdlib.h>

#include "reference/fp8.h"

enum { COLD_BYTES = 200 << 20, MOST_COPIES = 2048 };

// Making and checking experts takes host time, so the banks repeat a few.
enum { DISTINCT_EXPERTS = 3 };

// Blocks have weights of their own until one kind of layer fills this much, and then take turns.
static const double bytes_of_a_kind = 2.0 * (1 << 30);

int bench_count_copies(int blocks, double bytes, double bytes_of_a_call)
{
    return (int)(blocks ? fmin(blocks, fmax(bytes_of_a_kind / bytes, 2))
                        : fmin(MOST_COPIES, fmax(ceil(COLD_BYTES / bytes_of_a_call), 2)));
}

mircuda_status bench_linear_open(struct bench_linear *layer, const struct bench_gpu *gpu,
                                 struct trial_case asked, int blocks)
{
    struct trial *trial = &layer->trial;
    asked.stream = gpu->stream;
    RETURN_IF_FAILED(trial_open(trial, gpu->devices[PLAIN], &asked));
    if ((layer->linears[PLAIN] = trial->linear))
        RETURN_IF_FAILED(mircuda_linear_create(gpu->devices[CHAINED], &trial->options,
                                               &layer->linears[CHAINED]));
    const double bytes = bench_source_bytes(&trial->source);
    layer->copy_count = bench_count_copies(blocks, bytes, bytes);
    layer->copies = allocate(layer->copy_count, sizeof *layer->copies);
    layer->copies[0] = trial->weights;
    for (int i = 1; i < layer->copy_count; i++)
        RETURN_IF_FAILED(mircuda_weights_create(trial->device, &trial->source, &layer->copies[i]));
    return MIRCUDA_OK;
}

void bench_linear_close(struct bench_linear *layer)
{
    for (int i = 1; i < layer->copy_count; i++)
        mircuda_weights_destroy(layer->copies[i]);
    free(layer->copies);
    mircuda_linear_destroy(layer->linears[CHAINED]);
    trial_close(&layer->trial);
}

struct trial bench_linear_trial(const struct bench_linear *layer, enum bench_mode mode)
{
    struct trial trial = layer->trial;
    trial.linear = layer->linears[mode];
    return trial;
}

mircuda_status cold_moe_open(struct cold_moe *layer, const struct bench_gpu *gpu,
                             struct moe_case asked, int blocks)
{
    struct moe_trial *trial = &layer->trial;
    asked.recipe.distinct = DISTINCT_EXPERTS;
    asked.from_device = true;
    RETURN_IF_FAILED(moe_open(trial, gpu->devices[PLAIN], gpu->stream, &asked));
    RETURN_IF_FAILED(
        mircuda_moe_create(gpu->devices[CHAINED], &trial->plan.params, &layer->chained));
    layer->layers[PLAIN] = trial->moe;
    layer->layers[CHAINED] = layer->chained;
    // Every call reads one token's experts at least.
    const struct mircuda_routing *routing = &asked.recipe.routing;
    const double bytes = bench_expert_bytes(trial->block.experts);
    layer->copy_count =
        bench_count_copies(blocks, routing->experts * bytes, routing->top_k * bytes);
    layer->copies = allocate(layer->copy_count, sizeof *layer->copies);
    layer->copies[0] = trial->packed;
    for (int i = 1; i < layer->copy_count; i++)
        RETURN_IF_FAILED(moe_pack_copy(trial, &layer->copies[i]));
    return MIRCUDA_OK;
}

void cold_moe_close(struct cold_moe *layer)
{
    for (int i = 1; i < layer->copy_count; i++)
        mircuda_moe_layer_destroy(layer->copies[i].layer);
    free(layer->copies);
    mircuda_moe_destroy(layer->chained);
    moe_close(&layer->trial);
}

struct random_recipe bench_first_pass(int bits, int64_t group_size, mircuda_dtype dtype)
{
    const bool fp8 = bits == 8;
    return (struct random_recipe){fp8 ? MIRCUDA_FORMAT_FP8 : MIRCUDA_FORMAT_COMPRESSED_TENSORS,
                                  bits, .group_size = group_size,
                                  .scale_dtype = fp8 ? MIRCUDA_F32 : dtype, .symmetric = true};
}

// The errors are what rounding normally distributed weights to the format costs.
struct mircuda_matrix bench_original(const struct mircuda_matrix *first_pass, mircuda_dtype dtype)
{
    const double bits = floor(8.0 * (double)first_pass->codes.bytes /
                              (double)(first_pass->inputs * first_pass->outputs));
    return random_original(first_pass, dtype,
                           is_fp8(first_pass->format) ? 0.026 : 1.6 / exp2(bits));
}
