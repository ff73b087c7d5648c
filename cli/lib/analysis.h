/* Finding out what happened at a barrier, for status, why, top, history, trace and report. All of
 * it works on the daemon's description of a barrier, the message Barrier in proto/muster.proto.
 * Despite their names, its `seats` and `n_seats` go by the job's ranks.
 *
 * Each file below calls only those above it. */
#ifndef CLI_LIB_ANALYSIS_H
#define CLI_LIB_ANALYSIS_H

#include "cli/lib/cli.h"

/* barrier.c: reading a description */

/* Whether every list has the length, and every index the range, that the schema promises. All files
 * after barrier.c rely on this. */
bool barrier_is_valid(const Muster__Barrier *barrier);
bool history_is_valid(const Muster__History *history, size_t ranks);
bool stall_is_valid(const Muster__Stall *stall, size_t ranks);

/* The rank's arrival at the current generation, or NULL. */
const Muster__Arrival *barrier_arrival(const Muster__Barrier *barrier, rank_id rank);

/* Never NULL: what is unknown reads as empty. */
const Muster__History *barrier_history(const Muster__Barrier *barrier);
const Muster__Site *history_site(const Muster__History *history, uint32_t site);

/* When the barrier broke, ended or was described, whichever came first. */
uint64_t barrier_time_ns(const Muster__Barrier *barrier);

const char *barrier_state_name(const Muster__Barrier *barrier);
enum colour barrier_state_colour(const Muster__Barrier *barrier);
const char *rank_state_name(const Muster__Seat *seat);

/* "rank 3", or across hosts "rank 3 on node2". */
struct string barrier_rank_string(const Muster__Barrier *barrier, rank_id rank);

/* The name lasts until the next call. */
const char *user_name(uint32_t uid);

json_t *barrier_name_json(const Muster__Barrier *barrier); /* An object with its job and name. */
json_t *verdict_json(const Muster__Verdict *verdict);

/* A Barrier message that has passed barrier_is_valid(), with where it came from. It owns
 * nothing. */
struct barrier_info {
    const Muster__Barrier *barrier;
    Muster__Barrier *const *related; /* Where its missing ranks may wait. May include `barrier`. */
    size_t related_count;
    const char *path; /* Of the incident file, or NULL. */
    bool is_open;
    const struct remote_result *remote; /* NULL on one host. */
    /* The next incarnation, if only ranks that came too late for this one opened it. Or NULL. */
    const Muster__Barrier *latecomers;
};

/* Whether the barrier is broken, or open with a rank waiting. Only then has it a wait graph. */
bool info_is_blocked(const struct barrier_info *info);

/* Whether the rank is on a silent host: see remote.c. */
bool info_rank_is_silent(const struct barrier_info *info, rank_id rank);

/* "ended" for a barrier that ended without breaking, else barrier_state_name(). */
const char *info_state_name(const struct barrier_info *info);

/* lateness.c: who is late. Every figure is the least that the clocks' errors allow. */

/* Physical times, with a column for each rank and a row for each point that the ranks pass: a
 * generation, or a mark that each of them made. */
struct timings {
    const Muster__Barrier *barrier;
    size_t rows;
    size_t ranks;
    size_t channels;    /* Among the rows. One late rank makes a late row in each channel. */
    uint64_t *time_ns;  /* [row][rank]. 0: none, or the rank's clock is off. */
    uint64_t *error_ns; /* [row][rank]: the bound on that time's error. */
    bool *is_skewed;    /* [rank]: its clock is off. */
    bool is_sample;     /* Some rows were overwritten before the daemon could copy them. */
};

/* The rows are those of the barrier's History. */
struct timings timings_of_generations(const Muster__Barrier *barrier);

/* A row holds each rank's nth mark with one label. `generations` tells whose clocks are off. */
struct timings timings_of_marks(const Muster__Barrier *barrier, const struct timings *generations);

/* The median of a rank's error bounds, which differ from row to row only across hosts. */
uint64_t timings_median_error_ns(const struct timings *timings, rank_id rank);

void timings_free(struct timings *timings);

struct row_lateness {
    uint64_t first_ns; /* The times of the first and the last arrival, or 0 if there is none. */
    uint64_t last_ns;
    uint64_t wait_ns;  /* The largest lateness. */
    rank_id last_rank; /* NO_RANK if it is too close to call. */
    uint64_t cost_ns;  /* How long all the others waited for that rank alone. */
};

