#include "cli/bench/report.h"

#include <stdlib.h>
#include <string.h>

#include "cli/bench/suite.h"
#include "cli/print.h"
#include "cli/process.h"

#define REPORT_VERSION 1

json_t *report_new(void)
{
    return allocated(json_pack("{s:i, s:s, s:i, s:{}, s:[], s:[]}", "version", REPORT_VERSION,
                               "muster", MUSTER_VERSION, "cores", cores_allowed(), "versions",
                               "results", "skipped"));
}

static int compare_doubles(const void *left, const void *right)
{
    double a = *(const double *)left, b = *(const double *)right;
    return (a > b) - (a < b);
}

/* Interpolates between the two nearest samples. */
static double quantile(const double *sorted, size_t count, double share)
{
    double place = share * (double)(count - 1);
    size_t below = (size_t)place, above = below + 1 < count ? below + 1 : below;
    return sorted[below] + (place - (double)below) * (sorted[above] - sorted[below]);
}

/* Returns NULL if the line is not a form. A form may have more ranks than its run has processes. */
static json_t *summarize(const json_t *line, int processes)
{
    int ranks = json_object_get(line, "ranks") ? (int)report_number(line, "ranks") : processes;
    bool has_unit = *report_text(line, "unit");
    json_t *samples = json_object_get(line, has_unit ? "samples" : "samples_ns");
    size_t count = json_array_size(samples);
    if (!count)
        return NULL;
    double *sorted = allocated(calloc(count, sizeof *sorted));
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

/* A peer that did not run, for example because it is not installed, gives no ratio. */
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
    /* Peers print on stdout too, so whatever is not ours is passed over. */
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
