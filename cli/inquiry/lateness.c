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
#define BAR_LOWEST_NS (100 * NS_PER_US)
#define ONE_IN 50
#define TIMES_AS_OFTEN 3
#define DEVIATIONS 3
#define NOISE_WEIGHT 3 /* A busy machine does not spread its delays evenly over the ranks. */

#define FINDINGS_TOLD 3

static uint64_t excess(uint64_t a, uint64_t b)
{
    return a > b ? a - b : 0;
}

/* Fills in the row, and how far each rank was behind the first and behind the median. */
static void row_judge(struct lateness *lateness, size_t index, uint64_t *past_median_ns,
                      uint64_t *scratch)
{
    const struct meetings *meetings = &lateness->meetings;
    size_t ranks = meetings->ranks, count = 0;
    const uint64_t *time_ns = &meetings->time_ns[index * ranks];
    const uint64_t *error_ns = &meetings->error_ns[index * ranks];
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

static void rank_judge(struct lateness *lateness, size_t rank, uint64_t *scratch)
{
    const struct meetings *meetings = &lateness->meetings;
    struct rank_lateness *own = &lateness->rank[rank];
    for (size_t i = rank; i < meetings->rows * meetings->ranks; i += meetings->ranks)
        if (meetings->time_ns[i])
            scratch[own->count++] = lateness->behind_ns[i];
    own->p50_ns = percentile(scratch, own->count, 50);
    own->p99_ns = percentile(scratch, own->count, 99);
}

/* How often a rank was past a bar, and in how many unbroken spells. */
struct tally {
    uint64_t count, spells;
};

static struct tally past_bar(const struct meetings *meetings, const uint64_t *past_median_ns,
                             size_t rank, uint64_t bar_ns, uint64_t *found)
{
    struct tally tally = { 0 };
    for (size_t i = rank; i < meetings->rows * meetings->ranks; i += meetings->ranks) {
        if (past_median_ns[i] <= bar_ns)
            continue;
        found[tally.count++] = past_median_ns[i];
        tally.spells += i == rank || past_median_ns[i - meetings->ranks] <= bar_ns;
    }
    return tally;
}

struct bar {
    uint64_t ns;
    /* Where others are late in spells, or on several channels at once, many rows are one event. */
    uint64_t rows_per_event;
};

static bool is_no_chance(const struct meetings *meetings, const struct bar *bar, uint64_t own,
                         uint64_t typical)
{
    uint64_t lead = excess(own, typical);
    uint64_t variance = (own + NOISE_WEIGHT * typical) * bar->rows_per_event;
    return own && own * ONE_IN >= meetings->rows && own >= TIMES_AS_OFTEN * typical &&
           lead * lead >= DEVIATIONS * DEVIATIONS * variance;
}

static int tally_compare(const void *left, const void *right)
{
    const struct tally *a = left, *b = right;
    return (a->count > b->count) - (a->count < b->count);
}

/* Returns whether a higher bar could still name someone. */
static bool stragglers_find(struct lateness *lateness, const uint64_t *past_median_ns,
                            struct bar *bar, uint64_t *scratch)
{
    const struct meetings *meetings = &lateness->meetings;
    struct tally *tallies = allocated(calloc(meetings->ranks, sizeof *tallies));
    size_t judged = 0;
    for (size_t rank = 0; rank < meetings->ranks; rank++)
        if (lateness->rank[rank].count)
            tallies[judged++] = past_bar(meetings, past_median_ns, rank, bar->ns, scratch);
    qsort(tallies, judged, sizeof *tallies, tally_compare);
    uint64_t highest = tallies[excess(judged, 1)].count;
    struct tally typical = tallies[excess(judged, 2) / 2]; /* The median of all but the highest. */
    free(tallies);
    bar->rows_per_event = MAX(bar->rows_per_event, typical.count / MAX(typical.spells, 1));

    for (size_t rank = 0; rank < meetings->ranks; rank++) {
        struct rank_lateness *own = &lateness->rank[rank];
        size_t count = past_bar(meetings, past_median_ns, rank, bar->ns, scratch).count;
        if (!own->slow_count && is_no_chance(meetings, bar, count, typical.count)) {
            own->slow_count = count;
            own->slow_ns = percentile(scratch, count, 50);
        }
    }
    return is_no_chance(meetings, bar, highest, 0);
}

struct lateness lateness_of(struct meetings meetings)
{
    size_t rows = meetings.rows, ranks = meetings.ranks;
    struct lateness lateness = {
        .meetings = meetings,
        .behind_ns = allocated(calloc(rows * ranks + 1, sizeof(uint64_t))),
        .row = allocated(calloc(rows + 1, sizeof *lateness.row)),
        .rank = allocated(calloc(ranks, sizeof *lateness.rank)),
    };
    uint64_t *past_median_ns = allocated(calloc(rows * ranks + 1, sizeof *past_median_ns));
    uint64_t *scratch = allocated(calloc(MAX(rows, ranks), sizeof *scratch));
    for (size_t row = 0; row < rows; row++)
        row_judge(&lateness, row, past_median_ns, scratch);
    for (size_t rank = 0; rank < ranks; rank++)
        rank_judge(&lateness, rank, scratch);
    struct bar bar = { BAR_LOWEST_NS, meetings.channels };
    while (stragglers_find(&lateness, past_median_ns, &bar, scratch))
        bar.ns += bar.ns / 4;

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
    meetings_free(&lateness->meetings);
    free(lateness->behind_ns);
    free(lateness->row);
    free(lateness->rank);
}

bool lateness_finding(const struct lateness *lateness, const char *what, struct phrase *out)
{
    uint32_t *slow = allocated(calloc(lateness->meetings.ranks, sizeof *slow));
    size_t count = 0;
    for (uint32_t rank = 0; rank < lateness->meetings.ranks; rank++)
        if (lateness->rank[rank].slow_count)
            slow[count++] = rank;

    *out = phrase("%s", count == 1 ? "Straggler: " : "Stragglers: ");
    if (count == 0)
        *out = phrase("No rank stands out in these %s", what);
    else if (count > FINDINGS_TOLD)
        phrase_add(out, "%s", phrase_ranks(slow, count).text);
    for (size_t i = 0; i < count && count <= FINDINGS_TOLD; i++) {
        const struct rank_lateness *own = &lateness->rank[slow[i]];
        phrase_add(out, "%s%s is about %s late in %s of the %s, and cost the others %s",
                   i ? "; " : "", record_rank_phrase(lateness->meetings.barrier, slow[i]).text,
                   phrase_duration(own->slow_ns).text,
                   phrase_share(own->slow_count, own->count).text, what,
                   phrase_duration(own->cost_ns).text);
    }
    phrase_add(out, ".");
    free(slow);
    return count;
}

struct phrase lateness_basis(const Muster__History *history)
{
    size_t rows = history->n_generations;
    if (history->lost_count)
        return phrase("Figures come from a sample: %zu of %" PRIu64 " generations. %" PRIu64
                      " went by unseen.",
                      rows, history->complete_count, history->lost_count);
    if (rows < history->complete_count)
        return phrase("Figures come from the last %zu of %" PRIu64 " generations.", rows,
                      history->complete_count);
    return phrase("Figures come from all %zu generation%s.", rows, rows == 1 ? "" : "s");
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
    return span_ns ? (double)count / (double)generations->meetings.channels * (double)NS_PER_S /
                         (double)span_ns
                   : 0;
}
