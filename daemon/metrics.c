/* The host's totals in Prometheus's text format, and the HTTP server for them. Anyone may read
 * them, so they hold no user's name or text, and the set of series is fixed. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/param.h>

#include "common/util/clock.h"
#include "daemon/core/jobs.h"
#include "daemon/core/log.h"
#include "daemon/server.h"

struct barrier_totals {
    uint64_t idle, waiting, late, broken, recovering, deserted;
    uint64_t ranks, skewed_ranks;
    uint64_t longest_wait_ns;
};

struct labelled {
    const char *label; /* NULL ends a list. */
    uint64_t value;
};

static void head_write(FILE *out, const char *name, const char *type, const char *help)
{
    fprintf(out, "# HELP muster_%s %s\n# TYPE muster_%s %s\n", name, help, name, type);
}

static void count_write(FILE *out, const char *name, const char *type, const char *help,
                        uint64_t value)
{
    head_write(out, name, type, help);
    fprintf(out, "muster_%s %" PRIu64 "\n", name, value);
}

static void seconds_write(FILE *out, const char *name, const char *type, const char *help,
                          uint64_t ns)
{
    head_write(out, name, type, help);
    fprintf(out, "muster_%s %" PRIu64 ".%09" PRIu64 "\n", name, ns / NS_PER_S, ns % NS_PER_S);
}

static void family_write(FILE *out, const char *name, const char *type, const char *help,
                         const char *key, const struct labelled *series)
{
    head_write(out, name, type, help);
    for (; series->label; series++)
        fprintf(out, "muster_%s{%s=\"%s\"} %" PRIu64 "\n", name, key, series->label, series->value);
}

static void barrier_count(const struct barrier *barrier, uint64_t now_ns,
                          struct barrier_totals *totals)
{
    for (seat_id seat = 0; seat < barrier->shape.seats; seat++) {
        bool is_member = barrier->seat[seat].claim == CLAIM_MEMBER;
        totals->ranks += is_member;
        totals->skewed_ranks += is_member && barrier->seat[seat].clock_skew_ns;
    }
    if (barrier->watched) /* job_count() counts its job. */
        return;
    if (barrier_is_recovering(barrier)) {
        totals->recovering++;
    } else if (barrier->linger_until_ns) {
        totals->deserted++;
    } else if (barrier->verdict_seen_ns) {
        totals->broken++;
    } else if (barrier->marking.late_since_ns) {
        totals->late++;
        totals->longest_wait_ns =
            MAX(totals->longest_wait_ns, now_ns - barrier->marking.late_since_ns);
    } else {
        bool is_waiting = false;
        bool is_late = false;
        for (uint32_t index = 0; index < barrier->shape.channels; index++) {
            const struct channel *channel = &barrier->channel[index];
            is_waiting |= channel->generation != 0;
            is_late |= channel->is_late;
            if (channel->generation)
                totals->longest_wait_ns = MAX(totals->longest_wait_ns, now_ns - channel->since_ns);
        }
        totals->late += is_late;
        totals->waiting += is_waiting && !is_late;
        totals->idle += !is_waiting;
    }
}

/* A watched job counts as one barrier. */
static void job_count(const struct job *job, uint64_t now_ns, struct barrier_totals *totals)
{
    uint64_t since_ns =
        !job->waiting_since_ns && job->is_found_late ? job->moved_ns : job->waiting_since_ns;
    if (job->is_late || job->is_found_late)
        totals->late++;
    else if (since_ns)
        totals->waiting++;
    else
        totals->idle++;
    if (since_ns)
        totals->longest_wait_ns = MAX(totals->longest_wait_ns, now_ns - since_ns);
}

static void barriers_write(FILE *out, const struct core *core)
{
    struct barrier_totals totals = { 0 };
    uint64_t now_ns = clock_monotonic_ns();
    for (const struct barrier *barrier = TAILQ_FIRST(&core->barriers); barrier;
         barrier = TAILQ_NEXT(barrier, in_registry))
        barrier_count(barrier, now_ns, &totals);
    for (const struct job *job = TAILQ_FIRST(&core->jobs); job; job = TAILQ_NEXT(job, link))
        job_count(job, now_ns, &totals);
    family_write(out, "barriers", "gauge", "Barriers that are open.", "state",
                 (struct labelled[]){ { "idle", totals.idle },
                                      { "waiting", totals.waiting },
                                      { "late", totals.late },
                                      { "broken", totals.broken },
                                      { "recovering", totals.recovering },
                                      { "deserted", totals.deserted },
                                      { 0 } });
    count_write(out, "ranks", "gauge", "Live ranks, summed over the open barriers.", totals.ranks);
    count_write(out, "skewed_ranks", "gauge", "Ranks whose clock is off.", totals.skewed_ranks);
    seconds_write(out, "longest_wait_seconds", "gauge", "The oldest wait that is still going on.",
                  totals.longest_wait_ns);
}

