#include "daemon/cluster/finder.h"

#include <stdlib.h>

#include "common/shm/shm.h"
#include "common/util/clock.h"
#include "daemon/cluster/letter.h"
#include "daemon/cluster/party.h"

/* A seeker repeats its query in every period. */
#define SUBSCRIPTION_PERIODS 3

/* Of all barriers. Beyond this, a query is only answered each time it comes. */
#define SUBSCRIPTIONS_MOST 4096
static unsigned subscription_count;

/* One host's standing query. */
struct subscription {
    LIST_ENTRY(subscription) link;
    uint64_t key;
    uint32_t requester; /* In the roster. */
    uint64_t asked_ns;
    struct mark_scan scan;
};

static void subscription_free(struct subscription *subscription)
{
    LIST_REMOVE(subscription, link);
    free(subscription);
    subscription_count--;
}

/* Frees the vigil once its answer is final. If that gets lost, the query comes again. */
static void subscription_poll(struct proxy *proxy, struct subscription *subscription,
                              bool must_answer)
{
    struct mark_match *match = &subscription->scan.match;
    /* Marks are read after the seats, so one that a rank made before it died is found. */
    match->code = mark_scan_status(&subscription->scan.query, &proxy->segment, LIMIT_SEATS);
    mark_scan_step(&subscription->scan, &proxy->segment);
    bool is_final = match->code != MUSTER_PENDING || mark_match_is_found(match);
    if (is_final || must_answer)
        letter_send_find(proxy, &proxy->membership.host[subscription->requester], subscription->key,
                         match);
    if (is_final || subscription_count > SUBSCRIPTIONS_MOST)
        subscription_free(subscription);
}

void mark_request_receive(struct proxy *proxy, const char *letter)
{
    struct mark_query query;
    const struct host *sender = letter_read_query(proxy, letter, &query);
    /* As with arrivals, a restarted job must not go on by the marks of the dead one. */
    bool is_accepted = proxy->membership.id && !verdict_is_set(&proxy->segment);
    if (!sender || (!is_accepted && group_is_younger_job(proxy, sender)))
        return;
    uint64_t key = letter_key(&query);
    uint32_t requester = (uint32_t)(sender - proxy->membership.host);
    struct subscription *subscription = LIST_FIRST(&proxy->subscriptions);
    while (subscription && (subscription->key != key || subscription->requester != requester))
        subscription = LIST_NEXT(subscription, link);
    if (!subscription) {
        subscription = malloc(sizeof *subscription);
        if (!subscription)
            return;
        *subscription =
            (struct subscription){ .key = key, .requester = requester, .scan.query = query };
        LIST_INSERT_HEAD(&proxy->subscriptions, subscription, link);
        subscription_count++;
    }
    subscription->asked_ns = clock_monotonic_ns();
    subscription_poll(proxy, subscription, true);
}

void mark_subscriptions_poll(struct proxy *proxy)
{
    uint64_t now_ns = clock_monotonic_ns();
    for (struct subscription *subscription = LIST_FIRST(&proxy->subscriptions), *next; subscription;
         subscription = next) {
        next = LIST_NEXT(subscription, link);
        if (now_ns - subscription->asked_ns > SUBSCRIPTION_PERIODS * proxy_period_ns(proxy))
            subscription_free(subscription);
        else
            subscription_poll(proxy, subscription, false);
    }
}

void finder_finish(struct proxy *proxy)
{
    for (struct subscription *subscription = LIST_FIRST(&proxy->subscriptions), *next; subscription;
         subscription = next) {
        next = LIST_NEXT(subscription, link);
        subscription_free(subscription);
    }
}
