/* The public calls that put waits and marks on streams, or hand a rank to users' kernels. */
#include "gpu/host.h"

/* What one call asks for. */
struct stream_call {
    enum step_kind kind;
    void *stream;
    const char *label;
    const char *file;
    int line;
    bool is_relaxed;
    uint64_t word;
    uint64_t limit_ns;
    muster_code *outcome;
};

static muster_code gpu_handle_enter(muster_barrier *b)
{
    muster_code code = gpu_handle_check(b);
    return code == MUSTER_OK ? handle_enter(b) : code;
}

/* Ranks of one process wait for each other on the GPU, which needs their kernels to overlap. */
static muster_code overlap_check(const struct gpu_rank *g, bool uses_own_queue)
{
    const char *variable = g->siblings > 1 ? vendor_blocking_variable() : NULL;
    if (variable)
        return error_set(MUSTER_E_UNSUPPORTED,
                         "%s makes each launch wait, so the %u ranks in this process could never "
                         "meet; unset it, or run one process for each rank",
                         variable, g->siblings);
    if (!uses_own_queue || g->siblings_on_card == 1)
        return MUSTER_OK;
    uint32_t queues = vendor_queue_count(&variable);
    if (g->siblings_on_card > queues)
        return error_set(MUSTER_E_LIMIT,
                         "%u ranks of this process share a card with %u work queues, so their "
                         "streams would block each other; raise %s, or use more processes",
                         g->siblings_on_card, queues, variable);
    return MUSTER_OK;
}

/* In mode parked a wait is two steps, with the stream parked between them. Two waits are not split
 * so: one in a graph, whose generation is not known when it is captured, and the one before a
 * multi-grid launch, whose grid will spin anyway. */
static muster_code parked_call_enqueue(muster_barrier *b, const struct stream_call *call,
                                       struct step_launch *launch)
{
    muster_code code = MUSTER_OK;
    if (call->kind != STEP_AWAIT) {
        parked_count_arrival(b);
        launch->kind = call->kind == STEP_WAIT ? STEP_ARRIVE : call->kind;
        code = step_enqueue(b, call->stream, false, launch);
        if (code != MUSTER_OK)
            gpu_rank_of(b)->queue[b->channel].expected--;
        if (code != MUSTER_OK || call->kind != STEP_WAIT)
            return code;
    }
    launch->kind = STEP_AWAIT;
    code = step_enqueue(b, call->stream, false, launch);
    if (code != MUSTER_OK)
        muster_abort(b, muster_last_error()); /* The abort frees the stream, if it is parked. */
    return code;
}

static muster_code call_enqueue(muster_barrier *b, const struct stream_call *call, struct tag tag)
{
    const struct gpu_rank *g = gpu_rank_of(b);
    struct step_launch launch = step_prepare(b, call->kind, tag);
    if (call->is_relaxed)
        launch.device.flags |= MUSTER_DETAIL_RELAXED;
    launch.word = call->word;
    launch.limit_ns = call->limit_ns;
    launch.outcome = (uint32_t *)call->outcome;

    struct vendor_saved saved;
    muster_code code = vendor_enter(&g->card->vendor, false, &saved);
    if (code != MUSTER_OK)
        return code;
    bool is_captured = false;
    nvtx_range_begin(b->member, tag.site);
    code = vendor_stream_is_captured(call->stream, &is_captured);
    if (code == MUSTER_OK)
        code = g->is_parked && !is_captured && call->kind != STEP_COUNT_THREADS
                   ? parked_call_enqueue(b, call, &launch)
                   : step_enqueue(b, call->stream, is_captured, &launch);
    nvtx_range_end(b->member);
    vendor_leave(&saved);
    return code;
}

