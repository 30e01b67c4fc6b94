// The arguments of attention.cu, for C and NVRTC alike.
#ifndef BENCH_ATTENTION_ARGS_H
#define BENCH_ATTENTION_ARGS_H

enum { ATTENTION_THREADS = 128 };

struct attention_args {
    const void *qkv; // [tokens][heads + 2 * kv_heads][head_width]
    void *output;    // [tokens][heads][head_width]
    int tokens, heads, kv_heads, head_width;
    int element_bytes; // 2 or 4
    int triggers;      // lets the next kernel start early
};

#endif
