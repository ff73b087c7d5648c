#include "daemon/outcome.h"

#include <stdarg.h>
#include <stdio.h>

#include "common/util/text.h"

bool refuse(struct outcome *outcome, muster_code code, const char *format, ...)
{
    char raw[sizeof outcome->message];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(raw, sizeof raw, format, arguments);
    va_end(arguments);
    outcome->code = code;
    text_escape(raw, outcome->message, sizeof outcome->message);
    return false;
}

bool refuse_for_memory(struct outcome *outcome)
{
    return refuse(outcome, MUSTER_E_LIMIT, "musterd is out of memory; try again later");
}
