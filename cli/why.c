/* muster why */
#include <stdlib.h>
#include <string.h>

#include "cli/commands.h"
#include "cli/lib/analysis.h"

static json_t *name_json(const Muster__Barrier *barrier)
{
    return barrier ? allocated(json_pack("{s:o,s:o}", "job", text_json(barrier->job), "name",
                                         text_json(barrier->name)))
                   : json_null();
}

static json_t *site_json(const Muster__Arrival *arrival)
{
    return arrival ? json_pack("{s:o,s:o,s:o,s:o}", "stamp", wide_json(arrival->stamp), "label",
                               text_or_null_json(arrival->label), "file",
                               text_or_null_json(arrival->file), "line",
                               *arrival->file ? json_integer(arrival->line) : json_null())
                   : json_null();
}

static json_t *missing_rank_json(const Muster__Barrier *barrier, const struct missing_rank *missing)
{
    const Muster__Seat *seat = barrier->seats[missing->rank];
    return json_pack(
        "{s:I,s:o*,s:s,s:o,s:o,s:o,s:o,s:o}", "rank", (json_int_t)missing->rank, "host",
        *seat->host ? text_json(seat->host) : NULL, "state", missing_state_name(missing->state),
        "pid", seat->pid ? json_integer(seat->pid) : json_null(), "gpu_uuid",
        text_or_null_json(seat->gpu_uuid), "gpu_pci", text_or_null_json(seat->gpu_pci), "waits_at",
        name_json(missing->elsewhere), "last_seen", site_json(seat->last_seen));
}

static json_t *with_node(json_t *object, const struct wait_node *node)
{
    json_t *arrivals = json_array(), *missing = json_array();
    for (size_t rank = 0; rank < node->barrier->n_seats; rank++)
        json_array_append_new(arrivals, site_json(wait_node_arrival(node, rank)));
    for (size_t i = 0; i < node->count; i++)
        json_array_append_new(missing, missing_rank_json(node->barrier, &node->missing[i]));
    json_object_update_new(
        object,
        allocated(json_pack("{s:I,s:I,s:o,s:o,s:o}", "generation", (json_int_t)node->generation,
                            "channel", (json_int_t)node->channel, "since_ns",
                            wide_json(node->since_ns), "arrivals", arrivals, "missing", missing)));
    return object;
}

static json_t *graph_json(const struct barrier_info *info, const struct wait_graph *graph)
{
    json_t *further = json_array(), *cycle = json_array();
    for (size_t i = 1; i < graph->count; i++)
        json_array_append_new(further,
                              with_node(name_json(graph->nodes[i].barrier), &graph->nodes[i]));
    for (size_t i = 0; i < graph->cycle_length; i++) {
        json_t *step = name_json(graph->cycle[i].barrier);
        json_object_set_new(step, "rank", json_integer(graph->cycle[i].rank));
        json_array_append_new(cycle, step);
    }
    json_t *object = with_node(info_json(info), &graph->nodes[0]);
    json_object_update_new(
        object,
        allocated(json_pack("{s:o,s:o,s:o,s:o}", "broken_ns", wide_json(info->barrier->broken_ns),
                            "verdict", verdict_json(info->barrier->verdict), "chain", further,
                            "cycle", cycle)));
    const Muster__Departure *first = info->barrier->first_to_go;
    json_object_set_new(object, "first_to_go", first ? json_integer(first->rank) : json_null());
    if (info->remote)
        json_object_set_new(object, "since_error_ns",
                            json_integer((json_int_t)graph->since_error_ns));
    return object;
}

static void print_latecomers(const Muster__Barrier *latecomers)
{
    uint32_t *late = allocated(calloc(latecomers->n_seats, sizeof *late));
    size_t count = 0;
    for (uint32_t rank = 0; rank < latecomers->n_seats; rank++)
        if (latecomers->seats[rank]->state != MUSTER__SEAT__STATE__NEVER_JOINED)
            late[count++] = rank;
    print_line(COLOUR_NONE, "  %s came too late, at %s, when the others had given up",
               string_ranks(late, count).text, string_time(latecomers->opened_ns).text);
    free(late);
}

/* Of a barrier that an earlier chain led through, only the first line is news. */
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
}

/* Within a job, the first break is the likeliest cause of the rest. */
static int break_compare(const void *left, const void *right)
{
    const Muster__Barrier *a = ((const struct barrier_info *)left)->barrier,
                          *b = ((const struct barrier_info *)right)->barrier;
    uint64_t first = a->broken_ns - 1,
             second = b->broken_ns - 1; /* Those that are whole come last. */
    int order = strcmp(a->job, b->job);
    order = order ? order : (first > second) - (first < second);
    return order ? order : strcmp(a->name, b->name);
}

static int print_barriers(const struct selection *selection, bool lists_all, bool as_json)
{
    json_t *barriers = as_json ? json_array() : NULL;
    bool *is_explained = allocated(calloc(selection->count + 1, sizeof *is_explained));
    bool is_late_or_broken = false, has_printed = false;
    for (size_t i = 0; i < selection->count; i++) {
        const struct barrier_info *info = &selection->infos[i];
        if (!info_is_blocked(info))
            continue;
        struct wait_graph graph;
        wait_graph_build(&graph, info);
        if (as_json) {
            json_array_append_new(barriers, graph_json(info, &graph));
        } else {
            fputs(has_printed ? "\n" : "", stdout);
            print_graph(selection, i, &graph, lists_all, is_explained);
        }
        wait_graph_free(&graph);
        has_printed = true;
        is_late_or_broken |= info->barrier->state != MUSTER__BARRIER__STATE__WAITING;
    }
    free(is_explained);
    if (as_json)
        print_json(json_pack("{s:o}", "barriers", barriers));
    else if (!has_printed)
        print_all_is_well(selection);
    return is_late_or_broken ? EXIT_FAILED : EXIT_OK;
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
        status = print_barriers(&selection, lists_all, as_json);
    }
    selection_free(&selection);
    return status;
}

const struct command why_command = {
    .name = "why",
    .summary = "Say why a job is stuck or broken",
    .help = "Usage: muster why [JOB] [OPTION...]\n\n"
            "Says which barrier is stuck or broken, since when and where, and what each missing\n"
            "rank is doing. With no job open, it tells of the one that ended last, and needs no\n"
            "daemon for that. The exit status is 1 if a barrier is broken or late.\n\n"
            "  --all            give every missing rank a line of its own\n"
            "  --json           print everything as JSON\n" SELECTION_HELP "\n"
            "Example:\n"
            "  muster why train-7\n",
    .run = why_main,
};
