/* Reads a seat while its rank runs. Every function ends in bounded time, whatever it finds. */
#include <linux/futex.h>
#include <stdio.h>
#include <string.h>

#include "common/shm/shm.h"

/* Ranks at full speed can overwrite a slot while it is being read, so the read is retried. A try
 * takes far less time than ranks need to go round a journal, so only a scribbled segment uses up
 * all tries. */
#define RECORD_TRIES 16

/* For words that publish no other data, and so need no order. */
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

enum seat_state observe_seat(const struct segment *s, seat_id seat)
{
    /* The mutex is read before the presence, so that a rank that is killed within muster_close()
     * counts as left, not dead. Both loads pair with the writes that end a seat (Linux's, and the
     * library's seat_release()): whoever sees a rank gone also sees its last arrival. The store of
     * OPEN in member_announce() likewise publishes the profile. */
    uint32_t futex = __atomic_load_n(&s->liveness[seat].mutex[0], __ATOMIC_ACQUIRE);
    uint32_t presence = __atomic_load_n(&s->liveness[seat].presence, __ATOMIC_ACQUIRE);
    if (presence == MUSTER_WIRE_LEFT)
        return SEAT_LEFT;
    if (presence == MUSTER_WIRE_LOST || (futex & FUTEX_OWNER_DIED))
        return SEAT_DEAD;
    if (presence == MUSTER_WIRE_OPEN)
        return SEAT_OPEN;
    return futex ? SEAT_OPENING : SEAT_UNUSED;
}

muster_code observe_gone(const struct segment *s, const struct seat_set *seats)
{
    muster_code code = MUSTER_OK;
    SEAT_SET_FOR_EACH (seat, seats)
        code = verdict_first_cause(code, seat_state_failure(observe_seat(s, seat)));
    return code;
}

struct seat_set observe_gone_seats(const struct segment *s)
{
    struct seat_set gone = { 0 };
    for (seat_id seat = 0; seat < s->shape.seats; seat++)
        if (seat_state_failure(observe_seat(s, seat)) != MUSTER_OK)
            seat_set_add(&gone, seat);
    return gone;
}

bool observe_all_opened(const struct segment *s)
{
    for (seat_id seat = 0; seat < s->shape.seats; seat++)
        if (observe_seat(s, seat) < SEAT_OPEN)
            return false;
    return true;
}

bool observe_has_cores(const struct segment *s, seat_id own)
{
    /* A launcher may bind each rank to one core, so what counts is all their cores together. */
    uint64_t cpus[SEGMENT_CPU_WORDS] = { 0 };
    uint32_t sharers = s->cluster != NULL; /* The daemon may be within the quota too. */
    for (seat_id seat = 0; seat < s->shape.seats; seat++) {
        for (size_t i = 0; i < SEGMENT_CPU_WORDS; i++)
            cpus[i] |= s->seat[seat].profile.cpus[i];
        sharers +=
            s->seat[seat].quota_cores && s->seat[seat].quota_cgroup == s->seat[own].quota_cgroup;
    }
    /* Spinners would use up a smaller quota, and Linux would throttle all who share it. */
    return bits_count(cpus, SEGMENT_CPU_WORDS) >= s->shape.seats &&
           (!s->seat[own].quota_cores || sharers <= s->seat[own].quota_cores);
}

struct seat_set observe_joining(const struct segment *s)
{
    struct seat_set joining = { 0 };
    if (observe_all_opened(s))
        return joining;
    /* The flag only shapes messages, so relaxed is enough. */
    for (seat_id seat = 0; seat < s->shape.seats; seat++)
        if (__atomic_load_n(&s->liveness[seat].joining, __ATOMIC_RELAXED) &&
            observe_seat(s, seat) == SEAT_OPEN)
            seat_set_add(&joining, seat);
    return joining;
}

static muster_mode seat_mode(const struct segment *s, seat_id seat)
{
    /* Pairs with the release store of the chosen mode, which publishes the note. */
    uint32_t mode = __atomic_load_n(&s->seat[seat].profile.mode, __ATOMIC_ACQUIRE);
    return mode < MUSTER_MODE_MIXED ? (muster_mode)mode : MUSTER_MODE_AUTO;
}

void observe_profile(const struct segment *s, seat_id seat, struct segment_profile *out)
{
    muster_mode mode = seat_mode(s, seat);
    copy_racing(out, &s->seat[seat].profile, sizeof *out);
    out->clock_error_ns = peek(&s->seat[seat].profile.clock_error_ns);
    out->mode = mode;
    out->gpu_pci[sizeof out->gpu_pci - 1] = '\0';
    out->note[mode == MUSTER_MODE_AUTO ? 0 : sizeof out->note - 1] = '\0';
}

muster_mode observe_mode(const struct segment *s)
{
    muster_mode common = MUSTER_MODE_AUTO;
    for (seat_id seat = 0; seat < s->shape.seats; seat++) {
        muster_mode mode = seat_mode(s, seat);
        if (mode != MUSTER_MODE_AUTO)
            common = common == MUSTER_MODE_AUTO || common == mode ? mode : MUSTER_MODE_MIXED;
    }
    return common;
}

