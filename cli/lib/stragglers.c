/* Which ranks slow a job down. First each delay is charged to the rank that caused it, once. Then a
 * rank is named if its charges are a real share of the elapsed time, all the way through. */
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#include "cli/lib/analysis.h"

/* Linux wakes ranks in much the same order each time. That takes less than this, which is never
 * charged. */
#define LATE_FROM_NS ((int64_t)(100 * NS_PER_US))
/* Of the elapsed time. It lies between the 1% that is of no interest, and what is left of 5% when
 * the ranks jitter. */
#define SHARE_LEAST 0.025
#define LATE_STEPS_LEAST 8
#define PERIOD_MOST 1024

/* The rows of one channel of a table. They follow each other in time. */
struct series {
    const struct straggler_table *table;
    size_t *rows, count;
    size_t period;    /* How many rows make a step. */
    bool *is_carried; /* [period]: at this place in the step, lateness is left from the last row. */
    /* As of the row that was charged last: */
    uint64_t release_ns;
    int64_t *late_ns; /* [column] */
    int64_t *held_ns; /* [column]: the rank's held_ns. */
};

struct point {
    struct series *series;
    size_t index; /* In series->rows. */
    uint64_t release_ns;
};

struct charge {
    size_t point;
    int64_t ns; /* Negative if the rank caught up on a delay that had been charged. */
};

struct rank_account {
    uint64_t *entries_ns; /* All its times, sorted. */
    size_t entry_count;
    /* The sum of its waits and charges. They make it late at other barriers, by no new fault. */
    int64_t held_ns;
    int64_t held_at_meeting_ns; /* held_ns when all ranks last met, which evened them out. */
    uint64_t charged_until_ns;
    struct charge *charges;
    size_t charge_count;
    const char *host;
};

struct ledger {
    struct series *series;
    size_t series_count;
    struct point *points; /* The rows of all series, by their last arrival. */
    size_t count;
    struct rank_account *rank;
    size_t ranks, judged_ranks;
};

static int signed_compare(const void *left, const void *right)
{
    int64_t a = *(const int64_t *)left, b = *(const int64_t *)right;
    return COMPARE(a, b);
}

static int real_compare(const void *left, const void *right)
{
    double a = *(const double *)left, b = *(const double *)right;
    return COMPARE(a, b);
}

/* Sorts the values. Of two in the middle it gives the lower, so that half of the ranks may be
 * late. */
static int64_t median(int64_t *values, size_t count)
{
    qsort(values, count, sizeof *values, signed_compare);
    return count ? values[(count - 1) / 2] : 0;
}

static const struct timings *timings_of(const struct series *series)
{
    return &series->table->lateness->timings;
}

static const uint64_t *times_of(const struct series *series, size_t index)
{
    return &timings_of(series)->time_ns[series->rows[index] * timings_of(series)->ranks];
}

/* Steps */

/* The shortest distance at which the rows' call sites repeat, or 1. The first quarter may be the
 * job's start, and one row in 50 may be out of turn. */
static size_t period_find(const struct series *series)
{
    const uint32_t *site = timings_of(series)->site;
    size_t from = series->count / 4, length = series->count - from;
    for (size_t period = 1; period <= MIN(length / 3, PERIOD_MOST); period++) {
        size_t misses = 0, allowed = (length - period) / 50;
        for (size_t i = from + period; i < series->count && misses <= allowed; i++)
            misses += site[series->rows[i]] != site[series->rows[i - period]];
        if (misses <= allowed)
            return period;
    }
    return 1;
}

/* How much further the column is behind the next one than it was a step ago. */
static int64_t drift_ns(const struct series *series, size_t index, size_t column)
{
    const uint64_t *now = times_of(series, index), *then = times_of(series, index - series->period);
    return (int64_t)((now[column] - now[column + 1]) - (then[column] - then[column + 1]));
}