static void events_write(FILE *out, const struct counters *counters)
{
    count_write(out, "barriers_opened_total", "counter", "Barriers that were started.",
                counters->barriers_opened);
    family_write(out, "barriers_broken_total", "counter", "Barriers that broke.", "cause",
                 (struct labelled[]){ { "timeout", counters->verdicts[MUSTER_E_TIMEOUT] },
                                      { "died", counters->verdicts[MUSTER_E_DIED] },
                                      { "left", counters->verdicts[MUSTER_E_LEFT] },
                                      { "aborted", counters->verdicts[MUSTER_E_ABORTED] },
                                      { "mismatch", counters->verdicts[MUSTER_E_MISMATCH] },
                                      { "gpu", counters->verdicts[MUSTER_E_GPU] },
                                      { "invalid", counters->verdicts[MUSTER_E_INVALID] },
                                      { 0 } });
    count_write(out, "late_waits_total", "counter", "Waits that were longer than warn_after.",
                counters->late_waits);
    family_write(out, "requests_refused_total", "counter", "Requests that were refused.", "cause",
                 (struct labelled[]){ { "limit", counters->refusals[MUSTER_E_LIMIT] },
                                      { "denied", counters->refusals[MUSTER_E_DENIED] },
                                      { "taken", counters->refusals[MUSTER_E_TAKEN] },
                                      { "mismatch", counters->refusals[MUSTER_E_MISMATCH] },
                                      { "invalid", counters->refusals[MUSTER_E_INVALID] },
                                      { "unsupported", counters->refusals[MUSTER_E_UNSUPPORTED] },
                                      { 0 } });
}

static void generations_write(FILE *out, const struct counters *counters)
{
    count_write(out, "generations_total", "counter", "Generations at which all members arrived.",
                counters->generations);
    head_write(out, "arrival_spread_seconds", "histogram",
               "From the first arrival of a generation to the last. Of fast barriers, a sample.");
    uint64_t count = 0;
    for (size_t bucket = 0; bucket <= SPREAD_BOUNDS; bucket++) {
        char bound[16] = "+Inf";
        if (bucket < SPREAD_BOUNDS)
            snprintf(bound, sizeof bound, "%g", (double)spread_bound_ns[bucket] / NS_PER_S);
        count += counters->spreads[bucket];
        fprintf(out, "muster_arrival_spread_seconds_bucket{le=\"%s\"} %" PRIu64 "\n", bound, count);
    }
    fprintf(out, "muster_arrival_spread_seconds_sum %.9f\n", counters->spread_sum_s);
    fprintf(out, "muster_arrival_spread_seconds_count %" PRIu64 "\n", count);
}

static void daemon_write(FILE *out, const struct server *server)
{
    const struct accounts *accounts = &server->core.accounts;
    struct usage held = { 0 };
    for (const struct account *account = LIST_FIRST(&accounts->all); account;
         account = LIST_NEXT(account, link)) {
        held.connections += account->held.connections;
        held.bytes += account->held.bytes;
    }
    family_write(out, "build_info", "gauge", "The daemon's version.", "version",
                 (struct labelled[]){ { MUSTER_VERSION, 1 }, { 0 } });
    seconds_write(out, "start_time_seconds", "gauge", "When the daemon started, in Unix time.",
                  server->started_wall_ns);
    count_write(out, "config_last_reload_successful", "gauge",
                "0 if the last reload failed, so that older settings are in force.",
                !server->reload_has_failed);
    count_write(out, "connections", "gauge", "Clients' connections.", held.connections);
    count_write(out, "memory_bytes", "gauge", "Memory that is charged to users.", held.bytes);
    count_write(out, "descriptors", "gauge", "Descriptors that are held for users.",
                accounts->descriptors);
    count_write(out, "descriptors_limit", "gauge", "The most that can be held for users.",
                accounts_descriptor_budget());
    count_write(out, "log_lines_lost_total", "counter", "Lines that the log had no room for.",
                log_lines_lost());
}

