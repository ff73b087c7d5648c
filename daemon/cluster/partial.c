/* Gathers a partial result from this host's slots, and packs and unpacks it.
 *
 * Unlike the messages between hosts, a partial result is not protobuf, because step.lua must merge
 * it. The store's Lua has no protobuf, and its numbers have only 53 bits. So a packed one is a
 * struct sums, whose numbers are added, and nine strings that end with NUL: the stamp, four
 * extremes of the words, two labels and two calls. Of each string the larger is kept. They begin
 * with digits of fixed width, which compare the same way in every locale, or are empty for 0. */
#include <endian.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#include "daemon/cluster/partial.h"

#define WORD_DIGITS 20
#define RANK_DIGITS 5
#define CALL_DIGITS 5
#define CALL_MOST 99999
#define FILE_SHOWN 32 /* Only this much of the end of a call site's path is sent. */

struct sums { /* Little-endian. */
    uint32_t hosts, hosts_staying;
    uint64_t sum_high, sum_low; /* Each host gives the 32-bit halves of its sum. */
};

static void range_widen(struct partial_range *range, const struct partial_value *value)
{
    if (value->key > range->highest.key)
        range->highest = *value;
    if (value->key && (!range->lowest.key || value->key < range->lowest.key))
        range->lowest = *value;
}

/* Adds a seat's label and call to the partial result. Their text is looked up only if either key
 * differs from the highest so far, so ranks that agree cost no further lookup. */
static void values_take(const struct segment *s, seat_id seat, const struct arrival *arrival,
                        uint32_t site_id, struct partial *partial)
{
    struct partial_value label = { arrival->label & MUSTER_WIRE_LABEL_MASK, seat_to_rank(s, seat),
                                   "" };
    struct partial_value call = { muster_wire_call_id(arrival->stamp, arrival->label), label.rank,
                                  "" };
    struct segment_site site;
    if ((label.key != partial->labels.highest.key || call.key != partial->calls.highest.key) &&
        observe_site(s, seat, site_id, &site)) {
        size_t length = strlen(site.file);
        memcpy(label.text, site.label, sizeof label.text);
        if (length)
            snprintf(call.text, sizeof call.text, "%s:%u",
                     site.file + length - MIN(length, FILE_SHOWN), site.line);
    }
    range_widen(&partial->labels, &label);
    range_widen(&partial->calls, &call);
}

bool partial_gather(const struct segment *s, uint64_t generation, struct seat_set *members,
                    struct partial *out)
{
    struct seat_set staying = *members;
    *out = (struct partial){ 0 };
    SEAT_SET_FOR_EACH (seat, members) {
        struct arrival arrival;
        uint32_t site;
        if (!slot_read_generation(&segment_record(s, 0, seat)->slot[generation & 1], generation,
                                  &arrival, &site))
            return false;
        out->stamp = MAX(out->stamp, arrival.stamp & MUSTER_WIRE_STAMP_MASK);
        values_take(s, seat, &arrival, site, out);
        if (arrival.stamp & MUSTER_WIRE_DROPS) {
            seat_set_remove(&staying, seat);
            continue;
        }
        if (!(arrival.label >> MUSTER_WIRE_CALL_SHIFT)) /* A plain wait has no word. */
            continue;
        out->reductions.sum += arrival.word;
        for (unsigned order = 0; order < MUSTER_WIRE_ORDERS; order++)
            out->reductions.largest[order] =
                MAX(out->reductions.largest[order], arrival.word ^ muster_wire_flip(order));
    }
    *members = staying;
    out->hosts_staying = !seat_set_is_empty(&staying);
    return true;
}

/* These return where the next string goes. */
static char *word_pack(char *at, uint64_t word)
{
    *at = '\0';
    return at + 1 + (word ? sprintf(at, "%0*" PRIu64, WORD_DIGITS, word) : 0);
}

/* The digits alone decide a comparison, since no two hosts have the same rank. */
static char *value_pack(char *at, uint64_t key, int digits, const struct partial_value *value)
{
    if (!key)
        return word_pack(at, 0);
    return at + 1 +
           sprintf(at, "%0*" PRIu64 "%0*u%s", digits, key, RANK_DIGITS, value->rank, value->text);
}

