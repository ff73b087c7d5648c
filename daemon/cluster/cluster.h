/* Barriers that span hosts. */
#ifndef DAEMON_CLUSTER_CLUSTER_H
#define DAEMON_CLUSTER_CLUSTER_H

#include <sys/types.h>
#include <uv.h>

#include "common/ipc/socket.h"
#include "config/config.h"
#include "daemon/core/accounts.h"
#include "daemon/core/core.h"
#include "proto/muster.pb-c.h"

/* Barriers that span hosts. Each gets an envoy, which sits in the segment's last seat, stands for
 * the other hosts, and meets their envoys in the store. */

#define CLUSTER_BARRIERS_PER_USER 256 /* Each has a thread. */

struct watch;

/* Connects only once a barrier needs it. False, with the cause logged: the settings cannot work.
 * Other hosts' questions are answered through `watch`, which may be NULL if the loop never runs. */
bool cluster_start(uv_loop_t *loop, const struct config_store *config, struct watch *watch);

/* Call it once the socket is this daemon's. It takes up what the daemon before left untold. */
void cluster_resume(const char *socket, int state_folder);

/* Why no barrier can span hosts here, or NULL. */
const char *cluster_obstacle(void);

/* Gives a new barrier its envoy, before any rank has the segment. Returns 0 or -errno.
 * -EDQUOT: its user has too many. */
int cluster_admit(struct barrier *barrier, struct process opener);

void cluster_seat(struct barrier *barrier, seat_id seat, rank_id rank);
void cluster_unseat(struct barrier *barrier, seat_id seat);

/* Fetches where all far ranks stand, unless that was just done. True: wait for it, and ask again.
 */
bool cluster_refresh(const struct barrier *barrier);

/* Where a far rank was last seen, or NULL. It lasts until the loop runs again. */
Muster__Arrival *cluster_last_seen(const struct barrier *barrier, rank_id rank);

/* What the last heartbeat found. All 0 for a barrier without an envoy. */
struct clock_offset cluster_clock(const struct barrier *barrier);

/* The first rank of another host that was heard not to have ended well, or NULL. */
const struct departure *cluster_first_loss(const struct barrier *barrier);

/* Sets the outcome to the reply to a Probe, and returns false. */
bool cluster_probe(struct outcome *outcome);

const char *cluster_host_name(void);

/* Those of dismissed barriers count too, since other hosts still need them. */
bool cluster_has_proxies(void);

/* The barrier is about to be freed. Its envoy stays until the other hosts have what they need. */
void cluster_detach(struct barrier *barrier);

/* Asks the other hosts for their parts of a barrier, for one client. Nothing here waits: the client
 * comes back for what has arrived, and decides when to stop. */

struct canvass;
struct store;

/* Without it, every canvass is refused. */
void canvass_use(struct store *store);

/* For a client that may see that user's barriers. NULL, with the outcome set: refused. */
struct canvass *canvass_open(const Muster__Canvass *asked, uid_t asker, struct outcome *outcome);

/* What has arrived since the last call. It lasts until the loop goes on. */
Muster__Pieces *canvass_collect(struct canvass *canvass);

/* Takes NULL too. */
void canvass_close(struct canvass *canvass);

#endif
