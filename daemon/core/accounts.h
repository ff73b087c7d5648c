/* What each user makes the daemon hold, the limits on that, and how a request is refused. */
#ifndef DAEMON_CORE_ACCOUNTS_H
#define DAEMON_CORE_ACCOUNTS_H

#include <stdbool.h>
#include <sys/queue.h>
#include <uv.h>

#include "common/ipc/socket.h"
#include "config/config.h"

/* How a request ended, in the words that its reply will carry. */

struct outcome {
    muster_code code;
    char message[SOCKET_ERROR_SIZE];
};

/* Sets the code and the escaped message. Returns false, for the caller to pass on. */
__attribute__((format(printf, 3, 4))) bool refuse(struct outcome *outcome, muster_code code,
                                                  const char *format, ...);

bool refuse_for_memory(struct outcome *outcome);

/* Closes descriptors that came from clients, off the loop. Such a close can block for as long as
 * the client likes: think of a lingering socket, or a file on its own FUSE mount. */

struct closer_batch;

/* A queue with at most one thread, which lives only while there is work. Starts zeroed. */
struct closer {
    struct closer_batch *waiting;
    struct closer_batch *closing;
};

/* Call it once, before any disposal. */
void closer_setup(void);

/* Takes over fd, and later signals `done`. False: it had to be closed on the spot. */
bool closer_add(struct closer *closer, int fd, uv_async_t *done);

/* Call it when `done` was signalled. Returns how many were closed since the last call. */
size_t closer_collect(struct closer *closer, uv_async_t *done);

/* What each user makes the daemon hold, and the limits on that. */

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
