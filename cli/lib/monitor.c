/* The monitor of `muster exec`. It gets a daemon, asks it ten times a second what is to be done,
 * takes stacks, and writes into the job's stderr. */
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <poll.h>
#include <signal.h>
#include <stddef.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/random.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "cli/lib/diagnosis.h"
#include "cli/lib/exec.h"
#include "client/binding.h"
#include "common/util/process.h"

#define POLL_EVERY_MS 100
#define START_TIMEOUT_MS 5000
/* Without its daemon, this host would be lost to the job. */
#define SPANNING_START_TIMEOUT_MS 60000
#define BAD_END_STAY_NS (2 * NS_PER_S) /* A launcher should soon learn of a failure. */
#define STAY_NOTICE_NS (10 * NS_PER_S)
#define REPLY_TIMEOUT_NS (4 * NS_PER_S)
#define HURRIED_REPLY_TIMEOUT_NS (500 * NS_PER_MS) /* While the wrapper waits. */
/* Tools may stop a rank, so they must be gone before the wrapper passes SIGTERM on. */
#define TERMINATING_STACKS_TIMEOUT_NS (EXEC_SIGTERM_DELAY_NS - 200 * NS_PER_MS)
#define HURRIED_HOSTS_TIMEOUT_NS (400 * NS_PER_MS)
#define STATUS_TIMEOUT_NS (500 * NS_PER_MS) /* For the daemon to learn how a rank ended. */
#define NAME_FORMAT "muster-%08" PRIx32     /* Of the process, with a part of its id. */

#define NOTHING_WATCHED                                                                            \
    "no collective was watched on this host. Muster sees PyTorch, NCCL from 2.27 on, and MPI "     \
    "that is linked dynamically. For ranks on other hosts, put muster exec inside the launcher. "  \
    "For a job that has no collectives, give --no-watch"

struct monitor {
    struct monitor_setup setup;
    struct process attached;
    uint64_t id;
    int wrapper, daemon; /* Connections, or -1. */
    char socket[SOCKET_PATH_SIZE];
    struct job_daemon own;               /* The job's own daemon, if it has one. */
    bool is_leaving, is_last, must_stay; /* As in Monitor and Monitored. */
    char job[LIMIT_NAME + 1], job_to_check[LIMIT_NAME + 1];
    json_t *said; /* An object whose keys are the notices that were printed. */
    bool has_lost_daemon;
    uint64_t restart_ns;     /* No daemon of the job's own is started before this time. */
    uint64_t terminating_ns; /* When an ORDER_TERMINATING came that awaits its answer, or 0. */
    enum monitor_order end;  /* 0 while the command runs. */
};

/* Saying things once */

static pid_t launcher_pid; /* The wrapper's parent, once the monitor has been forked. */

/* Where a launcher gives each rank a `muster exec`, they would all say the same. The first to bind
 * an abstract socket that is named for the text says it, and holds that name until it exits. */
static bool turn_claim(const char *text)
{
    if (binding_launcher_place().ranks <= 1)
        return true;
    struct sockaddr_un address = { .sun_family = AF_UNIX };
    snprintf(address.sun_path + 1, sizeof address.sun_path - 1, "muster-said-%u-%d-%" PRIx64,
             geteuid(), launcher_pid ? launcher_pid : getppid(), hash_bytes(text, strlen(text)));
    int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (fd < 0 || bind(fd, (struct sockaddr *)&address, sizeof address) == 0)
        return true;
    bool is_taken = errno == EADDRINUSE;
    close(fd);
    return !is_taken;
}

void monitor_say_once(const char *text)
{
    if (*text && turn_claim(text))
        print_stderr("%s", text);
}

static void notice_say(struct monitor *monitor, const char *text)
{
    if (json_object_get(monitor->said, text))
        return;
    json_object_set_new_nocheck(monitor->said, text, json_true());
    monitor_say_once(text);
}

/* The wrapper */

/* Takes note of the wrapper's next order, or of the attached process's end. Waits for up to
 * timeout_ms, but only until `also` is readable, and returns whether it is. */
