// Tiny checkpoints, written into a temporary folder that is the working directory of one test.
#ifndef MC_TEST_FIXTURE_H
#define MC_TEST_FIXTURE_H

#include "support/folder.h"

FILE *create_file(const char *path);

// Throughout, ' stands for " so that JSON reads well in C strings.
void write_text(const char *path, const char *text);

// A safetensors file with this header and `data_bytes` of zeros.
void write_header(const char *path, const char *header, size_t data_bytes);

// `tensors` is a list such as "l.scales:F16:2,8 l.g_idx:I32:4=0,1": name, type, shape and, in hex,
// the 32-bit words that are repeated to fill it. The data starts at an odd offset.
void write_tensors(const char *path, const char *tensors);

// `keys` is a list such as "a.b:4=7 c:8=text d:6=[0.5,1]": name, GGUF's number of the type, and the
// value or values. `tensors` is one such as "l.weight:2:16,64": name, type, and shape with the
// contiguous dimension last. Each byte of a tensor is its place in the list, from 1.
void write_gguf(const char *path, const char *keys, const char *tensors);

// Writes model.safetensors, and `settings` as the quantization_config of config.json.
void write_checkpoint(const char *settings, const char *tensors);

mircuda_checkpoint *open_checkpoint(const char *path);
void assert_open_refused(const char *path, mircuda_status status, const char *words);

// For a block that picks 2 of 8 experts. `expected` is what differs from plain softmax routing.
void assert_block_is(const struct mircuda_block *b, const char *expected);

// A 4-bit layer `l` of 64 inputs and 16 outputs in groups of 32, and its settings.
#define AWQ_LAYER "l.qweight:I32:64,2 l.qzeros:I32:2,2 l.scales:F16:2,16"
#define AWQ "'quant_method':'awq','bits':4,'group_size':32"

// The same for bitsandbytes, but for its codes. The state is the text
// {"shape":[16,64],"blocksize":64}.
#define BNB "'quant_method':'bitsandbytes','load_in_4bit':true"
#define BNB_STATE                                                                                  \
    " l.weight.quant_state.bitsandbytes__nf4:U8:32=6873227b,22657061,36315b3a,5d34362c,6c62222c,"  \
    "736b636f,22657a69,7d34363a"
#define BNB_TABLES                                                                                 \
    " l.weight.absmax:F32:16 "                                                                     \
    "l.weight.quant_map:F32:16=bf800000,bf3239b1,bf066b30,beca32a0,be91a24d,be3d353f,bdba7871,0,"  \
    "3da2faff,3e24cae3,3e7c04dd,3ead033a,3ee1a4b8,3f1007ab,3f3913b3,3f800000"

#endif
