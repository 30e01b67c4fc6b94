#include "jit/spec.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

void mc_append(char *text, size_t room, const char *format, ...)
{
    const size_t used = strlen(text);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text + used, room - used, format, arguments);
    va_end(arguments);
}

static void define(struct mc_spec *spec, const char *type, const char *name, int value)
{
    MC_APPEND(spec->text, "    static constexpr %s %s = %d;\n", type, name, value);
    if (value)
        MC_APPEND(spec->name, " %s=%d", name, value);
}

struct mircuda_kernel_params *mc_spec(struct mc_spec *spec, const char *file,
                                      struct mc_config config, const char *preamble)
{
    // NVRTC refuses to include a header that has the program's own name, hence the suffix.
    snprintf(spec->name, sizeof spec->name, "%s for", file);
    snprintf(spec->text, sizeof spec->text, "struct Config {\n");
#define DEFINE(type, name) define(spec, #type, #name, config.name);
    MC_EACH_CONSTANT(DEFINE)
    MC_APPEND(spec->text, "};\n%s\n#include \"%s\"\n", preamble ? preamble : "", file);
    spec->params = *mircuda_kernel_params(.source = {spec->name, spec->text}, .headers = mc_sources,
                                          .header_count = mc_source_count);
    return &spec->params;
}
