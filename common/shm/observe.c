#include <stdio.h>
#include <string.h>

#include "common/shm/shm.h"

/* Ranks at full speed can overwrite what is being read. Each retry takes well under the time that
 * they need to go round a journal, so only a scribbled segment uses them all. */
#define RECORD_TRIES 16
#define SNAPSHOT_TRIES 8

/* For words that are checked against each other after reading, or that stand alone. No order is
 * needed for either. */
static uint64_t peek(const uint64_t *word)
{
    return __atomic_load_n(word, __ATOMIC_RELAXED);
}

/* Copies memory that its writer may be changing. The caller decides whether to trust the copy. */
static void copy_racing(void *to, const void *from, size_t size)
{
    for (size_t at = 0; at < size; at += sizeof(uint32_t)) {
        uint32_t word =
            __atomic_load_n((const uint32_t *)from + at / sizeof word, __ATOMIC_RELAXED);
        memcpy((char *)to + at, &word, sizeof word);
    }
}

enum seat_state observe_seat(const struct segment *s, uint32_t rank)
{
    /* The mutex is read first, so a rank that is killed within muster_close() has left. Both loads
     * pair with the writes that end a seat (Linux's, and keeper.c's): whoever sees a rank gone also
     * sees its last arrival. OPEN likewise publishes the profile. */
    uint32_t futex = __atomic_load_n(&s->pulse[rank].mutex[0], __ATOMIC_ACQUIRE);
    uint32_t presence = __atomic_load_n(&s->pulse[rank].presence, __ATOMIC_ACQUIRE);
    if (presence == MUSTER_WIRE_LEFT)
        return SEAT_LEFT;
    if (presence == MUSTER_WIRE_LOST || (futex & MUSTER_WIRE_OWNER_DIED))
        return SEAT_DEAD;
    if (presence == MUSTER_WIRE_OPEN)
        return SEAT_OPEN;
    return futex ? SEAT_OPENING : SEAT_UNUSED;
}

bool observe_all_opened(const struct segment *s)
{
    for (uint32_t rank = 0; rank < s->shape.ranks; rank++)
        if (observe_seat(s, rank) < SEAT_OPEN)
            return false;
    return true;
}

struct rank_set observe_joining(const struct segment *s)
{
    struct rank_set joining = { 0 };
    if (observe_all_opened(s))
        return joining;
    /* The flag only shapes messages, so relaxed is enough. */
    for (uint32_t rank = 0; rank < s->shape.ranks; rank++)
        if (__atomic_load_n(&s->pulse[rank].joining, __ATOMIC_RELAXED) &&
            observe_seat(s, rank) == SEAT_OPEN)
            rank_set_add(&joining, rank);
    return joining;
}

static muster_mode seat_mode(const struct segment *s, uint32_t rank)
{
    /* Pairs with the release store of the chosen mode, which publishes the note. */
    uint32_t mode = __atomic_load_n(&s->seat[rank].profile.mode, __ATOMIC_ACQUIRE);
    return mode < MUSTER_MODE_MIXED ? (muster_mode)mode : MUSTER_MODE_AUTO;
}

void observe_profile(const struct segment *s, uint32_t rank, struct segment_profile *out)
{
    muster_mode mode = seat_mode(s, rank);
    copy_racing(out, &s->seat[rank].profile, sizeof *out);
    out->clock_error_ns = peek(&s->seat[rank].profile.clock_error_ns);
    out->mode = mode;
    out->gpu_pci[sizeof out->gpu_pci - 1] = '\0';
    out->note[mode == MUSTER_MODE_AUTO ? 0 : sizeof out->note - 1] = '\0';
}

muster_mode observe_mode(const struct segment *s)
{
    muster_mode common = MUSTER_MODE_AUTO;
    for (uint32_t rank = 0; rank < s->shape.ranks; rank++) {
        muster_mode mode = seat_mode(s, rank);
        if (mode != MUSTER_MODE_AUTO)
            common = common == MUSTER_MODE_AUTO || common == mode ? mode : MUSTER_MODE_MIXED;
    }
    return common;
}

