/* What is wrong with a watched job, and which rank is the cause, for `muster why` and `muster
 * exec`. A diagnosis points into its job, which must outlive it. */
#ifndef CLI_LIB_DIAGNOSIS_H
#define CLI_LIB_DIAGNOSIS_H

#include "cli/lib/jobs.h"

/* A pause that is shorter than this is never looked into. */
#define DIAGNOSIS_PAUSE_NS (300 * NS_PER_MS)

static inline bool rank_is_gone(const Muster__WatchedRank *rank)
{
    return rank->gone_ns || rank->seat->state >= MUSTER__SEAT__STATE__LEFT;
}

/* When the rank reported an error, or else when it went. 0: neither. */
static inline uint64_t rank_departure_ns(const Muster__WatchedRank *rank)
{
    return rank->failed_ns ? rank->failed_ns : rank->gone_ns;
}

/* mismatch.c: members that made different calls */

struct side {
    struct call call; /* As one of `ranks` made it. */
    struct rank_set ranks;
    uint32_t count; /* Of ranks. */
};

/* The first collective of a group for which its members' calls differ. */
struct mismatch {
    const struct job_group *group; /* NULL: there is none. */
    uint64_t number;
    struct side *sides; /* Owned. The largest comes first. */
    size_t count;
    bool is_tie;        /* No side is larger than all others. */
    bool is_latest;     /* The calls also differ in the newest collective that can be compared. */
    bool is_unfinished; /* A member is not known to have finished a collective that differs. */
};

/* Of several groups' mismatches, gives the one that is likeliest to matter. */
struct mismatch mismatch_find(const struct watched_job *job);

/* call_order.c: the first rank to make a call out of its usual order, which no other rank made out
 * of order too. NO_RANK if there is none. */
rank_id out_of_order_rank_find(const struct watched_job *job);

/* departures.c: who went first */

struct first_to_go {
    rank_id rank;          /* NO_RANK: no rank has failed. */
    struct rank_set ranks; /* That rank, and those that went at the same time in the same way. */
    bool stands_out;       /* False: all that failed went alike, as when a job is cancelled. */
};

struct first_to_go first_to_go_find(const struct watched_job *job);

/* diagnosis.c: who waits for whom. All of it is pure logic. */

enum job_state {
    JOB_RUNNING,
    JOB_ENDED,
    JOB_QUIET,   /* It pauses for longer than usual, but no rank is known to wait. */
    JOB_WAITING, /* A rank has waited for longer than is usual at that call. */
    /* The rest give `muster why` the exit status 1. */
    JOB_LATE, /* A rank has waited for warn_after. */
    JOB_MISMATCH,
    JOB_FAILED /* A rank has ended badly, or the job has ended in a wait. */
};

/* Ranks that wait in one collective, or one rank that waits in a send or a receive. */
struct job_wait {
    const struct job_group *group; /* NULL for a transfer. */
    uint64_t number;               /* Of the collective. */
    struct call call;              /* Of the rank that has waited longest. */
    uint64_t waited_ns;
    bool is_unusual; /* False: it is listed only because an unusual wait leads to it. */
    struct rank_set waiting;
    /* The ranks that they wait for. An unseen member is in it only if no seen one is missing. */
    struct rank_set missing;
    uint32_t unknown; /* How many members have no log and no known rank. */
};

enum absence {
    ABSENT_UNSEEN,
    ABSENT_NOT_ENTERED,
    ABSENT_ENQUEUED, /* Its GPU has not got there. */
    ABSENT_HALTED,   /* It entered, and was stopped or killed before it was seen to finish. */
    ABSENCES
};

/* Why a rank of wait->missing is missing. */
enum absence wait_absence(const struct watched_job *job, const struct job_wait *wait, rank_id rank);

struct cycle_link {
    size_t wait;  /* Its place in the diagnosis. */
    rank_id rank; /* It is missing at that wait, and waits at the next link's. */
};

struct diagnosis {
    const struct watched_job *job;
    enum job_state state;
    uint64_t still_ns; /* For how long no running rank has moved. */
    /* The ranks at the root of it all. Empty if nothing is wrong, or if no rank stands out. */
    struct rank_set culprits;
    struct job_wait *waits; /* Along the chains: a wait comes before those that it leads to. */
    size_t wait_count;
    struct rank_set waiting;  /* The ranks of all waits. */
    struct cycle_link *cycle; /* The first cycle of waits that was found. */
    size_t cycle_length;
    struct mismatch mismatch; /* It is the cause only in JOB_MISMATCH. */
    struct first_to_go first;
    bool first_is_cause;
    bool is_by_call_order; /* The culprit is one of a tie or a cycle, and left its usual order. */
};

struct diagnosis diagnosis_of(const struct watched_job *job);
void diagnosis_free(struct diagnosis *diagnosis);

const char *job_state_name(enum job_state state);

/* Whether all of the job is seen, so that finding nothing means that nothing is wrong. */
bool job_is_fully_watched(const struct watched_job *job);

/* folds.c: ranks for which some text is the same, such as a stack */

struct fold {
    char *text;
    struct rank_set ranks;
};

/* Zero it before use. The folds are in the order in which their texts first came. */
struct folds {
    struct fold *all;
    size_t count;
};

/* An empty text is left out. */
void folds_add(struct folds *folds, rank_id rank, const char *text, size_t length);
void folds_free(struct folds *folds);

/* The rank's stack of that kind. Never NULL: a missing one comes back as an empty message. */
const Muster__Stack *rank_stack(const Muster__WatchedRank *rank, Muster__Stack__Kind kind);

/* The frames of Python's stack if there are any, and else those of the native one. */
const char *rank_frames(const Muster__WatchedRank *rank);

/* The frame of those that best says where the rank is, or an empty string. */
struct string rank_place(const Muster__WatchedRank *rank);

struct folds stacks_fold(const struct watched_job *job, Muster__Stack__Kind kind);
struct folds notices_fold(const struct watched_job *job);

/* Why stacks are missing. It is empty unless the job's state calls for stacks. */
struct folds stack_errors_fold(const struct diagnosis *diagnosis);

/* diagnosis_text.c and diagnosis_json.c */

/* The diagnosis in words, as a JSON array of escaped lines. The first says what is wrong. Unless
 * lists_all is set, long lists and stacks are cut. */
json_t *diagnosis_explain(const struct diagnosis *diagnosis, bool lists_all);

json_t *diagnosis_json(const struct diagnosis *diagnosis);

/* examine.c: looking at a job again, through the daemon. Each call replaces *job if it can. */

/* If the job has only just moved, watches it until it moves again or has paused. */
void job_observe(struct job_fetcher *fetcher, struct watched_job *job);

/* Has the ranks' stacks taken, and waits a while for them, longest for the culprits'. `pause`, if
 * not NULL, is called between looks, and returns false to give up. */
void job_get_stacks(struct job_fetcher *fetcher, struct watched_job *job,
                    bool (*pause)(void *context), void *context);

/* Asks once more. False if the daemon no longer gives the job. */
bool job_refresh(struct job_fetcher *fetcher, struct watched_job *job);

enum job_state job_state_of(const struct watched_job *job);

#endif
