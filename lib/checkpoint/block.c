#include "checkpoint/block.h"

#include <fnmatch.h>
#include <string.h>

#include "checkpoint/gguf/architecture.h"
#include "runtime/numbers.h"

struct reader {
    const struct mc_module *block;
    struct mc_model model;
    struct mc_experts routed, shared; // the second has no block if there is no shared expert
    const char *router, *choice_bias, *token_experts; // this block's own of the family's names
};

// A GGUF block's path is its whole layer's, so only the names tell its parts from the rest.
static bool in_gguf_block(const char *name)
{
    static const char *const patterns[] = {"*exps.*",    "*_shexp.*",   "ffn_gate_inp*",
                                           "exp_probs*", "ffn_latent*", "*tid2eid*"};
    for (size_t i = 0; i < COUNT_OF(patterns); i++)
        if (!fnmatch(patterns[i], name, 0))
            return true;
    return false;
}

// `name` follows the block's path.
static bool in_family_block(const struct mc_module *block, const struct mc_family *family,
                            const char *name)
{
    return block->rules->gguf ? family && in_gguf_block(name) : mc_is_family_module(family, name);
}

// For messages.
static const char *settings_name(const struct mc_module *block)
{
    return block->rules->gguf ? "the GGUF keys" : "config.json";
}

bool mc_module_in_block(const struct mc_module *module, const struct mc_family *family)
{
    const struct mc_name path = mc_name("%s.", module->path);
    if (mc_block_path_end(&(struct mircuda_tensor){.name = path.chars}))
        return true; // as most modules are, without any search
    for (const char *dot = strchr(path.chars, '.'); dot && dot[1]; dot = strchr(dot + 1, '.')) {
        const struct mc_name start = mc_name("%.*s", (int)(dot - path.chars), path.chars);
        const struct mc_module block = {module->tensors, module->rules, start.chars};
        struct mc_experts routed;
        if (mc_experts_find(&block, &routed) &&
            (mc_experts_enclose(&routed, dot + 1) || in_family_block(&block, family, dot + 1)))
            return true;
    }
    return false;
}

// Whether `name`, after the block's path, is one of its vectors or lies under one of its matrices.
static bool has_place(const struct reader *reader, const char *name)
{
    const struct mc_family *family = reader->model.family;
    const char *vectors[] = {reader->choice_bias, reader->token_experts, family->expert_scale,
                             family->router_norm};
    for (size_t i = 0; i < COUNT_OF(vectors); i++)
        if (vectors[i] && !strcmp(name, vectors[i]))
            return true;
    if (mc_below(name, reader->router))
        return !mc_listed(MC_ROUTER_TENSORS, mc_below(name, reader->router));
    if (reader->shared.block &&
        (mc_below(name, family->shared_gate) || mc_experts_use(&reader->shared, name)))
        return true;
    if (mc_experts_enclose(&reader->routed, name))
        return mc_experts_use(&reader->routed, name);
    return (reader->block->rules->gguf || family->traits & MC_WHOLE_LAYER) &&
           !in_family_block(reader->block, family, name);
}

// To pass over a tensor would give wrong results without any sign.
static mircuda_status refuse_unused(const struct reader *reader, const char *start)
{
    const struct mc_module *block = reader->block;
    const struct mc_name prefix = mc_name("%s.%s", block->path, start);
    for (const struct mc_entry *entry = NULL;
         (entry = mc_tensors_next(block->tensors, prefix.chars, entry));)
        REQUIRE(has_place(reader, entry->tensor.name + strlen(block->path) + 1),
                "%s: a %s block with the settings in %s has no such tensor", entry->tensor.name,
                reader->model.type, settings_name(block));
    return MIRCUDA_OK;
}

static mircuda_status expect_matrix(const struct reader *reader, const struct mircuda_matrix *m,
                                    int64_t inputs, int64_t outputs)
{
    REQUIRE(m->inputs == inputs && m->outputs == outputs,
            "%s: expected %" PRId64 " inputs and %" PRId64 " outputs from %s, got "
            "%" PRId64 " and %" PRId64,
            m->codes.name, inputs, outputs, settings_name(reader->block), m->inputs, m->outputs);
    REQUIRE(m->bias.data || !(reader->model.family->traits & MC_BIASED),
            "%s: expected a bias beside it in a %s block, but there is none", m->codes.name,
            reader->model.type);
    return MIRCUDA_OK;
}

static mircuda_status read_matrix(const struct reader *reader, const char *part, int64_t outputs,
                                  struct mircuda_matrix *matrix)
{
    const struct mc_module *block = reader->block;
    const struct mc_name path = mc_name("%s.%s", block->path, part);
    const struct mc_module module = {block->tensors, block->rules, path.chars,
                                     .one_row = outputs == 1};
    TRY(mc_module_matrix(&module, matrix));
    return expect_matrix(reader, matrix, reader->model.block.router.inputs, outputs);
}

