/* How a request ended, in the words that its reply will carry. */
#ifndef DAEMON_OUTCOME_H
#define DAEMON_OUTCOME_H

#include <stdbool.h>

#include "common/ipc/socket.h"

struct outcome {
    muster_code code;
    char message[SOCKET_ERROR_SIZE];
};

/* Sets the code and the escaped message. Returns false, for the caller to pass on. */
__attribute__((format(printf, 3, 4))) bool refuse(struct outcome *outcome, muster_code code,
                                                  const char *format, ...);

bool refuse_for_memory(struct outcome *outcome);

#endif
