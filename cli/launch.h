/* Starts the ranks of one job and sees them to their end. Only for the guard (see guard.h). */
#ifndef CLI_LAUNCH_H
#define CLI_LAUNCH_H

#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>

#include "common/util/clock.h"

#define LAUNCH_GRACE_S 10
#define LAUNCH_JOB_SIZE 64

struct launch {
    const char *const *argv;
    const char *const *env; /* Changes to each rank's variables, as in process.h. Or NULL. */
    const char *job;
    int ranks;
    int out_fd;
    int error_fd;
    uint64_t grace_ns; /* How long ranks may go on after one has failed. UINT64_MAX: forever. */
    bool is_under_mps; /* No rank gets a signal, whatever happens: a kill can hang the card. */
    bool is_quiet;     /* Failed ranks are not reported. */
    /* Called often while ranks run, unless NULL. A rank that has ended has pid 0. */
    void (*watch)(void *context, const pid_t *pids);
    void *context;
};

/* A launch with the usual settings, and this process's stdout and stderr. */
struct launch launch_of(const char *const *argv, const char *job, int ranks);

/* Makes a job name that starts with `stem` and that no other job has. Returns job. */
char *launch_name_job(const char *stem, char job[LAUNCH_JOB_SIZE]);

/* Returns once every rank, and all that the ranks started, has ended: 0, or the failure's status.
 */
int launch_run(const struct launch *launch);

#endif
