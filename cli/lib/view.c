/* What status, top, history, trace and report show: barriers, and each group of a watched job,
 * described as one. A collective is a generation, and its operation the label. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#include "cli/lib/analysis.h"

/* Ranks are read one after another, and enter collectives a moment apart. So nobody counts as
 * missing until a rank has stood still for this long, or for warn_after if that is less. */
#define WAITING_FROM_NS NS_PER_S

/* A log's times are corrected by its host's newest clock offset, which was different when they were
 * taken. Two clocks drift apart by at most 1 part in 10,000, and each takes half of that. */
#define DRIFT_ONE_IN 20000

/* Zeroed memory that lasts until view_free(). */
static void *view_allocate(struct view *view, size_t count, size_t size)
{
    if ((view->block_count & (view->block_count + 1)) == 0) /* Doubles the room when it is full. */
        view->blocks = reallocate(view->blocks, 2 * view->block_count + 1, sizeof(void *));
    return view->blocks[view->block_count++] = allocate(count, size);
}

static char *view_text(struct view *view, const char *text)
{
    return memcpy(view_allocate(view, strlen(text) + 1, 1), text, strlen(text));
}

/* One group on its way to a Barrier. */
struct description {
    struct view *view;
    const struct watched_job *job;
    const struct job_group *group;
    Muster__Barrier *barrier;
    json_t *site_numbers; /* By the site's text. */
};

/* NULL if the rank has no log of the group. */
static const struct group_member *member_at(const struct description *d, rank_id seat)
{
    return group_member_find(d->group, d->barrier->members[seat]);
}

static struct string label_of(const struct call *call)
{
    if (!call->count)
        return string_format("%s", call->site->label);
    return string_format("%s x%" PRIu64, call->site->label, call->count);
}

/* A stamp's lowest bits count events, and are no part of its time. */
static uint64_t stamp_of(const struct call *call)
{
    return call->time_ns & MUSTER_WIRE_STAMP_MASK & ~MUSTER_WIRE_COUNTER_MASK;
}

static void seats_describe(struct description *d)
{
    Muster__Barrier *barrier = d->barrier;
    barrier->members = view_allocate(d->view, rank_set_count(&d->group->ranks), sizeof(uint32_t));
    barrier->n_seats = barrier->n_members = rank_set_list(&d->group->ranks, barrier->members);
    barrier->seats = view_allocate(d->view, barrier->n_seats, sizeof(void *));
    Muster__Seat *seats = view_allocate(d->view, barrier->n_seats, sizeof *seats);
    for (rank_id seat = 0; seat < barrier->n_seats; seat++) {
        const struct job_rank *rank = &d->job->ranks[barrier->members[seat]];
        muster__seat__init(barrier->seats[seat] = &seats[seat]);
        if (!rank->log)
            continue;
        seats[seat].state = rank->log->seat->state;
        seats[seat].pid = rank->log->seat->pid;
        seats[seat].process = rank->log->seat->process;
        if (barrier->spans_hosts)
            seats[seat].host = rank->host->part->host;
    }
}

/* The newest collective that every member with a log has got to. */
static uint64_t complete_count(const struct job_group *group)
{
    uint64_t count = UINT64_MAX;
    for (size_t i = 0; i < group->count; i++)
        count = MIN(count, group->members[i].log->started);
    return count;
}

/* The history */

static uint32_t site_number(struct description *d, const struct call *call)
{
    Muster__History *history = d->barrier->history;
    struct string key = string_format("%u %" PRIu64 " %s\n%s", call->site->line, call->count,
                                      call->site->label, call->site->file);
    const json_t *known = json_object_get(d->site_numbers, key.text);
    if (known)
        return (uint32_t)json_integer_value(known);
    Muster__Site *site = view_allocate(d->view, 1, sizeof *site);
    *site = *call->site;
    site->label = view_text(d->view, label_of(call).text);
    if ((history->n_sites & (history->n_sites + 1)) == 0) {
        void *larger = view_allocate(d->view, 2 * history->n_sites + 1, sizeof(void *));
        history->sites = history->n_sites
                             ? memcpy(larger, history->sites, history->n_sites * sizeof(void *))
                             : larger;
    }
    history->sites[history->n_sites++] = site;
    /* Not checked, since users' text need not be UTF-8. */
    json_object_set_new_nocheck(d->site_numbers, key.text,
                                json_integer((json_int_t)history->n_sites));
    return (uint32_t)history->n_sites;
}

