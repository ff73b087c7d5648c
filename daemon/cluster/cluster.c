/* Starts and frees proxies for the core's hooks, polls them, and passes each message from the store
 * to the code that it is for. */
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <sched.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/util/clock.h"
#include "common/util/hash.h"
#include "daemon/cluster/cluster.h"
#include "daemon/cluster/internal.h"
#include "daemon/core/log.h"

#define TICK_MS 20
#define LINGER_TICK_MS 1000
#define TIME_EVERY_NS NS_PER_S

/* Whether every older incarnation of the same barrier on this host has joined its group. They must
 * join in order, or two hosts could pair their incarnations crosswise. */
static bool is_next_to_join(const struct proxy *proxy)
{
    for (const struct proxy *older = TAILQ_FIRST(&proxy->cluster->proxies); older != proxy;
         older = TAILQ_NEXT(older, link))
        if (!older->group_key[0] && !older->identity.is_announced &&
            strcmp(older->identity.key_prefix, proxy->identity.key_prefix) == 0)
            return false;
    return true;
}

/* Whether a rank has taken hold of its seat, or the barrier has been freed here. Until then the
 * ranks may still give their seats back, so other hosts must not count on this incarnation. */
static bool is_ready_to_join(const struct proxy *proxy)
{
    SEAT_SET_FOR_EACH (seat, &proxy->identity.seated)
        if (proxy->detached_ns || observe_seat(&proxy->segment, seat) >= SEAT_OPEN)
            return true;
    return false;
}

static void proxy_poll(struct proxy *proxy)
{
    if (proxy->origin == PROXY_RECOVERING)
        return;
    proxy_submit(proxy);
    if (proxy->group_key[0])
        heartbeat_send(proxy);
    else if (is_ready_to_join(proxy) && is_next_to_join(proxy))
        group_join(proxy);
    marks_poll(proxy);
}

/* The first proxy from `proxy` on that has this merge_key, or NULL. Containers can make one daemon
 * serve several nodes of a job. */
static struct proxy *proxy_of_channel(struct proxy *proxy, const char *channel)
{
    while (proxy && strcmp(proxy->merge_key, channel) != 0)
        proxy = TAILQ_NEXT(proxy, link);
    return proxy;
}

static void proxy_free(struct proxy *proxy)
{
    TAILQ_REMOVE(&proxy->cluster->proxies, proxy, link);
    if (proxy->membership.id &&
        !proxy_of_channel(TAILQ_FIRST(&proxy->cluster->proxies), proxy->merge_key))
        store_unsubscribe(proxy->store, proxy->merge_key);
    state_drop_proxy(proxy->cluster->core, &proxy->identity);
    proxy_thread_stop(&proxy->thread);
    marks_finish(proxy);
    membership_finish(&proxy->membership);
    segment_destroy(&proxy->segment);
    free(proxy);
}

static void on_tick(uv_timer_t *timer)
{
    struct cluster *cluster = timer->data;
    /* The uptime must be read often, or it mistakes the gap for a pause of the daemon. */
    uptime_ms();
    store_poll(&cluster->store);
    for (struct proxy *next = TAILQ_FIRST(&cluster->proxies); next;) {
        struct proxy *proxy = next;
        next = TAILQ_NEXT(proxy, link);
        if (proxy->origin == PROXY_RECOVERING)
            continue;
        proxy_submit(proxy);
        proxy_check_store(proxy);
        proxy_check_absent(proxy);
        /* Keeps the saved identity.alive_ns up to date. */
        if (!proxy->detached_ns && !proxy->identity.is_announced &&
            clock_monotonic_ns() - proxy->saved_ns > proxy_period_ns(proxy))
            proxy_save(proxy, NULL);
        if (group_can_leave(proxy))
            proxy_free(proxy);
        else
            proxy_poll(proxy);
    }
    if (TAILQ_EMPTY(&cluster->proxies))
        uv_timer_stop(timer);
}

/* Does what must not wait for the next tick: submits partial results, sends requested heartbeats,
 * and serves new mark lookups. */
