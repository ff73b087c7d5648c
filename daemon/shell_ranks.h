/* Ranks that are scripts. Each `muster wait` is a process and a barrier of its own, so between two
 * of them nothing would be there for an abort to break. These remember the scripts instead. */
#ifndef DAEMON_SHELL_RANKS_H
#define DAEMON_SHELL_RANKS_H

#include "common/util/process.h"
#include "proto/muster.pb-c.h"

/* Call it for every open. If the opener's script was aborted since its last wait, this gives the
 * reason, once, which lasts until the next call. Else NULL. */
const char *script_ranks_record(uid_t uid, struct process opener, const Muster__Open *open,
                                uint64_t timeout_ms);

/* Has the next wait of each of the job's scripts fail. False if it has none that still runs. */
bool script_ranks_abort(uid_t uid, const Muster__Abort *abort);

/* That process is in a wait that the abort has broken, so its script needs no second telling. */
void script_ranks_clear_abort(struct process opener);

#endif
