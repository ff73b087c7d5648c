/* Works out which rank of a watched job went first. The times alone do not tell: a rank reports an
 * exception at once, but the daemon sees a death no sooner than the peers that raise because of
 * it. */
#include <string.h>
#include <sys/param.h>

#include "cli/lib/diagnosis.h"

/* Ranks that end in the same way within this time were probably ended together. */
#define TOGETHER_NS (100 * NS_PER_MS)

/* How long after a peer's exception the death that caused it may be seen. A launcher may send
 * SIGTERM as soon as it learns of an exception, so such a death gets less time. */
#define DEATH_SEEN_WITHIN_NS NS_PER_S
#define SIGTERM_SEEN_WITHIN_NS (20 * NS_PER_MS)
#define SIGTERM_HOW "signal 15 "

static bool has_failed(const Muster__WatchedRank *rank)
{
    return rank && (rank->failed_ns || rank->ended_badly) && rank_departure_ns(rank);
}

/* The bound on the error of a difference between two ranks' times. A larger one than this is no
 * use. */
static uint64_t clock_error_ns(const struct watched_job *job, rank_id a, rank_id b)
{
    const struct job_host *first = job->ranks[a].host, *second = job->ranks[b].host;
    return first == second ? 0 : MIN(first->error_ns + second->error_ns, NS_PER_S);
}

/* Whether `raiser` was in a call that needed `other`, so that other's end can have made it fail. */
static bool depended_on(const struct watched_job *job, rank_id raiser, rank_id other)
{
    const Muster__WatchedRank *own = job->ranks[raiser].log;
    bool ended_well = !has_failed(job->ranks[other].log);
    bool did = !ended_well && own->transfer && own->transfer->peer == (int32_t)other;
    for (size_t i = 0; i < job->group_count; i++) {
        const struct group_member *mine = group_member_find(&job->groups[i], raiser),
                                  *theirs = group_member_find(&job->groups[i], other);
        if (!mine)
            continue;
        const Muster__WatchedGroup *log = mine->log;
        if (theirs && theirs->log->entered > log->entered)
            return false; /* The other rank waited for this one. */
        if (ended_well)
            did |= theirs && log->entered > theirs->log->entered;
        else
            did |= log->entered > MAX(log->finished, log->unseen_end) ||
                   (theirs && log->entered > theirs->log->finished);
    }
    return did;
}

/* The rank that went without a word and so made `raiser` fail, or NO_RANK. A launcher ends ranks
 * only once one has gone, so it must have gone before every rank that raised. */
static rank_id silent_cause_find(const struct watched_job *job, rank_id raiser)
{
    rank_id cause = NO_RANK;
    uint64_t before_ns = UINT64_MAX, raised_ns = job->ranks[raiser].log->failed_ns;
    for (rank_id rank = 0; rank < job->size; rank++) {
        const Muster__WatchedRank *log = job->ranks[rank].log;
        if (log && log->failed_ns && log->gone_ns)
            before_ns = MIN(before_ns, log->gone_ns);
    }
    for (rank_id rank = 0; rank < job->size; rank++) {
        const Muster__WatchedRank *log = job->ranks[rank].log;
        if (!log || log->failed_ns || !log->gone_ns || log->gone_ns > before_ns)
            continue;
        bool got_sigterm = strncmp(log->how, SIGTERM_HOW, strlen(SIGTERM_HOW)) == 0;
        uint64_t within_ns = got_sigterm ? SIGTERM_SEEN_WITHIN_NS : DEATH_SEEN_WITHIN_NS;
        if (log->gone_ns <= raised_ns + within_ns + clock_error_ns(job, raiser, rank) &&
            depended_on(job, raiser, rank)) {
            cause = rank;
            before_ns = log->gone_ns;
        }
    }
    return cause;
}

struct first_to_go first_to_go_find(const struct watched_job *job)
{
    struct first_to_go first = { .rank = NO_RANK };
    uint64_t first_ns = UINT64_MAX;
    for (rank_id rank = 0; rank < job->size; rank++) {
        const Muster__WatchedRank *log = job->ranks[rank].log;
        if (has_failed(log) && rank_departure_ns(log) < first_ns) {
            first.rank = rank;
            first_ns = rank_departure_ns(log);
        }
    }
    if (first.rank == NO_RANK)
        return first;
    rank_id cause =
        job->ranks[first.rank].log->failed_ns ? silent_cause_find(job, first.rank) : NO_RANK;
    first.rank = cause != NO_RANK ? cause : first.rank;
    rank_set_put(&first.ranks, first.rank, true);

    const Muster__WatchedRank *own = job->ranks[first.rank].log;
    for (rank_id rank = 0; rank < job->size; rank++) {
        const Muster__WatchedRank *log = job->ranks[rank].log;
        if (!log || rank == first.rank)
            continue;
        if (!has_failed(log))
            first.stands_out |= !rank_is_gone(log);
        else if (strcmp(log->how, own->how) != 0)
            first.stands_out = true;
        else if (rank_departure_ns(log) <=
                 rank_departure_ns(own) + TOGETHER_NS + clock_error_ns(job, first.rank, rank))
            rank_set_put(&first.ranks, rank, true);
    }
    first.stands_out |= rank_set_count(&first.ranks) == 1;
    return first;
}
