/* Works out who waits for whom in a watched job, and follows those waits to the ranks at their
 * root. */
#include "cli/lib/diagnosis.h"

#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

/* A rank that has waited for less than this may only be passing through, so no chain leads on. */
#define FOLLOW_AFTER_NS (100 * NS_PER_MS)

/* A wait is usual if the logs have this many that were nearly as long. One or two may be warm-up.
 */
#define USUAL_COUNT 3

static uint64_t elapsed_ns(uint64_t from_ns, uint64_t to_ns)
{
    return to_ns > from_ns ? to_ns - from_ns : 0;
}

static uint64_t rank_still_ns(const Muster__WatchedRank *rank)
{
    return rank->still_ms * NS_PER_MS;
}

/* What is usual */

struct longest {
    uint64_t ns[USUAL_COUNT]; /* Falling. */
};

static void longest_add(struct longest *longest, uint64_t ns)
{
    for (size_t i = 0; i < USUAL_COUNT; i++) {
        uint64_t shorter = MIN(ns, longest->ns[i]);
        longest->ns[i] = MAX(ns, longest->ns[i]);
        ns = shorter;
    }
}

static bool is_unusual(const struct watched_job *job, uint64_t ns, const struct longest *longest)
{
    uint64_t usual_ns = longest->ns[USUAL_COUNT - 1];
    return ns >= job->warn_after_ns || (ns >= DIAGNOSIS_PAUSE_NS && ns / 3 * 2 >= usual_ns);
}

/* The longest times between two collectives of the busiest group. */
static struct longest job_pauses(const struct watched_job *job)
{
    const Muster__WatchedGroup *busiest = NULL;
    struct longest longest = { 0 };
    for (size_t i = 0; i < job->group_count; i++)
        if (!busiest || job->groups[i].members->log->entered > busiest->entered)
            busiest = job->groups[i].members->log;
    for (size_t i = 1; busiest && i < busiest->n_times_ns; i++)
        longest_add(&longest, elapsed_ns(busiest->times_ns[i - 1], busiest->times_ns[i]));
    return longest;
}

/* The longest earlier waits of the member at the same call: for the last member to come, or, if
 * none is missing now, until its own next call. */
static struct longest earlier_waits(const struct watched_job *job, const struct job_wait *wait,
                                    const struct group_member *member)
{
    struct longest longest = { 0 };
    bool is_for_members = !rank_set_is_empty(&wait->missing);
    struct call own, other;
    for (uint64_t number = log_first_number(member->log);
         number < wait->number && member_call(job, member, number, &own); number++) {
        if (own.site != wait->call.site || own.count != wait->call.count)
            continue;
        uint64_t until_ns = 0;
        for (size_t i = 0; i < wait->group->count && is_for_members; i++)
            if (member_call(job, &wait->group->members[i], number, &other))
                until_ns = MAX(until_ns, other.time_ns);
        if (!is_for_members && member_call(job, member, number + 1, &other))
            until_ns = other.time_ns;
        longest_add(&longest, elapsed_ns(own.time_ns, until_ns));
    }
    return longest;
}

/* The wait of one group */

/* Whether the rank is a member that has not yet opened the group. If its process has no room for
 * more groups, or cannot watch all, it may be in the group without a log. */
static bool has_not_opened(const struct watched_job *job, const struct job_group *group,
                           rank_id rank)
{
    const Muster__WatchedRank *log = job->ranks[rank].log;
    return log && log->n_groups < WATCH_GROUPS && !log->n_notices &&
           !group_member_find(group, rank);
}

enum absence wait_absence(const struct watched_job *job, const struct job_wait *wait, rank_id rank)
{
    if (!wait->group)
        return job->ranks[rank].log ? ABSENT_NOT_ENTERED : ABSENT_UNSEEN;
    const struct group_member *member = group_member_find(wait->group, rank);
    if (!member)
        return has_not_opened(job, wait->group, rank) ? ABSENT_NOT_ENTERED : ABSENT_UNSEEN;
    return member->log->entered < wait->number   ? ABSENT_NOT_ENTERED
           : member->log->started < wait->number ? ABSENT_ENQUEUED
                                                 : ABSENT_HALTED;
}

