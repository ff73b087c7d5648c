/* Host calls on a GPU handle. An agent arrives and leaves at once, the host thread does the
 * waiting, and a second agent then passes. So such a wait sleeps, can be cancelled, and holds no
 * part of the card. The first four are the functions of struct backend. */
#ifndef GPU_HOSTED_H
#define GPU_HOSTED_H

#include "gpu/rank.h"

muster_code hosted_arrive(muster_barrier *b, const struct arrival_request *arrival);
muster_code hosted_pass(muster_barrier *b);
muster_code hosted_merge(muster_barrier *b, muster_stamp *stamp);
muster_code hosted_costs(const struct member *m, struct muster_wire_costs costs[MUSTER_WIRE_KINDS]);

/* Waits until the handle's enqueued steps are served, and gives MUSTER_OK or the verdict. If they
 * stop moving for longer than the timeout, it breaks the barrier. */
muster_code hosted_drain(muster_barrier *b);
void hosted_drain_for_close(muster_barrier *b);

/* Gives the verdict, for a stream's wait at a broken barrier. After an abort it first fails for
 * this rank, which fixes the generation and the missing ranks, so that all ranks get the same line.
 */
muster_code hosted_refuse(muster_barrier *b, void *stream);

#endif
