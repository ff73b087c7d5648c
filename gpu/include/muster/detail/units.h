/* How a thread, a warp and a block each run an agent. All threads of the unit get the same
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

} // namespace muster_detail

#endif
