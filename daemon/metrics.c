#include "daemon/metrics.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/param.h>

#include "common/util/clock.h"
#include "daemon/tally.h"

struct barrier_totals {
    uint64_t idle, waiting, late, broken, recovering, deserted;
    uint64_t ranks, skewed_ranks;
    uint64_t longest_wait_ns;
};

struct labelled {
    const char *label; /* NULL ends a list. */
    uint64_t value;
};

static void head_write(FILE *out, const char *name, const char *type, const char *help)
{
    fprintf(out, "# HELP muster_%s %s\n# TYPE muster_%s %s\n", name, help, name, type);
}

static void count_write(FILE *out, const char *name, const char *type, const char *help,
                        uint64_t value)
{
    head_write(out, name, type, help);
    fprintf(out, "muster_%s %" PRIu64 "\n", name, value);
}

static void seconds_write(FILE *out, const char *name, const char *type, const char *help,
                          uint64_t ns)
{
    head_write(out, name, type, help);
    fprintf(out, "muster_%s %" PRIu64 ".%09" PRIu64 "\n", name, ns / NS_PER_S, ns % NS_PER_S);
}

static void family_write(FILE *out, const char *name, const char *type, const char *help,
                         const char *key, const struct labelled *series)
{
    head_write(out, name, type, help);
    for (; series->label; series++)
        fprintf(out, "muster_%s{%s=\"%s\"} %" PRIu64 "\n", name, key, series->label, series->value);
}

static void barrier_count(const struct barrier *barrier, uint64_t now_ns,
                          struct barrier_totals *totals)
{
    for (seat_id seat = 0; seat < barrier->shape.seats; seat++) {
        bool is_member = barrier->seat[seat].claim == CLAIM_MEMBER;
        totals->ranks += is_member;
        totals->skewed_ranks += is_member && barrier->seat[seat].clock_skew_ns;
    }
    if (barrier_is_recovering(barrier)) {
        totals->recovering++;
    } else if (barrier->linger_until_ns) {
        totals->deserted++;
    } else if (barrier->verdict_seen_ns) {
        totals->broken++;
    } else {
        bool is_waiting = false;
        bool is_late = false;
        for (uint32_t index = 0; index < barrier->shape.channels; index++) {
            const struct channel *channel = &barrier->channel[index];
            is_waiting |= channel->generation != 0;
            is_late |= channel->is_late;
            if (channel->generation)
                totals->longest_wait_ns = MAX(totals->longest_wait_ns, now_ns - channel->since_ns);
        }
        totals->late += is_late;
        totals->waiting += is_waiting && !is_late;
        totals->idle += !is_waiting;
    }
}

static void barriers_write(FILE *out, const struct registry *registry)
{
    struct barrier_totals totals = { 0 };
    uint64_t now_ns = clock_monotonic_ns();
    for (const struct barrier *barrier = TAILQ_FIRST(&registry->all); barrier;
         barrier = TAILQ_NEXT(barrier, in_registry))
        barrier_count(barrier, now_ns, &totals);
    family_write(out, "barriers", "gauge", "Barriers that are open.", "state",
                 (struct labelled[]){ { "idle", totals.idle },
                                      { "waiting", totals.waiting },
                                      { "late", totals.late },
                                      { "broken", totals.broken },
                                      { "recovering", totals.recovering },
                                      { "deserted", totals.deserted },
                                      { 0 } });
    count_write(out, "ranks", "gauge", "Seats that a live rank holds.", totals.ranks);
    count_write(out, "skewed_ranks", "gauge", "Ranks whose clock is off.", totals.skewed_ranks);
    seconds_write(out, "longest_wait_seconds", "gauge", "The oldest wait that is still going on.",
                  totals.longest_wait_ns);
}

