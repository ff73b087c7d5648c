/* What went wrong with a barrier that has no verdict. Most jobs on a cluster are killed by their
 * launcher or their scheduler, before any rank has had the time to break the barrier. */
#ifndef DAEMON_POSTMORTEM_H
#define DAEMON_POSTMORTEM_H

#include "common/shm/shm.h"
#include "daemon/barrier.h"

struct postmortem {
    muster_code code;
    uint32_t channel;
    uint64_t generation;
    struct rank_set missing;
    bool has_first;
    struct departure first; /* To go. */
    char text[VERDICT_TEXT_SIZE];
};

/* Call it as a seat's connection ends. The order of those tells who went first. */
void postmortem_record_hang_up(struct barrier *barrier, seat_id seat, int socket);

/* Asks Linux how the processes ended. True while that may still change what is found. */
bool postmortem_collect(struct barrier *barrier);

/* The rank whose going may explain the others'. False if none ended badly, or all went together. */
bool postmortem_first_to_go(const struct barrier *barrier, struct departure *out);

/* False if nothing is wrong. A wait that still goes on counts once it is `stuck_after_ns` old. */
bool postmortem_make(const struct barrier *barrier, uint64_t stuck_after_ns,
                     struct postmortem *out);

#endif