static void on_wakeup(uv_async_t *wakeup)
{
    struct cluster *cluster = wakeup->data;
    for (struct proxy *proxy = TAILQ_FIRST(&cluster->proxies); proxy;
         proxy = TAILQ_NEXT(proxy, link)) {
        proxy_poll_segment(proxy);
        if (proxy->heartbeat.is_requested)
            heartbeat_send(proxy);
    }
}

static void on_store_ready(struct cluster *cluster)
{
    for (struct proxy *proxy = TAILQ_FIRST(&cluster->proxies); proxy;
         proxy = TAILQ_NEXT(proxy, link)) {
        if (proxy->membership.id)
            store_subscribe(proxy->store, proxy->merge_key);
        proxy->heartbeat.is_requested = true;
        proxy_poll(proxy);
    }
}

/* NULL if no proxy here has that id. */
static struct proxy *proxy_find(const struct cluster *cluster, uint64_t proxy_id)
{
    struct proxy *proxy = TAILQ_FIRST(&cluster->proxies);
    while (proxy && proxy->identity.proxy_id != proxy_id)
        proxy = TAILQ_NEXT(proxy, link);
    return proxy;
}

/* A proxy serves only the hosts of its own membership, which keeps users and jobs apart. */
static void request_receive(struct cluster *cluster, const uint8_t *packed, size_t size)
{
    Muster__HostRequest *request = muster__host_request__unpack(NULL, size, packed);
    if (!request)
        return;
    struct proxy *proxy = proxy_find(cluster, request->to_proxy);
    const struct host *sender =
        proxy ? membership_find(&proxy->membership, request->from_proxy) : NULL;
    if (request->body_case == MUSTER__HOST_REQUEST__BODY_PART)
        part_request_receive(cluster, request);
    else if (sender && request->body_case == MUSTER__HOST_REQUEST__BODY_STATE)
        state_request_receive(proxy, sender, request->id);
    else if (sender && request->body_case == MUSTER__HOST_REQUEST__BODY_MARK)
        mark_request_receive(proxy, sender, request);
    muster__host_request__free_unpacked(request, NULL);
}

static void answer_receive(struct cluster *cluster, const uint8_t *packed, size_t size)
{
    Muster__HostAnswer *answer = muster__host_answer__unpack(NULL, size, packed);
    if (!answer)
        return;
    struct proxy *proxy = proxy_find(cluster, answer->to_proxy);
    struct host *sender = proxy ? membership_find(&proxy->membership, answer->from_proxy) : NULL;
    if (sender && answer->body_case == MUSTER__HOST_ANSWER__BODY_STATE)
        state_answer_receive(proxy, sender, answer);
    else if (sender && answer->body_case == MUSTER__HOST_ANSWER__BODY_MARK)
        mark_answer_receive(proxy, sender, answer);
    muster__host_answer__free_unpacked(answer, NULL);
}

/* A script wakes a proxy by its name, to have it send a heartbeat at once. */
static void wake_receive(struct cluster *cluster, const char *name)
{
    struct proxy *proxy = proxy_find(cluster, proxy_id_of_name(name));
    if (!proxy)
        return;
    proxy->heartbeat.is_requested = true;
    heartbeat_send(proxy);
}

/* Each membership has a channel for its results. One may have been published before the
 * subscription held, so a heartbeat then fetches it. */
static void on_store_channel(struct cluster *cluster, const char *channel, const char *message,
                             size_t size)
{
    for (struct proxy *proxy = proxy_of_channel(TAILQ_FIRST(&cluster->proxies), channel); proxy;
         proxy = proxy_of_channel(TAILQ_NEXT(proxy, link), channel)) {
        if (message)
            proxy_receive_result(proxy, message, size);
        else
            proxy_request_heartbeat(proxy);
    }
}

static void on_store_message(struct cluster *cluster, const char *message, size_t size)
{
    if (message[0] == MESSAGE_REQUEST)
        request_receive(cluster, (const uint8_t *)message + 1, size - 1);
    else if (message[0] == MESSAGE_ANSWER)
        answer_receive(cluster, (const uint8_t *)message + 1, size - 1);
    else
        wake_receive(cluster, message);
}

