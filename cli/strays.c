#include "cli/strays.h"

#include <signal.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include "cli/process.h"
#include "common/util/clock.h"

#define AT_A_TIME 1024

void strays_adopt(struct strays *strays)
{
    strays->other_count = process_children(strays->others, sizeof strays->others / sizeof(pid_t));
    prctl(PR_SET_CHILD_SUBREAPER, 1);
}

/* Returns whether there were any. */
static bool signal_strays(const struct strays *strays, int number)
{
    pid_t children[AT_A_TIME];
    size_t count = process_children(children, AT_A_TIME);
    bool found = false;
    for (size_t i = 0; i < count; i++) {
        bool is_stray = true;
        for (size_t other = 0; other < strays->other_count; other++)
            is_stray &= children[i] != strays->others[other];
        found |= is_stray && kill(children[i], number) == 0;
    }
    while (waitpid(-1, NULL, WNOHANG) > 0)
        found = true; /* Its own children may have come to us since we looked. */
    return found;
}

/* Returns whether all have ended in time. */
static bool end_with(const struct strays *strays, int first, int again, uint64_t patience_ns)
{
    uint64_t deadline_ns = clock_monotonic_ns() + patience_ns;
    for (int number = first; signal_strays(strays, number); number = again) {
        if (clock_monotonic_ns() > deadline_ns)
            return false;
        clock_sleep(10 * NS_PER_MS);
    }
    return true;
}

void strays_finish(const struct strays *strays, bool may_kill)
{
    /* A moment's peace comes first, in which a `tee` on a rank's output can finish. */
    if (may_kill && !end_with(strays, 0, 0, 500 * NS_PER_MS) &&
        !end_with(strays, SIGTERM, 0, 2 * NS_PER_S))
        end_with(strays, SIGKILL, SIGKILL, 10 * NS_PER_S);
    prctl(PR_SET_CHILD_SUBREAPER, 0);
}
