// The reference's attention, a head at a time. It only reads the caches, and of them only the
// positions before the new tokens. As everywhere in the reference, pointers are to host memory.
#ifndef REFERENCE_ATTENTION_H
#define REFERENCE_ATTENTION_H

#include "mircuda/attention.h"
#include "reference/reference.h"

enum { REFERENCE_LARGEST_HEAD = 256 };

struct reference_attention {
    const struct mircuda_attention_params *params;
    const struct mircuda_attention_call *call;
};

// Where a row of the call belongs. The sequence is -1 for padding, and in an empty sequence.
struct reference_place {
    int32_t sequence, position;
    int32_t earlier; // the positions before the sequence's new tokens
};
struct reference_place reference_token_place(const struct reference_attention *attention,
                                             int64_t token);

// The element of either cache at which that head starts, or -1 if its page does not exist.
int64_t reference_cache_index(const struct reference_attention *attention, int32_t sequence,
                              int32_t position, int32_t kv_head);

// The head_size values that a token in a sequence appends. A key is rounded, as it is by
// definition, and allows an error only where f32 could round it the other way.
void reference_new_key(const struct reference_attention *attention, int64_t token, int32_t kv_head,
                       struct reference_value *key);
void reference_new_value(const struct reference_attention *attention, int64_t token,
                         int32_t kv_head, struct reference_value *value);

// The head_size values of a head's output. Earlier positions whose page does not exist are left
// out.
void reference_attend(const struct reference_attention *attention, int64_t token, int32_t head,
                      struct reference_value *output);

// The largest relative L2 error: the weights are rounded, and then the output.
double reference_attention_l2_limit(const struct mircuda_attention_params *params);

#endif