/* Where nobody waits, as at a mark or at one of DDP's buckets, a delay shows again in the next row.
 * Such places are told by the ranks' jitter, which shows again too. Every step has one place at
 * least where ranks do wait. */
static void carried_places_find(struct series *series)
{
    size_t period = series->period, least_place = 0;
    double least = 1;
    series->is_carried = allocate(period, sizeof(bool));
    for (size_t place = 0; place < period && timings_of(series)->may_not_wait; place++) {
        size_t votes = 0, alike = 0;
        for (size_t i = period + (place ? place : period); i < series->count; i += period) {
            for (size_t column = 0; column + 1 < timings_of(series)->ranks; column++, votes++) {
                double now = (double)drift_ns(series, i, column);
                double before = (double)drift_ns(series, i - 1, column);
                alike += (now - before) * (now - before) < now * now;
            }
        }
        double share = votes ? (double)alike / (double)votes : 0;
        series->is_carried[place] = share >= 0.6;
        least_place = share < least ? place : least_place;
        least = MIN(least, share);
    }
    series->is_carried[least_place] = false;
}

/* The ledger */

/* The time from which every table has its rows. Before it, a rank's waits may be unknown. */
static uint64_t common_start_ns(const struct straggler_table *tables, size_t count)
{
    uint64_t start_ns = 1;
    for (size_t i = 0; i < count; i++) {
        const struct lateness *lateness = tables[i].lateness;
        if (lateness->timings.rows && lateness->timings.lacks_start)
            start_ns = MAX(start_ns, lateness->row[0].last_ns);
    }
    return start_ns;
}

static void series_add(struct ledger *ledger, const struct straggler_table *table,
                       uint64_t start_ns)
{
    const struct timings *timings = &table->lateness->timings;
    struct series *of_channel[LIMIT_CHANNELS] = { 0 };
    for (size_t row = 0; row < timings->rows; row++) {
        uint64_t release_ns = table->lateness->row[row].last_ns;
        if (release_ns < start_ns)
            continue;
        struct series **place = &of_channel[timings->channel[row] % LIMIT_CHANNELS];
        if (!*place) {
            *place = &ledger->series[ledger->series_count++];
            **place = (struct series){ .table = table,
                                       .rows = allocate(timings->rows, sizeof(size_t)),
                                       .late_ns = allocate(timings->ranks, sizeof(int64_t)),
                                       .held_ns = allocate(timings->ranks, sizeof(int64_t)) };
        }
        ledger->points[ledger->count++] = (struct point){ *place, (*place)->count, release_ns };
        (*place)->rows[(*place)->count++] = row;
    }
}

static int point_compare(const void *left, const void *right)
{
    const struct point *a = left, *b = right;
    int order = COMPARE(a->release_ns, b->release_ns);
    order = order ? order : COMPARE(a->series, b->series);
    return order ? order : COMPARE(a->index, b->index);
}

static void entries_add(struct ledger *ledger, const struct series *series)
{
    for (size_t column = 0; column < timings_of(series)->ranks; column++) {
        struct rank_account *own = &ledger->rank[series->table->ranks[column]];
        const char *host = timings_of(series)->barrier->seats[column]->host;
        own->host = own->host && !*host ? own->host : host;
        own->entries_ns =
            reallocate(own->entries_ns, own->entry_count + series->count, sizeof(uint64_t));
        for (size_t i = 0; i < series->count; i++)
            if (times_of(series, i)[column])
                own->entries_ns[own->entry_count++] = times_of(series, i)[column];
    }
}

