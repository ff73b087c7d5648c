/* The daemon's outer layer. */
#ifndef DAEMON_SERVER_H
#define DAEMON_SERVER_H

#include <stdbool.h>
#include <sys/stat.h>
#include <uv.h>

#include "common/ipc/socket.h"
#include "config/config.h"
#include "daemon/core/accounts.h"
#include "daemon/core/core.h"

/* The settings in force: the defaults, the config file, and on top of both the command line. */

#define SETTINGS_SYSTEM_FILE "/etc/muster/musterd.yaml"

/* NULL: not given. */
struct settings_given {
    const char *config;
    const char *socket;
    const char *state_dir;
    bool is_on_demand; /* Then any socket counts as the user's own. */
};

/* After a failure, which is logged, *config is of no use. */
bool settings_read(struct config *config, const struct settings_given *given);

/* What the daemon and a service manager tell each other. Without one, or in a build without
 * libsystemd, nothing is passed and nothing is told. */

/* Takes the listening socket that was passed, with its path, or sets *socket to -1. False: what
 * was passed is of no use, and that is logged. */
bool systemd_socket(int *socket, char path[SOCKET_PATH_SIZE]);

/* Lines such as "READY=1". */
void systemd_notify(const char *state);

/* Feeds the watchdog, if there is one, for as long as the loop turns. */
void systemd_watchdog_start(uv_timer_t *timer, uv_loop_t *loop);

/* How a daemon that a job starts for itself gets out of that job's way. */

#define ON_DEMAND_IDLE_MS 600000

/* Forks, and returns in the child. The parent exits with 0 once the child has detached, and else
 * with the child's status. Until then, the child's errors go to the caller's stderr. */
void on_demand_fork(void);

/* Moves the log into the state folder, and lets the parent go. */
void on_demand_detach(const struct config *config);

/* Ends a daemon that was started on demand, once nobody has needed it for a while. */

struct idle {
    uv_timer_t timer;
    const struct registry *registry;
    uint64_t limit_ms;
    uint64_t busy_ms; /* The loop's time when it was last seen in use. */
    uint64_t last_incarnation;
};

/* Stops the loop after limit_ms without a barrier or a client. With 0 it never does. */
void idle_start(struct idle *idle, uv_loop_t *loop, const struct registry *registry,
                uint64_t limit_ms);

/* Whether it has a barrier or a client. */
bool idle_is_in_use(const struct registry *registry);

/* The daemon's place in the file system: the socket, and beside it the folder for notes, whose lock
 * keeps a second daemon out. Failures are logged. */

#define STATE_FOLDER_SUFFIX ".notes"

struct endpoint {
    char path[SOCKET_PATH_SIZE];
    char state_path[SOCKET_PATH_SIZE + sizeof STATE_FOLDER_SUFFIX];
    int state_folder; /* It keeps its number when the folder is made anew. */
    int socket;
    struct stat socket_file;
    bool is_passed; /* The socket is the service manager's, and outlives the daemon. */
};

enum endpoint_claim {
    ENDPOINT_CLAIMED,
    ENDPOINT_TAKEN, /* By another daemon. This is not logged. */
    ENDPOINT_FAILED
};

/* Makes the folders and takes the lock. passed_socket already listens at path, or is -1. On success
 * the caller ends with endpoint_release(). */
enum endpoint_claim endpoint_claim(struct endpoint *endpoint, const char *path, int passed_socket);

/* Replaces a stale socket. From here on, clients can connect. */
bool endpoint_listen(struct endpoint *endpoint);

/* Whether the files at the paths are still this daemon's. Cleaners and logouts delete them. */
bool endpoint_has_socket(const struct endpoint *endpoint);
bool endpoint_has_folder(const struct endpoint *endpoint);

/* Takes the place again without waiting. endpoint_listen() then makes a new socket. */
enum endpoint_claim endpoint_reclaim(struct endpoint *endpoint);

/* Removes its own socket, and its own folder unless that holds notes for the next daemon. */
void endpoint_release(struct endpoint *endpoint);

/* Accepts connections, and listens anew when the socket's file has been deleted. */

struct listener {
    uv_poll_t poll;
    uv_timer_t pause;
    int socket;
    struct watch *watch;

    struct endpoint *endpoint;
    bool is_on_demand;
    uv_fs_event_t file_events;
    uv_timer_t repair;
    bool has_waited; /* For whoever deleted the folder to start another daemon there. */
};

/* The endpoint listens. Returns 0 or libuv's error. */
int listener_start(struct listener *listener, uv_loop_t *loop, struct endpoint *endpoint,
                   struct watch *watch, bool is_on_demand);

