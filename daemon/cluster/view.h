/* What this host tells the others about its ranks. */
#ifndef DAEMON_CLUSTER_STATE_H
#define DAEMON_CLUSTER_STATE_H

#include "daemon/cluster/envoy.h"

#define RANKS_TEXT_SIZE (6 * LIMIT_SEATS + 1)

struct own_state {
    uint8_t *packed; /* The caller frees it. */
    size_t length;
    uint64_t version; /* Changes with all that every host must learn, and not with each arrival. */
    size_t opened;
    bool is_finished;
    char arrivals[RANKS_TEXT_SIZE]; /* The ranks that are past the last result. */
};

/* False: out of memory. */
bool own_state_pack(const struct proxy *proxy, uint64_t beat, struct own_state *out);

/* Notes whether a rank lives, and gives a number that changes when one comes or goes, or with the
 * verdict. */
uint64_t proxy_digest(struct proxy *proxy);

/* 0 if a rank is alive. */
uint64_t proxy_deserted_for_ms(struct proxy *proxy);

uint64_t proxy_opener_age_ms(const struct proxy *proxy);

/* The ranks that have opened so far, as in "0 2 ". Returns text. */
char *proxy_ranks_text(const struct proxy *proxy, char text[RANKS_TEXT_SIZE]);

#endif
