/* How a call ends if its inbox did not give the release at once: a rank is late or gone, arrivals
 * differ or are only in the records, there are more seats than lanes, or the call is only half of a
 * wait. Not for direct use. */
#ifndef MUSTER_DETAIL_SLOW_PATH_H
#define MUSTER_DETAIL_SLOW_PATH_H

#include <muster/detail/lock.h>

namespace muster_detail
{

struct peer_arrival {
    uint64_t stamp; /* With its flags. 0: missing. Only DROPS: the seat dropped out earlier. */
    uint64_t label;
    uint64_t word;
};

/* A payload's loads need no order: its checksum shows whether all words have landed. */
MUSTER_DEVICE peer_arrival record_read(const muster_device &d, const channel_lock &lock,
                                       uint32_t seat)
{
    const muster_wire_slot *slot =
        &d.record[(int32_t)(seat - d.seat)].slot[(uint32_t)lock.generation_word & 1];
    const word_pair label_and_word = poll_pair(&slot->payload.label);
    const uint64_t checksum = load(&slot->payload.checksum);
    /* A drop stays in its slot for good. Reading it needs no order: an earlier wait acquired it.
     * The pair of slots is aligned, so one bit of the address tells them apart. */
    const uint64_t other = load((const uint64_t *)((uint64_t)&slot->stamp ^ sizeof *slot));
    const uint64_t stamp = poll(&slot->stamp);

    const bool is_new = (stamp & MUSTER_WIRE_STAMP_MASK) > lock.release;
    const bool is_other_earlier = (other & MUSTER_WIRE_STAMP_MASK) <= lock.release;
    const uint64_t dropped = (stamp | (is_other_earlier ? other : 0)) & MUSTER_WIRE_DROPS;
    const bool has_payload = is_new & ((stamp & MUSTER_WIRE_HAS_PAYLOAD) != 0);
    const uint64_t label = has_payload ? label_and_word.first : 0;
    const uint64_t word = has_payload ? label_and_word.second : 0;
    const bool is_whole = !has_payload | (checksum == muster_wire_checksum(stamp, label, word));
    return { !is_new ? dropped : is_whole ? stamp : 0, label, word };
}

/* What a wait on the slow path has found, the same in all lanes. */
struct slow_result {
    uint64_t release;
    uint64_t value;
    uint64_t flags; /* For the generation word. ARRIVED: the wait has not ended. */
    uint32_t error; /* A device error, or 0. */

    MUSTER_DEVICE bool goes_on() const
    {
        return (flags & MUSTER_DETAIL_ARRIVED) != 0;
    }
};

/* How long an attempt polls. */
struct patience {
    uint32_t polls;
    uint64_t until_ns;

