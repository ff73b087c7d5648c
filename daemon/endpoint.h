/* The daemon's place in the file system: the socket, and beside it the folder for notes, whose lock
 * keeps a second daemon out. Failures are logged. */
#ifndef DAEMON_ENDPOINT_H
#define DAEMON_ENDPOINT_H

#include <stdbool.h>
#include <sys/stat.h>

#include "common/ipc/socket.h"

#define STATE_FOLDER_SUFFIX ".notes"

struct endpoint {
    char path[SOCKET_PATH_SIZE];
    char state_path[SOCKET_PATH_SIZE + sizeof STATE_FOLDER_SUFFIX];
    int state_folder; /* It keeps its number when the folder is made anew. */
    int socket;
    struct stat socket_file;
    bool is_passed; /* The socket is the service manager's, and outlives the daemon. */
};

enum endpoint_claim {
    ENDPOINT_CLAIMED,
    ENDPOINT_TAKEN, /* By another daemon. This is not logged. */
    ENDPOINT_FAILED
};

/* Makes the folders and takes the lock. passed_socket already listens at path, or is -1. On success
 * the caller ends with endpoint_release(). */
enum endpoint_claim endpoint_claim(struct endpoint *endpoint, const char *path, int passed_socket);

/* Replaces a stale socket. From here on, clients can connect. */
bool endpoint_listen(struct endpoint *endpoint);

/* Whether the files at the paths are still this daemon's. Cleaners and logouts delete them. */
bool endpoint_has_socket(const struct endpoint *endpoint);
bool endpoint_has_folder(const struct endpoint *endpoint);

/* Takes the place again without waiting. endpoint_listen() then makes a new socket. */
enum endpoint_claim endpoint_reclaim(struct endpoint *endpoint);

/* Removes its own socket, and its own folder unless that holds notes for the next daemon. */
void endpoint_release(struct endpoint *endpoint);

#endif
