/* The supervisor process, which cleans up however the command is ended. launch.h explains the two
 * processes. */
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <poll.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/signalfd.h>
#include <sys/wait.h>
#include <unistd.h>

#include "cli/lib/launch.h"

/* A pipe on which the parent sends each struct forwarded_signal. -1 once the parent is gone. */
static int from_parent = -1;
static int child_events = -1;
static int stop_signal;
static pid_t terminal_group;

static sigset_t signals_to_pass_on(void)
{
    static const int numbers[] = { SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2 };
    sigset_t set;
    sigemptyset(&set);
    for (size_t i = 0; i < sizeof numbers / sizeof *numbers; i++) {
        struct sigaction action;
        if (sigaction(numbers[i], NULL, &action) == 0 && action.sa_handler != SIG_IGN)
            sigaddset(&set, numbers[i]); /* What nohup ignores stays ignored. */
    }
    return set;
}

static int supervisor_main(int (*work)(void *), void *context)
{
    sigset_t set;
    sigfillset(&set); /* Blocking SIGTTOU allows writing to the terminal from the background. */
    sigprocmask(SIG_BLOCK, &set, NULL);
    setpgid(0, 0);
    sigemptyset(&set);
    sigaddset(&set, SIGCHLD);
    child_events = signalfd(-1, &set, SFD_CLOEXEC | SFD_NONBLOCK);
    if (child_events < 0) {
        print_stderr("cannot watch processes: %s", strerror(errno));
        return EXIT_FAILED;
    }

    int connection;
    char socket[SOCKET_PATH_SIZE];
    struct response response = { 0 };
    muster_code code = daemon_get(true, &connection, socket, response.error);
    if (code != MUSTER_OK)
        return response_fail(&response, code);
    setenv("MUSTER_SOCKET", socket, 1);
    int status = work(context);
    close(connection);
    return print_finish(status);
}

static int parent_main(pid_t supervisor, int to_supervisor, const sigset_t *awaited)
{
    bool was_interrupted = false;
    int wait_status;
    while (waitpid(supervisor, &wait_status, WNOHANG) != supervisor) {
        siginfo_t info;
        int number = sigwaitinfo(awaited, &info);
        if (number < 0 || number == SIGCHLD || number == SIGPIPE)
            continue;
        struct forwarded_signal message = { 0 };
        message.number = number;
        message.is_for_whole_group =
            info.si_code == SI_KERNEL && (number == SIGINT || number == SIGQUIT);
        was_interrupted |= number == SIGINT;
        if (write(to_supervisor, &message, sizeof message) < 0)
            continue; /* The terminal's signal has ended the ranks already. */
    }
    sigset_t pending;
    was_interrupted |= sigpending(&pending) == 0 && sigismember(&pending, SIGINT);

    int status = child_status(wait_status);
    if (was_interrupted && status == EXIT_SIGNAL_BASE + SIGINT) {
        /* A shell stops its loop or script only if the command died of the interrupt. */
        sigset_t interrupt;
        sigemptyset(&interrupt);
        sigaddset(&interrupt, SIGINT);
        sigprocmask(SIG_UNBLOCK, &interrupt, NULL);
        raise(SIGINT);
    }
    return status;
}

/* Opens /dev/null on each standard stream that was closed when the command started, so that no file
 * of a rank gets that stream's number. Such a stream now holds the O_PATH placeholder from
 * descriptor_reserve_streams(), which ranks would not inherit. */
static void fill_closed_streams(void)
{
    int null = open("/dev/null", O_RDWR | O_CLOEXEC);
    for (int stream = STDIN_FILENO; null >= 0 && stream <= STDERR_FILENO; stream++)
        if (fcntl(stream, F_GETFL) & O_PATH)
            dup2(null, stream);
    if (null >= 0)
        close(null);
}

static bool has_terminal(void)
{
    int fd = open("/dev/tty", O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    return fd >= 0 && close(fd) == 0;
}

int supervisor_run(int (*work)(void *context), void *context)
{
    sigset_t awaited = signals_to_pass_on();
    sigaddset(&awaited, SIGCHLD);
    sigaddset(&awaited, SIGPIPE);
    signal(SIGCHLD, SIG_DFL); /* If it was inherited as ignored, exit statuses would be lost. */
    sigprocmask(SIG_BLOCK, &awaited, NULL);
    terminal_group = has_terminal() ? getpgrp() : 0;
    fflush(stdout);
    fill_closed_streams();

    int ends[2];
    pid_t supervisor = pipe2(ends, O_CLOEXEC) < 0 ? -1 : fork();
    if (supervisor < 0) {
        print_stderr("cannot start a process: %s", strerror(errno));
        return EXIT_FAILED;
    }
    if (supervisor == 0) {
        close(ends[1]);
        from_parent = ends[0];
        exit(supervisor_main(work, context));
    }
    close(ends[0]);
    return parent_main(supervisor, ends[1], &awaited);
}

struct forwarded_signal supervisor_wait(uint64_t deadline_ns)
{
    uint64_t now = clock_monotonic_ns();
    uint64_t left_ms = deadline_ns > now ? (deadline_ns - now) / NS_PER_MS + 1 : 0;
    struct pollfd sources[] = { { from_parent, POLLIN, 0 }, { child_events, POLLIN, 0 } };
    poll(sources, 2, left_ms > INT_MAX ? -1 : (int)left_ms);

    struct signalfd_siginfo event;
    while (read(child_events, &event, sizeof event) > 0)
        continue;
    struct forwarded_signal got = { 0 };
    if (sources[0].revents && read(from_parent, &got, sizeof got) <= 0) {
        close(from_parent);
        from_parent = -1;
        got.number = SIGKILL;
    }
    if (got.number && got.number != SIGUSR1 && got.number != SIGUSR2)
        stop_signal = got.number;
    return got;
}

int supervisor_stop_signal(void)
{
    while (supervisor_wait(0).number)
        continue;
    return stop_signal;
}

pid_t supervisor_terminal_group(void)
{
    return terminal_group;
}
