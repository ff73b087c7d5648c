/* muster why: explains each barrier that is stuck or broken. lib/selection.c finds the barriers,
 * and lib/wait_graph.c works out who keeps them waiting. For watched jobs, lib/diagnosis.c does. */
#include <stdlib.h>
#include <string.h>

#include "cli/commands.h"
#include "cli/lib/analysis.h"
#include "cli/lib/diagnosis.h"

#define UNWATCHED_HINT                                                                             \
    "No job's collectives are watched here: to find a hang in PyTorch, NCCL or MPI, start the "    \
    "job with 'muster exec -- COMMAND'."

static json_t *arrival_json(const Muster__Arrival *arrival)
{
    if (!arrival)
        return json_null();
    json_t *object = json_object();
    object_set(object, "stamp", wide_json(arrival->stamp));
    object_set_text(object, "label", arrival->label);
    object_set_text(object, "file", arrival->file);
    object_set(object, "line", number_or_null_json(*arrival->file, arrival->line));
    return object;
}

static json_t *missing_rank_json(const Muster__Barrier *barrier, const struct missing_rank *missing)
{
    const Muster__Seat *seat = barrier->seats[missing->rank];
    json_t *object = json_object();
    object_set_number(object, "rank", missing->rank);
    if (*seat->host)
        object_set_text(object, "host", seat->host);
    object_set_text(object, "state", missing_state_name(missing->state));
    object_set(object, "pid", number_or_null_json(seat->pid, seat->pid));
    object_set_text(object, "gpu_uuid", seat->gpu_uuid);
    object_set_text(object, "gpu_pci", seat->gpu_pci);
    object_set(object, "waits_at",
               missing->elsewhere ? barrier_name_json(missing->elsewhere) : json_null());
    object_set(object, "last_seen", arrival_json(seat->last_seen));
    return object;
}

/* Adds the node's fields to the object, and returns the object. */
static json_t *with_node(json_t *object, const struct wait_node *node)
{
    json_t *arrivals = json_array(), *missing = json_array();
    for (rank_id rank = 0; rank < node->barrier->n_seats; rank++)
        json_array_append_new(arrivals, arrival_json(wait_node_arrival(node, rank)));
    for (size_t i = 0; i < node->count; i++)
        json_array_append_new(missing, missing_rank_json(node->barrier, &node->missing[i]));
    object_set_number(object, "generation", node->generation);
    object_set_number(object, "channel", node->channel);
    object_set(object, "since_ns", wide_json(node->since_ns));
    object_set(object, "arrivals", arrivals);
    object_set(object, "missing", missing);
    return object;
}

static json_t *graph_json(const struct barrier_info *info, const struct wait_graph *graph)
{
    json_t *chain = json_array(), *cycle = json_array();
    for (const struct wait_node *node = graph->nodes + 1; node < graph->nodes + graph->count;
         node++)
        json_array_append_new(chain, with_node(barrier_name_json(node->barrier), node));
    for (size_t i = 0; i < graph->cycle_length; i++) {
        json_t *step = barrier_name_json(graph->cycle[i].barrier);
        object_set_number(step, "rank", graph->cycle[i].rank);
        json_array_append_new(cycle, step);
    }
    const Muster__Departure *first = info->barrier->first_to_go;
    json_t *object = with_node(info_json(info), &graph->nodes[0]);
    object_set(object, "broken_ns", wide_json(info->barrier->broken_ns));
    object_set(object, "verdict", verdict_json(info->barrier->verdict));
    object_set(object, "chain", chain);
    object_set(object, "cycle", cycle);
    object_set(object, "first_to_go", first ? json_integer(first->rank) : json_null());
    if (info->remote)
        object_set_number(object, "since_error_ns", graph->since_error_ns);
    return object;
}

static void print_latecomers(const Muster__Barrier *latecomers)
{
    struct rank_set late = { 0 };
    for (rank_id rank = 0; rank < latecomers->n_seats; rank++)
        rank_set_put(&late, rank,
                     latecomers->seats[rank]->state != MUSTER__SEAT__STATE__NEVER_JOINED);
    print_line(COLOUR_NONE, "  %s came too late, at %s, when the others had given up",
               string_ranks(&late).text, string_time(latecomers->opened_ns).text);
}

