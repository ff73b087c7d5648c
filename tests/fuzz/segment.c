/* Scribbles on a segment as the input says, and then reads it in every way that the daemon does. */
#include <string.h>

#include "common/shm/shm.h"
#include "fuzz.h"

struct scribble {
    uint8_t kind;
    uint8_t seat;
    uint16_t place;
    uint32_t value;
};

/* Random bytes would never pass an arrival's check. */
static void arrival_forge(const struct segment *s, seat_id seat, struct scribble scribble)
{
    uint32_t channel = (scribble.place >> 8) % s->shape.channels;
    uint64_t number = s->shape.first_generation + (uint64_t)(int64_t)(int8_t)scribble.place;
    uint64_t stamp = (uint64_t)scribble.value << 32;
    uint32_t site = scribble.value & 3;
    slot_write(&segment_record(s, channel, seat)->slot[number & 1], number,
               (struct arrival){ .stamp = stamp }, site);
    entry_write(&segment_journal(s, channel, seat)[number % s->journal_length], number, stamp, 1,
                site);
    s->seat[seat].site[site].id = site;
}

static void scribble_apply(const struct segment *s, struct scribble scribble)
{
    seat_id seat = scribble.seat % s->shape.seats;
    const struct {
        void *start;
        size_t size;
    } parts[] = {
        { &s->header->verdict, sizeof s->header->verdict },
        { &s->liveness[seat], sizeof *s->liveness },
        { segment_record(s, 0, seat), sizeof *s->records },
        { &s->proposal[scribble.seat % (s->shape.seats + 1)], sizeof *s->proposal },
        { &s->seat[seat].profile, sizeof s->seat->profile },
        { s->seat[seat].site, 4 * sizeof *s->seat->site },
        { s->base, s->size },
    };
    size_t part = scribble.kind & 7;
    if (part == sizeof parts / sizeof *parts) {
        arrival_forge(s, seat, scribble);
        return;
    }
    uint32_t *words = parts[part].start;
    size_t count = parts[part].size / sizeof *words;
    size_t run = scribble.kind & 8 ? 128 : 1; /* A long run leaves text without its end. */
    for (size_t i = 0; i < run; i++)
        words[(scribble.place + i) % count] = scribble.value;
}

static void seats_check(const struct segment *s, const struct seat_set *seats)
{
    REQUIRE(seat_set_next(seats, s->shape.seats) == NO_SEAT);
}

static void seat_read(const struct segment *s, seat_id seat)
{
    struct segment_profile profile;
    struct event mark;
    observe_seat(s, seat);
    observe_profile(s, seat, &profile);
    REQUIRE(memchr(profile.note, 0, sizeof profile.note));
    REQUIRE(memchr(profile.gpu_pci, 0, sizeof profile.gpu_pci));
    observe_mark(s, seat, SEGMENT_MARKS_OF_HOST, observe_mark_count(s, seat, SEGMENT_MARKS_OF_HOST),
                 &mark);
}

static void channel_read(const struct segment *s, uint32_t channel)
{
    struct snapshot now;
    snapshot_take(s, channel, &now);
    seats_check(s, &now.members);
    seats_check(s, &now.missing);
    for (seat_id seat = 0; seat < s->shape.seats; seat++) {
        struct segment_site site;
        observe_is_enqueued(s, channel, seat);
        REQUIRE(!now.arrival[seat].stamp || now.arrival[seat].number == now.generation);
        if (observe_site(s, seat, now.arrival[seat].site, &site))
            REQUIRE(memchr(site.label, 0, sizeof site.label) &&
                    memchr(site.file, 0, sizeof site.file));
    }
}

static void verdict_check(const struct segment *s)
{
    struct verdict verdict;
    char text[VERDICT_TEXT_SIZE];
    if (!verdict_read(s, &verdict))
        return;
    REQUIRE(verdict.code != MUSTER_OK && verdict.failure.channel < s->shape.channels);
    REQUIRE(rank_set_next(&verdict.missing, shape_ranks(&s->shape)) == NO_RANK);
    for (const char *at = verdict_text(s, &verdict, "job", "name", text); *at; at++)
        REQUIRE((unsigned char)*at >= ' ');
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    if (size == 0)
        return 0;
    struct segment_shape shape = { .seats = 1 + (data[0] & 3U),
                                   .channels = 1 + (data[0] >> 2 & 1U),
                                   .first_generation = data[0] & 8 ? LIMIT_FIRST_GENERATION : 1 };
    if (data[0] & 16 && shape.seats > 1 && shape.channels == 1)
        shape.job_ranks = 300;
    /* From the heap, where AddressSanitizer guards both ends. */
    void *base = aligned_alloc(64, segment_size(&shape));
    REQUIRE(base);
    memset(base, 0, segment_size(&shape));
    struct segment s;
    segment_view(&s, base, &shape);
    for (size_t at = 1; at + sizeof(struct scribble) <= size; at += sizeof(struct scribble)) {
        struct scribble scribble;
        memcpy(&scribble, data + at, sizeof scribble);
        scribble_apply(&s, scribble);
    }
    REQUIRE(observe_mode(&s) <= MUSTER_MODE_MIXED);
    for (seat_id seat = 0; seat < shape.seats; seat++)
        seat_read(&s, seat);
    for (uint32_t channel = 0; channel < shape.channels; channel++)
        channel_read(&s, channel);
    verdict_collect(&s, verdict_daemon(&s));
    verdict_check(&s);
    verdict_abort(&s, verdict_daemon(&s), "reason");
    verdict_check(&s);
    free(base);
    return 0;
}