/* The newest collective that all members have got to. */
static uint64_t group_floor(const struct watched_job *job, const struct job_group *group)
{
    uint64_t floor = UINT64_MAX;
    for (size_t i = 0; i < group->count; i++)
        floor = MIN(floor, group->members[i].log->started);
    RANK_SET_FOR_EACH (rank, &group->ranks)
        floor = has_not_opened(job, group, rank) ? 0 : floor;
    return floor;
}

/* Whether the rank cannot go on with a collective that it has entered. A rank that was killed after
 * a long wait is not: it was waiting like the others. */
static bool is_halted(const struct diagnosis *diagnosis, rank_id rank)
{
    const Muster__WatchedRank *log = diagnosis->job->ranks[rank].log;
    return log->seat->state == MUSTER__SEAT__STATE__STOPPED ||
           (diagnosis->first.stands_out && rank_set_has(&diagnosis->first.ranks, rank) &&
            !log->failed_ns && rank_still_ns(log) < diagnosis->job->warn_after_ns);
}

enum wait_kind {
    FOR_ABSENT, /* Some member has not got to the collective. */
    FOR_HALTED, /* All have got there, and one of them is halted. */
    FOR_NOBODY  /* All have got there. */
};

/* The collective in which the member waits in that way, or 0. Where ends go unseen, a collective is
 * taken to have finished once all members have got there. */
static uint64_t member_waits_in(const struct diagnosis *diagnosis,
                                const struct group_member *member, uint64_t floor,
                                enum wait_kind kind)
{
    const Muster__WatchedRank *rank = diagnosis->job->ranks[member->rank].log;
    const Muster__WatchedGroup *log = member->log;
    bool has_failed = rank->failed_ns || rank->ended_badly;
    if (!has_failed &&
        (log->is_closed || (rank_is_gone(rank) && (diagnosis->job->is_open || kind != FOR_ABSENT))))
        return 0;
    if (kind == FOR_HALTED)
        return log->finished < floor && !is_halted(diagnosis, member->rank) ? floor : 0;
    uint64_t done = MAX(log->finished, kind == FOR_ABSENT ? floor : log->unseen_end);
    if (log->started > done)
        return done + 1;
    /* A call that gave up with an error may have been logged as finished. */
    return kind == FOR_ABSENT && rank->failed_ns && log->started > floor ? log->started : 0;
}

/* A rank that goes on with other calls does not wait, whatever it has left unfinished. */
static uint64_t member_waited_ns(const struct watched_job *job, const struct group_member *member,
                                 uint64_t number, uint64_t entered_ns)
{
    const struct job_rank *rank = &job->ranks[member->rank];
    uint64_t still_ns = rank_still_ns(rank->log), departure_ns = rank_departure_ns(rank->log);
    uint64_t seen_ns = rank->log->gone_ns ? rank->log->gone_ns : rank->host->part->described_ns;
    if (member->log->finished >= number)
        return entered_ns ? elapsed_ns(entered_ns + still_ns, seen_ns) : 0;
    return departure_ns && entered_ns ? MIN(still_ns, elapsed_ns(entered_ns, departure_ns))
                                      : still_ns;
}

static void missing_find(const struct diagnosis *diagnosis, enum wait_kind kind,
                         struct job_wait *wait)
{
    const struct job_group *group = wait->group;
    struct rank_set unseen = { 0 };
    RANK_SET_FOR_EACH (rank, &group->ranks) {
        enum absence absence = wait_absence(diagnosis->job, wait, rank);
        if (absence == ABSENT_UNSEEN)
            rank_set_put(&unseen, rank, true);
        else if (absence != ABSENT_HALTED ||
                 (kind == FOR_HALTED && is_halted(diagnosis, rank) &&
                  group_member_find(group, rank)->log->finished < wait->number))
            rank_set_put(&wait->missing, rank, true);
    }
    if (rank_set_is_empty(&wait->missing) && kind == FOR_NOBODY)
        wait->missing = unseen;
    wait->unknown = group->size - rank_set_count(&group->ranks);
}

