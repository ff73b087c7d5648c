/* The layout of the segment: one sealed memfd for each barrier, mapped by every rank on the host
 * and by the daemon. The parts that GPUs use too are in <muster/detail/wire.h>. Before a change,
 * read "Changing shared memory" in CONTRIBUTING.md. */
#ifndef PROTO_SEGMENT_H
#define PROTO_SEGMENT_H

#include <muster/code.h>

#include "proto/limit.h"

#define SEGMENT_VERSION 1
#define SEGMENT_SITES 64
#define SEGMENT_MARKS 512
#define SEGMENT_LOOKUPS 64
#define SEGMENT_CPU_WORDS 16
#define SEGMENT_CAUSE_TEXT_SIZE 1024
#define RANK_SET_WORDS (LIMIT_RANKS / 64)

/* A rank is the number that users know, among all of a job's hosts. A seat is a place in one host's
 * segment. On one host the two are equal, so a mix-up would only show across hosts. They are enums
 * because the compiler warns where one enum is used as another. */
typedef enum {
    NO_SEAT = LIMIT_SEATS
} seat_id;

typedef enum {
    NO_RANK = LIMIT_RANKS
} rank_id;

struct seat_set {
    uint64_t word[MUSTER_WIRE_SET_WORDS];
};

struct rank_set {
    uint64_t word[RANK_SET_WORDS];
};

/* A barrier that spans hosts has a seat for each of this host's ranks, and a last one for the
 * daemon's proxy, which arrives for all other hosts. */
struct segment_shape {
    uint32_t seats;
    uint32_t channels;
    uint64_t first_generation;
    uint32_t job_ranks; /* The ranks of all hosts, or 0 for a barrier on one host. */
    uint32_t is_watch;  /* 1: the segment of one watched rank, with one seat and a segment_watch. */
};

struct segment_header {
    uint64_t magic;
    uint32_t version;
    uint32_t verdict; /* See common/shm/verdict.c. Rarely written, so it stays in every cache. */
    struct segment_shape shape;
    uint64_t incarnation;
    uint32_t mark_futex; /* Threads that wait for a mark sleep on this. */
    uint32_t probe;      /* The state of the probe of device inboxes. See gpu/probe.c. */
};

/* The futex words on which a channel's waiters sleep, indexed by the generation's parity. */
struct segment_sleepers {
    _Alignas(64) uint32_t futex[2];
};

/* A label, with the file and line that used it. The site with id n is at index n %
 * SEGMENT_SITES. */
struct segment_site {
    uint32_t id; /* 0 while the other fields are being written. */
    uint32_t line;
    char label[LIMIT_LABEL + 1];
    char file[120]; /* The end of the path. */
};

/* PCI vendor ids. */
#define SEGMENT_GPU_NVIDIA 0x10de
#define SEGMENT_GPU_AMD 0x1002

enum segment_gpu_trait {
    SEGMENT_GPU_TAKES_TURNS = 1, /* Processes on this card get time slices: it runs without MPS. */
    SEGMENT_GPU_CAN_PARK = 2,
    SEGMENT_GPU_HAS_INBOX = 4 /* The rank has a device inbox, and gave the daemon its descriptor. */
};

/* If a profile's note contains this text, a link between GPUs is faulty. Any other note only names
 * a limitation. */
#define SEGMENT_NOTE_LOST_WRITE "a test write did not land"

/* What a rank says about itself. The rank writes the fields before its presence turns OPEN, except
 * for those marked "Later". */
struct segment_profile {
    uint64_t process; /* Random, and the same for all ranks of one process. */
    uint64_t timeout_ms;
    uint64_t clock_error_ns; /* Later. How far the rank's clock may be from the host's. */
    uint32_t pid; /* In the daemon's pid namespace, if visible there. Only for messages. */
    uint32_t asked_mode;
    uint32_t mode;       /* Later. AUTO until a GPU rank's first wait has chosen. */
    uint32_t connected;  /* Later. 1 once the rank needs no more inbox descriptors. */
    uint32_t gpu_vendor; /* The card's PCI vendor id, or 0 for a host rank. */
    uint32_t gpu_traits;
    uint8_t gpu_uuid[16];
    char gpu_pci[16];
    char note[160]; /* Later, but before `mode`. Why the rank did not get mode peer. */
    uint64_t cpus[SEGMENT_CPU_WORDS];
};

