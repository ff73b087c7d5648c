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
} respondent;

static bool is_asked_for(const Muster__Canvass *asked, uid_t uid, uint64_t party,
                         uint64_t incarnation)
{
    return party == asked->party && uid == asked->uid && incarnation != asked->known_incarnation;
}

static struct barrier *open_find(uint64_t incarnation, uid_t uid)
{
    struct barrier *barrier = TAILQ_FIRST(&respondent.watch->registry->all);
    while (barrier && (barrier->incarnation != incarnation || barrier->id->uid != uid))
        barrier = TAILQ_NEXT(barrier, in_registry);
    return barrier;
}

static const struct ending *ended_find(uint64_t incarnation, uid_t uid)
{
    const struct ending *ending = ended_after(&respondent.watch->registry->evidence.ended, 0);
    while (ending && (ending->incarnation != incarnation || ending->uid != uid))
        ending = TAILQ_NEXT(ending, link);
    return ending;
}

/* NULL if there is no such part, or no memory. */
static uint8_t *answer_make(const Muster__Canvass *asked, uint64_t incarnation, size_t *size)
{
    uint8_t *answer = NULL;
    struct barrier *barrier = open_find(incarnation, asked->uid);
    if (barrier && watch_look(respondent.watch, barrier, NULL)) {
        struct report *report = report_new(barrier, asked->generations ? SIZE_MAX : 0);
        if (report) {
            answer = part_pack(report_message(report)->part, asked, size);
            report_free(report);
        }
        return answer;
    }
    const struct ending *ending = ended_find(incarnation, asked->uid);
    Muster__Barrier *ended =
        ending ? muster__barrier__unpack(NULL, ending->size, ending->packed) : NULL;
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
    uint64_t rest_ns = MAX(respondent.rest_until_ns, now_ns) - now_ns;
    uv_timer_start(&respondent.next, on_next, rest_ns / NS_PER_MS, 0);
}

static void answer_end(void)
{
    free(respondent.answer);
    respondent.answer = NULL;
    respondent.first = (respondent.first + 1) % QUEUE_LENGTH;
    if (--respondent.count)
        next_plan();
}

static bool piece_push(void)
{
    static uint8_t packed[QUESTION_PIECE_BYTES + 64];
    Muster__Piece piece = MUSTER__PIECE__INIT;
    piece.sender = respondent.store->daemon_id ^ respondent.queue[respondent.first].incarnation;
    piece.size = (uint32_t)respondent.size;
    piece.offset = (uint32_t)respondent.sent;
    piece.data.data = respondent.answer + respondent.sent;
    piece.data.len = MIN(respondent.size - respondent.sent, QUESTION_PIECE_BYTES);
    respondent.sent += piece.data.len;

    struct question_keys keys;
    struct store_call call =
        question_call(&respondent.queue[respondent.first].question, push_script, &keys);
    store_call_bytes(&call, packed, muster__piece__pack(&piece, packed));
    store_call_number(&call, QUESTION_KEEP_MS);
    return store_send(respondent.store, &call, on_pushed, NULL);
}

static void on_pushed(redisAsyncContext *context, void *reply, void *unused)
{
    (void)unused;
    const redisReply *answer = question_answer(context, reply);
    bool is_wanted = answer && answer->type == REDIS_REPLY_INTEGER && answer->integer;
    if (!is_wanted || respondent.sent == respondent.size || !piece_push())
        answer_end();
}

static void on_next(uv_timer_t *timer)
{
    (void)timer;
    const struct queued *first = &respondent.queue[respondent.first];
    uint64_t start_ns = clock_monotonic_ns(), worked_ns = clock_read_ns(CLOCK_THREAD_CPUTIME_ID);
    if (start_ns - first->heard_ns < QUESTION_KEEP_MS * NS_PER_MS)
        respondent.answer =
            answer_make(&first->question.asked, first->incarnation, &respondent.size);
    respondent.sent = 0;
    worked_ns = clock_read_ns(CLOCK_THREAD_CPUTIME_ID) - worked_ns;
    respondent.rest_until_ns = start_ns + worked_ns * REST_PER_WORK;
    if (!respondent.answer || !piece_push())
        answer_end();
}

static bool queue_has_room(uid_t uid)
{
    size_t own = 0;
    for (size_t i = 0; i < respondent.count; i++)
        own += respondent.queue[(respondent.first + i) % QUEUE_LENGTH].question.asked.uid == uid;
    return respondent.count < QUEUE_LENGTH && own < QUEUED_PER_USER;
}

static void part_offer(const struct question *question, uid_t uid, uint64_t party,
                       uint64_t incarnation)
{
    if (!is_asked_for(&question->asked, uid, party, incarnation) || !queue_has_room(uid))
        return;
    respondent.queue[(respondent.first + respondent.count) % QUEUE_LENGTH] =
        (struct queued){ *question, incarnation, clock_monotonic_ns() };
    if (!respondent.count++)
        next_plan();
}

/* Containers may make this daemon the host of several parts. */
bool respondent_hear(const char *news)
{
    struct registry *registry = respondent.watch->registry;
    struct question question;
    if (!question_read(news, &question))
        return false;
    for (const struct barrier *barrier = TAILQ_FIRST(&registry->all); barrier;
         barrier = TAILQ_NEXT(barrier, in_registry))
        part_offer(&question, barrier->id->uid, cluster_bearings(barrier).party,
                   barrier->incarnation);
    for (const struct ending *ending = ended_after(&registry->evidence.ended, 0); ending;
         ending = TAILQ_NEXT(ending, link))
        part_offer(&question, ending->uid, ending->party, ending->incarnation);
    return true;
}

static void on_linger(uv_timer_t *timer)
{
    store_tend(respondent.store);
    if (clock_monotonic_ns() > respondent.linger_until_ns)
        uv_timer_stop(timer);
}

void respondent_linger(void)
{
    respondent.linger_until_ns = clock_monotonic_ns() + ENDED_KEEP_NS;
    uv_timer_start(&respondent.linger, on_linger, LINGER_TICK_MS, LINGER_TICK_MS);
}

void respondent_start(struct store *store, struct watch *watch)
{
    respondent.store = store;
    respondent.watch = watch;
    uv_timer_init(store->loop, &respondent.next);
    uv_timer_init(store->loop, &respondent.linger);
}
