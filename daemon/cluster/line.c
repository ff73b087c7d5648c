#include "daemon/cluster/line.h"

#include <stdlib.h>

struct line {
    uv_poll_t poll;
    redisAsyncContext **owner; /* NULL once the context is gone. */
    int events;
};

static void on_ready(uv_poll_t *poll, int status, int events)
{
    struct line *line = poll->data;
    if (status < 0 || (events & UV_READABLE))
        redisAsyncHandleRead(*line->owner);
    if (line->owner && status < 0)
        redisAsyncFree(*line->owner);
    else if (line->owner && (events & UV_WRITABLE))
        redisAsyncHandleWrite(*line->owner);
}

static void events_change(struct line *line, int added, int removed)
{
    int events = (line->events | added) & ~removed;
    if (events != line->events)
        uv_poll_start(&line->poll, events, on_ready);
    line->events = events;
}

static void read_add(void *line)
{
    events_change(line, UV_READABLE, 0);
}

static void read_remove(void *line)
{
    events_change(line, 0, UV_READABLE);
}

static void write_add(void *line)
{
    events_change(line, UV_WRITABLE, 0);
}

static void write_remove(void *line)
{
    events_change(line, 0, UV_WRITABLE);
}

static void on_closed(uv_handle_t *poll)
{
    free(poll->data);
}

static void line_end(void *data)
{
    struct line *line = data;
    if (!line->owner)
        return;
    *line->owner = NULL;
    line->owner = NULL;
    uv_close((uv_handle_t *)&line->poll, on_closed);
}

bool line_attach(uv_loop_t *loop, redisAsyncContext *context, redisAsyncContext **owner)
{
    struct line *line = calloc(1, sizeof *line);
    if (!line || uv_poll_init(loop, &line->poll, context->c.fd)) {
        free(line);
        redisAsyncFree(context);
        return false;
    }
    line->poll.data = line;
    line->owner = owner;
    *owner = context;
    context->ev.data = line;
    context->ev.addRead = read_add;
    context->ev.delRead = read_remove;
    context->ev.addWrite = write_add;
    context->ev.delWrite = write_remove;
    context->ev.cleanup = line_end;
    return true;
}
