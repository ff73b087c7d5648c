/* Makes and maps segments, and converts between their seats and the job's ranks. */
#include <errno.h>
#include <fcntl.h>
#include <linux/magic.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

#include "common/shm/shm.h"
#include "common/util/process.h"

#define SEGMENT_MAGIC 0x000072657473756dULL /* "muster" */
#define SEALS (F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL)
#define PART_ALIGNMENT 256
#define SIZE_ALIGNMENT 65536 /* The largest page size, since GPUs pin whole pages. */
#define JOURNAL_LONGEST 1024
#define JOURNAL_SHORTEST 64

_Static_assert(sizeof(pthread_mutex_t) <= sizeof((struct muster_wire_liveness *)0)->mutex,
               "a seat must have room for the mutex");
_Static_assert(offsetof(pthread_mutex_t, __data.__lock) == 0, "waiters read the first word");
_Static_assert(MUSTER_WIRE_OWNER_MASK == FUTEX_TID_MASK, "agents look for the mutex's holder");
_Static_assert(sizeof(struct muster_wire_liveness) == 64 && sizeof(struct muster_wire_slot) == 64,
               "each has a cache line to itself");

static uint32_t journal_length(uint32_t channels)
{
    uint32_t length = JOURNAL_LONGEST;
    while (length > JOURNAL_SHORTEST && length * channels > JOURNAL_LONGEST)
        length /= 2;
    return length;
}

static void *take(char *base, size_t *used, size_t count, size_t each)
{
    size_t start = *used;
    *used += (count * each + PART_ALIGNMENT - 1) / PART_ALIGNMENT * PART_ALIGNMENT;
    return base ? base + start : NULL;
}

void segment_view(struct segment *s, void *base, const struct segment_shape *shape)
{
    size_t seats = shape->seats;
    size_t records = seats * shape->channels;
    size_t used = 0;

    *s = (struct segment){ .fd = -1, .base = base, .shape = *shape };
    s->journal_length = journal_length(shape->channels);
    s->header = take(base, &used, 1, sizeof *s->header);
    s->liveness = take(base, &used, seats, sizeof *s->liveness);
    s->sleepers = take(base, &used, shape->channels, sizeof *s->sleepers);
    s->records = take(base, &used, records, sizeof *s->records);
    s->proposal = take(base, &used, seats + 1, sizeof *s->proposal);
    s->inboxes = take(base, &used, records * muster_wire_inbox_words(shape->seats), 8);
    s->journals = take(base, &used, records * s->journal_length, sizeof *s->journals);
    s->seat = take(base, &used, seats, sizeof *s->seat);
    if (shape->job_ranks) {
        s->cluster = take(base, &used, 1, sizeof *s->cluster);
        s->remote = take(base, &used, shape->job_ranks, sizeof *s->remote);
        s->missing_ranks = take(base, &used, seats + 1, sizeof *s->missing_ranks);
        s->lookups = take(base, &used, seats * SEGMENT_LOOKUPS, sizeof *s->lookups);
        s->proxy = take(base, &used, 1, sizeof *s->proxy);
        s->job_rank = take(base, &used, shape->job_ranks, sizeof *s->job_rank);
    }
    if (shape->is_watch)
        s->watch = take(base, &used, 1, sizeof *s->watch);
    s->size = (used + SIZE_ALIGNMENT - 1) / SIZE_ALIGNMENT * SIZE_ALIGNMENT;
}

bool segment_shapes_agree(const struct segment_shape *a, const struct segment_shape *b)
{
    return a->seats == b->seats && a->channels == b->channels && a->job_ranks == b->job_ranks &&
           a->first_generation == b->first_generation && a->is_watch == b->is_watch;
}

size_t segment_size(const struct segment_shape *shape)
{
    if (shape->seats < 1 || shape->seats > LIMIT_SEATS || shape->channels < 1 ||
        shape->channels > LIMIT_CHANNELS || shape->first_generation < 1 ||
        shape->first_generation > LIMIT_FIRST_GENERATION)
        return 0;
    if (shape->job_ranks && (shape->job_ranks > LIMIT_RANKS || shape->seats < 2 ||
                             shape->seats > shape->job_ranks || shape->channels > 1))
        return 0;
    if (shape->is_watch && (shape->seats > 1 || shape->channels > 1))
        return 0;
    struct segment measured;
    segment_view(&measured, NULL, shape);
    return measured.size <= LIMIT_SEGMENT_BYTES ? measured.size : 0;
}

