/* The daemon as a whole, and its outer layer: settings, the socket, requests and metrics. */
#ifndef DAEMON_SERVER_H
#define DAEMON_SERVER_H

#include <sys/stat.h>

#include "daemon/core/core.h"

/* The command line. NULL: not given. */
struct options {
    const char *config;
    const char *socket;
    const char *state_dir;
    /* With --on-demand, the user's own config and state_dir are the defaults on any socket but the
     * system's. */
    bool is_on_demand;
    bool is_for_job; /* Exit with the last `muster exec`. */
    const char *private_store, *first_host;
    bool only_checks;
    uint64_t idle_ms; /* 0: never exit for being idle. */
};

#define STATE_FOLDER_SUFFIX ".notes"

/* The daemon's paths: the socket, and the folder of state files, whose lock keeps a second daemon
 * out. */
struct endpoint {
    char path[SOCKET_PATH_SIZE];
    char state_path[SOCKET_PATH_SIZE + sizeof STATE_FOLDER_SUFFIX];
    /* If the folder is made anew, this descriptor keeps its number, so the core's copy stays
     * valid. */
    int state_folder;
    int socket;
    struct stat socket_file;
    bool is_passed; /* systemd passed the socket, which outlives the daemon. */
};

struct listener {
    uv_poll_t poll;
    /* The socket that is polled. It differs from endpoint.socket while that is being replaced. */
    int socket;
    uv_timer_t pause;          /* Resumes accepting after descriptors ran out. */
    uv_fs_event_t file_events; /* Tells when the socket's file is deleted. */
    uv_timer_t repair;
    /* The state folder was deleted, and the repair has been put off once, so that whoever deleted
     * the folder can start another daemon there. */
    bool has_waited;
};

struct idle {
    uv_timer_t timer;
    uint64_t busy_ms; /* The loop's time when the daemon was last seen in use. */
    uint64_t last_incarnation;
};

struct server {
    struct options options;
    char passed_path[SOCKET_PATH_SIZE]; /* The path of systemd's socket, if it passed one. */
    struct config config;
    uv_loop_t loop;
    struct core core;
    struct endpoint endpoint;
    struct listener listener;
    struct idle idle;
    struct exporter *exporter; /* NULL unless metrics are served over HTTP. */
    uv_signal_t terminate, interrupt, hang_up;
    uv_timer_t watchdog;
    int64_t unmapped_uid, unmapped_gid; /* See unmapped_id() in requests.c. */
    uint64_t started_wall_ns;
    bool reload_has_failed;
};

/* service.c. Without systemd, or in a build without libsystemd, systemd_*() do nothing. */

/* Takes the listening socket that systemd passed, with its path, or sets *socket to -1. False, with
 * the cause logged: systemd passed something other than one listening Unix socket with a path. */
bool systemd_socket(int *socket, char path[SOCKET_PATH_SIZE]);

/* Sends lines such as "READY=1". */
void systemd_notify(const char *state);

/* Feeds the watchdog, if there is one, for as long as the loop runs. */
void systemd_watchdog_start(uv_timer_t *timer, uv_loop_t *loop);

/* Forks, and returns in the child, whose errors still go to the caller's stderr. The parent exits
 * with 0 once the child has detached, and else with the child's status. Returns the pipe for
 * on_demand_detach(). */
int on_demand_fork(void);

/* Moves the log into state_dir, lets the parent exit, and closes the pipe. */
void on_demand_detach(const struct config *config, int to_parent);

/* Stops the loop once options.idle_ms has passed without a barrier or a client. */
void idle_start(struct server *server);

/* Whether the daemon has a barrier, a proxy or a client. For a job's own daemon, only clients and
 * other hosts' needs count. */
bool server_is_in_use(const struct server *server);

/* metrics.c */

/* The metrics in Prometheus's text format, as of each barrier's last sample. The caller frees the
 * text. NULL: out of memory. */
char *metrics_text(const struct server *server);

/* Serves the metrics over HTTP. The config's port must not be 0. Returns NULL on failure, with the
 * cause logged. */
struct exporter *exporter_start(struct server *server, const struct config_metrics *config);

/* Frees the port at once, and the exporter's memory a little later. Accepts NULL. */
void exporter_stop(struct exporter *exporter);

/* settings.c */

/* Fills *config from the defaults, the config file and the options. Returns false on failure, with
 * the cause logged. Then *config must not be used. */
bool settings_read(struct config *config, const struct options *options);

/* Starts the metrics' exporter, and reloads the settings on each SIGHUP from now on. Returns 0 or
 * libuv's error. If the exporter cannot start, that is only logged, since barriers matter more. */
int reload_start(struct server *server);

/* connection.c */

struct connection;

struct connection_handlers {
    /* The request's descriptor, if any, is in connection->reader. */
    void (*request)(struct connection *connection, const Muster__Request *request);
    /* Must send the next reply. Called after a reply that had `more` set, or after a pause. */
    void (*resume)(struct connection *connection);
    /* The connection has ended. Its memory must stay until release() is called, a little later. */
    void (*closed)(struct connection *connection);
    void (*release)(struct connection *connection);
};

struct connection {
    uv_poll_t poll; /* Not a uv_pipe_t, since that can pass only sockets as descriptors. */
    int socket;
    int events;
    struct core *core;
    struct account *account;
    const struct connection_handlers *handlers;
    struct frame_reader reader;
    struct usage buffered; /* What the account is charged for `reader` and `output`. */
    uint8_t *output;
    size_t output_size;
    size_t output_sent;
    bool owes_more;
    bool is_paused;
    bool has_passed_fd;
    bool has_failed;
};

/* Takes over the socket, unless it returns false. Charges the account without checking its
 * limits. */
bool connection_start(struct connection *connection, struct core *core, int socket,
                      struct account *account, const struct connection_handlers *handlers);

/* Call one of these two once from each request() or resume(), and from nowhere else. A copy of
 * pass_fd goes along with the reply, unless pass_fd is -1. */
void connection_reply(struct connection *connection, Muster__Reply *reply, int pass_fd);
void connection_reply_outcome(struct connection *connection, const struct outcome *outcome);

/* request() may call connection_pause() instead of replying. After connection_resume(), resume() is
 * called to send the reply. */
void connection_pause(struct connection *connection);
void connection_resume(struct connection *connection);

/* Tells a client why it is not served. The caller then hangs up. */
void connection_reject(struct core *core, int socket, const struct outcome *outcome);

/* requests.c */

/* Call it once, before any session. */
void sessions_init(struct server *server);

/* Takes over a socket that was just accepted. The session frees itself when the socket closes. */
void session_start(struct server *server, int socket);

/* listener.c. Failures are logged. */

enum endpoint_claim {
    ENDPOINT_CLAIMED,
    ENDPOINT_TAKEN, /* Another daemon has the socket's path. This is not logged. */
    ENDPOINT_FAILED
};

/* Makes the socket's folder and the state folder, and locks the state folder. passed_socket is
 * systemd's socket, which already listens at path, or -1. On success the caller must call
 * endpoint_release() at the end. */
enum endpoint_claim endpoint_claim(struct endpoint *endpoint, const char *path, int passed_socket);

/* Makes the socket, in place of any stale one. From here on, clients can connect. */
bool endpoint_listen(struct endpoint *endpoint);

/* Removes the socket, and the state folder unless it holds files for the next daemon. */
void endpoint_release(struct endpoint *endpoint);

/* Accepts connections, once the endpoint listens. Returns 0 or libuv's error. */
int listener_start(struct server *server);

#endif
