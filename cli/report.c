/* muster report: one HTML page that runs no script and loads nothing. The first half of this file
 * draws the timeline and the heat map as inline SVG. Both show one channel, with a horizontal band,
 * a "lane", for each rank. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#include "cli/commands.h"
#include "cli/lib/analysis.h"
#include "cli/lib/diagnosis.h"

#define WIDTH 1000.0
#define LEFT 64.0 /* The left margin, for the ranks' names. */
#define PLOT (WIDTH - LEFT)
#define AXIS 20.0
#define TICKS 5
#define TIMELINE_ROWS 30
#define HEAT_ROWS 200
#define CELLS_MAX 12000
#define UNFINISHED_WIDTH 240.0
#define SHADES 5

/* What is needed to write one barrier's section of the page. */
struct page {
    FILE *out;
    const Muster__Barrier *barrier;
    const Muster__History *history;
    const struct lateness *generations; /* Of the rows of `history`. */
    bool shows_marks;                   /* Those rows are marks, for want of generations. */
    const struct wait_node *node;       /* The unfinished wait, or NULL. */
};

struct chart {
    const struct page *page;
    size_t row[HEAT_ROWS]; /* The rows of the history that are drawn, oldest first. */
    size_t count;
    double lane;
    uint64_t from_ns, to_ns; /* The timeline's scale. */
    double scale_width;
};

/* Writes users' text with HTML escapes, so that it is safe in an element or in a quoted
 * attribute. */
static void page_text(FILE *out, const char *text)
{
    char escaped[TEXT_ESCAPED_SIZE(sizeof(struct string))];
    for (const char *at = text_escape(text, escaped, sizeof escaped); *at; at++) {
        if (*at == '&' || *at == '<' || *at == '>' || *at == '"' || *at == '\'')
            fprintf(out, "&#%d;", *at);
        else
            fputc(*at, out);
    }
}

static const char *row_name(const struct page *page)
{
    if (page->shows_marks)
        return "mark";
    return page->barrier->is_watched ? "collective" : "generation";
}

/* A chart of up to `most` of the history's newest rows, from the channel of the newest row. With
 * is_unbroken, the chart goes back no further than the newest lost generation. */
static struct chart chart_of(const struct page *page, size_t most, bool is_unbroken)
{
    const Muster__History *history = page->history;
    size_t ranks = page->barrier->n_seats, newest_first[HEAT_ROWS];
    struct chart chart = { .page = page, .lane = ranks <= 16 ? 18 : MAX(3, 288.0 / (double)ranks) };
    most = MIN(most, CELLS_MAX / ranks + 1);
    for (size_t row = history->n_generations; row-- && chart.count < most;) {
        size_t later = chart.count ? newest_first[chart.count - 1] : row;
        if (history->channels[row] != history->channels[later])
            continue;
        if (is_unbroken && history->generations[row] + 1 < history->generations[later])
            break;
        newest_first[chart.count++] = row;
    }
    for (size_t i = 0; i < chart.count; i++)
        chart.row[i] = newest_first[chart.count - 1 - i];
    return chart;
}

static double lanes_height(const struct chart *chart)
{
    return chart->lane * (double)chart->page->barrier->n_seats;
}

static void chart_begin(const struct chart *chart, const char *title)
{
    const struct page *page = chart->page;
    fprintf(page->out, "<h3>%s", title);
    if (page->barrier->n_channels && chart->count)
        fprintf(page->out, " of channel %u", page->history->channels[chart->row[0]]);
    fprintf(page->out, "</h3>\n<svg viewBox=\"0 0 %.0f %.0f\" role=\"img\" aria-label=\"%s\">\n",
            WIDTH, lanes_height(chart) + AXIS, title);
    size_t every = 1;
    while (chart->lane * (double)every < 14)
        every *= 2;
    for (rank_id rank = 0; rank < page->barrier->n_seats; rank += every)
        fprintf(page->out, "<text x=\"0\" y=\"%.1f\"%s>rank %u</text>\n",
                chart->lane * (double)rank + 12,
                page->generations->rank[rank].is_straggler ? " class=\"named\"" : "",
                barrier_rank_number(page->barrier, rank));
}

static void tick_draw(const struct chart *chart, double x, const char *text)
{
    const char *anchor = x < LEFT + 30 ? "start" : "middle";
    fprintf(chart->page->out, "<text x=\"%.1f\" y=\"%.1f\" text-anchor=\"%s\">%s</text>\n", x,
            lanes_height(chart) + 14, x > WIDTH - 30 ? "end" : anchor, text);
}