static bool wrapper_listen(struct monitor *monitor, int also, int timeout_ms)
{
    struct pollfd sources[] = { { monitor->end ? -1 : monitor->wrapper, POLLIN, 0 },
                                { also, POLLIN, 0 } };
    poll(sources, 2, timeout_ms);
    char order = 0;
    if (sources[0].revents && read(monitor->wrapper, &order, 1) != 1)
        order = ORDER_ENDED_BADLY; /* The wrapper was killed, and the command with it. */
    if (monitor->setup.attached && process_state(monitor->attached) == PROCESS_GONE)
        order = ORDER_ENDED_BADLY; /* Only the ranks can tell how it ended. */
    if (order == ORDER_TERMINATING)
        monitor->terminating_ns = clock_monotonic_ns();
    else if (order)
        monitor->end = (enum monitor_order)order;
    return sources[1].revents != 0;
}

/* The daemon */

static void daemon_lose(struct monitor *monitor, const char *how)
{
    if (monitor->daemon >= 0)
        close(monitor->daemon);
    monitor->daemon = -1;
    if (!monitor->has_lost_daemon)
        monitor_say_once(
            string_format("the job runs on, but nothing is watched until musterd answers: %s", how)
                .text);
    monitor->has_lost_daemon = true;
}

/* The caller frees the reply. NULL if the daemon is gone, does not answer, or refuses. */
static Muster__Reply *daemon_call(struct monitor *monitor, Muster__Request *request)
{
    if (monitor->daemon < 0)
        return NULL;
    uint64_t start_ns = clock_monotonic_ns();
    socket_send(monitor->daemon, request, -1, start_ns + HURRIED_REPLY_TIMEOUT_NS);
    while (
        !wrapper_listen(monitor, monitor->daemon, POLL_EVERY_MS) &&
        clock_monotonic_ns() - start_ns <
            (monitor->end || monitor->terminating_ns ? HURRIED_REPLY_TIMEOUT_NS : REPLY_TIMEOUT_NS))
        continue;
    Muster__Reply *reply = NULL;
    int err = socket_receive(monitor->daemon, &reply, NULL, clock_monotonic_ns() + 50 * NS_PER_MS);
    if (!err && reply->code == MUSTER_OK)
        return reply;
    if (err && err != -ETIMEDOUT && *monitor->own.socket) { /* daemon_reconnect() starts another. */
        close(monitor->daemon);
        monitor->daemon = -1;
        return NULL;
    }
    daemon_lose(monitor, !err                ? reply->message
                         : err == -ETIMEDOUT ? "it is stopped or too busy"
                                             : "it has ended");
    if (!err)
        muster__reply__free_unpacked(reply, NULL);
    return NULL;
}

static void daemon_reconnect(struct monitor *monitor)
{
    char path[SOCKET_PATH_SIZE], error[SOCKET_ERROR_SIZE];
    uint64_t now_ns = clock_monotonic_ns();
    if (*monitor->own.socket && now_ns >= monitor->restart_ns) {
        if (job_daemon_get(&monitor->own, &monitor->daemon, error) == MUSTER_OK)
            return;
        monitor->daemon = -1;
        monitor->restart_ns = clock_monotonic_ns() + REPLY_TIMEOUT_NS;
        daemon_lose(monitor, error);
    } else if (socket_connect(*monitor->socket ? monitor->socket : NULL,
                              clock_monotonic_ns() + POLL_EVERY_MS * NS_PER_MS, &monitor->daemon,
                              path, error) != MUSTER_OK) {
        monitor->daemon = -1;
    }
}

static void stack_give(void *context, Muster__Stack *stack)
{
    Muster__Request request = REQUEST_OF(STACK, .stack = stack);
    muster__reply__free_unpacked(daemon_call(context, &request), NULL);
}

