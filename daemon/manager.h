/* What the daemon and a service manager tell each other. Without one, or in a build without
 * libsystemd, nothing is passed and nothing is told. */
#ifndef DAEMON_MANAGER_H
#define DAEMON_MANAGER_H

#include <stdbool.h>
#include <uv.h>

#include "common/ipc/socket.h"

/* Takes the listening socket that was passed, with its path, or sets *socket to -1. False: what
 * was passed is of no use, and that is logged. */
bool systemd_socket(int *socket, char path[SOCKET_PATH_SIZE]);

/* Lines such as "READY=1". */
void systemd_notify(const char *state);

/* Feeds the watchdog, if there is one, for as long as the loop turns. */
void systemd_watchdog_start(uv_timer_t *timer, uv_loop_t *loop);

#endif
