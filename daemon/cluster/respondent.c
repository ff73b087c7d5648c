#include "daemon/cluster/respondent.h"

#include <stdlib.h>
#include <sys/param.h>

#include "common/util/clock.h"
#include "daemon/cluster/cluster.h"
#include "daemon/cluster/question.h"
#include "daemon/part.h"
#include "daemon/report.h"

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
    struct watch *watch;
    uv_timer_t next, linger;
    uint64_t linger_until_ns;
    struct queued queue[QUEUE_LENGTH]; /* A ring. The first is being answered. */
    size_t first, count;
    uint8_t *answer; /* A packed Part, or NULL. */
    size_t size, sent;
    uint64_t rest_until_ns;
} responder;

static bool is_asked_for(const Muster__Canvass *asked, uid_t uid, uint64_t party,
                         uint64_t incarnation)
{
    return party == asked->party && uid == asked->uid && incarnation != asked->known_incarnation;
}

static struct barrier *open_find(uint64_t incarnation, uid_t uid)
{
    struct barrier *barrier = TAILQ_FIRST(&responder.watch->registry->all);
    while (barrier && (barrier->incarnation != incarnation || barrier->id->uid != uid))
        barrier = TAILQ_NEXT(barrier, in_registry);
    return barrier;
}

static const struct ended_barrier *ended_find(uint64_t incarnation, uid_t uid)
{
    const struct ended_barrier *entry = ended_after(&responder.watch->registry->incidents.ended, 0);
    while (entry && (entry->incarnation != incarnation || entry->uid != uid))
        entry = TAILQ_NEXT(entry, link);
    return entry;
}

/* NULL if there is no such part, or no memory. */
static uint8_t *answer_make(const Muster__Canvass *asked, uint64_t incarnation, size_t *size)
{
    uint8_t *answer = NULL;
    struct barrier *barrier = open_find(incarnation, asked->uid);
    if (barrier && barrier_sample(responder.watch, barrier, NULL)) {
        struct report *report = report_new(barrier, asked->generations ? SIZE_MAX : 0);
        if (report) {
            answer = part_pack(report_message(report)->part, asked, size);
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
    struct registry *registry = responder.watch->registry;
    struct question question;
    if (!question_read(message, &question))
        return false;
    for (const struct barrier *barrier = TAILQ_FIRST(&registry->all); barrier;
         barrier = TAILQ_NEXT(barrier, in_registry))
        part_offer(&question, barrier->id->uid, cluster_clock(barrier).party, barrier->incarnation);
    for (const struct ended_barrier *entry = ended_after(&registry->incidents.ended, 0); entry;
         entry = TAILQ_NEXT(entry, link))
        part_offer(&question, entry->uid, entry->party, entry->incarnation);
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

void respondent_start(struct store *store, struct watch *watch)
{
    responder.store = store;
    responder.watch = watch;
    uv_timer_init(store->loop, &responder.next);
    uv_timer_init(store->loop, &responder.linger);
}
