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

/* Numbers that are not known are -1. */
struct launch {
    const struct launcher *launcher;   /* NULL: there is none. */
    const struct launcher *job_source; /* The launcher that names the job, or NULL. */
    int32_t rank, ranks;
    int32_t host_rank, host_ranks; /* Unknown only with a multi_host_hint. */
    int32_t node, nodes;
    int32_t job_source_ranks;
    const char *multi_host_hint; /* A variable which suggests that some ranks are on other hosts. */
    const char *conflict[2];     /* Variables that give this process different ranks, or NULL. */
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

/* These refuse what an open must not take from the launch, and name the variables. The size is
 * that in `variable`, or with NULL the launch's. */
muster_code launcher_check_rank(const struct launch *launch);
muster_code launcher_check_size(const struct launch *launch, const char *variable);
muster_code launcher_check_hosts(const struct launch *launch);

struct launch_job {
    char name[LIMIT_NAME + 1]; /* Empty: the launch has none. */
    struct family family;      /* Tells the launch from others, where the user names the job. */
    bool is_unique;            /* No later launch gets this name or family. */
    bool is_shared;            /* All hosts give this name, and no other job does. */
    bool lacks_daemon;         /* The daemon had to be asked for the name, and did not answer. */
    char error[256];           /* Why the name is not shared, or is missing. */
};

/* It may ask torchrun's store, or the daemon at `socket`, which may be NULL. given_ranks is the
 * size if the program gives its own rank, and else 0. */
void launcher_job(const struct launch *launch, int32_t given_ranks, const char *socket,
                  struct launch_job *out);

/* Whether MUSTER_JOB is as `muster run` set it, and so is no name of the user's. */
bool launcher_gave_job(const struct launch *launch);

/* The family of a rank whose job nothing names: its process, and that one's parent. */
struct family launcher_family_by_parent(void);

/* Reads a count from a variable, and leaves *out alone if that is unset or empty. */
muster_code launcher_number(const char *variable, int32_t *out);

/* Gives a random number that all who ask this store of torchrun's get, and no other store gives; or
 * 0, with the cause in *error. */
uint64_t torch_store_agree(const char *host, const char *port, const char **error);

#endif