static struct ledger ledger_of(const struct straggler_table *tables, size_t count)
{
    struct ledger ledger = { 0 };
    size_t rows = 0, channels = 0;
    for (size_t i = 0; i < count; i++) {
        rows += tables[i].lateness->timings.rows;
        channels += tables[i].lateness->timings.channels;
        for (size_t column = 0; column < tables[i].lateness->timings.ranks; column++)
            ledger.ranks = MAX(ledger.ranks, tables[i].ranks[column] + 1U);
    }
    ledger.series = allocate(channels, sizeof *ledger.series);
    ledger.points = allocate(rows, sizeof *ledger.points);
    ledger.rank = allocate(ledger.ranks, sizeof *ledger.rank);
    uint64_t start_ns = common_start_ns(tables, count);
    for (size_t i = 0; i < count; i++)
        series_add(&ledger, &tables[i], start_ns);
    qsort(ledger.points, ledger.count, sizeof *ledger.points, point_compare);
    for (size_t i = 0; i < ledger.series_count; i++) {
        ledger.series[i].period = period_find(&ledger.series[i]);
        carried_places_find(&ledger.series[i]);
        entries_add(&ledger, &ledger.series[i]);
    }
    for (struct rank_account *own = ledger.rank; own < ledger.rank + ledger.ranks; own++) {
        if (own->entry_count) /* Times are far below 2^63, so they sort as signed numbers. */
            qsort(own->entries_ns, own->entry_count, sizeof(uint64_t), signed_compare);
        own->charges = allocate(own->entry_count, sizeof *own->charges);
        ledger.judged_ranks += own->entry_count != 0;
    }
    return ledger;
}

static void ledger_free(struct ledger *ledger)
{
    for (size_t i = 0; i < ledger->series_count; i++) {
        free(ledger->series[i].rows);
        free(ledger->series[i].is_carried);
        free(ledger->series[i].late_ns);
        free(ledger->series[i].held_ns);
    }
    for (size_t rank = 0; rank < ledger->ranks; rank++) {
        free(ledger->rank[rank].entries_ns);
        free(ledger->rank[rank].charges);
    }
    free(ledger->series);
    free(ledger->points);
    free(ledger->rank);
}

/* Charges */

/* The cap keeps sums of made-up times from overflowing. No job is held for years. */
static int64_t capped(int64_t ns)
{
    return MAX(MIN(ns, 1LL << 56), -(1LL << 56));
}

/* How long the rank waited for the release. It did not wait if it entered something else first. */
static int64_t waited_ns(const struct rank_account *own, uint64_t time_ns, uint64_t release_ns)
{
    size_t low = 0, high = own->entry_count;
    while (low < high) {
        size_t middle = low + (high - low) / 2;
        if (own->entries_ns[middle] <= time_ns)
            low = middle + 1;
        else
            high = middle;
    }
    return low < own->entry_count && own->entries_ns[low] < release_ns
               ? 0
               : (int64_t)(release_ns - time_ns);
}

/* How long the rank was held at other barriers since this one's last row. */
static int64_t held_elsewhere_ns(const struct ledger *ledger, const struct series *series,
                                 size_t column)
{
    const struct rank_account *own = &ledger->rank[series->table->ranks[column]];
    return own->held_ns - MAX(series->held_ns[column], own->held_at_meeting_ns);
}

/* The median of the latest times that the clocks' errors allow. */
static int64_t usual_time_ns(const struct ledger *ledger, const struct point *point,
                             bool without_holds, int64_t *scratch)
{
    const struct timings *timings = timings_of(point->series);
    const uint64_t *time_ns = times_of(point->series, point->index);
    const uint64_t *error_ns = &timings->error_ns[time_ns - timings->time_ns];
    size_t count = 0;
    for (size_t column = 0; column < timings->ranks; column++)
        if (time_ns[column])
            scratch[count++] =
                (int64_t)(time_ns[column] + error_ns[column]) -
                (without_holds ? held_elsewhere_ns(ledger, point->series, column) : 0);
    return median(scratch, count);
}

