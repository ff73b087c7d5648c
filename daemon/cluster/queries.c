/* Queries. */
#include <stdlib.h>
#include <sys/param.h>
#include <sys/queue.h>

#include "common/util/clock.h"
#include "daemon/cluster/internal.h"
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

struct canvass *canvass_open(struct cluster *cluster, const Muster__Canvass *asked, uid_t asker,
                             struct outcome *outcome)
{
    (void)cluster;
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

#define QUEUE_LENGTH 256
#define QUEUED_PER_USER 64
#define REST_PER_WORK 10 /* So that answering takes at most about a tenth of a core. */
#define LINGER_TICK_MS 1000

/* Gives 0 once nobody listens, or the answers have taken all their room. */
static const char push_script[] = "if redis.call('EXISTS', KEYS[1]) == 0 or\n"
                                  "    redis.call('DECRBY', KEYS[1], #ARGV[1]) < 0 then\n"
                                  "    return 0\n"
                                  "end\n"
                                  "redis.call('RPUSH', KEYS[2], ARGV[1])\n"
                                  "return redis.call('PEXPIRE', KEYS[2], ARGV[2])";

struct queued {
    struct question question;
    uint64_t incarnation; /* That is to answer. */
    uint64_t heard_ns;
};

static struct {
    struct store *store;
    struct core *core;
    uv_timer_t next, linger;
    uint64_t linger_until_ns;
    struct queued queue[QUEUE_LENGTH]; /* A ring. The first is being answered. */
    size_t first, count;
    uint8_t *answer; /* A packed Part, or NULL. */
    size_t size, sent;
    uint64_t rest_until_ns;
} responder;

static Muster__Track track_cut(Muster__Track track, size_t first, size_t rows, size_t marks)
{
    if (rows) {
        track.stamps += first;
        track.times_ns += first;
        track.sites += first;
        track.clock_errors_us += first;
    }
    track.n_stamps = track.n_times_ns = track.n_sites = track.n_clock_errors_us = rows;
    if (track.n_marks > marks) {
        track.marks += track.n_marks - marks;
        track.n_marks = marks;
    }
    return track;
}

static uint8_t *packed(const Muster__Part *part, size_t *size)
{
    *size = muster__part__get_packed_size(part);
    uint8_t *bytes = malloc(*size + 1);
    if (bytes)
        muster__part__pack(part, bytes);
    return bytes;
}

static uint8_t *part_pack(const Muster__Part *part, const Muster__Canvass *asked, size_t *size)
{
    Muster__Part cut = *part;
    cut.history = NULL;
    if (!part->history || !asked->generations)
        return packed(&cut, size);

    Muster__History history = *part->history;
    size_t end = history.n_generations;
    while (end && asked->until_generation && history.generations[end - 1] > asked->until_generation)
        end--;
    size_t rows = MIN(end, asked->generations), first = end - rows;
    if (rows) {
        history.generations += first;
        history.channels += first;
        history.releases += first;
    }
    history.n_generations = history.n_channels = history.n_releases = rows;
    Muster__Track track[LIMIT_SEATS];
    Muster__Track *tracks[LIMIT_SEATS];
    for (size_t i = 0; i < history.n_tracks; i++) {
        track[i] = track_cut(*history.tracks[i], first, rows, asked->marks);
        tracks[i] = &track[i];
    }
    history.tracks = tracks;
    cut.history = &history;
    return packed(&cut, size);
}

static bool is_asked_for(const Muster__Canvass *asked, uid_t uid, uint64_t party,
                         uint64_t incarnation)
{
    return party == asked->party && uid == asked->uid && incarnation != asked->known_incarnation;
}

static struct barrier *open_find(uint64_t incarnation, uid_t uid)
{
    struct barrier *barrier = TAILQ_FIRST(&responder.core->barriers);
    while (barrier && (barrier->incarnation != incarnation || barrier->id->uid != uid))
        barrier = TAILQ_NEXT(barrier, in_registry);
    return barrier;
}

static const struct ended_barrier *ended_find(uint64_t incarnation, uid_t uid)
{
    const struct ended_barrier *entry = ended_after(&responder.core->ended, 0);
    while (entry && (entry->incarnation != incarnation || entry->uid != uid))
        entry = TAILQ_NEXT(entry, link);
    return entry;
}

/* NULL if there is no such part, or no memory. */
static uint8_t *answer_make(const Muster__Canvass *asked, uint64_t incarnation, size_t *size)
{
    uint8_t *answer = NULL;
    struct barrier *barrier = open_find(incarnation, asked->uid);
    if (barrier && registry_sample(barrier, NULL)) {
        Muster__Barrier *report = report_new(barrier, asked->generations ? SIZE_MAX : 0, NULL);
        if (report) {
            answer = part_pack(report->part, asked, size);
            report_free(report);
        }
        return answer;
    }
    const struct ended_barrier *entry = ended_find(incarnation, asked->uid);
    Muster__Barrier *ended =
        entry ? muster__barrier__unpack(NULL, entry->size, entry->packed) : NULL;
    if (ended)
        answer = part_pack(ended->part, asked, size);
    muster__barrier__free_unpacked(ended, NULL);
    return answer;
}

static void on_next(uv_timer_t *timer);
static void on_pushed(redisAsyncContext *context, void *reply, void *unused);

static void next_plan(void)
{
    uint64_t now_ns = clock_monotonic_ns();
    uint64_t rest_ns = MAX(responder.rest_until_ns, now_ns) - now_ns;
    uv_timer_start(&responder.next, on_next, rest_ns / NS_PER_MS, 0);
}

static void answer_end(void)
{
    free(responder.answer);
    responder.answer = NULL;
    responder.first = (responder.first + 1) % QUEUE_LENGTH;
    if (--responder.count)
        next_plan();
}

static bool piece_push(void)
{
    static uint8_t packed[QUESTION_PIECE_BYTES + 64];
    Muster__Piece piece = MUSTER__PIECE__INIT;
    piece.sender = responder.store->daemon_id ^ responder.queue[responder.first].incarnation;
    piece.size = (uint32_t)responder.size;
    piece.offset = (uint32_t)responder.sent;
    piece.data.data = responder.answer + responder.sent;
    piece.data.len = MIN(responder.size - responder.sent, QUESTION_PIECE_BYTES);
    responder.sent += piece.data.len;

    struct question_keys keys;
    struct store_call call =
        question_call(&responder.queue[responder.first].question, push_script, &keys);
    store_call_bytes(&call, packed, muster__piece__pack(&piece, packed));
    store_call_number(&call, QUESTION_KEEP_MS);
    return store_send(responder.store, &call, on_pushed, NULL);
}

static void on_pushed(redisAsyncContext *context, void *reply, void *unused)
{
    (void)unused;
    const redisReply *answer = question_answer(context, reply);
    bool is_wanted = answer && answer->type == REDIS_REPLY_INTEGER && answer->integer;
    if (!is_wanted || responder.sent == responder.size || !piece_push())
        answer_end();
}

static void on_next(uv_timer_t *timer)
{
    (void)timer;
    const struct queued *first = &responder.queue[responder.first];
    uint64_t start_ns = clock_monotonic_ns(), worked_ns = clock_read_ns(CLOCK_THREAD_CPUTIME_ID);
    if (start_ns - first->heard_ns < QUESTION_KEEP_MS * NS_PER_MS)
        responder.answer = answer_make(&first->question.asked, first->incarnation, &responder.size);
    responder.sent = 0;
    worked_ns = clock_read_ns(CLOCK_THREAD_CPUTIME_ID) - worked_ns;
    responder.rest_until_ns = start_ns + worked_ns * REST_PER_WORK;
    if (!responder.answer || !piece_push())
        answer_end();
}

static bool queue_has_room(uid_t uid)
{
    size_t own = 0;
    for (size_t i = 0; i < responder.count; i++)
        own += responder.queue[(responder.first + i) % QUEUE_LENGTH].question.asked.uid == uid;
    return responder.count < QUEUE_LENGTH && own < QUEUED_PER_USER;
}

static void part_offer(const struct question *question, uid_t uid, uint64_t party,
                       uint64_t incarnation)
{
    if (!is_asked_for(&question->asked, uid, party, incarnation) || !queue_has_room(uid))
        return;
    responder.queue[(responder.first + responder.count) % QUEUE_LENGTH] =
        (struct queued){ *question, incarnation, clock_monotonic_ns() };
    if (!responder.count++)
        next_plan();
}

/* Containers may make this daemon the host of several parts. */
bool respondent_hear(const char *message)
{
    struct core *core = responder.core;
    struct question question;
    if (!question_read(message, &question))
        return false;
    for (const struct barrier *barrier = TAILQ_FIRST(&core->barriers); barrier;
         barrier = TAILQ_NEXT(barrier, in_registry))
        part_offer(&question, barrier->id->uid, barrier->proxy ? group_id(barrier->proxy) : 0,
                   barrier->incarnation);
    for (const struct ended_barrier *entry = ended_after(&core->ended, 0); entry;
         entry = TAILQ_NEXT(entry, link))
        part_offer(&question, entry->uid, entry->group_id, entry->incarnation);
    return true;
}

static void on_linger(uv_timer_t *timer)
{
    store_poll(responder.store);
    if (clock_monotonic_ns() > responder.linger_until_ns)
        uv_timer_stop(timer);
}

void respondent_linger(void)
{
    responder.linger_until_ns = clock_monotonic_ns() + ENDED_KEEP_NS;
    uv_timer_start(&responder.linger, on_linger, LINGER_TICK_MS, LINGER_TICK_MS);
}

void respondent_start(struct store *store, struct core *core)
{
    responder.store = store;
    responder.core = core;
    uv_timer_init(store->loop, &responder.next);
    uv_timer_init(store->loop, &responder.linger);
}
