/* The proxy's thread. The loop cannot sleep on a futex, so this thread does, and wakes the loop
 * once this host's ranks have all arrived. */
#include <sys/param.h>
#include <sys/prctl.h>

#include "common/util/process.h"
#include "daemon/cluster/internal.h"

/* Host ranks wake the proxy's thread when they arrive. GPUs cannot, so the thread polls for them,
 * and sleeps for a 32nd of the time that it has waited so far. */
#define SLEEP_HOST_NS (20 * NS_PER_MS)
#define SLEEP_GPU_LEAST_NS (10 * NS_PER_US)
#define SLEEP_GPU_MOST_NS NS_PER_MS
#define SLEEP_GPU_PART 32

/* Takes the proxy's robust futex, which Linux marks when this thread ends. pthread_mutex_lock()
 * would keep list pointers in the segment, where a rank could overwrite them. So the thread
 * registers a robust list of its own, in private memory. */
static void seat_hold(struct proxy_thread *thread)
{
    uint32_t *futex = &thread->segment->proxy->futex;
    thread->robust_entry.next = &thread->robust_head.list;
    thread->robust_head = (struct robust_list_head){
        .list.next = &thread->robust_entry,
        .futex_offset = (long)((uintptr_t)futex - (uintptr_t)&thread->robust_entry),
    };
    syscall(SYS_set_robust_list, &thread->robust_head, sizeof thread->robust_head);
    /* Read by segment_lacks_daemon(). It publishes no other data. */
    __atomic_store_n(futex, (uint32_t)process_thread_id(), __ATOMIC_RELAXED);
    sem_post(&thread->is_seated);
}

static uint64_t sleep_ns(const struct segment *s, uint64_t waited_ns)
{
    bool has_gpu = false;
    /* gpu_vendor only decides how long to sleep, so a relaxed load is enough. */
    for (seat_id seat = 0; seat < shape_proxy_seat(&s->shape); seat++)
        has_gpu |= __atomic_load_n(&s->seat[seat].profile.gpu_vendor, __ATOMIC_RELAXED) != 0;
    if (!has_gpu || verdict_is_set(s))
        return SLEEP_HOST_NS;
    return MIN(MAX(waited_ns / SLEEP_GPU_PART, SLEEP_GPU_LEAST_NS), SLEEP_GPU_MOST_NS);
}

/* Gathers the next generation's partial result, if all local ranks have arrived there. The caller
 * holds thread->lock. */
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
        pthread_mutex_lock(&thread->lock);
        while (thread->is_paused)
            pthread_cond_wait(&thread->unpaused, &thread->lock);
        pthread_mutex_unlock(&thread->lock);
        uint32_t announced = futex_announce(futex);
        /* The fence in futex_announce() pairs with the one in proxy_thread_stop()'s
         * futex_wake_sleepers(): either this load sees the flag, or the sleep below is woken. */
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

/* The seats whose ranks have not dropped by generation `done`. */
static struct seat_set members_after(const struct segment *s, uint64_t done)
{
    struct seat_set members = seat_set_full(shape_proxy_seat(&s->shape));
    for (seat_id seat = 0; seat < shape_proxy_seat(&s->shape); seat++) {
        struct event latest = observe_latest(s, 0, seat);
        if (latest.drops && latest.number <= done)
            seat_set_remove(&members, seat);
    }
    return members;
}

int proxy_thread_start(struct proxy_thread *thread, const struct segment *segment, uint64_t done,
                       uv_async_t *signal)
{
    *thread = (struct proxy_thread){ .segment = segment,
                                     .signal = signal,
                                     .lock = PTHREAD_MUTEX_INITIALIZER,
                                     .unpaused = PTHREAD_COND_INITIALIZER,
                                     .generation = done,
                                     .members = members_after(segment, done) };
    sem_init(&thread->is_seated, 0, 0);
    int err = pthread_create(&thread->handle, NULL, proxy_thread_run, thread);
    while (!err && sem_wait(&thread->is_seated) < 0)
        continue;
    thread->is_running = !err;
    return -err;
}

void proxy_thread_pause(struct proxy_thread *thread, bool is_paused)
{
    pthread_mutex_lock(&thread->lock);
    thread->is_paused = is_paused;
    pthread_mutex_unlock(&thread->lock);
    if (!is_paused)
        pthread_cond_signal(&thread->unpaused);
}

void proxy_thread_stop(struct proxy_thread *thread)
{
    if (!thread->is_running)
        return;
    thread->is_running = false;
    proxy_thread_pause(thread, false);
    /* Relaxed, since the fence in futex_wake_sleepers() orders this store: see
     * proxy_thread_run(). */
    __atomic_store_n(&thread->must_stop, true, __ATOMIC_RELAXED);
    futex_wake_sleepers(&thread->segment->cluster->proxy_futex);
    pthread_join(thread->handle, NULL);
}

bool proxy_thread_partial(struct proxy_thread *thread, uint64_t generation, struct partial *out)
{
    if (!thread->is_running)
        return false;
    pthread_mutex_lock(&thread->lock);
    if (thread->generation < generation)
        proxy_thread_advance(thread);
    bool is_there = thread->generation == generation;
    if (is_there)
        *out = thread->partial;
    pthread_mutex_unlock(&thread->lock);
    return is_there;
}
