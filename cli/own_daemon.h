/* A musterd that is started for the occasion. All its files have names that start as its socket's.
 */
#ifndef CLI_OWN_DAEMON_H
#define CLI_OWN_DAEMON_H

#include <sys/types.h>

/* Starts the program, and waits until it listens. Returns its pid, or -1 having said why. */
pid_t own_daemon_start(const char *musterd, const char *socket);

/* Ends the daemon, which need not be a child, and removes its files. With a pid of 0, only that. */
void own_daemon_stop(pid_t pid, const char *socket);

/* The process that listens on the socket: -1 if none does, 0 if it is in another pid namespace. */
pid_t own_daemon_listener(const char *socket);

#endif
