/* The daemon's log, on stderr or in systemd's journal. */
#include <errno.h>
#include <inttypes.h>
#include <limits.h>
#include <poll.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <syslog.h>
#include <unistd.h>

#include "common/util/text.h"
#include "daemon/core/log.h"
#include "proto/limit.h"

/* This file speaks the native protocol of systemd's journal itself. sd_journal_send() would block
 * while journald is behind, and any user can make it fall behind. */

enum journal_result {
    JOURNAL_SENT,
    JOURNAL_FULL,
    JOURNAL_ABSENT /* stderr leads elsewhere, or the journal cannot be reached. */
};

/* The size of a journal entry. Its MESSAGE field comes last, and gets the room that the other
 * fields leave. */
#define ENTRY_SIZE (PIPE_BUF + 3 * TEXT_ESCAPED_SIZE(LIMIT_NAME))

/* Child processes inherit JOURNAL_STREAM, so it counts only if stderr is the stream that it
 * names. */
static bool stderr_is_journal(void)
{
    const char *stream = getenv("JOURNAL_STREAM");
    struct stat about;
    char own[48];
    if (!stream || fstat(STDERR_FILENO, &about) < 0)
        return false;
    snprintf(own, sizeof own, "%ju:%ju", (uintmax_t)about.st_dev, (uintmax_t)about.st_ino);
    return strcmp(stream, own) == 0;
}

/* Escaped text has no line end, so it cannot start a field of its own. */
static void field_append(char entry[ENTRY_SIZE], const char *name, const char *text)
{
    char *end = stpcpy(stpcpy(strchr(entry, '\0'), name), "=");
    text_escape(text, end, ENTRY_SIZE - (size_t)(end - entry) - 1);
    stpcpy(strchr(end, '\0'), "\n");
}

static void number_append(char entry[ENTRY_SIZE], const char *name, uint64_t number)
{
    char text[24];
    snprintf(text, sizeof text, "%" PRIu64, number);
    field_append(entry, name, text);
}

/* priority is syslog's. event may be NULL. All text is escaped here. */
static enum journal_result journal_send(int priority, const struct log_event *event,
                                        const char *message)
{
    static const struct sockaddr_un journal = { AF_UNIX, "/run/systemd/journal/socket" };
    static int fd = -1; /* Kept open, so that a daemon without descriptors can still log. */
    if (fd < 0 && stderr_is_journal())
        fd = socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    if (fd < 0)
        return JOURNAL_ABSENT;

    char entry[ENTRY_SIZE] = "SYSLOG_IDENTIFIER=musterd\n";
    number_append(entry, "PRIORITY", (uint64_t)priority);
    if (event) {
        field_append(entry, "MUSTER_EVENT", event->kind);
        number_append(entry, "MUSTER_UID", event->uid);
        field_append(entry, "MUSTER_JOB", event->job);
        field_append(entry, "MUSTER_NAME", event->name);
        number_append(entry, "MUSTER_GENERATION", event->generation);
        if (event->code)
            field_append(entry, "MUSTER_CODE", event->code);
    }
    field_append(entry, "MESSAGE", message);
    if (sendto(fd, entry, strlen(entry), 0, (const struct sockaddr *)&journal, sizeof journal) >= 0)
        return JOURNAL_SENT;
    return errno == EAGAIN ? JOURNAL_FULL : JOURNAL_ABSENT;
}

#define PREFIX "musterd: "

/* These counts are global, since the process has only one log. */
static uint64_t lines_lost, lines_lost_and_reported;

uint64_t log_lines_lost(void)
{
    return lines_lost;
}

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
    char raw[PIPE_BUF];
    if (lines_lost > lines_lost_and_reported) {
        snprintf(raw, sizeof raw, "%" PRIu64 " lines were lost while the log was not read",
                 lines_lost - lines_lost_and_reported);
        if (line_write(LOG_WARNING, NULL, raw))
            lines_lost_and_reported = lines_lost;
    }
    vsnprintf(raw, sizeof raw, format, arguments);
    lines_lost += !line_write(priority, event, raw);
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
