/* What the host suites share: opening ranks, child processes, and a daemon of their own. */
#include <sched.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "bench/host/host.h"
#include "cli/lib/launch.h"

#define TIMEOUT_MS 60000

bool is_ok(muster_code code)
{
    if (code != MUSTER_OK)
        fprintf(stderr, "%s\n", muster_last_error());
    return code == MUSTER_OK;
}

muster_barrier *rank_open(const char *socket, const char *name, int rank, int ranks)
{
    muster_options options = MUSTER_OPTIONS_INIT;
    options.socket = socket;
    options.name = name;
    options.rank = rank;
    options.ranks = ranks;
    options.timeout_ms = TIMEOUT_MS;
    muster_barrier *barrier;
    return is_ok(muster_open(&options, &barrier)) ? barrier : NULL;
}

void bind_to_core(int rank)
{
    cpu_set_t cores;
    if (sched_getaffinity(0, sizeof cores, &cores) < 0)
        return;
    int place = rank % CPU_COUNT(&cores);
    for (size_t core = 0; core < CPU_SETSIZE; core++) {
        if (CPU_ISSET(core, &cores) && place-- != 0)
            CPU_CLR(core, &cores);
    }
    sched_setaffinity(0, sizeof cores, &cores);
}

pid_t child_fork(void)
{
    pid_t parent = getpid(), pid = fork();
    if (pid < 0) {
        perror("fork");
        exit(1);
    }
    if (pid == 0 && (prctl(PR_SET_PDEATHSIG, SIGKILL) < 0 || getppid() != parent))
        _exit(1);
    return pid;
}

void child_kill(pid_t pid)
{
    kill(pid, SIGKILL);
    waitpid(pid, NULL, 0);
}

static bool is_listening(const char *socket)
{
    char path[SOCKET_PATH_SIZE], error[SOCKET_ERROR_SIZE];
    int fd;
    return socket_connect(socket, 0, &fd, path, error) == MUSTER_OK && close(fd) == 0;
}

bool test_daemon_start(struct test_daemon *daemon)
{
    const char *musterd = getenv(BENCH_DAEMON_VARIABLE);
    if (!temp_dir_create(daemon->folder))
        return false;
    snprintf(daemon->socket, sizeof daemon->socket, "%s/muster.sock", daemon->folder);
    /* Unset systemd's variables, which are meant for whatever service started the benchmark. */
    daemon->pid = child_start(&(struct child_setup){
        .argv = (const char *[]){ musterd ? musterd : "musterd", "--socket", daemon->socket, NULL },
        .env = { (const char *[]){ "NOTIFY_SOCKET", "LISTEN_FDS", "JOURNAL_STREAM", NULL } },
        .streams = { CHILD_DEV_NULL, CHILD_DEV_NULL, CHILD_DEV_NULL },
        .is_detached = true,
        .dies_with_parent = true,
    });
    while (daemon->pid > 0 && !is_listening(daemon->socket))
        if (child_await(daemon->pid, clock_monotonic_ns() + NS_PER_MS, NULL))
            daemon->pid = -1;
    if (daemon->pid < 0) {
        print_stderr("cannot start musterd in %s", daemon->folder);
        temp_dir_remove(daemon->folder);
    }
    return daemon->pid > 0;
}

void test_daemon_stop(struct test_daemon *daemon)
{
    if (daemon->pid > 0)
        child_kill(daemon->pid);
    temp_dir_remove(daemon->folder);
}