static void box_draw(const struct chart *chart, const char *class, rank_id rank, double x,
                     double width, const char *tip)
{
    FILE *out = chart->page->out;
    fprintf(out, "<rect class=\"%s\" x=\"%.2f\" y=\"%.1f\" width=\"%.2f\" height=\"%.1f\"><title>",
            class, x, chart->lane * (double)rank, width, chart->lane * 0.88);
    page_text(out, tip);
    fputs("</title></rect>\n", out);
}

static struct string cell_tip(const struct page *page, size_t row, rank_id rank)
{
    size_t cell = row * page->barrier->n_seats + rank;
    const char *label = history_site(page->history, page->history->tracks[rank]->sites[row])->label;
    struct string tip =
        string_format("%s, %s %" PRIu64 "%s%s: ", barrier_rank_string(page->barrier, rank).text,
                      row_name(page), page->history->generations[row], *label ? " " : "", label);
    if (page->generations->timings.time_ns[cell])
        STRING_APPEND(&tip, "%s late", string_duration(page->generations->behind_ns[cell]).text);
    else
        STRING_APPEND(&tip, "not judged");
    return tip;
}

static double time_x(const struct chart *chart, uint64_t time_ns)
{
    uint64_t inside_ns = MIN(MAX(time_ns, chart->from_ns), chart->to_ns) - chart->from_ns;
    return LEFT +
           (chart->scale_width - 2) * (double)inside_ns / (double)(chart->to_ns - chart->from_ns);
}

static void scale_choose(struct chart *chart)
{
    const struct page *page = chart->page;
    chart->from_ns = UINT64_MAX - 1;
    for (size_t i = 0; i < chart->count; i++) {
        for (rank_id rank = 0; rank < page->barrier->n_seats; rank++) {
            struct span span =
                lateness_wait_span(page->generations, page->history, chart->row[i], rank);
            chart->from_ns = span.to_ns ? MIN(chart->from_ns, span.from_ns) : chart->from_ns;
            chart->to_ns = MAX(chart->to_ns, span.to_ns);
        }
    }
    chart->to_ns = MAX(chart->to_ns, chart->from_ns + 1);
    chart->scale_width = page->node ? PLOT - UNFINISHED_WIDTH - 12 : PLOT;
}

static void lane_draw(const struct chart *chart, rank_id rank)
{
    const struct page *page = chart->page;
    const Muster__Track *track = page->history->tracks[rank];
    box_draw(chart, "lane", rank, LEFT, chart->scale_width,
             string_format("%s at work", barrier_rank_string(page->barrier, rank).text).text);
    for (size_t i = 0; i < chart->count; i++) {
        size_t row = chart->row[i];
        struct span span = lateness_wait_span(page->generations, page->history, row, rank);
        double x = time_x(chart, span.from_ns);
        bool is_last = page->generations->row[row].last_rank == rank;
        if (span.to_ns)
            box_draw(chart, is_last ? "last" : "wait", rank, x,
                     MAX(time_x(chart, span.to_ns) - x, is_last ? 2 : 1),
                     cell_tip(page, row, rank).text);
    }
    for (size_t i = 0; i < track->n_marks; i++) {
        const Muster__Mark *mark = track->marks[i];
        if (mark->time_ns < chart->from_ns || mark->time_ns > chart->to_ns)
            continue;
        fprintf(page->out, "<circle class=\"mark\" cx=\"%.2f\" cy=\"%.1f\" r=\"%.1f\"><title>mark ",
                time_x(chart, mark->time_ns), chart->lane * ((double)rank + 0.44), chart->lane / 9);
        page_text(page->out, history_site(page->history, mark->site)->label);
        fputs("</title></circle>\n", page->out);
    }
}

/* Draws the wait that did not complete. It may have lasted a million times as long as the others,
 * so it gets a box of fixed width to the right of the time scale. */
