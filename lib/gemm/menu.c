// The kernels on offer. Each entry is the fastest for some shapes and token counts.
#include "gemm/search.h"
#include "runtime/numbers.h"

enum {
    FOR_DENSE = 1 << MC_DENSE,
    FOR_SORTED = 1 << MC_SORTED,
    FOR_UP = 1 << MC_DIRECT_UP,
    FOR_DOWN = 1 << MC_DIRECT_DOWN
};
enum { FOR_BOTH = FOR_DENSE | FOR_SORTED, SWAPPED = true };

struct entry {
    int tokens, tiles, members, teams;
    int blocks; // wgmma alone
    int kinds;
    bool swapped;
};

// clang-format off
// mma.sync, as wide as the call has tokens, up to an octet.
static const struct entry decode_menu[] = {
    {8, 1, 1, 4, 0, FOR_DENSE},
    {8, 1, 1, 8, 0, FOR_DENSE | FOR_UP | FOR_DOWN},
    {8, 1, 1, 16, 0, FOR_DENSE | FOR_DOWN},
    {8, 2, 1, 4, 0, FOR_DENSE | FOR_UP},
    {8, 2, 1, 8, 0, FOR_DENSE | FOR_UP | FOR_DOWN},
    {8, 2, 1, 16, 0, FOR_DENSE | FOR_DOWN},
    {8, 4, 1, 4, 0, FOR_DENSE | FOR_UP},
    {8, 4, 1, 8, 0, FOR_DENSE | FOR_UP | FOR_DOWN},
    {8, 1, 1, 2, 0, FOR_UP | FOR_DOWN}, // the last that fits for the widest records
};

static const struct entry portable_menu[] = {
    {8, 2, 1, 4, 0, FOR_BOTH},   {8, 2, 1, 8, 0, FOR_DENSE},  {8, 2, 4, 1, 0, FOR_SORTED},
    {16, 1, 1, 8, 0, FOR_DENSE}, {16, 2, 2, 4, 0, FOR_DENSE}, {16, 2, 4, 2, 0, FOR_BOTH},
    {16, 1, 2, 1, 0, FOR_BOTH},
    {32, 2, 1, 4, 0, FOR_DENSE}, {32, 2, 4, 2, 0, FOR_DENSE}, {32, 2, 4, 1, 0, FOR_BOTH},
    {32, 4, 2, 2, 0, FOR_DENSE},
    {64, 2, 4, 1, 0, FOR_BOTH},  {64, 2, 8, 1, 0, FOR_DENSE},
};

static const struct entry wgmma_menu[] = {
    {8, 2, 2, 1, 2, FOR_SORTED},
    {16, 1, 1, 1, 2, FOR_BOTH},    {16, 1, 1, 1, 3, FOR_SORTED},  {16, 1, 1, 1, 4, FOR_DENSE},
    {16, 1, 1, 2, 2, FOR_DENSE},   {16, 1, 1, 3, 2, FOR_DENSE},   {16, 2, 1, 1, 3, FOR_BOTH},
    {16, 2, 1, 2, 2, FOR_DENSE},   {16, 2, 2, 1, 1, FOR_SORTED},  {16, 2, 2, 1, 2, FOR_DENSE},
    {32, 1, 1, 1, 2, FOR_SORTED},  {32, 1, 1, 1, 3, FOR_DENSE},   {32, 1, 1, 2, 2, FOR_DENSE},
    {32, 1, 2, 1, 2, FOR_BOTH},    {32, 2, 2, 1, 1, FOR_SORTED},
    {48, 1, 1, 1, 2, FOR_DENSE},   {48, 1, 2, 1, 1, FOR_SORTED},  {48, 1, 2, 1, 2, FOR_DENSE},
    {64, 1, 1, 1, 2, FOR_DENSE},   {64, 1, 1, 2, 1, FOR_DENSE},   {64, 1, 2, 1, 1, FOR_DENSE},
    {64, 2, 2, 1, 1, FOR_DENSE},
    {80, 1, 1, 1, 2, FOR_DENSE},   {80, 1, 2, 1, 1, FOR_SORTED},  {80, 1, 3, 1, 1, FOR_BOTH},
    {96, 1, 1, 1, 2, FOR_DENSE},   {96, 1, 1, 2, 1, FOR_DENSE},   {96, 1, 3, 1, 1, FOR_DENSE},
    {112, 1, 1, 1, 2, FOR_DENSE},  {112, 1, 2, 1, 1, FOR_DENSE},
    {128, 1, 1, 1, 2, FOR_DENSE},  {128, 1, 1, 2, 1, FOR_DENSE},  {128, 1, 2, 1, 1, FOR_BOTH},
    {128, 1, 3, 1, 1, FOR_DENSE},
    {144, 1, 2, 1, 1, FOR_DENSE},  {144, 1, 3, 1, 1, FOR_DENSE},
    {160, 1, 2, 1, 1, FOR_BOTH},   {160, 1, 3, 1, 1, FOR_BOTH},
    {176, 1, 2, 1, 1, FOR_DENSE},
    {192, 1, 2, 1, 1, FOR_BOTH},   {192, 1, 3, 1, 1, FOR_DENSE},
    {208, 1, 2, 1, 1, FOR_DENSE},  {224, 1, 2, 1, 1, FOR_DENSE},  {256, 1, 2, 1, 1, FOR_BOTH},

    {128, 2, 2, 1, 1, FOR_BOTH, SWAPPED}, {128, 3, 2, 1, 1, FOR_BOTH, SWAPPED},
    {128, 4, 2, 1, 1, FOR_BOTH, SWAPPED}, {192, 2, 3, 1, 1, FOR_BOTH, SWAPPED},
};
// clang-format on

