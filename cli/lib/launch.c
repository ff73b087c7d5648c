/* Runs the ranks of one job: starts them, passes signals on, and ends whatever is left after a
 * failure. Also a private MPS, for ranks that share a card. */
#include <errno.h>
#include <inttypes.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/random.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "cli/lib/launch.h"
#include "client/binding.h"

#define ORPHANS_AT_A_TIME 1024

/* Orphans are processes that ranks start and leave behind. */
struct orphans {
    pid_t earlier_children[8]; /* Children from before the ranks, such as a daemon. Not orphans. */
    size_t earlier_count;
};

/* From now on, orphans among this process's descendants become its children. */
static void orphans_adopt(struct orphans *orphans)
{
    orphans->earlier_count =
        children_list(orphans->earlier_children, sizeof orphans->earlier_children / sizeof(pid_t));
    prctl(PR_SET_CHILD_SUBREAPER, 1);
}

/* Sends the signal to each orphan, and reaps any child that has ended. Returns whether orphans may
 * be left. */
static bool orphans_signal(const struct orphans *orphans, int number)
{
    pid_t children[ORPHANS_AT_A_TIME];
    size_t count = children_list(children, ORPHANS_AT_A_TIME);
    bool found = false;
    for (size_t i = 0; i < count; i++) {
        bool is_orphan = true;
        for (size_t other = 0; other < orphans->earlier_count; other++)
            is_orphan &= children[i] != orphans->earlier_children[other];
        found |= is_orphan && kill(children[i], number) == 0;
    }
    while (waitpid(-1, NULL, WNOHANG) > 0)
        found = true; /* The orphan's own children may have been adopted since the listing. */
    return found;
}

/* Sends the orphans the signal `first` once, and then `again` until none is left. Signal 0 only
 * checks for them. Returns false at the timeout. */
static bool orphans_end(const struct orphans *orphans, int first, int again, uint64_t timeout_ns)
{
    uint64_t deadline_ns = clock_monotonic_ns() + timeout_ns;
    for (int number = first; orphans_signal(orphans, number); number = again) {
        if (clock_monotonic_ns() > deadline_ns)
            return false;
        clock_sleep(10 * NS_PER_MS);
    }
    return true;
}

/* Stops adopting orphans. With may_kill, first ends those that there are. */
static void orphans_finish(const struct orphans *orphans, bool may_kill)
{
    /* First a short wait with no signal, in which a `tee` on a rank's output can finish. */
    if (may_kill && !orphans_end(orphans, 0, 0, 500 * NS_PER_MS) &&
        !orphans_end(orphans, SIGTERM, 0, 2 * NS_PER_S))
        orphans_end(orphans, SIGKILL, SIGKILL, 10 * NS_PER_S);
    prctl(PR_SET_CHILD_SUBREAPER, 0);
}

/* The ranks */

#define WATCH_EVERY_NS (20 * NS_PER_MS)
#define KILL_AFTER_NS (5 * NS_PER_S)
#define NEVER UINT64_MAX

/* After a rank fails, those that wait at a barrier learn of it there and end by themselves. These
 * steps, in order, end the ranks that do not. */
enum next_step {
    ABORT_BARRIERS, /* Halfway through grace_ns, in case the failed rank never joined. */
    SEND_SIGTERM,
    SEND_SIGKILL
};

struct ranks {
    const struct launch *launch;
    pid_t pids[LIMIT_SEATS];
    int running;
    int status;
    char failure[LIMIT_REASON + 1];
    bool were_signalled;
    enum next_step next_step;
    uint64_t next_step_ns;
};

struct launch launch_of(const char *const *argv, const char *job, int ranks)
{
    return (struct launch){ .argv = argv,
                            .job = job,
                            .ranks = ranks,
                            .out_fd = STDOUT_FILENO,
                            .error_fd = STDERR_FILENO,
                            .grace_ns = LAUNCH_GRACE_S * NS_PER_S };
}

char *launch_name_job(const char *stem, char job[LAUNCH_JOB_SIZE])
{
    uint32_t nonce; /* Pids repeat, over time and across containers. */
    if (getrandom(&nonce, sizeof nonce, GRND_NONBLOCK) != sizeof nonce)
        nonce = (uint32_t)clock_wall_ns();
    snprintf(job, LAUNCH_JOB_SIZE, "%.32s-%d-%06" PRIx32, stem, getppid(), nonce & 0xffffff);
    return job;
}

