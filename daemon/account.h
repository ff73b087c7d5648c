/* What each user makes the daemon hold, and the limits on that. */
#ifndef DAEMON_ACCOUNT_H
#define DAEMON_ACCOUNT_H

#include <sys/queue.h>

#include "config/config.h"
#include "daemon/disposal.h"
#include "daemon/outcome.h"

struct usage {
    uint64_t connections;
    uint64_t barriers;
    uint64_t bytes;
    uint64_t descriptors;
};

struct accounts {
    const struct config *config;
    LIST_HEAD(, account) all;
    uint64_t descriptors;
    uv_async_t closed;
};

/* Lives for as long as it holds anything. */
struct account {
    LIST_ENTRY(account) link;
    struct accounts *accounts;
    uid_t uid;
    struct usage held;
    /* Apart, so that a stray that never closes does not make refused connections pile up. */
    struct closer received, sockets;
    uint64_t received_open;
};

int accounts_init(struct accounts *accounts, uv_loop_t *loop, const struct config *config);

/* How many descriptors all users together may make the daemon hold. */
uint64_t accounts_descriptor_budget(void);

/* Whether refused connections that are still to be closed have eaten into the reserve. */
bool accounts_are_over_budget(const struct accounts *accounts);

/* Finds or makes the account, and charges it whatever the limits. NULL: out of memory. */
struct account *account_open(struct accounts *accounts, uid_t uid, struct usage first);

/* Whether the limits leave room for more. If not, outcome says which does not. */
bool account_has_room(const struct account *account, struct usage more, struct outcome *outcome);

void account_charge(struct account *account, struct usage more);

/* Frees the account if that was all it held. */
void account_refund(struct account *account, struct usage less);

/* Takes over a descriptor that the user sent, and charges for it until it is closed. */
void account_discard(struct account *account, int fd);

/* The same for the daemon's end of a connection, where descriptors may lie unread. */
void account_hang_up(struct account *account, int socket);

/* Whether so many of the user's descriptors are still to be closed that no more may come in. */
bool account_has_close_backlog(const struct account *account);

#endif
