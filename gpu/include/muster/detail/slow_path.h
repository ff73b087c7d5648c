/* What an agent does when the usual case does not hold: the channel is locked, the call is out of
 * order, arrivals have payloads, a rank is late or gone, or the barrier is broken. Not for direct
 * use.
 *
 * A kernel gets as many registers as its deepest call needs, however rare that is. So an agent only
 * polls, and looks at a few words. The service thread keeps the time and watches for deaths
 * (gpu/deadlines.c), and a CPU works out who is missing, and why (common/shm/verdict.c). */
#ifndef MUSTER_DETAIL_SLOW_PATH_H
#define MUSTER_DETAIL_SLOW_PATH_H

#include <muster/detail/request.h>

namespace muster_detail
{

/* Failures. The words that are read here carry no other data, and so need no order. */

/* Whether the service thread no longer holds this rank's seat, and so keeps no time for its agents.
 * A kernel can outlive its rank's close, and under MPS its process. */
MUSTER_DEVICE bool is_abandoned(const muster_detail_rank *shared)
{
    return !(load(&shared->liveness->mutex[0]) & MUSTER_WIRE_OWNER_MASK);
}

MUSTER_DEVICE bool is_broken(const muster_detail_rank *shared)
{
    return (load(shared->verdict) | (uint32_t)load_device(&shared->must_stop)) != 0;
}

MUSTER_DEVICE uint64_t uptime_ms(const muster_detail_rank *shared)
{
    return load(&shared->first_record->uptime_ms);
}

/* How long to wait for another agent of this rank, which is bound by its own timeout. A hold has no
 * such bound, but is not waited for any longer. */
MUSTER_DEVICE uint64_t lock_timeout_ms(const muster_detail_rank *shared)
{
    return 2 * load(&shared->first_record->longest_timeout_ms) + 1000;
}

/* A GPU cannot compare and swap in host memory, so one thread reports a device error, which the
 * next CPU to check turns into the verdict. Only a rank's first report counts. */
MUSTER_DEVICE_COLD void failure_report(const muster_detail_channel *state, uint32_t error)
{
    muster_detail_rank *shared = state->device.shared;
    /* An abandoned rank's report would hide from the others that it has died or left. */
    if ((or_device(&shared->must_stop, MUSTER_DETAIL_HAS_REPORTED) & MUSTER_DETAIL_HAS_REPORTED) |
        is_abandoned(shared))
        return;
    /* Pairs with the acquire load in verdict_collect(), which then sees the rank's last arrival. */
    release();
    store(&shared->liveness->device_error,
          MUSTER_WIRE_ERROR_FORMAT | error |
              state->device.channel << MUSTER_WIRE_ERROR_CHANNEL_SHIFT);
    if (shared->is_fatal) {
        __threadfence_system(); /* The error must reach the host before the context dies. */
        trap();
    }
}

/* Taking the lock, where one try was not enough */

/* What an agent leaves in the generation word while it has the lock. If its launch has other units,
 * that is the launch's id. Another unit finds it there, and so detects the conflict. */
constexpr uint64_t taken_by_anyone = ~0ULL;

MUSTER_DEVICE uint64_t taken_by_launch()
{
    return MUSTER_DETAIL_TAKEN | launch_id();
}

struct lock_words {
    uint64_t generation;
    uint64_t release;
};

/* What an agent does after a try for the lock: the same in all lanes. In the low 8 bits, MUSTER_OK
 * to go on with the lock, or MUSTER_PENDING to try again. Any other code refuses the call. If a bit
 * above those is set, the whole is a device error to report. */
typedef uint32_t lock_answer;

/* An await without a token succeeds if no arrival is pending. It has no use for the lock. */
constexpr muster_code nothing_to_await = MUSTER_E_CANCELLED;

constexpr lock_answer own_fault = MUSTER_E_INVALID | MUSTER_WIRE_ERROR_OWN_FAULT;

MUSTER_DEVICE bool is_device_error(lock_answer answer)
{
    return answer >> 8 != 0;
}

MUSTER_DEVICE muster_code refusal_code(const request &asked, lock_answer answer)
{
    if (is_device_error(answer))
        return MUSTER_E_BROKEN;
    return !asked.arrives && answer == nothing_to_await ? MUSTER_OK : (muster_code)answer;
}

/* The answer to an agent that has got both words. */
MUSTER_DEVICE lock_answer order_check(const muster_device &d, const request &asked,
                                      uint64_t generation_word, uint32_t must_stop)
{
    const bool has_arrived = generation_word & MUSTER_DETAIL_ARRIVED;
    if (generation_word & MUSTER_DETAIL_FAILED)
        return MUSTER_E_BROKEN;
    if (asked.arrives) {
        if (has_arrived | ((generation_word & MUSTER_DETAIL_DROPPED) != 0))
            return MUSTER_E_INVALID;
        return must_stop | load(d.shared->verdict) ? MUSTER_E_BROKEN | MUSTER_WIRE_ERROR_NOT_ARRIVED
                                                   : 0;
    }
    acquire_device(); /* Pairs with the fence in arrival_keep(). */
    if (asked.token)
        return has_arrived && asked.token == (generation_word & MUSTER_DETAIL_GENERATION_MASK)
                   ? MUSTER_OK
                   : MUSTER_E_INVALID;
    /* A rank that has failed may have been refused the lock for its arrival. */
    return has_arrived                              ? MUSTER_OK
           : must_stop & MUSTER_DETAIL_HAS_REPORTED ? MUSTER_E_BROKEN
                                                    : nothing_to_await;
}

/* The answer to an agent that found a word taken. */
MUSTER_DEVICE lock_answer contention_check(const request &asked, lock_words got)
{
    if (asked.can_conflict & (got.generation == taken_by_launch()))
        return own_fault | MUSTER_WIRE_ERROR_CONFLICT;
    /* A user's kernel does not wait for a hold, which may be the caller's own. */
    return !asked.is_step && (got.release & MUSTER_DETAIL_HELD) ? MUSTER_E_INVALID : MUSTER_PENDING;
}

/* Decides on an unusual try for the lock, which the first lane has made. Unless the agent may go
 * on, this puts back the words that it got. They carry no other data, and so need no order.
 * since_ms starts as 0. */
template <class Team>
MUSTER_DEVICE lock_answer lock_check(const Team &team, const muster_device &d, const request &asked,
                                     lock_words got, uint32_t must_stop, uint64_t &since_ms)
{
    const bool leads = team.lane() == 0;
    lock_answer answer;
    if (team.all(!is_taken(got.generation | got.release))) {
        answer = order_check(d, asked, got.generation, must_stop);
        got.generation |= is_device_error(answer) ? MUSTER_DETAIL_FAILED : 0;
    } else {
        answer = contention_check(asked, got);
        /* Wipes the launch's id, which the next try would take for another unit's. */
        compare_swap_device_if(leads & asked.can_conflict & is_taken(got.generation),
                               &d.state->generation_word, taken_by_launch(), taken_by_anyone);
    }
    const bool puts_back = leads & (answer != MUSTER_OK);
    store_device_if(puts_back & !is_taken(got.generation), &d.state->generation_word,
                    got.generation);
    store_device_if(puts_back & !is_taken(got.release), &d.state->release_word, got.release);
    /* Reading host memory takes a while, in which a rival that had got the other word gets both. */
    if (team.any(leads & (answer == MUSTER_PENDING))) {
        const uint64_t now_ms = uptime_ms(d.shared);
        since_ms = since_ms ? since_ms : now_ms;
        if ((must_stop != 0) | (now_ms - since_ms > lock_timeout_ms(d.shared)))
            answer = own_fault;
    }
    return team.max32(leads ? answer : 0);
}

/* Arriving and waiting, for any number of seats and with any payload */

/* A payload's loads and stores need no order: its checksum shows whether all words have landed. */
MUSTER_DEVICE void payload_store_if(bool does, muster_wire_payload *to,
                                    const muster_wire_payload &payload)
{
    store_pair_if(does, &to->label, payload.label, payload.word);
    store_if(does, &to->checksum, payload.checksum);
}

/* The part of an arrival that stamp_push() and record_write() leave out: the payload, and the
 * stamp for seats beyond a warp's lanes. The team must have run arrival_fence(). */
template <class Team>
MUSTER_DEVICE void arrival_complete(const Team &team, const muster_device &d, const request &asked,
                                    const channel_lock &lock)
{
    const uint32_t parity = lock.generation_word & 1;
    const bool has_payload = lock.stamp & MUSTER_WIRE_HAS_PAYLOAD;
    const uint64_t label = d.label | (uint64_t)asked.call << MUSTER_WIRE_CALL_SHIFT;
    const muster_wire_payload payload = { label, asked.word,
                                          muster_wire_checksum(lock.stamp, label, asked.word), 0 };
    const uint32_t inboxes = (asked.drops | lock.is_by_record()) ? 0 : d.seats;
#pragma unroll 1
    for (uint32_t first = 0; first < inboxes; first += team.width()) {
        const uint32_t peer = first + team.lane();
        store_if((peer < inboxes) & !Team::is_alone & (first != 0),
                 inbox_stamp(d, peer, parity, d.seat), lock.stamp);
        payload_store_if((peer < inboxes) & has_payload, inbox_payload(d, peer, parity, d.seat),
                         payload);
    }
    payload_store_if(has_payload & (team.lane() == 0), &d.record->slot[parity].payload, payload);
}

struct peer_arrival {
    uint64_t stamp; /* With its flags. 0: missing. Only DROPS: the seat dropped out earlier. */
    uint64_t label;
    uint64_t word;
};

/* Reads a seat's arrival from its record or from this rank's inbox, without waiting. */
MUSTER_DEVICE peer_arrival arrival_read(const muster_device &d, const channel_lock &lock,
                                        uint32_t seat, bool by_record)
{
    constexpr int32_t slot_words = sizeof(muster_wire_slot) / sizeof(uint64_t);
    const uint32_t parity = lock.generation_word & 1;
    const uint64_t *word = by_record ? &d.record[(int32_t)(seat - d.seat)].slot[parity].stamp
                                     : inbox_stamp(d, d.seat, parity, seat);
    const uint32_t to_payload = by_record
                                    ? slot_words - sizeof(muster_wire_payload) / sizeof(uint64_t)
                                    : 2 * d.inbox_row + 3 * (parity * d.inbox_row + seat);
    const muster_wire_payload *payload = (const muster_wire_payload *)(word + to_payload);
    const muster_wire_payload seen = { load(&payload->label), load(&payload->word),
                                       load(&payload->checksum), 0 };
    /* A drop stays in its slot for good. Reading it needs no order: an earlier wait acquired it. */
    const uint64_t other = load_if(by_record, word + (parity ? -slot_words : slot_words));
    const uint64_t stamp = poll(word);
    if ((stamp & MUSTER_WIRE_STAMP_MASK) <= lock.release) {
        const bool is_earlier = (other & MUSTER_WIRE_STAMP_MASK) <= lock.release;
        return { (stamp | (is_earlier ? other : 0)) & MUSTER_WIRE_DROPS, 0, 0 };
    }
    if (!(stamp & MUSTER_WIRE_HAS_PAYLOAD))
        return { stamp, 0, 0 };
    const bool fits = seen.checksum == muster_wire_checksum(stamp, seen.label, seen.word);
    return { fits ? stamp : 0, seen.label, seen.word };
}

/* What a team has taken in of the seats' arrivals. */
struct tally {
    uint64_t release; /* With DROPS set if any arrival has that. */
    uint64_t value;   /* This lane's alone. */
    /* The bits that some arrival has set, and that some has clear, in the label's hash and in the
     * call. An arrival that matches any label or any call adds to neither. */
    uint64_t ones;
    uint64_t zeros;

