/* An agent's steps, in order: take the turn, fence, push, record, await. This is the release path
 * of every GPU wait. Not for direct use.
 *
 * A lone warp pays some 4 ns for each instruction and 15 for each branch. So the usual case runs
 * straight through, and all else is a call into tokens.h or trouble.h. */
#ifndef MUSTER_DETAIL_AGENT_H
#define MUSTER_DETAIL_AGENT_H

#include <muster/detail/tokens.h>

namespace muster_detail
{

/* Ranks in lockstep never wait long enough to look at the verdict, so they would miss an abort. */
MUSTER_DEVICE bool is_verdict_due(uint64_t token)
{
    return (uint32_t)token % 256 == 0;
}

/* Some 20 us in device memory. */
constexpr uint32_t quick_polls = 128;

MUSTER_DEVICE bool has_payload(const muster_device &d, const request &asked)
{
    return asked.has_word || d.label != 0;
}

MUSTER_DEVICE uint64_t payload_label(const muster_device &d, const request &asked)
{
    return d.label | (uint64_t)asked.call << MUSTER_WIRE_CALL_SHIFT;
}

/* In flight with each poll, so that a wait does not pass for a launch that has clashed. The word
 * stands alone. */
MUSTER_DEVICE uint32_t clash_poll(bool can_clash, const uint64_t *has_clash)
{
    return can_clash ? (uint32_t)load_near(has_clash) : 0;
}

/* Whether all ranks have one kind of inbox, and a warp has a lane for each. */
template <class Team> MUSTER_DEVICE bool is_direct(const Team &team, const muster_device &d)
{
    return (d.inboxes != nullptr) & (Team::is_alone | (d.ranks <= team.width()));
}

/* The same with more ranks than lanes, for an arrival that is only a stamp. */
template <class Team>
MUSTER_DEVICE bool is_wide(const Team &team, const muster_device &d, const request &asked)
{
    return (d.inboxes != nullptr) & !is_direct(team, d) & !has_payload(d, asked);
}

/* Agents of two launches get their turns one after the other. Two of one launch would each stand
 * for the whole rank while the other is still at work. That clash breaks the barrier. */
template <class Team>
MUSTER_DEVICE turn turn_take(const Team &team, const muster_device &d, const request &asked)
{
    if (MUSTER_RARELY(d.version != MUSTER_DEVICE_VERSION))
        return { MUSTER_DETAIL_TAKEN, 0, MUSTER_E_INVALID, 0, 0, 0 };
    /* All of these are in flight at once, if the loads come first: the compiler waits for the
     * swaps where their branch ends. Each stands alone: see tokens_give_if(). */
    const bool leads = team.lane() == 0;
    const uint64_t offset_ns = load_near(d.timer_offset);
    const uint64_t floor = load_near(&d.shared->floor);
    const uint64_t has_failed = load_near(&d.shared->has_failed);
    tokens got = {};
    uint64_t steps = 0;
    if (leads) {
        got.generation = swap_near(&d.state->generation_token, MUSTER_DETAIL_TAKEN);
        got.release = swap_near(&d.state->release_token,
                                asked.can_clash ? taken_by_launch() : MUSTER_DETAIL_TAKEN);
        if (asked.is_step) /* A branch on `served` would wait for the swaps too. */
            steps = add_near(&d.state->steps + unknown_zero(), asked.served != nullptr);
    }
    steps = leads && asked.served ? steps + 1 : 0;
    uint64_t now_ns = timer_ns(d.timer_scale);

    /* TAKEN has every flag set. */
    constexpr uint64_t flags = MUSTER_DETAIL_ARRIVED | MUSTER_DETAIL_DROPPED | MUSTER_DETAIL_FAILED;
    const bool is_unusual = ((got.generation & flags) | (got.release >> 63) | has_failed) != 0;
    if (MUSTER_RARELY(leads & (!asked.arrives | asked.checks_verdict | is_unusual |
                               is_verdict_due(got.generation)))) {
        /* Before the call, which is slow. */
        if (asked.can_clash && got.release == taken_by_launch())
            store_near(&d.state->has_clash, 1);
        got = tokens_examine(d.shared, d.channel, got, asked.arrives, asked.token, asked.is_step);
        now_ns = timer_ns(d.timer_scale);
        if (asked.is_step)
            steps = steps_recount(d.state, steps ? asked.served : nullptr, got.generation);
    }

    turn own;
    if (asked.arrives) {
        own.time_ns = now_ns + offset_ns;
        own.stamp = muster_wire_stamp(own.time_ns, larger(got.release, floor)) |
                    (has_payload(d, asked) ? MUSTER_WIRE_HAS_PAYLOAD : 0) |
                    (asked.drops ? MUSTER_WIRE_DROPS : 0);
        own.token = got.generation + (got.generation != MUSTER_DETAIL_TAKEN);
    } else {
        /* The arrival stored these, and tokens_examine() has acquired them. */
        own.time_ns = 0;
        own.stamp = load_near(&d.state->arrival);
        own.token = got.generation &
                    (got.generation != MUSTER_DETAIL_TAKEN ? ~MUSTER_DETAIL_ARRIVED : ~0ULL);
        now_ns = load_near(&d.state->arrived_ns);
    }
    /* Only the first lane's times are used. */
    team.sync();
    return { team.first(own.token),
             team.first(own.stamp),
             team.first(got.release),
             own.time_ns,
             now_ns,
             steps };
}

/* Pairs with acquire_polled() and acquire() in the peers' agents, and with the acquire load of host
 * ranks: whoever reads a stamp that these threads store next also sees all that was written before.
 */
MUSTER_DEVICE void arrival_fence(const muster_device &d, const request &asked)
{
    if (asked.arrives && !(d.flags & MUSTER_DETAIL_RELAXED))
        release();
}

/* After the polls that saw every stamp. Pairs with arrival_fence() in the peers. */
MUSTER_DEVICE void passage_fence(const muster_device &d)
{
    if (!(d.flags & MUSTER_DETAIL_RELAXED))
        acquire_polled();
}

/* Where this rank's stamp goes at a peer. */
MUSTER_DEVICE uint64_t *peer_inbox_stamp(const muster_device &d, uint64_t generation, uint32_t peer)
{
    return inbox_stamp(d.inboxes + peer * d.inbox_stride, d.ranks, generation, d.rank);
}

/* Where a peer's stamp comes in. Lanes beyond the last rank look at the last. */
MUSTER_DEVICE const uint64_t *own_inbox_stamp(const muster_device &d, uint64_t generation,
                                              uint32_t peer)
{
    return inbox_stamp(d.inboxes + d.rank * d.inbox_stride, d.ranks, generation,
                       min(peer, d.ranks - 1));
}

/* One store of the stamp, worked out before the fence has ended. */
struct alignas(16) push {
    uint64_t *to; /* Null: none. */
    uint64_t stamp;
};

template <class Team>
MUSTER_DEVICE push push_to(const Team &team, const muster_device &d, const request &asked,
                           const turn &own, uint32_t peer)
{
    const bool does = asked.arrives & own.is_held() & is_direct(team, d) & (peer < d.ranks);
    uint64_t *to = peer_inbox_stamp(d, own.token, peer);
    return { does ? to : nullptr, own.stamp };
}

/* By a thread that ran arrival_fence(). Only this rank writes the word. */
MUSTER_DEVICE void push_make(const push &ready)
{
    store_if(ready.to != nullptr, ready.to, ready.stamp);
}

/* The record and the journal, while the peers' stamps are on their way. Four lanes store a pair of
 * words each, which makes one write of each. */
template <class Team>
MUSTER_DEVICE void record_write(const Team &team, const muster_device &d, const turn &own)
{
    const uint64_t stamp = own.stamp;
    const uint64_t generation = own.generation();
    uint64_t *slot = &d.record->slot[generation & 1].stamp;
    uint64_t *entry = &d.journal[(uint32_t)generation & (d.journal_length - 1)].stamp;
    uint32_t pair = team.lane();
    do {
        const bool is_entry = pair & 2;
        const bool is_second = pair & 1;
        const uint64_t time_ns = is_entry ? own.time_ns : 0;
        const uint64_t check = muster_wire_check(stamp, time_ns, generation, d.site);
        store_pair_if(pair < 4, (is_entry ? entry : slot) + 2 * is_second,
                      is_second ? generation : stamp,
                      is_second  ? check
                      : is_entry ? time_ns
                                 : generation);
        pair += team.width();
    } while (pair - team.lane() < 4);
}

/* As push_make(), for every step-th rank from `peer`, whose word is at `to`. */
MUSTER_DEVICE_COLD void push_widely(uint64_t *to, uint64_t stride, uint32_t peer, uint32_t step,
                                    uint32_t ranks, uint64_t stamp)
{
#pragma unroll 1
    for (; peer < ranks; peer += step, to += step * stride)
        store(to, stamp);
}

/* The rest of an arrival, by the threads that ran arrival_fence(). All have the first lane's turn.
 */
template <class Team>
MUSTER_DEVICE void publish(const Team &team, const muster_device &d, const request &asked,
                           const turn &own, muster_kind kind)
{
    if (MUSTER_RARELY(!is_direct(team, d))) {
        if (is_wide(team, d, asked))
            push_widely(peer_inbox_stamp(d, own.token, team.lane()), d.inbox_stride, team.lane(),
                        team.width(), d.ranks, own.stamp);
        else
            push_by_table({ d.shared, d.channel, own.generation(), 0 }, team.lane(), team.width(),
                          own.stamp, payload_label(d, asked), asked.word);
    }
    if (has_payload(d, asked)) {
        const uint64_t label = payload_label(d, asked);
        const muster_wire_payload payload = { label, asked.word,
                                              muster_wire_checksum(own.stamp, label, asked.word),
                                              0 };
#pragma unroll 1
        for (uint32_t peer = team.lane(); peer < (Team::is_alone ? d.ranks : team.lane() + 1);
             peer++)
            payload_store_if(
                is_direct(team, d) & (peer < d.ranks),
                inbox_payload(d.inboxes + peer * d.inbox_stride, d.ranks, own.token, d.rank),
                payload);
        payload_store_if(team.lane() == 0, &d.record->slot[own.token & 1].payload, payload);
    }
    record_write(team, d, own);
    count_if(team.lane() == 0, &d.shared->costs[kind].count + unknown_zero());
}

/* The quick waits expect each stamp within 2^32 ns above the last release, and with this rank's
 * flags. Then the high half of its distance from `base` is 0, and the low halves give the next
 * release. Their loops end on a vote, which keeps a warp together. False: it takes the full wait.
 * Nothing is lost. */
MUSTER_DEVICE bool is_other_arrival(uint64_t seen, uint64_t base, uint64_t release)
{
    return ((seen - base) >> 32 != 0) & ((seen & MUSTER_WIRE_STAMP_MASK) > release);
}

template <class Team>
MUSTER_DEVICE bool await_bare(const Team &team, const muster_device &d, const turn &own,
                              bool can_clash, uint32_t &furthest)
{
    const uint64_t *stamp = own_inbox_stamp(d, own.token, team.lane());
    uint32_t polls_left = quick_polls;
    bool has_all;
    bool is_as_expected;
#pragma unroll 1
    do {
        const uint64_t seen = poll(stamp);
        const uint32_t clash = clash_poll(can_clash, &d.state->has_clash);
        furthest = (uint32_t)(seen - (own.release + 1));
        is_as_expected = team.all(((uint32_t)((seen - (own.release + 1)) >> 32) | clash) == 0);
        has_all = team.all((seen & MUSTER_WIRE_STAMP_MASK) > own.release);
    } while (!has_all & (--polls_left != 0));
    return is_as_expected;
}

/* The same for a lane with several ranks, which it takes four at a time. `stamps` is rank 0's.
 * Gives the furthest, or a number of more than 32 bits for false. */
template <class Team>
MUSTER_DEVICE uint64_t await_several(const Team &team, const uint64_t *stamps, uint32_t ranks,
                                     uint64_t release, bool can_clash, const uint64_t *has_clash)
{
    constexpr uint32_t at_once = 4;
    const uint64_t base = release + 1;
    uint32_t furthest = 0;
    uint32_t done = 0;
#pragma unroll 1
    for (uint32_t polls = 0; polls < quick_polls; polls++) {
        uint64_t seen[at_once];
        uint32_t high = clash_poll(can_clash, has_clash);
        uint32_t low = furthest;
#pragma unroll
        for (uint32_t i = 0; i < at_once; i++)
            seen[i] = poll(stamps + min(done + i * team.width() + team.lane(), ranks - 1));
#pragma unroll
        for (uint32_t i = 0; i < at_once; i++) {
            high |= (uint32_t)((seen[i] - base) >> 32);
            low = max(low, (uint32_t)(seen[i] - base));
        }
        if (team.all(high == 0)) {
            furthest = low;
            done += at_once * team.width();
            if (done >= ranks)
                return furthest;
        } else if (polls % 4 == 3 && !team.all(!is_other_arrival(seen[0], base, release))) {
            break;
        }
    }
    return ~0ULL;
}

MUSTER_DEVICE bool furthest_take(uint64_t found, uint32_t &furthest)
{
    furthest = (uint32_t)found;
    return found >> 32 == 0;
}

MUSTER_DEVICE bool await_bare(const one_thread &team, const muster_device &d, const turn &own,
                              bool can_clash, uint32_t &furthest)
{
    return furthest_take(await_several(team, own_inbox_stamp(d, own.token, 0), d.ranks, own.release,
                                       can_clash, &d.state->has_clash),
                         furthest);
}

template <class Team>
MUSTER_DEVICE_COLD uint64_t await_widely(Team team, const uint64_t *stamps, uint32_t ranks,
                                         uint64_t release, const uint64_t *has_clash)
{
    return await_several(team, stamps, ranks, release, true, has_clash);
}

/* As await_bare(), where this rank has payload, and all others have the like. */
template <class Team>
MUSTER_DEVICE bool await_laden(const Team &team, const muster_device &d, const request &asked,
                               const turn &own, uint32_t &furthest, uint64_t &value)
{
    uint64_t *inbox = d.inboxes + d.rank * d.inbox_stride;
    const uint64_t base = own.release + 1 + MUSTER_WIRE_HAS_PAYLOAD;
    uint32_t own_peer = team.lane();
#pragma unroll 1
    for (uint32_t polls = 0; polls < quick_polls; polls++) {
        const uint32_t peer = min(own_peer, d.ranks - 1);
        const muster_wire_payload payload =
            payload_load(inbox_payload(inbox, d.ranks, own.token, peer));
        const uint64_t seen = poll(inbox_stamp(inbox, d.ranks, own.token, peer));
        const uint32_t clash = clash_poll(asked.can_clash, &d.state->has_clash);
        if (team.all(((seen - base) >> 32 == 0) & payload_fits(payload, seen) &
                     (payload.label == payload_label(d, asked)) & !clash)) {
            furthest = max(furthest, (uint32_t)(seen - base));
            value = peer == own_peer ? fold_in(asked.how, asked.choice, value, peer, payload.word)
                                     : value;
            if (asked.words)
                asked.words[peer] = payload.word;
            if (!Team::is_alone || ++own_peer == d.ranks)
                return true;
        } else if (polls % 4 == 3 && !team.all(!is_other_arrival(seen, base, own.release))) {
            break;
        }
    }
    return false;
}

/* Waits if asked to, and gives the turn back. A stamp above the last release means that the peer
 * has arrived. It cannot be of a later generation, which has the other parity or needs this rank's
 * next arrival. */
template <class Team>
MUSTER_DEVICE tally turn_finish(const Team &team, const muster_device &d, const request &asked,
                                const turn &own, muster_kind kind)
{
    /* TAKEN has the flag set too. */
    const bool is_usual = asked.awaits & !(own.token & MUSTER_DETAIL_OTHERS_DROPPED) &
                          (asked.limit_ns == no_limit) & !asked.arrivals;
    const bool is_timed = is_sampled(own.token);
    uint32_t furthest = 0;
    uint64_t value = 0;
    if (MUSTER_RARELY(!(is_usual & is_direct(team, d)) ||
                      !(has_payload(d, asked)
                            ? await_laden(team, d, asked, own, furthest, value)
                            : await_bare(team, d, own, asked.can_clash, furthest)))) {
        if (!asked.awaits)
            return turn_end_early(team, d.state, own,
                                  asked.drops ? MUSTER_DETAIL_DROPPED : MUSTER_DETAIL_ARRIVED);
        if (!(is_usual & is_wide(team, d, asked)) ||
            !furthest_take(await_widely(team, own_inbox_stamp(d, own.token, 0), d.ranks,
                                        own.release, &d.state->has_clash),
                           furthest))
            return turn_finish_in_full(team, d.shared, d.channel, own,
                                       { asked.how, kind, asked.choice, asked.limit_ns,
                                         asked.timeout_ms, asked.words, asked.arrivals });
    }
    passage_fence(d);
    const uint64_t release = own.release + 1 + team.max32(furthest);
    tokens_give_if((team.lane() == 0) & !asked.keeps_turn, d.state, own.token, release);
    if (MUSTER_RARELY(is_timed))
        cost_note(team.lane(), &d.shared->costs[kind], timer_ns(d.timer_scale) - own.arrived_ns);
    return { release, fold_lanes(team, asked.how, value), MUSTER_OK, is_direct(team, d) };
}

template <class Team>
MUSTER_DEVICE outcome outcome_of(const Team &team, const muster_device &d, const request &asked,
                                 const turn &own, const tally &found)
{
    outcome result = { (uint64_t)found.code, found.value, 0, 0, 0, 0 };
    if (asked.wants_result && own.is_held()) {
        result.generation = own.generation();
        result.release = found.release;
        result.arrival = own.stamp & MUSTER_WIRE_STAMP_MASK;
        result.waited_ns = team.first(timer_ns(d.timer_scale) - own.arrived_ns);
    }
    return result;
}

} // namespace muster_detail

#endif