struct event observe_latest(const struct segment *s, uint32_t channel, seat_id seat)
{
    const struct muster_wire_slot *slot = segment_record(s, channel, seat)->slot;
    struct event latest = { .number = s->shape.first_generation - 1 };
    for (int tries = 0; tries < RECORD_TRIES && !latest.stamp; tries++) {
        for (int parity = 0; parity < 2; parity++) {
            struct event seen;
            if (slot_observe(&slot[parity], &seen) && seen.number > latest.number)
                latest = seen;
        }
        if (!slot_stamp(&slot[s->shape.first_generation & 1]))
            break;
    }
    return latest;
}

struct seat_set observe_missing(const struct segment *s, uint32_t channel, uint64_t generation,
                                const struct seat_set *seats)
{
    struct seat_set missing = { 0 };
    SEAT_SET_FOR_EACH (seat, seats) {
        struct event latest = observe_latest(s, channel, seat);
        if (!latest.drops && latest.number < generation)
            seat_set_add(&missing, seat);
    }
    return missing;
}

bool observe_arrival(const struct segment *s, uint32_t channel, seat_id seat, uint64_t generation,
                     struct event *out)
{
    const struct muster_wire_entry *entry =
        &segment_journal(s, channel, seat)[generation & (s->journal_length - 1)];
    if (entry_observe(entry, generation, out))
        return true;
    /* A rank writes its record before its journal, so the arrival may be in the record only. If the
     * record has been overwritten by now, the journal has the arrival, so read that again. */
    struct event seen;
    if (slot_observe(&segment_record(s, channel, seat)->slot[generation & 1], &seen) &&
        seen.number == generation) {
        *out = seen;
        return true;
    }
    return entry_observe(entry, generation, out);
}

uint32_t observe_call(const struct segment *s, uint32_t channel, seat_id seat, uint64_t generation)
{
    const struct muster_wire_slot *slot = &segment_record(s, channel, seat)->slot[generation & 1];
    struct arrival arrival;
    uint32_t site;
    return slot_read_generation(slot, generation, &arrival, &site)
               ? muster_wire_call_id(arrival.stamp, arrival.label)
               : 0;
}

char *observe_bad_end(const struct segment *s, seat_id seat, char text[SEGMENT_END_TEXT_SIZE])
{
    struct failure_cause cause;
    copy_racing(&cause, &s->proposal[seat].cause, sizeof cause);
    /* Relaxed: the caller saw the rank gone through observe_seat(), whose loads acquire. */
    uint32_t status_after = __atomic_load_n(&s->seat[seat].exit_status_plus_one, __ATOMIC_RELAXED);
    text[0] = '\0';
    if (cause.reason[0])
        snprintf(text, SEGMENT_END_TEXT_SIZE, "\"%.*s\"", LIMIT_REASON, cause.reason);
    else if (status_after > 1)
        snprintf(text, SEGMENT_END_TEXT_SIZE, "exit status %u", status_after - 1);
    return text;
}

bool observe_good_end(const struct segment *s, seat_id seat)
{
    char unused[SEGMENT_END_TEXT_SIZE];
    /* The load is relaxed, as in observe_bad_end(). */
    return (observe_seat(s, seat) == SEAT_LEFT ||
            __atomic_load_n(&s->seat[seat].exit_status_plus_one, __ATOMIC_RELAXED)) &&
           !observe_bad_end(s, seat, unused)[0];
}

uint64_t observe_mark_count(const struct segment *s, seat_id seat, enum segment_mark_source source)
{
    return peek(&s->seat[seat].marks[source].count);
}

bool observe_mark(const struct segment *s, seat_id seat, enum segment_mark_source source,
                  uint64_t number, struct event *out)
{
    return entry_observe(&s->seat[seat].marks[source].entry[number % SEGMENT_MARKS], number, out);
}

bool observe_has_marks(const struct segment *s, seat_id seat)
{
    return observe_mark_count(s, seat, SEGMENT_MARKS_OF_HOST) ||
           observe_mark_count(s, seat, SEGMENT_MARKS_OF_GPU);
}

bool observe_site(const struct segment *s, seat_id seat, uint32_t id, struct segment_site *out)
{
    /* A sequence lock, whose writer is site_publish() in the library. The acquire load pairs with
     * the writer's last store, and the fence with the writer's fence after it clears the id. */
    const struct segment_site *site = &s->seat[seat].site[id % SEGMENT_SITES];
    if (id == 0 || __atomic_load_n(&site->id, __ATOMIC_ACQUIRE) != id)
        return false;
    copy_racing(out, site, sizeof *out);
    __atomic_thread_fence(__ATOMIC_ACQUIRE);
    out->label[sizeof out->label - 1] = '\0';
    out->file[sizeof out->file - 1] = '\0';
    return __atomic_load_n(&site->id, __ATOMIC_RELAXED) == id;
}

bool observe_is_enqueued(const struct segment *s, uint32_t channel, seat_id seat)
{
    const struct muster_wire_record *record = segment_record(s, channel, seat);
    return peek(&record->served) < peek(&record->enqueued);
}
