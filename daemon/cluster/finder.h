/* Answers other hosts' queries about the marks of this host's ranks. Each query is answered at
 * once. If the mark is still to come, it is answered again when that has changed. */
#ifndef DAEMON_CLUSTER_FINDER_H
#define DAEMON_CLUSTER_FINDER_H

#include "daemon/cluster/envoy.h"

void mark_request_receive(struct proxy *proxy, const char *letter);
void mark_subscriptions_poll(struct proxy *proxy);
void finder_finish(struct proxy *proxy);

#endif
