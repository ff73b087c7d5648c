#include "daemon/report.h"

#include <stdio.h>
#include <stdlib.h>

#include "daemon/progress.h"
#include "proto/clock.h"
#include "proto/verdict.h"

#define VENDOR_NVIDIA 0x10de
#define UUID_TEXT_SIZE 48

/* The messages about one rank, with the text that they point to. */
struct rank_report {
    Muster__Seat seat;
    Muster__Arrival arrival;
    struct segment_profile profile;
    struct segment_site site;
    char uuid[UUID_TEXT_SIZE];
};

struct report {
    Muster__Barrier message;
    Muster__Generation current;
    Muster__Verdict verdict_message;
    struct verdict verdict;
    char verdict_text[VERDICT_TEXT_SIZE];
    uint32_t verdict_missing[LIMIT_RANKS];
    Muster__Seat *seats[LIMIT_RANKS];
    Muster__Arrival *arrivals[LIMIT_RANKS];

    Muster__Generation *channel;   /* [channels] */
    Muster__Generation **channels; /* [channels] */
    uint32_t *missing;             /* [channels][ranks] */
    struct rank_report rank[];
};

static size_t ranks_list(const struct rank_set *set, uint32_t *list)
{
    size_t count = 0;
    RANK_SET_FOR_EACH (rank, set)
        list[count++] = rank;
    return count;
}

/* As nvidia-smi prints it. */
static void uuid_write(const struct segment_profile *profile, char text[UUID_TEXT_SIZE])
{
    int used =
        snprintf(text, UUID_TEXT_SIZE, "%s", profile->gpu_vendor == VENDOR_NVIDIA ? "GPU-" : "");
    for (size_t i = 0; i < sizeof profile->gpu_uuid; i++)
        used += snprintf(text + used, (size_t)(UUID_TEXT_SIZE - used), "%s%02x",
                         i >= 4 && i <= 10 && i % 2 == 0 ? "-" : "", profile->gpu_uuid[i]);
}

static Muster__Seat__State seat_state(const struct seat *seat, enum seat_state observed)
{
    if (observed == SEAT_LEFT)
        return MUSTER__SEAT__STATE__LEFT;
    if (observed == SEAT_DEAD)
        return MUSTER__SEAT__STATE__DEAD;
    if (seat->claim == CLAIM_NONE)
        return MUSTER__SEAT__STATE__NEVER_JOINED;
    return process_state(seat->holder) == PROCESS_STOPPED ? MUSTER__SEAT__STATE__STOPPED
                                                          : MUSTER__SEAT__STATE__RUNNING;
}

static void seat_describe(const struct barrier *barrier, uint32_t channel, uint32_t rank,
                          struct rank_report *out)
{
    const struct segment *segment = &barrier->segment;
    enum seat_state observed = observe_seat(segment, rank);
    Muster__Seat *seat = &out->seat;
    muster__seat__init(seat);
    seat->state = seat_state(&barrier->seat[rank], observed);
    seat->pid = (uint32_t)barrier_seat_pid(barrier, rank);
    if (observed < SEAT_OPEN)
        return;
    observe_profile(segment, rank, &out->profile);
    seat->mode = out->profile.mode;
    seat->note = out->profile.note;
    seat->clock_error_ns = out->profile.clock_error_ns;
    seat->clock_skew_ns = barrier->seat[rank].clock_skew_ns;
    seat->is_enqueued = observe_is_enqueued(segment, channel, rank);
    if (out->profile.gpu_vendor) {
        uuid_write(&out->profile, out->uuid);
        seat->gpu_uuid = out->uuid;
        seat->gpu_pci = out->profile.gpu_pci;
    }
}

static void arrival_describe(const struct barrier *barrier, uint32_t rank,
                             const struct sighting *seen, struct rank_report *out)
{
    muster__arrival__init(&out->arrival);
    out->arrival.stamp = seen->stamp;
    out->arrival.time_ns = seen->time_ns;
    if (observe_site(&barrier->segment, rank, seen->site, &out->site)) {
        out->arrival.label = out->site.label;
        out->arrival.file = out->site.file;
        out->arrival.line = out->site.line;
    }
}

