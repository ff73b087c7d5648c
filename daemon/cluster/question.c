#include "daemon/cluster/question.h"

#include <inttypes.h>
#include <stdlib.h>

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
