/* The host's totals in Prometheus's text format. Anyone may read them, so they hold no user's name
 * or text, and the set of series is fixed. */
#ifndef DAEMON_METRICS_H
#define DAEMON_METRICS_H

#include "daemon/registry.h"

/* As of each barrier's last look. The caller frees the text. NULL: out of memory. */
char *metrics_text(const struct registry *registry);

#endif
