// The kernels on offer. Each entry is the fastest for some shapes and token counts.
#include "gemm/search.h"
#include "runtime/numbers.h"

enum {
    FOR_DENSE = 1 << MC_DENSE,
    FOR_SORTED = 1 << MC_GROUPED,
    FOR_UP = 1 << MC_DIRECT_UP,
    FOR_DOWN = 1 << MC_DIRECT_DOWN
};
enum { FOR_BOTH = FOR_DENSE | FOR_SORTED, SWAPPED = true };

struct entry {
    int tokens, tiles, row_warps, k_slices;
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
    struct mc_kernel_config *configs;
    int count;
};

static bool prefers_sums(const struct mc_problem *problem, struct mc_kernel_config kernel_config)
{
    const struct record_format *format = &problem->format;
    if (problem->invariant || format->scale_type == TYPE_NONE ||
        (kernel_config.wgmma && format->offset_type != TYPE_NONE))
        return false;
    kernel_config.scale_sums = true;
    const double on_sums = mc_record_instructions(problem, &kernel_config);
    kernel_config.scale_sums = false;
    return on_sums <= mc_record_instructions(problem, &kernel_config);
}

// Scales go to the sums where they must, or where that is cheaper and the registers allow it.
static void offer(struct list *list, struct mc_kernel_config kernel_config)
{
    const bool must = mc_must_scale_sums(list->problem);
    kernel_config.scale_sums = must || prefers_sums(list->problem, kernel_config);
    if (!must && !mc_kernel_registers(list->problem, &kernel_config))
        kernel_config.scale_sums = false;
    if (mc_kernel_registers(list->problem, &kernel_config))
        list->configs[list->count++] = kernel_config;
}

static void offer_mma(struct list *list, const struct entry *entry, int tokens)
{
    const struct mc_problem *problem = list->problem;
    const bool direct = problem->kind >= MC_DIRECT_UP, transforms = mc_transforms_input(problem);
    if (problem->kind == MC_DIRECT_UP && entry->tiles > entry->k_slices)
        return;
    struct mc_kernel_config kernel_config = {0,
                                             tokens,
                                             entry->tiles,
                                             entry->row_warps,
                                             entry->k_slices,
                                             .input_stages = tokens < MMA_TOKENS ? 3 : 2};
    if (!direct || !transforms)
        offer(list, kernel_config);
    kernel_config.fused = true;
    kernel_config.input_stages = 2;
    if (transforms && tokens <= MOST_FUSED_TOKENS && entry->row_warps == 1 && !problem->invariant)
        offer(list, kernel_config);
}

static void offer_wgmma(struct list *list, const struct entry *entry)
{
    const struct mc_problem *problem = list->problem;
    struct mc_kernel_config kernel_config = {1,
                                             entry->tokens,
                                             entry->tiles,
                                             entry->row_warps,
                                             entry->k_slices,
                                             .blocks = entry->blocks,
                                             .swapped = entry->swapped};
    offer(list, kernel_config);
    kernel_config.is_split_k = true;
    if (problem->kind == MC_DENSE || entry->tokens <= 32)
        offer(list, kernel_config);
    // An outbox pays only where storing a tile takes long, beside multiplying it.
    const bool is_large = entry->swapped || (problem->kind == MC_DENSE && entry->tokens >= 192 &&
                                             entry->row_warps == 2);
    const bool only_stores = !problem->residual && problem->gating <= GATING_PAIRED;
    kernel_config.is_split_k = false, kernel_config.staged_store = true;
    if (is_large && only_stores && problem->output_type != TYPE_F32)
        offer(list, kernel_config);
}

// A tile far wider than the call wastes its work, and a far narrower one converts the weights again
// and again. The narrow ones stay where the wide may not fit.
static bool suits(const struct mc_problem *problem, const struct entry *entry, int tokens)
{
    const double load = problem->kind == MC_GROUPED ? tokens * problem->hit_rate : tokens;
    const bool last_resort = entry->tokens == 16 && entry->tiles == 1 && entry->k_slices == 1;
    const bool fits_load = entry->tokens <= 2 * MAX(load, MMA_TOKENS) &&
                           (entry->tokens >= 32 || load <= 4 * entry->tokens);
    // Whichever kernel sets an invariant order must be there for every count.
    const bool may_set_order = problem->invariant && entry->tokens <= 2 * MC_INVARIANT_TOKENS;
    return entry->kinds & 1 << problem->kind && (last_resort || fits_load || may_set_order);
}

int mc_list_kernels(const struct mc_problem *problem, int tokens,
                    struct mc_kernel_config configs[MC_MAX_KERNELS])
{
    struct list list = {problem, configs};
    const bool direct = problem->kind >= MC_DIRECT_UP, hopper = problem->features == 90;
    int width = 1;
    while (!direct && width < tokens)
        width *= 2;
    // The two families add in different orders, so batch invariance keeps to one.
    if (width <= MMA_TOKENS && !(hopper && problem->invariant))
        for (size_t i = 0; i < COUNT_OF(decode_menu); i++)
            if (decode_menu[i].kinds & 1 << problem->kind)
                offer_mma(&list, &decode_menu[i], width);
    for (size_t i = 0; !hopper && i < COUNT_OF(portable_menu); i++)
        if (suits(problem, &portable_menu[i], tokens) &&
            (portable_menu[i].tokens > MMA_TOKENS || width > MMA_TOKENS ||
             problem->kind == MC_GROUPED))
            offer_mma(&list, &portable_menu[i], portable_menu[i].tokens);
    for (size_t i = 0; hopper && i < COUNT_OF(wgmma_menu); i++)
        if (suits(problem, &wgmma_menu[i], tokens))
            offer_wgmma(&list, &wgmma_menu[i]);
    return list.count;
}
