/* How a whole grid runs an agent. The last block to get there is the agent, so the grid's gather is
 * also the start of the arrival, and no block waits twice. Not for direct use. */
#ifndef MUSTER_DETAIL_GRID_H
#define MUSTER_DETAIL_GRID_H

#include <muster/detail/units.h>

namespace muster_detail
{

/* The gather word, from the bottom: blocks so far (24 bits), whole gathers (8), a bit for those to
 * carry into, the spoiled bit, and a sum of launch ids (30). Block 0 adds what brings blocks and
 * sum back to 0 with the last block, so nothing is reset, and a gather that mixes two grids shows.
 */
struct gather {
    uint64_t word;

    static constexpr uint64_t one_whole = 1ULL << 24;
    static constexpr uint64_t carry = 1ULL << 32;
    static constexpr uint64_t spoiled = 1ULL << 33;

    MUSTER_DEVICE static uint64_t step()
    {
        uint64_t each = 1 + ((launch_id() * 0x9e3779b97f4a7c15ULL) & ~(2 * spoiled - 1));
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
        return is_whole() ? word >= 2 * spoiled : count() != before.count();
    }
};

constexpr muster_code go_is_to_come = MUSTER_E_TAKEN; /* No agent gives that. */

/* The go word has the gather's count, plus one, above the code. */
MUSTER_DEVICE muster_code go_read(const muster_detail_channel *state, uint64_t count)
{
    uint64_t go = load_near(&state->go);
    return go >> 8 == count + 1 ? (muster_code)(go & 0xff) : go_is_to_come;
}

MUSTER_DEVICE_COLD void gather_spoil(muster_detail_rank *shared, uint32_t channel)
{
    atomicOr((unsigned long long *)&shared->channels[channel].gathered, gather::spoiled);
    blame_self(shared, channel, MUSTER_E_INVALID);
}

/* A block that is not the last has waited long. If the grid can never gather (a block has exited,
 * or is not resident), this spoils the gather, so that no later block can still succeed. */
MUSTER_DEVICE_COLD muster_code go_await_in_full(muster_detail_rank *shared, uint32_t channel,
                                                uint64_t count)
{
    muster_detail_channel *state = shared->channels + channel;
    const uint64_t started_ns = timer_ns(shared->timer_scale);
    for (uint64_t looked_ns = started_ns;;) {
        muster_code code = go_read(state, count);
        uint64_t now_ns = timer_ns(shared->timer_scale);
        if (code != go_is_to_come)
            return code;
        if (now_ns - looked_ns < 16 * look_every_ns)
            continue;
        looked_ns = now_ns;

        gather now = { load_near(&state->gathered) };
        if (now.word & gather::spoiled) {
            /* Pairs with the fence of a block that passed, and then spoiled the next gather. */
            acquire_near();
            code = go_read(state, count);
            return code != go_is_to_come ? code : MUSTER_E_BROKEN;
        }
        /* Once the grid has gathered, its agent ends the wait. */
        bool has_gathered = now.count() == count;
        bool is_overdue =
            now_ns - started_ns >= (has_gathered ? 2 * patience_ns(shared) : shared->timeout_ns);
        if ((is_overdue || (!has_gathered && is_broken(shared))) &&
            swap_if_near(&state->gathered, now.word, now.word | gather::spoiled) == now.word)
            blame_self(shared, channel, is_overdue ? MUSTER_E_TIMEOUT : MUSTER_E_BROKEN);
    }
}

MUSTER_DEVICE outcome go_await(const muster_device &d, const request &asked, uint64_t count)
{
    muster_code code = go_is_to_come;
    for (uint32_t polls = 0; code == go_is_to_come && polls < quick_polls; polls++)
        code = go_read(d.state, count);
    if (code == go_is_to_come)
        code = go_await_in_full(d.shared, d.channel, count);
    /* Pairs with release_near() in go_give(). */
    acquire_near();
    outcome result = {};
    if (asked.wants_result || asked.how != fold_none)
        outcome_copy(asked, d.state->outcome, result);
    result.code = code;
    return result;
}

MUSTER_DEVICE void go_give(const muster_device &d, const request &asked, gather whole,
                           const outcome &result)
{
    if (asked.wants_result || asked.how != fold_none)
        outcome_copy(asked, result, d.state->outcome);
    if (whole.word & gather::carry)
        add_near(&d.state->gathered, 0 - gather::carry);
    /* Pairs with acquire_near() in go_await(), and passes on what the agent has acquired. */
    release_near();
    store_near(&d.state->go, (whole.count() + 1) << 8 | result.code);
}

MUSTER_DEVICE outcome run_as_grid(const muster_device &d, const request &asked)
{
    block_notes &notes = this_block_notes();
    const bool leads = thread_in_block() == 0;
    __syncthreads();
    if (leads) {
        /* The fences pair with each other: the last block sees what every block wrote, and its
         * arrival passes that on. */
        const uint64_t step = gather::step();
        release_near();
        gather before = { add_near(&d.state->gathered, step) };
        gather after = { before.word + step };
        acquire_near();
        if (!(after.word & gather::spoiled) && after.mixes_grids(before)) {
            gather_spoil(d.shared, d.channel);
            after.word |= gather::spoiled;
        }
        notes.gathered = after.word;
    }
    __syncthreads();

    const gather now = { notes.gathered };
    outcome result = {};
    if (now.word & gather::spoiled) {
        result.code = MUSTER_E_BROKEN;
    } else if (now.is_whole()) {
        result = run_in_block(d, asked, MUSTER_KIND_GRID);
        if (leads)
            go_give(d, asked, now, result);
    } else {
        if (leads)
            outcome_copy(asked, go_await(d, asked, (now.count() + 1) & 0xff), notes.result);
        __syncthreads();
        outcome_copy(asked, notes.result, result);
    }
    return result;
}

} // namespace muster_detail

#endif
