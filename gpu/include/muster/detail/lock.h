/* What an agent does if its first try for the channel lock is not enough: another agent has the
 * lock, the call is out of order, or the verdict is to be checked. Not for direct use. */
#ifndef MUSTER_DETAIL_LOCK_H
#define MUSTER_DETAIL_LOCK_H

#include <muster/detail/failure.h>

namespace muster_detail
{

/* What an agent leaves in the generation word while it has the lock. If its launch has other units,
 * that is the launch's id. Another unit finds it there, and so detects the conflict. */
constexpr uint64_t taken_by_anyone = ~0ULL;

MUSTER_DEVICE uint64_t taken_by_launch()
{
    return MUSTER_DETAIL_TAKEN | launch_id();
}

/* The two accesses need no order: see unlock_if(). */
MUSTER_DEVICE lock_words lock_try(muster_detail_channel *state, bool can_conflict)
{
    return { swap_device(&state->generation_word,
                         can_conflict ? taken_by_launch() : taken_by_anyone),
             or_device(&state->release_word, MUSTER_DETAIL_TAKEN) };
}

/* What an agent does after a try for the lock. In the low 8 bits, MUSTER_OK to go on with the lock,
 * or MUSTER_PENDING to try again. Any other code refuses the call. If a bit above those is set, the
 * whole is a device error to report. */
typedef uint32_t lock_answer;

/* An await without a token succeeds if no arrival is pending. It has no use for the lock. */
constexpr muster_code nothing_to_await = MUSTER_E_CANCELLED;

constexpr lock_answer own_fault = MUSTER_E_INVALID | MUSTER_WIRE_ERROR_OWN_FAULT;

MUSTER_DEVICE bool is_device_error(lock_answer answer)
{
    return answer >> 8 != 0;
}

/* The answer to an agent that has got both words. */
template <class Team>
MUSTER_DEVICE lock_answer order_check(const Team &team, const muster_device &d,
                                      const request &asked, uint64_t generation_word,
                                      uint32_t must_stop)
{
    const bool has_arrived = generation_word & MUSTER_DETAIL_ARRIVED;
    if (generation_word & MUSTER_DETAIL_FAILED)
        return MUSTER_E_BROKEN;
    if (asked.arrives) {
        if (has_arrived | ((generation_word & MUSTER_DETAIL_DROPPED) != 0))
            return MUSTER_E_INVALID;
        /* Seat 0 checks for all, since the others wait long once it stops. But where agents read
         * records, it may be no agent's, or may have dropped out. */
        const bool is_due = is_verdict_due(generation_word) &
                            ((d.seat == 0) | ((generation_word & MUSTER_DETAIL_BY_RECORD) != 0));
        if (is_due)
            must_stop |= verdict_check(team, d.shared);
        return must_stop || asked.is_broken ? MUSTER_E_BROKEN | MUSTER_WIRE_ERROR_NOT_ARRIVED : 0;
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

/* Goes on from an unusual try for the lock, until the agent has it or is refused. Agents of two
 * launches get the lock one after the other. Two units of one launch would each arrive for the
 * whole rank while the other is still at work. That is a conflict, and breaks the barrier.
 *
 * All lanes go round the loop, since a loop of one lane makes the compiler guard every later
 * vote. */
template <class Team>
MUSTER_DEVICE channel_lock lock_settle(const Team &team, const muster_device &d,
                                       const request &asked, lock_words got)
{
    const bool leads = team.lane() == 0;
    muster_detail_channel *state = d.state;
    uint64_t since_ms = 0;
    lock_answer answer;
#pragma unroll 1
    for (;;) {
        const uint32_t must_stop = team.max32(must_stop_load(d));
        if (!is_taken(got.generation | got.release)) {
            answer = order_check(team, d, asked, got.generation, must_stop);
            if (answer == MUSTER_OK)
                break;
            got.generation |= is_device_error(answer) ? MUSTER_DETAIL_FAILED : 0;
        } else {
            answer = contention_check(asked, got);
            /* Wipes the launch's id, which the next try would take for another unit's. */
            compare_swap_device_if(leads & asked.can_conflict & is_taken(got.generation),
                                   &state->generation_word, taken_by_launch(), taken_by_anyone);
        }
        /* Puts back what it got. Unlike a store, a swap keeps the order from arrival_keep() to the
         * agent that awaits. */
        if (leads & !is_taken(got.generation))
            swap_device(&state->generation_word, got.generation);
        store_device_if(leads & !is_taken(got.release), &state->release_word, got.release);
        if (answer != MUSTER_PENDING)
            break;
        /* Reading host memory takes a while, in which a rival that had one word gets both. */
        const uint64_t now_ms = uptime_ms(d.shared);
        since_ms = since_ms ? since_ms : now_ms;
        answer = own_fault;
        if (team.any((must_stop != 0) | (now_ms - since_ms > lock_timeout_ms(d.shared))))
            break;
        if (leads)
            got = lock_try(state, asked.can_conflict);
        got = { team.first(got.generation), team.first(got.release) };
    }
    if (answer != MUSTER_OK)
        return { 0, answer, MUSTER_DETAIL_TAKEN, 0, 0 };
    if (!asked.arrives) /* arrival_keep() stored these two, and order_check() has acquired them. */
        return { got.generation & ~MUSTER_DETAIL_ARRIVED, got.release, load_device(&state->arrival),
                 0, load_device(&state->arrived_ns) };
    /* The loads carry no other data. */
    const uint64_t now_ns = timer_ns(d.timer_scale);
    channel_lock lock = arrival_after(got, load_device(&d.shared->floor),
                                      now_ns + load_device(d.timer_offset), now_ns);
    lock.stamp = team.first(lock.stamp);
    return lock;
}

} // namespace muster_detail

#endif
