/* What this host tells the others about its ranks. */
#ifndef DAEMON_CLUSTER_VIEW_H
#define DAEMON_CLUSTER_VIEW_H

#include "daemon/cluster/envoy.h"

#define VIEW_RANKS_TEXT_SIZE (6 * LIMIT_SEATS + 1)

struct view {
    uint8_t *packed; /* The caller frees it. */
    size_t length;
    uint64_t kind; /* Changes with all that every host must learn, and not with each arrival. */
    size_t opened;
    bool is_spent;
    char arrivals[VIEW_RANKS_TEXT_SIZE]; /* The ranks that are past the last result. */
};

/* False: out of memory. */
bool view_pack(const struct envoy *envoy, uint64_t beat, struct view *out);

/* Notes whether a rank lives, and gives a number that changes when one comes or goes, or with the
 * verdict. */
uint64_t view_news(struct envoy *envoy);

/* 0 if a rank is alive. */
uint64_t view_deserted_for_ms(struct envoy *envoy);

uint64_t view_opener_age_ms(const struct envoy *envoy);

/* The ranks that have opened so far, as in "0 2 ". Returns text. */
char *view_ranks_text(const struct envoy *envoy, char text[VIEW_RANKS_TEXT_SIZE]);

#endif
