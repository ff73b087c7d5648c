/* Reads watched ranks' logs while they run, and describes a job as a WatchedJob message. Nothing in
 * a segment is trusted, and users' text is passed on unescaped. */
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <unistd.h>

#include "daemon/core/jobs.h"

/* A report has at least HISTORY_LEAST collectives of each group, which tell who is missing at
 * which. Beyond that, all its groups share ENTRIES_MOST, which keeps it to a few megabytes. */
#define HISTORY_LEAST 64
#define ENTRIES_MOST 200000

bool counters_read(const struct watch_group *group, struct group_counters *out)
{
    /* These pair with the releases in the library's collectives.c. The rank raises the counters in
     * the opposite order, so none is read as ahead of `entered`, and no end as unreported. */
    out->id = __atomic_load_n(&group->id, __ATOMIC_ACQUIRE);
    if (!out->id)
        return false;
    out->finished = __atomic_load_n(&group->finished, __ATOMIC_ACQUIRE);
    out->started = __atomic_load_n(&group->started, __ATOMIC_ACQUIRE);
    out->unseen_end = __atomic_load_n(&group->unseen_end, __ATOMIC_ACQUIRE);
    out->entered = __atomic_load_n(&group->entered, __ATOMIC_ACQUIRE);
    out->started = MIN(out->started, out->entered);
    out->finished = MIN(out->finished, out->started);
    out->unseen_end = MIN(out->unseen_end, out->entered);
    return true;
}

size_t notices_read(const struct segment_watch *watch, char out[WATCH_NOTICES][LIMIT_REASON + 1])
{
    /* Pairs with the release in the library's notice_add(). */
    uint64_t count = __atomic_load_n(&watch->notice_count, __ATOMIC_ACQUIRE);
    count = MIN(count, WATCH_NOTICES);
    for (size_t i = 0; i < count; i++) {
        shm_copy_out(out[i], watch->notice[i], sizeof out[i]);
        out[i][LIMIT_REASON] = '\0';
    }
    return count;
}

struct group_report {
    Muster__WatchedGroup message; /* It owns its members, times_ns, sites and counts. */
    char name[LIMIT_LABEL + 1];
};

/* The messages about one rank, with the text that they point to. */
struct rank_report {
    Muster__WatchedRank message;
    Muster__Seat seat;
    Muster__Transfer transfer;
    struct departure end;
    struct group_report group[WATCH_GROUPS];
    Muster__WatchedGroup *groups[WATCH_GROUPS];
    uint32_t site_id[SEGMENT_SITES]; /* By id % SEGMENT_SITES, as is the next. 0: none. */
    uint32_t site_number[SEGMENT_SITES];
    struct segment_site site_text[SEGMENT_SITES];
    Muster__Site site[SEGMENT_SITES], *sites[SEGMENT_SITES];
    char notice[WATCH_NOTICES][LIMIT_REASON + 1], *notices[WATCH_NOTICES];
    Muster__Stack stack[STACK_KINDS], *stacks[STACK_KINDS];
};

struct job_report {
    Muster__WatchedJob message; /* First, so that job_report_free() can find the rest. */
    struct family family;
    char host[LIMIT_HOST_NAME + 1];
    size_t history;
    uint64_t listed[WATCH_GROUPS * 4]; /* A hash table of the groups whose members are given. */
    struct rank_report rank[];
};

/* The site's number in the rank's report, which gets the site if it lacks it. 0: unknown. */
static uint32_t site_number(const struct segment *s, uint64_t call, struct rank_report *out)
{
    uint32_t id = (uint32_t)(call & MUSTER_WIRE_SITE_MASK), place = id % SEGMENT_SITES;
    size_t count = out->message.n_sites;
    if (out->site_id[place])
        return out->site_id[place] == id ? out->site_number[place] : 0;
    if (!observe_site(s, 0, id, &out->site_text[count]))
        return 0;
    Muster__Site *site = out->sites[count] = &out->site[count];
    muster__site__init(site);
    site->label = out->site_text[count].label;
    site->file = out->site_text[count].file;
    site->line = out->site_text[count].line;
    out->site_id[place] = id;
    return out->site_number[place] = (uint32_t)++out->message.n_sites;
}

