/* The daemon's log: one line per event, in systemd's journal if stderr leads there, and else on
 * stderr.
 *
 * Lines are escaped whole, so arguments may hold users' text. If nobody reads the log, lines are
 * dropped and counted, since logging must never hold up the loop. */
#ifndef DAEMON_CORE_LOG_H
#define DAEMON_CORE_LOG_H

#include <stdint.h>
#include <sys/types.h>

/* In systemd's journal, each member becomes a field of the entry, such as MUSTER_JOB. */
struct log_event {
    const char *kind;
    uid_t uid;
    const char *job;
    const char *name;
    uint64_t generation;
    const char *code; /* Or NULL. */
};

/* Something failed in the daemon. */
__attribute__((format(printf, 1, 2))) void log_error(const char *format, ...);

/* Something happened that is no failure. */
__attribute__((format(printf, 1, 2))) void log_info(const char *format, ...);

/* A user's barrier is late, broken or has ended badly. */
__attribute__((format(printf, 2, 3))) void log_barrier(const struct log_event *event,
                                                       const char *format, ...);

uint64_t log_lines_lost(void);

#endif
