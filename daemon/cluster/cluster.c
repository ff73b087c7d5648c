/* Plugs into the core's hooks: starts and frees proxies, polls them, and hands out messages from
 * the store. */
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/shm/shm.h"
#include "common/util/clock.h"
#include "common/util/hash.h"
#include "daemon/cluster/cluster.h"
#include "daemon/cluster/internal.h"
#include "daemon/core/core.h"
#include "daemon/core/log.h"

#define VERSION 2
#define SUFFIX ".envoy"

struct remnant {
    uint64_t version;
    uint64_t daemon_id; /* It differs after a reboot. */
    struct segment_shape shape;
    struct identity identity;
};

static char *file_name(const struct identity *identity, char name[NOTE_NAME_SIZE])
{
    snprintf(name, NOTE_NAME_SIZE, "%" PRIu64 SUFFIX, identity->admitted_ns);
    return name;
}

void remnant_remove(struct proxy *proxy)
{
    char name[NOTE_NAME_SIZE];
    if (proxy->noted_ns)
        note_queue_remove(proxy->identity.uid, file_name(&proxy->identity, name));
    proxy->noted_ns = 0;
}

void remnant_write(struct proxy *proxy)
{
    char name[NOTE_NAME_SIZE];
    if (proxy->is_announced)
        return;
    struct remnant remnant = { VERSION, proxy->store->daemon_id, proxy->segment.shape,
                               proxy->identity };
    note_queue_write(proxy->identity.uid, file_name(&proxy->identity, name), &remnant,
                     sizeof remnant, !proxy->noted_ns);
    proxy->noted_ns = clock_monotonic_ns();
}

static bool remnant_read(int folder, const char *path, uint64_t daemon_id, struct remnant *out)
{
    char name[NOTE_NAME_SIZE];
    const struct identity *identity = &out->identity;
    int fd = openat(folder, path, O_RDONLY | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK);
    if (fd < 0)
        return false;
    bool is_sound =
        read(fd, out, sizeof *out) == sizeof *out && out->version == VERSION &&
        out->daemon_id == daemon_id && out->shape.job_ranks && segment_size(&out->shape) &&
        !identity->key_prefix[sizeof identity->key_prefix - 1] &&
        strcmp(path, file_name(identity, name)) == 0 && !seat_set_is_empty(&identity->seated);
    close(fd);
    for (seat_id seat = 0; is_sound && seat < LIMIT_SEATS; seat++)
        is_sound =
            !seat_set_has(&identity->seated, seat) ||
            (seat < shape_proxy_seat(&out->shape) && identity->rank[seat] < out->shape.job_ranks);
    return is_sound;
}

static int is_remnant(const struct dirent *entry)
{
    const char *dot = strrchr(entry->d_name, '.');
    return dot && strcmp(dot, SUFFIX) == 0;
}

void remnants_load(int folder, uint64_t daemon_id, remnant_found_fn *found)
{
    struct dirent **entries = NULL;
    int count = scandirat(folder, ".", &entries, is_remnant, versionsort);
    for (int i = 0; i < count; i++) {
        struct remnant remnant;
        if (remnant_read(folder, entries[i]->d_name, daemon_id, &remnant))
            found(&remnant.identity, &remnant.shape);
        else
            unlinkat(folder, entries[i]->d_name, 0);
        free(entries[i]);
    }
    free(entries);
}

#define TICK_MS 20

static struct {
    struct config_store config;
    struct store store;
    uv_timer_t timer;
    uv_async_t arrivals;
    TAILQ_HEAD(, proxy) proxies; /* Oldest first. */
} cluster;

/* The incarnations of a name must reach the store in their order. */
static bool is_next_to_join(const struct proxy *proxy)
{
    for (const struct proxy *older = TAILQ_FIRST(&cluster.proxies); older != proxy;
         older = TAILQ_NEXT(older, link))
        if (!older->group_key[0] &&
            strcmp(older->identity.key_prefix, proxy->identity.key_prefix) == 0)
            return false;
    return true;
}

/* Until a rank has taken hold of its seat, it may withdraw, and the other hosts must not count on
 * this incarnation. */
