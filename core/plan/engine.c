#include "engine.h"

#include <stdarg.h>
#include <stdio.h>

void engine_add_notice(attn_engine *engine, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(engine->notices[engine->notice_count++], sizeof engine->notices[0], format,
              arguments);
    va_end(arguments);
}