static bool stacks_are_called_off(void *context)
{
    struct monitor *monitor = context;
    wrapper_listen(monitor, -1, 0);
    return monitor->end || monitor->daemon < 0 ||
           (monitor->terminating_ns &&
            clock_monotonic_ns() - monitor->terminating_ns > TERMINATING_STACKS_TIMEOUT_NS);
}

/* Sends one Monitor, and takes the stacks that are due. Returns Monitored.tells_ending. */
static bool daemon_poll(struct monitor *monitor, const char *late_job, bool claims_ending)
{
    Muster__Monitor asked = MUSTER__MONITOR__INIT;
    asked.id = monitor->id;
    asked.late_job = (char *)late_job;
    asked.claims_ending = claims_ending;
    asked.hosts_store = monitor->own.hosts_store;
    asked.is_leaving = monitor->is_leaving;
    monitor->is_last = monitor->must_stay = false;
    Muster__Request request = REQUEST_OF(MONITOR, .monitor = &asked);
    Muster__Reply *reply = daemon_call(monitor, &request);
    bool tells_ending = false;
    if (reply && reply->body_case == MUSTER__REPLY__BODY_MONITORED) {
        const Muster__Monitored *told = reply->monitored;
        if (*told->job)
            snprintf(monitor->job, sizeof monitor->job, "%s", told->job);
        if (*told->job_to_check)
            snprintf(monitor->job_to_check, sizeof monitor->job_to_check, "%s", told->job_to_check);
        for (size_t i = 0; i < told->n_notices; i++)
            notice_say(monitor, told->notices[i]);
        stacks_take(told->targets, told->n_targets,
                    &(struct stack_taker){ stack_give, stacks_are_called_off, monitor });
        tells_ending = told->tells_ending;
        monitor->own.hosts_store |= told->hosts_store; /* In case it outlives rank 0's monitor. */
        monitor->is_last = told->is_last;
        monitor->must_stay = told->must_stay;
    }
    muster__reply__free_unpacked(reply, NULL);
    return tells_ending;
}

/* Looking into the job */

/* Every rank's monitor may hurry to look at the same moment, so those ask for short logs. */
static struct job_fetcher fetcher_of(const struct monitor *monitor, bool is_hurried)
{
    return (struct job_fetcher){ .socket = *monitor->socket ? monitor->socket : NULL,
                                 .history = is_hurried ? 0 : WATCH_LOG_LENGTH,
                                 .timeout_ns = is_hurried ? HURRIED_HOSTS_TIMEOUT_NS : 0 };
}

static bool stacks_serve(void *context)
{
    struct monitor *monitor = context;
    daemon_poll(monitor, "", false);
    return !monitor->end && !monitor->terminating_ns && monitor->daemon >= 0;
}

/* One write, so that the job's own output does not get between the lines. */
static void diagnosis_print(const struct watched_job *job)
{
    struct diagnosis diagnosis = diagnosis_of(job);
    json_t *lines = diagnosis_explain(&diagnosis, false);
    size_t size = (json_array_size(lines) + 1) * (PRINT_LINE_SIZE + 16);
    char *text = allocate(size, 1);
    for (size_t i = 0; i < json_array_size(lines); i++)
        text_append(text, size, "muster: %s\n", json_string_value(json_array_get(lines, i)));
    if (diagnosis.state >= JOB_LATE) /* The job may have moved on while stacks were taken. */
        fputs(text, stderr);
    free(text);
    json_decref(lines);
    diagnosis_free(&diagnosis);
}

/* A job that was stopped as a whole, as by Ctrl-Z, is not late. */
static bool job_is_suspended(const struct watched_job *job)
{
    for (rank_id rank = 0; rank < job->size; rank++)
        if (job->ranks[rank].log &&
            job->ranks[rank].log->seat->state == MUSTER__SEAT__STATE__RUNNING)
            return false;
    return true;
}

