/* Waits that carry a word, and the shuffles, votes and reductions that are built on them. */
#include <string.h>

#define MUSTER_NO_CALL_SITES
#include "client/client.h"

#define SIGN_BIT (1ULL << 63)

/* The words of one generation, copied out so that the handle is free again. */
struct words {
    /* How many words `of` has. A plain loop over them is several times as fast as one over
     * `members`. */
    uint32_t seats;
    struct seat_set members;
    uint64_t of[LIMIT_SEATS]; /* 0 for a rank that is no member. */
    bool spans_hosts;         /* If so, `seats` is 0, and `reductions` holds the answer. */
    struct muster_wire_reductions reductions;
};

static muster_code single_words_check(const muster_barrier *b)
{
    return handle_check_one_host(b, "single ranks' words and ballots");
}

static muster_code words_gather(muster_barrier *b, uint32_t call, const char *label, uint64_t word,
                                const void *out, struct words *words, muster_result *result)
{
    words->seats = 0;
    words->members = (struct seat_set){ 0 };
    words->spans_hosts = false;
    if (!out)
        return error_set_no_place("answer");
    muster_code code = handle_enter(b);
    if (code != MUSTER_OK)
        return code;
    struct arrival_request arrival = { .word = word, .has_word = true };
    /* Relaxed: see muster_at(). */
    code = site_tag(&b->member->sites, label, __atomic_load_n(&b->next_file, __ATOMIC_RELAXED),
                    __atomic_load_n(&b->next_line, __ATOMIC_RELAXED), &arrival.tag);
    __atomic_store_n(&b->next_file, NULL, __ATOMIC_RELAXED);
    arrival.tag.label |= (uint64_t)call << MUSTER_WIRE_CALL_SHIFT;
    if (code == MUSTER_OK)
        code = wait_whole(b, &arrival, result);
    words->spans_hosts = code == MUSTER_OK && b->member->segment.cluster;
    if (words->spans_hosts) {
        words->reductions = b->member->segment.cluster->reductions[b->generation & 1];
    } else if (code == MUSTER_OK) {
        words->seats = b->member->settings.shape.seats;
        words->members = b->members; /* Without those that dropped just now. */
    }
    for (seat_id seat = 0; seat < words->seats; seat++)
        words->of[seat] = seat_set_has(&words->members, seat) ? b->arrivals[seat].word : 0;
    return handle_leave(b, code);
}

static muster_code room_check(const muster_barrier *b, size_t count, uint32_t ranks_in_each)
{
    muster_code code = single_words_check(b);
    if (code != MUSTER_OK)
        return code;
    uint32_t needed = (b->member->settings.shape.seats + ranks_in_each - 1) / ranks_in_each;
    if (count < needed)
        return error_set(MUSTER_E_INVALID, "there is room for %zu words; give room for %u", count,
                         needed);
    return MUSTER_OK;
}

muster_barrier *muster_at(muster_barrier *barrier, const char *file, int line)
{
    /* Relaxed: words_gather() reads these on this same thread. A second thread that used the handle
     * at once would be refused by handle_enter(). */
    if (barrier) {
        __atomic_store_n(&barrier->next_file, file, __ATOMIC_RELAXED);
        __atomic_store_n(&barrier->next_line, line, __ATOMIC_RELAXED);
    }
    return barrier;
}

muster_code words_for_split(muster_barrier *b, uint64_t word, uint64_t *words,
                            muster_result *result)
{
    struct words all;
    muster_code code =
        words_gather(b, MUSTER_WIRE_SPLIT, "muster_split", word, words, &all, result);
    const struct segment *s = &b->member->segment;
    for (rank_id rank = 0; code == MUSTER_OK && rank < shape_ranks(&s->shape); rank++)
        words[rank] = all.spans_hosts ? s->job_rank[rank].split_word : all.of[rank];
    return code;
}

muster_code muster_exchange(muster_barrier *barrier, const char *label, uint64_t word,
                            uint64_t *words, size_t count, muster_result *result)
{
    struct words all;
    if (result)
        *result = (muster_result){ 0 };
    muster_code code = room_check(barrier, count, 1);
    if (code == MUSTER_OK)
        code = words_gather(barrier, MUSTER_WIRE_EXCHANGE, label, word, words, &all, result);
    if (code == MUSTER_OK)
        memcpy(words, all.of, all.seats * sizeof *words);
    return code;
}

/* Gives the word of rank (own rank ^ mask) + step, or the caller's own word if there is no such
 * rank. */
static muster_code shuffle_relative(muster_barrier *b, uint32_t call, uint64_t word, uint32_t mask,
                                    int64_t step, uint64_t *out)
{
    struct words all;
    muster_code code = single_words_check(b);
    if (code == MUSTER_OK)
        code = words_gather(b, call, NULL, word, out, &all, NULL);
    if (code != MUSTER_OK)
        return code;
    int64_t source = (int64_t)(b->member->settings.seat ^ mask) + step;
    bool exists = source >= 0 && source < all.seats;
    *out = exists ? all.of[source] : word;
    return MUSTER_OK;
}

static muster_code word_pick(muster_barrier *barrier, uint32_t call, uint64_t word, int32_t source,
                             uint64_t *out)
{
    muster_code code = single_words_check(barrier);
    if (code != MUSTER_OK)
        return code;
    const struct settings *settings = &barrier->member->settings;
    if (source < 0 || (uint32_t)source >= settings->shape.seats)
        return error_set(MUSTER_E_INVALID, "source %d is out of range; use 0 to %u", source,
                         settings->shape.seats - 1);
    return shuffle_relative(barrier, call, word, settings->seat, source, out);
}

