#include "daemon/disposal.h"

#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <unistd.h>

#include "common/util/clock.h"

#define INTERRUPT_SIGNAL SIGURG
#define INTERRUPT_EVERY_NS NS_PER_MS

struct closer_batch {
    uv_async_t *done;
    bool is_closed;
    size_t count;
    size_t room;
    int fd[];
};

static void on_interrupt(int signal)
{
    (void)signal;
}

void closer_setup(void)
{
    struct sigaction action = { .sa_handler = on_interrupt, .sa_flags = SA_RESTART };
    sigaction(INTERRUPT_SIGNAL, &action, NULL);
}

static void *batch_close_all(void *argument)
{
    struct closer_batch *batch = argument;
    uv_async_t *done = batch->done;

    /* A signal ends a socket's lingering, and the descriptor is closed all the same. */
    timer_t timer;
    struct sigevent interrupt = { .sigev_notify = SIGEV_THREAD_ID,
                                  .sigev_signo = INTERRUPT_SIGNAL };
    interrupt._sigev_un._tid = gettid();
    struct itimerspec often = { clock_timespec(INTERRUPT_EVERY_NS),
                                clock_timespec(INTERRUPT_EVERY_NS) };
    bool is_interrupted = timer_create(CLOCK_MONOTONIC, &interrupt, &timer) == 0;
    if (is_interrupted)
        timer_settime(timer, 0, &often, NULL);
    for (size_t i = 0; i < batch->count; i++)
        close(batch->fd[i]);
    if (is_interrupted)
        timer_delete(timer);

    /* Pairs with the acquire load in disposal_collect(), which then frees the batch. */
    __atomic_store_n(&batch->is_closed, true, __ATOMIC_RELEASE);
    uv_async_send(done);
    return NULL;
}

static void batch_start(struct closer *closer, uv_async_t *done)
{
    if (closer->closing || !closer->waiting)
        return;
    closer->closing = closer->waiting;
    closer->waiting = NULL;
    closer->closing->done = done;
    pthread_t thread;
    if (pthread_create(&thread, NULL, batch_close_all, closer->closing) == 0)
        pthread_detach(thread);
    else
        batch_close_all(closer->closing);
}

bool closer_add(struct closer *closer, int fd, uv_async_t *done)
{
    struct closer_batch *batch = closer->waiting;
    size_t count = batch ? batch->count : 0;
    if (!batch || count == batch->room) {
        size_t room = 2 * count + 8;
        batch = realloc(batch, sizeof *batch + room * sizeof fd);
        if (!batch) {
            close(fd);
            return false;
        }
        *batch = (struct closer_batch){ .count = count, .room = room };
        closer->waiting = batch;
    }
    batch->fd[batch->count++] = fd;
    batch_start(closer, done);
    return true;
}

size_t closer_collect(struct closer *closer, uv_async_t *done)
{
    /* Pairs with the release store in batch_close(): the thread is done with the batch. */
    if (!closer->closing || !__atomic_load_n(&closer->closing->is_closed, __ATOMIC_ACQUIRE))
        return 0;
    size_t count = closer->closing->count;
    free(closer->closing);
    closer->closing = NULL;
    batch_start(closer, done);
    return count;
}
