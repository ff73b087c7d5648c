/* Describes a barrier as a Barrier message. Users' text is passed on unescaped. */
#include <stdio.h>
#include <stdlib.h>
#include <sys/param.h>

#include "common/util/text.h"
#include "daemon/core/core.h"
#include "daemon/core/history.h"

struct part_storage {
    /* First, so that free() of the part frees the whole storage. */
    Muster__Part part;
    uint32_t ranks[LIMIT_SEATS];
    Muster__Seat *seats[LIMIT_SEATS];
    Muster__Arrival *arrivals[LIMIT_SEATS];
    Muster__Seat seat[]; /* [this host's ranks] */
};

/* In a Barrier, a seat's clock error and skew include its host's offset from the store. A Part
 * gives that offset separately, so this puts the seat's own values back. */
static Muster__Seat seat_for_part(const struct barrier *barrier, seat_id seat,
                                  Muster__Seat described)
{
    struct segment_profile profile = { 0 };
    if (described.process)
        observe_profile(&barrier->segment, seat, &profile);
    described.clock_error_ns = profile.clock_error_ns;
    described.clock_skew_ns = barrier->seat[seat].clock_skew_ns;
    described.host = (char *)protobuf_c_empty_string;
    return described;
}

static uint64_t dropped_at(const struct barrier *barrier)
{
    uint64_t generation = 0;
    for (seat_id seat = 0; seat < shape_local_seats(&barrier->shape); seat++) {
        struct event latest = observe_latest(&barrier->segment, 0, seat);
        if (!latest.drops)
            return 0;
        generation = MAX(generation, latest.number);
    }
    return generation;
}

/* Makes this host's Part of a barrier that spans hosts. The part points into `whole` and `history`.
 * It reorders the history's tracks, which were by seat, to match the part's list of ranks. The
 * caller frees the part. NULL: out of memory. */
static Muster__Part *part_new(const struct barrier *barrier, const Muster__Barrier *whole,
                              Muster__History *history)
{
    uint32_t seats = shape_local_seats(&barrier->shape);
    struct part_storage *storage = malloc(sizeof *storage + seats * sizeof *storage->seat);
    if (!storage)
        return NULL;
    Muster__Part *part = &storage->part;
    muster__part__init(part);
    size_t count = 0;
    for (seat_id seat = 0; seat < seats; seat++) {
        rank_id rank = seat_to_rank(&barrier->segment, seat);
        if (rank >= whole->n_seats)
            continue;
        storage->ranks[count] = rank;
        storage->seat[count] = seat_for_part(barrier, seat, *whole->seats[rank]);
        storage->seats[count] = &storage->seat[count];
        storage->arrivals[count] = whole->current->arrivals[rank];
        if (history)
            history->tracks[count] = history->tracks[seat];
        count++;
    }
    if (history) {
        /* The proxy's track is left out. Its stamps are the whole job's releases, and are given as
         * those. */
        history->releases = history->tracks[shape_proxy_seat(&barrier->shape)]->stamps;
        history->n_releases = history->n_generations;
        history->n_tracks = count;
    }
    part->party = barrier->group_id;
    part->host = (char *)barrier->core->host_name;
    part->clock_offset_ns = barrier->clock.offset_ns;
    part->clock_error_us = clock_offset_error_us(&barrier->clock, whole->described_ns);
    part->ranks = storage->ranks;
    part->seats = storage->seats;
    part->arrivals = storage->arrivals;
    part->n_ranks = part->n_seats = part->n_arrivals = count;
    part->generation = whole->current->generation;
    if (barrier->channel[0].generation == part->generation && part->generation)
        part->waiting_since_ns = whole->described_ns - whole->current->waited_ms * NS_PER_MS;
    part->is_late = whole->state == MUSTER__BARRIER__STATE__LATE;
    part->dropped_at = dropped_at(barrier);
    part->stall = whole->stall;
    part->history = history;
    return part;
}

#define UUID_TEXT_SIZE 48
/* How many lists of ranks a report has besides one for each channel: the verdict's, and the stall's
 * three. */
#define OTHER_LISTS 4

