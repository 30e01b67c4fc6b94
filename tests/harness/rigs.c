#include "harness/rigs.h"

#include <math.h>

#include "runtime/numbers.h"

enum { HIDDEN = 192, WIDTH = 160, EXPERTS = 16, SLOTS = 8 }; // those of common_mixture()
enum { DEEP = 4096, NARROW = 256 };                          // so that blocks share K
enum { MODEL = 256, VOCABULARY = 1000, TOP_K = 4 };
enum { MOST_ARRAYS = 6, ALIGNMENT = 256 };

struct array {
    mircuda_dtype dtype;   // none ends a list
    int64_t columns, rows; // no rows means one for each token
};

struct operands {
    int64_t tokens;
    void *in[MOST_ARRAYS], *out[MOST_ARRAYS];
    void *scratch;
    size_t scratch_bytes;
    void *stream;
};
#define WITH_SCRATCH                                                                               \
    .scratch = at->scratch, .scratch_bytes = at->scratch_bytes, .stream = at->stream

struct rig_kind {
    const char *name;
    bool (*prepare)(struct rig *rig);
    mircuda_status (*run)(const struct rig *rig, const struct operands *at);
    struct array inputs[MOST_ARRAYS], outputs[MOST_ARRAYS];
};

static const struct mircuda_routing routing = {sizeof routing,
                                               EXPERTS,
                                               SLOTS,
                                               MIRCUDA_SCORING_SIGMOID,
                                               .choice_bias_dtype = MIRCUDA_F32,
                                               .expert_scale_dtype = MIRCUDA_F32,
                                               .renormalize = true};

static bool prepare_linear(struct rig *rig)
{
    return job_open(rig->job, common_layer(DEEP, NARROW), RIG_MAX_TOKENS);
}

static mircuda_status run_linear(const struct rig *rig, const struct operands *at)
{
    const struct trial *trial = &rig->job->trial;
    return mircuda_linear_run(trial->linear,
                              mircuda_linear_call(trial->weights, at->tokens, at->in[0],
                                                  .output = at->out[0], WITH_SCRATCH));
}

static bool prepare_moe_from_input(struct rig *rig)
{
    struct moe_case layer = common_mixture(MIRCUDA_MOE_FROM_INPUT);
    layer.recipe.norm_dtype = MIRCUDA_BF16;
    return job_open_moe(rig->job, layer, RIG_MAX_TOKENS);
}

static struct mircuda_moe_call moe_call_of(const struct rig *rig, const struct operands *at)
{
    struct mircuda_moe_call call = rig->job->moe.packed.call;
    call.tokens = at->tokens;
    call.input = at->in[0];
    call.residual = at->in[1];
    call.output = at->out[0];
    call.scratch = at->scratch;
    call.scratch_bytes = at->scratch_bytes;
    call.stream = at->stream;
    return call;
}

static mircuda_status run_moe_from_input(const struct rig *rig, const struct operands *at)
{
    struct mircuda_moe_call call = moe_call_of(rig, at);
    call.router_norm_weight = at->in[2];
    return mircuda_moe_run(rig->job->moe.moe, &call);
}

static bool prepare_moe_from_scores(struct rig *rig)
{
    struct moe_case layer = common_mixture(MIRCUDA_MOE_FROM_SCORES);
    layer.recipe.routing = routing;
    return job_open_moe(rig->job, layer, RIG_MAX_TOKENS);
}

static mircuda_status run_moe_from_scores(const struct rig *rig, const struct operands *at)
{
    struct mircuda_moe_call call = moe_call_of(rig, at);
    call.scores = at->in[2];
    call.shared_gate_scores = at->in[3];
    call.choice_bias = at->in[4];
    call.expert_scale = at->in[5];
    return mircuda_moe_run(rig->job->moe.moe, &call);
}

static bool prepare_experts(struct rig *rig, mircuda_experts_kind kind, enum block_part bank,
                            mircuda_activation activation)
{
    struct job *job = rig->job;
    struct moe_case layer = common_mixture(MIRCUDA_MOE_FROM_IDS);
    layer.banks_only = true;
    return job_open_moe(job, layer, RIG_MAX_TOKENS) &&
           job_ok(job, mircuda_experts_create(
                           job->device,
                           mircuda_experts_params(kind, job->moe.plan.layouts[bank], EXPERTS, SLOTS,
                                                  MIRCUDA_BF16, activation,
                                                  .max_tokens = RIG_MAX_TOKENS),
                           &rig->experts));
}

static bool prepare_gated(struct rig *rig)
{
    return prepare_experts(rig, MIRCUDA_EXPERTS_GATED, BLOCK_UP, MIRCUDA_ACTIVATION_SILU);
}

