/* Where the store is, and how the daemon gets in. */
#ifndef DAEMON_CLUSTER_ROUTE_H
#define DAEMON_CLUSTER_ROUTE_H

#include "config/config.h"

#define PASSWORD_SIZE 1024

struct store_address {
    char host[CONFIG_TEXT_SIZE];
    const char *port; /* Points into the config. NULL for a Unix socket. */
    struct tls *tls;  /* NULL without TLS. It lasts as long as the daemon. */
};

/* False, with the cause logged: the settings cannot work. */
bool address_init(struct store_address *address, const struct config_store *config);

/* Call it at every connection, so that a new password needs no restart. False sets errno. */
bool password_read(const char *path, char password[PASSWORD_SIZE]);

#endif
