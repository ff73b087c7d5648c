/* The ways in which the daemon starts and ends: under systemd, or on demand until it is idle. */
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "daemon/core/log.h"
#include "daemon/server.h"

#if HAVE_SYSTEMD

#include <stdio.h>
#include <sys/param.h>
#include <sys/un.h>
#include <systemd/sd-daemon.h>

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

#else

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

#endif

#define LOG_NAME "musterd.log"
#define LOG_LONGEST (1 << 20)

int on_demand_fork(void)
{
    /* These variables of systemd's are meant for the job that starts this daemon, not for the
     * daemon. */
    static const char *const others[] = { "NOTIFY_SOCKET", "LISTEN_FDS", "JOURNAL_STREAM",
                                          "WATCHDOG_USEC" };
    for (size_t i = 0; i < sizeof others / sizeof *others; i++)
        unsetenv(others[i]);
    signal(SIGCHLD, SIG_DFL);
    int ends[2];
    pid_t child = pipe2(ends, O_CLOEXEC) < 0 ? -1 : fork();
    if (child < 0) {
        log_error("cannot start a process: %s", strerror(errno));
        exit(EXIT_FAILURE);
    }
    close(ends[child ? 1 : 0]);
    if (child == 0) {
        setsid(); /* Out of reach of the launcher's signals. */
        return ends[1];
    }
    char is_ready;
    int status = 0;
    if (TEMP_FAILURE_RETRY(read(ends[0], &is_ready, 1)) != 1)
        waitpid(child, &status, 0);
    exit(status ? EXIT_FAILURE : EXIT_SUCCESS);
}

/* Opens the log file in state_dir, or returns -1. The daemon then runs without a log, since a
 * read-only home must not keep the job from running. */
static int log_open(const char *state_dir)
{
    struct stat about;
    int folder = state_dir[0] ? state_dir_open(state_dir) : -1;
    if (folder < 0)
        return -1;
    if (fstatat(folder, LOG_NAME, &about, 0) == 0 && about.st_size > LOG_LONGEST)
        renameat(folder, LOG_NAME, folder, LOG_NAME ".old");
    int log = openat(folder, LOG_NAME, O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0600);
    close(folder);
    return log;
}

void on_demand_detach(const struct config *config, int to_parent)
{
    int null = open("/dev/null", O_RDWR | O_CLOEXEC);
    int log = log_open(config->state_dir);
    dup2(null, STDIN_FILENO);
    dup2(null, STDOUT_FILENO);
    dup2(log < 0 ? null : log, STDERR_FILENO);
    close(null);
    if (log >= 0)
        close(log);
    if (config->socket[0] == '/' && config->state_dir[0] == '/')
        (void)!chdir("/");
    (void)!write(to_parent, "", 1);
    close(to_parent);
}

#define IDLE_CHECKS_PER_LIMIT 8

bool server_is_in_use(const struct server *server)
{
    const struct core *core = &server->core;
    for (const struct account *account = LIST_FIRST(&core->accounts.all); account;
         account = LIST_NEXT(account, link))
        if (account->held.connections)
            return true;
    if (server->options.is_for_job)
        return core_is_needed(core);
    return !TAILQ_EMPTY(&core->barriers) || core_has_proxies(core);
}

static void on_idle_check(uv_timer_t *timer)
{
    struct server *server = timer->data;
    struct idle *idle = &server->idle;
    uint64_t now_ms = uv_now(timer->loop);
    /* A barrier may have come and gone between two checks. */
    if (server_is_in_use(server) || idle->last_incarnation != server->core.last_incarnation)
        idle->busy_ms = now_ms;
    idle->last_incarnation = server->core.last_incarnation;
    if (now_ms - idle->busy_ms >= server->options.idle_ms) {
        log_info("exits, having been idle");
        uv_stop(timer->loop);
    }
}

void idle_start(struct server *server)
{
    struct idle *idle = &server->idle;
    if (!server->options.idle_ms)
        return;
    uv_update_time(&server->loop);
    idle->busy_ms = uv_now(&server->loop);
    uv_timer_init(&server->loop, &idle->timer);
    idle->timer.data = server;
    uint64_t period_ms = server->options.idle_ms / IDLE_CHECKS_PER_LIMIT + 1;
    uv_timer_start(&idle->timer, on_idle_check, period_ms, period_ms);
}
