/* How a whole grid waits. Its blocks gather by adding to one word, and the last to get there is the
 * agent, which signals the others when it has passed. So the gather is also the start of the
 * arrival, and no block waits twice. Not for direct use. */
#ifndef MUSTER_DETAIL_GRID_H
#define MUSTER_DETAIL_GRID_H

#include <muster/detail/agent.h>

namespace muster_detail
{

MUSTER_DEVICE uint64_t block_in_grid()
{
    return ((uint64_t)blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
}

MUSTER_DEVICE uint64_t blocks_in_grid()
{
    return (uint64_t)gridDim.x * gridDim.y * gridDim.z;
}

/* The gather word. From the lowest bit: the blocks that have come so far (24 bits), the count of
 * completed gathers (8), a bit for that count to carry into, the poisoned bit, and a sum of hashed
 * launch ids (30).
 *
 * Each block adds step(). Block 0's step is such that the blocks and the sum are back at 0 once all
 * blocks have added theirs, and the gather is then whole. So nothing is ever reset, and a sum that
 * is not 0 shows that two grids have mixed. A poisoned gather has failed for good, and never
 * completes. */
struct gather {
    uint64_t word;

    static constexpr uint64_t one_whole = 1ULL << 24;
    static constexpr uint64_t carry = 1ULL << 32;
    static constexpr uint64_t poisoned = 1ULL << 33;

    MUSTER_DEVICE static uint64_t step()
    {
        uint64_t each = 1 + ((launch_id() * 0x9e3779b97f4a7c15ULL) & ~(2 * poisoned - 1));
        return block_in_grid() == 0 ? one_whole - (blocks_in_grid() - 1) * each : each;
    }
    MUSTER_DEVICE bool is_whole() const
    {
        return word % one_whole == 0;
    }
    MUSTER_DEVICE uint64_t count() const
    {
        return word / one_whole & 0xff;
    }
    MUSTER_DEVICE bool mixes_grids(gather before) const
    {
        return is_whole() ? word >= 2 * poisoned : count() != before.count();
    }
};

/* The agent's signal to the other blocks. From the lowest bit: the count of completed gathers plus
 * one (9 bits), the code (5), whether the stamps are in the inbox (1), the generation's parity (1),
 * and the low 48 bits of the previous generation's release.
 *
 * Passing on what the agent has acquired takes a fence. It is faster for each block to read the
 * peers' stamps for itself, so blocks do that unless they need more than the code. */
struct grid_signal {
    uint64_t word;

    MUSTER_DEVICE static grid_signal of(uint64_t count, muster_code code)
    {
        return { (count + 1) | (uint64_t)code << 9 };
    }
    MUSTER_DEVICE grid_signal pointing_at(const channel_lock &lock) const
    {
        return { word | 1 << 14 | (lock.generation_word & 1) << 15 | lock.release << 16 };
    }
    MUSTER_DEVICE bool is_of(uint64_t count) const
    {
        return (word & 0x1ff) == count + 1;
    }
    MUSTER_DEVICE muster_code code() const
    {
        return (muster_code)(word >> 9 & 0x1f);
    }
    MUSTER_DEVICE bool points_at_inbox() const
    {
        return word >> 14 & 1;
    }
    MUSTER_DEVICE uint64_t parity() const
    {
        return word >> 15 & 1;
    }
    /* How far above the previous release the stamps lie at most, if inbox_poll() found them. */
    static constexpr uint64_t reach_ns = 1ULL << 32;

    /* Whether the stamp is of the signalled generation. Only 48 bits are compared, so a stamp that
     * is a multiple of 78 hours older is accepted too. The block then misses an acquire, but the
     * agent has still seen every arrival. */
    MUSTER_DEVICE bool covers(uint64_t stamp) const
    {
        return (stamp - (word >> 16) - 1) << 16 >> 16 < reach_ns;
    }
};

MUSTER_DEVICE void gather_poison(const muster_device &d)
{
    or_device(&d.state->gathered, gather::poisoned);
    failure_report(d.state, MUSTER_E_INVALID | MUSTER_WIRE_ERROR_OWN_FAULT);
}

/* For a block that has waited long for the signal. If the grid can never gather (a block has
 * exited, or is not resident), this poisons the gather, so that no later block can still
 * succeed. */
MUSTER_DEVICE_COLD grid_signal signal_await_slow(muster_detail_channel *state, uint64_t count)
{
    constexpr uint32_t polls_for_each_check = 1024;
    const muster_detail_rank *shared = state->device.shared;
    /* The first reading of the uptime may be old, so the time counts from the next one. */
    uint64_t first_ms = 0;
    uint64_t since_ms = 0;
    for (uint32_t polls = 1;; polls++) {
        grid_signal signal = { load_device(&state->signal) };
        if (signal.is_of(count))
            return signal;
        if (polls % polls_for_each_check != 0)
            continue;

        const gather now = { load_device(&state->gathered) };
        if (now.word & gather::poisoned) {
            /* Pairs with the fence of a block that passed, and then poisoned the next gather. */
            acquire_device();
            signal = { load_device(&state->signal) };
            return signal.is_of(count) ? signal : grid_signal::of(count, MUSTER_E_BROKEN);
        }
        const uint64_t now_ms = uptime_ms(shared);
        first_ms = first_ms ? first_ms : now_ms;
        since_ms = since_ms > first_ms ? since_ms : now_ms;
        /* Once the grid has gathered, its agent has a deadline and will signal, so this block
         * allows much longer. The timeouts carry no other data. */
        const bool has_gathered = now.count() == count;
        const uint64_t timeout_ms =
            has_gathered ? 2 * lock_timeout_ms(shared) : load(&shared->first_record->timeout_ms);
        const bool is_overdue = now_ms - since_ms >= timeout_ms;
        if ((is_overdue || (!has_gathered && (is_broken(shared) || is_abandoned(shared)))) &&
            compare_swap_device(&state->gathered, now.word, now.word | gather::poisoned) ==
                now.word)
            failure_report(state, (is_overdue ? MUSTER_E_TIMEOUT : MUSTER_E_BROKEN) |
                                      MUSTER_WIRE_ERROR_OWN_FAULT);
    }
}

MUSTER_DEVICE bool needs_only_stamps(const request &asked)
{
    return asked.arrives && !asked.wants_result && !asked.has_word && !asked.arrivals;
}

/* Waits for the agent's signal. The first warp of every block but the last calls this. */
MUSTER_DEVICE outcome signal_await(const muster_device &d, const request &asked, uint64_t count)
{
    const one_warp team = this_warp();
    /* Reading the stamps of both parities along with the signal saves a round trip, unless they lie
     * in host memory. */
    const bool reads_ahead = needs_only_stamps(asked) && (d.flags & MUSTER_DETAIL_DEVICE_INBOX);
    uint64_t even = 0;
    uint64_t odd = 0;
    grid_signal signal;
#pragma unroll 1
    for (uint32_t polls = 0;; polls++) {
        signal = { load_device(&d.state->signal) };
        if (reads_ahead) {
            even = poll(own_inbox_stamp(d, 0, team.lane()));
            odd = poll(own_inbox_stamp(d, 1, team.lane()));
        }
        if (team.all(signal.is_of(count)))
            break;
        if (MUSTER_RARELY(polls == quick_polls)) {
            signal = { team.first(team.lane() == 0 ? signal_await_slow(d.state, count).word : 0) };
            even = odd = 0;
            break;
        }
    }
    outcome result = {};
    if (signal.points_at_inbox()) {
        /* The agent has seen these stamps, and they stay until this block has arrived again. This
         * rank's own stamp is among them, and acquiring it makes the writes of the grid's other
         * blocks visible. */
        uint64_t stamp = signal.parity() ? odd : even;
#pragma unroll 1
        for (uint32_t polls = 0; !team.all(stamp && signal.covers(stamp)); polls++) {
            stamp = poll(own_inbox_stamp(d, signal.parity(), team.lane()));
            if (MUSTER_RARELY(polls == 1U << 24)) { /* Something has overwritten the inbox. */
                gather_poison(d);
                return failed(MUSTER_E_BROKEN);
            }
        }
        /* Pairs with arrival_fence() in every rank. */
        acquire_polled();
        return result;
    }
    /* Pairs with release_device() in signal_send_slow(). */
    acquire_device();
    team.sync();
    if (asked.wants_result || asked.op != reduce_none)
        outcome_copy(asked, d.state->outcome, result);
    result.code = signal.code();
    return result;
}

MUSTER_DEVICE void signal_send_slow(const muster_device &d, const request &asked, uint64_t count,
                                    const outcome &result)
{
    if (asked.wants_result || asked.op != reduce_none)
        outcome_copy(asked, result, d.state->outcome);
    /* Pairs with acquire_device() in signal_await(), and passes on what the agent has acquired. */
    release_device();
    store_device(&d.state->signal, grid_signal::of(count, (muster_code)result.code).word);
}

MUSTER_DEVICE outcome run_as_last_block(const muster_device &d, const request &asked, gather whole)
{
    bool has_signalled = false;
    const bool counts = work_in_block(
        d, asked, [&](const one_warp &team, const channel_lock &lock, const wait_result &found) {
            has_signalled = needs_only_stamps(asked) & found.is_in_inbox;
            if (has_signalled & (team.lane() == 0))
                store_device(&d.state->signal,
                             grid_signal::of(whole.count(), MUSTER_OK).pointing_at(lock).word);
            outcome_send(team, asked, outcome_make(team, d, asked, lock, found));
        });
    if (counts)
        arrival_count(d, asked);
    const outcome result = outcome_receive(asked);
    if (thread_in_block() == 0) {
        if (!has_signalled)
            signal_send_slow(d, asked, whole.count(), result);
        if (whole.word & gather::carry)
            add_device(&d.state->gathered, 0 - gather::carry);
    }
    return result;
}

MUSTER_DEVICE outcome run_as_grid(const muster_device &d, const request &asked)
{
    block_shared &block = this_block_shared();
    const bool leads = thread_in_block() == 0;
    __syncthreads();
    if (leads) {
        /* The fences pair with each other: the last block sees what every block wrote, and its
         * arrival passes that on. */
        const uint64_t step = gather::step();
        release_device();
        gather before = { add_device(&d.state->gathered, step) };
        gather after = { before.word + step };
        acquire_device();
        if (MUSTER_RARELY(before.word & gather::poisoned)) {
            /* Undoes the addition, or later ones would carry into the poisoned bit and clear it. */
            add_device(&d.state->gathered, 0 - step);
            after = before;
        } else if (after.mixes_grids(before)) {
            gather_poison(d);
            after.word |= gather::poisoned;
        }
        block.gathered = after.word;
    }
    __syncthreads();

    const gather now = { block.gathered };
    outcome result = {};
    if (now.word & gather::poisoned) {
        result.code = MUSTER_E_BROKEN;
    } else if (now.is_whole()) {
        result = run_as_last_block(d, asked, now);
    } else {
        if (thread_in_block() < warp_size()) {
            const outcome told = signal_await(d, asked, (now.count() + 1) & 0xff);
            if (leads)
                outcome_copy(asked, told, block.result);
        }
        __syncthreads();
        outcome_copy(asked, block.result, result);
    }
    return result;
}

} // namespace muster_detail

#endif