/* Takes over the segment, whatever the outcome. NULL: out of memory. */
static struct proxy *proxy_new(struct cluster *cluster, struct segment *segment,
                               const struct proxy_identity *identity)
{
    struct proxy *proxy = calloc(1, sizeof *proxy);
    if (!proxy || !membership_init(&proxy->membership, segment->shape.job_ranks)) {
        segment_destroy(segment);
        free(proxy);
        return NULL;
    }
    proxy->segment = *segment;
    memcpy(segment->cluster->host, cluster->config.host_name, sizeof segment->cluster->host);
    proxy->cluster = cluster;
    proxy->store = &cluster->store;
    proxy->identity = *identity;
    proxy->done = segment->shape.first_generation - 1;
    proxy_record_reply(proxy);
    proxy_name(identity->daemon_id, identity->proxy_id, proxy->name);
    snprintf(proxy->pending_key, sizeof proxy->pending_key, "%s:pending", identity->key_prefix);
    snprintf(proxy->merge_key, sizeof proxy->merge_key, "%s:merge", identity->key_prefix);
    TAILQ_INSERT_TAIL(&cluster->proxies, proxy, link);
    uv_timer_start(&cluster->timer, on_tick, 0, TICK_MS);
    return proxy;
}

/* Takes the proxy's seat, for the first time or after a restart. Returns 0 or -errno. */
static int proxy_take_seat(struct proxy *proxy)
{
    const struct segment *s = &proxy->segment;
    s->proxy->lost_after_ms = proxy->cluster->config.lost_after_ms;
    return proxy_thread_start(&proxy->thread, s, proxy->done, &proxy->cluster->wakeup);
}

/* Gives the proxy a mapping of its own. Returns 0 or -errno. */
static int segment_copy(const struct barrier *barrier, struct segment *out)
{
    int fd = fcntl(barrier->segment.fd, F_DUPFD_CLOEXEC, 0);
    if (fd < 0)
        return -EMFILE; /* The only way in which that fails. */
    int err = segment_adopt(out, fd, &barrier->shape);
    if (err)
        close(fd);
    return err;
}

/* The core's hooks. core.h says when each is called. */

/* Makes the daemon's id. It stays the same across restarts, so that a host never joins a group that
 * has one of its own earlier incarnations. The socket's folder is part of the id, because two
 * containers may have the same boot id, host name and socket path. */
static void on_start(struct cluster *cluster)
{
    const struct core *core = cluster->core;
    struct stat folder = { 0 };
    char text[2 * PATH_MAX];
    fstatat(core->state_files.folder, "..", &folder, 0);
    snprintf(text, sizeof text, "%s %s %ju %ju %s", core->state_files.boot_id,
             cluster->config.host_name, (uintmax_t)folder.st_dev, (uintmax_t)folder.st_ino,
             core->config->socket);
    cluster->store.daemon_id = hash_bytes(text, strlen(text));
}

/* For a saved proxy whose segment no rank has handed back. If the store has had its heartbeat,
 * other hosts know of it, and find it lost if they need it. If not, they would meet this host's
 * next incarnation instead. So it tells the store of its own, and breaks that. Its segment is
 * blank, so it never submits an arrival. */
static void proxy_orphan(struct proxy *proxy)
{
    const struct proxy_identity *saved = &proxy->identity;
    if (saved->is_announced) {
        proxy_free(proxy);
        return;
    }
    proxy->origin = PROXY_ORPHANED;
    proxy->detached_ns = clock_monotonic_ns();
    proxy_record_reply(proxy);
    proxy->heartbeat.count = UINT32_MAX; /* Above any heartbeat number of the previous daemon. */
    SEAT_SET_FOR_EACH (seat, &saved->seated) {
        seat_assign_rank(&proxy->segment, seat, saved->rank[seat]);
        if (saved->holder[seat].pid && process_state(saved->holder[seat]) != PROCESS_GONE)
            proxy->identity.alive_ns = proxy->detached_ns;
    }
    proxy_fail(proxy, MUSTER_E_DIED, ": musterd ended on host %s",
               proxy->cluster->config.host_name);
}

