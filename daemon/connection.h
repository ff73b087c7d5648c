/* One client's socket: requests in, replies out. It never blocks, and reads no request while a
 * reply waits, so a client that does not read holds up only itself. */
#ifndef DAEMON_CONNECTION_H
#define DAEMON_CONNECTION_H

#include "common/ipc/socket.h"
#include "daemon/account.h"

struct connection;

struct connection_handlers {
    /* The request's descriptor, if any, is in connection->reader. */
    void (*request)(struct connection *connection, const Muster__Request *request);
    /* Asks for the next reply, after one with `more` or after a pause. */
    void (*resume)(struct connection *connection);
    /* The connection is over. It may be freed once release() is called, a little later. */
    void (*closed)(struct connection *connection);
    void (*release)(struct connection *connection);
};

struct connection {
    uv_poll_t poll; /* With recvmsg(), since libuv's pipes pass no descriptors but sockets. */
    int socket;
    int events;
    struct account *account;
    const struct connection_handlers *handlers;
    struct frame_reader reader;
    struct usage buffered; /* What is charged for the reader and the output. */
    uint8_t *output;
    size_t output_size;
    size_t output_sent;
    bool owes_more;
    bool is_paused;
    bool has_passed_fd;
    bool has_failed;
};

/* Takes over the socket, unless it returns false. Charges the account whatever the limits. */
bool connection_start(struct connection *connection, uv_loop_t *loop, int socket,
                      struct account *account, const struct connection_handlers *handlers);

/* Only from request() and resume(), once. A copy of pass_fd goes along, unless that is -1. */
void connection_reply(struct connection *connection, Muster__Reply *reply, int pass_fd);
void connection_reply_outcome(struct connection *connection, const struct outcome *outcome);

/* From request(), in place of a reply. After connection_go_on(), resume() is asked for that. */
void connection_pause(struct connection *connection);
void connection_resume(struct connection *connection);

/* Tells a client that is not served why. The caller then hangs up. */
void connection_reject(int socket, const struct outcome *outcome);

#endif
