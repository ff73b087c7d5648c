#include "daemon/cluster/cluster.h"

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
#include "daemon/cluster/canvass.h"
#include "daemon/cluster/finder.h"
#include "daemon/cluster/heartbeat.h"
#include "daemon/cluster/letter.h"
#include "daemon/cluster/party.h"
#include "daemon/cluster/remnant.h"
#include "daemon/cluster/respondent.h"
#include "daemon/cluster/ruling.h"
#include "daemon/cluster/seeker.h"
#include "daemon/log.h"
#include "daemon/notes.h"

#define TICK_MS 20

static struct {
    struct config_store config;
    struct store store;
    uv_timer_t timer;
    uv_async_t arrivals;
    TAILQ_HEAD(, envoy) envoys; /* Oldest first. */
} cluster;

/* The incarnations of a name must reach the store in their order. */
static bool is_next_to_join(const struct envoy *envoy)
{
    for (const struct envoy *older = TAILQ_FIRST(&cluster.envoys); older != envoy;
         older = TAILQ_NEXT(older, link))
        if (!older->views[0] && strcmp(older->origin.tag, envoy->origin.tag) == 0)
            return false;
    return true;
}

/* Until a rank has taken hold of its seat, it may withdraw, and the other hosts must not count on
 * this incarnation. */
static bool is_worth_telling(const struct envoy *envoy)
{
    SEAT_SET_FOR_EACH (seat, &envoy->origin.seated)
        if (envoy->dismissed_ns || observe_seat(&envoy->segment, seat) >= SEAT_OPEN)
            return true;
    return false;
}

static void envoy_tend(struct envoy *envoy)
{
    envoy_submit(envoy);
    if (envoy->views[0])
        heartbeat_send(envoy);
    else if (is_worth_telling(envoy) && is_next_to_join(envoy))
        party_join(envoy);
    seeker_tend(envoy);
    finder_tend(envoy);
}

static void envoy_free(struct envoy *envoy)
{
    TAILQ_REMOVE(&cluster.envoys, envoy, link);
    remnant_remove(envoy);
    lookout_stop(&envoy->lookout);
    seeker_finish(envoy);
    finder_finish(envoy);
    roster_finish(&envoy->roster);
    segment_destroy(&envoy->segment);
    free(envoy);
}

static void on_tick(uv_timer_t *timer)
{
    uptime_ms(); /* It must be read often. */
    store_tend(&cluster.store);
    for (struct envoy *next = TAILQ_FIRST(&cluster.envoys); next;) {
        struct envoy *envoy = next;
        next = TAILQ_NEXT(envoy, link);
        envoy_submit(envoy);
        ruling_on_store(envoy);
        /* To keep up with when its ranks were last alive. */
        if (!envoy->dismissed_ns && clock_monotonic_ns() - envoy->noted_ns > envoy_period_ns(envoy))
            remnant_write(envoy);
        if (party_can_leave(envoy))
            envoy_free(envoy);
        else
            envoy_tend(envoy);
    }
    if (TAILQ_EMPTY(&cluster.envoys))
        uv_timer_stop(timer);
}

static void on_arrivals(uv_async_t *signal)
{
    (void)signal;
    for (struct envoy *envoy = TAILQ_FIRST(&cluster.envoys); envoy;
         envoy = TAILQ_NEXT(envoy, link)) {
        envoy_submit(envoy);
        if (envoy->heartbeat.is_poked)
            heartbeat_send(envoy);
        if (envoy->tickets_seen != mark_lookups_started(&envoy->segment))
            seeker_tend(envoy);
    }
}

static void on_ready(void)
{
    for (struct envoy *envoy = TAILQ_FIRST(&cluster.envoys); envoy;
         envoy = TAILQ_NEXT(envoy, link)) {
        envoy->heartbeat.is_poked = true;
        envoy_tend(envoy);
    }
}

static void envoy_hear(struct envoy *envoy, const char *news)
{
    if (news[0] == ' ') {
        envoy_hear_result(envoy, news);
    } else if (news[0] == LETTER_QUERY) {
        finder_hear(envoy, news + 1);
    } else if (news[0] == LETTER_FIND) {
        seeker_hear(envoy, news + 1);
    } else {
        envoy->heartbeat.is_poked = true;
        heartbeat_send(envoy);
    }
}