/* The messages about one rank, with the text that they point to. */
struct rank_report {
    Muster__Seat seat;
    Muster__Arrival arrival;
    Muster__Arrival last_seen;
    struct segment_profile profile;
    struct segment_site site, last_site;
    char uuid[UUID_TEXT_SIZE];
    struct segment_remote_rank remote;
};

struct report {
    Muster__Barrier message; /* First, so that report_free() can find the rest. */
    Muster__Generation current;
    Muster__Verdict verdict_message;
    struct verdict verdict;
    char verdict_text[VERDICT_TEXT_SIZE];
    Muster__Stall stall;
    struct postmortem postmortem;
    struct departure first_to_go;
    Muster__Departure first_to_go_message;
    struct family family;

    Muster__History *history;
    Muster__Part *part;
    Muster__Generation *channel;   /* [channels] */
    Muster__Generation **channels; /* [channels] */
    Muster__Seat **seats;          /* [ranks] */
    Muster__Arrival **arrivals;    /* [ranks] */
    struct event *seen;            /* [ranks], at the channel described last. */
    uint32_t *lists;               /* [channels + OTHER_LISTS][ranks] */
    size_t listed;                 /* How many items of `lists` are used. */
    struct rank_report rank[];
};

static uint32_t *ranks_list(struct report *report, const struct rank_set *set, size_t *count)
{
    uint32_t *list = report->lists + report->listed;
    *count = rank_set_list(set, list);
    report->listed += *count;
    return list;
}

/* Writes the card's UUID as nvidia-smi prints it. */
static void uuid_write(const struct segment_profile *profile, char text[UUID_TEXT_SIZE])
{
    snprintf(text, UUID_TEXT_SIZE, "%s", profile->gpu_vendor == SEGMENT_GPU_NVIDIA ? "GPU-" : "");
    for (size_t i = 0; i < sizeof profile->gpu_uuid; i++)
        text_append(text, UUID_TEXT_SIZE, "%s%02x", i >= 4 && i <= 10 && i % 2 == 0 ? "-" : "",
                    profile->gpu_uuid[i]);
}

Muster__Seat__State report_seat_state(enum seat_state observed, struct process holder)
{
    if (observed > SEAT_OPEN)
        return observed == SEAT_DEAD ? MUSTER__SEAT__STATE__DEAD : MUSTER__SEAT__STATE__LEFT;
    return process_state(holder) == PROCESS_STOPPED ? MUSTER__SEAT__STATE__STOPPED
                                                    : MUSTER__SEAT__STATE__RUNNING;
}

static void seat_describe(const struct barrier *barrier, uint32_t channel, seat_id seat,
                          struct rank_report *out)
{
    const struct segment *segment = &barrier->segment;
    enum seat_state observed = observe_seat(segment, seat);
    Muster__Seat *message = &out->seat;
    muster__seat__init(message);
    message->state = barrier->seat[seat].claim == CLAIM_NONE && observed <= SEAT_OPEN
                         ? MUSTER__SEAT__STATE__NEVER_JOINED
                         : report_seat_state(observed, barrier->seat[seat].holder);
    message->pid = (uint32_t)barrier_seat_pid(barrier, seat);
    if (observed < SEAT_OPEN)
        return;
    observe_profile(segment, seat, &out->profile);
    message->process = out->profile.process;
    message->mode = out->profile.mode;
    message->note = out->profile.note;
    message->clock_error_ns = out->profile.clock_error_ns;
    message->clock_skew_ns = barrier->seat[seat].clock_skew_ns;
    message->is_enqueued = observe_is_enqueued(segment, channel, seat);
    if (out->profile.gpu_vendor) {
        uuid_write(&out->profile, out->uuid);
        message->gpu_uuid = out->uuid;
        message->gpu_pci = out->profile.gpu_pci;
    }
}

static void arrival_describe(const struct segment *segment, seat_id seat, const struct event *seen,
                             struct segment_site *site, Muster__Arrival *out)
{
    muster__arrival__init(out);
    out->stamp = seen->stamp;
    out->time_ns = seen->time_ns;
    if (observe_site(segment, seat, seen->site, site)) {
        out->label = site->label;
        out->file = site->file;
        out->line = site->line;
    }
}

