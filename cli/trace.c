/* muster trace: writes Chrome's Trace Event Format, which Perfetto opens. In that format each
 * barrier appears as a process, and each rank as a thread, which Perfetto draws as a track. */
#include <stdlib.h>
#include <sys/param.h>

#include "cli/commands.h"
#include "cli/lib/analysis.h"

/* Perfetto shows a track's id after its name. So each barrier's ids start at a multiple of this,
 * and rank 3's id ends in 003. */
#define NUMBER_BLOCK 1000

struct trace {
    FILE *out;
    uint64_t origin_ns; /* Times count from here, since a double cannot hold Unix ns. */
    bool has_events;

    const struct barrier_info *info;
    const Muster__Barrier *barrier;
    json_int_t process;
    /* [channel][rank]: when the track's last slice ended. 0: the track has no name yet. */
    uint64_t *track_end_ns;
};

static double microseconds(uint64_t from_ns, uint64_t to_ns)
{
    return to_ns > from_ns ? (double)(to_ns - from_ns) / 1000 : 0;
}

/* Frees the event. */
static void event_write(struct trace *trace, json_t *event, json_int_t track)
{
    object_set(allocated(event), "pid", json_integer(trace->process));
    object_set(event, "tid", json_integer(trace->process + track));
    fputs(trace->has_events ? ",\n" : "\n", trace->out);
    json_dumpf(event, trace->out, JSON_COMPACT | JSON_REAL_PRECISION(15));
    json_decref(event);
    trace->has_events = true;
}

static void name_write(struct trace *trace, const char *what, const char *name, json_int_t track)
{
    event_write(
        trace,
        json_pack("{s:s,s:s,s:{s:o}}", "ph", "M", "name", what, "args", "name", text_json(name)),
        track);
}

static size_t channel_count(const Muster__Barrier *barrier)
{
    return MIN(MAX(barrier->n_channels, 1), LIMIT_CHANNELS);
}

/* One more than the highest rank number. */
static size_t rank_limit(const Muster__Barrier *barrier)
{
    return barrier_rank_number(barrier, (rank_id)barrier->n_seats - 1) + 1U;
}

/* The number of a rank's track, from 1. Waits on two channels overlap, so each channel has tracks
 * of its own. Writes the track's name at its first use. */
static json_int_t track_of(struct trace *trace, uint32_t channel, rank_id rank)
{
    const Muster__Barrier *barrier = trace->barrier;
    size_t index =
        channel % channel_count(barrier) * rank_limit(barrier) + barrier_rank_number(barrier, rank);
    if (!trace->track_end_ns[index]) {
        struct string name = barrier_rank_string(barrier, rank);
        if (info_rank_is_silent(trace->info, rank))
            STRING_APPEND(&name, " (no answer)");
        if (barrier->n_channels)
            STRING_APPEND(&name, ", channel %u", channel);
        name_write(trace, "thread_name", name.text, (json_int_t)index + 1);
        trace->track_end_ns[index] = trace->origin_ns;
    }
    return (json_int_t)index + 1;
}

/* Writes a span of time on a track. Slices of one track must not overlap, so if the clocks say that
 * they do, this one starts where the last one ended. */
static void slice_write(struct trace *trace, json_int_t track, const char *kind, const char *name,
                        struct span span, json_t *details)
{
    uint64_t *end_ns = &trace->track_end_ns[track - 1];
    uint64_t from_ns = MAX(span.from_ns, *end_ns);
    *end_ns = MAX(span.to_ns, from_ns);
    event_write(trace,
                json_pack("{s:s,s:s,s:o,s:f,s:f,s:o}", "ph", "X", "cat", kind, "name",
                          text_json(name), "ts", microseconds(trace->origin_ns, from_ns), "dur",
                          microseconds(from_ns, *end_ns), "args", details),
                track);
}

static void instant_write(struct trace *trace, json_int_t track, const char *kind, const char *name,
                          uint64_t time_ns, json_t *details)
{
    event_write(trace,
                json_pack("{s:s,s:s,s:s,s:o,s:f,s:o}", "ph", "i", "s", track ? "t" : "p", "cat",
                          kind, "name", text_json(name), "ts",
                          microseconds(trace->origin_ns, time_ns), "args", details),
                track);
}

static json_t *details_of(uint64_t generation, uint64_t stamp, const char *file, uint32_t line)
{
    return allocated(json_pack("{s:o*,s:o*,s:o*}", "generation",
                               generation ? json_integer((json_int_t)generation) : NULL, "stamp",
                               stamp ? wide_json(stamp) : NULL, "site",
                               *file ? text_json(string_format("%s:%u", file, line).text) : NULL));
}

static json_t *with_error(const struct trace *trace, json_t *details, uint64_t error_ns)
{
    if (trace->barrier->spans_hosts)
        object_set_number(details, "clock_error_ns", error_ns);
    return details;
}

static void waits_write(struct trace *trace, const struct lateness *lateness, rank_id rank)
{
    const Muster__History *history = barrier_history(trace->barrier);
    for (size_t row = 0; row < history->n_generations; row++) {
        struct span span = lateness_wait_span(lateness, history, row, rank);
        if (!span.to_ns)
            continue;
        const Muster__Track *track = history->tracks[rank];
        const Muster__Site *site = history_site(history, track->sites[row]);
        json_t *details =
            details_of(history->generations[row], track->stamps[row], site->file, site->line);
        with_error(trace, details, lateness->timings.error_ns[row * history->n_tracks + rank]);
        if (lateness->timings.is_skewed[rank])
            object_set(details, "clock_is_off", json_true());
        if (lateness->row[row].last_rank == rank)
            object_set_number(details, "cost_ns", lateness->row[row].cost_ns);
        slice_write(trace, track_of(trace, history->channels[row], rank), "wait",
                    *site->label ? site->label : "wait", span, details);
    }
}