static void events_write(FILE *out)
{
    count_write(out, "barriers_opened_total", "counter", "Barriers that were started.",
                counters.barriers_opened);
    family_write(out, "barriers_broken_total", "counter", "Barriers that broke.", "cause",
                 (struct labelled[]){ { "timeout", counters.verdicts[MUSTER_E_TIMEOUT] },
                                      { "died", counters.verdicts[MUSTER_E_DIED] },
                                      { "left", counters.verdicts[MUSTER_E_LEFT] },
                                      { "aborted", counters.verdicts[MUSTER_E_ABORTED] },
                                      { "mismatch", counters.verdicts[MUSTER_E_MISMATCH] },
                                      { "gpu", counters.verdicts[MUSTER_E_GPU] },
                                      { "invalid", counters.verdicts[MUSTER_E_INVALID] },
                                      { 0 } });
    count_write(out, "late_waits_total", "counter", "Waits that were longer than warn_after.",
                counters.late_waits);
    family_write(out, "requests_refused_total", "counter", "Requests that were refused.", "cause",
                 (struct labelled[]){ { "limit", counters.refusals[MUSTER_E_LIMIT] },
                                      { "denied", counters.refusals[MUSTER_E_DENIED] },
                                      { "taken", counters.refusals[MUSTER_E_TAKEN] },
                                      { "mismatch", counters.refusals[MUSTER_E_MISMATCH] },
                                      { "invalid", counters.refusals[MUSTER_E_INVALID] },
                                      { "unsupported", counters.refusals[MUSTER_E_UNSUPPORTED] },
                                      { 0 } });
}

static void generations_write(FILE *out)
{
    count_write(out, "generations_total", "counter", "Generations at which all members arrived.",
                counters.generations);
    head_write(out, "arrival_spread_seconds", "histogram",
               "From the first arrival of a generation to the last. Of fast barriers, a sample.");
    uint64_t count = 0;
    for (size_t bucket = 0; bucket <= COUNTERS_SPREAD_BOUNDS; bucket++) {
        char bound[16] = "+Inf";
        if (bucket < COUNTERS_SPREAD_BOUNDS)
            snprintf(bound, sizeof bound, "%g",
                     (double)counters_spread_bound_ns[bucket] / NS_PER_S);
        count += counters.spreads[bucket];
        fprintf(out, "muster_arrival_spread_seconds_bucket{le=\"%s\"} %" PRIu64 "\n", bound, count);
    }
    fprintf(out, "muster_arrival_spread_seconds_sum %.9f\n", counters.spread_sum_s);
    fprintf(out, "muster_arrival_spread_seconds_count %" PRIu64 "\n", count);
}

static void daemon_write(FILE *out, const struct accounts *accounts)
{
    struct usage held = { 0 };
    for (const struct account *account = LIST_FIRST(&accounts->all); account;
         account = LIST_NEXT(account, link)) {
        held.connections += account->held.connections;
        held.bytes += account->held.bytes;
    }
    family_write(out, "build_info", "gauge", "The daemon's version.", "version",
                 (struct labelled[]){ { MUSTER_VERSION, 1 }, { 0 } });
    seconds_write(out, "start_time_seconds", "gauge", "When the daemon started, in Unix time.",
                  counters.started_wall_ns);
    count_write(out, "config_last_reload_successful", "gauge",
                "0 if the last reload failed, so that older settings are in force.",
                !counters.reload_has_failed);
    count_write(out, "connections", "gauge", "Clients' connections.", held.connections);
    count_write(out, "memory_bytes", "gauge", "Memory that is charged to users.", held.bytes);
    count_write(out, "descriptors", "gauge", "Descriptors that are held for users.",
                accounts->descriptors);
    count_write(out, "descriptors_limit", "gauge", "The most that can be held for users.",
                accounts_descriptor_budget());
    count_write(out, "log_lines_lost_total", "counter", "Lines that the log had no room for.",
                counters.log_lines_lost);
}

char *metrics_text(const struct registry *registry)
{
    char *text = NULL;
    size_t size = 0;
    FILE *out = open_memstream(&text, &size);
    if (!out)
        return NULL;
    barriers_write(out, registry);
    events_write(out);
    generations_write(out);
    daemon_write(out, registry->accounts);
    bool is_whole = !ferror(out);
    if (fclose(out) == 0 && is_whole)
        return text;
    free(text);
    return NULL;
}
