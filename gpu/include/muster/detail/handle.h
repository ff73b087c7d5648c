/* The device handle, and the device memory behind it. Not for direct use.
 *
 * Users' kernels are compiled against this layout. A release that changes it raises the version,
 * and goes on serving the older ones. */
#ifndef MUSTER_DETAIL_HANDLE_H
#define MUSTER_DETAIL_HANDLE_H

#include <muster/detail/wire.h>

#define MUSTER_DEVICE_VERSION 1

/* The channel lock is two words of device memory, which also hold the channel's state: the
 * generation word and the release word. An agent locks by swapping both for this value, and unlocks
 * by storing the new state. In the release word, any value with the top bit set means taken. */
#define MUSTER_DETAIL_TAKEN (~0ULL)

/* The generation word holds the generation of the newest arrival, and these flags. */
#define MUSTER_DETAIL_GENERATION_MASK ((1ULL << 56) - 1)
#define MUSTER_DETAIL_ARRIVED (1ULL << 56) /* The newest arrival is not yet awaited. */
#define MUSTER_DETAIL_DROPPED (1ULL << 57)
#define MUSTER_DETAIL_FAILED (1ULL << 58)
#define MUSTER_DETAIL_OTHERS_DROPPED (1ULL << 59)

/* The flags of a muster_device. */
#define MUSTER_DETAIL_RELAXED 1U
#define MUSTER_DETAIL_MULTI_GRID 2U   /* muster::launch() has counted the threads. */
#define MUSTER_DETAIL_DEVICE_INBOX 4U /* All stamps come to an inbox in device memory. */

/* The route between this rank and a peer: where the peer's arrivals are read, and where this rank's
 * are written for it. A host rank's arrivals are read from its record. A GPU rank has an inbox, in
 * the segment or in device memory. */
enum muster_detail_route {
    MUSTER_DETAIL_BY_RECORD,
    MUSTER_DETAIL_BY_SEGMENT,
    MUSTER_DETAIL_BY_DEVICE,
    MUSTER_DETAIL_ROUTES
};

/* What a call in a kernel gives to each thread of its unit. */
struct muster_detail_outcome {
    uint64_t code;
    uint64_t value;
    uint64_t generation;
    uint64_t release;
    uint64_t arrival;
    uint64_t waited_ns;
};

/* One channel's state. Only agents write it, so a graph can be replayed. Words that many blocks
 * touch have cache lines of their own. */
struct muster_detail_channel {
    uint64_t generation_word;
    uint64_t release_word; /* The stamp of the last release. */
    /* The stamp of a split arrival. It and arrived_ns are kept here until the wait. */
    uint64_t arrival;
    uint64_t arrived_ns;
    uint64_t dropped[MUSTER_WIRE_SET_WORDS];
    /* Of the last multi-grid launch: the threads in the grids of lower ranks, and in all grids. */
    uint64_t threads_before;
    uint64_t threads_in_all;
    uint64_t steps;                          /* How many enqueued steps have started. */
    uint64_t missing[MUSTER_WIRE_SET_WORDS]; /* Scratch for give_up(). */
    uint64_t is_held;                        /* A muster::hold keeps the lock between its syncs. */

    uint64_t gathered; /* A grid's blocks count themselves here. See grid.h. */
    uint64_t unused_beside_gathered[15];

    uint64_t signal; /* From a grid's last block to the others. See grid.h. */
    struct muster_detail_outcome outcome;
    uint64_t has_conflict; /* Two units of one launch have asked for the lock at once. */
    uint64_t unused_beside_signal[8];
};

/* What a rank's channels share. The host writes the fields from `seat` on, once, when the rank
 * connects. Agents write the fields before `seat`. */
struct muster_detail_rank {
    uint64_t floor;      /* The newest stamp that a mark or a merge made. */
    uint64_t has_failed; /* An agent of this rank has reported a device error. */
    uint64_t marks;      /* How many marks this rank's streams have made. */
    uint64_t unused[13];
    struct muster_wire_costs costs[MUSTER_WIRE_KINDS];

    uint32_t seat;
    uint32_t seats;
    uint32_t is_fatal;
    uint32_t recovers;
    uint64_t timeout_ns; /* The timeout at the open. Agents read the current one from the record. */
    uint64_t timer_scale;
    struct muster_detail_channel *channels;
    struct muster_wire_record *records;
    struct muster_wire_liveness *liveness;
    const uint32_t *verdict;
    /* What the daemon reduced across hosts, by the generation's parity. Null on one host. */
    const struct muster_wire_reductions *reductions;
    uint64_t *own_inbox[MUSTER_DETAIL_ROUTES];
    uint64_t *inbox_of[MUSTER_WIRE_SEATS_MAX]; /* By seat. Null for a host rank. */
    uint8_t route[MUSTER_WIRE_SEATS_MAX];
    void *assert_text; /* A struct assert_text. Only the library's own kernels use it. */
};

/* A label for use in kernels, from muster_gpu_label(). */
typedef struct muster_label {
    uint64_t hash;
    uint64_t site;
} muster_label;

/* Pass it to kernels by value. Its fields are private: they hold all that the fast path needs, so
 * that it reads no table. */
typedef struct muster_device {
    uint32_t version;
    uint32_t flags;
    uint32_t seat;
    uint32_t seats;
    uint32_t channel;
    uint32_t channels;
    uint32_t journal_length;
    uint32_t site;
    uint64_t label;
    uint64_t timer_scale; /* Nanoseconds in 2^32 ticks. */
    const uint64_t *timer_offset;
    struct muster_detail_rank *shared;
    struct muster_detail_channel *state;
    struct muster_wire_record *record;
    struct muster_wire_entry *journal;
    uint64_t *inboxes;     /* Seat 0's inbox, if all seats have the same route. Else null. */
    uint64_t inbox_stride; /* Words from one seat's inbox to the next. */
    uint32_t job_rank;     /* The rank as users know it. On one host it equals the seat. */
    uint32_t job_ranks;    /* How many ranks the barrier has, if it spans hosts. Else 0. */
    uint64_t reserved[2];
} muster_device;

/* The same handle for another channel, which must exist. */
MUSTER_WIRE_INLINE muster_device muster_detail_on_channel(muster_device d, uint32_t channel)
{
    int64_t step = (int64_t)channel - (int64_t)d.channel;
    d.channel = channel;
    d.state += step;
    d.record += step * d.seats;
    d.journal += step * d.seats * d.journal_length;
    if (d.inboxes)
        d.inboxes += step * muster_wire_inbox_words(d.seats);
    return d;
}

#endif
