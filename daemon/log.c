#include "daemon/log.h"

#include <inttypes.h>
#include <limits.h>
#include <poll.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <syslog.h>
#include <unistd.h>

#include "common/util/text.h"
#include "daemon/journal.h"
#include "daemon/tally.h"

#define PREFIX "musterd: "

static bool line_write(int priority, const struct log_event *event, const char *raw)
{
    enum journal_result result = journal_send(priority, event, raw);
    if (result != JOURNAL_ABSENT)
        return result == JOURNAL_SENT;

    /* A pipe that polls as writable takes PIPE_BUF bytes without blocking. */
    char line[PIPE_BUF] = PREFIX;
    text_escape(raw, line + strlen(PREFIX), sizeof line - strlen(PREFIX));
    size_t length = strlen(line);
    line[length++] = '\n';
    struct pollfd log = { .fd = STDERR_FILENO, .events = POLLOUT };
    return poll(&log, 1, 0) == 1 && write(log.fd, line, length) > 0;
}

__attribute__((format(printf, 3, 0))) static void
log_write(int priority, const struct log_event *event, const char *format, va_list arguments)
{
    static uint64_t lost_and_told;
    char raw[PIPE_BUF];
    if (counters.log_lines_lost > lost_and_told) {
        snprintf(raw, sizeof raw, "%" PRIu64 " lines were lost while the log was not read",
                 counters.log_lines_lost - lost_and_told);
        if (line_write(LOG_WARNING, NULL, raw))
            lost_and_told = counters.log_lines_lost;
    }
    vsnprintf(raw, sizeof raw, format, arguments);
    counters.log_lines_lost += !line_write(priority, event, raw);
}

void log_error(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    log_write(LOG_ERR, NULL, format, arguments);
    va_end(arguments);
}

void log_info(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    log_write(LOG_INFO, NULL, format, arguments);
    va_end(arguments);
}

void log_barrier(const struct log_event *event, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    log_write(LOG_WARNING, event, format, arguments);
    va_end(arguments);
}