static void store_write(FILE *out, const struct core *core)
{
    if (!core->hooks)
        return;
    struct store_health health = core->hooks->health(core->cluster);
    count_write(out, "store_up", "gauge", "0 if the store failed its last test or call.",
                health.is_up);
    count_write(out, "store_failures_total", "counter", "Times that the store began to fail.",
                health.failures);
    count_write(out, "store_authenticated", "gauge",
                "1 if the daemon gives the store a password or a certificate.",
                health.is_authenticated);
}

char *metrics_text(const struct server *server)
{
    char *text = NULL;
    size_t size = 0;
    FILE *out = open_memstream(&text, &size);
    if (!out)
        return NULL;
    barriers_write(out, &server->core);
    events_write(out, &server->core.counters);
    generations_write(out, &server->core.counters);
    daemon_write(out, server);
    store_write(out, &server->core);
    bool is_whole = !ferror(out);
    if (fclose(out) == 0 && is_whole)
        return text;
    free(text);
    return NULL;
}

#if HAVE_HTTP

#include <dlfcn.h>
#include <errno.h>
#include <microhttpd.h>
#include <string.h>
#include <unistd.h>

#define LIBRARY "libmicrohttpd.so.12"
#define CONNECTIONS_MAX 16 /* No account pays for these: they use reserved descriptors. */
#define IDLE_S 5

/* The functions used from libmicrohttpd. It depends on a TLS library, so only a daemon that serves
 * HTTP loads it. */
#define FUNCTIONS(EACH)                                                                            \
    EACH(start_daemon)                                                                             \
    EACH(stop_daemon)                                                                              \
    EACH(get_daemon_info)                                                                          \
    EACH(run)                                                                                      \
    EACH(get_timeout)                                                                              \
    EACH(create_response_from_buffer)                                                              \
    EACH(add_response_header)                                                                      \
    EACH(queue_response)                                                                           \
    EACH(destroy_response)
#define DECLARE(name) __typeof__(MHD_##name) *(name);
#define LOAD(name) &&(mhd.name = dlsym(library, "MHD_" #name))

static struct {
    FUNCTIONS(DECLARE)
} mhd;

struct exporter {
    const struct server *server;
    struct MHD_Daemon *http;
    uv_poll_t poll;
    uv_timer_t timer;
};

static bool library_load(void)
{
    void *library = dlopen(LIBRARY, RTLD_NOW);
    if (library FUNCTIONS(LOAD))
        return true;
    log_error("cannot serve metrics: %s; install " LIBRARY, dlerror());
    return false;
}

static enum MHD_Result respond(struct MHD_Connection *connection, unsigned status, const char *text)
{
    struct MHD_Response *response =
        mhd.create_response_from_buffer(strlen(text), (void *)text, MHD_RESPMEM_MUST_COPY);
    if (!response)
        return MHD_NO;
    mhd.add_response_header(response, "Content-Type", "text/plain; version=0.0.4; charset=utf-8");
    mhd.add_response_header(response, "Allow", "GET, HEAD");
    enum MHD_Result result = mhd.queue_response(connection, status, response);
    mhd.destroy_response(response);
    return result;
}

/* Answers as soon as the headers are in. The library then reads no body, and hangs up. */
static enum MHD_Result on_request(void *context, struct MHD_Connection *connection,
                                  const char *path, const char *method, const char *version,
                                  const char *body,
                                  size_t *body_size, // NOLINT(readability-non-const-parameter)
                                  void **state)
{
    (void)version, (void)body, (void)body_size, (void)state;
    const struct exporter *exporter = context;
    if (strcmp(method, "GET") != 0 && strcmp(method, "HEAD") != 0)
        return respond(connection, MHD_HTTP_METHOD_NOT_ALLOWED, "Use GET.\n");
    if (strcmp(path, "/metrics") != 0)
        return respond(connection, MHD_HTTP_NOT_FOUND, "The metrics are at /metrics.\n");
    char *text = metrics_text(exporter->server);
    enum MHD_Result result = text ? respond(connection, MHD_HTTP_OK, text) : MHD_NO;
    free(text);
    return result;
}

static unsigned connections_count(const struct exporter *exporter)
{
    return mhd.get_daemon_info(exporter->http, MHD_DAEMON_INFO_CURRENT_CONNECTIONS)
        ->num_connections;
}

