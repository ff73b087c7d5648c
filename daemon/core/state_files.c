/* State files tell a restarted daemon which segments the ranks will hand back, and under which
 * names other hosts know them.
 *
 * A file is a SavedState message in a frame, and then a checksum. It is overwritten in place with
 * one write(), so any bytes after the checksum are left over from a longer version.
 *
 * The disk may be slow, so worker threads write and remove the files. Each user has a queue, in
 * which writes go before removals. So an open waits only for the writes of its own user. */
#include <dirent.h>
#include <endian.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <unistd.h>

#include "common/util/hash.h"
#include "daemon/core/core.h"
#include "daemon/core/log.h"

#define FILE_SUFFIX ".note"
#define FILE_NAME_SIZE 32
#define FILE_BYTES_MAX (64 << 10) /* The largest barrier's file is about a quarter of this. */
#define CHECKSUM_BYTES 8
#define WRITES_AT_ONCE 8

/* The queues */

struct change {
    TAILQ_ENTRY(change) link;
    char name[FILE_NAME_SIZE];
    uint64_t number; /* Counts the user's writes from 1. 0: this is a removal. */
    bool is_new;
    int err;
    size_t size;
    uint8_t *bytes;
};

TAILQ_HEAD(changes, change);

/* One user's pending changes. The queue is freed when a batch ends and no change is left. */
struct user_queue {
    LIST_ENTRY(user_queue) link;
    struct state_files *files;
    uid_t uid;
    struct changes writes, removals;
    uint64_t last_number;
    LIST_HEAD(, write_waiter) waiters;
    uv_work_t work;
    struct changes batch; /* The worker owns these changes until it posts `done`. */
    uv_sem_t done;
};

/* A state file need not survive a reboot, so nothing is synced. */
static void change_make(int folder, struct change *change)
{
    if (change->number) {
        int fd = openat(folder, change->name, O_WRONLY | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0600);
        ssize_t written = fd < 0 ? -1 : write(fd, change->bytes, change->size);
        change->err = written < 0 ? errno : (size_t)written < change->size ? ENOSPC : 0;
        if (fd >= 0)
            close(fd);
    }
    if (!change->number || change->err)
        unlinkat(folder, change->name, 0);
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
        change_make(user->files->folder, change);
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

/* Fills the next batch with about as many removals as writes, so that removals neither pile up nor
 * delay the writes much. False: no change is left. */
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
        if (change->err && !user->files->is_failing)
            log_error(
                "cannot save state beside the socket: %s; barriers work, but after a restart a "
                "late rank may miss the others",
                strerror(change->err));
        if (change->number)
            user->files->is_failing = change->err != 0;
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
            write_waiter_cancel(waiter);
            waiter->done(waiter);
        }
    }
    if (batch_fill(user)) {
        uv_queue_work(user->files->loop, &user->work, batch_run, on_batch_done);
        return;
    }
    LIST_REMOVE(user, link);
    uv_sem_destroy(&user->done);
    free(user);
}

