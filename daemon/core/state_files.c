/* State files. */
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <unistd.h>

#include "daemon/core/core.h"
#include "daemon/core/log.h"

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

#define NOTE_MAGIC "muster-note"

static char *file_name(uint64_t number, char name[NOTE_NAME_SIZE])
{
    snprintf(name, NOTE_NAME_SIZE, "%" PRIu64 ".note", number);
    return name;
}

static size_t seat_offset(seat_id seat)
{
    return offsetof(struct note, seat) + seat * sizeof(struct note_seat);
}

/* Returns the length, or -1. */
static ssize_t file_read(int folder, const char *path, void *into, size_t size)
{
    int fd = openat(folder, path, O_RDONLY | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK);
    if (fd < 0)
        return -1;
    ssize_t length = read(fd, into, size);
    close(fd);
    return length;
}

static bool note_is_sound(const struct note *note, ssize_t length)
{
    bool is_sound = memcmp(note->magic, NOTE_MAGIC, sizeof note->magic) == 0 &&
                    note->version == NOTE_VERSION && segment_size(&note->shape) &&
                    length == (ssize_t)seat_offset(note->shape.seats) && !note->job[LIMIT_NAME] &&
                    !note->name[LIMIT_NAME];
    for (seat_id seat = 0; is_sound && seat < note->shape.seats; seat++)
        is_sound = note->seat[seat].claim <= CLAIM_ENDED;
    return is_sound;
}

static void note_load(struct notes *notes, const char *name, note_found_fn *found, void *context)
{
    char expected[NOTE_NAME_SIZE];
    uint64_t number = strtoull(name, NULL, 10);
    if (number == 0 || strcmp(name, file_name(number, expected)) != 0)
        return;
    notes->last_number = MAX(notes->last_number, number);

    struct note note = { 0 };
    if (!note_is_sound(&note, file_read(notes->folder, name, &note, sizeof note))) {
        log_error("dropping the note %s, which is torn or of another version", name);
    } else if (memcmp(note.boot_id, notes->boot_id, sizeof note.boot_id) == 0) {
        found(context, &note, number);
        return;
    }
    unlinkat(notes->folder, name, 0);
}

void notes_boot_id(char out[NOTE_BOOT_ID_SIZE])
{
    memset(out, 0, NOTE_BOOT_ID_SIZE);
    file_read(AT_FDCWD, "/proc/sys/kernel/random/boot_id", out, NOTE_BOOT_ID_SIZE - 1);
}

void notes_load(struct notes *notes, int folder, note_found_fn *found, void *context)
{
    *notes = (struct notes){ .folder = folder };
    notes_boot_id(notes->boot_id);
    struct dirent **entries = NULL;
    int count = scandirat(folder, ".", &entries, NULL, versionsort);
    for (int i = 0; i < count; i++) {
        note_load(notes, entries[i]->d_name, found, context);
        free(entries[i]);
    }
    free(entries);
}

void notes_write(struct notes *notes, struct barrier *barrier)
{
    char name[NOTE_NAME_SIZE];
    struct note note = { .magic = NOTE_MAGIC,
                         .version = NOTE_VERSION,
                         .incarnation = barrier->incarnation,
                         .timeout_ms = barrier->timeout_ms,
                         .shape = barrier->shape,
                         .uid = barrier->id->uid,
                         .node = barrier->id->node,
                         .family = barrier->family };
    memcpy(note.boot_id, notes->boot_id, sizeof note.boot_id);
    snprintf(note.job, sizeof note.job, "%s", barrier->id->job);
    snprintf(note.name, sizeof note.name, "%s", barrier->id->name);
    for (seat_id seat = 0; seat < barrier->shape.seats; seat++) {
        const struct seat_info *info = &barrier->seat[seat];
        note.seat[seat] =
            (struct note_seat){ info->holder.start_ticks, info->holder.pid, info->claim };
    }
    bool is_new = !barrier->note;
    if (is_new)
        barrier->note = ++notes->last_number;
    note_queue_write(note.uid, file_name(barrier->note, name), &note,
                     seat_offset(barrier->shape.seats), is_new);
}

void notes_remove(struct barrier *barrier)
{
    char name[NOTE_NAME_SIZE];
    if (barrier->note)
        note_queue_remove(barrier->id->uid, file_name(barrier->note, name));
    barrier->note = 0;
}