/* Prints the wait graph of selection->infos[index], and sets is_explained for each barrier in it.
 * If an earlier graph has explained this barrier already, prints only the graph's first line. */
static void print_graph(const struct selection *selection, size_t index,
                        const struct wait_graph *graph, bool lists_all, bool *is_explained)
{
    const struct barrier_info *info = &selection->infos[index];
    enum colour colour = info->barrier->verdict ? COLOUR_RED : COLOUR_YELLOW;
    json_t *lines = wait_graph_explain(graph, lists_all);
    for (size_t i = 0; i < (is_explained[index] ? 1 : json_array_size(lines)); i++)
        print_line(i ? COLOUR_NONE : colour, "%s", json_string_value(json_array_get(lines, i)));
    json_decref(lines);
    if (info->latecomers)
        print_latecomers(info->latecomers);
    if (selection_has_split_job(selection, info->barrier))
        print_line(COLOUR_NONE,
                   "Its missing ranks have opened a barrier of the same name, but were "
                   "started apart. If they belong together, set a job: give all the same "
                   "MUSTER_JOB, and their rank and size.");
    struct string silent = remote_silent_text(info->remote);
    if (*silent.text)
        print_line(COLOUR_NONE, "%s", silent.text);
    if (info->path)
        print_line(COLOUR_NONE, "Incident file: %s", info->path);
    for (size_t link = 0; link < graph->count; link++)
        for (size_t i = 0; i < selection->count; i++)
            is_explained[i] |=
                selection->infos[i].barrier->incarnation == graph->nodes[link].barrier->incarnation;
}

static void print_all_is_well(const struct selection *selection)
{
    if (!selection->count) {
        print_line(COLOUR_NONE, "%s", selection_empty_text(selection));
        print_line(COLOUR_NONE, UNWATCHED_HINT);
        return;
    }
    size_t open = 0;
    for (size_t i = 0; i < selection->count; i++)
        open += selection->infos[i].is_open;
    if (open)
        print_line(COLOUR_GREEN, "Nothing is stuck or broken; %zu %s open.", open,
                   open == 1 ? "barrier is" : "barriers are");
    else
        print_line(COLOUR_GREEN, "Nothing is stuck or broken; job %s has ended.",
                   selection->infos[0].barrier->job);
    print_line(COLOUR_NONE, "That holds only for Muster's own barriers. " UNWATCHED_HINT);
}

/* Orders a job's barriers by when they broke, since the first break is the likeliest cause of the
 * rest. */
static int break_compare(const void *left, const void *right)
{
    const Muster__Barrier *a = ((const struct barrier_info *)left)->barrier,
                          *b = ((const struct barrier_info *)right)->barrier;
    /* An unbroken barrier's broken_ns is 0, which wraps around here and so comes last. */
    uint64_t first = a->broken_ns - 1, second = b->broken_ns - 1;
    int order = strcmp(a->job, b->job);
    order = order ? order : COMPARE(first, second);
    return order ? order : strcmp(a->name, b->name);
}

/* What has been printed or gathered so far. */
struct output {
    bool lists_all;
    json_t *barriers, *jobs; /* For --json. Otherwise NULL. */
    bool has_printed, has_found_fault;
};

static void print_barriers(const struct selection *selection, struct output *output)
{
    bool *is_explained = allocate(selection->count, sizeof *is_explained);
    for (size_t i = 0; i < selection->count; i++) {
        const struct barrier_info *info = &selection->infos[i];
        if (!info_is_blocked(info))
            continue;
        struct wait_graph graph;
        wait_graph_build(&graph, info);
        if (output->barriers) {
            json_array_append_new(output->barriers, graph_json(info, &graph));
        } else {
            fputs(output->has_printed ? "\n" : "", stdout);
            print_graph(selection, i, &graph, output->lists_all, is_explained);
        }
        wait_graph_free(&graph);
        output->has_printed = true;
        output->has_found_fault |= info->barrier->state != MUSTER__BARRIER__STATE__WAITING;
    }
    free(is_explained);
}

