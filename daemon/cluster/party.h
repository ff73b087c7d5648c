/* Which incarnations on the other hosts an envoy's own belongs with. */
#ifndef DAEMON_CLUSTER_PARTY_H
#define DAEMON_CLUSTER_PARTY_H

#include "daemon/cluster/envoy.h"

/* Asks the store for the party, unless that is under way. */
void group_join(struct proxy *proxy);

/* Lets the envoy submit if its roster has become complete, or breaks the barrier if it cannot. */
void group_review(struct proxy *proxy);

/* Whether that host's ranks may have started after all of this one's had gone. The store checks
 * that too, but a request that was held up can mislead it. Here a delay errs on the safe side. */
bool group_is_younger_job(struct proxy *proxy, const struct host *host);

/* Whether the envoy has been dismissed, and the other hosts need nothing more from it. */
bool group_can_leave(struct proxy *proxy);

#endif
