/* One hiredis connection on the loop. The adapter that comes with hiredis 0.14 ignores a socket's
 * errors, so it never notices a refused connection. */
#ifndef DAEMON_CLUSTER_LINE_H
#define DAEMON_CLUSTER_LINE_H

#include <hiredis/async.h>
#include <stdbool.h>
#include <uv.h>

struct tls;

/* Takes over the context, and keeps it in *owner until hiredis frees it: then *owner is NULL.
 * With tls, commands are held back until the server has shown who it is. */
bool adapter_attach(uv_loop_t *loop, redisAsyncContext *context, struct tls *tls,
                    redisAsyncContext **owner);

#endif
