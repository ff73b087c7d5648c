#include "daemon/idle.h"

#include "daemon/cluster/cluster.h"
#include "daemon/log.h"

#define IDLE_CHECKS_PER_LIMIT 8

bool idle_is_in_use(const struct registry *registry)
{
    const struct account *account;
    LIST_FOREACH(account, &registry->accounts->all, link)
    if (account->held.connections)
        return true;
    return !TAILQ_EMPTY(&registry->all) || cluster_has_proxies();
}

static void on_idle_check(uv_timer_t *timer)
{
    struct idle *idle = timer->data;
    uint64_t now_ms = uv_now(timer->loop);
    /* A barrier may have come and gone between two looks. */
    if (idle_is_in_use(idle->registry) ||
        idle->last_incarnation != idle->registry->last_incarnation)
        idle->busy_ms = now_ms;
    idle->last_incarnation = idle->registry->last_incarnation;
    if (now_ms - idle->busy_ms >= idle->limit_ms) {
        log_info("exits, having been idle");
        uv_stop(timer->loop);
    }
}

void idle_start(struct idle *idle, uv_loop_t *loop, const struct registry *registry,
                uint64_t limit_ms)
{
    if (!limit_ms)
        return;
    uv_update_time(loop);
    *idle = (struct idle){ .registry = registry, .limit_ms = limit_ms, .busy_ms = uv_now(loop) };
    uv_timer_init(loop, &idle->timer);
    idle->timer.data = idle;
    uint64_t period_ms = limit_ms / IDLE_CHECKS_PER_LIMIT + 1;
    uv_timer_start(&idle->timer, on_idle_check, period_ms, period_ms);
}