struct failure_cause {
    /* An abort's reason. A rank that closes without aborting may also leave its reason here. */
    char reason[LIMIT_REASON + 1];
};

/* Where a wait failed, and who was missing. */
struct failure_info {
    uint64_t generation;
    uint64_t timeout_ms;
    uint32_t channel;
    seat_id reporter; /* The seat whose wait failed first. */
    struct seat_set missing;
    /* The missing seats that left, for MUSTER_E_LEFT. Else those that died. */
    struct seat_set gone;
};

/* The parts of a verdict that do not fit in the header's verdict word. Each seat has a proposal of
 * its own, and so has the daemon. */
struct segment_proposal {
    struct failure_cause cause;
    struct failure_info failure;
};

enum segment_mark_source {
    SEGMENT_MARKS_OF_HOST,
    SEGMENT_MARKS_OF_GPU,
    SEGMENT_MARK_SOURCES
};

struct segment_marks {
    /* Raised before the entry is written, so readers go by the entry's check word. */
    _Alignas(64) uint64_t count;
    _Alignas(64) struct muster_wire_entry entry[SEGMENT_MARKS];
};

struct segment_seat {
    struct segment_profile profile;
    struct segment_site site[SEGMENT_SITES];
    /* The status that the rank's process gave to exit(), plus one. 0: exit() was not called. */
    uint32_t exit_status_plus_one;
    /* The CPU quota of the rank's cgroup, or 0 for none. Written with the profile. */
    uint32_t quota_cores;
    uint64_t quota_cgroup; /* That cgroup's id, which tells the ranks that share the quota. */
    struct segment_marks marks[SEGMENT_MARK_SOURCES];
};

/* The structures below are only in the segment of a barrier that spans hosts. */

/* A rank of another host, as of that host's last heartbeat. */
struct segment_remote_rank {
    uint64_t generation;
    uint64_t stamp; /* May have the flag MUSTER_WIRE_DROPS. */
    int64_t clock_skew_ns;
    uint64_t clock_error_ns;
    uint32_t pid;
    uint32_t state; /* The protocol's Seat.State. */
    char host[LIMIT_HOST_NAME + 1];
};

/* Which mark a rank waits for. Queries are compared as bytes, so the struct has no padding, and the
 * label is filled up with zeros. */
#define MARK_ANY_RANK (-1) /* Equal to MUSTER_ANY_RANK. */
struct mark_query {
    uint64_t after;
    int64_t rank;
    char label[LIMIT_LABEL + 1];
};

/* The earliest mark that matches a query. */
struct mark_match {
    uint64_t stamp; /* 0: none was found. */
    uint64_t time_ns;
    /* Not 0: marks up to this stamp were overwritten, and might have matched. */
    uint64_t lost_until;
    rank_id rank, lost_rank;
    uint32_t is_from_gpu;
    uint32_t code; /* A result of mark_scan_status(). */
};

/* A rank's query about the marks of other hosts, and the daemon's answer. */
struct mark_lookup {
    /* New for each query. 0 while the query is being written, and while the lookup is free. */
    uint64_t id;
    uint64_t used_ns;   /* When the rank last asked. Monotonic. The daemon does not read it. */
    uint32_t is_wanted; /* The rank sets it while it waits, and the daemon clears it. */
    struct mark_query query;
    uint64_t no_match_id; /* If equal to id, every host was asked, and had no such mark yet. */
    uint64_t answered_id; /* If equal to id, `match` is final. */
    struct mark_match match;
};

/* A partial result or a result, as the store merges it. See daemon/cluster/partial.c. */
#define PARTIAL_BYTES 760
struct packed_partial {
    uint64_t size; /* 0: there is none. */
    char bytes[PARTIAL_BYTES];
};

