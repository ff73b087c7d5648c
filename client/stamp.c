/* A rank's hybrid logical clock, for events other than arrivals. */
#include "client/client.h"

#include <stdio.h>

#include "common/util/text.h"

int muster_stamp_compare(muster_stamp a, muster_stamp b)
{
    return (a > b) - (a < b);
}

char *muster_stamp_text(muster_stamp stamp, char text[MUSTER_STAMP_TEXT_SIZE])
{
    struct timespec time = clock_timespec(stamp & ~MUSTER_WIRE_COUNTER_MASK);
    struct tm utc;
    if (!text)
        return NULL;
    size_t used =
        strftime(text, MUSTER_STAMP_TEXT_SIZE, "%Y-%m-%dT%H:%M:%S", gmtime_r(&time.tv_sec, &utc));
    snprintf(text + used, MUSTER_STAMP_TEXT_SIZE - used, ".%09ldZ+%u", time.tv_nsec,
             (unsigned)(stamp & MUSTER_WIRE_COUNTER_MASK));
    return text;
}

muster_stamp stamp_next(muster_barrier *b, uint64_t now_ns, muster_stamp seen)
{
    /* Relaxed: `last` and `floor` publish no other data. The caller orders any events whose stamps
     * must be in order. */
    muster_stamp last = __atomic_load_n(&b->last, __ATOMIC_RELAXED);
    muster_stamp floor = __atomic_load_n(&b->member->floor, __ATOMIC_RELAXED);
    muster_stamp stamp;
    last = seen > last ? seen : last;
    do {
        stamp = muster_wire_stamp(now_ns, floor > last ? floor : last);
    } while (!__atomic_compare_exchange_n(&b->member->floor, &floor, stamp, true, __ATOMIC_RELAXED,
                                          __ATOMIC_RELAXED));
    return stamp;
}

muster_code muster_stamp_merge(muster_barrier *barrier, muster_stamp outside, muster_stamp *merged)
{
    muster_code code = handle_check(barrier);
    if (code != MUSTER_OK)
        return code;
    uint64_t now_ns = clock_wall_ns();
    if (outside > now_ns + MUSTER_WIRE_FURTHEST_AHEAD_NS) {
        char ahead[TEXT_DURATION_SIZE];
        return error_set(
            MUSTER_E_INVALID,
            "the stamp is %s ahead of this host's clock; check that it is a stamp, and "
            "that both clocks are set",
            text_duration(outside - now_ns, ahead));
    }
    muster_stamp stamp = stamp_next(barrier, now_ns, outside);
    if (barrier->member->backend) {
        code = barrier->member->backend->merge(barrier, &stamp);
        stamp_next(barrier, now_ns, stamp - 1);
    }
    if (code == MUSTER_OK && merged)
        *merged = stamp;
    return code;
}
