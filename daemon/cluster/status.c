/* Asks the other hosts where their ranks stand now, for `muster status`. Nothing here waits. */
#include "daemon/cluster/internal.h"

#define REFRESH_FRESH_NS (250 * NS_PER_MS) /* For this long, one refresh serves all clients. */
/* After this long without a host's answer, its state is read from the store. */
#define REFRESH_ANSWER_NS (100 * NS_PER_MS)
#define REFRESH_TIMEOUT_NS NS_PER_S
/* The most hosts whose answers may be outstanding at once. Answers share a connection with the
 * barriers' results, and more would delay those. */
#define REFRESH_ANSWERS_DUE 64

/* Asking where remote ranks stand. Heartbeats read a host's state when a rank there opens, drops,
 * stops or goes, but not at each arrival. So a status asks every host for its state. One such round
 * is a *refresh*. */

static void refresh_start(struct proxy *proxy, uint64_t now_ns)
{
    proxy->refresh = (struct refresh){ .started_ns = now_ns, .beat = proxy->heartbeat.count + 1 };
    for (uint32_t index = 0; index < proxy->membership.count; index++) {
        struct host *host = &proxy->membership.host[index];
        bool can_change =
            host->proxy_id != proxy->identity.proxy_id && host_has_live_rank(host->state);
        host->refresh = can_change ? REFRESH_TO_ASK : REFRESH_DONE;
    }
    proxy_request_heartbeat(proxy); /* Its reply brings the hosts that are not known here yet. */
}

/* Asks one host for its state, or falls back on the store if its answer is late. *due counts the
 * outstanding answers. Returns whether the refresh still waits for this host. */
static bool refresh_host(struct proxy *proxy, struct host *host, uint64_t now_ns, uint32_t *due)
{
    Muster__StateQuery query = MUSTER__STATE_QUERY__INIT;
    Muster__HostRequest request = MUSTER__HOST_REQUEST__INIT;
    request.id = proxy->refresh.started_ns;
    request.body_case = MUSTER__HOST_REQUEST__BODY_STATE;
    request.state = &query;
    if (host->refresh == REFRESH_TO_ASK && *due < REFRESH_ANSWERS_DUE) {
        host->refresh = request_send(proxy, host, &request) ? REFRESH_ASKED : REFRESH_FROM_STORE;
        host->asked_ns = now_ns;
    }
    if (host->refresh == REFRESH_ASKED && now_ns - host->asked_ns > REFRESH_ANSWER_NS)
        host->refresh = REFRESH_FROM_STORE;
    *due += host->refresh == REFRESH_ASKED;
    if (host->refresh == REFRESH_FROM_STORE)
        proxy_request_heartbeat(proxy);
    return host->refresh != REFRESH_DONE;
}

bool status_refresh(const struct barrier *barrier)
{
    struct proxy *proxy = barrier->proxy;
    struct refresh *refresh = &proxy->refresh;
    uint64_t now_ns = clock_monotonic_ns();
    if (!proxy->identity.is_announced || !store_is_ready(proxy->store))
        return false;
    /* No new refresh starts while the last one's heartbeat awaits the store's reply, since clients
     * would only wait for the store again. */
    if (proxy->heartbeat.caught_up_count >= refresh->beat &&
        now_ns - refresh->waited_ns >= REFRESH_FRESH_NS)
        refresh_start(proxy, now_ns);
    if (now_ns - refresh->started_ns >= REFRESH_TIMEOUT_NS)
        return false;
    bool is_pending = proxy->heartbeat.caught_up_count < refresh->beat;
    /* Hosts are asked in order. So `due` has counted all outstanding answers by the time that the
     * loop reaches a host that is still to be asked. */
    for (uint32_t index = 0, due = 0; index < proxy->membership.count; index++)
        is_pending |= refresh_host(proxy, &proxy->membership.host[index], now_ns, &due);
    if (is_pending)
        refresh->waited_ns = now_ns;
    return is_pending;
}

void state_request_receive(const struct proxy *proxy, const struct host *sender, uint64_t id)
{
    struct own_state state;
    own_state_fill(proxy, proxy->heartbeat.count, &state);
    Muster__HostAnswer answer = MUSTER__HOST_ANSWER__INIT;
    answer.id = id;
    answer.body_case = MUSTER__HOST_ANSWER__BODY_STATE;
    answer.state = &state.message;
    answer_send(proxy, sender, &answer);
}

void state_answer_receive(struct proxy *proxy, struct host *sender, Muster__HostAnswer *answer)
{
    bool is_taken = host_take_answer(sender, answer->state);
    answer->state = NULL;
    if (is_taken)
        host_state_to_segment(sender->answered_state, &proxy->segment,
                              proxy->store->config->max_clock_skew_ms * NS_PER_MS);
    if (answer->id == proxy->refresh.started_ns && sender->refresh != REFRESH_DONE)
        sender->refresh = is_taken ? REFRESH_DONE : REFRESH_FROM_STORE;
}