static void unfinished_draw(const struct chart *chart, const struct wait_node *node)
{
    const double x = WIDTH - UNFINISHED_WIDTH;
    for (rank_id rank = 0; rank < node->barrier->n_seats; rank++)
        box_draw(chart, wait_node_arrival(node, rank) ? "wait" : "lane", rank, x, UNFINISHED_WIDTH,
                 barrier_rank_string(node->barrier, rank).text);
    for (size_t i = 0; i < node->count; i++) {
        const struct missing_rank *missing = &node->missing[i];
        const char *words = missing_state_text(missing->state);
        box_draw(
            chart, "missing", missing->rank, x, UNFINISHED_WIDTH,
            string_format("%s: %s", barrier_rank_string(node->barrier, missing->rank).text, words)
                .text);
        if (chart->lane >= 14)
            fprintf(chart->page->out, "<text class=\"inside\" x=\"%.0f\" y=\"%.1f\">%.*s</text>\n",
                    x + 6, chart->lane * missing->rank + 12, (int)strcspn(words, ","), words);
    }
    uint64_t end_ns = barrier_time_ns(node->barrier);
    struct string text = string_format("%s %" PRIu64, row_name(chart->page), node->generation);
    if (node->since_ns && node->since_ns < end_ns)
        STRING_APPEND(&text, ", for %s", string_duration(end_ns - node->since_ns).text);
    tick_draw(chart, WIDTH, text.text);
}

static void key_draw(FILE *out, const char *class, const char *text)
{
    fprintf(out, "<span><i class=\"%s\"></i>%s</span>", class, text);
}

static void page_timeline(const struct page *page)
{
    struct chart chart = chart_of(page, TIMELINE_ROWS, true);
    if (!chart.count && !page->node)
        return;
    scale_choose(&chart);
    chart_begin(&chart, "Timeline");
    for (rank_id rank = 0; rank < page->barrier->n_seats && chart.count; rank++)
        lane_draw(&chart, rank);
    for (uint64_t tick = 0; tick < TICKS && chart.count; tick++) {
        uint64_t ns = (chart.to_ns - chart.from_ns) / (TICKS - 1) * tick;
        tick_draw(&chart, time_x(&chart, chart.from_ns + ns),
                  tick ? string_duration(ns).text : "0");
    }
    if (page->node)
        unfinished_draw(&chart, page->node);
    fputs("</svg>\n<p class=\"key\">", page->out);
    key_draw(page->out, "lane", "at work");
    key_draw(page->out, "wait", page->shows_marks ? "ahead of the last" : "waiting");
    key_draw(page->out, "last", "last to arrive");
    key_draw(page->out, "mark", "mark");
    if (page->node)
        key_draw(page->out, "missing", "missing");
    fprintf(page->out, "<span>The last %zu complete %ss.</span></p>\n", chart.count,
            row_name(page));
}

/* The lateness at which the heat map's darkest shade starts. Each lighter shade starts at half the
 * next one's. The scale follows the waits' p95 and not their maximum, so that a few long pauses
 * do not make all other cells pale. */
static uint64_t darkest_from_ns(const struct lateness *generations)
{
    uint64_t from_ns = 1000;
    while (from_ns <= generations->wait_p95_ns / 2)
        from_ns *= 2;
    return from_ns;
}

static struct string shade_class(const struct page *page, size_t cell, uint64_t darkest_ns)
{
    if (!page->generations->timings.time_ns[cell])
        return string_format("none");
    unsigned shade = SHADES - 1;
    while (shade && page->generations->behind_ns[cell] < darkest_ns >> (SHADES - 1 - shade))
        shade--;
    return string_format("h%u", shade);
}

static void page_heat_map(const struct page *page)
{
    struct chart chart = chart_of(page, HEAT_ROWS, false);
    if (!chart.count)
        return;
    size_t ranks = page->barrier->n_seats;
    uint64_t darkest_ns = darkest_from_ns(page->generations);
    double width = MIN(PLOT / (double)chart.count, 40);
    size_t ticks_every = (size_t)(130 / width) + 1;
    chart_begin(&chart, string_format("Lateness by rank and %s", row_name(page)).text);
    for (size_t i = 0; i < chart.count; i++) {
        size_t row = chart.row[i];
        double x = LEFT + width * (double)i;
        for (rank_id rank = 0; rank < ranks; rank++)
            box_draw(&chart, shade_class(page, row * ranks + rank, darkest_ns).text, rank, x,
                     width * 0.92, cell_tip(page, row, rank).text);
        if (i % ticks_every == 0)
            tick_draw(&chart, x + width / 2,
                      string_format("%" PRIu64, page->history->generations[row]).text);
    }
    fputs("</svg>\n<p class=\"key\"><span>After the first arrival:</span>", page->out);
    key_draw(page->out, "h0",
             string_format("under %s", string_duration(darkest_ns >> (SHADES - 2)).text).text);
    for (unsigned shade = 1; shade < SHADES; shade++)
        key_draw(page->out, string_format("h%u", shade).text,
                 string_format("from %s", string_duration(darkest_ns >> (SHADES - 1 - shade)).text)
                     .text);
    fputs("</p>\n", page->out);
}

