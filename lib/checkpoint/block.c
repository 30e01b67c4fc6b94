#include "checkpoint/block.h"

#include <stdlib.h>
#include <string.h>

#include "checkpoint/model.h"
#include "runtime/numbers.h"

// How quantizers name the routed experts. What a model's family names is in model.c.
static const char *const projections[] = {"gate_proj", "up_proj", "down_proj"};
static const char *const mixtral[] = {"w1", "w3", "w2"};

struct reader {
    const struct mc_module *block;
    struct mc_model model;
    const char *stack;        // the part that holds all routed experts, or NULL if each has its own
    const char *const *names; // of a routed expert's gate, up and down, or NULL if they are fused
};

// Both take what follows a block's path. The routed experts mark a block.
static bool is_routed(const char *name)
{
    return mc_same_module(name, "experts") || mc_same_module(name, "switch_mlp");
}

static bool is_part(const char *name)
{
    return is_routed(name) || mc_is_family_module(name);
}

const char *mc_block_path_end(const char *name)
{
    const char *dot = strchr(name, '.');
    while (dot && !(is_routed(dot + 1) && strchr(dot + 1, '.')))
        dot = strchr(dot + 1, '.');
    return dot;
}

// Some tensor whose name goes on with `start` after the block's path, or NULL.
static const struct mc_entry *any(const struct mc_module *block, const char *start)
{
    return mc_tensors_next(block->tensors, mc_name("%s.%s", block->path, start).chars, NULL);
}

static bool is_block(const struct mc_module *module)
{
    return any(module, "experts.") || any(module, "switch_mlp.");
}

bool mc_module_in_block(const struct mc_module *module)
{
    const char *path = module->path;
    for (const char *dot = strchr(path, '.'); dot; dot = strchr(dot + 1, '.'))
        if (is_part(dot + 1) &&
            is_block(&(struct mc_module){module->tensors, module->rules,
                                         mc_name("%.*s", (int)(dot - path), path).chars}))
            return true;
    return false;
}

static bool is_gated(const struct reader *reader)
{
    return reader->model.block.activation != MIRCUDA_ACTIVATION_RELU_SQUARED;
}

static struct mc_name routed_part(const struct reader *reader, long index)
{
    return reader->stack ? mc_name("%s", reader->stack) : mc_name("experts.%ld", index);
}

// What follows `part` and a dot in `name`, or NULL. Either may be NULL.
static const char *below(const char *name, const char *part)
{
    return name && part && !strncmp(name, part, strlen(part)) && name[strlen(part)] == '.'
               ? name + strlen(part) + 1
               : NULL;
}

static bool in_expert(const struct reader *reader, const char *name, const char *const names[3])
{
    return (is_gated(reader) && below(name, names[0])) || below(name, names[1]) ||
           below(name, names[2]);
}

// Whether `name`, after the block's path, is one of its vectors or lies under one of its matrices.
static bool has_place(const struct reader *reader, const char *name)
{
    const struct mc_family *family = reader->model.family;
    const char *vectors[] = {family->choice_bias, family->expert_scale, family->router_norm};
    for (size_t i = 0; i < COUNT_OF(vectors); i++)
        if (vectors[i] && !strcmp(name, vectors[i]))
            return true;
    if (below(name, family->router))
        return strcmp(below(name, family->router), "e_score_correction_bias") != 0;
    if (reader->model.block.shared.down.inputs &&
        (below(name, family->shared_gate) ||
         in_expert(reader, below(name, family->shared), projections)))
        return true;
    if (family->traits & MC_WHOLE_LAYER && !is_part(name))
        return true;
    const char *number = reader->stack ? NULL : below(name, "experts");
    const long index = number ? strtol(number, NULL, 10) : 0;
    const char *rest = below(name, routed_part(reader, index).chars);
    return rest && index >= 0 && index < reader->model.block.routing.experts &&
           (reader->names
                ? in_expert(reader, rest, reader->names)
                : mc_listed("gate_up_proj|gate_up_proj_bias|down_proj|down_proj_bias", rest));
}

