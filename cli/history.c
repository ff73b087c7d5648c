/* muster history: recent generations, and how late each rank was. See lib/figures.c. */
#include <inttypes.h>
#include <muster.h>
#include <sys/param.h>

#include "cli/commands.h"
#include "cli/lib/analysis.h"

#define ROWS_SHOWN 10

struct analysis {
    const struct barrier_info *info;
    const Muster__History *history;
    const struct barrier_figures *figures;
    uint64_t mark_count, lost_mark_count;
    size_t first_shown;
};

static struct analysis analysis_of(const struct barrier_figures *figures, size_t shown)
{
    struct analysis analysis = { .info = figures->info,
                                 .history = barrier_history(figures->info->barrier),
                                 .figures = figures };
    analysis.first_shown =
        analysis.history->n_generations - MIN(shown, analysis.history->n_generations);
    for (rank_id rank = 0; rank < analysis.history->n_tracks; rank++) {
        analysis.mark_count += analysis.history->tracks[rank]->mark_count;
        analysis.lost_mark_count += analysis.history->tracks[rank]->lost_mark_count;
    }
    return analysis;
}

static muster_stamp row_release(const Muster__History *history, size_t row)
{
    muster_stamp release = row < history->n_releases ? history->releases[row] : 0;
    for (rank_id rank = 0; rank < history->n_tracks; rank++)
        release = MAX(release, history->tracks[rank]->stamps[row]);
    return release;
}

/* The generation's label, or "". All ranks that give a label give the same, so any rank's will
 * do. */
static const char *row_label(const Muster__History *history, size_t row)
{
    const char *label = "";
    for (rank_id rank = 0; rank < history->n_tracks && !*label; rank++)
        label = history_site(history, history->tracks[rank]->sites[row])->label;
    return label;
}

static void print_rows(const struct analysis *analysis)
{
    const Muster__History *history = analysis->history;
    bool has_channels = analysis->info->barrier->n_channels;
    const char *titles[] = {
        "CHANNEL", "GENERATION", "RELEASE", "WAIT", "LAST", "BY", "LABEL", NULL
    };
    struct table table;
    table_init(&table, titles + !has_channels);
    for (size_t i = analysis->first_shown; i < history->n_generations; i++) {
        const struct row_lateness *row = &analysis->figures->generations.row[i];
        bool has_last = row->last_rank != NO_RANK;
        char stamp[MUSTER_STAMP_TEXT_SIZE];
        if (has_channels)
            table_add(&table, COLOUR_NONE, "%u", history->channels[i]);
        table_add(&table, COLOUR_NONE, "%" PRIu64, history->generations[i]);
        table_add(&table, COLOUR_NONE, "%s", muster_stamp_text(row_release(history, i), stamp));
        table_add(&table, COLOUR_NONE, "%s", string_duration(row->wait_ns).text);
        table_add(&table, COLOUR_NONE, "%s",
                  has_last ? string_format(
                                 "%u", barrier_rank_number(analysis->info->barrier, row->last_rank))
                                 .text
                           : "");
        table_add(&table, COLOUR_NONE, "%s", has_last ? string_duration(row->cost_ns).text : "");
        table_add(&table, COLOUR_NONE, "%s", row_label(history, i));
    }
    putchar('\n');
    table_finish(&table);
}

static void print_ranks(const struct barrier_info *info, const struct lateness *lateness)
{
    bool spans_hosts = info->barrier->spans_hosts;
    const char *titles[] = {
        "HOST", "RANK", "LATE P50", "LATE P99", "LAST", "COST", "CLOCK", NULL
    };
    struct table table;
    table_init(&table, titles + !spans_hosts);
    for (rank_id rank = 0; rank < lateness->timings.ranks; rank++) {
        const struct rank_lateness *own = &lateness->rank[rank];
        enum colour colour = own->is_straggler ? COLOUR_YELLOW : COLOUR_NONE;
        uint64_t error_ns = timings_median_error_ns(&lateness->timings, rank);
        if (spans_hosts)
            table_add(&table, colour, "%s", info->barrier->seats[rank]->host);
        table_add(&table, colour, "%u", barrier_rank_number(info->barrier, rank));
        table_add(&table, colour, "%s", own->count ? string_duration(own->p50_ns).text : "");
        table_add(&table, colour, "%s", own->count ? string_duration(own->p99_ns).text : "");
        table_add(&table, colour, "%s",
                  own->count ? string_percent(own->last_count, own->count).text : "");
        table_add(&table, colour, "%s", own->count ? string_duration(own->cost_ns).text : "");
        if (info_rank_is_silent(info, rank))
            table_add(&table, COLOUR_YELLOW, "no answer, so not judged");
        else if (lateness->timings.is_skewed[rank])
            table_add(&table, COLOUR_YELLOW, "off, so not judged");
        else
            table_add(&table, COLOUR_NONE, "%s%s", error_ns ? "within " : "",
                      error_ns ? string_duration(error_ns).text : "");
    }
    putchar('\n');
    table_finish(&table);
}

