// Every operation behind one interface: prepare it, draw a call, launch that on any memory, and
// hold the result against the reference. Nothing here asserts, so it serves any thread, and the
// mock driver as well as a GPU. jobs.h adds the reporting.
#ifndef TEST_OP_HARNESS_H
#define TEST_OP_HARNESS_H

#include "mircuda/mircuda.h"
#include "verify/attention.h"
#include "verify/head.h"
#include "verify/moe.h"

// The arrays that a call may have. The first are numbered as in a MoE run.
enum operand_id {
    OP_INPUT = MOE_INPUT,
    OP_RESIDUAL = MOE_RESIDUAL,
    OP_SCORES = MOE_SCORES,
    OP_GATE_SCORES = MOE_GATE_SCORES,
    OP_IDS = MOE_IDS,
    OP_WEIGHTS = MOE_WEIGHTS, // of the slots
    OP_OUTPUT = MOE_OUTPUT,
    OP_SCRATCH = MOE_SCRATCH,
    OP_SECOND_OUTPUT = MOE_ARRAYS,
    OP_NORM_WEIGHT,
    OP_CHOICE_BIAS,
    OP_SCALES,
    OP_ORIGINAL,  // unquantized weights
    OP_ATTENTION, // and the next: see attention_operand()
    OPERANDS = OP_ATTENTION + ATTENTION_OUTPUT
};
enum operand_id attention_operand(enum attention_array array);

// From READ to WRITTEN, an array has an equal share for each token. Attention's are the exception.
enum role { ABSENT, CONSTANT, READ, UPDATED, WRITTEN, SCRATCH };

struct operand {
    struct guarded *array;
    enum role role;
};

// The memory of one launch. Its arrays have the operands' strides.
struct binding {
    int64_t tokens;
    void *at[OPERANDS];
    size_t scratch_bytes;
    void *stream;
};

struct job;

struct op_kind {
    const char *name;
    mircuda_status (*open)(struct job *job);  // packs and prepares `job->asked`
    mircuda_status (*begin)(struct job *job); // adds or borrows the operands of `job->call`
    mircuda_status (*launch)(const struct job *job, const struct binding *to);
    struct trial_verdict (*judge)(struct job *job);
    size_t (*scratch_bytes)(const struct job *job, int64_t tokens); // optional
};

// The tokens of dequantize are row ids. Those of quantize are the source's rows, and it can only be
// launched with `max_tokens` of them. Those of attention are sequences.
extern const struct op_kind linear_op, dequantize_op, head_op, moe_op, experts_op, select_op,
    normalize_op, quantize_op, refine_op, attention_op;

struct op_case {
    const struct op_kind *kind;
    int64_t max_tokens;
    mircuda_dtype dtype;
    struct trial_case layer;         // normalize, quantize and refine take only its shape
    struct moe_case moe;             // select takes only its routing
    struct attention_case attention; // a test may change its call before it begins one
    int64_t top_k;                   // of a head
    double l2_limit;                 // of dequantize; 0 for none
    mircuda_dtype id_dtype;          // of dequantize; none takes the rows in order
    mircuda_experts_kind experts;
    float multiplier;  // of normalize
    bool round_scores; // of select

    // The call is never judged, only compared with its own repeats. So it has a stream to capture,
    // and gives the same bits when launched again. Each kind says what else that changes.
    bool bits_only;
};

// One operation under test, and its current call. Start from zeros and a device, and do not move it
// while it is open.
struct job {
    int index; // of the test's case
    bool portable;
    mircuda_device *device;
    const char *when; // optional; a failure's line says it

    // The operation, which op_spawn() may share. Each kind uses a few of these.
    struct op_case asked;
    void *stream;
    struct trial trial;
    struct moe_trial moe;
    struct head_trial head;
    struct attention_trial attention;
    struct mircuda_matrix original;
    mircuda_dequantize *dequantize;
    mircuda_experts *experts;
    mircuda_normalize *normalize;
    mircuda_fp8 *fp8;

    // What is never shared, from here on.
    void *own_stream;
    bool shares;
    struct job *child, *sibling;
    struct guarded kept[OPERANDS]; // by job_keep()

    // The call.
    struct trial_call call;
    struct moe_call moe_call;
    struct operand operands[OPERANDS];
    struct guarded arrays[OPERANDS], before; // the last is the UPDATED operand as it was uploaded
    struct mircuda_matrix input;
    struct trial_run run;
    struct moe_run moe_run;
    struct select_trial select;
    struct head_run head_run;
    struct attention_run attention_run;
};

// A new operation or call replaces the job's earlier one. Close the job after a failure too.
mircuda_status op_open(struct job *job, struct op_case asked);
void op_close(struct job *job);

// Draws the inputs, poisons the rest and uploads all. Without `routed`, the seed picks the spread.
mircuda_status op_begin(struct job *job, struct trial_call call, const struct moe_call *routed);
void op_end(struct job *job);

// Poisons and uploads again, after a change to the inputs' mirrors. Not for a call in place.
mircuda_status op_upload(struct job *job);

struct binding op_binding(const struct job *job); // the job's own arrays and stream
size_t op_scratch_bytes(const struct job *job, int64_t tokens);
mircuda_status op_launch(const struct job *job, const struct binding *to);
struct trial_verdict op_judge(struct job *job); // what is in its own arrays, canaries included
struct trial_label op_label(const struct job *job);

// Another job on the device, which ends when this one closes. If it `shares`, it has this one's
// operation and weights, and no call yet.
struct job *op_spawn(struct job *job, bool shares);

// An operand's mirror. A column may count on through dense rows.
static inline struct guarded *op_array(const struct job *job, enum operand_id id)
{
    return job->operands[id].array;
}
void *op_row(const struct job *job, enum operand_id id, int64_t row);
double op_load(const struct job *job, enum operand_id id, int64_t row, int64_t column);
void op_store(const struct job *job, enum operand_id id, int64_t row, int64_t column, double value);

static inline bool is_result(const struct operand *operand)
{
    return operand->role == UPDATED || operand->role == WRITTEN;
}

static inline size_t operand_bytes(const struct operand *operand)
{
    return operand->role ? operand->array->rows * guarded_row_bytes(operand->array) : 0;
}

// For the kinds. An array that one adds is uploaded after its begin() and downloaded before its
// judge(), and is absent if it has no columns. A kind that borrows no scratch is given some.
mircuda_status op_add(struct job *job, enum operand_id id, enum role role, mircuda_dtype dtype,
                      int64_t rows, int64_t columns);
void op_borrow(struct job *job, enum operand_id id, enum role role, struct guarded *array);

// Packs the case's layer, and prepares a linear layer over it unless the type is none.
mircuda_status op_pack(struct job *job, mircuda_dtype linear_dtype);

// Holds all of a mirror against `values`, and frees them. `adjust` is optional, and may change what
// is compared.
struct trial_verdict compare_array(const struct guarded *array, struct reference_value *values,
                                   double l2_limit,
                                   void (*adjust)(double *got, struct reference_value *value));

// A plain matrix with elements of unit scale.
struct mircuda_matrix random_plain(mircuda_dtype dtype, int64_t rows, int64_t columns,
                                   uint64_t seed);

#endif