struct rank_lateness {
    size_t count; /* The rows in which the rank has a time. */
    uint64_t p50_ns, p99_ns;
    size_t last_count;
    uint64_t cost_ns;
    size_t slow_count; /* Not 0: the rank is a straggler, and was late in this many rows, */
    uint64_t slow_ns;  /* typically by this much behind the median rank. */
};

struct lateness {
    struct timings timings;
    uint64_t *behind_ns;        /* [row][rank]: how long after the row's first the rank came. */
    struct row_lateness *row;   /* [row] */
    struct rank_lateness *rank; /* [rank] */
    uint64_t wait_p50_ns, wait_p99_ns;
};

/* Takes over the timings, which lateness_free() frees too. */
struct lateness lateness_of(struct timings timings);
void lateness_free(struct lateness *lateness);

/* One sentence that names the stragglers, or says that there is none. `what` is "generations" or
 * "marks". Returns whether there is a straggler. */
bool lateness_summary(const struct lateness *lateness, const char *what, struct string *out);

/* One sentence on which generations the figures come from. */
struct string lateness_basis(const Muster__History *history);

/* Generations a second on one channel, from the first row to until_ns. */
double lateness_rate(const struct lateness *generations, const Muster__History *history,
                     uint64_t until_ns);

struct span {
    uint64_t from_ns, to_ns; /* to_ns is 0 where there is nothing to draw. */
};

/* From a rank's arrival in that row to the last arrival. Empty if the rank's clock is off. */
struct span lateness_wait_span(const struct lateness *generations, const Muster__History *history,
                               size_t row, rank_id rank);

/* Adds the figures of all ranks to the object, and returns the object. */
json_t *lateness_json(json_t *object, const struct lateness *lateness);

/* wait_graph.c: who keeps a barrier waiting. A node is the wait at one barrier, and an edge is a
 * rank that is missing there because it waits at another. */

#define WAIT_GRAPH_NODES_MAX 16

/* The order matters: wait_graph.c compares these. */
enum missing_state {
    MISSING_DEAD,
    MISSING_LEFT,
    MISSING_STOPPED,
    MISSING_NEVER_JOINED,
    MISSING_WAITING_ELSEWHERE,
    MISSING_ENQUEUED,
    MISSING_NOT_ENQUEUED,
    MISSING_NOT_ARRIVED /* A host rank that runs. */
};

struct missing_rank {
    rank_id rank;
    enum missing_state state;
    const Muster__Barrier *elsewhere; /* Where its process waits, or NULL. */
};

/* The present wait, or the one at the time when the first node's barrier broke. */
struct wait_node {
    const Muster__Barrier *barrier;
    uint32_t channel;
    uint64_t generation;
    uint64_t since_ns; /* 0: nobody waited. */
    struct missing_rank *missing;
    size_t count; /* Of missing. */
};

struct cycle_step {
    const Muster__Barrier *barrier;
    rank_id rank; /* Is missing there, and waits at the next step's barrier. */
};

struct wait_graph {
    uint64_t since_error_ns; /* Of the first node's since_ns, if that is by another host's clock. */
    struct wait_node nodes[WAIT_GRAPH_NODES_MAX]; /* Depth first, from the barrier asked about. */
    size_t count;
    struct cycle_step cycle[WAIT_GRAPH_NODES_MAX]; /* The first that was found. */
    size_t cycle_length;
};

/* For a barrier that info_is_blocked(). The caller ends with wait_graph_free(). */
void wait_graph_build(struct wait_graph *graph, const struct barrier_info *info);
void wait_graph_free(struct wait_graph *graph);

/* The rank's arrival at the node's generation, or NULL. */
const Muster__Arrival *wait_node_arrival(const struct wait_node *node, rank_id rank);

const char *missing_state_name(enum missing_state state); /* For JSON. */
const char *missing_state_text(enum missing_state state); /* For people. */

/* An array of lines, which the caller owns. The first says what is wrong. Unless lists_all, many
 * ranks in one state fold into one line. */
json_t *wait_graph_explain(const struct wait_graph *graph, bool lists_all);

/* incidents.c: incident files */

struct incident {
    Muster__Incident *message;
    char *path;
};

/* Starts zeroed. */
struct incidents {
    struct incident *all;
    size_t count;
};

bool incidents_add_file(struct incidents *incidents, const char *path);

