/* Scribbles on a segment as the input says, and then reads it in every way that the daemon does. */
#include <string.h>

#include "common/shm/shm.h"
#include "fuzz.h"

struct stroke {
    uint8_t kind;
    uint8_t rank;
    uint16_t place;
    uint32_t value;
};

/* Random bytes would never pass an arrival's check. */
static void arrival_forge(const struct segment *s, uint32_t rank, struct stroke stroke)
{
    uint32_t channel = (stroke.place >> 8) % s->shape.channels;
    uint64_t number = s->shape.first_generation + (uint64_t)(int64_t)(int8_t)stroke.place;
    uint64_t stamp = (uint64_t)stroke.value << 32;
    uint32_t site = stroke.value & 3;
    segment_record(s, channel, rank)->slot[number & 1] = (struct muster_wire_slot){
        .stamp = stamp, .generation = number, .check = muster_wire_check(stamp, 0, number, site)
    };
    segment_journal(s, channel, rank)[number % s->journal_length] =
        (struct muster_wire_entry){ stamp, 1, number, muster_wire_check(stamp, 1, number, site) };
    s->seat[rank].site[site].id = site;
}

static void stroke_apply(const struct segment *s, struct stroke stroke)
{
    uint32_t rank = stroke.rank % s->shape.seats;
    const struct {
        void *start;
        size_t size;
    } parts[] = {
        { &s->header->verdict, sizeof s->header->verdict },
        { &s->liveness[rank], sizeof *s->liveness },
        { segment_record(s, 0, rank), sizeof *s->records },
        { &s->proposal[stroke.rank % (s->shape.seats + 1)], sizeof *s->proposal },
        { &s->seat[rank].profile, sizeof s->seat->profile },
        { s->seat[rank].site, 4 * sizeof *s->seat->site },
        { s->base, s->size },
    };
    size_t part = stroke.kind & 7;
    if (part == sizeof parts / sizeof *parts) {
        arrival_forge(s, rank, stroke);
        return;
    }
    uint32_t *words = parts[part].start;
    size_t count = parts[part].size / sizeof *words;
    size_t run = stroke.kind & 8 ? 128 : 1; /* A long run leaves text without its end. */
    for (size_t i = 0; i < run; i++)
        words[(stroke.place + i) % count] = stroke.value;
}

static void ranks_check(const struct segment *s, const struct seat_set *ranks)
{
    REQUIRE(seat_set_next(ranks, s->shape.seats) == LIMIT_SEATS);
}

static void seat_read(const struct segment *s, uint32_t rank)
{
    struct segment_profile profile;
    struct event mark;
    observe_seat(s, rank);
    observe_profile(s, rank, &profile);
    REQUIRE(memchr(profile.note, 0, sizeof profile.note));
    REQUIRE(memchr(profile.gpu_pci, 0, sizeof profile.gpu_pci));
    observe_mark(s, rank, SEGMENT_MARKS_OF_HOST, observe_mark_count(s, rank, SEGMENT_MARKS_OF_HOST),
                 &mark);
}

static void channel_read(const struct segment *s, uint32_t channel)
{
    struct snapshot now;
    snapshot_take(s, channel, &now);
    ranks_check(s, &now.members);
    ranks_check(s, &now.missing);
    for (uint32_t rank = 0; rank < s->shape.seats; rank++) {
        struct segment_site site;
        observe_is_enqueued(s, channel, rank);
        REQUIRE(!now.arrival[rank].stamp || now.arrival[rank].number == now.generation);
        if (observe_site(s, rank, now.arrival[rank].site, &site))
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
    REQUIRE(rank_set_next(&verdict.missing, shape_ranks(&s->shape)) == LIMIT_RANKS);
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
    for (size_t at = 1; at + sizeof(struct stroke) <= size; at += sizeof(struct stroke)) {
        struct stroke stroke;
        memcpy(&stroke, data + at, sizeof stroke);
        stroke_apply(&s, stroke);
    }
    REQUIRE(observe_mode(&s) <= MUSTER_MODE_MIXED);
    for (uint32_t rank = 0; rank < shape.seats; rank++)
        seat_read(&s, rank);
    for (uint32_t channel = 0; channel < shape.channels; channel++)
        channel_read(&s, channel);
    verdict_collect(&s, verdict_daemon(&s));
    verdict_check(&s);
    verdict_abort(&s, verdict_daemon(&s), "reason");
    verdict_check(&s);
    free(base);
    return 0;
}