Muster__Arrival *report_last_seen(const struct segment *segment, uint32_t channel, seat_id seat,
                                  struct segment_site *site, Muster__Arrival *out)
{
    struct event newest = observe_latest(segment, channel, seat);
    /* Adds the physical time, from the journal. */
    observe_arrival(segment, channel, seat, newest.number, &newest);
    for (enum segment_mark_source source = 0; source < SEGMENT_MARK_SOURCES; source++) {
        struct event mark;
        if (observe_mark(segment, seat, source, observe_mark_count(segment, seat, source), &mark) &&
            mark.stamp > newest.stamp)
            newest = mark;
    }
    arrival_describe(segment, seat, &newest, site, out);
    return newest.stamp ? out : NULL;
}

static void stall_describe(struct report *report, const struct barrier *barrier)
{
    const struct stall *stall = &barrier->stall;
    Muster__Stall *out = &report->stall;
    muster__stall__init(out);
    out->channel = stall->channel;
    out->generation = stall->generation;
    out->since_ns = stall->since_ns;
    out->until_ns = stall->until_ns;
    struct rank_set ranks = seats_to_ranks(&barrier->segment, &stall->waiting);
    out->waiting = ranks_list(report, &ranks, &out->n_waiting);
    ranks = barrier->stall_missing ? *barrier->stall_missing
                                   : seats_to_ranks(&barrier->segment, &stall->missing);
    out->missing = ranks_list(report, &ranks, &out->n_missing);
    ranks = seats_to_ranks(&barrier->segment, &stall->enqueued);
    out->enqueued = ranks_list(report, &ranks, &out->n_enqueued);
    report->message.stall = stall->generation ? out : NULL;
}

/* Describes one channel, and returns whether any rank waits at it. */
static bool channel_describe(struct report *report, const struct barrier *barrier, uint32_t index,
                             struct job_snapshot *now)
{
    struct snapshot here;
    snapshot_take_with_joining(&barrier->segment, index, &here);
    snapshot_job(&barrier->segment, &here, now, report->seen);
    bool is_waiting = !now->is_complete && now->generation >= barrier->shape.first_generation;
    Muster__Generation *out = &report->channel[index];
    muster__generation__init(out);
    out->channel = index;
    out->generation = now->generation;
    out->is_complete = now->is_complete;
    out->total_count = rank_set_count(&now->members);
    for (rank_id rank = 0; rank < shape_ranks(&barrier->shape); rank++)
        out->arrived_count += report->seen[rank].stamp != 0;
    out->missing = ranks_list(report, &now->missing, &out->n_missing);
    if (is_waiting && barrier->channel[index].generation == now->generation)
        out->waited_ms = (clock_monotonic_ns() - barrier->channel[index].since_ns) / NS_PER_MS;
    report->channels[index] = out;
    return is_waiting;
}

/* Describes the marks in place of channel 0, at which nobody has ever arrived. A rank is missing
 * only while the barrier is late. */
static void marking_describe(struct report *report, const struct barrier *barrier,
                             struct rank_set *missing)
{
    const struct marking *marking = &barrier->marking;
    Muster__Generation *out = &report->channel[0];
    report->listed -= out->n_missing; /* That list was the last to be made. */
    *missing = (struct rank_set){ 0 };
    out->generation = marking->count + (marking->late_since_ns != 0);
    out->is_complete = !marking->late_since_ns;
    out->arrived_count = 0;
    for (seat_id seat = 0; seat < barrier->shape.seats; seat++) {
        const struct seat_info *info = &barrier->seat[seat];
        bool has_arrived = info->mark_count && info->mark_count >= out->generation;
        out->arrived_count += has_arrived;
        if (!has_arrived || !observe_mark(&barrier->segment, seat, SEGMENT_MARKS_OF_HOST,
                                          info->mark_count, &report->seen[seat]))
            report->seen[seat] = (struct event){ 0 };
        rank_set_put(missing, seat_to_rank(&barrier->segment, seat),
                     marking->late_since_ns && info->mark_count && !has_arrived);
    }
    out->missing = ranks_list(report, missing, &out->n_missing);
    if (marking->late_since_ns) {
        out->waited_ms = (clock_monotonic_ns() - marking->late_since_ns) / NS_PER_MS;
        report->message.state = MUSTER__BARRIER__STATE__LATE;
    }
}

