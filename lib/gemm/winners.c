#include "gemm/winners.h"

#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

#include "jit/disk_cache.h"
#include "jit/spec.h"
#include "runtime/device.h"

uint64_t mc_plan_fingerprint(const struct mc_plan *plan)
{
    const struct mc_launch_config *config = &plan->config;
    const int numbers[] = {config->split_k, config->blocks_per_sm, plan->shared_bytes};
    uint64_t hash = XXH3_64bits(numbers, sizeof numbers);
    hash = XXH3_64bits_withSeed(&config->kernel, sizeof config->kernel, hash);
    return XXH3_64bits_withSeed(&plan->tiling, sizeof plan->tiling, hash) | 1;
}

static uint64_t build_hash;

static void hash_build(void)
{
    build_hash = XXH3_64bits(MIRCUDA_VERSION, sizeof MIRCUDA_VERSION);
    for (size_t i = 0; i < mc_source_count; i++)
        build_hash =
            XXH3_64bits_withSeed(mc_sources[i].text, strlen(mc_sources[i].text), build_hash);
}

// Field by field, as the problem has padding. Which activation it is, and whether the norm adds
// one, has no bearing on the time.
static struct mc_key key_of(const mircuda_device *device, const struct mc_problem *problem)
{
    static pthread_once_t hashed = PTHREAD_ONCE_INIT;
    pthread_once(&hashed, hash_build);
    const struct mircuda_device_info *card = &device->info;
    // clang-format off
    const int64_t numbers[] = {
        card->architecture, card->multiprocessors, card->shared_bytes, card->l2_bytes,
        card->bytes_per_second, device->features, device->chaining,
        problem->kind, problem->k_tiles, problem->rows, problem->input_type, problem->output_type,
        problem->gating, problem->activation != 0, problem->residual, problem->norm,
        problem->quantization.type, problem->quantization.by_token, problem->gather,
        problem->precise, problem->invariant, problem->unsorted_input, problem->weighs_input,
        problem->selection.slots, problem->selection.experts, problem->experts,
        (int64_t)(problem->hit_rate * 0x1p30)};
    // clang-format on
    uint64_t seed = XXH3_64bits_withSeed(card->name, strlen(card->name), build_hash);
    seed = XXH3_64bits_withSeed(&problem->format, sizeof problem->format, seed);
    const XXH128_hash_t hash = XXH3_128bits_withSeed(numbers, sizeof numbers, seed);
    return (struct mc_key){hash.low64, hash.high64, MC_WINNERS};
}

bool mc_winners_read(const mircuda_device *device, const struct mc_problem *problem,
                     struct mc_winners *winners)
{
    winners->count = 0;
    struct mc_bytes entry = {0};
    // Of any compiler: a C program and the Python package often have different ones.
    const bool found =
        device->context &&
        mc_disk_read(device->cache_dir, key_of(device, problem), 0, &entry) == MC_FOUND &&
        entry.size <= sizeof winners->all;
    if (found) {
        winners->count = (int)(entry.size / sizeof *winners->all);
        memcpy(winners->all, entry.data, entry.size);
    }
    free(entry.data);
    return found;
}

uint64_t mc_winner_at(const struct mc_winners *winners, int tokens)
{
    for (int i = 0; winners && i < winners->count; i++)
        if (winners->all[i].tokens == tokens)
            return winners->all[i].fingerprint;
    return 0;
}

mircuda_status mc_winner_write(const mircuda_device *device, const struct mc_problem *problem,
                               struct mc_winner winner)
{
    struct mc_winners winners;
    mc_winners_read(device, problem, &winners);
    int kept = 0;
    for (int i = 0; i < winners.count && kept < MC_MAX_WINNERS - 1; i++)
        if (winners.all[i].tokens != winner.tokens)
            winners.all[kept++] = winners.all[i];
    if (winner.fingerprint)
        winners.all[kept++] = winner;
    return mc_disk_write(device->cache_dir, key_of(device, problem), 0,
                         (struct mc_bytes){(char *)winners.all, kept * sizeof *winners.all});
}
