/* TLS under a hiredis connection, by OpenSSL. hiredis_ssl is not used: up to 1.3 it does not check
 * the name in the server's certificate, and not every package of hiredis has it. */
#ifndef DAEMON_CLUSTER_TLS_H
#define DAEMON_CLUSTER_TLS_H

#include <hiredis/hiredis.h>

#include "config/config.h"

struct tls;

/* Keeps both pointers. NULL, with the cause logged: the settings cannot work. */
struct tls *tls_create(const struct config_store *config, const char *host);

/* Takes a connection's handshake a step further, from when its socket is first writable. Gives the
 * libuv event to wait for; or 0, and from then on hiredis reads and writes through TLS; or -1, with
 * the context's error set. Freeing the context frees what this adds to it. */
int tls_handshake(struct tls *tls, redisContext *context);

#endif