/* A rank is late by what it is behind the median rank, unless its holds elsewhere explain that. */
static void point_charge(struct ledger *ledger, size_t number, int64_t *scratch)
{
    const struct point *point = &ledger->points[number];
    struct series *series = point->series;
    const struct timings *timings = timings_of(series);
    const uint64_t *time_ns = times_of(series, point->index);
    const uint64_t *error_ns = &timings->error_ns[time_ns - timings->time_ns];
    int64_t usual_ns = usual_time_ns(ledger, point, false, scratch);
    int64_t usual_unheld_ns = usual_time_ns(ledger, point, true, scratch);
    /* If the others came here before the last row was complete, they had not waited there. */
    bool is_carried =
        usual_ns < (int64_t)series->release_ns || series->is_carried[point->index % series->period];
    for (size_t column = 0; column < timings->ranks; column++) {
        if (!time_ns[column])
            continue;
        struct rank_account *own = &ledger->rank[series->table->ranks[column]];
        int64_t earliest_ns = (int64_t)time_ns[column] - (int64_t)error_ns[column];
        int64_t unheld_ns = earliest_ns - held_elsewhere_ns(ledger, series, column);
        int64_t late_ns = capped(MIN(earliest_ns - usual_ns, unheld_ns - usual_unheld_ns));
        late_ns = late_ns > LATE_FROM_NS ? late_ns : 0;
        /* One delay can make a rank late on several channels at the same time. */
        int64_t uncharged_ns = MAX((int64_t)time_ns[column] - (int64_t)own->charged_until_ns, 0);
        int64_t ns = is_carried ? late_ns - series->late_ns[column] : MIN(late_ns, uncharged_ns);
        if (ns)
            own->charges[own->charge_count++] = (struct charge){ number, ns };
        if (ns > 0)
            own->charged_until_ns = time_ns[column];
        own->held_ns = capped(own->held_ns + MAX(ns, 0) +
                              capped(waited_ns(own, time_ns[column], point->release_ns)));
        series->late_ns[column] = late_ns;
        series->held_ns[column] = own->held_ns;
        if (timings->ranks >= ledger->judged_ranks)
            own->held_at_meeting_ns = own->held_ns;
    }
    series->release_ns = point->release_ns;
}

/* Who stands out.
 *
 * The points are cut into blocks, and a rank's share of a block is its charges over the block's
 * time. Its median share is judged, so the job's start and a checkpoint count for nothing, however
 * long they take. Every rank is late now and then, so the share must lead the typical other rank's,
 * by more than the ranks' shares vary, and in three blocks of four. */

#define BLOCKS_MOST 16
/* For a rank that was late too seldom to fill more blocks. Chance fills these more easily. */
#define BLOCKS_LEAST 8

struct share {
    double usual, low; /* The median of the blocks, and the lower quartile. */
    double noise;      /* The mean distance from the median, without the farthest eighth. */
};

/* Of the points after `from`. */
static struct share share_of(const struct ledger *ledger, const struct rank_account *own,
                             size_t from, size_t blocks)
{
    double shares[BLOCKS_MOST];
    size_t next = 0, length = ledger->count - 1 - from;
    for (size_t block = 0; block < blocks; block++) {
        size_t start = from + length * block / blocks, end = from + length * (block + 1) / blocks;
        uint64_t elapsed_ns = ledger->points[end].release_ns - ledger->points[start].release_ns;
        double sum_ns = 0;
        for (; next < own->charge_count && own->charges[next].point <= end; next++)
            sum_ns += own->charges[next].point > start ? (double)own->charges[next].ns : 0;
        shares[block] = elapsed_ns ? sum_ns / (double)elapsed_ns : 0;
    }
    qsort(shares, blocks, sizeof *shares, real_compare);
    struct share share = { (shares[blocks / 2 - 1] + shares[blocks / 2]) / 2, shares[blocks / 4],
                           0 };
    for (size_t block = 0; block < blocks; block++)
        shares[block] = MAX(shares[block] - share.usual, share.usual - shares[block]);
    qsort(shares, blocks, sizeof *shares, real_compare);
    size_t kept = blocks - blocks / 8;
    for (size_t block = 0; block < kept; block++)
        share.noise += shares[block] / (double)kept;
    return share;
}

