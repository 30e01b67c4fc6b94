// A stand-in for NVRTC, for what the real one cannot be made to do. Its output loads nowhere.
//   MOCK_NVRTC_VERSION  1000 * major + 10 * minor
//   MOCK_NVRTC_MEETING  a compile succeeds only once this many have begun
//   MOCK_NVRTC_SIGNAL   the process gets this signal in mid-compile
//   MOCK_NVRTC_BUILTINS a compile opens this library by its bare name
//   MOCK_NVRTC_OPTIONS  a compile prints its options
//   MOCK_NVRTC_FAIL     the n-th call that makes, compiles or reads a program fails
#include <dlfcn.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "settings.h"

static const char output[] = "mock output";

static int outcome(void)
{
    static atomic_int calls;
    return ++calls == setting("MOCK_NVRTC_FAIL", 0);
}

int nvrtcVersion(int *major, int *minor)
{
    const int version = setting("MOCK_NVRTC_VERSION", 13000);
    *major = version / 1000;
    *minor = version % 1000 / 10;
    return 0;
}

int nvrtcCompileProgram(void *program, int option_count, const char *const *options)
{
    (void)program;
    static atomic_int begun;
    raise(setting("MOCK_NVRTC_SIGNAL", 0));
    const char *builtins = getenv("MOCK_NVRTC_BUILTINS");
    if (builtins && !dlopen(builtins, RTLD_NOW))
        return 1;
    for (int i = 0; i < option_count && setting("MOCK_NVRTC_OPTIONS", 0); i++)
        printf("%s ", options[i]);
    const int expected = setting("MOCK_NVRTC_MEETING", 1);
    begun++;
    for (int waited_ms = 0; begun < expected && waited_ms < 10000; waited_ms++)
        usleep(1000);
    return begun < expected || outcome();
}

static int get_size(void *program, size_t *size)
{
    (void)program;
    *size = sizeof output;
    return outcome();
}

static int get_text(void *program, char *text)
{
    (void)program;
    memcpy(text, output, sizeof output);
    return outcome();
}

int nvrtcCreateProgram(void **program)
{
    *program = NULL;
    return outcome();
}

int nvrtcDestroyProgram(void **program)
{
    *program = NULL;
    return 0;
}

#define ALIAS(name, function) extern __typeof__(function)(name) __attribute__((alias(#function)))
ALIAS(nvrtcGetProgramLogSize, get_size);
ALIAS(nvrtcGetProgramLog, get_text);
ALIAS(nvrtcGetCUBINSize, get_size);
ALIAS(nvrtcGetCUBIN, get_text);
