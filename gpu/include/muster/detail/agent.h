/* The release path of every GPU wait, from top to bottom. Not for direct use.
 *
 * An agent is the device code that arrives and waits for a rank. Its steps:
 *
 *   lock_take()       locks the channel, which gives the generation, and makes the stamp
 *   arrival_fence()   makes the rank's earlier writes visible
 *   stamp_push()      stores the stamp in each peer's inbox
 *   record_write()    stores it in the record and the journal
 *   inbox_poll()      polls the rank's own inbox
 *
 * arrive_and_await() runs the last three, and unlocks. The end of the file puts the steps together
 * for a thread, a warp and a block, and grid.h does so for a grid.
 *
 * A lone warp pays some 4 ns for each instruction and 15 for each branch. So the usual case runs
 * straight through, and all else is in slow_path.h. */
#ifndef MUSTER_DETAIL_AGENT_H
#define MUSTER_DETAIL_AGENT_H

#include <muster/detail/slow_path.h>

namespace muster_detail
{

/* How many polls a wait makes before it takes the slow path: some 20 us in device memory. */
constexpr uint32_t quick_polls = 128;

/* Ranks in lockstep never wait long enough to check the verdict, and would miss an abort. So they
 * also check it every 256 generations. */
MUSTER_DEVICE bool is_verdict_due(uint64_t generation_word)
{
    return (uint32_t)generation_word % 256 == 0;
}

/* Timing a wait costs half as much as the wait, so agents time one generation in 64. A hash picks
 * them, so that the sample does not fall in step with a period in the job. Generation 1 is always
 * timed. */
MUSTER_DEVICE bool is_sampled(uint64_t generation)
{
    return ((uint32_t)generation - 1) * 0x9e3779b9U >> 26 == 0;
}

MUSTER_DEVICE bool has_payload(const muster_device &d, const request &asked)
{
    return asked.has_word || d.label != 0;
}

/* The arrival that follows the generation and release in `last`. */
MUSTER_DEVICE channel_lock arrival_after(const muster_device &d, const request &asked,
                                         lock_words last, uint64_t floor, uint64_t now_ns,
                                         uint64_t offset_ns)
{
    const uint64_t stamp = muster_wire_stamp(now_ns + offset_ns, larger(last.release, floor)) |
                           (has_payload(d, asked) ? MUSTER_WIRE_HAS_PAYLOAD : 0) |
                           (asked.drops ? MUSTER_WIRE_DROPS : 0);
    return { last.generation + 1, last.release, stamp, now_ns + offset_ns, now_ns };
}

/* Locks the channel, and makes this arrival's stamp. Only the first lane's result counts. Agents of
 * two launches get the lock one after the other. Two units of one launch would each arrive for the
 * whole rank while the other is still at work. That is a conflict, and breaks the barrier. */
template <class Team>
MUSTER_DEVICE channel_lock lock_take(const Team &team, const muster_device &d, const request &asked)
{
    constexpr uint64_t unusual =
        MUSTER_DETAIL_TAKEN | MUSTER_DETAIL_ARRIVED | MUSTER_DETAIL_DROPPED | MUSTER_DETAIL_FAILED;
    const bool leads = team.lane() == 0;
    uint64_t since_ms = 0;
    lock_words got;
    uint64_t offset_ns;
    uint64_t floor;
#pragma unroll 1
    for (;;) {
        /* These accesses are in flight together, and none needs an order: see unlock_if(). */
        offset_ns = load_device(d.timer_offset);
        floor = load_device(&d.shared->floor);
        const uint32_t must_stop = (uint32_t)load_device(&d.shared->must_stop);
        got = {};
        if (leads)
            got = { swap_device(&d.state->generation_word,
                                asked.can_conflict ? taken_by_launch() : taken_by_anyone),
                    or_device(&d.state->release_word, MUSTER_DETAIL_TAKEN) };
        const bool is_usual = asked.arrives & !asked.checks_verdict & !must_stop &
                              !((got.generation & unusual) | (got.release & MUSTER_DETAIL_TAKEN)) &
                              !is_verdict_due(got.generation);
        if (!MUSTER_RARELY(team.any(leads & !is_usual)))
            break;
        const lock_answer answer = lock_check(team, d, asked, got, must_stop, since_ms);
        if (answer == MUSTER_PENDING)
            continue;
        if (is_device_error(answer) & leads)
            failure_report(d.state, answer);
        if (answer != MUSTER_OK)
            got = { MUSTER_DETAIL_TAKEN, (uint64_t)refusal_code(asked, answer) };
        break;
    }
    if (asked.arrives)
        return arrival_after(d, asked, got, floor, timer_ns(d.timer_scale), offset_ns);
    /* arrival_keep() stored these two, and lock_check() has acquired them. */
    return { got.generation & ~MUSTER_DETAIL_ARRIVED, got.release, load_device(&d.state->arrival),
             0, load_device(&d.state->arrived_ns) };
}

/* What a hold keeps between its waits: the lock of its last one, with that wait's release. */
struct kept_lock {
    bool is_kept;      /* The same in all threads of the unit. */
    channel_lock last; /* Only in the team that waits. */
};

/* In place of lock_take(), for a team that has kept the lock. */
template <class Team>
MUSTER_DEVICE channel_lock lock_renew(const Team &team, const muster_device &d,
                                      const request &asked, const channel_lock &last)
{
    /* After so long, it costs next to nothing to read the clock's newest offset. */
    constexpr uint64_t stale_ns = 100000;
    const uint64_t now_ns = team.first(timer_ns(d.timer_scale));
    uint64_t offset_ns = last.time_ns - last.arrived_ns;
    if (MUSTER_RARELY(now_ns - last.arrived_ns > stale_ns))
        offset_ns = team.first(load_device(d.timer_offset)); /* It carries no other data. */
    return arrival_after(d, asked, { last.generation_word, last.release }, 0, now_ns, offset_ns);
}

/* Pairs with acquire_polled() in the peers' agents, and with slot_read() on the host: whoever reads
 * a stamp that these threads store next also sees all that was written before. */
MUSTER_DEVICE void arrival_fence(const muster_device &d, const request &asked)
{
    if (asked.arrives && !(d.flags & MUSTER_DETAIL_RELAXED))
        release();
}

/* Each lane stores the stamp in the inbox of one seat, and a lone thread in all. Only this rank
 * writes those words. A drop goes only into the record, where later waits look for it. */
template <class Team>
MUSTER_DEVICE void stamp_push(const Team &team, const muster_device &d, const request &asked,
                              const channel_lock &lock)
{
    uint32_t peer = team.lane();
#pragma unroll 1
    do {
        store_if(lock.is_held() & !lock.is_by_record() & !asked.drops & (peer < d.seats),
                 inbox_stamp(d, peer, lock.generation_word, d.seat), lock.stamp);
    } while (Team::is_alone && ++peer < d.seats);
}

/* Writes the record's slot and the journal's entry, while the peers' stamps are on their way. It
 * does on the device what slot_write() and entry_write() do on the host. Four lanes store a pair of
 * words each, so that the slot and the entry each take one write to host memory. */
template <class Team>
MUSTER_DEVICE void record_write(const Team &team, const muster_device &d, const channel_lock &lock)
{
    uint32_t first = 0;
#pragma unroll 1
    do {
        const uint64_t stamp = lock.stamp;
        const uint64_t generation = lock.generation();
        uint64_t *slot = &d.record->slot[generation & 1].stamp;
        uint64_t *entry = &d.journal[(uint32_t)generation & (d.journal_length - 1)].stamp;
        const uint32_t pair = first + team.lane();
        const bool is_entry = pair & 2;
        const bool is_second = pair & 1;
        const uint64_t time_ns = is_entry ? lock.time_ns : 0;
        const uint64_t check = muster_wire_check(stamp, time_ns, generation, d.site);
        store_pair_if(pair < 4, (is_entry ? entry : slot) + 2 * is_second,
                      is_second ? generation : stamp,
                      is_second  ? check
                      : is_entry ? time_ns
                                 : generation);
    } while ((first += team.width()) < 4);
}

/* For the metrics. Only the host reads the count. */
MUSTER_DEVICE void arrival_count(bool does, const muster_device &d, const request &asked)
{
    count_if(does & asked.arrives, &d.shared->costs[asked.kind].count + unknown_zero());
}

/* Gives the largest stamp once every seat's is above the last release. Such a stamp is of this
 * generation: the next one uses the other slot, and no peer gets beyond that before this rank
 * arrives again. A result with a flag set leaves the wait to the slow path: an arrival has a
 * payload, the rank must stop, or the polls have run out.
 *
 * A lane polls one seat, and a lone thread four at a time. The loop ends on a vote, which keeps a
 * warp together. */
template <class Team>
MUSTER_DEVICE uint64_t inbox_poll(const Team &team, const muster_device &d,
                                  const channel_lock &lock)
{
    constexpr uint32_t at_once = Team::is_alone ? 4 : 1;
    uint32_t first = team.lane();
    uint64_t largest = 0;
#pragma unroll 1
    for (uint32_t polls = 0; polls < quick_polls; polls++) {
        uint64_t seen[at_once];
        const uint64_t stops = load_device(&d.shared->must_stop); /* It carries no other data. */
#pragma unroll
        for (uint32_t i = 0; i < at_once; i++)
            seen[i] = poll(own_inbox_stamp(d, lock.generation_word, first + i));
        bool has_all = true;
#pragma unroll
        for (uint32_t i = 0; i < at_once; i++)
            has_all &= (seen[i] & MUSTER_WIRE_STAMP_MASK) > lock.release;
        if (!team.all(has_all))
            continue;
#pragma unroll
        for (uint32_t i = 0; i < at_once; i++)
            largest = larger(largest, seen[i] | stops << 62);
        if (!Team::is_alone || (first += at_once) >= d.seats)
            return team.max(largest);
    }
    return ~0ULL;
}

/* Before an unlock with the arrival still to be awaited: keeps what that wait needs. */
template <class Team>
MUSTER_DEVICE void arrival_keep(const Team &team, const muster_device &d, const channel_lock &lock)
{
    team.sync();
    if (team.lane() == 0) {
        store_device(&d.state->arrival, lock.stamp & MUSTER_WIRE_STAMP_MASK);
        store_device(&d.state->arrived_ns, lock.arrived_ns);
        /* Pairs with acquire_device() in lock_check(), by way of the lock. */
        release_device();
    }
}

/* All that inbox_poll() does not finish. */
template <class Team>
MUSTER_DEVICE slow_result finish_slowly(const Team &team, const muster_device &d,
                                        const request &asked, const channel_lock &lock)
{
    if (asked.arrives)
        arrival_complete(team, d, asked, lock);
    if (asked.drops)
        return { lock.release, 0, MUSTER_DETAIL_DROPPED, 0 };
    slow_result found = { lock.release, 0, MUSTER_DETAIL_ARRIVED, 0 };
    if (asked.awaits)
        found = await_any(team, d, asked, lock);
    if ((!asked.awaits || asked.limit_ns != no_limit) && (found.flags & MUSTER_DETAIL_ARRIVED))
        arrival_keep(team, d, lock);
    if (found.error && team.lane() == 0) {
        /* The verdict's text names this timeout. failure_report() publishes the store. */
        if (asked.is_step)
            store(&d.record->failed_after_ms, asked.timeout_ms);
        failure_report(d.state, found.error);
    }
    return found;
}

/* All steps after arrival_fence(), which the whole team must have run. Its lanes have the same
 * `lock`, except that only the first needs arrived_ns. was_kept: the lock is a hold's already.
 * on_arrival() runs while the peers' stamps are on their way. */
template <class Team, class OnArrival>
MUSTER_DEVICE wait_result arrive_and_await(const Team &team, const muster_device &d,
                                           const request &asked, const channel_lock &lock,
                                           bool was_kept, OnArrival on_arrival)
{
    const bool leads = team.lane() == 0;
    if (asked.arrives)
        stamp_push(team, d, asked, lock);
    if (MUSTER_RARELY(!lock.is_held()))
        return { 0, 0, (muster_code)lock.release, false, false };
    if (asked.arrives)
        record_write(team, d, lock);
    on_arrival();

    const bool is_usual = asked.awaits & !has_payload(d, asked) & !asked.arrivals &
                          (asked.limit_ns == no_limit) & !lock.is_by_record() &
                          (Team::is_alone | (d.seats <= team.width()));
    wait_result found = { is_usual ? inbox_poll(team, d, lock) : ~0ULL, 0, MUSTER_OK, true,
                          asked.keeps_lock && !is_verdict_due(lock.generation_word) };
    uint64_t flags = 0;
    if (MUSTER_RARELY(found.release > MUSTER_WIRE_STAMP_MASK)) {
        const slow_result slow = finish_slowly(team, d, asked, lock);
        const bool is_pending =
            asked.awaits && asked.limit_ns != no_limit && (slow.flags & MUSTER_DETAIL_ARRIVED);
        flags = slow.error ? MUSTER_DETAIL_FAILED : slow.flags;
        found = { slow.release, slow.value,
                  slow.error   ? MUSTER_E_BROKEN
                  : is_pending ? MUSTER_PENDING
                               : MUSTER_OK,
                  false, false };
    } else if (!(d.flags & MUSTER_DETAIL_RELAXED)) {
        /* Pairs with arrival_fence() in the peers, whose earlier writes are then visible. */
        acquire_polled();
    }

    /* A hold takes its launch's id out of the lock. Another call of that launch is then refused,
     * and does not break the barrier as a conflict. */
    const uint64_t generation_word = lock.generation_word | flags;
    unlock_if(leads & !(was_kept & found.is_kept), d.state,
              found.is_kept ? taken_by_anyone : generation_word,
              found.release | (found.is_kept ? MUSTER_DETAIL_TAKEN | MUSTER_DETAIL_HELD : 0));
    if (MUSTER_RARELY(asked.awaits & is_sampled(generation_word) & (found.code == MUSTER_OK)) &&
        leads)
        cost_note(&d.shared->costs[asked.kind], timer_ns(d.timer_scale) - lock.arrived_ns);
    return found;
}

/* Gives what the caller of a wait gets, and updates what a hold keeps. */
template <class Team>
MUSTER_DEVICE outcome wait_conclude(const Team &team, const muster_device &d, const request &asked,
                                    const channel_lock &lock, const wait_result &found,
                                    kept_lock &kept)
{
    outcome result = { (uint32_t)found.code, found.is_kept, found.value, 0, 0, 0, 0 };
    if (asked.wants_result && lock.is_held()) {
        result.generation = lock.generation();
        result.release = found.code == MUSTER_OK ? found.release : 0;
        result.arrival = lock.stamp & MUSTER_WIRE_STAMP_MASK;
        result.waited_ns = team.first(timer_ns(d.timer_scale) - lock.arrived_ns);
    }
    kept.last = lock;
    kept.last.release = found.release;
    return result;
}

/* Running the steps as a thread, a warp or a block. All of its threads get the outcome. */

MUSTER_DEVICE uint32_t thread_in_block()
{
    return (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
}

MUSTER_DEVICE uint32_t threads_in_block()
{
    return blockDim.x * blockDim.y * blockDim.z;
}

MUSTER_DEVICE one_warp this_warp()
{
    uint32_t lane = thread_in_block() % warp_size();
    return { lane, min(threads_in_block() - (thread_in_block() - lane), warp_size()) };
}

/* A thread or a warp takes the lock first and then fences, since a fence stalls its whole warp. */
template <class Team>
MUSTER_DEVICE outcome run_as_team(const Team &team, const muster_device &d, const request &asked,
                                  kept_lock &kept)
{
    channel_lock lock = {};
    team.sync();
    if (kept.is_kept) {
        lock = lock_renew(team, d, asked, kept.last);
    } else {
        lock = lock_take(team, d, asked);
        team.sync();
        lock = { team.first(lock.generation_word), team.first(lock.release), team.first(lock.stamp),
                 team.first(lock.time_ns),
                 asked.keeps_lock ? team.first(lock.arrived_ns) : lock.arrived_ns };
    }
    arrival_fence(d, asked);
    const wait_result found = arrive_and_await(team, d, asked, lock, kept.is_kept,
                                               [&] { arrival_count(team.lane() == 0, d, asked); });
    team.sync();
    return wait_conclude(team, d, asked, lock, found, kept);
}

/* What a block's warps pass each other in shared memory. A __syncthreads() lies between each
 * field's reads and its next write. */
struct block_shared {
    muster_device device;
    channel_lock lock;
    outcome result;
    uint64_t gathered;
};

MUSTER_DEVICE block_shared &this_block_shared()
{
    __shared__ block_shared block;
    return block;
}

/* The two halves of a block's plain wait, as functions that all such waits of a kernel share. They
 * read the handle from shared memory as they need it, which saves registers. */
MUSTER_DEVICE_COLD void block_lock_take(one_warp team, muster_device d, bool can_conflict)
{
    /* Working this out again spares the caller two registers between its waits. */
    d.state = muster_detail_state(d.shared, d.channel);
    block_shared &block = this_block_shared();
    if (team.lane() == 0) {
        block.device.flags = d.flags;
        block.device.label = d.label;
        block.device.site = d.site;
    }
    /* The words after these never change. Their load is in flight together with the lock. */
    constexpr uint32_t words = sizeof d / sizeof(uint32_t);
    const uint32_t *from = (const uint32_t *)&d.state->device;
    uint32_t index = MUSTER_DETAIL_CALL_WORDS + team.lane();
    uint32_t word = from[min(index, words - 1)];
    request asked;
    asked.can_conflict = can_conflict;
    const channel_lock lock = lock_take(team, d, asked);
    if (team.lane() == 0)
        block.lock = lock;
#pragma unroll 1
    while (index < words) {
        memcpy((uint32_t *)&block.device + index, &word, sizeof word);
        index += team.width();
        if (index < words)
            word = from[index];
    }
}

template <muster_kind kind> MUSTER_DEVICE_COLD wait_result block_arrive_and_await(one_warp team)
{
    const block_shared &block = this_block_shared();
    request asked;
    asked.kind = kind;
    return arrive_and_await(team, block.device, asked, block.lock, false, [] {});
}

/* Runs the agent in a block that has just started or synchronized. The first warp fences while the
 * second, if there is one, takes the lock, after which its first thread calls on_lock(). The first
 * warp then arrives and waits, and calls on_end(team, lock, found).
 *
 * The votes tell the compiler that whole warps take a branch, which makes their code much
 * shorter. */
template <class OnLock, class OnEnd>
MUSTER_DEVICE void work_in_block(const muster_device &d, const request &asked,
                                 const kept_lock &kept, OnLock on_lock, OnEnd on_end)
{
    block_shared &block = this_block_shared();
    const uint32_t warp = thread_in_block() / warp_size();
    const one_warp team = { thread_in_block() % warp_size(), min(threads_in_block(), warp_size()) };
    const bool leads = team.lane() == 0;
    const bool arrives = warp_all(warp == 0);
    const bool locks = warp_all(warp == (threads_in_block() >= 2 * warp_size()));
    const bool shares_code = asked.arrives && asked.awaits && !asked.has_word && !asked.arrivals &&
                             !asked.is_step && !asked.keeps_lock;

    channel_lock lock = {};
    if (kept.is_kept & arrives)
        lock = lock_renew(team, d, asked, kept.last);
    if (arrives)
        arrival_fence(d, asked);
    if (!kept.is_kept) {
        if (locks && shares_code) {
            block_lock_take(team, d, asked.can_conflict);
        } else if (locks) {
            lock = lock_take(team, d, asked);
            if (leads) {
                block.lock = lock;
                on_lock();
            }
        }
        __syncthreads();
        lock = block.lock;
    }
    if (arrives)
        on_end(team, lock,
               !shares_code ? arrive_and_await(team, d, asked, lock, kept.is_kept, [] {})
               : asked.kind == MUSTER_KIND_GRID ? block_arrive_and_await<MUSTER_KIND_GRID>(team)
                                                : block_arrive_and_await<MUSTER_KIND_BLOCK>(team));
    if (locks)
        arrival_count(leads & (kept.is_kept || block.lock.is_held()),
                      shares_code ? block.device : d, asked);
}

/* Copies only what the caller asked for, since each word costs an instruction. */
MUSTER_DEVICE void outcome_copy(const request &asked, const outcome &from, outcome &to)
{
    if (asked.wants_result)
        to = from;
    to.code = from.code;
    if (asked.keeps_lock)
        to.is_kept = from.is_kept;
    if (asked.op != reduce_none)
        to.value = from.value;
}

/* As work_in_block(), and all threads get the outcome. Going through shared memory is faster than a
 * __syncthreads() with a vote. */
template <class OnEnd>
MUSTER_DEVICE outcome run_in_block(const muster_device &d, const request &asked, kept_lock &kept,
                                   OnEnd on_end)
{
    block_shared &block = this_block_shared();
    work_in_block(
        d, asked, kept, [] {},
        [&](const one_warp &team, const channel_lock &lock, const wait_result &found) {
            on_end(team, lock, found);
            const outcome result = wait_conclude(team, d, asked, lock, found, kept);
            if (team.lane() == 0)
                outcome_copy(asked, result, block.result);
        });
    outcome result = {};
    __syncthreads();
    outcome_copy(asked, block.result, result);
    return result;
}

MUSTER_DEVICE outcome run_as_block(const muster_device &d, const request &asked, kept_lock &kept)
{
    __syncthreads();
    return run_in_block(d, asked, kept,
                        [](const one_warp &, const channel_lock &, const wait_result &) {});
}

} // namespace muster_detail

#endif
