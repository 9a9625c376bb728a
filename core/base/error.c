/* Error reports. */
#include "core/attn.h"

#include <stdarg.h>
#include <stdio.h>

attn_status attn_fail(attn_error *error, attn_status status, const char *field, const char *format,
                      ...)
{
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(error->message, sizeof error->message, format, arguments);
    va_end(arguments);
    snprintf(error->field, sizeof error->field, "%s", field ? field : "");
    error->status = status;
    return status;
}
