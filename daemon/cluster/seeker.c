#include "daemon/cluster/seeker.h"

#include <search.h>
#include <stdlib.h>
#include <sys/param.h>

#include "common/shm/shm.h"
#include "daemon/cluster/letter.h"

#define FIRST_RETRY_NS (10 * NS_PER_MS)

/* More would only pile up in the store, ahead of the results of the other host's barriers. */
#define UNANSWERED_MOST 1024

/* One host's part in a quest. */
struct lead {
    uint64_t asked_ns; /* 0: never. */
    uint64_t begun_ns;
    bool has_answered;
    muster_code prospect;
};

/* One query, however many tickets hold it. */
struct quest {
    uint64_t key; /* First, so that a key serves for a search. */
    LIST_ENTRY(quest) link;
    struct mark_query query;
    uint64_t wanted_ns;
    bool is_held;     /* By a ticket, in this round. */
    bool is_surveyed; /* Every host that it is about has answered, or is lost. */
    struct mark_match find;
    uint32_t lead_count;
    struct lead *lead; /* For any rank, as the roster's hosts. Otherwise one. */
};

static int key_compare(const void *left, const void *right)
{
    uint64_t a = *(const uint64_t *)left;
    uint64_t b = *(const uint64_t *)right;
    return (a > b) - (a < b);
}

static struct quest *quest_find(const struct envoy *envoy, uint64_t key)
{
    struct quest **found = tfind(&key, &envoy->quests_by_key, key_compare);
    return found ? *found : NULL;
}

static struct quest *quest_add(struct envoy *envoy, const struct mark_query *query)
{
    struct quest *quest = malloc(sizeof *quest);
    if (!quest)
        return NULL;
    *quest = (struct quest){ .key = letter_key(query), .query = *query };
    if (!tsearch(quest, &envoy->quests_by_key, key_compare)) {
        free(quest);
        return NULL;
    }
    LIST_INSERT_HEAD(&envoy->quests, quest, link);
    return quest;
}

static void quest_free(struct envoy *envoy, struct quest *quest)
{
    tdelete(quest, &envoy->quests_by_key, key_compare);
    LIST_REMOVE(quest, link);
    free(quest->lead);
    free(quest);
}

/* NULL if the quest is not about that host, or for lack of memory. */
static struct lead *lead_of(const struct envoy *envoy, struct quest *quest,
                            const struct roster_host *host)
{
    const struct roster *roster = &envoy->roster;
    bool is_about_all = quest->query.rank == MARK_ANY_RANK;
    uint32_t count = is_about_all ? roster->count : 1;
    if (!is_about_all && host != roster_host_of(roster, (uint32_t)quest->query.rank))
        return NULL;
    if (quest->lead_count < count) {
        struct lead *grown = reallocarray(quest->lead, count, sizeof *grown);
        if (!grown)
            return NULL;
        quest->lead = grown;
        while (quest->lead_count < count)
            grown[quest->lead_count++] = (struct lead){ .prospect = MUSTER_PENDING };
    }
    return &quest->lead[is_about_all ? host - roster->host : 0];
}

/* An envoy whose ranks have gone without a mark may not be there to answer, but its view tells. */
static muster_code prospect_by_view(const struct mark_query *query, const Muster__HostView *view)
{
    bool is_about_all = query->rank == MARK_ANY_RANK;
    muster_code prospect =
        is_about_all && view->n_ranks < view->host_ranks ? MUSTER_PENDING : MUSTER_OK;
    for (size_t i = 0; i < view->n_ranks; i++) {
        const Muster__RankView *rank = view->ranks[i];
        if (!is_about_all && rank->rank != query->rank)
            continue;
        if (!roster_rank_is_gone(rank) || rank->has_marks)
            return MUSTER_PENDING;
        prospect = mark_status_merge(
            prospect, rank->state == MUSTER__SEAT__STATE__DEAD ? MUSTER_E_DIED : MUSTER_E_LEFT);
    }
    return prospect;
}

