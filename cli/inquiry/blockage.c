#include "cli/inquiry/blockage.h"

#include <muster/code.h>
#include <stdlib.h>
#include <string.h>

#include "cli/print.h"
#include "cli/view.h"
#include "common/util/clock.h"

/* The daemon looks at one barrier after another, so stalls that end together differ a little. */
#define STALL_SLACK_NS (500 * NS_PER_MS)

static const char *const absence_texts[][2] = {
    [ABSENCE_DEAD] = { "dead", "dead" },
    [ABSENCE_LEFT] = { "left", "closed the barrier" },
    [ABSENCE_STOPPED] = { "stopped", "stopped" },
    [ABSENCE_NEVER_JOINED] = { "never_joined", "never joined" },
    [ABSENCE_WAITING_ELSEWHERE] = { "waiting_elsewhere", "waiting at another barrier" },
    [ABSENCE_ENQUEUED] = { "enqueued", "enqueued, but the GPU has not got there" },
    [ABSENCE_NOT_ENQUEUED] = { "not_enqueued", "not yet enqueued, unless in a graph or a kernel" },
    [ABSENCE_NOT_ARRIVED] = { "not_arrived", "running, but has not arrived" },
};

const char *absence_name(enum absence_state state)
{
    return absence_texts[state][0];
}

const char *absence_words(enum absence_state state)
{
    return absence_texts[state][1];
}

bool record_is_blocked(const struct record *record)
{
    return record->barrier->verdict ||
           (record->is_open && record->barrier->state != MUSTER__BARRIER__STATE__IDLE);
}

const Muster__Arrival *blockage_arrival(const struct blockage *blockage, size_t rank)
{
    const Muster__Barrier *barrier = blockage->barrier;
    return barrier->current->generation == blockage->generation ? view_arrival(barrier, rank)
                                                                : NULL;
}

static bool list_has(const uint32_t *list, size_t count, uint32_t rank)
{
    for (size_t i = 0; i < count; i++)
        if (list[i] == rank)
            return true;
    return false;
}

/* The long wait that a broken barrier's verdict ended, or NULL. */
static const Muster__Stall *stall_at_break(const Muster__Barrier *barrier)
{
    const Muster__Stall *stall = barrier->stall;
    return stall && barrier->verdict && stall->generation == barrier->verdict->generation ? stall
                                                                                          : NULL;
}

/* Whether that rank of the other barrier waits now, or for a broken root did at the break. */
static bool is_waiting(const Muster__Barrier *root, const Muster__Barrier *other, uint32_t rank)
{
    if (root->verdict) {
        const Muster__Stall *own = stall_at_break(root), *stall = other->stall;
        return own && stall && stall->since_ns <= own->until_ns &&
               stall->until_ns + STALL_SLACK_NS >= own->until_ns &&
               list_has(stall->waiting, stall->n_waiting, rank);
    }
    /* A GPU rank that waits for the others to open has no stamp, nor has one that dropped out. */
    const Muster__Generation *now = other->current;
    return !other->verdict && other->state != MUSTER__BARRIER__STATE__IDLE &&
           other->seats[rank]->state == MUSTER__SEAT__STATE__RUNNING &&
           !list_has(now->missing, now->n_missing, rank) &&
           (view_arrival(other, rank) || now->total_count == other->n_seats);
}

static size_t seats_of_process(const Muster__Barrier *barrier, uint64_t process, uint32_t *last)
{
    size_t count = 0;
    for (uint32_t rank = 0; rank < barrier->n_seats; rank++) {
        if (barrier->seats[rank]->process == process) {
            *last = rank;
            count++;
        }
    }
    return count;
}

static const Muster__Barrier *elsewhere_find(const struct record *record,
                                             const Muster__Barrier *barrier, uint32_t rank)
{
    uint64_t process = barrier->seats[rank]->process;
    uint32_t there = 0;
    for (size_t i = 0; process && i <= record->related_count; i++) {
        const Muster__Barrier *other = i ? record->related[i - 1] : record->barrier;
        if (other->incarnation == barrier->incarnation || other->uid != barrier->uid)
            continue;
        /* A process with several ranks has a thread or a stream for each, known by its number. */
        size_t seats_here = seats_of_process(barrier, process, &there);
        size_t seats_there = seats_of_process(other, process, &there);
        if (seats_here > 1 || seats_there > 1)
            there = rank;
        if (seats_there && there < other->n_seats && other->seats[there]->process == process &&
            is_waiting(record->barrier, other, there))
            return other;
    }
    return NULL;
}

static enum absence_state seat_absence(const Muster__Seat *seat, bool is_enqueued)
{
    switch (seat->state) {
    case MUSTER__SEAT__STATE__NEVER_JOINED:
        return ABSENCE_NEVER_JOINED;
    case MUSTER__SEAT__STATE__STOPPED:
        return ABSENCE_STOPPED;
    case MUSTER__SEAT__STATE__LEFT:
        return ABSENCE_LEFT;
    case MUSTER__SEAT__STATE__DEAD:
        return ABSENCE_DEAD;
    default:
        if (is_enqueued)
            return ABSENCE_ENQUEUED;
        return *seat->gpu_uuid ? ABSENCE_NOT_ENQUEUED : ABSENCE_NOT_ARRIVED;
    }
}

