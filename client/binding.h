/* What the Python package and the command, which come with this very version of the library, use
 * beyond <muster.h>. */
#ifndef CLIENT_BINDING_H
#define CLIENT_BINDING_H

#include <stdbool.h>

#include "client/error.h"
#include "proto/limit.h"

/* `muster run` notes in this variable the launchers' variables that it inherited, and its
 * job. Those that differ later are of a launcher inside it. Returns text. */
#define BINDING_INHERITED "MUSTER_INHERITED"
#define BINDING_INHERITED_SIZE 512
char *binding_list_inherited(const char *job, char text[BINDING_INHERITED_SIZE])
    PRIVATE_EXPORT(binding_list_inherited);

/* Whether the environment describes a torch.distributed job of this size, or a larger one around
 * it, as well as torch itself could. */
bool binding_launcher_covers(int32_t ranks) PRIVATE_EXPORT(binding_launcher_covers);

/* The job that an open would get from the launcher, or "". */
void binding_launcher_job(char job[LIMIT_NAME + 1]) PRIVATE_EXPORT(binding_launcher_job);

/* What the launcher says, with -1 for what it does not. */
struct binding_place {
    int32_t rank, ranks, host_ranks;
};
struct binding_place binding_launcher_place(void) PRIVATE_EXPORT(binding_launcher_place);

/* For a runtime that is about to end the process by _exit(), which leaves no trace of its own. */
void binding_note_exit(int status) PRIVATE_EXPORT(binding_note_exit);

/* muster_open() for `muster wait`, whose rank is really a script, `depth` parents up. */
muster_code binding_open_for_script(const muster_options *options, uint32_t depth,
                                    muster_barrier **barrier)
    PRIVATE_EXPORT(binding_open_for_script);

/* Gives this handle's next waits a timeout that its other channels do not share. 0 ends that. */
void binding_set_timeout(muster_barrier *b, uint64_t timeout_ms)
    PRIVATE_EXPORT(binding_set_timeout);

/* Notes why this rank is about to go, for the verdict and the incident. Breaks nothing. */
void binding_give_reason(muster_barrier *b, const char *reason) PRIVATE_EXPORT(binding_give_reason);

#endif
