/* Lines and JSON for the user. All text is escaped here, so callers pass it as it came. */
#ifndef CLI_PRINT_H
#define CLI_PRINT_H

#include <jansson.h>

#define PRINT_LINE_SIZE 4096

enum colour {
    COLOUR_NONE,
    COLOUR_BOLD,
    COLOUR_GREEN,
    COLOUR_YELLOW,
    COLOUR_RED
};

/* One line on stderr, after "muster: ". */
__attribute__((format(printf, 1, 2))) void print_error(const char *format, ...);

/* One line on stdout. */
__attribute__((format(printf, 2, 3))) void print_line(enum colour colour, const char *format, ...);

/* Text that is already escaped, on stdout. Only a terminal gets the colour. */
void print_coloured(enum colour colour, const char *escaped);

/* Prints the document on stdout, and frees it. */
void print_json(json_t *document);

/* A JSON string that is exact where the text is UTF-8, and escaped where it is not. */
json_t *text_json(const char *text);

/* Flushes stdout. Returns status, or EXIT_FAILED if output was lost. */
int print_finish(int status);

/* Returns what was just allocated, or exits if that is NULL. */
__attribute__((returns_nonnull)) void *allocated(void *memory);

#endif
