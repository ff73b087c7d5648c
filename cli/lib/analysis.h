/* Finding out what happened at a barrier, for status, why, top, history, trace and report. All of
 * it works on the daemon's description of a barrier, the message Barrier in proto/muster.proto.
 * Despite its name, that message's `seats` is indexed by rank, and `n_seats` counts the ranks of
 * all hosts.
 *
 * Each section below is one .c file, which calls only the files of earlier sections. */
#ifndef CLI_LIB_ANALYSIS_H
#define CLI_LIB_ANALYSIS_H

#include "cli/lib/cli.h"
#include "cli/lib/jobs.h"

/* barrier.c: reading a description */

/* Whether every list has the length, and every index the range, that proto/muster.proto promises.
 * The other files of this header index by those values without checking again. */
bool barrier_is_valid(const Muster__Barrier *barrier);
bool history_is_valid(const Muster__History *history, size_t ranks);
bool stall_is_valid(const Muster__Stall *stall, size_t ranks);

/* The rank's arrival at the current generation, or NULL. */
const Muster__Arrival *barrier_arrival(const Muster__Barrier *barrier, rank_id rank);

/* Neither returns NULL: a missing history or an unknown site comes back as an empty message. */
const Muster__History *barrier_history(const Muster__Barrier *barrier);
const Muster__Site *history_site(const Muster__History *history, uint32_t site);

/* When the barrier broke, ended or was described, whichever came first. */
uint64_t barrier_time_ns(const Muster__Barrier *barrier);

const char *barrier_state_name(const Muster__Barrier *barrier);
enum colour barrier_state_colour(const Muster__Barrier *barrier);
const char *barrier_rows_name(const Muster__Barrier *barrier); /* "generations" or "collectives". */
const char *rank_state_name(const Muster__Seat *seat);

/* The number that users know the rank by. In a watched group, it is the rank's number in the job.
 */
rank_id barrier_rank_number(const Muster__Barrier *barrier, rank_id rank);

/* The same for a list of ranks. */
struct rank_set barrier_rank_numbers(const Muster__Barrier *barrier, const uint32_t *ranks,
                                     size_t count);

/* "rank 3", or across hosts "rank 3 on node2". */
struct string barrier_rank_string(const Muster__Barrier *barrier, rank_id rank);

json_t *barrier_name_json(const Muster__Barrier *barrier); /* An object with its job and name. */
json_t *verdict_json(const Muster__Verdict *verdict);

/* A Barrier message that has passed barrier_is_valid(), with where it came from. It owns
 * nothing. */
struct barrier_info {
    const Muster__Barrier *barrier;
    /* Barriers at which this one's missing ranks may wait. The list may include `barrier`
     * itself. */
    Muster__Barrier *const *related;
    size_t related_count;
    const char *path; /* Of the incident file, or NULL. */
    bool is_open;
    const struct remote_result *remote; /* NULL on one host. */
    /* The next incarnation, if only ranks that came too late for this one opened it. Otherwise
     * NULL. */
    const Muster__Barrier *latecomers;
    const struct watched_job *job; /* For a watched group, its job. Otherwise NULL. */
};

/* Whether the barrier is broken, or open with a rank waiting. Only such a barrier has a wait
 * graph. */
bool info_is_blocked(const struct barrier_info *info);

/* Whether the rank's host sent no part, so that the rank's times and call sites are unknown. */
bool info_rank_is_silent(const struct barrier_info *info, rank_id rank);

/* "ended" for a barrier that ended without breaking, else barrier_state_name(). */
const char *info_state_name(const struct barrier_info *info);

/* lateness.c: who is late. Clocks have errors, so each lateness is a lower bound: the least that
 * the error bounds allow. */

/* Physical times, with a column for each rank and a row for each point that the ranks pass: a
 * generation, or a mark that each of them made. */
struct timings {
    const Muster__Barrier *barrier;
    size_t rows;
    size_t ranks;
    size_t channels;    /* How many channels the rows come from. */
    uint32_t *channel;  /* [row] */
    uint32_t *site;     /* [row]: the History's site of the first rank that has a time. */
    uint64_t *time_ns;  /* [row][rank]. 0: no time is known, or the rank's clock is off. */
    uint64_t *error_ns; /* [row][rank]: the bound on that time's error. */
    bool *is_skewed;    /* [rank]: whether the rank's clock is off. */
    bool is_sample;     /* Some rows were overwritten before the daemon could copy them. */
    bool lacks_start;   /* There were rows before the first. */
    bool may_not_wait;  /* Ranks may pass a row before all have come. */
};

/* Timings with one row for each row of the barrier's History. */
struct timings timings_of_generations(const Muster__Barrier *barrier);

/* Timings in which a row holds each rank's nth mark with one label. `generations`, from
 * timings_of_generations(), tells whose clocks are off. */
