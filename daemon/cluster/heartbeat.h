/* An envoy's regular call, in which it writes its own view and reads a bounded number of others. */
#ifndef DAEMON_CLUSTER_HEARTBEAT_H
#define DAEMON_CLUSTER_HEARTBEAT_H

#include "daemon/cluster/envoy.h"

/* Sends one, if one is due. */
void heartbeat_send(struct proxy *proxy);

/* Reads every host's view, unless that has just been done. True while it is worth waiting for. */
bool heartbeat_survey(struct proxy *proxy);

#endif
