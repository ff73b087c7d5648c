#include "daemon/parting.h"

#include <linux/sockios.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <sys/param.h>

#define LINGER_FIRST_CHECK_MS 10
#define LINGER_SLOWEST_CHECK_MS 2000

struct lingering_socket {
    uv_timer_t timer; /* A socket that is shut down polls as ready, whatever its peer does. */
    struct account *account;
    struct usage cost;
    int socket;
    uint64_t pause_ms;
};

bool linger_has_unread_replies(int socket)
{
    int unread = 0;
    return ioctl(socket, SIOCOUTQ, &unread) == 0 && unread > 0;
}

static void on_linger_closed(uv_handle_t *timer)
{
    free(timer->data);
}

static void on_linger_check(uv_timer_t *timer)
{
    struct lingering_socket *linger = timer->data;
    if (linger_has_unread_replies(linger->socket)) {
        linger->pause_ms = MIN(2 * linger->pause_ms, LINGER_SLOWEST_CHECK_MS);
        uv_timer_start(timer, on_linger_check, linger->pause_ms, 0);
        return;
    }
    account_hang_up(linger->account, linger->socket);
    account_refund(linger->account, linger->cost);
    uv_close((uv_handle_t *)timer, on_linger_closed);
}

void linger_start(uv_loop_t *loop, struct account *account, int socket, struct usage cost)
{
    struct lingering_socket *linger =
        linger_has_unread_replies(socket) ? malloc(sizeof *linger) : NULL;
    if (!linger) {
        account_hang_up(account, socket);
        return;
    }
    *linger = (struct lingering_socket){
        .account = account, .cost = cost, .socket = socket, .pause_ms = LINGER_FIRST_CHECK_MS
    };
    shutdown(socket, SHUT_RDWR);
    account_charge(account, cost);
    uv_timer_init(loop, &linger->timer);
    linger->timer.data = linger;
    uv_timer_start(&linger->timer, on_linger_check, linger->pause_ms, 0);
}