static void on_news(const char *news)
{
    if (respondent_hear(news))
        return;
    for (struct envoy *envoy = TAILQ_FIRST(&cluster.envoys); envoy; envoy = TAILQ_NEXT(envoy, link))
        if (strncmp(news, envoy->me, strlen(envoy->me)) == 0)
            envoy_hear(envoy, news + strlen(envoy->me));
}

bool cluster_start(uv_loop_t *loop, const struct config_store *config, struct watch *watch)
{
    cluster.config = *config;
    if (cluster_obstacle())
        return true;
    if (!config->host_name[0])
        gethostname(cluster.config.host_name, sizeof config->host_name - 1);
    struct store *store = &cluster.store;
    *store = (struct store){
        .loop = loop, .config = &cluster.config, .on_news = on_news, .on_ready = on_ready
    };
    TAILQ_INIT(&cluster.envoys);
    uv_timer_init(loop, &cluster.timer);
    canvass_use(store);
    respondent_start(store, watch);
    int err = uv_async_init(loop, &cluster.arrivals, on_arrivals);
    if (err)
        log_line("cannot prepare for the store: %s", uv_strerror(err));
    return !err && store_init(store);
}

const char *cluster_obstacle(void)
{
    return cluster.config.address[0] ? NULL : "musterd's config has no store.address";
}

/* Takes over the segment, whatever the outcome. */
static int envoy_equip(struct envoy *envoy, const struct segment *segment)
{
    envoy->segment = *segment;
    const struct segment *s = &envoy->segment;
    s->seat[shape_proxy_seat(&s->shape)].profile.connected = 1;
    memcpy(s->cluster->host, cluster.config.host_name, sizeof s->cluster->host);
    int err = roster_init(&envoy->roster, s->shape.job_ranks)
                  ? lookout_start(&envoy->lookout, s, &cluster.arrivals)
                  : -ENOMEM;
    if (err) {
        roster_finish(&envoy->roster);
        segment_destroy(&envoy->segment);
    }
    return err;
}

/* Takes over the segment, whatever the outcome. */
static int envoy_start(struct segment *segment, const struct origin *origin, struct envoy **out)
{
    struct envoy *envoy = calloc(1, sizeof *envoy);
    if (!envoy) {
        segment_destroy(segment);
        return -ENOMEM;
    }
    int err = envoy_equip(envoy, segment);
    if (err) {
        free(envoy);
        return err;
    }
    envoy->store = &cluster.store;
    envoy->origin = *origin;
    envoy->done = segment->shape.first_generation - 1;
    envoy_note_answer(envoy);
    roster_name(cluster.store.daemon_id, origin->token, envoy->me);
    snprintf(envoy->lobby, sizeof envoy->lobby, "%s:lobby", origin->tag);
    snprintf(envoy->run, sizeof envoy->run, "%s:run", origin->tag);
    TAILQ_INSERT_TAIL(&cluster.envoys, envoy, link);
    uv_timer_start(&cluster.timer, on_tick, 0, TICK_MS);
    *out = envoy;
    return 0;
}

/* Its segment is a blank one in which no rank ever arrives, so all that it can do is break. */
static void on_remnant(const struct origin *origin, const struct segment_shape *shape)
{
    struct segment blank;
    struct envoy *envoy;
    if (segment_create(&blank, shape, 0) || envoy_start(&blank, origin, &envoy))
        return;
    envoy->noted_ns = envoy->dismissed_ns = clock_monotonic_ns();
    envoy->heartbeat.count = UINT32_MAX; /* Beyond any that its own daemon may have sent. */
    SEAT_SET_FOR_EACH (seat, &origin->seated) {
        seat_assign_rank(&envoy->segment, seat, origin->job_rank[seat]);
        if (origin->holder[seat].pid && process_state(origin->holder[seat]) != PROCESS_GONE)
            envoy->origin.alive_ns = envoy->dismissed_ns;
    }
    ruling_make(envoy, MUSTER_E_DIED, ": musterd ended on host %s", cluster.config.host_name);
}

/* It stays the same when the daemon restarts, so that no host ever joins its own past. Containers
 * may share all but the socket's folder. */
static uint64_t daemon_id_of(const char *socket, int notes_folder)
{
    struct stat folder = { 0 };
    char boot_id[NOTE_BOOT_ID_SIZE];
    char text[2 * PATH_MAX];
    fstatat(notes_folder, "..", &folder, 0);
    notes_boot_id(boot_id);
    snprintf(text, sizeof text, "%s %s %ju %ju %s", boot_id, cluster.config.host_name,
             (uintmax_t)folder.st_dev, (uintmax_t)folder.st_ino, socket);
    return hash_bytes(text, strlen(text));
}

