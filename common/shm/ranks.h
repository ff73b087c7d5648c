/* A set of one host's ranks, by their seats. */
#ifndef COMMON_SHM_RANKS_H
#define COMMON_SHM_RANKS_H

#include <stdbool.h>
#include <stddef.h>

#include "proto/limit.h"

struct rank_set {
    uint64_t word[MUSTER_WIRE_SET_WORDS];
};

/* These three serve other sets of bits too. */
static inline bool bits_have(const uint64_t *words, uint32_t bit)
{
    return (words[bit / 64] >> (bit % 64)) & 1;
}

static inline uint32_t bits_next(const uint64_t *words, uint32_t from, uint32_t end)
{
    for (; from < end; from = (from | 63) + 1) {
        uint64_t rest = words[from / 64] >> (from % 64);
        if (rest)
            return from + (uint32_t)__builtin_ctzll(rest);
    }
    return end;
}

uint32_t bits_count(const uint64_t *words, size_t count);

static inline bool rank_set_has(const struct rank_set *set, uint32_t rank)
{
    return bits_have(set->word, rank);
}

static inline void rank_set_add(struct rank_set *set, uint32_t rank)
{
    set->word[rank / 64] |= 1ULL << (rank % 64);
}

static inline void rank_set_remove(struct rank_set *set, uint32_t rank)
{
    set->word[rank / 64] &= ~(1ULL << (rank % 64));
}

static inline bool rank_set_is_empty(const struct rank_set *set)
{
    uint64_t any = 0;
    for (size_t i = 0; i < MUSTER_WIRE_SET_WORDS; i++)
        any |= set->word[i];
    return any == 0;
}

/* The lowest member that is at least `from`, or LIMIT_RANKS. */
static inline uint32_t rank_set_next(const struct rank_set *set, uint32_t from)
{
    return bits_next(set->word, from, LIMIT_RANKS);
}

/* The body may remove the rank at hand. */
#define RANK_SET_FOR_EACH(rank, set)                                                               \
    for (uint32_t rank = rank_set_next(set, 0); (rank) < LIMIT_RANKS;                              \
         (rank) = rank_set_next(set, (rank) + 1))

/* Ranks 0 to ranks - 1. */
struct rank_set rank_set_full(uint32_t ranks);

uint32_t rank_set_count(const struct rank_set *set);

/* A set of a job's ranks, as users are shown it. Across hosts it holds more than a rank_set can,
 * which is for the seats of one host and is what waits use. */

#define JOB_SET_WORDS (LIMIT_JOB_RANKS / 64)

/* Room for the text of any set of one host's ranks. */
#define JOB_SET_TEXT_SIZE 1024

struct job_set {
    uint64_t word[JOB_SET_WORDS];
};

static inline bool job_set_has(const struct job_set *set, uint32_t rank)
{
    return bits_have(set->word, rank);
}

static inline void job_set_put(struct job_set *set, uint32_t rank, bool is_member)
{
    uint64_t *word = &set->word[rank / 64];
    *word = (*word & ~(1ULL << (rank % 64))) | (uint64_t)is_member << (rank % 64);
}

/* The lowest member that is at least `from`, or LIMIT_JOB_RANKS. */
static inline uint32_t job_set_next(const struct job_set *set, uint32_t from)
{
    return bits_next(set->word, from, LIMIT_JOB_RANKS);
}

static inline bool job_set_is_empty(const struct job_set *set)
{
    return job_set_next(set, 0) == LIMIT_JOB_RANKS;
}

#define JOB_SET_FOR_EACH(rank, set)                                                                \
    for (uint32_t rank = job_set_next(set, 0); (rank) < LIMIT_JOB_RANKS;                           \
         (rank) = job_set_next(set, (rank) + 1))

uint32_t job_set_count(const struct job_set *set);

/* Stores the members in ascending order, and gives their count. */
size_t job_set_list(const struct job_set *set, uint32_t *list);

/* Numbers that are no rank of any job are left out. */
struct job_set job_set_of_list(const uint32_t *list, size_t count);

/* Writes the set with runs folded, as in "0-5,7". What does not fit is counted: "0,2 and 9 more".
 * Returns text. */
char *job_set_text(const struct job_set *set, char text[JOB_SET_TEXT_SIZE]);

#endif
