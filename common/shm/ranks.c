#include <stdio.h>
#include <string.h>

#include "common/shm/ranks.h"

struct seat_set seat_set_full(uint32_t seats)
{
    struct seat_set set = { 0 };
    for (seat_id seat = 0; seat < seats; seat++)
        seat_set_add(&set, seat);
    return set;
}

uint32_t bits_count(const uint64_t *words, size_t count)
{
    uint32_t bits = 0;
    for (size_t i = 0; i < count; i++)
        bits += (uint32_t)__builtin_popcountll(words[i]);
    return bits;
}

uint32_t seat_set_count(const struct seat_set *set)
{
    return bits_count(set->word, MUSTER_WIRE_SET_WORDS);
}

#define TEXT_RESERVE sizeof ",16383-16383 and 16384 more"

uint32_t rank_set_count(const struct rank_set *set)
{
    return bits_count(set->word, RANK_SET_WORDS);
}

size_t rank_set_list(const struct rank_set *set, uint32_t *list)
{
    size_t count = 0;
    RANK_SET_FOR_EACH (rank, set)
        list[count++] = rank;
    return count;
}

struct rank_set rank_set_of_list(const uint32_t *list, size_t count)
{
    struct rank_set set = { 0 };
    for (size_t i = 0; i < count; i++)
        if (list[i] < LIMIT_RANKS)
            rank_set_put(&set, list[i], true);
    return set;
}

char *rank_set_text(const struct rank_set *set, char text[RANK_SET_TEXT_SIZE])
{
    size_t used = 0;
    uint32_t remaining = rank_set_count(set);
    text[0] = '\0';
    RANK_SET_FOR_EACH (rank, set) {
        if (used + TEXT_RESERVE > RANK_SET_TEXT_SIZE) {
            snprintf(text + used, RANK_SET_TEXT_SIZE - used, " and %u more", remaining);
            break;
        }
        rank_id last = rank;
        while (last + 1 < LIMIT_RANKS && rank_set_has(set, last + 1))
            last++;
        used += (size_t)snprintf(text + used, RANK_SET_TEXT_SIZE - used, used ? ",%u" : "%u", rank);
        remaining--;
        if (last > rank + 1) {
            used += (size_t)snprintf(text + used, RANK_SET_TEXT_SIZE - used, "-%u", last);
            remaining -= last - rank;
            rank = last;
        }
    }
    return text;
}

char *rank_set_phrase(const struct rank_set *set, char text[RANK_SET_PHRASE_SIZE])
{
    rank_set_text(set, stpcpy(text, rank_set_count(set) == 1 ? "rank " : "ranks "));
    return text;
}
