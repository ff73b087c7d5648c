/* The words that ranks exchange, as CPUs and GPUs both see them. Not for direct use: it is
 * installed because the device header is compiled into users' kernels. */
#ifndef MUSTER_DETAIL_WIRE_H
#define MUSTER_DETAIL_WIRE_H

#include <muster/types.h>

#if defined(__CUDACC__) || defined(__HIPCC__)
#define MUSTER_WIRE_INLINE static __host__ __device__ inline __attribute__((always_inline))
#else
#define MUSTER_WIRE_INLINE static inline
#endif

#define MUSTER_WIRE_SEATS_MAX 256
#define MUSTER_WIRE_SET_WORDS (MUSTER_WIRE_SEATS_MAX / 64)

/* A stamp is Unix nanoseconds whose low five bits are the logical counter. 62 bits last until the
 * year 2116, which leaves the top two bits for an arrival's flags. */
#define MUSTER_WIRE_COUNTER_MASK 31ULL
#define MUSTER_WIRE_STAMP_MASK ((1ULL << 62) - 1)
#define MUSTER_WIRE_HAS_PAYLOAD (1ULL << 62) /* A label or a word came with this arrival. */
#define MUSTER_WIRE_DROPS (1ULL << 63)       /* This is the rank's last arrival. */

/* The limit for a merged stamp. After one from the future, later stamps would only count up from
 * it, and show no real time until the clocks caught up. */
#define MUSTER_WIRE_FURTHEST_AHEAD_NS 60000000000ULL

#define MUSTER_WIRE_SITE_MASK 0xffffULL
#define MUSTER_WIRE_OWNER_MASK 0x3fffffffU /* The bits that name a robust futex's holder. */

enum muster_wire_presence {
    MUSTER_WIRE_UNUSED = 0, /* Nobody has finished opening this seat. */
    MUSTER_WIRE_OPEN = 1,
    MUSTER_WIRE_LEFT = 2,
    MUSTER_WIRE_LOST = 3 /* The rank went before it held the seat's mutex, so Linux left no mark. */
};

/* The kind of call that made an arrival. All ranks must make the same kind, since each kind gives
 * the word another meaning. */
enum muster_wire_call {
    MUSTER_WIRE_WAIT, /* Any call that carries no word. */
    MUSTER_WIRE_EXCHANGE,
    MUSTER_WIRE_BROADCAST, /* The source rank is or-ed in, shifted left by 8. */
    MUSTER_WIRE_SHUFFLE,
    MUSTER_WIRE_SHUFFLE_UP,
    MUSTER_WIRE_SHUFFLE_DOWN,
    MUSTER_WIRE_SHUFFLE_XOR,
    MUSTER_WIRE_ANY,
    MUSTER_WIRE_ALL,
    MUSTER_WIRE_BALLOT,
    MUSTER_WIRE_MATCH_ANY,
    MUSTER_WIRE_MATCH_ALL,
    MUSTER_WIRE_SUM,
    MUSTER_WIRE_MIN,
    MUSTER_WIRE_MAX,
    MUSTER_WIRE_SPLIT,
    MUSTER_WIRE_LAUNCH,
    MUSTER_WIRE_CALLS
};

#define MUSTER_WIRE_CALL_SHIFT 48
#define MUSTER_WIRE_LABEL_MASK ((1ULL << MUSTER_WIRE_CALL_SHIFT) - 1)

/* A payload is valid only if the stamp has HAS_PAYLOAD. A GPU writes payload and stamp in no order,
 * so a reader accepts the payload once its checksum fits that stamp. Writing the payload before the
 * agent's fence would need no checksum, but the fence would have to wait for those stores. */
struct muster_wire_payload {
    /* The kind of call from bit MUSTER_WIRE_CALL_SHIFT up, and the label's hash below. A hash of 0
     * matches any label. */
    uint64_t label;
    uint64_t word;
    uint64_t checksum;
    uint64_t unused;
};

/* One arrival. A waiter needs only the stamp. Observers also need the generation, and accept the
 * two together when the check word fits them, because a GPU's stores land in any order. */
struct muster_wire_slot {
    uint64_t stamp;
    uint64_t doorbell; /* The generation again, for parked streams. See gpu/parked.c. */
    uint64_t generation;
    uint64_t check;
    struct muster_wire_payload payload;
};

/* One seat on one channel. The rank's CPU or its GPU writes the slots, never both. */
struct muster_wire_record {
    struct muster_wire_slot slot[2]; /* By the generation's parity. */

    /* The rank's agents write these. */
    uint64_t served;     /* How many of the steps counted in `enqueued` have been served. */
    uint64_t abort_site; /* On channel 0: a kernel's abort. Its reason's site, plus one. */

