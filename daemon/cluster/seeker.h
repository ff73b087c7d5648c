/* Serves the tickets with which this host's ranks wait for marks of other hosts. It sends each
 * query to the hosts that it is about, and again in every period, until it has the answer. */
#ifndef DAEMON_CLUSTER_SEEKER_H
#define DAEMON_CLUSTER_SEEKER_H

#include "daemon/cluster/envoy.h"

void mark_answer_receive(struct proxy *proxy, const char *letter);
void mark_searches_poll(struct proxy *proxy);
void seeker_finish(struct proxy *proxy);

#endif