static bool group_wait_find(const struct diagnosis *diagnosis, const struct job_group *group,
                            enum wait_kind kind, struct job_wait *wait)
{
    const struct watched_job *job = diagnosis->job;
    const struct group_member *end = group->members + group->count, *longest = NULL;
    uint64_t floor = group_floor(job, group);
    *wait = (struct job_wait){ .group = group, .number = UINT64_MAX };
    for (const struct group_member *member = group->members; member < end; member++) {
        uint64_t number = member_waits_in(diagnosis, member, floor, kind);
        wait->number = number ? MIN(wait->number, number) : wait->number;
    }
    for (const struct group_member *member = group->members; member < end; member++) {
        uint64_t number = member_waits_in(diagnosis, member, floor, kind);
        struct call call = { .site = rank_site(NULL, 0) };
        if (!number)
            continue;
        member_call(job, member, wait->number, &call);
        uint64_t waited_ns = member_waited_ns(job, member, number, call.time_ns);
        if (waited_ns < MIN(FOLLOW_AFTER_NS, job->warn_after_ns))
            continue;
        rank_set_put(&wait->waiting, member->rank, true);
        if (!longest || waited_ns > wait->waited_ns) {
            longest = member;
            wait->call = call;
            wait->waited_ns = waited_ns;
        }
    }
    if (!longest)
        return false;
    missing_find(diagnosis, kind, wait);
    struct longest earlier = earlier_waits(job, wait, longest);
    wait->is_unusual = is_unusual(job, wait->waited_ns, &earlier);
    return kind != FOR_HALTED || !rank_set_is_empty(&wait->missing);
}

/* All waits */

struct waits {
    struct job_wait *all;
    size_t count;
};

static void waits_add(struct waits *waits, const struct job_wait *wait)
{
    if ((waits->count & (waits->count + 1)) == 0) /* Doubles the room when it is full. */
        waits->all = reallocate(waits->all, 2 * waits->count + 1, sizeof *wait);
    waits->all[waits->count++] = *wait;
}

/* A receive from any rank leads nowhere, so its rank can be a root. */
static void transfers_add(const struct watched_job *job, struct waits *waits)
{
    struct longest pauses = job_pauses(job);
    for (rank_id rank = 0; rank < job->size; rank++) {
        const Muster__WatchedRank *log = job->ranks[rank].log;
        const Muster__Transfer *transfer = log ? log->transfer : NULL;
        if (!transfer || !transfer->is_under_way || transfer->peer < 0 ||
            rank_still_ns(log) < MIN(FOLLOW_AFTER_NS, job->warn_after_ns))
            continue;
        struct job_wait wait = { .call = { transfer->time_ns, 0, rank_site(log, transfer->site) },
                                 .waited_ns = rank_still_ns(log) };
        wait.is_unusual = is_unusual(job, wait.waited_ns, &pauses);
        rank_set_put(&wait.waiting, rank, true);
        rank_set_put(&wait.missing, (rank_id)transfer->peer, true);
        waits_add(waits, &wait);
    }
}

static struct waits waits_find(const struct diagnosis *diagnosis)
{
    const struct watched_job *job = diagnosis->job;
    struct waits waits = { 0 };
    struct job_wait wait;
    for (const struct job_group *group = job->groups; group < job->groups + job->group_count;
         group++)
        if (group_wait_find(diagnosis, group, FOR_ABSENT, &wait) ||
            group_wait_find(diagnosis, group, FOR_HALTED, &wait) ||
            group_wait_find(diagnosis, group, FOR_NOBODY, &wait))
            waits_add(&waits, &wait);
    transfers_add(job, &waits);
    return waits;
}

/* Following the waits, depth first. An edge is a rank that is missing at one wait and waits at
 * another. */

struct step {
    size_t wait;
    rank_id rank; /* The missing rank that is being followed. */
    size_t next;  /* The next wait to try for that rank. */
};

struct walk {
    const struct waits *waits;
    struct rank_set waiting; /* The ranks of all waits. */
    size_t *place;           /* [wait]: its place in the diagnosis plus 1, or 0 if not reached. */
    size_t *depth;           /* [wait]: its place in `path` plus 1, or 0. */
    struct step *path;
    size_t length;
};

static void walk_enter(struct walk *walk, size_t index, struct diagnosis *diagnosis)
{
    const struct job_wait *wait = &walk->waits->all[index];
    diagnosis->waits[diagnosis->wait_count++] = *wait;
    walk->place[index] = diagnosis->wait_count;
    walk->path[walk->length++] = (struct step){ index, rank_set_next(&wait->missing, 0), 0 };
    walk->depth[index] = walk->length;
    RANK_SET_FOR_EACH (rank, &wait->waiting)
        rank_set_put(&diagnosis->waiting, rank, true);
}

