/* Looks at every barrier ten times a second, and sleeps while none has a member. */
#ifndef DAEMON_WATCH_H
#define DAEMON_WATCH_H

#include "daemon/registry.h"

struct watch {
    struct registry *registry;
    uv_timer_t timer;
    struct cursor cursor;
};

void watch_init(struct watch *watch, uv_loop_t *loop, struct registry *registry);

/* Call it when a barrier may have got a member. */
void watch_wake(struct watch *watch);

/* One look, now. `newest` is as for registry_review(). False: the barrier has been freed. */
bool barrier_sample(struct watch *watch, struct barrier *barrier, const struct process *newest);

#endif
