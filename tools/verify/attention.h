// What trial.h does for a linear layer, for attention.
#ifndef VERIFY_ATTENTION_H
#define VERIFY_ATTENTION_H

#include "reference/attention.h"
#include "verify/trial.h"

struct attention_trial {
    mircuda_device *device;
    void *stream;
    struct mircuda_attention_params params; // its counts and types have their defaults filled in
    mircuda_attention *attention;
    bool own_stream;
};

// `params` needs no struct_size, and a NULL `stream` makes one. Close the trial after a failure
// too.
mircuda_status attention_open(struct attention_trial *trial, mircuda_device *device, void *stream,
                              struct mircuda_attention_params params);
void attention_close(struct attention_trial *trial);

enum attention_lengths {
    LENGTHS_EQUAL,
    LENGTHS_FALLING, // sequence s has context / (s + 1) positions: one is long, and most are short
    LENGTHS_RANDOM,  // one has the whole context, and some are empty
};

// The axes of the one array that holds keys and values.
enum cache_layout {
    CACHE_BY_POSITION, // [page][key or value][position][head]
    CACHE_BY_HEAD,     // [key or value][page][head][position]
    CACHE_INTERLEAVED, // [page][head][position][key or value]
    CACHE_LAYOUTS
};

// One call on random input. Its pages are in random order, and all of the cache is NaN except for
// the positions that come before the new tokens.
struct attention_call {
    int32_t sequences;
    int32_t context;    // the length of the longest
    int32_t new_tokens; // of each; 0 means 1
    enum attention_lengths lengths;
    int32_t page_size; // 0 for no table
    int32_t capacity;  // the positions that a sequence has room for; at least the context
    enum cache_layout layout;
    mircuda_dtype angle_id_dtype; // none takes each token's position
    uint64_t seed;

    // Optional, with a table and lengths that are not random: later sequences share the pages of
    // these first few in turn, up to the one that they append to.
    int32_t distinct;

    bool ragged; // with token_starts: each has up to `new_tokens`, and padding lies around them
    bool padded; // the rows of each array have another stride
};

enum attention_array {
    ATTENTION_QUERY,
    ATTENTION_KEY,
    ATTENTION_VALUE,
    ATTENTION_ANGLES,
    ATTENTION_ANGLE_IDS,
    ATTENTION_NORM_WEIGHTS, // the query's row, then the key's
    ATTENTION_SINKS,
    ATTENTION_LENGTHS,
    ATTENTION_STARTS,
    ATTENTION_TABLE,
    ATTENTION_CACHE,
    ATTENTION_OUTPUT,
    ATTENTION_SCRATCH,
    ATTENTION_ARRAYS
};

struct attention_run {
    struct mircuda_attention_call call;
    struct attention_call asked;             // with the defaults filled in
    struct guarded arrays[ATTENTION_ARRAYS]; // all zeros where the call has none
    struct guarded cache_before;             // as it was last uploaded
};

// Every head of the output is compared or, in a large call, an even sample of them, and the others
// must be finite. The cache must have the appended rows, and otherwise the bits that it had.
struct trial_verdict attention_check(const struct attention_trial *trial,
                                     const struct attention_call *call);

// Its steps: begin, launch, judge, end. End the run after a failure too.
mircuda_status attention_begin(const struct attention_trial *trial,
                               const struct attention_call *call, struct attention_run *run);
struct trial_verdict attention_judge(const struct attention_trial *trial,
                                     struct attention_run *run);
void attention_end(struct attention_run *run);

// For another launch on the same memory. The first draws new mirrors from `run->asked`, in which
// the seed may have changed and the context fallen. The second poisons the output and the scratch,
// and uploads every mirror.
void attention_draw(struct attention_run *run);
mircuda_status attention_upload(struct attention_run *run);

// The run's call, on other memory that is laid out like its arrays.
struct mircuda_attention_call attention_bind(const struct attention_run *run,
                                             void *const at[ATTENTION_ARRAYS]);

// The run's call for the reference: on its mirrors, and the cache as it was uploaded.
struct mircuda_attention_call attention_host_call(const struct attention_run *run);

// A row of the mirror of the lengths, the token starts or the table.
static inline int32_t *attention_integers(const struct attention_run *run,
                                          enum attention_array array, int64_t row)
{
    return guarded_row(&run->arrays[array], row);
}

// `call` may be NULL.
struct trial_label attention_label(const struct mircuda_attention_params *params,
                                   const struct attention_call *call);

// Attention in the manner of each model family, with a call that lacks its number of sequences.
struct attention_case {
    struct mircuda_attention_params params;
    struct attention_call call;
};
extern const int attention_catalog_count;
struct attention_case attention_catalog(int index);

#endif