/* The page */

static const char head[] =
    "<!DOCTYPE html>\n<html lang=\"en\">\n<meta charset=\"utf-8\">\n"
    "<meta name=\"viewport\" content=\"width=device-width, initial-scale=1\">\n"
    "<meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; style-src "
    "'unsafe-inline'\">\n"
    "<title>Muster report</title>\n<style>\n"
    ":root { color-scheme: light dark; --paper: #fff; --ink: #1c2127; --soft: #5b6470;\n"
    "  --faint: #eef1f4; --alarm: #b3261e; --warn: #a84a00 }\n"
    "@media (prefers-color-scheme: dark) { :root { --paper: #15181c; --ink: #e4e7eb;\n"
    "  --soft: #9aa4b0; --faint: #262b32; --alarm: #ff8a80; --warn: #ffb066 } }\n"
    "body { font: 15px/1.45 system-ui, sans-serif; max-width: 1040px; margin: 20px auto;\n"
    "  padding: 0 20px; background: var(--paper); color: var(--ink); overflow-wrap: anywhere }\n"
    "h1 { font-size: 14px; font-weight: 400; color: var(--soft); margin: 0 }\n"
    "h2 { font-size: 22px; margin: 8px 0 } h3 { font-size: 15px; margin: 18px 0 6px }\n"
    "h2 small { font-size: 14px; font-weight: 400; color: var(--soft); margin-left: 8px }\n"
    "section + section { border-top: 1px solid var(--faint); margin-top: 28px; padding-top: 12px "
    "}\n"
    "p { margin: 6px 0 } .soft { color: var(--soft) }\n"
    "pre { font-size: 13px; white-space: pre-wrap; background: var(--faint); padding: 10px 14px;\n"
    "  margin: 10px 0; border-radius: 4px } pre b { color: var(--alarm) }\n"
    ".named { color: var(--warn); fill: var(--warn); font-weight: 600 }\n"
    "svg { display: block; width: 100% } text { font-size: 11px; fill: var(--soft) }\n"
    "text.inside { fill: #fff; pointer-events: none }\n"
    "rect, circle { fill: var(--c) } .lane, .h0 { --c: var(--faint) } .none { --c: transparent }\n"
    ".wait { --c: #6ea3d8 } .last { --c: #e8710a } .missing { --c: #c5221f }\n"
    ".mark { --c: var(--soft); border-radius: 50% }\n"
    ".h1 { --c: #e8710a30 } .h2 { --c: #e8710a70 } .h3 { --c: #e8710a } .h4 { --c: #c5221f }\n"
    ".key { font-size: 12px; color: var(--soft); display: flex; flex-wrap: wrap; gap: 2px 16px }\n"
    ".key i { display: inline-block; width: 10px; height: 10px; margin-right: 5px;\n"
    "  background: var(--c) }\n"
    ".wide { overflow-x: auto } table { border-collapse: collapse; font-size: 13px; width: 100% }\n"
    "th, td { text-align: right; padding: 2px 10px; border-bottom: 1px solid var(--faint);\n"
    "  white-space: nowrap } th { color: var(--soft); font-weight: 400 }\n"
    "</style>\n";

static void element_write(FILE *out, const char *name, const char *class, const char *text)
{
    fprintf(out, "<%s%s%s>", name, class ? " class=" : "", class ? class : "");
    page_text(out, text);
    fprintf(out, "</%s>", name);
}

/* Frees the lines. */
static void explanation_write(FILE *out, json_t *lines)
{
    fputs("<pre>", out);
    element_write(out, "b", NULL, json_string_value(json_array_get(lines, 0)));
    for (size_t i = 1; i < json_array_size(lines); i++) {
        fputc('\n', out);
        page_text(out, json_string_value(json_array_get(lines, i)));
    }
    fputs("</pre>\n", out);
    json_decref(lines);
}

static void summary_write(FILE *out, const struct lateness *lateness,
                          const struct stragglers *stragglers, const char *what)
{
    if (!lateness->timings.rows || !stragglers)
        return;
    struct string summary = stragglers_summary(stragglers, what, false);
    if (lateness->timings.is_sample)
        STRING_APPEND(&summary, " This is from a sample.");
    element_write(out, "p", stragglers->count ? "named" : NULL, summary.text);
}