static bool verdict_describe(struct report *report, const struct barrier *barrier)
{
    struct verdict *verdict = &report->verdict;
    if (!verdict_read(&barrier->segment, verdict))
        return false;
    Muster__Verdict *out = &report->verdict_message;
    muster__verdict__init(out);
    out->code = verdict->code;
    out->generation = verdict->failure.generation;
    out->channel = verdict->failure.channel;
    out->missing = ranks_list(report, &verdict->missing, &out->n_missing);
    out->reason = verdict->cause.reason;
    out->text = verdict_text(&barrier->segment, verdict, barrier->id->job, barrier->id->name,
                             report->verdict_text);
    report->message.verdict = out;
    return true;
}

static void ending_describe(struct report *report)
{
    Muster__Verdict *out = report->message.ending = &report->verdict_message;
    muster__verdict__init(out);
    out->code = report->postmortem.code;
    out->generation = report->postmortem.generation;
    out->channel = report->postmortem.channel;
    out->missing = ranks_list(report, &report->postmortem.missing, &out->n_missing);
    out->text = report->postmortem.text;
    out->is_ending = true;
}

static uint32_t channel_longest_waiting(const struct barrier *barrier)
{
    uint32_t longest = 0;
    for (uint32_t index = 1; index < barrier->shape.channels; index++) {
        const struct channel *best = &barrier->channel[longest];
        const struct channel *other = &barrier->channel[index];
        if (other->generation && (!best->generation || other->since_ns < best->since_ns))
            longest = index;
    }
    return longest;
}

static void remote_rank_describe(const struct segment *segment, rank_id rank,
                                 struct rank_report *out)
{
    remote_rank_read(segment, rank, &out->remote);
    out->seat.host = out->remote.host;
    out->seat.clock_error_ns += out->remote.clock_error_ns;
    if (out->remote.clock_skew_ns)
        out->seat.clock_skew_ns = out->remote.clock_skew_ns;
    if (rank_to_seat(segment, rank) != NO_SEAT)
        return;
    out->seat.pid = out->remote.pid;
    if (out->remote.state <= MUSTER__SEAT__STATE__DEAD)
        out->seat.state = (Muster__Seat__State)out->remote.state;
}

static void rank_describe(const struct barrier *barrier, uint32_t channel, rank_id rank,
                          const struct event *seen, bool is_missing, struct rank_report *out)
{
    const struct segment *segment = &barrier->segment;
    seat_id seat = rank_to_seat(segment, rank);
    if (seat != NO_SEAT) {
        seat_describe(barrier, channel, seat, out);
        arrival_describe(segment, seat, seen, &out->site, &out->arrival);
        if (is_missing && out->seat.process)
            out->seat.last_seen =
                report_last_seen(segment, channel, seat, &out->last_site, &out->last_seen);
    } else {
        muster__seat__init(&out->seat);
        muster__arrival__init(&out->arrival);
        out->arrival.stamp = seen->stamp;
        Muster__Arrival *last_seen =
            barrier->proxy ? barrier->core->hooks->last_seen(barrier, rank) : NULL;
        if (is_missing)
            out->seat.last_seen = last_seen;
        else if (last_seen && last_seen->stamp == seen->stamp)
            out->arrival = *last_seen;
    }
    if (segment->cluster)
        remote_rank_describe(segment, rank, out);
}

