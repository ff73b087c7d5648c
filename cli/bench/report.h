/* Turns what workers print into the results of `muster bench`. A report is its JSON document. */
#ifndef CLI_BENCH_REPORT_H
#define CLI_BENCH_REPORT_H

#include <jansson.h>
#include <stdbool.h>

/* The caller owns the report. */
json_t *report_new(void);

/* Adds the forms of one run, read from its output. Returns how many there were. */
size_t report_add_run(json_t *report, FILE *output, int ranks, bool is_under_mps);

/* Notes that these suites did not run at this many ranks. */
void report_add_skip(json_t *report, const char *suite_names, int ranks, const char *reason);

/* Orders the results by suite, and within one as they came. */
void report_sort(json_t *report);

void report_print_table(const json_t *report);

static inline const char *report_text(const json_t *object, const char *key)
{
    const char *text = json_string_value(json_object_get(object, key));
    return text ? text : "";
}

static inline double report_number(const json_t *object, const char *key)
{
    return json_number_value(json_object_get(object, key));
}

#endif
