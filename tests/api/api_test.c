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
        cmocka_unit_test(the_library_exports_only_its_own_names),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