static struct proxy_identity *
on_restore(struct cluster *cluster, const struct proxy_identity *saved, struct barrier *barrier)
{
    struct segment blank;
    if (saved->daemon_id != cluster->store.daemon_id || (!barrier && saved->is_announced) ||
        strncmp(saved->key_prefix, STORE_PREFIX, strlen(STORE_PREFIX)) != 0 ||
        segment_create(&blank, &saved->shape, 0))
        return NULL;
    struct proxy *proxy = proxy_new(cluster, &blank, saved);
    if (!proxy)
        return NULL;
    proxy->origin = PROXY_RECOVERING;
    if (barrier)
        barrier->proxy = proxy;
    else
        proxy_orphan(proxy);
    return &proxy->identity;
}

static void on_resume(struct barrier *barrier)
{
    struct proxy *proxy = barrier->proxy;
    struct segment segment;
    if (segment_copy(barrier, &segment) != 0) {
        barrier->proxy = NULL;
        proxy_orphan(proxy);
        return;
    }
    segment_destroy(&proxy->segment);
    proxy->segment = segment;
    proxy->origin = PROXY_LIVE;
    proxy_record_reply(proxy);
    if (!progress_load(proxy) || proxy_take_seat(proxy) != 0) {
        proxy->active_hosts = 0;
        proxy_fail(proxy, MUSTER_E_DIED, ": musterd ended on host %s, and the next could not go on",
                   proxy->cluster->config.host_name);
    }
    proxy_request_heartbeat(proxy);
}

static int identity_make(const struct barrier *barrier, struct process opener,
                         struct proxy_identity *out)
{
    const struct barrier_name *id = barrier->id;
    *out = (struct proxy_identity){ .daemon_id = barrier->core->cluster->store.daemon_id,
                                    .uid = id->uid,
                                    .timeout_ms = barrier->first_timeout_ms,
                                    .shape = barrier->shape,
                                    .alive_ns = clock_monotonic_ns() };
    /* The opener's start time is rounded up, and is the present if unknown. An opener that seems
     * too young is only kept out of a group, while one that seems too old could join the group of a
     * dead job. */
    out->opener_started_ns =
        opener.start_ticks ? (opener.start_ticks + 1) * (NS_PER_S / (uint64_t)sysconf(_SC_CLK_TCK))
                           : clock_read_ns(CLOCK_BOOTTIME);
    /* The braces make Redis put all keys of a barrier in one hash slot. */
    snprintf(out->key_prefix, sizeof out->key_prefix,
             STORE_PREFIX "{%u:%016" PRIx64 "%016" PRIx64 "}", id->uid,
             hash_bytes(id->job, strlen(id->job)) ^ barrier->family.id[0],
             hash_bytes(id->name, strlen(id->name)));
    int err = uv_random(NULL, NULL, &out->proxy_id, sizeof out->proxy_id, 0, NULL);
    out->proxy_id = (uint64_t)id->node << 48 |
                    out->proxy_id >> 16; /* node_of() in common.lua reads the node. */
    return err;
}

static int on_attach(struct cluster *cluster, struct barrier *barrier, struct process opener)
{
    unsigned count = 0;
    for (struct proxy *other = TAILQ_FIRST(&cluster->proxies); other;
         other = TAILQ_NEXT(other, link))
        count += other->identity.uid == barrier->id->uid;
    if (count >= CLUSTER_BARRIERS_PER_USER)
        return -EDQUOT;
    struct proxy_identity identity;
    struct segment segment;
    int err = identity_make(barrier, opener, &identity);
    if (!err)
        err = segment_copy(barrier, &segment);
    if (err)
        return err;
    /* Plain stores are enough, since no rank has the segment yet. */
    seat_id seat = shape_proxy_seat(&segment.shape);
    struct segment_profile *profile = &segment.seat[seat].profile;
    profile->connected = 1;
    sched_getaffinity(0, sizeof profile->cpus, (cpu_set_t *)(void *)profile->cpus);
    segment.liveness[seat].presence = MUSTER_WIRE_OPEN;
    barrier->proxy = proxy_new(cluster, &segment, &identity);
    return barrier->proxy ? proxy_take_seat(barrier->proxy) : -ENOMEM;
}

