/* Samples a barrier's progress: who waits since when, who is late, and whose clock is off. */
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <sys/param.h>

#include "common/util/clock.h"
#include "common/util/text.h"
#include "daemon/core/core.h"
#include "daemon/core/log.h"
#include "proto/limit.h"

const uint64_t spread_bound_ns[SPREAD_BOUNDS] = {
    NS_PER_US,       10 * NS_PER_US, 100 * NS_PER_US, NS_PER_MS,      10 * NS_PER_MS,
    100 * NS_PER_MS, NS_PER_S,       10 * NS_PER_S,   100 * NS_PER_S,
};

/* No healthy barrier comes near these limits. They keep a corrupted segment from swamping the
 * host's totals. */
#define LOST_PER_SAMPLE_MAX 100000000
#define SPREAD_MAX_NS (LIMIT_TIMEOUT_MS * NS_PER_MS)

static void spread_count(struct counters *counters, const struct history_row *row, uint32_t seats)
{
    uint64_t first_ns = UINT64_MAX;
    uint64_t last_ns = 0;
    uint32_t members = 0;
    for (seat_id seat = 0; seat < seats; seat++) {
        if (!row->arrival[seat].stamp)
            continue;
        first_ns = MIN(first_ns, row->arrival[seat].time_ns);
        last_ns = MAX(last_ns, row->arrival[seat].time_ns);
        members++;
    }
    if (members < 2 || last_ns - first_ns > SPREAD_MAX_NS)
        return;
    size_t bucket = 0;
    while (bucket < SPREAD_BOUNDS && last_ns - first_ns > spread_bound_ns[bucket])
        bucket++;
    counters->spreads[bucket]++;
    counters->spread_sum_s += (double)(last_ns - first_ns) / NS_PER_S;
}

static void history_sample_and_count(struct barrier *barrier)
{
    struct counters *counters = &barrier->core->counters;
    struct history *history = barrier->history;
    const struct segment *segment = &barrier->segment;
    uint64_t pushed = history->rows.pushed;
    uint64_t lost = history->lost;
    history_sample(history, segment);
    counters->generations +=
        history->rows.pushed - pushed + MIN(history->lost - lost, LOST_PER_SAMPLE_MAX);
    const struct history_row *row;
    for (uint64_t number = history->rows.pushed;
         number > pushed && (row = ring_item(&history->rows, number)); number--)
        spread_count(counters, row, shape_local_seats(&segment->shape));
}

/* Allows for the delay between a rank reading its clock and its arrival becoming visible. */
#define SKEW_SLACK_NS (20 * NS_PER_MS)

#define STALL_FROM_NS (50 * NS_PER_MS)

/* When a newly seen wait began, in monotonic time. That is the time of its first arrival, but no
 * earlier than the last sample, which did not see the wait. */
static uint64_t wait_start_ns(const struct barrier *barrier, const struct snapshot *now)
{
    uint64_t now_ns = clock_monotonic_ns();
    uint64_t wall_ns = clock_wall_ns();
    uint64_t first_ns = wall_ns;
    for (seat_id seat = 0; seat < barrier->shape.seats; seat++) {
        const struct event *arrival = &now->arrival[seat];
        if (arrival->stamp)
            first_ns = MIN(first_ns, arrival->time_ns ? arrival->time_ns : arrival->stamp);
    }
    return now_ns - MIN(wall_ns - first_ns, now_ns - barrier->sampled_ns);
}

/* Whether a live rank really waits. A rank that has arrived but drops, or has gone since, does
 * not. */
static bool someone_is_kept_waiting(const struct barrier *barrier, const struct snapshot *now)
{
    SEAT_SET_FOR_EACH (seat, &now->members)
        if (!seat_set_has(&now->missing, seat) && !now->arrival[seat].drops &&
            barrier->seat[seat].claim == CLAIM_MEMBER)
            return true;
    return false;
}

static void ranks_append(char *line, size_t size, const struct rank_set *ranks, const char *what)
{
    char phrase[RANK_SET_PHRASE_SIZE];
    if (!rank_set_is_empty(ranks))
        text_append(line, size, "%s%s %s", line[0] ? "; " : "", rank_set_phrase(ranks, phrase),
                    what);
}

