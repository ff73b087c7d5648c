/* Watched jobs. Each watched rank has a barrier of one seat, in whose segment it logs its
 * collectives. The daemon gathers those barriers by job, notices when a job stands still, and
 * passes the logs on. It does not compare them: the command does, with those of all hosts. */
#ifndef DAEMON_CORE_JOBS_H
#define DAEMON_CORE_JOBS_H

#include "daemon/core/core.h"

#define STACK_KINDS 2

struct kept_stack {
    char *frames, *error; /* Owned. Both are NULL if there is no stack. */
    uint64_t taken_wall_ns;
    uint64_t entered; /* The rank's `entered` then. Once that changes, the stack is out of date. */
};

struct watched_rank {
    TAILQ_ENTRY(watched_rank) link;
    struct job *job;
    struct barrier *barrier;
    Muster__Watch watch;
    uint64_t entered;  /* The collectives that it has entered, in all groups. */
    uint64_t progress; /* Changes with each of its counters. */
    uint64_t moved_ns; /* When `progress` last changed. */
    uint64_t seen_ns;  /* When it was last seen alive. */
    uint64_t gone_wall_ns;
    bool was_stopped; /* When its stacks fell due. Taking one stops it for a moment. */
    struct kept_stack stack[STACK_KINDS];
    uint64_t stacks_given_ns[STACK_KINDS]; /* When its monitor last gave each, even as an error. */
};

/* One run of a job, on this host. It ends once its ranks here have all gone. */
struct job {
    TAILQ_ENTRY(job) link;
    struct core *core;
    TAILQ_HEAD(, watched_rank) ranks;
    uint64_t incarnation; /* That of its first rank's barrier. */
    uid_t uid;
    uint32_t size;
    struct family family;
    uint64_t opened_wall_ns, ended_wall_ns;
    uint64_t progress;         /* The sum of its ranks'. */
    uint64_t moved_ns;         /* When `progress` last changed. */
    uint64_t collectives;      /* The most that one of its ranks has entered. */
    uint64_t waiting_since_ns; /* Of the rank that has waited longest, or 0. */
    bool is_late;              /* A rank here has waited for warn_after. */
    bool is_found_late;        /* A monitor has found it late, with the other hosts' ranks. */
    bool is_told;              /* A monitor has had its turn for this stall. */
    uint64_t told_progress;    /* `progress` at that time. */
    uint64_t stacks_wanted_ns, stacks_wanted_progress;
    bool has_incident, owes_incident; /* Its file is on disk, and that file is out of date. */
    uint64_t incident_ns;             /* When that file was last written. */
    char name[LIMIT_NAME + 1];
    char slurm_job[SLURM_JOB_SIZE];
};

/* A `muster exec` that is connected. Its session owns it, and it starts zeroed. */
struct monitor {
    LIST_ENTRY(monitor) link;
    uid_t uid;
    uint64_t id; /* 0 until its first Monitor request. */
    bool ending_is_told;
    bool is_leaving; /* Its command has ended. */
    char job[LIMIT_NAME + 1];
    char refusal[LIMIT_REASON + 1]; /* Why one of its ranks could not be watched, or empty. */
};

/* jobs.c */

/* Adds the barrier of an Open that has a Watch to its job. False: out of memory. */
bool jobs_admit(struct barrier *barrier, const Muster__Open *open);

/* Call it before such a barrier is freed. */
void jobs_remove(struct barrier *barrier);

/* Reads every job's progress, writes incidents, and frees the jobs that have ended with their
 * barriers. */
void jobs_sample(struct core *core);

/* The next job in the order of incarnations and then of users, or NULL. A client chooses the
 * incarnation that it hands back, so two users' jobs may have the same. */
struct job *jobs_after(const struct core *core, uint64_t incarnation, uid_t uid);

/* Has the monitors take the job's stacks, unless those are fresh. */
void job_want_stacks(struct job *job);

/* Takes note of what another host's Canvass asks and tells. */
void jobs_hear_canvass(struct core *core, const Muster__Canvass *asked);

/* NULL if the rank's `muster exec` is not connected. */
struct monitor *rank_monitor(const struct watched_rank *rank);
bool rank_stacks_are_due(const struct watched_rank *rank);

/* Serves a Monitor. The caller frees the result with free(). NULL: out of memory. */
Muster__Monitored *monitor_serve(struct core *core, struct monitor *monitor, uid_t uid,
                                 const Muster__Monitor *request);

/* Whether the command of any monitor still runs. */
bool monitors_have_command(const struct core *core);

void monitor_close(struct monitor *monitor);

/* Lets a monitor know why the Open of one of its ranks was refused. */
void monitor_hear_refusal(struct core *core, uid_t uid, uint64_t id, const char *message);

/* Serves a Stack. One for a rank that the user does not have is ignored. */
void jobs_take_stack(struct core *core, uid_t uid, const Muster__Stack *stack);

/* job_report.c */

/* A group's counters, as struct watch_group explains them. */
struct group_counters {
    uint64_t id, entered, started, finished, unseen_end;
};

/* False if that place in the segment holds no group. */
bool counters_read(const struct watch_group *group, struct group_counters *out);

/* Returns how many of the rank's notices it has stored. */
size_t notices_read(const struct segment_watch *watch, char out[WATCH_NOTICES][LIMIT_REASON + 1]);

/* Describes a job that has just been sampled, with up to `history` collectives of each group. The
 * caller frees the message with job_report_free(), before the loop runs again. NULL: out of
 * memory. */
Muster__WatchedJob *job_report_new(const struct job *job, size_t history);
void job_report_free(Muster__WatchedJob *message);

/* The same for a job that has ended. The caller frees the message with
 * muster__watched_job__free_unpacked(). */
Muster__WatchedJob *job_report_of_ended(const struct ended_barrier *entry, size_t history);

#endif
