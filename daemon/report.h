/* Describes a barrier in the protocol's terms. Users' text is passed on as it is, unescaped. */
#ifndef DAEMON_REPORT_H
#define DAEMON_REPORT_H

#include "daemon/postmortem.h"

struct report;

/* For a barrier that is not away and has just been looked at. NULL: out of memory. The caller
 * frees the report with report_free(), before the next look. `history` is as in a Status. */
struct report *report_new(const struct barrier *barrier, size_t history);
Muster__Barrier *report_message(struct report *report);
/* As report_new(), with this for the barrier's ending unless it is NULL. */
struct report *report_new_with(const struct barrier *barrier, size_t history,
                               const struct postmortem *postmortem);
void report_free(struct report *report);

/* Fills in a seat's newest arrival or mark, whose text is in *site. Gives out, or NULL for none. */
Muster__Arrival *report_last_seen(const struct segment *segment, uint32_t channel, seat_id seat,
                                  struct segment_site *site, Muster__Arrival *out);

#endif
