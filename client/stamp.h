/* A rank's clock, for events other than arrivals. */
#ifndef CLIENT_STAMP_H
#define CLIENT_STAMP_H

#include "client/member.h"

/* Makes a stamp that is later than `seen` and than all of this rank's so far. Any thread. */
muster_stamp stamp_next(muster_barrier *b, uint64_t now_ns, muster_stamp seen);

#endif
