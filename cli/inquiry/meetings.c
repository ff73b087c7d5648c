#include "cli/inquiry/meetings.h"

#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#include "cli/inquiry/record.h"
#include "cli/print.h"
#include "common/util/clock.h"
#include "proto/limit.h"

/* No true time or error is larger, and sums of a few such cannot overflow. */
#define TIME_MASK MUSTER_WIRE_STAMP_MASK

static int value_compare(const void *left, const void *right)
{
    uint64_t a = *(const uint64_t *)left, b = *(const uint64_t *)right;
    return (a > b) - (a < b);
}

uint64_t percentile(uint64_t *values, size_t count, unsigned percent)
{
    if (!count)
        return 0;
    qsort(values, count, sizeof *values, value_compare);
    return values[MAX((count * percent + 99) / 100, 1) - 1];
}

static struct meetings meetings_new(const Muster__Barrier *barrier, size_t most_rows)
{
    size_t ranks = barrier->n_seats;
    struct meetings meetings = {
        .barrier = barrier,
        .ranks = ranks,
        .channels = 1,
        .time_ns = allocated(calloc(most_rows + 1, ranks * sizeof(uint64_t))),
        .error_ns = allocated(calloc(most_rows + 1, ranks * sizeof(uint64_t))),
        .is_skewed = allocated(calloc(ranks, sizeof(bool))),
    };
    for (size_t rank = 0; rank < ranks; rank++)
        meetings.is_skewed[rank] = barrier->seats[rank]->clock_skew_ns != 0;
    return meetings;
}

/* Of the rank's clock against its host's. */
static uint64_t own_error_ns(const struct meetings *meetings, size_t rank)
{
    return MIN(meetings->barrier->seats[rank]->clock_error_ns, TIME_MASK / 4);
}

static void cell_fill(struct meetings *meetings, size_t row, size_t rank, uint64_t time_ns,
                      uint32_t host_error_us)
{
    size_t cell = row * meetings->ranks + rank;
    meetings->time_ns[cell] = time_ns & TIME_MASK;
    meetings->error_ns[cell] = own_error_ns(meetings, rank) + host_error_us * NS_PER_US;
}

uint64_t meetings_usual_error_ns(const struct meetings *meetings, size_t rank)
{
    uint64_t *errors = allocated(calloc(meetings->rows + 1, sizeof *errors));
    size_t count = 0;
    for (size_t i = rank; i < meetings->rows * meetings->ranks; i += meetings->ranks)
        if (meetings->time_ns[i])
            errors[count++] = meetings->error_ns[i];
    uint64_t usual_ns = count ? percentile(errors, count, 50) : own_error_ns(meetings, rank);
    free(errors);
    return usual_ns;
}

void meetings_free(struct meetings *meetings)
{
    free(meetings->time_ns);
    free(meetings->error_ns);
    free(meetings->is_skewed);
}

static void skewed_leave_out(struct meetings *meetings)
{
    for (size_t i = 0; i < meetings->rows * meetings->ranks; i++)
        if (meetings->is_skewed[i % meetings->ranks])
            meetings->time_ns[i] = 0;
}

/* Every arrival at one generation comes before every arrival at the next. A clock that says
 * otherwise, against half of all, is off. Where the host's clock was set back, all are fine. */
static void order_check(struct meetings *meetings, const uint64_t *before, const uint64_t *after,
                        uint64_t *scratch)
{
    const uint64_t *before_error_ns = &meetings->error_ns[before - meetings->time_ns];
    const uint64_t *after_error_ns = &meetings->error_ns[after - meetings->time_ns];
    uint64_t *earliest = scratch, *latest = scratch + meetings->ranks;
    size_t count = 0;
    for (size_t rank = 0; rank < meetings->ranks; rank++) {
        if (!before[rank] || !after[rank])
            continue;
        if (after[rank] < before[rank])
            return;
        earliest[count] = before[rank] - MIN(before[rank], before_error_ns[rank]);
        latest[count++] = after[rank] + after_error_ns[rank];
    }
    uint64_t next_ns = percentile(latest, count, 50);
    uint64_t last_ns = percentile(earliest, count, 51);
    for (size_t rank = 0; rank < meetings->ranks; rank++) {
        uint64_t slack_ns = MAX(before_error_ns[rank], after_error_ns[rank]) + NS_PER_US;
        if (before[rank] && after[rank])
            meetings->is_skewed[rank] |=
                before[rank] > next_ns + slack_ns || after[rank] + slack_ns < last_ns;
    }
}

