#include "daemon/cluster/cluster.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "daemon/cluster/envoy.h"
#include "daemon/cluster/ruling.h"
#include "daemon/log.h"
#include "proto/abroad.h"
#include "proto/clock.h"
#include "proto/hash.h"

#define TICK_MS 20
#define ENVOYS_PER_USER 256 /* Each has a thread. */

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
        if (!older->views[0] && strcmp(older->tag, envoy->tag) == 0)
            return false;
    return true;
}

static void envoy_tend(struct envoy *envoy)
{
    envoy_submit(envoy);
    if (envoy->views[0])
        envoy_beat(envoy);
    else if (is_next_to_join(envoy))
        envoy_join(envoy);
}

static void envoy_free(struct envoy *envoy)
{
    TAILQ_REMOVE(&cluster.envoys, envoy, link);
    lookout_stop(&envoy->lookout);
    roster_finish(&envoy->roster);
    segment_destroy(&envoy->segment);
    free(envoy);
}

static void on_tick(uv_timer_t *timer)
{
    store_tend(&cluster.store);
    for (struct envoy *next = TAILQ_FIRST(&cluster.envoys); next;) {
        struct envoy *envoy = next;
        next = TAILQ_NEXT(envoy, link);
        envoy_submit(envoy);
        ruling_on_store(envoy);
        if (envoy_is_finished(envoy))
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
    for (struct envoy *envoy = TAILQ_FIRST(&cluster.envoys); envoy; envoy = TAILQ_NEXT(envoy, link))
        envoy_submit(envoy);
}

static void on_ready(void)
{
    for (struct envoy *envoy = TAILQ_FIRST(&cluster.envoys); envoy;
         envoy = TAILQ_NEXT(envoy, link)) {
        envoy->is_poked = true;
        envoy_tend(envoy);
    }
}

static void on_news(const char *news)
{
    for (struct envoy *envoy = TAILQ_FIRST(&cluster.envoys); envoy; envoy = TAILQ_NEXT(envoy, link))
        if (strncmp(news, envoy->me, strlen(envoy->me)) == 0)
            envoy_hear(envoy, news + strlen(envoy->me));
}

bool cluster_start(uv_loop_t *loop, const struct config_store *config)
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
    int err = uv_random(NULL, NULL, &store->daemon_id, sizeof store->daemon_id, 0, NULL);
    err = err ? err : uv_async_init(loop, &cluster.arrivals, on_arrivals);
    if (err)
        log_line("cannot prepare for the store: %s", uv_strerror(err));
    return !err && store_init(store);
}

const char *cluster_obstacle(void)
{
    return cluster.config.address[0] ? NULL : "musterd's config has no store.address";
}

static void envoy_name(struct envoy *envoy, const struct barrier_name *id)
{
    /* The braces put all keys of a barrier in one hash slot. */
    snprintf(envoy->tag, sizeof envoy->tag, "muster:1:{%u:%016" PRIx64 "%016" PRIx64 "}", id->uid,
             hash_bytes(id->job, strlen(id->job)), hash_bytes(id->name, strlen(id->name)));
    snprintf(envoy->lobby, sizeof envoy->lobby, "%s:lobby", envoy->tag);
    snprintf(envoy->run, sizeof envoy->run, "%s:run", envoy->tag);
    snprintf(envoy->me, sizeof envoy->me, "%016" PRIx64 ".%016" PRIx64, cluster.store.daemon_id,
             envoy->token);
}

static int envoy_equip(struct envoy *envoy, const struct barrier *barrier)
{
    int err = uv_random(NULL, NULL, &envoy->token, sizeof envoy->token, 0, NULL);
    if (err)
        return err;
    int fd = fcntl(barrier->segment.fd, F_DUPFD_CLOEXEC, 0);
    if (fd < 0)
        return -errno;
    err = segment_adopt(&envoy->segment, fd, &barrier->shape);
    if (err) {
        close(fd);
        return err;
    }
    const struct segment *s = &envoy->segment;
    s->seat[abroad_envoy(&s->shape)].profile.connected = 1;
    memcpy(s->abroad->host, cluster.config.host_name, sizeof s->abroad->host);
    err = lookout_start(&envoy->lookout, s, &cluster.arrivals);
    if (err)
        segment_destroy(&envoy->segment);
    return err;
}

int cluster_admit(struct barrier *barrier, struct process opener)
{
    unsigned count = 0;
    for (struct envoy *other = TAILQ_FIRST(&cluster.envoys); other; other = TAILQ_NEXT(other, link))
        count += other->uid == barrier->id->uid;
    if (count >= ENVOYS_PER_USER)
        return -EDQUOT;
    struct envoy *envoy = calloc(1, sizeof *envoy);
    int err = envoy ? envoy_equip(envoy, barrier) : -ENOMEM;
    if (err) {
        free(envoy);
        return err;
    }
    envoy_name(envoy, barrier->id);
    envoy->store = &cluster.store;
    envoy->uid = barrier->id->uid;
    envoy->timeout_ms = barrier->timeout_ms;
    envoy->done = barrier->shape.first_generation - 1;
    envoy->answered_ns = envoy->alive_ns = clock_monotonic_ns();
    /* In doubt the opener counts as younger, which keeps it from an older job's party. */
    envoy->opener_started_ns =
        opener.start_ticks ? (opener.start_ticks + 1) * (NS_PER_S / (uint64_t)sysconf(_SC_CLK_TCK))
                           : clock_read_ns(CLOCK_BOOTTIME);
    barrier->envoy = envoy;
    TAILQ_INSERT_TAIL(&cluster.envoys, envoy, link);
    uv_timer_start(&cluster.timer, on_tick, 0, TICK_MS);
    return 0;
}

void cluster_seat(struct barrier *barrier, uint32_t seat, uint32_t job_rank)
{
    struct envoy *envoy = barrier->envoy;
    if (!envoy)
        return;
    rank_set_add(&envoy->seated, seat);
    envoy->job_rank[seat] = job_rank;
    envoy->holder[seat] = barrier->seat[seat].holder;
    abroad_seat_write(&envoy->segment, seat, job_rank);
}

void cluster_dismiss(struct barrier *barrier)
{
    if (barrier->envoy)
        barrier->envoy->dismissed_ns = clock_monotonic_ns();
}
