/* The daemon's log: one line per event on stderr. */
#ifndef DAEMON_LOG_H
#define DAEMON_LOG_H

/* Escapes the whole line, so arguments may hold users' text. If nobody reads the log, lines are
 * dropped and counted: it must never hold up the loop. */
__attribute__((format(printf, 1, 2))) void log_line(const char *format, ...);

#endif
