#include "cli/strays.h"

#include <signal.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include "cli/process.h"
#include "common/util/clock.h"

#define ORPHANS_AT_A_TIME 1024

void orphans_adopt(struct orphans *orphans)
{
    orphans->earlier_count =
        children_list(orphans->earlier_children, sizeof orphans->earlier_children / sizeof(pid_t));
    prctl(PR_SET_CHILD_SUBREAPER, 1);
}

/* Returns whether there were any. */
static bool orphans_signal(const struct orphans *orphans, int number)
{
    pid_t children[ORPHANS_AT_A_TIME];
    size_t count = children_list(children, ORPHANS_AT_A_TIME);
    bool found = false;
    for (size_t i = 0; i < count; i++) {
        bool is_orphan = true;
        for (size_t other = 0; other < orphans->earlier_count; other++)
            is_orphan &= children[i] != orphans->earlier_children[other];
        found |= is_orphan && kill(children[i], number) == 0;
    }
    while (waitpid(-1, NULL, WNOHANG) > 0)
        found = true; /* Its own children may have come to us since we looked. */
    return found;
}

/* Returns whether all have ended in time. */
static bool orphans_end(const struct orphans *orphans, int first, int again, uint64_t timeout_ns)
{
    uint64_t deadline_ns = clock_monotonic_ns() + timeout_ns;
    for (int number = first; orphans_signal(orphans, number); number = again) {
        if (clock_monotonic_ns() > deadline_ns)
            return false;
        clock_sleep(10 * NS_PER_MS);
    }
    return true;
}

void orphans_finish(const struct orphans *orphans, bool may_kill)
{
    /* A moment's peace comes first, in which a `tee` on a rank's output can finish. */
    if (may_kill && !orphans_end(orphans, 0, 0, 500 * NS_PER_MS) &&
        !orphans_end(orphans, SIGTERM, 0, 2 * NS_PER_S))
        orphans_end(orphans, SIGKILL, SIGKILL, 10 * NS_PER_S);
    prctl(PR_SET_CHILD_SUBREAPER, 0);
}
