/* An agent's steps, in order: take the turn, fence, publish, await, give the turn back. This is the
 * release path of every GPU wait. Not for direct use. */
#ifndef MUSTER_DETAIL_AGENT_H
#define MUSTER_DETAIL_AGENT_H

#include <muster/detail/trouble.h>

namespace muster_detail
{

/* Ranks in lockstep never wait long enough to look at the verdict, so they would miss an abort. */
constexpr uint64_t verdict_every = 64;

/* Some 20 us in device memory. */
constexpr uint32_t quick_polls = 128;

/* One thread. Two agents on one channel get their turns one after the other. */
MUSTER_DEVICE turn turn_take(const muster_device &d, const request &asked)
{
    /* All five are in flight at once. Each stands alone: see tokens_give(). */
    tokens got = { swap_near(&d.state->generation_token, MUSTER_DETAIL_TAKEN),
                   swap_near(&d.state->release_token, MUSTER_DETAIL_TAKEN) };
    uint64_t offset_ns = load_near(d.timer_offset);
    uint64_t floor = load_near(&d.shared->floor);
    uint64_t has_failed = load_near(&d.shared->has_failed);
    uint64_t now_ns = timer_ns(d.timer_scale);

    /* TAKEN has every flag set. */
    constexpr uint64_t unusual =
        MUSTER_DETAIL_ARRIVED | MUSTER_DETAIL_DROPPED | MUSTER_DETAIL_FAILED;
    if (!asked.arrives || (got.generation & unusual) || got.release == MUSTER_DETAIL_TAKEN ||
        has_failed || asked.checks_verdict || got.generation % verdict_every == 0) {
        got = tokens_examine(d.shared, d.channel, got, asked.arrives, asked.token);
        if (got.generation == MUSTER_DETAIL_TAKEN)
            return { got.generation, got.release, 0, 0, 0 };
        now_ns = timer_ns(d.timer_scale);
    }
    /* The arrival stored these, and tokens_examine() has acquired them. */
    if (!asked.arrives)
        return { got.generation & ~MUSTER_DETAIL_ARRIVED, got.release, load_near(&d.state->arrival),
                 0, load_near(&d.state->arrived_ns) };
    uint64_t time_ns = now_ns + offset_ns;
    return { got.generation + 1, got.release,
             muster_wire_stamp(time_ns, larger(got.release, floor)), time_ns, now_ns };
}

/* Pairs with acquire_polled() and acquire() in the peers' agents, and with the acquire load of host
 * ranks: whoever reads the stamp that publish() stores next also sees all that was written before.
 */
MUSTER_DEVICE void arrival_fence(const muster_device &d, const request &asked)
{
    if (asked.arrives && !(d.flags & MUSTER_DETAIL_RELAXED))
        release();
}

MUSTER_DEVICE bool has_cargo(const muster_device &d, const request &asked)
{
    return asked.has_word || d.label;
}

/* The threads that ran arrival_fence(). Only this rank writes any of these words. */
template <class Team>
MUSTER_DEVICE void publish(const Team &team, const muster_device &d, const request &asked,
                           const turn &own)
{
    const uint64_t generation = own.generation();
    const bool carries = has_cargo(d, asked);
    const uint64_t stamp =
        own.stamp | (carries ? MUSTER_WIRE_HAS_CARGO : 0) | (asked.drops ? MUSTER_WIRE_DROPS : 0);

#pragma unroll 1
    for (uint32_t peer = team.lane(); peer < d.ranks; peer += team.width()) {
        uint64_t *inbox = d.inboxes + peer * d.inbox_stride;
        if (!d.inboxes) {
            inbox = d.shared->inbox_of[peer];
            if (!inbox)
                continue;
            inbox += d.channel * muster_wire_inbox_words(d.ranks);
        }
        store(inbox_stamp(inbox, d.ranks, generation, d.rank), stamp);
        if (carries) {
            muster_wire_cargo *cargo = inbox_cargo(inbox, d.ranks, generation, d.rank);
            store_pair(&cargo->label, d.label, asked.word);
            store(&cargo->seal, muster_wire_seal(stamp, d.label, asked.word));
        }
    }

    /* The record and the journal, while the peers' stamps are on their way. A pair of words to a
     * lane makes one write of each. */
    uint64_t *slot = &d.record->slot[generation & 1].stamp;
    uint64_t *entry = &d.journal[generation & (d.journal_length - 1)].stamp;
    for (uint32_t pair = team.lane(); pair < (carries ? 6 : 4); pair += team.width()) {
        bool is_entry = pair == 2 || pair == 3;
        uint64_t time_ns = is_entry ? own.time_ns : 0;
        uint64_t first = pair & 1 ? generation : stamp;
        uint64_t second = pair & 1   ? muster_wire_check(stamp, time_ns, generation, d.site)
                          : is_entry ? time_ns
                                     : generation;
        if (pair >= 4) {
            first = pair & 1 ? muster_wire_seal(stamp, d.label, asked.word) : d.label;
            second = pair & 1 ? 0 : asked.word;
        }
        store_pair((is_entry ? entry : slot) + (pair & 1) * 2 + (pair & 4), first, second);
    }
}

/* The usual wait: all ranks use one kind of inbox, none has dropped, and none is late. The loops
 * end on a vote, which keeps a warp together. False: nothing is lost, but it takes the full wait.
 */
template <class Team>
MUSTER_DEVICE bool await_bare(const Team &team, const muster_device &d, const turn &own,
                              tally &found)
{
    const uint64_t *stamps =
        inbox_stamp(d.inboxes + d.rank * d.inbox_stride, d.ranks, own.generation(), 0);
    uint64_t newest = 0;
#pragma unroll 1
    for (uint32_t first = 0; first < d.ranks; first += team.width() * Team::polls_at_once) {
        for (uint32_t polls = 0;; polls++) {
            uint64_t seen[Team::polls_at_once];
#pragma unroll
            for (uint32_t i = 0; i < Team::polls_at_once; i++)
                seen[i] = poll(stamps + min(first + team.lane() + i, d.ranks - 1));
            bool have_arrived = true;
            uint64_t largest = newest;
#pragma unroll
            for (uint32_t i = 0; i < Team::polls_at_once; i++) {
                have_arrived &= (seen[i] & MUSTER_WIRE_STAMP_MASK) > own.release;
                largest = larger(largest, seen[i]);
            }
            if (team.all(have_arrived)) {
                newest = largest;
                break;
            }
            if (polls == quick_polls)
                return false;
        }
    }
    /* A flag makes its stamp the largest. */
    found.release = team.max(newest);
    return found.release <= MUSTER_WIRE_STAMP_MASK;
}

/* The same where this rank has cargo, and expects the like from all. */
template <class Team>
MUSTER_DEVICE bool await_laden(const Team &team, const muster_device &d, const request &asked,
                               const turn &own, tally &found)
{
    uint64_t *inbox = d.inboxes + d.rank * d.inbox_stride;
    uint64_t newest = 0;
    uint64_t value = 0;
    bool are_alike = true;
#pragma unroll 1
    for (uint32_t first = 0; first < d.ranks; first += team.width()) {
        const uint32_t peer = min(first + team.lane(), d.ranks - 1);
        const uint64_t *stamp_word = inbox_stamp(inbox, d.ranks, own.generation(), peer);
        const muster_wire_cargo *cargo_words = inbox_cargo(inbox, d.ranks, own.generation(), peer);
        uint64_t seen;
        muster_wire_cargo cargo;
        for (uint32_t polls = 0;; polls++) {
            cargo = cargo_load(cargo_words);
            seen = poll(stamp_word);
            if (team.all((seen & MUSTER_WIRE_STAMP_MASK) > own.release &&
                         (!(seen & MUSTER_WIRE_HAS_CARGO) || cargo_fits(cargo, seen))))
                break;
            if (polls == quick_polls)
                return false;
        }
        are_alike &=
            (seen & ~MUSTER_WIRE_STAMP_MASK) == MUSTER_WIRE_HAS_CARGO && cargo.label == d.label;
        newest = larger(newest, seen & MUSTER_WIRE_STAMP_MASK);
        if (peer == first + team.lane()) {
            value = fold_in(asked.how, asked.choice, value, peer, cargo.word);
            if (asked.words)
                asked.words[peer] = cargo.word;
        }
    }
    found.release = team.max(newest);
    found.value = fold_lanes(team, asked.how, value);
    return team.all(are_alike);
}

/* A stamp above the last release means that the peer has arrived. It cannot be of a later
 * generation, which has the other parity or needs this rank's next arrival. */
template <class Team>
MUSTER_DEVICE tally await(const Team &team, const muster_device &d, const request &asked,
                          const turn &own)
{
    tally found = { 0, 0, MUSTER_OK, false };
    if (d.inboxes && !(own.token & MUSTER_DETAIL_OTHERS_DROPPED) && asked.limit_ns == no_limit &&
        !asked.arrivals &&
        (has_cargo(d, asked) ? await_laden(team, d, asked, own, found)
                             : await_bare(team, d, own, found))) {
        /* Pairs with arrival_fence() in the peers. */
        if (!(d.flags & MUSTER_DETAIL_RELAXED))
            acquire_polled();
        return found;
    }
    progress lane = {};
    lane.at = { d.shared, d.channel, own.generation(), own.release };
    lane.how = asked.how;
    lane.step = team.width();
    lane.choice = asked.choice;
    lane.words = asked.words;
    lane.arrivals = asked.arrivals;
    lane.deadline_ns = own.arrived_ns;
    lane.limit_ns = asked.limit_ns;
    return await_in_full(team, lane);
}

MUSTER_DEVICE outcome outcome_of(const muster_device &d, const request &asked, const turn &own,
                                 const tally &found)
{
    if (!own.is_held())
        return { own.release, 0, 0, 0, 0, 0 };
    uint64_t waited_ns = asked.wants_result ? timer_ns(d.timer_scale) - own.arrived_ns : 0;
    return { (uint64_t)found.code, found.value, own.generation(),
             found.release,        own.stamp,   waited_ns };
}

/* One thread, after publish() and await(). */
MUSTER_DEVICE void turn_give(const muster_device &d, const request &asked, const turn &own,
                             const tally &found, muster_kind kind)
{
    if (found.code == MUSTER_OK && asked.awaits) {
        tokens_give(d.state, own.token | (found.has_drops ? MUSTER_DETAIL_OTHERS_DROPPED : 0),
                    found.release);
        /* Counters that only the host reads. */
        muster_wire_costs *costs = &d.shared->costs[kind];
        add_near(&costs->count, 1);
        if (muster_wire_is_sampled(own.generation() - 1)) {
            uint64_t cost_ns = timer_ns(d.timer_scale) - own.arrived_ns;
            add_near(&costs->sampled_ns, cost_ns);
            add_near(&costs->bucket[muster_wire_bucket(cost_ns)], 1);
        }
        return;
    }
    store_near(&d.state->arrival, own.stamp);
    store_near(&d.state->arrived_ns, own.arrived_ns);
    uint64_t flag = found.code == MUSTER_E_BROKEN ? MUSTER_DETAIL_FAILED
                    : asked.drops                 ? MUSTER_DETAIL_DROPPED
                                                  : MUSTER_DETAIL_ARRIVED;
    /* Pairs with acquire_near() in tokens_examine(), by way of the tokens. */
    release_near();
    tokens_give(d.state, own.token | flag, own.release);
}

} // namespace muster_detail

#endif
