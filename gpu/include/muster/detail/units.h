/* How a thread, a warp, a block and a grid each run an agent. All threads of the unit get the same
 * outcome. Not for direct use. */
#ifndef MUSTER_DETAIL_UNITS_H
#define MUSTER_DETAIL_UNITS_H

#include <muster/detail/agent.h>

namespace muster_detail
{

MUSTER_DEVICE uint32_t thread_in_block()
{
    return (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
}

MUSTER_DEVICE uint32_t threads_in_block()
{
    return blockDim.x * blockDim.y * blockDim.z;
}

MUSTER_DEVICE uint64_t block_in_grid()
{
    return ((uint64_t)blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
}

MUSTER_DEVICE uint64_t blocks_in_grid()
{
    return (uint64_t)gridDim.x * gridDim.y * gridDim.z;
}

MUSTER_DEVICE one_warp this_warp()
{
    uint32_t lane = thread_in_block() % warp_size();
    return { lane, min(threads_in_block() - (thread_in_block() - lane), warp_size()) };
}

template <class Team>
MUSTER_DEVICE outcome run_as_team(const Team &team, const muster_device &d, const request &asked)
{
    turn own = {};
    if (team.lane() == 0)
        own = turn_take(d, asked);
    team.sync();
    arrival_fence(d, asked);
    own = { team.first(own.token), team.first(own.release), team.first(own.stamp),
            team.first(own.time_ns), team.first(own.arrived_ns) };

    tally found = { 0, 0, MUSTER_OK, false };
    if (own.is_held()) {
        if (asked.arrives)
            publish(team, d, asked, own);
        team.sync();
        if (asked.awaits)
            found = await(team, d, asked, own);
        team.sync();
        if (team.lane() == 0)
            turn_give(d, asked, own, found, MUSTER_KIND_EXPLICIT);
    }
    outcome result = outcome_of(d, asked, own, found);
    result.waited_ns = team.first(result.waited_ns);
    team.sync();
    return result;
}

/* What a block's warps pass each other. Each part is read before the barrier that comes before its
 * next write. */
struct block_notes {
    turn own;
    outcome result;
    uint64_t gathered;
};

MUSTER_DEVICE block_notes &this_block_notes()
{
    __shared__ block_notes notes;
    return notes;
}

MUSTER_DEVICE void outcome_copy(const request &asked, const outcome &from, outcome &to)
{
    if (asked.wants_result)
        to = from;
    to.code = from.code;
    if (asked.how != fold_none)
        to.value = from.value;
}

/* The block has just synchronized. A fence stalls its whole warp and waits for that warp's loads.
 * So the first warp fences and publishes, while the second takes the turn and awaits. */
MUSTER_DEVICE outcome run_in_block(const muster_device &d, const request &asked, muster_kind kind)
{
    block_notes &notes = this_block_notes();
    const one_warp team = this_warp();
    const uint32_t warp = thread_in_block() / warp_size();
    const bool publishes = warp == 0;
    const bool awaits = warp == (threads_in_block() >= 2 * warp_size());

    if (awaits && team.lane() == 0)
        notes.own = turn_take(d, asked);
    if (publishes)
        arrival_fence(d, asked);
    __syncthreads();

    const turn own = notes.own;
    tally found = { 0, 0, MUSTER_OK, false };
    if (publishes && own.is_held() && asked.arrives)
        publish(team, d, asked, own);
    if (awaits) {
        team.sync();
        if (own.is_held() && asked.awaits)
            found = await(team, d, asked, own);
        if (team.lane() == 0)
            outcome_copy(asked, outcome_of(d, asked, own, found), notes.result);
    }
    __syncthreads();

    if (awaits && team.lane() == 0 && own.is_held())
        turn_give(d, asked, own, found, kind);
    outcome result = {};
    outcome_copy(asked, notes.result, result);
    return result;
}

MUSTER_DEVICE outcome run_as_block(const muster_device &d, const request &asked, muster_kind kind)
{
    __syncthreads();
    return run_in_block(d, asked, kind);
}

/* The gather word counts whole gathers above its low half. Block 0 adds what makes the low half
 * wrap with the last block, so nothing is reset. The go word has that count above the code. */
constexpr uint64_t gather_spoiled = 1ULL << 63;
constexpr uint64_t gather_count_mask = (1ULL << 24) - 1;

MUSTER_DEVICE uint64_t gather_count(uint64_t gathered)
{
    return gathered >> 32 & gather_count_mask;
}

/* A block that is not the last has waited long. If the grid can never gather (a block has exited,
 * or is not resident), this spoils the count, so that no later block can still succeed. */
MUSTER_DEVICE_COLD muster_code go_await_in_full(muster_detail_rank *shared, uint32_t channel,
                                                uint64_t count)
{
    place at = { shared, channel, 0, 0 };
    muster_detail_channel *state = at.state();
    const uint64_t started_ns = at.now_ns();
    for (uint64_t looked_ns = started_ns;;) {
        uint64_t go = load_near(&state->go);
        if (go >> 8 == count)
            return (muster_code)(go & 0xff);
        uint64_t now_ns = at.now_ns();
        if (now_ns - looked_ns < 16 * look_every_ns)
            continue;
        looked_ns = now_ns;

        /* Once the grid has gathered, its agent ends the wait. */
        uint64_t gathered = load_near(&state->gathered);
        bool is_overdue = now_ns - started_ns >= shared->timeout_ns;
        if (gather_count(gathered) == count && (uint32_t)gathered == 0 &&
            now_ns - started_ns < 2 * patience_ns(shared))
            continue;
        if (gathered & gather_spoiled)
            return MUSTER_E_BROKEN;
        if (gather_count(gathered) == count && (uint32_t)gathered != 0)
            continue; /* Others have passed already, so the go word is on its way. */
        if ((!is_overdue && !is_broken(shared)) ||
            swap_if_near(&state->gathered, gathered, gathered | gather_spoiled) != gathered)
            continue;

        rank_bits missing = {};
        missing.word[shared->rank / 64] = 1ULL << (shared->rank % 64);
        at.generation = (load_near(&state->generation_token) & MUSTER_DETAIL_GENERATION_MASK) + 1;
        complain(at, is_overdue ? MUSTER_E_TIMEOUT : MUSTER_E_BROKEN, missing);
        return MUSTER_E_BROKEN;
    }
}

MUSTER_DEVICE outcome go_await(const muster_device &d, const request &asked, uint64_t count)
{
    uint64_t go = load_near(&d.state->go);
    for (uint32_t polls = 0; go >> 8 != count && polls < quick_polls; polls++)
        go = load_near(&d.state->go);
    outcome result = {};
    uint64_t code = go >> 8 == count ? go & 0xff : go_await_in_full(d.shared, d.channel, count);
    /* Pairs with release_near() before the go word's store. */
    acquire_near();
    if (asked.wants_result || asked.how != fold_none)
        outcome_copy(asked, d.state->outcome, result);
    result.code = code;
    return result;
}

/* The last block to get here is the rank's agent. So the grid's gather is also the start of the
 * arrival, and no block waits twice. */
MUSTER_DEVICE outcome run_as_grid(const muster_device &d, const request &asked)
{
    block_notes &notes = this_block_notes();
    const bool leads = thread_in_block() == 0;
    __syncthreads();
    if (leads) {
        uint64_t step = block_in_grid() == 0 ? (1ULL << 32) - (blocks_in_grid() - 1) : 1;
        /* The fences pair with each other: the last block sees what every block wrote, and its
         * arrival passes that on. */
        release_near();
        notes.gathered = add_near(&d.state->gathered, step) + step;
        acquire_near();
    }
    __syncthreads();

    const uint64_t gathered = notes.gathered;
    outcome result = {};
    if (gathered & gather_spoiled) {
        result.code = MUSTER_E_BROKEN;
    } else if ((uint32_t)gathered == 0) {
        result = run_in_block(d, asked, MUSTER_KIND_GRID);
        if (leads) {
            if (asked.wants_result || asked.how != fold_none)
                outcome_copy(asked, result, d.state->outcome);
            /* Keeps the count from ever growing into the spoiled bit. */
            if (gather_count(gathered) == 0)
                add_near(&d.state->gathered, 0 - ((gather_count_mask + 1) << 32));
            /* Pairs with acquire_near() in go_await(), and passes on what the agent acquired. */
            release_near();
            store_near(&d.state->go, gather_count(gathered) << 8 | result.code);
        }
    } else {
        if (leads)
            outcome_copy(asked, go_await(d, asked, gather_count(gathered + (1ULL << 32))),
                         notes.result);
        __syncthreads();
        outcome_copy(asked, notes.result, result);
    }
    return result;
}

} // namespace muster_detail

#endif
