/* Follows a barrier's generations: who waits since when, who is late, and whose clock is off. */
#ifndef DAEMON_PROGRESS_H
#define DAEMON_PROGRESS_H

#include "daemon/barrier.h"

/* Reads every channel once, and brings the history up to date. Logs each wait that has passed
 * warn_after, once. */
void progress_look(struct barrier *barrier, uint64_t warn_after_ms);

/* As snapshot_take(), but GPU ranks that wait for the others to open count as waiting at the
 * first generation. Returns whether anyone waits. */
bool progress_snapshot(const struct barrier *barrier, uint32_t channel, struct snapshot *out);

#endif
