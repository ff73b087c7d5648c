#include "cli/inquiry/lateness.h"

#include <inttypes.h>
#include <stdlib.h>
#include <sys/param.h>

#include "cli/inquiry/record.h"
#include "cli/print.h"
#include "common/util/clock.h"
#include "proto/limit.h"

/* A straggler is behind the median rank by more than some bar, in at least one meeting of 50, three
 * times as often as the typical other rank, and by three standard deviations. Counts are used
 * because one long pause of the machine outweighs any sum. Below the lowest bar lies the time that
 * Linux takes to wake ranks, which it does in much the same order each time. */
#define THRESHOLD_MIN_NS (100 * NS_PER_US)
#define ONE_IN 50
#define TIMES_AS_OFTEN 3
#define DEVIATIONS 3
#define NOISE_WEIGHT 3 /* A busy machine does not spread its delays evenly over the ranks. */

#define STRAGGLERS_DESCRIBED 3

static uint64_t excess(uint64_t a, uint64_t b)
{
    return a > b ? a - b : 0;
}

/* Fills in the row, and how far each rank was behind the first and behind the median. */
static void row_compute(struct lateness *lateness, size_t index, uint64_t *past_median_ns,
                        uint64_t *scratch)
{
    const struct timings *timings = &lateness->timings;
    size_t ranks = timings->ranks, count = 0;
    const uint64_t *time_ns = &timings->time_ns[index * ranks];
    const uint64_t *error_ns = &timings->error_ns[index * ranks];
    struct row_lateness *row = &lateness->row[index];
    row->last_rank = LATENESS_NOBODY;
    for (size_t rank = 0; rank < ranks; rank++) {
        if (!time_ns[rank])
            continue;
        row->first_ns = count ? MIN(row->first_ns, time_ns[rank]) : time_ns[rank];
        row->last_ns = MAX(row->last_ns, time_ns[rank]);
        scratch[count++] = time_ns[rank] + error_ns[rank];
    }
    uint64_t median_ns = percentile(scratch, count, 50);
    for (size_t rank = 0; rank < ranks && count > 1; rank++) {
        uint64_t earliest_ns = excess(time_ns[rank], error_ns[rank]);
        uint64_t behind_ns = excess(earliest_ns, scratch[0]);
        lateness->behind_ns[index * ranks + rank] = behind_ns;
        past_median_ns[index * ranks + rank] = excess(earliest_ns, median_ns);
        row->wait_ns = MAX(row->wait_ns, behind_ns);
        if (earliest_ns > scratch[count - 2]) {
            row->last_rank = rank;
            row->cost_ns = earliest_ns - scratch[count - 2];
            lateness->rank[rank].last_count++;
            lateness->rank[rank].cost_ns += row->cost_ns;
        }
    }
}

static void rank_compute(struct lateness *lateness, size_t rank, uint64_t *scratch)
{
    const struct timings *timings = &lateness->timings;
    struct rank_lateness *own = &lateness->rank[rank];
    for (size_t i = rank; i < timings->rows * timings->ranks; i += timings->ranks)
        if (timings->time_ns[i])
            scratch[own->count++] = lateness->behind_ns[i];
    own->p50_ns = percentile(scratch, own->count, 50);
    own->p99_ns = percentile(scratch, own->count, 99);
}

/* How often a rank was past a bar, and in how many unbroken spells. */
struct late_rows {
    uint64_t count, runs;
};

static struct late_rows late_rows_count(const struct timings *timings,
                                        const uint64_t *past_median_ns, size_t rank,
                                        uint64_t bar_ns, uint64_t *found)
{
    struct late_rows late_rows = { 0 };
    for (size_t i = rank; i < timings->rows * timings->ranks; i += timings->ranks) {
        if (past_median_ns[i] <= bar_ns)
            continue;
        found[late_rows.count++] = past_median_ns[i];
        late_rows.runs += i == rank || past_median_ns[i - timings->ranks] <= bar_ns;
    }
    return late_rows;
}

struct threshold {
    uint64_t ns;
    /* Where others are late in spells, or on several channels at once, many rows are one event. */
    uint64_t rows_per_event;
};

static bool is_significant(const struct timings *timings, const struct threshold *threshold,
                           uint64_t own, uint64_t typical)
{
    uint64_t lead = excess(own, typical);
    uint64_t variance = (own + NOISE_WEIGHT * typical) * threshold->rows_per_event;
    return own && own * ONE_IN >= timings->rows && own >= TIMES_AS_OFTEN * typical &&
           lead * lead >= DEVIATIONS * DEVIATIONS * variance;
}

static int late_rows_compare(const void *left, const void *right)
{
    const struct late_rows *a = left, *b = right;
    return (a->count > b->count) - (a->count < b->count);
}