static struct absence absence_of(const struct record *record, const Muster__Barrier *barrier,
                                 const Muster__Stall *stall, uint32_t rank)
{
    const Muster__Seat *seat = barrier->seats[rank];
    bool is_enqueued =
        stall ? list_has(stall->enqueued, stall->n_enqueued, rank) : seat->is_enqueued;
    struct absence absence = { rank, seat_absence(seat, is_enqueued), NULL };

    /* A missing rank that went during the wait would have been the verdict. */
    const Muster__Verdict *verdict = record->barrier->verdict;
    bool went_later = absence.state <= ABSENCE_LEFT && verdict && verdict->code != MUSTER_E_DIED &&
                      verdict->code != MUSTER_E_LEFT;
    if (absence.state > ABSENCE_WAITING_ELSEWHERE || went_later)
        absence.elsewhere = elsewhere_find(record, barrier, rank);
    if (absence.elsewhere)
        absence.state = ABSENCE_WAITING_ELSEWHERE;
    return absence;
}

static uint64_t first_arrival_ns(const struct blockage *blockage)
{
    uint64_t first_ns = 0;
    for (size_t rank = 0; rank < blockage->barrier->n_seats; rank++) {
        const Muster__Arrival *arrival = blockage_arrival(blockage, rank);
        if (arrival && arrival->time_ns && !blockage->barrier->seats[rank]->clock_skew_ns &&
            (!first_ns || arrival->time_ns < first_ns))
            first_ns = arrival->time_ns;
    }
    return first_ns;
}

static struct blockage blockage_of(const struct record *record, const Muster__Barrier *barrier)
{
    const Muster__Generation *now = barrier->current;
    const Muster__Verdict *verdict = record->barrier->verdict;
    const Muster__Stall *stall = NULL;
    const uint32_t *missing = now->missing;
    uint64_t since_ns = barrier->described_ns - now->waited_ms * NS_PER_MS;
    struct blockage out = {
        barrier, now->channel, now->generation, since_ns, NULL, now->n_missing
    };
    if (verdict && barrier == record->barrier) {
        stall = stall_at_break(barrier);
        missing = verdict->missing;
        out = (struct blockage){ barrier, verdict->channel,  verdict->generation, 0,
                                 NULL,    verdict->n_missing };
        out.since_ns = stall ? stall->since_ns : first_arrival_ns(&out);
    } else if (verdict) {
        stall = barrier->stall;
        missing = stall->missing;
        out = (struct blockage){ barrier,         stall->channel, stall->generation,
                                 stall->since_ns, NULL,           stall->n_missing };
    }
    out.absences = allocated(calloc(out.count + 1, sizeof *out.absences));
    for (size_t i = 0; i < out.count; i++)
        out.absences[i] = absence_of(record, barrier, stall, missing[i]);
    return out;
}

static bool chain_has(const struct chain *chain, const Muster__Barrier *barrier)
{
    for (size_t i = 0; i < chain->count; i++)
        if (chain->blockages[i].barrier == barrier)
            return true;
    return false;
}

static void cycle_note(struct chain *chain, const struct cycle_step *path, size_t length,
                       const Muster__Barrier *next)
{
    for (size_t start = 0; start < length && !chain->cycle_length; start++) {
        if (path[start].barrier == next) {
            chain->cycle_length = length - start;
            memcpy(chain->cycle, &path[start], chain->cycle_length * sizeof *path);
        }
    }
}

/* NOLINTNEXTLINE(misc-no-recursion): at most CHAIN_MOST deep. */
static void chain_visit(struct chain *chain, const struct record *record,
                        const Muster__Barrier *barrier, struct cycle_step *path, size_t depth)
{
    struct blockage blockage = chain->blockages[chain->count++] = blockage_of(record, barrier);
    for (size_t i = 0; i < blockage.count; i++) {
        const Muster__Barrier *next = blockage.absences[i].elsewhere;
        if (!next)
            continue;
        path[depth] = (struct cycle_step){ barrier, blockage.absences[i].rank };
        cycle_note(chain, path, depth + 1, next);
        if (!chain_has(chain, next) && chain->count < CHAIN_MOST)
            chain_visit(chain, record, next, path, depth + 1);
    }
}

void chain_follow(struct chain *chain, const struct record *record)
{
    struct cycle_step path[CHAIN_MOST];
    chain->count = chain->cycle_length = 0;
    chain->since_error_ns = record->gathering ? record->gathering->since_error_ns : 0;
    chain_visit(chain, record, record->barrier, path, 0);
}

void chain_free(struct chain *chain)
{
    for (size_t i = 0; i < chain->count; i++)
        free(chain->blockages[i].absences);
}
