#include "daemon/manager.h"

#include <stdio.h>
#include <sys/param.h>
#include <sys/un.h>
#include <systemd/sd-daemon.h>

#include "daemon/log.h"

#define FEEDS_PER_PERIOD 3

bool systemd_socket(int *socket, char path[SOCKET_PATH_SIZE])
{
    *socket = -1;
    path[0] = '\0';
    int count = sd_listen_fds(true);
    if (count == 0)
        return true;
    struct sockaddr_un address = { 0 };
    socklen_t size = sizeof address;
    if (count != 1 || sd_is_socket_unix(SD_LISTEN_FDS_START, SOCK_STREAM, true, NULL, 0) <= 0 ||
        getsockname(SD_LISTEN_FDS_START, (struct sockaddr *)&address, &size) < 0 ||
        address.sun_path[0] != '/' || address.sun_path[SOCKET_PATH_SIZE - 1]) {
        log_error("the service manager must pass one listening Unix socket with a path; give "
                  "musterd.socket one line such as ListenStream=" SOCKET_SYSTEM_PATH);
        return false;
    }
    snprintf(path, SOCKET_PATH_SIZE, "%s", address.sun_path);
    *socket = SD_LISTEN_FDS_START;
    return true;
}

void systemd_notify(const char *state)
{
    sd_notify(false, state);
}

static void on_feed(uv_timer_t *timer)
{
    (void)timer;
    systemd_notify("WATCHDOG=1");
}

void systemd_watchdog_start(uv_timer_t *timer, uv_loop_t *loop)
{
    uint64_t period_us;
    if (sd_watchdog_enabled(false, &period_us) <= 0)
        return;
    uv_timer_init(loop, timer);
    uv_timer_start(timer, on_feed, 0, MAX(period_us / 1000 / FEEDS_PER_PERIOD, 1));
}