static void stall_check(struct monitor *monitor)
{
    struct job_fetcher fetcher = fetcher_of(monitor, false);
    struct watched_job job;
    bool is_there = job_request(&fetcher, monitor->job_to_check, 0, &job);
    monitor->job_to_check[0] = '\0';
    if (is_there && job_state_of(&job) >= JOB_LATE && !job_is_suspended(&job)) {
        fetcher.tells_late = true;
        daemon_poll(monitor, job.name, false);
        job_get_stacks(&fetcher, &job, stacks_serve, monitor);
        if (monitor->end != ORDER_ENDED_BADLY) /* Otherwise ending_check() tells more. */
            diagnosis_print(&job);
    }
    if (is_there)
        job_free(&job);
    job_fetcher_free(&fetcher);
}

/* Whether a rank on this host has paused. If none has, the other hosts need not be asked. */
static bool has_paused_here(const struct monitor *monitor)
{
    struct response response;
    bool has = false;
    if (request_status(fetcher_of(monitor, true).socket, monitor->job, &response) != MUSTER_OK)
        return false;
    for (size_t i = 0; i < response.watched_count; i++)
        for (size_t rank = 0; rank < response.watched[i]->n_ranks; rank++)
            has |= response.watched[i]->ranks[rank]->still_ms >= DIAGNOSIS_PAUSE_NS / NS_PER_MS;
    response_free(&response);
    return has;
}

/* Takes the stacks of a job that stands still, since after the SIGTERM nobody can. */
static void termination_prepare(struct monitor *monitor)
{
    struct job_fetcher fetcher = fetcher_of(monitor, true);
    struct watched_job job;
    if (monitor->daemon >= 0 && *monitor->job && has_paused_here(monitor) &&
        job_request(&fetcher, monitor->job, 0, &job)) {
        if (job_state_of(&job) >= JOB_QUIET) {
            fetcher.with_stacks = true;
            job_refresh(&fetcher, &job);
            daemon_poll(monitor, "", false);
        }
        job_free(&job);
    }
    job_fetcher_free(&fetcher);
    monitor->terminating_ns = 0;
    send(monitor->wrapper, "", 1, MSG_NOSIGNAL);
}

/* Whether a rank has gone of which the daemon may yet learn that it ended badly. */
static bool may_yet_fail(const struct watched_job *job, const struct monitor *monitor)
{
    const Muster__WatchedJob *part = job->hosts->part;
    for (size_t i = 0; i < part->n_ranks; i++) {
        const Muster__WatchedRank *rank = part->ranks[i];
        if (rank->seat->state == MUSTER__SEAT__STATE__DEAD && !rank->ended_badly &&
            !rank->failed_ns)
            return true;
    }
    return !monitor->setup.attached && job->is_open && job_state_of(job) < JOB_MISMATCH;
}

/* A wrapper knows that its command failed, so only the monitor whose turn it is need look. An
 * attached one must look first. */
static void ending_check(struct monitor *monitor)
{
    struct job_fetcher fetcher = fetcher_of(monitor, true);
    struct watched_job job;
    bool is_attached = monitor->setup.attached != 0;
    if (monitor->daemon >= 0 && *monitor->job && (is_attached || daemon_poll(monitor, "", true)) &&
        job_request(&fetcher, monitor->job, 0, &job)) {
        uint64_t until_ns = clock_monotonic_ns() + STATUS_TIMEOUT_NS;
        while (may_yet_fail(&job, monitor) && clock_monotonic_ns() < until_ns) {
            clock_sleep(20 * NS_PER_MS);
            job_refresh(&fetcher, &job);
        }
        if (job_state_of(&job) >= JOB_MISMATCH &&
            (!is_attached || daemon_poll(monitor, "", true))) {
            fetcher.tells_ending = true;
            fetcher.history = WATCH_LOG_LENGTH;
            job_refresh(&fetcher, &job);
            diagnosis_print(&job);
        }
        job_free(&job);
    }
    job_fetcher_free(&fetcher);
}

/* The monitor's life */

static void nothing_watched_say(void)
{
    struct string lacking = adapters_lacking();
    print_stderr(NOTHING_WATCHED "%s%s", *lacking.text ? ". This install has no adapter for " : "",
                 lacking.text);
}

