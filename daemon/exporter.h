/* Serves the metrics over HTTP, on the daemon's loop. */
#ifndef DAEMON_EXPORTER_H
#define DAEMON_EXPORTER_H

#include "daemon/registry.h"

struct exporter;

/* The config's port is not 0. After a failure, which is logged, it returns NULL. */
struct exporter *exporter_start(uv_loop_t *loop, const struct registry *registry,
                                const struct config_metrics *config);

/* Frees the port at once, and the exporter a little later. NULL is fine. */
void exporter_stop(struct exporter *exporter);

#endif
