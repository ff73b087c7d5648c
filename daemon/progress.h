/* Follows a barrier's generations: who waits since when, who is late, and whose clock is off. */
#ifndef DAEMON_PROGRESS_H
#define DAEMON_PROGRESS_H

#include "daemon/barrier.h"

/* Reads every channel once, and brings the history up to date. Logs each wait that has passed
 * warn_after, once. */
void progress_sample(struct barrier *barrier, uint64_t warn_after_ms);

#endif