// To pass over a tensor would give wrong results without any sign.
static mircuda_status refuse_unused(const struct reader *reader, const char *start)
{
    const struct mc_module *block = reader->block;
    const struct mc_name prefix = mc_name("%s.%s", block->path, start);
    for (const struct mc_entry *entry = NULL;
         (entry = mc_tensors_next(block->tensors, prefix.chars, entry));)
        REQUIRE(has_place(reader, entry->tensor.name + strlen(block->path) + 1),
                "%s: a %s block with the settings in config.json has no such tensor",
                entry->tensor.name, reader->model.family->model_type);
    return MIRCUDA_OK;
}

static mircuda_status expect_matrix(const struct reader *reader, const struct mircuda_matrix *m,
                                    int64_t inputs, int64_t outputs)
{
    REQUIRE(m->inputs == inputs && m->outputs == outputs,
            "%s: expected %" PRId64 " inputs and %" PRId64 " outputs from config.json, got "
            "%" PRId64 " and %" PRId64,
            m->codes.name, inputs, outputs, m->inputs, m->outputs);
    REQUIRE(m->bias.data || !(reader->model.family->traits & MC_BIASED),
            "%s: expected a bias beside it in a %s block, but there is none", m->codes.name,
            reader->model.family->model_type);
    return MIRCUDA_OK;
}

static mircuda_status read_matrix(const struct reader *reader, const char *part,
                                  struct mc_slice slice, int64_t inputs, int64_t outputs,
                                  struct mircuda_matrix *matrix)
{
    const struct mc_module *block = reader->block;
    const struct mc_name path = mc_name("%s.%s", block->path, part);
    TRY(mc_module_matrix(&(struct mc_module){block->tensors, block->rules, path.chars, slice},
                         matrix));
    return expect_matrix(reader, matrix, inputs, outputs);
}

static mircuda_status read_vector(const struct reader *reader, const char *part, int length,
                                  struct mircuda_tensor *vector)
{
    if (!part)
        return MIRCUDA_OK;
    const struct mc_name name = mc_name("%s.%s", reader->block->path, part);
    const struct mc_entry *entry = mc_tensors_find(reader->block->tensors, name.chars);
    REQUIRE(entry, "%s: expected this tensor in a %s block, but it is missing", name.chars,
            reader->model.family->model_type);
    *vector = entry->tensor;
    REQUIRE(vector->dtype >= MIRCUDA_BF16 && vector->dtype <= MIRCUDA_F32 && vector->rank == 1 &&
                vector->shape[0] == length,
            "%s: expected BF16 or F16 or F32 [%d], got %zu bytes of %s with rank %d", name.chars,
            length, vector->bytes, entry->dtype, vector->rank);
    return MIRCUDA_OK;
}

// An expert whose gate, up and down are the modules `names` under `part`.
static mircuda_status read_modules(const struct reader *reader, const char *part,
                                   const char *const names[3], struct mc_slice slice, int64_t width,
                                   struct mircuda_expert *expert)
{
    const int64_t hidden = reader->model.block.router.inputs;
    if (is_gated(reader))
        TRY(read_matrix(reader, mc_name("%s.%s", part, names[0]).chars, slice, hidden, width,
                        &expert->gate));
    TRY(read_matrix(reader, mc_name("%s.%s", part, names[1]).chars, slice, hidden, width,
                    &expert->up));
    return read_matrix(reader, mc_name("%s.%s", part, names[2]).chars, slice, width, hidden,
                       &expert->down);
}

