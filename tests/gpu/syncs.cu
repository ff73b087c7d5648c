/* The GPU puppet's commands for waits in kernels. */
#include <string.h>

#include "rank.h"

struct sync_run {
    uint64_t count;
    uint64_t pause_ns;
    bool has_channels; /* Block k meets on channel k. */
    int lost_block;    /* Exits at once. -1: none. */
    bool is_held;
};

/* Counts a fault wherever generations or stamps break a promise. */
__device__ inline void syncs_run(muster_device d, muster_unit unit, sync_run run, report *reported,
                                 bool tells)
{
    muster_result last = {};
    uint64_t digest = 0;
    muster::hold hold(d, unit);
    for (uint64_t i = 0; i < run.count; i++) {
        muster_result result;
        pause_at_random(d, i, run.pause_ns);
        muster_code code = run.is_held ? hold.sync(&result) : muster_sync(d, unit, &result);
        if ((code != MUSTER_OK || i == 0) && !note(reported, code))
            break;
        if (result.arrival <= last.release || result.release < result.arrival ||
            (i > 0 && result.generation != last.generation + 1))
            atomicAdd(&reported->faults, 1);
        digest = muster_wire_checksum(result.release, digest, result.generation);
        last = result;
    }
    if (tells)
        reported->result = last;
    if (tells || (run.has_channels && threadIdx.x == 0))
        atomicAdd((unsigned long long *)&reported->digest, digest);
}

template <muster_unit unit>
static __global__ void syncs(muster_device d, sync_run run, report *reported)
{
    if ((int)blockIdx.x == run.lost_block)
        return;
    /* The last thread tells, so that a value that only the first thread got would show. */
    syncs_run(run.has_channels ? muster_device_channel(d, blockIdx.x) : d, unit, run, reported,
              threadIdx.x == blockDim.x - 1 && blockIdx.x == gridDim.x - 1 && !run.has_channels);
}

static __global__ void __launch_bounds__(1024) plain_sync(muster_device d, report *reported)
{
    note(reported, muster_sync_block(d));
}

/* Reports the code of each call, in the first thread. */
static __global__ void calls_in_a_hold(muster_device d, muster_unit unit, report *reported)
{
    muster::hold hold(d, unit);
    muster_code codes[5];
    for (int i = 0; i < 9; i++) /* A block's first eight are plain waits. */
        codes[0] = hold.sync();
    codes[1] = muster_sync(d, unit, NULL);
    codes[2] = hold.sync();
    hold.let_go();
    codes[3] = muster_sync(d, unit, NULL);
    codes[4] = hold.sync();
    for (int i = 0; i < 5 && is_first_thread(); i++)
        reported->values[i] = codes[i];
}

/* Keeps the channel for pause_ns after a quick wait, and then waits again. */
static __global__ void idle_hold(muster_device d, sync_run run, report *reported)
{
    muster::hold hold(d, MUSTER_WARP);
    [[maybe_unused]] const muster_code first = hold.sync(); /* A failure would last. */
    const uint64_t until_ns = muster_detail::timer_ns(d.timer_scale) + run.pause_ns;
    while (muster_detail::timer_ns(d.timer_scale) < until_ns)
        continue;
    muster_detail::warp_sync();
    note(reported, hold.sync());
}

/* Each block starts once the one before it has passed. */
static __global__ void blocks_in_turn(muster_device d, report *reported)
{
    constexpr uint32_t most_polls = 50000000;
    unsigned long long *turn = (unsigned long long *)&reported->digest;
    for (uint32_t polls = 0; polls < most_polls && atomicAdd(turn, 0) != blockIdx.x; polls++)
        continue;
    note(reported, muster_sync_block(d));
    __threadfence(); /* Orders the wait before the next block's, which the atomic starts. */
    __syncthreads();
    if (threadIdx.x == 0)
        atomicAdd(turn, 1);
}

/* Block k is rank k. */
static __global__ void all_ranks(const muster_device *handles, sync_run run, report *reported)
{
    report *own = reported + blockIdx.x;
    syncs_run(handles[blockIdx.x], MUSTER_BLOCK, run, own, threadIdx.x == 0);
}

static __global__ void inbox_show(muster_device d, uint64_t generation, report *reported)
{
    for (uint32_t word = 0; word < 2 * d.inbox_row; word++) /* See MUSTER_WIRE_INBOX_ROWS. */
        reported->faults += muster_detail::load(&d.inboxes[d.seat * d.inbox_stride + word]) != 0;
    for (uint32_t seat = 0; seat < d.seats; seat++)
        reported->values[seat] =
            muster_detail::load(muster_detail::own_inbox_stamp(d, generation, seat));
}

enum phase_op {
    ARRIVE,
    AWAIT,
    DROP,
    ARRIVALS
};

static __global__ void phase(muster_device d, muster_unit unit, phase_op op, muster_token token,
                             uint64_t limit_ns, report *reported)
{
    muster_result result = {};
    if (op == ARRIVE)
        note(reported, muster_device_arrive(d, unit, &result.generation));
    else if (op == AWAIT)
        note(reported, muster_device_try_await(d, unit, token, limit_ns, &result));
    else if (op == DROP)
        note(reported, muster_device_arrive_and_drop(d, unit));
    else
        note(reported, muster_sync_arrivals(d, unit, &result, reported->values));
    if (is_first_thread())
        reported->result = result;
}

static sync_run run_of(puppet_call *call)
{
    return { puppet_uint(call, "count", 1), puppet_uint(call, "pause_ns", 0),
             puppet_uint(call, "by_channel", 0) != 0, (int)puppet_int(call, "lost_block", -1),
             puppet_uint(call, "held", 0) != 0 };
}