static void on_seat_taken(struct barrier *barrier, seat_id seat, rank_id rank)
{
    struct proxy *proxy = barrier->proxy;
    seat_set_add(&proxy->identity.seated, seat);
    proxy->identity.rank[seat] = rank;
    proxy->identity.holder[seat] = barrier->seat[seat].holder;
    seat_assign_rank(&proxy->segment, seat, rank);
    proxy_save(proxy, barrier);
}

static void on_seat_withdrawn(struct barrier *barrier, seat_id seat)
{
    seat_set_remove(&barrier->proxy->identity.seated, seat);
    proxy_save(barrier->proxy, barrier);
}

static void on_sample(struct barrier *barrier)
{
    const struct proxy *proxy = barrier->proxy;
    barrier->group_id = group_id(proxy);
    if (barrier->group_id && proxy->clock_error_ns)
        clock_offset_update(&barrier->clock,
                            (struct clock_offset){ .offset_ns = proxy->clock_offset_ns,
                                                   .error_ns = proxy->clock_error_ns,
                                                   .measured_ns = proxy->replied_ns });
}

static Muster__Arrival *last_seen(const struct barrier *barrier, rank_id rank)
{
    const struct host *host = membership_host_of(&barrier->proxy->membership, rank);
    const Muster__HostState *state = host ? host_newest_state(host) : NULL;
    for (size_t i = 0; state && i < state->n_ranks; i++)
        if (state->ranks[i]->rank == rank)
            return state->ranks[i]->last_seen;
    return NULL;
}

static const struct departure *first_loss(const struct barrier *barrier)
{
    const struct departure *loss = &barrier->proxy->first_remote_loss;
    return loss->seen_ns ? loss : NULL;
}

static void on_linger_tick(uv_timer_t *timer)
{
    struct cluster *cluster = timer->data;
    store_poll(&cluster->store);
    if (clock_monotonic_ns() > cluster->linger_until_ns)
        uv_timer_stop(timer);
}

/* Other hosts may ask about an ended barrier or job for as long as the core keeps it. */
static void linger_start(struct cluster *cluster)
{
    cluster->linger_until_ns = clock_monotonic_ns() + ENDED_KEEP_NS;
    if (!uv_is_active((uv_handle_t *)&cluster->linger))
        uv_timer_start(&cluster->linger, on_linger_tick, 0, LINGER_TICK_MS);
}

static void on_store_time(redisAsyncContext *context, void *raw, void *data)
{
    struct cluster *cluster = data;
    const redisReply *reply = store_any_reply(context, raw);
    cluster->awaits_time = false;
    if (!reply || reply->type != REDIS_REPLY_ARRAY || reply->elements != 2 ||
        reply->element[0]->type != REDIS_REPLY_STRING ||
        reply->element[1]->type != REDIS_REPLY_STRING)
        return;
    clock_offset_update(
        &cluster->core->store_clock,
        reply_clock_offset(reply, 0, cluster->time_sent_ns, cluster->time_sent_wall_ns));
}

static void keep_store(struct cluster *cluster)
{
    uint64_t now_ns = clock_monotonic_ns();
    uptime_ms(); /* The store's timeouts need it read often. */
    store_poll(&cluster->store);
    linger_start(cluster);
    if (cluster->awaits_time || now_ns - cluster->time_sent_ns < TIME_EVERY_NS ||
        !store_is_ready(&cluster->store))
        return;
    struct store_call call = { 0 };
    store_call_text(&call, "TIME");
    cluster->time_sent_ns = now_ns;
    cluster->time_sent_wall_ns = clock_wall_ns();
    cluster->awaits_time = store_send(&cluster->store, &call, on_store_time, cluster);
}