static const struct mc_entry *find(const struct reader *reader, const char *part)
{
    const struct mc_module *block = reader->block;
    return part ? mc_tensors_find(block->tensors, mc_name("%s.%s", block->path, part).chars) : NULL;
}

static mircuda_status read_vector(const struct reader *reader, const char *part, int length,
                                  struct mircuda_tensor *vector)
{
    *vector = (struct mircuda_tensor){0};
    if (!part)
        return MIRCUDA_OK;
    const struct mc_name name = mc_name("%s.%s", reader->block->path, part);
    const struct mc_entry *entry = find(reader, part);
    REQUIRE(entry, "%s: expected this tensor in a %s block, but it is missing", name.chars,
            reader->model.type);
    *vector = entry->tensor;
    if (vector->rank == 2 && vector->shape[0] == 1) { // as ERNIE's choice bias is
        vector->rank = 1;
        vector->shape[0] = vector->shape[1];
        vector->shape[1] = 0;
    }
    REQUIRE(vector->dtype >= MIRCUDA_BF16 && vector->dtype <= MIRCUDA_F32 && vector->rank == 1 &&
                vector->shape[0] == length,
            "%s: expected BF16 or F16 or F32 [%d], got %zu bytes of %s with rank %d", name.chars,
            length, vector->bytes, entry->dtype, vector->rank);
    return MIRCUDA_OK;
}

static mircuda_status read_expert(const struct reader *reader, const struct mc_experts *experts,
                                  int32_t index, int64_t width, struct mircuda_expert *expert)
{
    const int64_t hidden = reader->model.block.router.inputs;
    TRY(mc_experts_read(experts, index, expert));
    const int64_t outputs = expert->up.row_count ? 2 * width : width;
    if (experts->gated)
        TRY(expect_matrix(reader, &expert->gate, hidden, outputs));
    TRY(expect_matrix(reader, &expert->up, hidden, outputs));
    return expect_matrix(reader, &expert->down, width, hidden);
}

static mircuda_status read_routed(const struct reader *reader, int32_t index,
                                  struct mircuda_expert *expert)
{
    TRY(read_expert(reader, &reader->routed, index, reader->model.block.width, expert));
    return refuse_unused(reader, mc_expert_prefix(&reader->routed, index).chars);
}

static mircuda_status find_routed(const struct mc_module *block, struct mc_experts *routed)
{
    REQUIRE(mc_experts_find(block, routed),
            "%s: the checkpoint has no such mixture-of-experts block", block->path);
    return MIRCUDA_OK;
}

static mircuda_gate_rows gate_rows_of(const struct mc_family *family)
{
    return !family                           ? MIRCUDA_GATE_ROWS_DEFAULT
           : family->traits & MC_INTERLEAVED ? MIRCUDA_GATE_ROWS_EVEN
                                             : MIRCUDA_GATE_ROWS_FIRST;
}

static mircuda_status apply_family(const struct mc_model *model, struct mc_experts *experts)
{
    experts->gated = model->block.activation != MIRCUDA_ACTIVATION_RELU_SQUARED;
    REQUIRE(experts->gate || !experts->gated, "%s.%s%s: expected experts with a gate in a %s block",
            experts->block->path, mc_expert_prefix(experts, 0).chars, experts->up, model->type);
    if (!experts->gate_rows)
        experts->gate_rows = gate_rows_of(model->family);
    return MIRCUDA_OK;
}

static void choose_names(struct reader *reader)
{
    const struct mc_module *block = reader->block;
    const struct mc_family *family = reader->model.family;
    const bool from_mlx = block->rules->mlx;
    reader->token_experts = find(reader, family->token_experts) ? family->token_experts : NULL;
    const bool unbiased = reader->token_experts || (from_mlx && family->traits & MC_MLX_UNBIASED);
    reader->router = *family->router;
    reader->choice_bias = unbiased ? NULL : *family->choice_bias;
    for (int i = MC_SPELLINGS; i--;) {
        const char *router = family->router[i];
        if (router &&
            mc_tensors_next(block->tensors, mc_name("%s.%s.", block->path, router).chars, NULL))
            reader->router = router;
        if (find(reader, family->choice_bias[i]))
            reader->choice_bias = family->choice_bias[i];
    }
}

static mircuda_status start_reading(struct reader *reader, json_object *config)
{
    const struct mc_model *model = &reader->model;
    TRY(find_routed(reader->block, &reader->routed));
    TRY_IN(mc_name("%s: %s", reader->block->path, settings_name(reader->block)).chars,
           (reader->block->rules->gguf ? mc_gguf_model_read : mc_model_read)(config, false,
                                                                             &reader->model));
    choose_names(reader);
    // The converter writes the key only if config.json had a scoring_func.
    REQUIRE(reader->choice_bias || !mc_listed("deepseek2", model->type) ||
                !find(reader, MC_GGUF_CHOICE_BIAS),
            "%s: the scoring is ambiguous: " MC_GGUF_CHOICE_BIAS " belongs to sigmoid scores, but "
            "deepseek2.expert_gating_func does not say sigmoid",
            reader->block->path);
    reader->routed.count = model->block.routing.experts;
    TRY(apply_family(model, &reader->routed));
    if (!model->block.shared.down.inputs)
        return MIRCUDA_OK;
    reader->shared = mc_experts_shared(reader->block, model->family->shared);
    return apply_family(model, &reader->shared);
}

