/* The thread that holds the envoy's seat and watches this host's arrivals. When it ends, or the
 * daemon does, the ranks see that seat as dead. */
#ifndef DAEMON_CLUSTER_PROXY_THREAD_H
#define DAEMON_CLUSTER_PROXY_THREAD_H

#include <linux/futex.h>
#include <semaphore.h>
#include <uv.h>

#include "daemon/cluster/share.h"

struct proxy_thread {
    const struct segment *segment;
    uv_async_t *signal;
    pthread_t handle;
    struct robust_list_head robust_head;
    struct robust_list robust_entry;
    sem_t is_seated;
    bool must_stop; /* Atomic. */

    pthread_mutex_t lock;    /* For the rest. */
    uint64_t generation;     /* The newest at which all of this host's members have arrived, */
    struct partial partial;  /* what they brought, */
    struct seat_set members; /* and who of them goes on. */
};

/* Sends `signal` whenever this host completes a generation, or a rank draws a ticket. Returns 0 or
 * -errno. */
int proxy_thread_start(struct proxy_thread *thread, const struct segment *segment,
                       uv_async_t *signal);
void proxy_thread_stop(struct proxy_thread *thread);

/* False unless this host has completed that generation. */
bool proxy_thread_partial(struct proxy_thread *thread, uint64_t generation, struct partial *out);

#endif