/* Returns whether anyone waits there. */
static bool channel_describe(struct report *report, const struct barrier *barrier, uint32_t index,
                             struct snapshot *now)
{
    bool is_waiting = progress_snapshot(barrier, index, now);
    Muster__Generation *out = &report->channel[index];
    muster__generation__init(out);
    out->channel = index;
    out->generation = now->generation;
    out->is_complete = now->is_complete;
    out->total_count = rank_set_count(&now->members);
    for (uint32_t rank = 0; rank < barrier->shape.ranks; rank++)
        out->arrived_count += now->arrival[rank].stamp != 0;
    out->missing = report->missing + (size_t)index * barrier->shape.ranks;
    out->n_missing = ranks_list(&now->missing, out->missing);
    if (is_waiting && barrier->channel[index].generation == now->generation)
        out->waited_ms = (clock_monotonic_ns() - barrier->channel[index].since_ns) / NS_PER_MS;
    report->channels[index] = out;
    return is_waiting;
}

static bool verdict_describe(struct report *report, const struct barrier *barrier)
{
    struct verdict *verdict = &report->verdict;
    if (!verdict_read(&barrier->segment, verdict))
        return false;
    Muster__Verdict *out = &report->verdict_message;
    muster__verdict__init(out);
    out->code = verdict->code;
    out->generation = verdict->scene.generation;
    out->channel = verdict->scene.channel;
    out->missing = report->verdict_missing;
    out->n_missing = ranks_list(&verdict->scene.missing, out->missing);
    out->reason = verdict->cause.reason;
    out->text = verdict_text(&barrier->segment, verdict, barrier->id->job, barrier->id->name,
                             report->verdict_text);
    report->message.verdict = out;
    return true;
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

static void report_fill(struct report *report, const struct barrier *barrier)
{
    Muster__Barrier *out = &report->message;
    muster__barrier__init(out);
    out->job = (char *)barrier->id->job;
    out->name = (char *)barrier->id->name;
    out->uid = barrier->id->uid;
    out->incarnation = barrier->incarnation;
    out->mode = observe_mode(&barrier->segment);

    bool is_broken = verdict_describe(report, barrier);
    uint32_t current = is_broken ? report->verdict.scene.channel : channel_longest_waiting(barrier);
    struct snapshot now;
    for (uint32_t index = 0; index < barrier->shape.channels; index++)
        if (index != current)
            channel_describe(report, barrier, index, &now);
    bool is_waiting = channel_describe(report, barrier, current, &now);
    const struct channel *wait = &barrier->channel[current];
    if (is_broken)
        out->state = MUSTER__BARRIER__STATE__BROKEN;
    else if (is_waiting && wait->is_late && wait->generation == now.generation)
        out->state = MUSTER__BARRIER__STATE__LATE;
    else if (is_waiting)
        out->state = MUSTER__BARRIER__STATE__WAITING;

    for (uint32_t rank = 0; rank < barrier->shape.ranks; rank++) {
        seat_describe(barrier, current, rank, &report->rank[rank]);
        arrival_describe(barrier, rank, &now.arrival[rank], &report->rank[rank]);
        report->seats[rank] = &report->rank[rank].seat;
        report->arrivals[rank] = &report->rank[rank].arrival;
    }
    report->current = report->channel[current];
    report->current.arrivals = report->arrivals;
    report->current.n_arrivals = barrier->shape.ranks;
    out->current = &report->current;
    out->seats = report->seats;
    out->n_seats = barrier->shape.ranks;
    out->channels = report->channels;
    out->n_channels = barrier->shape.channels > 1 ? barrier->shape.channels : 0;
}

struct report *report_new(const struct barrier *barrier)
{
    size_t ranks = barrier->shape.ranks;
    size_t channels = barrier->shape.channels;
    struct report *report = malloc(sizeof *report + ranks * sizeof *report->rank);
    if (!report)
        return NULL;
    report->channel = calloc(channels, sizeof *report->channel);
    report->channels = calloc(channels, sizeof(Muster__Generation *));
    report->missing = calloc(channels * ranks, sizeof *report->missing);
    if (!report->channel || !report->channels || !report->missing) {
        report_free(report);
        return NULL;
    }
    report_fill(report, barrier);
    return report;
}

Muster__Barrier *report_message(struct report *report)
{
    return &report->message;
}

void report_free(struct report *report)
{
    free(report->missing);
    free(report->channels);
    free(report->channel);
    free(report);
}
