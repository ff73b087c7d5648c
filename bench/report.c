/* The benchmark's report: a JSON document that is built from the workers' lines, and its table. */
#include <stdlib.h>
#include <string.h>

#include "bench/command.h"

#define REPORT_VERSION 1

static const char *report_text(const json_t *object, const char *key)
{
    const char *text = json_string_value(json_object_get(object, key));
    return text ? text : "";
}

static double report_number(const json_t *object, const char *key)
{
    return json_number_value(json_object_get(object, key));
}

json_t *report_new(void)
{
    return allocated(json_pack("{s:i, s:s, s:i, s:{}, s:[], s:[]}", "version", REPORT_VERSION,
                               "muster", MUSTER_VERSION, "cores", cores_allowed(), "versions",
                               "results", "skipped"));
}

static int compare_doubles(const void *left, const void *right)
{
    double a = *(const double *)left, b = *(const double *)right;
    return COMPARE(a, b);
}

/* Interpolates between the two nearest samples. */
static double quantile(const double *sorted, size_t count, double share)
{
    double place = share * (double)(count - 1);
    size_t below = (size_t)place, above = below + 1 < count ? below + 1 : below;
    return sorted[below] + (place - (double)below) * (sorted[above] - sorted[below]);
}

/* The report's result for one JSON line from a worker, or NULL if the line has no samples. The
 * line's own rank count wins over `processes`, since one process may run several ranks. */
static json_t *summarize(const json_t *line, int processes)
{
    int ranks = json_object_get(line, "ranks") ? (int)report_number(line, "ranks") : processes;
    bool has_unit = *report_text(line, "unit");
    json_t *samples = json_object_get(line, has_unit ? "samples" : "samples_ns");
    size_t count = json_array_size(samples);
    if (!count)
        return NULL;
    double *sorted = allocate(count, sizeof *sorted);
    for (size_t i = 0; i < count; i++)
        sorted[i] = json_number_value(json_array_get(samples, i));
    qsort(sorted, count, sizeof *sorted, compare_doubles);
    double median = quantile(sorted, count, 0.5);
    double middle_half = quantile(sorted, count, 0.75) - quantile(sorted, count, 0.25);
    json_t *result = json_pack(
        "{s:s, s:i, s:s, s:s, s:s, s:f, s:f, s:f, s:[], s:O}", "suite", report_text(line, "suite"),
        "ranks", ranks, "form", report_text(line, "form"), "role", report_text(line, "role"),
        "unit", has_unit ? report_text(line, "unit") : "ns", "median", median, "p99",
        quantile(sorted, count, 0.99), "spread", median > 0 ? middle_half / median : 0.0, "ratios",
        "samples", samples);
    free(sorted);
    return result;
}

/* Adds the ratio of the result's median to that of each form named in `against`. A form that is not
 * in `run`, such as a peer that is not installed, gives no ratio. */
static void add_ratios(json_t *result, const json_t *against, const json_t *run)
{
    for (size_t i = 0; i < json_array_size(against); i++) {
        for (size_t j = 0; j < json_array_size(run); j++) {
            const json_t *peer = json_array_get(run, j);
            json_t *name = json_object_get(peer, "form");
            if (!json_equal(name, json_array_get(against, i)) ||
                strcmp(report_text(peer, "suite"), report_text(result, "suite")) ||
                report_number(peer, "ranks") != report_number(result, "ranks") ||
                report_number(peer, "median") <= 0)
                continue;
            double cost = report_number(result, "median") / report_number(peer, "median");
            json_array_append_new(json_object_get(result, "ratios"),
                                  json_pack("{s:O, s:f}", "against", name, "cost", cost));
        }
    }
}

size_t report_add_run(json_t *report, FILE *output, int ranks, bool is_under_mps)
{
    json_t *run = json_array(), *lines = json_array();
    json_t *place = json_pack("{s:s, s:i, s:b}", "hardware", "", "cards", 0, "mps", is_under_mps);
    char *text = NULL;
    /* Libraries under comparison print on stdout too, so a line that is not JSON is skipped. */
    for (size_t room = 0; getline(&text, &room, output) > 0;) {
        json_t *line = json_loads(text, 0, NULL), *result = summarize(line, ranks);
        json_object_update_existing(place, line);
        json_object_update(json_object_get(report, "versions"), json_object_get(line, "versions"));
        if (result) {
            json_object_update(result, place);
            json_array_append_new(run, result);
            json_array_append(lines, line);
        }
        json_decref(line);
    }
    free(text);

    size_t count = json_array_size(run);
    for (size_t i = 0; i < count; i++)
        add_ratios(json_array_get(run, i), json_object_get(json_array_get(lines, i), "against"),
                   run);
    json_array_extend(json_object_get(report, "results"), run);
    json_decref(place);
    json_decref(lines);
    json_decref(run);
    return count;
}

void report_add_skip(json_t *report, const char *suite_names, int ranks, const char *reason)
{
    json_array_append_new(json_object_get(report, "skipped"),
                          json_pack("{s:s, s:i, s:o}", "suites", suite_names, "ranks", ranks,
                                    "reason", text_json(reason)));
}

