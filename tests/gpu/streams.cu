/* The GPU puppet's commands for streams and graphs. */
#include <string.h>

#include <algorithm>

#include "common/util/clock.h"
#include "rank.h"

constexpr long long gate_cycles = 60000000000; /* Half a minute or more. */

static uint32_t *gate_word;

static __global__ void gate(const uint32_t *is_open)
{
    for (long long started = clock64();
         !muster_detail::load(is_open) && clock64() - started < gate_cycles;)
        continue;
}

static __global__ void follow(muster_device d, report *reported)
{
    note(reported, muster_device_check(d));
}

static __global__ void tell(uint32_t *has_run)
{
    muster_detail::store(has_run, 1U);
}

static muster_code do_enqueue(puppet_call *call)
{
    muster_barrier *barrier = *puppet_handle(call);
    cudaStream_t stream = puppet_uint(call, "on_default", 0) ? NULL : stream_of(call);
    if (puppet_int(call, "stream_of", -1) >= 0)
        stream = rank_at(puppet_uint(call, "stream_of", 0)).streams[0];
    const char *form = puppet_text(call, "form", "wait");
    const char *label = puppet_text(call, "label", NULL);
    uint64_t limit_ms = puppet_uint(call, "limit_ms", 0);
    muster_code code = MUSTER_OK;
    for (uint64_t left = puppet_uint(call, "count", 1); left > 0 && code == MUSTER_OK; left--) {
        if (!strcmp(form, "wait"))
            code = muster_gpu_wait(barrier, stream, label);
        else if (!strcmp(form, "no_macro"))
            code = (muster_gpu_wait)(barrier, stream, label);
        else if (!strcmp(form, "relaxed"))
            code = muster_gpu_wait_relaxed(barrier, stream, label);
        else if (!strcmp(form, "arrive"))
            code = muster_gpu_arrive(barrier, stream, label);
        else if (!strcmp(form, "await"))
            code = muster_gpu_await(barrier, stream);
        else if (!strcmp(form, "try"))
            code = muster_gpu_try_await(barrier, stream, limit_ms,
                                        (muster_code *)rank_of(call).reported->values);
        else if (!strcmp(form, "drop"))
            code = muster_gpu_arrive_and_drop(barrier, stream, label);
        else if (!strcmp(form, "mark"))
            code = muster_gpu_mark(barrier, stream, label);
        else
            puppet_die("there is no form %s", form);
    }
    return code;
}

static muster_code do_drain(puppet_call *call)
{
    return muster_gpu_drain(*puppet_handle(call));
}

