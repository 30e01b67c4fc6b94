// Where the command's own copy of the readers from lib/checkpoint reports to.
#include <stdarg.h>
#include <stdio.h>

#include "bench/model_shape.h"

static char message[MC_MESSAGE_BYTES];

void mc_set_error(const char *format, ...)
{
    va_list values;
    va_start(values, format);
    vsnprintf(message, sizeof message, format, values);
    va_end(values);
}

const char *model_reader_error(void)
{
    return message;
}
