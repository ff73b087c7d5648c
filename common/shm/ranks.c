#include <stdio.h>

#include "common/shm/ranks.h"

struct rank_set rank_set_full(uint32_t ranks)
{
    struct rank_set set = { 0 };
    for (uint32_t rank = 0; rank < ranks; rank++)
        rank_set_add(&set, rank);
    return set;
}

uint32_t bits_count(const uint64_t *words, size_t count)
{
    uint32_t bits = 0;
    for (size_t i = 0; i < count; i++)
        bits += (uint32_t)__builtin_popcountll(words[i]);
    return bits;
}

uint32_t rank_set_count(const struct rank_set *set)
{
    return bits_count(set->word, MUSTER_WIRE_SET_WORDS);
}

#define TEXT_RESERVE sizeof ",16383-16383 and 16384 more"

uint32_t job_set_count(const struct job_set *set)
{
    return bits_count(set->word, JOB_SET_WORDS);
}

size_t job_set_list(const struct job_set *set, uint32_t *list)
{
    size_t count = 0;
    JOB_SET_FOR_EACH (rank, set)
        list[count++] = rank;
    return count;
}

struct job_set job_set_of_list(const uint32_t *list, size_t count)
{
    struct job_set set = { 0 };
    for (size_t i = 0; i < count; i++)
        if (list[i] < LIMIT_JOB_RANKS)
            job_set_put(&set, list[i], true);
    return set;
}

char *job_set_text(const struct job_set *set, char text[JOB_SET_TEXT_SIZE])
{
    size_t used = 0;
    uint32_t untold = job_set_count(set);
    text[0] = '\0';
    JOB_SET_FOR_EACH (rank, set) {
        if (used + TEXT_RESERVE > JOB_SET_TEXT_SIZE) {
            snprintf(text + used, JOB_SET_TEXT_SIZE - used, " and %u more", untold);
            break;
        }
        uint32_t last = rank;
        while (last + 1 < LIMIT_JOB_RANKS && job_set_has(set, last + 1))
            last++;
        used += (size_t)snprintf(text + used, JOB_SET_TEXT_SIZE - used, used ? ",%u" : "%u", rank);
        untold--;
        if (last > rank + 1) {
            used += (size_t)snprintf(text + used, JOB_SET_TEXT_SIZE - used, "-%u", last);
            untold -= last - rank;
            rank = last;
        }
    }
    return text;
}
