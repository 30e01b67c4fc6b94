#include "jit/spec.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

void mc_spec_begin(struct mc_spec *spec, const char *file)
{
    spec->text[0] = '\0';
    snprintf(spec->name, sizeof spec->name, "%s", file);
    spec->params = *mircuda_kernel_params(.source = {spec->name, spec->text}, .headers = mc_sources,
                                          .header_count = mc_source_count);
}

void mc_spec_append(struct mc_spec *spec, const char *format, ...)
{
    const size_t used = strlen(spec->text);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(spec->text + used, sizeof spec->text - used, format, arguments);
    va_end(arguments);
}

void mc_spec_define(struct mc_spec *spec, const char *macro, int64_t value)
{
    mc_spec_append(spec, "#define SPEC_%s %" PRId64 "\n", macro, value);
    const size_t used = strlen(spec->name);
    if (value)
        snprintf(spec->name + used, sizeof spec->name - used, " %s=%" PRId64, macro, value);
}

const struct mircuda_kernel_params *mc_spec_finish(struct mc_spec *spec)
{
    mc_spec_append(spec, "#include \"%.*s\"\n", (int)strcspn(spec->name, " "), spec->name);
    // NVRTC refuses to include a header that has the program's own name.
    const size_t used = strlen(spec->name);
    if (!strchr(spec->name, ' '))
        snprintf(spec->name + used, sizeof spec->name - used, " (plain)");
    return &spec->params;
}