static void print_verdict(const struct stragglers *stragglers, const char *what)
{
    if (stragglers)
        print_line(stragglers->count ? COLOUR_YELLOW : COLOUR_NONE, "%s",
                   stragglers_summary(stragglers, what, false).text);
}

static void print_marks(const struct analysis *analysis)
{
    size_t rows = analysis->figures->marks.timings.rows;
    struct string lost = { "" };
    if (analysis->lost_mark_count)
        lost = string_format(" They are a sample: %" PRIu64 " went by unseen.",
                             analysis->lost_mark_count);
    putchar('\n');
    print_line(COLOUR_NONE,
               "Marks: %" PRIu64 " in all. The ranks are compared at %zu that each made.%s",
               analysis->mark_count, rows, lost.text);
    if (rows) {
        print_ranks(analysis->info, &analysis->figures->marks);
        print_verdict(&analysis->figures->at_marks, "marks");
    }
    struct string unequal = marks_unequal_text(analysis->info->barrier);
    if (*unequal.text)
        print_line(COLOUR_YELLOW, "%s", unequal.text);
}

static void print_analysis(const struct analysis *analysis)
{
    const Muster__Barrier *barrier = analysis->info->barrier;
    print_line(COLOUR_BOLD, "%s/%s: %s, %zu rank%s", barrier->job, barrier->name,
               info_state_name(analysis->info), barrier->n_seats, barrier->n_seats == 1 ? "" : "s");
    if (barrier->verdict)
        print_line(COLOUR_RED, "%s", barrier->verdict->text);
    struct string silent = analysis->info->job ? job_unseen_text(analysis->info->job)
                                               : remote_silent_text(analysis->info->remote);
    if (*silent.text)
        print_line(COLOUR_YELLOW, "%s", silent.text);
    if (analysis->history->complete_count)
        print_line(COLOUR_NONE, "%s", lateness_basis(barrier).text);
    else if (!barrier->only_marks)
        print_line(COLOUR_NONE, "No generation is complete.");
    if (analysis->first_shown < analysis->history->n_generations)
        print_rows(analysis);
    if (analysis->history->n_generations) {
        print_ranks(analysis->info, &analysis->figures->generations);
        print_verdict(figures_own_verdict(analysis->figures), barrier_rows_name(barrier));
    }
    if (analysis->mark_count)
        print_marks(analysis);
}

/* One row of a [row][rank] table, with null where the rank has no time. */
static json_t *cells_json(const struct timings *timings, const uint64_t *table, size_t row)
{
    json_t *cells = json_array();
    for (size_t cell = row * timings->ranks; cell < (row + 1) * timings->ranks; cell++)
        json_array_append_new(cells, number_or_null_json(timings->time_ns[cell], table[cell]));
    return cells;
}

static json_t *row_json(const struct analysis *analysis, size_t index)
{
    const Muster__History *history = analysis->history;
    const struct timings *timings = &analysis->figures->generations.timings;
    const struct row_lateness *row = &analysis->figures->generations.row[index];
    json_t *object = json_object(), *stamps = json_array();
    for (rank_id rank = 0; rank < history->n_tracks; rank++)
        json_array_append_new(stamps, wide_json(history->tracks[rank]->stamps[index]));
    object_set_number(object, "generation", history->generations[index]);
    object_set_number(object, "channel", history->channels[index]);
    object_set(object, "release", wide_json(row_release(history, index)));
    object_set_text(object, "label", row_label(history, index));
    object_set_number(object, "wait_ns", row->wait_ns);
    object_set(object, "last",
               row->last_rank == NO_RANK
                   ? json_null()
                   : json_integer(barrier_rank_number(timings->barrier, row->last_rank)));
    object_set_number(object, "cost_ns", row->cost_ns);
    object_set(object, "arrivals", stamps);
    object_set(object, "lateness_ns",
               cells_json(timings, analysis->figures->generations.behind_ns, index));
    if (timings->barrier->spans_hosts) /* On one host, a rank's error is the same in every row. */
        object_set(object, "clock_error_ns", cells_json(timings, timings->error_ns, index));
    return object;
}

