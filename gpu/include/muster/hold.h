/* The fastest wait in a kernel, for loops. Header only, as <muster/device.h> is.
 *
 * muster_sync() fetches the channel's state from device memory and puts it back, every time. A hold
 * keeps it in registers:
 *
 *     muster::hold hold(d, MUSTER_WARP);
 *     for (int step = 0; step < steps; step++) {
 *         work(step);
 *         if (hold.sync() != MUSTER_OK)
 *             return;
 *     }
 *
 * Other ranks cannot tell the difference. Make this rank's other calls on the channel after
 * let_go() or the hold's end. An earlier call may take a generation between two syncs or, in a
 * kernel, get MUSTER_E_INVALID. A mark or a merge is later than the hold's releases so far, but the
 * hold's next arrivals need not be later than it. */
#ifndef MUSTER_HOLD_H
#define MUSTER_HOLD_H

#include <muster/device.h>

namespace muster
{

/* Every thread of the unit makes a hold, as a local variable, and makes the same calls on it. d may
 * be relaxed, labelled or of a channel. For a grid, sync() works but does not keep the channel. The
 * same goes for a block, unless it is relaxed or is smaller than two warps. */
class hold
{
  public:
    MUSTER_DEVICE hold(muster_device d, muster_unit unit) : device_(d), unit_(unit), kept_()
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
        /* A block that overlaps the lock with its fence has nothing to gain. Nor has one that waits
         * only a few times, and for that the compiler then leaves out the code below. */
        if (unit_ == MUSTER_BLOCK && (plain_syncs_ < few_syncs || can_overlap(device_))) {
            plain_syncs_ += plain_syncs_ < few_syncs;
            return muster_sync(device_, unit_, result);
        }
        request asked;
        asked.wants_result = result != nullptr;
        asked.keeps_lock = true;
        const outcome got = run(device_, unit_, asked, kept_);
        kept_.is_kept = got.is_kept;
        return result_fill(result, got);
    }

    /* Frees the channel for other calls, until the next sync(). The unit's first thread does the
     * freeing, and neither this nor the destructor waits for it. So a unit that lacks that thread
     * must synchronize with it before calling on the channel. */
    MUSTER_DEVICE void let_go()
    {
        using namespace muster_detail;
        const uint32_t thread = unit_ == MUSTER_THREAD ? 0
                                : unit_ == MUSTER_WARP ? thread_in_block() % warp_size()
                                                       : thread_in_block();
        unlock_if(kept_.is_kept & (thread == 0), device_.state, kept_.last.generation_word,
                  kept_.last.release);
        kept_.is_kept = false;
    }

  private:
    static constexpr uint32_t few_syncs = 8;

    muster_device device_;
    muster_unit unit_;
    muster_detail::kept_lock kept_;
    uint32_t plain_syncs_ = 0;
};

} // namespace muster

#endif
