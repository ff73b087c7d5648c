/* The daemon's account of barriers, as tables and as JSON. */
#ifndef CLI_VIEW_H
#define CLI_VIEW_H

#include <jansson.h>
#include <stdbool.h>

#include "cli/ask.h"

/* One row for each barrier, then a line for each verdict, skewed clock and set of channels. */
void view_barriers(const struct answer *answer);

void view_seats(const Muster__Barrier *barrier);
void view_channels(const Muster__Barrier *barrier);

/* The caller owns the document. */
json_t *view_json(const struct answer *answer);

/* The words that both forms use. The user's name lasts until the next call. */
const char *view_state_name(const Muster__Barrier *barrier);
const char *view_seat_state_name(const Muster__Seat *seat);
const char *view_user_name(uint32_t uid);

/* The rank's arrival at the current generation, or NULL. */
const Muster__Arrival *view_arrival(const Muster__Barrier *barrier, size_t rank);

#endif