/* The value at `place` among the sorted values, once `own` is taken out. */
static double of_others(const double *sorted, size_t place, double own)
{
    return own <= sorted[place] ? sorted[place + 1] : sorted[place];
}

struct finding {
    size_t from, blocks; /* The rank stands out after this point. 0 blocks: it does not. */
};

/* Sets the finding of each rank that stands out, unless it has one. */
static void outstanding_find(const struct ledger *ledger, size_t from, size_t blocks,
                             struct finding *findings)
{
    struct share *shares = allocate(ledger->ranks, sizeof *shares);
    double *usual = allocate(ledger->ranks, sizeof *usual);
    double noise = 0;
    size_t count = 0;
    for (size_t rank = 0; rank < ledger->ranks; rank++) {
        if (!ledger->rank[rank].entry_count)
            continue;
        shares[rank] = share_of(ledger, &ledger->rank[rank], from, blocks);
        usual[count++] = shares[rank].usual;
        noise += shares[rank].noise;
    }
    qsort(usual, count, sizeof *usual, real_compare);
    /* With these weights, equal ranks on a very busy machine are named in under 1% of jobs. */
    double bar = MAX(SHARE_LEAST, (blocks == BLOCKS_MOST ? 2.6 : 5) * noise / (double)count);
    for (size_t rank = 0; rank < ledger->ranks; rank++) {
        const struct share *own = &shares[rank];
        double typical = of_others(usual, (count - 1) / 2, own->usual);
        if (ledger->rank[rank].entry_count && !findings[rank].blocks &&
            own->usual - typical >= bar && own->low - typical >= bar / 2)
            findings[rank] = (struct finding){ from, blocks };
    }
    free(usual);
    free(shares);
}

/* A rank may have turned slow a while ago, so the newest half is judged too, and its newest half,
 * while that is at least this long. */
#define RECENT_POINTS_LEAST 64
#define RECENT_LEAST_NS (5 * NS_PER_S)

static void outstanding_find_all(const struct ledger *ledger, size_t blocks,
                                 struct finding *findings)
{
    size_t last = ledger->count - 1;
    for (size_t length = last; length >= blocks; length /= 2) {
        uint64_t ns = ledger->points[last].release_ns - ledger->points[last - length].release_ns;
        if (length < last && (length < RECENT_POINTS_LEAST || ns < RECENT_LEAST_NS))
            break;
        outstanding_find(ledger, last - length, blocks, findings);
    }
}

/* A straggler's figures */

/* Sorts the values, lowers the three largest to the fourth, and returns the sum. So a few pauses do
 * not count. */
static uint64_t sum_without_pauses(int64_t *values, size_t count)
{
    uint64_t sum = 0;
    qsort(values, count, sizeof *values, signed_compare);
    for (size_t i = 0; i < count; i++) {
        values[i] = MAX(MIN(values[i], values[count - MIN(count, 4)]), 0);
        sum += (uint64_t)values[i];
    }
    return sum;
}