/* Keeps only the newest `most` collectives. */
static void log_cut(Muster__WatchedGroup *group, size_t most)
{
    size_t extra = group->n_times_ns - MIN(most, group->n_times_ns);
    if (!extra)
        return;
    memmove(group->times_ns, group->times_ns + extra, most * sizeof *group->times_ns);
    memmove(group->sites, group->sites + extra, most * sizeof *group->sites);
    memmove(group->counts, group->counts + extra, most * sizeof *group->counts);
    group->n_times_ns = group->n_sites = group->n_counts = most;
}

/* For lack of memory, the group goes without its log. */
static void log_read(const struct segment *s, size_t index, size_t most, struct rank_report *rank,
                     Muster__WatchedGroup *out)
{
    size_t count = MIN(out->entered, most);
    out->times_ns = calloc(count + 1, sizeof *out->times_ns);
    out->sites = calloc(count + 1, sizeof *out->sites);
    out->counts = calloc(count + 1, sizeof *out->counts);
    if (!out->times_ns || !out->sites || !out->counts)
        return;
    for (size_t i = 0; i < count; i++) {
        struct watch_entry entry;
        uint64_t number = out->entered - count + 1 + i;
        shm_copy_out(&entry, &s->watch->log[index][number % WATCH_LOG_LENGTH], sizeof entry);
        out->times_ns[i] = entry.time_ns;
        out->sites[i] = site_number(s, entry.call, rank);
        out->counts[i] = entry.call >> WATCH_COUNT_SHIFT;
    }
    out->n_times_ns = out->n_sites = out->n_counts = count;
    /* Pairs with the fence in muster_collective_enter(). The rank has gone on meanwhile, and may be
     * writing one entry more, so the oldest entries may be newer ones. */
    __atomic_thread_fence(__ATOMIC_ACQUIRE);
    uint64_t since =
        __atomic_load_n(&s->watch->group[index].entered, __ATOMIC_RELAXED) - out->entered;
    log_cut(out, since < WATCH_LOG_LENGTH ? WATCH_LOG_LENGTH - 1 - since : 0);
}

static void members_list(struct job_report *report, const struct watch_group *copy,
                         Muster__WatchedGroup *out)
{
    uint64_t *listed = &report->listed[out->id % (sizeof report->listed / sizeof *listed)];
    if (!copy->has_members || copy->size == report->message.size || *listed == out->id)
        return;
    out->members = calloc(rank_set_count(&copy->members) + 1, sizeof *out->members);
    if (!out->members)
        return;
    RANK_SET_FOR_EACH (rank, &copy->members)
        if (rank < report->message.size)
            out->members[out->n_members++] = rank;
    *listed = out->id;
}

static void group_free(Muster__WatchedGroup *group)
{
    free(group->members);
    free(group->times_ns);
    free(group->sites);
    free(group->counts);
}

/* Adds the group at that place in the segment, unless the place is unused or being rewritten. */
static void group_read(struct job_report *report, const struct segment *s, size_t index,
                       struct rank_report *rank)
{
    const struct watch_group *shared = &s->watch->group[index];
    struct group_counters counters;
    struct watch_group copy;
    if (!counters_read(shared, &counters))
        return;
    shm_copy_out(&copy, shared, sizeof copy);
    struct group_report *group = &rank->group[rank->message.n_groups];
    Muster__WatchedGroup *out = &group->message;
    muster__watched_group__init(out);
    out->id = counters.id;
    out->name = memcpy(group->name, copy.name, LIMIT_LABEL);
    out->size = copy.size;
    out->is_closed = copy.is_closed != 0;
    out->entered = counters.entered;
    out->started = counters.started;
    out->finished = counters.finished;
    out->unseen_end = counters.unseen_end;
    log_read(s, index, report->history, rank, out);
    /* A sequence lock, whose writer is the library's group_publish(). counters_read() acquired the
     * id, and this fence pairs with the one after the id is cleared. */
    __atomic_thread_fence(__ATOMIC_ACQUIRE);
    if (__atomic_load_n(&shared->id, __ATOMIC_RELAXED) != counters.id) {
        group_free(out);
        return;
    }
    members_list(report, &copy, out);
    rank->groups[rank->message.n_groups++] = out;
}

