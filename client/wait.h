/* A whole wait, for the calls that are built on one. */
#ifndef CLIENT_WAIT_H
#define CLIENT_WAIT_H

#include "client/barrier.h"

/* Arrives and awaits, on a handle that the caller has entered. result may be NULL. */
muster_code wait_whole(muster_barrier *b, const struct arrival *arrival, muster_result *result);

#endif
