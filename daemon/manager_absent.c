/* Takes the place of manager.c in a build without libsystemd. */
#include "daemon/manager.h"

bool systemd_socket(int *socket, char path[SOCKET_PATH_SIZE])
{
    *socket = -1;
    path[0] = '\0';
    return true;
}

void systemd_notify(const char *state)
{
    (void)state;
}

void systemd_watchdog_start(uv_timer_t *timer, uv_loop_t *loop)
{
    (void)timer, (void)loop;
}