static void cycle_keep(const struct walk *walk, size_t from, struct diagnosis *diagnosis)
{
    diagnosis->cycle = allocate(walk->length - from, sizeof *diagnosis->cycle);
    for (const struct step *step = walk->path + from; step < walk->path + walk->length; step++)
        diagnosis->cycle[diagnosis->cycle_length++] =
            (struct cycle_link){ walk->place[step->wait] - 1, step->rank };
}

static void walk_from(struct walk *walk, size_t start, struct diagnosis *diagnosis)
{
    const struct job_wait *all = walk->waits->all;
    for (walk_enter(walk, start, diagnosis); walk->length;) {
        struct step *step = &walk->path[walk->length - 1];
        if (step->rank == NO_RANK) {
            walk->depth[step->wait] = 0;
            walk->length--;
        } else if (step->next == walk->waits->count || !rank_set_has(&walk->waiting, step->rank)) {
            step->rank = rank_set_next(&all[step->wait].missing, step->rank + 1);
            step->next = 0;
        } else {
            size_t next = step->next++;
            if (!rank_set_has(&all[next].waiting, step->rank))
                continue;
            if (!walk->place[next])
                walk_enter(walk, next, diagnosis);
            else if (walk->depth[next] && !diagnosis->cycle)
                cycle_keep(walk, walk->depth[next] - 1, diagnosis);
        }
    }
}

static bool sets_meet(const struct rank_set *a, const struct rank_set *b)
{
    RANK_SET_FOR_EACH (rank, a)
        if (rank_set_has(b, rank))
            return true;
    return false;
}

/* Keeps the unusual waits and all that they lead to. */
static void waits_follow(struct diagnosis *diagnosis)
{
    struct waits waits = waits_find(diagnosis);
    struct walk walk = { .waits = &waits,
                         .place = allocate(waits.count, sizeof *walk.place),
                         .depth = allocate(waits.count, sizeof *walk.depth),
                         .path = allocate(waits.count, sizeof *walk.path) };
    struct rank_set missing = { 0 };
    diagnosis->waits = allocate(waits.count, sizeof *diagnosis->waits);
    for (size_t i = 0; i < waits.count; i++) {
        RANK_SET_FOR_EACH (rank, &waits.all[i].waiting)
            rank_set_put(&walk.waiting, rank, true);
        RANK_SET_FOR_EACH (rank, &waits.all[i].missing)
            rank_set_put(&missing, rank, true);
    }
    /* The first round starts only where a chain does, at a wait that no other leads to. */
    for (int round = 0; round < 2; round++)
        for (size_t i = 0; i < waits.count; i++)
            if (waits.all[i].is_unusual && !walk.place[i] &&
                (round || !sets_meet(&waits.all[i].waiting, &missing)))
                walk_from(&walk, i, diagnosis);
    free(walk.place);
    free(walk.depth);
    free(walk.path);
    free(waits.all);
}

/* The verdict */

/* A rank that gave up in a long wait went first, but the cause is whoever it waited for. And Ctrl-C
 * ends a hang without having caused it. */
static bool first_is_cause(const struct diagnosis *diagnosis)
{
    const struct watched_job *job = diagnosis->job;
    if (diagnosis->first.rank == NO_RANK || !diagnosis->first.stands_out)
        return false;
    const Muster__WatchedRank *log = job->ranks[diagnosis->first.rank].log;
    bool was_interrupted = !strcmp(log->how, "\"KeyboardInterrupt\"");
    for (size_t i = 0; i < diagnosis->wait_count; i++) {
        const struct job_wait *wait = &diagnosis->waits[i];
        if (wait->is_unusual && was_interrupted)
            return false;
        if (wait->is_unusual && rank_set_has(&wait->waiting, diagnosis->first.rank) &&
            (log->failed_ns || rank_still_ns(log) >= job->warn_after_ns))
            return false;
    }
    return true;
}