static bool query_send(struct envoy *envoy, const struct roster_host *host,
                       const struct mark_query *query)
{
    uint64_t now_ns = uptime_ns();
    if (now_ns - envoy->found_ns > envoy_period_ns(envoy)) {
        envoy->found_ns = now_ns;
        envoy->queries_out = 0; /* They count as lost. */
    }
    if (envoy->queries_out >= UNANSWERED_MOST || !letter_send_query(envoy, host, query))
        return false;
    envoy->queries_out++;
    envoy->queries_sent++;
    return true;
}

/* Asks the host if that is due, and adds what is known of it to the quest's state. */
static void lead_follow(struct envoy *envoy, struct quest *quest, const struct roster_host *host)
{
    uint64_t now_ns = uptime_ns();
    struct lead *lead = lead_of(envoy, quest, host);
    if (!lead) {
        quest->find.code = MUSTER_PENDING;
        return;
    }
    if (lead->prospect == MUSTER_PENDING)
        lead->prospect = prospect_by_view(&quest->query, host->view);
    muster_code prospect = lead->prospect;
    if (prospect == MUSTER_PENDING) {
        lead->begun_ns = lead->begun_ns ? lead->begun_ns : now_ns;
        /* A host ignores the query until it has read this one's view, so that is tried soon. */
        uint64_t pause_ns = envoy_period_ns(envoy);
        if (!lead->has_answered)
            pause_ns = MIN(pause_ns, FIRST_RETRY_NS + (now_ns - lead->begun_ns) / 2);
        if (now_ns - lead->asked_ns >= pause_ns && query_send(envoy, host, &quest->query))
            lead->asked_ns = now_ns;
        /* Any answer of the host counts, since this query may be waiting for its turn. */
        if (envoy_finds_too_long(envoy, now_ns - MAX(lead->begun_ns, host->found_ns)))
            prospect = MUSTER_E_BROKEN;
        else
            quest->is_surveyed &= lead->has_answered;
    }
    quest->find.code = mark_status_merge((muster_code)quest->find.code, prospect);
}

static void quest_pursue(struct envoy *envoy, struct quest *quest)
{
    const struct roster *roster = &envoy->roster;
    bool is_about_all = quest->query.rank == MARK_ANY_RANK;
    const struct roster_host *first =
        is_about_all ? roster->host : roster_host_of(roster, (uint32_t)quest->query.rank);
    uint32_t count = is_about_all ? roster->count : first != NULL;
    quest->is_surveyed = envoy->was_heard;
    quest->find.code = MUSTER_OK;
    for (uint32_t index = 0; index < count; index++)
        if (first[index].token != envoy->origin.token)
            lead_follow(envoy, quest, &first[index]);

    /* Hosts that have not joined yet may make the mark, unless the store is lost. */
    if (quest->find.code == MUSTER_OK || (is_about_all && !roster->id)) {
        bool is_lost = envoy_has_lost_store(envoy);
        quest->find.code = is_lost ? MUSTER_E_BROKEN : MUSTER_PENDING;
        quest->is_surveyed |= is_lost;
    }
}

