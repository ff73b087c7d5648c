/* Watched jobs as the commands see them: the WatchedJob messages of one run's hosts, checked and
 * merged. "Watched jobs" in proto/muster.proto explains the messages' fields. */
#ifndef CLI_LIB_JOBS_H
#define CLI_LIB_JOBS_H

#include "cli/lib/cli.h"

struct incidents;

/* One host's part of a job. If the job has several hosts, every time in `part` has been put on the
 * store's clock. */
struct job_host {
    Muster__WatchedJob *part;
    uint64_t error_ns; /* The bound on the error of its times. 0 if it is the only host. */
    char *path;        /* Of its incident or summary file, or NULL. */
    bool is_open;      /* Its daemon says that a rank there still runs. */
};

struct job_rank {
    const Muster__WatchedRank *log; /* NULL, as is `host`, if the rank is unseen. */
    const struct job_host *host;
};

struct group_member {
    rank_id rank;
    const Muster__WatchedGroup *log;
};

struct job_group {
    uint64_t id;
    const char *name;
    uint32_t size;
    /* The members that are known. They are fewer than `size` only if the adapter cannot list them,
     * and some have no log. */
    struct rank_set ranks;
    struct group_member *members; /* Those that have a log of the group, by rising rank. */
    size_t count;                 /* Of `members`, and at least 1. */
};

/* One run of a job. It owns all that it points to. */
struct watched_job {
    const char *name;
    uint32_t uid;
    uint32_t size;
    uint64_t incarnation; /* On hosts[0]. */
    bool is_open;         /* On any host. */
    uint64_t opened_ns;
    uint64_t ended_ns; /* 0 while it is open, and if only a file from before its end is left. */
    uint64_t time_ns;  /* When it ended, or else when it was described. */
    uint64_t warn_after_ns;
    struct job_host *hosts; /* This host, or the first file, comes first. */
    size_t host_count;
    struct job_rank *ranks;   /* [size] */
    struct job_group *groups; /* The largest first, then by name and lowest rank. */
    size_t group_count;
    struct rank_set unseen;  /* The ranks that have not joined, or whose host sent nothing. */
    struct string ask_error; /* Why other hosts could not be asked for those, or empty. */
};

struct watched_jobs {
    struct watched_job *all; /* Sorted by name and incarnation. */
    size_t count;
};

/* jobs.c: checking, merging and reading */

/* Whether every list has the length, and every index the range, that proto/muster.proto promises.
 * All else here relies on that. */
bool job_part_is_valid(const Muster__WatchedJob *part);

/* A valid part, with where it came from. It owns nothing. */
struct job_source {
    const Muster__WatchedJob *part;
    const char *path;    /* Of a file that has this part or an older state of it, or NULL. */
    bool is_from_daemon; /* False: from that file. */
};

/* Merges copies of the parts, which must have the same size and no rank in common. */
struct watched_job job_merge(const struct job_source *sources, size_t count);
void job_free(struct watched_job *job);

/* One rank's call of a collective. */
struct call {
    uint64_t time_ns;
    uint64_t count;
    const Muster__Site *site; /* Never NULL. Its label is empty if it is unknown. */
};

/* The number of the oldest collective in the log. It is above `entered` if the log is empty. */
uint64_t log_first_number(const Muster__WatchedGroup *log);

/* False if the member has not entered that collective, or its log no longer has it. */
bool member_call(const struct watched_job *job, const struct group_member *member, uint64_t number,
                 struct call *out);

/* NULL if the rank has no log of the group. */
const struct group_member *group_member_find(const struct job_group *group, rank_id rank);

/* Never NULL: an unknown site comes back as an empty message. */
const Muster__Site *rank_site(const Muster__WatchedRank *rank, uint32_t site);

/* "rank 3" or "ranks 0-3", and if the job has several hosts "ranks 0-3 on node1, node2". */
struct string job_rank_string(const struct watched_job *job, rank_id rank);
struct string job_ranks_string(const struct watched_job *job, const struct rank_set *ranks);

/* One sentence that says which ranks are unseen, and why. Empty if there is none. */
struct string job_unseen_text(const struct watched_job *job);

/* The fields that a watched job starts with in the JSON of every command. */
json_t *job_json(const struct watched_job *job);

/* job_sources.c: finding the parts of a run, here, in files and on other hosts */

/* The caller sets what it needs, and zeroes the rest. */
struct job_fetcher {
    const char *socket;
    enum scope scope;
    /* If not NULL, no daemon is asked, and users get this text as the reason for unseen ranks. */
    const char *no_daemon_reason;
    const struct incidents *incidents; /* Or NULL. */
    uint32_t history;                  /* The most collectives of each group. Daemons give 64. */
    bool with_stacks, tells_late, tells_ending; /* As in a Canvass. */
    uint64_t timeout_ns;                        /* For a host's answer. 0: the usual. */

    json_t *ranks_seen; /* For each job that had unseen ranks last time, how many were seen. */
};

void job_fetcher_free(struct job_fetcher *fetcher);

/* Lists the valid parts in the response and in the fetcher's files, each once. The caller frees
 * *out with free(). */
size_t job_sources_list(const struct job_fetcher *fetcher, const struct response *response,
                        struct job_source **out);

/* When the part ended, or else when it was described. */
uint64_t job_source_time_ns(const struct job_source *source);
bool job_source_is_open(const struct job_source *source);

/* Adds the run that `own` belongs to, unless `jobs` has it. Its other parts come from `sources`,
 * and if ranks are still missing, from the other hosts. */
void jobs_add(struct watched_jobs *jobs, struct job_fetcher *fetcher, const struct job_source *own,
              const struct job_source *sources, size_t count);

/* Every job in the response to a Status that had with_watched, with its other hosts' ranks. */
struct watched_jobs jobs_of_response(struct job_fetcher *fetcher, const struct response *response);
void jobs_free(struct watched_jobs *jobs);

/* Asks the daemon for one run, open or just ended. With incarnation 0, that is this user's newest
 * of that name. False if the daemon does not give it. */
bool job_request(struct job_fetcher *fetcher, const char *name, uint64_t incarnation,
                 struct watched_job *out);

#endif
