/* One incarnation of a barrier: who holds each seat, and the descriptors kept for the seats. */
#include <stdlib.h>
#include <unistd.h>

#include "common/util/clock.h"
#include "daemon/core/core.h"

/* A rank's library reconnects within 100 ms. If a rank's process runs for this long without
 * reconnecting, the rank must have closed the barrier while no daemon ran. */
#define EXPECT_FOR_NS (3 * NS_PER_S)
#define CHECK_EVERY_NS (50 * NS_PER_MS)

static const struct usage one_descriptor = { .descriptors = 1 };

struct usage barrier_cost(const struct segment_shape *shape)
{
    uint64_t bytes = segment_size(shape) + history_size(shape);
    return (struct usage){ .barriers = 1, .bytes = bytes, .descriptors = 1 };
}

struct barrier *barrier_new(struct core *core, uid_t uid, const struct segment_shape *shape)
{
    size_t seats_end = sizeof(struct barrier) + shape->seats * sizeof(struct seat_info);
    size_t channels_end = seats_end + shape->channels * sizeof(struct channel);
    struct barrier *barrier =
        calloc(1, channels_end + (shape->job_ranks ? sizeof(struct rank_set) : 0));
    if (!barrier)
        return NULL;
    barrier->history = history_new(shape, shape->job_ranks ? &barrier->clock : NULL);
    barrier->account =
        barrier->history ? account_open(&core->accounts, uid, barrier_cost(shape)) : NULL;
    if (!barrier->account) {
        history_free(barrier->history);
        free(barrier);
        return NULL;
    }
    barrier->core = core;
    barrier->shape = *shape;
    barrier->opened_ns = clock_wall_ns();
    barrier->channel = (struct channel *)&barrier->seat[shape->seats];
    if (shape->job_ranks)
        barrier->stall_missing = (struct rank_set *)&barrier->channel[shape->channels];
    for (seat_id seat = 0; seat < shape->seats; seat++)
        barrier->seat[seat] = (struct seat_info){ .inbox_fd = -1, .pid_fd = -1 };
    return barrier;
}

void barrier_free(struct barrier *barrier)
{
    if (barrier->proxy)
        barrier->core->hooks->detach(barrier);
    for (seat_id seat = 0; seat < barrier->shape.seats; seat++) {
        barrier_keep_inbox(barrier, seat, -1);
        barrier_keep_pid_fd(barrier, seat, -1);
        if (barrier->seat[seat].ref)
            barrier->seat[seat].ref->barrier = NULL;
    }
    if (!barrier_is_recovering(barrier))
        segment_destroy(&barrier->segment);
    history_free(barrier->history);
    account_refund(barrier->account, barrier_cost(&barrier->shape));
    free(barrier);
}

enum seat_state barrier_seat_state(const struct barrier *barrier, seat_id seat)
{
    return barrier_is_recovering(barrier) ? SEAT_UNUSED : observe_seat(&barrier->segment, seat);
}

pid_t barrier_seat_pid(const struct barrier *barrier, seat_id seat)
{
    if (barrier->seat[seat].holder.pid || barrier_seat_state(barrier, seat) < SEAT_OPEN)
        return barrier->seat[seat].holder.pid;
    struct segment_profile profile;
    observe_profile(&barrier->segment, seat, &profile);
    return (pid_t)profile.pid;
}

struct seat_counts barrier_count_seats(const struct barrier *barrier)
{
    struct seat_counts counts = { 0 };
    for (seat_id seat = 0; seat < shape_local_seats(&barrier->shape); seat++) {
        if (barrier->seat[seat].claim == CLAIM_NONE)
            counts.unused++;
        else if (barrier->seat[seat].claim == CLAIM_MEMBER)
            counts.members++;
        else if (barrier_seat_state(barrier, seat) == SEAT_DEAD)
            counts.dead++;
        else
            counts.left++;
    }
    return counts;
}

void barrier_seat(struct barrier *barrier, seat_id seat, struct process holder,
                  struct seat_ref *ref)
{
    struct seat_info *info = &barrier->seat[seat];
    if (info->ref)
        info->ref->barrier = NULL;
    info->claim = CLAIM_MEMBER;
    info->gone_ns = info->hang_up = 0;
    info->holder = holder;
    info->ref = ref;
    *ref = (struct seat_ref){ .barrier = barrier, .seat = seat };
    barrier->linger_until_ns = barrier->ended_ns = 0;
}

void barrier_expect(struct barrier *barrier, seat_id seat)
{
    barrier->seat[seat].claim = CLAIM_MEMBER;
    barrier->seat[seat].give_up_at_ns = clock_monotonic_ns() + EXPECT_FOR_NS;
}

/* A rank that dies before it holds the seat's mutex leaves no trace in the segment, so the daemon
 * marks the seat as lost. */
