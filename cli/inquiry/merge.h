/* Puts the hosts' parts into a barrier's description, so that it reads like that of a barrier on
 * one host. All times are then by the describing host's clock. What is moved is gone from the
 * parts, and is freed with the barrier. */
#ifndef CLI_INQUIRY_MERGE_H
#define CLI_INQUIRY_MERGE_H

#include "cli/inquiry/parts.h"

/* The seats, the generation at hand and the last long wait. Gives the bound on the error in when
 * that wait began. */
uint64_t parts_merge_state(Muster__Barrier *barrier, struct parts *parts);

/* At most as much as was asked for. A rank without a part has no times. */
void parts_merge_history(Muster__Barrier *barrier, struct parts *parts,
                         const Muster__Canvass *asked);

#endif
