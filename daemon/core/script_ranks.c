/* Ranks that are scripts. Each `muster wait` is a process and a barrier of its own, so an abort
 * between two waits would find nothing to break. This file remembers the scripts, and fails the
 * next wait of each. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <sys/queue.h>

#include "common/util/clock.h"
#include "daemon/core/core.h"
#include "proto/limit.h"

#define COUNT_PER_USER 1024
#define DEPTH_MAX 8

/* An abort stays pending for a script's next wait for this long, or for the script's timeout if
 * that is longer. It must expire, since the script may be a shell that lives on and starts a new
 * job. */
#define ABORT_LASTS_MS 600000

struct script_rank {
    LIST_ENTRY(script_rank) link;
    uid_t uid;
    uint32_t rank;
    struct process script;
    struct process opener; /* The process of the script's newest wait. */
    uint64_t timeout_ms;   /* That wait's timeout. */
    uint64_t aborted_until_ns;
    char job[LIMIT_NAME + 1];
    char slurm_job[SLURM_JOB_SIZE];
    char name[LIMIT_NAME + 1]; /* The barrier that was aborted. Empty: all. */
    char reason[LIMIT_REASON + 1];
};

/* Unlinks and returns the rank's entry. If there is none and the user has too many entries, does so
 * with the user's oldest, for reuse. Otherwise NULL. */
static struct script_rank *rank_take(struct core *core, uid_t uid, const char *job, uint32_t rank)
{
    struct script_rank *found = LIST_FIRST(&core->script_ranks);
    for (size_t count = 0; found; found = LIST_NEXT(found, link))
        if (found->uid == uid &&
            ((found->rank == rank && !strcmp(found->job, job)) || ++count == COUNT_PER_USER))
            break;
    if (found)
        LIST_REMOVE(found, link);
    return found;
}

const char *script_ranks_record(struct core *core, uid_t uid, struct process opener,
                                const Muster__Open *open, uint64_t timeout_ms)
{
    if (!open->script_depth || open->incarnation)
        return NULL;
    pid_t pid = opener.pid;
    for (uint32_t depth = 0; depth < MIN(open->script_depth, DEPTH_MAX); depth++)
        pid = process_parent(pid);
    struct process script = process_identify(pid);
    uint32_t number = open->job_ranks ? open->job_rank : open->rank;

    struct script_rank *rank = rank_take(core, uid, open->job, number);
    if (!rank && !(rank = calloc(1, sizeof *rank)))
        return NULL;
    /* Scripts outside the daemon's pid namespace all have pid 0, and count as the same. */
    bool is_same = rank->rank == number && !strcmp(rank->job, open->job) &&
                   rank->script.pid == script.pid && rank->script.start_ticks == script.start_ticks;
    if (!is_same) {
        *rank = (struct script_rank){ .uid = uid, .rank = number, .script = script };
        snprintf(rank->job, sizeof rank->job, "%s", open->job);
        snprintf(rank->slurm_job, sizeof rank->slurm_job, "%s", open->slurm_job);
    }
    rank->opener = opener;
    rank->timeout_ms = timeout_ms;
    LIST_INSERT_HEAD(&core->script_ranks, rank, link);
    if (clock_monotonic_ns() > rank->aborted_until_ns ||
        (rank->name[0] && strcmp(rank->name, open->name) != 0))
        return NULL;
    rank->aborted_until_ns = 0;
    return rank->reason;
}

bool script_ranks_abort(struct core *core, uid_t uid, const Muster__Abort *abort, bool is_remote)
{
    bool has_found = false;
    for (struct script_rank *rank = LIST_FIRST(&core->script_ranks); rank;
         rank = LIST_NEXT(rank, link)) {
        if (rank->uid != uid || !abort->job[0] ||
            !job_is_wanted(abort->job, is_remote ? "" : rank->job, rank->slurm_job) ||
            process_state(rank->script) == PROCESS_GONE)
            continue;
        has_found = true;
        rank->aborted_until_ns =
            clock_monotonic_ns() + MAX(rank->timeout_ms, ABORT_LASTS_MS) * NS_PER_MS;
        snprintf(rank->name, sizeof rank->name, "%s", abort->name);
        snprintf(rank->reason, sizeof rank->reason, "%s", abort->reason);
    }
    return has_found;
}

void script_ranks_clear_abort(struct core *core, struct process opener)
{
    const struct script_rank *told = LIST_FIRST(&core->script_ranks);
    while (told && !process_is_same(told->opener, opener))
        told = LIST_NEXT(told, link);
    /* One script may run the waits of several ranks. */
    for (struct script_rank *rank = LIST_FIRST(&core->script_ranks); rank && told;
         rank = LIST_NEXT(rank, link))
        if (rank == told ||
            (process_is_same(rank->script, told->script) && !strcmp(rank->job, told->job)))
            rank->aborted_until_ns = 0;
}
