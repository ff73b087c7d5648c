#include "cli/table.h"

#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <wchar.h>

#include "proto/text.h"

#define GAP 2

struct table_cell {
    char *text;
    int width;
    enum colour colour;
};

static int width_on_terminal(const char *text)
{
    wchar_t wide[PRINT_LINE_SIZE];
    size_t length = mbstowcs(wide, text, PRINT_LINE_SIZE);
    int width = length == (size_t)-1 ? -1 : wcswidth(wide, length);
    return width < 0 ? (int)strlen(text) : width;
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

void table_finish(struct table *table)
{
    int *widths = allocated(calloc(table->columns, sizeof *widths));
    for (size_t i = 0; i < table->count; i++) {
        if (table->cells[i].width > widths[i % table->columns])
            widths[i % table->columns] = table->cells[i].width;
    }
    for (size_t i = 0; i < table->count; i++) {
        struct table_cell *cell = &table->cells[i];
        print_coloured(cell->colour, cell->text);
        if ((i + 1) % table->columns)
            printf("%*s", widths[i % table->columns] - cell->width + GAP, "");
        else
            putchar('\n');
        free(cell->text);
    }
    free(widths);
    free(table->cells);
}
