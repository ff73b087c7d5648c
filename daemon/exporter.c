#include "daemon/exporter.h"

#include <dlfcn.h>
#include <errno.h>
#include <microhttpd.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "daemon/log.h"
#include "daemon/metrics.h"

#define LIBRARY "libmicrohttpd.so.12"
#define CONNECTIONS_MAX 16 /* They come out of the daemon's own reserve of descriptors. */
#define IDLE_S 5

/* The library brings a TLS stack along, so only a daemon that serves HTTP loads it. */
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
    const struct registry *registry;
    struct MHD_Daemon *server;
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
    char *text = metrics_text(exporter->registry);
    enum MHD_Result result = text ? respond(connection, MHD_HTTP_OK, text) : MHD_NO;
    free(text);
    return result;
}

static unsigned connections_count(const struct exporter *exporter)
{
    return mhd.get_daemon_info(exporter->server, MHD_DAEMON_INFO_CURRENT_CONNECTIONS)
        ->num_connections;
}

static void on_due(uv_timer_t *timer)
{
    struct exporter *exporter = timer->data;
    /* A full server stops listening, and starts again only in a run that begins with room. */
    unsigned before;
    do {
        before = connections_count(exporter);
        mhd.run(exporter->server);
    } while (connections_count(exporter) < before);
    MHD_UNSIGNED_LONG_LONG due_ms;
    if (mhd.get_timeout(exporter->server, &due_ms) == MHD_YES)
        uv_timer_start(timer, on_due, due_ms ? due_ms : 1, 0); /* With 0, libuv polls nothing. */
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
static int server_start(struct exporter *exporter, uv_loop_t *loop,
                        const struct config_metrics *config)
{
    int fd = port_listen(config);
    if (fd < 0)
        return fd;
    exporter->server =
        mhd.start_daemon(MHD_USE_EPOLL, 0, NULL, NULL, on_request, exporter,
                         MHD_OPTION_LISTEN_SOCKET, fd, MHD_OPTION_CONNECTION_LIMIT, CONNECTIONS_MAX,
                         MHD_OPTION_CONNECTION_TIMEOUT, IDLE_S, MHD_OPTION_END);
    if (!exporter->server) /* The library has closed the socket. */
        return -ENOMEM;
    int events = mhd.get_daemon_info(exporter->server, MHD_DAEMON_INFO_EPOLL_FD)->epoll_fd;
    int err = uv_poll_init(loop, &exporter->poll, events);
    if (err)
        mhd.stop_daemon(exporter->server);
    return err;
}

struct exporter *exporter_start(uv_loop_t *loop, const struct registry *registry,
                                const struct config_metrics *config)
{
    if (!library_load())
        return NULL;
    struct exporter *exporter = calloc(1, sizeof *exporter);
    int err = exporter ? server_start(exporter, loop, config) : -ENOMEM;
    if (err) {
        log_error("cannot serve metrics on %s port %d: %s; change metrics.address or metrics.port, "
                  "and reload",
                  config->address, (int)config->port, strerror(-err));
        free(exporter);
        return NULL;
    }
    exporter->registry = registry;
    uv_timer_init(loop, &exporter->timer);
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
    mhd.stop_daemon(exporter->server);
}