static void host_write(const struct page *page, const struct barrier_info *info, rank_id rank)
{
    uint64_t error_ns = timings_median_error_ns(&page->generations->timings, rank);
    struct string clock = string_format("within %s", string_duration(error_ns).text);
    if (!page->generations->rank[rank].count)
        clock = string_format("%s", info_rank_is_silent(info, rank) ? "no answer" : "-");
    element_write(page->out, "td", NULL, page->barrier->seats[rank]->host);
    element_write(page->out, "td", NULL, clock.text);
}

static void rank_write(const struct page *page, const struct barrier_info *info, rank_id rank)
{
    FILE *out = page->out;
    const Muster__Seat *seat = page->barrier->seats[rank];
    const struct rank_lateness *own = &page->generations->rank[rank];
    fprintf(out, "<tr%s><td>%u</td>", own->is_straggler ? " class=named" : "",
            barrier_rank_number(page->barrier, rank));
    if (page->barrier->spans_hosts)
        host_write(page, info, rank);
    if (own->count)
        fprintf(out, "<td>%s</td><td>%s</td>", string_duration(own->p50_ns).text,
                string_duration(own->p99_ns).text);
    else
        fprintf(out, "<td colspan=2>%s</td>",
                page->generations->timings.is_skewed[rank] ? "its clock is off" : "-");
    element_write(out, "td", NULL,
                  own->count ? string_percent(own->last_count, own->count).text : "-");
    element_write(out, "td", NULL, own->count ? string_duration(own->cost_ns).text : "-");
    element_write(out, "td", NULL, seat->pid ? string_format("%u", seat->pid).text : "-");
    element_write(out, "td", NULL,
                  *seat->gpu_uuid ? string_format("%s at %s", seat->gpu_uuid, seat->gpu_pci).text
                                  : "-");
    fputs("</tr>\n", out);
}

static void ranks_write(const struct page *page, const struct barrier_info *info)
{
    fputs("<h3>Ranks</h3>\n", page->out);
    struct string basis = lateness_basis(page->barrier);
    if (page->shows_marks)
        basis = string_format("Figures come from %zu marks that each rank made.",
                              page->history->n_generations);
    element_write(page->out, "p", "soft", basis.text);
    fprintf(page->out,
            "<div class=wide><table>\n<tr><th>Rank</th>%s<th>Late, p50</th><th>Late, p99</th>"
            "<th>Last</th><th>Cost to the others</th><th>Pid</th><th>GPU</th></tr>\n",
            page->barrier->spans_hosts ? "<th>Host</th><th>Clock</th>" : "");
    for (rank_id rank = 0; rank < page->barrier->n_seats; rank++)
        rank_write(page, info, rank);
    fputs("</table></div>\n", page->out);
}

/* A History in which each row of marks is a generation, for the charts. It shares the barrier's
 * sites. */
static Muster__History marks_as_history(const struct timings *marks)
{
    const Muster__History *real = barrier_history(marks->barrier);
    Muster__History history = *real;
    uint64_t newest = UINT64_MAX;
    history.n_generations = marks->rows;
    history.generations = allocate(marks->rows, sizeof *history.generations);
    history.channels = marks->channel;
    history.tracks = allocate(marks->ranks, sizeof(void *));
    for (rank_id rank = 0; rank < marks->ranks; rank++) {
        Muster__Track *track = history.tracks[rank] = allocate(1, sizeof *track);
        track->stamps = track->times_ns = allocate(marks->rows, sizeof *track->times_ns);
        track->sites = marks->site;
        for (size_t row = 0; row < marks->rows; row++)
            track->times_ns[row] = marks->time_ns[row * marks->ranks + rank];
        if (real->tracks[rank]->n_marks)
            newest = MIN(newest, real->tracks[rank]->mark_count);
    }
    for (size_t row = 0; row < marks->rows; row++)
        history.generations[row] = MAX(newest, marks->rows) - marks->rows + 1 + row;
    return history;
}

static void marks_history_free(Muster__History *history)
{
    for (rank_id rank = 0; rank < history->n_tracks; rank++) {
        free(history->tracks[rank]->times_ns);
        free(history->tracks[rank]);
    }
    free(history->tracks);
    free(history->generations);
}

