#include "cli/launch.h"

#include <errno.h>
#include <inttypes.h>
#include <signal.h>
#include <string.h>
#include <sys/random.h>
#include <sys/wait.h>
#include <unistd.h>

#include "cli/ask.h"
#include "cli/command.h"
#include "cli/guard.h"
#include "cli/print.h"
#include "cli/process.h"
#include "cli/strays.h"
#include "client/binding.h"
#include "proto/limit.h"

#define WATCH_EVERY_NS (20 * NS_PER_MS)
#define KILL_AFTER_NS (5 * NS_PER_S)
#define NEVER UINT64_MAX

/* After a failure, ranks that wait learn of it from their barrier and end by themselves. These
 * steps are for those that do not. */
enum next_step {
    ABORT_BARRIERS, /* Halfway through the grace. The failed rank may never have joined. */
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
            print_error("cannot run '%s': %s", ranks->launch->argv[0], strerror(-pid));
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

    /* A rank that reports another's death can be gone first, and most such ranks exit with 1. */
    int status = child_status(wait_status);
    bool is_first = ranks->status == 0;
    if (!is_first && (ranks->status != 1 || status == 1 || ranks->were_signalled))
        return;
    ranks->status = status;
    memcpy(ranks->failure, what, sizeof what);
    if (!launch->is_quiet && !ranks->were_signalled)
        print_error("%s", what);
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
        request_abort(NULL, &abort, &response); /* Fails if no barrier is open, which is as good. */
        ranks->next_step = SEND_SIGTERM;
        ranks->next_step_ns =
            launch->is_under_mps ? NEVER : clock_monotonic_ns() + launch->grace_ns / 2;
    } else if (ranks->next_step == SEND_SIGTERM) {
        if (!launch->is_quiet && *ranks->failure)
            print_error("ending the ranks that still run; --grace gives them longer");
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
        print_error("waiting for the ranks to finish, since a kill under MPS can hang the card");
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
