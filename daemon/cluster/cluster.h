/* Barriers that span hosts. internal.h explains how they work. */
#ifndef DAEMON_CLUSTER_CLUSTER_H
#define DAEMON_CLUSTER_CLUSTER_H

#include "daemon/core/core.h"

/* Sets the core's hooks if the config names a store. Nothing connects until a barrier or a client
 * needs the store. False, with the cause logged: the settings cannot work. */
bool cluster_init(struct core *core);

#endif
