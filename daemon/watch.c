#include "daemon/watch.h"

#include <malloc.h>

#include "daemon/progress.h"
#include "proto/clock.h"

#define TICK_MS 100

/* A round over very many barriers is cut into slices, so that requests are served in between and
 * watching never takes more than about a tenth of a core. */
#define SLICE_NS (2 * NS_PER_MS)
#define REST_PER_SLICE 10

bool watch_look(struct watch *watch, struct barrier *barrier, const struct process *newest)
{
    if (!registry_review(watch->registry, barrier, newest))
        return false;
    if (!barrier_is_away(barrier))
        progress_look(barrier, watch->registry->accounts->config->warn_after_ms);
    return true;
}

static void on_tick(uv_timer_t *timer)
{
    struct watch *watch = timer->data;
    uint64_t start_ns = clock_monotonic_ns();
    struct process newest = process_newest();
    if (!watch->cursor.is_open)
        cursor_open(&watch->cursor, watch->registry);

    for (struct barrier *barrier; (barrier = cursor_next(&watch->cursor));) {
        watch_look(watch, barrier, &newest);
        uint64_t spent_ns = clock_monotonic_ns() - start_ns;
        if (spent_ns > SLICE_NS) {
            uint64_t rest_ms = spent_ns * REST_PER_SLICE / NS_PER_MS;
            uv_timer_start(timer, on_tick, rest_ms < TICK_MS ? rest_ms : TICK_MS, 0);
            return;
        }
    }
    if (TAILQ_EMPTY(&watch->registry->all))
        malloc_trim(0);
    else
        watch_wake(watch);
}

void watch_init(struct watch *watch, uv_loop_t *loop, struct registry *registry)
{
    *watch = (struct watch){ .registry = registry, .timer.data = watch };
    uv_timer_init(loop, &watch->timer);
    watch_wake(watch);
}

void watch_wake(struct watch *watch)
{
    if (!uv_is_active((uv_handle_t *)&watch->timer) && !TAILQ_EMPTY(&watch->registry->all))
        uv_timer_start(&watch->timer, on_tick, TICK_MS, 0);
}
