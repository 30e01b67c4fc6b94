#include "checkpoint/experts.h"

#include <stdlib.h>
#include <string.h>

#include "runtime/numbers.h"

// The first whose `up` is there applies.
static const struct naming {
    const char *gate, *up, *down;
    mircuda_gate_rows gate_rows;
} namings[] = {
    {"gate_proj", "up_proj", "down_proj"},
    {"w1", "w3", "w2"},
    {NULL, "fc1", "fc2"},
    {"gate_up_proj", "gate_up_proj", "down_proj"},
    {"input_linear", "input_linear", "output_linear", MIRCUDA_GATE_ROWS_FIRST},
    {"w13_weight", "w13_weight", "w2_weight", MIRCUDA_GATE_ROWS_EVEN},
    {"ffn_gate_exps", "ffn_up_exps", "ffn_down_exps"},
    {"ffn_gate_up_exps", "ffn_gate_up_exps", "ffn_down_exps", MIRCUDA_GATE_ROWS_FIRST},
};

// GGUF's shared expert, and its routed ones before they were stacked: ffn_up.0 and so on.
static const struct naming gguf_shared = {"ffn_gate_shexp", "ffn_up_shexp", "ffn_down_shexp"},
                           gguf_numbered = {"ffn_gate", "ffn_up", "ffn_down"};
#define FIRST_NUMBERED "ffn_down.0"

static const char *const holders[] = {"switch_mlp", "experts.switch_glu", "experts"};

// Granite, Step and GGUF keep their stacks in the block itself, where only the rank sets them
// apart.
static const char *const own_stacks[] = {"input_linear", "up_proj", "ffn_down_exps", "ffn_up_exps"};

static bool below_any(const char *name, const char *const *modules, size_t count)
{
    for (size_t i = 0; i < count; i++)
        if (mc_below(name, modules[i]))
            return true;
    return false;
}

const char *mc_block_path_end(const struct mircuda_tensor *tensor)
{
    const char *dot = strchr(tensor->name, '.');
    while (dot && !below_any(dot + 1, holders, COUNT_OF(holders)) &&
           !mc_below(dot + 1, FIRST_NUMBERED) &&
           !(tensor->rank == 3 && below_any(dot + 1, own_stacks, COUNT_OF(own_stacks))))
        dot = strchr(dot + 1, '.');
    return dot;
}

// The first tensor whose name goes on with `prefix` and `start` after the block's path, or NULL.
static const struct mc_entry *any(const struct mc_module *block, const char *prefix,
                                  const char *start)
{
    return mc_tensors_next(block->tensors, mc_name("%s.%s%s", block->path, prefix, start).chars,
                           NULL);
}

// The first tensor of rank 3 whose name goes on so, or NULL.
static const struct mc_entry *any_stack(const struct mc_module *block, const char *start)
{
    const struct mc_name prefix = mc_name("%s.%s", block->path, start);
    const struct mc_entry *entry = NULL;
    while ((entry = mc_tensors_next(block->tensors, prefix.chars, entry)) &&
           entry->tensor.rank != 3) {
    }
    return entry;
}

struct mc_name mc_expert_prefix(const struct mc_experts *experts, long index)
{
    return experts->numbered && experts->holder ? mc_name("%s.%ld.", experts->holder, index)
           : experts->holder                    ? mc_name("%s.", experts->holder)
                                                : (struct mc_name){""};
}

static struct mc_experts with_names(struct mc_experts experts, const struct naming *naming)
{
    experts.gate = naming->gate;
    experts.up = naming->up;
    experts.down = naming->down;
    experts.gated =
        naming->gate && any(experts.block, mc_expert_prefix(&experts, 0).chars, naming->gate);
    experts.gate_rows = naming->gate_rows;
    return experts;
}

static struct mc_experts named(struct mc_experts experts)
{
    const struct mc_name prefix = mc_expert_prefix(&experts, 0);
    const struct naming *found = namings;
    for (size_t i = COUNT_OF(namings); i--;)
        if (any(experts.block, prefix.chars, namings[i].up))
            found = &namings[i];
    return with_names(experts, found);
}