struct meetings meetings_of_generations(const Muster__Barrier *barrier)
{
    const Muster__History *history = record_history(barrier);
    struct meetings meetings = meetings_new(barrier, history->n_generations);
    size_t ranks = meetings.ranks;
    meetings.rows = history->n_generations;
    meetings.is_sample = history->lost_count != 0;
    for (size_t rank = 0; rank < history->n_tracks; rank++) {
        const Muster__Track *track = history->tracks[rank];
        for (size_t row = 0; row < meetings.rows; row++)
            cell_fill(&meetings, row, rank, track->times_ns[row],
                      row < track->n_clock_errors_us ? track->clock_errors_us[row] : 0);
    }
    skewed_leave_out(&meetings);

    uint64_t *scratch = allocated(calloc(2 * ranks, sizeof *scratch));
    const uint64_t *previous[LIMIT_CHANNELS] = { 0 };
    size_t channels = 0;
    for (size_t row = 0; row < meetings.rows; row++) {
        const uint64_t **before = &previous[history->channels[row] % LIMIT_CHANNELS];
        if (*before)
            order_check(&meetings, *before, &meetings.time_ns[row * ranks], scratch);
        channels += !*before;
        *before = &meetings.time_ns[row * ranks];
    }
    free(scratch);
    meetings.channels = MAX(channels, 1);
    skewed_leave_out(&meetings);
    return meetings;
}

struct placed_mark {
    const Muster__Mark *mark;
    const char *label;
    size_t rank;
    bool is_by_number;
};

/* Where the daemon has lost count of a label, the rank's count of all its marks stands in. */
static int place_compare(const void *left, const void *right)
{
    const struct placed_mark *a = left, *b = right;
    if (a->is_by_number != b->is_by_number)
        return a->is_by_number - b->is_by_number;
    int order =
        a->is_by_number ? a->mark->is_from_gpu - b->mark->is_from_gpu : strcmp(a->label, b->label);
    if (order)
        return order;
    return a->is_by_number ? value_compare(&a->mark->number, &b->mark->number)
                           : value_compare(&a->mark->occurrence, &b->mark->occurrence);
}

static struct placed_mark *marks_place(const Muster__History *history, size_t *count)
{
    struct placed_mark *all = NULL;
    *count = 0;
    for (size_t rank = 0; rank < history->n_tracks; rank++) {
        const Muster__Track *track = history->tracks[rank];
        all = allocated(reallocarray(all, *count + track->n_marks + 1, sizeof *all));
        for (size_t i = 0; i < track->n_marks; i++) {
            const Muster__Mark *mark = track->marks[i];
            const char *label = record_site(history, mark->site)->label;
            all[(*count)++] =
                (struct placed_mark){ mark, label, rank, !mark->occurrence || !*label };
        }
    }
    if (*count)
        qsort(all, *count, sizeof *all, place_compare);
    return all;
}

/* Counts of all marks only match if the ranks make the same marks. */
static bool numbers_match(const struct placed_mark *all, size_t count)
{
    for (size_t i = 1; i < count; i++)
        if (place_compare(&all[i - 1], &all[i]) == 0 && *all[i - 1].label && *all[i].label &&
            strcmp(all[i - 1].label, all[i].label) != 0)
            return false;
    return true;
}

struct meetings meetings_of_marks(const Muster__Barrier *barrier,
                                  const struct meetings *generations)
{
    const Muster__History *history = record_history(barrier);
    size_t count, markers = 0;
    bool is_sample = false;
    struct placed_mark *all = marks_place(history, &count);
    for (size_t rank = 0; rank < history->n_tracks; rank++) {
        markers += history->tracks[rank]->n_marks != 0;
        is_sample |= history->tracks[rank]->lost_mark_count != 0;
    }
    markers = MAX(markers, 2);
    struct meetings meetings = meetings_new(barrier, count / markers);
    meetings.is_sample = is_sample;
    memcpy(meetings.is_skewed, generations->is_skewed, meetings.ranks * sizeof(bool));

    bool trusts_numbers = numbers_match(all, count);
    for (size_t start = 0, end = 0; start < count; start = end) {
        while (end < count && place_compare(&all[start], &all[end]) == 0)
            end++;
        if (end - start < markers || (all[start].is_by_number && !trusts_numbers))
            continue;
        for (size_t i = start; i < end; i++)
            cell_fill(&meetings, meetings.rows, all[i].rank, all[i].mark->time_ns,
                      all[i].mark->clock_error_us);
        meetings.rows++;
    }
    free(all);
    skewed_leave_out(&meetings);
    return meetings;
}
