/* One hiredis connection on the loop. The adapter that comes with hiredis 0.14 ignores a socket's
 * errors, so it never notices a refused connection. */
#ifndef DAEMON_CLUSTER_LINE_H
#define DAEMON_CLUSTER_LINE_H

#include <hiredis/async.h>
#include <stdbool.h>
#include <uv.h>

/* Takes over the context, and keeps it in *owner until hiredis frees it: then *owner is NULL. */
bool line_attach(uv_loop_t *loop, redisAsyncContext *context, redisAsyncContext **owner);

#endif
