/* muster report: one HTML page that runs no script and loads nothing. */
#include "cli/inquiry/page.h"

#include "cli/inquiry/explanation.h"
#include "cli/view.h"
#include "common/util/clock.h"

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

static void explanation_write(FILE *out, const struct wait_graph *graph)
{
    json_t *lines = wait_graph_explain(graph, true);
    fputs("<pre>", out);
    element_write(out, "b", NULL, json_string_value(json_array_get(lines, 0)));
    for (size_t i = 1; i < json_array_size(lines); i++) {
        fputc('\n', out);
        page_text(out, json_string_value(json_array_get(lines, i)));
    }
    fputs("</pre>\n", out);
    json_decref(lines);
}

static void summary_write(FILE *out, const struct lateness *lateness, const char *what)
{
    struct string summary;
    bool names_someone = lateness_summary(lateness, what, &summary);
    if (lateness->timings.is_sample)
        string_append(&summary, " This is from a sample.");
    if (lateness->timings.rows)
        element_write(out, "p", names_someone ? "named" : NULL, summary.text);
}

static void host_write(const struct page *page, const struct barrier_info *info, size_t rank)
{
    uint64_t error_ns = timings_median_error_ns(&page->generations->timings, rank);
    struct string clock = string_format("within %s", string_duration(error_ns).text);
    if (!page->generations->rank[rank].count)
        clock = string_format("%s", info_rank_is_silent(info, rank) ? "no answer" : "-");
    element_write(page->out, "td", NULL, page->barrier->seats[rank]->host);
    element_write(page->out, "td", NULL, clock.text);
}

static void rank_write(const struct page *page, const struct barrier_info *info, size_t rank)
{
    FILE *out = page->out;
    const Muster__Seat *seat = page->barrier->seats[rank];
    const struct rank_lateness *own = &page->generations->rank[rank];
    fprintf(out, "<tr%s><td>%zu</td>", own->slow_count ? " class=named" : "", rank);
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
    element_write(page->out, "p", "soft", lateness_basis(page->history).text);
    fprintf(page->out,
            "<div class=wide><table>\n<tr><th>Rank</th>%s<th>Late, p50</th><th>Late, p99</th>"
            "<th>Last</th><th>Cost to the others</th><th>Pid</th><th>GPU</th></tr>\n",
            page->barrier->spans_hosts ? "<th>Host</th><th>Clock</th>" : "");
    for (size_t rank = 0; rank < page->barrier->n_seats; rank++)
        rank_write(page, info, rank);
    fputs("</table></div>\n", page->out);
}

static void section_write(FILE *out, const struct barrier_info *info)
{
    const Muster__Barrier *barrier = info->barrier;
    struct lateness generations = lateness_of(timings_of_generations(barrier));
    struct lateness marks = lateness_of(timings_of_marks(barrier, &generations.timings));
    struct page page = { out, barrier, barrier_history(barrier), &generations, NULL };
    struct wait_graph graph = { 0 };

    fputs("<section>\n<h2>", out);
    page_text(out, string_format("%s/%s", barrier->job, barrier->name).text);
    element_write(out, "small", NULL,
                  string_format("%s, %zu rank%s, user %s", info_state_name(info), barrier->n_seats,
                                barrier->n_seats == 1 ? "" : "s", user_name(barrier->uid))
                      .text);
    fputs("</h2>\n", out);
    if (info_is_blocked(info)) {
        wait_graph_build(&graph, info);
        page.node = &graph.nodes[0];
        explanation_write(out, &graph);
    }
    struct string silent = remote_silent_text(info->remote);
    if (*silent.text)
        element_write(out, "p", "named", silent.text);
    summary_write(out, &generations, "generations");
    summary_write(out, &marks, "marks");
    page_timeline(&page);
    page_heat_map(&page);
    ranks_write(&page, info);
    fputs("</section>\n", out);

    wait_graph_free(&graph);
    lateness_free(&marks);
    lateness_free(&generations);
}

static void page_write(FILE *out, const struct selection *selection)
{
    fputs(head, out);
    element_write(out, "h1", NULL,
                  string_format("Muster report of %s", string_time(clock_wall_ns()).text).text);
    for (size_t i = 0; i < selection->count; i++)
        section_write(out, &selection->infos[i]);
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