struct timings timings_of_marks(const Muster__Barrier *barrier, const struct timings *generations);

/* A sentence about a rank that has made more or fewer marks than the others, or "". */
struct string marks_unequal_text(const Muster__Barrier *barrier);

/* The median of a rank's error bounds, which differ from row to row only across hosts. */
uint64_t timings_median_error_ns(const struct timings *timings, rank_id rank);

void timings_free(struct timings *timings);

struct row_lateness {
    uint64_t first_ns; /* The times of the first and the last arrival, or 0 if there is none. */
    uint64_t last_ns;
    uint64_t wait_ns;  /* How long after the first arrival the last one came. */
    rank_id last_rank; /* Who came last. NO_RANK: clock errors leave that in doubt. */
    uint64_t cost_ns;  /* How long all the others waited for last_rank alone. */
};

struct rank_lateness {
    size_t count;            /* The rows in which the rank has a time. */
    uint64_t p50_ns, p99_ns; /* Of its behind_ns in those rows. */
    size_t last_count;       /* The rows in which it is last_rank. */
    uint64_t cost_ns;        /* The sum of cost_ns over the rows in which it is last_rank. */
    bool is_straggler;       /* stragglers_find() sets it. */
};

struct lateness {
    struct timings timings;
    uint64_t *behind_ns;        /* [row][rank]: the time since the row's first arrival. */
    struct row_lateness *row;   /* [row] */
    struct rank_lateness *rank; /* [rank] */
    uint64_t wait_p50_ns, wait_p95_ns, wait_p99_ns;
};

/* Takes over the timings, which lateness_free() frees too. */
struct lateness lateness_of(struct timings timings);
void lateness_free(struct lateness *lateness);

/* One sentence that says whether the figures come from all generations, the newest or a sample. */
struct string lateness_basis(const Muster__Barrier *barrier);

/* Generations a second, averaged over the channels, from the history's first row to until_ns. */
double lateness_rate(const struct lateness *generations, const Muster__History *history,
                     uint64_t until_ns);

struct span {
    uint64_t from_ns, to_ns; /* to_ns is 0 where there is nothing to draw. */
};

/* The rank's wait in that row, from its own arrival to the last arrival. If the rank's clock is
 * off, the span has no length, and lies at the last arrival. */
struct span lateness_wait_span(const struct lateness *generations, const Muster__History *history,
                               size_t row, rank_id rank);

/* Adds the figures of all ranks to the object, and returns the object. */
json_t *lateness_json(json_t *object, const struct lateness *lateness);

/* stragglers.c: which ranks slow a job down */

struct straggler {
    struct rank_set ranks; /* One rank, or all ranks of a host. */
    const char *host;      /* "" for a job on one host. */
    bool is_whole_host;
    const Muster__Barrier *barrier; /* Where most of its lateness arose. */
    size_t step_count, late_count; /* The steps that were judged, and those in which it was late. */
    uint64_t step_ns, late_ns;     /* The median of each. */
    uint64_t elapsed_ns, cost_ns;  /* The sum of each, with the longest three cut short. */
};

struct stragglers {
    bool is_judged;        /* False: there are too few rows or ranks. */
    struct straggler *all; /* Costliest first. The caller frees it. */
    size_t count;
};

struct straggler_table {
    struct lateness *lateness;
    rank_id *ranks; /* The job's rank of each column. No two are equal. */
};

/* Judges the tables together, so that a rank's wait in one explains its lateness in another. */
struct stragglers stragglers_find(const struct straggler_table *tables, size_t count);

double straggler_share(const struct straggler *straggler); /* Of the elapsed time, from 0 to 1. */
bool straggler_is_late_in_each_step(const struct straggler *straggler);

/* figures.c: the figures and verdicts of the barriers that a command shows */

struct job_figures {
    const Muster__Barrier *barrier; /* Any of its barriers. */
    size_t joined_count;            /* The barriers that were judged together. */
    struct stragglers at_generations;
    const struct stragglers *verdict; /* at_generations, or if they are too few, one of marks. */
    const char *what;                 /* The verdict's word for its rows, such as "marks". */
};

struct barrier_figures {
    const struct barrier_info *info;
    const struct job_figures *job;
    struct lateness generations, marks;
    bool is_joined; /* Its generations were judged with the job's, and not in at_generations. */
    struct stragglers at_generations, at_marks;
};

struct figures {
    struct barrier_figures *barriers; /* In the order of the infos, which must outlive them. */
    size_t count;
    struct job_figures *jobs;
    size_t job_count;
};

struct figures figures_of(const struct barrier_info *infos, size_t count);
void figures_free(struct figures *figures);

/* The verdict on this barrier's generations, or NULL if it is about other barriers too. */
const struct stragglers *figures_own_verdict(const struct barrier_figures *figures);