/* Adds the files in a state folder that the caller may read. job is "" for all. */
void incidents_add_state(struct incidents *incidents, const char *state_dir, const char *job);

void incidents_free(struct incidents *incidents);

/* merge.c: a barrier that spans hosts, from one part for each host. Messages move from the parts
 * into the barrier, and are then freed with the barrier. */

struct parts {
    const Muster__Barrier *barrier;
    /* Owned. Each has passed part_is_valid() in remote.c, and no two have a rank in common. */
    Muster__Part **all;
    size_t count;
    struct rank_set ranks; /* Of all those parts. */
};

/* Merges the ranks' states, the current generation and the last stall. Returns the error bound on
 * when the wait began. */
uint64_t parts_merge_state(Muster__Barrier *barrier, struct parts *parts);

/* Merges at most as much history as was asked for. A rank without a part has no times. */
void parts_merge_history(Muster__Barrier *barrier, struct parts *parts,
                         const Muster__Canvass *asked);

/* remote.c: fetching those parts. A host from which none comes is silent. */

/* How the fetch went for one barrier. */
struct remote_result {
    struct remote_result *next;
    const Muster__Barrier *barrier;
    uint64_t since_error_ns; /* The error bound on when the current wait began. */
    struct string error;     /* Why the other hosts could not be asked, or empty. */
    struct rank_set silent;  /* The ranks of the silent hosts. */
};

/* Set the first four fields, and leave the rest zero. */
struct remote_fetcher {
    const char *socket;
    const char *no_daemon_reason;      /* Not NULL: no daemon is asked, and users are told this. */
    const struct incidents *incidents; /* Where parts are looked for first, or NULL. */
    uint32_t history;                  /* The most generations, and marks of a rank, to ask for. */

    json_t *silent_hosts; /* Its keys are the hosts that were silent last time. */
    struct remote_result *done;
};

/* Fetches the parts, and merges them into the barrier, which must be valid and stays so. NULL for a
 * barrier on one host. The result lasts until remote_fetcher_clear(), and a second call only gives
 * it again. */
const struct remote_result *remote_fetch(struct remote_fetcher *fetcher, Muster__Barrier *barrier,
                                         bool with_history);

/* Call it when the barriers are freed. The fetcher still knows which hosts were silent. */
void remote_fetcher_clear(struct remote_fetcher *fetcher);
void remote_fetcher_free(struct remote_fetcher *fetcher);

/* One sentence that names the silent hosts. Empty if there is none, or for NULL. */
struct string remote_silent_text(const struct remote_result *remote);

/* The silent hosts, each with its ranks. */
json_t *remote_silent_json(const struct remote_result *remote);

/* selection.c: the barriers that a command is about */

#define SELECTION_OPTIONS                                                                          \
    { "name", required_argument, NULL, 'N' }, { "incident", required_argument, NULL, 'I' },        \
        { "state-dir", required_argument, NULL, 'D' }, { "socket", required_argument, NULL, 'S' }, \
        COMMAND_HELP_OPTION

#define SELECTION_HELP                                                                             \
    "  --name NAME      only the barrier of this name\n"                                           \
    "  --incident FILE  read this incident file, and ask no daemon; repeat for more hosts\n"       \
    "  --state-dir DIR  look for incident files in this state folder\n"                            \
    "  --socket PATH    ask the daemon there\n"

/* Starts zeroed, but for `history`. */
struct selection {
    const char *job, *name, *state_dir, *socket;
    const char **files; /* Of --incident. */
    size_t file_count;
    uint32_t history; /* The most generations, and marks of a rank, to ask for. */

    struct barrier_info *infos; /* The result, by job and name. */
    size_t count;

    /* These own what the infos point to. */
    struct response response;
    struct incidents incidents;
    struct remote_fetcher fetcher;
};

/* Takes the option if it is one of SELECTION_OPTIONS. */
void selection_option(struct selection *selection, int option);

/* Takes the job from the arguments after the options. Selects the jobs that are open, or else the
 * one that ended last. Returns EXIT_OK, or another status having said why. The caller always ends
 * with selection_free(). */
int selection_load(struct selection *selection, int argc, char **argv);
void selection_free(struct selection *selection);

/* Whether the ranks that never joined the barrier were meanwhile in another of the same name, only
 * because they were started apart: see `struct family`. */
bool selection_has_split_job(const struct selection *selection, const Muster__Barrier *barrier);

/* "No barrier is open, ...", for when none was selected. It lasts until the next call. */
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
