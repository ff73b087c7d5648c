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
 * arrive_and_poll() runs the last three, and unlocks. The end of the file puts the steps together
 * for a thread, a warp and a block, and grid.h does so for a grid.
 *
 * A lone warp pays some 2 ns for each instruction, and 10 for each branch. So the usual case runs
 * straight through, and all else is in lock.h and slow_path.h. A warp's branches depend only on
 * votes, on shuffles and on arguments. The compiler can then tell that its lanes stay together, and
 * otherwise guards each vote with one more branch. */
#ifndef MUSTER_DETAIL_AGENT_H
#define MUSTER_DETAIL_AGENT_H

#include <muster/detail/slow_path.h>

namespace muster_detail
{

/* Locks the channel, and makes this arrival's stamp. Only the first lane gets the times. */
template <class Team>
MUSTER_DEVICE channel_lock lock_take(const Team &team, const muster_device &d, const request &asked)
{
    constexpr uint64_t unusual =
        MUSTER_DETAIL_TAKEN | MUSTER_DETAIL_ARRIVED | MUSTER_DETAIL_DROPPED | MUSTER_DETAIL_FAILED;
    channel_lock lock = {};
    if (team.lane() == 0) {
        /* These accesses are in flight together. The loads carry no other data. */
        const lock_words got = lock_try(d.state, asked.can_conflict);
        const word_pair floor_and_stop = load_pair_device(&d.shared->floor);
        const uint64_t offset_ns = load_device(d.timer_offset);
        const uint64_t now_ns = timer_ns(d.timer_scale);
        lock = arrival_after(got, floor_and_stop.first, now_ns + offset_ns, now_ns);
        /* The bit sends the lock to lock_settle(). A taken release word has set it already. */
        if (is_verdict_due(got.generation) |
            (((uint32_t)((got.generation & unusual) >> 32) | (uint32_t)floor_and_stop.second) != 0))
            lock.stamp |= MUSTER_DETAIL_TAKEN;
    }
    team.sync();
    lock = { team.first(lock.generation_word), team.first(lock.release), team.first(lock.stamp),
             lock.time_ns, lock.arrived_ns };
    if (MUSTER_RARELY(!asked.arrives | asked.is_broken | !lock.is_held()))
        lock = lock_settle(team, d, asked, { lock.generation_word - 1, lock.release });
    return lock;
}

/* What a hold keeps between its waits: the lock of its last one, with that wait's release. */
struct kept_lock {
    uint32_t is_kept;  /* The same in all threads of the unit. */
    channel_lock last; /* Only in the team that waits. */
};

/* In place of lock_take(), for a team that has kept the lock. */
template <class Team>
MUSTER_DEVICE channel_lock lock_renew(const Team &team, const muster_device &d,
                                      const channel_lock &last)
{
    /* After so long, it costs next to nothing to read the clock's newest offset. That word carries
     * no other data. */
    constexpr uint64_t stale_ns = 100000;
    const uint64_t now_ns = timer_ns(d.timer_scale);
    const uint64_t offset_ns = load_device_if(now_ns - last.arrived_ns > stale_ns, d.timer_offset,
                                              last.time_ns - last.arrived_ns);
    return arrival_after({ last.generation_word, last.release }, 0, team.first(now_ns + offset_ns),
                         now_ns);
}

/* Pairs with acquire_polled() in the peers' agents, and with slot_read() on the host: whoever reads
 * a stamp that these threads store next also sees all that was written before. */
MUSTER_DEVICE void arrival_fence(const muster_device &d, const request &asked)
{
    if (asked.arrives && !(d.flags & MUSTER_DETAIL_RELAXED))
        release();
}

/* Each lane stores the arrival in the inbox of one seat from `first` on, and a lone thread in all.
 * Only this rank writes those words. A drop goes only into the record, where later waits look for
 * it. */
template <class Team>
MUSTER_DEVICE void stamp_push(const Team &team, const muster_device &d, const request &asked,
                              const channel_lock &lock, uint32_t first)
{
    uint32_t peer = first + team.lane();
#pragma unroll 1
    do {
        const bool does = lock.uses_inbox() & !asked.drops & (peer < d.seats);
        if (asked.has_word)
            store_if(does, inbox_word(d, peer, lock.generation_word, d.seat), asked.word);
        store_pair_if(does, inbox_cell(d, peer, lock.generation_word, d.seat), lock.stamp,
                      cell_check(lock.stamp, label_of(d, asked), asked.word));
    } while (Team::is_alone && ++peer < d.seats);
}

/* One thread writes the record's slot and the journal's entry, as slot_write() and entry_write() do
 * on the host. */
MUSTER_DEVICE void record_write(const muster_device &d, const request &asked,
                                const channel_lock &lock)
{
    const uint64_t label = label_of(d, asked);
    const bool has_payload = asked.has_word | (label != 0);
    const uint64_t stamp = lock.stamp | (has_payload ? MUSTER_WIRE_HAS_PAYLOAD : 0) |
                           (asked.drops ? MUSTER_WIRE_DROPS : 0);
    const uint64_t generation = lock.generation();
    muster_wire_slot *slot = &d.record->slot[(uint32_t)generation & 1];
    muster_wire_entry *entry = &d.journal[(uint32_t)generation & (d.journal_length - 1)];
    store_pair(&slot->stamp, stamp, generation);
    store_pair(&slot->generation, generation, muster_wire_check(stamp, 0, generation, d.site));
    store_pair(&entry->stamp, stamp, lock.time_ns);
    store_pair(&entry->number, generation,
               muster_wire_check(stamp, lock.time_ns, generation, d.site));
    store_pair_if(has_payload, &slot->payload.label, label, asked.word);
    store_if(has_payload, &slot->payload.checksum, muster_wire_checksum(stamp, label, asked.word));
}

/* For the metrics. Only the host reads the count. */
MUSTER_DEVICE void arrival_count(const muster_device &d, const request &asked)
{
    if (asked.arrives)
        increment_device(&d.shared->costs[asked.kind].count + unknown_zero());
}

/* What inbox_poll() found, the same in all lanes. */
struct inbox_result {
    uint32_t gap_ns; /* How many stamps lie between the last release and this one. */
    uint64_t value;
};

constexpr uint32_t no_release = ~0U;

/* Polls until every seat's stamp is above the last release. Such a stamp is of this generation: the
 * next one uses the other row, and no peer gets beyond that before this rank arrives again. The gap
 * is no_release if the polls run out, a seat has made another call, the rank must stop, or the last
 * release is over four seconds old.
 *
 * A lane polls one seat, and a lone thread four at a time. */
template <class Team>
MUSTER_DEVICE inbox_result inbox_poll(const Team &team, const muster_device &d,
                                      const request &asked, const channel_lock &lock)
{
    constexpr uint32_t at_once = Team::is_alone ? 4 : 1;
    inbox_result found = {};
    uint32_t first = team.lane();
#pragma unroll 1
    do {
        inbox_arrival seen[at_once];
        uint32_t must_stop;
        bool has_all;
        uint32_t polls = quick_polls;
#pragma unroll 1
        do {
#pragma unroll
            for (uint32_t i = 0; i < at_once; i++)
                seen[i] = inbox_read(d, asked, lock, first + i);
            must_stop = must_stop_load(d);
            has_all = true;
#pragma unroll
            for (uint32_t i = 0; i < at_once; i++)
                has_all &= seen[i].stamp > lock.release;
        } while (!team.all(has_all) & (--polls != 0));
#pragma unroll
        for (uint32_t i = 0; i < at_once; i++) {
            /* It wraps around if the seat is missing. */
            const uint64_t gap_ns = seen[i].stamp - lock.release - 1;
            const uint64_t misfit = seen[i].misfit(label_of(d, asked));
            const uint32_t is_unusual = (uint32_t)((gap_ns | misfit) >> 32 | misfit) | must_stop;
            found.gap_ns = max(found.gap_ns, is_unusual ? no_release : (uint32_t)gap_ns);
            found.value =
                arrival_take(d, asked, found.value, first + i, seen[i].stamp, seen[i].word);
        }
    } while (Team::is_alone && (found.gap_ns != no_release) & ((first += at_once) < d.seats));
    return { team.max32(found.gap_ns), value_reduce(team, asked, found.value) };
}

/* The steps after arrival_fence(), which the whole team must have run, as far as the usual case
 * goes. If the stamps were in the inbox, this has passed and unlocked. The first lane calls
 * on_arrival() while the peers' stamps are on their way. */
template <class Team, class OnArrival>
MUSTER_DEVICE wait_result arrive_and_poll(const Team &team, const muster_device &d,
                                          const request &asked, channel_lock lock,
                                          OnArrival on_arrival)
{
    const bool leads = team.lane() == 0;
    if (asked.arrives)
        stamp_push(team, d, asked, lock, 0);
    if (asked.arrives & leads & lock.is_held()) {
        record_write(d, asked, lock);
        on_arrival();
    }

    inbox_result seen = { no_release, 0 };
    const bool is_quick = lock.uses_inbox() & (Team::is_alone | (d.seats <= team.width()));
    if (asked.arrives && asked.awaits && team.all(is_quick))
        seen = inbox_poll(team, d, asked, lock);
    /* Pairs with arrival_fence() in the peers, whose earlier writes are then visible. */
    if (!(d.flags & MUSTER_DETAIL_RELAXED))
        acquire_polled();
    const bool passes = seen.gap_ns != no_release;
    const bool keeps = asked.keeps_lock & passes & !is_verdict_due(lock.generation_word);
    const uint64_t release = lock.release + 1 + seen.gap_ns;
    /* A hold takes its launch's id out of the lock. Another call of that launch is then refused,
     * and does not break the barrier as a conflict. */
    unlock_if(leads & passes, d.state, keeps ? taken_by_anyone : lock.generation_word,
              release | (keeps ? MUSTER_DETAIL_TAKEN | MUSTER_DETAIL_HELD : 0));
    return { release, seen.value, MUSTER_OK, passes, keeps };
}

/* All steps after arrival_fence(). Only the first lane needs the lock's times. The lock may be in
 * shared memory, where the slow path leaves it to save registers. */
template <class Team, class OnArrival>
MUSTER_DEVICE wait_result arrive_and_await(const Team &team, const muster_device &d,
                                           const request &asked, const channel_lock &lock,
                                           OnArrival on_arrival)
{
    const uint64_t generation_word = lock.generation_word;
    wait_result found = arrive_and_poll(team, d, asked, lock, on_arrival);
    if (!MUSTER_RARELY(team.any(!found.is_in_inbox | is_sampled(generation_word))))
        return found;

    if (!found.is_in_inbox) {
        /* The seats beyond a warp's lanes. */
#pragma unroll 1
        for (uint32_t first = team.width(); asked.arrives && !Team::is_alone && first < d.seats;
             first += team.width())
            stamp_push(team, d, asked, lock, first);
        found = finish_slowly(team, d, asked, lock);
    }
    if (asked.awaits & (team.lane() == 0) & (asked.arrives || lock.is_held()) &
        is_sampled(lock.generation_word) & (found.code == MUSTER_OK))
        cost_note(&d.shared->costs[asked.kind], timer_ns(d.timer_scale) - lock.arrived_ns);
    return found;
}

/* Gives what the caller of a wait gets. */
template <class Team>
MUSTER_DEVICE outcome outcome_make(const Team &team, const muster_device &d, const request &asked,
                                   const channel_lock &lock, const wait_result &found)
{
    outcome result = { (uint32_t)found.code, found.is_kept, found.value, 0, 0, 0, 0 };
    if (asked.wants_result) {
        const uint64_t waited_ns = team.first(timer_ns(d.timer_scale) - lock.arrived_ns);
        if (lock.is_held()) {
            result.generation = lock.generation();
            result.release = found.code == MUSTER_OK ? found.release : 0;
            result.arrival = lock.stamp;
            result.waited_ns = waited_ns;
        }
    }
    return result;
}

/* Running the steps as a thread, a warp or a block. All of its threads get the outcome. */

MUSTER_DEVICE one_warp this_warp()
{
    const uint32_t lane = thread_in_block() % warp_size();
    const uint32_t width = min(threads_in_block() - (thread_in_block() - lane), warp_size());
    return { lane, (uint32_t)warp_read(width, 0) };
}

/* For a block's first warp, and for its second if that is whole. */
MUSTER_DEVICE one_warp leading_warp()
{
    return { thread_in_block() % warp_size(), min(threads_in_block(), warp_size()) };
}

/* A thread or a warp takes the lock first and then fences, since a fence stalls its whole warp. */
template <class Team>
MUSTER_DEVICE outcome run_as_team(const Team &team, const muster_device &d, const request &asked,
                                  kept_lock &kept)
{
    team.sync();
    const channel_lock lock =
        kept.is_kept ? lock_renew(team, d, kept.last) : lock_take(team, d, asked);
    arrival_fence(d, asked);
    const wait_result found =
        arrive_and_await(team, d, asked, lock, [&] { arrival_count(d, asked); });
    team.sync();
    kept.last = lock;
    kept.last.release = found.release;
    return outcome_make(team, d, asked, lock, found);
}

/* What a block's warps pass each other in shared memory. A __syncthreads() lies between each
 * field's reads and its next write. */
struct block_shared {
    alignas(16) channel_lock lock;
    outcome result;
    uint64_t gathered;
};

MUSTER_DEVICE block_shared &this_block_shared()
{
    __shared__ block_shared block;
    return block;
}

/* Whether a second warp takes the lock while the first fences, so that the lock costs no time. */
MUSTER_DEVICE bool can_overlap(const muster_device &d)
{
    return (threads_in_block() >= 2 * warp_size()) & !(d.flags & MUSTER_DETAIL_RELAXED);
}

/* Runs the agent in a block that has just started or synchronized. The first warp arrives and
 * waits, and calls on_end(team, lock, found). One thread gets true, and is to count the arrival. */
template <class OnEnd>
MUSTER_DEVICE bool work_in_block(const muster_device &d, const request &asked, OnEnd on_end)
{
    block_shared &block = this_block_shared();
    const uint32_t thread = thread_in_block();
    const one_warp team = leading_warp();
    const bool arrives = warp_all(thread < warp_size());
    const bool locks = warp_all(thread / warp_size() == can_overlap(d));
    if (arrives)
        arrival_fence(d, asked);
    if (locks) {
        const channel_lock lock = lock_take(team, d, asked);
        if (team.lane() == 0)
            block.lock = lock;
    }
    __syncthreads();
    const bool counts = locks && team.lane() == 0 && block.lock.is_held();
    if (arrives) {
        /* The index is 0. If the compiler knew, it would keep the lock in slower registers. */
        const channel_lock &lock = (&block)[thread >> 16].lock;
        on_end(team, lock, arrive_and_await(team, d, asked, lock, [] {}));
    }
    return counts;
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

/* The first warp passes its outcome to the block through shared memory, which is faster than a
 * __syncthreads() with a vote. */
MUSTER_DEVICE void outcome_send(const one_warp &team, const request &asked, const outcome &result)
{
    if (team.lane() == 0)
        outcome_copy(asked, result, this_block_shared().result);
}

MUSTER_DEVICE outcome outcome_receive(const request &asked)
{
    outcome result = {};
    __syncthreads();
    outcome_copy(asked, this_block_shared().result, result);
    return result;
}

MUSTER_DEVICE bool block_work(const muster_device &d, const request &asked)
{
    return work_in_block(
        d, asked, [&](const one_warp &team, const channel_lock &lock, const wait_result &found) {
            outcome_send(team, asked, outcome_make(team, d, asked, lock, found));
        });
}

/* The same for a plain wait, as a function that all such waits of a kernel share. A second wait
 * then adds little code, and finds it in the cache. The count stays with the caller: if a kernel's
 * only accesses to global memory are in a divergent branch, nvcc makes each of them longer. */
MUSTER_DEVICE_COLD uint32_t plain_block_work(muster_device d)
{
    request asked;
    asked.kind = MUSTER_KIND_BLOCK;
    asked.can_conflict = has_other_blocks();
    return block_work(d, asked);
}

MUSTER_DEVICE outcome run_as_block(const muster_device &d, const request &asked, kept_lock &kept)
{
    __syncthreads();
    if (asked.keeps_lock) {
        const one_warp team = leading_warp();
        if (warp_all(thread_in_block() < warp_size()))
            outcome_send(team, asked, run_as_team(team, d, asked, kept));
    } else if (asked.is_plain() ? plain_block_work(d) : block_work(d, asked)) {
        arrival_count(d, asked);
    }
    return outcome_receive(asked);
}

} // namespace muster_detail

#endif
