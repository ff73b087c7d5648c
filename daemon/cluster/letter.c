#include "daemon/cluster/letter.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "common/util/hash.h"

/* Beyond this many calls under way, letters are dropped, so that they cannot clog the link. */
#define BACKLOG_MOST 2048

#define QUERY_NUMBERS 2
#define FIND_NUMBERS 8
#define TEXT_SIZE (ROSTER_NAME_SIZE + 17 * (FIND_NUMBERS + 1) + LIMIT_LABEL + 2)

uint64_t letter_key(const struct mark_query *query)
{
    return hash_bytes(query, sizeof *query);
}

/* The addressee, the kind, the sender's token and the numbers, each with a space, and the label. */
static bool letter_send(struct envoy *envoy, const struct roster_host *to, char kind,
                        const uint64_t *numbers, size_t count, const char *label)
{
    char name[ROSTER_NAME_SIZE];
    char text[TEXT_SIZE];
    if (envoy->store->answers_due > BACKLOG_MOST)
        return false;
    char *at =
        text + sprintf(text, "%s%c%" PRIx64 " ", roster_name(to->view->daemon_id, to->token, name),
                       kind, envoy->origin.token);
    for (size_t i = 0; i < count; i++)
        at += sprintf(at, "%" PRIx64 " ", numbers[i]);
    sprintf(at, "%.*s", LIMIT_LABEL, label);
    return store_tell(envoy->store, to->view->daemon_id, text);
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
static struct roster_host *letter_read(const struct envoy *envoy, const char **text,
                                       uint64_t *numbers, size_t count)
{
    uint64_t token;
    bool is_sound = number_read(text, &token);
    for (size_t i = 0; i < count; i++)
        is_sound &= number_read(text, &numbers[i]);
    return is_sound ? roster_find(&envoy->roster, token) : NULL;
}

bool letter_send_query(struct envoy *envoy, const struct roster_host *to,
                       const struct mark_query *query)
{
    const uint64_t numbers[QUERY_NUMBERS] = { query->after, (uint64_t)query->rank };
    return letter_send(envoy, to, LETTER_QUERY, numbers, QUERY_NUMBERS, query->label);
}

struct roster_host *letter_read_query(const struct envoy *envoy, const char *text,
                                      struct mark_query *query)
{
    uint64_t numbers[QUERY_NUMBERS];
    struct roster_host *sender = letter_read(envoy, &text, numbers, QUERY_NUMBERS);
    *query = (struct mark_query){ .after = numbers[0], .rank = (int64_t)numbers[1] };
    memcpy(query->label, text, strnlen(text, LIMIT_LABEL));
    return sender;
}

void letter_send_find(struct envoy *envoy, const struct roster_host *to, uint64_t key,
                      const struct mark_match *find)
{
    const uint64_t numbers[FIND_NUMBERS] = {
        key,        find->stamp,     find->time_ns,     find->lost_until,
        find->rank, find->lost_rank, find->is_from_gpu, find->code,
    };
    letter_send(envoy, to, LETTER_FIND, numbers, FIND_NUMBERS, "");
}

struct roster_host *letter_read_find(const struct envoy *envoy, const char *text, uint64_t *key,
                                     struct mark_match *find)
{
    uint64_t numbers[FIND_NUMBERS];
    struct roster_host *sender = letter_read(envoy, &text, numbers, FIND_NUMBERS);
    *key = numbers[0];
    *find = (struct mark_match){ .stamp = numbers[1] & MUSTER_WIRE_STAMP_MASK,
                                 .time_ns = numbers[2],
                                 .lost_until = numbers[3],
                                 .rank = (uint32_t)numbers[4],
                                 .lost_rank = (uint32_t)numbers[5],
                                 .is_from_gpu = numbers[6] != 0,
                                 .code = (uint32_t)numbers[7] };
    return sender;
}
