/* The library's own kernels. One source for nvcc and hipcc, embedded as a module. */
#include <muster/device.h>

#include "gpu/kernels.h"

using namespace muster_detail;

/* Waits until `count` steps are served, for a step that follows one on another stream. It needs no
 * fence: the channel lock orders the agents' memory. */
MUSTER_DEVICE_COLD void served_await(muster_detail_rank *shared, uint32_t channel, uint64_t count)
{
    wait_context at = { shared, channel, 0, 0 };
    const muster_wire_record *record = at.record(shared->seat);
    uint64_t moved_ns = at.now_ns();
    uint64_t deadline_ns = moved_ns + first_deadline_ns;
    for (uint64_t last = 0, now = 0; (now = load(&record->served)) < count; last = now) {
        /* Users' kernels may be queued ahead of the awaited step, so their arrivals count as
         * progress too. */
        now += load(&record->slot[0].generation) + load(&record->slot[1].generation);
        moved_ns = now != last ? at.now_ns() : moved_ns;
        if (at.now_ns() >= deadline_ns)
            deadline_ns = deadline_renew(shared, channel, moved_ns, lock_timeout_ms(shared));
        bool is_overdue = deadline_ns == 0;
        /* The wait is overdue, or the barrier is broken. If an agent has the lock, keep waiting,
         * since it has a deadline of its own. A hold has none, so an overdue wait does not wait for
         * one. In all other cases this rank fails here, so that this step does not arrive in the
         * place of an earlier step that has not run. */
        if (!is_overdue && !is_broken(shared))
            continue;
        uint64_t generation_word = load_device(&at.state()->generation_word);
        at.generation = generation_word & MUSTER_DETAIL_GENERATION_MASK;
        at.threshold = load_device(&at.state()->release_word);
        bool is_at_work = generation_word == MUSTER_DETAIL_TAKEN || is_release_taken(at.threshold);
        if (is_at_work && !(is_overdue && load_device(&at.state()->is_held)))
            continue;
        if (is_at_work || !(generation_word & MUSTER_DETAIL_ARRIVED) ||
            !give_up(at, is_overdue, true))
            blame_self(shared, channel, is_overdue ? MUSTER_E_TIMEOUT : MUSTER_E_BROKEN);
        return;
    }
}

/* Stops the stream with an assert, whose text the driver prints. Nobody reads a step's muster_code,
 * so otherwise the work behind a failed wait would run on stale data, and every call would
 * succeed. */
static MUSTER_DEVICE void stream_stop(const muster_detail_rank *shared)
{
    constexpr uint64_t text_timeout_ns = 2000000000;
    assert_text *line = (assert_text *)shared->assert_text;
    const uint64_t started_ns = timer_ns(shared->timer_scale);
    store(&line->requester, (uint64_t)shared);
    bool is_written = false;
    while (!is_written && timer_ns(shared->timer_scale) - started_ns < text_timeout_ns)
        is_written = load(&line->is_written);
    acquire(); /* Pairs with the release in assert_text_write(). */
#ifdef __HIPCC__
    /* With HIP, a kernel that can assert launches only where the card has atomics with the host. */
    trap();
#else
    __assert_fail(is_written ? line->text : "a barrier broke; see 'muster why'", "muster", 0,
                  "a failed wait stops its stream");
#endif
}

/* Handles a step that failed. A step that came out of order breaks the barrier, since nobody would
 * see its MUSTER_E_INVALID. */
MUSTER_DEVICE_COLD void step_fail(muster_detail_rank *shared, uint32_t channel, muster_code code,
                                  bool awaits, bool reports_code)
{
    if (code == MUSTER_E_INVALID)
        blame_self(shared, channel, MUSTER_E_INVALID);
    if ((awaits || code == MUSTER_E_INVALID) && !reports_code && !shared->recovers)
        stream_stop(shared);
}

/* See kernels_warm_up(). */
static MUSTER_DEVICE bool is_warm_up()
{
    return blockDim.x == WARM_UP_THREADS;
}

/* A step has two warps. Its leader, which reports to the host, is the second warp's first thread,
 * since the first warp has to wait for the fence. */
static MUSTER_DEVICE bool is_step_leader()
{
    return threadIdx.x == warp_size();
}

/* Whether another agent has the lock. A STEP_REPORT runs only after all enqueued steps have got the
 * lock. So if a hold has the lock now, those steps have ended, and the report need not wait. */
static MUSTER_DEVICE bool is_in_the_way(const step_launch &launch)
{
    const muster_detail_channel *state = launch.device.state;
    return is_taken(state) && !(launch.kind == STEP_REPORT && load_device(&state->is_held));
}

