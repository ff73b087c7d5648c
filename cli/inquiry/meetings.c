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

static struct timings timings_new(const Muster__Barrier *barrier, size_t most_rows)
{
    size_t ranks = barrier->n_seats;
    struct timings timings = {
        .barrier = barrier,
        .ranks = ranks,
        .channels = 1,
        .time_ns = allocated(calloc(most_rows + 1, ranks * sizeof(uint64_t))),
        .error_ns = allocated(calloc(most_rows + 1, ranks * sizeof(uint64_t))),
        .is_skewed = allocated(calloc(ranks, sizeof(bool))),
    };
    for (size_t rank = 0; rank < ranks; rank++)
        timings.is_skewed[rank] = barrier->seats[rank]->clock_skew_ns != 0;
    return timings;
}

/* Of the rank's clock against its host's. */
static uint64_t own_error_ns(const struct timings *timings, size_t rank)
{
    return MIN(timings->barrier->seats[rank]->clock_error_ns, TIME_MASK / 4);
}

static void cell_fill(struct timings *timings, size_t row, size_t rank, uint64_t time_ns,
                      uint32_t host_error_us)
{
    size_t cell = row * timings->ranks + rank;
    timings->time_ns[cell] = time_ns & TIME_MASK;
    timings->error_ns[cell] = own_error_ns(timings, rank) + host_error_us * NS_PER_US;
}

uint64_t timings_median_error_ns(const struct timings *timings, size_t rank)
{
    uint64_t *errors = allocated(calloc(timings->rows + 1, sizeof *errors));
    size_t count = 0;
    for (size_t i = rank; i < timings->rows * timings->ranks; i += timings->ranks)
        if (timings->time_ns[i])
            errors[count++] = timings->error_ns[i];
    uint64_t usual_ns = count ? percentile(errors, count, 50) : own_error_ns(timings, rank);
    free(errors);
    return usual_ns;
}

void timings_free(struct timings *timings)
{
    free(timings->time_ns);
    free(timings->error_ns);
    free(timings->is_skewed);
}

static void skewed_times_clear(struct timings *timings)
{
    for (size_t i = 0; i < timings->rows * timings->ranks; i++)
        if (timings->is_skewed[i % timings->ranks])
            timings->time_ns[i] = 0;
}

/* Every arrival at one generation comes before every arrival at the next. A clock that says
 * otherwise, against half of all, is off. Where the host's clock was set back, all are fine. */
static void skew_detect(struct timings *timings, const uint64_t *before, const uint64_t *after,
                        uint64_t *scratch)
{
    const uint64_t *before_error_ns = &timings->error_ns[before - timings->time_ns];
    const uint64_t *after_error_ns = &timings->error_ns[after - timings->time_ns];
    uint64_t *earliest = scratch, *latest = scratch + timings->ranks;
    size_t count = 0;
    for (size_t rank = 0; rank < timings->ranks; rank++) {
        if (!before[rank] || !after[rank])
            continue;
        if (after[rank] < before[rank])
            return;
        earliest[count] = before[rank] - MIN(before[rank], before_error_ns[rank]);
        latest[count++] = after[rank] + after_error_ns[rank];
    }
    uint64_t next_ns = percentile(latest, count, 50);
    uint64_t last_ns = percentile(earliest, count, 51);
    for (size_t rank = 0; rank < timings->ranks; rank++) {
        uint64_t slack_ns = MAX(before_error_ns[rank], after_error_ns[rank]) + NS_PER_US;
        if (before[rank] && after[rank])
            timings->is_skewed[rank] |=
                before[rank] > next_ns + slack_ns || after[rank] + slack_ns < last_ns;
    }
}

struct timings timings_of_generations(const Muster__Barrier *barrier)
{
    const Muster__History *history = barrier_history(barrier);
    struct timings timings = timings_new(barrier, history->n_generations);
    size_t ranks = timings.ranks;
    timings.rows = history->n_generations;
    timings.is_sample = history->lost_count != 0;
    for (size_t rank = 0; rank < history->n_tracks; rank++) {
        const Muster__Track *track = history->tracks[rank];
        for (size_t row = 0; row < timings.rows; row++)
            cell_fill(&timings, row, rank, track->times_ns[row],
                      row < track->n_clock_errors_us ? track->clock_errors_us[row] : 0);
    }
    skewed_times_clear(&timings);