static void transfer_describe(const struct segment *s, uint32_t size, struct rank_report *out)
{
    /* The acquire pairs with the release in muster_transfer_begin(). The end publishes nothing. */
    uint64_t begun = __atomic_load_n(&s->watch->transfers_begun, __ATOMIC_ACQUIRE);
    uint64_t ended = __atomic_load_n(&s->watch->transfers_ended, __ATOMIC_RELAXED);
    struct watch_entry entry;
    if (!begun)
        return;
    shm_copy_out(&entry, &s->watch->transfer, sizeof entry);
    uint64_t peer = (entry.call >> WATCH_COUNT_SHIFT) - 1;
    muster__transfer__init(out->message.transfer = &out->transfer);
    out->transfer.time_ns = entry.time_ns;
    out->transfer.site = site_number(s, entry.call, out);
    out->transfer.peer = peer < size ? (int32_t)peer : -1;
    out->transfer.is_under_way = begun > ended;
}

static void end_describe(const struct watched_rank *rank, struct rank_report *out)
{
    const struct barrier *barrier = rank->barrier;
    /* Pairs with the release in muster_collectives_fail(), which publishes the reason. */
    out->message.failed_ns = __atomic_load_n(&barrier->segment.watch->failed_ns, __ATOMIC_ACQUIRE);
    out->message.gone_ns = rank->gone_wall_ns;
    out->message.ended_badly = postmortem_seat_ended_badly(barrier, 0, &out->end);
    if (out->message.failed_ns)
        observe_bad_end(&barrier->segment, 0, out->end.how);
    out->message.how = out->end.how;
}

static void stacks_describe(const struct watched_rank *rank, struct rank_report *out)
{
    out->message.stacks = out->stacks;
    for (size_t kind = 0; kind < STACK_KINDS; kind++) {
        const struct kept_stack *kept = &rank->stack[kind];
        if (!kept->frames)
            continue;
        Muster__Stack *stack = out->stacks[out->message.n_stacks++] = &out->stack[kind];
        muster__stack__init(stack);
        stack->kind = (Muster__Stack__Kind)kind;
        stack->frames = kept->frames;
        stack->error = kept->error;
        stack->taken_ns = kept->taken_wall_ns;
    }
    out->message.stacks_are_due = rank_stacks_are_due(rank);
    out->message.has_monitor = rank_monitor(rank) != NULL;
}

static void rank_describe(struct job_report *report, const struct watched_rank *rank,
                          struct rank_report *out)
{
    const struct barrier *barrier = rank->barrier;
    const struct segment *s = &barrier->segment;
    Muster__WatchedRank *message = &out->message;
    muster__watched_rank__init(message);
    message->rank = rank->watch.rank;
    message->opened_ns = barrier->opened_ns;
    message->still_ms = (rank->seen_ns - rank->moved_ns) / NS_PER_MS;
    /* The seat is read before the logs, so a rank that shows as gone shows all that it did. */
    muster__seat__init(message->seat = &out->seat);
    out->seat.state = report_seat_state(observe_seat(s, 0), barrier->seat[0].holder);
    if (out->seat.state == MUSTER__SEAT__STATE__STOPPED && rank_stacks_are_due(rank) &&
        !rank->was_stopped)
        out->seat.state = MUSTER__SEAT__STATE__RUNNING;
    /* Nothing closes a watched rank's seat, so a good end must be told from a death here. */
    if (out->seat.state == MUSTER__SEAT__STATE__DEAD && observe_good_end(s, 0))
        out->seat.state = MUSTER__SEAT__STATE__LEFT;
    out->seat.pid = (uint32_t)barrier_seat_pid(barrier, 0);
    if (observe_seat(s, 0) >= SEAT_OPEN) {
        struct segment_profile profile;
        observe_profile(s, 0, &profile);
        out->seat.process = profile.process;
    }
    end_describe(rank, out);
    message->groups = out->groups;
    message->sites = out->sites;
    for (size_t index = 0; index < WATCH_GROUPS; index++)
        group_read(report, s, index, out);
    transfer_describe(s, rank->job->size, out);
    message->notices = out->notices;
    message->n_notices = notices_read(s->watch, out->notice);
    for (size_t i = 0; i < message->n_notices; i++)
        out->notices[i] = out->notice[i];
    stacks_describe(rank, out);
}

