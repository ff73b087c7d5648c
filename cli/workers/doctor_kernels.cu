/* The doctor's kernels. In the test of visibility, data moves by plain loads and stores, as in
 * users' kernels, so only the barrier orders it. */
#include <muster/device.h>

#include "cli/workers/doctor_kernels.h"

static MUSTER_DEVICE void round_write(const kernel_arguments &arguments, uint32_t round)
{
    for (uint32_t i = threadIdx.x; i < VISIBILITY_WORDS; i += blockDim.x)
        arguments.own->by_owner[i] = arguments.others->by_other[i] = round;
}

static MUSTER_DEVICE void round_check(const kernel_arguments &arguments, uint32_t round)
{
    for (uint32_t i = threadIdx.x; i < VISIBILITY_WORDS; i += blockDim.x) {
        if (arguments.others->by_owner[i] != round)
            arguments.report->has_stale_read = 1;
        if (arguments.own->by_other[i] != round)
            arguments.report->has_lost_write = 1;
    }
}

extern "C" __global__ void doctor_write(kernel_arguments arguments)
{
    round_write(arguments, arguments.round);
}

extern "C" __global__ void doctor_check(kernel_arguments arguments)
{
    round_check(arguments, arguments.round);
}

extern "C" __global__ void doctor_rounds(kernel_arguments arguments)
{
    for (uint32_t half = 0; half < 2 * arguments.count; half++) {
        if (half % 2 == 0)
            round_write(arguments, arguments.round + half / 2);
        else
            round_check(arguments, arguments.round + half / 2);
        if (muster_sync_block(arguments.device) != MUSTER_OK)
            return;
    }
}

/* The first wait is not timed, since the ranks start at different times. */
extern "C" __global__ void doctor_latency(kernel_arguments arguments)
{
    uint64_t started_ns = 0;
    for (uint32_t i = 0; i <= arguments.count; i++) {
        if (muster_sync_block(arguments.device) != MUSTER_OK)
            return;
        if (i == 0)
            started_ns = muster_detail::timer_ns(arguments.device.timer_scale);
    }
    const uint64_t elapsed_ns = muster_detail::timer_ns(arguments.device.timer_scale) - started_ns;
    if (threadIdx.x == 0)
        arguments.report->ns = elapsed_ns / arguments.count;
}

extern "C" __global__ void doctor_timer(kernel_arguments arguments)
{
    if (threadIdx.x == 0)
        arguments.report->ns = muster_detail::timer_ns(arguments.device.timer_scale);
}