    /* The service thread writes these, and `waited`. See gpu/deadlines.c. */
    uint64_t gone[MUSTER_WIRE_SET_WORDS]; /* The seats that went without making this arrival. */
    uint64_t uptime_ms;                   /* On channel 0. */
    uint64_t unused[3];

    /* The rank's agents write these too. */
    uint32_t outcome; /* The code of the last step that the host waited for. */
    uint32_t padding;
    uint64_t failed_after_ms; /* The timeout of a step that gave up, or 0. */

    /* The rank's CPU writes the rest. The two timeouts are used on channel 0 only. */
    uint64_t timeout_ms;         /* For waits in users' kernels. */
    uint64_t longest_timeout_ms; /* The longest that any wait of this rank has had. */
    uint64_t waited;             /* See muster_wire_waited_ms(). */
    uint64_t enqueued;           /* Steps put on streams, not counting those captured in graphs. */
};

/* An arrival in a journal, or a mark in a ring of marks. Entry n is at index n % the ring's
 * length. */
struct muster_wire_entry {
    uint64_t stamp;
    /* The physical time. The stamp may be later, if it was raised by a rank whose clock is fast. */
    uint64_t time_ns;
    uint64_t number; /* The generation, or the count of marks so far. */
    uint64_t check;
};

/* A device error says why an agent gave up, at the rank's newest arrival unless a flag says
 * otherwise. From the lowest bit: a muster_code (8 bits), the channel (10), the flags, and a seat
 * that was missing plus one, or 0. MUSTER_E_TIMEOUT stands for every cause that the service thread
 * gave. verdict_collect() works out the rest. */
#define MUSTER_WIRE_ERROR_CHANNEL_SHIFT 8
#define MUSTER_WIRE_ERROR_NOT_ARRIVED (1U << 18) /* It is about the generation after that. */
#define MUSTER_WIRE_ERROR_OWN_FAULT (1U << 19)   /* The same, and no other rank is to blame. */
#define MUSTER_WIRE_ERROR_CONFLICT (1U << 20)    /* Two units of a launch used one channel. */
#define MUSTER_WIRE_ERROR_SEAT_SHIFT 21
#define MUSTER_WIRE_ERROR_SEAT_MASK 0x1ffU
/* Always set. A daemon of another release may watch the segment, and then neither reads the other
 * format: the rank's own service thread makes the verdict. */
#define MUSTER_WIRE_ERROR_FORMAT (1U << 30)

/* Whether a seat's rank can still arrive. Waiters only read it. */
struct muster_wire_liveness {
    uint32_t mutex[12]; /* A robust pthread mutex, whose first word is the futex. */
    uint32_t presence;
    uint32_t device_error; /* 0 until an agent of the rank gives up. */
    uint32_t joining;      /* The rank would arrive, but first waits for the others to open. */
    uint32_t probe_stage;  /* How far a GPU rank has got with the probe. See gpu/probe.c. */
};

/* The hybrid logical clock: the next stamp after `last`, the newest one made or seen. */
MUSTER_WIRE_INLINE uint64_t muster_wire_stamp(uint64_t now_ns, uint64_t last)
{
    uint64_t tick = now_ns & MUSTER_WIRE_STAMP_MASK & ~MUSTER_WIRE_COUNTER_MASK;
    return tick > last ? tick : last + 1;
}

/* Gives an arrival's muster_wire_call plus one, or 0 if the arrival matches any call. A drop does,
 * and so does a payload whose label field is 0. `label` is that field; pass 0 for an arrival
 * without a payload, which then counts as MUSTER_WIRE_WAIT. */
MUSTER_WIRE_INLINE uint32_t muster_wire_call_id(uint64_t stamp, uint64_t label)
{
    if ((stamp & MUSTER_WIRE_DROPS) || ((stamp & MUSTER_WIRE_HAS_PAYLOAD) && !label))
        return 0;
    return (uint32_t)(label >> MUSTER_WIRE_CALL_SHIFT) + 1;
}

/* A record's `waited` is about the rank's newest arrival. Its low 36 bits say for how many
 * milliseconds the process has run since, and the others are the generation's low bits. If a
 * missing rank is gone, the time is FOR_EVER, which is more than any timeout. */
#define MUSTER_WIRE_WAITED_BITS 36
#define MUSTER_WIRE_FOR_EVER_MS ((1ULL << MUSTER_WIRE_WAITED_BITS) - 1)

/* The time in that word, or 0 if it is about another generation. */
MUSTER_WIRE_INLINE uint64_t muster_wire_waited_ms(uint64_t waited, uint64_t generation)
{
    waited ^= generation << MUSTER_WIRE_WAITED_BITS;
    return waited > MUSTER_WIRE_FOR_EVER_MS ? 0 : waited;
}

