/* Sets of seats, which waits use, and sets of ranks, which users are shown. */
#ifndef COMMON_SHM_RANKS_H
#define COMMON_SHM_RANKS_H

#include <stdbool.h>
#include <stddef.h>

#include "proto/segment.h"

static inline bool bits_have(const uint64_t *words, uint32_t bit)
{
    return (words[bit / 64] >> (bit % 64)) & 1;
}

/* The index of the first set bit at or after `from`, or `end` if there is none. */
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

/* Seats */

static inline bool seat_set_has(const struct seat_set *set, seat_id seat)
{
    return bits_have(set->word, seat);
}

static inline void seat_set_add(struct seat_set *set, seat_id seat)
{
    set->word[seat / 64] |= 1ULL << (seat % 64);
}

static inline void seat_set_remove(struct seat_set *set, seat_id seat)
{
    set->word[seat / 64] &= ~(1ULL << (seat % 64));
}

static inline bool seat_set_is_empty(const struct seat_set *set)
{
    uint64_t any = 0;
    for (size_t i = 0; i < MUSTER_WIRE_SET_WORDS; i++)
        any |= set->word[i];
    return any == 0;
}

static inline seat_id seat_set_next(const struct seat_set *set, uint32_t from)
{
    return (seat_id)bits_next(set->word, from, NO_SEAT);
}

/* The loop's body may remove the current seat from the set. */
#define SEAT_SET_FOR_EACH(seat, set)                                                               \
    for (seat_id seat = seat_set_next(set, 0); (seat) < NO_SEAT;                                   \
         (seat) = seat_set_next(set, (seat) + 1))

/* Seats 0 to seats - 1. */
struct seat_set seat_set_full(uint32_t seats);

uint32_t seat_set_count(const struct seat_set *set);

/* Ranks */

static inline bool rank_set_has(const struct rank_set *set, rank_id rank)
{
    return bits_have(set->word, rank);
}

static inline void rank_set_put(struct rank_set *set, rank_id rank, bool is_member)
{
    uint64_t *word = &set->word[rank / 64];
    *word = (*word & ~(1ULL << (rank % 64))) | (uint64_t)is_member << (rank % 64);
}

static inline rank_id rank_set_next(const struct rank_set *set, uint32_t from)
{
    return (rank_id)bits_next(set->word, from, NO_RANK);
}

static inline bool rank_set_is_empty(const struct rank_set *set)
{
    return rank_set_next(set, 0) == NO_RANK;
}

#define RANK_SET_FOR_EACH(rank, set)                                                               \
    for (rank_id rank = rank_set_next(set, 0); (rank) < NO_RANK;                                   \
         (rank) = rank_set_next(set, (rank) + 1))

uint32_t rank_set_count(const struct rank_set *set);

/* Stores the set's ranks in `list`, in ascending order, and gives their count. */
size_t rank_set_list(const struct rank_set *set, uint32_t *list);

/* Numbers that are too large to be a rank are left out. */
struct rank_set rank_set_of_list(const uint32_t *list, size_t count);

/* Room for the text of any set of one host's ranks. */
#define RANK_SET_TEXT_SIZE 1024

/* Writes the set with runs folded, as in "0-5,7". What does not fit is counted: "0,2 and 9 more".
 * Returns text. */
char *rank_set_text(const struct rank_set *set, char text[RANK_SET_TEXT_SIZE]);

/* As rank_set_text(), with a noun in front: "rank 3" or "ranks 0-5,7". Returns text. */
#define RANK_SET_PHRASE_SIZE (RANK_SET_TEXT_SIZE + 8)
char *rank_set_phrase(const struct rank_set *set, char text[RANK_SET_PHRASE_SIZE]);

#endif