    template <class Team>
    MUSTER_DEVICE bool is_past_limit(const Team &team, const muster_device &d) const
    {
        return until_ns != no_limit && team.any(timer_ns(d.timer_scale) >= until_ns);
    }
    template <class Team> MUSTER_DEVICE bool runs_out(const Team &team, const muster_device &d)
    {
        return --polls == 0 || is_past_limit(team, d);
    }
};

/* As inbox_poll(), for any number of seats and any age of the last release. If the wait goes on, a
 * seat is missing or has made another call, or the rank has failed. */
template <class Team>
MUSTER_DEVICE slow_result inbox_poll_slowly(const Team &team, const muster_device &d,
                                            const request &asked, const channel_lock &lock,
                                            uint64_t label, patience left)
{
    uint64_t release = 0;
    uint64_t value = 0;
    uint32_t first = 0;
#pragma unroll 1
    do {
        const inbox_arrival seen = inbox_read(d, asked, lock, first + team.lane());
        const uint64_t wrong = seen.misfit(label) | has_reported(d);
        const bool has_all = team.all(seen.stamp > lock.release);
        if (has_all ? team.any(wrong != 0) : left.runs_out(team, d))
            return { lock.release, 0, MUSTER_DETAIL_ARRIVED, 0 };
        release = larger(release, seen.stamp);
        if (has_all)
            value = arrival_take(d, asked, value, first + team.lane(), seen.stamp, seen.word);
        first += has_all ? team.width() : 0;
    } while (first < d.seats);
    return { team.max(release), value_reduce(team, asked, value), 0, 0 };
}

/* Polls the records, as many at a time as the team has lanes. If a seat is still missing at the
 * end, the wait goes on, and the error is a timeout that names the seat. */
template <class Team>
MUSTER_DEVICE slow_result records_poll(const Team &team, const muster_device &d,
                                       const request &asked, const channel_lock &lock,
                                       patience left)
{
    uint64_t release = 0; /* With DROPS set if any arrival has that. */
    uint64_t value = 0;
    /* The bits that some arrival has set, and that some has clear, in the label's hash and in the
     * call. An arrival that matches any label or any call adds to neither. */
    uint64_t ones = 0;
    uint64_t zeros = 0;
    uint32_t first = 0;
#pragma unroll 1
    do {
        const uint32_t seat = min(first + team.lane(), d.seats - 1);
        const peer_arrival seen = record_read(d, lock, seat);
        const uint32_t missing = team.max32(seen.stamp ? 0 : seat + 1);
        if (missing && left.runs_out(team, d))
            return { lock.release, 0, MUSTER_DETAIL_ARRIVED,
                     MUSTER_E_TIMEOUT | missing << MUSTER_WIRE_ERROR_SEAT_SHIFT };
        if (missing)
            continue;
        const uint64_t compared =
            (seen.label & MUSTER_WIRE_LABEL_MASK ? MUSTER_WIRE_LABEL_MASK : 0) |
            (muster_wire_call_id(seen.stamp, seen.label) ? ~MUSTER_WIRE_LABEL_MASK : 0);
        ones |= seen.label & compared;
        zeros |= ~seen.label & compared;
        release = larger(release & MUSTER_WIRE_STAMP_MASK, seen.stamp & MUSTER_WIRE_STAMP_MASK) |
                  ((release | seen.stamp) & MUSTER_WIRE_DROPS);
        value = arrival_take(d, asked, value, first + team.lane(), seen.stamp, seen.word);
        first += team.width();
    } while (first < d.seats);
    return { team.max(release & MUSTER_WIRE_STAMP_MASK), value_reduce(team, asked, value),
             team.any(release & MUSTER_WIRE_DROPS) ? MUSTER_DETAIL_BY_RECORD : 0,
             team.any((team.bit_or(ones) & zeros) != 0) ? (uint32_t)MUSTER_E_MISMATCH : 0 };
}

/* Across hosts the daemon reduces the words. The proxy's stamp, which a lane has acquired, makes
 * its result visible. */
template <class Team>
MUSTER_DEVICE uint64_t value_across_hosts(const Team &team, const muster_device &d,
                                          const request &asked, uint64_t generation)
{
    team.sync();
    const muster_wire_reductions *all = &d.shared->reductions[generation & 1];
    return team.first(asked.op == reduce_sum ? all->sum : muster_wire_largest(all, asked.operand));
}

/* Polls until every member has arrived, the wait fails or the limit is past. After each attempt at
 * the inbox it reads the records, so that drops are found, labels that differ are compared, and a
 * write that an inbox has lost only slows. */
template <class Team>
MUSTER_DEVICE slow_result await_slowly(const Team &team, const muster_device &d,
                                       const request &asked, const channel_lock &lock)
{
    patience each = { 2 * quick_polls, no_limit };
    if (asked.limit_ns != no_limit)
        each.until_ns =
            timer_ns(d.timer_scale) + (asked.limit_ns >> 63 ? no_limit / 2 : asked.limit_ns);
    team.sync(); /* Lanes read what other lanes have stored of this rank's arrival. */
    /* arrival_keep() stored it, and order_check() has acquired it. */
    const uint64_t label =
        asked.arrives ? label_of(d, asked) : load_device(&d.state->arrival_label);
    const bool by_record = team.any(lock.is_by_record());
    slow_result found;
#pragma unroll 1
    for (uint32_t gives_up = false;;) {
        if (!by_record) {
            found = inbox_poll_slowly(team, d, asked, lock, label, each);
            if (!found.goes_on())
                break;
        }
        const bool is_past_limit = each.is_past_limit(team, d);
        found = records_poll(team, d, asked, lock, { by_record ? each.polls : 1, each.until_ns });
        /* After a conflict this wait must not pass, even if all have arrived. */
        if (team.any(has_reported(d))) {
            found.error = found.goes_on() ? found.error : (uint32_t)MUSTER_E_TIMEOUT;
            break;
        }
        if (!found.goes_on() || gives_up)
            break;
        /* One more attempt follows, so that all who wait pass a generation that anyone had passed.
         * The fence pairs with the stores of the verdict and of `waited`. */
        each.polls = min(2 * each.polls, most_polls);
        gives_up = team.any(must_give_up(d, asked, (uint32_t)lock.generation_word));
        acquire();
        if (is_past_limit && !gives_up)
            return { lock.release, 0, MUSTER_DETAIL_ARRIVED, 0 };
    }
    /* Pairs with arrival_fence() in the peers' agents, and with the release of host ranks. */
    acquire_polled();
    if (asked.op != reduce_none && d.job_ranks)
        found.value = value_across_hosts(team, d, asked, lock.generation_word);
    return found;
}

/* Before an unlock with the arrival still to be awaited: keeps what that wait needs. */
MUSTER_DEVICE void arrival_keep(const muster_device &d, const request &asked,
                                const channel_lock &lock)
{
    store_device(&d.state->arrival, lock.stamp);
    store_device(&d.state->arrived_ns, lock.arrived_ns);
    if (asked.arrives)
        store_device(&d.state->arrival_label, label_of(d, asked));
    /* Pairs with acquire_device() in order_check(), by way of the lock. */
    release_device();
}

/* Ends a call that has not passed on the quick path: waits if it is to, reports any failure, and
 * unlocks. */
template <class Team>
MUSTER_DEVICE wait_result finish_slowly(const Team &team, const muster_device &d,
                                        const request &asked, const channel_lock &lock)
{
    const bool is_held = team.all(lock.is_held());
    slow_result found = { lock.release, 0,
                          asked.drops ? MUSTER_DETAIL_DROPPED : MUSTER_DETAIL_ARRIVED, 0 };
    muster_code code = MUSTER_OK;
    if (!is_held) {
        const lock_answer answer = (lock_answer)lock.release;
        found = { 0, 0, 0, is_device_error(answer) ? answer : 0 };
        code =
            !asked.arrives && answer == nothing_to_await ? MUSTER_OK : (muster_code)(answer & 0xff);
    } else if (asked.awaits) {
        found = await_slowly(team, d, asked, lock);
        code = asked.limit_ns != no_limit && found.goes_on() ? MUSTER_PENDING : MUSTER_OK;
    }
    const bool leads = team.lane() == 0;
    team.sync();
    if ((!asked.awaits || asked.limit_ns != no_limit) && found.goes_on() && leads)
        arrival_keep(d, asked, lock);
    if (team.any(found.error)) {
        /* The verdict's text names this timeout. failure_publish() publishes the store. */
        if (asked.is_step)
            store_if(is_held & leads, &d.record->failed_after_ms, asked.timeout_ms);
        failure_publish(team, d.shared, d.channel, found.error);
        found.flags = MUSTER_DETAIL_FAILED;
        code = MUSTER_E_BROKEN;
    }
    unlock_if(is_held & leads, d.state, lock.generation_word | found.flags, found.release);
    return { found.release, found.value, code, false, false };
}

/* Timing a wait costs half as much as the wait, so agents time one generation in 64. A hash picks
 * them, so that the sample does not fall in step with a period in the job. Generation 1 is always
 * timed. */
MUSTER_DEVICE bool is_sampled(uint64_t generation)
{
    return ((uint32_t)generation - 1) * 0x9e3779b9U >> 26 == 0;
}

/* Adds a timed wait to the metrics. Only the host reads these counters. */
MUSTER_DEVICE void cost_note(muster_wire_costs *costs, uint64_t cost_ns)
{
    add_device(&costs->sampled_ns + unknown_zero(), cost_ns);
    increment_device(&costs->bucket[muster_wire_bucket(cost_ns)]);
}

} // namespace muster_detail

#endif