static bool sighting_accept(uint64_t stamp, uint64_t time_ns, uint64_t number, uint64_t check,
                            struct sighting *out)
{
    uint32_t site = (uint32_t)(check & MUSTER_WIRE_SITE_MASK);
    if (!(stamp & MUSTER_WIRE_STAMP_MASK) ||
        check != muster_wire_check(stamp, time_ns, number, site))
        return false;
    *out = (struct sighting){ .number = number,
                              .stamp = stamp & MUSTER_WIRE_STAMP_MASK,
                              .time_ns = time_ns,
                              .site = site,
                              .drops = (stamp & MUSTER_WIRE_DROPS) != 0 };
    return true;
}

static bool slot_read(const struct muster_wire_slot *slot, struct sighting *out)
{
    return sighting_accept(peek(&slot->stamp), 0, peek(&slot->generation), peek(&slot->check), out);
}

static bool entry_read(const struct muster_wire_entry *entry, uint64_t number, struct sighting *out)
{
    return sighting_accept(peek(&entry->stamp), peek(&entry->time_ns), number, peek(&entry->check),
                           out);
}

struct sighting observe_latest(const struct segment *s, uint32_t channel, uint32_t rank)
{
    const struct muster_wire_slot *slot = segment_record(s, channel, rank)->slot;
    struct sighting latest = { .number = s->shape.first_generation - 1 };
    for (int tries = 0; tries < RECORD_TRIES && !latest.stamp; tries++) {
        for (int parity = 0; parity < 2; parity++) {
            struct sighting seen;
            if (slot_read(&slot[parity], &seen) && seen.number > latest.number)
                latest = seen;
        }
        if (!peek(&slot[s->shape.first_generation & 1].stamp))
            break;
    }
    return latest;
}

bool observe_arrival(const struct segment *s, uint32_t channel, uint32_t rank, uint64_t generation,
                     struct sighting *out)
{
    const struct muster_wire_entry *entry =
        &segment_journal(s, channel, rank)[generation & (s->journal_length - 1)];
    if (entry_read(entry, generation, out))
        return true;
    /* The record is written first. If it has moved on since, the journal has caught up. */
    struct sighting seen;
    if (slot_read(&segment_record(s, channel, rank)->slot[generation & 1], &seen) &&
        seen.number == generation) {
        *out = seen;
        return true;
    }
    return entry_read(entry, generation, out);
}

uint32_t observe_call(const struct segment *s, uint32_t channel, uint32_t rank, uint64_t generation)
{
    const struct muster_wire_slot *slot = &segment_record(s, channel, rank)->slot[generation & 1];
    uint64_t stamp = peek(&slot->stamp);
    if (peek(&slot->generation) != generation)
        return 0;
    return muster_wire_call_after(stamp,
                                  stamp & MUSTER_WIRE_HAS_CARGO ? peek(&slot->cargo.label) : 0);
}

char *observe_bad_end(const struct segment *s, uint32_t rank, char text[SEGMENT_END_TEXT_SIZE])
{
    struct segment_cause cause;
    copy_racing(&cause, &s->proposal[rank].cause, sizeof cause);
    /* The caller's observe_seat() has ordered this. */
    uint32_t status_after = __atomic_load_n(&s->seat[rank].exit_status_after, __ATOMIC_RELAXED);
    text[0] = '\0';
    if (cause.reason[0])
        snprintf(text, SEGMENT_END_TEXT_SIZE, "\"%.*s\"", LIMIT_REASON, cause.reason);
    else if (status_after > 1)
        snprintf(text, SEGMENT_END_TEXT_SIZE, "exit status %u", status_after - 1);
    return text;
}

