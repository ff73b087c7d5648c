/* The release path of every GPU wait, from top to bottom. Not for direct use.
 *
 * An agent is the device code that arrives and waits for a rank. Its steps:
 *
 *   lock_take()          locks the channel, which gives the generation, and makes the stamp
 *   arrival_fence()      makes the rank's earlier writes visible
 *   push_make()          stores the stamp in each peer's inbox
 *   publish()            stores any payload, the record and the journal
 *   await_and_unlock()   polls the rank's own inbox, and unlocks
 *
 * The end of the file runs them for a thread, a warp and a block. grid.h does so for a grid.
 *
 * A lone warp pays some 4 ns for each instruction and 15 for each branch. So the usual case runs
 * straight through, and all else is a call into slow_path.h. */
#ifndef MUSTER_DETAIL_AGENT_H
#define MUSTER_DETAIL_AGENT_H

#include <muster/detail/slow_path.h>

namespace muster_detail
{

/* Ranks in lockstep never wait long enough to check the verdict, and would miss an abort. So they
 * also check it every 256 generations. */
MUSTER_DEVICE bool is_verdict_due(uint64_t generation_word)
{
    return (uint32_t)generation_word % 256 == 0;
}

/* How many polls a wait makes before it takes the slow path: some 20 us in device memory. */
constexpr uint32_t quick_polls = 128;

MUSTER_DEVICE bool has_payload(const muster_device &d, const request &asked)
{
    return asked.has_word || d.label != 0;
}

MUSTER_DEVICE uint64_t payload_label(const muster_device &d, const request &asked)
{
    return d.label | (uint64_t)asked.call << MUSTER_WIRE_CALL_SHIFT;
}

/* Reads the channel's has_conflict. Each poll of the stamps does so, so that no wait passes after a
 * conflict. The word carries no other data, so it needs no order. */
MUSTER_DEVICE uint32_t conflict_poll(bool can_conflict, const uint64_t *has_conflict)
{
    return can_conflict ? (uint32_t)load_device(has_conflict) : 0;
}

/* Whether the inlined fast path applies: all seats have the same route, and the team is one thread
 * or has a lane for each seat. */
template <class Team> MUSTER_DEVICE bool is_direct(const Team &team, const muster_device &d)
{
    return (d.inboxes != nullptr) & (Team::is_alone | (d.seats <= team.width()));
}

/* Whether push_widely() and await_widely() apply: all seats have the same route, there are more
 * seats than lanes, and the arrival has no payload. */
template <class Team>
MUSTER_DEVICE bool is_wide(const Team &team, const muster_device &d, const request &asked)
{
    return (d.inboxes != nullptr) & !is_direct(team, d) & !has_payload(d, asked);
}

/* Locks the channel, and makes this arrival's stamp. Agents of two launches get the lock one after
 * the other. Two units of one launch would each arrive for the whole rank while the other is still
 * at work. That is a conflict, and breaks the barrier. */
template <class Team>
MUSTER_DEVICE channel_lock lock_take(const Team &team, const muster_device &d, const request &asked)
{
    if (MUSTER_RARELY(d.version != MUSTER_DEVICE_VERSION))
        return { MUSTER_DETAIL_TAKEN, 0, MUSTER_E_INVALID, 0, 0, 0 };
    /* The compiler waits for the swaps at the end of `if (leads)`. So the loads come first, and are
     * in flight together with the swaps. None of these accesses needs an order: see unlock_if(). */
    const bool leads = team.lane() == 0;
    const uint64_t offset_ns = load_device(d.timer_offset);
    const uint64_t floor = load_device(&d.shared->floor);
    const uint64_t has_failed = load_device(&d.shared->has_failed);
    lock_words got = {};
    uint64_t steps = 0;
    if (leads) {
        got.generation = swap_device(&d.state->generation_word, MUSTER_DETAIL_TAKEN);
        got.release = swap_device(&d.state->release_word,
                                  asked.can_conflict ? taken_by_launch() : MUSTER_DETAIL_TAKEN);
        /* A step that is not counted adds 0: a branch on asked.served would wait for the swaps
         * too. */
        if (asked.is_step)
            steps = add_device(&d.state->steps + unknown_zero(), asked.served != nullptr);
    }
    steps = leads && asked.served ? steps + 1 : 0;
    uint64_t now_ns = timer_ns(d.timer_scale);

    /* TAKEN has every flag set, so testing the flags also finds a lock that was taken. */
    constexpr uint64_t flags = MUSTER_DETAIL_ARRIVED | MUSTER_DETAIL_DROPPED | MUSTER_DETAIL_FAILED;
    const bool is_unusual = ((got.generation & flags) | (got.release >> 63) | has_failed) != 0;
    if (MUSTER_RARELY(leads & (!asked.arrives | asked.checks_verdict | is_unusual |
                               is_verdict_due(got.generation)))) {
        /* A conflict is flagged before the slow call, so that the other unit sees it in time. */
        if (asked.can_conflict && got.release == taken_by_launch())
            store_device(&d.state->has_conflict, 1);
        got = lock_take_slow(d.shared, d.channel, got, asked.arrives, asked.token, asked.is_step);
        now_ns = timer_ns(d.timer_scale);
        if (asked.is_step)
            steps = steps_recount(d.state, steps ? asked.served : nullptr, got.generation);
    }

    channel_lock lock;
    if (asked.arrives) {
        lock.time_ns = now_ns + offset_ns;
        lock.stamp = muster_wire_stamp(lock.time_ns, larger(got.release, floor)) |
                     (has_payload(d, asked) ? MUSTER_WIRE_HAS_PAYLOAD : 0) |
                     (asked.drops ? MUSTER_WIRE_DROPS : 0);
        lock.generation_word = got.generation + (got.generation != MUSTER_DETAIL_TAKEN);
    } else {
        /* unlock_no_pass() stored `arrival` and `arrived_ns` at the split arrival, and
         * lock_take_slow() has acquired them. */
        lock.time_ns = 0;
        lock.stamp = load_device(&d.state->arrival);
        lock.generation_word =
            got.generation &
            (got.generation != MUSTER_DETAIL_TAKEN ? ~MUSTER_DETAIL_ARRIVED : ~0ULL);
        now_ns = load_device(&d.state->arrived_ns);
    }
    /* Only the first lane's times are used. */
    team.sync();
    return { team.first(lock.generation_word),
             team.first(lock.stamp),
             team.first(got.release),
             lock.time_ns,
             now_ns,
             steps };
}

/* Pairs with acquire_polled() and acquire() in the peers' agents, and with slot_read() on the host:
 * whoever reads a stamp that these threads store next also sees all that was written before. */
MUSTER_DEVICE void arrival_fence(const muster_device &d, const request &asked)
{
    if (asked.arrives && !(d.flags & MUSTER_DETAIL_RELAXED))
        release();
}

/* Call it after the polls that saw every stamp. Pairs with arrival_fence() in the peers, whose
 * earlier writes are then visible. */
MUSTER_DEVICE void passage_fence(const muster_device &d)
{
    if (!(d.flags & MUSTER_DETAIL_RELAXED))
        acquire_polled();
}

/* Where this rank's stamp goes at a peer. */
MUSTER_DEVICE uint64_t *peer_inbox_stamp(const muster_device &d, uint64_t generation, uint32_t peer)
{
    return inbox_stamp(d.inboxes + peer * d.inbox_stride, d.seats, generation, d.seat);
}

/* Where a peer's stamp comes in. Lanes beyond the last seat read the last seat's. */
MUSTER_DEVICE const uint64_t *own_inbox_stamp(const muster_device &d, uint64_t generation,
                                              uint32_t peer)
{
    return inbox_stamp(d.inboxes + d.seat * d.inbox_stride, d.seats, generation,
                       min(peer, d.seats - 1));
}

/* A push is one store of the stamp to a peer's inbox. It is prepared ahead, so that it can be made
 * as soon as arrival_fence() ends. */
struct alignas(16) push {
    uint64_t *to; /* Null: nothing is to be stored. */
    uint64_t stamp;
};

template <class Team>
MUSTER_DEVICE push push_to(const Team &team, const muster_device &d, const request &asked,
                           const channel_lock &lock, uint32_t peer)
{
    const bool does = asked.arrives & lock.is_held() & is_direct(team, d) & (peer < d.seats);
    uint64_t *to = peer_inbox_stamp(d, lock.generation_word, peer);
    return { does ? to : nullptr, lock.stamp };
}

/* The calling thread must have run arrival_fence(). Only this rank writes that word of the
 * inbox. */
MUSTER_DEVICE void push_make(const push &ready)
{
    store_if(ready.to != nullptr, ready.to, ready.stamp);
}

/* Writes the record's slot and the journal's entry, while the peers' stamps are on their way. It
 * does on the device what slot_write() and entry_write() do on the host. Four lanes store a pair of
 * words each, so that the slot and the entry each take one write to host memory. */
template <class Team>
MUSTER_DEVICE void record_write(const Team &team, const muster_device &d, const channel_lock &lock)
{
    const uint64_t stamp = lock.stamp;
    const uint64_t generation = lock.generation();
    uint64_t *slot = &d.record->slot[generation & 1].stamp;
    uint64_t *entry = &d.journal[(uint32_t)generation & (d.journal_length - 1)].stamp;
    uint32_t pair = team.lane();
    do {
        const bool is_entry = pair & 2;
        const bool is_second = pair & 1;
        const uint64_t time_ns = is_entry ? lock.time_ns : 0;
        const uint64_t check = muster_wire_check(stamp, time_ns, generation, d.site);
        store_pair_if(pair < 4, (is_entry ? entry : slot) + 2 * is_second,
                      is_second ? generation : stamp,
                      is_second  ? check
                      : is_entry ? time_ns
                                 : generation);
        pair += team.width();
    } while (pair - team.lane() < 4);
}

/* As push_make(), for every step-th seat from `peer` on. `to` is this rank's word in the inbox of
 * `peer`. */
MUSTER_DEVICE_COLD void push_widely(uint64_t *to, uint64_t stride, uint32_t peer, uint32_t step,
                                    uint32_t seats, uint64_t stamp)
{
#pragma unroll 1
    for (; peer < seats; peer += step, to += step * stride)
        store(to, stamp);
}

/* The rest of an arrival: the pushes that push_make() did not cover, the payload, the record and
 * the metrics' count. The calling threads must have run arrival_fence(), and must all pass the
 * first lane's `lock`. */
template <class Team>
MUSTER_DEVICE void publish(const Team &team, const muster_device &d, const request &asked,
                           const channel_lock &lock, muster_kind kind)
{
    if (MUSTER_RARELY(!is_direct(team, d))) {
        if (is_wide(team, d, asked))
            push_widely(peer_inbox_stamp(d, lock.generation_word, team.lane()), d.inbox_stride,
                        team.lane(), team.width(), d.seats, lock.stamp);
        else
            push_by_table({ d.shared, d.channel, lock.generation(), 0 }, team.lane(), team.width(),
                          lock.stamp, payload_label(d, asked), asked.word);
    }
    if (has_payload(d, asked)) {
        const uint64_t label = payload_label(d, asked);
        const muster_wire_payload payload = { label, asked.word,
                                              muster_wire_checksum(lock.stamp, label, asked.word),
                                              0 };
#pragma unroll 1
        for (uint32_t peer = team.lane(); peer < (Team::is_alone ? d.seats : team.lane() + 1);
             peer++)
            payload_store_if(is_direct(team, d) & (peer < d.seats),
                             inbox_payload(d.inboxes + peer * d.inbox_stride, d.seats,
                                           lock.generation_word, d.seat),
                             payload);
        payload_store_if(team.lane() == 0, &d.record->slot[lock.generation_word & 1].payload,
                         payload);
    }
    record_write(team, d, lock);
    count_if(team.lane() == 0, &d.shared->costs[kind].count + unknown_zero());
}

/* The fast waits. A stamp's distance is the stamp minus `base`, which is the last release plus 1,
 * with the flags of this rank's stamp. The fast waits expect every distance to fit in 32 bits: each
 * stamp has those same flags, and lies within 2^32 ns above the last release. The largest distance
 * then gives the next release. Their loops end on a vote, which keeps a warp together. A fast wait
 * that gives false has changed nothing, and the slow path takes over.
 *
 * This function tells whether `seen` is an arrival whose distance does not fit. */
MUSTER_DEVICE bool is_other_arrival(uint64_t seen, uint64_t base, uint64_t release)
{
    return ((seen - base) >> 32 != 0) & ((seen & MUSTER_WIRE_STAMP_MASK) > release);
}

template <class Team>
MUSTER_DEVICE bool await_stamps(const Team &team, const muster_device &d, const channel_lock &lock,
                                bool can_conflict, uint32_t &distance)
{
    const uint64_t *stamp = own_inbox_stamp(d, lock.generation_word, team.lane());
    uint32_t polls_left = quick_polls;
    bool has_all;
    bool is_as_expected;
#pragma unroll 1
    do {
        const uint64_t seen = poll(stamp);
        const uint32_t conflict = conflict_poll(can_conflict, &d.state->has_conflict);
        distance = (uint32_t)(seen - (lock.release + 1));
        is_as_expected = team.all(((uint32_t)((seen - (lock.release + 1)) >> 32) | conflict) == 0);
        has_all = team.all((seen & MUSTER_WIRE_STAMP_MASK) > lock.release);
    } while (!has_all & (--polls_left != 0));
    return is_as_expected;
}

/* As await_stamps(), for a lane with several seats, which it polls four at a time. `stamps` points
 * at seat 0's stamp in this rank's inbox. Gives the lane's largest distance or, if the slow path
 * must take over, a number of more than 32 bits. */
template <class Team>
MUSTER_DEVICE uint64_t await_several(const Team &team, const uint64_t *stamps, uint32_t seats,
                                     uint64_t release, bool can_conflict,
                                     const uint64_t *has_conflict)
{
    constexpr uint32_t at_once = 4;
    const uint64_t base = release + 1;
    uint32_t distance = 0;
    uint32_t done = 0;
#pragma unroll 1
    for (uint32_t polls = 0; polls < quick_polls; polls++) {
        uint64_t seen[at_once];
        uint32_t high = conflict_poll(can_conflict, has_conflict);
        uint32_t low = distance;
#pragma unroll
        for (uint32_t i = 0; i < at_once; i++)
            seen[i] = poll(stamps + min(done + i * team.width() + team.lane(), seats - 1));
#pragma unroll
        for (uint32_t i = 0; i < at_once; i++) {
            high |= (uint32_t)((seen[i] - base) >> 32);
            low = max(low, (uint32_t)(seen[i] - base));
        }
        if (team.all(high == 0)) {
            distance = low;
            done += at_once * team.width();
            if (done >= seats)
                return distance;
        } else if (polls % 4 == 3 && !team.all(!is_other_arrival(seen[0], base, release))) {
            break;
        }
    }
    return ~0ULL;
}

/* Splits what await_several() gave into the distance and whether it succeeded. */
MUSTER_DEVICE bool distance_take(uint64_t found, uint32_t &distance)
{
    distance = (uint32_t)found;
    return found >> 32 == 0;
}

MUSTER_DEVICE bool await_stamps(const one_thread &team, const muster_device &d,
                                const channel_lock &lock, bool can_conflict, uint32_t &distance)
{
    return distance_take(await_several(team, own_inbox_stamp(d, lock.generation_word, 0), d.seats,
                                       lock.release, can_conflict, &d.state->has_conflict),
                         distance);
}

template <class Team>
MUSTER_DEVICE_COLD uint64_t await_widely(Team team, const uint64_t *stamps, uint32_t seats,
                                         uint64_t release, const uint64_t *has_conflict)
{
    return await_several(team, stamps, seats, release, true, has_conflict);
}

/* As await_stamps(), where this rank's arrival has a payload. It succeeds only if every peer's
 * payload has the same label and call. */
template <class Team>
MUSTER_DEVICE bool await_payloads(const Team &team, const muster_device &d, const request &asked,
                                  const channel_lock &lock, uint32_t &distance, uint64_t &value)
{
    uint64_t *inbox = d.inboxes + d.seat * d.inbox_stride;
    const uint64_t base = lock.release + 1 + MUSTER_WIRE_HAS_PAYLOAD;
    uint32_t own_peer = team.lane();
#pragma unroll 1
    for (uint32_t polls = 0; polls < quick_polls; polls++) {
        const uint32_t peer = min(own_peer, d.seats - 1);
        const muster_wire_payload payload =
            payload_load(inbox_payload(inbox, d.seats, lock.generation_word, peer));
        const uint64_t seen = poll(inbox_stamp(inbox, d.seats, lock.generation_word, peer));
        const uint32_t conflict = conflict_poll(asked.can_conflict, &d.state->has_conflict);
        if (team.all(((seen - base) >> 32 == 0) & payload_fits(payload, seen) &
                     (payload.label == payload_label(d, asked)) & !conflict)) {
            distance = max(distance, (uint32_t)(seen - base));
            value = peer == own_peer
                        ? reduce_word(asked.op, asked.operand, value, peer, payload.word)
                        : value;
            if (asked.words)
                asked.words[peer] = payload.word;
            if (!Team::is_alone || ++own_peer == d.seats)
                return true;
        } else if (polls % 4 == 3 && !team.all(!is_other_arrival(seen, base, lock.release))) {
            break;
        }
    }
    return false;
}

/* Waits if asked to, and unlocks. A stamp above the last release means that the peer has arrived at
 * this generation. The stamp cannot be of a later one: the next generation uses the other slot, and
 * no peer gets beyond that before this rank arrives again. */
template <class Team>
MUSTER_DEVICE wait_result await_and_unlock(const Team &team, const muster_device &d,
                                           const request &asked, const channel_lock &lock,
                                           muster_kind kind)
{
    /* TAKEN has the bit OTHERS_DROPPED set too, so is_usual is false for a refused lock. */
    const bool is_usual = asked.awaits & !(lock.generation_word & MUSTER_DETAIL_OTHERS_DROPPED) &
                          (asked.limit_ns == no_limit) & !asked.arrivals;
    const bool is_timed = is_sampled(lock.generation_word);
    uint32_t distance = 0;
    uint64_t value = 0;
    if (MUSTER_RARELY(!(is_usual & is_direct(team, d)) ||
                      !(has_payload(d, asked)
                            ? await_payloads(team, d, asked, lock, distance, value)
                            : await_stamps(team, d, lock, asked.can_conflict, distance)))) {
        if (!asked.awaits)
            return unlock_no_pass(team, d.state, lock,
                                  asked.drops ? MUSTER_DETAIL_DROPPED : MUSTER_DETAIL_ARRIVED);
        if (!(is_usual & is_wide(team, d, asked)) ||
            !distance_take(await_widely(team, own_inbox_stamp(d, lock.generation_word, 0), d.seats,
                                        lock.release, &d.state->has_conflict),
                           distance))
            return await_and_unlock_slow(team, d.shared, d.channel, lock,
                                         { asked.op, kind, asked.operand, asked.limit_ns,
                                           asked.timeout_ms, asked.words, asked.arrivals });
    }
    passage_fence(d);
    const uint64_t release = lock.release + 1 + team.max32(distance);
    unlock_if((team.lane() == 0) & !asked.keeps_lock, d.state, lock.generation_word, release);
    if (MUSTER_RARELY(is_timed))
        cost_note(team.lane(), &d.shared->costs[kind], timer_ns(d.timer_scale) - lock.arrived_ns);
    return { release, reduce_lanes(team, asked.op, value), MUSTER_OK, is_direct(team, d) };
}

template <class Team>
MUSTER_DEVICE outcome outcome_of(const Team &team, const muster_device &d, const request &asked,
                                 const channel_lock &lock, const wait_result &found)
{
    outcome result = { (uint64_t)found.code, found.value, 0, 0, 0, 0 };
    if (asked.wants_result && lock.is_held()) {
        result.generation = lock.generation();
        result.release = found.release;
        result.arrival = lock.stamp & MUSTER_WIRE_STAMP_MASK;
        result.waited_ns = team.first(timer_ns(d.timer_scale) - lock.arrived_ns);
    }
    return result;
}

/* Running the steps above as a thread, a warp or a block. All of its threads get the outcome. */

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

/* All steps after lock_take(), for a team that has no other warp to fence for it. */
template <class Team>
MUSTER_DEVICE wait_result arrive_and_await(const Team &team, const muster_device &d,
                                           const request &asked, channel_lock lock,
                                           muster_kind kind)
{
    push ready = push_to(team, d, asked, lock, team.lane());
    lock.time_ns = team.first(lock.time_ns);
    arrival_fence(d, asked);
    push_make(ready);
#pragma unroll 1
    for (uint32_t peer = 1; Team::is_alone && peer < d.seats; peer++)
        push_make(push_to(team, d, asked, lock, peer));
    if (asked.arrives && lock.is_held())
        publish(team, d, asked, lock, kind);
    team.sync();
    const wait_result found = await_and_unlock(team, d, asked, lock, kind);
    team.sync();
    return found;
}

template <class Team>
MUSTER_DEVICE outcome run_as_team(const Team &team, const muster_device &d, const request &asked,
                                  muster_kind kind)
{
    team.sync();
    const channel_lock lock = lock_take(team, d, asked);
    return outcome_of(team, d, asked, lock, arrive_and_await(team, d, asked, lock, kind));
}

/* What a block's warps pass each other in shared memory. A __syncthreads() lies between each
 * field's reads and its next write. */
struct block_shared {
    push pushes[widest_warp];
    channel_lock lock;
    outcome result;
    uint64_t gathered;
};

MUSTER_DEVICE block_shared &this_block_shared()
{
    __shared__ block_shared block;
    return block;
}

/* Copies only what the caller asked for, since each word costs an instruction. */
MUSTER_DEVICE void outcome_copy(const request &asked, const outcome &from, outcome &to)
{
    if (asked.wants_result)
        to = from;
    to.code = from.code;
    if (asked.op != reduce_none)
        to.value = from.value;
}

/* The warp that has awaited calls this, to leave the outcome for outcome_share(). */
MUSTER_DEVICE void outcome_store(const one_warp &team, const request &asked, const outcome &result)
{
    if (team.lane() == 0)
        outcome_copy(asked, result, this_block_shared().result);
}

/* The whole block calls this, and every thread gets the stored outcome. Going through shared memory
 * is faster than a __syncthreads() with a vote. */
MUSTER_DEVICE outcome outcome_share(const request &asked)
{
    outcome result = {};
    __syncthreads();
    outcome_copy(asked, this_block_shared().result, result);
    return result;
}

/* Runs the agent in a block that has just started or synchronized. A fence stalls its whole warp
 * and waits for that warp's loads. So the first warp fences and publishes, while the second, if
 * there is one, locks and awaits. The warp that has awaited then calls on_end(team, lock,
 * found). */
template <class OnEnd>
MUSTER_DEVICE void work_in_block(const muster_device &d, const request &asked, muster_kind kind,
                                 OnEnd on_end)
{
    block_shared &block = this_block_shared();
    const uint32_t warp = thread_in_block() / warp_size();
    const one_warp team = { thread_in_block() % warp_size(), min(threads_in_block(), warp_size()) };
    const bool publishes = warp == 0;
    const bool awaits = warp == (threads_in_block() >= 2 * warp_size());

    channel_lock lock = {};
    if (publishes)
        arrival_fence(d, asked);
    if (awaits) {
        lock = lock_take(team, d, asked);
        block.pushes[team.lane()] = push_to(team, d, asked, lock, team.lane());
        if (team.lane() == 0)
            block.lock = lock;
    }
    __syncthreads();

    if (publishes) {
        push_make(block.pushes[team.lane()]);
        if (asked.arrives && block.lock.is_held())
            publish(team, d, asked, channel_lock(block.lock), kind);
    }
    if (awaits) {
        /* Tells the host that the step is served. This comes after the fence, since a store to host
         * memory during the fence holds up the stream. */
        store_if(lock.steps != 0, asked.served, lock.steps);
        team.sync();
        on_end(team, lock, await_and_unlock(team, d, asked, lock, kind));
    }
}

/* As work_in_block(), and all threads get the outcome. */
template <class OnEnd>
MUSTER_DEVICE outcome run_in_block(const muster_device &d, const request &asked, muster_kind kind,
                                   OnEnd on_end)
{
    work_in_block(d, asked, kind,
                  [&](const one_warp &team, const channel_lock &lock, const wait_result &found) {
                      on_end(team, lock, found);
                      outcome_store(team, asked, outcome_of(team, d, asked, lock, found));
                  });
    return outcome_share(asked);
}

MUSTER_DEVICE outcome run_as_block(const muster_device &d, const request &asked, muster_kind kind)
{
    __syncthreads();
    return run_in_block(d, asked, kind,
                        [](const one_warp &, const channel_lock &, const wait_result &) {});
}

} // namespace muster_detail

#endif
