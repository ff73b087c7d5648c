/* While generations follow each other closely, the loop polls for arrivals and results, and does
 * not sleep. That saves three of a generation's five wake-ups: the proxy's thread, and the loop
 * twice.
 *
 * It follows the rules of a rank's spin: only with a core to spare, only briefly, and ever less
 * often while spins fail. */
#include "daemon/cluster/internal.h"

static bool has_spare_core(struct proxy *proxy)
{
    const struct segment *s = &proxy->segment;
    if (!proxy->spin.knows_cores && observe_all_opened(s)) {
        proxy->spin.knows_cores = proxy->spin.has_core = true;
        SEAT_SET_FOR_EACH (seat, &proxy->identity.seated)
            proxy->spin.has_core &= observe_has_cores(s, seat);
    }
    return proxy->spin.has_core;
}

/* While this handle is active, libuv looks at its sockets without blocking. */
static void on_idle(uv_idle_t *idle)
{
    struct cluster *cluster = idle->data;
    uint64_t now_ns = clock_monotonic_ns();
    bool any_spins = false;
    for (struct proxy *proxy = TAILQ_FIRST(&cluster->proxies); proxy;
         proxy = TAILQ_NEXT(proxy, link)) {
        if (!proxy->spin.until_ns)
            continue;
        proxy_poll_segment(proxy);
        if (now_ns > proxy->spin.until_ns) {
            proxy->spin.until_ns = 0;
            spin_backoff_record(&proxy->spin.backoff, false);
            proxy_thread_pause(&proxy->thread, false);
        }
        any_spins |= proxy->spin.until_ns != 0;
    }
    if (!any_spins)
        uv_idle_stop(idle);
}

void spin_start(struct proxy *proxy)
{
    if (proxy->spin.until_ns) {
        spin_backoff_record(&proxy->spin.backoff, true);
    } else if (has_spare_core(proxy) && spin_backoff_allows(&proxy->spin.backoff)) {
        proxy_thread_pause(&proxy->thread, true);
        uv_idle_start(&proxy->cluster->spinner, on_idle);
    } else {
        return;
    }
    proxy->spin.until_ns = clock_monotonic_ns() + SPIN_NS;
}
