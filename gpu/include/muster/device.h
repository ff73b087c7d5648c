/* Muster inside a kernel. Header only, for nvcc, NVRTC and hipcc, with no relocatable device code.
 *
 * A thread, a warp, a block or the whole grid arrives for its rank. Every thread of that unit makes
 * the same call with the same arguments, and gets the same code and values. Every wait ends: in
 * MUSTER_OK, or in MUSTER_E_BROKEN, after which muster_check() on the host gives the verdict. A
 * call out of order gives MUSTER_E_INVALID and changes nothing. Two units of one launch that wait
 * on one channel at once break the barrier, since each would arrive for the whole rank. */
#ifndef MUSTER_DEVICE_H
#define MUSTER_DEVICE_H

/* Agents join conditions with & and | so as not to branch. */
#if defined(__clang__) && __clang_major__ >= 14
#pragma clang diagnostic push
#pragma clang diagnostic ignored "-Wbitwise-instead-of-logical"
#include <muster/detail/grid.h>
#pragma clang diagnostic pop
#else
#include <muster/detail/grid.h>
#endif
#include <muster/detail/marks.h>

/* Who arrives. Give a constant, so that the compiler keeps only that form. */
typedef enum muster_unit {
    MUSTER_THREAD,
    MUSTER_WARP,  /* All of its lanes. */
    MUSTER_BLOCK, /* The fastest, when it has two warps or more. See also <muster/hold.h>. */
    MUSTER_GRID   /* All of its blocks must be resident: see <muster/launch.h>. */
} muster_unit;

namespace muster_detail
{

MUSTER_DEVICE outcome run(const muster_device &d, muster_unit unit, request asked, kept_lock &kept)
{
    if (MUSTER_RARELY(d.version != MUSTER_DEVICE_VERSION))
        return failed(MUSTER_E_INVALID);
    const bool has_others = has_other_blocks();
    switch (unit) {
    case MUSTER_THREAD:
        asked.can_conflict = has_others | (threads_in_block() > 1);
        return run_as_team(one_thread(), d, asked, kept);
    case MUSTER_WARP:
        asked.can_conflict = has_others | (threads_in_block() > warp_size());
        return run_as_team(this_warp(), d, asked, kept);
    case MUSTER_BLOCK:
        asked.can_conflict = has_others;
        asked.kind = MUSTER_KIND_BLOCK;
        return run_as_block(d, asked, kept);
    default:
        asked.can_conflict = false;
        asked.keeps_lock = false; /* Another block is the agent each time. */
        asked.kind = MUSTER_KIND_GRID;
        return run_as_grid(d, asked);
    }
}

MUSTER_DEVICE outcome run(const muster_device &d, muster_unit unit, const request &asked)
{
    kept_lock nothing = {};
    return run(d, unit, asked, nothing);
}

MUSTER_DEVICE muster_code result_fill(muster_result *result, const outcome &got)
{
    if (result)
        *result = { got.generation, got.release, got.arrival, got.waited_ns, {} };
    return (muster_code)got.code;
}

MUSTER_DEVICE muster_code run_for_result(const muster_device &d, muster_unit unit, request asked,
                                         muster_result *result)
{
    asked.wants_result = result != nullptr;
    return result_fill(result, run(d, unit, asked));
}

} // namespace muster_detail

/* Handles. Each of these only reads or copies d. */

MUSTER_DEVICE uint32_t muster_device_rank(muster_device d)
{
    return d.job_rank;
}

MUSTER_DEVICE uint32_t muster_device_ranks(muster_device d)
{
    return d.job_ranks ? d.job_ranks : d.seats;
}

/* The handle of one channel. If there is no such channel, calls on it give MUSTER_E_INVALID. */
MUSTER_DEVICE muster_device muster_device_channel(muster_device d, uint32_t index)
{
    if (index >= d.channels)
        d.version = 0;
    return muster_detail_on_channel(d, index);
}

/* A handle whose arrivals carry the label. */
MUSTER_DEVICE muster_device muster_device_labelled(muster_device d, muster_label label)
{
    d.label = label.hash;
    d.site = (uint16_t)label.site;
    return d;
}

/* A handle whose calls do not promise that earlier writes are visible. The words of
 * <muster/words.h> still reach every rank. */
MUSTER_DEVICE muster_device muster_device_relaxed(muster_device d)
{
    d.flags |= MUSTER_DETAIL_RELAXED;
    return d;
}

/* Waiting */

/* Arrives, and waits until every member has. What any thread of any rank's unit wrote before is
 * then visible. result may be null, and is each thread's own. */
MUSTER_MUST_CHECK MUSTER_DEVICE muster_code muster_sync(muster_device d, muster_unit unit,
                                                        muster_result *result)
{
    return muster_detail::run_for_result(d, unit, {}, result);
}

MUSTER_MUST_CHECK MUSTER_DEVICE muster_code muster_sync_thread(muster_device d)
{
    return muster_sync(d, MUSTER_THREAD, nullptr);
}

MUSTER_MUST_CHECK MUSTER_DEVICE muster_code muster_sync_warp(muster_device d)
{
    return muster_sync(d, MUSTER_WARP, nullptr);
}

MUSTER_MUST_CHECK MUSTER_DEVICE muster_code muster_sync_block(muster_device d)
{
    return muster_sync(d, MUSTER_BLOCK, nullptr);
}