static json_t *analysis_json(const struct analysis *analysis)
{
    const Muster__History *history = analysis->history;
    json_t *object = info_json(analysis->info), *rows = json_array(), *marks = json_object();
    for (size_t i = analysis->first_shown; i < history->n_generations; i++)
        json_array_append_new(rows, row_json(analysis, i));
    object_set_number(marks, "count", analysis->mark_count);
    object_set_number(marks, "lost_count", analysis->lost_mark_count);
    object_set_text(marks, "unequal_counts", marks_unequal_text(analysis->info->barrier).text);
    object_set_number(object, "count", history->complete_count);
    object_set_number(object, "lost_count", history->lost_count);
    lateness_json(object, &analysis->figures->generations);
    object_set(object, "generations", rows);
    object_set(object, "marks", lateness_json(marks, &analysis->figures->marks));
    return object;
}

static void print_barriers(const struct selection *selection, size_t shown, bool as_json)
{
    struct view view =
        view_of(selection->infos, selection->count, &selection->jobs, selection->name);
    struct figures figures = figures_of(view.infos, view.count);
    json_t *barriers = as_json ? json_array() : NULL;
    for (size_t i = 0; i < view.shown_count; i++) {
        struct analysis analysis = analysis_of(&figures.barriers[i], shown);
        if (as_json) {
            json_array_append_new(barriers, analysis_json(&analysis));
        } else {
            fputs(i ? "\n" : "", stdout);
            print_analysis(&analysis);
        }
    }
    for (size_t i = 0; i < figures.job_count && !as_json; i++) {
        const struct job_figures *job = &figures.jobs[i];
        if (job->joined_count < 2)
            continue;
        putchar('\n');
        print_line(COLOUR_BOLD, "%s as a whole", job->barrier->job);
        print_line(job->verdict->count ? COLOUR_YELLOW : COLOUR_NONE, "%s",
                   job_figures_summary(job).text);
    }
    if (as_json)
        print_json(
            json_pack("{s:o,s:o}", "barriers", barriers, "jobs", figures_jobs_json(&figures)));
    else if (!view.shown_count)
        print_line(COLOUR_NONE, "%s", selection_empty_text(selection));
    figures_free(&figures);
    view_free(&view);
}

static int history_main(int argc, char **argv)
{
    static const struct option options[] = {
        { "json", no_argument, NULL, 'j' },
        { "last", required_argument, NULL, 'n' },
        SELECTION_OPTIONS,
        { 0 },
    };
    struct selection selection = { .history = UINT32_MAX };
    bool as_json = false;
    int shown = ROWS_SHOWN;
    for (int option; (option = command_option(argc, argv, ":hn:", options)) != -1;) {
        as_json |= option == 'j';
        if (option == 'n')
            shown = command_number("--last", optarg, 0, 1000000);
        selection_option(&selection, option);
    }
    int status = selection_load(&selection, argc, argv);
    if (status == EXIT_OK)
        print_barriers(&selection, (size_t)shown, as_json);
    selection_free(&selection);
    return status;
}

const struct command history_command = {
    .name = "history",
    .summary = "Show recent generations, and which rank is slow",
    .help = "Usage: muster history [JOB] [OPTION...]\n\n"
            "Shows recent generations, how late each rank was at them and at marks, and the time\n"
            "that it cost the others. Names a rank or a host that slows the job down. With no job\n"
            "open, it shows the one that ended last.\n\n"
            "  -n, --last N     list N generations (10); the figures use all that are kept\n"
            "  --json           print everything as JSON\n" SELECTION_HELP "\n"
            "Example:\n"
            "  muster history train-7 --last 20\n",
    .run = history_main,
};
