/* What outlives a barrier: an incident file if it broke or ended badly, and for a while its last
 * description. */
#ifndef DAEMON_INCIDENTS_H
#define DAEMON_INCIDENTS_H

#include "daemon/barrier.h"
#include "daemon/ended.h"
#include "daemon/incident_writer.h"

struct incidents {
    struct ended ended;
    struct incident_writer writer;
};

void incidents_init(struct incidents *incidents, uv_loop_t *loop, const struct config *config);

/* Call it at each review of a broken barrier. It writes the incident at once, and again when a rank
 * has run into an abort. `first` starts the registry's list. */
void incident_record_verdict(struct incidents *incidents, struct barrier *barrier, bool is_settled,
                             const struct barrier *first);

/* Call it at each review. It writes an incident for a barrier without a verdict once that has ended
 * badly, or has been stuck for so long that it may be killed together with the daemon; and takes
 * that back if all turns out well. */
void incident_record_postmortem(struct incidents *incidents, struct barrier *barrier,
                                bool daemon_stops, const struct barrier *first);

/* Call it just before a barrier is freed. */
void ended_record(struct incidents *incidents, struct barrier *barrier);

#endif
