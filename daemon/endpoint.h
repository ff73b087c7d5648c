/* The daemon's place in the file system: the socket, and beside it the folder for notes, whose lock
 * keeps a second daemon out. Failures are logged. */
#ifndef DAEMON_ENDPOINT_H
#define DAEMON_ENDPOINT_H

#include <stdbool.h>

#include "proto/call.h"

#define ENDPOINT_NOTES_SUFFIX ".notes"

struct endpoint {
    char path[CALL_PATH_SIZE];
    char notes_path[CALL_PATH_SIZE + sizeof ENDPOINT_NOTES_SUFFIX];
    int notes_folder;
    int socket;
    bool is_passed; /* The socket is the service manager's, and outlives the daemon. */
};

/* Makes the folders and takes the lock. passed_socket already listens at path, or is -1. On success
 * the caller ends with endpoint_release(). */
bool endpoint_claim(struct endpoint *endpoint, const char *path, int passed_socket);

/* Replaces a stale socket. From here on, clients can connect. */
bool endpoint_listen(struct endpoint *endpoint);

/* Removes its own socket, and the folder unless it holds notes for the next daemon. */
void endpoint_release(struct endpoint *endpoint);

#endif
