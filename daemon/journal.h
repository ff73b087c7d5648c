/* Entries for systemd's journal, in its native protocol. sd_journal_send() is no use here: it
 * blocks while journald is behind, which any user can bring about. */
#ifndef DAEMON_JOURNAL_H
#define DAEMON_JOURNAL_H

#include <stdbool.h>

#include "daemon/log.h"

enum journal_result {
    JOURNAL_SENT,
    JOURNAL_FULL,
    JOURNAL_ABSENT /* stderr leads elsewhere, or the journal cannot be reached. */
};

/* priority is syslog's. event may be NULL. All text is escaped here. */
enum journal_result journal_send(int priority, const struct log_event *event, const char *message);

#endif
