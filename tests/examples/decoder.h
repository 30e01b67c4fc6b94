// A small random decoder in the folder "decoder", and its logits by the reference.
#ifndef TEST_DECODER_H
#define TEST_DECODER_H

#include <stdbool.h>
#include <stdint.h>

enum { DECODER_VOCABULARY = 320, DECODER_POSITIONS = 40 };

// Llama has an output head of its own and Llama 3's rope scaling. Qwen has the norm of q and k,
// experts in its second block, and a quantized embedding that is also its head.
enum decoder { LLAMA, QWEN3_MOE };

// `settings` go at the end of config.json, where they override earlier ones: ", \"key\": 1".
void write_decoder(enum decoder decoder, const char *settings);

// The logits that follow each of the ids.
void decoder_logits(enum decoder decoder, const int32_t ids[DECODER_POSITIONS],
                    double logits[DECODER_POSITIONS][DECODER_VOCABULARY]);

#endif
