/* Gets a daemon for a command that runs ranks. If none runs, one is started where clients look: at
 * $MUSTER_SOCKET, or else on the user's own socket. It stays until it has been idle for a while. */
#ifndef CLI_AUTOSTART_H
#define CLI_AUTOSTART_H

#include "common/ipc/socket.h"

/* Returns an exit status. After EXIT_OK, the connection *fd keeps the daemon from idling. */
int autostart_connect(int *fd, char socket[SOCKET_PATH_SIZE]);

#endif
