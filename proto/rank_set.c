#include "proto/rank_set.h"

#include <stdio.h>

struct rank_set rank_set_full(uint32_t ranks)
{
    struct rank_set set = { 0 };
    for (uint32_t rank = 0; rank < ranks; rank++)
        rank_set_add(&set, rank);
    return set;
}

uint32_t rank_set_count(const struct rank_set *set)
{
    uint32_t count = 0;
    for (size_t i = 0; i < MUSTER_WIRE_SET_WORDS; i++)
        count += (uint32_t)__builtin_popcountll(set->word[i]);
    return count;
}

char *rank_set_text(const struct rank_set *set, char text[RANK_SET_TEXT_SIZE])
{
    size_t used = 0;
    text[0] = '\0';
    RANK_SET_FOR_EACH (rank, set) {
        uint32_t last = rank;
        while (last + 1 < LIMIT_RANKS && rank_set_has(set, last + 1))
            last++;
        used += (size_t)snprintf(text + used, RANK_SET_TEXT_SIZE - used, used ? ",%u" : "%u", rank);
        if (last > rank + 1) {
            used += (size_t)snprintf(text + used, RANK_SET_TEXT_SIZE - used, "-%u", last);
            rank = last;
        }
    }
    return text;
}
