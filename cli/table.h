/* A table whose columns are as wide as their widest cell. */
#ifndef CLI_TABLE_H
#define CLI_TABLE_H

#include <stddef.h>

#include "cli/print.h"

struct table {
    size_t columns;
    size_t count;
    size_t room;
    struct table_cell *cells;
};

/* titles ends with NULL. */
void table_init(struct table *table, const char *const *titles);

/* Adds the next cell, row by row. The text is escaped here. */
__attribute__((format(printf, 3, 4))) void table_add(struct table *table, enum colour colour,
                                                     const char *format, ...);

/* Prints the table on stdout, and frees its cells. */
void table_finish(struct table *table);

/* The same within that room. The first column is cut and the last ones are left out to fit, and a
 * line says how many rows did not. Returns the lines used. */
size_t table_finish_within(struct table *table, size_t width, size_t lines);

/* One line on stdout, escaped and cut to that width. */
void print_line_within(enum colour colour, size_t width, const char *text);

#endif
