/* The settings in force: the defaults, then the config file, then the command line. SIGHUP reads
 * them again. */
#include <errno.h>
#include <inttypes.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/ipc/incident.h"
#include "common/util/clock.h"
#include "daemon/core/log.h"
#include "daemon/server.h"

static bool path_set(char *field, size_t size, const char *path, const char *what)
{
    if (path[0] && (size_t)snprintf(field, size, "%s", path) < size)
        return true;
    log_error("the %s \"%.200s\" has %zu bytes; choose one of 1 to %zu", what, path, strlen(path),
              size - 1);
    return false;
}

/* The default config file for this socket: the system's for the system's socket, or else the user's
 * if is_own. NULL if there is none. */
static const char *usual_file(const char *socket, bool is_own, char path[PATH_MAX])
{
    if (strcmp(socket, SOCKET_SYSTEM_PATH) == 0)
        snprintf(path, PATH_MAX, SETTINGS_SYSTEM_FILE);
    else if (!is_own || !user_settings_path(path))
        return NULL;
    /* If the system's config folder is unreadable, the path is returned all the same, so that
     * loading it fails. Otherwise the administrator's limits would silently not apply. */
    return access(path, F_OK) == 0 || (errno == EACCES && !is_own) ? path : NULL;
}

/* $MUSTER_STORE goes before the file, and a private store comes last. */
static bool store_choose(struct config_store *store, const struct options *options)
{
    const char *address = options->is_on_demand ? getenv("MUSTER_STORE") : NULL;
    const char *password_file = getenv("MUSTER_STORE_PASSWORD_FILE");
    bool is_named = address && address[0];
    bool is_private = !is_named && !store->address[0] && options->private_store;
    /* The file's credentials must not go to another store than the file's. */
    if (is_private || (is_named && store->address[0] && strcmp(address, store->address) != 0))
        store->user[0] = store->password_file[0] = store->tls_ca_file[0] = store->tls_cert_file[0] =
            store->tls_key_file[0] = store->tls_server_name[0] = '\0';
    if (is_private) {
        store->private_names = options->private_store;
        store->first_host = options->first_host;
    }
    if (!is_named)
        return true;
    if (strlen(address) >= sizeof store->address) {
        log_error("MUSTER_STORE is too long for an address; give HOST:PORT");
        return false;
    }
    snprintf(store->address, sizeof store->address, "%s", address);
    const char *user = getenv("MUSTER_STORE_USER");
    if (user && user[0])
        snprintf(store->user, sizeof store->user, "%s", user);
    if (!password_file || !password_file[0])
        return true;
    /* Not realpath(), since a secret is often a link that is renewed. The daemon leaves its folder.
     */
    char here[PATH_MAX] = "", whole[2 * PATH_MAX];
    bool is_relative = password_file[0] != '/' && getcwd(here, sizeof here);
    snprintf(whole, sizeof whole, "%s%s%s", here, is_relative ? "/" : "", password_file);
    return path_set(store->password_file, sizeof store->password_file, whole, "password file");
}

bool settings_read(struct config *config, const struct options *options)
{
    char own[SOCKET_PATH_SIZE];
    (options->is_on_demand ? socket_on_demand_path : socket_user_path)(own);
    const char *socket = options->socket ? options->socket : getenv("MUSTER_SOCKET");
    if (!options->socket && (!socket || !socket[0]))
        socket = geteuid() == 0 && !options->is_on_demand ? SOCKET_SYSTEM_PATH : own;

    char usual[PATH_MAX];
    const char *file =
        options->config ? options->config
                        : usual_file(socket, options->is_on_demand || !strcmp(socket, own), usual);
    char error[CONFIG_ERROR_SIZE];
    config_init(config);
    if (file && !config_load(config, file, error)) {
        log_error("%s", error);
        return false;
    }
    if (!store_choose(&config->store, options))
        return false;
    if ((options->socket || !config->socket[0]) &&
        !path_set(config->socket, sizeof config->socket, socket, "socket path"))
        return false;
    if (!config->state_dir[0] && strcmp(config->socket, SOCKET_SYSTEM_PATH) == 0)
        snprintf(config->state_dir, sizeof config->state_dir, INCIDENT_SYSTEM_STATE);
    if (!config->state_dir[0] && (options->is_on_demand || !strcmp(config->socket, own)) &&
        !incident_user_state(config->state_dir))
        config->state_dir[0] = '\0';
    return !options->state_dir || path_set(config->state_dir, sizeof config->state_dir,
                                           options->state_dir, "state folder");
}

