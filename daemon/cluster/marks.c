/* Waits for marks that are made on other hosts.
 *
 * A rank writes its query into a lookup in the segment. Its own daemon starts a search, which sends
 * the query to each host that it is about, and again in every heartbeat period, until the mark is
 * found or cannot come. The daemon that receives the query answers at once. If the mark is still to
 * come, it keeps a subscription, and answers again when the mark is made. */
#include <search.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#include "common/util/hash.h"
#include "daemon/cluster/internal.h"

#define FIRST_RETRY_NS (10 * NS_PER_MS)

/* The most queries of one proxy that may await an answer. More would only pile up in the store, and
 * delay the results that the other host's barriers wait for. */
#define UNANSWERED_MOST 1024

/* What a search knows of one host that it asks. */
struct target {
    uint64_t asked_ns; /* The uptime when the query was last sent, or 0. */
    uint64_t begun_ns;
    bool has_answered;
    muster_code status;
};

/* The state of one query, which all local lookups of the same mark share. */
struct search {
    uint64_t key; /* First, so that tsearch() can compare a bare key with a search. */
    LIST_ENTRY(search) link;
    struct mark_query query;
    uint64_t wanted_ns;
    bool is_in_use;    /* A lookup has used the search in the current pass. */
    bool all_answered; /* Every host that the query is about has answered, or is lost. */
    struct mark_match match;
    uint32_t target_count;
    /* One for each host if the query is for MARK_ANY_RANK. Otherwise only one. */
    struct target *target;
};

/* A query's key, which is also the id of its requests. Hashing the bytes is safe, since struct
 * mark_query has no padding. */
static uint64_t query_key(const struct mark_query *query)
{
    return hash_bytes(query, sizeof *query);
}

static int key_compare(const void *left, const void *right)
{
    uint64_t a = *(const uint64_t *)left;
    uint64_t b = *(const uint64_t *)right;
    return (a > b) - (a < b);
}

static struct search *search_find(const struct proxy *proxy, uint64_t key)
{
    struct search **found = tfind(&key, &proxy->searches_by_key, key_compare);
    return found ? *found : NULL;
}

static struct search *search_add(struct proxy *proxy, const struct mark_query *query)
{
    struct search *search = malloc(sizeof *search);
    if (!search)
        return NULL;
    *search = (struct search){ .key = query_key(query), .query = *query };
    if (!tsearch(search, &proxy->searches_by_key, key_compare)) {
        free(search);
        return NULL;
    }
    LIST_INSERT_HEAD(&proxy->searches, search, link);
    return search;
}

static void search_free(struct proxy *proxy, struct search *search)
{
    tdelete(search, &proxy->searches_by_key, key_compare);
    LIST_REMOVE(search, link);
    free(search->target);
    free(search);
}

/* What the search knows of that host. The array grows on demand, since hosts may join during a
 * search. NULL if the search is not about that host, or for lack of memory. */
static struct target *target_of(const struct proxy *proxy, struct search *search,
                                const struct host *host)
{
    const struct membership *membership = &proxy->membership;
    bool is_about_all = search->query.rank == MARK_ANY_RANK;
    uint32_t count = is_about_all ? membership->count : 1;
    if (!is_about_all && host != membership_host_of(membership, (rank_id)search->query.rank))
        return NULL;
    if (search->target_count < count) {
        struct target *grown = reallocarray(search->target, count, sizeof *grown);
        if (!grown)
            return NULL;
        search->target = grown;
        while (search->target_count < count)
            grown[search->target_count++] = (struct target){ .status = MUSTER_PENDING };
    }
    return &search->target[is_about_all ? host - membership->host : 0];
}

/* Whether the host can still have the mark, going by its state alone: MUSTER_PENDING if so, and
 * else MUSTER_E_DIED or MUSTER_E_LEFT. Asking the host would not always tell, since its proxy may
 * have been freed once its ranks had all gone without making a mark. */
static muster_code status_from_state(const struct mark_query *query, const Muster__HostState *state)
{
    bool is_about_all = query->rank == MARK_ANY_RANK;
    muster_code status =
        is_about_all && state->n_ranks < state->host_ranks ? MUSTER_PENDING : MUSTER_OK;
    for (size_t i = 0; i < state->n_ranks; i++) {
        const Muster__RankState *rank = state->ranks[i];
        if (!is_about_all && rank->rank != query->rank)
            continue;
        if (!rank_is_gone(rank) || rank->has_marks)
            return MUSTER_PENDING;
        status = mark_status_merge(
            status, rank->state == MUSTER__SEAT__STATE__DEAD ? MUSTER_E_DIED : MUSTER_E_LEFT);
    }
    return status;
}

