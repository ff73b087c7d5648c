#include "cli/table.h"

#include <limits.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <wchar.h>

#include "common/util/text.h"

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
        table->cells = allocated(reallocarray(table->cells, table->room, sizeof *table->cells));
    }
    table->cells[table->count++] =
        (struct table_cell){ allocated(strdup(escaped)), width_on_terminal(escaped), colour };
}

/* Cuts escaped text at a character, and marks the cut. Returns the width that is left. */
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

/* Narrows the first column, but leaves it a third of the room. Returns how many columns fit. */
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
    size_t *widths = allocated(calloc(table->columns, sizeof *widths));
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
