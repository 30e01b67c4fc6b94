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

// Writes model.safetensors, and `settings` as the quantization_config of config.json.
void write_checkpoint(const char *settings, const char *tensors);

mircuda_checkpoint *open_checkpoint(const char *path);
void assert_open_refused(const char *path, mircuda_status status, const char *words);

// A 4-bit layer `l` of 64 inputs and 16 outputs in groups of 32, and its settings.
#define AWQ_LAYER "l.qweight:I32:64,2 l.qzeros:I32:2,2 l.scales:F16:2,16"
#define AWQ "'quant_method':'awq','bits':4,'group_size':32"

#endif
