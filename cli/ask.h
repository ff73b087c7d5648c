/* One request to the daemon, with all its replies. */
#ifndef CLI_ASK_H
#define CLI_ASK_H

#include <limits.h>

#include "common/ipc/socket.h"

struct answer {
    size_t count;
    Muster__Barrier **barriers; /* By job, name and age. */
    char state_dir[PATH_MAX];
    char *metrics;
    char error[SOCKET_ERROR_SIZE];
};

/* socket may be NULL, and job and name "" for all. After MUSTER_OK from a query the caller
 * frees the answer with answer_free(). Any other code comes with one line in answer->error. */
muster_code ask_status(const char *socket, const char *job, struct answer *answer);
muster_code ask_barriers(const char *socket, Muster__Status *status, struct answer *answer);
muster_code ask_abort(const char *socket, Muster__Abort *abort, struct answer *answer);
muster_code ask_metrics(const char *socket, struct answer *answer);
muster_code ask_probe(const char *socket, struct answer *answer);
void answer_free(struct answer *answer);

int exit_status_of(muster_code failure);

/* Prints the answer's error, and returns the exit status for the code. */
int answer_fail(const struct answer *answer, muster_code code);

#endif
