#include "daemon/on_demand.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "daemon/incident_folder.h"
#include "daemon/log.h"

#define LOG_NAME "musterd.log"
#define LOG_LONGEST (1 << 20)

static int to_parent = -1;

void on_demand_fork(void)
{
    /* A service manager's variables are meant for the job. */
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
        to_parent = ends[1];
        return;
    }
    char is_ready;
    int status = 0;
    if (TEMP_FAILURE_RETRY(read(ends[0], &is_ready, 1)) != 1)
        waitpid(child, &status, 0);
    exit(status ? EXIT_FAILURE : EXIT_SUCCESS);
}

/* A read-only home costs the log and the incidents, and must not cost the job. */
static int log_open(const char *state_dir)
{
    struct stat about;
    int folder = state_dir[0] ? incident_folder_open_state(state_dir) : -1;
    if (folder < 0)
        return -1;
    if (fstatat(folder, LOG_NAME, &about, 0) == 0 && about.st_size > LOG_LONGEST)
        renameat(folder, LOG_NAME, folder, LOG_NAME ".old");
    int log = openat(folder, LOG_NAME, O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0600);
    close(folder);
    return log;
}

void on_demand_detach(const struct config *config)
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
