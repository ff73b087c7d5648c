/* Puts one agent on a stream as a step, in the order of the handle's calls, with the smallest
 * kernel that can do it. */
#include "gpu/host.h"

struct step_launch step_prepare(const muster_barrier *b, enum step_kind kind, struct tag tag)
{
    struct step_launch launch = {
        .device = muster_detail_on_channel(gpu_rank_of(b)->device, b->channel),
        .kind = kind,
        .limit_ns = UINT64_MAX,
        .timeout_ms = handle_timeout_ms(b),
    };
    launch.device.label = tag.label;
    launch.device.site = (uint16_t)tag.site;
    return launch;
}

static muster_code kernel_launch(const struct gpu_rank *g, void *stream, struct step_launch *launch)
{
    const muster_device *d = &launch->device;
    const struct card *card = g->card;
    struct quick_launch quick = { .shared = d->shared,
                                  .record = d->record,
                                  .journal = d->journal,
                                  .inboxes = d->inboxes,
                                  .timer_offset = d->timer_offset,
                                  .label = d->label,
                                  .inbox_stride = d->inbox_stride,
                                  .timeout_ms = (uint32_t)launch->timeout_ms,
                                  .site = d->site,
                                  .channel = (uint16_t)d->channel,
                                  .seat = (uint8_t)d->seat,
                                  .seats = (uint8_t)d->seats,
                                  .flags = (uint8_t)(d->flags |
                                                     (launch->is_counted ? QUICK_IS_COUNTED : 0)),
                                  .journal_shift = (uint8_t)__builtin_ctz(d->journal_length) };
    bool is_quick = launch->kind == STEP_WAIT && !launch->after &&
                    launch->timeout_ms <= UINT32_MAX && d->seats <= card->vendor.warp_size;
    enum kernel kernel = is_quick                             ? KERNEL_quick_wait
                         : launch->kind == STEP_WAIT          ? KERNEL_wait
                         : launch->kind == STEP_COUNT_THREADS ? KERNEL_count_threads
                                                              : KERNEL_step;
    return vendor_launch(card->functions[kernel], 2 * card->vendor.warp_size, stream,
                         is_quick ? (void *)&quick : launch,
                         card->vendor.has_dependent_launch && !g->is_parked);
}

muster_code step_enqueue(muster_barrier *b, void *stream, bool is_captured,
                         struct step_launch *launch)
{
    struct gpu_rank *g = gpu_rank_of(b);
    struct queue *queue = &g->queue[b->channel];
    uint64_t enqueued = step_enqueued(b);

    if (is_captured) {
        /* Relaxed: see is_safe_to_free(). */
        __atomic_store_n(&g->has_untracked_waits, 1, __ATOMIC_RELAXED);
    } else {
        /* A step that follows one on another stream waits on the GPU until that one is served. An
         * event would order them too, but recording one after every step costs more than the step,
         * and the last stream may be gone by the time that an event is needed. */
        bool is_in_order = stream == queue->last_stream && !vendor_stream_is_per_thread(stream);
        launch->after = is_in_order || step_served(b) >= enqueued ? 0 : enqueued;
        launch->is_counted = true;
        if (g->is_parked)
            parked_note_timeout(b, launch->timeout_ms);
        /* Counted before the launch, which may block: the service thread watches only steps that
         * are counted. Observers only compare the count with `served`, so relaxed is enough. */
        __atomic_store_n(&own_record(b)->enqueued, enqueued + 1, __ATOMIC_RELAXED);
        if (g->is_parked && launch->kind == STEP_AWAIT && !launch->is_host_wait &&
            launch->limit_ns == UINT64_MAX)
            parked_enqueue(b, stream);
    }
    muster_code code = kernel_launch(g, stream, launch);
    if (code == MUSTER_OK && !is_captured) {
        queue->last_stream = stream;
        queue->may_be_running |= !launch->is_host_wait;
    } else if (!is_captured) {
        /* Takes the count back, since the launch failed. Relaxed, as above. */
        __atomic_store_n(&own_record(b)->enqueued, enqueued, __ATOMIC_RELAXED);
    }
    return code;
}
