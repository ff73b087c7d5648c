/* A seat's connection to the daemon. No wait uses it. */
#ifndef CLIENT_LINK_H
#define CLIENT_LINK_H

#include "client/settings.h"

struct link {
    pthread_mutex_t lock;
    int fd;               /* -1 while the daemon is away. */
    int inbox_fd;         /* The device inbox's descriptor, or -1. A new daemon gets it again. */
    uint32_t replies_due; /* To the requests of link_hand_back(). */
    uint64_t incarnation;
};

/* Asks for a seat, and completes *settings from the answer. On MUSTER_OK the caller owns
 * *segment_fd, and ends the link with link_close(). */
muster_code link_open(struct link *link, struct settings *settings, int *segment_fd);

void link_close(struct link *link);

/* Takes inbox_fd, and offers it to the other ranks through this daemon or the next. */
void link_share(struct link *link, int inbox_fd) SHARED_WITH_GPU(link_share);

/* Another rank's inbox descriptor, which the caller closes; or -1 if it cannot be had just now. */
int link_fetch(struct link *link, uint32_t rank) SHARED_WITH_GPU(link_fetch);

/* The rest is for the library's thread, which holds the lock and must not wait for the daemon. */

/* Connects again and sends the segment. False if the daemon is still away. */
bool link_hand_back(struct link *link, struct settings *settings, int segment_fd);

/* Reads one of the replies that are due. False if the link is no good. */
bool link_take_reply(struct link *link);

#endif
