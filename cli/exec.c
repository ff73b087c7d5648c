/* muster exec: runs a command with its collectives watched. This process, the wrapper, stands in
 * for the command: it passes signals on, and ends as the command does. It waits for its monitor
 * (lib/monitor.c) only briefly, and for the daemon never. */
#include <errno.h>
#include <poll.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/signalfd.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "cli/commands.h"
#include "cli/lib/exec.h"
#include "client/binding.h"
#include "common/util/process.h"

#define ENDING_TIMEOUT_MS 3000
#define HURRIED_ENDING_TIMEOUT_MS 300

struct wrapper {
    struct monitor_link monitor;
    int signals;
    pid_t command;
    bool was_asked_to_end;
    uint64_t term_due_ns; /* When the SIGTERM that is held back must be passed on, or 0. */
};

static int start_failure(const char *program, int err)
{
    print_stderr("cannot run '%s': %s", program, strerror(err));
    return err == ENOENT ? 127 : 126; /* As a shell does. */
}

static int become(char **argv)
{
    execvp(argv[0], argv);
    return start_failure(argv[0], errno);
}

/* All but the signals that stop a process. The shell must see the wrapper stop with the command. */
static sigset_t signals_to_take(void)
{
    sigset_t set;
    sigfillset(&set);
    sigdelset(&set, SIGTSTP);
    sigdelset(&set, SIGTTIN);
    sigdelset(&set, SIGTTOU);
    return set;
}

static bool order_send(const struct wrapper *wrapper, enum monitor_order order)
{
    char byte = (char)order;
    return send(wrapper->monitor.fd, &byte, 1, MSG_NOSIGNAL | MSG_DONTWAIT) == 1;
}

static void held_term_pass_on(struct wrapper *wrapper)
{
    if (wrapper->term_due_ns)
        kill(wrapper->command, SIGTERM);
    wrapper->term_due_ns = 0;
}

/* The terminal signals the whole process group, except that a hang-up goes to the session's leader
 * alone. */
static bool has_reached_command(const struct wrapper *wrapper, const struct signalfd_siginfo *got)
{
    int number = (int)got->ssi_signo;
    return got->ssi_code == SI_KERNEL && getpgid(wrapper->command) == getpgrp() &&
           (number == SIGINT || number == SIGQUIT || number == SIGWINCH ||
            (number == SIGHUP && getsid(0) != getpid()));
}

static void signal_pass_on(struct wrapper *wrapper, const struct signalfd_siginfo *got)
{
    int number = (int)got->ssi_signo;
    wrapper->was_asked_to_end |= number == SIGTERM || number == SIGINT;
    if (number == SIGCHLD || got->ssi_pid == (uint32_t)getpid() ||
        has_reached_command(wrapper, got))
        return;
    if (number == SIGTERM && !wrapper->term_due_ns && order_send(wrapper, ORDER_TERMINATING)) {
        wrapper->term_due_ns = clock_monotonic_ns() + EXEC_SIGTERM_DELAY_NS;
        return;
    }
    if (number != SIGCONT) /* Schedulers send that together with SIGTERM. */
        held_term_pass_on(wrapper);
    kill(wrapper->command, number);
}

/* Reads one message of the monitor's. After the monitor's end, the connection is -1. */
static void monitor_hear(struct monitor_link *monitor)
{
    char unused;
    if (read(monitor->fd, &unused, 1) > 0)
        return;
    close(monitor->fd);
    monitor->fd = -1;
}

static int ms_until(uint64_t deadline_ns)
{
    uint64_t now_ns = clock_monotonic_ns();
    return deadline_ns > now_ns ? (int)((deadline_ns - now_ns) / NS_PER_MS) + 1 : 0;
}

