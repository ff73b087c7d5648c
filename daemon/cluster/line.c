#include "daemon/cluster/line.h"

#include <stdlib.h>

#include "daemon/cluster/tls.h"

struct adapter {
    uv_poll_t poll;
    redisAsyncContext **owner; /* NULL once the context is gone. */
    struct tls *handshake;     /* NULL without TLS, and once it is over. */
    int events;                /* Those that hiredis waits for. */
};

static void on_socket_ready(uv_poll_t *poll, int status, int events)
{
    struct adapter *adapter = poll->data;
    if (status < 0 || (events & UV_READABLE))
        redisAsyncHandleRead(*adapter->owner);
    if (adapter->owner && status < 0)
        redisAsyncFree(*adapter->owner);
    else if (adapter->owner && (events & UV_WRITABLE))
        redisAsyncHandleWrite(*adapter->owner);
}

static void on_handshake(uv_poll_t *poll, int status, int events)
{
    (void)events;
    struct adapter *adapter = poll->data;
    redisAsyncContext *context = *adapter->owner;
    int wanted = tls_handshake(adapter->handshake, &context->c);
    if (wanted < 0 || (wanted && status < 0)) {
        context->err = context->c.err;
        context->errstr = context->c.errstr;
        redisAsyncFree(context);
    } else if (wanted) {
        uv_poll_start(poll, wanted, on_handshake);
    } else {
        adapter->handshake = NULL;
        uv_poll_start(poll, adapter->events, on_socket_ready);
    }
}

static void events_change(struct adapter *adapter, int added, int removed)
{
    int events = (adapter->events | added) & ~removed;
    if (events != adapter->events && !adapter->handshake)
        uv_poll_start(&adapter->poll, events, on_socket_ready);
    adapter->events = events;
}

static void read_add(void *adapter)
{
    events_change(adapter, UV_READABLE, 0);
}

static void read_remove(void *adapter)
{
    events_change(adapter, 0, UV_READABLE);
}

static void write_add(void *adapter)
{
    events_change(adapter, UV_WRITABLE, 0);
}

static void write_remove(void *adapter)
{
    events_change(adapter, 0, UV_WRITABLE);
}

static void on_adapter_closed(uv_handle_t *poll)
{
    free(poll->data);
}

static void adapter_end(void *data)
{
    struct adapter *adapter = data;
    if (!adapter->owner)
        return;
    *adapter->owner = NULL;
    adapter->owner = NULL;
    uv_close((uv_handle_t *)&adapter->poll, on_adapter_closed);
}

bool adapter_attach(uv_loop_t *loop, redisAsyncContext *context, struct tls *tls,
                    redisAsyncContext **owner)
{
    struct adapter *adapter = calloc(1, sizeof *adapter);
    if (!adapter || uv_poll_init(loop, &adapter->poll, context->c.fd)) {
        free(adapter);
        redisAsyncFree(context);
        return false;
    }
    adapter->poll.data = adapter;
    adapter->owner = owner;
    *owner = context;
    context->ev.data = adapter;
    context->ev.addRead = read_add;
    context->ev.delRead = read_remove;
    context->ev.addWrite = write_add;
    context->ev.delWrite = write_remove;
    context->ev.cleanup = adapter_end;
    adapter->handshake = tls;
    if (tls)
        uv_poll_start(&adapter->poll, UV_WRITABLE, on_handshake);
    return true;
}
