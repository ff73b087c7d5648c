/* How an agent learns that it must give up, and reports that it has. Not for direct use.
 *
 * A kernel gets as many registers as its deepest call needs, however rare that is. So an agent only
 * looks at a few words, which carry no other data and so need no order. The service thread keeps
 * the time and watches for deaths (gpu/deadlines.c), and a CPU works out who is missing, and why
 * (common/shm/verdict.c). */
#ifndef MUSTER_DETAIL_FAILURE_H
#define MUSTER_DETAIL_FAILURE_H

#include <muster/detail/request.h>

namespace muster_detail
{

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

MUSTER_DEVICE bool has_reported(const muster_device &d)
{
    return (must_stop_load(d) & MUSTER_DETAIL_HAS_REPORTED) != 0;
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

/* A GPU cannot compare and swap in host memory, so an agent reports a device error, which the
 * next CPU to check turns into the verdict. Only a rank's first report counts. */
template <class Team>
MUSTER_DEVICE void failure_publish(const Team &team, muster_detail_rank *shared, uint32_t channel,
                                   uint32_t error)
{
    uint32_t is_fatal = false;
    /* An abandoned rank's report would hide from the others that it has died or left. */
    if (team.lane() == 0 &&
        !((or_device(&shared->must_stop, MUSTER_DETAIL_HAS_REPORTED) & MUSTER_DETAIL_HAS_REPORTED) |
          is_abandoned(shared))) {
        /* Pairs with the acquire load in verdict_collect(), which then sees the last arrival. */
        release();
        store(&shared->liveness->device_error,
              MUSTER_WIRE_ERROR_FORMAT | error | channel << MUSTER_WIRE_ERROR_CHANNEL_SHIFT);
        is_fatal = shared->is_fatal;
    }
    /* All lanes trap. If one did, the compiler would guard every vote of a loop around the wait. */
    if (team.any(is_fatal)) {
        __threadfence_system(); /* The error must reach the host before the context dies. */
        team.sync();
        trap();
    }
}

/* The same, for callers that keep only the channel's state. */
MUSTER_DEVICE_COLD void failure_report(const muster_detail_channel *state, uint32_t error)
{
    failure_publish(one_thread(), state->device.shared, state->device.channel, error);
}

/* Ranks in lockstep never wait long enough to check the verdict, and would miss an abort. So it is
 * also checked every 256 generations. */
MUSTER_DEVICE bool is_verdict_due(uint64_t generation_word)
{
    return (uint32_t)generation_word % 256 == 0;
}

/* Whether there is a verdict. A card reads a word of host memory for one agent after the other, at
 * 1.5 us each. So where a rank's channels check together, one reads and tells the others. The words
 * carry no other data. */
template <class Team> MUSTER_DEVICE bool verdict_check(const Team &team, muster_detail_rank *shared)
{
    constexpr uint32_t is_reading = 1;
    constexpr uint32_t has_found = 3;
    uint64_t *word = &shared->verdict_check;
    uint32_t told = 0;
    if (team.lane() == 0)
        told = (uint32_t)or_device(word + unknown_zero(), is_reading);
    if (team.max32(told) == 0) {
        told = team.any(load(shared->verdict)) ? has_found : 0;
        store_device_if(team.lane() == 0, word, told);
        return told != 0;
    }
    uint32_t polls = most_polls;
#pragma unroll 1
    do
        told = team.max32((uint32_t)load_device(word));
    while ((told == is_reading) & (--polls != 0));
    return told == has_found;
}

/* Whether to give up on whoever is missing. If one of them is gone, the service thread says that
 * the wait has lasted for ever. */
MUSTER_DEVICE bool must_give_up(const muster_device &d, const request &asked, uint32_t generation)
{
    const uint64_t timeout_ms =
        asked.is_step ? asked.timeout_ms : load(&d.shared->first_record->timeout_ms);
    return (muster_wire_waited_ms(load(&d.record->waited), generation) > timeout_ms) |
           (load(d.shared->verdict) != 0) | is_abandoned(d.shared);
}

} // namespace muster_detail

#endif
