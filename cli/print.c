#include "cli/print.h"

#include <errno.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "cli/command.h"
#include "common/util/text.h"

#define ESCAPED_SIZE TEXT_ESCAPED_SIZE(PRINT_LINE_SIZE)

__attribute__((format(printf, 2, 0))) static void
format_escaped(char out[ESCAPED_SIZE], const char *format, va_list arguments)
{
    char line[PRINT_LINE_SIZE];
    vsnprintf(line, sizeof line, format, arguments);
    text_escape(line, out, ESCAPED_SIZE);
}

void print_error(const char *format, ...)
{
    char line[ESCAPED_SIZE];
    va_list arguments;
    va_start(arguments, format);
    format_escaped(line, format, arguments);
    va_end(arguments);
    fprintf(stderr, "muster: %s\n", line);
}

void print_line(enum colour colour, const char *format, ...)
{
    char line[ESCAPED_SIZE];
    va_list arguments;
    va_start(arguments, format);
    format_escaped(line, format, arguments);
    va_end(arguments);
    print_coloured(colour, line);
    putchar('\n');
}

static bool wants_colour(void)
{
    const char *refusal = getenv("NO_COLOR"), *terminal = getenv("TERM");
    return !(refusal && *refusal) && terminal && strcmp(terminal, "dumb") && isatty(STDOUT_FILENO);
}

void print_coloured(enum colour colour, const char *escaped)
{
    static const int codes[] = {
        [COLOUR_BOLD] = 1, [COLOUR_GREEN] = 32, [COLOUR_YELLOW] = 33, [COLOUR_RED] = 31
    };
    if (colour != COLOUR_NONE && wants_colour())
        printf("\033[%dm%s\033[0m", codes[colour], escaped);
    else
        fputs(escaped, stdout);
}

void print_json(json_t *document)
{
    json_dumpf(allocated(document), stdout,
               JSON_INDENT(2) | JSON_ENSURE_ASCII | JSON_REAL_PRECISION(10));
    putchar('\n');
    json_decref(document);
}

json_t *text_json(const char *text)
{
    char escaped[ESCAPED_SIZE];
    json_t *exact = json_string(text);
    return exact ? exact : json_string(text_escape(text, escaped, sizeof escaped));
}

int print_finish(int status)
{
    if (fflush(stdout) == 0 && !ferror(stdout))
        return status;
    print_error("cannot write the output: %s", strerror(errno));
    return status == EXIT_OK ? EXIT_FAILED : status;
}

void *allocated(void *memory)
{
    if (!memory) {
        print_error("out of memory");
        exit(EXIT_FAILED);
    }
    return memory;
}