static bool is_found_by_clients(const char *socket)
{
    char own[SOCKET_PATH_SIZE];
    const char *named = getenv("MUSTER_SOCKET");
    socket_user_path(own);
    return named && *named ? !strcmp(socket, named)
                           : !strcmp(socket, own) || !strcmp(socket, SOCKET_SYSTEM_PATH) ||
                                 socket_is_named(socket, SOCKET_SLURM_PREFIX);
}

/* Gets a daemon, and then tells the wrapper to go on. */
static void monitor_prepare(struct monitor *monitor)
{
    char error[SOCKET_ERROR_SIZE];
    bool may_move = !monitor->setup.attached; /* A running process keeps its environment. */
    if (may_move)
        job_daemon_choose(&monitor->own, &monitor->setup.meeting);
    const struct meeting *meeting = &monitor->setup.meeting;
    if (*monitor->own.socket && meeting->spans_hosts && !*monitor->own.names &&
        !getenv("MUSTER_STORE"))
        monitor_say_once(meeting->is_launched
                             ? "this job spans hosts, but has no name that all of them share; set "
                               "MUSTER_JOB to a name that only this run has"
                             : "this job spans hosts, but does not say which is the first; give "
                               "--first-host, or set MUSTER_STORE");
    memcpy(monitor->socket, monitor->own.socket, sizeof monitor->socket);
    if (*monitor->own.socket && job_daemon_get(&monitor->own, &monitor->daemon, error)) {
        monitor_say_once(error);
        monitor->own.socket[0] = '\0';
    }
    if (!*monitor->own.socket &&
        daemon_get(may_move, &monitor->daemon, monitor->socket, error) != MUSTER_OK) {
        monitor->daemon = -1;
        monitor->socket[0] = '\0';
        daemon_lose(monitor, error);
    }
    daemon_poll(monitor, "", false);
    const char *socket = is_found_by_clients(monitor->socket) ? "" : monitor->socket;
    send(monitor->wrapper, socket, strlen(socket) + 1, MSG_NOSIGNAL);
    if (monitor->setup.attached) {
        close(monitor->wrapper);
        monitor->wrapper = -1;
    }
}

/* A job's own daemon and its store end with the host's last command, once no other host needs them.
 */
static void own_daemon_leave(struct monitor *monitor)
{
    uint64_t start_ns = clock_monotonic_ns();
    monitor->is_leaving = true;
    for (daemon_poll(monitor, "", false); monitor->must_stay; daemon_poll(monitor, "", false)) {
        uint64_t stayed_ns = clock_monotonic_ns() - start_ns;
        bool may_stay =
            monitor->end == ORDER_ENDED_WELL && send(monitor->wrapper, "", 1, MSG_NOSIGNAL) == 1;
        if (!may_stay && stayed_ns > BAD_END_STAY_NS)
            break;
        if (stayed_ns > STAY_NOTICE_NS)
            notice_say(monitor,
                       "the command has ended, but other hosts' barriers may still need this one");
        clock_sleep(10 * NS_PER_MS);
    }
    if (!monitor->is_last)
        return;
    struct ucred peer = { 0 };
    getsockopt(monitor->daemon, SOL_SOCKET, SO_PEERCRED, &peer, &(socklen_t){ sizeof peer });
    struct process daemon = process_identify(peer.pid);
    close(monitor->daemon);
    for (uint64_t until_ns = clock_monotonic_ns() + HURRIED_REPLY_TIMEOUT_NS;
         process_state(daemon) != PROCESS_GONE && clock_monotonic_ns() < until_ns;)
        clock_sleep(NS_PER_MS);
}