static void lateness_log(const struct barrier *barrier, uint32_t channel,
                         const struct snapshot *now, uint64_t waited_ns)
{
    struct seat_set unopened = { 0 };
    struct seat_set stopped = { 0 };
    SEAT_SET_FOR_EACH (seat, &now->missing) {
        const struct seat_info *info = &barrier->seat[seat];
        if (info->claim == CLAIM_NONE)
            seat_set_add(&unopened, seat);
        else if (process_state(info->holder) == PROCESS_STOPPED)
            seat_set_add(&stopped, seat);
    }
    char who[3 * RANK_SET_TEXT_SIZE] = "";
    const struct segment *s = &barrier->segment;
    struct rank_set ranks = snapshot_missing(s, now->generation, &now->missing);
    ranks_append(who, sizeof who, &ranks, "missing");
    ranks = seats_to_ranks(s, &unopened);
    ranks_append(who, sizeof who, &ranks, "never joined");
    ranks = seats_to_ranks(s, &stopped);
    ranks_append(who, sizeof who, &ranks, "stopped");
    char where[32] = "";
    if (barrier->shape.channels > 1)
        snprintf(where, sizeof where, " of channel %u", channel);
    char duration[TEXT_DURATION_SIZE];
    barrier->core->counters.late_waits++;
    struct log_event event = { "late",           barrier->id->uid,
                               barrier->id->job, barrier->id->name,
                               now->generation,  NULL };
    log_barrier(&event, "uid %u: %s/%s is late at generation %" PRIu64 "%s after %s: %s",
                barrier->id->uid, barrier->id->job, barrier->id->name, now->generation, where,
                text_duration(waited_ns, duration), who);
}

/* A new arrival happened between the last sample and this one. If its time lies outside that
 * interval, the rank's clock is off by at least the difference. */
static void skew_measure(struct barrier *barrier, seat_id seat, uint64_t time_ns)
{
    /* The host's clock may have been set between the samples. So the interval covers the times by
     * both the old and the new setting. */
    uint64_t elapsed_ns = clock_monotonic_ns() - barrier->sampled_ns;
    uint64_t wall_ns = clock_wall_ns();
    uint64_t earliest_ns = MIN(barrier->sampled_wall_ns, wall_ns - elapsed_ns);
    uint64_t latest_ns = MAX(wall_ns, barrier->sampled_wall_ns + elapsed_ns);

    struct segment_profile profile;
    observe_profile(&barrier->segment, seat, &profile);
    uint64_t slack_ns = SKEW_SLACK_NS + (profile.clock_error_ns & MUSTER_WIRE_STAMP_MASK);
    int64_t skew_ns = 0;
    if (time_ns > latest_ns + slack_ns)
        skew_ns = (int64_t)(time_ns - latest_ns);
    else if (time_ns + slack_ns < earliest_ns)
        skew_ns = -(int64_t)(earliest_ns - time_ns);
    barrier->seat[seat].clock_skew_ns = skew_ns;
}

/* Records a wait as the barrier's stall, unless there is a verdict. If one sample sees waits on
 * several channels, the longest is kept. */
static void stall_record(struct barrier *barrier, uint32_t channel, const struct snapshot *now,
                         uint64_t since_ns, uint64_t wall_ns)
{
    if (barrier->stall.until_ns == wall_ns && barrier->stall.since_ns <= since_ns)
        return;
    struct stall stall = { .channel = channel,
                           .generation = now->generation,
                           .since_ns = since_ns,
                           .until_ns = wall_ns,
                           .missing = now->missing };
    SEAT_SET_FOR_EACH (seat, &now->members) {
        if (!seat_set_has(&now->missing, seat)) {
            if (!now->arrival[seat].drops)
                seat_set_add(&stall.waiting, seat);
        } else if (observe_is_enqueued(&barrier->segment, channel, seat)) {
            seat_set_add(&stall.enqueued, seat);
        }
    }
    if (verdict_is_set(&barrier->segment))
        return;
    barrier->stall = stall;
    if (barrier->stall_missing)
        *barrier->stall_missing =
            snapshot_missing(&barrier->segment, now->generation, &now->missing);
}

/* The barrier that Python's muster.mark() opens. Any other may yet be waited at. */
#define MARKS_NAME "marks"

static bool only_marks(const struct barrier *barrier)
{
    bool only = !barrier->shape.job_ranks && strcmp(barrier->id->name, MARKS_NAME) == 0;
    for (seat_id seat = 0; seat < barrier->shape.seats && only; seat++)
        only = !barrier->seat[seat].newest_stamp;
    return only;
}

static void marks_lateness_log(const struct barrier *barrier, const struct seat_set *still,
                               uint64_t still_ns)
{
    char phrase[RANK_SET_PHRASE_SIZE], duration[TEXT_DURATION_SIZE];
    struct rank_set ranks = seats_to_ranks(&barrier->segment, still);
    barrier->core->counters.late_waits++;
    struct log_event event = {
        "late", barrier->id->uid, barrier->id->job, barrier->id->name, barrier->marking.count + 1,
        NULL
    };
    log_barrier(&event, "uid %u: %s/%s is late: no mark from %s for %s", barrier->id->uid,
                barrier->id->job, barrier->id->name, rank_set_phrase(&ranks, phrase),
                text_duration(still_ns, duration));
}

