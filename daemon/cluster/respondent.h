/* Answers other hosts' questions with this host's part of a barrier, open or ended. */
#ifndef DAEMON_CLUSTER_RESPONDENT_H
#define DAEMON_CLUSTER_RESPONDENT_H

#include "daemon/cluster/store.h"
#include "daemon/watch.h"

void respondent_start(struct store *store, struct watch *watch);

/* Takes any news from the store. False if it is no question. */
bool respondent_hear(const char *message);

/* A barrier has ended. Keeps the link up for as long as its part is kept. */
void respondent_linger(void);

#endif
