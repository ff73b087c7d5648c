/* Finds the rank that left its usual order of calls. Where two ranks disagree, or waits form a
 * cycle, no majority tells who is wrong. But a job repeats its steps, and the rank that skipped or
 * changed a call has done something that it never did before. */
#include <stdlib.h>
#include <string.h>

#include "cli/lib/diagnosis.h"
#include "common/util/hash.h"

/* A call is the usual one after two others once it has followed them this often. */
#define USUAL_AFTER 2

/* One call of a rank, among those of all its groups. */
struct past_call {
    uint64_t time_ns;
    uint64_t operation; /* A hash of the label and count, which other groups' ranks may share. */
    uint64_t call;      /* The same with the group. */
    uint64_t before;    /* A hash of the two calls before it. */
    rank_id rank;
};

struct past_calls {
    struct past_call *all;
    size_t count;
};

static uint64_t hash_pair(uint64_t first, uint64_t second)
{
    return hash_number(hash_number(HASH_START, first), second);
}

static int time_compare(const void *left, const void *right)
{
    const struct past_call *a = left, *b = right;
    return COMPARE(a->time_ns, b->time_ns);
}

static int before_compare(const void *left, const void *right)
{
    const struct past_call *a = left, *b = right;
    return a->before != b->before ? COMPARE(a->before, b->before) : time_compare(a, b);
}

static int operation_compare(const void *left, const void *right)
{
    const struct past_call *a = left, *b = right;
    return a->operation != b->operation ? COMPARE(a->operation, b->operation)
                                        : COMPARE(a->rank, b->rank);
}

/* The rank's calls in order, from the time at which all its logs have them. */
static struct past_calls past_calls_of(const Muster__WatchedRank *rank)
{
    size_t room = 0;
    uint64_t from_ns = 0;
    for (size_t i = 0; i < rank->n_groups; i++) {
        const Muster__WatchedGroup *log = rank->groups[i];
        room += log->n_times_ns;
        if (log->n_times_ns && log_first_number(log) > 1 && log->times_ns[0] > from_ns)
            from_ns = log->times_ns[0];
    }
    struct past_calls calls = { allocate(room, sizeof *calls.all), 0 };
    for (size_t i = 0; i < rank->n_groups; i++) {
        const Muster__WatchedGroup *log = rank->groups[i];
        for (size_t entry = 0; entry < log->n_times_ns; entry++) {
            const char *label = rank_site(rank, log->sites[entry])->label;
            uint64_t operation = hash_pair(hash_bytes(label, strlen(label)), log->counts[entry]);
            if (log->times_ns[entry] >= from_ns)
                calls.all[calls.count++] =
                    (struct past_call){ log->times_ns[entry], operation,
                                        hash_pair(operation, log->id), 0, rank->rank };
        }
    }
    qsort(calls.all, calls.count, sizeof *calls.all, time_compare);
    for (size_t i = 2; i < calls.count; i++)
        calls.all[i].before = hash_pair(calls.all[i - 2].call, calls.all[i - 1].call);
    return calls;
}

/* Adds each of the rank's calls that came in place of the usual one. */
static void unusual_calls_add(struct past_calls *unusual, const Muster__WatchedRank *rank)
{
    struct past_calls calls = past_calls_of(rank);
    qsort(calls.all, calls.count, sizeof *calls.all, before_compare);
    unusual->all = reallocate(unusual->all, unusual->count + calls.count, sizeof *calls.all);
    for (size_t first = 0, end = 0; first < calls.count; first = end) {
        size_t next = first;
        while (end < calls.count && calls.all[end].before == calls.all[first].before)
            end++;
        while (next < end && calls.all[next].call == calls.all[first].call)
            next++;
        if (next < end && next - first >= USUAL_AFTER)
            unusual->all[unusual->count++] = calls.all[next];
    }
    free(calls.all);
}

rank_id out_of_order_rank_find(const struct watched_job *job)
{
    struct past_calls unusual = { allocate(1, sizeof *unusual.all), 0 };
    for (rank_id rank = 0; rank < job->size; rank++)
        if (job->ranks[rank].log)
            unusual_calls_add(&unusual, job->ranks[rank].log);
    /* A new call that several ranks make, as for an evaluation, is meant by the program. */
    qsort(unusual.all, unusual.count, sizeof *unusual.all, operation_compare);
    const struct past_call *earliest = NULL;
    for (size_t first = 0, end = 0; first < unusual.count; first = end) {
        const struct past_call *own = &unusual.all[first];
        while (end < unusual.count && unusual.all[end].operation == own->operation)
            end++;
        if (unusual.all[end - 1].rank == own->rank &&
            (!earliest || own->time_ns < earliest->time_ns))
            earliest = own;
    }
    rank_id rank = earliest ? earliest->rank : NO_RANK;
    free(unusual.all);
    return rank;
}
