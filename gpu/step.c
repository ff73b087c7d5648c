#include "gpu/step.h"

#include "gpu/parked.h"

struct step_launch step_prepare(const muster_barrier *b, enum step_kind kind, struct tag tag)
{
    struct step_launch launch = {
        .device = muster_detail_on_channel(gpu_rank_of(b)->device, b->channel),
        .kind = kind,
        .limit_ns = UINT64_MAX,
    };
    launch.device.label = tag.label;
    launch.device.site = tag.site;
    return launch;
}

muster_code step_enqueue(muster_barrier *b, void *stream, bool is_captured,
                         struct step_launch *launch)
{
    struct gpu_rank *g = gpu_rank_of(b);
    const struct card *card = g->card;
    struct queue *queue = &g->queue[b->channel];
    uint64_t enqueued = step_enqueued(b);

    if (is_captured) {
        /* Relaxed: see is_safe_to_free(). */
        __atomic_store_n(&g->has_unseen_work, 1, __ATOMIC_RELAXED);
    } else {
        /* An event would order two streams too, but recording one after every step costs more than
         * the step, and the last stream may be gone by the time that one is needed. */
        bool is_in_order = stream == queue->last_stream && !vendor_stream_is_per_thread(stream);
        launch->after = is_in_order || step_served(b) >= enqueued ? 0 : enqueued;
        launch->is_counted = true;
        /* Before the launch, which may block: the library's thread looks after what is enqueued.
         * Observers only compare it with served. */
        __atomic_store_n(&own_record(b)->enqueued, enqueued + 1, __ATOMIC_RELAXED);
        if (g->is_parked && launch->kind == STEP_AWAIT && !launch->is_hosted &&
            launch->limit_ns == UINT64_MAX)
            parked_enqueue(b, stream);
    }
    void *function = card->functions[launch->kind == STEP_WAIT            ? KERNEL_wait
                                     : launch->kind == STEP_COUNT_THREADS ? KERNEL_count_threads
                                                                          : KERNEL_step];
    muster_code code = vendor_launch(function, 2 * card->vendor.warp_size, stream, launch,
                                     card->vendor.has_dependent_launch && !g->is_parked);
    if (code == MUSTER_OK && !is_captured) {
        queue->last_stream = stream;
        queue->is_unreported = !launch->is_hosted;
    } else if (!is_captured) {
        __atomic_store_n(&own_record(b)->enqueued, enqueued, __ATOMIC_RELAXED); /* As above. */
    }
    return code;
}