/* Runs one step. Only the leader's warp gets the right muster_code. */
static MUSTER_DEVICE muster_code step_run(const step_launch &launch, request asked)
{
    const muster_device &d = launch.device;
    stream_order_keep();
    if (launch.after) {
        if (is_step_leader())
            served_await(d.shared, d.channel, launch.after);
        __syncthreads();
    }
    asked.is_step = true;
    asked.can_conflict = false;
    asked.timeout_ms = launch.timeout_ms;
    /* A store to host memory late in a kernel holds up the next kernel by microseconds. So a step
     * counts as served once it has the lock, and only the steps of host waits report their end. The
     * count is kept on the device, so that it is right in whatever order steps fail. */
    asked.served = launch.is_counted && !launch.is_host_wait ? &d.record->served : nullptr;

    /* The steps of all ranks' host waits share the card's stream, so none may wait for the lock. */
    muster_code code = MUSTER_PENDING;
    if (!launch.is_host_wait || !__syncthreads_or(is_step_leader() && is_in_the_way(launch))) {
        code = MUSTER_OK;
        if (asked.arrives || asked.awaits)
            work_in_block(d, asked, MUSTER_KIND_EXPLICIT,
                          [&](const one_warp &, const channel_lock &, const wait_result &found) {
                              code = found.code;
                          });
    }
    if (launch.is_host_wait) /* The release below then covers the first warp's stores. */
        __syncthreads();
    if (!is_step_leader())
        return code;

    /* A step that was refused the lock may have stored a higher count in `served`, which this step
     * then overwrote. A parked rank's close waits for the highest count, so store that again. */
    /* A plain wait needs no second store: a parked rank enqueues an arrival and an await
     * instead. */
    const bool is_plain_wait = asked.arrives && asked.awaits && !asked.words;
    if (asked.served && !is_plain_wait && load_device(&d.shared->has_failed))
        count_publish_newest(&d.state->steps, asked.served);

    if (MUSTER_RARELY(code > MUSTER_PENDING)) {
        step_fail(d.shared, d.channel, code, asked.awaits, launch.is_host_wait || launch.outcome);
        code = MUSTER_E_BROKEN;
    }
    if (launch.outcome)
        store(launch.outcome, (uint32_t)code);
    if (launch.is_host_wait) {
        /* Pairs with the acquire load in step_served(): the host then sees the record and any
         * device error, of this step and of those before it. */
        release();
        store(&d.record->served, add_device(&d.state->steps, 1) + 1);
    }
    return code;
}

/* A kernel's code is fetched anew for each launch, and more slowly the more processes share the
 * card. So this tells the compiler all that the host has checked, which makes the code shorter. */
static MUSTER_DEVICE void quick_wait_run(const quick_launch &quick, uint64_t label)
{
    const bool is_two_warps = blockDim.x == 2 * warp_size() && blockDim.y == 1 && blockDim.z == 1;
    const bool is_flat = threadIdx.y == 0 && threadIdx.z == 0;
    __builtin_assume(is_two_warps);
    __builtin_assume(is_flat);
    __builtin_assume(quick.inboxes != nullptr);
    step_launch launch = {};
    muster_device &d = launch.device;
    d.version = MUSTER_DEVICE_VERSION;
    d.flags = quick.flags;
    d.seat = quick.seat;
    d.seats = min((uint32_t)quick.seats, warp_size());
    d.channel = quick.channel;
    d.journal_length = 1U << quick.journal_shift;
    d.site = quick.site;
    d.label = label;
    d.timer_scale = quick.shared->timer_scale;
    d.timer_offset = quick.timer_offset;
    d.shared = quick.shared;
    d.state = (muster_detail_channel *)((char *)quick.shared + CHANNELS_OFFSET) + quick.channel;
    d.record = quick.record;
    d.journal = quick.journal;
    d.inboxes = quick.inboxes;
    d.inbox_stride = quick.inbox_stride;
    launch.is_counted = quick.flags & QUICK_IS_COUNTED;
    launch.timeout_ms = quick.timeout_ms;
    step_run(launch, {});
}

extern "C" __global__ void muster_kernel_quick_wait(quick_launch launch)
{
    if (!is_warm_up())
        quick_wait_run(launch, 0);
}

extern "C" __global__ void muster_kernel_quick_labelled_wait(labelled_launch launch)
{
    if (is_warm_up())
        return;
    __builtin_assume(launch.label != 0);
    quick_wait_run(launch.quick, launch.label);
}

extern "C" __global__ void muster_kernel_wait(step_launch launch)
{
    /* The host never sets these two fields for this kernel, and saying so shortens the code. */
    launch.is_host_wait = false;
    launch.outcome = nullptr;
    if (!is_warm_up())
        step_run(launch, {});
}

extern "C" __global__ void muster_kernel_step(step_launch launch)
{
    request asked;
    asked.arrives = launch.kind == STEP_ARRIVE || launch.kind == STEP_DROP;
    asked.awaits = launch.kind == STEP_AWAIT;
    asked.drops = launch.kind == STEP_DROP;
    asked.checks_verdict = launch.checks_verdict;
    asked.has_word = launch.has_word;
    asked.word = launch.word;
    asked.limit_ns = launch.limit_ns;
    if (!is_warm_up())
        step_run(launch, asked);
}