MUSTER_MUST_CHECK MUSTER_DEVICE muster_code muster_sync_grid(muster_device d)
{
    return muster_sync(d, MUSTER_GRID, nullptr);
}

/* As muster_sync(), and stores every rank's stamp, or 0 for a rank that had dropped, in `arrivals`.
 * Every thread of the unit must be able to reach that memory. */
MUSTER_MUST_CHECK MUSTER_DEVICE muster_code muster_sync_arrivals(muster_device d, muster_unit unit,
                                                                 muster_result *result,
                                                                 muster_stamp *arrivals)
{
    if (d.job_ranks) /* Single ranks' stamps do not cross hosts. */
        return MUSTER_E_UNSUPPORTED;
    muster_detail::request asked;
    asked.arrivals = arrivals;
    return muster_detail::run_for_result(d, unit, asked, result);
}

/* The first half of muster_sync(). Does not wait for other ranks. */
MUSTER_MUST_CHECK MUSTER_DEVICE muster_code muster_device_arrive(muster_device d, muster_unit unit,
                                                                 muster_token *token)
{
    muster_detail::request asked;
    asked.awaits = false;
    asked.wants_result = true;
    muster_detail::outcome got = muster_detail::run(d, unit, asked);
    if (got.code == MUSTER_OK)
        *token = got.generation;
    return (muster_code)got.code;
}

/* The second half of muster_sync(). Gives MUSTER_PENDING if ranks are still missing after limit_ns.
 * With a limit of 0 it only tests. */
MUSTER_MUST_CHECK MUSTER_DEVICE muster_code muster_device_try_await(
    muster_device d, muster_unit unit, muster_token token, uint64_t limit_ns, muster_result *result)
{
    muster_detail::request asked;
    asked.arrives = false;
    asked.token = token ? token : ~0ULL;
    asked.limit_ns = limit_ns;
    return muster_detail::run_for_result(d, unit, asked, result);
}

MUSTER_MUST_CHECK MUSTER_DEVICE muster_code muster_device_await(muster_device d, muster_unit unit,
                                                                muster_token token,
                                                                muster_result *result)
{
    return muster_device_try_await(d, unit, token, muster_detail::no_limit, result);
}

/* Arrives for the last time, and does not wait. The others go on without this rank. */
MUSTER_MUST_CHECK MUSTER_DEVICE muster_code muster_device_arrive_and_drop(muster_device d,
                                                                          muster_unit unit)
{
    muster_detail::request asked;
    asked.awaits = false;
    asked.drops = true;
    return (muster_code)muster_detail::run(d, unit, asked).code;
}

/* Any one thread may make the calls below. */

/* Gives MUSTER_E_BROKEN once a wait of this rank on the GPU has failed, or a kernel of it has
 * aborted. It costs one read of device memory, so kernels that are queued behind a stream wait can
 * call it first. */
MUSTER_MUST_CHECK MUSTER_DEVICE muster_code muster_device_check(muster_device d)
{
    if (d.version != MUSTER_DEVICE_VERSION)
        return MUSTER_E_INVALID;
    return muster_detail::load_device(&d.shared->must_stop) ? MUSTER_E_BROKEN : MUSTER_OK;
}

/* As muster_mark(). Whoever waits for the mark then sees what this thread wrote before. label may
 * be {}, and stamp null. */
MUSTER_DEVICE muster_code muster_device_mark(muster_device d, muster_label label,
                                             muster_stamp *stamp)
{
    if (d.version != MUSTER_DEVICE_VERSION)
        return MUSTER_E_INVALID;
    const muster_stamp made = muster_detail::mark_make(muster_device_labelled(d, label));
    if (stamp)
        *stamp = made;
    return MUSTER_OK;
}

/* As muster_stamp_merge(), for the clock of the rank's GPU. With 0 it only makes a new stamp. A
 * stamp more than a minute ahead is MUSTER_E_INVALID. merged may be null. */
MUSTER_DEVICE muster_code muster_device_merge(muster_device d, muster_stamp outside,
                                              muster_stamp *merged)
{
    if (d.version != MUSTER_DEVICE_VERSION)
        return MUSTER_E_INVALID;
    const uint64_t time_ns = muster_detail::host_time_ns(d);
    if (outside > time_ns + MUSTER_WIRE_FURTHEST_AHEAD_NS)
        return MUSTER_E_INVALID;
    const muster_stamp made = muster_detail::stamp_next(d, time_ns, outside);
    if (merged)
        *merged = made;
    return MUSTER_OK;
}

/* As muster_abort(), with the label's text as the reason. It returns once the barrier is broken,
 * which a thread of the library's sees to within some 20 ms. reason may be {}. */
MUSTER_DEVICE muster_code muster_device_abort(muster_device d, muster_label reason)
{
    using namespace muster_detail;
    if (d.version != MUSTER_DEVICE_VERSION)
        return MUSTER_E_INVALID;
    /* These words carry no other data. must_stop comes last, so that no wait fails before there is
     * a verdict to give for it. */
    store(&d.shared->first_record->abort_site, reason.site + 1);
    while (!load(d.shared->verdict) && !is_abandoned(d.shared))
        continue;
    or_device(&d.shared->must_stop, MUSTER_DETAIL_HAS_ABORTED);
    return MUSTER_OK;
}

#endif
