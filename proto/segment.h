/* The segment: one sealed memfd per barrier, mapped by every rank and by the daemon.
 *
 * Any rank can scribble on it. So struct segment, which is private to each process, holds the
 * shape and every address, and no reader indexes or loops by a value found in the mapping. */
#ifndef PROTO_SEGMENT_H
#define PROTO_SEGMENT_H

#include <muster/code.h>

#include "common/shm/ranks.h"

#define SEGMENT_VERSION 1
#define SEGMENT_SITES 64
#define SEGMENT_MARKS 512
#define SEGMENT_TICKETS 64
#define SEGMENT_CPU_WORDS 16
#define SEGMENT_CAUSE_TEXT_SIZE 1024
#define SEGMENT_END_TEXT_SIZE (LIMIT_REASON + 3)

struct segment_shape {
    uint32_t ranks;
    uint32_t channels;
    uint64_t first_generation;
    uint32_t
        job_ranks; /* Not 0: the barrier spans hosts, and `ranks` counts seats. See abroad.h. */
    uint32_t unused;
};

struct segment_header {
    uint64_t magic;
    uint32_t version;
    uint32_t verdict; /* See verdict.h. Rarely written, so the line stays in every cache. */
    struct segment_shape shape;
    uint64_t incarnation;
    uint32_t mark_bell; /* A futex, like those below, for threads that wait for a mark. */
    uint32_t probe;     /* Whether GPU ranks write to each other's memory. See gpu/probe.h. */
};

/* Futex words by parity. Bit 0 says that someone sleeps, and a wake adds one. */
struct segment_sleepers {
    _Alignas(64) uint32_t futex[2];
};

/* A label with the place in the source that used it. Id n lies at n % SEGMENT_SITES. */
struct segment_site {
    uint32_t id; /* 0 while the rest is written. */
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
    SEGMENT_GPU_HAS_INBOX = 4 /* In device memory, with its descriptor given to the daemon. */
};

/* In a note, this tells of a broken link, where all other causes are only limits. */
#define SEGMENT_NOTE_LOST_WRITE "a test write did not land"

/* What a rank says about itself. It writes this before its presence turns OPEN, but for the words
 * marked "later". */
struct segment_profile {
    uint64_t process; /* Random, and the same for all ranks of one process. */
    uint64_t timeout_ms;
    uint64_t clock_error_ns; /* Later. How far its physical times may be from the host's clock. */
    uint32_t pid;            /* As the daemon sees it, if it does. Only for messages. */
    uint32_t asked_mode;
    uint32_t mode;       /* Later. AUTO until a GPU rank's first wait has chosen. */
    uint32_t connected;  /* Later. 1 once it needs no other rank's inbox descriptor any more. */
    uint32_t gpu_vendor; /* Its PCI vendor id, or 0 for a host rank. */
    uint32_t gpu_traits;
    uint8_t gpu_uuid[16];
    char gpu_pci[16];
    char note[160]; /* Later, before mode. Why auto did not choose peer. */
    uint64_t cpus[SEGMENT_CPU_WORDS];
};

/* The parts of a verdict that do not fit its word. */
struct segment_cause {
    /* An abort's. A rank that goes without aborting may leave word here of why. */
    char reason[LIMIT_REASON + 1];
};

struct segment_scene {
    uint64_t generation;
    uint64_t timeout_ms;
    uint32_t channel;
    uint32_t witness; /* The rank that failed first. */
    struct rank_set missing;
    struct rank_set gone; /* Those of the missing that died, or else those that left. */
};

struct segment_proposal {
    struct segment_cause cause;
    struct segment_scene scene;
};

enum segment_mark_source {
    SEGMENT_MARKS_OF_HOST,
    SEGMENT_MARKS_OF_GPU,
    SEGMENT_MARK_SOURCES
};

struct segment_marks {
    _Alignas(64) uint64_t count; /* May run ahead of the entries: trust their checks. */
    _Alignas(64) struct muster_wire_entry entry[SEGMENT_MARKS];
};

struct segment_seat {
    struct segment_profile profile;
    struct segment_site site[SEGMENT_SITES];
    uint32_t exit_status_after; /* What its process gave to exit(), plus one; or 0. */
    uint32_t quota_cores;       /* Written with the profile. What its cgroup allows, or 0. */
    uint64_t quota_cgroup;      /* The same for all ranks that share that quota. */
    struct segment_marks marks[SEGMENT_MARK_SOURCES];
};

/* A rank as its host's last heartbeat told. */
struct segment_far_rank {
    uint64_t generation;
    uint64_t stamp; /* With MUSTER_WIRE_DROPS. */
    int64_t clock_skew_ns;
    uint64_t clock_error_ns;
    uint32_t pid;
    uint32_t state; /* The protocol's Seat.State. */
    char host[LIMIT_HOST_NAME + 1];
};

/* What a wait for a mark is for. It has no padding, and the label is filled up with zeros. */
struct segment_query {
    uint64_t after;
    int64_t rank; /* The job's, or -1 for any. */
    char label[LIMIT_LABEL + 1];
};

struct segment_find {
    uint64_t stamp; /* Of the earliest such mark, or 0. */
    uint64_t time_ns;
    uint64_t lost_until; /* 0, or no lost mark that might have matched is later than this. */
    uint32_t rank, lost_rank;
    uint32_t is_from_gpu;
    uint32_t code; /* As scan_prospect() gives. */
};

/* A rank's query about the marks of other hosts, and the daemon's answer. */
struct segment_ticket {
    uint64_t id;        /* Never used twice. 0 while the query is written, and when it is free. */
    uint64_t used_ns;   /* Only for the rank itself. */
    uint32_t is_wanted; /* The rank sets it, and the daemon clears it. */
    struct segment_query query;
    uint64_t surveyed_id; /* Every host has been asked about that query, and had no such mark. */
    uint64_t answered_id; /* The find is about that query, and is final. */
    struct segment_find find;
};

/* What the daemon tells about the other hosts. */
struct segment_abroad {
    uint32_t bell;          /* A futex, on which the daemon waits for this host's arrivals. */
    uint32_t tickets_drawn; /* Ever. The bell rings for each. */
    /* By parity. The envoy's stamp publishes them. */
    _Alignas(64) struct muster_wire_folds folds[2];
    char host[LIMIT_HOST_NAME + 1];
    char cause[SEGMENT_CAUSE_TEXT_SIZE];  /* Of a verdict that the envoy proposed. */
    uint32_t job_rank_after[LIMIT_RANKS]; /* By seat: the rank plus one, or 0. */
};

#endif
