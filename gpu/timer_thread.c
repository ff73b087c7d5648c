/* Measures the offset from a card's timer to the host's clock, and keeps doing so as they drift.
 *
 * Each card has a thread for this, because a call into the driver can block for as long as a user's
 * thread waits there, and the service thread must stay free to end that wait. */
#include "gpu/host.h"

/* How long to spin for the sampling kernel: longer than another process's time slice. */
#define TIMER_SPIN_NS (5 * NS_PER_MS)
#define TRIES 4
#define GOOD_ERROR_NS (3 * NS_PER_US) /* An estimate this good needs no further try. */
/* How long a published error must stay true: the longest time between two ticks of the service
 * thread. */
#define PUBLISHED_FOR_NS (100 * NS_PER_MS)
#define STOP_TIMEOUT_NS (100 * NS_PER_MS)
#define RATE_BASELINE_NS (50 * NS_PER_MS)
#define LONGEST_BASELINE_NS (10 * NS_PER_S)
#define RAW_TICKS (1ULL << 32) /* The scale that leaves ticks as they are. */

/* A reading of the card's timer, made between two readings of the host's clock. */
struct reading {
    uint64_t before_ns;
    uint64_t ticks;
    uint64_t after_ns;
};

static bool is_stopping(const struct timer *timer)
{
    return __atomic_load_n(&timer->is_stopping, __ATOMIC_RELAXED); /* The flag carries no data. */
}

/* The host's half of muster_kernel_timer_sample. A reading of the other side's clock is always
 * older than the moment at which it is seen. So each side finds one bound on the offset, neither
 * waits for the other, and a delay only widens the bounds. Gives MUSTER_PENDING if the timer thread
 * was told to stop meanwhile. */
static muster_code estimate_take(struct card *card, uint64_t scale, struct timer_estimate *out)
{
    struct timer_exchange *exchange = &card->scratch->exchange;
    struct timer_launch launch = { &card->scratch_on_device->exchange, scale,
                                   ++card->timer.rounds };
    uint64_t started_ns = clock_monotonic_ns();
    int64_t most_ns = INT64_MAX;

    /* Neither clock word carries other data, and an old value only widens the bounds. */
    __atomic_store_n(&exchange->host_ns, clock_wall_ns(), __ATOMIC_RELAXED);
    muster_code code =
        vendor_launch(card->functions[KERNEL_timer_sample], 1, card->stream, &launch, false);
    for (bool is_done = false; code == MUSTER_OK && !is_done;) {
        /* Pairs with the kernel's fence, after which its results are visible. */
        is_done = __atomic_load_n(&exchange->round, __ATOMIC_ACQUIRE) == launch.round;
        /* Acquire, so that the host's clock is read after the GPU's value. */
        uint64_t gpu_ns = __atomic_load_n(&exchange->gpu_ns, __ATOMIC_ACQUIRE);
        uint64_t host_ns = clock_wall_ns();
        __atomic_store_n(&exchange->host_ns, host_ns, __ATOMIC_RELAXED);
        if (gpu_ns && (int64_t)(host_ns - gpu_ns) < most_ns)
            most_ns = (int64_t)(host_ns - gpu_ns);
        if (is_done || clock_monotonic_ns() - started_ns < TIMER_SPIN_NS)
            continue;
        if (is_stopping(&card->timer))
            return MUSTER_PENDING;
        clock_sleep(TIMER_SPIN_NS);
        code = vendor_stream_query(card->stream);
        code = code == MUSTER_PENDING ? MUSTER_OK : code;
    }
    if (code == MUSTER_OK && exchange->tick_ns == 0)
        return error_set(MUSTER_E_UNSUPPORTED, "this card's timer stands still, so no wait on it "
                                               "could time out; open the barrier without a GPU");
    *out = timer_estimate_between((int64_t)exchange->least_offset_ns, most_ns, exchange->tick_ns);
    return code;
}

static muster_code reading_take(struct card *card, struct reading *out)
{
    struct timer_estimate unused;
    out->before_ns = clock_monotonic_ns();
    muster_code code = estimate_take(card, RAW_TICKS, &unused);
    out->after_ns = clock_monotonic_ns();
    out->ticks = card->scratch->exchange.gpu_ns;
    return code;
}

static uint64_t megahertz_of(uint64_t ticks, uint64_t elapsed_ns)
{
    return (ticks * NS_PER_US + elapsed_ns / 2) / elapsed_ns;
}

/* Measures the timer's rate, for cards that do not report it. All known rates are whole megahertz,
 * so this goes on until only one such rate fits. */