bool mc_experts_find(const struct mc_module *block, struct mc_experts *experts)
{
    *experts = (struct mc_experts){block, .numbered = any(block, "experts.0", ".")};
    for (size_t i = 0; i < COUNT_OF(holders) && !experts->holder; i++)
        if (any(block, holders[i], "."))
            experts->holder = experts->numbered ? "experts" : holders[i];
    bool found = experts->holder;
    for (size_t i = 0; i < COUNT_OF(own_stacks) && !found; i++)
        found = any_stack(block, mc_name("%s.", own_stacks[i]).chars);
    if (found)
        *experts = named(*experts);
    else if ((found = experts->numbered = any(block, FIRST_NUMBERED, ".")))
        *experts = with_names(*experts, &gguf_numbered);
    return found;
}

struct mc_experts mc_experts_shared(const struct mc_module *block, const char *holder)
{
    return block->rules->gguf ? with_names((struct mc_experts){block}, &gguf_shared)
                              : named((struct mc_experts){block, holder});
}

// What follows the block's path in that of an expert's matrix.
static struct mc_name matrix_path(const struct mc_experts *experts, long index, const char *matrix)
{
    return experts->numbered && !experts->holder
               ? mc_name("%s.%ld", matrix, index)
               : mc_name("%s%s", mc_expert_prefix(experts, index).chars, matrix);
}

static bool has_expert(const struct mc_experts *experts, long index)
{
    return experts->holder
               ? any(experts->block, mc_expert_prefix(experts, index).chars, "")
               : any(experts->block, matrix_path(experts, index, experts->down).chars, ".");
}

mircuda_status mc_experts_count(struct mc_experts *experts)
{
    int64_t count = 0;
    while (experts->numbered && count <= MIRCUDA_MAX_EXPERTS && has_expert(experts, count))
        count++;
    if (!experts->numbered) {
        const struct mc_name down = matrix_path(experts, 0, experts->down);
        const struct mc_entry *stack = any_stack(experts->block, down.chars);
        if (!stack)
            return FAIL(MIRCUDA_ERROR_UNSUPPORTED,
                        "%s: the names of its experts are not known; expected experts.0, or a "
                        "stack such as %s",
                        experts->block->path, down.chars);
        count = stack->tensor.shape[0];
    }
    REQUIRE(count >= 1 && count <= MIRCUDA_MAX_EXPERTS, "%s: expected 1 to %d experts, got %s",
            experts->block->path, MIRCUDA_MAX_EXPERTS, count ? "more" : "none");
    experts->count = (int32_t)count;
    return MIRCUDA_OK;
}

// A stack may be a bare tensor, whose companions have a suffix: down_proj_scale_inv.
static bool is_bare(const struct mc_tensors *tensors, const char *path)
{
    return mc_tensors_find(tensors, path) ||
           mc_tensors_find(tensors, mc_name("%s_" MC_BLOCKS, path).chars);
}

static bool in_matrix(const struct mc_experts *experts, const char *name, const char *matrix)
{
    const size_t length = matrix ? strlen(matrix) : 0;
    if (!matrix || strncmp(name, matrix, length) != 0)
        return false;
    const struct mc_name bare =
        mc_name("%s.%s%s", experts->block->path, mc_expert_prefix(experts, 0).chars, matrix);
    return is_bare(experts->block->tensors, bare.chars) ? !name[length] || name[length] == '_'
                                                        : name[length] == '.';
}

bool mc_experts_use(const struct mc_experts *experts, const char *name)
{
    const char *dot = strchr(name, '.');
    const char *number = experts->numbered && dot ? dot + 1 : NULL;
    const long index = number ? strtol(number, NULL, 10) : 0;
    const struct mc_name prefix = mc_expert_prefix(experts, index);
    const size_t length = strlen(prefix.chars);
    if (strncmp(name, prefix.chars, length) != 0 || index < 0 || index >= MAX(experts->count, 1))
        return false;
    return (experts->gated && in_matrix(experts, name + length, experts->gate)) ||
           in_matrix(experts, name + length, experts->up) ||
           in_matrix(experts, name + length, experts->down);
}