/* One sentence that names the stragglers, or says that there is none. */
struct string stragglers_summary(const struct stragglers *stragglers, const char *what,
                                 bool with_places);
struct string job_figures_summary(const struct job_figures *job);

json_t *figures_jobs_json(const struct figures *figures); /* An array with each job's verdict. */

/* view.c: barriers and watched groups in one form */

struct view {
    /* Those from shown_count on are not asked for, but are needed to judge their jobs. */
    struct barrier_info *infos;
    size_t count, shown_count;
    void **blocks;
    size_t block_count;
};

/* The infos, then the jobs' groups. If `name` is not NULL, only groups of that name are shown. The
 * view points into the infos' barriers and into the jobs. */
struct view view_of(const struct barrier_info *infos, size_t count, const struct watched_jobs *jobs,
                    const char *name);
void view_free(struct view *view);

/* wait_graph.c: who keeps a barrier waiting. A node is the wait at one barrier. An edge is a rank
 * that is missing at one barrier because it waits at another. */

#define WAIT_GRAPH_NODES_MAX 16

/* Why a rank is missing. Keep the order: missing_rank_of() compares these with <= and >. */
enum missing_state {
    MISSING_DEAD,
    MISSING_LEFT,
    MISSING_STOPPED,
    MISSING_NEVER_JOINED,
    MISSING_WAITING_ELSEWHERE,
    MISSING_ENQUEUED,
    MISSING_NOT_ENQUEUED,
    MISSING_NOT_ARRIVED /* A host rank that is running. */
};

struct missing_rank {
    rank_id rank;
    enum missing_state state;
    const Muster__Barrier *elsewhere; /* The barrier at which the rank's process waits, or NULL. */
};

/* The wait at one barrier: as it is now, or, if the barrier asked about is broken, as it was when
 * that barrier broke. */
struct wait_node {
    const Muster__Barrier *barrier;
    uint32_t channel;
    uint64_t generation;
    uint64_t since_ns; /* When the wait began. 0: nobody waited. */
    struct missing_rank *missing;
    size_t count; /* Of missing. */
};

struct cycle_step {
    const Muster__Barrier *barrier;
    rank_id rank; /* It is missing at `barrier`, and waits at the next step's barrier. */
};

struct wait_graph {
    /* The error bound on nodes[0].since_ns, if that time came from another host's clock. */
    uint64_t since_error_ns;
    struct wait_node nodes[WAIT_GRAPH_NODES_MAX]; /* Depth first, from the barrier asked about. */
    size_t count;
    struct cycle_step cycle[WAIT_GRAPH_NODES_MAX]; /* The first cycle of waits that was found. */
    size_t cycle_length;
};

/* Call it only if info_is_blocked(). The caller frees the graph with wait_graph_free(). */
void wait_graph_build(struct wait_graph *graph, const struct barrier_info *info);
void wait_graph_free(struct wait_graph *graph);

/* The rank's arrival at the node's generation, or NULL. */
const Muster__Arrival *wait_node_arrival(const struct wait_node *node, rank_id rank);

const char *missing_state_name(enum missing_state state); /* For JSON. */
const char *missing_state_text(enum missing_state state); /* For people. */

/* The graph in words, as a JSON array of lines that the caller owns. The first line says what is
 * wrong. Many missing ranks in the same state share one line, unless lists_all is set. */
json_t *wait_graph_explain(const struct wait_graph *graph, bool lists_all);

/* incidents.c: incident files */

struct incident {
    Muster__Incident *message;
    char *path;
};

/* The incident files that have been read. Zero it before use. */
struct incidents {
    struct incident *all; /* Of barriers. */
    size_t count;
    struct incident *watched; /* Of watched jobs, with their summaries. */
    size_t watched_count;
};

bool incidents_add_file(struct incidents *incidents, const char *path);

/* Adds the files in a state folder that the caller may read. job is "" for all. */
void incidents_add_state(struct incidents *incidents, const char *state_dir, const char *job);

void incidents_free(struct incidents *incidents);

/* merge.c: completing the description of a barrier that spans hosts, from each host's part. Merging
 * moves messages out of the parts and into the description, which then owns them. */

struct parts {
    const Muster__Barrier *barrier;
    /* The parts, which this struct owns. Each has passed part_is_valid() in remote.c, and no two
     * have a rank in common. */
    Muster__Part **all;
    size_t count;
    struct rank_set ranks; /* The ranks of all the parts together. */
};

/* Merges the ranks' states, the current generation and the last stall. Returns the error bound on
 * when the wait began. */
uint64_t parts_merge_state(Muster__Barrier *barrier, struct parts *parts);

/* Merges the parts' histories, up to the generations and marks that `asked` allows. A rank whose
 * host sent no part gets no times. */