/* Nobody waits where ranks only mark. So such a barrier is late when a rank's next mark is overdue
 * by warn_after, going by how long its last one took. */
static void marking_sample(struct barrier *barrier, uint64_t now_ns)
{
    uint64_t warn_after_ns = barrier->core->config->warn_after_ms * NS_PER_MS;
    uint64_t fewest = UINT64_MAX, since_ns = UINT64_MAX;
    struct marking *marking = &barrier->marking;
    struct seat_set still = { 0 };
    if (!only_marks(barrier) || verdict_is_set(&barrier->segment)) {
        *marking = (struct marking){ 0 };
        return;
    }
    for (seat_id seat = 0; seat < barrier->shape.seats; seat++) {
        struct seat_info *info = &barrier->seat[seat];
        uint64_t count = observe_mark_count(&barrier->segment, seat, SEGMENT_MARKS_OF_HOST);
        if (count != info->mark_count) {
            info->mark_gap_ns = info->mark_count ? now_ns - info->marked_ns : 0;
            info->mark_count = count;
            info->marked_ns = now_ns;
        }
        if (!count || info->claim != CLAIM_MEMBER)
            continue;
        fewest = MIN(fewest, count);
        if (now_ns - info->marked_ns >= warn_after_ns + info->mark_gap_ns) {
            seat_set_add(&still, seat);
            since_ns = MIN(since_ns, info->marked_ns);
        }
    }
    if (fewest != UINT64_MAX && fewest > marking->count) {
        barrier->core->counters.generations += MIN(fewest - marking->count, LOST_PER_SAMPLE_MAX);
        marking->count = fewest;
    }
    if (since_ns != UINT64_MAX && !marking->late_since_ns)
        marks_lateness_log(barrier, &still, now_ns - since_ns);
    marking->is_on = true;
    marking->late_since_ns = since_ns != UINT64_MAX ? since_ns : 0;
}

void progress_sample(struct barrier *barrier)
{
    uint64_t warn_after_ms = barrier->core->config->warn_after_ms;
    uint64_t now_ns = clock_monotonic_ns();
    uint64_t wall_ns = clock_wall_ns();
    uint32_t seats = barrier->shape.seats;
    uint64_t new_time_ns[LIMIT_SEATS];
    memset(new_time_ns, 0, seats * sizeof *new_time_ns);
    bool is_quiet = verdict_is_set(&barrier->segment);

    for (uint32_t index = 0; index < barrier->shape.channels; index++) {
        struct channel *channel = &barrier->channel[index];
        struct snapshot now;
        if (!snapshot_take_with_joining(&barrier->segment, index, &now))
            *channel = (struct channel){ 0 };
        else if (channel->generation != now.generation)
            *channel = (struct channel){ now.generation, wait_start_ns(barrier, &now), false };

        if (channel->generation && now_ns >= channel->since_ns + STALL_FROM_NS)
            stall_record(barrier, index, &now, wall_ns - (now_ns - channel->since_ns), wall_ns);
        if (channel->generation && !channel->is_late &&
            now_ns >= channel->since_ns + warn_after_ms * NS_PER_MS &&
            someone_is_kept_waiting(barrier, &now)) {
            channel->is_late = true;
            /* One slow rank holds up every channel at once, so a sample logs only one late
             * channel. */
            if (!is_quiet)
                lateness_log(barrier, index, &now, now_ns - channel->since_ns);
            is_quiet = true;
        }
        for (seat_id seat = 0; seat < seats; seat++) {
            if (now.arrival[seat].stamp > barrier->seat[seat].newest_stamp) {
                barrier->seat[seat].newest_stamp = now.arrival[seat].stamp;
                new_time_ns[seat] = now.arrival[seat].time_ns & MUSTER_WIRE_STAMP_MASK;
            }
        }
    }
    for (seat_id seat = 0; seat < seats; seat++)
        if (new_time_ns[seat])
            skew_measure(barrier, seat, new_time_ns[seat]);
    marking_sample(barrier, now_ns);
    if (barrier->proxy)
        barrier->core->hooks->sample(barrier);
    history_sample_and_count(barrier);
    barrier->sampled_ns = now_ns;
    barrier->sampled_wall_ns = wall_ns;
}