static void on_detach(struct barrier *barrier)
{
    struct proxy *proxy = barrier->proxy;
    linger_start(proxy->cluster);
    if (proxy->origin == PROXY_RECOVERING) {
        proxy_orphan(proxy);
        return;
    }
    proxy->detached_ns = clock_monotonic_ns();
    if (proxy->identity.is_announced)
        proxy_save(proxy, NULL);
}

static bool has_proxies(const struct cluster *cluster)
{
    return !TAILQ_EMPTY(&cluster->proxies);
}

static void on_core_tick(struct cluster *cluster)
{
    if (store_is_authenticated(&cluster->store) && !cluster->private_store)
        linger_start(cluster);
}

static bool is_needed(struct cluster *cluster)
{
    bool is_owed = false;
    for (struct proxy *proxy = TAILQ_FIRST(&cluster->proxies); proxy;
         proxy = TAILQ_NEXT(proxy, link))
        is_owed |= group_is_owed_news(proxy);
    return is_owed || private_store_is_used(cluster);
}

static struct store_health health(struct cluster *cluster)
{
    struct store *store = &cluster->store;
    store_probe(store);
    return (struct store_health){ !store->error[0], store_is_authenticated(store),
                                  store->failures };
}

static void on_probe(struct cluster *cluster, struct outcome *outcome)
{
    muster_code code = store_probe(&cluster->store);
    refuse(outcome, code, "%s%s%s", cluster->config.address,
           code == MUSTER_E_UNSUPPORTED ? " fails: " : "",
           code == MUSTER_E_UNSUPPORTED ? cluster->store.error : "");
}

static const struct cluster_hooks hooks = {
    .start = on_start,
    .restore = on_restore,
    .resume = on_resume,
    .attach = on_attach,
    .seat_taken = on_seat_taken,
    .seat_withdrawn = on_seat_withdrawn,
    .sample = on_sample,
    .refresh = status_refresh,
    .last_seen = last_seen,
    .first_loss = first_loss,
    .detach = on_detach,
    .has_proxies = has_proxies,
    .keep_store = keep_store,
    .tick = on_core_tick,
    .is_needed = is_needed,
    .serve_monitor = private_store_serve_monitor,
    .health = health,
    .finish = private_store_finish,
    .probe = on_probe,
    .canvass_open = canvass_open,
    .canvass_collect = canvass_collect,
    .canvass_close = canvass_close,
};

bool cluster_init(struct core *core)
{
    if (!core->config->store.address[0] && !core->config->store.private_names) {
        core->no_cluster_reason = "musterd's config has no store.address";
        return true;
    }
    struct cluster *cluster = core->cluster = calloc(1, sizeof *cluster);
    int err = cluster ? uv_async_init(core->loop, &cluster->wakeup, on_wakeup) : UV_ENOMEM;
    if (err) {
        log_error("cannot prepare for the store: %s", uv_strerror(err));
        return false;
    }
    cluster->core = core;
    cluster->config = core->config->store;
    if (!cluster->config.host_name[0])
        gethostname(cluster->config.host_name, sizeof cluster->config.host_name - 1);
    cluster->store = (struct store){ .loop = core->loop,
                                     .config = &cluster->config,
                                     .cluster = cluster,
                                     .on_message = on_store_message,
                                     .on_channel = on_store_channel,
                                     .on_ready = on_store_ready };
    TAILQ_INIT(&cluster->proxies);
    uv_timer_init(core->loop, &cluster->timer);
    uv_timer_init(core->loop, &cluster->linger);
    uv_timer_init(core->loop, &cluster->responder.timer);
    cluster->timer.data = cluster->linger.data = cluster->responder.timer.data = cluster;
    uv_idle_init(core->loop, &cluster->spinner);
    cluster->wakeup.data = cluster->spinner.data = cluster;
    core->hooks = &hooks;
    core->host_name = cluster->config.host_name;
    return (!cluster->config.private_names || private_store_init(cluster)) &&
           store_init(&cluster->store);
}