static bool is_ready_to_join(const struct proxy *proxy)
{
    SEAT_SET_FOR_EACH (seat, &proxy->identity.seated)
        if (proxy->detached_ns || observe_seat(&proxy->segment, seat) >= SEAT_OPEN)
            return true;
    return false;
}

static void proxy_poll(struct proxy *proxy)
{
    proxy_submit(proxy);
    if (proxy->group_key[0])
        heartbeat_send(proxy);
    else if (is_ready_to_join(proxy) && is_next_to_join(proxy))
        group_join(proxy);
    mark_searches_poll(proxy);
    mark_subscriptions_poll(proxy);
}

static void proxy_free(struct proxy *proxy)
{
    TAILQ_REMOVE(&cluster.proxies, proxy, link);
    remnant_remove(proxy);
    proxy_thread_stop(&proxy->thread);
    seeker_finish(proxy);
    finder_finish(proxy);
    membership_finish(&proxy->membership);
    segment_destroy(&proxy->segment);
    free(proxy);
}

static void on_tick(uv_timer_t *timer)
{
    uptime_ms(); /* It must be read often. */
    store_poll(&cluster.store);
    for (struct proxy *next = TAILQ_FIRST(&cluster.proxies); next;) {
        struct proxy *proxy = next;
        next = TAILQ_NEXT(proxy, link);
        proxy_submit(proxy);
        proxy_check_store(proxy);
        /* To keep up with when its ranks were last alive. */
        if (!proxy->detached_ns && clock_monotonic_ns() - proxy->noted_ns > proxy_period_ns(proxy))
            remnant_write(proxy);
        if (group_can_leave(proxy))
            proxy_free(proxy);
        else
            proxy_poll(proxy);
    }
    if (TAILQ_EMPTY(&cluster.proxies))
        uv_timer_stop(timer);
}

static void on_arrivals(uv_async_t *signal)
{
    (void)signal;
    for (struct proxy *proxy = TAILQ_FIRST(&cluster.proxies); proxy;
         proxy = TAILQ_NEXT(proxy, link)) {
        proxy_submit(proxy);
        if (proxy->heartbeat.is_requested)
            heartbeat_send(proxy);
        if (proxy->lookups_seen != mark_lookups_started(&proxy->segment))
            mark_searches_poll(proxy);
    }
}

static void on_ready(void)
{
    for (struct proxy *proxy = TAILQ_FIRST(&cluster.proxies); proxy;
         proxy = TAILQ_NEXT(proxy, link)) {
        proxy->heartbeat.is_requested = true;
        proxy_poll(proxy);
    }
}

static void proxy_receive(struct proxy *proxy, const char *message)
{
    if (message[0] == ' ') {
        proxy_receive_result(proxy, message);
    } else if (message[0] == LETTER_QUERY) {
        mark_request_receive(proxy, message + 1);
    } else if (message[0] == LETTER_FIND) {
        mark_answer_receive(proxy, message + 1);
    } else {
        proxy->heartbeat.is_requested = true;
        heartbeat_send(proxy);
    }
}

static void on_store_message(const char *message)
{
    if (respondent_hear(message))
        return;
    for (struct proxy *proxy = TAILQ_FIRST(&cluster.proxies); proxy;
         proxy = TAILQ_NEXT(proxy, link))
        if (strncmp(message, proxy->name, strlen(proxy->name)) == 0)
            proxy_receive(proxy, message + strlen(proxy->name));
}

bool cluster_start(uv_loop_t *loop, const struct config_store *config, struct watch *watch)
{
    cluster.config = *config;
    if (cluster_obstacle())
        return true;
    if (!config->host_name[0])
        gethostname(cluster.config.host_name, sizeof config->host_name - 1);
    struct store *store = &cluster.store;
    *store = (struct store){ .loop = loop,
                             .config = &cluster.config,
                             .on_store_message = on_store_message,
                             .on_ready = on_ready };
    TAILQ_INIT(&cluster.proxies);
    uv_timer_init(loop, &cluster.timer);
    canvass_use(store);
    respondent_start(store, watch);
    int err = uv_async_init(loop, &cluster.arrivals, on_arrivals);
    if (err)
        log_error("cannot prepare for the store: %s", uv_strerror(err));
    return !err && store_init(store);
}

const char *cluster_obstacle(void)
{
    return cluster.config.address[0] ? NULL : "musterd's config has no store.address";
}

