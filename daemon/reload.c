#include "daemon/reload.h"

#include <inttypes.h>
#include <signal.h>
#include <string.h>

#include "common/util/clock.h"
#include "daemon/log.h"
#include "daemon/manager.h"
#include "daemon/tally.h"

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