    template <class Team>
    MUSTER_DEVICE void add(const Team &team, const request &asked, uint32_t seat, bool is_own_seat,
                           const peer_arrival &seen)
    {
        const bool is_drop = seen.stamp & MUSTER_WIRE_DROPS;
        const uint64_t compared =
            (seen.label & MUSTER_WIRE_LABEL_MASK ? MUSTER_WIRE_LABEL_MASK : 0) |
            (muster_wire_call_id(seen.stamp, seen.label) ? ~MUSTER_WIRE_LABEL_MASK : 0);
        ones |= team.bit_or(seen.label & compared);
        zeros |= team.bit_or(~seen.label & compared);
        release = team.max(larger(release & MUSTER_WIRE_STAMP_MASK,
                                  seen.stamp & MUSTER_WIRE_STAMP_MASK)) |
                  (team.any(is_drop) ? MUSTER_WIRE_DROPS : release & MUSTER_WIRE_DROPS);
        if (is_own_seat & !is_drop)
            value = reduce_word(asked.op, asked.operand, value, seat, seen.word);
        if (asked.words)
            asked.words[seat] = seen.word;
        if (asked.arrivals)
            asked.arrivals[seat] = seen.stamp & MUSTER_WIRE_STAMP_MASK;
    }

    /* The reduction of all ranks' words. Across hosts the daemon has worked it out, and the proxy's
     * stamp, which a lane has acquired, makes that result visible. */
    template <class Team>
    MUSTER_DEVICE uint64_t reduced(const Team &team, const muster_device &d, const request &asked,
                                   uint32_t generation) const
    {
        if (asked.op == reduce_none)
            return 0;
        if (!d.job_ranks)
            return asked.op == reduce_max ? team.max(value) : team.sum(value);
        team.sync();
        const muster_wire_reductions *all = &d.shared->reductions[generation & 1];
        return team.first(asked.op == reduce_sum ? all->sum
                                                 : muster_wire_largest(all, asked.operand));
    }
};

/* Whether to give up on whoever is missing. If one of them is gone, the service thread says that
 * the wait has lasted for ever. */
MUSTER_DEVICE bool must_give_up(const muster_device &d, const request &asked, uint32_t generation)
{
    const uint64_t timeout_ms =
        asked.is_step ? asked.timeout_ms : load(&d.shared->first_record->timeout_ms);
    return (muster_wire_waited_ms(load(&d.record->waited), generation) > timeout_ms) |
           (load(d.shared->verdict) != 0) | is_abandoned(d.shared);
}

/* How many polls lie between two checks: some 50 us in device memory. A check reads host memory for
 * about 3 us, during which an arrival goes unseen. */
constexpr int32_t polls_between_checks = 128;

/* What await_any() found. */
struct slow_result {
    uint64_t release;
    uint64_t value;
    uint64_t flags; /* For the generation word: ARRIVED if the limit is past, BY_RECORD, or none. */
    uint32_t error; /* A device error, or 0. */
};

/* Polls until every member has arrived, the wait fails or the limit is past. It takes as many seats
 * at a time as the team has lanes. A check reads their records, so that drops are found, and a
 * write that an inbox has lost only slows. */
template <class Team>
MUSTER_DEVICE slow_result await_any(const Team &team, const muster_device &d, const request &asked,
                                    const channel_lock &lock)
{
    const uint32_t generation = (uint32_t)lock.generation_word;
    const uint64_t started_ns = asked.limit_ns == no_limit ? 0 : timer_ns(d.timer_scale);
    tally sum = {};
    team.sync(); /* Lanes read what other lanes have stored of this rank's arrival. */
    uint32_t first = 0;
    int32_t polls_left = polls_between_checks;
#pragma unroll 1
    do {
        const bool is_past_limit =
            asked.limit_ns != no_limit &&
            team.first(timer_ns(d.timer_scale) - started_ns) >= asked.limit_ns;
        const bool checks = (--polls_left <= 0) | is_past_limit;
        const uint32_t seat = min(first + team.lane(), d.seats - 1);
        const peer_arrival seen = arrival_read(d, lock, seat, checks | lock.is_by_record());
        /* After a conflict this wait must not pass, even if all have arrived. */
        const bool has_failed = load_device(&d.shared->must_stop) & MUSTER_DETAIL_HAS_REPORTED;
        const uint32_t missing = team.max32(seen.stamp ? 0 : seat + 1);
        if (team.any(has_failed) | ((polls_left < 0) & (missing != 0)))
            return { lock.release, 0, 0,
                     MUSTER_E_TIMEOUT | missing << MUSTER_WIRE_ERROR_SEAT_SHIFT };
        if (!missing) {
            sum.add(team, asked, seat, seat == first + team.lane(), seen);
            first += team.width();
            polls_left = max(polls_left, 1);
        } else if (checks) {
            /* One more poll follows, so that all who wait pass a generation that anyone had passed.
             * The fence pairs with the stores of the verdict and of `waited`. */
            const bool gives_up = team.any(must_give_up(d, asked, generation));
            polls_left = gives_up ? 0 : polls_between_checks;
            if (gives_up)
                acquire();
            else if (is_past_limit)
                return { lock.release, 0, MUSTER_DETAIL_ARRIVED, 0 };
        }
    } while (first < d.seats);
    /* Pairs with arrival_fence() in the peers' agents, and with the release of host ranks. */
    acquire_polled();
    return { sum.release & MUSTER_WIRE_STAMP_MASK, sum.reduced(team, d, asked, generation),
             sum.release & MUSTER_WIRE_DROPS ? MUSTER_DETAIL_BY_RECORD : 0,
             sum.ones & sum.zeros ? (uint32_t)MUSTER_E_MISMATCH : 0 };
}

/* Adds a timed wait to the metrics. Only the host reads these counters. */
MUSTER_DEVICE_COLD void cost_note(muster_wire_costs *costs, uint64_t cost_ns)
{
    add_device(&costs->sampled_ns, cost_ns);
    add_device(&costs->bucket[muster_wire_bucket(cost_ns)], 1);
}

} // namespace muster_detail

#endif
