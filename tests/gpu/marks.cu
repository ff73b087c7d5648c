/* The GPU puppet's commands for marks, merges and aborts in kernels. */
#include "rank.h"

static __device__ muster_label label_of(const muster_device &d)
{
    return { d.label, d.site };
}

/* Every thread makes a mark. */
static __global__ void marks(muster_device d, report *reported)
{
    note(reported, muster_device_mark(d, label_of(d), &reported->values[threadIdx.x]));
}

/* Merges, and then waits. */
static __global__ void merge(muster_device d, muster_stamp outside, report *reported)
{
    if (note(reported, muster_device_merge(d, outside, &reported->values[0])))
        note(reported, muster_sync(d, MUSTER_THREAD, &reported->result));
}

/* Counts a fault for each mark that is not later than the release before it. */
static __global__ void marks_between_waits(muster_device d, muster_unit unit, bool is_held,
                                           uint64_t count, report *reported)
{
    muster::hold hold(d, unit);
    for (uint64_t i = 0; i < count; i++) {
        muster_result result;
        muster_stamp stamp;
        if (!note(reported, is_held ? hold.sync(&result) : muster_sync(d, unit, &result)))
            return;
        if (threadIdx.x == blockDim.x - 1 && note(reported, muster_device_mark(d, {}, &stamp)) &&
            stamp <= result.release)
            atomicAdd(&reported->faults, 1);
    }
}

/* Reports the codes of a check, the abort, another check and a wait. */
static __global__ void abort_and_wait(muster_device d, report *reported)
{
    reported->values[0] = muster_device_check(d);
    reported->values[1] = muster_device_abort(d, label_of(d));
    reported->values[2] = muster_device_check(d);
    reported->values[3] = muster_sync_thread(d);
}

static muster_code do_marks(puppet_call *call)
{
    launch_plan plan = plan_of(call);
    if (plan.code == MUSTER_OK)
        marks<<<1, plan.threads, 0, plan.stream>>>(plan.d, plan.reported);
    return plan.code;
}

static muster_code do_merge(puppet_call *call)
{
    launch_plan plan = plan_of(call);
    muster_stamp outside = puppet_uint(call, "stamp", 0);
    if (plan.code == MUSTER_OK)
        merge<<<1, 1, 0, plan.stream>>>(plan.d, outside, plan.reported);
    return plan.code;
}

static muster_code do_marks_between_waits(puppet_call *call)
{
    launch_plan plan = plan_of(call);
    bool is_held = puppet_uint(call, "held", 0);
    uint64_t count = puppet_uint(call, "count", 1);
    if (plan.code == MUSTER_OK)
        marks_between_waits<<<plan.blocks, plan.threads, 0, plan.stream>>>(
            plan.d, plan.unit, is_held, count, plan.reported);
    return plan.code;
}

static muster_code do_abort(puppet_call *call)
{
    launch_plan plan = plan_of(call);
    if (plan.code == MUSTER_OK)
        abort_and_wait<<<1, 1, 0, plan.stream>>>(plan.d, plan.reported);
    return plan.code;
}

static part own_part({ { "kernel_marks", do_marks },
                       { "kernel_merge", do_merge },
                       { "marks_between_waits", do_marks_between_waits },
                       { "kernel_abort", do_abort } },
                     { (const void *)marks, (const void *)merge, (const void *)marks_between_waits,
                       (const void *)abort_and_wait });
