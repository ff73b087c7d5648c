/* The fastest wait in a kernel, for loops. Header only, as <muster/device.h> is.
 *
 * muster_sync() fetches the channel's state from device memory and puts it back, every time. A hold
 * keeps it in registers:
 *
 *     muster::hold hold(d, MUSTER_BLOCK);
 *     for (int step = 0; step < steps; step++) {
 *         work(step);
 *         if (hold.sync() != MUSTER_OK)
 *             return;
 *     }
 *
 * Other ranks cannot tell the difference. Make this rank's other calls on the channel after
 * let_go() or the hold's end. An earlier call may take a generation between two syncs or, in a
 * kernel, get MUSTER_E_INVALID. The stamps of marks and merges are not ordered with those of the
 * hold's arrivals. */
#ifndef MUSTER_HOLD_H
#define MUSTER_HOLD_H

#include <muster/device.h>

namespace muster_detail
{

/* A hold takes the lock anew if more than this has passed since its last arrival. After so long,
 * that costs next to nothing, and it brings the clock's newest offset. */
constexpr uint64_t hold_stale_ns = 100000;

/* What a team keeps between syncs, the same in all lanes. */
struct kept_lock {
    /* Of the generation last passed. TAKEN: the team does not have the lock. */
    uint64_t generation_word;
    uint64_t release;
    uint64_t offset_ns;     /* From the GPU's clock to the host's. */
    uint64_t good_until_ns; /* On the GPU's clock. 0: the next sync must fetch the state. */
    uint32_t uncounted;     /* Syncs not yet added to the metrics. */
};

MUSTER_DEVICE kept_lock nothing_kept()
{
    return { MUSTER_DETAIL_TAKEN, 0, 0, 0, 0 };
}

/* Ends the hold, and adds its syncs to the metrics. If `unlocks` is false, the caller still has the
 * lock, and must unlock. */
MUSTER_DEVICE void kept_end(bool leads, const muster_device &d, const kept_lock &kept,
                            muster_kind kind, bool unlocks)
{
    if (!leads || kept.generation_word == MUSTER_DETAIL_TAKEN)
        return;
    add_device(&d.shared->costs[kind].count, kept.uncounted);
    store_device(&d.state->is_held, 0);
    /* Pairs with acquire_device() in the next hold, by way of the lock, so that the 0 just stored
     * in is_held cannot overwrite that hold's 1. */
    release_device();
    unlock_if(unlocks, d.state, kept.generation_word, kept.release);
}

MUSTER_DEVICE uint64_t good_until_ns(const channel_lock &lock)
{
    return is_verdict_due(lock.generation_word) ? 0 : lock.arrived_ns + hold_stale_ns;
}

struct held_outcome {
    outcome result;
    kept_lock kept;
};

/* The syncs that run_held() cannot finish. If `lock` has a stamp, the team has arrived with it, and
 * the fast wait gave up. Otherwise this is an ordinary sync, which keeps the lock if it ends on the
 * fast path. */
template <class Team>
MUSTER_DEVICE_COLD held_outcome run_held_slow_path(Team team, muster_device d, bool wants_result,
                                                   muster_kind kind, kept_lock kept,
                                                   channel_lock lock)
{
    request asked;
    asked.wants_result = wants_result;
    kept_end(team.lane() == 0, d, kept, kind, !lock.stamp);
    kept = nothing_kept();
    wait_result found;
    if (lock.stamp) {
        found = await_and_unlock_slow(team, d.shared, d.channel, lock,
                                      { reduce_none, kind, 0, no_limit, 0, nullptr, nullptr });
    } else {
        asked.keeps_lock = is_direct(team, d) && !has_payload(d, asked);
        lock = lock_take(team, d, asked);
        found = arrive_and_await(team, d, asked, lock, kind);
        if (asked.keeps_lock && found.is_in_inbox) {
            kept = { lock.generation_word, found.release,
                     team.first(lock.time_ns - lock.arrived_ns), team.first(good_until_ns(lock)),
                     0 };
            acquire_device(); /* Pairs with release_device() in kept_end(). */
            if (team.lane() == 0) {
                store_device(&d.state->is_held, 1);
                /* Removes the launch's id from the lock. Another call of this launch is then
                 * refused, and does not break the barrier as a conflict. */
                store_device(&d.state->release_word, MUSTER_DETAIL_TAKEN);
            }
        }
    }
    team.sync();
    return { outcome_of(team, d, asked, lock, found), kept };
}

/* The steps of agent.h, for a team that has the lock already. */
template <class Team>
MUSTER_DEVICE outcome run_held(const Team &team, const muster_device &d, const request &asked,
                               muster_kind kind, kept_lock &kept)
{
    team.sync();
    channel_lock lock = {
        kept.generation_word + 1, 0, kept.release, 0, team.first(timer_ns(d.timer_scale)), 0
    };
    if (lock.arrived_ns < kept.good_until_ns) {
        lock.time_ns = lock.arrived_ns + kept.offset_ns;
        lock.stamp = muster_wire_stamp(lock.time_ns, lock.release);
        uint64_t *const to = peer_inbox_stamp(d, lock.generation_word, team.lane());
        arrival_fence(d, asked);
        store_if(team.lane() < d.seats, to, lock.stamp);
#pragma unroll 1
        for (uint32_t peer = 1; Team::is_alone && peer < d.seats; peer++)
            store(peer_inbox_stamp(d, lock.generation_word, peer), lock.stamp);
        record_write(team, d, lock);
        kept.uncounted++;
        /* This load is in flight together with the polls. If the rank has failed, the next sync
         * takes the lock anew, and fails there as an ordinary one does. */
        const uint64_t has_failed = load_device(&d.shared->has_failed);

        uint32_t distance = 0;
        if (await_stamps(team, d, lock, false, distance)) {
            passage_fence(d);
            kept.generation_word = lock.generation_word;
            kept.good_until_ns = team.all(!has_failed) ? good_until_ns(lock) : 0;
            kept.release += 1 + (uint64_t)team.max32(distance);
            team.sync();
            return outcome_of(team, d, asked, lock, { kept.release, 0, MUSTER_OK, true });
        }
    }
    const held_outcome got = run_held_slow_path(team, d, asked.wants_result, kind, kept, lock);
    kept = got.kept;
    return got.result;
}

MUSTER_DEVICE outcome run_held_as_block(const muster_device &d, const request &asked,
                                        kept_lock &kept)
{
    __syncthreads();
    if (thread_in_block() < warp_size())
        outcome_store(this_warp(), asked, run_held(this_warp(), d, asked, MUSTER_KIND_BLOCK, kept));
    return outcome_share(asked);
}

} // namespace muster_detail