enum { MOST_FUSED_TOKENS = 4 };

struct list {
    const struct mc_problem *problem;
    struct mc_variant *variants;
    int count;
};

static bool prefers_sums(const struct mc_problem *problem, struct mc_variant variant)
{
    const struct record_format *format = &problem->format;
    if (problem->invariant || format->scale_type == TYPE_NONE ||
        (variant.wgmma && format->offset_type != TYPE_NONE))
        return false;
    variant.scale_sums = true;
    const double on_sums = mc_record_instructions(problem, &variant);
    variant.scale_sums = false;
    return on_sums <= mc_record_instructions(problem, &variant);
}

// Scales go to the sums where they must, or where that is cheaper and the registers allow it.
static void offer(struct list *list, struct mc_variant variant)
{
    const bool must = mc_must_scale_sums(list->problem);
    variant.scale_sums = must || prefers_sums(list->problem, variant);
    if (!must && !mc_variant_registers(list->problem, &variant))
        variant.scale_sums = false;
    if (mc_variant_registers(list->problem, &variant))
        list->variants[list->count++] = variant;
}

static void offer_mma(struct list *list, const struct entry *entry, int tokens)
{
    const struct mc_problem *problem = list->problem;
    const bool direct = problem->kind >= MC_DIRECT_UP, transforms = mc_transforms_input(problem);
    if (problem->kind == MC_DIRECT_UP && entry->tiles > entry->teams)
        return;
    struct mc_variant variant = {0,
                                 tokens,
                                 entry->tiles,
                                 entry->members,
                                 entry->teams,
                                 .input_stages = tokens < OCTET ? 3 : 2};
    if (!direct || !transforms)
        offer(list, variant);
    variant.fused = true;
    variant.input_stages = 2;
    if (transforms && tokens <= MOST_FUSED_TOKENS && entry->members == 1 && !problem->invariant)
        offer(list, variant);
}

static void offer_wgmma(struct list *list, const struct entry *entry)
{
    const struct mc_problem *problem = list->problem;
    struct mc_variant variant = {1,
                                 entry->tokens,
                                 entry->tiles,
                                 entry->members,
                                 entry->teams,
                                 .blocks = entry->blocks,
                                 .swapped = entry->swapped};
    offer(list, variant);
    variant.splits = true;
    if (problem->kind == MC_DENSE || entry->tokens <= 32)
        offer(list, variant);
    // An outbox pays only where storing a tile takes long, beside multiplying it.
    const bool is_large = entry->swapped || (problem->kind == MC_DENSE && entry->tokens >= 192 &&
                                             entry->members == 2);
    const bool only_stores = !problem->residual && problem->gating <= GATING_PAIRED;
    variant.splits = false, variant.outbox = true;
    if (is_large && only_stores && problem->output_type != TYPE_F32)
        offer(list, variant);
}

// A tile far wider than the call wastes its work, and a far narrower one converts the weights again
// and again. The narrow ones stay where the wide may not fit.
static bool suits(const struct mc_problem *problem, const struct entry *entry, int tokens)
{
    const double load = problem->kind == MC_SORTED ? tokens * problem->hit_rate : tokens;
    const bool last_resort = entry->tokens == 16 && entry->tiles == 1 && entry->teams == 1;
    const bool fits_load =
        entry->tokens <= 2 * MAX(load, OCTET) && (entry->tokens >= 32 || load <= 4 * entry->tokens);
    // Whichever kernel sets an invariant order must be there for every count.
    const bool may_set_order = problem->invariant && entry->tokens <= 2 * MC_INVARIANT_TOKENS;
    return entry->kinds & 1 << problem->kind && (last_resort || fits_load || may_set_order);
}

int mc_list_variants(const struct mc_problem *problem, int tokens,
                     struct mc_variant variants[MC_MAX_VARIANTS])
{
    struct list list = {problem, variants};
    const bool direct = problem->kind >= MC_DIRECT_UP, hopper = problem->features == 90;
    int width = 1;
    while (!direct && width < tokens)
        width *= 2;
    // The two families add in different orders, so batch invariance keeps to one.
    if (width <= OCTET && !(hopper && problem->invariant))
        for (size_t i = 0; i < COUNT_OF(decode_menu); i++)
            if (decode_menu[i].kinds & 1 << problem->kind)
                offer_mma(&list, &decode_menu[i], width);
    for (size_t i = 0; !hopper && i < COUNT_OF(portable_menu); i++)
        if (suits(problem, &portable_menu[i], tokens) &&
            (portable_menu[i].tokens > OCTET || width > OCTET || problem->kind == MC_SORTED))
            offer_mma(&list, &portable_menu[i], portable_menu[i].tokens);
    for (size_t i = 0; hopper && i < COUNT_OF(wgmma_menu); i++)
        if (suits(problem, &wgmma_menu[i], tokens))
            offer_wgmma(&list, &wgmma_menu[i]);
    return list.count;
}
