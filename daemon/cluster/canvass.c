#include "daemon/cluster/canvass.h"

#include <stdlib.h>
#include <sys/param.h>
#include <sys/queue.h>

#include "common/util/clock.h"
#include "daemon/cluster/cluster.h"
#include "daemon/cluster/question.h"
#include "proto/limit.h"

#define CANVASSES_PER_USER 16
#define PIECES_AT_ONCE 64
#define PAUSE_NS (5 * NS_PER_MS) /* Between a user's questions, since every daemon hears them. */
#define PAUSE_SLOTS 64

static const char ask_script[] = "redis.call('SET', KEYS[1], ARGV[1], 'PX', ARGV[2])\n"
                                 "redis.call('PUBLISH', ARGV[3], ARGV[4])\n"
                                 "return ''";

static const char collect_script[] =
    "local most, taken, bytes = tonumber(ARGV[1]), {}, 0\n"
    "redis.call('PEXPIRE', KEYS[1], ARGV[2])\n"
    "for _ = 1, tonumber(ARGV[3]) do\n"
    "    local piece = bytes < most and redis.call('LPOP', KEYS[2])\n"
    "    if not piece then break end\n"
    "    bytes = bytes + #piece\n"
    "    if #piece < 2 * most then table.insert(taken, piece) end\n"
    "end\n"
    "return taken";

static const char close_script[] = "return redis.call('DEL', KEYS[1], KEYS[2])";

struct canvass {
    LIST_ENTRY(canvass) link;
    struct question question;
    uid_t asker;
    bool is_asked, is_calling, is_closed;
    Muster__Pieces *arrived, *given; /* Or NULL. */
    Muster__Pieces nothing;
    char refusal[128]; /* The store's. */
};

static struct {
    struct store *store;
    LIST_HEAD(, canvass) all;
    uint64_t asked_ns[PAUSE_SLOTS]; /* By uid. */
} canvasses;

void canvass_use(struct store *store)
{
    canvasses.store = store;
}

struct canvass *canvass_open(const Muster__Canvass *asked, uid_t asker, struct outcome *outcome)
{
    if (!canvasses.store) {
        refuse(outcome, MUSTER_E_UNSUPPORTED, "%s", cluster_obstacle());
        return NULL;
    }
    store_poll(canvasses.store); /* Closed ones stay until a dead link is given up. */
    unsigned count = 0;
    for (struct canvass *other = LIST_FIRST(&canvasses.all); other; other = LIST_NEXT(other, link))
        count += other->asker == asker;
    if (count >= CANVASSES_PER_USER) {
        refuse(outcome, MUSTER_E_LIMIT, "%d of your commands are asking other hosts; try again",
               CANVASSES_PER_USER);
        return NULL;
    }
    struct canvass *canvass = calloc(1, sizeof *canvass);
    if (!canvass ||
        uv_random(NULL, NULL, &canvass->question.id, sizeof canvass->question.id, 0, NULL)) {
        free(canvass);
        refuse(outcome, MUSTER_E_LIMIT, "musterd is out of memory; try again later");
        return NULL;
    }
    canvass->question.asked = *asked;
    canvass->asker = asker;
    muster__pieces__init(&canvass->nothing);
    LIST_INSERT_HEAD(&canvasses.all, canvass, link);
    return canvass;
}

static void canvass_free(struct canvass *canvass)
{
    LIST_REMOVE(canvass, link);
    muster__pieces__free_unpacked(canvass->arrived, NULL);
    muster__pieces__free_unpacked(canvass->given, NULL);
    free(canvass);
}

/* One by one, so that junk costs no other piece. NULL: out of memory. */
static Muster__Pieces *pieces_unpack(const redisReply *list)
{
    size_t count = MIN(list->elements, PIECES_AT_ONCE);
    Muster__Pieces *all = malloc(sizeof *all);
    if (!all)
        return NULL;
    muster__pieces__init(all);
    all->pieces = calloc(count, sizeof(Muster__Piece *));
    for (size_t i = 0; all->pieces && i < count; i++) {
        const redisReply *item = list->element[i];
        if (item->type != REDIS_REPLY_STRING || item->len >= 2 * (size_t)QUESTION_PIECE_BYTES)
            continue;
        all->pieces[all->n_pieces] = muster__piece__unpack(NULL, item->len, (uint8_t *)item->str);
        all->n_pieces += all->pieces[all->n_pieces] != NULL;
    }
    return all;
}

static void on_reply(redisAsyncContext *context, void *reply, void *data)
{
    struct canvass *canvass = data;
    const redisReply *answer = question_answer(context, reply);
    canvass->is_calling = false;
    if (canvass->is_closed)
        canvass_free(canvass);
    else if (answer && answer->type == REDIS_REPLY_ERROR)
        snprintf(canvass->refusal, sizeof canvass->refusal, "%s", answer->str);
    else if (answer && answer->type == REDIS_REPLY_ARRAY && answer->elements)
        canvass->arrived = pieces_unpack(answer);
}

static void question_send(struct canvass *canvass)
{
    uint64_t *asked_ns = &canvasses.asked_ns[canvass->asker % PAUSE_SLOTS];
    if (clock_monotonic_ns() - *asked_ns < PAUSE_NS)
        return;
    *asked_ns = clock_monotonic_ns();
    struct question_keys keys;
    char text[QUESTION_TEXT_SIZE];
    question_write(&canvass->question, text);
    struct store_call call = question_call(&canvass->question, ask_script, &keys);
    store_call_number(&call, LIMIT_CANVASS_BYTES);
    store_call_number(&call, QUESTION_KEEP_MS);
    store_call_text(&call, STORE_CHANNEL_OF_ALL);
    store_call_text(&call, text);
    canvass->is_asked = canvass->is_calling = store_send(canvasses.store, &call, on_reply, canvass);
}

static void pieces_fetch(struct canvass *canvass)
{
    struct question_keys keys;
    struct store_call call = question_call(&canvass->question, collect_script, &keys);
    store_call_number(&call, QUESTION_PIECE_BYTES);
    store_call_number(&call, QUESTION_KEEP_MS);
    store_call_number(&call, PIECES_AT_ONCE);
    canvass->is_calling = store_send(canvasses.store, &call, on_reply, canvass);
}

Muster__Pieces *canvass_collect(struct canvass *canvass)
{
    struct store *store = canvasses.store;
    store_poll(store); /* No barrier may need it any more. */
    muster__pieces__free_unpacked(canvass->given, NULL);
    canvass->given = canvass->arrived;
    canvass->arrived = NULL;
    if (!canvass->is_calling && canvass->is_asked)
        pieces_fetch(canvass);
    else if (!canvass->is_calling)
        question_send(canvass);
    canvass->nothing.trouble = store->error[0] ? store->error : canvass->refusal;
    return canvass->given ? canvass->given : &canvass->nothing;
}

static void on_closed(redisAsyncContext *context, void *reply, void *unused)
{
    (void)unused;
    question_answer(context, reply);
}

void canvass_close(struct canvass *canvass)
{
    if (!canvass)
        return;
    struct question_keys keys;
    struct store_call call = question_call(&canvass->question, close_script, &keys);
    if (canvass->is_asked)
        store_send(canvasses.store, &call, on_closed, NULL); /* Or else the keys expire. */
    canvass->is_closed = true;
    if (!canvass->is_calling)
        canvass_free(canvass);
}