static bool prepare_reduce(struct rig *rig)
{
    return prepare_experts(rig, MIRCUDA_EXPERTS_REDUCE, BLOCK_DOWN, MIRCUDA_ACTIVATION_NONE);
}

// Only reducing takes weights.
static mircuda_status run_experts(const struct rig *rig, const struct operands *at)
{
    const mircuda_bank *bank = rig->job->moe.packed.banks[at->in[2] ? BLOCK_DOWN : BLOCK_UP];
    return mircuda_experts_run(rig->experts,
                               mircuda_experts_call(bank, at->tokens, at->in[0], at->in[1],
                                                    at->in[2], at->out[0], WITH_SCRATCH));
}

static bool prepare_select(struct rig *rig)
{
    return job_ok(rig->job, mircuda_select_create(rig->job->device,
                                                  mircuda_select_params(MIRCUDA_F32, &routing),
                                                  &rig->select));
}

static mircuda_status run_select(const struct rig *rig, const struct operands *at)
{
    return mircuda_select_run(rig->select,
                              mircuda_select_call(at->tokens, at->in[0], at->in[1], at->in[2],
                                                  at->out[0], at->out[1], at->stream));
}

static bool prepare_normalize(struct rig *rig)
{
    return job_ok(rig->job,
                  mircuda_normalize_create(rig->job->device,
                                           mircuda_normalize_params(MIRCUDA_BF16, MODEL, 1e-6f, 1),
                                           &rig->normalize));
}

static mircuda_status run_normalize(const struct rig *rig, const struct operands *at)
{
    return mircuda_normalize_run(
        rig->normalize,
        mircuda_normalize_call(at->tokens, at->in[0], at->in[1], at->out[0], at->stream));
}

// A linear layer is prepared too, unless `input_dtype` is none.
static const mircuda_layout *pack_vocabulary(struct job *job, mircuda_dtype input_dtype)
{
    struct trial_case layer = common_layer(MODEL, VOCABULARY);
    layer.options.input_dtype = input_dtype;
    return job_open(job, layer, RIG_MAX_TOKENS) ? mircuda_weights_layout(job->trial.weights) : NULL;
}

static bool prepare_dequantize(struct rig *rig)
{
    const mircuda_layout *layout = pack_vocabulary(rig->job, MIRCUDA_DTYPE_NONE);
    return layout &&
           job_ok(rig->job, mircuda_dequantize_create(
                                rig->job->device, mircuda_dequantize_params(layout, MIRCUDA_BF16),
                                &rig->dequantize));
}

static mircuda_status run_dequantize(const struct rig *rig, const struct operands *at)
{
    return mircuda_dequantize_run(
        rig->dequantize, mircuda_dequantize_call(rig->job->trial.weights, at->in[0], MIRCUDA_I32,
                                                 at->tokens, at->out[0], .stream = at->stream));
}

static bool prepare_quantize(struct rig *rig)
{
    return job_ok(rig->job, mircuda_fp8_create(rig->job->device,
                                               mircuda_fp8_params(MIRCUDA_BF16, MODEL, VOCABULARY),
                                               &rig->fp8));
}

static mircuda_status run_quantize(const struct rig *rig, const struct operands *at)
{
    return mircuda_fp8_quantize(
        rig->fp8, mircuda_fp8_quantize_call(at->in[0], at->out[0], at->out[1], at->stream));
}

static bool prepare_refine(struct rig *rig)
{
    return pack_vocabulary(rig->job, MIRCUDA_BF16) && prepare_quantize(rig);
}

// Refining works in place, so each call makes its logits anew.
static mircuda_status run_refine(const struct rig *rig, const struct operands *at)
{
    RETURN_IF_FAILED(run_linear(rig, at));
    return mircuda_fp8_refine(rig->fp8, mircuda_fp8_refine_call(at->tokens, at->in[1], at->in[0],
                                                                at->out[0], WITH_SCRATCH));
}

static bool prepare_head(struct rig *rig)
{
    const mircuda_layout *layout = pack_vocabulary(rig->job, MIRCUDA_DTYPE_NONE);
    return layout &&
           job_ok(rig->job, mircuda_head_create(
                                rig->job->device,
                                mircuda_head_params(MIRCUDA_BF16, layout, RIG_MAX_TOKENS, TOP_K),
                                &rig->head));
}

