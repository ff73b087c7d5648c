/* The library's own kernels. One source for nvcc and hipcc, embedded as a module. */
#include <muster/device.h>

#include "gpu/kernels.h"

using namespace muster_detail;

/* Fails this rank, for a step whose turn has not come. If an earlier step has arrived and others
 * are missing there, they are to blame. */
static MUSTER_DEVICE void turn_give_up(const muster_device &d, muster_code cause,
                                       uint64_t timeout_ms)
{
    request asked;
    asked.arrives = false;
    asked.is_step = true;
    asked.can_conflict = false;
    asked.limit_ns = 0;
    asked.timeout_ms = timeout_ms;
    kept_lock nothing = {};
    if (!is_taken(load_device(&d.state->release_word)))
        run_as_team(one_thread(), d, asked, nothing);
    failure_report(d.state, cause | MUSTER_WIRE_ERROR_OWN_FAULT);
}

/* Waits until `count` steps are served, for a step that follows one on another stream. It needs no
 * fence: all that the steps pass each other goes by the channel lock. */
MUSTER_DEVICE_COLD void served_await(const muster_device &d, uint64_t count, uint64_t timeout_ms)
{
    const muster_wire_record *record = d.record;
    uint64_t moved_ms = uptime_ms(d.shared);
    for (uint64_t last = 0, now = 0; (now = load(&record->served)) < count; last = now) {
        /* Users' kernels may be queued ahead of the awaited step, so their arrivals count as
         * progress too. */
        now += load(&record->slot[0].generation) + load(&record->slot[1].generation);
        const uint64_t now_ms = uptime_ms(d.shared);
        moved_ms = now != last ? now_ms : moved_ms;
        const bool is_overdue = now_ms - moved_ms > lock_timeout_ms(d.shared);
        /* The wait is overdue, or the barrier is broken. If an agent has the lock, keep waiting,
         * since it has a deadline of its own. A hold has none, so an overdue wait does not wait for
         * one. In all other cases this rank fails here, so that this step does not arrive in the
         * place of an earlier step that has not run. */
        if (!is_overdue && !is_broken(d.shared) && !is_abandoned(d.shared))
            continue;
        const uint64_t release_word = load_device(&d.state->release_word);
        if (is_taken(release_word) && !(is_overdue && (release_word & MUSTER_DETAIL_HELD)))
            continue;
        turn_give_up(d, is_overdue ? MUSTER_E_TIMEOUT : MUSTER_E_BROKEN, timeout_ms);
        return;
    }
}

/* Stops the stream with an assert, whose text the driver prints. Nobody reads a step's muster_code,
 * so otherwise the work behind a failed wait would run on stale data, and every call would
 * succeed. */