/* The factors are odd, so a change in any one word always changes the checksum. */
MUSTER_WIRE_INLINE uint64_t muster_wire_checksum(uint64_t stamp, uint64_t second, uint64_t third)
{
    return stamp * 0x9e3779b97f4a7c15ULL + second * 0xc2b2ae3d27d4eb4fULL +
           third * 0xd6e8feb86659fd93ULL;
}

/* The check word of an entry, or of a slot, for which time_ns is 0. Its low 16 bits are the site's
 * id, and the others are a checksum. */
MUSTER_WIRE_INLINE uint64_t muster_wire_check(uint64_t stamp, uint64_t time_ns, uint64_t number,
                                              uint32_t site)
{
    return (muster_wire_checksum(stamp, time_ns, number) & ~MUSTER_WIRE_SITE_MASK) | site;
}

/* An inbox holds one channel's arrivals, in rows of a word for each seat. Rows 2 to 5 have a cell
 * of two words for each parity and seat, and rows 6 and 7 the seats' words for each parity. Rows 0
 * and 1 must stay empty: an agent of 0.1.0, in a rank that was not upgraded, would take any word
 * there for an arrival. What such an agent writes in the other rows may fit a cell's check, but is
 * then a label, which is below every stamp. The next two functions give the words in a row, and in
 * an inbox. */
#define MUSTER_WIRE_INBOX_ROWS 10

MUSTER_WIRE_INLINE uint32_t muster_wire_inbox_row(uint32_t seats)
{
    return (seats + 15) & ~15U;
}

MUSTER_WIRE_INLINE uint32_t muster_wire_inbox_words(uint32_t seats)
{
    return MUSTER_WIRE_INBOX_ROWS * muster_wire_inbox_row(seats);
}

/* Across hosts, the daemon works out every reduction of a generation's words, since it cannot tell
 * which one the ranks want. Orders 0 to 3 give the unsigned maximum, the unsigned minimum, the
 * signed maximum and the signed minimum. */
#define MUSTER_WIRE_ORDERS 4

struct muster_wire_reductions {
    uint64_t sum;
    uint64_t largest[MUSTER_WIRE_ORDERS]; /* Of word ^ muster_wire_flip(order). */
};

/* The mask to xor each word with, so that an unsigned maximum finds that order's extreme. */
MUSTER_WIRE_INLINE uint64_t muster_wire_flip(uint32_t order)
{
    return (order & 1 ? ~0ULL : 0) ^ (order & 2 ? 1ULL << 63 : 0);
}

/* Gives the largest of word ^ flip over all ranks, if flip is a muster_wire_flip(). For any other
 * flip, the result only tells whether every word equals flip: it is 0 if so. */
MUSTER_WIRE_INLINE uint64_t muster_wire_largest(const struct muster_wire_reductions *reductions,
                                                uint64_t flip)
{
    for (uint32_t order = 0; order < MUSTER_WIRE_ORDERS; order++)
        if (muster_wire_flip(order) == flip)
            return reductions->largest[order];
    return (reductions->largest[0] ^ flip) | (~reductions->largest[1] ^ flip);
}

/* A wait's cost is the time from its arrival until it passes. The costs of a sample of the waits go
 * into a histogram, which has four buckets for each power of two. */
#define MUSTER_WIRE_KINDS 4
#define MUSTER_WIRE_BUCKETS 160

struct muster_wire_costs {
    uint64_t count;
    uint64_t sampled_ns;
    uint64_t bucket[MUSTER_WIRE_BUCKETS];
};

/* Whether the host times the wait with this count: one in eight, and always count 0. The count is
 * hashed, so that the sample does not fall into step with a periodic job. */
MUSTER_WIRE_INLINE int muster_wire_is_sampled(uint64_t count)
{
    return (count * 0x9e3779b97f4a7c15ULL) >> 61 == 0;
}

MUSTER_WIRE_INLINE uint32_t muster_wire_bucket(uint64_t cost_ns)
{
#ifdef __CUDA_ARCH__
    /* The same in fewer instructions: a float's exponent, and the two bits after it. */
    uint32_t bucket =
        cost_ns < 4 ? (uint32_t)cost_ns : (__float_as_uint(__ull2float_rz(cost_ns)) >> 21) - 512;
#else
    uint32_t doublings = 61 - (uint32_t)__builtin_clzll(cost_ns | 4);
    uint32_t bucket = 4 * doublings + (uint32_t)(cost_ns >> doublings);
#endif
    return bucket < MUSTER_WIRE_BUCKETS ? bucket : MUSTER_WIRE_BUCKETS - 1;
}

#endif