static void report_fill(struct report *report, const struct barrier *barrier,
                        const struct postmortem *given)
{
    Muster__Barrier *out = &report->message;
    muster__barrier__init(out);
    out->job = (char *)barrier->id->job;
    out->name = (char *)barrier->id->name;
    out->uid = barrier->id->uid;
    out->incarnation = barrier->incarnation;
    out->mode = observe_mode(&barrier->segment);
    out->described_ns = clock_wall_ns();
    out->opened_ns = barrier->opened_ns;
    out->broken_ns = barrier->broken_ns;
    out->ended_ns = barrier->ended_ns;
    out->is_one_launch = barrier->is_one_launch;
    report->family = barrier->family;
    out->family = report->family.id;
    out->n_family = family_count(&report->family);
    stall_describe(report, barrier);

    bool is_broken = verdict_describe(report, barrier);
    uint32_t current =
        is_broken ? report->verdict.failure.channel : channel_longest_waiting(barrier);
    bool has_first = is_broken && postmortem_first_to_go(barrier, &report->first_to_go);
    if (given)
        report->postmortem = *given;
    if (!is_broken && (given || postmortem_make(barrier, UINT64_MAX, &report->postmortem))) {
        ending_describe(report);
        current = report->postmortem.channel;
        has_first = report->postmortem.has_first;
        report->first_to_go = report->postmortem.first;
    }
    if (has_first) {
        muster__departure__init(out->first_to_go = &report->first_to_go_message);
        out->first_to_go->rank = report->first_to_go.rank;
        out->first_to_go->how = report->first_to_go.how;
    }
    struct job_snapshot now;
    for (uint32_t index = 0; index < barrier->shape.channels; index++)
        if (index != current)
            channel_describe(report, barrier, index, &now);
    bool is_waiting = channel_describe(report, barrier, current, &now);
    const struct channel *wait = &barrier->channel[current];
    out->only_marks = barrier->marking.is_on;
    if (is_broken)
        out->state = MUSTER__BARRIER__STATE__BROKEN;
    else if (out->only_marks && !out->ending && current == 0)
        marking_describe(report, barrier, &now.missing);
    else if (is_waiting && wait->is_late && wait->generation == now.generation)
        out->state = MUSTER__BARRIER__STATE__LATE;
    else if (is_waiting)
        out->state = MUSTER__BARRIER__STATE__WAITING;

    uint32_t ranks = shape_ranks(&barrier->shape);
    out->slurm_job = (char *)barrier->slurm_job;
    out->spans_hosts = barrier->shape.job_ranks != 0;
    for (rank_id rank = 0; rank < ranks; rank++) {
        struct rank_report *own = &report->rank[rank];
        rank_describe(barrier, current, rank, &report->seen[rank],
                      rank_set_has(&now.missing, rank) ||
                          (out->ending && rank_set_has(&report->postmortem.missing, rank)),
                      own);
        report->seats[rank] = &own->seat;
        report->arrivals[rank] = &own->arrival;
    }
    report->current = report->channel[current];
    report->current.arrivals = report->arrivals;
    report->current.n_arrivals = ranks;
    out->current = &report->current;
    out->seats = report->seats;
    out->n_seats = ranks;
    out->channels = report->channels;
    out->n_channels = barrier->shape.channels > 1 ? barrier->shape.channels : 0;
}

Muster__Barrier *report_new(const struct barrier *barrier, size_t history,
                            const struct postmortem *postmortem)
{
    size_t ranks = shape_ranks(&barrier->shape);
    size_t channels = barrier->shape.channels;
    struct report *report = malloc(sizeof *report + ranks * sizeof *report->rank);
    if (!report)
        return NULL;
    report->part = NULL;
    report->channel = calloc(channels, sizeof *report->channel);
    report->channels = calloc(channels, sizeof(Muster__Generation *));
    report->seats = calloc(ranks, sizeof(Muster__Seat *));
    report->arrivals = calloc(ranks, sizeof(Muster__Arrival *));
    report->seen = calloc(ranks, sizeof *report->seen);
    report->lists = calloc((channels + OTHER_LISTS) * ranks, sizeof *report->lists);
    report->listed = 0;
    report->history = history ? history_report(barrier->history, history) : NULL;
    if (!report->channel || !report->channels || !report->seats || !report->arrivals ||
        !report->seen || !report->lists || (history && !report->history)) {
        report_free(&report->message);
        return NULL;
    }
    report_fill(report, barrier, postmortem);
    if (!barrier->shape.job_ranks) {
        report->message.history = report->history;
        return &report->message;
    }
    report->message.part = report->part = part_new(barrier, &report->message, report->history);
    if (report->part)
        return &report->message;
    report_free(&report->message);
    return NULL;
}

void report_free(Muster__Barrier *message)
{
    struct report *report = (struct report *)message;
    free(report->part);
    free(report->history);
    free(report->lists);
    free(report->seen);
    free(report->arrivals);
    free(report->seats);
    free(report->channels);
    free(report->channel);
    free(report);
}
