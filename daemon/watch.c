#include "daemon/watch.h"

#include <malloc.h>
#include <sys/param.h>

#include "common/util/clock.h"
#include "daemon/progress.h"

#define TICK_MS 100

/* A round over very many barriers is cut into slices, so that requests are served in between and
 * watching never takes more than about a tenth of a core. */
#define SLICE_NS (2 * NS_PER_MS)
#define REST_PER_SLICE 10

bool barrier_sample(struct watch *watch, struct barrier *barrier, const struct process *newest)
{
    if (!registry_review(watch->registry, barrier, newest))
        return false;
    if (!barrier_is_recovering(barrier))
        progress_sample(barrier, watch->registry->accounts->config->warn_after_ms);
    return true;
}

/* While barriers only linger, nothing can change until the first of them ends. */
static uint64_t next_round_ms(const struct registry *registry)
{
    uint64_t now_ns = clock_monotonic_ns();
    uint64_t first_ns = UINT64_MAX;
    for (const struct barrier *barrier = TAILQ_FIRST(&registry->all); barrier && first_ns;
         barrier = TAILQ_NEXT(barrier, in_registry))
        first_ns = barrier->awaits_statuses ? 0 : MIN(first_ns, barrier->linger_until_ns);
    return TICK_MS + (first_ns > now_ns ? (first_ns - now_ns) / NS_PER_MS : 0);
}

static void on_tick(uv_timer_t *timer)
{
    struct watch *watch = timer->data;
    uint64_t start_ns = clock_monotonic_ns();
    struct process newest = process_newest();
    if (!watch->cursor.is_open)
        cursor_open(&watch->cursor, watch->registry);

    for (struct barrier *barrier; (barrier = cursor_next(&watch->cursor));) {
        barrier_sample(watch, barrier, &newest);
        uint64_t spent_ns = clock_monotonic_ns() - start_ns;
        if (spent_ns > SLICE_NS) {
            uint64_t rest_ms = spent_ns * REST_PER_SLICE / NS_PER_MS;
            uv_timer_start(timer, on_tick, MIN(rest_ms, TICK_MS), 0);
            return;
        }
    }
    if (TAILQ_EMPTY(&watch->registry->all))
        malloc_trim(0);
    else
        uv_timer_start(timer, on_tick, next_round_ms(watch->registry), 0);
}

void watch_init(struct watch *watch, uv_loop_t *loop, struct registry *registry)
{
    *watch = (struct watch){ .registry = registry, .timer.data = watch };
    uv_timer_init(loop, &watch->timer);
    watch_wake(watch);
}

void watch_wake(struct watch *watch)
{
    bool is_due =
        uv_is_active((uv_handle_t *)&watch->timer) && uv_timer_get_due_in(&watch->timer) <= TICK_MS;
    if (!is_due && !TAILQ_EMPTY(&watch->registry->all))
        uv_timer_start(&watch->timer, on_tick, TICK_MS, 0);
}
