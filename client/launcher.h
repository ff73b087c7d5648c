/* What the program that started this process says about it in the environment. */
#ifndef CLIENT_LAUNCHER_H
#define CLIENT_LAUNCHER_H

#include <muster.h>
#include <stdbool.h>

#include "proto/limit.h"

struct launch {
    const char *launcher; /* NULL: there is none. Numbers that it does not give are -1. */
    int32_t rank;
    int32_t ranks;
    int32_t host_rank;
    int32_t host_ranks;
    char job[LIMIT_NAME + 1];
    bool job_is_local; /* Other hosts have another name for the job. */
};

/* Reads the innermost launcher's variables. MUSTER_E_INVALID if one makes no sense. */
muster_code launcher_read(struct launch *out);

/* Reads a count from a variable, and leaves *out alone if that is unset or empty. */
muster_code launcher_number(const char *variable, int32_t *out);

#endif