static muster_code call_check(muster_barrier *b, const struct stream_call *call)
{
    if (verdict_is_set(&b->member->segment) || own_has_device_error(b->member))
        return host_wait_refuse(b, call->stream);
    if (b->phase != PHASE_BETWEEN &&
        (call->kind != STEP_AWAIT || b->phase != PHASE_ARRIVED_ON_STREAM))
        return barrier_refuse(b);
    muster_code code = connect_once(b);
    if (code == MUSTER_OK && call->kind != STEP_ARRIVE && call->kind != STEP_DROP)
        code = overlap_check(gpu_rank_of(b), true);
    return code;
}

static muster_code call_make(muster_barrier *b, struct stream_call call)
{
    muster_code code = gpu_handle_enter(b);
    if (code != MUSTER_OK)
        return code;
    struct tag tag;
    call.limit_ns = call.outcome ? call.limit_ns : UINT64_MAX;
    code = site_tag(&b->member->sites, call.label, call.file, call.line, &tag);
    if (code == MUSTER_OK)
        code = call_check(b, &call);
    if (code == MUSTER_OK)
        code = call_enqueue(b, &call, tag);
    if (code == MUSTER_OK) {
        b->passed = (struct seat_set){ 0 };
        b->phase = call.kind == STEP_ARRIVE ? PHASE_ARRIVED_ON_STREAM
                   : call.kind == STEP_DROP ? PHASE_DROPPED
                                            : PHASE_BETWEEN;
    }
    return handle_leave(b, code);
}

muster_code muster_gpu_wait_at(muster_barrier *barrier, void *stream, const char *label,
                               const char *file, int line)
{
    return call_make(
        barrier,
        (struct stream_call){
            .kind = STEP_WAIT, .stream = stream, .label = label, .file = file, .line = line });
}

muster_code(muster_gpu_wait)(muster_barrier *barrier, void *stream, const char *label)
{
    return muster_gpu_wait_at(barrier, stream, label, NULL, 0);
}

muster_code muster_gpu_wait_relaxed(muster_barrier *barrier, void *stream, const char *label)
{
    return call_make(barrier,
                     (struct stream_call){
                         .kind = STEP_WAIT, .stream = stream, .label = label, .is_relaxed = true });
}

muster_code muster_gpu_arrive(muster_barrier *barrier, void *stream, const char *label)
{
    return call_make(barrier,
                     (struct stream_call){ .kind = STEP_ARRIVE, .stream = stream, .label = label });
}

muster_code muster_gpu_await(muster_barrier *barrier, void *stream)
{
    return call_make(barrier, (struct stream_call){ .kind = STEP_AWAIT, .stream = stream });
}

muster_code muster_gpu_try_await(muster_barrier *barrier, void *stream, uint64_t limit_ms,
                                 muster_code *outcome)
{
    if (!outcome)
        return error_set(
            MUSTER_E_INVALID,
            "there is no place for the outcome; pass an address that the GPU can write");
    uint64_t limit_ns = limit_ms > LIMIT_TIMEOUT_MS ? UINT64_MAX : limit_ms * NS_PER_MS;
    return call_make(barrier, (struct stream_call){ .kind = STEP_AWAIT,
                                                    .stream = stream,
                                                    .limit_ns = limit_ns,
                                                    .outcome = outcome });
}

muster_code muster_gpu_arrive_and_drop(muster_barrier *barrier, void *stream, const char *label)
{
    return call_make(barrier,
                     (struct stream_call){ .kind = STEP_DROP, .stream = stream, .label = label });
}

muster_code muster_gpu_mark_at(muster_barrier *barrier, void *stream, const char *label,
                               const char *file, int line)
{
    struct tag tag;
    muster_code code = gpu_handle_check(barrier);
    if (code == MUSTER_OK)
        code = site_tag(&barrier->member->sites, label, file, line, &tag);
    if (code != MUSTER_OK)
        return code;
    const struct gpu_rank *g = gpu_rank_of(barrier);
    muster_device launch = gpu_device_so_far(barrier);
    launch.site = (uint16_t)tag.site;
    struct vendor_saved saved;
    code = vendor_enter(&g->card->vendor, false, &saved);
    if (code != MUSTER_OK)
        return code;
    code = vendor_launch(g->card->functions[KERNEL_mark], 1, stream, &launch, false);
    vendor_leave(&saved);
    return code;
}