void report_sort(json_t *report)
{
    json_t *rest = json_object_get(report, "results"), *sorted = json_array();
    for (const struct suite *suite = suites; suite->name; suite++) {
        for (size_t i = 0; i < json_array_size(rest);) {
            if (strcmp(report_text(json_array_get(rest, i), "suite"), suite->name)) {
                i++;
                continue;
            }
            json_array_append(sorted, json_array_get(rest, i));
            json_array_remove(rest, i);
        }
    }
    json_array_extend(sorted, rest);
    json_object_set_new(report, "results", sorted);
}

/* The table */

static void add_figure(struct table *table, const json_t *result, const char *key)
{
    double figure = report_number(result, key);
    const char *unit = report_text(result, "unit");
    if (strcmp(unit, "ns") == 0) {
        unit = figure < 1e6 ? "us" : "ms";
        figure /= figure < 1e6 ? 1e3 : 1e6;
    }
    table_add(table, COLOUR_NONE, "%.*f %s", figure < 1 ? 3 : 2, figure, unit);
}

static void add_ratios_cell(struct table *table, const json_t *ratios)
{
    char text[PRINT_LINE_SIZE] = "";
    for (size_t i = 0; i < json_array_size(ratios); i++) {
        const json_t *ratio = json_array_get(ratios, i);
        double cost = report_number(ratio, "cost");
        bool is_ahead = cost > 0 && cost < 1;
        text_append(text, sizeof text, "%s%.2fx %s %s", i ? "; " : "", is_ahead ? 1 / cost : cost,
                    is_ahead ? "as fast as" : "the cost of", report_text(ratio, "against"));
    }
    table_add(table, COLOUR_NONE, "%s", text);
}

static void add_row(struct table *table, const json_t *result)
{
    bool is_peer = strcmp(report_text(result, "role"), "peer") == 0;
    table_add(table, COLOUR_NONE, "%s", report_text(result, "suite"));
    table_add(table, COLOUR_NONE, "%.0f", report_number(result, "ranks"));
    table_add(table, COLOUR_NONE, "%.0f%s", report_number(result, "cards"),
              json_is_true(json_object_get(result, "mps")) ? ", MPS" : "");
    table_add(table, is_peer ? COLOUR_NONE : COLOUR_GREEN, "%s", report_text(result, "form"));
    add_figure(table, result, "median");
    add_figure(table, result, "p99");
    table_add(table, COLOUR_NONE, "%.0f%%", 100 * report_number(result, "spread"));
    add_ratios_cell(table, json_object_get(result, "ratios"));
}

static void print_versions(const json_t *report)
{
    char text[PRINT_LINE_SIZE] = "";
    const char *software;
    json_t *version, *versions = json_object_get(report, "versions");
    json_object_foreach(versions, software, version)
    {
        text_append(text, sizeof text, ", %s %s", software, report_text(versions, software));
    }
    print_line(COLOUR_NONE, "Versions: Muster %s%s", report_text(report, "muster"), text);
}

static void print_notes(const json_t *report, const json_t *results)
{
    json_t *seen = json_object();
    bool has_shared_card = false;
    putchar('\n');
    for (size_t i = 0; i < json_array_size(results); i++) {
        const json_t *result = json_array_get(results, i);
        const char *hardware = report_text(result, "hardware");
        double cards = report_number(result, "cards");
        has_shared_card |= cards > 0 && cards < report_number(result, "ranks");
        if (json_object_get(seen, hardware))
            continue;
        json_object_set_new(seen, hardware, json_true());
        if (cards > 0)
            print_line(COLOUR_NONE, "GPU: %s", hardware);
        else
            print_line(COLOUR_NONE, "CPU: %s, %.0f hardware threads", hardware,
                       report_number(report, "cores"));
    }
    json_decref(seen);
    print_versions(report);
    if (has_shared_card)
        puts("Ranks that share a card show the protocol's cost, without a hop between cards.");
    puts("A barrier's sample is the mean of one batch, so P99 is of batches, not of single waits.\n"
         "SPREAD is the range of the middle half of the samples, as a share of the median.");
}

void report_print_table(const json_t *report)
{
    const json_t *results = json_object_get(report, "results");
    if (json_array_size(results)) {
        struct table table;
        table_init(&table, (const char *[]){ "SUITE", "RANKS", "CARDS", "FORM", "MEDIAN", "P99",
                                             "SPREAD", "AGAINST", NULL });
        for (size_t i = 0; i < json_array_size(results); i++)
            add_row(&table, json_array_get(results, i));
        table_finish(&table);
        print_notes(report, results);
    }
    const json_t *skipped = json_object_get(report, "skipped");
    for (size_t i = 0; i < json_array_size(skipped); i++) {
        const json_t *skip = json_array_get(skipped, i);
        print_line(COLOUR_YELLOW, "Not run: %s at %.0f ranks: %s", report_text(skip, "suites"),
                   report_number(skip, "ranks"), report_text(skip, "reason"));
    }
}
