#include "client/error.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "proto/names.h"
#include "proto/text.h"
#include "proto/verdict.h"

static _Thread_local char last_error[VERDICT_TEXT_SIZE];

void error_say(const char *format, ...)
{
    char raw[sizeof last_error];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(raw, sizeof raw, format, arguments);
    va_end(arguments);
    text_escape(raw, last_error, sizeof last_error);
}

void error_say_exhausted(const char *action, int number)
{
    char text[128];
    error_say("cannot %s: %s; %s", action, strerror_r(number, text, sizeof text),
              number == EMFILE ? "close barriers, or raise 'ulimit -n'"
                               : "free some, or raise this process's limits (see 'ulimit -a')");
}

const char *muster_last_error(void)
{
    return last_error;
}

const char *muster_code_name(muster_code code)
{
    return code_name(code);
}

const char *muster_mode_name(muster_mode mode)
{
    return mode_name(mode);
}

const char *muster_version(void)
{
    return MUSTER_VERSION;
}
