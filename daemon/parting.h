/* The end of a connection whose client has not read a descriptor that was sent to it.
 *
 * Linux lets an unprivileged user have only so many descriptors under way, and counts that one
 * against the daemon until the client reads it or closes. If the client's account were free of it
 * before then, one user could use up the allowance, and nobody would get a segment. */
#ifndef DAEMON_LINGER_H
#define DAEMON_LINGER_H

#include "daemon/account.h"

bool linger_has_unread_replies(int socket);

/* As account_hang_up(), but the user is charged `cost` for as long as replies are unread. */
void linger_start(uv_loop_t *loop, struct account *account, int socket, struct usage cost);

#endif
