/* Counts generations, and how far apart their arrivals were, for the metrics. */
#ifndef DAEMON_SPREAD_H
#define DAEMON_SPREAD_H

#include "daemon/history.h"

/* history_look(), with what it finds added to the tally. */
void history_sample_and_count(struct history *history, const struct segment *segment);

#endif
