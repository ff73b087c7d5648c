#include "daemon/cluster/finder.h"

#include <stdlib.h>

#include "common/shm/shm.h"
#include "common/util/clock.h"
#include "daemon/cluster/letter.h"
#include "daemon/cluster/party.h"

/* A seeker repeats its query in every period. */
#define LAPSE_PERIODS 3

/* Of all barriers. Beyond this, a query is only answered each time it comes. */
#define VIGILS_MOST 4096
static unsigned vigil_count;

/* One host's standing query. */
struct vigil {
    LIST_ENTRY(vigil) link;
    uint64_t key;
    uint32_t seeker; /* In the roster. */
    uint64_t asked_ns;
    struct mark_scan scan;
};

static void vigil_free(struct vigil *vigil)
{
    LIST_REMOVE(vigil, link);
    free(vigil);
    vigil_count--;
}

/* Frees the vigil once its answer is final. If that gets lost, the query comes again. */
static void vigil_keep(struct envoy *envoy, struct vigil *vigil, bool must_answer)
{
    struct mark_match *find = &vigil->scan.match;
    /* Marks are read after the seats, so one that a rank made before it died is found. */
    find->code = mark_scan_status(&vigil->scan.query, &envoy->segment, LIMIT_SEATS);
    mark_scan_step(&vigil->scan, &envoy->segment);
    bool is_final = find->code != MUSTER_PENDING || mark_match_is_found(find);
    if (is_final || must_answer)
        letter_send_find(envoy, &envoy->roster.host[vigil->seeker], vigil->key, find);
    if (is_final || vigil_count > VIGILS_MOST)
        vigil_free(vigil);
}

void finder_hear(struct envoy *envoy, const char *letter)
{
    struct mark_query query;
    const struct roster_host *sender = letter_read_query(envoy, letter, &query);
    /* As with arrivals, a restarted job must not go on by the marks of the dead one. */
    bool is_accepted = envoy->roster.id && !verdict_is_set(&envoy->segment);
    if (!sender || (!is_accepted && party_is_younger_job(envoy, sender)))
        return;
    uint64_t key = letter_key(&query);
    uint32_t seeker = (uint32_t)(sender - envoy->roster.host);
    struct vigil *vigil = LIST_FIRST(&envoy->vigils);
    while (vigil && (vigil->key != key || vigil->seeker != seeker))
        vigil = LIST_NEXT(vigil, link);
    if (!vigil) {
        vigil = malloc(sizeof *vigil);
        if (!vigil)
            return;
        *vigil = (struct vigil){ .key = key, .seeker = seeker, .scan.query = query };
        LIST_INSERT_HEAD(&envoy->vigils, vigil, link);
        vigil_count++;
    }
    vigil->asked_ns = clock_monotonic_ns();
    vigil_keep(envoy, vigil, true);
}

void finder_tend(struct envoy *envoy)
{
    uint64_t now_ns = clock_monotonic_ns();
    for (struct vigil *vigil = LIST_FIRST(&envoy->vigils), *next; vigil; vigil = next) {
        next = LIST_NEXT(vigil, link);
        if (now_ns - vigil->asked_ns > LAPSE_PERIODS * envoy_period_ns(envoy))
            vigil_free(vigil);
        else
            vigil_keep(envoy, vigil, false);
    }
}

void finder_finish(struct envoy *envoy)
{
    for (struct vigil *vigil = LIST_FIRST(&envoy->vigils), *next; vigil; vigil = next) {
        next = LIST_NEXT(vigil, link);
        vigil_free(vigil);
    }
}
