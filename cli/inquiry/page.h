/* The parts of the HTML report. */
#ifndef CLI_INQUIRY_PAGE_H
#define CLI_INQUIRY_PAGE_H

#include "cli/inquiry/blockage.h"
#include "cli/inquiry/export.h"

/* One barrier's section. */
struct page {
    FILE *out;
    const Muster__Barrier *barrier;
    const Muster__History *history;
    const struct lateness *generations;
    const struct wait_node *node; /* Or NULL. */
};

/* Writes users' text so that it stays text, in an element or in a quoted attribute. */
void page_text(FILE *out, const char *text);

void page_timeline(const struct page *page);
void page_heat_map(const struct page *page);

#endif
