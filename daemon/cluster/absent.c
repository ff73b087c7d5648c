/* For a build without hiredis. */
#include <errno.h>

#include "daemon/cluster/cluster.h"
#include "daemon/core/log.h"

bool cluster_start(uv_loop_t *loop, const struct config_store *config, struct watch *watch)
{
    (void)loop, (void)watch;
    if (config->address[0])
        log_error("store.address: %s; build it with -Dcluster=enabled, or remove the key",
                  cluster_obstacle());
    return !config->address[0];
}

void cluster_resume(const char *socket, int state_folder)
{
    (void)socket, (void)state_folder;
}

const char *cluster_obstacle(void)
{
    return "musterd was built without hiredis";
}

int cluster_admit(struct barrier *barrier, struct process opener)
{
    (void)barrier, (void)opener;
    return -ENOTSUP;
}

void cluster_seat(struct barrier *barrier, seat_id seat, rank_id rank)
{
    (void)barrier, (void)seat, (void)rank;
}

bool cluster_refresh(const struct barrier *barrier)
{
    (void)barrier;
    return false;
}

Muster__Arrival *cluster_last_seen(const struct barrier *barrier, rank_id rank)
{
    (void)barrier, (void)rank;
    return NULL;
}

struct clock_offset cluster_clock(const struct barrier *barrier)
{
    (void)barrier;
    return (struct clock_offset){ 0 };
}

void cluster_unseat(struct barrier *barrier, seat_id seat)
{
    (void)barrier, (void)seat;
}

const struct departure *cluster_first_loss(const struct barrier *barrier)
{
    (void)barrier;
    return NULL;
}

bool cluster_probe(struct outcome *outcome)
{
    (void)outcome;
    return false;
}

const char *cluster_host_name(void)
{
    return "";
}

struct canvass *canvass_open(const Muster__Canvass *asked, uid_t asker, struct outcome *outcome)
{
    (void)asked, (void)asker;
    refuse(outcome, MUSTER_E_UNSUPPORTED, "%s", cluster_obstacle());
    return NULL;
}

Muster__Pieces *canvass_collect(struct canvass *canvass)
{
    (void)canvass;
    return NULL;
}

void canvass_close(struct canvass *canvass)
{
    (void)canvass;
}

bool cluster_has_proxies(void)
{
    return false;
}

void cluster_detach(struct barrier *barrier)
{
    (void)barrier;
}
