/* What the Python package and the command, which come with this very version of the library, use
 * beyond <muster.h>. */
#ifndef CLIENT_BINDING_H
#define CLIENT_BINDING_H

#include <stdbool.h>

#include "client/error.h"
#include "proto/limit.h"

/* Writes the value that `muster run` gives to $MUSTER_INHERITED: fingerprints of its job's name,
 * and of the launchers' variables that it inherited. A variable that a rank does not find there was
 * set by a launcher inside `muster run`. Returns text. */
#define BINDING_INHERITED "MUSTER_INHERITED"
#define BINDING_INHERITED_SIZE 512
char *binding_list_inherited(const char *job, char text[BINDING_INHERITED_SIZE])
    PRIVATE_EXPORT(binding_list_inherited);

/* Whether a launcher describes a torch.distributed job of `ranks` ranks, or a larger job around it,
 * so that torch need not be asked. At the same size, a launcher whose job is named only by
 * MASTER_PORT does not count. */
bool binding_launcher_covers(int32_t ranks) PRIVATE_EXPORT(binding_launcher_covers);

/* The job that an open would get from the launcher, or "". Returns whether all hosts get that
 * name, and no other job does. */
bool binding_launcher_job(char job[LIMIT_NAME + 1]) PRIVATE_EXPORT(binding_launcher_job);

/* The rank and the sizes that the launcher gives. Each is -1 if it is not known. */
struct binding_place {
    int32_t rank, ranks, host_ranks;
};
struct binding_place binding_launcher_place(void) PRIVATE_EXPORT(binding_launcher_place);

/* Makes all later errors of this process use these spellings. C's stays for one that is NULL. The
 * array and its texts must never change or be freed. */
void binding_set_terms(const char *const terms[TERMS]) PRIVATE_EXPORT(binding_set_terms);

/* Records the exit status in this process's seats. For a runtime that is about to call _exit(),
 * which runs no exit handlers, and so would look like a kill. */
void binding_note_exit(int status) PRIVATE_EXPORT(binding_note_exit);

/* muster_open() for `muster wait`. The real rank is the script that runs the command, and is
 * `depth` parents above this process. */
muster_code binding_open_for_script(const muster_options *options, uint32_t depth,
                                    muster_barrier **barrier)
    PRIVATE_EXPORT(binding_open_for_script);

/* Gives this handle's next waits a timeout that the member's other channels do not share. 0 returns
 * to the member's timeout. */
void binding_set_timeout(muster_barrier *b, uint64_t timeout_ms)
    PRIVATE_EXPORT(binding_set_timeout);

/* Records why this rank is about to close or exit, for the verdict and the incident. Does not break
 * the barrier. */
void binding_give_reason(muster_barrier *b, const char *reason) PRIVATE_EXPORT(binding_give_reason);

/* What muster_collectives_watch() calls the job if neither the user nor a launcher names it. */
void binding_name_watched_job(const char *job) PRIVATE_EXPORT(binding_name_watched_job);

/* The job in which this process is watched, or "". The text is never freed. */
const char *binding_watched_job(void) PRIVATE_EXPORT(binding_watched_job);

/* `muster exec` sets this variable to "ID PID NAMESPACE": its Monitor's id in hex, its pid, and the
 * inode number of its pid namespace. */
#define BINDING_EXEC "MUSTER_EXEC"

#endif
