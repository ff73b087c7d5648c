#include "daemon/barrier.h"

#include <stdlib.h>
#include <unistd.h>

#include "common/shm/shm.h"
#include "common/util/clock.h"
#include "daemon/cluster/cluster.h"

/* A rank's library reconnects within 100 ms. One that stays silent for this long while its process
 * runs has closed its seat while there was no daemon to tell. */
#define EXPECT_FOR_NS (3 * NS_PER_S)
#define CHECK_EVERY_NS (50 * NS_PER_MS)

static const struct holdings one_descriptor = { .descriptors = 1 };

struct holdings barrier_cost(const struct segment_shape *shape)
{
    uint64_t bytes = segment_size(shape) + history_size(shape);
    return (struct holdings){ .barriers = 1, .bytes = bytes, .descriptors = 1 };
}

struct barrier *barrier_new(struct accounts *accounts, uid_t uid, const struct segment_shape *shape)
{
    size_t seats_end = sizeof(struct barrier) + shape->seats * sizeof(struct seat);
    size_t channels_end = seats_end + shape->channels * sizeof(struct channel);
    struct barrier *barrier =
        calloc(1, channels_end + (shape->job_ranks ? sizeof(struct rank_set) : 0));
    if (!barrier)
        return NULL;
    barrier->history = history_new(shape, shape->job_ranks ? &barrier->bearings : NULL);
    barrier->account = barrier->history ? account_open(accounts, uid, barrier_cost(shape)) : NULL;
    if (!barrier->account) {
        history_free(barrier->history);
        free(barrier);
        return NULL;
    }
    barrier->shape = *shape;
    barrier->opened_ns = clock_wall_ns();
    barrier->channel = (struct channel *)&barrier->seat[shape->seats];
    if (shape->job_ranks)
        barrier->stall_missing = (struct rank_set *)&barrier->channel[shape->channels];
    for (uint32_t rank = 0; rank < shape->seats; rank++)
        barrier->seat[rank] = (struct seat){ .inbox_fd = -1, .pid_fd = -1 };
    return barrier;
}

void barrier_free(struct barrier *barrier)
{
    cluster_dismiss(barrier);
    for (uint32_t rank = 0; rank < barrier->shape.seats; rank++) {
        barrier_keep_inbox(barrier, rank, -1);
        barrier_keep_pid_fd(barrier, rank, -1);
        if (barrier->seat[rank].ticket)
            barrier->seat[rank].ticket->barrier = NULL;
    }
    if (!barrier_is_away(barrier))
        segment_destroy(&barrier->segment);
    history_free(barrier->history);
    account_refund(barrier->account, barrier_cost(&barrier->shape));
    free(barrier);
}

enum seat_state barrier_seat_state(const struct barrier *barrier, uint32_t rank)
{
    return barrier_is_away(barrier) ? SEAT_UNUSED : observe_seat(&barrier->segment, rank);
}

pid_t barrier_seat_pid(const struct barrier *barrier, uint32_t rank)
{
    if (barrier->seat[rank].holder.pid || barrier_seat_state(barrier, rank) < SEAT_OPEN)
        return barrier->seat[rank].holder.pid;
    struct segment_profile profile;
    observe_profile(&barrier->segment, rank, &profile);
    return (pid_t)profile.pid;
}

struct census barrier_census(const struct barrier *barrier)
{
    struct census census = { 0 };
    for (uint32_t rank = 0; rank < shape_local_seats(&barrier->shape); rank++) {
        if (barrier->seat[rank].claim == CLAIM_NONE)
            census.unused++;
        else if (barrier->seat[rank].claim == CLAIM_MEMBER)
            census.members++;
        else if (barrier_seat_state(barrier, rank) == SEAT_DEAD)
            census.dead++;
        else
            census.left++;
    }
    return census;
}

void barrier_seat(struct barrier *barrier, uint32_t rank, struct process holder,
                  struct ticket *ticket)
{
    struct seat *seat = &barrier->seat[rank];
    if (seat->ticket)
        seat->ticket->barrier = NULL;
    seat->claim = CLAIM_MEMBER;
    seat->gone_ns = seat->hang_up = 0;
    seat->holder = holder;
    seat->ticket = ticket;
    *ticket = (struct ticket){ .barrier = barrier, .rank = rank };
    barrier->linger_until_ns = barrier->ended_ns = 0;
}

void barrier_expect(struct barrier *barrier, uint32_t rank)
{
    barrier->seat[rank].claim = CLAIM_MEMBER;
    barrier->seat[rank].give_up_at_ns = clock_monotonic_ns() + EXPECT_FOR_NS;
}