static Muster__Track *track_describe(struct description *d, const struct group_member *member)
{
    const Muster__History *history = d->barrier->history;
    size_t rows = history->n_generations;
    Muster__Track *track = view_allocate(d->view, 1, sizeof *track);
    muster__track__init(track);
    track->n_stamps = track->n_times_ns = track->n_sites = track->n_clock_errors_us = rows;
    track->stamps = view_allocate(d->view, rows, sizeof *track->stamps);
    track->times_ns = view_allocate(d->view, rows, sizeof *track->times_ns);
    track->sites = view_allocate(d->view, rows, sizeof *track->sites);
    track->clock_errors_us = view_allocate(d->view, rows, sizeof *track->clock_errors_us);
    struct call call;
    for (size_t row = 0; row < rows && member; row++) {
        if (!member_call(d->job, member, history->generations[row], &call))
            continue;
        const struct job_host *host = d->job->ranks[member->rank].host;
        uint64_t age_ns = host->part->described_ns - MIN(host->part->described_ns, call.time_ns);
        uint64_t error_ns = d->job->host_count > 1 ? host->error_ns + age_ns / DRIFT_ONE_IN : 0;
        track->stamps[row] = stamp_of(&call);
        track->times_ns[row] = call.time_ns;
        track->sites[row] = site_number(d, &call);
        track->clock_errors_us[row] = (uint32_t)MIN(error_ns / NS_PER_US, UINT32_MAX);
    }
    return track;
}

static void history_describe(struct description *d)
{
    Muster__History *history = d->barrier->history = view_allocate(d->view, 1, sizeof *history);
    muster__history__init(history);
    history->complete_count = complete_count(d->group);
    uint64_t first = 1;
    for (size_t i = 0; i < d->group->count; i++)
        first = MAX(first, log_first_number(d->group->members[i].log));
    size_t rows = history->complete_count >= first ? history->complete_count - first + 1 : 0;
    history->n_generations = history->n_channels = rows;
    history->generations = view_allocate(d->view, rows, sizeof *history->generations);
    history->channels = view_allocate(d->view, rows, sizeof *history->channels);
    for (size_t row = 0; row < rows; row++)
        history->generations[row] = first + row;
    history->n_tracks = d->barrier->n_seats;
    history->tracks = view_allocate(d->view, history->n_tracks, sizeof(void *));
    d->site_numbers = allocated(json_object());
    for (rank_id seat = 0; seat < history->n_tracks; seat++)
        history->tracks[seat] = track_describe(d, member_at(d, seat));
    json_decref(d->site_numbers);
}

/* The current collective */

/* Whether a member is inside that collective. If so, *waited_ns gets the longest that one has stood
 * still. With may_be_unseen, a collective whose end goes unseen counts as unfinished. */
static bool is_waited_at(const struct description *d, uint64_t number, bool may_be_unseen,
                         uint64_t *waited_ns)
{
    bool is = false;
    for (size_t i = 0; i < d->group->count; i++) {
        const struct group_member *member = &d->group->members[i];
        const Muster__WatchedGroup *log = member->log;
        if (log->started < number || log->finished >= number || log->is_closed ||
            (log->unseen_end >= number && !may_be_unseen))
            continue;
        *waited_ns = MAX(*waited_ns, d->job->ranks[member->rank].log->still_ms * NS_PER_MS);
        is = true;
    }
    return is;
}

static void arrivals_describe(struct description *d, bool is_waiting)
{
    Muster__Generation *current = d->barrier->current;
    size_t seats = current->n_arrivals = d->barrier->n_seats;
    Muster__Arrival *arrivals = view_allocate(d->view, seats, sizeof *arrivals);
    current->arrivals = view_allocate(d->view, seats, sizeof(void *));
    current->missing = view_allocate(d->view, seats, sizeof *current->missing);
    for (rank_id seat = 0; seat < seats; seat++) {
        const struct group_member *member = member_at(d, seat);
        Muster__Arrival *arrival = current->arrivals[seat] = &arrivals[seat];
        struct call call;
        muster__arrival__init(arrival);
        if (!member || member->log->started < current->generation) {
            d->barrier->seats[seat]->is_enqueued =
                member && member->log->entered >= current->generation;
            if (is_waiting)
                current->missing[current->n_missing++] = seat;
            continue;
        }
        current->arrived_count += current->generation != 0;
        if (!member_call(d->job, member, current->generation, &call))
            continue;
        arrival->stamp = stamp_of(&call);
        arrival->time_ns = call.time_ns;
        arrival->label = view_text(d->view, label_of(&call).text);
        arrival->file = call.site->file;
        arrival->line = call.site->line;
    }
}

static void ending_describe(struct description *d, uint64_t waited_ns)
{
    Muster__Barrier *barrier = d->barrier;
    const Muster__Generation *current = barrier->current;
    Muster__Verdict *verdict = barrier->verdict = view_allocate(d->view, 1, sizeof *verdict);
    struct rank_set missing = barrier_rank_numbers(barrier, current->missing, current->n_missing);
    struct string text =
        string_format("%s/%s %s in a wait of %s at collective %" PRIu64, barrier->job,
                      barrier->name, d->job->ended_ns ? "ended" : "was last seen",
                      string_duration(waited_ns).text, current->generation);
    if (current->n_missing)
        STRING_APPEND(&text, ": %s missing", job_ranks_string(d->job, &missing).text);
    muster__verdict__init(verdict);
    verdict->code = MUSTER_E_LEFT;
    verdict->generation = current->generation;
    verdict->missing = current->missing;
    verdict->n_missing = current->n_missing;
    verdict->text = view_text(d->view, text.text);
    verdict->is_ending = true;
    barrier->state = MUSTER__BARRIER__STATE__BROKEN;
    barrier->broken_ns = d->job->time_ns;
}