static void section_write(FILE *out, const struct barrier_figures *figures)
{
    const struct barrier_info *info = figures->info;
    const Muster__Barrier *barrier = info->barrier;
    struct page page = {
        out, barrier, barrier_history(barrier), &figures->generations, false, NULL
    };
    Muster__History of_marks = MUSTER__HISTORY__INIT;
    if (!figures->generations.timings.rows && figures->marks.timings.rows) {
        of_marks = marks_as_history(&figures->marks.timings);
        page = (struct page){ out, barrier, &of_marks, &figures->marks, true, NULL };
    }
    struct wait_graph graph = { 0 };

    fputs("<section>\n<h2>", out);
    page_text(out,
              info->job ? barrier->name : string_format("%s/%s", barrier->job, barrier->name).text);
    element_write(out, "small", NULL,
                  string_format("%s, %zu rank%s, user %s", info_state_name(info), barrier->n_seats,
                                barrier->n_seats == 1 ? "" : "s", user_name(barrier->uid))
                      .text);
    fputs("</h2>\n", out);
    if (info_is_blocked(info)) {
        wait_graph_build(&graph, info);
        page.node = &graph.nodes[0];
        if (!info->job)
            explanation_write(out, wait_graph_explain(&graph, true));
    }
    struct string silent = remote_silent_text(info->remote);
    if (*silent.text)
        element_write(out, "p", "named", silent.text);
    if (!info->job)
        summary_write(out, &figures->generations, figures_own_verdict(figures),
                      barrier_rows_name(barrier));
    summary_write(out, &figures->marks, &figures->at_marks, "marks");
    struct string unequal = marks_unequal_text(barrier);
    if (*unequal.text)
        element_write(out, "p", "named", unequal.text);
    page_timeline(&page);
    page_heat_map(&page);
    ranks_write(&page, info);
    fputs("</section>\n", out);

    wait_graph_free(&graph);
    marks_history_free(&of_marks);
}

/* What `muster why` says of a watched job, if anything is wrong or unseen. */
static void diagnosis_write(FILE *out, const struct watched_job *job)
{
    struct diagnosis diagnosis = diagnosis_of(job);
    if (diagnosis.state > JOB_QUIET || !job_is_fully_watched(job))
        explanation_write(out, diagnosis_explain(&diagnosis, false));
    diagnosis_free(&diagnosis);
}

/* Writes what is about the whole job, and then its barriers and groups. */
static void job_write(FILE *out, const struct job_figures *job, const struct figures *figures,
                      size_t shown_count)
{
    const struct watched_job *watched = NULL;
    for (size_t i = 0; i < figures->count && !watched; i++)
        watched = figures->barriers[i].job == job ? figures->barriers[i].info->job : NULL;
    if (watched || job->joined_count > 1) {
        fputs("<section>\n", out);
        element_write(out, "h2", NULL, string_format("Job %s", job->barrier->job).text);
        if (watched)
            diagnosis_write(out, watched);
        element_write(out, "p", job->verdict->count ? "named" : NULL,
                      job_figures_summary(job).text);
        fputs("</section>\n", out);
    }
    for (size_t i = 0; i < shown_count; i++)
        if (figures->barriers[i].job == job)
            section_write(out, &figures->barriers[i]);
}

static void page_write(FILE *out, const struct selection *selection)
{
    fputs(head, out);
    element_write(out, "h1", NULL,
                  string_format("Muster report of %s", string_time(clock_wall_ns()).text).text);
    struct view view =
        view_of(selection->infos, selection->count, &selection->jobs, selection->name);
    struct figures figures = figures_of(view.infos, view.count);
    for (size_t i = 0; i < figures.job_count; i++)
        job_write(out, &figures.jobs[i], &figures, view.shown_count);
    figures_free(&figures);
    view_free(&view);
    fputs("</html>\n", out);
}

static int report_main(int argc, char **argv)
{
    static const struct export_format format = { "muster-report.html", "Open it in a browser.",
                                                 page_write };
    return export_main(&format, argc, argv);
}

const struct command report_command = {
    .name = "report",
    .summary = "Write an HTML page with a timeline and a heat map",
    .help =
        "Usage: muster report [JOB] [OPTION...]\n\n"
        "Writes one self-contained HTML page: what went wrong, a timeline, and a heat map of\n"
        "lateness by rank and generation. With no job open, it takes the one that ended last.\n\n"
        "  -o, --output FILE  where to write, or - for stdout (muster-report.html)\n" SELECTION_HELP
        "\n"
        "Example:\n"
        "  muster report train-7 -o train-7.html\n",
    .run = report_main,
};
