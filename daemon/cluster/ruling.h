/* Verdicts that come from, or go to, the other hosts. */
#ifndef DAEMON_CLUSTER_RULING_H
#define DAEMON_CLUSTER_RULING_H

#include "daemon/cluster/envoy.h"

#define RULING_PACKED_SIZE (SEGMENT_CAUSE_TEXT_SIZE + LIMIT_REASON + 3 * LIMIT_RANKS + 64)

/* Breaks the barrier at the generation that has no result yet, unless it is broken. */
__attribute__((format(printf, 3, 4))) void ruling_make(const struct envoy *envoy, muster_code code,
                                                       const char *cause, ...);

/* For a result with two labels. */
void ruling_on_mismatch(const struct envoy *envoy, const struct share *result);

/* Breaks the barrier if a rank here waits for one that is gone, or for a host that is silent. Only
 * right after a heartbeat's answer, which has brought any result first. */
void ruling_on_hosts(const struct envoy *envoy);

/* Breaks the barrier if a rank here waits, and the store has been silent for too long. */
void ruling_on_store(const struct envoy *envoy);

/* Packs this host's verdict, and gives the length: 0 if there is none. */
size_t ruling_export(const struct envoy *envoy, uint8_t packed[RULING_PACKED_SIZE]);
void ruling_import(const struct envoy *envoy, const void *packed, size_t length);

#endif