static mircuda_status run_head(const struct rig *rig, const struct operands *at)
{
    const struct mircuda_head_weights weights = {rig->job->trial.weights, at->in[1], at->out[2]};
    RETURN_IF_FAILED(mircuda_head_measure(rig->head, &weights, at->stream));
    return mircuda_head_run(rig->head,
                            mircuda_head_call(weights, at->tokens, at->in[0], .ids = at->out[0],
                                              .logits = at->out[1], WITH_SCRATCH));
}

#define BF16 MIRCUDA_BF16
#define F32 MIRCUDA_F32
#define I32 MIRCUDA_I32

static const struct rig_kind kinds[] = {
    {"linear", prepare_linear, run_linear, {{BF16, DEEP}}, {{BF16, NARROW}}},
    {"moe from the input",
     prepare_moe_from_input,
     run_moe_from_input,
     {{BF16, HIDDEN}, {BF16, HIDDEN}, {BF16, HIDDEN, 1}},
     {{BF16, HIDDEN}}},
    {"moe from scores",
     prepare_moe_from_scores,
     run_moe_from_scores,
     {{BF16, HIDDEN},
      {BF16, HIDDEN},
      {F32, EXPERTS},
      {F32, 1},
      {F32, EXPERTS, 1},
      {F32, EXPERTS, 1}},
     {{BF16, HIDDEN}}},
    {"gated", prepare_gated, run_experts, {{BF16, HIDDEN}, {I32, SLOTS}}, {{BF16, SLOTS *WIDTH}}},
    {"reduce",
     prepare_reduce,
     run_experts,
     {{BF16, SLOTS *WIDTH}, {I32, SLOTS}, {BF16, SLOTS}},
     {{BF16, HIDDEN}}},
    {"select",
     prepare_select,
     run_select,
     {{F32, EXPERTS}, {F32, EXPERTS, 1}, {F32, EXPERTS, 1}},
     {{I32, SLOTS}, {F32, SLOTS}}},
    {"normalize",
     prepare_normalize,
     run_normalize,
     {{BF16, MODEL}, {BF16, MODEL, 1}},
     {{BF16, MODEL}}},
    {"dequantize", prepare_dequantize, run_dequantize, {{I32, 1}}, {{BF16, MODEL}}},
    {"quantize",
     prepare_quantize,
     run_quantize,
     {{BF16, MODEL, VOCABULARY}},
     {{MIRCUDA_F8_E4M3, MODEL, VOCABULARY}, {F32, MODEL / MIRCUDA_FP8_BLOCK, VOCABULARY}}},
    {"refine",
     prepare_refine,
     run_refine,
     {{BF16, MODEL}, {BF16, MODEL, VOCABULARY}},
     {{BF16, VOCABULARY}}},
    {"head",
     prepare_head,
     run_head,
     {{BF16, MODEL}, {BF16, MODEL, VOCABULARY}},
     {{I32, TOP_K}, {F32, TOP_K}, {F32, VOCABULARY, 1}}},
};
_Static_assert(LENGTH(kinds) == RIGS, "RIGS counts the kinds");

bool rig_open(struct rig *rig, struct job *job)
{
    *rig = (struct rig){job, &kinds[job->index]};
    if (!rig->kind->prepare(rig))
        return false;
    // Without weights there is no stream yet. The pool destroys the trial's.
    job->trial.device = job->device;
    return job_stream(job) || job_ok(job, mircuda_stream_create(job->device, &job->trial.stream));
}

void rig_close(struct rig *rig)
{
    mircuda_experts_destroy(rig->experts);
    mircuda_select_destroy(rig->select);
    mircuda_normalize_destroy(rig->normalize);
    mircuda_dequantize_destroy(rig->dequantize);
    mircuda_fp8_destroy(rig->fp8);
    mircuda_head_destroy(rig->head);
}

// Each of these is 0 for NULL.
static size_t scratch_bytes_of(const struct rig *rig, int64_t tokens)
{
    return mircuda_linear_scratch_bytes(rig->job->trial.linear, tokens) +
           mircuda_moe_scratch_bytes(rig->job->moe.moe, tokens) +
           mircuda_experts_scratch_bytes(rig->experts, tokens) +
           mircuda_fp8_refine_scratch_bytes(rig->fp8, tokens) +
           mircuda_head_scratch_bytes(rig->head, tokens);
}

static int64_t elements_of(const struct array *array, int64_t tokens)
{
    return array->columns * (array->rows ? array->rows : tokens);
}

// The bytes of the first `count` arrays.
static int64_t offset_of(const struct array *arrays, int count, int64_t tokens)
{
    int64_t bytes = 0;
    for (int i = 0; i < count; i++)
        bytes +=
            round_up(elements_of(&arrays[i], tokens) * (int64_t)mircuda_dtype_size(arrays[i].dtype),
                     ALIGNMENT);
    return bytes;
}