static void signal_all(struct ranks *ranks, int number)
{
    for (int rank = 0; rank < ranks->launch->ranks && !ranks->launch->is_under_mps; rank++) {
        if (ranks->pids[rank])
            kill(ranks->pids[rank], number);
    }
}

static pid_t start_rank(const struct launch *launch, int rank)
{
    char rank_is[32], ranks_is[32], job_is[LIMIT_NAME + 32];
    char inherited[BINDING_INHERITED_SIZE], inherited_is[BINDING_INHERITED_SIZE + 32];
    snprintf(rank_is, sizeof rank_is, "MUSTER_RANK=%d", rank);
    snprintf(ranks_is, sizeof ranks_is, "MUSTER_RANKS=%d", launch->ranks);
    snprintf(job_is, sizeof job_is, "MUSTER_JOB=%s", launch->job);
    snprintf(inherited_is, sizeof inherited_is, BINDING_INHERITED "=%s",
             binding_list_inherited(launch->job, inherited));
    bool gets_input = rank == 0 && !launch->is_under_mps;
    return child_start(&(struct child_setup){
        .argv = launch->argv,
        .env = { (const char *[]){ rank_is, ranks_is, job_is, inherited_is, NULL }, launch->env },
        .streams = { gets_input ? STDIN_FILENO : CHILD_DEV_NULL, launch->out_fd, launch->error_fd },
        .group = launch->is_under_mps ? 0 : supervisor_terminal_group(),
        .dies_with_parent = !launch->is_under_mps,
    });
}

static void start_all(struct ranks *ranks)
{
    for (int rank = 0; rank < ranks->launch->ranks; rank++) {
        pid_t pid = start_rank(ranks->launch, rank);
        if (pid < 0) {
            print_stderr("cannot run '%s': %s", ranks->launch->argv[0], strerror(-pid));
            ranks->status = pid == -ENOENT ? 127 : 126; /* As a shell does. */
            ranks->next_step = SEND_SIGTERM;
            ranks->next_step_ns = 0;
            return;
        }
        ranks->pids[rank] = pid;
        ranks->running++;
    }
}

static void note_failure(struct ranks *ranks, int rank, int wait_status)
{
    const struct launch *launch = ranks->launch;
    char what[sizeof ranks->failure];
    if (WIFSIGNALED(wait_status))
        snprintf(what, sizeof what, "rank %d was ended by signal %d (%s)", rank,
                 WTERMSIG(wait_status), strsignal(WTERMSIG(wait_status)));
    else
        snprintf(what, sizeof what, "rank %d exited with status %d", rank,
                 WEXITSTATUS(wait_status));

    /* The launch's status is that of the first failure, but a later failure's status replaces a 1.
     * A 1 usually means that the rank only saw another fail, and such a rank can still be the first
     * to end. */
    int status = child_status(wait_status);
    bool is_first = ranks->status == 0;
    if (!is_first && (ranks->status != 1 || status == 1 || ranks->were_signalled))
        return;
    ranks->status = status;
    memcpy(ranks->failure, what, sizeof what);
    if (!launch->is_quiet && !ranks->were_signalled)
        print_stderr("%s", what);
    if (is_first && launch->grace_ns != NEVER)
        ranks->next_step_ns = clock_monotonic_ns() + launch->grace_ns / 2;
}

static void reap(struct ranks *ranks)
{
    int wait_status;
    for (pid_t pid; (pid = waitpid(-1, &wait_status, WNOHANG)) > 0;) {
        for (int rank = 0; rank < ranks->launch->ranks; rank++) {
            if (ranks->pids[rank] != pid)
                continue;
            ranks->pids[rank] = 0;
            ranks->running--;
            if (wait_status)
                note_failure(ranks, rank, wait_status);
        }
    }
}

