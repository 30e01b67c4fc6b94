// Builds the example "layer" outside the checkout in each way that a user might, and runs it: on
// the mock driver or, given an argument, on the GPU. meson.build sets the variables.
#include "examples/examples.h"
#include "support/gpu.h"

#define ROOT "\"$PWD/root\""
#define PKG_CONFIG                                                                                 \
    "PKG_CONFIG_SYSROOT_DIR=" ROOT " PKG_CONFIG_PATH=" ROOT                                        \
    "\"$LIBDIR/pkgconfig:$PKG_CONFIG_PATH\" pkg-config "
#define CMAKE_CONFIGURE "\"$CMAKE\" -G Ninja -S user -DCMAKE_PREFIX_PATH=" ROOT "\"$PREFIX\" "

static bool on_gpu;

static void copy_user_project(void)
{
    if (on_gpu)
        require_gpu();
    expect("cp -r \"$SOURCE/tests/install/user\" . && cp \"$SOURCE/tools/examples/layer.c\" user",
           0, "");
}

// Under another root than the configured one, which also shows that the tree can be moved.
static void install(void)
{
    copy_user_project();
    expect("meson install -C \"$BUILD\" --no-rebuild --destdir " ROOT, 0, "");
}

static void run_layer(const char *line)
{
    expect(line, 0, " ... ");
    if (on_gpu)
        check_printed_layer();
}

// The folder "out" holds a program for each kind of library.
static void run_both_programs(void)
{
    expect("ldd out/shared | grep -F \"libmircuda.so.0.2 => $PWD/\"", 0, "");
    run_layer("out/shared model");
    expect("ldd out/static >libraries && ! grep libmircuda libraries", 0, "");
    run_layer("out/static model");
}

static void the_command_finds_its_library(void **state)
{
    (void)state;
    install();
    expect("ldd " ROOT "\"$BINDIR/mircuda\" | grep -F \"=> $PWD/root/\"", 0, "libmircuda.so");
    expect(ROOT "\"$BINDIR/mircuda\" inspect model", 0, "awq");
    if (on_gpu)
        expect(ROOT "\"$BINDIR/mircuda\" check model", 0, "1 of 1 layers passed");
}

static void pkg_config_builds_the_example(void **state)
{
    (void)state;
    install();
    expect(PKG_CONFIG "--exact-version=\"$VERSION\" mircuda", 0, "");
    expect("mkdir out && $CC user/layer.c -o out/shared $(" PKG_CONFIG "--cflags --libs mircuda) "
           "-Wl,-rpath," ROOT "\"$LIBDIR\"",
           0, "");
    expect("$CC user/layer.c -o out/static -Wl,--as-needed -l:libmircuda.a "
           "$(" PKG_CONFIG "--static --cflags --libs mircuda)",
           0, "");
    run_both_programs();
}

static void cmake_builds_the_example(void **state)
{
    (void)state;
    const char *cmake = getenv("CMAKE");
    if (!cmake || !*cmake)
        skip();
    install();
    expect(CMAKE_CONFIGURE "-B out -DWANTED=\"$VERSION\" && ninja -C out >&2", 0, "");
    run_both_programs();
    expect(CMAKE_CONFIGURE "-B refused -DWANTED=\"$VERSION.1\"", 1, "not accepted");
}

static void a_subproject_builds_the_example(void **state)
{
    (void)state;
    copy_user_project();
    // The second build has to find the NVRTC that this one does.
    int32_t version;
    const char *nvrtc;
    assert_ok(mircuda_compiler_query(&version, &nvrtc));
    setenv("MIRCUDA_NVRTC", nvrtc, true);
    expect("mkdir user/subprojects && ln -s \"$SOURCE\" user/subprojects/mircuda && "
           "meson setup out user --buildtype=plain --force-fallback-for=mircuda >&2 && ninja -C "
           "out >&2",
           0, "");
    run_both_programs();
}

// Meson puts the build's own library on the path, where it would hide the installed one.
static int hide_built_library(void **state)
{
    (void)state;
    FILE *shell = popen(
        "printf %s \"$LD_LIBRARY_PATH\" | tr : '\\n' | grep -vxF \"$BUILD/lib\" | paste -sd:", "r");
    char path[8192] = "";
    if (!shell)
        return 1;
    if (fgets(path, sizeof path, shell))
        path[strcspn(path, "\n")] = '\0';
    return pclose(shell) || setenv("LD_LIBRARY_PATH", path, true);
}

int main(int argc, char **argv)
{
    (void)argv;
    on_gpu = argc > 1;
    const struct CMUnitTest tests[] = {
        model_test(the_command_finds_its_library),
        model_test(pkg_config_builds_the_example),
        model_test(cmake_builds_the_example),
        model_test(a_subproject_builds_the_example),
    };
    return cmocka_run_group_tests(tests, hide_built_library, NULL);
}