static struct user_queue *user_find(struct state_files *files, uid_t uid)
{
    struct user_queue *user = LIST_FIRST(&files->users);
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
static void change_add(struct state_files *files, uid_t uid, const char *name, uint8_t *bytes,
                       size_t size, bool is_new)
{
    struct user_queue *known = user_find(files, uid);
    struct user_queue *user = known ? known : calloc(1, sizeof *user);
    struct change *change = user ? malloc(sizeof *change) : NULL;
    if (!change) {
        free(known ? NULL : user);
        free(bytes);
        return;
    }
    if (!known) {
        *user = (struct user_queue){ .files = files, .uid = uid, .work.data = user };
        TAILQ_INIT(&user->writes);
        TAILQ_INIT(&user->removals);
        TAILQ_INIT(&user->batch);
        uv_sem_init(&user->done, 0);
        LIST_INSERT_HEAD(&files->users, user, link);
    }
    *change = (struct change){
        .number = bytes ? ++user->last_number : 0, .is_new = is_new, .size = size, .bytes = bytes
    };
    snprintf(change->name, sizeof change->name, "%s", name);
    struct changes *list = bytes ? &user->writes : &user->removals;
    TAILQ_INSERT_TAIL(list, change, link);
    if (!known && batch_fill(user))
        uv_queue_work(user->files->loop, &user->work, batch_run, on_batch_done);
}

/* Takes over bytes. is_new: the file has not been written before. */
static void queue_write(struct state_files *files, uid_t uid, const char *name, uint8_t *bytes,
                        size_t size, bool is_new)
{
    struct change *waiting = write_find(user_find(files, uid), name);
    if (!waiting) {
        change_add(files, uid, name, bytes, size, is_new);
        return;
    }
    free(waiting->bytes);
    waiting->bytes = bytes;
    waiting->size = size;
}

static void queue_remove(struct state_files *files, uid_t uid, const char *name)
{
    struct user_queue *user = user_find(files, uid);
    struct change *waiting = write_find(user, name);
    bool is_on_disk = !waiting || !waiting->is_new;
    if (waiting) {
        TAILQ_REMOVE(&user->writes, waiting, link);
        change_free(waiting);
    }
    if (is_on_disk)
        change_add(files, uid, name, NULL, 0, false);
}

bool state_files_await(struct state_files *files, uid_t uid, struct write_waiter *waiter)
{
    struct user_queue *user = user_find(files, uid);
    if (!user || !user->last_number)
        return false;
    waiter->until = user->last_number;
    LIST_INSERT_HEAD(&user->waiters, waiter, link);
    return true;
}

void write_waiter_cancel(struct write_waiter *waiter)
{
    if (waiter->until)
        LIST_REMOVE(waiter, link);
    waiter->until = 0;
}

void state_files_finish(struct state_files *files)
{
    for (struct user_queue *user = LIST_FIRST(&files->users); user; user = LIST_NEXT(user, link)) {
        for (batch_end(user); batch_fill(user); batch_end(user))
            batch_run(&user->work);
    }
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

void state_files_init(struct state_files *files, uv_loop_t *loop, int folder)
{
    *files = (struct state_files){ .loop = loop, .folder = folder };
    file_read(AT_FDCWD, "/proc/sys/kernel/random/boot_id", files->boot_id, BOOT_ID_SIZE - 1);
}

/* Saving */

/* One file, which lasts for as long as it holds a barrier or a proxy. */
struct state_file {
    char name[FILE_NAME_SIZE]; /* Never used twice, since a queued write may overtake a removal. */
    uid_t uid;
    bool was_written;
    const struct barrier *barrier;      /* Or NULL. */
    const struct proxy_identity *proxy; /* Or NULL. */
};

struct saved_seats {
    size_t count;
    Muster__SavedSeat seat[LIMIT_SEATS];
    Muster__SavedSeat *list[LIMIT_SEATS];
};

/* NULL: out of memory. */
static struct state_file *file_new(uint64_t number, uid_t uid)
{
    struct state_file *file = calloc(1, sizeof *file);
    if (file) {
        snprintf(file->name, sizeof file->name, "%" PRIu64 FILE_SUFFIX, number);
        file->uid = uid;
    }
    return file;
}

static Muster__SavedSeat *seat_save(struct saved_seats *seats, seat_id seat, struct process holder)
{
    Muster__SavedSeat *out = seats->list[seats->count] = &seats->seat[seats->count];
    seats->count++;
    muster__saved_seat__init(out);
    out->seat = seat;
    out->pid = (uint32_t)holder.pid;
    out->start_ticks = holder.start_ticks;
    return out;
}

static void barrier_save(const struct barrier *barrier, struct saved_seats *seats,
                         Muster__SavedBarrier *out)
{
    seats->count = 0;
    for (seat_id seat = 0; seat < barrier->shape.seats; seat++)
        if (barrier->seat[seat].claim != CLAIM_NONE)
            seat_save(seats, seat, barrier->seat[seat].holder)->claim = barrier->seat[seat].claim;
    muster__saved_barrier__init(out);
    out->job = (char *)barrier->id->job;
    out->name = (char *)barrier->id->name;
    out->node = barrier->id->node;
    out->family = (uint64_t *)barrier->family.id;
    out->n_family = family_count(&barrier->family);
    out->incarnation = barrier->incarnation;
    out->seats = seats->list;
    out->n_seats = seats->count;
}

static void proxy_save(const struct proxy_identity *proxy, struct saved_seats *seats,
                       Muster__SavedProxy *out)
{
    seats->count = 0;
    SEAT_SET_FOR_EACH (seat, &proxy->seated)
        seat_save(seats, seat, proxy->holder[seat])->rank = proxy->rank[seat];
    muster__saved_proxy__init(out);
    out->daemon_id = proxy->daemon_id;
    out->proxy_id = proxy->proxy_id;
    out->key_prefix = (char *)proxy->key_prefix;
    out->is_announced = proxy->is_announced;
    out->alive_ns = proxy->alive_ns;
    out->opener_started_ns = proxy->opener_started_ns;
    out->seats = seats->list;
    out->n_seats = seats->count;
}

/* Queues a write of what the file holds now. If that is nothing, removes and frees the file. */
static void file_update(struct state_files *files, struct state_file *file)
{
    if (!file->barrier && !file->proxy) {
        queue_remove(files, file->uid, file->name);
        free(file);
        return;
    }
    const struct segment_shape *shape = file->barrier ? &file->barrier->shape : &file->proxy->shape;
    Muster__SavedState state = MUSTER__SAVED_STATE__INIT;
    Muster__SavedBarrier barrier;
    Muster__SavedProxy proxy;
    struct saved_seats barrier_seats, proxy_seats;
    state.boot_id = files->boot_id;
    state.uid = file->uid;
    state.timeout_ms = file->barrier ? file->barrier->first_timeout_ms : file->proxy->timeout_ms;
    state.seats = shape->seats;
    state.channels = shape->channels;
    state.first_generation = shape->first_generation;
    state.job_ranks = shape->job_ranks;
    if (file->barrier)
        barrier_save(file->barrier, &barrier_seats, state.barrier = &barrier);
    if (file->proxy)
        proxy_save(file->proxy, &proxy_seats, state.proxy = &proxy);

    size_t size = frame_size(&state.base);
    uint8_t *bytes = malloc(size + CHECKSUM_BYTES);
    if (!bytes)
        return;
    frame_pack(&state.base, bytes);
    memcpy(bytes + size, &(uint64_t){ htole64(hash_bytes(bytes, size)) }, CHECKSUM_BYTES);
    queue_write(files, file->uid, file->name, bytes, size + CHECKSUM_BYTES, !file->was_written);
    file->was_written = true;
}

void state_save_barrier(struct barrier *barrier)
{
    struct state_files *files = &barrier->core->state_files;
    if (barrier->shape.is_watch) /* No other rank will look for its segment. */
        return;
    if (!barrier->state_file)
        barrier->state_file = file_new(++files->last_number, barrier->id->uid);
    if (!barrier->state_file)
        return;
    barrier->state_file->barrier = barrier;
    file_update(files, barrier->state_file);
}

void state_drop_barrier(struct barrier *barrier)
{
    if (!barrier->state_file)
        return;
    barrier->state_file->barrier = NULL;
    file_update(&barrier->core->state_files, barrier->state_file);
    barrier->state_file = NULL;
}

void state_save_proxy(struct core *core, struct proxy_identity *proxy,
                      const struct barrier *barrier)
{
    if (barrier && barrier->state_file && barrier->state_file != proxy->state_file) {
        state_drop_proxy(core, proxy);
        proxy->state_file = barrier->state_file;
    }
    if (!proxy->state_file)
        proxy->state_file = file_new(++core->state_files.last_number, proxy->uid);
    if (!proxy->state_file)
        return;
    proxy->state_file->proxy = proxy;
    file_update(&core->state_files, proxy->state_file);
}

void state_drop_proxy(struct core *core, struct proxy_identity *proxy)
{
    if (!proxy->state_file)
        return;
    proxy->state_file->proxy = NULL;
    file_update(&core->state_files, proxy->state_file);
    proxy->state_file = NULL;
}

/* Loading */

/* The caller frees the message. NULL if the file is torn, or is no state file. */
static Muster__SavedState *state_read(int folder, const char *name)
{
    uint8_t bytes[FILE_BYTES_MAX];
    uint32_t length;
    uint64_t checksum;
    ssize_t size = file_read(folder, name, bytes, sizeof bytes);
    if (size < FRAME_HEAD_BYTES + CHECKSUM_BYTES)
        return NULL;
    memcpy(&length, bytes, FRAME_HEAD_BYTES);
    length = le32toh(length);
    if (length > size - FRAME_HEAD_BYTES - CHECKSUM_BYTES)
        return NULL;
    memcpy(&checksum, bytes + FRAME_HEAD_BYTES + length, CHECKSUM_BYTES);
    if (le64toh(checksum) != hash_bytes(bytes, FRAME_HEAD_BYTES + length))
        return NULL;
    return muster__saved_state__unpack(NULL, length, bytes + FRAME_HEAD_BYTES);
}

static struct segment_shape shape_of(const Muster__SavedState *state)
{
    return (struct segment_shape){ .seats = state->seats,
                                   .channels = state->channels,
                                   .first_generation = state->first_generation,
                                   .job_ranks = state->job_ranks };
}

static struct process holder_of(const Muster__SavedSeat *seat)
{
    return (struct process){ .pid = (pid_t)seat->pid, .start_ticks = seat->start_ticks };
}

static bool state_is_sound(const Muster__SavedState *state)
{
    const Muster__SavedBarrier *barrier = state->barrier;
    const Muster__SavedProxy *proxy = state->proxy;
    struct segment_shape shape = shape_of(state);
    bool is_sound =
        segment_size(&shape) &&
        (!barrier || (strlen(barrier->job) <= LIMIT_NAME && strlen(barrier->name) <= LIMIT_NAME)) &&
        (!proxy || strlen(proxy->key_prefix) < KEY_PREFIX_SIZE);
    for (size_t i = 0; barrier && i < barrier->n_seats; i++)
        is_sound &=
            barrier->seats[i]->seat < shape.seats && barrier->seats[i]->claim <= CLAIM_ENDED;
    for (size_t i = 0; proxy && i < proxy->n_seats; i++)
        is_sound &= proxy->seats[i]->seat < shape_proxy_seat(&shape) &&
                    proxy->seats[i]->rank < shape.job_ranks;
    return is_sound;
}

static struct barrier *barrier_restore(struct core *core, const Muster__SavedState *state,
                                       struct state_file *file, barrier_add_fn *add)
{
    const Muster__SavedBarrier *saved = state->barrier;
    struct segment_shape shape = shape_of(state);
    struct barrier_name id = {
        .uid = state->uid, .job = saved->job, .name = saved->name, .node = saved->node
    };
    struct barrier *barrier = add(core, &id, &shape, saved->incarnation);
    if (!barrier)
        return NULL;
    file->barrier = barrier;
    barrier->state_file = file;
    barrier->family = family_of(saved->family, saved->n_family);
    barrier->first_timeout_ms = state->timeout_ms;
    for (size_t i = 0; i < saved->n_seats; i++) {
        seat_id seat = saved->seats[i]->seat;
        barrier->seat[seat].holder = holder_of(saved->seats[i]);
        barrier->seat[seat].claim = (enum seat_claim)saved->seats[i]->claim;
        if (barrier->seat[seat].claim == CLAIM_MEMBER)
            barrier_expect(barrier, seat);
    }
    return barrier;
}

static void proxy_restore(struct core *core, const Muster__SavedState *state,
                          struct state_file *file, struct barrier *barrier)
{
    const Muster__SavedProxy *saved = state->proxy;
    struct proxy_identity proxy = { .daemon_id = saved->daemon_id,
                                    .proxy_id = saved->proxy_id,
                                    .uid = state->uid,
                                    .timeout_ms = state->timeout_ms,
                                    .shape = shape_of(state),
                                    .is_announced = saved->is_announced,
                                    .alive_ns = saved->alive_ns,
                                    .opener_started_ns = saved->opener_started_ns,
                                    .state_file = file };
    snprintf(proxy.key_prefix, sizeof proxy.key_prefix, "%s", saved->key_prefix);
    for (size_t i = 0; i < saved->n_seats; i++) {
        seat_id seat = saved->seats[i]->seat;
        seat_set_add(&proxy.seated, seat);
        proxy.rank[seat] = saved->seats[i]->rank;
        proxy.holder[seat] = holder_of(saved->seats[i]);
    }
    file->proxy = core->hooks->restore(core->cluster, &proxy, barrier);
}

/* False if nothing in the file is of use. */
static bool file_load(struct core *core, const char *name, uint64_t number, barrier_add_fn *add)
{
    Muster__SavedState *state = state_read(core->state_files.folder, name);
    struct state_file *file = NULL;
    if (!state || !state_is_sound(state))
        log_error("dropping the saved state %s, which is damaged or of another version", name);
    else if (strcmp(state->boot_id, core->state_files.boot_id) == 0)
        file = file_new(number, state->uid);
    if (file && strcmp(file->name, name) == 0) {
        file->was_written = true;
        struct barrier *barrier = state->barrier ? barrier_restore(core, state, file, add) : NULL;
        if (state->proxy && state->proxy->n_seats && core->hooks)
            proxy_restore(core, state, file, barrier);
    }
    muster__saved_state__free_unpacked(state, NULL);
    if (file && (file->barrier || file->proxy))
        return true;
    free(file);
    return false;
}

void state_files_load(struct core *core, barrier_add_fn *add)
{
    struct state_files *files = &core->state_files;
    struct dirent **entries = NULL;
    int count = scandirat(files->folder, ".", &entries, NULL, versionsort);
    for (int i = 0; i < count; i++) {
        const char *name = entries[i]->d_name;
        uint64_t number = strtoull(name, NULL, 10);
        if (number && file_load(core, name, number, add))
            files->last_number = MAX(files->last_number, number);
        else if (number)
            unlinkat(files->folder, name, 0);
        free(entries[i]);
    }
    free(entries);
}
