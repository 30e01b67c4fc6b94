// What takes a process of its own: the driver and NVRTC are opened once, and processes share a
// cache.
#include <fnmatch.h>

#include "runtime/numbers.h"
#include "support/folder.h"

// Shell commands, run in one fresh folder, and a pattern for all that they print.
// $PROBE is probe.c, $FAKE is mock/nvrtc.c, and $BUILTINS its companion.
struct scenario {
    const char *name, *commands, *output;
};

#define WITH_FAKE "export MIRCUDA_NVRTC=\"$FAKE\"; "
#define RUN "\"$PROBE\" "
// The loader stops at a damaged library, so this hides a real driver too.
#define WITHOUT_DRIVER ": >libcuda.so.1; export LD_LIBRARY_PATH=\"$PWD:$LD_LIBRARY_PATH\"; "

static const struct scenario scenarios[] = {
    {"no_driver", WITHOUT_DRIVER RUN "0 0",
     "status 5: no NVIDIA driver (*): install NVIDIA's driver, release 525 or later*"},
    {"no_driver_still_compiles", WITHOUT_DRIVER RUN "90 1", "1 compiled, 0 disk errors, NVRTC *"},
    {"stub_driver", "MOCK_CUDA_VERSION=0 " RUN "0 0", "status 5: *is a stub*install NVIDIA's*"},
    {"old_driver", "MOCK_CUDA_VERSION=11080 " RUN "0 0",
     "status 5: *CUDA 11.8 and mircuda needs 12.0: install NVIDIA's driver*"},
    {"oldest_driver", "MOCK_CUDA_VERSION=12000 " RUN "0 0", "0 compiled*"},
    {"no_gpu", "MOCK_CUDA_GPUS=0 " RUN "0 0", "status 5: *sees no GPU: check nvidia-smi*"},
    {"old_gpu", "MOCK_CUDA_ARCH=75 " RUN "0 0",
     "status 5: GPU 0 (Mock GPU 0) has compute capability 7.5, and mircuda needs 8.0*"},
    {"gpu_newer_than_nvrtc", RUN "990 1", "status 7: *sm_990*a GPU newer than NVRTC*"},

    {"no_nvrtc", "MIRCUDA_NVRTC=. " RUN "0 1",
     "status 6: no usable NVRTC (MIRCUDA_NVRTC=. holds none)*pip install nvidia-cuda-nvrtc`*"},
    {"another_library_as_nvrtc", "MIRCUDA_NVRTC=libcuda.so.1 " RUN "0 1",
     "status 6: *libcuda.so.1 is not NVRTC*"},
    {"old_nvrtc", WITH_FAKE "MOCK_NVRTC_VERSION=12000 " RUN "0 1",
     "status 6: *is NVRTC 12.0, and mircuda needs 12.1*pip install*"},
    {"nvrtc_of_a_newer_major", WITH_FAKE "MOCK_CUDA_VERSION=12080 " RUN "0 1",
     "status 6: *NVRTC 13.0, and the driver supports CUDA 12.8*install nvidia-cuda-nvrtc-cu12`*"},
    {"nvrtc_of_a_newer_minor",
     WITH_FAKE "MOCK_CUDA_VERSION=12080 MOCK_NVRTC_VERSION=12090 " RUN "90 1",
     "1 compiled, 0 disk errors, NVRTC 12090 at *mock_nvrtc*"},
    {"nvrtc_in_a_chosen_folder", "cp \"$FAKE\" libnvrtc.so.12; MIRCUDA_NVRTC=. " RUN "90 1",
     "1 compiled, 0 disk errors, NVRTC 13000 at ./libnvrtc.so.12"},
    {"builtins_beside_nvrtc_are_found_off_the_loaders_path",
     "mkdir far; cp \"$FAKE\" far/libnvrtc.so.12; export MIRCUDA_NVRTC=far "
     "MOCK_NVRTC_VERSION=12990 "
     "MOCK_NVRTC_BUILTINS=libnvrtc-builtins.so.12.99; " RUN "90 1; "
     "cp \"$BUILTINS\" far/$MOCK_NVRTC_BUILTINS; " RUN "90 1",
     "status 7: *1 compiled, 0 disk errors*"},
    {"the_oldest_nvrtc_leaves_the_stack_limit_alone",
     WITH_FAKE "MOCK_NVRTC_VERSION=12010 MOCK_NVRTC_OPTIONS=1 " RUN "90 1",
     "*--modify-stack-limit=false *1 compiled*"},

    {"warm_cache_without_nvrtc", RUN "90 2; MIRCUDA_NVRTC=. " RUN "0 2",
     "2 compiled*0 compiled, 0 disk errors"},
    {"another_compiler_misses",
     WITH_FAKE RUN "90 1; export MOCK_NVRTC_VERSION=12090; " RUN "90 1; " RUN "90 1",
     "1 compiled, 0 disk errors*1 compiled, 0 disk errors*0 compiled, 0 disk errors*"},
    {"a_moved_install_hits",
     WITH_FAKE RUN
     "90 1; mkdir moved; cp -r cache \"$FAKE\" \"$PROBE\" "
     "\"$(ldd \"$PROBE\" | sed -nE 's/.*libmircuda.* => (.*) [(].*/\\1/p')\" moved; cd moved; "
     "LD_LIBRARY_PATH=\"$PWD:$LD_LIBRARY_PATH\" MIRCUDA_NVRTC=\"./${FAKE##*/}\" ./probe 90 1",
     "1 compiled*0 compiled, 0 disk errors, NVRTC 13000 at ./*"},
    {"different_kernels_compile_at_once", WITH_FAKE "MOCK_NVRTC_MEETING=4 " RUN "90 4",
     "4 compiled, 0 disk errors*"},
    {"a_killed_compile_blocks_nobody",
     WITH_FAKE "MOCK_NVRTC_SIGNAL=9 " RUN "90 1; printf '<%d>' $?; " RUN "90 1",
     "*<137>1 compiled, 0 disk errors*"},
    {"a_stopped_compile_blocks_nobody",
     WITH_FAKE
     "MOCK_NVRTC_SIGNAL=19 " RUN "90 1 & "
     "timeout 30 sh -c \"until grep -q '^State:.T' /proc/$!/status; do sleep 0.01; done\" && "
     "timeout 30 " RUN "90 1; kill -KILL $!",
     "1 compiled, 0 disk errors*"},
    // The limit admits the entry's header, and the next write brings SIGXFSZ.
    {"a_killed_writer_publishes_nothing",
     WITH_FAKE "prlimit --core=0 --fsize=48 " RUN
               "90 1; echo \"<$(kill -l $?) $(cat cache/* | wc -c)>\"; " RUN "90 1; " RUN "90 1",
     "*<XFSZ 48>\n1 compiled, 0 disk errors*0 compiled, 0 disk errors*"},
    {"each_call_of_nvrtc_fails_in_turn",
     WITH_FAKE "for i in $(seq 7); do MOCK_NVRTC_FAIL=$i " RUN
               "90 1 | grep -oE '^(status .|1 compiled)'; done",
     "status 7\nstatus 7\nstatus 7\nstatus 7\nstatus 7\nstatus 7\n1 compiled\n"},
    {"processes_race_to_replace_a_damaged_entry",
     RUN "0 1; truncate -s 100 cache/*; for i in $(seq 8); do " RUN "0 1 >out$i & done; wait; "
         "echo \"<$(grep -l ' compiled, ' out* | wc -l) $(ls cache | wc -l)>\"; " RUN "0 1",
     "*<8 1>\n0 compiled, 0 disk errors*"},
    {"processes_race_on_a_cold_cache",
     "for i in $(seq 16); do " RUN "0 1 >out$i & done; wait; "
     "grep -l ' 0 disk errors' out* | wc -l; ls cache | wc -l; " RUN "0 1",
     "16\n1\n0 compiled, 0 disk errors*"},
};

static void play(void **state)
{
    const struct scenario *scenario = *state;
    char command[1024], output[8192];
    snprintf(command, sizeof command, "exec 2>&1; %s", scenario->commands);
    FILE *shell = popen(command, "r");
    if (!shell)
        stop_test("cannot start a shell");
    output[fread(output, 1, sizeof output - 1, shell)] = '\0';
    pclose(shell);
    // The patterns are loose enough to match a sanitizer's report too.
    if (fnmatch(scenario->output, output, 0) || strstr(output, "Sanitizer") ||
        strstr(output, "runtime error"))
        stop_test("expected \"%s\", got \"%s\"", scenario->output, output);
}

int main(void)
{
    struct CMUnitTest tests[COUNT_OF(scenarios)];
    for (size_t i = 0; i < COUNT_OF(scenarios); i++)
        tests[i] = (struct CMUnitTest){scenarios[i].name, play, enter_folder, leave_folder,
                                       (void *)&scenarios[i]};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