static bool query_send(struct proxy *proxy, const struct host *host, struct search *search)
{
    uint64_t now_ns = uptime_ns();
    if (now_ns - proxy->mark_answer_ns > proxy_period_ns(proxy)) {
        proxy->mark_answer_ns = now_ns;
        /* No answer for a whole period: the queries that are out were lost. */
        proxy->queries_out = 0;
    }
    Muster__MarkQuery query = MUSTER__MARK_QUERY__INIT;
    query.label = search->query.label;
    query.rank = search->query.rank;
    query.after = search->query.after;
    Muster__HostRequest request = MUSTER__HOST_REQUEST__INIT;
    request.id = search->key;
    request.body_case = MUSTER__HOST_REQUEST__BODY_MARK;
    request.mark = &query;
    if (proxy->queries_out >= UNANSWERED_MOST || !request_send(proxy, host, &request))
        return false;
    proxy->queries_out++;
    proxy->queries_sent++;
    return true;
}

/* Sends the query to the host if that is due, and merges the host's status into the search's. */
static void target_poll(struct proxy *proxy, struct search *search, const struct host *host)
{
    uint64_t now_ns = uptime_ns();
    struct target *target = target_of(proxy, search, host);
    if (!target) {
        search->match.code = MUSTER_PENDING;
        return;
    }
    if (target->status == MUSTER_PENDING)
        target->status = status_from_state(&search->query, host->state);
    muster_code status = target->status;
    if (status == MUSTER_PENDING) {
        target->begun_ns = target->begun_ns ? target->begun_ns : now_ns;
        /* The other host ignores queries until one of its heartbeats has read this host's state. So
         * until the first answer, the query is repeated sooner than once a period. */
        uint64_t pause_ns = proxy_period_ns(proxy);
        if (!target->has_answered)
            pause_ns = MIN(pause_ns, FIRST_RETRY_NS + (now_ns - target->begun_ns) / 2);
        if (now_ns - target->asked_ns >= pause_ns && query_send(proxy, host, search))
            target->asked_ns = now_ns;
        /* The host is lost after lost_after without an answer to any query. Answers to other
         * queries count too, since this query may still be waiting for its turn to be sent. */
        if (proxy_is_past_lost_after(proxy, now_ns - MAX(target->begun_ns, host->mark_answer_ns)))
            status = MUSTER_E_BROKEN;
        else
            search->all_answered &= target->has_answered;
    }
    search->match.code = mark_status_merge((muster_code)search->match.code, status);
}

static void search_poll(struct proxy *proxy, struct search *search)
{
    const struct membership *membership = &proxy->membership;
    bool is_about_all = search->query.rank == MARK_ANY_RANK;
    const struct host *first = is_about_all
                                   ? membership->host
                                   : membership_host_of(membership, (rank_id)search->query.rank);
    uint32_t count = is_about_all ? membership->count : first != NULL;
    search->all_answered = proxy->heartbeat.replied_count != 0;
    search->match.code = MUSTER_OK;
    for (uint32_t index = 0; index < count; index++)
        if (first[index].proxy_id != proxy->identity.proxy_id)
            target_poll(proxy, search, &first[index]);

    /* Hosts that have not joined yet may make the mark, unless the store is lost. */
    if (search->match.code == MUSTER_OK || (is_about_all && !membership->id)) {
        bool is_lost = proxy_has_lost_store(proxy);
        search->match.code = is_lost ? MUSTER_E_BROKEN : MUSTER_PENDING;
        search->all_answered |= is_lost;
    }
}

/* Starts or polls the search for one of a rank's lookups, and writes any result into the lookup.
 * Returns whether the rank should be woken to read it. */
