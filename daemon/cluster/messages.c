/* Messages. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "common/util/hash.h"
#include "daemon/cluster/internal.h"

void question_write(const struct question *question, char text[QUESTION_TEXT_SIZE])
{
    const Muster__Canvass *asked = &question->asked;
    snprintf(text, QUESTION_TEXT_SIZE, "%c %" PRIu64 " %u %" PRIu64 " %" PRIu64 " %u %u %" PRIu64,
             QUESTION_SIGN, question->id, asked->uid, asked->party, asked->known_incarnation,
             asked->generations, asked->marks, asked->until_generation);
}

/* Moves on past the number. *at is NULL from the first that is missing or too large. */
static uint64_t number_take(const char **at, uint64_t most)
{
    if (!*at || (*at)[0] != ' ' || (*at)[1] < '0' || (*at)[1] > '9') {
        *at = NULL;
        return 0;
    }
    char *end;
    uint64_t number = strtoull(*at, &end, 10);
    *at = number <= most ? end : NULL;
    return number;
}

/* What follows the last number is left for later versions. */
bool question_read(const char *text, struct question *out)
{
    const char *at = *text == QUESTION_SIGN ? text + 1 : NULL;
    Muster__Canvass *asked = &out->asked;
    muster__canvass__init(asked);
    out->id = number_take(&at, UINT64_MAX);
    asked->uid = (uint32_t)number_take(&at, UINT32_MAX);
    asked->party = number_take(&at, UINT64_MAX);
    asked->known_incarnation = number_take(&at, UINT64_MAX);
    asked->generations = (uint32_t)number_take(&at, UINT32_MAX);
    asked->marks = (uint32_t)number_take(&at, UINT32_MAX);
    asked->until_generation = number_take(&at, UINT64_MAX);
    return at && asked->party;
}

struct store_call question_call(const struct question *question, const char *script,
                                struct question_keys *keys)
{
    snprintf(keys->room, sizeof keys->room, "muster:1:{%016" PRIx64 "}:room", question->id);
    snprintf(keys->pieces, sizeof keys->pieces, "muster:1:{%016" PRIx64 "}:pieces", question->id);
    struct store_call call = { 0 };
    store_call_text(&call, "EVAL");
    store_call_text(&call, script);
    store_call_text(&call, "2");
    store_call_text(&call, keys->room);
    store_call_text(&call, keys->pieces);
    return call;
}

const redisReply *question_answer(const redisAsyncContext *context, const void *reply)
{
    return store_reply(context, reply, reply ? ((const redisReply *)reply)->type : 0);
}

/* Beyond this many calls under way, letters are dropped, so that they cannot clog the link. */
#define BACKLOG_MOST 2048

#define QUERY_NUMBERS 2
#define FIND_NUMBERS 8
#define TEXT_SIZE (PROXY_NAME_SIZE + 17 * (FIND_NUMBERS + 1) + LIMIT_LABEL + 2)

uint64_t letter_key(const struct mark_query *query)
{
    return hash_bytes(query, sizeof *query);
}

/* The addressee, the kind, the sender's token and the numbers, each with a space, and the label. */
static bool letter_send(struct proxy *proxy, const struct host *to, char kind,
                        const uint64_t *numbers, size_t count, const char *label)
{
    char name[PROXY_NAME_SIZE];
    char text[TEXT_SIZE];
    if (proxy->store->replies_due > BACKLOG_MOST)
        return false;
    char *at = text + sprintf(text, "%s%c%" PRIx64 " ",
                              proxy_name(to->state->daemon_id, to->proxy_id, name), kind,
                              proxy->identity.proxy_id);
    for (size_t i = 0; i < count; i++)
        at += sprintf(at, "%" PRIx64 " ", numbers[i]);
    sprintf(at, "%.*s", LIMIT_LABEL, label);
    return store_publish(proxy->store, to->state->daemon_id, text);
}

static bool number_read(const char **at, uint64_t *out)
{
    char *end;
    *out = strtoull(*at, &end, 16);
    bool is_sound = end != *at && *end == ' ';
    *at = end + is_sound;
    return is_sound;
}

/* Leaves *text at the label. */
static struct host *letter_read(const struct proxy *proxy, const char **text, uint64_t *numbers,
                                size_t count)
{
    uint64_t proxy_id;
    bool is_sound = number_read(text, &proxy_id);
    for (size_t i = 0; i < count; i++)
        is_sound &= number_read(text, &numbers[i]);
    return is_sound ? membership_find(&proxy->membership, proxy_id) : NULL;
}

bool letter_send_query(struct proxy *proxy, const struct host *to, const struct mark_query *query)
{
    const uint64_t numbers[QUERY_NUMBERS] = { query->after, (uint64_t)query->rank };
    return letter_send(proxy, to, LETTER_QUERY, numbers, QUERY_NUMBERS, query->label);
}

struct host *letter_read_query(const struct proxy *proxy, const char *text,
                               struct mark_query *query)
{
    uint64_t numbers[QUERY_NUMBERS];
    struct host *sender = letter_read(proxy, &text, numbers, QUERY_NUMBERS);
    *query = (struct mark_query){ .after = numbers[0], .rank = (int64_t)numbers[1] };
    memcpy(query->label, text, strnlen(text, LIMIT_LABEL));
    return sender;
}

void letter_send_find(struct proxy *proxy, const struct host *to, uint64_t key,
                      const struct mark_match *match)
{
    const uint64_t numbers[FIND_NUMBERS] = {
        key,         match->stamp,     match->time_ns,     match->lost_until,
        match->rank, match->lost_rank, match->is_from_gpu, match->code,
    };
    letter_send(proxy, to, LETTER_FIND, numbers, FIND_NUMBERS, "");
}

struct host *letter_read_find(const struct proxy *proxy, const char *text, uint64_t *key,
                              struct mark_match *match)
{
    uint64_t numbers[FIND_NUMBERS];
    struct host *sender = letter_read(proxy, &text, numbers, FIND_NUMBERS);
    *key = numbers[0];
    *match = (struct mark_match){ .stamp = numbers[1] & MUSTER_WIRE_STAMP_MASK,
                                  .time_ns = numbers[2],
                                  .lost_until = numbers[3],
                                  .rank = (uint32_t)numbers[4],
                                  .lost_rank = (uint32_t)numbers[5],
                                  .is_from_gpu = numbers[6] != 0,
                                  .code = (uint32_t)numbers[7] };
    return sender;
}
