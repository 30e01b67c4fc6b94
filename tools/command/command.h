// What the subcommands share. Each takes its own name as argv[0] and returns the exit status.
#ifndef COMMAND_H
#define COMMAND_H

#include "mircuda/mircuda.h"

enum { EXIT_OK = 0, EXIT_BAD_INPUT = 1, EXIT_USAGE = 2, EXIT_NO_GPU = 3 };

int command_apply(int argc, char **argv);
int command_cache(int argc, char **argv);
int command_check(int argc, char **argv);
int command_demo(int argc, char **argv);
int command_info(int argc, char **argv);
int command_inspect(int argc, char **argv);
int command_tune(int argc, char **argv);
int command_warm(int argc, char **argv);

#define COMMAND_PRINTF __attribute__((format(printf, 1, 2)))

// These print to standard error. They serve as the value of a return statement.
COMMAND_PRINTF void complain(const char *format, ...);
#define input_error(...) (complain(__VA_ARGS__), EXIT_BAD_INPUT)
#define usage_error(...) (complain(__VA_ARGS__), EXIT_USAGE)

// The exit status for a library call's result. After a failure it prints the library's message.
static inline int exit_status(mircuda_status status)
{
    if (!status)
        return EXIT_OK;
    complain("%s", mircuda_last_error());
    return status == MIRCUDA_ERROR_NO_DEVICE ? EXIT_NO_GPU : EXIT_BAD_INPUT;
}

// One line on a terminal, which the next replaces. Clear it before printing to standard output.
COMMAND_PRINTF void progress(const char *format, ...);
void progress_clear(void);

// "--name" is an option with a value or, if `is_switch`, without; any other name is positional.
// `*value` stays as it is unless the argument is given.
struct argument {
    const char *name;
    const char **value;
    bool required, is_switch;
};

// The list ends with a NULL name. Like the next two, it returns EXIT_OK or a usage error.
int parse_arguments(int argc, char **argv, const struct argument *arguments);

// A NULL `text` leaves the default in place.
int parse_dtype(const char *text, mircuda_dtype *dtype); // bf16, f16 or f32
int parse_count(const char *name, const char *text, int64_t most, int64_t *count); // from 1

double median(double *values, int count); // sorts them

// Opens a checkpoint that has quantized layers or MoE blocks. Unless `*dtype` is set, it becomes
// the type of the model's activations.
int open_model(const char *path, mircuda_checkpoint **checkpoint, mircuda_dtype *dtype);

// What `mircuda info` shows.
void print_machine(void);

// Compiles all that packing and running a layer of `options->layout` needs.
mircuda_status warm_layout(mircuda_device *device, const struct mircuda_linear_params *options);

#endif
