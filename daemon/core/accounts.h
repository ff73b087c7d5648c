/* What each user makes the daemon hold, the limits on that, and how a request is refused. */
#ifndef DAEMON_CORE_ACCOUNTS_H
#define DAEMON_CORE_ACCOUNTS_H

#include <stdbool.h>
#include <sys/queue.h>
#include <uv.h>

#include "common/ipc/socket.h"
#include "config/config.h"

/* How a request ended: the code and the message for its reply. */
struct outcome {
    muster_code code;
    char message[SOCKET_ERROR_SIZE];
};

/* Sets the code and the escaped message. Returns false, for the caller to pass on. */
__attribute__((format(printf, 3, 4))) bool refuse(struct outcome *outcome, muster_code code,
                                                  const char *format, ...);

bool refuse_for_memory(struct outcome *outcome);

/* Closes descriptors that came from a client, on a thread that lives only while there is work. Such
 * a close can block for as long as the client likes, as with a lingering socket or a file on the
 * client's own FUSE mount. */
struct closer {
    struct closer_batch *waiting;
    struct closer_batch *closing;
};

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

/* One user's usage. The account is freed when all of its usage reaches zero. */
struct account {
    LIST_ENTRY(account) link;
    struct accounts *accounts;
    uid_t uid;
    struct usage held;
    /* One closer for the descriptors that the user sent, and one for the user's connections. With a
     * single closer, a close that blocks would make the user's refused connections pile up behind
     * it. */
    struct closer received, sockets;
    uint64_t received_open;
};

int accounts_init(struct accounts *accounts, uv_loop_t *loop, const struct config *config);

/* How many descriptors all users together may make the daemon hold. */
uint64_t accounts_descriptor_budget(void);

/* Whether users hold so many descriptors beyond the budget that the daemon must stop accepting.
 * Refused connections that are still to be closed can cause that. */
bool accounts_are_over_budget(const struct accounts *accounts);

/* Finds or makes the user's account, and charges it `first` without checking the limits. NULL: out
 * of memory. */
struct account *account_open(struct accounts *accounts, uid_t uid, struct usage first);

/* Whether the limits leave room for more. If not, the outcome names the limit. */
bool account_has_room(const struct account *account, struct usage more, struct outcome *outcome);

void account_charge(struct account *account, struct usage more);

/* Also frees the account if it then holds nothing. */
void account_refund(struct account *account, struct usage less);

/* Takes over a descriptor that the user sent, and closes it on another thread. The account is
 * charged for it until then. */
void account_discard(struct account *account, int fd);

/* As account_discard(), for the daemon's end of a connection, which may hold unread descriptors. */
void account_hang_up(struct account *account, int socket);

/* Whether so many of the user's descriptors are still to be closed that no more may come in. */
bool account_has_close_backlog(const struct account *account);

#endif
