// The public headers and the shared library, as a user's build sees them.
// $INCLUDE is the folder of the headers, $LIBRARY the library, and $CC, $CXX and $NM the tools.
#include <glob.h>
#include <stdio.h>
#include <stdlib.h>

#include "support/testing.h"

#define STRICT                                                                                     \
    " -Wall -Wextra -Wno-missing-field-initializers -Werror -fsyntax-only -I\"$INCLUDE\" -"
#define C11 "$CC -x c -std=c11 -pedantic" STRICT
#define CXX17 "$CXX -x c++ -std=c++17 -pedantic" STRICT

// A new field comes out of `reserved`. Any other size here needs a new soname.
#define FIXED_SIZE(name, bytes) _Static_assert(sizeof(struct mircuda_##name) == (bytes), #name)
FIXED_SIZE(tensor, 128);
FIXED_SIZE(matrix, 1536);
FIXED_SIZE(expert, 5120);
FIXED_SIZE(routing, 128);
FIXED_SIZE(head_weights, 64);
FIXED_SIZE(jit_counters, 128);
FIXED_SIZE(cache_info, 4224);
FIXED_SIZE(source, 16); // what these two lack would go into mircuda_kernel_params
FIXED_SIZE(export, 32);

// Feeds `text` to a shell command, and returns whether that succeeded.
static bool accepts(const char *command, const char *text)
{
    FILE *input = popen(command, "w");
    if (!input)
        stop_test("cannot start %s", command);
    fputs(text, input);
    return pclose(input) == 0;
}

static void each_header_compiles_alone(void **state)
{
    char text[4096];
    snprintf(text, sizeof text, "%s/mircuda/*.h", getenv("INCLUDE"));
    glob_t headers;
    assert_int_equal(glob(text, 0, NULL, &headers), 0);
    for (size_t i = 0; i < headers.gl_pathc; i++) {
        const char *path = headers.gl_pathv[i];
        snprintf(text, sizeof text, "#include \"%s\"\n#include \"%s\"\n", path, path);
        if (!accepts(*state, text))
            stop_test("%s does not compile alone", path);
    }
    globfree(&headers);
}

#define LAUNCH_WITH(args)                                                                          \
    "#include <mircuda/jit.h>\n"                                                                   \
    "MIRCUDA_EXPORT(fill, float *values; int count;)\n"                                            \
    "MIRCUDA_EXPORT(copy, float *values; int count;)\n"                                            \
    "int run(struct fill_kernel kernel, struct " args " args)\n"                                   \
    "{ return fill_launch(kernel, 0, args); }\n"

static void a_launch_takes_only_its_own_arguments(void **state)
{
    char quietly[256];
    snprintf(quietly, sizeof quietly, "%s 2>/dev/null", (const char *)*state);
    assert_true(accepts(*state, LAUNCH_WITH("fill_args")));
    assert_false(accepts(quietly, LAUNCH_WITH("copy_args")));
}

// Each lists all the fields of 0.1.0 in their order. The changelog names the one warning.
static void positional_initializers_keep_their_meaning(void **state)
{
    assert_true(accepts(
        *state,
        "#include <mircuda/mircuda.h>\n"
        "#pragma GCC diagnostic ignored \"-Wmissing-braces\"\n"
        "int64_t use(const mircuda_weights *packed, float *norms) {\n"
        "struct mircuda_tensor t = {norms, 4, \"t\", MIRCUDA_F32, 2, {1, 1}, true};\n"
        "struct mircuda_matrix m = {sizeof m, 8, 0, 1, 1, -1, 0, t, t, t, t, t, t, 0, 1, 1, 0};\n"
        "struct mircuda_expert e = {m, m, m};\n"
        "struct mircuda_routing r = {sizeof r, 8, 2, 0, 0, 0, 1, 1, 0, 0, true, false};\n"
        "struct mircuda_block b = {sizeof b, r, 1, 0, 0, false, m, t, t, t, e, m};\n"
        "struct mircuda_head_call c = {sizeof c, {packed, norms, norms}, 1, norms};\n"
        "return b.router.inputs + c.tokens; }\n"));
}

static void the_library_exports_only_its_own_names(void **state)
{
    (void)state;
    FILE *symbols = popen("$NM --dynamic --defined-only --portability \"$LIBRARY\"", "r");
    if (!symbols)
        stop_test("cannot start nm");
    int count = 0;
    for (char line[512]; fgets(line, sizeof line, symbols); count++)
        if (strncmp(line, "mircuda_", strlen("mircuda_")) != 0)
            stop_test("the library exports %s", line);
    assert_int_equal(pclose(symbols), 0);
    assert_true(count > 0);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        {"each_header_compiles_alone_as_c11", each_header_compiles_alone, .initial_state = C11},
        {"each_header_compiles_alone_as_cxx17", each_header_compiles_alone, .initial_state = CXX17},
        {"a_launch_is_typed_in_c11", a_launch_takes_only_its_own_arguments, .initial_state = C11},
        {"a_launch_is_typed_in_cxx17", a_launch_takes_only_its_own_arguments,
         .initial_state = CXX17},
        {"old_initializers_in_c11", positional_initializers_keep_their_meaning,
         .initial_state = C11},
        {"old_initializers_in_cxx17", positional_initializers_keep_their_meaning,
         .initial_state = CXX17},
        cmocka_unit_test(the_library_exports_only_its_own_names),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