static MUSTER_DEVICE void stream_stop(const muster_device &d)
{
    constexpr uint64_t text_timeout_ns = 2000000000;
    assert_text *line = (assert_text *)d.shared->assert_text;
    const uint64_t started_ns = timer_ns(d.timer_scale);
    store(&line->requester, (uint64_t)d.shared);
    bool is_written = false;
    while (!is_written && timer_ns(d.timer_scale) - started_ns < text_timeout_ns)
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
MUSTER_DEVICE_COLD void step_fail(const muster_device &d, muster_code code, bool awaits,
                                  bool reports_code)
{
    if (code == MUSTER_E_INVALID)
        failure_report(d.state, MUSTER_E_INVALID | MUSTER_WIRE_ERROR_OWN_FAULT);
    if ((awaits || code == MUSTER_E_INVALID) && !reports_code && !d.shared->recovers)
        stream_stop(d);
}

/* See kernels_warm_up(). */
static MUSTER_DEVICE bool is_warm_up()
{
    return blockDim.x == WARM_UP_THREADS;
}

/* A step has two warps. Its leader, which reports to the host, is the first thread. */
static MUSTER_DEVICE bool is_step_leader()
{
    return threadIdx.x == 0;
}

/* Whether another agent has the lock, or has failed and is still reporting that. A STEP_REPORT runs
 * only after all enqueued steps have got the lock. So if a hold has the lock now, those steps have
 * ended, and the report need not wait. These words carry no other data. */
static MUSTER_DEVICE bool is_in_the_way(const step_launch &launch)
{
    const muster_device &d = launch.device;
    const uint64_t generation_word = load_device(&d.state->generation_word);
    if (is_taken(generation_word))
        return launch.kind != STEP_REPORT ||
               !(load_device(&d.state->release_word) & MUSTER_DETAIL_HELD);
    return (generation_word & MUSTER_DETAIL_FAILED) && !load(&d.shared->liveness->device_error);
}

/* Counts a step as served. On a broken barrier steps are refused the lock, and so end in any order.
 * One of them may have stored a higher count first, and a parked rank's close waits for the
 * highest. */
static MUSTER_DEVICE void served_count(const muster_device &d)
{
    store(&d.record->served, add_device(&d.state->steps + unknown_zero(), 1) + 1);
    if (MUSTER_RARELY(must_stop_load(d)))
        count_publish_newest(&d.state->steps, &d.record->served);
}

/* Runs one step. Only the leader's warp gets the right muster_code. */
static MUSTER_DEVICE muster_code step_run(const step_launch &launch, request asked)
{
    const muster_device &d = launch.device;
    stream_order_keep();
    if (launch.after) {
        if (is_step_leader())
            served_await(d.state->device, launch.after, launch.timeout_ms);
        __syncthreads();
    }
    asked.is_step = true;
    asked.can_conflict = false;
    asked.timeout_ms = launch.timeout_ms;
    /* A store to host memory late in a kernel holds up the next kernel by microseconds. So a step
     * counts as served once it has the lock, and only the steps of host waits report their end. The
     * count is kept on the device, so that it is right in whatever order steps fail. */
    const bool is_counted = launch.is_counted && !launch.is_host_wait;

    /* The steps of all ranks' host waits share the card's stream, so none may wait for the lock. */
    muster_code code = MUSTER_PENDING;
    if (!launch.is_host_wait || !__syncthreads_or(is_step_leader() && is_in_the_way(launch))) {
        code = MUSTER_OK;
        if (asked.arrives || asked.awaits) {
            const auto code_keep = [&](const one_warp &, const channel_lock &,
                                       const wait_result &found) { code = found.code; };
            if (work_in_block(d, asked, code_keep))
                arrival_count(d, asked);
            if (is_counted && threadIdx.x == warp_size())
                served_count(d);
        }
    }
    if (launch.is_host_wait) /* The release below then covers the other lanes' stores. */
        __syncthreads();
    if (!is_step_leader())
        return code;

    if (MUSTER_RARELY(code > MUSTER_PENDING)) {
        step_fail(d.state->device, code, asked.awaits, launch.is_host_wait || launch.outcome);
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
extern "C" __global__ void muster_kernel_quick_wait(quick_launch quick)
{
    if (is_warm_up())
        return;
    const bool is_two_warps = blockDim.x == 2 * warp_size() && blockDim.y == 1 && blockDim.z == 1;
    const bool is_flat = threadIdx.y == 0 && threadIdx.z == 0;
    __builtin_assume(is_two_warps);
    __builtin_assume(is_flat);
    step_launch launch = {};
    muster_device &d = launch.device;
    d.flags = quick.flags;
    d.channel = quick.channel;
    d.seat = quick.seat;
    d.seats = min((uint32_t)quick.seats, warp_size());
    d.journal_length = 1U << quick.journal_shift;
    d.site = quick.site;
    d.label = quick.label;
    d.timer_offset = quick.timer_offset;
    d.shared = quick.shared;
    d.state = muster_detail_state(quick.shared, quick.channel);
    d.timer_scale = d.state->device.timer_scale;
    d.record = quick.record;
    d.journal = quick.journal;
    d.inboxes = quick.inboxes;
    d.inbox_stride = quick.inbox_stride;
    d.inbox_row = muster_wire_inbox_row(d.seats);
    launch.is_counted = quick.flags & QUICK_IS_COUNTED;
    launch.timeout_ms = quick.timeout_ms;
    step_run(launch, {});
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
    asked.is_broken = launch.is_broken;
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

extern "C" __global__ void muster_kernel_merge(merge_launch launch)
{
    *launch.stamp = stamp_next(launch.device, 0, *launch.stamp - 1);
}

extern "C" __global__ void muster_kernel_mark(muster_device d)
{
    mark_make(d);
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