namespace muster
{

/* Every thread of the unit makes a hold, as a local variable, and makes the same calls on it. d may
 * come from muster_device_relaxed() or muster_device_channel(). If d has a label, or the unit is a
 * grid, sync() works but does not keep the channel. */
class hold
{
  public:
    MUSTER_DEVICE hold(muster_device d, muster_unit unit)
        : device_(d), unit_(unit), kept_(muster_detail::nothing_kept())
    {
    }
    MUSTER_DEVICE ~hold()
    {
        let_go();
    }
    hold(const hold &) = delete;
    hold &operator=(const hold &) = delete;

    /* As muster_sync(). */
    MUSTER_MUST_CHECK MUSTER_DEVICE muster_code sync(muster_result *result = nullptr)
    {
        using namespace muster_detail;
        request asked;
        asked.wants_result = result != nullptr;
        return result_fill(result, run_as_unit(asked));
    }

    /* Frees the channel for other calls, until the next sync(). The unit's first thread does the
     * freeing, and neither this nor the destructor waits for it. So a unit that lacks that thread
     * must synchronize with it before calling on the channel. */
    MUSTER_DEVICE void let_go()
    {
        using namespace muster_detail;
        kept_end(unit_ == MUSTER_THREAD || this_warp().lane() == 0, device_, kept_,
                 unit_ == MUSTER_BLOCK ? MUSTER_KIND_BLOCK : MUSTER_KIND_EXPLICIT, true);
        kept_ = nothing_kept();
    }

  private:
    MUSTER_DEVICE muster_detail::outcome run_as_unit(const muster_detail::request &asked)
    {
        using namespace muster_detail;
        switch (unit_) {
        case MUSTER_THREAD:
            return run_held(one_thread(), device_, asked, MUSTER_KIND_EXPLICIT, kept_);
        case MUSTER_WARP:
            return run_held(this_warp(), device_, asked, MUSTER_KIND_EXPLICIT, kept_);
        case MUSTER_BLOCK:
            return run_held_as_block(device_, asked, kept_);
        default:
            return run(device_, unit_, asked);
        }
    }

    muster_device device_;
    muster_unit unit_;
    muster_detail::kept_lock kept_;
};

} // namespace muster

#endif