static int segment_map(struct segment *s, int fd, const struct segment_shape *shape)
{
    void *base = mmap(NULL, segment_size(shape), PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (base == MAP_FAILED)
        return -errno;
    segment_view(s, base, shape);
    s->fd = fd;
    s->identity = descriptor_identity(fd);
    return 0;
}

static void mutexes_init(const struct segment *s)
{
    pthread_mutexattr_t robust;
    pthread_mutexattr_init(&robust);
    pthread_mutexattr_setpshared(&robust, PTHREAD_PROCESS_SHARED);
    pthread_mutexattr_setrobust(&robust, PTHREAD_MUTEX_ROBUST);
    for (seat_id seat = 0; seat < s->shape.seats; seat++)
        pthread_mutex_init(segment_mutex(s, seat), &robust);
    pthread_mutexattr_destroy(&robust);
}

int segment_create(struct segment *s, const struct segment_shape *shape, uint64_t incarnation)
{
    size_t size = segment_size(shape);
    if (size == 0)
        return -EINVAL;
    int fd = memfd_create("muster", MFD_CLOEXEC | MFD_ALLOW_SEALING);
    if (fd < 0)
        return -errno;
    int err = ftruncate(fd, (off_t)size) < 0 || fcntl(fd, F_ADD_SEALS, SEALS) < 0
                  ? -errno
                  : segment_map(s, fd, shape);
    if (err) {
        close(fd);
        return err;
    }
    *s->header = (struct segment_header){ .magic = SEGMENT_MAGIC,
                                          .version = SEGMENT_VERSION,
                                          .shape = *shape,
                                          .incarnation = incarnation };
    mutexes_init(s);
    return 0;
}

int segment_adopt(struct segment *s, int fd, const struct segment_shape *shape)
{
    /* Check the seals first: only a memfd has them, and fstat() on another kind of file may block.
     * Require tmpfs, since a sealed memfd of huge pages could still raise SIGBUS. */
    int seals = fcntl(fd, F_GET_SEALS);
    struct statfs filesystem;
    struct stat file;
    size_t size = segment_size(shape);
    if (size == 0 || seals < 0 || (seals & SEALS) != SEALS || fstatfs(fd, &filesystem) < 0 ||
        filesystem.f_type != TMPFS_MAGIC || fstat(fd, &file) < 0 || (size_t)file.st_size != size)
        return -EPROTO;

    struct segment_header header;
    if (pread(fd, &header, sizeof header, 0) != sizeof header || header.magic != SEGMENT_MAGIC ||
        header.version != SEGMENT_VERSION || !segment_shapes_agree(&header.shape, shape))
        return -EPROTO;
    return segment_map(s, fd, shape);
}

void segment_destroy(struct segment *s)
{
    munmap(s->base, s->size);
    descriptor_close(s->fd, s->identity);
    *s = (struct segment){ .fd = -1 };
}

bool segment_mark_gone(const struct segment *s, seat_id seat, enum muster_wire_presence how)
{
    /* observe_seat() reads the presence. The rank wrote nothing to publish, so relaxed is
     * enough. */
    uint32_t unused = MUSTER_WIRE_UNUSED;
    return __atomic_compare_exchange_n(&s->liveness[seat].presence, &unused, how, false,
                                       __ATOMIC_RELAXED, __ATOMIC_RELAXED);
}

/* Neither word publishes other data, so both accesses are relaxed. */
bool segment_lacks_daemon(const struct segment *s)
{
    return s->proxy && (__atomic_load_n(&s->proxy->futex, __ATOMIC_RELAXED) & FUTEX_OWNER_DIED);
}

void segment_lose_proxy(const struct segment *s)
{
    __atomic_store_n(&s->liveness[shape_proxy_seat(&s->shape)].presence, MUSTER_WIRE_LOST,
                     __ATOMIC_RELAXED);
}

void shm_copy_out(void *to, const void *shared, size_t size)
{
    for (size_t i = 0; i < size / sizeof(uint64_t); i++) {
        uint64_t word = __atomic_load_n((const uint64_t *)shared + i, __ATOMIC_RELAXED);
        memcpy((char *)to + i * sizeof word, &word, sizeof word);
    }
}

void shm_copy_in(void *shared, const void *from, size_t size)
{
    for (size_t i = 0; i < size / sizeof(uint64_t); i++) {
        uint64_t word;
        memcpy(&word, (const char *)from + i * sizeof word, sizeof word);
        __atomic_store_n((uint64_t *)shared + i, word, __ATOMIC_RELAXED);
    }
}

/* Only reports depend on rank_plus_one, and no wait does, so its accesses are relaxed. */
rank_id seat_to_rank(const struct segment *s, seat_id seat)
{
    if (!s->cluster)
        return (rank_id)seat;
    if (seat >= shape_proxy_seat(&s->shape))
        return NO_RANK;
    rank_id rank = __atomic_load_n(&s->cluster->rank_plus_one[seat], __ATOMIC_RELAXED) - 1;
    return rank < s->shape.job_ranks ? rank : NO_RANK;
}

void seat_assign_rank(const struct segment *s, seat_id seat, rank_id rank)
{
    __atomic_store_n(&s->cluster->rank_plus_one[seat], rank + 1, __ATOMIC_RELAXED);
}

seat_id rank_to_seat(const struct segment *s, rank_id rank)
{
    for (seat_id seat = 0; seat < shape_local_seats(&s->shape); seat++)
        if (seat_to_rank(s, seat) == rank)
            return seat;
    return NO_SEAT;
}

struct rank_set seats_to_ranks(const struct segment *s, const struct seat_set *seats)
{
    struct rank_set ranks = { 0 };
    SEAT_SET_FOR_EACH (seat, seats) {
        rank_id rank = seat_to_rank(s, seat);
        if (rank < NO_RANK)
            rank_set_put(&ranks, rank, true);
    }
    return ranks;
}