bool observe_good_end(const struct segment *s, uint32_t rank)
{
    char unused[SEGMENT_END_TEXT_SIZE];
    /* Relaxed, as above. */
    return (observe_seat(s, rank) == SEAT_LEFT ||
            __atomic_load_n(&s->seat[rank].exit_status_after, __ATOMIC_RELAXED)) &&
           !observe_bad_end(s, rank, unused)[0];
}

uint64_t observe_mark_count(const struct segment *s, uint32_t rank, enum segment_mark_source source)
{
    return peek(&s->seat[rank].marks[source].count);
}

bool observe_mark(const struct segment *s, uint32_t rank, enum segment_mark_source source,
                  uint64_t number, struct sighting *out)
{
    return entry_read(&s->seat[rank].marks[source].entry[number % SEGMENT_MARKS], number, out);
}

bool observe_has_marks(const struct segment *s, uint32_t rank)
{
    return observe_mark_count(s, rank, SEGMENT_MARKS_OF_HOST) ||
           observe_mark_count(s, rank, SEGMENT_MARKS_OF_GPU);
}

bool observe_site(const struct segment *s, uint32_t rank, uint32_t id, struct segment_site *out)
{
    /* A sequence lock, whose writer is site_publish() in the library. The acquire load pairs with
     * its last store, and the fence with the one after it clears the id. */
    const struct segment_site *site = &s->seat[rank].site[id % SEGMENT_SITES];
    if (id == 0 || __atomic_load_n(&site->id, __ATOMIC_ACQUIRE) != id)
        return false;
    copy_racing(out, site, sizeof *out);
    __atomic_thread_fence(__ATOMIC_ACQUIRE);
    out->label[sizeof out->label - 1] = '\0';
    out->file[sizeof out->file - 1] = '\0';
    return __atomic_load_n(&site->id, __ATOMIC_RELAXED) == id;
}

bool observe_is_enqueued(const struct segment *s, uint32_t channel, uint32_t rank)
{
    const struct muster_wire_record *record = segment_record(s, channel, rank);
    return peek(&record->served) < peek(&record->enqueued);
}

/* The generation that someone waits at, or else the last complete one. */
static uint64_t generation_at_hand(const struct sighting *latest, uint32_t ranks)
{
    uint64_t lowest = UINT64_MAX;
    uint64_t highest = 0;
    for (uint32_t rank = 0; rank < ranks; rank++) {
        if (!latest[rank].drops && latest[rank].number < lowest)
            lowest = latest[rank].number;
        if (latest[rank].number > highest)
            highest = latest[rank].number;
    }
    return highest > lowest ? lowest + 1 : highest;
}

/* Ranks are read one after another while they run. So this settles on a generation first, and then
 * looks up each rank's arrival there. False if one had been overwritten. */
static bool snapshot_try(const struct segment *s, uint32_t channel, struct snapshot *out)
{
    uint32_t ranks = s->shape.ranks;
    bool is_whole = true;
    for (uint32_t rank = 0; rank < ranks; rank++)
        out->arrival[rank] = observe_latest(s, channel, rank);
    out->generation = generation_at_hand(out->arrival, ranks);
    out->members = out->missing = (struct rank_set){ 0 };

    for (uint32_t rank = 0; rank < ranks; rank++) {
        struct sighting latest = out->arrival[rank];
        out->arrival[rank] = (struct sighting){ 0 };
        if (latest.drops && latest.number < out->generation)
            continue;
        rank_set_add(&out->members, rank);
        if (observe_arrival(s, channel, rank, out->generation, &out->arrival[rank]))
            continue;
        rank_set_add(&out->missing, rank);
        latest = observe_latest(s, channel, rank);
        if (latest.stamp && latest.number >= out->generation)
            is_whole = false;
    }
    out->is_complete = rank_set_is_empty(&out->missing);
    return is_whole;
}

void observe_snapshot(const struct segment *s, uint32_t channel, struct snapshot *out)
{
    for (int tries = 0; tries < SNAPSHOT_TRIES; tries++)
        if (snapshot_try(s, channel, out))
            return;
}
