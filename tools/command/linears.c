#include "command/linears.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "verify/trial.h"

// By the last word of their paths, in transformers' names and in GGUF's.
static const struct group {
    enum layer_role role;
    const char *members[MIRCUDA_MAX_JOINED];
} groups[] = {
    {ROLE_QKV, {"q_proj", "k_proj", "v_proj"}},
    {ROLE_QKV, {"attn_q", "attn_k", "attn_v"}},
    {ROLE_QKV, {"qkv_proj"}},
    {ROLE_GATE_UP, {"gate_proj", "up_proj"}},
    {ROLE_GATE_UP, {"ffn_gate", "ffn_up"}},
    {ROLE_RESIDUAL, {"o_proj"}},
    {ROLE_RESIDUAL, {"down_proj"}},
    {ROLE_RESIDUAL, {"attn_output"}},
    {ROLE_RESIDUAL, {"ffn_down"}},
};

struct mircuda_weights_params source_of_linear(const struct model_linear *linear)
{
    struct mircuda_weights_params source = {sizeof source, .gated = linear->role == ROLE_GATE_UP};
    for (int i = 0; i < linear->matrix_count; i++)
        source.matrices[i] = &linear->matrices[i];
    return source;
}

static mircuda_status make_layout(struct model_linear *linear)
{
    const struct mircuda_weights_params source = source_of_linear(linear);
    return mircuda_layout_create(NULL, &source, &linear->layout);
}

static mircuda_status add_matrix(struct model_linear *linear, const mircuda_checkpoint *checkpoint,
                                 const char *name)
{
    struct mircuda_matrix *matrix = &linear->matrices[linear->matrix_count++];
    *matrix = (struct mircuda_matrix){sizeof *matrix};
    return mircuda_checkpoint_matrix(checkpoint, name, matrix);
}

// False if the layer is in no group, or its group lacks a member or cannot be joined.
static bool read_group(const mircuda_checkpoint *checkpoint, const char *name,
                       struct model_linear *linear)
{
    const char *dot = strrchr(name, '.'), *word = dot ? dot + 1 : name;
    for (const struct group *group = groups; group < groups + sizeof groups / sizeof *groups;
         group++) {
        bool is_member = false, whole = true;
        for (const char *const *member = group->members; *member; member++)
            is_member |= !strcmp(word, *member);
        if (!is_member)
            continue;
        *linear = (struct model_linear){group->role};
        for (const char *const *member = group->members; *member && whole; member++) {
            char path[1024];
            snprintf(path, sizeof path, "%.*s%s", (int)(word - name), name, *member);
            whole = !add_matrix(linear, checkpoint, path);
            snprintf(linear->name + strlen(linear->name),
                     sizeof linear->name - strlen(linear->name), "%s%s",
                     member == group->members ? "" : "+",
                     member == group->members ? path : *member);
        }
        return whole && !make_layout(linear);
    }
    return false;
}

static mircuda_status read_alone(const mircuda_checkpoint *checkpoint, const char *name,
                                 struct model_linear *linear)
{
    *linear = (struct model_linear){ROLE_ALONE};
    snprintf(linear->name, sizeof linear->name, "%s", name);
    RETURN_IF_FAILED(add_matrix(linear, checkpoint, name));
    return make_layout(linear);
}

static bool is_listed(const struct model_linears *linears, const struct model_linear *linear)
{
    for (const struct model_linear *each = linears->all; each < linears->all + linears->count;
         each++)
        if (each->role == linear->role && mircuda_layout_equal(each->layout, linear->layout))
            return true;
    return false;
}

mircuda_status list_linears(const mircuda_checkpoint *checkpoint, bool joined,
                            struct model_linears *linears)
{
    const int64_t layers = mircuda_checkpoint_layer_count(checkpoint);
    *linears = (struct model_linears){allocate(layers, sizeof *linears->all)};
    for (int64_t i = 0; i < layers; i++) {
        const char *name = mircuda_checkpoint_layer_name(checkpoint, i);
        struct model_linear *linear = &linears->all[linears->count];
        if (!joined || !read_group(checkpoint, name, linear))
            RETURN_IF_FAILED(read_alone(checkpoint, name, linear));
        if (is_listed(linears, linear))
            mircuda_layout_destroy(linear->layout);
        else
            linears->count++;
    }
    return MIRCUDA_OK;
}

void free_linears(struct model_linears *linears)
{
    for (int64_t i = 0; i < linears->count; i++)
        mircuda_layout_destroy(linears->all[i].layout);
    free(linears->all);
}