/* The rank's figures after the point `from`, by the steps of that series. */
static struct straggler figures_by(const struct ledger *ledger, const struct rank_account *own,
                                   size_t from, const struct series *series)
{
    int64_t *late_ns = allocate(series->count, sizeof *late_ns);
    int64_t *step_ns = allocate(series->count, sizeof *step_ns);
    size_t steps = 0, next = 0;
    uint64_t start_ns = 0;
    for (size_t number = from; number < ledger->count; number++) {
        const struct point *point = &ledger->points[number];
        for (; next < own->charge_count && own->charges[next].point <= number; next++)
            late_ns[steps] = start_ns ? capped(late_ns[steps] + own->charges[next].ns) : 0;
        if (point->series != series || (series->count - 1 - point->index) % series->period)
            continue;
        if (start_ns)
            step_ns[steps++] = (int64_t)(point->release_ns - start_ns);
        start_ns = point->release_ns;
    }
    struct straggler out = { .step_count = steps,
                             .elapsed_ns = sum_without_pauses(step_ns, steps),
                             .step_ns = (uint64_t)median(step_ns, steps) };
    /* A step is late from half of the delay that has half of the sum below it. Jitter is then left
     * out, even if most steps have nothing else. */
    uint64_t half_ns = sum_without_pauses(late_ns, steps) / 2;
    size_t middle = 0, first = steps;
    for (uint64_t below_ns = 0;
         middle < steps && (below_ns += (uint64_t)late_ns[middle]) <= half_ns;)
        middle++;
    while (middle < steps && first && late_ns[first - 1] > late_ns[middle] / 3)
        out.cost_ns += (uint64_t)late_ns[--first];
    out.late_count = steps - first;
    out.late_ns = (uint64_t)median(late_ns + first, out.late_count);
    out.cost_ns = MIN(out.cost_ns, out.elapsed_ns);
    free(step_ns);
    free(late_ns);
    return out;
}

bool straggler_is_late_in_each_step(const struct straggler *straggler)
{
    return 3 * straggler->late_count >= 2 * straggler->step_count;
}

/* A busy machine delays every rank now and then, and not evenly. So a rank that is late in only
 * some steps must be so three times as often as the typical other rank, and lead it by almost three
 * standard deviations, in which that rank's count has triple weight. */
static bool is_beyond_chance(const struct ledger *ledger, rank_id rank, size_t from,
                             const struct straggler *straggler)
{
    int64_t *counts = allocate(ledger->ranks, sizeof *counts);
    size_t others = 0;
    for (const struct rank_account *other = ledger->rank; other < ledger->rank + ledger->ranks;
         other++) {
        if (other == &ledger->rank[rank] || !other->entry_count)
            continue;
        for (size_t i = 0; i < other->charge_count; i++)
            counts[others] += other->charges[i].point > from &&
                              other->charges[i].ns > (int64_t)straggler->late_ns / 3;
        others++;
    }
    qsort(counts, others, sizeof *counts, signed_compare);
    int64_t own = (int64_t)straggler->late_count, typical = counts[others / 2];
    free(counts);
    return own >= 3 * typical && (own - typical) * (own - typical) >= 8 * (own + 3 * typical);
}

/* Returns false if its figures speak against the finding. Otherwise it also flags the
 * rank in each table at which a good part of its charges arose. */
static bool straggler_describe(const struct ledger *ledger, rank_id rank, struct finding finding,
                               struct straggler *out)
{
    size_t from = finding.from;
    const struct rank_account *own = &ledger->rank[rank];
    double *charged = allocate(ledger->series_count, sizeof *charged);
    size_t most = 0;
    /* Each charge counts for only so much, or one pause would decide the place. */
    uint64_t cap_ns =
        (ledger->points[ledger->count - 1].release_ns - ledger->points[from].release_ns) / 256;
    for (const struct charge *charge = own->charges; charge < own->charges + own->charge_count;
         charge++) {
        size_t index = (size_t)(ledger->points[charge->point].series - ledger->series);
        if (charge->point > from && charge->ns > 0)
            charged[index] += (double)MIN((uint64_t)charge->ns, cap_ns + 1);
        most = charged[index] > charged[most] ? index : most;
    }
    *out = figures_by(ledger, own, from, &ledger->series[most]);
    /* A group that makes the same call several times in a step does not show where a step ends.
     * Another of the rank's groups may. */
    for (size_t i = 0; i < ledger->series_count && !straggler_is_late_in_each_step(out); i++) {
        if (i == most || charged[i] <= 0)
            continue;
        struct straggler other = figures_by(ledger, own, from, &ledger->series[i]);
        if (straggler_is_late_in_each_step(&other) && other.late_count >= out->late_count * 3 / 4)
            *out = other;
    }
    rank_set_put(&out->ranks, rank, true);
    out->host = own->host;
    out->barrier = timings_of(&ledger->series[most])->barrier;
    bool is_straggler =
        out->late_count >= LATE_STEPS_LEAST && straggler_share(out) >= SHARE_LEAST &&
        (finding.blocks == BLOCKS_MOST || out->late_count <= BLOCKS_MOST) &&
        (straggler_is_late_in_each_step(out) || is_beyond_chance(ledger, rank, from, out));
    for (size_t i = 0; i < ledger->series_count && is_straggler; i++) {
        const struct straggler_table *table = ledger->series[i].table;
        for (size_t column = 0; column < table->lateness->timings.ranks; column++)
            table->lateness->rank[column].is_straggler |=
                table->ranks[column] == rank && charged[i] >= charged[most] / 2;
    }
    free(charged);
    return is_straggler;
}

