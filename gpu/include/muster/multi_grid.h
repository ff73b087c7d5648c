/* The multi-grid group, which is all threads of all ranks' grids, and waits whose unit is one of
 * the vendor's cooperative groups. Launch such kernels with <muster/launch.h>. The rules of
 * <muster/device.h> hold. */
#ifndef MUSTER_MULTI_GRID_H
#define MUSTER_MULTI_GRID_H

#include <muster/device.h>

#ifdef __HIPCC__
#include <hip/hip_cooperative_groups.h>
#else
#include <cooperative_groups.h>
#endif

/* Whether the handle came from muster::launch(). Only then are the thread ranks and the number of
 * threads valid. */
MUSTER_DEVICE bool muster_multi_grid_is_valid(muster_device d)
{
    return d.version == MUSTER_DEVICE_VERSION && (d.flags & MUSTER_DETAIL_MULTI_GRID);
}

/* Waits for every thread of every grid. */
MUSTER_MUST_CHECK MUSTER_DEVICE muster_code muster_multi_grid_sync(muster_device d)
{
    return muster_sync_grid(d);
}

MUSTER_DEVICE uint32_t muster_multi_grid_num_grids(muster_device d)
{
    return muster_device_ranks(d);
}

MUSTER_DEVICE uint32_t muster_multi_grid_grid_rank(muster_device d)
{
    return muster_device_rank(d);
}

/* Grids may differ in size. Threads are numbered grid by grid, in the order of the ranks. */
MUSTER_DEVICE uint64_t muster_multi_grid_thread_rank(muster_device d)
{
    using namespace muster_detail;
    return d.state->threads_before + block_in_grid() * threads_in_block() + thread_in_block();
}

MUSTER_DEVICE uint64_t muster_multi_grid_num_threads(muster_device d)
{
    return d.state->threads_in_all;
}

namespace muster
{

class multi_grid_group
{
    muster_device d;

  public:
    MUSTER_DEVICE explicit multi_grid_group(muster_device handle) : d(handle)
    {
    }
    MUSTER_MUST_CHECK MUSTER_DEVICE muster_code sync() const
    {
        return muster_multi_grid_sync(d);
    }
    MUSTER_DEVICE bool is_valid() const
    {
        return muster_multi_grid_is_valid(d);
    }
    MUSTER_DEVICE uint32_t num_grids() const
    {
        return muster_multi_grid_num_grids(d);
    }
    MUSTER_DEVICE uint32_t grid_rank() const
    {
        return muster_multi_grid_grid_rank(d);
    }
    MUSTER_DEVICE uint64_t thread_rank() const
    {
        return muster_multi_grid_thread_rank(d);
    }
    MUSTER_DEVICE uint64_t num_threads() const
    {
        return muster_multi_grid_num_threads(d);
    }
    MUSTER_DEVICE uint64_t size() const
    {
        return num_threads();
    }
    /* HIP's number for a multi-grid group. */
    MUSTER_DEVICE uint32_t cg_type() const
    {
        return 1;
    }
};

MUSTER_DEVICE multi_grid_group this_multi_grid(muster_device d)
{
    return multi_grid_group(d);
}

/* The group arrives for its rank, and all of its threads get the code. Groups that wait side by
 * side each need a channel. */
MUSTER_MUST_CHECK MUSTER_DEVICE muster_code sync(muster_device d,
                                                 const cooperative_groups::thread_block &)
{
    return muster_sync_block(d);
}

MUSTER_MUST_CHECK MUSTER_DEVICE muster_code sync(muster_device d,
                                                 const cooperative_groups::grid_group &)
{
    return muster_sync_grid(d);
}

/* For tiles, binary partitions and any other group that has sync() and thread_rank(). Not all
 * groups can shuffle, so the first thread passes its muster_code to the others through the
 * channel's device memory, between two syncs of the group. */
template <class Group>
MUSTER_MUST_CHECK MUSTER_DEVICE muster_code sync(muster_device d, const Group &group)
{
    if (d.version != MUSTER_DEVICE_VERSION)
        return MUSTER_E_INVALID;
    group.sync();
    if (group.thread_rank() == 0)
        muster_detail::store_device(&d.state->group_code, muster_sync_thread(d));
    group.sync();
    return (muster_code)muster_detail::load_device(&d.state->group_code);
}

} // namespace muster

#endif