static mircuda_status read_fused(const struct reader *reader, struct mc_slice slice,
                                 struct mircuda_expert *expert)
{
    const struct mc_model *model = &reader->model;
    const int64_t hidden = model->block.router.inputs, width = model->block.width;
    const struct mc_entry *blocks = any(reader->block, "experts.gate_up_proj_blocks");
    if (blocks)
        return FAIL(MIRCUDA_ERROR_UNSUPPORTED, "%s: MXFP4 experts are not supported",
                    blocks->tensor.name);
    if (!model->family->fused)
        return FAIL(MIRCUDA_ERROR_UNSUPPORTED,
                    "%s.experts.gate_up_proj: the layout of fused experts in %s is not known",
                    reader->block->path, model->family->model_type);
    struct mc_module stack = *reader->block;
    stack.slice = slice;
    TRY(mc_module_bare_matrix(&stack, "experts.gate_up_proj", model->family->fused, &expert->gate));
    TRY(expect_matrix(reader, &expert->gate, hidden, 2 * width));
    const bool interleaved = model->family->traits & MC_INTERLEAVED;
    expert->gate.row_count = width;
    expert->gate.row_step = interleaved ? 2 : 1;
    expert->up = expert->gate;
    expert->up.first_row = interleaved ? 1 : width;
    TRY(mc_module_bare_matrix(&stack, "experts.down_proj", model->family->fused, &expert->down));
    return expect_matrix(reader, &expert->down, width, hidden);
}

static mircuda_status read_routed(const struct reader *reader, int32_t index,
                                  struct mircuda_expert *expert)
{
    const struct mc_slice slice = {reader->model.block.routing.experts, index};
    REQUIRE(index >= 0 && index < slice.count, "index: expected 0 to %d for %s, got %d",
            slice.count - 1, reader->block->path, index);
    *expert = (struct mircuda_expert){0};
    const struct mc_name part = routed_part(reader, index);
    TRY(reader->names ? read_modules(reader, part.chars, reader->names,
                                     reader->stack ? slice : (struct mc_slice){0},
                                     reader->model.block.width, expert)
                      : read_fused(reader, slice, expert));
    return refuse_unused(reader, mc_name("%s.", part.chars).chars);
}

static mircuda_status start_reading(struct reader *reader, json_object *config)
{
    const struct mc_module *block = reader->block;
    REQUIRE(is_block(block), "%s: the checkpoint has no such mixture-of-experts block",
            block->path);
    TRY_IN(mc_name("%s: config.json", block->path).chars,
           mc_model_read(config, false, &reader->model));

    // The tensors show the naming, which depends on the quantizer as much as on the model.
    reader->stack = any(block, "experts.0.")            ? NULL
                    : any(block, "switch_mlp.")         ? "switch_mlp"
                    : any(block, "experts.switch_glu.") ? "experts.switch_glu"
                                                        : "experts";
    reader->names = any(block, "experts.0.w")            ? mixtral
                    : any(block, "experts.gate_up_proj") ? NULL
                                                         : projections;
    return MIRCUDA_OK;
}

mircuda_status mc_block_expert(const struct mc_module *module, json_object *config, int32_t index,
                               struct mircuda_expert *expert)
{
    struct reader reader = {module};
    TRY(start_reading(&reader, config));
    return read_routed(&reader, index, expert);
}

static mircuda_status read_router(const struct reader *reader, struct mircuda_block *block)
{
    const struct mc_family *family = reader->model.family;
    const int hidden = (int)block->router.inputs, experts = block->routing.experts;
    TRY(read_matrix(reader, family->router, (struct mc_slice){0}, hidden, experts, &block->router));
    TRY(read_vector(reader, family->choice_bias, experts, &block->choice_bias));
    TRY(read_vector(reader, family->expert_scale, experts, &block->expert_scale));
    TRY(read_vector(reader, family->router_norm, hidden, &block->router_norm_weight));
    block->routing.choice_bias_dtype = block->choice_bias.dtype;
    block->routing.expert_scale_dtype = block->expert_scale.dtype;
    return MIRCUDA_OK;
}

static mircuda_status read_shared(const struct reader *reader, struct mircuda_block *block)
{
    const struct mc_family *family = reader->model.family;
    const struct mc_slice whole = {0};
    if (block->shared.down.inputs)
        TRY(read_modules(reader, family->shared, projections, whole, block->shared.down.inputs,
                         &block->shared));
    return block->shared_gate.inputs ? read_matrix(reader, family->shared_gate, whole,
                                                   block->router.inputs, 1, &block->shared_gate)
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
