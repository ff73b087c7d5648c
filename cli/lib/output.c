/* Everything that commands print: lines, JSON, short strings and tables. */
#include <errno.h>
#include <inttypes.h>
#include <limits.h>
#include <pwd.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <unistd.h>
#include <wchar.h>

#include "cli/lib/cli.h"

#define ESCAPED_SIZE TEXT_ESCAPED_SIZE(PRINT_LINE_SIZE)

__attribute__((format(printf, 2, 0))) static void
format_escaped(char out[ESCAPED_SIZE], const char *format, va_list arguments)
{
    char line[PRINT_LINE_SIZE];
    vsnprintf(line, sizeof line, format, arguments);
    text_escape(line, out, ESCAPED_SIZE);
}

void print_stderr(const char *format, ...)
{
    char line[ESCAPED_SIZE];
    va_list arguments;
    va_start(arguments, format);
    format_escaped(line, format, arguments);
    va_end(arguments);
    fprintf(stderr, "muster: %s\n", line);
}

void *allocated(void *memory)
{
    if (!memory) {
        print_stderr("out of memory");
        exit(EXIT_FAILED);
    }
    return memory;
}

void *allocate(size_t count, size_t size)
{
    return allocated(calloc(count ? count : 1, size));
}

void *reallocate(void *array, size_t count, size_t size)
{
    return allocated(reallocarray(array, count ? count : 1, size));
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

int print_finish(int status)
{
    if (fflush(stdout) == 0 && !ferror(stdout))
        return status;
    print_stderr("cannot write the output: %s", strerror(errno));
    return status == EXIT_OK ? EXIT_FAILED : status;
}

/* JSON */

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

json_t *wide_json(uint64_t number)
{
    return number ? json_sprintf("%" PRIu64, number) : json_null();
}

json_t *number_or_null_json(bool is_known, uint64_t number)
{
    return is_known ? json_integer((json_int_t)number) : json_null();
}

void object_set(json_t *object, const char *key, json_t *value)
{
    json_object_set_new(object, key, allocated(value));
}

void object_set_number(json_t *object, const char *key, uint64_t number)
{
    object_set(object, key, json_integer((json_int_t)number));
}

void object_set_text(json_t *object, const char *key, const char *text)
{
    object_set(object, key, *text ? text_json(text) : json_null());
}

json_t *ranks_json(const uint32_t *ranks, size_t count)
{
    json_t *list = json_array();
    for (size_t i = 0; i < count; i++)
        json_array_append_new(list, json_integer(ranks[i]));
    return list;
}

/* Strings */

struct string string_format(const char *format, ...)
{
    struct string out;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(out.text, sizeof out.text, format, arguments);
    va_end(arguments);
    return out;
}

struct string string_duration(uint64_t ns)
{
    struct string out;
    text_duration(ns, out.text);
    return out;
}

struct string string_time(uint64_t ns)
{
    struct string out = { "" };
    struct timespec time = clock_timespec(ns);
    struct tm local;
    if (localtime_r(&time.tv_sec, &local))
        strftime(out.text, sizeof out.text, "%Y-%m-%d %H:%M:%S %Z", &local);
    return out;
}

struct string string_ranks(const struct rank_set *ranks)
{
    struct string out;
    rank_set_phrase(ranks, out.text);
    return out;
}

struct string string_site(const char *label, const char *file, uint32_t line)
{
    struct string out = { "" };
    if (*label)
        STRING_APPEND(&out, "\"%s\"", label);
    if (*file)
        STRING_APPEND(&out, "%s%s:%u", *label ? " at " : "", file, line);
    return out;
}

const char *user_name(uint32_t uid)
{
    /* Cached, since a look-up may cross the network, and most barriers have the same owner. */
    static char name[256];
    static uint32_t named;
    if (!*name || named != uid) {
        const struct passwd *user = getpwuid(uid);
        if (user)
            snprintf(name, sizeof name, "%s", user->pw_name);
        else
            snprintf(name, sizeof name, "%u", uid);
        named = uid;
    }
    return name;
}

struct string string_percent(uint64_t part, uint64_t whole)
{
    double percent = whole ? 100.0 * (double)part / (double)whole : 0;
    if (part && percent < 1)
        return string_format("<1%%");
    return part < whole && percent > 99 ? string_format(">99%%") : string_format("%.0f%%", percent);
}

/* Tables */

#define COLUMN_GAP 2

struct table_cell {
    char *text;
    size_t width;
    enum colour colour;
};

static size_t width_on_terminal(const char *text)
{
    wchar_t wide[PRINT_LINE_SIZE];
    size_t length = mbstowcs(wide, text, PRINT_LINE_SIZE);
    int width = length == (size_t)-1 ? -1 : wcswidth(wide, length);
    return width < 0 ? strlen(text) : (size_t)width;
}

void table_init(struct table *table, const char *const *titles)
{
    *table = (struct table){ 0 };
    for (; titles[table->columns]; table->columns++)
        table_add(table, COLOUR_BOLD, "%s", titles[table->columns]);
}

void table_add(struct table *table, enum colour colour, const char *format, ...)
{
    char text[PRINT_LINE_SIZE], escaped[PRINT_LINE_SIZE];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    text_escape(*text ? text : "-", escaped, sizeof escaped);

    if (table->count == table->room) {
        table->room = 2 * table->room + 16;
        table->cells = reallocate(table->cells, table->room, sizeof *table->cells);
    }
    table->cells[table->count++] =
        (struct table_cell){ allocated(strdup(escaped)), width_on_terminal(escaped), colour };
}

/* If escaped text is wider than `width` terminal columns, cuts it between characters and ends it
 * with "~". Returns the text's width afterwards. */
static size_t cut_to(char *text, size_t width)
{
    size_t whole = width_on_terminal(text), used = 0;
    if (whole <= width)
        return whole;
    mbstate_t state = { 0 };
    for (wchar_t wide;;) {
        size_t bytes = mbrtowc(&wide, text, strlen(text), &state);
        if (!bytes || bytes > MB_LEN_MAX || wcwidth(wide) < 0 ||
            used + (size_t)wcwidth(wide) >= width)
            break;
        used += (size_t)wcwidth(wide);
        text += bytes;
    }
    memcpy(text, "~", 2);
    return used + 1;
}

void print_line_within(enum colour colour, size_t width, const char *text)
{
    char escaped[PRINT_LINE_SIZE];
    cut_to(text_escape(text, escaped, sizeof escaped), width);
    print_coloured(colour, escaped);
    putchar('\n');
}

/* Returns how many columns fit into `width`. To fit more, it narrows the first column, but not
 * below a third of `width`. */
static size_t columns_fit(size_t *widths, size_t columns, size_t width)
{
    size_t least = MIN(widths[0], MAX(width / 3, 1)), others = 0, count = 1;
    for (; count < columns && least + others + COLUMN_GAP + widths[count] <= width; count++)
        others += COLUMN_GAP + widths[count];
    widths[0] = MIN(widths[0], width - others);
    return count;
}

size_t table_finish_within(struct table *table, size_t width, size_t lines)
{
    size_t rows = table->count / table->columns;
    size_t shown = rows <= lines ? rows : lines - (lines > 2);
    size_t *widths = allocate(table->columns, sizeof *widths);
    for (size_t i = 0; i < shown * table->columns; i++)
        widths[i % table->columns] = MAX(widths[i % table->columns], table->cells[i].width);
    size_t columns = columns_fit(widths, table->columns, width);

    for (size_t i = 0; i < table->count; i++) {
        struct table_cell *cell = &table->cells[i];
        size_t column = i % table->columns;
        if (i < shown * table->columns && column < columns) {
            size_t used = cut_to(cell->text, widths[column]);
            print_coloured(cell->colour, cell->text);
            if (column + 1 < columns)
                printf("%*s", (int)(widths[column] - used + COLUMN_GAP), "");
            else
                putchar('\n');
        }
        free(cell->text);
    }
    free(widths);
    free(table->cells);
    if (shown < rows && shown < lines) {
        char more[32];
        snprintf(more, sizeof more, "and %zu more", rows - shown);
        print_line_within(COLOUR_NONE, width, more);
    }
    return MIN(rows, lines);
}

void table_finish(struct table *table)
{
    table_finish_within(table, SIZE_MAX, SIZE_MAX);
}