static void on_due(uv_timer_t *timer)
{
    struct exporter *exporter = timer->data;
    /* At CONNECTIONS_MAX the library stops listening, and listens again only in a run that begins
     * below that limit. So each run that closed a connection is followed by another. */
    unsigned before;
    do {
        before = connections_count(exporter);
        mhd.run(exporter->http);
    } while (connections_count(exporter) < before);
    MHD_UNSIGNED_LONG_LONG due_ms;
    if (mhd.get_timeout(exporter->http, &due_ms) == MHD_YES)
        /* At least 1 ms: a timer that keeps restarting with 0 would keep libuv from polling. */
        uv_timer_start(timer, on_due, due_ms ? due_ms : 1, 0);
    else
        uv_timer_stop(timer);
}

static void on_ready(uv_poll_t *poll, int status, int events)
{
    (void)status, (void)events;
    struct exporter *exporter = poll->data;
    on_due(&exporter->timer);
}

/* Returns the socket, or -errno. */
static int port_listen(const struct config_metrics *config)
{
    struct sockaddr_storage address;
    int port = (int)config->port;
    int err = strchr(config->address, ':')
                  ? uv_ip6_addr(config->address, port, (struct sockaddr_in6 *)&address)
                  : uv_ip4_addr(config->address, port, (struct sockaddr_in *)&address);
    if (err)
        return err;
    int fd = socket(address.ss_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    if (fd < 0)
        return -errno;
    if (setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &(int){ 1 }, sizeof(int)) == 0 &&
        bind(fd, (struct sockaddr *)&address, sizeof address) == 0 && listen(fd, SOMAXCONN) == 0)
        return fd;
    err = -errno;
    close(fd);
    return err;
}

/* Returns 0 or -errno. */
static int http_start(struct exporter *exporter, uv_loop_t *loop,
                      const struct config_metrics *config)
{
    int fd = port_listen(config);
    if (fd < 0)
        return fd;
    exporter->http =
        mhd.start_daemon(MHD_USE_EPOLL, 0, NULL, NULL, on_request, exporter,
                         MHD_OPTION_LISTEN_SOCKET, fd, MHD_OPTION_CONNECTION_LIMIT, CONNECTIONS_MAX,
                         MHD_OPTION_CONNECTION_TIMEOUT, IDLE_S, MHD_OPTION_END);
    if (!exporter->http) /* The library has closed the socket. */
        return -ENOMEM;
    int events = mhd.get_daemon_info(exporter->http, MHD_DAEMON_INFO_EPOLL_FD)->epoll_fd;
    int err = uv_poll_init(loop, &exporter->poll, events);
    if (err)
        mhd.stop_daemon(exporter->http);
    return err;
}

struct exporter *exporter_start(struct server *server, const struct config_metrics *config)
{
    if (!library_load())
        return NULL;
    struct exporter *exporter = calloc(1, sizeof *exporter);
    int err = exporter ? http_start(exporter, &server->loop, config) : -ENOMEM;
    if (err) {
        log_error("cannot serve metrics on %s port %d: %s; change metrics.address or metrics.port, "
                  "and reload",
                  config->address, (int)config->port, strerror(-err));
        free(exporter);
        return NULL;
    }
    exporter->server = server;
    uv_timer_init(&server->loop, &exporter->timer);
    exporter->poll.data = exporter->timer.data = exporter;
    uv_poll_start(&exporter->poll, UV_READABLE, on_ready);
    log_info("serves metrics on %s port %d", config->address, (int)config->port);
    return exporter;
}

static void on_timer_closed(uv_handle_t *timer)
{
    free(timer->data);
}

static void on_poll_closed(uv_handle_t *poll)
{
    struct exporter *exporter = poll->data;
    uv_close((uv_handle_t *)&exporter->timer, on_timer_closed);
}

void exporter_stop(struct exporter *exporter)
{
    if (!exporter)
        return;
    uv_timer_stop(&exporter->timer);
    uv_close((uv_handle_t *)&exporter->poll, on_poll_closed);
    mhd.stop_daemon(exporter->http);
}

#else

struct exporter *exporter_start(struct server *server, const struct config_metrics *config)
{
    (void)server, (void)config;
    log_error("metrics.port: this musterd was built without HTTP; build it with -Dhttp=enabled, or "
              "use 'muster metrics'");
    return NULL;
}

void exporter_stop(struct exporter *exporter)
{
    (void)exporter;
}

#endif
