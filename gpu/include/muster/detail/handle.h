/* The device handle, and the device memory behind it. Not for direct use.
 *
 * Users' kernels are compiled against this layout. A release that changes it raises the version,
 * and the library then refuses programs that were built for another. */
#ifndef MUSTER_DETAIL_HANDLE_H
#define MUSTER_DETAIL_HANDLE_H

#include <muster/detail/wire.h>

#define MUSTER_DEVICE_VERSION 2

/* The channel lock is two words of device memory, which also hold the channel's state: the
 * generation word and the release word. An agent has the lock once it has set this bit in both. It
 * unlocks by storing the new state. */
#define MUSTER_DETAIL_TAKEN (1ULL << 63)

/* The release word holds the stamp of the last release, also while it is taken. This bit says that
 * a muster::hold keeps the lock between its waits. */
#define MUSTER_DETAIL_HELD (1ULL << 62)

/* The generation word holds the generation of the newest arrival, and these flags. While it is
 * taken, it holds a launch's id instead. */
#define MUSTER_DETAIL_GENERATION_MASK ((1ULL << 56) - 1)
#define MUSTER_DETAIL_ARRIVED (1ULL << 56) /* The newest arrival is not yet awaited. */
#define MUSTER_DETAIL_DROPPED (1ULL << 57)
#define MUSTER_DETAIL_FAILED (1ULL << 58)
/* Agents use no inbox, since some seat writes to none: it is a host rank's, or has dropped out. */
#define MUSTER_DETAIL_BY_RECORD (1ULL << 59)

/* The flags of a muster_device. */
#define MUSTER_DETAIL_RELAXED 1U
#define MUSTER_DETAIL_MULTI_GRID 2U   /* muster::launch() has counted the threads. */
#define MUSTER_DETAIL_DEVICE_INBOX 4U /* The inboxes are in device memory, not in the segment. */

/* The bits of muster_detail_rank.must_stop. Agents read only its low half. */
#define MUSTER_DETAIL_HAS_REPORTED 1ULL /* An agent has reported a device error. */
#define MUSTER_DETAIL_HAS_ABORTED 2ULL

/* What a call in a kernel gives to each thread of its unit. */
struct muster_detail_outcome {
    uint32_t code;
    uint32_t is_kept; /* A hold still has the lock. */
    uint64_t value;
    uint64_t generation;
    uint64_t release;
    uint64_t arrival;
    uint64_t waited_ns;
};

/* What a rank's channels share. The host writes the fields from `liveness` on, once, at the open.
 * Agents write those before it, and read the first two with one load. */
struct muster_detail_rank {
    uint64_t floor;         /* The newest stamp that a mark or a merge made. */
    uint64_t must_stop;     /* If not 0, the rank makes no more arrivals. */
    uint64_t marks;         /* How many marks this rank's GPU has made. */
    uint64_t verdict_check; /* See verdict_check(). */
    uint64_t unused[12];
    struct muster_wire_costs costs[MUSTER_WIRE_KINDS];

    struct muster_wire_liveness *liveness; /* This rank's. */
    const uint32_t *verdict;
    struct muster_wire_record *first_record; /* This rank's, on channel 0. */
    /* What the daemon reduced across hosts, by the generation's parity. Null on one host. */
    const struct muster_wire_reductions *reductions;
    uint64_t *mark_count;
    struct muster_wire_entry *mark_ring;
    uint32_t mark_ring_length;
    uint32_t is_fatal;
    uint32_t recovers;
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
    uint16_t flags;
    uint16_t site;
    uint64_t label;
    uint32_t channel;
    uint32_t channels;
    uint32_t seat;
    uint32_t seats;
    uint32_t journal_length;
    uint32_t inbox_row;   /* muster_wire_inbox_row() */
    uint64_t timer_scale; /* Nanoseconds in 2^32 ticks. */
    const uint64_t *timer_offset;
    struct muster_detail_rank *shared;
    struct muster_detail_channel *state;
    struct muster_wire_record *record;
    struct muster_wire_entry *journal;
    uint64_t *inboxes;     /* Seat 0's inbox. Null until the rank is connected. */
    uint32_t inbox_stride; /* Words from one seat's inbox to the next. */
    uint32_t job_rank;     /* The rank as users know it. On one host it equals the seat. */
    uint32_t job_ranks;    /* How many ranks the barrier has, if it spans hosts. Else 0. */
    uint32_t reserved[5];
} muster_device;

/* One channel's state. Once the rank is connected only agents write it, so a graph can be replayed.
 * Words that many blocks touch have cache lines of their own. */
struct muster_detail_channel {
    uint64_t generation_word;
    uint64_t release_word;
    /* The stamp of a split arrival. It, its time and its label are kept here until the wait. */
    uint64_t arrival;
    uint64_t arrived_ns;
    uint64_t arrival_label;
    /* Of the last multi-grid launch: the threads in the grids of lower ranks, and in all grids. */
    uint64_t threads_before;
    uint64_t threads_in_all;
    uint64_t steps; /* How many enqueued steps have started. */
    uint64_t unused_beside_lock[8];

    uint64_t gathered; /* A grid's blocks count themselves here. See grid.h. */
    uint64_t unused_beside_gathered[15];

    uint64_t signal; /* From a grid's last block to the others. See grid.h. */
    struct muster_detail_outcome outcome;
    uint64_t group_code; /* From a cooperative group's first thread to the others. */
    uint64_t unused_beside_signal[8];

    /* This channel's handle, for code that is not inlined. */
    muster_device device;
};

/* The channels' states start this many bytes after the start of the muster_detail_rank. */
#define MUSTER_DETAIL_CHANNELS_OFFSET ((sizeof(struct muster_detail_rank) + 255) / 256 * 256)

MUSTER_WIRE_INLINE struct muster_detail_channel *
muster_detail_state(struct muster_detail_rank *shared, uint32_t channel)
{
    return (struct muster_detail_channel *)(void *)((char *)shared +
                                                    MUSTER_DETAIL_CHANNELS_OFFSET) +
           channel;
}

/* The same handle for another channel, which must exist. The steps fit in 32 bits, since all that
 * they count lies in one segment. */
MUSTER_WIRE_INLINE muster_device muster_detail_on_channel(muster_device d, uint32_t channel)
{
    uint32_t step = channel - d.channel;
    d.channel = channel;
    d.state += (int32_t)step;
    d.record += (int32_t)(step * d.seats);
    d.journal += (int32_t)(step * d.seats * d.journal_length);
    d.inboxes += (int32_t)(step * MUSTER_WIRE_INBOX_ROWS * d.inbox_row);
    return d;
}

#endif
