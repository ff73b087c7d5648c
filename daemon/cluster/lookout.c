#include "daemon/cluster/lookout.h"

#include <sys/param.h>
#include <sys/prctl.h>

#include "common/shm/shm.h"

/* Host ranks ring. GPUs cannot, so they are polled, at a small part of the time waited so far. */
#define SLEEP_HOST_NS (20 * NS_PER_MS)
#define SLEEP_GPU_LEAST_NS (10 * NS_PER_US)
#define SLEEP_GPU_MOST_NS NS_PER_MS
#define SLEEP_GPU_PART 32

/* Not by pthread_mutex_lock(): that keeps pointers in the mutex, where a rank could change them.
 * This list is private, and Linux marks the word all the same. */
static void seat_hold(struct proxy_thread *thread)
{
    const struct segment *s = thread->segment;
    struct muster_wire_liveness *liveness = &s->liveness[shape_proxy_seat(&s->shape)];
    thread->robust_entry.next = &thread->robust_head.list;
    thread->robust_head = (struct robust_list_head){
        .list.next = &thread->robust_entry,
        .futex_offset = (long)((uintptr_t)liveness->mutex - (uintptr_t)&thread->robust_entry),
    };
    syscall(SYS_set_robust_list, &thread->robust_head, sizeof thread->robust_head);
    /* No rank has the segment yet. */
    liveness->mutex[0] = (uint32_t)gettid();
    liveness->presence = MUSTER_WIRE_OPEN;
    sem_post(&thread->is_seated);
}

static uint64_t sleep_ns(const struct segment *s, uint64_t waited_ns)
{
    bool has_gpu = false;
    /* It only sets the pace, so relaxed is enough. */
    for (seat_id seat = 0; seat < shape_proxy_seat(&s->shape); seat++)
        has_gpu |= __atomic_load_n(&s->seat[seat].profile.gpu_vendor, __ATOMIC_RELAXED) != 0;
    if (!has_gpu || verdict_is_set(s))
        return SLEEP_HOST_NS;
    return MIN(MAX(waited_ns / SLEEP_GPU_PART, SLEEP_GPU_LEAST_NS), SLEEP_GPU_MOST_NS);
}

/* With the lock held. */
static bool proxy_thread_advance(struct proxy_thread *thread)
{
    struct partial partial;
    if (seat_set_is_empty(&thread->members) ||
        !partial_gather(thread->segment, thread->generation + 1, &thread->members, &partial))
        return false;
    thread->generation++;
    thread->partial = partial;
    return true;
}

static void *proxy_thread_run(void *argument)
{
    struct proxy_thread *thread = argument;
    uint32_t *futex = &thread->segment->cluster->proxy_futex;
    prctl(PR_SET_TIMERSLACK, NS_PER_US);
    seat_hold(thread);
    uint32_t lookups_seen = 0;
    for (uint64_t since_ns = clock_monotonic_ns();;) {
        uint32_t announced = futex_announce(futex);
        /* The fences of the bell order this flag. */
        if (__atomic_load_n(&thread->must_stop, __ATOMIC_RELAXED))
            return NULL;
        pthread_mutex_lock(&thread->lock);
        bool has_advanced = proxy_thread_advance(thread);
        pthread_mutex_unlock(&thread->lock);
        uint32_t lookups = mark_lookups_started(thread->segment);
        if (has_advanced || lookups != lookups_seen)
            uv_async_send(thread->signal);
        lookups_seen = lookups;
        if (has_advanced)
            since_ns = clock_monotonic_ns();
        futex_sleep(futex, announced, sleep_ns(thread->segment, clock_monotonic_ns() - since_ns));
    }
}

int proxy_thread_start(struct proxy_thread *thread, const struct segment *segment,
                       uv_async_t *signal)
{
    *thread = (struct proxy_thread){ .segment = segment,
                                     .signal = signal,
                                     .lock = PTHREAD_MUTEX_INITIALIZER,
                                     .generation = segment->shape.first_generation - 1,
                                     .members = seat_set_full(shape_proxy_seat(&segment->shape)) };
    sem_init(&thread->is_seated, 0, 0);
    int err = pthread_create(&thread->handle, NULL, proxy_thread_run, thread);
    while (!err && sem_wait(&thread->is_seated) < 0)
        continue;
    return -err;
}

void proxy_thread_stop(struct proxy_thread *thread)
{
    /* See lookout_run(). */
    __atomic_store_n(&thread->must_stop, true, __ATOMIC_RELAXED);
    futex_wake_sleepers(&thread->segment->cluster->proxy_futex);
    pthread_join(thread->handle, NULL);
}

bool proxy_thread_partial(struct proxy_thread *thread, uint64_t generation, struct partial *out)
{
    pthread_mutex_lock(&thread->lock);
    if (thread->generation < generation)
        proxy_thread_advance(thread);
    bool is_there = thread->generation == generation;
    if (is_there)
        *out = thread->partial;
    pthread_mutex_unlock(&thread->lock);
    return is_there;
}
