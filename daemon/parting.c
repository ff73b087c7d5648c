#include "daemon/parting.h"

#include <linux/sockios.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <sys/param.h>

#define FIRST_LOOK_MS 10
#define SLOWEST_LOOK_MS 2000

struct parting {
    uv_timer_t timer; /* A socket that is shut down polls as ready, whatever its peer does. */
    struct account *account;
    struct holdings cost;
    int socket;
    uint64_t pause_ms;
};

bool parting_has_unread_replies(int socket)
{
    int unread = 0;
    return ioctl(socket, SIOCOUTQ, &unread) == 0 && unread > 0;
}

static void on_closed(uv_handle_t *timer)
{
    free(timer->data);
}

static void on_look(uv_timer_t *timer)
{
    struct parting *parting = timer->data;
    if (parting_has_unread_replies(parting->socket)) {
        parting->pause_ms = MIN(2 * parting->pause_ms, SLOWEST_LOOK_MS);
        uv_timer_start(timer, on_look, parting->pause_ms, 0);
        return;
    }
    account_hang_up(parting->account, parting->socket);
    account_refund(parting->account, parting->cost);
    uv_close((uv_handle_t *)timer, on_closed);
}

void parting_start(uv_loop_t *loop, struct account *account, int socket, struct holdings cost)
{
    struct parting *parting = parting_has_unread_replies(socket) ? malloc(sizeof *parting) : NULL;
    if (!parting) {
        account_hang_up(account, socket);
        return;
    }
    *parting = (struct parting){
        .account = account, .cost = cost, .socket = socket, .pause_ms = FIRST_LOOK_MS
    };
    shutdown(socket, SHUT_RDWR);
    account_charge(account, cost);
    uv_timer_init(loop, &parting->timer);
    parting->timer.data = parting;
    uv_timer_start(&parting->timer, on_look, parting->pause_ms, 0);
}