/* The old exporter stops first, since the new one may need its port. */
static bool exporter_replace(struct server *server, const struct config_metrics *wanted)
{
    exporter_stop(server->exporter);
    server->exporter = wanted->port ? exporter_start(server, wanted) : NULL;
    return server->exporter || !wanted->port;
}

static bool exporter_follow(struct server *server, const struct config_metrics *wanted)
{
    const struct config_metrics *old = &server->config.metrics;
    if (server->exporter && wanted->port == old->port && !strcmp(wanted->address, old->address))
        return true;
    if (exporter_replace(server, wanted))
        return true;
    exporter_replace(server, old);
    return false;
}

static bool change_refuse(const char *key)
{
    log_error("%s: cannot change while musterd runs; restart it, or change the key back", key);
    return false;
}

static bool key_stays(const char *key, const char *old, const char *wanted)
{
    return strcmp(old, wanted) == 0 || change_refuse(key);
}

static bool store_stays(const struct config_store *old, const struct config_store *wanted)
{
    return key_stays("store.address", old->address, wanted->address) &&
           key_stays("store.user", old->user, wanted->user) &&
           key_stays("store.password_file", old->password_file, wanted->password_file) &&
           key_stays("store.tls_ca_file", old->tls_ca_file, wanted->tls_ca_file) &&
           key_stays("store.tls_cert_file", old->tls_cert_file, wanted->tls_cert_file) &&
           key_stays("store.tls_key_file", old->tls_key_file, wanted->tls_key_file) &&
           key_stays("store.tls_server_name", old->tls_server_name, wanted->tls_server_name) &&
           key_stays("store.host_name", old->host_name, wanted->host_name) &&
           (old->lost_after_ms == wanted->lost_after_ms || change_refuse("store.lost_after")) &&
           (old->max_clock_skew_ms == wanted->max_clock_skew_ms ||
            change_refuse("store.max_clock_skew"));
}

static bool settings_replace(struct server *server)
{
    struct config wanted;
    if (!settings_read(&wanted, &server->options) ||
        !key_stays("socket", server->config.socket, wanted.socket) ||
        !key_stays("state_dir", server->config.state_dir, wanted.state_dir) ||
        !store_stays(&server->config.store, &wanted.store) ||
        !exporter_follow(server, &wanted.metrics))
        return false;
    server->config = wanted;
    return true;
}

static void on_hang_up(uv_signal_t *signal, int number)
{
    (void)number;
    struct server *server = signal->data;
    char state[64];
    snprintf(state, sizeof state, "RELOADING=1\nMONOTONIC_USEC=%" PRIu64,
             clock_monotonic_ns() / NS_PER_US);
    systemd_notify(state);
    server->reload_has_failed = !settings_replace(server);
    if (server->reload_has_failed) {
        log_error("the reload failed, so the old settings stay");
        systemd_notify("READY=1\nSTATUS=The last reload failed, so the old settings stay");
    } else {
        log_info("reloaded the settings");
        systemd_notify("READY=1\nSTATUS=");
    }
}

int reload_start(struct server *server)
{
    int err = uv_signal_init(&server->loop, &server->hang_up);
    if (err)
        return err;
    server->hang_up.data = server;
    exporter_replace(server, &server->config.metrics);
    return uv_signal_start(&server->hang_up, on_hang_up, SIGHUP);
}