muster_code muster_shuffle(muster_barrier *barrier, uint64_t word, int32_t source, uint64_t *out)
{
    return word_pick(barrier, MUSTER_WIRE_SHUFFLE, word, source, out);
}

muster_code muster_broadcast(muster_barrier *barrier, uint64_t word, int32_t source, uint64_t *out)
{
    return word_pick(barrier, MUSTER_WIRE_BROADCAST | (uint32_t)source << 8, word, source, out);
}

muster_code muster_shuffle_up(muster_barrier *barrier, uint64_t word, uint32_t distance,
                              uint64_t *out)
{
    return shuffle_relative(barrier, MUSTER_WIRE_SHUFFLE_UP, word, 0, -(int64_t)distance, out);
}

muster_code muster_shuffle_down(muster_barrier *barrier, uint64_t word, uint32_t distance,
                                uint64_t *out)
{
    return shuffle_relative(barrier, MUSTER_WIRE_SHUFFLE_DOWN, word, 0, distance, out);
}

muster_code muster_shuffle_xor(muster_barrier *barrier, uint64_t word, uint32_t mask, uint64_t *out)
{
    return shuffle_relative(barrier, MUSTER_WIRE_SHUFFLE_XOR, word, mask, 0, out);
}

/* Waits, and gives the largest of word ^ flip over all members. The choice of `flip` makes that a
 * maximum, a minimum or a test for equality. */
static muster_code largest_find(muster_barrier *b, uint32_t call, uint64_t word, uint64_t flip,
                                const void *out, uint64_t *largest)
{
    struct words all;
    muster_code code = words_gather(b, call, NULL, word, out, &all, NULL);
    uint64_t found = all.spans_hosts ? muster_wire_largest(&all.reductions, flip) : 0;
    for (seat_id seat = 0; seat < all.seats; seat++)
        if (seat_set_has(&all.members, seat) && (all.of[seat] ^ flip) > found)
            found = all.of[seat] ^ flip;
    *largest = found;
    return code;
}

muster_code muster_any(muster_barrier *barrier, int vote, int *out)
{
    uint64_t largest;
    muster_code code = largest_find(barrier, MUSTER_WIRE_ANY, vote != 0, 0, out, &largest);
    if (code == MUSTER_OK)
        *out = largest != 0;
    return code;
}

/* Whether every rank's word is `wanted`. */
static muster_code all_equal(muster_barrier *b, uint32_t call, uint64_t word, uint64_t wanted,
                             int *out)
{
    uint64_t largest;
    muster_code code = largest_find(b, call, word, wanted, out, &largest);
    if (code == MUSTER_OK)
        *out = largest == 0;
    return code;
}

muster_code muster_all(muster_barrier *barrier, int vote, int *out)
{
    return all_equal(barrier, MUSTER_WIRE_ALL, vote != 0, 1, out);
}

muster_code muster_match_all(muster_barrier *barrier, uint64_t word, int *out)
{
    return all_equal(barrier, MUSTER_WIRE_MATCH_ALL, word, word, out);
}

static muster_code equals_find(muster_barrier *b, uint32_t call, uint64_t word, uint64_t wanted,
                               uint64_t *bits, size_t count)
{
    struct words all;
    muster_code code = room_check(b, count, 64);
    if (code == MUSTER_OK)
        code = words_gather(b, call, NULL, word, bits, &all, NULL);
    if (code != MUSTER_OK)
        return code;
    memset(bits, 0, count * sizeof *bits);
    SEAT_SET_FOR_EACH (seat, &all.members)
        bits[seat / 64] |= (uint64_t)(all.of[seat] == wanted) << (seat % 64);
    return MUSTER_OK;
}

muster_code muster_ballot(muster_barrier *barrier, int vote, uint64_t *bits, size_t count)
{
    return equals_find(barrier, MUSTER_WIRE_BALLOT, vote != 0, 1, bits, count);
}

muster_code muster_match_any(muster_barrier *barrier, uint64_t word, uint64_t *bits, size_t count)
{
    return equals_find(barrier, MUSTER_WIRE_MATCH_ANY, word, word, bits, count);
}

muster_code muster_sum(muster_barrier *barrier, int64_t value, int64_t *out)
{
    struct words all;
    muster_code code =
        words_gather(barrier, MUSTER_WIRE_SUM, NULL, (uint64_t)value, out, &all, NULL);
    uint64_t sum = all.spans_hosts ? all.reductions.sum : 0;
    for (seat_id seat = 0; seat < all.seats; seat++)
        sum += all.of[seat];
    if (code == MUSTER_OK)
        *out = (int64_t)sum;
    return code;
}

static muster_code extreme_find(muster_barrier *b, uint32_t call, int64_t value, uint64_t flip,
                                int64_t *out)
{
    uint64_t largest;
    muster_code code = largest_find(b, call, (uint64_t)value, flip, out, &largest);
    if (code == MUSTER_OK)
        *out = (int64_t)(largest ^ flip);
    return code;
}

muster_code muster_min(muster_barrier *barrier, int64_t value, int64_t *out)
{
    return extreme_find(barrier, MUSTER_WIRE_MIN, value, ~SIGN_BIT, out);
}

muster_code muster_max(muster_barrier *barrier, int64_t value, int64_t *out)
{
    return extreme_find(barrier, MUSTER_WIRE_MAX, value, SIGN_BIT, out);
}