/* Returns whether a higher bar could still name someone. */
static bool stragglers_find(struct lateness *lateness, const uint64_t *past_median_ns,
                            struct threshold *threshold, uint64_t *scratch)
{
    const struct timings *timings = &lateness->timings;
    struct late_rows *by_rank = allocated(calloc(timings->ranks, sizeof *by_rank));
    size_t judged = 0;
    for (size_t rank = 0; rank < timings->ranks; rank++)
        if (lateness->rank[rank].count)
            by_rank[judged++] =
                late_rows_count(timings, past_median_ns, rank, threshold->ns, scratch);
    qsort(by_rank, judged, sizeof *by_rank, late_rows_compare);
    uint64_t highest = by_rank[excess(judged, 1)].count;
    struct late_rows typical =
        by_rank[excess(judged, 2) / 2]; /* The median of all but the highest. */
    free(by_rank);
    threshold->rows_per_event =
        MAX(threshold->rows_per_event, typical.count / MAX(typical.runs, 1));

    for (size_t rank = 0; rank < timings->ranks; rank++) {
        struct rank_lateness *own = &lateness->rank[rank];
        size_t count = late_rows_count(timings, past_median_ns, rank, threshold->ns, scratch).count;
        if (!own->slow_count && is_significant(timings, threshold, count, typical.count)) {
            own->slow_count = count;
            own->slow_ns = percentile(scratch, count, 50);
        }
    }
    return is_significant(timings, threshold, highest, 0);
}

struct lateness lateness_of(struct timings timings)
{
    size_t rows = timings.rows, ranks = timings.ranks;
    struct lateness lateness = {
        .timings = timings,
        .behind_ns = allocated(calloc(rows * ranks + 1, sizeof(uint64_t))),
        .row = allocated(calloc(rows + 1, sizeof *lateness.row)),
        .rank = allocated(calloc(ranks, sizeof *lateness.rank)),
    };
    uint64_t *past_median_ns = allocated(calloc(rows * ranks + 1, sizeof *past_median_ns));
    uint64_t *scratch = allocated(calloc(MAX(rows, ranks), sizeof *scratch));
    for (size_t row = 0; row < rows; row++)
        row_compute(&lateness, row, past_median_ns, scratch);
    for (size_t rank = 0; rank < ranks; rank++)
        rank_compute(&lateness, rank, scratch);
    struct threshold threshold = { THRESHOLD_MIN_NS, timings.channels };
    while (stragglers_find(&lateness, past_median_ns, &threshold, scratch))
        threshold.ns += threshold.ns / 4;

    for (size_t row = 0; row < rows; row++)
        scratch[row] = lateness.row[row].wait_ns;
    lateness.wait_p50_ns = percentile(scratch, rows, 50);
    lateness.wait_p99_ns = percentile(scratch, rows, 99);
    free(scratch);
    free(past_median_ns);
    return lateness;
}

void lateness_free(struct lateness *lateness)
{
    timings_free(&lateness->timings);
    free(lateness->behind_ns);
    free(lateness->row);
    free(lateness->rank);
}

bool lateness_summary(const struct lateness *lateness, const char *what, struct string *out)
{
    uint32_t *slow = allocated(calloc(lateness->timings.ranks, sizeof *slow));
    size_t count = 0;
    for (uint32_t rank = 0; rank < lateness->timings.ranks; rank++)
        if (lateness->rank[rank].slow_count)
            slow[count++] = rank;

    *out = string_format("%s", count == 1 ? "Straggler: " : "Stragglers: ");
    if (count == 0)
        *out = string_format("No rank stands out in these %s", what);
    else if (count > STRAGGLERS_DESCRIBED)
        string_append(out, "%s", string_ranks(slow, count).text);
    for (size_t i = 0; i < count && count <= STRAGGLERS_DESCRIBED; i++) {
        const struct rank_lateness *own = &lateness->rank[slow[i]];
        string_append(out, "%s%s is about %s late in %s of the %s, and cost the others %s",
                      i ? "; " : "", barrier_rank_string(lateness->timings.barrier, slow[i]).text,
                      string_duration(own->slow_ns).text,
                      string_percent(own->slow_count, own->count).text, what,
                      string_duration(own->cost_ns).text);
    }
    string_append(out, ".");
    free(slow);
    return count;
}

struct string lateness_basis(const Muster__History *history)
{
    size_t rows = history->n_generations;
    if (history->lost_count)
        return string_format("Figures come from a sample: %zu of %" PRIu64 " generations. %" PRIu64
                             " went by unseen.",
                             rows, history->complete_count, history->lost_count);
    if (rows < history->complete_count)
        return string_format("Figures come from the last %zu of %" PRIu64 " generations.", rows,
                             history->complete_count);
    return string_format("Figures come from all %zu generation%s.", rows, rows == 1 ? "" : "s");
}

double lateness_rate(const struct lateness *generations, const Muster__History *history,
                     uint64_t until_ns)
{
    if (!history->n_generations || !generations->row[0].last_ns)
        return 0;
    /* The channels that the rows show stand for all. Generations count also where rows are lost. */
    uint64_t previous[LIMIT_CHANNELS] = { 0 }, count = 0;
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