/* One client's socket: requests in, replies out. It never blocks, and reads no request while a
 * reply waits, so a client that does not read holds up only itself. */

struct connection;

struct connection_handlers {
    /* The request's descriptor, if any, is in connection->reader. */
    void (*request)(struct connection *connection, const Muster__Request *request);
    /* Asks for the next reply, after one with `more` or after a pause. */
    void (*resume)(struct connection *connection);
    /* The connection is over. It may be freed once release() is called, a little later. */
    void (*closed)(struct connection *connection);
    void (*release)(struct connection *connection);
};

struct connection {
    uv_poll_t poll; /* With recvmsg(), since libuv's pipes pass no descriptors but sockets. */
    int socket;
    int events;
    struct account *account;
    const struct connection_handlers *handlers;
    struct frame_reader reader;
    struct usage buffered; /* What is charged for the reader and the output. */
    uint8_t *output;
    size_t output_size;
    size_t output_sent;
    bool owes_more;
    bool is_paused;
    bool has_passed_fd;
    bool has_failed;
};

/* Takes over the socket, unless it returns false. Charges the account whatever the limits. */
bool connection_start(struct connection *connection, uv_loop_t *loop, int socket,
                      struct account *account, const struct connection_handlers *handlers);

/* Only from request() and resume(), once. A copy of pass_fd goes along, unless that is -1. */
void connection_reply(struct connection *connection, Muster__Reply *reply, int pass_fd);
void connection_reply_outcome(struct connection *connection, const struct outcome *outcome);

/* From request(), in place of a reply. After connection_go_on(), resume() is asked for that. */
void connection_pause(struct connection *connection);
void connection_resume(struct connection *connection);

/* Tells a client that is not served why. The caller then hangs up. */
void connection_reject(int socket, const struct outcome *outcome);

/* The end of a connection whose client has not read a descriptor that was sent to it.
 *
 * Linux lets an unprivileged user have only so many descriptors under way, and counts that one
 * against the daemon until the client reads it or closes. If the client's account were free of it
 * before then, one user could use up the allowance, and nobody would get a segment. */

bool linger_has_unread_replies(int socket);

/* As account_hang_up(), but the user is charged `cost` for as long as replies are unread. */
void linger_start(uv_loop_t *loop, struct account *account, int socket, struct usage cost);

/* Answers a Status one barrier at a time, as fast as the client reads. */

/* All zeros is one that has ended. */
struct listing {
    struct connection *connection;
    struct watch *watch;
    struct cursor cursor;
    struct process newest; /* As for registry_review(), from when it started. */
    bool is_of_all_users;
    uint32_t history;
    uint64_t last_ended; /* The number of the last one dealt with. */
    char job[LIMIT_NAME + 1];
};

/* Sends the first reply. The status's job must be within LIMIT_NAME. */
void listing_start(struct listing *listing, struct connection *connection, struct watch *watch,
                   const Muster__Status *status, bool is_of_all_users);

/* Sends the next. The last has no barrier. */
void listing_resume(struct listing *listing);

/* For a connection that closes, perhaps half way. */
void listing_stop(struct listing *listing);

/* Serves one client's requests, as the user that its socket's credentials name. */

/* Takes over a socket that was just accepted. The session frees itself when that closes. */
void session_start(struct watch *watch, int socket);

/* Call it once, before any session. */
void session_setup(void);

/* The host's totals in Prometheus's text format. Anyone may read them, so they hold no user's name
 * or text, and the set of series is fixed. */

/* As of each barrier's last look. The caller frees the text. NULL: out of memory. */
char *metrics_text(const struct registry *registry);

/* Serves the metrics over HTTP, on the daemon's loop. */

struct exporter;

/* The config's port is not 0. After a failure, which is logged, it returns NULL. */
struct exporter *exporter_start(uv_loop_t *loop, const struct registry *registry,
                                const struct config_metrics *config);

/* Frees the port at once, and the exporter a little later. NULL is fine. */
void exporter_stop(struct exporter *exporter);

/* Reads the settings again on SIGHUP, and keeps the HTTP exporter in step with them. */

struct reload {
    uv_signal_t signal;
    struct config *config; /* Changed in place. The other parts read it each time they need it. */
    const struct settings_given *given;
    const struct registry *registry;
    struct exporter *exporter;
};

/* Returns 0 or -errno. A port that cannot be had is only logged: barriers matter more. */
int reload_start(struct reload *reload, uv_loop_t *loop, struct config *config,
                 const struct settings_given *given, const struct registry *registry);

#endif
