/* Reads the settings again on SIGHUP, and keeps the HTTP exporter in step with them. */
#ifndef DAEMON_RELOAD_H
#define DAEMON_RELOAD_H

#include "daemon/exporter.h"
#include "daemon/settings.h"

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