/* Exchanges the sizes of the ranks' next grids, for the multi-grid group. */
extern "C" __global__ void muster_kernel_count_threads(step_launch launch)
{
    __shared__ uint64_t threads[MUSTER_WIRE_SEATS_MAX];
    const muster_device &d = launch.device;
    if (is_warm_up())
        return;
    request asked;
    asked.has_word = true;
    asked.word = launch.word;
    asked.call = MUSTER_WIRE_LAUNCH;
    asked.words = threads;
    const muster_code code = step_run(launch, asked);
    __syncthreads(); /* Makes the other lanes' stores to `threads` visible to the leader. */
    if (code != MUSTER_OK || !is_step_leader())
        return;
    uint64_t sum = 0;
    for (uint32_t seat = 0; seat < d.seats; sum += threads[seat++])
        if (seat == d.seat)
            d.state->threads_before = sum;
    d.state->threads_in_all = sum;
}

/* Makes a stamp that is later than `seen` and than all of this rank's stamps so far. The accesses
 * need no order: events that must be in order are ordered by their streams. */
static MUSTER_DEVICE uint64_t stamp_next(muster_detail_rank *shared,
                                         const muster_detail_channel *state, uint64_t time_ns,
                                         uint64_t seen)
{
    uint64_t release = load_device(&state->release_word);
    seen = larger(seen, is_release_taken(release) ? 0 : release);
    seen = larger(seen, load_device(&state->arrival));
    for (uint64_t floor = load_device(&shared->floor);;) {
        uint64_t stamp = muster_wire_stamp(time_ns, larger(seen, floor));
        uint64_t found = compare_swap_device(&shared->floor, floor, stamp);
        if (found == floor)
            return stamp;
        floor = found;
    }
}

extern "C" __global__ void muster_kernel_merge(merge_launch launch)
{
    *launch.stamp = stamp_next(launch.shared, launch.state, 0, *launch.stamp - 1);
}

extern "C" __global__ void muster_kernel_mark(mark_launch launch)
{
    uint64_t time_ns = timer_ns(launch.timer_scale) + load_device(launch.timer_offset);
    uint64_t stamp = stamp_next(launch.shared, launch.state, time_ns, 0);
    uint64_t number = add_device(&launch.shared->marks, 1) + 1;
    muster_wire_entry *entry = &launch.ring[number % launch.ring_length];
    /* Pairs with the acquire in the thread that waits for this mark, which then sees what the
     * stream wrote before it. The entry's own stores need no order, since it has a check word. */
    release();
    store_pair_if(true, &entry->stamp, stamp, time_ns);
    store_pair_if(true, &entry->number, number,
                  muster_wire_check(stamp, time_ns, number, launch.site));
    count_publish_newest(&launch.shared->marks, launch.count);
}

/* Looks for each probe's magic number, and makes its test write if it has one. See probe.c. */
extern "C" __global__ void muster_kernel_probe(probe_launch launch)
{
    for (uint32_t seat = threadIdx.x; seat < launch.seats; seat += blockDim.x) {
        probe *target = &launch.probes[seat];
        if (!target->word || load(target->word) != target->magic)
            continue;
        target->word = nullptr;
        store_if(target->cell != nullptr, target->cell, target->magic);
    }
    /* Orders the test writes before the host's stage_set() in probe.c, which pairs with stage_of()
     * in the inbox's owner. */
    release();
}

/* The GPU's half of estimate_take() in timer_thread.c. It finds the offset's lower bound. */
extern "C" __global__ void muster_kernel_timer_sample(timer_launch launch)
{
    constexpr int samples = 24;
    timer_exchange *exchange = launch.exchange;
    int64_t least = 0;
    for (int i = 0; i < samples; i++) {
        store(&exchange->gpu_ns, timer_ns(launch.scale));
        uint64_t host_ns = load(&exchange->host_ns);
        /* Never true: the branch keeps the timer from being read before the load. */
        if (host_ns == 0)
            continue;
        int64_t offset = (int64_t)(host_ns - timer_ns(launch.scale));
        least = i == 0 || offset > least ? offset : least;
    }
    uint64_t before_ns = timer_ns(launch.scale);
    uint64_t after_ns = before_ns;
    for (int tries = 0; tries < 100000 && after_ns == before_ns; tries++)
        after_ns = timer_ns(launch.scale);

    store(&exchange->least_offset_ns, (uint64_t)least);
    store(&exchange->tick_ns, after_ns - before_ns);
    /* Pairs with the acquire load in timer_thread.c. */
    release();
    store(&exchange->round, launch.round);
}

extern "C" __global__ void muster_kernel_word_set(word_launch launch)
{
    store_device(launch.word, launch.value);
}
