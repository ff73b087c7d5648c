/* Takes the place of exporter.c in a build without libmicrohttpd. */
#include "daemon/exporter.h"
#include "daemon/log.h"

struct exporter *exporter_start(uv_loop_t *loop, const struct registry *registry,
                                const struct config_metrics *config)
{
    (void)loop, (void)registry, (void)config;
    log_error("metrics.port: this musterd was built without HTTP; build it with -Dhttp=enabled, or "
              "use 'muster metrics'");
    return NULL;
}

void exporter_stop(struct exporter *exporter)
{
    (void)exporter;
}