static bool lookup_serve(struct proxy *proxy, struct mark_lookup *lookup)
{
    /* A sequence lock: the acquire load and the fence pair with the release store and the fence in
     * the library's lookup_start(), so the query is whole if the id has not changed. The relaxed
     * accesses below are to flags that publish no other data. */
    struct mark_query query;
    uint64_t id = __atomic_load_n(&lookup->id, __ATOMIC_ACQUIRE);
    if (!id || __atomic_load_n(&lookup->answered_id, __ATOMIC_RELAXED) == id)
        return false;
    shm_copy_out(&query, &lookup->query, sizeof query);
    __atomic_thread_fence(__ATOMIC_ACQUIRE);
    if (__atomic_load_n(&lookup->id, __ATOMIC_RELAXED) != id)
        return false;
    query.label[LIMIT_LABEL] = '\0';

    bool is_wanted = __atomic_exchange_n(&lookup->is_wanted, 0, __ATOMIC_RELAXED);
    struct search *search = search_find(proxy, query_key(&query));
    if (!search && is_wanted)
        search = search_add(proxy, &query);
    if (!search)
        return false;
    if (is_wanted)
        search->wanted_ns = uptime_ns();
    if (!search->is_in_use)
        search_poll(proxy, search);
    search->is_in_use = true;
    if (!search->all_answered)
        return false;
    if (search->match.code == MUSTER_PENDING && !mark_match_is_found(&search->match))
        return __atomic_exchange_n(&lookup->no_match_id, id, __ATOMIC_RELAXED) != id;
    shm_copy_in(&lookup->match, &search->match, sizeof search->match);
    /* Pairs with the acquire load in the library's lookup_read(): the match is visible. */
    __atomic_store_n(&lookup->answered_id, id, __ATOMIC_RELEASE);
    return true;
}

/* One pass over the lookups of all local ranks. Returns whether ranks should be woken. In case not
 * all queries could be sent, the next pass begins after the last lookup that sent a query, so that
 * no lookup starves. */
static bool lookups_serve(struct proxy *proxy)
{
    const struct segment *s = &proxy->segment;
    struct seat_set open = { 0 };
    SEAT_SET_FOR_EACH (seat, &proxy->identity.seated)
        if (observe_seat(s, seat) == SEAT_OPEN)
            seat_set_add(&open, seat);
    bool has_update = false;
    uint32_t count = shape_proxy_seat(&s->shape) * SEGMENT_LOOKUPS;
    for (uint32_t first = proxy->next_lookup, step = 0; step < count; step++) {
        uint32_t index = (first + step) % count;
        uint64_t queries_sent = proxy->queries_sent;
        if (seat_set_has(&open, index / SEGMENT_LOOKUPS))
            has_update |= lookup_serve(proxy, &s->lookups[index]);
        if (proxy->queries_sent != queries_sent)
            proxy->next_lookup = index + 1;
    }
    return has_update;
}

void mark_lookups_poll(struct proxy *proxy)
{
    const struct segment *s = &proxy->segment;
    proxy->lookups_seen = mark_lookups_started(s);
    if (!proxy->lookups_seen)
        return;
    if (lookups_serve(proxy))
        futex_wake_sleepers(&s->header->mark_futex);

    /* A search lasts for lost_after beyond the last time that a rank wanted it. So a rank that only
     * polls now and then still learns that a host is lost. */
    uint64_t expiry_ns = proxy->store->config->lost_after_ms * NS_PER_MS;
    for (struct search *search = LIST_FIRST(&proxy->searches), *next; search; search = next) {
        next = LIST_NEXT(search, link);
        if (!search->is_in_use || uptime_ns() - search->wanted_ns > expiry_ns)
            search_free(proxy, search);
        else
            search->is_in_use = false;
    }
}

void mark_answer_receive(struct proxy *proxy, struct host *sender, const Muster__HostAnswer *answer)
{
    const Muster__MarkMatch *mark = answer->mark;
    struct mark_match match = { .stamp = mark->stamp & MUSTER_WIRE_STAMP_MASK,
                                .time_ns = mark->time_ns,
                                .lost_until = mark->lost_until,
                                .rank = mark->rank,
                                .lost_rank = mark->lost_rank,
                                .is_from_gpu = mark->is_from_gpu != 0,
                                .code = mark->code };
    proxy->mark_answer_ns = sender->mark_answer_ns = uptime_ns();
    proxy->queries_out -= proxy->queries_out > 0;
    struct search *search = search_find(proxy, answer->id);
    struct target *target = search ? target_of(proxy, search, sender) : NULL;
    if (!target)
        return;
    target->has_answered = true;
    if (match.code == MUSTER_E_DIED || match.code == MUSTER_E_LEFT)
        target->status = (muster_code)match.code;
    mark_match_merge(&search->match, &match);
    /* While many answers are still due, the lookups are served later, in one pass for all of
     * them. */
    if (proxy->queries_out > UNANSWERED_MOST / 2)
        return;
    proxy->lookups_seen = 0;
    uv_async_send(&proxy->cluster->wakeup);
}

