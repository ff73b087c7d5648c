#include "cli/view.h"

#include <pwd.h>

const char *barrier_state_name(const Muster__Barrier *barrier)
{
    static const char *const names[] = {
        [MUSTER__BARRIER__STATE__IDLE] = "idle",
        [MUSTER__BARRIER__STATE__WAITING] = "waiting",
        [MUSTER__BARRIER__STATE__LATE] = "late",
        [MUSTER__BARRIER__STATE__BROKEN] = "broken",
    };
    size_t state = (size_t)barrier->state;
    return state < sizeof names / sizeof *names ? names[state] : "unknown";
}

const char *rank_state_name(const Muster__Seat *seat)
{
    static const char *const names[] = {
        [MUSTER__SEAT__STATE__NEVER_JOINED] = "never_joined",
        [MUSTER__SEAT__STATE__RUNNING] = "running",
        [MUSTER__SEAT__STATE__STOPPED] = "stopped",
        [MUSTER__SEAT__STATE__LEFT] = "left",
        [MUSTER__SEAT__STATE__DEAD] = "dead",
    };
    size_t state = (size_t)seat->state;
    return state < sizeof names / sizeof *names ? names[state] : "unknown";
}

const char *user_name(uint32_t uid)
{
    /* A look-up may cross the network, and most barriers have the same owner. */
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

const Muster__Arrival *barrier_arrival(const Muster__Barrier *barrier, size_t rank)
{
    const Muster__Generation *current = barrier->current;
    return rank < current->n_arrivals && current->arrivals[rank]->stamp ? current->arrivals[rank]
                                                                        : NULL;
}
