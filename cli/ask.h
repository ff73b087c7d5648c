/* One request to the daemon, with all its replies. */
#ifndef CLI_ASK_H
#define CLI_ASK_H

#include <limits.h>

#include "common/ipc/socket.h"

struct response {
    size_t count;
    Muster__Barrier **barriers; /* By job, name and age. */
    char state_dir[PATH_MAX];
    char *metrics;
    char error[SOCKET_ERROR_SIZE];
};

/* socket may be NULL, and job and name "" for all. After MUSTER_OK from a query the caller
 * frees the answer with response_free(). Any other code comes with one line in answer->error. */
muster_code request_status(const char *socket, const char *job, struct response *response);
muster_code request_barriers(const char *socket, Muster__Status *status, struct response *response);
muster_code request_abort(const char *socket, Muster__Abort *abort, struct response *response);
muster_code request_metrics(const char *socket, struct response *response);
muster_code request_probe(const char *socket, struct response *response);
void response_free(struct response *response);

int exit_status_of(muster_code failure);

/* Prints the answer's error, and returns the exit status for the code. */
int response_fail(const struct response *response, muster_code code);

#endif
