/* Describes a history in the protocol's terms. */
#ifndef DAEMON_HISTORY_REPORT_H
#define DAEMON_HISTORY_REPORT_H

#include "daemon/history.h"
#include "proto/muster.pb-c.h"

/* With at most that many generations, and marks of each rank. The caller frees it with free(),
 * before the next look. NULL: out of memory. */
Muster__History *history_report(const struct history *history, size_t most);

#endif
