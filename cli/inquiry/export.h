/* What the commands that write a file about a job share. */
#ifndef CLI_INQUIRY_EXPORT_H
#define CLI_INQUIRY_EXPORT_H

#include "cli/inquiry/inquiry.h"
#include "cli/inquiry/lateness.h"

struct export_format {
    const char *usual_path;
    const char *how_to_open;
    void (*write)(FILE *out, const struct selection *selection);
};

/* Reads the options, finds the barriers and writes the file. Returns the exit status. */
int export_main(const struct export_format *format, int argc, char **argv);

struct span {
    uint64_t from_ns, to_ns; /* to_ns is 0 where there is nothing to draw. */
};

/* From a rank's arrival in that row to the last arrival. By a clock that is off it is empty. */
struct span lateness_wait_span(const struct lateness *generations, const Muster__History *history,
                               size_t row, size_t rank);

#endif