static void (*const sync_kernels[])(muster_device, sync_run,
                                    report *) = { syncs<MUSTER_THREAD>, syncs<MUSTER_WARP>,
                                                  syncs<MUSTER_BLOCK>, syncs<MUSTER_GRID> };

static muster_code do_sync(puppet_call *call)
{
    launch_plan plan = plan_of(call);
    sync_run run = run_of(call);
    if (plan.code == MUSTER_OK)
        sync_kernels[plan.unit]<<<plan.blocks, plan.threads, 0, plan.stream>>>(plan.d, run,
                                                                               plan.reported);
    must(cudaGetLastError());
    return plan.code;
}

static muster_code do_plain_sync(puppet_call *call)
{
    launch_plan plan = plan_of(call);
    dim3 block(plan.threads, (unsigned)puppet_uint(call, "rows", 1));
    if (plan.code == MUSTER_OK)
        plain_sync<<<1, block, 0, plan.stream>>>(plan.d, plan.reported);
    must(cudaGetLastError());
    return plan.code;
}

static muster_code do_blocks_in_turn(puppet_call *call)
{
    launch_plan plan = plan_of(call);
    if (plan.code == MUSTER_OK)
        blocks_in_turn<<<plan.blocks, plan.threads, 0, plan.stream>>>(plan.d, plan.reported);
    must(cudaGetLastError());
    return plan.code;
}

static muster_code do_calls_in_a_hold(puppet_call *call)
{
    launch_plan plan = plan_of(call);
    if (plan.code == MUSTER_OK)
        calls_in_a_hold<<<1, plan.threads, 0, plan.stream>>>(plan.d, plan.unit, plan.reported);
    must(cudaGetLastError());
    return plan.code;
}

static muster_code do_idle_hold(puppet_call *call)
{
    launch_plan plan = plan_of(call);
    if (plan.code == MUSTER_OK)
        idle_hold<<<1, plan.threads, 0, plan.stream>>>(plan.d, run_of(call), plan.reported);
    must(cudaGetLastError());
    return plan.code;
}

/* Handles 0 to ranks - 1 meet as the blocks of one kernel. Answers with each one's digest. */
static muster_code do_all_ranks(puppet_call *call)
{
    std::vector<muster_device> handles(puppet_uint(call, "ranks", 1));
    std::vector<report> reports(handles.size());
    sync_run run = run_of(call);
    muster_device *handles_on_device;
    report *reports_on_device;
    for (size_t rank = 0; rank < handles.size(); rank++)
        if (muster_code code = muster_gpu_device(*puppet_handle_at(rank), &handles[rank]))
            return code;
    must(cudaMalloc((void **)&handles_on_device, handles.size() * sizeof handles[0]));
    must(cudaMalloc((void **)&reports_on_device, reports.size() * sizeof reports[0]));
    must(cudaMemset(reports_on_device, 0, reports.size() * sizeof reports[0]));
    must(cudaMemcpy(handles_on_device, handles.data(), handles.size() * sizeof handles[0],
                    cudaMemcpyDefault));
    all_ranks<<<(unsigned)handles.size(), 64>>>(handles_on_device, run, reports_on_device);
    must(cudaMemcpy(reports.data(), reports_on_device, reports.size() * sizeof reports[0],
                    cudaMemcpyDefault));

    std::vector<uint64_t> digests;
    uint64_t faults = 0;
    for (const report &found : reports) {
        digests.push_back(found.digest);
        faults += found.faults + (found.result.generation != run.count);
    }
    puppet_put_list(call, "digests", digests.data(), digests.size());
    puppet_put_uint(call, "faults", faults);
    return muster_check(*puppet_handle_at(0));
}

static muster_code do_inbox(puppet_call *call)
{
    launch_plan plan = plan_of(call);
    uint64_t generation = puppet_uint(call, "generation", 1);
    if (plan.code == MUSTER_OK)
        inbox_show<<<1, 1, 0, plan.stream>>>(plan.d, generation, plan.reported);
    return plan.code;
}

static muster_code do_phase(puppet_call *call)
{
    const char *names[] = { "arrive", "await", "drop", "arrivals" };
    const char *name = puppet_text(call, "op", "");
    int op = 0;
    while (op < 4 && strcmp(name, names[op]) != 0)
        op++;
    if (op == 4)
        puppet_die("there is no op %s", name);
    launch_plan plan = plan_of(call);
    muster_token token = puppet_uint(call, "token", 0);
    uint64_t limit_ns = puppet_uint(call, "limit_ns", UINT64_MAX);
    if (plan.code == MUSTER_OK)
        phase<<<plan.blocks, plan.threads, 0, plan.stream>>>(plan.d, plan.unit, (phase_op)op, token,
                                                             limit_ns, plan.reported);
    must(cudaGetLastError());
    return plan.code;
}

static part own_part({ { "sync", do_sync },
                       { "plain_sync", do_plain_sync },
                       { "blocks_in_turn", do_blocks_in_turn },
                       { "calls_in_a_hold", do_calls_in_a_hold },
                       { "idle_hold", do_idle_hold },
                       { "all_ranks", do_all_ranks },
                       { "inbox", do_inbox },
                       { "phase", do_phase } },
                     { (const void *)sync_kernels[0], (const void *)sync_kernels[1],
                       (const void *)sync_kernels[2], (const void *)sync_kernels[3],
                       (const void *)plain_sync, (const void *)blocks_in_turn,
                       (const void *)calls_in_a_hold, (const void *)idle_hold,
                       (const void *)all_ranks, (const void *)inbox_show, (const void *)phase });