/* Takes over the segment, whatever the outcome. */
static int proxy_init(struct proxy *proxy, const struct segment *segment)
{
    proxy->segment = *segment;
    const struct segment *s = &proxy->segment;
    s->seat[shape_proxy_seat(&s->shape)].profile.connected = 1;
    memcpy(s->cluster->host, cluster.config.host_name, sizeof s->cluster->host);
    int err = membership_init(&proxy->membership, s->shape.job_ranks)
                  ? proxy_thread_start(&proxy->thread, s, &cluster.arrivals)
                  : -ENOMEM;
    if (err) {
        membership_finish(&proxy->membership);
        segment_destroy(&proxy->segment);
    }
    return err;
}

/* Takes over the segment, whatever the outcome. */
static int proxy_start(struct segment *segment, const struct identity *identity, struct proxy **out)
{
    struct proxy *proxy = calloc(1, sizeof *proxy);
    if (!proxy) {
        segment_destroy(segment);
        return -ENOMEM;
    }
    int err = proxy_init(proxy, segment);
    if (err) {
        free(proxy);
        return err;
    }
    proxy->store = &cluster.store;
    proxy->identity = *identity;
    proxy->done = segment->shape.first_generation - 1;
    proxy_record_reply(proxy);
    proxy_name(cluster.store.daemon_id, identity->proxy_id, proxy->name);
    snprintf(proxy->pending_key, sizeof proxy->pending_key, "%s:lobby", identity->key_prefix);
    snprintf(proxy->generation_key, sizeof proxy->generation_key, "%s:run", identity->key_prefix);
    TAILQ_INSERT_TAIL(&cluster.proxies, proxy, link);
    uv_timer_start(&cluster.timer, on_tick, 0, TICK_MS);
    *out = proxy;
    return 0;
}

/* Its segment is a blank one in which no rank ever arrives, so all that it can do is break. */
static void on_remnant(const struct identity *identity, const struct segment_shape *shape)
{
    struct segment blank;
    struct proxy *proxy;
    if (segment_create(&blank, shape, 0) || proxy_start(&blank, identity, &proxy))
        return;
    proxy->noted_ns = proxy->detached_ns = clock_monotonic_ns();
    proxy->heartbeat.count = UINT32_MAX; /* Beyond any that its own daemon may have sent. */
    SEAT_SET_FOR_EACH (seat, &identity->seated) {
        seat_assign_rank(&proxy->segment, seat, identity->rank[seat]);
        if (identity->holder[seat].pid && process_state(identity->holder[seat]) != PROCESS_GONE)
            proxy->identity.alive_ns = proxy->detached_ns;
    }
    proxy_fail(proxy, MUSTER_E_DIED, ": musterd ended on host %s", cluster.config.host_name);
}

/* It stays the same when the daemon restarts, so that no host ever joins its own past. Containers
 * may share all but the socket's folder. */
static uint64_t daemon_id_of(const char *socket, int state_folder)
{
    struct stat folder = { 0 };
    char boot_id[NOTE_BOOT_ID_SIZE];
    char text[2 * PATH_MAX];
    fstatat(state_folder, "..", &folder, 0);
    notes_boot_id(boot_id);
    snprintf(text, sizeof text, "%s %s %ju %ju %s", boot_id, cluster.config.host_name,
             (uintmax_t)folder.st_dev, (uintmax_t)folder.st_ino, socket);
    return hash_bytes(text, strlen(text));
}

void cluster_resume(const char *socket, int state_folder)
{
    if (cluster_obstacle())
        return;
    cluster.store.daemon_id = daemon_id_of(socket, state_folder);
    remnants_load(state_folder, cluster.store.daemon_id, on_remnant);
}

