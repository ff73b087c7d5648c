#include "daemon/note_queue.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "daemon/log.h"

#define WRITES_AT_ONCE 8

struct change {
    TAILQ_ENTRY(change) link;
    char name[NOTE_NAME_SIZE];
    uint64_t number; /* Of a write, counted from 1. 0: a removal. */
    bool is_new;
    int err;
    size_t size;
    char *bytes;
};

TAILQ_HEAD(changes, change);

/* It lives for as long as a worker has its batch. */
struct user_queue {
    LIST_ENTRY(user_queue) link;
    uid_t uid;
    struct changes writes, removals;
    uint64_t last_number;
    LIST_HEAD(, write_waiter) waiters;
    uv_work_t work;
    struct changes batch; /* The worker's, until it posts `done`. */
    uv_sem_t done;
};

static struct {
    uv_loop_t *loop;
    int folder;
    LIST_HEAD(, user_queue) users;
    bool is_failing;
} queues;

void note_queue_start(uv_loop_t *loop, int folder)
{
    queues.loop = loop;
    queues.folder = folder;
}

/* A note need not survive a reboot, so nothing is synced. */
static void change_make(struct change *change)
{
    if (change->number) {
        int fd =
            openat(queues.folder, change->name, O_WRONLY | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0600);
        ssize_t written = fd < 0 ? -1 : write(fd, change->bytes, change->size);
        change->err = written < 0 ? errno : (size_t)written < change->size ? ENOSPC : 0;
        if (fd >= 0)
            close(fd);
    }
    if (!change->number || change->err)
        unlinkat(queues.folder, change->name, 0);
}

static void change_free(struct change *change)
{
    free(change->bytes);
    free(change);
}

static void batch_run(uv_work_t *work)
{
    struct user_queue *user = work->data;
    for (struct change *change = TAILQ_FIRST(&user->batch); change;
         change = TAILQ_NEXT(change, link))
        change_make(change);
    uv_sem_post(&user->done);
}

static size_t batch_take(struct user_queue *user, struct changes *from, size_t most)
{
    size_t count = 0;
    for (struct change *change; count < most && (change = TAILQ_FIRST(from)); count++) {
        TAILQ_REMOVE(from, change, link);
        TAILQ_INSERT_TAIL(&user->batch, change, link);
    }
    return count;
}

/* Removals keep up with the writes, and delay them by no more than that. False: nothing is left. */
static bool batch_fill(struct user_queue *user)
{
    size_t writes = batch_take(user, &user->writes, WRITES_AT_ONCE);
    return writes + batch_take(user, &user->removals, writes + 1);
}

static void batch_end(struct user_queue *user)
{
    uv_sem_wait(&user->done);
    for (struct change *change = TAILQ_FIRST(&user->batch), *next; change; change = next) {
        next = TAILQ_NEXT(change, link);
        if (change->err && !queues.is_failing)
            log_error(
                "cannot write notes beside the socket: %s; barriers work, but after a restart a "
                "late rank may miss the others",
                strerror(change->err));
        if (change->number)
            queues.is_failing = change->err != 0;
        change_free(change);
    }
    TAILQ_INIT(&user->batch);
}

static void on_batch_done(uv_work_t *work, int status)
{
    (void)status;
    struct user_queue *user = work->data;
    batch_end(user);
    const struct change *next_write = TAILQ_FIRST(&user->writes);
    for (struct write_waiter *waiter = LIST_FIRST(&user->waiters), *next; waiter; waiter = next) {
        next = LIST_NEXT(waiter, link);
        if (!next_write || next_write->number > waiter->until) {
            note_queue_cancel(waiter);
            waiter->done(waiter);
        }
    }
    if (batch_fill(user)) {
        uv_queue_work(queues.loop, &user->work, batch_run, on_batch_done);
        return;
    }
    LIST_REMOVE(user, link);
    uv_sem_destroy(&user->done);
    free(user);
}

static struct user_queue *user_find(uid_t uid)
{
    struct user_queue *user = LIST_FIRST(&queues.users);
    while (user && user->uid != uid)
        user = LIST_NEXT(user, link);
    return user;
}

static struct change *write_find(const struct user_queue *user, const char *name)
{
    struct change *change = user ? TAILQ_FIRST(&user->writes) : NULL;
    while (change && strcmp(change->name, name) != 0)
        change = TAILQ_NEXT(change, link);
    return change;
}

/* Takes over bytes, which is NULL for a removal. */
static void change_add(uid_t uid, const char *name, char *bytes, size_t size, bool is_new)
{
    struct user_queue *known = user_find(uid);
    struct user_queue *user = known ? known : calloc(1, sizeof *user);
    struct change *change = user ? malloc(sizeof *change) : NULL;
    if (!change) {
        free(known ? NULL : user);
        free(bytes);
        return;
    }
    if (!known) {
        *user = (struct user_queue){ .uid = uid, .work.data = user };
        TAILQ_INIT(&user->writes);
        TAILQ_INIT(&user->removals);
        TAILQ_INIT(&user->batch);
        uv_sem_init(&user->done, 0);
        LIST_INSERT_HEAD(&queues.users, user, link);
    }
    *change = (struct change){
        .number = bytes ? ++user->last_number : 0, .is_new = is_new, .size = size, .bytes = bytes
    };
    snprintf(change->name, sizeof change->name, "%s", name);
    struct changes *list = bytes ? &user->writes : &user->removals;
    TAILQ_INSERT_TAIL(list, change, link);
    if (!known && batch_fill(user))
        uv_queue_work(queues.loop, &user->work, batch_run, on_batch_done);
}

void note_queue_write(uid_t uid, const char *name, const void *bytes, size_t size, bool is_new)
{
    char *copy = malloc(size);
    if (!copy)
        return;
    memcpy(copy, bytes, size);
    struct change *waiting = write_find(user_find(uid), name);
    if (!waiting) {
        change_add(uid, name, copy, size, is_new);
        return;
    }
    free(waiting->bytes);
    waiting->bytes = copy;
    waiting->size = size;
}

void note_queue_remove(uid_t uid, const char *name)
{
    struct user_queue *user = user_find(uid);
    struct change *waiting = write_find(user, name);
    bool is_on_disk = !waiting || !waiting->is_new;
    if (waiting) {
        TAILQ_REMOVE(&user->writes, waiting, link);
        change_free(waiting);
    }
    if (is_on_disk)
        change_add(uid, name, NULL, 0, false);
}

bool note_queue_await(uid_t uid, struct write_waiter *waiter)
{
    struct user_queue *user = user_find(uid);
    if (!user || !user->last_number)
        return false;
    waiter->until = user->last_number;
    LIST_INSERT_HEAD(&user->waiters, waiter, link);
    return true;
}

void note_queue_cancel(struct write_waiter *waiter)
{
    if (waiter->until)
        LIST_REMOVE(waiter, link);
    waiter->until = 0;
}

void note_queue_finish(void)
{
    for (struct user_queue *user = LIST_FIRST(&queues.users); user; user = LIST_NEXT(user, link)) {
        for (batch_end(user); batch_fill(user); batch_end(user))
            batch_run(&user->work);
    }
}