static void seat_mark_lost(struct barrier *barrier, seat_id seat)
{
    if (!barrier_is_recovering(barrier) && observe_seat(&barrier->segment, seat) == SEAT_UNUSED)
        segment_mark_gone(&barrier->segment, seat, MUSTER_WIRE_LOST);
}

bool barrier_withdraw(struct seat_ref *ref)
{
    struct barrier *barrier = ref->barrier;
    if (barrier_seat_state(barrier, ref->seat) != SEAT_UNUSED)
        return false;
    barrier_keep_inbox(barrier, ref->seat, -1);
    barrier->seat[ref->seat] = (struct seat_info){ .inbox_fd = -1, .pid_fd = -1 };
    if (barrier->proxy)
        barrier->core->hooks->seat_withdrawn(barrier, ref->seat);
    ref->barrier = NULL;
    return true;
}

void barrier_unseat(struct seat_ref *ref)
{
    struct barrier *barrier = ref->barrier;
    struct seat_info *info = &barrier->seat[ref->seat];
    info->ref = NULL;
    ref->barrier = NULL;
    seat_mark_lost(barrier, ref->seat);
    if (info->claim == CLAIM_MEMBER)
        barrier_expect(barrier, ref->seat);
}

/* Whether a holder that has no connection still counts as a member. Its deadline is put off while
 * its process is stopped, and while the segment shows that it holds the seat: its program may just
 * have closed all descriptors. */
static bool holder_is_expected(struct seat_info *info, bool holds_seat, uint64_t now_ns)
{
    if (now_ns < info->check_again_ns)
        return true;
    info->check_again_ns = now_ns + CHECK_EVERY_NS;
    enum process_state state = process_state(info->holder);
    if (state == PROCESS_STOPPED || (holds_seat && info->holder.pid))
        info->give_up_at_ns = now_ns + EXPECT_FOR_NS;
    return state != PROCESS_GONE && now_ns < info->give_up_at_ns;
}

bool barrier_review_seat(struct barrier *barrier, seat_id seat, uint64_t now_ns)
{
    struct seat_info *info = &barrier->seat[seat];
    enum seat_claim before = info->claim;
    enum seat_state state = barrier_seat_state(barrier, seat);
    /* An earlier daemon gave the seat out. */
    if (info->claim == CLAIM_NONE && state != SEAT_UNUSED)
        barrier_expect(barrier, seat);
    if (info->claim == CLAIM_MEMBER &&
        (state == SEAT_LEFT || state == SEAT_DEAD ||
         (!info->ref && !holder_is_expected(info, state == SEAT_OPEN, now_ns))))
        info->claim = CLAIM_ENDED;
    if (info->claim == CLAIM_ENDED && !info->gone_ns)
        info->gone_ns = now_ns;
    if (info->claim == CLAIM_ENDED && state == SEAT_UNUSED)
        seat_mark_lost(barrier, seat);
    return info->claim != before;
}

void barrier_keep_inbox(struct barrier *barrier, seat_id seat, int fd)
{
    struct seat_info *info = &barrier->seat[seat];
    if (fd >= 0)
        account_charge(barrier->account, one_descriptor);
    if (info->inbox_fd >= 0) {
        account_discard(barrier->account, info->inbox_fd);
        account_refund(barrier->account, one_descriptor);
    }
    info->inbox_fd = fd;
}

void barrier_keep_pid_fd(struct barrier *barrier, seat_id seat, int fd)
{
    struct seat_info *info = &barrier->seat[seat];
    if (fd >= 0)
        account_charge(barrier->account, one_descriptor);
    if (info->pid_fd >= 0) {
        close(info->pid_fd);
        account_refund(barrier->account, one_descriptor);
    }
    info->pid_fd = fd;
}

static bool seat_needs_inboxes(const struct barrier *barrier, seat_id seat)
{
    if (barrier->seat[seat].claim == CLAIM_ENDED || barrier->linger_until_ns)
        return false;
    /* The rank sets `connected` after its last Fetch, which this thread served. So relaxed is
     * enough. */
    return !__atomic_load_n(&barrier->segment.seat[seat].profile.connected, __ATOMIC_RELAXED);
}

void barrier_review_inboxes(struct barrier *barrier)
{
    uint32_t seats = barrier->shape.seats;
    bool keeps_any = false;
    for (seat_id seat = 0; seat < seats; seat++)
        keeps_any |= barrier->seat[seat].inbox_fd >= 0;
    if (!keeps_any)
        return;
    for (seat_id seat = 0; seat < seats; seat++)
        if (seat_needs_inboxes(barrier, seat))
            return;
    for (seat_id seat = 0; seat < seats; seat++)
        barrier_keep_inbox(barrier, seat, -1);
}
