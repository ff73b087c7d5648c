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
 * Other ranks cannot tell the difference. This rank's other calls on the channel belong after
 * let_go() or the hold's end. Before that, one in a kernel may get MUSTER_E_INVALID, and any may
 * take a generation between two syncs. Marks and merges are in no order with the hold's arrivals.
 */
#ifndef MUSTER_HOLD_H
#define MUSTER_HOLD_H

#include <muster/device.h>

namespace muster_detail
{

/* After a longer step a fetch costs next to nothing, and brings the clock's newest mapping. */
constexpr uint64_t hold_stale_ns = 100000;

/* What a team keeps between syncs, the same in all lanes. */
struct kept_turn {
    uint64_t token; /* Of the last generation. TAKEN: nothing is held. */
    uint64_t release;
    uint64_t offset_ns;     /* From the GPU's clock to the host's. */
    uint64_t good_until_ns; /* On the GPU's clock. 0: the next sync must fetch the state. */
    uint32_t uncounted;     /* Syncs that the metrics have yet to hear of. */
};

MUSTER_DEVICE kept_turn nothing_kept()
{
    return { MUSTER_DETAIL_TAKEN, 0, 0, 0, 0 };
}

MUSTER_DEVICE void kept_end(bool leads, const muster_device &d, const kept_turn &kept,
                            muster_kind kind, bool gives_tokens)
{
    if (!leads || kept.token == MUSTER_DETAIL_TAKEN)
        return;
    add_near(&d.shared->costs[kind].count, kept.uncounted);
    store_near(&d.state->is_held, 0);
    /* Pairs with acquire_near() in the next hold, by way of the tokens, so its 1 lands later. */
    release_near();
    tokens_give_if(gives_tokens, d.state, kept.token, kept.release);
}

MUSTER_DEVICE uint64_t good_until_ns(const turn &own)
{
    return is_verdict_due(own.token) ? 0 : own.arrived_ns + hold_stale_ns;
}

struct held_outcome {
    outcome result;
    kept_turn kept;
};

/* All but the usual case. If own has a stamp, the team has arrived with it and waited in vain.
 * Otherwise this is an ordinary sync, which keeps the turn if its wait is quick. */
template <class Team>
MUSTER_DEVICE_COLD held_outcome run_held_in_full(Team team, muster_device d, bool wants_result,
                                                 muster_kind kind, kept_turn kept, turn own)
{
    request asked;
    asked.wants_result = wants_result;
    kept_end(team.lane() == 0, d, kept, kind, !own.stamp);
    kept = nothing_kept();
    tally found;
    if (own.stamp) {
        found = turn_finish_in_full(team, d.shared, d.channel, own,
                                    { fold_none, kind, 0, no_limit, 0, nullptr, nullptr });
    } else {
        asked.keeps_turn = is_direct(team, d) && !has_payload(d, asked);
        own = turn_take(team, d, asked);
        found = turn_use(team, d, asked, own, kind);
        if (asked.keeps_turn && found.is_in_inbox) {
            kept = { own.token, found.release, team.first(own.time_ns - own.arrived_ns),
                     team.first(good_until_ns(own)), 0 };
            acquire_near(); /* Pairs with release_near() in kept_end(). */
            if (team.lane() == 0) {
                store_near(&d.state->is_held, 1);
                /* From here on, another call of this launch is refused, and is no clash. */
                store_near(&d.state->release_token, MUSTER_DETAIL_TAKEN);
            }
        }
    }
    team.sync();
    return { outcome_of(team, d, asked, own, found), kept };
}

/* The steps of agent.h, for a turn that needs no taking and no checks. */
template <class Team>
MUSTER_DEVICE outcome run_held(const Team &team, const muster_device &d, const request &asked,
                               muster_kind kind, kept_turn &kept)
{
    team.sync();
    turn own = { kept.token + 1, 0, kept.release, 0, team.first(timer_ns(d.timer_scale)), 0 };
    if (own.arrived_ns < kept.good_until_ns) {
        own.time_ns = own.arrived_ns + kept.offset_ns;
        own.stamp = muster_wire_stamp(own.time_ns, own.release);
        uint64_t *const to = peer_inbox_stamp(d, own.token, team.lane());
        arrival_fence(d, asked);
        store_if(team.lane() < d.ranks, to, own.stamp);
#pragma unroll 1
        for (uint32_t peer = 1; Team::is_alone && peer < d.ranks; peer++)
            store(peer_inbox_stamp(d, own.token, peer), own.stamp);
        record_write(team, d, own);
        kept.uncounted++;
        /* In flight with the polls. If set, the next sync fails as an ordinary one does. */
        const uint64_t has_failed = load_near(&d.shared->has_failed);

        uint32_t furthest = 0;
        if (await_bare(team, d, own, false, furthest)) {
            passage_fence(d);
            kept.token = own.token;
            kept.good_until_ns = team.all(!has_failed) ? good_until_ns(own) : 0;
            kept.release += 1 + (uint64_t)team.max32(furthest);
            team.sync();
            return outcome_of(team, d, asked, own, { kept.release, 0, MUSTER_OK, true });
        }
    }
    const held_outcome got = run_held_in_full(team, d, asked.wants_result, kind, kept, own);
    kept = got.kept;
    return got.result;
}

MUSTER_DEVICE outcome run_held_as_block(const muster_device &d, const request &asked,
                                        kept_turn &kept)
{
    __syncthreads();
    if (thread_in_block() < warp_size())
        outcome_note(this_warp(), asked, run_held(this_warp(), d, asked, MUSTER_KIND_BLOCK, kept));
    return outcome_share(asked);
}

} // namespace muster_detail

namespace muster
{

/* Every thread of the unit makes one, as a local variable, and makes the same calls on it. d may be
 * relaxed or of a channel. With a label, or as a grid, it works but holds nothing. */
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

    /* Frees the channel for other calls, until the next sync(). Does not wait, and nor does the
     * hold's end. So synchronize with the unit's first thread before a unit without it calls. */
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
    muster_detail::kept_turn kept_;
};

} // namespace muster

#endif
