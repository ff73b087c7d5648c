/* An agent's slow paths: a rank is late or gone, seats have different routes, the channel is
 * locked, the call is out of order, or the barrier is broken. Every loop here has a deadline. Not
 * for direct use.
 *
 * A kernel gets as many registers as its deepest call needs, however rare that is. So these are
 * small functions that keep their state in memory. */
#ifndef MUSTER_DETAIL_SLOW_PATH_H
#define MUSTER_DETAIL_SLOW_PATH_H

#include <muster/detail/request.h>

namespace muster_detail
{

/* How often a long wait checks the segment for failures. A check takes about 1.5 us, during which
 * an arrival goes unseen. */
constexpr uint64_t check_every_ns = 16000;

/* The time between checks grows with the square of the seats, since every rank may check every
 * other. If all those checks took longer than the time between them, the checking ranks would pass
 * late, and make the others check at the next generation. */
MUSTER_DEVICE uint64_t check_period_ns(uint32_t seats)
{
    const uint32_t warps = (seats + 31) / 32;
    return check_every_ns * warps * warps;
}

/* The rank, channel and generation of one wait. A stamp above the threshold is an arrival at that
 * generation. */
struct wait_context {
    muster_detail_rank *shared;
    uint32_t channel;
    uint64_t generation;
    uint64_t threshold;

