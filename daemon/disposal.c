#include "daemon/disposal.h"

#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <unistd.h>

#include "common/util/clock.h"

#define NUDGE_SIGNAL SIGURG
#define NUDGE_EVERY_NS NS_PER_MS

struct disposal_batch {
    uv_async_t *done;
    bool is_closed;
    size_t count;
    size_t room;
    int fd[];
};

static void on_nudge(int signal)
{
    (void)signal;
}

void disposal_setup(void)
{
    struct sigaction action = { .sa_handler = on_nudge, .sa_flags = SA_RESTART };
    sigaction(NUDGE_SIGNAL, &action, NULL);
}

static void *batch_close(void *argument)
{
    struct disposal_batch *batch = argument;
    uv_async_t *done = batch->done;

    /* A signal ends a socket's lingering, and the descriptor is closed all the same. */
    timer_t nudger;
    struct sigevent nudge = { .sigev_notify = SIGEV_THREAD_ID, .sigev_signo = NUDGE_SIGNAL };
    nudge._sigev_un._tid = gettid();
    struct itimerspec often = { clock_timespec(NUDGE_EVERY_NS), clock_timespec(NUDGE_EVERY_NS) };
    bool is_nudged = timer_create(CLOCK_MONOTONIC, &nudge, &nudger) == 0;
    if (is_nudged)
        timer_settime(nudger, 0, &often, NULL);
    for (size_t i = 0; i < batch->count; i++)
        close(batch->fd[i]);
    if (is_nudged)
        timer_delete(nudger);

    /* Pairs with the acquire load in disposal_collect(), which then frees the batch. */
    __atomic_store_n(&batch->is_closed, true, __ATOMIC_RELEASE);
    uv_async_send(done);
    return NULL;
}

static void batch_start(struct disposal *disposal, uv_async_t *done)
{
    if (disposal->closing || !disposal->waiting)
        return;
    disposal->closing = disposal->waiting;
    disposal->waiting = NULL;
    disposal->closing->done = done;
    pthread_t thread;
    if (pthread_create(&thread, NULL, batch_close, disposal->closing) == 0)
        pthread_detach(thread);
    else
        batch_close(disposal->closing);
}

bool disposal_add(struct disposal *disposal, int fd, uv_async_t *done)
{
    struct disposal_batch *batch = disposal->waiting;
    size_t count = batch ? batch->count : 0;
    if (!batch || count == batch->room) {
        size_t room = 2 * count + 8;
        batch = realloc(batch, sizeof *batch + room * sizeof fd);
        if (!batch) {
            close(fd);
            return false;
        }
        *batch = (struct disposal_batch){ .count = count, .room = room };
        disposal->waiting = batch;
    }
    batch->fd[batch->count++] = fd;
    batch_start(disposal, done);
    return true;
}

size_t disposal_collect(struct disposal *disposal, uv_async_t *done)
{
    /* Pairs with the release store in batch_close(): the thread is done with the batch. */
    if (!disposal->closing || !__atomic_load_n(&disposal->closing->is_closed, __ATOMIC_ACQUIRE))
        return 0;
    size_t count = disposal->closing->count;
    free(disposal->closing);
    disposal->closing = NULL;
    batch_start(disposal, done);
    return count;
}
