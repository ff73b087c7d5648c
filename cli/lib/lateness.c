/* Who is late, and by how much. It has three steps: a table of times from a barrier's history, the
 * figures from that table, and their text and JSON. stragglers.c judges them. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#include "cli/lib/analysis.h"

/* Caps times and errors from a description. No real one is larger, and a sum of a few capped values
 * cannot overflow. */
#define TIME_MASK MUSTER_WIRE_STAMP_MASK

static int value_compare(const void *left, const void *right)
{
    uint64_t a = *(const uint64_t *)left, b = *(const uint64_t *)right;
    return COMPARE(a, b);
}

/* Sorts the values, and returns the one at that percentile, or 0 if there is none. */
static uint64_t percentile(uint64_t *values, size_t count, unsigned percent)
{
    if (!count)
        return 0;
    qsort(values, count, sizeof *values, value_compare);
    return values[MAX((count * percent + 99) / 100, 1) - 1];
}

/* The table of times */

static struct timings timings_new(const Muster__Barrier *barrier, size_t most_rows)
{
    size_t ranks = barrier->n_seats;
    struct timings timings = {
        .barrier = barrier,
        .ranks = ranks,
        .channels = 1,
        .channel = allocate(most_rows, sizeof(uint32_t)),
        .site = allocate(most_rows, sizeof(uint32_t)),
        .time_ns = allocate(most_rows, ranks * sizeof(uint64_t)),
        .error_ns = allocate(most_rows, ranks * sizeof(uint64_t)),
        .is_skewed = allocate(ranks, sizeof(bool)),
    };
    for (rank_id rank = 0; rank < ranks; rank++)
        timings.is_skewed[rank] = barrier->seats[rank]->clock_skew_ns != 0;
    return timings;
}

/* The error bound of the rank's clock against its host's. */
static uint64_t own_error_ns(const struct timings *timings, rank_id rank)
{
    return MIN(timings->barrier->seats[rank]->clock_error_ns, TIME_MASK / 4);
}

static void cell_fill(struct timings *timings, size_t row, rank_id rank, uint64_t time_ns,
                      uint32_t host_error_us)
{
    size_t cell = row * timings->ranks + rank;
    timings->time_ns[cell] = time_ns & TIME_MASK;
    timings->error_ns[cell] = own_error_ns(timings, rank) + host_error_us * NS_PER_US;
}