muster_code(muster_gpu_mark)(muster_barrier *barrier, void *stream, const char *label)
{
    return muster_gpu_mark_at(barrier, stream, label, NULL, 0);
}

muster_code muster_gpu_drain(muster_barrier *barrier)
{
    muster_code code = gpu_handle_enter(barrier);
    if (code != MUSTER_OK)
        return code;
    return handle_leave(barrier, host_wait_drain(barrier));
}

muster_code muster_gpu_device_of_version(muster_barrier *barrier, muster_device *device,
                                         uint32_t version)
{
    if (!device)
        return error_set_no_place("device handle");
    if (version != MUSTER_DEVICE_VERSION)
        return error_set(MUSTER_E_UNSUPPORTED,
                         "the program's kernels are built for a device handle of version %u, and "
                         "libmuster %s makes version %d; %s",
                         version, MUSTER_VERSION, MUSTER_DEVICE_VERSION,
                         version < MUSTER_DEVICE_VERSION ? "rebuild the program with its headers"
                                                         : "upgrade the library");
    *device = (muster_device){ 0 };
    muster_code code = gpu_handle_enter(barrier);
    if (code != MUSTER_OK)
        return code;
    struct gpu_rank *g = gpu_rank_of(barrier);
    code = muster_check(barrier);
    if (code == MUSTER_OK)
        code = connect_once(barrier);
    if (code == MUSTER_OK)
        code = overlap_check(g, false);
    if (code == MUSTER_OK) {
        /* Relaxed: see is_safe_to_free(). */
        __atomic_store_n(&g->has_untracked_waits, 1, __ATOMIC_RELAXED);
        *device = muster_detail_on_channel(g->device, barrier->channel);
    }
    return handle_leave(barrier, code);
}

muster_code(muster_gpu_device)(muster_barrier *barrier, muster_device *device)
{
    return muster_gpu_device_of_version(barrier, device, MUSTER_DEVICE_VERSION);
}

static muster_code grids_check(const struct gpu_rank *g)
{
    if (g->siblings_on_card > 1 && g->card->vendor.runs_one_grid_at_a_time)
        return error_set(MUSTER_E_UNSUPPORTED,
                         "this card runs a process's cooperative launches one after another, so "
                         "the grids of the %u ranks on it could never meet; give each rank a card",
                         g->siblings_on_card);
    return MUSTER_OK;
}

muster_code muster_gpu_grid_prepare(muster_barrier *barrier, void *stream, uint64_t threads,
                                    muster_device *device, uint32_t version)
{
    muster_code code = handle_check_one_host(barrier, "multi-grid launches");
    if (code == MUSTER_OK)
        code = muster_gpu_device_of_version(barrier, device, version);
    if (code == MUSTER_OK)
        code = grids_check(gpu_rank_of(barrier));
    if (code == MUSTER_OK)
        code = call_make(barrier, (struct stream_call){ .kind = STEP_COUNT_THREADS,
                                                        .stream = stream,
                                                        .label = "multi-grid launch",
                                                        .word = threads });
    if (code == MUSTER_OK)
        device->flags |= MUSTER_DETAIL_MULTI_GRID;
    return code;
}

muster_code muster_gpu_refuse(muster_code code, const char *text)
{
    return error_set(code, "%s", text ? text : "");
}

muster_code muster_gpu_label(muster_barrier *barrier, const char *text, const char *file, int line,
                             muster_label *label)
{
    struct tag tag;
    muster_code code = gpu_handle_check(barrier);
    if (code == MUSTER_OK && !label)
        return error_set_no_place("label");
    if (code == MUSTER_OK)
        code = site_tag(&barrier->member->sites, text, file, line, &tag);
    if (code == MUSTER_OK)
        *label = (muster_label){ .hash = tag.label, .site = tag.site };
    return code;
}