static void monitor_run(struct monitor *monitor)
{
    /* The turn is taken now, since the ranks' monitors end at different times. */
    bool may_say_nothing_watched = monitor->setup.expects_ranks && turn_claim(NOTHING_WATCHED);
    monitor_prepare(monitor);
    do {
        if (monitor->terminating_ns)
            termination_prepare(monitor);
        else if (*monitor->job_to_check)
            stall_check(monitor);
        else
            wrapper_listen(monitor, -1, POLL_EVERY_MS);
        if (monitor->daemon < 0 && !monitor->end && !monitor->terminating_ns)
            daemon_reconnect(monitor);
        daemon_poll(monitor, "", false);
    } while (!monitor->end);
    daemon_poll(monitor, "", false); /* The last may have been answered before the end. */
    if (monitor->end == ORDER_ENDED_BADLY)
        ending_check(monitor);
    if (may_say_nothing_watched && !*monitor->job && !monitor->has_lost_daemon &&
        !json_object_size(monitor->said) && monitor->end != ORDER_NOT_STARTED)
        nothing_watched_say();
    if (*monitor->own.socket && monitor->setup.meeting.spans_hosts)
        own_daemon_leave(monitor);
}

/* In the forked child. It leaves the job's process group, so that it outlives a kill of that. */
__attribute__((noreturn)) static void monitor_main(struct monitor monitor)
{
    sigset_t all;
    sigfillset(&all); /* Blocking SIGTTOU allows writing to the terminal from the background. */
    sigprocmask(SIG_BLOCK, &all, NULL);
    signal(SIGCHLD, SIG_DFL);
    setpgid(0, 0);
    prctl(PR_SET_NAME, string_format(NAME_FORMAT, (uint32_t)monitor.id).text);
    descriptors_let_go(&monitor.wrapper, 1);
    monitor.said = allocated(json_object());
    monitor_run(&monitor);
    json_decref(monitor.said);
    _exit(EXIT_OK);
}

bool monitor_start(const struct monitor_setup *setup, int signals, struct monitor_link *out)
{
    struct monitor monitor = { .setup = *setup, .daemon = -1 };
    if (setup->attached)
        monitor.attached = process_identify(setup->attached);
    if (getrandom(&monitor.id, sizeof monitor.id, GRND_NONBLOCK) != sizeof monitor.id)
        monitor.id = hash_number(clock_wall_ns(), (uint64_t)getpid());
    monitor.id |= 1;
    int ends[2];
    bool has_ends = socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends) == 0;
    launcher_pid = setup->attached ? process_parent(setup->attached) : getppid();
    *out = (struct monitor_link){ .fd = -1, .pid = has_ends ? fork() : -1 };
    if (out->pid == 0) {
        monitor.wrapper = ends[1];
        monitor_main(monitor);
    }
    if (out->pid < 0)
        print_stderr("nothing is watched, since no monitor can be started: %s", strerror(errno));
    if (has_ends)
        close(ends[1]);
    if (has_ends && out->pid < 0)
        close(ends[0]);
    if (out->pid < 0)
        return false;
    out->fd = ends[0];
    snprintf(out->variable, sizeof out->variable, "%" PRIx64 " %d %" PRIu64, monitor.id, out->pid,
             process_namespace("pid"));
    struct pollfd sources[] = { { out->fd, POLLIN, 0 }, { signals, POLLIN, 0 } };
    if (poll(sources, 2,
             setup->meeting.spans_hosts ? SPANNING_START_TIMEOUT_MS : START_TIMEOUT_MS) > 0 &&
        sources[0].revents && read(out->fd, out->socket, sizeof out->socket - 1) < 0)
        out->socket[0] = '\0';
    return true;
}

bool monitor_is_inherited(void)
{
    char *text = getenv(BINDING_EXEC), name[32];
    if (!text)
        return false;
    uint64_t id = strtoull(text, &text, 16);
    pid_t pid = (pid_t)strtol(text, &text, 10);
    /* Launchers copy the variable to other hosts, where its pid is another process's. */
    path_read_start(string_format("/proc/%d/comm", pid).text, name, sizeof name);
    return !strcmp(first_line(name), string_format(NAME_FORMAT, (uint32_t)id).text) &&
           kill(pid, 0) == 0 && process_state((struct process){ .pid = pid }) != PROCESS_GONE;
}