uint64_t timings_median_error_ns(const struct timings *timings, rank_id rank)
{
    uint64_t *errors = allocate(timings->rows, sizeof *errors);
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
    free(timings->channel);
    free(timings->site);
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

/* Sets is_skewed for ranks whose clocks are off. `before` and `after` are successive rows of one
 * channel. In real time, every arrival in `before` precedes every arrival in `after`, so a rank
 * whose times contradict that against half of the ranks has a bad clock. If any rank's own time
 * runs backwards, the host's clock was set back, and no rank is blamed. */
static void skew_detect(struct timings *timings, const uint64_t *before, const uint64_t *after,
                        uint64_t *scratch)
{
    const uint64_t *before_error_ns = &timings->error_ns[before - timings->time_ns];
    const uint64_t *after_error_ns = &timings->error_ns[after - timings->time_ns];
    uint64_t *earliest = scratch, *latest = scratch + timings->ranks;
    size_t count = 0;
    for (rank_id rank = 0; rank < timings->ranks; rank++) {
        if (!before[rank] || !after[rank])
            continue;
        if (after[rank] < before[rank])
            return;
        earliest[count] = before[rank] - MIN(before[rank], before_error_ns[rank]);
        latest[count++] = after[rank] + after_error_ns[rank];
    }
    uint64_t next_ns = percentile(latest, count, 50);
    uint64_t last_ns = percentile(earliest, count, 51);
    for (rank_id rank = 0; rank < timings->ranks; rank++) {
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
    timings.lacks_start = history->complete_count > timings.rows;
    timings.may_not_wait = barrier->has_unseen_ends;
    for (rank_id rank = history->n_tracks; rank--;) {
        const Muster__Track *track = history->tracks[rank];
        for (size_t row = 0; row < timings.rows; row++) {
            cell_fill(&timings, row, rank, track->times_ns[row],
                      row < track->n_clock_errors_us ? track->clock_errors_us[row] : 0);
            timings.channel[row] = history->channels[row];
            timings.site[row] = track->times_ns[row] ? track->sites[row] : timings.site[row];
        }
    }
    skewed_times_clear(&timings);

    uint64_t *scratch = allocate(2 * ranks, sizeof *scratch);
    const uint64_t *previous[LIMIT_CHANNELS] = { 0 };
    size_t channels = 0;
    for (size_t row = 0; row < timings.rows; row++) {
        const uint64_t **before = &previous[history->channels[row] % LIMIT_CHANNELS];
        /* A watched rank may enter a collective before the last one is complete. */
        if (*before && !barrier->is_watched)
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
    rank_id rank;
    bool is_by_number;
};

/* Orders marks by key, so that the marks of one row are adjacent. The key is the label and
 * `occurrence`, which counts the rank's marks with that label. If the daemon has lost either
 * (is_by_number), the key is `number`, which counts all marks of the rank's host side or of its
 * GPU. */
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
    for (rank_id rank = 0; rank < history->n_tracks; rank++) {
        const Muster__Track *track = history->tracks[rank];
        all = reallocate(all, *count + track->n_marks, sizeof *all);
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

/* Whether marks may be matched by `number`. That works only if all ranks make the same marks in the
 * same order, and two labels under one key show that they do not. */
static bool numbers_match(const struct keyed_mark *all, size_t count)
{
    for (size_t i = 1; i < count; i++)
        if (key_compare(&all[i - 1], &all[i]) == 0 && *all[i - 1].label && *all[i].label &&
            strcmp(all[i - 1].label, all[i].label) != 0)
            return false;
    return true;
}

/* The marks of one row, which are adjacent among the sorted marks. */
struct mark_row {
    const struct keyed_mark *marks;
    size_t count;
    uint64_t last_ns;
};

static int mark_row_compare(const void *left, const void *right)
{
    const struct mark_row *a = left, *b = right;
    return a->last_ns != b->last_ns ? COMPARE(a->last_ns, b->last_ns) : COMPARE(a->marks, b->marks);
}

struct timings timings_of_marks(const Muster__Barrier *barrier, const struct timings *generations)
{
    const Muster__History *history = barrier_history(barrier);
    size_t count, marking_ranks = 0;
    bool is_sample = false;
    struct keyed_mark *all = marks_sorted(history, &count);
    for (rank_id rank = 0; rank < history->n_tracks; rank++) {
        marking_ranks += history->tracks[rank]->n_marks != 0;
        is_sample |= history->tracks[rank]->lost_mark_count != 0;
    }
    marking_ranks = MAX(marking_ranks, 2);
    struct timings timings = timings_new(barrier, count / marking_ranks);
    timings.is_sample = is_sample;
    memcpy(timings.is_skewed, generations->is_skewed, timings.ranks * sizeof(bool));

    timings.may_not_wait = true;
    struct mark_row *rows = allocate(count / marking_ranks, sizeof *rows);
    bool trusts_numbers = numbers_match(all, count);
    for (size_t start = 0, end = 0; start < count; start = end) {
        uint64_t last_ns = 0;
        for (; end < count && key_compare(&all[start], &all[end]) == 0; end++)
            last_ns = MAX(last_ns, all[end].mark->time_ns);
        if (end - start >= marking_ranks && (trusts_numbers || !all[start].is_by_number))
            rows[timings.rows++] = (struct mark_row){ &all[start], end - start, last_ns };
    }
    qsort(rows, timings.rows, sizeof *rows, mark_row_compare);
    for (size_t row = 0; row < timings.rows; row++) {
        rank_id lowest = NO_RANK;
        for (const struct keyed_mark *own = rows[row].marks;
             own < rows[row].marks + rows[row].count; own++) {
            cell_fill(&timings, row, own->rank, own->mark->time_ns, own->mark->clock_error_us);
            timings.site[row] = own->rank < lowest ? own->mark->site : timings.site[row];
            lowest = MIN(lowest, own->rank);
        }
    }
    free(rows);
    free(all);
    skewed_times_clear(&timings);
    return timings;
}

/* How many marks with this label the rank has made, or 0 if that is unknown. */
static uint64_t occurrences_of(const Muster__History *history, rank_id rank, const char *label)
{
    const Muster__Track *track = history->tracks[rank];
    for (size_t i = track->lost_mark_count ? 0 : track->n_marks; i--;)
        if (strcmp(history_site(history, track->marks[i]->site)->label, label) == 0)
            return track->marks[i]->occurrence;
    return 0;
}

struct string marks_unequal_text(const Muster__Barrier *barrier)
{
    const Muster__History *history = barrier_history(barrier);
    uint64_t *counts = allocate(2 * history->n_tracks, sizeof *counts);
    uint64_t *sorted = counts + history->n_tracks;
    struct string out = { "" };
    for (size_t site = 0; site < MIN(history->n_sites, SEGMENT_SITES) && !*out.text; site++) {
        const char *label = history->sites[site]->label;
        size_t marking = 0;
        for (rank_id rank = 0; rank < history->n_tracks; rank++)
            if ((counts[rank] = occurrences_of(history, rank, label)))
                sorted[marking++] = counts[rank];
        /* A difference of one is a rank that is a moment ahead. */
        uint64_t usual = percentile(sorted, marking, 50);
        for (rank_id rank = 0; rank < history->n_tracks && !*out.text; rank++)
            if (counts[rank] && MAX(counts[rank], usual) - MIN(counts[rank], usual) > 1)
                out = string_format(
                    "The counts of the mark \"%s\" are unequal: %s has made %" PRIu64
                    ", and others %" PRIu64 ". Each rank's nth is compared with the others' nth, "
                    "so make every rank mark the same steps.",
                    label, barrier_rank_string(barrier, rank).text, counts[rank], usual);
    }
    free(counts);
    return out;
}

/* The figures */

static uint64_t excess(uint64_t a, uint64_t b)
{
    return a > b ? a - b : 0;
}

/* Fills in lateness->row[index], and how far each rank was behind the first arrival (behind_ns).
 * Each rank's earliest possible time is compared with
 * the others' latest, so that a clock's error never makes a rank look late. */
static void row_compute(struct lateness *lateness, size_t index, uint64_t *scratch)
{
    const struct timings *timings = &lateness->timings;
    size_t ranks = timings->ranks, count = 0;
    const uint64_t *time_ns = &timings->time_ns[index * ranks];
    const uint64_t *error_ns = &timings->error_ns[index * ranks];
    struct row_lateness *row = &lateness->row[index];
    row->last_rank = NO_RANK;
    for (rank_id rank = 0; rank < ranks; rank++) {
        if (!time_ns[rank])
            continue;
        row->first_ns = count ? MIN(row->first_ns, time_ns[rank]) : time_ns[rank];
        row->last_ns = MAX(row->last_ns, time_ns[rank]);
        scratch[count++] = time_ns[rank] + error_ns[rank];
    }
    qsort(scratch, count, sizeof *scratch, value_compare);
    for (rank_id rank = 0; rank < ranks && count > 1; rank++) {
        uint64_t earliest_ns = excess(time_ns[rank], error_ns[rank]);
        uint64_t behind_ns = excess(earliest_ns, scratch[0]);
        lateness->behind_ns[index * ranks + rank] = behind_ns;
        row->wait_ns = MAX(row->wait_ns, behind_ns);
        if (earliest_ns > scratch[count - 2]) {
            row->last_rank = rank;
            row->cost_ns = earliest_ns - scratch[count - 2];
            lateness->rank[rank].last_count++;
            lateness->rank[rank].cost_ns += row->cost_ns;
        }
    }
}

static void rank_compute(struct lateness *lateness, rank_id rank, uint64_t *scratch)
{
    const struct timings *timings = &lateness->timings;
    struct rank_lateness *own = &lateness->rank[rank];
    for (size_t i = rank; i < timings->rows * timings->ranks; i += timings->ranks)
        if (timings->time_ns[i])
            scratch[own->count++] = lateness->behind_ns[i];
    own->p50_ns = percentile(scratch, own->count, 50);
    own->p99_ns = percentile(scratch, own->count, 99);
}

struct lateness lateness_of(struct timings timings)
{
    size_t rows = timings.rows, ranks = timings.ranks;
    struct lateness lateness = {
        .timings = timings,
        .behind_ns = allocate(rows * ranks, sizeof(uint64_t)),
        .row = allocate(rows, sizeof *lateness.row),
        .rank = allocate(ranks, sizeof *lateness.rank),
    };
    uint64_t *scratch = allocate(MAX(rows, ranks), sizeof *scratch);
    for (size_t row = 0; row < rows; row++)
        row_compute(&lateness, row, scratch);
    for (rank_id rank = 0; rank < ranks; rank++)
        rank_compute(&lateness, rank, scratch);

    for (size_t row = 0; row < rows; row++)
        scratch[row] = lateness.row[row].wait_ns;
    lateness.wait_p50_ns = percentile(scratch, rows, 50);
    lateness.wait_p95_ns = percentile(scratch, rows, 95);
    lateness.wait_p99_ns = percentile(scratch, rows, 99);
    free(scratch);
    return lateness;
}

void lateness_free(struct lateness *lateness)
{
    timings_free(&lateness->timings);
    free(lateness->behind_ns);
    free(lateness->row);
    free(lateness->rank);
}

/* Text and JSON */

struct string lateness_basis(const Muster__Barrier *barrier)
{
    const Muster__History *history = barrier_history(barrier);
    const char *what = barrier_rows_name(barrier);
    size_t rows = history->n_generations;
    if (history->lost_count)
        return string_format("Figures come from a sample: %zu of %" PRIu64 " %s. %" PRIu64
                             " went by unseen.",
                             rows, history->complete_count, what, history->lost_count);
    if (rows < history->complete_count)
        return string_format("Figures come from the last %zu of %" PRIu64 " %s.", rows,
                             history->complete_count, what);
    return string_format("Figures come from all %zu %.*s.", rows, (int)strlen(what) - (rows == 1),
                         what);
}

struct span lateness_wait_span(const struct lateness *generations, const Muster__History *history,
                               size_t row, rank_id rank)
{
    const Muster__Track *track = history->tracks[rank];
    uint64_t trusted_ns = generations->timings.time_ns[row * generations->timings.ranks + rank];
    uint64_t last_ns = generations->row[row].last_ns;
    if (!track->stamps[row])
        return (struct span){ 0 };
    last_ns = last_ns ? last_ns : track->times_ns[row];
    return (struct span){ trusted_ns ? trusted_ns : last_ns, last_ns };
}

double lateness_rate(const struct lateness *generations, const Muster__History *history,
                     uint64_t until_ns)
{
    if (!generations->timings.rows || !generations->row[0].last_ns)
        return 0;
    /* Counts by generation numbers, so that lost rows count too. Channels with no row are left out
     * of the average. */
    uint64_t previous[LIMIT_CHANNELS] = { 0 };
    uint64_t count = history->n_generations ? 0 : generations->timings.rows - 1; /* Of marks. */
    for (size_t row = 0; row < history->n_generations; row++) {
        uint64_t *before = &previous[history->channels[row] % LIMIT_CHANNELS];
        count += *before ? excess(history->generations[row], *before) : 0;
        *before = history->generations[row];
    }
    uint64_t span_ns = excess(until_ns, generations->row[0].last_ns);
    return span_ns ? (double)count / (double)generations->timings.channels * (double)NS_PER_S /
                         (double)span_ns
                   : 0;
}

static json_t *rank_json(const struct lateness *lateness, rank_id rank)
{
    const struct rank_lateness *own = &lateness->rank[rank];
    const char *host = lateness->timings.barrier->seats[rank]->host;
    json_t *object = json_object();
    object_set_number(object, "rank", barrier_rank_number(lateness->timings.barrier, rank));
    if (*host)
        object_set_text(object, "host", host);
    object_set(object, "lateness_p50_ns", number_or_null_json(own->count, own->p50_ns));
    object_set(object, "lateness_p99_ns", number_or_null_json(own->count, own->p99_ns));
    object_set(object, "last_count", number_or_null_json(own->count, own->last_count));
    object_set(object, "cost_ns", number_or_null_json(own->count, own->cost_ns));
    object_set(object, "is_straggler", json_boolean(own->is_straggler));
    object_set_number(object, "clock_error_ns", timings_median_error_ns(&lateness->timings, rank));
    object_set(object, "clock_is_off", json_boolean(lateness->timings.is_skewed[rank]));
    return object;
}

json_t *lateness_json(json_t *object, const struct lateness *lateness)
{
    json_t *ranks = json_array(), *stragglers = json_array();
    for (rank_id rank = 0; rank < lateness->timings.ranks; rank++) {
        json_array_append_new(ranks, rank_json(lateness, rank));
        if (lateness->rank[rank].is_straggler)
            json_array_append_new(
                stragglers, json_integer(barrier_rank_number(lateness->timings.barrier, rank)));
    }
    object_set(object, "is_watched", json_boolean(lateness->timings.barrier->is_watched));
    object_set_number(object, "compared_count", lateness->timings.rows);
    object_set(object, "is_sample", json_boolean(lateness->timings.is_sample));
    object_set_number(object, "wait_p50_ns", lateness->wait_p50_ns);
    object_set_number(object, "wait_p99_ns", lateness->wait_p99_ns);
    object_set(object, "stragglers", stragglers);
    object_set(object, "ranks", ranks);
    return object;
}