    uint64_t *scratch = allocated(calloc(2 * ranks, sizeof *scratch));
    const uint64_t *previous[LIMIT_CHANNELS] = { 0 };
    size_t channels = 0;
    for (size_t row = 0; row < timings.rows; row++) {
        const uint64_t **before = &previous[history->channels[row] % LIMIT_CHANNELS];
        if (*before)
            skew_detect(&timings, *before, &timings.time_ns[row * ranks], scratch);
        channels += !*before;
        *before = &timings.time_ns[row * ranks];
    }
    free(scratch);
    timings.channels = MAX(channels, 1);
    skewed_times_clear(&timings);
    return timings;
}

struct keyed_mark {
    const Muster__Mark *mark;
    const char *label;
    size_t rank;
    bool is_by_number;
};

/* Where the daemon has lost count of a label, the rank's count of all its marks stands in. */
static int key_compare(const void *left, const void *right)
{
    const struct keyed_mark *a = left, *b = right;
    if (a->is_by_number != b->is_by_number)
        return a->is_by_number - b->is_by_number;
    int order =
        a->is_by_number ? a->mark->is_from_gpu - b->mark->is_from_gpu : strcmp(a->label, b->label);
    if (order)
        return order;
    return a->is_by_number ? value_compare(&a->mark->number, &b->mark->number)
                           : value_compare(&a->mark->occurrence, &b->mark->occurrence);
}

static struct keyed_mark *marks_sorted(const Muster__History *history, size_t *count)
{
    struct keyed_mark *all = NULL;
    *count = 0;
    for (size_t rank = 0; rank < history->n_tracks; rank++) {
        const Muster__Track *track = history->tracks[rank];
        all = allocated(reallocarray(all, *count + track->n_marks + 1, sizeof *all));
        for (size_t i = 0; i < track->n_marks; i++) {
            const Muster__Mark *mark = track->marks[i];
            const char *label = history_site(history, mark->site)->label;
            all[(*count)++] =
                (struct keyed_mark){ mark, label, rank, !mark->occurrence || !*label };
        }
    }
    if (*count)
        qsort(all, *count, sizeof *all, key_compare);
    return all;
}

/* Counts of all marks only match if the ranks make the same marks. */
static bool numbers_match(const struct keyed_mark *all, size_t count)
{
    for (size_t i = 1; i < count; i++)
        if (key_compare(&all[i - 1], &all[i]) == 0 && *all[i - 1].label && *all[i].label &&
            strcmp(all[i - 1].label, all[i].label) != 0)
            return false;
    return true;
}

struct timings timings_of_marks(const Muster__Barrier *barrier, const struct timings *generations)
{
    const Muster__History *history = barrier_history(barrier);
    size_t count, marking_ranks = 0;
    bool is_sample = false;
    struct keyed_mark *all = marks_sorted(history, &count);
    for (size_t rank = 0; rank < history->n_tracks; rank++) {
        marking_ranks += history->tracks[rank]->n_marks != 0;
        is_sample |= history->tracks[rank]->lost_mark_count != 0;
    }
    marking_ranks = MAX(marking_ranks, 2);
    struct timings timings = timings_new(barrier, count / marking_ranks);
    timings.is_sample = is_sample;
    memcpy(timings.is_skewed, generations->is_skewed, timings.ranks * sizeof(bool));

    bool trusts_numbers = numbers_match(all, count);
    for (size_t start = 0, end = 0; start < count; start = end) {
        while (end < count && key_compare(&all[start], &all[end]) == 0)
            end++;
        if (end - start < marking_ranks || (all[start].is_by_number && !trusts_numbers))
            continue;
        for (size_t i = start; i < end; i++)
            cell_fill(&timings, timings.rows, all[i].rank, all[i].mark->time_ns,
                      all[i].mark->clock_error_us);
        timings.rows++;
    }
    free(all);
    skewed_times_clear(&timings);
    return timings;
}