mircuda_status mc_block_expert(const struct mc_module *module, json_object *config, int32_t index,
                               struct mircuda_expert *expert)
{
    struct reader reader = {module};
    TRY(start_reading(&reader, config));
    return read_routed(&reader, index, expert);
}

static mircuda_status read_token_experts(const struct reader *reader, struct mircuda_block *block)
{
    const struct mc_entry *entry = find(reader, reader->token_experts);
    if (!entry)
        return MIRCUDA_OK;
    const struct mircuda_tensor *table = &entry->tensor;
    REQUIRE((table->dtype == MIRCUDA_I32 || table->dtype == MIRCUDA_I64) && table->rank == 2 &&
                table->bytes && table->shape[1] == block->routing.top_k,
            "%s: expected I32 or I64 [vocabulary, %d], got %zu bytes of %s with rank %d",
            table->name, block->routing.top_k, table->bytes, entry->dtype, table->rank);
    block->token_experts = *table;
    return MIRCUDA_OK;
}

static mircuda_status read_router(const struct reader *reader, struct mircuda_block *block)
{
    const struct mc_family *family = reader->model.family;
    const int hidden = (int)block->router.inputs, experts = block->routing.experts;
    TRY(read_matrix(reader, reader->router, experts, &block->router));
    TRY(read_vector(reader, reader->choice_bias, experts, &block->choice_bias));
    if (block->router.bias.name == block->choice_bias.name) // DeepSeek-V4's gate.bias
        block->router.bias = (struct mircuda_tensor){0};
    TRY(read_vector(reader, family->expert_scale, experts, &block->expert_scale));
    TRY(read_vector(reader, family->router_norm, hidden, &block->router_norm_weight));
    block->routing.choice_bias_dtype = block->choice_bias.dtype;
    block->routing.expert_scale_dtype = block->expert_scale.dtype;
    return read_token_experts(reader, block);
}

static mircuda_status read_shared(const struct reader *reader, struct mircuda_block *block)
{
    if (reader->shared.block)
        TRY(read_expert(reader, &reader->shared, 0, block->shared.down.inputs, &block->shared));
    return block->shared_gate.inputs
               ? read_matrix(reader, reader->model.family->shared_gate, 1, &block->shared_gate)
               : MIRCUDA_OK;
}

mircuda_status mc_block_read(const struct mc_module *module, json_object *config,
                             struct mircuda_block *block)
{
    struct reader reader = {module};
    TRY(start_reading(&reader, config));
    *block = reader.model.block;
    TRY(read_router(&reader, block));
    TRY(read_shared(&reader, block));

    // The last expert stands for the count. The others are checked when they are asked for.
    struct mircuda_expert last;
    TRY(read_routed(&reader, block->routing.experts - 1, &last));
    return refuse_unused(&reader, "");
}

mircuda_status mc_block_count_experts(const struct mc_module *module, int32_t *count)
{
    struct mc_experts routed;
    TRY(find_routed(module, &routed));
    TRY(mc_experts_count(&routed));
    const struct mc_name prefix = mc_name("%s.", module->path);
    for (const struct mc_entry *entry = NULL;
         (entry = mc_tensors_next(module->tensors, prefix.chars, entry));) {
        const char *name = entry->tensor.name + strlen(prefix.chars);
        REQUIRE(!mc_experts_enclose(&routed, name) || mc_experts_use(&routed, name) ||
                    !strcmp(name, "experts.e_score_correction_bias"), // Laguna's router's
                "%s: this is part of none of the %d experts' matrices, and to skip it could change "
                "the result",
                entry->tensor.name, routed.count);
    }
    *count = routed.count;
    return MIRCUDA_OK;
}

mircuda_status mc_block_stored_expert(const struct mc_module *module, json_object *config,
                                      int32_t index, mircuda_gate_rows gate_rows,
                                      struct mircuda_expert *expert)
{
    REQUIRE(gate_rows >= MIRCUDA_GATE_ROWS_DEFAULT && gate_rows <= MIRCUDA_GATE_ROWS_EVEN,
            "gate_rows: expected DEFAULT, FIRST or EVEN, got %d", gate_rows);
    struct mc_experts routed;
    TRY(find_routed(module, &routed));
    // To count modules for each expert would take quadratic time, and a missing one is refused
    // anyway.
    routed.count = MIRCUDA_MAX_EXPERTS;
    if (!routed.numbered)
        TRY(mc_experts_count(&routed));
    if (!routed.gate_rows)
        routed.gate_rows = gate_rows ? gate_rows : gate_rows_of(mc_family_of(config));
    return mc_experts_read(&routed, index, expert);
}
