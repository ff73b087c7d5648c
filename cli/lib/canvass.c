/* Asks other hosts through the daemon. A Canvass request has the daemon ask them, and Collect
 * requests then bring their packed answers, in pieces. */
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "cli/lib/cli.h"

#define QUERY_TIMEOUT_NS (30 * NS_PER_S)
#define POLL_EVERY_NS NS_PER_MS

/* A part of which only some pieces have come. */
struct partial {
    uint64_t sender;
    uint8_t *bytes;
    size_t size;
};

struct query {
    int fd;
    const struct canvass_reader *reader;
    struct partial *partials;
    size_t count;
    size_t bytes;
    size_t answers; /* Whole ones. */
    struct string error;
};

/* Sends one request and returns its reply, which the caller frees. After a failure, sets
 * query->error and returns NULL. */
static Muster__Reply *query_call(struct query *query, Muster__Request *request)
{
    uint64_t deadline_ns = clock_monotonic_ns() + CANVASS_TIMEOUT_NS;
    Muster__Reply *reply;
    /* A daemon that refuses a client says why and hangs up, so read even if the send fails. */
    socket_send(query->fd, request, -1, deadline_ns);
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

/* Finds the sender's unfinished part, or starts one. NULL if that would make more senders than
 * there can be hosts. */
static struct partial *partial_of(struct query *query, uint64_t sender)
{
    for (size_t i = 0; i < query->count; i++)
        if (query->partials[i].sender == sender)
            return &query->partials[i];
    if (query->count == query->reader->hosts_max)
        return NULL;
    query->partials = reallocate(query->partials, query->count + 1, sizeof *query->partials);
    query->partials[query->count] = (struct partial){ .sender = sender };
    return &query->partials[query->count++];
}

/* Appends a piece to its sender's part, and gives the part to the reader once it is whole. If a
 * piece was lost, that sender's later pieces are ignored. */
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
    query->reader->take(query->reader->context, partial->bytes, partial->size);
    query->answers++;
    uint8_t *whole = partial->bytes;
    *partial = query->partials[--query->count];
    query->partials[query->count].bytes = NULL;
    free(whole);
}

static void pieces_collect(struct query *query)
{
    Muster__Collect collect = MUSTER__COLLECT__INIT;
    Muster__Request request = REQUEST_OF(COLLECT, .collect = &collect);
    uint64_t start_ns = clock_monotonic_ns();
    uint64_t until_ns = start_ns + query->reader->timeout_ns(query->reader->context);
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
            until_ns = clock_monotonic_ns() + query->reader->timeout_ns(query->reader->context);
        else
            clock_sleep(POLL_EVERY_NS);
        if (query->reader->is_for_every_daemon && !pieces->daemons && !*pieces->trouble)
            query->error = string_format("the store does not answer");
        if (query->reader->is_for_every_daemon &&
            (*pieces->trouble || (pieces->daemons && query->answers >= pieces->daemons)))
            until_ns = 0;
        muster__reply__free_unpacked(reply, NULL);
    }
}

bool canvass_run(const char *socket, Muster__Canvass *asked, const struct canvass_reader *reader,
                 struct string *error)
{
    char path[SOCKET_PATH_SIZE];
    struct query query = { .reader = reader };
    if (socket_connect(socket, clock_monotonic_ns() + CANVASS_TIMEOUT_NS, &query.fd, path,
                       error->text))
        return false;
    Muster__Request request = REQUEST_OF(CANVASS, .canvass = asked);
    Muster__Reply *reply = query_call(&query, &request);
    bool is_taken = reply != NULL;
    if (is_taken)
        pieces_collect(&query);
    muster__reply__free_unpacked(reply, NULL);
    close(query.fd);
    for (size_t i = 0; i < query.count; i++)
        free(query.partials[i].bytes);
    free(query.partials);
    *error = query.error;
    return is_taken;
}
