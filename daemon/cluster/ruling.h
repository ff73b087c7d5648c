/* Verdicts that come from, or go to, the other hosts. */
#ifndef DAEMON_CLUSTER_RULING_H
#define DAEMON_CLUSTER_RULING_H

#include "daemon/cluster/envoy.h"

#define PACKED_VERDICT_SIZE (SEGMENT_CAUSE_TEXT_SIZE + LIMIT_REASON + 3 * LIMIT_RANKS + 64)

/* Breaks the barrier at the generation that has no result yet, unless it is broken. */
__attribute__((format(printf, 3, 4))) void proxy_fail(const struct proxy *proxy, muster_code code,
                                                      const char *cause, ...);

/* For a result with two labels. */
void proxy_fail_on_mismatch(const struct proxy *proxy, const struct partial *result);

/* Breaks the barrier if a rank here waits for one that is gone, or for a host that is silent. Only
 * right after a heartbeat's answer, which has brought any result first. */
void proxy_check_hosts(const struct proxy *proxy);

/* Breaks the barrier if a rank here waits, and the store has been silent for too long. */
void proxy_check_store(const struct proxy *proxy);

/* Packs this host's verdict, and gives the length: 0 if there is none. */
size_t proxy_export_verdict(const struct proxy *proxy, uint8_t packed[PACKED_VERDICT_SIZE]);
void proxy_import_verdict(const struct proxy *proxy, const void *packed, size_t length);

#endif