static void culprits_find(struct diagnosis *diagnosis)
{
    const struct mismatch *mismatch = &diagnosis->mismatch;
    if (diagnosis->state == JOB_MISMATCH) {
        for (size_t i = !mismatch->is_tie; i < mismatch->count; i++)
            RANK_SET_FOR_EACH (rank, &mismatch->sides[i].ranks)
                rank_set_put(&diagnosis->culprits, rank, true);
        return;
    }
    diagnosis->first_is_cause = first_is_cause(diagnosis);
    if (diagnosis->first_is_cause) {
        diagnosis->culprits = diagnosis->first.ranks;
        return;
    }
    for (size_t i = 0; i < diagnosis->wait_count; i++)
        RANK_SET_FOR_EACH (rank, &diagnosis->waits[i].missing)
            rank_set_put(&diagnosis->culprits, rank, !rank_set_has(&diagnosis->waiting, rank));
    if (!rank_set_is_empty(&diagnosis->culprits))
        return;
    for (size_t i = 0; i < diagnosis->cycle_length; i++)
        rank_set_put(&diagnosis->culprits, diagnosis->cycle[i].rank, true);
}

/* A tie or a cycle has several ranks at its root, of which one may have done something new. */
static void culprits_narrow(struct diagnosis *diagnosis)
{
    bool has_no_majority =
        diagnosis->state == JOB_MISMATCH
            ? diagnosis->mismatch.is_tie
            : diagnosis->cycle_length && rank_set_has(&diagnosis->culprits, diagnosis->cycle->rank);
    rank_id rank = has_no_majority ? out_of_order_rank_find(diagnosis->job) : NO_RANK;
    if (rank == NO_RANK || !rank_set_has(&diagnosis->culprits, rank))
        return;
    diagnosis->culprits = (struct rank_set){ 0 };
    rank_set_put(&diagnosis->culprits, rank, true);
    diagnosis->is_by_call_order = true;
}

static uint64_t job_still_ns(const struct watched_job *job)
{
    uint64_t still_ns = UINT64_MAX;
    for (rank_id rank = 0; rank < job->size; rank++)
        if (job->ranks[rank].log && !rank_is_gone(job->ranks[rank].log))
            still_ns = MIN(still_ns, rank_still_ns(job->ranks[rank].log));
    return still_ns == UINT64_MAX ? 0 : still_ns;
}

static enum job_state state_find(const struct diagnosis *diagnosis)
{
    const struct watched_job *job = diagnosis->job;
    struct longest pauses = job_pauses(job);
    enum job_state state = job->is_open ? JOB_RUNNING : JOB_ENDED;
    if (job->is_open && is_unusual(job, diagnosis->still_ns, &pauses))
        state = JOB_QUIET;
    for (size_t i = 0; i < diagnosis->wait_count; i++)
        state = MAX(state,
                    diagnosis->waits[i].waited_ns >= job->warn_after_ns ? JOB_LATE : JOB_WAITING);
    if (diagnosis->first.rank != NO_RANK || (job->ended_ns && diagnosis->wait_count))
        state = JOB_FAILED;
    const struct mismatch *mismatch = &diagnosis->mismatch;
    /* A job that got past a mismatch and ended has probably computed something wrong. */
    return mismatch->is_latest || (mismatch->is_unfinished && state >= JOB_QUIET) ||
                   (mismatch->count && state == JOB_ENDED)
               ? JOB_MISMATCH
               : state;
}

struct diagnosis diagnosis_of(const struct watched_job *job)
{
    struct diagnosis diagnosis = { .job = job,
                                   .still_ns = job_still_ns(job),
                                   .mismatch = mismatch_find(job),
                                   .first = first_to_go_find(job) };
    waits_follow(&diagnosis);
    diagnosis.state = state_find(&diagnosis);
    culprits_find(&diagnosis);
    culprits_narrow(&diagnosis);
    return diagnosis;
}

void diagnosis_free(struct diagnosis *diagnosis)
{
    free(diagnosis->waits);
    free(diagnosis->cycle);
    free(diagnosis->mismatch.sides);
}

const char *job_state_name(enum job_state state)
{
    static const char *const names[] = {
        [JOB_RUNNING] = "running", [JOB_ENDED] = "ended", [JOB_QUIET] = "quiet",
        [JOB_WAITING] = "waiting", [JOB_LATE] = "late",   [JOB_MISMATCH] = "mismatch",
        [JOB_FAILED] = "failed",
    };
    return names[state];
}

bool job_is_fully_watched(const struct watched_job *job)
{
    for (rank_id rank = 0; rank < job->size; rank++)
        if (!job->ranks[rank].log || job->ranks[rank].log->n_notices)
            return false;
    return job->group_count > 0 && (job->is_open || job->ended_ns);
}