static void take_next_step(struct ranks *ranks)
{
    const struct launch *launch = ranks->launch;
    if (ranks->next_step == ABORT_BARRIERS) {
        struct response response;
        Muster__Abort abort = MUSTER__ABORT__INIT;
        abort.job = (char *)launch->job;
        abort.reason = ranks->failure;
        request_abort(NULL, &abort, &response); /* If this fails, no barrier was open. */
        ranks->next_step = SEND_SIGTERM;
        ranks->next_step_ns =
            launch->is_under_mps ? NEVER : clock_monotonic_ns() + launch->grace_ns / 2;
    } else if (ranks->next_step == SEND_SIGTERM) {
        if (!launch->is_quiet && *ranks->failure)
            print_stderr("ending the ranks that still run; --grace gives them longer");
        ranks->were_signalled = true;
        signal_all(ranks, SIGTERM);
        ranks->next_step = SEND_SIGKILL;
        ranks->next_step_ns = clock_monotonic_ns() + KILL_AFTER_NS;
    } else {
        signal_all(ranks, SIGKILL);
        ranks->next_step_ns = NEVER;
    }
}

static void pass_on(struct ranks *ranks, struct forwarded_signal got)
{
    if (ranks->launch->is_under_mps)
        print_stderr("waiting for the ranks to finish, since a kill under MPS can hang the card");
    else if (!got.is_for_whole_group)
        signal_all(ranks, got.number);
    ranks->were_signalled |= got.number != SIGUSR1 && got.number != SIGUSR2;
}

int launch_run(const struct launch *launch)
{
    if (supervisor_stop_signal())
        return EXIT_SIGNAL_BASE + supervisor_stop_signal();
    struct ranks ranks = { .launch = launch, .next_step_ns = NEVER };
    struct orphans orphans;
    fflush(stdout);
    orphans_adopt(&orphans);
    start_all(&ranks);
    for (reap(&ranks); ranks.running; reap(&ranks)) {
        if (clock_monotonic_ns() >= ranks.next_step_ns)
            take_next_step(&ranks);
        if (launch->watch)
            launch->watch(launch->context, ranks.pids);
        struct forwarded_signal got = supervisor_wait(
            launch->watch ? clock_monotonic_ns() + WATCH_EVERY_NS : ranks.next_step_ns);
        if (got.number)
            pass_on(&ranks, got);
    }
    orphans_finish(&orphans, !launch->is_under_mps);
    return ranks.status;
}

/* MPS */

bool mps_may_be_on(void)
{
    /* /tmp/nvidia-mps/control is the default socket of the MPS daemon. If this user may not look
     * into that folder, assume that MPS is on. */
    return getenv("CUDA_MPS_PIPE_DIRECTORY") || access("/tmp/nvidia-mps/control", F_OK) == 0 ||
           errno == EACCES;
}

static int mps_control(const struct mps *mps, const char *option, const char *input,
                       char output[PRINT_LINE_SIZE])
{
    int status = child_capture((const char *[]){ MPS_CONTROL, option, NULL },
                               (const char *[]){ mps->pipe_is, mps->log_is, NULL }, input, output,
                               PRINT_LINE_SIZE);
    if (status < 0)
        snprintf(output, PRINT_LINE_SIZE, "%s", strerror(-status));
    first_line(output);
    return status;
}

int mps_start(struct mps *mps)
{
    char output[PRINT_LINE_SIZE];
    if (!temp_dir_create(mps->folder))
        return -EIO;
    snprintf(mps->pipe_is, sizeof mps->pipe_is, "CUDA_MPS_PIPE_DIRECTORY=%s/pipe", mps->folder);
    snprintf(mps->log_is, sizeof mps->log_is, "CUDA_MPS_LOG_DIRECTORY=%s/log", mps->folder);
    mkdir(strchr(mps->pipe_is, '=') + 1, 0700);
    mkdir(strchr(mps->log_is, '=') + 1, 0700);

    int status = mps_control(mps, "-d", "", output);
    if (status == 0)
        return 0;
    if (status != -ENOENT) {
        print_stderr("cannot start MPS: %s", output);
        mps_control(mps, NULL, "quit\n", output); /* In case MPS came up halfway. */
    }
    temp_dir_remove(mps->folder);
    return status == -ENOENT ? -ENOENT : -EIO;
}

void mps_stop(const struct mps *mps)
{
    char output[PRINT_LINE_SIZE];
    if (mps_control(mps, NULL, "quit\n", output) == 0)
        temp_dir_remove(mps->folder);
    else /* The folder stays, since it is the only way to reach that MPS. */
        print_stderr("cannot stop MPS: %s; try 'echo quit | %s " MPS_CONTROL "'", output,
                     mps->pipe_is);
}
