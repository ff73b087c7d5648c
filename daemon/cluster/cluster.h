/* Barriers that span hosts. Each gets an envoy, which sits in the segment's last seat, stands for
 * the other hosts, and meets their envoys in the store. */
#ifndef DAEMON_CLUSTER_CLUSTER_H
#define DAEMON_CLUSTER_CLUSTER_H

#include <uv.h>

#include "config/config.h"
#include "daemon/barrier.h"

/* Connects only once a barrier needs it. False, with the cause logged: the settings cannot work. */
bool cluster_start(uv_loop_t *loop, const struct config_store *config);

/* Why no barrier can span hosts here, or NULL. */
const char *cluster_obstacle(void);

/* Gives a new barrier its envoy, before any rank has the segment. Returns 0 or -errno. */
int cluster_admit(struct barrier *barrier, struct process opener);

void cluster_seat(struct barrier *barrier, uint32_t seat, uint32_t job_rank);

/* The barrier is about to be freed. Its envoy stays until the other hosts have what they need. */
void cluster_dismiss(struct barrier *barrier);

#endif
