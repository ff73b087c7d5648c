/* For a build without TLS. */
#include "daemon/cluster/tls.h"
#include "daemon/log.h"

struct tls *tls_create(const struct config_store *config, const char *host)
{
    (void)config, (void)host;
    log_error("store.address asks for TLS, but musterd was built without TLS, against hiredis "
              "%d.%d; build it with -Dtls=enabled, which needs hiredis 1.0 or later and OpenSSL 3, "
              "or give the address of a TLS tunnel on this host",
              HIREDIS_MAJOR, HIREDIS_MINOR);
    return NULL;
}

int tls_handshake(struct tls *tls, redisContext *context)
{
    (void)tls, (void)context;
    return -1;
}