/* Only a job that stands still has its stacks taken. */
static void job_examine(struct job_fetcher *fetcher, struct watched_job *job)
{
    fetcher->history = 0;
    job_observe(fetcher, job);
    /* Longer logs tell which waits are usual, and where the calls began to differ. */
    fetcher->history = WATCH_LOG_LENGTH;
    if (job_state_of(job) >= JOB_ENDED && job_refresh(fetcher, job) && job->is_open &&
        job_state_of(job) >= JOB_QUIET)
        job_get_stacks(fetcher, job, NULL, NULL);
}

static void print_job(const struct watched_job *job, struct output *output)
{
    struct diagnosis diagnosis = diagnosis_of(job);
    if (output->jobs) {
        json_array_append_new(output->jobs, diagnosis_json(&diagnosis));
    } else {
        bool is_well = diagnosis.state <= JOB_ENDED && job_is_fully_watched(job);
        enum colour colour = is_well                           ? COLOUR_GREEN
                             : diagnosis.state >= JOB_MISMATCH ? COLOUR_RED
                                                               : COLOUR_YELLOW;
        json_t *lines = diagnosis_explain(&diagnosis, output->lists_all);
        fputs(output->has_printed ? "\n" : "", stdout);
        for (size_t i = 0; i < json_array_size(lines); i++)
            print_line(i ? COLOUR_NONE : colour, "%s", json_string_value(json_array_get(lines, i)));
        json_decref(lines);
        if (job->hosts->path && diagnosis.state >= JOB_LATE)
            print_line(COLOUR_NONE, "Incident file: %s", job->hosts->path);
    }
    output->has_printed = true;
    output->has_found_fault |= diagnosis.state >= JOB_LATE;
    diagnosis_free(&diagnosis);
}

static int print_selection(struct selection *selection, bool lists_all, bool as_json)
{
    struct output output = { .lists_all = lists_all,
                             .barriers = as_json ? json_array() : NULL,
                             .jobs = as_json ? json_array() : NULL };
    print_barriers(selection, &output);
    bool is_watching = false;
    for (size_t i = 0; i < selection->jobs.count; i++) {
        is_watching |= selection->jobs.all[i].is_open;
        job_examine(&selection->job_fetcher, &selection->jobs.all[i]);
        print_job(&selection->jobs.all[i], &output);
    }
    if (as_json)
        print_json(json_pack("{s:o,s:o}", "barriers", output.barriers, "jobs", output.jobs));
    else if (!output.has_printed)
        print_all_is_well(selection);
    else if (selection->jobs.count && !is_watching && !output.has_found_fault && !*selection->job)
        print_line(COLOUR_NONE, "That job is over. " UNWATCHED_HINT);
    return output.has_found_fault ? EXIT_FAILED : EXIT_OK;
}

static int why_main(int argc, char **argv)
{
    static const struct option options[] = {
        { "json", no_argument, NULL, 'j' },
        { "all", no_argument, NULL, 'a' },
        SELECTION_OPTIONS,
        { 0 },
    };
    struct selection selection = { 0 };
    bool as_json = false, lists_all = false;
    for (int option; (option = command_option(argc, argv, ":h", options)) != -1;) {
        as_json |= option == 'j';
        lists_all |= option == 'a';
        selection_option(&selection, option);
    }
    int status = selection_load(&selection, argc, argv);
    if (status == EXIT_OK) {
        qsort(selection.infos, selection.count, sizeof *selection.infos, break_compare);
        status = print_selection(&selection, lists_all, as_json);
    }
    selection_free(&selection);
    return status;
}

const struct command why_command = {
    .name = "why",
    .summary = "Say why a job is stuck or broken",
    .help = "Usage: muster why [JOB] [OPTION...]\n\n"
            "Says which barrier or watched collective is stuck or broken, since when and where,\n"
            "and what each missing rank is doing. With no job open, it tells of the one that\n"
            "ended last, and needs no daemon for that. The exit status is 1 if something is\n"
            "broken or late.\n\n"
            "  --all            give every missing rank a line of its own, and show all stacks\n"
            "  --json           print everything as JSON\n" SELECTION_HELP "\n"
            "Example:\n"
            "  muster why train-7\n",
    .run = why_main,
};
