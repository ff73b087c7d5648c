/* Who is who: what the programs that started this process say about it in the environment.
 *
 * Launchers nest, wrappers copy some variables and not others, and stale ones are inherited. So all
 * launchers' variables are read. The innermost gives rank and size, and outer ones fill in the
 * rest. A pass with the wrong partner is an early pass, so what cannot be known is refused. */
#ifndef CLIENT_LAUNCHER_H
#define CLIENT_LAUNCHER_H

#include <stdbool.h>
#include <stdint.h>

#include "client/error.h"
#include "common/ipc/socket.h"
#include "proto/limit.h"

struct launcher;

/* What the launchers say about this process. Numbers that are not known are -1. */
struct launch {
    const struct launcher *launcher;   /* The launcher that gives rank and size, or NULL. */
    const struct launcher *job_source; /* The launcher that names the job, or NULL. */
    int32_t rank, ranks;
    /* This rank's place on its host, and how many ranks are there. Under a launcher, host_ranks is
     * unknown only if multi_host_hint is set. */
    int32_t host_rank, host_ranks;
    int32_t node, nodes;
    int32_t job_source_ranks;
    const char *multi_host_hint; /* A variable which suggests that some ranks are on other hosts. */
    const char *conflict[2];     /* Variables that give this process different ranks, or NULL. */
    uint64_t daemon_timeout_ms;  /* Not 0: how long launcher_job() may wait for the daemon. */
};

static inline bool launch_spans_hosts(const struct launch *launch)
{
    return launch->host_ranks >= 0 && launch->host_ranks < launch->ranks;
}

static inline bool launch_is_on_one_host(const struct launch *launch)
{
    return launch->launcher && launch->host_ranks >= launch->ranks;
}

/* MUSTER_E_INVALID if a variable makes no sense. */
muster_code launcher_read(struct launch *out);

/* Each of these refuses a launch whose rank, size or spread over hosts is in doubt, with an error
 * that names the variables. launcher_check_size() checks the size in `variable`, or with NULL the
 * launch's own. */
muster_code launcher_check_rank(const struct launch *launch);
muster_code launcher_check_size(const struct launch *launch, const char *variable);
muster_code launcher_check_hosts(const struct launch *launch);

struct launch_job {
    char name[LIMIT_NAME + 1]; /* Empty: the launch gives its job no name. */
    struct family family;      /* Keeps launches apart when the user names the job. */
    bool is_unique;            /* No later launch gets this name or family. */
    bool is_shared;            /* All hosts give this name, and no other job does. */
    bool lacks_daemon;         /* The daemon had to be asked for the name, and did not answer. */
    char error[256];           /* Why the name is not shared, or is missing. */
};

/* Names the launch's job. This may ask torchrun's store, or the daemon at `socket`, which may be
 * NULL. given_ranks is the barrier's size if the program gives its own rank, and otherwise 0. */
void launcher_job(const struct launch *launch, int32_t given_ranks, const char *socket,
                  struct launch_job *out);

/* Whether MUSTER_JOB is still as `muster run` set it, and so was not chosen by the rank's
 * program. */
bool launcher_gave_job(const struct launch *launch);

/* The family of a rank whose job has no name: one number for its process, and one for the
 * parent. */
struct family launcher_family_by_parent(void);

/* Writes Open.slurm_job, which is empty outside Slurm. */
void launcher_slurm_job(char text[SLURM_JOB_SIZE]);

/* Reads a count from a variable, and leaves *out alone if that is unset or empty. */
muster_code launcher_number(const char *variable, int32_t *out);

/* Gives a random number that is the same for all who ask torchrun's store at host:port, and differs
 * between stores. On failure it gives 0, with the cause in *error. */
uint64_t torch_store_agree(const char *host, const char *port, const char **error);

#endif
