/* Gathers a partial result from this host's slots, and converts it to and from text.
 *
 * Unlike the messages between hosts, a partial result is not protobuf, because step.lua must merge
 * it. The store's Lua has no protobuf, and its numbers have only 53 bits. The text has twelve
 * fields. The first three (hosts_staying, and the two 32-bit halves of the sum) are added. Of each
 * other field the larger is kept, so those fields are digits of fixed width, which compare as text
 * the same way in every locale. An unused field is just "0", since the store's work grows with the
 * text's length. */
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

/* Writes one field: the key, the rank, and the percent-encoded text. The digits alone decide a
 * comparison, since no two hosts have the same rank. */
static char *value_write(char *at, uint64_t key, int digits, const struct partial_value *value)
{
    if (!key)
        return stpcpy(at, " 0");
    at += sprintf(at, " %0*" PRIu64 "%0*u", digits, key, RANK_DIGITS, value->rank);
    for (const unsigned char *byte = (const unsigned char *)value->text; *byte; byte++) {
        if (*byte > ' ' && *byte <= '~' && *byte != '%')
            *at++ = (char)*byte;
        else
            at += sprintf(at, "%%%02x", *byte);
    }
    *at = '\0';
    return at;
}

/* The merge keeps only the larger field, so the lowest key is sent as `most` minus the key. Doing
 * that twice gives the key back. 0, for no key, stays 0. */
static uint64_t key_mirror(uint64_t key, uint64_t most)
{
    return key ? most - key : 0;
}

static char *range_write(char *at, const struct partial_range *range, int digits, uint64_t most)
{
    at = value_write(at, range->highest.key, digits, &range->highest);
    return value_write(at, key_mirror(range->lowest.key, most), digits, &range->lowest);
}

_Static_assert(PARTIAL_TEXT_SIZE > (8 + MUSTER_WIRE_ORDERS) * (WORD_DIGITS + 1) +
                                       4 * (RANK_DIGITS + 3 * LIMIT_LABEL),
               "partial_write() does not check for room");

void partial_write(const struct partial *partial, char text[PARTIAL_TEXT_SIZE])
{
    char *at = text;
    at += sprintf(at, "%" PRIu64 " %" PRIu64 " %" PRIu64 " %0*" PRIu64, partial->hosts_staying,
                  partial->reductions.sum >> 32, partial->reductions.sum & UINT32_MAX, WORD_DIGITS,
                  partial->stamp);
    for (unsigned order = 0; order < MUSTER_WIRE_ORDERS; order++) {
        uint64_t largest = partial->reductions.largest[order];
        at += sprintf(at, " %0*" PRIu64, largest ? WORD_DIGITS : 1, largest);
    }
    at = range_write(at, &partial->labels, WORD_DIGITS, UINT64_MAX);
    range_write(at, &partial->calls, CALL_DIGITS, CALL_MOST);
}

/* Reads up to `most` digits, and one space after them. */
static bool digits_read(const char **at, int most, uint64_t *out)
{
    const char *start = *at;
    for (*out = 0; *at - start < most && **at >= '0' && **at <= '9'; ++*at)
        *out = *out * 10 + (uint64_t)(**at - '0');
    bool has_any = *at != start;
    *at += **at == ' ';
    return has_any;
}

/* Reads a field that value_write() wrote. */
static bool value_read(const char **at, int digits, struct partial_value *out)
{
    uint64_t rank = 0;
    if (!digits_read(at, digits, &out->key) || (out->key && !digits_read(at, RANK_DIGITS, &rank)))
        return false;
    out->rank = (uint32_t)rank;
    for (size_t i = 0; i < LIMIT_LABEL && (*at)[-1] != ' ' && **at; i++) {
        bool is_encoded = **at == '%' && (*at)[1] && (*at)[2];
        out->text[i] =
            (char)(is_encoded ? strtol((char[]){ (*at)[1], (*at)[2], '\0' }, NULL, 16) : **at);
        *at += is_encoded ? 3 : 1;
        *at += **at == ' ';
    }
    return true;
}

static bool range_read(const char **at, struct partial_range *out, int digits, uint64_t most)
{
    bool is_sound = value_read(at, digits, &out->highest) && value_read(at, digits, &out->lowest);
    out->lowest.key = key_mirror(out->lowest.key, most);
    return is_sound;
}

bool partial_read(const char *text, struct partial *out)
{
    uint64_t high = 0;
    uint64_t low = 0;
    *out = (struct partial){ 0 };
    bool is_sound =
        strlen(text) < PARTIAL_TEXT_SIZE && digits_read(&text, WORD_DIGITS, &out->hosts_staying) &&
        digits_read(&text, WORD_DIGITS, &high) && digits_read(&text, WORD_DIGITS, &low) &&
        digits_read(&text, WORD_DIGITS, &out->stamp);
    for (unsigned order = 0; order < MUSTER_WIRE_ORDERS; order++)
        is_sound = is_sound && digits_read(&text, WORD_DIGITS, &out->reductions.largest[order]);
    is_sound = is_sound && range_read(&text, &out->labels, WORD_DIGITS, UINT64_MAX) &&
               range_read(&text, &out->calls, CALL_DIGITS, CALL_MOST);
    out->reductions.sum = (high << 32) + low;
    return is_sound && !*text && out->stamp <= MUSTER_WIRE_STAMP_MASK;
}
