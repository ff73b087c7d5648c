/* Has the daemon ask the other hosts for their parts, and waits a bounded time for them. */
#ifndef CLI_INQUIRY_CANVASS_H
#define CLI_INQUIRY_CANVASS_H

#include <jansson.h>

#include "cli/inquiry/parts.h"
#include "cli/inquiry/phrase.h"

/* Adds those that come. `silent` has as keys the hosts that did not answer last time, which are
 * hardly waited for, and is brought up to date. Gives what kept the daemon from asking, if any. */
struct string parts_query(const char *socket, Muster__Canvass *asked, struct parts *parts,
                          json_t *silent);

#endif
