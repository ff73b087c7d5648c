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
MUSTER_DEVICE outcome run_as_team(const Team &team, const muster_device &d, const request &asked,
                                  muster_kind kind)
{
    team.sync();
    turn own = turn_take(team, d, asked);
    push ready = push_to(team, d, asked, own, team.lane());
    own.time_ns = team.first(own.time_ns);
    arrival_fence(d, asked);
    push_make(ready);
#pragma unroll 1
    for (uint32_t peer = 1; Team::is_alone && peer < d.ranks; peer++)
        push_make(push_to(team, d, asked, own, peer));
    if (asked.arrives && own.is_held())
        publish(team, d, asked, own, kind);
    team.sync();
    const tally found = turn_finish(team, d, asked, own, kind);
    team.sync();
    return outcome_of(team, d, asked, own, found);
}

/* What a block's warps pass each other. Each part is read before the barrier that comes before its
 * next write. */
struct block_notes {
    push pushes[widest_warp];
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

/* The block has just synchronized. A fence stalls its whole warp and waits
 * for that warp's loads. So the first warp fences and publishes, while the second, if there is one,
 * takes the turn and awaits. That one then calls tell(team, own, found). */
template <class Tell>
MUSTER_DEVICE outcome run_in_block(const muster_device &d, const request &asked, muster_kind kind,
                                   Tell tell)
{
    block_notes &notes = this_block_notes();
    const uint32_t warp = thread_in_block() / warp_size();
    const one_warp team = { thread_in_block() % warp_size(), min(threads_in_block(), warp_size()) };
    const bool publishes = warp == 0;
    const bool awaits = warp == (threads_in_block() >= 2 * warp_size());
    const bool tells_all = asked.wants_result || asked.how != fold_none;

    turn own = {};
    if (publishes)
        arrival_fence(d, asked);
    if (awaits) {
        own = turn_take(team, d, asked);
        notes.pushes[team.lane()] = push_to(team, d, asked, own, team.lane());
        if (team.lane() == 0)
            notes.own = own;
    }
    __syncthreads();

    if (publishes) {
        push_make(notes.pushes[team.lane()]);
        if (asked.arrives && notes.own.is_held())
            publish(team, d, asked, turn(notes.own), kind);
    }
    bool is_unusual = false;
    if (awaits) {
        team.sync();
        const tally found = turn_finish(team, d, asked, own, kind);
        tell(team, own, found);
        is_unusual = found.code != MUSTER_OK;
        if (tells_all || MUSTER_RARELY(is_unusual)) {
            const outcome result = outcome_of(team, d, asked, own, found);
            if (team.lane() == 0)
                outcome_copy(asked, result, notes.result);
        }
    }
    is_unusual = __syncthreads_or(is_unusual);

    outcome result = {};
    if (tells_all || is_unusual)
        outcome_copy(asked, notes.result, result);
    return result;
}

MUSTER_DEVICE outcome run_in_block(const muster_device &d, const request &asked, muster_kind kind)
{
    return run_in_block(d, asked, kind, [](const one_warp &, const turn &, const tally &) {});
}

MUSTER_DEVICE outcome run_as_block(const muster_device &d, const request &asked, muster_kind kind)
{
    __syncthreads();
    return run_in_block(d, asked, kind);
}

} // namespace muster_detail

#endif
