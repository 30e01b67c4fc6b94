#include <errno.h>
#include <stdio.h>
#include <string.h>

#include "bench/bench.h"
#include "command/command.h"

static const struct command {
    const char *name;
    int (*run)(int argc, char **argv);
    const char *arguments, *summary;
} commands[] = {
    {"demo", command_demo, " [--keep DIR]",
     "Make a small AWQ checkpoint, then check and time its layer."},
    {"info", command_info, "", "Show the driver, NVRTC, GPUs and cache, or what is missing."},
    {"inspect", command_inspect, " DIR",
     "List and check a checkpoint's quantized layers and MoE blocks."},
    {"apply", command_apply, " DIR LAYER --input FILE --output FILE [--reference]",
     "Run a layer on the tensor \"input\" of a safetensors file, on the GPU or in f64 on the CPU."},
    {"check", command_check, " [DIR] [--dtype bf16|f16|f32]",
     "Compare the GPU with the reference, on built-in cases or every layer of a checkpoint."},
    {"bench", command_bench,
     " linear|fp8 --shape KxN --tokens 1,16 [--bits 4] [--group 128] [--dtype bf16] [--csv]\n"
     "        [--format NAME] [--act-order] [--gated] [--norm] [--residual] [--invariant]\n"
     "        [--activations 16|fp8|int8]\n"
     "  bench head --shape KxN --tokens 1 [--bits 8] [--share 0.002] [--top-k 1] [--csv]\n"
     "        [--format NAME]\n"
     "  bench moe|router --shape HIDDENxINTERMEDIATExEXPERTSxTOPK --tokens 1,16 [--bits 4] "
     "[--csv]\n"
     "        [--group 128] [--dtype bf16] [--format NAME] [--act-order] [--with-router] "
     "[--skewed]\n"
     "        [--norm] [--activations 16|fp8|int8]\n"
     "  bench attention --shape HEADSxKV_HEADSxHEAD_SIZE --tokens 1,16 [--context 1024] [--csv]\n"
     "        [--capacity N] [--ragged] [--new-tokens 1] [--window N] [--norm] [--dtype bf16]\n"
     "  bench model CONFIG [--tokens 1] [--context 1024] [--capacity N] [--prefetch on|off] "
     "[--csv]\n"
     "        [--bits 4] [--group 128] [--dtype bf16] [--format NAME] [--head-bits 6] "
     "[--blocks-only]",
     "Check and time a layer of any shape, or a model's whole decode step."},
    {"warm", command_warm, " DIR [--arch sm_90a] [--dtype bf16|f16|f32] [--max-tokens 8192]",
     "Compile a checkpoint's kernels into the cache. Needs no GPU."},
    {"tune", command_tune,
     " DIR [--tokens 1,16] [--dtype bf16|f16|f32] [--activations 16|fp8|int8] [--invariant]\n"
     "        [--layers] | --undo",
     "Optional: time the likely plans of a checkpoint's layers, and keep the winners in the "
     "cache."},
    {"cache", command_cache, " info|clear", "Show or empty the kernel cache."},
};
enum { COMMAND_COUNT = sizeof commands / sizeof *commands };

static void print_help(FILE *out)
{
    fputs("mircuda runs the quantized layers of language models on NVIDIA GPUs.\n\n"
          "usage: mircuda COMMAND [ARGUMENTS] | --help | --version\n\n",
          out);
    for (int i = 0; i < COMMAND_COUNT; i++)
        fprintf(out, "  %s%s\n      %s\n", commands[i].name, commands[i].arguments,
                commands[i].summary);
    fputs("\nDIR is a checkpoint's folder, or a GGUF file.\n"
          "Exit status: 0 success, 1 bad input or a failed check, 2 bad usage, 3 no usable GPU.\n",
          out);
}

static bool asks_for_help(const char *argument)
{
    return !strcmp(argument, "--help") || !strcmp(argument, "-h");
}

static int run(const struct command *command, int argc, char **argv)
{
    for (int i = 1; i < argc; i++)
        if (asks_for_help(argv[i])) {
            printf("usage: mircuda %s%s\n%s\n", command->name, command->arguments,
                   command->summary);
            return EXIT_OK;
        }
    const int status = command->run(argc, argv);
    if (status == EXIT_USAGE)
        fprintf(stderr, "usage: mircuda %s%s\n", command->name, command->arguments);
    return status;
}

static int dispatch(int argc, char **argv)
{
    if (argc > 1 && asks_for_help(argv[1])) {
        print_help(stdout);
        return EXIT_OK;
    }
    if (argc > 1 && !strcmp(argv[1], "--version")) {
        printf("mircuda %s\n", mircuda_version());
        return EXIT_OK;
    }
    for (int i = 0; argc > 1 && i < COMMAND_COUNT; i++)
        if (!strcmp(argv[1], commands[i].name))
            return run(&commands[i], argc - 1, argv + 1);
    if (argc > 1)
        complain("unknown command \"%s\"", argv[1]);
    print_help(stderr);
    return EXIT_USAGE;
}

static void print_warning(void *user, mircuda_log_level level, const char *message)
{
    (void)user;
    if (level == MIRCUDA_LOG_WARNING)
        complain("warning: %s", message);
}

int main(int argc, char **argv)
{
    mircuda_set_log(print_warning, NULL);
    const int status = dispatch(argc, argv);
    if ((fflush(stdout) || ferror(stdout)) && !status)
        return input_error("cannot write to standard output: %s", strerror(errno));
    return status;
}
