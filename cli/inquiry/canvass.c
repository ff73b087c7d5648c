#include "cli/inquiry/canvass.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "cli/print.h"
#include "common/ipc/socket.h"
#include "common/util/clock.h"
#include "proto/limit.h"

#define PATIENCE_NS (3 * NS_PER_S) /* Since the last piece. */
#define PATIENCE_WITH_SILENT_NS (100 * NS_PER_MS)
#define LONGEST_NS (30 * NS_PER_S)
#define NAP_NS NS_PER_MS

/* A part that is on its way. */
struct parcel {
    uint64_t sender;
    uint8_t *bytes;
    size_t size;
};

struct canvass {
    int fd;
    struct parts *parts;
    struct parcel *parcels;
    size_t count;
    size_t bytes;
    struct phrase trouble;
};

/* NULL, with the trouble noted, unless all went well. */
static Muster__Reply *call(struct canvass *canvass, Muster__Request *request)
{
    uint64_t deadline_ns = clock_monotonic_ns() + PATIENCE_NS;
    Muster__Reply *reply;
    socket_send(canvass->fd, request, -1, deadline_ns); /* A refusal can be read all the same. */
    int err = socket_receive(canvass->fd, &reply, NULL, deadline_ns);
    if (err < 0) {
        canvass->trouble = phrase("musterd did not answer: %s", strerror(-err));
        return NULL;
    }
    if (reply->code == MUSTER_OK)
        return reply;
    canvass->trouble = phrase("%s", reply->message);
    muster__reply__free_unpacked(reply, NULL);
    return NULL;
}

/* NULL: there are more senders than ranks. */
static struct parcel *parcel_of(struct canvass *canvass, uint64_t sender)
{
    for (size_t i = 0; i < canvass->count; i++)
        if (canvass->parcels[i].sender == sender)
            return &canvass->parcels[i];
    if (canvass->count == canvass->parts->barrier->n_seats)
        return NULL;
    canvass->parcels =
        allocated(reallocarray(canvass->parcels, canvass->count + 1, sizeof *canvass->parcels));
    canvass->parcels[canvass->count] = (struct parcel){ .sender = sender };
    return &canvass->parcels[canvass->count++];
}

/* After a gap, the sender's other pieces are passed over. */
static void piece_take(struct canvass *canvass, const Muster__Piece *piece)
{
    size_t length = piece->data.len;
    canvass->bytes += length;
    struct parcel *parcel = parcel_of(canvass, piece->sender);
    if (!parcel || !length || piece->offset != parcel->size || piece->size > LIMIT_REPLY_BYTES ||
        parcel->size + length > piece->size)
        return;
    parcel->bytes = allocated(realloc(parcel->bytes, parcel->size + length));
    memcpy(parcel->bytes + parcel->size, piece->data.data, length);
    parcel->size += length;
    if (parcel->size < piece->size)
        return;
    parts_add_packed(canvass->parts, parcel->bytes, parcel->size);
    free(parcel->bytes);
    *parcel = canvass->parcels[--canvass->count];
}

/* How long the missing parts are worth waiting for. */
static uint64_t patience_ns(const struct parts *parts, const json_t *silent)
{
    uint64_t patience = 0;
    for (size_t rank = 0; rank < parts->barrier->n_seats; rank++) {
        if (!parts_lack(parts, rank))
            continue;
        if (!json_object_get(silent, parts->barrier->seats[rank]->host))
            return PATIENCE_NS;
        patience = PATIENCE_WITH_SILENT_NS;
    }
    return patience;
}

static void pieces_collect(struct canvass *canvass, const json_t *silent)
{
    Muster__Collect collect = MUSTER__COLLECT__INIT;
    Muster__Request request = MUSTER__REQUEST__INIT;
    request.body_case = MUSTER__REQUEST__BODY_COLLECT;
    request.collect = &collect;
    uint64_t start_ns = clock_monotonic_ns();
    uint64_t until_ns = start_ns + patience_ns(canvass->parts, silent);
    for (uint64_t now_ns = start_ns; now_ns < until_ns && now_ns - start_ns < LONGEST_NS &&
                                     canvass->bytes < LIMIT_CANVASS_BYTES;
         now_ns = clock_monotonic_ns()) {
        Muster__Reply *reply = call(canvass, &request);
        if (!reply)
            return;
        const Muster__Pieces none = MUSTER__PIECES__INIT;
        const Muster__Pieces *pieces =
            reply->body_case == MUSTER__REPLY__BODY_PIECES ? reply->pieces : &none;
        canvass->trouble =
            phrase("%s%s", *pieces->trouble ? "the store fails: " : "", pieces->trouble);
        for (size_t i = 0; i < pieces->n_pieces; i++)
            piece_take(canvass, pieces->pieces[i]);
        if (pieces->n_pieces)
            until_ns = clock_monotonic_ns() + patience_ns(canvass->parts, silent);
        else
            clock_sleep(NAP_NS);
        muster__reply__free_unpacked(reply, NULL);
    }
}

static void silent_note(const struct parts *parts, json_t *silent)
{
    for (size_t i = 0; i < parts->count; i++)
        json_object_del(silent, parts->all[i]->host);
    for (size_t rank = 0; rank < parts->barrier->n_seats; rank++)
        if (parts_lack(parts, rank))
            json_object_set_new_nocheck(silent, parts->barrier->seats[rank]->host, json_true());
}

struct phrase canvass_run(const char *socket, Muster__Canvass *asked, struct parts *parts,
                          json_t *silent)
{
    char path[SOCKET_PATH_SIZE], error[SOCKET_ERROR_SIZE];
    struct canvass canvass = { .parts = parts };
    if (!patience_ns(parts, silent))
        return canvass.trouble;
    if (socket_connect(socket, clock_monotonic_ns() + PATIENCE_NS, &canvass.fd, path, error))
        return phrase("%s", error);
    Muster__Request request = MUSTER__REQUEST__INIT;
    request.body_case = MUSTER__REQUEST__BODY_CANVASS;
    request.canvass = asked;
    Muster__Reply *reply = call(&canvass, &request);
    if (reply) {
        pieces_collect(&canvass, silent);
        silent_note(parts, silent);
    }
    muster__reply__free_unpacked(reply, NULL);
    close(canvass.fd);
    for (size_t i = 0; i < canvass.count; i++)
        free(canvass.parcels[i].bytes);
    free(canvass.parcels);
    return canvass.trouble;
}