struct segment_cluster {
    uint32_t proxy_futex;     /* The proxy sleeps on this until arrivals or lookups wake it. */
    uint32_t lookups_started; /* How many lookups the ranks have ever started. */
    /* The reductions over all hosts, by the generation's parity. The release store of the proxy's
     * stamp publishes them. */
    _Alignas(64) struct muster_wire_reductions reductions[2];
    char host[LIMIT_HOST_NAME + 1];
    char cause[SEGMENT_CAUSE_TEXT_SIZE]; /* The text of a verdict that the proxy proposed. */
    uint32_t rank_plus_one[LIMIT_SEATS]; /* Each seat's rank plus one. 0 until the seat is taken. */
};

/* The proxy's progress. The ranks keep the segment alive, so a restarted daemon goes on from here.
 * See daemon/cluster/restart.c. */
struct segment_proxy {
    uint32_t futex; /* A robust futex. Linux marks it when the daemon that serves the seat ends. */
    uint64_t lost_after_ms;  /* How long ranks wait for the next daemon. */
    uint64_t beat;           /* The number of the last heartbeat that was sent. */
    uint64_t caught_up_beat; /* The last after which `remote` had every change in the store. */
    /* A rank of another host that will never open, plus one, or 0. A split sets it. */
    uint32_t absent_plus_one;
    uint32_t splits_waiting; /* How many ranks are in the split that has made this barrier. */
    uint64_t membership_id;  /* Publishes the ids in every segment_job_rank. */
    uint64_t done;           /* The last generation with a result, or 0. Publishes that result. */
    struct packed_partial result[2]; /* By the generation's parity. */
    char group[64];                  /* The last part of the group's key. */
};

struct segment_job_rank {
    uint64_t daemon_id, proxy_id; /* Of the rank's host. */
    uint64_t beat;                /* The number of that host's newest heartbeat that was read. */
    uint64_t is_lost; /* That host has been silent for lost_after. It only ends a split's wait. */
    uint64_t split_word; /* What the rank gave to the last split. The proxy's stamp publishes it. */
};

/* The rest is only in the segment of a watched rank. Nobody waits there. The rank logs the
 * collectives that it calls, and the daemon reads the logs. Only the rank writes these words. */

#define WATCH_GROUPS 64
#define WATCH_LOG_LENGTH 4096
#define WATCH_NOTICES 4
#define WATCH_COUNT_SHIFT 16 /* In a watch_entry's or a transfer's `call`, above the site's id. */

struct watch_entry {
    uint64_t time_ns; /* When the rank entered the collective, or when its GPU started it. */
    uint64_t call;    /* The count that all members must agree on, and the site. */
};

/* One communicator or process group. Its collectives are numbered from 1, and each counter holds
 * the newest number for which its step has happened. */
struct watch_group {
    _Alignas(64) uint64_t id; /* The same in all members. 0 while the rest is rewritten. */
    uint64_t entered;         /* The host has called it. This publishes its entry in the log. */
    uint64_t started;         /* The GPU has got to it. Equal to `entered` if no GPU is watched. */
    uint64_t finished;
    uint64_t unseen_end; /* The rank will not report when this one finishes. */
    uint32_t size;
    uint32_t is_closed;
    uint64_t has_members;
    char name[LIMIT_LABEL + 1];
    struct rank_set members;
};

struct segment_watch {
    uint64_t failed_ns; /* When the rank gave a reason for failing, or 0. */
    /* The newest send or receive. Its `call` has the peer's rank plus one, or 0, and the site. */
    struct watch_entry transfer;
    uint64_t transfers_begun, transfers_ended;
    uint64_t notice_count;                        /* Publishes the notices below that count. */
    char notice[WATCH_NOTICES][LIMIT_REASON + 1]; /* What the rank cannot watch, and why. */
    struct watch_group group[WATCH_GROUPS];
    struct watch_entry log[WATCH_GROUPS][WATCH_LOG_LENGTH]; /* Number n lies at n % length. */
};

#endif
