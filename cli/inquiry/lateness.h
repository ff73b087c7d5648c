/* Who is late at meetings, by how much, and who is late so often that it is no chance. Every
 * figure is the least that the clocks' errors allow. */
#ifndef CLI_INQUIRY_LATENESS_H
#define CLI_INQUIRY_LATENESS_H

#include "cli/inquiry/meetings.h"
#include "cli/inquiry/phrase.h"

#define LATENESS_NOBODY SIZE_MAX

struct row_lateness {
    uint64_t first_ns; /* The times of the first and the last arrival, or 0 if there is none. */
    uint64_t last_ns;
    uint64_t wait_ns; /* The largest lateness. */
    size_t last_rank; /* LATENESS_NOBODY if it is too close to call. */
    uint64_t cost_ns; /* How long all the others waited for that rank alone. */
};

struct rank_lateness {
    size_t count;
    uint64_t p50_ns, p99_ns;
    size_t last_count;
    uint64_t cost_ns;
    size_t slow_count; /* Not 0: a straggler, which that often was about slow_ns behind most. */
    uint64_t slow_ns;
};

struct lateness {
    struct timings timings;
    uint64_t *behind_ns;        /* [row][rank]: how long after the first it came. */
    struct row_lateness *row;   /* [row] */
    struct rank_lateness *rank; /* [rank] */
    uint64_t wait_p50_ns, wait_p99_ns;
};

/* Takes over the meetings. */
struct lateness lateness_of(struct timings timings);
void lateness_free(struct lateness *lateness);

/* One sentence that names the stragglers, or says that there is none. `what` is "generations" or
 * "marks". Returns whether there is one. */
bool lateness_summary(const struct lateness *lateness, const char *what, struct string *out);

/* One sentence on which generations the figures come from. */
struct string lateness_basis(const Muster__History *history);

/* Generations a second on one channel, from the first row until then. */
double lateness_rate(const struct lateness *generations, const Muster__History *history,
                     uint64_t until_ns);

#endif