/* An opener that goes before it holds the seat's mutex leaves no mark of its own. */
static void seat_mark_lost(struct barrier *barrier, uint32_t rank)
{
    if (!barrier_is_away(barrier) && observe_seat(&barrier->segment, rank) == SEAT_UNUSED)
        segment_mark_gone(&barrier->segment, rank, MUSTER_WIRE_LOST);
}

bool barrier_withdraw(struct ticket *ticket)
{
    struct barrier *barrier = ticket->barrier;
    if (barrier_seat_state(barrier, ticket->rank) != SEAT_UNUSED)
        return false;
    barrier_keep_inbox(barrier, ticket->rank, -1);
    barrier->seat[ticket->rank] = (struct seat){ .inbox_fd = -1, .pid_fd = -1 };
    cluster_unseat(barrier, ticket->rank);
    ticket->barrier = NULL;
    return true;
}

void barrier_unseat(struct ticket *ticket)
{
    struct barrier *barrier = ticket->barrier;
    struct seat *seat = &barrier->seat[ticket->rank];
    seat->ticket = NULL;
    ticket->barrier = NULL;
    seat_mark_lost(barrier, ticket->rank);
    if (seat->claim == CLAIM_MEMBER)
        barrier_expect(barrier, ticket->rank);
}

/* A rank whose program has closed its descriptors has no connection, and still holds its seat. */
static bool holder_is_expected(struct seat *seat, bool holds_seat, uint64_t now_ns)
{
    if (now_ns < seat->check_again_ns)
        return true;
    seat->check_again_ns = now_ns + CHECK_EVERY_NS;
    enum process_state state = process_state(seat->holder);
    if (state == PROCESS_STOPPED || (holds_seat && seat->holder.pid))
        seat->give_up_at_ns = now_ns + EXPECT_FOR_NS;
    return state != PROCESS_GONE && now_ns < seat->give_up_at_ns;
}

bool barrier_review_seat(struct barrier *barrier, uint32_t rank, uint64_t now_ns)
{
    struct seat *seat = &barrier->seat[rank];
    enum seat_claim before = seat->claim;
    enum seat_state state = barrier_seat_state(barrier, rank);
    if (seat->claim == CLAIM_NONE && state != SEAT_UNUSED) /* An earlier daemon gave it out. */
        barrier_expect(barrier, rank);
    if (seat->claim == CLAIM_MEMBER &&
        (state == SEAT_LEFT || state == SEAT_DEAD ||
         (!seat->ticket && !holder_is_expected(seat, state == SEAT_OPEN, now_ns))))
        seat->claim = CLAIM_OVER;
    if (seat->claim == CLAIM_OVER && !seat->gone_ns)
        seat->gone_ns = now_ns;
    if (seat->claim == CLAIM_OVER && state == SEAT_UNUSED)
        seat_mark_lost(barrier, rank);
    return seat->claim != before;
}

void barrier_keep_inbox(struct barrier *barrier, uint32_t rank, int fd)
{
    struct seat *seat = &barrier->seat[rank];
    if (fd >= 0)
        account_charge(barrier->account, one_descriptor);
    if (seat->inbox_fd >= 0) {
        account_discard(barrier->account, seat->inbox_fd);
        account_refund(barrier->account, one_descriptor);
    }
    seat->inbox_fd = fd;
}

void barrier_keep_pid_fd(struct barrier *barrier, uint32_t rank, int fd)
{
    struct seat *seat = &barrier->seat[rank];
    if (fd >= 0)
        account_charge(barrier->account, one_descriptor);
    if (seat->pid_fd >= 0) {
        close(seat->pid_fd);
        account_refund(barrier->account, one_descriptor);
    }
    seat->pid_fd = fd;
}

static bool seat_needs_inboxes(const struct barrier *barrier, uint32_t rank)
{
    if (barrier->seat[rank].claim == CLAIM_OVER || barrier->linger_until_ns)
        return false;
    /* The rank sets it after its last fetch, which this thread served. So relaxed is enough. */
    return !__atomic_load_n(&barrier->segment.seat[rank].profile.connected, __ATOMIC_RELAXED);
}

void barrier_review_inboxes(struct barrier *barrier)
{
    uint32_t ranks = barrier->shape.seats;
    bool keeps_any = false;
    for (uint32_t rank = 0; rank < ranks; rank++)
        keeps_any |= barrier->seat[rank].inbox_fd >= 0;
    if (!keeps_any)
        return;
    for (uint32_t rank = 0; rank < ranks; rank++)
        if (seat_needs_inboxes(barrier, rank))
            return;
    for (uint32_t rank = 0; rank < ranks; rank++)
        barrier_keep_inbox(barrier, rank, -1);
}
