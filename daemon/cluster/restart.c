/* What lets a restarted daemon go on with a barrier that spans hosts.
 *
 * Who the proxy is stands in a state file, where ranks cannot change it. How far it has got stands
 * in the segment, which ranks hand back, and where a write costs nothing and is never late. The new
 * proxy has the old one's name and membership, so to the store and the other hosts it is the same
 * proxy after a pause. It gathers the same partial result from the same slots.
 *
 * Ranks can scribble on the segment. What is loaded from there may harm their own barrier, but must
 * name no other key, and make no script fail. */
#include <stdlib.h>
#include <string.h>

#include "daemon/cluster/internal.h"

#define GROUP_INFIX ":group:" /* As in join.lua. */
#define LUA_EXACT_MOST (1ULL << 53)

void proxy_save(struct proxy *proxy, const struct barrier *barrier)
{
    if (proxy->detached_ns && proxy->identity.is_announced)
        state_drop_proxy(proxy->cluster->core, &proxy->identity);
    else
        state_save_proxy(proxy->cluster->core, &proxy->identity, barrier);
    proxy->saved_ns = clock_monotonic_ns();
}

/* The daemon may be killed between any two stores. The release stores below pair with the acquire
 * loads in progress_load(), and keep the compiler from moving the saved data behind them. */

void progress_save_group(const struct proxy *proxy)
{
    char *saved = proxy->segment.proxy->group;
    const char *group = strrchr(proxy->group_key, ':');
    if (!group || !group[1])
        return;
    snprintf(saved + 1, sizeof proxy->segment.proxy->group - 1, "%s", group + 2);
    __atomic_store_n(saved, group[1], __ATOMIC_RELEASE);
}

void progress_save_membership(const struct proxy *proxy)
{
    const struct segment *s = &proxy->segment;
    for (rank_id rank = 0; rank < s->shape.job_ranks; rank++) {
        const struct host *host = membership_host_of(&proxy->membership, rank);
        s->job_rank[rank].daemon_id = host->state->daemon_id;
        s->job_rank[rank].proxy_id = host->proxy_id;
    }
    __atomic_store_n(&s->proxy->membership_id, proxy->membership.id, __ATOMIC_RELEASE);
}

void progress_save_host(const struct proxy *proxy, const struct host *host)
{
    bool is_lost = proxy_is_past_lost_after(proxy, membership_silence_ns(&proxy->membership, host));
    for (size_t i = 0; i < host->state->n_ranks; i++) {
        uint32_t rank = host->state->ranks[i]->rank;
        if (rank >= proxy->segment.shape.job_ranks)
            continue;
        /* Keeps the remote rank's stores before it. A split's load of is_lost needs no order. */
        __atomic_store_n(&proxy->segment.job_rank[rank].beat, host->state->beat, __ATOMIC_RELEASE);
        __atomic_store_n(&proxy->segment.job_rank[rank].is_lost, is_lost, __ATOMIC_RELAXED);
    }
}

void progress_save_result(const struct proxy *proxy)
{
    struct packed_partial *saved = &proxy->segment.proxy->result[proxy->done & 1];
    saved->size = proxy->result.size;
    memcpy(saved->bytes, proxy->result.bytes, proxy->result.size);
    __atomic_store_n(&proxy->segment.proxy->done, proxy->done, __ATOMIC_RELEASE);
}

static bool group_load(struct proxy *proxy)
{
    char group[sizeof proxy->segment.proxy->group];
    if (!__atomic_load_n(proxy->segment.proxy->group, __ATOMIC_ACQUIRE))
        return true;
    shm_copy_out(group, proxy->segment.proxy->group, sizeof group);
    group[sizeof group - 1] = '\0';
    if (!group[0] || group[strspn(group, "0123456789abcdef.-")])
        return false;
    snprintf(proxy->group_key, sizeof proxy->group_key, "%s" GROUP_INFIX "%s",
             proxy->identity.key_prefix, group);
    return true;
}

/* Adds the host of rank `first` to the membership, with the ranks' states that the segment has. The
 * store may have lost that host's state. If not, the next heartbeat reads it. */
static bool host_load(struct proxy *proxy, rank_id first)
{
    const struct segment *s = &proxy->segment;
    struct segment_remote_rank remote = { 0 };
    Muster__RankState ranks[LIMIT_SEATS], *list[LIMIT_SEATS];
    Muster__HostState state = MUSTER__HOST_STATE__INIT;
    state.daemon_id = s->job_rank[first].daemon_id;
    state.proxy_id = s->job_rank[first].proxy_id;
    /* So that no older state counts, but the same one can be read again in full. */
    state.beat = MAX(s->job_rank[first].beat, 1) - 1;
    state.job_ranks = s->shape.job_ranks;
    state.first_generation = s->shape.first_generation;
    state.host = remote.host;
    state.ranks = list;
    for (rank_id rank = first; rank < state.job_ranks && state.n_ranks < LIMIT_SEATS; rank++) {
        if (s->job_rank[rank].proxy_id != state.proxy_id)
            continue;
        Muster__RankState *out = list[state.n_ranks] = &ranks[state.n_ranks];
        state.host_ranks = (uint32_t)++state.n_ranks;
        remote_rank_read(s, rank, &remote);
        muster__rank_state__init(out);
        out->rank = rank;
        out->state = (Muster__Seat__State)remote.state;
        out->pid = remote.pid;
        out->generation = remote.generation;
        out->stamp = remote.stamp & MUSTER_WIRE_STAMP_MASK;
        out->drops = (remote.stamp & MUSTER_WIRE_DROPS) != 0;
        out->has_marks = true; /* So that the host is asked. */
    }
    uint8_t *packed = malloc(muster__host_state__get_packed_size(&state));
    bool is_added = packed && membership_update(&proxy->membership, packed,
                                                muster__host_state__pack(&state, packed));
    free(packed);
    return is_added;
}

static bool membership_load(struct proxy *proxy, uint64_t id)
{
    struct membership *membership = &proxy->membership;
    for (rank_id rank = 0; rank < membership->job_ranks; rank++)
        if (!membership_host_of(membership, rank) && !host_load(proxy, rank))
            return false;
    if (membership_complete(membership, &proxy->segment.shape) || membership->id != id ||
        !membership_find(membership, proxy->identity.proxy_id))
        return false;
    proxy->active_hosts = membership->count;
    group_subscribe(proxy);
    return true;
}

static bool result_load(struct proxy *proxy, uint64_t done)
{
    const struct segment *s = &proxy->segment;
    struct partial result;
    shm_copy_out(&proxy->result, &s->proxy->result[done & 1], sizeof proxy->result);
    if (done >= LUA_EXACT_MOST ||
        !partial_unpack(proxy->result.bytes, proxy->result.size, &result)) {
        proxy->result.size = 0;
        return false;
    }
    proxy->done = done;
    proxy->active_hosts = result.hosts_staying;
    /* The earlier daemon may have ended between saving the result and arriving. */
    if (observe_latest(s, 0, shape_proxy_seat(&s->shape)).number < done)
        proxy_arrive(s, done, &result);
    return true;
}

bool progress_load(struct proxy *proxy)
{
    const struct segment_proxy *saved = proxy->segment.proxy;
    uint64_t membership_id = __atomic_load_n(&saved->membership_id, __ATOMIC_ACQUIRE);
    uint64_t done = __atomic_load_n(&saved->done, __ATOMIC_ACQUIRE);
    proxy->heartbeat.count = saved->beat % LUA_EXACT_MOST;
    return group_load(proxy) && (!membership_id || (membership_load(proxy, membership_id) &&
                                                    (!done || result_load(proxy, done))));
}
