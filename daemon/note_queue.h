/* Writes and removes the files beside the socket off the loop, since that disk may be slow. Each
 * user has a queue of their own, in which writes go first, so nobody waits for another's. */
#ifndef DAEMON_NOTE_QUEUE_H
#define DAEMON_NOTE_QUEUE_H

#include <stdbool.h>
#include <sys/queue.h>
#include <uv.h>

#define NOTE_NAME_SIZE 32

/* Starts zeroed. */
struct write_waiter {
    LIST_ENTRY(write_waiter) link;
    uint64_t until; /* 0: it does not wait. */
    void (*done)(struct write_waiter *waiter);
};

/* The folder is borrowed. */
void note_queue_start(uv_loop_t *loop, int folder);

/* Copies the bytes. is_new: the file has not been written before. A failure is logged. */
void note_queue_write(uid_t uid, const char *name, const void *bytes, size_t size, bool is_new);
void note_queue_remove(uid_t uid, const char *name);

/* Has waiter->done() called once the user's writes so far are over. False: they are over now. */
bool note_queue_await(uid_t uid, struct write_waiter *waiter);
void note_queue_cancel(struct write_waiter *waiter);

/* For when the loop has stopped: blocks until all is done. */
void note_queue_finish(void);

#endif