static void *locate(const void *base, const struct array *arrays, int index, int64_t tokens)
{
    return arrays[index].dtype ? (char *)base + offset_of(arrays, index, tokens) : NULL;
}

mircuda_status rig_enqueue(void *call, void *stream)
{
    const struct rig_call *asked = call;
    const struct rig_kind *kind = asked->rig->kind;
    struct operands at = {asked->tokens, .scratch = asked->scratch.data, asked->scratch.columns,
                          stream};
    for (int i = 0; i < MOST_ARRAYS; i++) {
        at.in[i] = locate(asked->read_from, kind->inputs, i, at.tokens);
        at.out[i] = locate(asked->outputs.data, kind->outputs, i, at.tokens);
    }
    return kind->run(asked->rig, &at);
}

static void draw_inputs(const struct rig_call *call, uint64_t seed)
{
    const struct array *arrays = call->rig->kind->inputs;
    for (int i = 0; i < MOST_ARRAYS; i++) {
        void *values = locate(guarded_row(&call->inputs, 0), arrays, i, call->tokens);
        for (int64_t at = 0; values && at < elements_of(&arrays[i], call->tokens); at++) {
            const uint64_t bits = random_bits(random_bits(seed, i), at);
            if (arrays[i].dtype == I32)
                ((int32_t *)values)[at] = (int32_t)(bits % EXPERTS);
            else
                element_store(values, arrays[i].dtype, at, (float)random_bell(bits));
        }
    }
}

static bool fail_call(const struct rig_call *call, const char *fault, const char *when)
{
    job_fail(call->rig->job, "%s, %d tokens: %s %s", call->rig->kind->name, (int)call->tokens,
             fault, when);
    return false;
}

// Poison, which is NaN or -1, would otherwise pass for the right answer.
static bool is_written(const struct rig_call *call)
{
    const struct array *arrays = call->rig->kind->outputs;
    for (int i = 0; i < MOST_ARRAYS; i++) {
        const void *values = locate(guarded_row(&call->outputs, 0), arrays, i, call->tokens);
        for (int64_t at = 0; values && at < elements_of(&arrays[i], call->tokens); at++) {
            const double value = element_load(values, arrays[i].dtype, at);
            if (!isfinite(value) || (arrays[i].dtype == I32 && value < 0))
                return false;
        }
    }
    return true;
}

static bool create_bytes(const struct job *job, struct guarded *row, int64_t bytes)
{
    return job_ok(job, guarded_create(row, job->device, job_stream(job), MIRCUDA_U8, 1, bytes,
                                      (struct placement){0}));
}

bool rig_begin(struct rig_call *call, const struct rig *rig, int64_t tokens, uint64_t seed)
{
    *call = (struct rig_call){rig, tokens};
    const struct job *job = rig->job;
    const int64_t scratch_bytes = (int64_t)scratch_bytes_of(rig, tokens);
    if (!create_bytes(job, &call->inputs, offset_of(rig->kind->inputs, MOST_ARRAYS, tokens)) ||
        !create_bytes(job, &call->outputs, offset_of(rig->kind->outputs, MOST_ARRAYS, tokens)) ||
        (scratch_bytes && !create_bytes(job, &call->scratch, scratch_bytes)))
        return false;
    call->read_from = call->inputs.data;
    draw_inputs(call, seed);
    if (!job_ok(job, guarded_upload(&call->inputs)) || !rig_poison(call) ||
        !job_ok(job, submit(job, rig_enqueue, call, false)) ||
        !job_ok(job, guarded_download(&call->outputs)))
        return false;
    if (!is_written(call))
        fail_call(call, "left poison or NaN", "when undisturbed");
    call->expected = guarded_snapshot(&call->outputs);
    return rig_poison(call);
}

void rig_end(struct rig_call *call)
{
    guarded_destroy(&call->inputs);
    guarded_destroy(&call->outputs);
    guarded_destroy(&call->scratch);
    guarded_destroy(&call->expected);
}

bool rig_judge(struct rig_call *call, const char *when)
{
    return job_ok(call->rig->job, guarded_download(&call->outputs)) &&
           (!memcmp(call->outputs.mirror, call->expected.mirror, call->outputs.bytes) ||
            fail_call(call, "gave other bits", when));
}

bool rig_poison(struct rig_call *call)
{
    guarded_poison(&call->outputs);
    return job_ok(call->rig->job, guarded_upload(&call->outputs)) &&
           job_ok(call->rig->job, guarded_upload(&call->scratch));
}
