/* The settings in force: the defaults, then the config file, then the command line. SIGHUP reads
 * them again. */
#include <errno.h>
#include <inttypes.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/ipc/incident.h"
#include "common/util/clock.h"
#include "daemon/core/core.h"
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

/* The file that goes with the system's socket or the user's own, if it exists. Else NULL. */
static const char *usual_file(const char *socket, bool is_own, char path[PATH_MAX])
{
    const char *folder = getenv("XDG_CONFIG_HOME");
    const char *home = getenv("HOME");
    if (strcmp(socket, SOCKET_SYSTEM_PATH) == 0)
        snprintf(path, PATH_MAX, SETTINGS_SYSTEM_FILE);
    else if (is_own && folder && folder[0] == '/')
        snprintf(path, PATH_MAX, "%s/muster/musterd.yaml", folder);
    else if (is_own && home && home[0] == '/')
        snprintf(path, PATH_MAX, "%s/.config/muster/musterd.yaml", home);
    else
        return NULL;
    /* The system's folder may be closed by mistake, and then its limits must not just lapse. */
    return access(path, F_OK) == 0 || (errno == EACCES && !is_own) ? path : NULL;
}

bool settings_read(struct config *config, const struct settings_given *given)
{
    char own[SOCKET_PATH_SIZE];
    socket_user_path(own);
    const char *socket = given->socket ? given->socket : getenv("MUSTER_SOCKET");
    if (!given->socket && (!socket || !socket[0]))
        socket = geteuid() == 0 && !given->is_on_demand ? SOCKET_SYSTEM_PATH : own;

    char usual[PATH_MAX];
    const char *file = given->config
                           ? given->config
                           : usual_file(socket, given->is_on_demand || !strcmp(socket, own), usual);
    char error[CONFIG_ERROR_SIZE];
    config_init(config);
    if (file && !config_load(config, file, error)) {
        log_error("%s", error);
        return false;
    }
    if ((given->socket || !config->socket[0]) &&
        !path_set(config->socket, sizeof config->socket, socket, "socket path"))
        return false;
    if (!config->state_dir[0] && strcmp(config->socket, SOCKET_SYSTEM_PATH) == 0)
        snprintf(config->state_dir, sizeof config->state_dir, INCIDENT_SYSTEM_STATE);
    if (!config->state_dir[0] && (given->is_on_demand || !strcmp(config->socket, own)) &&
        !incident_user_state(config->state_dir))
        config->state_dir[0] = '\0';
    return !given->state_dir ||
           path_set(config->state_dir, sizeof config->state_dir, given->state_dir, "state folder");
}

/* The old one goes first, since the new one may need its port. */
static bool exporter_replace(struct reload *reload, const struct config_metrics *wanted)
{
    exporter_stop(reload->exporter);
    reload->exporter =
        wanted->port ? exporter_start(reload->signal.loop, reload->registry, wanted) : NULL;
    return reload->exporter || !wanted->port;
}

static bool exporter_follow(struct reload *reload, const struct config_metrics *wanted)
{
    const struct config_metrics *old = &reload->config->metrics;
    if (reload->exporter && wanted->port == old->port && !strcmp(wanted->address, old->address))
        return true;
    if (exporter_replace(reload, wanted))
        return true;
    exporter_replace(reload, old);
    return false;
}

static bool change_refuse(const char *key)
{
    log_error("%s: cannot change while musterd runs; restart it, or change the key back", key);
    return false;
}

static bool path_stays(const char *key, const char *old, const char *wanted)
{
    return strcmp(old, wanted) == 0 || change_refuse(key);
}

static bool store_stays(const struct config_store *old, const struct config_store *wanted)
{
    return path_stays("store.address", old->address, wanted->address) &&
           path_stays("store.user", old->user, wanted->user) &&
           path_stays("store.password_file", old->password_file, wanted->password_file) &&
           path_stays("store.tls_ca_file", old->tls_ca_file, wanted->tls_ca_file) &&
           path_stays("store.tls_cert_file", old->tls_cert_file, wanted->tls_cert_file) &&
           path_stays("store.tls_key_file", old->tls_key_file, wanted->tls_key_file) &&
           path_stays("store.tls_server_name", old->tls_server_name, wanted->tls_server_name) &&
           path_stays("store.host_name", old->host_name, wanted->host_name) &&
           (old->lost_after_ms == wanted->lost_after_ms || change_refuse("store.lost_after")) &&
           (old->max_clock_skew_ms == wanted->max_clock_skew_ms ||
            change_refuse("store.max_clock_skew"));
}

static bool settings_replace(struct reload *reload)
{
    struct config wanted;
    if (!settings_read(&wanted, reload->given) ||
        !path_stays("socket", reload->config->socket, wanted.socket) ||
        !path_stays("state_dir", reload->config->state_dir, wanted.state_dir) ||
        !store_stays(&reload->config->store, &wanted.store) ||
        !exporter_follow(reload, &wanted.metrics))
        return false;
    *reload->config = wanted;
    return true;
}

static void on_hang_up(uv_signal_t *signal, int number)
{
    (void)number;
    char state[64];
    snprintf(state, sizeof state, "RELOADING=1\nMONOTONIC_USEC=%" PRIu64,
             clock_monotonic_ns() / NS_PER_US);
    systemd_notify(state);
    counters.reload_has_failed = !settings_replace(signal->data);
    if (counters.reload_has_failed) {
        log_error("the reload failed, so the old settings stay");
        systemd_notify("READY=1\nSTATUS=The last reload failed, so the old settings stay");
    } else {
        log_info("reloaded the settings");
        systemd_notify("READY=1\nSTATUS=");
    }
}

int reload_start(struct reload *reload, uv_loop_t *loop, struct config *config,
                 const struct settings_given *given, const struct registry *registry)
{
    *reload = (struct reload){ .config = config, .given = given, .registry = registry };
    int err = uv_signal_init(loop, &reload->signal);
    if (err)
        return err;
    reload->signal.data = reload;
    exporter_replace(reload, &config->metrics);
    return uv_signal_start(&reload->signal, on_hang_up, SIGHUP);
}
