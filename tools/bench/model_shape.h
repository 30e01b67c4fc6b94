// What a Hugging Face config.json says of a decoder's layers.
#ifndef BENCH_MODEL_SHAPE_H
#define BENCH_MODEL_SHAPE_H

#include "mircuda/attention.h"
#include "mircuda/config.h"

enum { MOST_BLOCKS = 1024 };

struct model_shape {
    int blocks, hidden, vocabulary;
    double norm_epsilon;

    struct mircuda_attention_params attention; // without a dtype; its window is not every block's
    bool has_window[MOST_BLOCKS];
    bool attention_bias; // on q, k and v

    bool is_moe[MOST_BLOCKS];
    int moe_blocks;
    struct mircuda_block moe; // if there are any such blocks

    int dense_width; // if there are any others
    mircuda_activation dense_activation;
};

// `path` is the file, or a folder with a config.json. Returns the exit status, having printed the
// cause of a failure.
int model_shape_read(const char *path, struct model_shape *shape);

#endif
