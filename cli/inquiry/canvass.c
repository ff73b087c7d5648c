#include "cli/inquiry/canvass.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "cli/print.h"
#include "common/ipc/socket.h"
#include "common/util/clock.h"
#include "proto/limit.h"

#define PIECE_TIMEOUT_NS (3 * NS_PER_S) /* Since the last piece. */
#define SILENT_HOST_TIMEOUT_NS (100 * NS_PER_MS)
#define QUERY_TIMEOUT_NS (30 * NS_PER_S)
#define POLL_EVERY_NS NS_PER_MS

/* A part that is on its way. */
struct partial {
    uint64_t sender;
    uint8_t *bytes;
    size_t size;
};

struct query {
    int fd;
    struct parts *parts;
    struct partial *partials;
    size_t count;
    size_t bytes;
    struct string error;
};

/* NULL, with the error noted, unless all went well. */
static Muster__Reply *query_call(struct query *query, Muster__Request *request)
{
    uint64_t deadline_ns = clock_monotonic_ns() + PIECE_TIMEOUT_NS;
    Muster__Reply *reply;
    socket_send(query->fd, request, -1, deadline_ns); /* A refusal can be read all the same. */
    int err = socket_receive(query->fd, &reply, NULL, deadline_ns);
    if (err < 0) {
        query->error = string_format("musterd did not answer: %s", strerror(-err));
        return NULL;
    }
    if (reply->code == MUSTER_OK)
        return reply;
    query->error = string_format("%s", reply->message);
    muster__reply__free_unpacked(reply, NULL);
    return NULL;
}

/* NULL: there are more senders than ranks. */
static struct partial *partial_of(struct query *query, uint64_t sender)
{
    for (size_t i = 0; i < query->count; i++)
        if (query->partials[i].sender == sender)
            return &query->partials[i];
    if (query->count == query->parts->barrier->n_seats)
        return NULL;
    query->partials =
        allocated(reallocarray(query->partials, query->count + 1, sizeof *query->partials));
    query->partials[query->count] = (struct partial){ .sender = sender };
    return &query->partials[query->count++];
}

/* After a gap, the sender's other pieces are passed over. */
static void piece_add(struct query *query, const Muster__Piece *piece)
{
    size_t length = piece->data.len;
    query->bytes += length;
    struct partial *partial = partial_of(query, piece->sender);
    if (!partial || !length || piece->offset != partial->size || piece->size > LIMIT_REPLY_BYTES ||
        partial->size + length > piece->size)
        return;
    partial->bytes = allocated(realloc(partial->bytes, partial->size + length));
    memcpy(partial->bytes + partial->size, piece->data.data, length);
    partial->size += length;
    if (partial->size < piece->size)
        return;
    parts_add_packed(query->parts, partial->bytes, partial->size);
    free(partial->bytes);
    *partial = query->partials[--query->count];
}

/* How long the missing parts are worth waiting for. */
static uint64_t parts_timeout_ns(const struct parts *parts, const json_t *silent)
{
    uint64_t timeout_ns = 0;
    for (size_t rank = 0; rank < parts->barrier->n_seats; rank++) {
        if (!parts_lack(parts, rank))
            continue;
        if (!json_object_get(silent, parts->barrier->seats[rank]->host))
            return PIECE_TIMEOUT_NS;
        timeout_ns = SILENT_HOST_TIMEOUT_NS;
    }
    return timeout_ns;
}

static void pieces_collect(struct query *query, const json_t *silent)
{
    Muster__Collect collect = MUSTER__COLLECT__INIT;
    Muster__Request request = MUSTER__REQUEST__INIT;
    request.body_case = MUSTER__REQUEST__BODY_COLLECT;
    request.collect = &collect;
    uint64_t start_ns = clock_monotonic_ns();
    uint64_t until_ns = start_ns + parts_timeout_ns(query->parts, silent);
    for (uint64_t now_ns = start_ns; now_ns < until_ns && now_ns - start_ns < QUERY_TIMEOUT_NS &&
                                     query->bytes < LIMIT_CANVASS_BYTES;
         now_ns = clock_monotonic_ns()) {
        Muster__Reply *reply = query_call(query, &request);
        if (!reply)
            return;
        const Muster__Pieces none = MUSTER__PIECES__INIT;
        const Muster__Pieces *pieces =
            reply->body_case == MUSTER__REPLY__BODY_PIECES ? reply->pieces : &none;
        query->error =
            string_format("%s%s", *pieces->trouble ? "the store fails: " : "", pieces->trouble);
        for (size_t i = 0; i < pieces->n_pieces; i++)
            piece_add(query, pieces->pieces[i]);
        if (pieces->n_pieces)
            until_ns = clock_monotonic_ns() + parts_timeout_ns(query->parts, silent);
        else
            clock_sleep(POLL_EVERY_NS);
        muster__reply__free_unpacked(reply, NULL);
    }
}

static void silent_hosts_update(const struct parts *parts, json_t *silent)
{
    for (size_t i = 0; i < parts->count; i++)
        json_object_del(silent, parts->all[i]->host);
    for (size_t rank = 0; rank < parts->barrier->n_seats; rank++)
        if (parts_lack(parts, rank))
            json_object_set_new_nocheck(silent, parts->barrier->seats[rank]->host, json_true());
}

struct string parts_query(const char *socket, Muster__Canvass *asked, struct parts *parts,
                          json_t *silent)
{
    char path[SOCKET_PATH_SIZE], error[SOCKET_ERROR_SIZE];
    struct query query = { .parts = parts };
    if (!parts_timeout_ns(parts, silent))
        return query.error;
    if (socket_connect(socket, clock_monotonic_ns() + PIECE_TIMEOUT_NS, &query.fd, path, error))
        return string_format("%s", error);
    Muster__Request request = MUSTER__REQUEST__INIT;
    request.body_case = MUSTER__REQUEST__BODY_CANVASS;
    request.canvass = asked;
    Muster__Reply *reply = query_call(&query, &request);
    if (reply) {
        pieces_collect(&query, silent);
        silent_hosts_update(parts, silent);
    }
    muster__reply__free_unpacked(reply, NULL);
    close(query.fd);
    for (size_t i = 0; i < query.count; i++)
        free(query.partials[i].bytes);
    free(query.partials);
    return query.error;
}
