/* Finds where the members of a group made different calls. A call is its label and its count. Its
 * place is not compared, since ranks may rightly reach one collective from different lines. */
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#include "cli/lib/diagnosis.h"

/* A count of 0 fits any, so if the calls agree, *known takes on the one that has a count. */
static bool call_join(struct call *known, const struct call *other)
{
    if ((known->count && other->count && known->count != other->count) ||
        strcmp(known->site->label, other->site->label) != 0)
        return false;
    if (other->count && !known->count)
        *known = *other;
    return true;
}

static bool known_call(const struct watched_job *job, const struct group_member *member,
                       uint64_t number, struct call *out)
{
    return member_call(job, member, number, out) && *out->site->label;
}

/* Returns how many members' calls of that collective are known. */
static size_t calls_compare(const struct watched_job *job, const struct job_group *group,
                            uint64_t number, bool *differ)
{
    struct call first, other;
    size_t count = 0;
    *differ = false;
    for (size_t i = 0; i < group->count; i++)
        if (known_call(job, &group->members[i], number, count ? &other : &first))
            *differ |= count++ && !call_join(&first, &other);
    return count;
}

/* The first number above `after` that some member's log has, or 0. Logs can lie far apart. */
static uint64_t logged_after(const struct job_group *group, uint64_t after)
{
    uint64_t next = UINT64_MAX;
    for (size_t i = 0; i < group->count && next != after + 1; i++) {
        const Muster__WatchedGroup *log = group->members[i].log;
        if (log->entered > after && log->n_times_ns)
            next = MIN(next, MAX(log_first_number(log), after + 1));
    }
    return next == UINT64_MAX ? 0 : next;
}

static struct mismatch group_mismatch(const struct watched_job *job, const struct job_group *group)
{
    struct mismatch found = { 0 };
    uint64_t finished = UINT64_MAX;
    for (size_t i = 0; i < group->count; i++)
        finished = MIN(finished, group->members[i].log->finished);
    for (uint64_t number = 0; (number = logged_after(group, number));) {
        bool differ;
        if (calls_compare(job, group, number, &differ) < 2)
            continue;
        found.is_latest = differ;
        found.is_unfinished |= differ && number > finished;
        if (differ && !found.group) {
            found.group = group;
            found.number = number;
        }
    }
    return found;
}

static int side_compare(const void *left, const void *right)
{
    const struct side *a = left, *b = right;
    return a->count != b->count ? COMPARE(b->count, a->count)
                                : COMPARE(rank_set_next(&a->ranks, 0), rank_set_next(&b->ranks, 0));
}

static void sides_find(const struct watched_job *job, struct mismatch *mismatch)
{
    const struct job_group *group = mismatch->group;
    mismatch->sides = allocate(group->count, sizeof *mismatch->sides);
    for (size_t i = 0; i < group->count; i++) {
        struct call call;
        if (!known_call(job, &group->members[i], mismatch->number, &call))
            continue;
        struct side *side = mismatch->sides;
        while (side->count && !call_join(&side->call, &call))
            side++;
        if (!side->count++) {
            side->call = call;
            mismatch->count++;
        }
        rank_set_put(&side->ranks, group->members[i].rank, true);
    }
    qsort(mismatch->sides, mismatch->count, sizeof *mismatch->sides, side_compare);
    mismatch->is_tie = mismatch->sides[0].count == mismatch->sides[1].count;
}

static uint64_t mismatch_time_ns(const struct watched_job *job, const struct mismatch *mismatch)
{
    struct call call = { 0 };
    for (size_t i = 0; i < mismatch->group->count && !call.time_ns; i++)
        member_call(job, &mismatch->group->members[i], mismatch->number, &call);
    return call.time_ns;
}

/* One that the group has not got past comes first, and then the earlier. */
static bool matters_more(const struct watched_job *job, const struct mismatch *a,
                         const struct mismatch *b)
{
    int order = (a->is_latest || a->is_unfinished) - (b->is_latest || b->is_unfinished);
    return order ? order > 0 : mismatch_time_ns(job, a) < mismatch_time_ns(job, b);
}

struct mismatch mismatch_find(const struct watched_job *job)
{
    struct mismatch best = { 0 };
    for (size_t i = 0; i < job->group_count; i++) {
        struct mismatch found = group_mismatch(job, &job->groups[i]);
        if (found.group && (!best.group || matters_more(job, &found, &best)))
            best = found;
    }
    if (best.group)
        sides_find(job, &best);
    return best;
}