void cluster_resume(const char *socket, int notes_folder)
{
    if (cluster_obstacle())
        return;
    cluster.store.daemon_id = daemon_id_of(socket, notes_folder);
    remnants_load(notes_folder, cluster.store.daemon_id, on_remnant);
}

static int origin_make(const struct barrier *barrier, struct process opener, struct origin *out)
{
    const struct barrier_name *id = barrier->id;
    uint64_t now_ns = clock_monotonic_ns();
    *out = (struct origin){
        .uid = id->uid, .timeout_ms = barrier->timeout_ms, .admitted_ns = now_ns, .alive_ns = now_ns
    };
    /* In doubt the opener counts as younger, which keeps it from an older job's party. */
    out->opener_started_ns =
        opener.start_ticks ? (opener.start_ticks + 1) * (NS_PER_S / (uint64_t)sysconf(_SC_CLK_TCK))
                           : clock_read_ns(CLOCK_BOOTTIME);
    /* The braces put all keys of a barrier in one hash slot. */
    snprintf(out->tag, sizeof out->tag, "muster:2:{%u:%016" PRIx64 "%016" PRIx64 "}", id->uid,
             hash_bytes(id->job, strlen(id->job)) ^ barrier->family.id[0],
             hash_bytes(id->name, strlen(id->name)));
    int err = uv_random(NULL, NULL, &out->token, sizeof out->token, 0, NULL);
    out->token = (uint64_t)id->node << 48 | out->token >> 16; /* See node_of() in common.lua. */
    return err;
}

int cluster_admit(struct barrier *barrier, struct process opener)
{
    unsigned count = 0;
    for (struct envoy *other = TAILQ_FIRST(&cluster.envoys); other; other = TAILQ_NEXT(other, link))
        count += other->origin.uid == barrier->id->uid;
    if (count >= CLUSTER_BARRIERS_PER_USER)
        return -EDQUOT;
    struct origin origin;
    struct segment segment;
    int err = origin_make(barrier, opener, &origin);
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
    return envoy_start(&segment, &origin, &barrier->envoy);
}

void cluster_seat(struct barrier *barrier, uint32_t seat, uint32_t job_rank)
{
    struct envoy *envoy = barrier->envoy;
    if (!envoy)
        return;
    seat_set_add(&envoy->origin.seated, seat);
    envoy->origin.job_rank[seat] = job_rank;
    envoy->origin.holder[seat] = barrier->seat[seat].holder;
    seat_assign_rank(&envoy->segment, seat, job_rank);
    remnant_write(envoy);
}

void cluster_unseat(struct barrier *barrier, uint32_t seat)
{
    struct envoy *envoy = barrier->envoy;
    if (!envoy)
        return;
    seat_set_remove(&envoy->origin.seated, seat);
    remnant_write(envoy);
}

bool cluster_survey(const struct barrier *barrier)
{
    return barrier->envoy && heartbeat_survey(barrier->envoy);
}

Muster__Arrival *cluster_last_seen(const struct barrier *barrier, uint32_t job_rank)
{
    const Muster__RankView *rank =
        barrier->envoy ? roster_rank(&barrier->envoy->roster, job_rank) : NULL;
    return rank ? rank->last_seen : NULL;
}

struct bearings cluster_bearings(const struct barrier *barrier)
{
    const struct envoy *envoy = barrier->envoy;
    if (!envoy || !envoy->views[0])
        return (struct bearings){ 0 };
    return (struct bearings){ .party = hash_bytes(envoy->views, strlen(envoy->views)) | 1,
                              .offset_ns = envoy->clock_offset_ns,
                              .error_ns = envoy->clock_error_ns,
                              .measured_ns = envoy->clock_error_ns ? envoy->answered_ns : 0 };
}

const struct departure *cluster_first_loss(const struct barrier *barrier)
{
    return barrier->envoy && barrier->envoy->first_far_loss.seen_ns
               ? &barrier->envoy->first_far_loss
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
                  code == MUSTER_E_UNSUPPORTED ? store->trouble : "");
}

const char *cluster_host_name(void)
{
    return cluster.config.host_name;
}

bool cluster_has_envoys(void)
{
    return !TAILQ_EMPTY(&cluster.envoys);
}

void cluster_dismiss(struct barrier *barrier)
{
    if (!barrier->envoy)
        return;
    barrier->envoy->dismissed_ns = clock_monotonic_ns();
    respondent_linger();
}
