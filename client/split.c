/* Splitting a barrier's ranks into groups. */
#include <inttypes.h>
#include <stdio.h>

#define MUSTER_NO_CALL_SITES
#include "client/client.h"

/* The word that a rank sends in a split. The high half is the colour plus one, so 0 means no group,
 * and a rank that has dropped, whose word reads as 0, is in none. The low half is the key with its
 * sign bit flipped, so that a group's words sort by key. */
static uint64_t word_make(int32_t colour, int32_t key)
{
    return (uint64_t)((uint32_t)colour + 1) << 32 | ((uint32_t)key ^ 0x80000000U);
}

static uint32_t word_group(uint64_t word)
{
    return (uint32_t)(word >> 32);
}

static bool is_first_of_group(const uint64_t *words, seat_id seat)
{
    for (seat_id earlier = 0; earlier < seat; earlier++)
        if (word_group(words[earlier]) == word_group(words[seat]))
            return false;
    return word_group(words[seat]) != 0;
}

static seat_id seat_in_group(const uint64_t *words, uint32_t seats, seat_id seat)
{
    uint32_t before = 0;
    for (seat_id other = 0; other < seats; other++)
        before += word_group(words[other]) == word_group(words[seat]) &&
                  (words[other] < words[seat] || (words[other] == words[seat] && other < seat));
    return before;
}

static muster_code group_place(struct settings *settings, const uint64_t *words)
{
    uint64_t own = words[settings->seat];
    int32_t rank = (int32_t)seat_in_group(words, settings->shape.seats, settings->seat);
    int32_t ranks = 0;
    settings->group = settings->groups = 0;
    for (seat_id other = 0; other < settings->shape.seats; other++) {
        ranks += word_group(words[other]) == word_group(own);
        if (is_first_of_group(words, other)) {
            settings->groups++;
            settings->group += word_group(words[other]) < word_group(own);
        }
    }
    return settings_place(settings, rank, ranks);
}

/* Appends a suffix to the parent's name. No two barriers share an incarnation, so the suffix alone
 * is unique. The parent's name is only for people. */
static void group_name(struct settings *settings, const muster_barrier *parent, int32_t colour,
                       uint64_t generation)
{
    char suffix[80];
    snprintf(suffix, sizeof suffix, "/%d@%" PRIx64 ".%u.%" PRIu64, colour,
             parent->member->connection.incarnation, parent->channel, generation);
    name_append(settings->name, suffix);
}

/* Waits until the group's other ranks have opened it. A rank that dies or closes between the
 * split's wait and its open leaves no trace in the group's segment, but only in the parent's. So
 * its partners watch its seat in the parent, and mark its seat in the group as gone. */
static muster_code partners_await(muster_barrier *parent, const uint64_t *words,
                                  const struct segment *group)
{
    const struct member *m = parent->member;
    uint32_t seats = m->settings.shape.seats;
    uint64_t until_ms = uptime_ms() + handle_timeout_ms(parent);
    for (uint64_t sleep_ns = 0; !observe_all_opened(group) && !verdict_is_set(group);) {
        bool is_anyone_gone = false;
        for (seat_id seat = 0; seat < seats; seat++) {
            enum seat_state state = observe_seat(&m->segment, seat);
            if (state > SEAT_OPEN && word_group(words[seat]) == word_group(words[m->settings.seat]))
                is_anyone_gone |=
                    segment_mark_gone(group, seat_in_group(words, seats, seat),
                                      state == SEAT_LEFT ? MUSTER_WIRE_LEFT : MUSTER_WIRE_LOST);
        }
        if (is_anyone_gone || uptime_ms() > until_ms || verdict_is_set(&m->segment))
            break;
        if (barrier_takes_cancel(parent))
            return error_set(MUSTER_E_CANCELLED, "the split of %s/%s was cancelled",
                             m->settings.job, m->settings.name);
        clock_sleep(sleep_ns = barrier_before_sleep(parent, WAIT_POLICY_UNKNOWN, sleep_ns));
    }
    return MUSTER_OK;
}

muster_code muster_split(muster_barrier *barrier, int32_t colour, int32_t key,
                         muster_barrier **group)
{
    if (!group)
        return error_set_no_place("handle");
    *group = NULL;
    if (colour < MUSTER_NO_GROUP)
        return error_set(MUSTER_E_INVALID,
                         "colour %d is negative; use 0 or more, or MUSTER_NO_GROUP", colour);
    uint64_t words[LIMIT_SEATS];
    muster_result result;
    muster_code code = words_exchange(barrier, MUSTER_WIRE_SPLIT, "muster_split",
                                      word_make(colour, key), words, LIMIT_SEATS, &result);
    if (code != MUSTER_OK || colour == MUSTER_NO_GROUP)
        return code;

    struct settings settings = member_settings(barrier->member);
    settings.after_incarnation = 0;
    settings.family = (struct family){ 0 }; /* The group's name is unique, so it needs no family. */
    settings.shape.first_generation = 1;
    group_name(&settings, barrier, colour, result.generation);
    code = group_place(&settings, words);
    if (code == MUSTER_OK)
        code = member_open_like(barrier->member, &settings, group);
    if (code == MUSTER_OK)
        code = partners_await(barrier, words, &(*group)->member->segment);
    if (code != MUSTER_OK) {
        muster_close(*group);
        *group = NULL;
    }
    return code;
}
