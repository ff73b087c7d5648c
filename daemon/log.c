#include "daemon/log.h"

#include <limits.h>
#include <poll.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "proto/text.h"

#define PREFIX "musterd: "

static bool line_write(const char *raw)
{
    /* A pipe that polls as writable takes PIPE_BUF bytes without blocking. */
    char line[PIPE_BUF] = PREFIX;
    text_escape(raw, line + strlen(PREFIX), sizeof line - strlen(PREFIX));
    size_t length = strlen(line);
    line[length++] = '\n';
    struct pollfd log = { .fd = STDERR_FILENO, .events = POLLOUT };
    return poll(&log, 1, 0) == 1 && write(log.fd, line, length) > 0;
}

void log_line(const char *format, ...)
{
    static unsigned long dropped;
    char raw[PIPE_BUF];
    if (dropped) {
        snprintf(raw, sizeof raw, "%lu lines were lost while the log was not read", dropped);
        if (line_write(raw))
            dropped = 0;
    }
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(raw, sizeof raw, format, arguments);
    va_end(arguments);
    dropped += !line_write(raw);
}