static void current_describe(struct description *d)
{
    Muster__Generation *current = d->barrier->current = view_allocate(d->view, 1, sizeof *current);
    uint64_t complete = complete_count(d->group), waited_ns = 0;
    muster__generation__init(current);
    /* Members that have all entered a collective may still hang in it, or wait for one that has no
     * log. */
    bool is_at_next = is_waited_at(d, complete + 1, true, &waited_ns);
    bool is_waiting = is_at_next || is_waited_at(d, complete, false, &waited_ns);
    is_waiting &= !d->job->is_open || waited_ns >= MIN(WAITING_FROM_NS, d->job->warn_after_ns);
    current->generation = complete + (is_waiting && is_at_next);
    current->total_count = d->group->size;
    current->is_complete = !is_waiting;
    arrivals_describe(d, is_waiting);
    if (!is_waiting)
        return;
    current->waited_ms = waited_ns / NS_PER_MS;
    d->barrier->state = waited_ns >= d->job->warn_after_ns ? MUSTER__BARRIER__STATE__LATE
                                                           : MUSTER__BARRIER__STATE__WAITING;
    if (!d->job->is_open)
        ending_describe(d, waited_ns);
}

/* Groups */

/* Groups of one name, such as the rows of a grid, are told apart by their ranks. */
static struct string group_name(const struct watched_job *job, const struct job_group *group)
{
    for (const struct job_group *other = job->groups; other < job->groups + job->group_count;
         other++)
        if (other != group && strcmp(other->name, group->name) == 0 && group->size < job->size)
            return string_format("%s (%s)", group->name, string_ranks(&group->ranks).text);
    return string_format("%s", group->name);
}

static struct barrier_info group_describe(struct view *view, const struct watched_job *job,
                                          const struct job_group *group)
{
    Muster__Barrier *barrier = view_allocate(view, 1, sizeof *barrier);
    struct description d = { view, job, group, barrier, NULL };
    bool is_closed = true;
    muster__barrier__init(barrier);
    for (size_t i = 0; i < group->count; i++) {
        is_closed &= group->members[i].log->is_closed != 0;
        barrier->has_unseen_ends |= group->members[i].log->unseen_end != 0;
    }
    barrier->is_watched = true;
    barrier->job = (char *)job->name;
    barrier->name = view_text(view, group_name(job, group).text);
    barrier->uid = job->uid;
    barrier->incarnation = job->incarnation;
    barrier->described_ns = job->time_ns;
    barrier->opened_ns = job->opened_ns;
    barrier->ended_ns = job->ended_ns;
    barrier->spans_hosts =
        job->host_count > 1 || (job->hosts->part->has_store && !rank_set_is_empty(&job->unseen));
    seats_describe(&d);
    history_describe(&d);
    current_describe(&d);
    return (struct barrier_info){ .barrier = barrier,
                                  .path = job->hosts->path,
                                  .is_open = job->is_open && !is_closed,
                                  .job = job };
}

/* Frameworks make many groups that they never use, or that have one rank. The largest group always
 * shows, so that every job does. */
static bool is_worth_showing(const struct watched_job *job, const struct job_group *group)
{
    bool is_used = false;
    for (size_t i = 0; i < group->count; i++)
        is_used |= group->members[i].log->entered != 0;
    return group == job->groups || (is_used && group->size > 1);
}

static void groups_add(struct view *view, const struct watched_jobs *jobs, const char *name,
                       bool are_named)
{
    for (const struct watched_job *job = jobs->all; job < jobs->all + jobs->count; job++)
        for (size_t i = 0; i < job->group_count; i++)
            if (is_worth_showing(job, &job->groups[i]) &&
                are_named == (!name || strcmp(name, job->groups[i].name) == 0))
                view->infos[view->count++] = group_describe(view, job, &job->groups[i]);
}

struct view view_of(const struct barrier_info *infos, size_t count, const struct watched_jobs *jobs,
                    const char *name)
{
    struct view view = { 0 };
    size_t room = count;
    for (size_t i = 0; i < jobs->count; i++)
        room += jobs->all[i].group_count;
    view.infos = view_allocate(&view, room, sizeof *view.infos);
    for (; view.count < count; view.count++)
        view.infos[view.count] = infos[view.count];
    groups_add(&view, jobs, name, true);
    view.shown_count = view.count;
    groups_add(&view, jobs, name, false);
    return view;
}

void view_free(struct view *view)
{
    for (size_t i = 0; i < view->block_count; i++)
        free(view->blocks[i]);
    free(view->blocks);
}
