// Runs an output head on the GPU, between canaries, and holds it against the reference.
#ifndef VERIFY_HEAD_H
#define VERIFY_HEAD_H

#include "mircuda/head.h"
#include "reference/fp8.h"
#include "verify/trial.h"

// Uploads `count` rows of a plain matrix: those listed or, if `rows` is NULL, the first.
mircuda_status upload_plain(struct guarded *to, mircuda_device *device, void *stream,
                            const struct mircuda_matrix *from, const int32_t *rows, int64_t count,
                            struct placement placement);

// Dense rows for a kernel to write.
mircuda_status upload_poison(struct guarded *to, mircuda_device *device, void *stream,
                             mircuda_dtype dtype, int64_t rows, int64_t columns);

// All of it is borrowed.
struct head_case {
    const struct trial *layer;             // the packed weights of one matrix, and their stream
    const struct mircuda_matrix *original; // plain
    const int32_t *rows;                   // optional: for each packed row, its row of `original`
    struct mircuda_head_params options;    // without struct_size, dtype and layout
};

struct head_trial {
    struct head_case asked; // with its options complete
    mircuda_head *head;
    struct mircuda_head_weights weights;
    struct guarded original, error_norms;
};

// Prepares and measures. Close the trial after a failure too.
mircuda_status head_open(struct head_trial *trial, const struct head_case *asked);
void head_close(struct head_trial *trial);

// Begin, run `run->call`, judge, end. End the run after a failure too.
struct head_run {
    struct mircuda_head_call call;
    const struct mircuda_matrix *tokens; // plain; borrowed
    struct guarded input, ids, logits, recomputed, scratch;
};
mircuda_status head_begin(const struct head_trial *trial, const struct mircuda_matrix *tokens,
                          int64_t count, struct placement placement, struct head_run *run);
mircuda_status head_download(struct head_run *run);
void head_end(struct head_run *run);

double head_mean_recomputed(const struct head_run *run, int64_t tokens); // once downloaded

// Downloads. Each logit must be within its bound, the order strict, no row left out that is
// certainly better than the last, and all canaries intact.
struct trial_verdict head_judge(const struct head_trial *trial, struct head_run *run);

#endif