/* Captures a fill and some waits. */
static muster_code do_capture(puppet_call *call)
{
    cudaStream_t stream = stream_of(call);
    cudaGraph_t graph;
    muster_code code = MUSTER_OK;
    must(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    must(cudaMemsetAsync(rank_of(call).payload, 0, sizeof(uint32_t), stream));
    for (uint64_t left = puppet_uint(call, "waits", 1); left > 0 && code == MUSTER_OK; left--)
        code = muster_gpu_wait(*puppet_handle(call), stream, "graph");
    must(cudaStreamEndCapture(stream, &graph));
    must(cudaGraphInstantiateWithFlags(&rank_of(call).graph, graph, 0));
    return code;
}

/* Replays that, with an eager wait after each time unless eager=0. */
static muster_code do_replay(puppet_call *call)
{
    muster_code code = MUSTER_OK;
    for (uint64_t left = puppet_uint(call, "count", 1); left > 0 && code == MUSTER_OK; left--) {
        must(cudaGraphLaunch(rank_of(call).graph, stream_of(call)));
        if (puppet_uint(call, "eager", 1))
            code = muster_gpu_wait(*puppet_handle(call), stream_of(call), "eager");
    }
    return code;
}

/* Holds the stream until `ungate`. */
static muster_code do_gate(puppet_call *call)
{
    if (!gate_word)
        must(cudaHostAlloc((void **)&gate_word, sizeof *gate_word, cudaHostAllocMapped));
    *gate_word = 0;
    gate<<<1, 1, 0, stream_of(call)>>>(gate_word);
    return MUSTER_OK;
}

static muster_code do_ungate(puppet_call *)
{
    __atomic_store_n(gate_word, 1, __ATOMIC_RELAXED); /* The word is all that the gate reads. */
    return MUSTER_OK;
}

/* A kernel that only reports what muster_device_check() says. */
static muster_code do_follow(puppet_call *call)
{
    launch_plan plan = plan_of(call);
    if (plan.code == MUSTER_OK)
        follow<<<1, 1, 0, plan.stream>>>(plan.d, plan.reported);
    return plan.code;
}

/* Queues a kernel and a copy, and tells what became of them. The first call only prepares. */
static muster_code do_work_behind(puppet_call *call)
{
    static uint32_t *has_run;
    uint32_t copy;
    if (!has_run)
        must(cudaHostAlloc((void **)&has_run, sizeof *has_run, cudaHostAllocMapped));
    *has_run = 0;
    tell<<<1, 1, 0, stream_of(call)>>>(has_run);
    cudaError_t error = cudaMemcpyAsync(&copy, rank_of(call).payload, sizeof copy,
                                        cudaMemcpyDefault, stream_of(call));
    puppet_put_text(call, "gpu_error", error == cudaSuccess ? "" : cudaGetErrorString(error));
    puppet_put_uint(call, "has_run", *(volatile uint32_t *)has_run);
    return muster_check(*puppet_handle(call));
}

static __global__ void clock_show(muster_device d, uint64_t *time_ns, const uint64_t *asked)
{
    muster_detail::store(time_ns, (uint64_t)1);
    for (int polls = 0; polls < 10000000 && !muster_detail::load(asked); polls++)
        continue;
    muster_detail::store(time_ns, muster_detail::timer_ns(d.timer_scale) + *d.timer_offset);
}

static uint64_t clock_bound_ns(puppet_call *call)
{
    muster_info info = {};
    muster_info_get(*puppet_handle(call), &info);
    return info.clock_error_ns;
}

/* Asks a running kernel for the time that it would stamp, between two readings of the host's clock.
 * The words carry nothing else, so relaxed is enough. */
static muster_code do_clock_offset(puppet_call *call)
{
    static uint64_t *words;
    launch_plan plan = plan_of(call);
    if (plan.code != MUSTER_OK)
        return plan.code;
    if (!words)
        must(cudaHostAlloc((void **)&words, 256, cudaHostAllocMapped));
    words[0] = words[16] = 0;
    clock_show<<<1, 1, 0, plan.stream>>>(plan.d, &words[0], &words[16]);
    while (!__atomic_load_n(&words[0], __ATOMIC_RELAXED))
        continue;
    const uint64_t bound_ns = clock_bound_ns(call); /* A measurement may come in between. */
    uint64_t before_ns = clock_wall_ns();
    __atomic_store_n(&words[16], 1, __ATOMIC_RELAXED);
    while (__atomic_load_n(&words[0], __ATOMIC_RELAXED) == 1)
        continue;
    uint64_t blur_ns = (clock_wall_ns() - before_ns) / 2;
    puppet_put_int(call, "offset_ns", (int64_t)(words[0] - (before_ns + blur_ns)));
    puppet_put_uint(call, "blur_ns", blur_ns);
    puppet_put_uint(call, "bound_ns", std::max(bound_ns, clock_bound_ns(call)));
    return MUSTER_OK;
}

static part own_part({ { "clock_offset", do_clock_offset },
                       { "enqueue", do_enqueue },
                       { "drain", do_drain },
                       { "capture", do_capture },
                       { "replay", do_replay },
                       { "gate", do_gate },
                       { "ungate", do_ungate },
                       { "work_behind", do_work_behind },
                       { "follow", do_follow } },
                     { (const void *)clock_show, (const void *)gate, (const void *)follow,
                       (const void *)tell });