bool mc_experts_enclose(const struct mc_experts *experts, const char *name)
{
    struct mc_experts any_number = *experts;
    any_number.count = INT32_MAX;
    return below_any(name, holders, COUNT_OF(holders)) ||
           (!experts->holder && mc_experts_use(&any_number, name));
}

// Of a fused pair, only one of the two ways to lie fits both shapes.
static bool are_transposed(const struct mc_module *gate_up, const struct mc_module *down)
{
    const struct mc_entry *first = mc_module_find(gate_up, "weight");
    const struct mc_entry *second = mc_module_find(down, "weight");
    if (!first || !second || first->tensor.rank != 3 || second->tensor.rank != 3)
        return false;
    const int64_t *up_shape = first->tensor.shape, *down_shape = second->tensor.shape;
    for (int packed = 1; packed <= 2; packed++) // 4-bit floats pair their inputs
        if (up_shape[1] == down_shape[2] / packed && up_shape[2] / 2 / packed == down_shape[1])
            return true;
    return false;
}

static mircuda_status read_fused(const struct mc_experts *experts, struct mc_module gate_up,
                                 struct mc_module down, struct mircuda_expert *expert)
{
    if (!experts->gate_rows)
        return FAIL(MIRCUDA_ERROR_UNSUPPORTED,
                    "%s: which of its rows are the gate's is not known for this model_type",
                    gate_up.path);
    gate_up.transposed = down.transposed = are_transposed(&gate_up, &down);
    TRY(mc_module_matrix(&gate_up, &expert->gate));
    TRY(mc_module_matrix(&down, &expert->down));
    const int64_t width = expert->down.inputs;
    REQUIRE(expert->gate.outputs == 2 * width,
            "%s: expected %" PRId64 " outputs, twice the inputs of %s, got %" PRId64,
            expert->gate.codes.name, 2 * width, expert->down.codes.name, expert->gate.outputs);
    const bool alternate = experts->gate_rows == MIRCUDA_GATE_ROWS_EVEN;
    expert->gate.row_count = width;
    expert->gate.row_step = alternate ? 2 : 1;
    expert->up = expert->gate;
    expert->up.first_row = alternate ? 1 : width;
    return MIRCUDA_OK;
}

mircuda_status mc_experts_read(const struct mc_experts *experts, int32_t index,
                               struct mircuda_expert *expert)
{
    const struct mc_module *block = experts->block;
    REQUIRE(index >= 0 && index < MAX(experts->count, 1), "index: expected 0 to %d for %s, got %d",
            experts->count - 1, block->path, index);
    enum { GATE, UP, DOWN, MATRICES };
    const char *names[MATRICES] = {experts->gated ? experts->gate : "", experts->up, experts->down};
    struct mc_name paths[MATRICES];
    struct mc_module modules[MATRICES];
    for (int i = 0; i < MATRICES; i++) {
        paths[i] = mc_name("%s.%s", block->path, matrix_path(experts, index, names[i]).chars);
        modules[i] = (struct mc_module){block->tensors, block->rules, paths[i].chars,
                                        .slice = {experts->numbered ? 0 : experts->count, index},
                                        .bare = is_bare(block->tensors, paths[i].chars)};
    }
    *expert = (struct mircuda_expert){0};
    if (!strcmp(names[GATE], names[UP]))
        return read_fused(experts, modules[UP], modules[DOWN], expert);
    if (experts->gated)
        TRY(mc_module_matrix(&modules[GATE], &expert->gate));
    TRY(mc_module_matrix(&modules[UP], &expert->up));
    return mc_module_matrix(&modules[DOWN], &expert->down);
}
