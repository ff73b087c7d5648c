#include "daemon/cluster/letter.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "common/util/hash.h"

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