static muster_code scale_measure(struct card *card)
{
    struct reading first;
    struct reading last;
    muster_code code = reading_take(card, &first);
    for (uint64_t elapsed_ns = 0; code == MUSTER_OK && elapsed_ns < LONGEST_BASELINE_NS;) {
        clock_sleep(RATE_BASELINE_NS);
        code = reading_take(card, &last);
        elapsed_ns = last.before_ns - first.after_ns + 1;
        uint64_t most = megahertz_of(last.ticks - first.ticks, elapsed_ns);
        uint64_t least = megahertz_of(last.ticks - first.ticks, last.after_ns - first.before_ns);
        if (code == MUSTER_OK && least == most && least > 0) {
            card->vendor.timer_scale = (NS_PER_US << 32) / least;
            /* The reading is in raw ticks, which the next estimate would take for nanoseconds. */
            card->scratch->exchange.gpu_ns = 0;
            return MUSTER_OK;
        }
    }
    if (code != MUSTER_OK)
        return code;
    return error_set(MUSTER_E_UNSUPPORTED, "this card has no steady timer, so no wait on it could "
                                           "time out; open the barrier without a GPU");
}

uint64_t timer_error_ns(const struct timer *timer)
{
    /* A copy that mixes the fields of two measurements is still a fair bound, so it needs no
     * order. */
    struct timer_bound bound;
    shm_copy_out(&bound, &timer->bound, sizeof bound);
    return timer_bound_error_ns(&bound, clock_monotonic_ns() + PUBLISHED_FOR_NS);
}

static muster_code timer_measure(struct card *card)
{
    struct timer *timer = &card->timer;
    struct timer_estimate best = { .error_ns = UINT64_MAX };
    for (int tries = 0; tries < TRIES && best.error_ns > GOOD_ERROR_NS; tries++) {
        struct timer_estimate estimate;
        muster_code code = estimate_take(card, card->vendor.timer_scale, &estimate);
        if (code != MUSTER_OK)
            return code;
        best = estimate.error_ns < best.error_ns ? estimate : best;
    }

    struct timer_bound bound = timer->bound;
    if (!timer_bound_update(&bound, best, clock_monotonic_ns()))
        return MUSTER_OK;
    struct word_launch launch = { timer->offset_on_device, (uint64_t)bound.offset_ns };
    muster_code code = card_run(card, KERNEL_word_set, 1, &launch);
    shm_copy_in(&timer->bound, &bound, sizeof bound);
    return code;
}

static uint64_t next_measurement_ns(const struct timer *timer)
{
    return clock_monotonic_ns() + timer_bound_interval_ns(&timer->bound);
}

static void *timer_run(void *argument)
{
    struct card *card = argument;
    struct vendor_saved saved;
    pthread_setname_np(pthread_self(), "muster-timer");
    if (vendor_enter(&card->vendor, true, &saved) != MUSTER_OK)
        return NULL;
    struct timer *timer = &card->timer;
    muster_code code = MUSTER_OK;
    for (uint64_t next_ns = next_measurement_ns(timer);;) {
        uint32_t announced = futex_announce(&timer->futex);
        /* Relaxed: timer_thread_call() hands over no data but this pointer. */
        card_task task = __atomic_exchange_n(&timer->task, NULL, __ATOMIC_RELAXED);
        if (task)
            task(card);
        if (is_stopping(timer))
            break;
        uint64_t now_ns = clock_monotonic_ns();
        if (now_ns < next_ns) {
            futex_sleep(&timer->futex, announced, next_ns - now_ns);
            continue;
        }
        /* After a failure, measuring stops. The last estimate stays, and its error keeps
         * growing. */
        code = code == MUSTER_OK ? timer_measure(card) : code;
        next_ns = next_measurement_ns(timer);
    }
    vendor_leave(&saved);
    return NULL;
}

muster_code timer_init(struct card *card)
{
    struct timer *timer = &card->timer;
    muster_code code = vendor_allocate(sizeof(uint64_t), (void **)&timer->offset_on_device);
    if (code == MUSTER_OK && !card->vendor.timer_scale)
        code = scale_measure(card);
    if (code == MUSTER_OK)
        code = timer_measure(card);
    if (code != MUSTER_OK)
        return code;
    timer->has_thread = true;
    int err = thread_start(&timer->thread, timer_run, card);
    if (!err)
        return MUSTER_OK;
    timer->has_thread = false;
    return error_set_exhausted("start the library's thread", err);
}

void timer_thread_call(struct timer *timer, card_task task)
{
    if (!__atomic_exchange_n(&timer->task, task, __ATOMIC_RELAXED)) /* See timer_run(). */
        futex_wake_sleepers(&timer->futex);
}

static void thread_stop(struct timer *timer)
{
    /* Relaxed: the fence of the wake orders the store. */
    __atomic_store_n(&timer->is_stopping, true, __ATOMIC_RELAXED);
    futex_wake_sleepers(&timer->futex);
}

void timer_finish(struct card *card)
{
    struct timer *timer = &card->timer;
    if (timer->has_thread) {
        thread_stop(timer);
        pthread_join(timer->thread, NULL);
        vendor_stream_finish(card->stream);
    }
    if (timer->offset_on_device)
        vendor_free(timer->offset_on_device);
}

void timer_stop(struct timer *timer)
{
    struct timespec limit = clock_timespec(clock_wall_ns() + STOP_TIMEOUT_NS);
    if (!timer->has_thread)
        return;
    thread_stop(timer);
    timer->has_thread = pthread_timedjoin_np(timer->thread, NULL, &limit) != 0;
}