/* True if the rank should look at it. */
static bool ticket_serve(struct envoy *envoy, struct mark_lookup *ticket)
{
    /* A sequence lock: the acquire load and the fence pair with their twins in ticket_draw(). The
     * other words stand alone, or are the daemon's own. */
    struct mark_query query;
    uint64_t id = __atomic_load_n(&ticket->id, __ATOMIC_ACQUIRE);
    if (!id || __atomic_load_n(&ticket->answered_id, __ATOMIC_RELAXED) == id)
        return false;
    shm_copy_out(&query, &ticket->query, sizeof query);
    __atomic_thread_fence(__ATOMIC_ACQUIRE);
    if (__atomic_load_n(&ticket->id, __ATOMIC_RELAXED) != id)
        return false;
    query.label[LIMIT_LABEL] = '\0';

    bool is_wanted = __atomic_exchange_n(&ticket->is_wanted, 0, __ATOMIC_RELAXED);
    struct quest *quest = quest_find(envoy, letter_key(&query));
    if (!quest && is_wanted)
        quest = quest_add(envoy, &query);
    if (!quest)
        return false;
    if (is_wanted)
        quest->wanted_ns = uptime_ns();
    if (!quest->is_held)
        quest_pursue(envoy, quest);
    quest->is_held = true;
    if (!quest->is_surveyed)
        return false;
    if (quest->find.code == MUSTER_PENDING && !mark_match_is_found(&quest->find))
        return __atomic_exchange_n(&ticket->all_replied_id, id, __ATOMIC_RELAXED) != id;
    shm_copy_in(&ticket->match, &quest->find, sizeof quest->find);
    /* Pairs with the acquire load in ticket_read(), and publishes the find. */
    __atomic_store_n(&ticket->answered_id, id, __ATOMIC_RELEASE);
    return true;
}

/* The link may not take all queries, so a round begins behind the last ticket that got one out. */
static bool tickets_serve(struct envoy *envoy)
{
    const struct segment *s = &envoy->segment;
    struct seat_set open = { 0 };
    SEAT_SET_FOR_EACH (seat, &envoy->origin.seated)
        if (observe_seat(s, seat) == SEAT_OPEN)
            seat_set_add(&open, seat);
    bool has_news = false;
    uint32_t count = shape_proxy_seat(&s->shape) * SEGMENT_LOOKUPS;
    for (uint32_t first = envoy->next_ticket, step = 0; step < count; step++) {
        uint32_t index = (first + step) % count;
        uint64_t queries_sent = envoy->queries_sent;
        if (seat_set_has(&open, index / SEGMENT_LOOKUPS))
            has_news |= ticket_serve(envoy, &s->lookups[index]);
        if (envoy->queries_sent != queries_sent)
            envoy->next_ticket = index + 1;
    }
    return has_news;
}

void seeker_tend(struct envoy *envoy)
{
    const struct segment *s = &envoy->segment;
    envoy->tickets_seen = mark_lookups_started(s);
    if (!envoy->tickets_seen)
        return;
    if (tickets_serve(envoy))
        futex_wake_sleepers(&s->header->mark_futex);

    /* A quest outlasts the last call for long enough to find that a host is lost. */
    uint64_t lapse_ns = envoy->store->config->lost_after_ms * NS_PER_MS;
    for (struct quest *quest = LIST_FIRST(&envoy->quests), *next; quest; quest = next) {
        next = LIST_NEXT(quest, link);
        if (!quest->is_held || uptime_ns() - quest->wanted_ns > lapse_ns)
            quest_free(envoy, quest);
        else
            quest->is_held = false;
    }
}

void seeker_hear(struct envoy *envoy, const char *letter)
{
    uint64_t key;
    struct mark_match find;
    struct roster_host *sender = letter_read_find(envoy, letter, &key, &find);
    if (!sender)
        return;
    envoy->found_ns = sender->found_ns = uptime_ns();
    envoy->queries_out -= envoy->queries_out > 0;
    struct quest *quest = quest_find(envoy, key);
    struct lead *lead = quest ? lead_of(envoy, quest, sender) : NULL;
    if (!lead)
        return;
    lead->has_answered = true;
    if (find.code == MUSTER_E_DIED || find.code == MUSTER_E_LEFT)
        lead->prospect = (muster_code)find.code;
    mark_match_merge(&quest->find, &find);
    /* Many answers that come at once are served together. */
    if (envoy->queries_out > UNANSWERED_MOST / 2)
        return;
    envoy->tickets_seen = 0;
    uv_async_send(envoy->lookout.signal);
}

void seeker_finish(struct envoy *envoy)
{
    for (struct quest *quest = LIST_FIRST(&envoy->quests), *next; quest; quest = next) {
        next = LIST_NEXT(quest, link);
        quest_free(envoy, quest);
    }
}
