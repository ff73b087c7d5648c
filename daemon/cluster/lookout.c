#include "daemon/cluster/lookout.h"

#include <sys/param.h>
#include <sys/prctl.h>

#include "common/shm/shm.h"

/* Host ranks ring. GPUs cannot, so they are polled, at a small part of the time waited so far. */
#define NAP_HOST_NS (20 * NS_PER_MS)
#define NAP_GPU_LEAST_NS (10 * NS_PER_US)
#define NAP_GPU_MOST_NS NS_PER_MS
#define NAP_GPU_PART 32

/* Not by pthread_mutex_lock(): that keeps pointers in the mutex, where a rank could change them.
 * This list is private, and Linux marks the word all the same. */
static void seat_hold(struct lookout *lookout)
{
    const struct segment *s = lookout->segment;
    struct muster_wire_liveness *pulse = &s->liveness[shape_proxy_seat(&s->shape)];
    lookout->robust_entry.next = &lookout->robust_head.list;
    lookout->robust_head = (struct robust_list_head){
        .list.next = &lookout->robust_entry,
        .futex_offset = (long)((uintptr_t)pulse->mutex - (uintptr_t)&lookout->robust_entry),
    };
    syscall(SYS_set_robust_list, &lookout->robust_head, sizeof lookout->robust_head);
    /* No rank has the segment yet. */
    pulse->mutex[0] = (uint32_t)gettid();
    pulse->presence = MUSTER_WIRE_OPEN;
    sem_post(&lookout->is_seated);
}

static uint64_t sleep_ns(const struct segment *s, uint64_t waited_ns)
{
    bool has_gpu = false;
    /* It only sets the pace, so relaxed is enough. */
    for (uint32_t seat = 0; seat < shape_proxy_seat(&s->shape); seat++)
        has_gpu |= __atomic_load_n(&s->seat[seat].profile.gpu_vendor, __ATOMIC_RELAXED) != 0;
    if (!has_gpu || verdict_is_set(s))
        return NAP_HOST_NS;
    return MIN(MAX(waited_ns / NAP_GPU_PART, NAP_GPU_LEAST_NS), NAP_GPU_MOST_NS);
}

/* With the lock held. */
static bool lookout_advance(struct lookout *lookout)
{
    struct share share;
    if (seat_set_is_empty(&lookout->members) ||
        !share_gather(lookout->segment, lookout->generation + 1, &lookout->members, &share))
        return false;
    lookout->generation++;
    lookout->share = share;
    return true;
}

static void *lookout_run(void *argument)
{
    struct lookout *lookout = argument;
    uint32_t *bell = &lookout->segment->cluster->proxy_futex;
    prctl(PR_SET_TIMERSLACK, NS_PER_US);
    seat_hold(lookout);
    uint32_t tickets_seen = 0;
    for (uint64_t since_ns = clock_monotonic_ns();;) {
        uint32_t announced = futex_announce(bell);
        /* The fences of the bell order this flag. */
        if (__atomic_load_n(&lookout->must_stop, __ATOMIC_RELAXED))
            return NULL;
        pthread_mutex_lock(&lookout->lock);
        bool has_advanced = lookout_advance(lookout);
        pthread_mutex_unlock(&lookout->lock);
        uint32_t tickets = mark_lookups_started(lookout->segment);
        if (has_advanced || tickets != tickets_seen)
            uv_async_send(lookout->signal);
        tickets_seen = tickets;
        if (has_advanced)
            since_ns = clock_monotonic_ns();
        futex_sleep(bell, announced, sleep_ns(lookout->segment, clock_monotonic_ns() - since_ns));
    }
}

int lookout_start(struct lookout *lookout, const struct segment *segment, uv_async_t *signal)
{
    *lookout = (struct lookout){ .segment = segment,
                                 .signal = signal,
                                 .lock = PTHREAD_MUTEX_INITIALIZER,
                                 .generation = segment->shape.first_generation - 1,
                                 .members = seat_set_full(shape_proxy_seat(&segment->shape)) };
    sem_init(&lookout->is_seated, 0, 0);
    int err = pthread_create(&lookout->thread, NULL, lookout_run, lookout);
    while (!err && sem_wait(&lookout->is_seated) < 0)
        continue;
    return -err;
}

void lookout_stop(struct lookout *lookout)
{
    /* See lookout_run(). */
    __atomic_store_n(&lookout->must_stop, true, __ATOMIC_RELAXED);
    futex_wake_sleepers(&lookout->segment->cluster->proxy_futex);
    pthread_join(lookout->thread, NULL);
}

bool lookout_share(struct lookout *lookout, uint64_t generation, struct share *out)
{
    pthread_mutex_lock(&lookout->lock);
    if (lookout->generation < generation)
        lookout_advance(lookout);
    bool is_there = lookout->generation == generation;
    if (is_there)
        *out = lookout->share;
    pthread_mutex_unlock(&lookout->lock);
    return is_there;
}