Muster__WatchedJob *job_report_new(const struct job *job, size_t history)
{
    size_t ranks = 0, groups = 1;
    struct group_counters counters;
    for (const struct watched_rank *rank = TAILQ_FIRST(&job->ranks); rank;
         rank = TAILQ_NEXT(rank, link), ranks++)
        for (size_t index = 0; index < WATCH_GROUPS; index++)
            groups += counters_read(&rank->barrier->segment.watch->group[index], &counters) &&
                      counters.entered > HISTORY_LEAST;
    struct job_report *report = calloc(1, sizeof *report + ranks * sizeof *report->rank);
    Muster__WatchedRank **list = calloc(ranks + 1, sizeof(Muster__WatchedRank *));
    if (!report || !list) {
        free(report);
        free(list);
        return NULL;
    }
    history = MIN(MIN(history, WATCH_LOG_LENGTH), ENTRIES_MOST / groups);
    report->history = MAX(history, HISTORY_LEAST);
    report->family = job->family;

    const struct core *core = job->core;
    Muster__WatchedJob *out = &report->message;
    muster__watched_job__init(out);
    out->slurm_job = (char *)job->slurm_job;
    out->job = (char *)job->name;
    out->uid = job->uid;
    out->incarnation = job->incarnation;
    gethostname(report->host, sizeof report->host - 1);
    out->host = core->host_name[0] ? (char *)core->host_name : report->host;
    out->size = job->size;
    out->family = report->family.id;
    out->n_family = family_count(&report->family);
    out->described_ns = clock_wall_ns();
    out->opened_ns = job->opened_wall_ns;
    out->ended_ns = job->ended_wall_ns;
    out->warn_after_ms = core->config->warn_after_ms;
    out->clock_offset_ns = core->store_clock.offset_ns;
    out->clock_error_us = clock_offset_error_us(&core->store_clock, out->described_ns);
    out->has_store = core->hooks != NULL;
    out->ranks = list;
    for (const struct watched_rank *rank = TAILQ_FIRST(&job->ranks); rank;
         rank = TAILQ_NEXT(rank, link)) {
        struct rank_report *own = &report->rank[out->n_ranks];
        rank_describe(report, rank, own);
        list[out->n_ranks++] = &own->message;
    }
    return out;
}

void job_report_free(Muster__WatchedJob *message)
{
    for (size_t i = 0; i < message->n_ranks; i++)
        for (size_t index = 0; index < message->ranks[i]->n_groups; index++)
            group_free(message->ranks[i]->groups[index]);
    free(message->ranks);
    free(message);
}

Muster__WatchedJob *job_report_of_ended(const struct ended_barrier *entry, size_t history)
{
    Muster__WatchedJob *job = muster__watched_job__unpack(NULL, entry->size, entry->packed);
    for (size_t i = 0; job && i < job->n_ranks; i++)
        for (size_t index = 0; index < job->ranks[i]->n_groups; index++)
            log_cut(job->ranks[i]->groups[index], MAX(history, HISTORY_LEAST));
    return job;
}