void parts_merge_history(Muster__Barrier *barrier, struct parts *parts,
                         const Muster__Canvass *asked);

/* remote.c: fetching the other hosts' parts. A host that sends none is a silent host. */

/* How the fetch went for one barrier. */
struct remote_result {
    struct remote_result *next;
    const Muster__Barrier *barrier;
    uint64_t since_error_ns; /* The error bound on when the current wait began. */
    struct string error;     /* Why the other hosts could not be asked, or empty. */
    struct rank_set silent;  /* The ranks of the silent hosts. */
};

/* The caller sets `socket`, `no_daemon_reason`, `incidents` and `history`, and zeroes the rest. */
struct remote_fetcher {
    const char *socket;
    /* If not NULL, no daemon is asked, and users get this text as the reason for missing parts. */
    const char *no_daemon_reason;
    const struct incidents *incidents; /* Where parts are looked for first, or NULL. */
    uint32_t history;                  /* The most generations, and marks of a rank, to ask for. */

    json_t *silent_hosts; /* An object whose keys are the hosts that were silent last time. */
    struct remote_result *done;
};

/* Fetches the parts and merges them into the barrier, which must pass barrier_is_valid() and still
 * does afterwards. Returns NULL for a barrier on one host. The result is valid until
 * remote_fetcher_clear(). Until then, another call for that barrier returns it and fetches
 * nothing. */
const struct remote_result *remote_fetch(struct remote_fetcher *fetcher, Muster__Barrier *barrier,
                                         bool with_history);

/* Frees the results. Call it when their barriers are freed, since results are found by the
 * barrier's address. The fetcher still knows which hosts were silent. */
void remote_fetcher_clear(struct remote_fetcher *fetcher);
void remote_fetcher_free(struct remote_fetcher *fetcher);

/* One sentence that names the silent hosts. Empty if there is none, or if `remote` is NULL. */
struct string remote_silent_text(const struct remote_result *remote);

/* The silent hosts, each with its ranks. */
json_t *remote_silent_json(const struct remote_result *remote);

/* selection.c: the barriers and watched jobs that a command is about */

#define SELECTION_OPTIONS                                                                          \
    { "name", required_argument, NULL, 'N' }, { "incident", required_argument, NULL, 'I' },        \
        { "state-dir", required_argument, NULL, 'D' }, { "socket", required_argument, NULL, 'S' }, \
        SCOPE_OPTION, COMMAND_HELP_OPTION

#define SELECTION_HELP                                                                             \
    "  --name NAME      only the barrier of this name\n"                                           \
    "  --incident FILE  read this incident file, and ask no daemon; repeat for more hosts\n"       \
    "  --state-dir DIR  look for incident files in this state folder\n"                            \
    "  --this-host      look for no job on other hosts\n"                                          \
    "  --socket PATH    ask the daemon there\n"

/* The caller sets `history`, and zeroes the rest. */
struct selection {
    const char *job, *name, *state_dir, *socket;
    const char **files; /* Of --incident. */
    size_t file_count;
    bool is_of_this_host;
    uint32_t history; /* The most generations, and marks of a rank, to ask for. */

    struct barrier_info *infos; /* The selected barriers, sorted by job and name. */
    size_t count;
    struct watched_jobs jobs; /* The selected watched jobs, with `history` collectives a group. */
    struct job_fetcher job_fetcher;

    /* These own what the infos point to. */
    struct response response;
    struct incidents incidents;
    struct remote_fetcher fetcher;
};

/* Stores an option from command_option() if it is one of SELECTION_OPTIONS, and ignores others. */
void selection_option(struct selection *selection, int option);

/* Reads the optional job name after the options, and fills in `infos` with the barriers of the jobs
 * that are open, or else of the job that ended last, and `jobs` likewise. Returns EXIT_OK, or
 * prints an error and returns another status. Either way, the caller calls selection_free(). */
int selection_load(struct selection *selection, int argc, char **argv);
void selection_free(struct selection *selection);

/* Whether ranks that never joined this barrier were meanwhile in another with the same job and
 * name, but of another family. That happens when one job's ranks are started separately: see
 * `struct family`. */
bool selection_has_split_job(const struct selection *selection, const Muster__Barrier *barrier);

/* "No barrier is open, ...", for an empty selection. The string is valid until the next call. */
const char *selection_empty_text(const struct selection *selection);

/* The fields that a barrier starts with in the JSON of why, top and history. */
json_t *info_json(const struct barrier_info *info);

/* For the commands that write the selection to a file. */
struct export_format {
    const char *usual_path;
    const char *how_to_open;
    void (*write)(FILE *out, const struct selection *selection);
};

/* Reads the options, selects the barriers and writes the file. Returns the exit status. */
int export_main(const struct export_format *format, int argc, char **argv);

#endif
