/* An incarnation that the store has not heard of yet is noted on disk. If the daemon ends before it
 * can tell, the next one does, or hosts that wait for that incarnation would meet the one after. */
#ifndef DAEMON_CLUSTER_REMNANT_H
#define DAEMON_CLUSTER_REMNANT_H

#include "daemon/cluster/envoy.h"

/* Writes the envoy's note, unless the envoy was heard. A failure stops nothing. */
void remnant_write(struct proxy *proxy);

/* Call it before the envoy can submit: a remnant knows of no generation but the first. */
void remnant_remove(struct proxy *proxy);

typedef void remnant_found_fn(const struct identity *identity, const struct segment_shape *shape);

/* Calls found() for each sound note of this daemon id, oldest first, and removes the others. */
void remnants_load(int folder, uint64_t daemon_id, remnant_found_fn *found);

#endif