static void marks_write(struct trace *trace, rank_id rank)
{
    const Muster__History *history = barrier_history(trace->barrier);
    for (size_t i = 0; rank < history->n_tracks && i < history->tracks[rank]->n_marks; i++) {
        const Muster__Mark *mark = history->tracks[rank]->marks[i];
        const Muster__Site *site = history_site(history, mark->site);
        uint64_t error_ns =
            trace->barrier->seats[rank]->clock_error_ns + mark->clock_error_us * NS_PER_US;
        instant_write(
            trace, track_of(trace, 0, rank), "mark", *site->label ? site->label : "mark",
            mark->time_ns,
            with_error(trace, details_of(0, mark->stamp, site->file, site->line), error_ns));
    }
}

/* Writes the generation that is not complete, up to the break or the present. */
static void unfinished_write(struct trace *trace, const struct wait_node *node)
{
    const Muster__Barrier *barrier = trace->barrier;
    uint64_t end_ns = barrier_time_ns(barrier);
    for (size_t i = 0; i < node->count && node->since_ns; i++) {
        const struct missing_rank *missing = &node->missing[i];
        slice_write(trace, track_of(trace, node->channel, missing->rank), "missing",
                    string_format("missing: %s", missing_state_text(missing->state)).text,
                    (struct span){ node->since_ns, end_ns },
                    details_of(node->generation, 0, "", 0));
    }
    for (rank_id rank = 0; rank < barrier->n_seats; rank++) {
        const Muster__Arrival *arrival = wait_node_arrival(node, rank);
        if (arrival)
            slice_write(trace, track_of(trace, node->channel, rank), "unfinished",
                        *arrival->label ? arrival->label : "wait",
                        (struct span){ MAX(MIN(arrival->time_ns, end_ns), node->since_ns), end_ns },
                        details_of(node->generation, arrival->stamp, arrival->file, arrival->line));
    }
    if (barrier->verdict)
        instant_write(trace, 0, "verdict", barrier->verdict->text, end_ns, json_object());
}

static void barrier_write(struct trace *trace, const struct barrier_info *info)
{
    const Muster__Barrier *barrier = trace->barrier = info->barrier;
    trace->info = info;
    size_t tracks = channel_count(barrier) * rank_limit(barrier);
    trace->track_end_ns = allocate(tracks, sizeof *trace->track_end_ns);
    struct lateness lateness = lateness_of(timings_of_generations(barrier));
    name_write(trace, "process_name",
               string_format("%s/%s%s", barrier->job, barrier->name,
                             lateness.timings.is_sample ? " (a sample)" : "")
                   .text,
               0);
    for (rank_id rank = 0; rank < barrier->n_seats; rank++) {
        track_of(trace, 0, rank);
        waits_write(trace, &lateness, rank);
        marks_write(trace, rank);
    }
    if (info_is_blocked(info)) {
        struct wait_graph graph;
        wait_graph_build(&graph, info);
        unfinished_write(trace, &graph.nodes[0]);
        wait_graph_free(&graph);
    }
    lateness_free(&lateness);
    free(trace->track_end_ns);
    trace->process += (json_int_t)roundup(tracks + 1, NUMBER_BLOCK);
}

static void lower(uint64_t *earliest_ns, uint64_t time_ns)
{
    if (time_ns && time_ns < *earliest_ns)
        *earliest_ns = time_ns;
}

static void origin_lower(uint64_t *origin_ns, const Muster__Barrier *barrier)
{
    const Muster__History *history = barrier_history(barrier);
    lower(origin_ns, barrier_time_ns(barrier));
    lower(origin_ns, barrier->opened_ns);
    for (rank_id rank = 0; rank < history->n_tracks; rank++) {
        const Muster__Track *track = history->tracks[rank];
        for (size_t row = 0; row < track->n_times_ns; row++)
            lower(origin_ns, track->times_ns[row]);
        for (size_t i = 0; i < track->n_marks; i++)
            lower(origin_ns, track->marks[i]->time_ns);
    }
}

static void trace_write(FILE *out, const struct selection *selection)
{
    struct trace trace = { .out = out, .origin_ns = UINT64_MAX, .process = NUMBER_BLOCK - 1 };
    struct view view =
        view_of(selection->infos, selection->count, &selection->jobs, selection->name);
    for (size_t i = 0; i < view.shown_count; i++)
        origin_lower(&trace.origin_ns, view.infos[i].barrier);
    fputs("{\"traceEvents\":[", out);
    for (size_t i = 0; i < view.shown_count; i++)
        barrier_write(&trace, &view.infos[i]);
    view_free(&view);
    fprintf(out, "\n],\"displayTimeUnit\":\"ns\",\"otherData\":{\"origin_ns\":\"%llu\"}}\n",
            (unsigned long long)trace.origin_ns);
}

static int trace_main(int argc, char **argv)
{
    static const struct export_format format = { "muster-trace.json", "Open it in Perfetto.",
                                                 trace_write };
    return export_main(&format, argc, argv);
}

const struct command trace_command = {
    .name = "trace",
    .summary = "Write recent waits and marks as a trace for Perfetto",
    .help =
        "Usage: muster trace [JOB] [OPTION...]\n\n"
        "Writes recent waits and marks as a file that Perfetto opens, with one track for each\n"
        "rank. With no job open, it takes the one that ended last.\n\n"
        "  -o, --output FILE  where to write, or - for stdout (muster-trace.json)\n" SELECTION_HELP
        "\n"
        "Example:\n"
        "  muster trace train-7 -o train-7.json\n",
    .run = trace_main,
};
