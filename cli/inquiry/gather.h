/* Completes one host's description of a barrier that spans hosts with what the others know. */
#ifndef CLI_INQUIRY_GATHER_H
#define CLI_INQUIRY_GATHER_H

#include <jansson.h>

#include "cli/inquiry/incidents.h"
#include "cli/inquiry/phrase.h"

/* How it went for one barrier. */
struct remote_result {
    struct remote_result *next;
    const Muster__Barrier *barrier;
    uint64_t since_error_ns; /* The bound on when the wait at hand began. */
    struct string error;     /* Why the other hosts could not be asked, or empty. */
    bool is_silent[];        /* [rank]: its host's part is missing. */
};

/* Set the first four fields, and leave the rest zero. */
struct remote_fetcher {
    const char *socket;
    const char *no_daemon_reason;      /* Why no daemon is to be asked, or NULL. */
    const struct incidents *incidents; /* Where parts are looked for first, or NULL. */
    uint32_t history;                  /* As in a Status. */

    json_t *silent_hosts;
    struct remote_result *done;
};

/* Changes the barrier, which must be sound and is left so. NULL for one that is on one host. The
 * result lasts until remote_fetcher_clear(), and a second call only gives it again. */
const struct remote_result *remote_fetch(struct remote_fetcher *fetcher, Muster__Barrier *barrier,
                                         bool with_history);

/* Call it when the barriers are freed. It still knows which hosts were silent. */
void remote_fetcher_clear(struct remote_fetcher *fetcher);
void remote_fetcher_free(struct remote_fetcher *fetcher);

/* One sentence that names the hosts whose parts are missing. Empty if there is none, or for NULL.
 */
struct string remote_silent_text(const struct remote_result *remote);

/* Those hosts, each with its ranks. */
json_t *remote_silent_json(const struct remote_result *remote);

#endif