/* Returns the command's wait status. */
static int command_await(struct wrapper *wrapper)
{
    int wait_status = 0;
    while (waitpid(wrapper->command, &wait_status, WNOHANG) == 0) {
        struct pollfd sources[] = { { wrapper->signals, POLLIN, 0 },
                                    { wrapper->monitor.fd, POLLIN, 0 } };
        int ready = poll(sources, 2, wrapper->term_due_ns ? ms_until(wrapper->term_due_ns) : -1);
        struct signalfd_siginfo got;
        if (sources[1].revents)
            monitor_hear(&wrapper->monitor);
        if (!ready || sources[1].revents)
            held_term_pass_on(wrapper);
        if (sources[0].revents && read(wrapper->signals, &got, sizeof got) == sizeof got)
            signal_pass_on(wrapper, &got);
        /* As a container's first process, the wrapper adopts the job's orphans. */
        siginfo_t ended = { 0 };
        while (waitid(P_ALL, 0, &ended, WEXITED | WNOHANG | WNOWAIT) == 0 && ended.si_pid &&
               ended.si_pid != wrapper->command) {
            waitpid(ended.si_pid, NULL, 0);
            wrapper->monitor.pid = ended.si_pid == wrapper->monitor.pid ? 0 : wrapper->monitor.pid;
        }
    }
    return wait_status;
}

/* Gives the monitor a moment to tell of the end, and less once someone asks the wrapper to end. */
static void monitor_finish(struct wrapper *wrapper, enum monitor_order order)
{
    uint64_t deadline_ns = clock_monotonic_ns() + ENDING_TIMEOUT_MS * NS_PER_MS;
    bool may_stay = order == ORDER_ENDED_WELL && !wrapper->was_asked_to_end;
    order_send(wrapper, order);
    while (wrapper->monitor.fd >= 0 && ms_until(deadline_ns)) {
        struct pollfd sources[] = { { wrapper->signals, POLLIN, 0 },
                                    { wrapper->monitor.fd, POLLIN, 0 } };
        struct signalfd_siginfo got;
        poll(sources, 2, ms_until(deadline_ns));
        if (sources[1].revents)
            monitor_hear(&wrapper->monitor);
        if (sources[1].revents && may_stay)
            deadline_ns = clock_monotonic_ns() + ENDING_TIMEOUT_MS * NS_PER_MS;
        if (sources[0].revents && read(wrapper->signals, &got, sizeof got) == sizeof got &&
            (got.ssi_signo == SIGTERM || got.ssi_signo == SIGINT) &&
            ms_until(deadline_ns) > HURRIED_ENDING_TIMEOUT_MS) {
            deadline_ns = clock_monotonic_ns() + HURRIED_ENDING_TIMEOUT_MS * NS_PER_MS;
            may_stay = false;
        }
    }
    if (!wrapper->monitor.pid)
        return;
    kill(wrapper->monitor.pid, SIGKILL);
    child_await(wrapper->monitor.pid, clock_monotonic_ns() + 100 * NS_PER_MS, NULL);
}

/* Returns only if the command exited, or if its signal does not end this process. */
static int end_like(int wait_status)
{
    if (WIFSIGNALED(wait_status)) {
        sigset_t set;
        sigemptyset(&set);
        sigaddset(&set, WTERMSIG(wait_status));
        prctl(PR_SET_DUMPABLE, 0); /* A second core file would replace the command's. */
        signal(WTERMSIG(wait_status), SIG_DFL);
        sigprocmask(SIG_UNBLOCK, &set, NULL);
        raise(WTERMSIG(wait_status));
    }
    return child_status(wait_status);
}