/* The merge keeps only the larger field, so the lowest key is sent as `most` minus the key. Doing
 * that twice gives the key back. 0, for no key, stays 0. */
static uint64_t key_mirror(uint64_t key, uint64_t most)
{
    return key ? most - key : 0;
}

static char *range_pack(char *at, const struct partial_range *range, int digits, uint64_t most)
{
    at = value_pack(at, range->highest.key, digits, &range->highest);
    return value_pack(at, key_mirror(range->lowest.key, most), digits, &range->lowest);
}

_Static_assert(PARTIAL_BYTES >= sizeof(struct sums) +
                                    (5 + MUSTER_WIRE_ORDERS) * (WORD_DIGITS + 1UL) +
                                    4UL * (RANK_DIGITS + LIMIT_LABEL),
               "partial_pack() does not check for room");

void partial_pack(const struct partial *partial, struct packed_partial *out)
{
    struct sums sums = { htole32(1), htole32(partial->hosts_staying),
                         htole64(partial->reductions.sum >> 32),
                         htole64(partial->reductions.sum & UINT32_MAX) };
    char *at = word_pack(mempcpy(out->bytes, &sums, sizeof sums), partial->stamp);
    for (unsigned order = 0; order < MUSTER_WIRE_ORDERS; order++)
        at = word_pack(at, partial->reductions.largest[order]);
    at = range_pack(at, &partial->labels, WORD_DIGITS, UINT64_MAX);
    out->size = (size_t)(range_pack(at, &partial->calls, CALL_DIGITS, CALL_MOST) - out->bytes);
}

struct reader {
    const char *at, *end;
    bool has_failed;
};

/* Gives "" after a failure. */
static const char *string_take(struct reader *reader)
{
    const char *string = reader->at, *nul = memchr(string, 0, (size_t)(reader->end - string));
    reader->has_failed |= !nul;
    reader->at = nul ? nul + 1 : reader->end;
    return nul ? string : "";
}

/* Reads up to `most` digits. */
static uint64_t digits_take(const char **text, int most)
{
    uint64_t number = 0;
    for (; most && **text >= '0' && **text <= '9'; most--, ++*text)
        number = number * 10 + (uint64_t)(**text - '0');
    return number;
}

static uint64_t word_unpack(struct reader *reader)
{
    const char *text = string_take(reader);
    return digits_take(&text, WORD_DIGITS);
}

static void value_unpack(struct reader *reader, int digits, struct partial_value *out)
{
    const char *text = string_take(reader);
    out->key = digits_take(&text, digits);
    out->rank = (uint32_t)digits_take(&text, RANK_DIGITS);
    snprintf(out->text, sizeof out->text, "%s", text);
}

static void range_unpack(struct reader *reader, struct partial_range *out, int digits,
                         uint64_t most)
{
    value_unpack(reader, digits, &out->highest);
    value_unpack(reader, digits, &out->lowest);
    out->lowest.key = key_mirror(out->lowest.key, most);
}

bool partial_unpack(const char *bytes, size_t size, struct partial *out)
{
    struct sums sums;
    if (size < sizeof sums || size > PARTIAL_BYTES)
        return false;
    memcpy(&sums, bytes, sizeof sums);
    struct reader reader = { bytes + sizeof sums, bytes + size, false };
    out->hosts_staying = le32toh(sums.hosts_staying);
    out->reductions.sum = (le64toh(sums.sum_high) << 32) + le64toh(sums.sum_low);
    out->stamp = word_unpack(&reader);
    for (unsigned order = 0; order < MUSTER_WIRE_ORDERS; order++)
        out->reductions.largest[order] = word_unpack(&reader);
    range_unpack(&reader, &out->labels, WORD_DIGITS, UINT64_MAX);
    range_unpack(&reader, &out->calls, CALL_DIGITS, CALL_MOST);
    return !reader.has_failed && reader.at == reader.end && out->stamp <= MUSTER_WIRE_STAMP_MASK;
}