static int straggler_compare(const void *left, const void *right)
{
    const struct straggler *a = left, *b = right;
    int order = COMPARE(straggler_share(b), straggler_share(a));
    return order ? order : COMPARE(rank_set_next(&a->ranks, 0), rank_set_next(&b->ranks, 0));
}

/* If all ranks of a host are stragglers, and it has several, its costliest stands for them all. */
static void hosts_fold(struct stragglers *stragglers, const struct ledger *ledger)
{
    struct rank_set slow = { 0 }, folded = { 0 };
    for (size_t i = 0; i < stragglers->count; i++)
        rank_set_put(&slow, rank_set_next(&stragglers->all[i].ranks, 0), true);
    size_t kept = 0;
    for (size_t i = 0; i < stragglers->count; i++) {
        struct straggler *own = &stragglers->all[i];
        if (rank_set_has(&folded, rank_set_next(&own->ranks, 0)))
            continue;
        struct rank_set here = { 0 };
        bool are_all_slow = *own->host;
        for (rank_id rank = 0; rank < ledger->ranks && are_all_slow; rank++) {
            if (!ledger->rank[rank].entry_count || strcmp(ledger->rank[rank].host, own->host) != 0)
                continue;
            rank_set_put(&here, rank, true);
            are_all_slow = rank_set_has(&slow, rank);
        }
        own->is_whole_host = are_all_slow && rank_set_count(&here) > 1;
        if (own->is_whole_host) {
            own->ranks = here;
            RANK_SET_FOR_EACH (rank, &here)
                rank_set_put(&folded, rank, true);
        }
        stragglers->all[kept++] = *own;
    }
    stragglers->count = kept;
}

struct stragglers stragglers_find(const struct straggler_table *tables, size_t count)
{
    struct ledger ledger = ledger_of(tables, count);
    struct stragglers found = { .is_judged =
                                    ledger.count > LATE_STEPS_LEAST && ledger.judged_ranks > 1 };
    int64_t *scratch = allocate(ledger.ranks, sizeof *scratch);
    struct finding *findings = allocate(ledger.ranks, sizeof *findings);
    for (size_t number = 0; number < ledger.count; number++)
        point_charge(&ledger, number, scratch);
    for (size_t blocks = BLOCKS_MOST; blocks >= BLOCKS_LEAST && found.is_judged; blocks /= 2)
        outstanding_find_all(&ledger, blocks, findings);
    for (rank_id rank = 0; rank < ledger.ranks; rank++) {
        struct straggler own;
        if (!findings[rank].blocks || !straggler_describe(&ledger, rank, findings[rank], &own))
            continue;
        found.all = reallocate(found.all, found.count + 1, sizeof own);
        found.all[found.count++] = own;
    }
    if (found.count)
        qsort(found.all, found.count, sizeof *found.all, straggler_compare);
    hosts_fold(&found, &ledger);
    free(findings);
    free(scratch);
    ledger_free(&ledger);
    return found;
}

double straggler_share(const struct straggler *straggler)
{
    return (double)straggler->cost_ns / (double)MAX(straggler->elapsed_ns, 1);
}