static int identity_make(const struct barrier *barrier, struct process opener, struct identity *out)
{
    const struct barrier_name *id = barrier->id;
    uint64_t now_ns = clock_monotonic_ns();
    *out = (struct identity){
        .uid = id->uid, .timeout_ms = barrier->timeout_ms, .admitted_ns = now_ns, .alive_ns = now_ns
    };
    /* In doubt the opener counts as younger, which keeps it from an older job's party. */
    out->opener_started_ns =
        opener.start_ticks ? (opener.start_ticks + 1) * (NS_PER_S / (uint64_t)sysconf(_SC_CLK_TCK))
                           : clock_read_ns(CLOCK_BOOTTIME);
    /* The braces put all keys of a barrier in one hash slot. */
    snprintf(out->key_prefix, sizeof out->key_prefix, "muster:2:{%u:%016" PRIx64 "%016" PRIx64 "}",
             id->uid, hash_bytes(id->job, strlen(id->job)) ^ barrier->family.id[0],
             hash_bytes(id->name, strlen(id->name)));
    int err = uv_random(NULL, NULL, &out->proxy_id, sizeof out->proxy_id, 0, NULL);
    out->proxy_id =
        (uint64_t)id->node << 48 | out->proxy_id >> 16; /* See node_of() in common.lua. */
    return err;
}

int cluster_admit(struct barrier *barrier, struct process opener)
{
    unsigned count = 0;
    for (struct proxy *other = TAILQ_FIRST(&cluster.proxies); other;
         other = TAILQ_NEXT(other, link))
        count += other->identity.uid == barrier->id->uid;
    if (count >= CLUSTER_BARRIERS_PER_USER)
        return -EDQUOT;
    struct identity identity;
    struct segment segment;
    int err = identity_make(barrier, opener, &identity);
    if (err)
        return err;
    int fd = fcntl(barrier->segment.fd, F_DUPFD_CLOEXEC, 0);
    if (fd < 0)
        return -errno;
    err = segment_adopt(&segment, fd, &barrier->shape);
    if (err) {
        close(fd);
        return err;
    }
    return proxy_start(&segment, &identity, &barrier->proxy);
}

void cluster_seat(struct barrier *barrier, seat_id seat, rank_id rank)
{
    struct proxy *proxy = barrier->proxy;
    if (!proxy)
        return;
    seat_set_add(&proxy->identity.seated, seat);
    proxy->identity.rank[seat] = rank;
    proxy->identity.holder[seat] = barrier->seat[seat].holder;
    seat_assign_rank(&proxy->segment, seat, rank);
    remnant_write(proxy);
}

void cluster_unseat(struct barrier *barrier, seat_id seat)
{
    struct proxy *proxy = barrier->proxy;
    if (!proxy)
        return;
    seat_set_remove(&proxy->identity.seated, seat);
    remnant_write(proxy);
}

bool cluster_refresh(const struct barrier *barrier)
{
    return barrier->proxy && heartbeat_survey(barrier->proxy);
}

Muster__Arrival *cluster_last_seen(const struct barrier *barrier, rank_id rank)
{
    const Muster__RankState *state =
        barrier->proxy ? membership_rank(&barrier->proxy->membership, rank) : NULL;
    return state ? state->last_seen : NULL;
}

struct clock_offset cluster_clock(const struct barrier *barrier)
{
    const struct proxy *proxy = barrier->proxy;
    if (!proxy || !proxy->group_key[0])
        return (struct clock_offset){ 0 };
    return (struct clock_offset){ .party =
                                      hash_bytes(proxy->group_key, strlen(proxy->group_key)) | 1,
                                  .offset_ns = proxy->clock_offset_ns,
                                  .error_ns = proxy->clock_error_ns,
                                  .measured_ns = proxy->clock_error_ns ? proxy->replied_ns : 0 };
}

const struct departure *cluster_first_loss(const struct barrier *barrier)
{
    return barrier->proxy && barrier->proxy->first_remote_loss.seen_ns
               ? &barrier->proxy->first_remote_loss
               : NULL;
}

bool cluster_probe(struct outcome *outcome)
{
    struct store *store = &cluster.store;
    if (cluster_obstacle())
        return false;
    muster_code code = store_probe(store);
    return refuse(outcome, code, "%s%s%s", cluster.config.address,
                  code == MUSTER_E_UNSUPPORTED ? " fails: " : "",
                  code == MUSTER_E_UNSUPPORTED ? store->error : "");
}

const char *cluster_host_name(void)
{
    return cluster.config.host_name;
}

bool cluster_has_proxies(void)
{
    return !TAILQ_EMPTY(&cluster.proxies);
}

void cluster_detach(struct barrier *barrier)
{
    if (!barrier->proxy)
        return;
    barrier->proxy->detached_ns = clock_monotonic_ns();
    respondent_linger();
}