/* A requester repeats its query once a period. A subscription ends after this many periods without
 * a repeat. */
#define SUBSCRIPTION_PERIODS 3

/* The most subscriptions of all proxies together. Beyond this, a query is answered each time that
 * it comes, but not when its mark is made. */
#define SUBSCRIPTIONS_MOST 4096

/* Another host's query for a mark that has not been made here yet. */
struct subscription {
    LIST_ENTRY(subscription) link;
    uint64_t key;
    uint32_t requester; /* The index of the asking host in the membership. */
    uint64_t asked_ns;
    struct mark_scan scan;
};

static void subscription_free(struct proxy *proxy, struct subscription *subscription)
{
    LIST_REMOVE(subscription, link);
    free(subscription);
    proxy->cluster->subscription_count--;
}

static void match_send(const struct proxy *proxy, const struct subscription *subscription)
{
    const struct mark_match *match = &subscription->scan.match;
    Muster__MarkMatch mark = MUSTER__MARK_MATCH__INIT;
    mark.code = match->code;
    mark.stamp = match->stamp;
    mark.time_ns = match->time_ns;
    mark.rank = match->rank;
    mark.is_from_gpu = match->is_from_gpu != 0;
    mark.lost_until = match->lost_until;
    mark.lost_rank = match->lost_rank;
    Muster__HostAnswer answer = MUSTER__HOST_ANSWER__INIT;
    answer.id = subscription->key;
    answer.body_case = MUSTER__HOST_ANSWER__BODY_MARK;
    answer.mark = &mark;
    answer_send(proxy, &proxy->membership.host[subscription->requester], &answer);
}

/* Looks for the mark, and answers if the result is final or must_answer is set. A final answer ends
 * the subscription: if that answer gets lost, the requester asks again. */
static void subscription_poll(struct proxy *proxy, struct subscription *subscription,
                              bool must_answer)
{
    struct mark_match *match = &subscription->scan.match;
    /* The seats are read before the marks, so a mark that a rank made just before it died is
     * found. */
    match->code = mark_scan_status(&subscription->scan.query, &proxy->segment, NO_SEAT);
    mark_scan_step(&subscription->scan, &proxy->segment);
    bool is_final = match->code != MUSTER_PENDING || mark_match_is_found(match);
    if (is_final || must_answer)
        match_send(proxy, subscription);
    if (is_final || proxy->cluster->subscription_count > SUBSCRIPTIONS_MOST)
        subscription_free(proxy, subscription);
}

void mark_request_receive(struct proxy *proxy, const struct host *sender,
                          const Muster__HostRequest *request)
{
    struct mark_query query = { .after = request->mark->after, .rank = request->mark->rank };
    memcpy(query.label, request->mark->label, strnlen(request->mark->label, LIMIT_LABEL));
    /* A restarted job must not be released by the dead job's marks. For an unbroken barrier with a
     * complete membership, group_review() has ruled that out. Otherwise the asking host is checked
     * here. */
    bool is_accepted = proxy->membership.id && !verdict_is_set(&proxy->segment);
    if (!is_accepted && group_is_younger_job(proxy, sender))
        return;
    uint64_t key = request->id;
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
        proxy->cluster->subscription_count++;
    }
    subscription->asked_ns = clock_monotonic_ns();
    subscription_poll(proxy, subscription, true);
}

void marks_poll(struct proxy *proxy)
{
    mark_lookups_poll(proxy);
    uint64_t now_ns = clock_monotonic_ns();
    for (struct subscription *subscription = LIST_FIRST(&proxy->subscriptions), *next; subscription;
         subscription = next) {
        next = LIST_NEXT(subscription, link);
        if (now_ns - subscription->asked_ns > SUBSCRIPTION_PERIODS * proxy_period_ns(proxy))
            subscription_free(proxy, subscription);
        else
            subscription_poll(proxy, subscription, false);
    }
}

void marks_finish(struct proxy *proxy)
{
    for (struct search *search = LIST_FIRST(&proxy->searches), *next; search; search = next) {
        next = LIST_NEXT(search, link);
        search_free(proxy, search);
    }
    for (struct subscription *subscription = LIST_FIRST(&proxy->subscriptions), *next; subscription;
         subscription = next) {
        next = LIST_NEXT(subscription, link);
        subscription_free(proxy, subscription);
    }
}