static int wrap(char **argv, bool watches, const struct meeting *meeting)
{
    /* A launcher may have copied an outer job's. */
    if (socket_is_named(getenv("MUSTER_SOCKET"), SOCKET_JOB_PREFIX))
        unsetenv("MUSTER_SOCKET");
    sigset_t taken = signals_to_take(), before;
    sigprocmask(SIG_BLOCK, &taken, &before);
    struct wrapper wrapper = { .signals = signalfd(-1, &taken, SFD_CLOEXEC | SFD_NONBLOCK) };
    if (wrapper.signals < 0)
        print_stderr("nothing is watched, since signals cannot be passed on: %s", strerror(errno));
    if (wrapper.signals < 0 ||
        !monitor_start(&(struct monitor_setup){ .expects_ranks = watches, .meeting = *meeting },
                       wrapper.signals, &wrapper.monitor)) {
        sigprocmask(SIG_SETMASK, &before, NULL);
        return become(argv);
    }
    /* A signal that came meanwhile acts now. The terminal's would never reach the command. */
    sigprocmask(SIG_SETMASK, &before, NULL);
    sigprocmask(SIG_BLOCK, &taken, NULL);
    signal(SIGCHLD, SIG_DFL); /* If it was inherited as ignored, the exit status would be lost. */
    setenv(BINDING_EXEC, wrapper.monitor.variable, 1);
    if (*wrapper.monitor.socket)
        setenv("MUSTER_SOCKET", wrapper.monitor.socket, 1);
    struct string notice = watches ? adapters_enable(argv[0]) : (struct string){ "" };
    wrapper.command = child_start(
        &(struct child_setup){ .argv = (const char *const *)argv,
                               .streams = { STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO },
                               .dies_with_parent = true,
                               .blocked = &before });
    if (wrapper.command < 0) {
        monitor_finish(&wrapper, ORDER_NOT_STARTED);
        return start_failure(argv[0], -wrapper.command);
    }
    /* Whoever is at the other end of a pipe must see the command close it. */
    descriptors_let_go((int[]){ wrapper.signals, wrapper.monitor.fd }, 2);
    monitor_say_once(notice.text);
    int wait_status = command_await(&wrapper);
    monitor_finish(&wrapper, wait_status ? ORDER_ENDED_BADLY : ORDER_ENDED_WELL);
    return end_like(wait_status);
}

static int attach(pid_t pid)
{
    struct monitor_link monitor;
    if (process_state(process_identify(pid)) == PROCESS_GONE)
        command_usage_error("there is no process %d", pid);
    bool is_inherited = monitor_is_inherited();
    if (!is_inherited && !monitor_start(&(struct monitor_setup){ .attached = pid }, -1, &monitor))
        return EXIT_FAILED;
    print_line(COLOUR_NONE, "%s", is_inherited ? getenv(BINDING_EXEC) : monitor.variable);
    return EXIT_OK;
}

static int exec_main(int argc, char **argv)
{
    static const struct option options[] = {
        { "no-watch", no_argument, NULL, 'w' },
        { "attach", required_argument, NULL, 'a' },
        { "first-host", required_argument, NULL, 'f' },
        COMMAND_HELP_OPTION,
        { 0 },
    };
    bool watches = true;
    pid_t attached = 0;
    const char *first_host = NULL;
    for (int option; (option = command_option(argc, argv, "+:h", options)) != -1;) {
        if (option == 'a')
            attached = command_number("--attach", optarg, 1, INT_MAX);
        if (option == 'f' && !*optarg)
            command_usage_error(
                "--first-host is empty; give the name or address of the job's first host");
        first_host = option == 'f' ? optarg : first_host;
        watches &= option != 'w';
    }
    if (attached) {
        command_end(argc, argv);
        return attach(attached);
    }
    if (optind == argc)
        command_usage_error("give the command to run, as in 'muster exec -- mpirun ./solver'");
    /* Across hosts, each must choose its daemon in the same way, and only one has the outer. */
    struct meeting meeting = meeting_find(argv + optind, first_host);
    if (!monitor_is_inherited() || meeting.spans_hosts)
        return wrap(argv + optind, watches, &meeting);
    if (watches)
        adapters_enable(argv[optind]); /* The outer `muster exec` has given the notice. */
    return become(argv + optind);
}

const struct command exec_command = {
    .name = "exec",
    .summary = "Run an unchanged job, and watch its collectives",
    .help = "Usage: muster exec [OPTION...] -- COMMAND [ARGUMENT...]\n\n"
            "Runs a launcher, or one rank, and watches the collectives of PyTorch, NCCL and MPI.\n"
            "When one turns late, and when the job ends badly, it says on stderr which rank is\n"
            "the cause. 'muster why' says so at any time. If no daemon runs, one is started,\n"
            "and for a job that spans hosts a private store too.\n"
            "Signals, input and the exit status are passed on.\n\n"
            "  --no-watch    get a daemon, but load no adapter\n"
            "  --first-host HOST[:PORT]\n"
            "                say that the job spans hosts, and which is the first. PORT is one\n"
            "                that the job uses there, and tells it from other jobs\n"
            "  --attach PID  run nothing: start a monitor for as long as that process lives,\n"
            "                and print the value for its MUSTER_EXEC\n\n"
            "Example:\n"
            "  muster exec -- torchrun --nproc-per-node 8 train.py\n",
    .run = exec_main,
};