    MUSTER_DEVICE muster_wire_record *record(uint32_t seat) const
    {
        return shared->records + ((uint64_t)channel * shared->seats + seat);
    }
    MUSTER_DEVICE muster_detail_channel *state() const
    {
        return shared->channels + channel;
    }
    MUSTER_DEVICE uint64_t now_ns() const
    {
        return timer_ns(shared->timer_scale);
    }
    /* An earlier agent's drops_note() wrote the bit, and fenced before that agent unlocked. */
    MUSTER_DEVICE bool has_dropped(uint32_t seat) const
    {
        return load_device(&state()->dropped[seat / 64]) >> (seat % 64) & 1;
    }
};

/* Stores an arrival in the inboxes of every step-th seat from `first` on, which it looks up in
 * inbox_of. For barriers whose seats are many or have different routes. */
MUSTER_DEVICE_COLD void push_by_table(wait_context at, uint32_t first, uint32_t step,
                                      uint64_t stamp, uint64_t label, uint64_t word)
{
    const uint32_t seats = at.shared->seats;
    const muster_wire_payload payload = { label, word, muster_wire_checksum(stamp, label, word),
                                          0 };
#pragma unroll 1
    for (uint32_t peer = first; peer < seats; peer += step) {
        uint64_t *inbox = at.shared->inbox_of[peer];
        if (!inbox)
            continue;
        inbox += at.channel * muster_wire_inbox_words(seats);
        store(inbox_stamp(inbox, seats, at.generation, at.shared->seat), stamp);
        payload_store_if(stamp & MUSTER_WIRE_HAS_PAYLOAD,
                         inbox_payload(inbox, seats, at.generation, at.shared->seat), payload);
    }
}

struct peer_arrival {
    uint64_t stamp; /* With its flags. 0: the rank has not arrived. */
    uint64_t label;
    uint64_t word;
};

/* Reads a seat's arrival by one route, without waiting. The caller's acquire() pairs with the
 * release that came before the peer's store. */
MUSTER_DEVICE_COLD peer_arrival peek(const wait_context &at, uint32_t seat, uint32_t route)
{
    const muster_wire_slot *slot = &at.record(seat)->slot[at.generation & 1];
    const uint64_t *stamp_word = &slot->stamp;
    const muster_wire_payload *payload_words = &slot->payload;
    if (route != MUSTER_DETAIL_BY_RECORD) {
        uint32_t seats = at.shared->seats;
        uint64_t *inbox = at.shared->own_inbox[route] + at.channel * muster_wire_inbox_words(seats);
        stamp_word = inbox_stamp(inbox, seats, at.generation, seat);
        payload_words = inbox_payload(inbox, seats, at.generation, seat);
    }
    uint64_t stamp = load(stamp_word);
    if ((stamp & MUSTER_WIRE_STAMP_MASK) <= at.threshold)
        return {};
    if (!(stamp & MUSTER_WIRE_HAS_PAYLOAD))
        return { stamp, 0, 0 };
    muster_wire_payload payload = payload_load(payload_words);
    return payload_fits(payload, stamp) ? peer_arrival{ stamp, payload.label, payload.word }
                                        : peer_arrival{};
}

/* Why the seat's rank will never arrive, or MUSTER_OK. The caller's acquire() pairs with the writes
 * that end a seat, and with device_error_end(), so that the caller then sees the rank's last
 * arrival. */
MUSTER_DEVICE muster_code liveness_read(const muster_detail_rank *shared, uint32_t seat)
{
    const muster_wire_liveness *liveness = &shared->liveness[seat];
    uint32_t futex = load(&liveness->mutex[0]);
    uint32_t presence = load(&liveness->presence);
    if (load(&liveness->device_error))
        return MUSTER_E_BROKEN;
    if (presence == MUSTER_WIRE_LEFT)
        return MUSTER_E_LEFT;
    return presence == MUSTER_WIRE_LOST || (futex & MUSTER_WIRE_OWNER_DIED) ? MUSTER_E_DIED
                                                                            : MUSTER_OK;
}

MUSTER_DEVICE bool is_broken(const muster_detail_rank *shared)
{
    return load(shared->verdict) | load_device(&shared->has_failed);
}

/* The timeout lies in host memory, so only a wait that lasts this long reads it. */
constexpr uint64_t first_deadline_ns = 1000000;

/* How long deadline_renew() waits for two ticks of the service thread. That thread ticks five times
 * in this time, unless its process is stopped. */
constexpr uint64_t tick_timeout_ns = 100000000;

MUSTER_DEVICE uint64_t timeout_now_ms(const muster_detail_rank *shared)
{
    return load(&shared->records[shared->seat].timeout_ms);
}

/* Gives the next deadline, or 0 if the time is up. A kernel runs on while its job is suspended, and
 * that time must not count. So the time is up only once the service thread has been seen to tick,
 * and has said how long the process stood still. */
MUSTER_DEVICE_COLD uint64_t deadline_renew(muster_detail_rank *shared, uint32_t channel,
                                           uint64_t since_ns, uint64_t timeout_ms)
{
    const wait_context at = { shared, channel, 0, 0 };
    const uint64_t asked_ns = at.now_ns();
    uint64_t deadline_ns = since_ns + timeout_ms * 1000000;
    if (asked_ns < deadline_ns)
        return deadline_ns;
    /* Waits for two ticks: the first may have begun before the process was stopped, and then does
     * not report that pause. */
    const uint32_t *ticks = &shared->records[shared->seat].ticks;
    for (const uint32_t first = load(ticks); load(ticks) - first < 2;) {
        if (liveness_read(shared, shared->seat) != MUSTER_OK)
            return 0;
        if (at.now_ns() - asked_ns > tick_timeout_ns)
            return asked_ns;
    }
    acquire(); /* Pairs with the release in the library's pauses_publish(). */
    deadline_ns += (uint64_t)load(&at.record(shared->seat)->paused_ms) * 1000000;
    return asked_ns < deadline_ns ? deadline_ns : 0;
}

/* A GPU cannot compare and swap in host memory, so it reports a device error, which the next CPU to
 * check turns into the verdict. Only a rank's first failing agent gets true here. It then stores
 * the missing seats, and calls device_error_end(). */
MUSTER_DEVICE bool device_error_begin(const wait_context &at)
{
    if (swap_device(&at.shared->has_failed, 1) != 0)
        return false;
    store(&at.record(at.shared->seat)->failed_at, at.generation);
    return true;
}

MUSTER_DEVICE void device_error_end(const wait_context &at, muster_code cause)
{
    /* Pairs with the acquire load in verdict_collect(), and with acquire() in other agents. */
    release();
    store(&at.shared->liveness[at.shared->seat].device_error, at.channel << 8 | (uint32_t)cause);
    if (at.shared->is_fatal) {
        __threadfence_system(); /* The error must reach the host before the context dies. */
        trap();
    }
}

/* Breaks the barrier for a conflict. The agent that has the lock calls this, since it knows the
 * exact generation. */
MUSTER_DEVICE_COLD void conflict_fail(const wait_context &at)
{
    if (device_error_begin(at)) {
        store(&at.record(at.shared->seat)->misuse, (uint32_t)MUSTER_WIRE_TWO_AT_ONCE);
        device_error_end(at, MUSTER_E_INVALID);
    }
}

MUSTER_DEVICE bool is_taken(const muster_detail_channel *state)
{
    return load_device(&state->generation_word) == MUSTER_DETAIL_TAKEN;
}

/* Reports a device error that names this rank as missing. For a rank that cannot make its next
 * arrival, through no fault of another. */
MUSTER_DEVICE_COLD void blame_self(muster_detail_rank *shared, uint32_t channel, muster_code cause)
{
    wait_context at = { shared, channel, 0, 0 };
    /* The channel may be locked, so the generation is also read from the rank's record, which only
     * this GPU writes. */
    const muster_wire_slot *slot = at.record(shared->seat)->slot;
    uint64_t generation_word = load_device(&at.state()->generation_word);
    at.generation = 1 + larger(larger(load(&slot[0].generation), load(&slot[1].generation)),
                               generation_word == MUSTER_DETAIL_TAKEN
                                   ? 0
                                   : generation_word & MUSTER_DETAIL_GENERATION_MASK);
    if (device_error_begin(at)) {
        store(&at.record(shared->seat)->missing[shared->seat / 64],
              (uint64_t)1 << (shared->seat % 64));
        device_error_end(at, cause);
    }
}

/* Checks every seat a last time, in one thread. Gives false if the wait can still succeed. Else it
 * gives true, and this rank has reported a device error. `has_arrived` is about this rank. */
MUSTER_DEVICE_COLD bool give_up(const wait_context &at, bool is_overdue, bool has_arrived)
{
    const muster_detail_rank *shared = at.shared;
    bool was_broken = is_broken(shared);
    uint64_t *missing = at.state()->missing;
    bool is_anyone_missing = !has_arrived;
    muster_code gone = MUSTER_OK;

    for (uint32_t seat = 0; seat < shared->seats; seat++) {
        if (seat % 64 == 0)
            missing[seat / 64] = 0;
        if (seat == shared->seat || at.has_dropped(seat))
            continue;
        /* Failures first and arrivals second: a rank that arrived and then died fails nobody
         * here. */
        muster_code liveness = liveness_read(shared, seat);
        acquire();
        if (peek(at, seat, MUSTER_DETAIL_BY_RECORD).stamp)
            continue;
        missing[seat / 64] |= 1ULL << (seat % 64);
        is_anyone_missing = true;
        was_broken |= liveness == MUSTER_E_BROKEN;
        /* Assigning the call's result to `gone` would cost the kernels up to four registers. */
        if (muster_wire_first_cause(gone, liveness) == liveness)
            gone = liveness;
    }
    if (!is_anyone_missing || (!was_broken && gone == MUSTER_OK && !is_overdue))
        return false;
    if (device_error_begin(at)) {
        for (uint32_t i = 0; i < MUSTER_WIRE_SET_WORDS; i++)
            store(&at.record(shared->seat)->missing[i], missing[i]);
        device_error_end(
            at, muster_wire_first_cause(was_broken ? MUSTER_E_BROKEN : gone, MUSTER_E_TIMEOUT));
    }
    return true;
}

/* The parts of a request that matter to the wait. */
struct wait_request {
    reduction op;
    muster_kind kind;
    uint64_t operand;
    uint64_t limit_ns;
    uint64_t timeout_ms;
    uint64_t *words;
    uint64_t *arrivals;
};

/* One lane's share of a wait. */
struct progress {
    wait_context at;
    channel_lock lock;
    wait_request asked;
    uint32_t step;
    uint64_t deadline_ns;
    uint64_t limit_ns;
    uint64_t next_check_ns;
    uint32_t next;    /* The first of this lane's seats whose arrival it has not seen. */
    uint32_t watched; /* The seat whose liveness it read last. */
    uint64_t release;
    uint64_t value;
    uint64_t label;
    uint32_t call;
    bool disagrees; /* Two of this lane's arrivals differ in the label or the call. */
    bool has_drops;
};

/* Takes in the arrivals of the lane's seats, in order, up to the first that is missing. True once
 * it has seen all. */
MUSTER_DEVICE_COLD bool advance(progress &lane, bool reads_records)
{
    for (; lane.next < lane.at.shared->seats; lane.next += lane.step) {
        peer_arrival seen = {};
        if (!lane.at.has_dropped(lane.next)) {
            seen = peek(lane.at, lane.next, lane.at.shared->route[lane.next]);
            /* The record is the truth, so a write to the inbox that was lost only slows. */
            if (!seen.stamp && reads_records)
                seen = peek(lane.at, lane.next, MUSTER_DETAIL_BY_RECORD);
            if (!seen.stamp)
                return false;
            if (!(seen.stamp & MUSTER_WIRE_DROPS))
                lane.value = reduce_word(lane.asked.op, lane.asked.operand, lane.value, lane.next,
                                         seen.word);
            const uint64_t label = seen.label & MUSTER_WIRE_LABEL_MASK;
            const uint32_t call = muster_wire_call_id(seen.stamp, seen.label);
            lane.disagrees |= (label && lane.label && label != lane.label) ||
                              (call && lane.call && call != lane.call);
            lane.label |= label;
            lane.call |= call;
        }
        lane.release = larger(lane.release, seen.stamp & MUSTER_WIRE_STAMP_MASK);
        lane.has_drops |= (seen.stamp & MUSTER_WIRE_DROPS) != 0;
        if (lane.asked.words)
            lane.asked.words[lane.next] = seen.word;
        if (lane.asked.arrivals)
            lane.asked.arrivals[lane.next] = seen.stamp & MUSTER_WIRE_STAMP_MASK;
    }
    return true;
}

/* A quick check for failures: false if the wait may have to give up. Each call checks another of
 * the lane's seats, so that a late rank does not hide a dead one. */
MUSTER_DEVICE_COLD bool can_wait(progress &lane)
{
    const muster_detail_rank *shared = lane.at.shared;
    lane.watched += lane.step;
    if (lane.watched >= shared->seats || lane.watched < lane.next)
        lane.watched = lane.next;
    if (is_broken(shared))
        return false;
    return lane.watched >= shared->seats || liveness_read(shared, lane.watched) == MUSTER_OK ||
           lane.at.has_dropped(lane.watched) ||
           peek(lane.at, lane.watched, MUSTER_DETAIL_BY_RECORD).stamp;
}

/* Notes the seats that dropped at this generation, so that later waits leave them out. */
MUSTER_DEVICE_COLD void drops_note(const wait_context &at)
{
    for (uint32_t seat = 0; seat < at.shared->seats; seat++) {
        if (at.has_dropped(seat))
            continue;
        uint64_t stamp = peek(at, seat, at.shared->route[seat]).stamp |
                         peek(at, seat, MUSTER_DETAIL_BY_RECORD).stamp;
        if (!(stamp & MUSTER_WIRE_DROPS))
            continue;
        uint64_t *word = &at.state()->dropped[seat / 64];
        uint64_t bits = load_device(word) | 1ULL << (seat % 64);
        store_device(word, bits);
        store(&at.record(at.shared->seat)->dropped[seat / 64], bits);
    }
    /* Pairs with acquire_device() in the next agent's await_and_unlock_slow(). */
    release();
}

/* As deadline_renew(), with the wait's own timeout. Only the first lane calls it. */
MUSTER_DEVICE_COLD uint64_t waiter_deadline_renew(const progress &lane)
{
    const uint64_t timeout_ms =
        lane.asked.timeout_ms ? lane.asked.timeout_ms : timeout_now_ms(lane.at.shared);
    /* The verdict's text names this timeout. device_error_end() publishes the store. */
    store(&lane.at.record(lane.at.shared->seat)->failed_after_ms, timeout_ms);
    return deadline_renew(lane.at.shared, lane.at.channel, lane.lock.arrived_ns, timeout_ms);
}

/* Gives MUSTER_OK once all have arrived. The first lane's clock decides for all. */
template <class Team> MUSTER_DEVICE muster_code arrivals_await(const Team &team, progress &lane)
{
    for (;;) {
        const uint64_t now_ns = team.first(lane.at.now_ns());
        const bool is_due = now_ns >= lane.deadline_ns;
        const bool is_past_limit = now_ns >= lane.limit_ns;
        const bool checks = is_due || is_past_limit || now_ns >= lane.next_check_ns;
        const bool has_all = team.all(advance(lane, checks));
        if (!team.all(!load_device(&lane.at.state()->has_conflict))) {
            if (team.lane() == 0)
                conflict_fail(lane.at);
            return MUSTER_E_BROKEN;
        }
        if (has_all)
            return MUSTER_OK;
        if (!checks)
            continue;
        if (is_due)
            lane.deadline_ns = team.first(team.lane() == 0 ? waiter_deadline_renew(lane) : 0);
        const bool is_overdue = lane.deadline_ns == 0;
        if (!team.all(can_wait(lane) && !is_overdue) &&
            !team.all(team.lane() != 0 || !give_up(lane.at, is_overdue, true)))
            return MUSTER_E_BROKEN;
        if (is_past_limit)
            return MUSTER_PENDING;
        lane.next_check_ns = team.first(lane.at.now_ns()) + check_period_ns(lane.at.shared->seats);
    }
}

/* Unlocks without passing. The flag says why: the generation is still to be awaited (ARRIVED), or
 * never will be (DROPPED or FAILED). */
template <class Team>
MUSTER_DEVICE_COLD wait_result unlock_no_pass(Team team, muster_detail_channel *state,
                                              channel_lock lock, uint64_t flag)
{
    if (!lock.is_held())
        return { 0, 0, lock.refusal(), false };
    if (team.lane() == 0) {
        store_device(&state->arrival, lock.stamp & MUSTER_WIRE_STAMP_MASK);
        store_device(&state->arrived_ns, lock.arrived_ns);
        /* Pairs with acquire_device() in lock_take_slow(), by way of the lock. */
        release_device();
        unlock_if(true, state, lock.generation_word | flag, lock.release);
    }
    team.sync();
    return { 0, 0, MUSTER_OK, false };
}

/* Adds a timed wait to the metrics. Only the host reads these counters. */
MUSTER_DEVICE_COLD void cost_note(uint32_t lane, muster_wire_costs *costs, uint64_t cost_ns)
{
    if (lane == 0) {
        add_device(&costs->sampled_ns, cost_ns);
        add_device(&costs->bucket[muster_wire_bucket(cost_ns)], 1);
    }
}

/* Fails with a mismatch unless all arrivals agree on the label and the call. */
template <class Team>
MUSTER_DEVICE muster_code arrivals_compare(const Team &team, const progress &lane)
{
    const uint64_t label = team.max(lane.label);
    const uint32_t call = team.max32(lane.call);
    if (team.all(!lane.disagrees && (!lane.label || lane.label == label) &&
                 (!lane.call || lane.call == call)))
        return MUSTER_OK;
    if (team.lane() == 0 && device_error_begin(lane.at))
        device_error_end(lane.at, MUSTER_E_MISMATCH);
    return MUSTER_E_BROKEN;
}

/* Gives the reduction of all ranks' words. Across hosts the daemon has worked it out, and the
 * proxy's stamp, which a lane has acquired, makes that result visible. */
template <class Team> MUSTER_DEVICE uint64_t words_reduce(const Team &team, const progress &lane)
{
    const wait_request &asked = lane.asked;
    if (!lane.at.shared->reductions || asked.op == reduce_none)
        return reduce_lanes(team, asked.op, lane.value);
    const muster_wire_reductions *reductions = &lane.at.shared->reductions[lane.at.generation & 1];
    return asked.op == reduce_sum ? reductions->sum
                                  : muster_wire_largest(reductions, asked.operand);
}

/* The general form of await_and_unlock(), for all cases that the fast waits do not finish. */
template <class Team>
MUSTER_DEVICE_COLD wait_result await_and_unlock_slow(Team team, muster_detail_rank *shared,
                                                     uint32_t channel, channel_lock lock,
                                                     wait_request asked)
{
    if (!lock.is_held())
        return { 0, 0, lock.refusal(), false };
    /* Pairs with the fence in drops_note(), by way of the lock. */
    acquire_device();
    progress lane = {};
    lane.at = { shared, channel, lock.generation(), lock.release };
    lane.lock = lock;
    lane.asked = asked;
    lane.step = team.width();
    lane.next = team.lane();
    lane.watched = shared->seats;
    const uint64_t started_ns = team.first(lane.at.now_ns());
    lane.deadline_ns = team.first(lock.arrived_ns) + first_deadline_ns;
    lane.limit_ns = asked.limit_ns > no_limit - started_ns ? no_limit : started_ns + asked.limit_ns;
    lane.next_check_ns = started_ns + check_period_ns(shared->seats);

    muster_code code = arrivals_await(team, lane);
    /* Pairs with arrival_fence() in the peers' agents, and with the release of host ranks. */
    acquire();
    code = code == MUSTER_OK ? arrivals_compare(team, lane) : code;
    team.sync();
    if (code != MUSTER_OK) {
        unlock_no_pass(team, lane.at.state(), lane.lock,
                       code == MUSTER_PENDING ? MUSTER_DETAIL_ARRIVED : MUSTER_DETAIL_FAILED);
        return { 0, 0, code, false };
    }
    if (!team.all(!lane.has_drops)) {
        if (team.lane() == 0)
            drops_note(lane.at);
        lane.lock.generation_word |= MUSTER_DETAIL_OTHERS_DROPPED;
    }
    if (is_sampled(lane.at.generation))
        cost_note(team.lane(), &lane.at.shared->costs[lane.asked.kind],
                  lane.at.now_ns() - lane.lock.arrived_ns);
    team.sync();
    const uint64_t value = team.first(words_reduce(team, lane));
    const uint64_t release = team.max(lane.release);
    unlock_if(team.lane() == 0, lane.at.state(), lane.lock.generation_word, release);
    return { release, value, MUSTER_OK, false };
}

/* Taking the lock, where one swap of each word was not enough */

/* How long to wait for the lock. The agent that has it is bound by its own timeout, so twice the
 * rank's longest timeout is enough. A hold has no such bound, but is not waited for any longer. */
MUSTER_DEVICE uint64_t lock_timeout_ms(const muster_detail_rank *shared)
{
    return 2 * load(&shared->records[shared->seat].longest_timeout_ms) + 1000;
}

/* What a user's kernel leaves in the release word while it has the lock. Another unit of the same
 * launch finds it there, and so detects the conflict. */
MUSTER_DEVICE uint64_t taken_by_launch()
{
    return 1ULL << 63 | launch_id();
}

MUSTER_DEVICE bool is_release_taken(uint64_t release_word)
{
    return release_word >> 63;
}

struct lock_words {
    uint64_t generation;
    uint64_t release;
};

/* Waits for the lock. If two agents want it at once, each may have got one of its words: the one
 * with the generation word goes first, and the other gives the release word back. If the lock is
 * refused, this gives TAKEN in `generation` and the code in `release`. */
MUSTER_DEVICE lock_words lock_wait(const wait_context &at, lock_words got, bool is_step)
{
    muster_detail_channel *state = at.state();
    const bool gives_back = got.generation == MUSTER_DETAIL_TAKEN && !is_release_taken(got.release);
    if (gives_back) {
        store_device(&state->release_word, got.release);
        got.release = MUSTER_DETAIL_TAKEN;
    }
    const uint64_t started_ns = at.now_ns();
    for (uint64_t deadline_ns = started_ns + first_deadline_ns; is_release_taken(got.release);) {
        /* Giving the release word back wiped this unit's launch id, perhaps before the other unit
         * saw it. So if this launch's id is there now, the other unit wrote it. Neither word
         * carries other data, so they need no order. */
        if (gives_back && !is_step && got.generation == MUSTER_DETAIL_TAKEN &&
            load_device(&state->release_word) == taken_by_launch())
            store_device(&state->has_conflict, 1);
        if (got.generation == MUSTER_DETAIL_TAKEN)
            got.generation = swap_device(&state->generation_word, MUSTER_DETAIL_TAKEN);
        else
            got.release = swap_device(&state->release_word,
                                      is_step ? MUSTER_DETAIL_TAKEN : taken_by_launch());
        if (!is_release_taken(got.release))
            break;
        if (at.now_ns() >= deadline_ns)
            deadline_ns =
                deadline_renew(at.shared, at.channel, started_ns, lock_timeout_ms(at.shared));
        const bool is_hopeless = load_device(&at.shared->has_failed) || !deadline_ns;
        /* A user's kernel does not wait for a hold: the hold may be the caller's own, and would
         * then never end. */
        if (is_hopeless || (!is_step && load_device(&state->is_held))) {
            if (got.generation != MUSTER_DETAIL_TAKEN)
                store_device(&state->generation_word, got.generation);
            compare_swap_device(&state->release_word, taken_by_launch(), MUSTER_DETAIL_TAKEN);
            return { MUSTER_DETAIL_TAKEN,
                     (uint64_t)(is_hopeless ? MUSTER_E_BROKEN : MUSTER_E_INVALID) };
        }
    }
    return got;
}

/* Copies a count from device memory to the host. Other kernels may do so too, in any order. If an
 * older value lands last, its writer sees that the count has moved and stores again, since the
 * fence orders each store before the next load. */
MUSTER_DEVICE_COLD void count_publish_newest(const uint64_t *count, uint64_t *to)
{
    for (uint64_t told = 0, newest; (newest = load_device(count)) != told; told = newest) {
        store(to, newest);
        __threadfence_system();
    }
}

/* Reads the count of steps again after lock_take_slow(), since on a broken barrier a step that was
 * counted later may have got the lock first. Gives the count that this step still has to store in
 * `served`, or 0. If the lock was refused, it stores the count itself. */
MUSTER_DEVICE_COLD uint64_t steps_recount(const muster_detail_channel *state, uint64_t *served,
                                          uint64_t generation_word)
{
    if (served && generation_word == MUSTER_DETAIL_TAKEN)
        count_publish_newest(&state->steps, served);
    return served && generation_word != MUSTER_DETAIL_TAKEN ? load_device(&state->steps) : 0;
}

/* Waits for the lock if need be, and decides whether the agent may go on. If not, it unlocks, and
 * gives TAKEN with the code in `release`. */
MUSTER_DEVICE_COLD lock_words lock_take_slow(muster_detail_rank *shared, uint32_t channel,
                                             lock_words got, bool arrives, uint64_t awaited,
                                             bool is_step)
{
    wait_context at = { shared, channel, 0, 0 };
    if (got.generation == MUSTER_DETAIL_TAKEN || is_release_taken(got.release))
        got = lock_wait(at, got, is_step);
    if (got.generation == MUSTER_DETAIL_TAKEN) {
        if (got.release == MUSTER_E_BROKEN)
            blame_self(shared, channel, MUSTER_E_INVALID);
        return got;
    }
    acquire_device(); /* Pairs with the fences in unlock_no_pass() and drops_note(). */
    uint64_t generation = got.generation & MUSTER_DETAIL_GENERATION_MASK;
    bool has_arrived = got.generation & MUSTER_DETAIL_ARRIVED;
    muster_code code = MUSTER_E_INVALID;

    if (got.generation & MUSTER_DETAIL_FAILED) {
        code = MUSTER_E_BROKEN;
    } else if (load_device(&at.state()->has_conflict)) {
        conflict_fail({ shared, channel, generation + !has_arrived, 0 });
        got.generation |= MUSTER_DETAIL_FAILED;
        code = MUSTER_E_BROKEN;
    } else if (!arrives) {
        if (has_arrived && (!awaited || awaited == generation))
            return got;
        /* With no arrival pending, an await without a token succeeds, unless the rank has failed:
         * its arrival may then have been refused the lock. */
        if (!has_arrived && !awaited)
            code = load_device(&shared->has_failed) ? MUSTER_E_BROKEN : MUSTER_OK;
    } else if (!has_arrived && !(got.generation & MUSTER_DETAIL_DROPPED)) {
        if (!is_broken(shared))
            return got;
        give_up({ shared, channel, generation + 1, got.release }, false, false);
        got.generation |= MUSTER_DETAIL_FAILED;
        code = MUSTER_E_BROKEN;
    }
    unlock_if(true, at.state(), got.generation, got.release);
    return { MUSTER_DETAIL_TAKEN, (uint64_t)code };
}

} // namespace muster_detail

#endif
