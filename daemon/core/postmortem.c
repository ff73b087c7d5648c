/* Works out what went wrong with a barrier that has no verdict. Most jobs on a cluster are killed
 * by their launcher or scheduler before any rank has had the time to break the barrier. */
#include <inttypes.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include "common/util/clock.h"
#include "common/util/text.h"
#include "daemon/core/core.h"

/* How long to wait for a dead rank's exit status. Linux tells it only once the parent has reaped
 * the process. */
#define STATUS_TIMEOUT_NS (3 * NS_PER_S)

/* How long to wait for the exit status of a rank that closed the barrier because of an exception.
 * Its program may catch the exception, and still exit with 0. */
#define CATCH_TIMEOUT_NS (600 * NS_PER_S)

/* Ranks that end in the same way within this time were probably killed together. */
#define TOGETHER_NS (100 * NS_PER_MS)

/* If a rank closed the barrier at most this long before the others were killed, its close may be
 * why they were killed. */
#define CLOSE_COUNTS_FOR_NS (10 * NS_PER_S)

/* A pidfd gives its process's exit status from Linux 6.15 on. Older headers lack these
 * definitions. */
#ifndef SO_PEERPIDFD
#define SO_PEERPIDFD 77
#endif
struct process_info {
    uint64_t mask;
    uint32_t unused[13];
    int32_t wait_status;
};
#define PROCESS_INFO_GET _IOWR(0xff, 11, struct process_info)
#define PROCESS_INFO_HAS_STATUS 8U

enum end {
    END_NONE,   /* The rank runs, has dropped or ended well, or it is too early to tell. */
    END_CLOSED, /* The rank closed the barrier, and its exit status is unknown. */
    END_BAD
};

static void status_collect(struct barrier *barrier, seat_id seat)
{
    struct seat_info *info = &barrier->seat[seat];
    struct process_info process = { .mask = PROCESS_INFO_HAS_STATUS };
    if (info->pid_fd < 0)
        return;
    bool can_tell = ioctl(info->pid_fd, PROCESS_INFO_GET, &process) == 0;
    if (can_tell && (process.mask & PROCESS_INFO_HAS_STATUS))
        info->wait_status_plus_one = process.wait_status + 1;
    if (!can_tell || info->wait_status_plus_one)
        barrier_keep_pid_fd(barrier, seat, -1);
}

void postmortem_record_hang_up(struct barrier *barrier, seat_id seat, int socket)
{
    int pid_fd;
    barrier->seat[seat].hang_up = ++barrier->hang_ups;
    if (barrier_seat_state(barrier, seat) > SEAT_OPEN &&
        getsockopt(socket, SOL_SOCKET, SO_PEERPIDFD, &pid_fd, &(socklen_t){ sizeof pid_fd }) == 0)
        barrier_keep_pid_fd(barrier, seat, pid_fd);
}

/* Whether the rank's process is dead and its exit status may still come. Only that status tells an
 * _exit(0) from a kill. */
static bool is_undecided(const struct barrier *barrier, seat_id seat)
{
    const struct seat_info *info = &barrier->seat[seat];
    return info->claim == CLAIM_ENDED && (info->ref || info->pid_fd >= 0) &&
           !barrier->core->is_stopping && barrier_seat_state(barrier, seat) == SEAT_DEAD &&
           !observe_good_end(&barrier->segment, seat) &&
           clock_monotonic_ns() - info->gone_ns < STATUS_TIMEOUT_NS;
}

/* Whether the rank closed with a reason, and its process may still exit with 0. */
static bool may_end_well(const struct barrier *barrier, seat_id seat)
{
    const struct seat_info *info = &barrier->seat[seat];
    char reason[SEGMENT_END_TEXT_SIZE];
    return info->claim == CLAIM_ENDED && (info->ref || info->pid_fd >= 0) &&
           barrier_seat_state(barrier, seat) == SEAT_LEFT &&
           observe_bad_end(&barrier->segment, seat, reason)[0] &&
           clock_monotonic_ns() - info->gone_ns < CATCH_TIMEOUT_NS;
}

bool postmortem_collect(struct barrier *barrier)
{
    bool may_change = false;
    for (seat_id seat = 0; seat < shape_local_seats(&barrier->shape); seat++) {
        status_collect(barrier, seat);
        may_change |= is_undecided(barrier, seat) || may_end_well(barrier, seat);
    }
    return may_change && !verdict_is_set(&barrier->segment);
}

static enum end seat_end(const struct barrier *barrier, seat_id seat, struct departure *out)
{
    const struct seat_info *info = &barrier->seat[seat];
    const struct segment *s = &barrier->segment;
    enum seat_state state = observe_seat(s, seat);
    *out = (struct departure){ .rank = seat_to_rank(s, seat), .seen_ns = info->gone_ns };
    if (state <= SEAT_OPEN || !info->gone_ns || out->rank >= shape_ranks(&barrier->shape) ||
        observe_latest(s, 0, seat).drops)
        return END_NONE;
    int status = info->wait_status_plus_one - 1;
    if (state == SEAT_LEFT && status == 0)
        return END_NONE;
    if (observe_bad_end(s, seat, out->how)[0])
        return END_BAD;
    if (status > 0 && WIFSIGNALED(status))
        snprintf(out->how, sizeof out->how, "signal %d (%s)", WTERMSIG(status),
                 strsignal(WTERMSIG(status)));
    else if (status > 0)
        snprintf(out->how, sizeof out->how, "exit status %d", WEXITSTATUS(status));
    if (state == SEAT_LEFT)
        return status > 0 ? END_BAD : END_CLOSED;
    return !status || observe_good_end(s, seat) ||
                   (is_undecided(barrier, seat) && !verdict_is_set(s))
               ? END_NONE
               : END_BAD;
}

bool postmortem_seat_ended_badly(const struct barrier *barrier, seat_id seat, struct departure *out)
{
    return seat_end(barrier, seat, out) == END_BAD;
}

static bool went_before(const struct seat_info *a, const struct seat_info *b)
{
    return a->gone_ns != b->gone_ns ? a->gone_ns < b->gone_ns : a->hang_up - 1 < b->hang_up - 1;
}

/* Whether this rank's end can have caused the verdict. True if there is no verdict. The check is
 * needed because ranks that got the verdict end too, and may be seen to go before the rank that
 * died. */
static bool may_be_cause(const struct barrier *barrier, seat_id seat, const struct verdict *verdict)
{
    return !verdict || seat_set_has(&verdict->failure.gone, seat) ||
           (observe_seat(&barrier->segment, seat) == SEAT_DEAD &&
            !barrier->segment.seat[seat].exit_status_plus_one &&
            barrier->seat[seat].gone_ns <= barrier->verdict_seen_ns);
}

/* Whether the launcher may have killed this rank: by SIGTERM, by SIGKILL, or in an unknown way. */
static bool may_be_killed(const struct barrier *barrier, seat_id seat, const struct departure *end)
{
    int status = barrier->seat[seat].wait_status_plus_one - 1;
    return !end->how[0] || (status > 0 && WIFSIGNALED(status) &&
                            (WTERMSIG(status) == SIGTERM || WTERMSIG(status) == SIGKILL));
}

/* The rank that went first, among those that may have brought the job down. */
struct culprit {
    struct departure first;
    /* The first rank that ended badly. It differs from `first` if that rank only closed the
     * barrier. */
    struct departure first_bad;
    bool has_closed;
    bool stands_out; /* `first` did not just go together with the others. */
    uint32_t count;  /* How many ranks ended badly. */
};

/* Finds the culprit among this host's ranks and the first lost remote rank. `verdict` may be NULL.
 * False if no rank ended badly. */
static bool culprit_find(const struct barrier *barrier, const struct verdict *verdict,
                         struct culprit *out)
{
    uint32_t seats = shape_local_seats(&barrier->shape);
    const struct seat_info *first = NULL;
    struct departure other;
    bool were_killed = false;
    *out = (struct culprit){ 0 };
    for (seat_id seat = 0; seat < seats; seat++) {
        if (seat_end(barrier, seat, &other) == END_BAD && may_be_cause(barrier, seat, verdict) &&
            (!out->count++ || other.seen_ns < out->first_bad.seen_ns)) {
            out->first_bad = other;
            were_killed = may_be_killed(barrier, seat, &other);
        }
    }
    for (seat_id seat = 0; seat < seats && out->count; seat++) {
        enum end end = seat_end(barrier, seat, &other);
        if (end == END_NONE || !may_be_cause(barrier, seat, verdict) ||
            (end == END_CLOSED &&
             (!were_killed || other.seen_ns + CLOSE_COUNTS_FOR_NS < out->first_bad.seen_ns)) ||
            (first && !went_before(&barrier->seat[seat], first)))
            continue;
        first = &barrier->seat[seat];
        out->first = other;
        out->has_closed = observe_seat(&barrier->segment, seat) == SEAT_LEFT;
    }
    out->stands_out = out->count == 1 || out->has_closed;
    for (seat_id seat = 0; seat < seats && first; seat++)
        if (seat_end(barrier, seat, &other) == END_BAD)
            out->stands_out |= other.seen_ns > first->gone_ns + TOGETHER_NS ||
                               strcmp(other.how, out->first.how) != 0;

    const struct departure *remote =
        barrier->proxy ? barrier->core->hooks->first_loss(barrier) : NULL;
    if (remote && (!first || remote->seen_ns + (remote->how[0] ? 0 : TOGETHER_NS) < first->gone_ns))
        *out = (struct culprit){ .first = *remote, .stands_out = true, .count = out->count + 1 };
    return out->count != 0;
}

bool postmortem_first_to_go(const struct barrier *barrier, struct departure *out)
{
    struct verdict verdict;
    struct culprit culprit;
    if (!verdict_read(&barrier->segment, &verdict) ||
        (verdict.code != MUSTER_E_DIED && verdict.code != MUSTER_E_LEFT) ||
        !culprit_find(barrier, &verdict, &culprit) || culprit.count < 2)
        return false;
    *out = culprit.first;
    return culprit.stands_out;
}

static void culprit_append(const struct barrier *barrier, const struct culprit *culprit, char *text,
                           size_t size)
{
    const struct segment *s = &barrier->segment;
    const struct departure *first = &culprit->first;
    struct segment_remote_rank remote = { 0 };
    char pid[32] = "";
    if (s->cluster)
        remote_rank_read(s, first->rank, &remote);
    seat_id seat = rank_to_seat(s, first->rank);
    uint32_t number = seat != NO_SEAT ? (uint32_t)barrier_seat_pid(barrier, seat) : remote.pid;
    if (number)
        snprintf(pid, sizeof pid, " (pid %u)", number);
    text_append(text, size, "rank %u%s%s%s went first%s%s%s", first->rank, pid,
                remote.host[0] ? " on host " : "", remote.host,
                first->how[0]         ? ", with "
                : culprit->has_closed ? ", and closed it"
                                      : ", killed or crashed",
                first->how,
                culprit->stands_out ? ""
                                    : ", but the others went at the same time and in the same way");
    const struct departure *bad = &culprit->first_bad;
    if (culprit->has_closed && !first->how[0])
        text_append(text, size, "; then rank %u %s%s", bad->rank,
                    bad->how[0] ? "went with " : "was killed or crashed", bad->how);
}

/* The channel at which ranks have waited longest, with its snapshot. False if nobody waits. */
static bool wait_find(const struct barrier *barrier, uint32_t *channel, struct snapshot *out)
{
    uint64_t oldest = UINT64_MAX;
    for (uint32_t index = 0; index < barrier->shape.channels; index++) {
        if (!snapshot_take_with_joining(&barrier->segment, index, out))
            continue;
        for (seat_id seat = 0; seat < shape_local_seats(&barrier->shape); seat++) {
            const struct event *arrival = &out->arrival[seat];
            /* A GPU rank that waits for the others to open has stamp 0, and so counts as the
             * oldest. */
            if (seat_set_has(&out->members, seat) && !seat_set_has(&out->missing, seat) &&
                !arrival->drops && arrival->stamp < oldest) {
                oldest = arrival->stamp;
                *channel = index;
            }
        }
    }
    snapshot_take_with_joining(&barrier->segment, *channel, out);
    return oldest != UINT64_MAX;
}

/* Sets the postmortem's generation and missing ranks. If nobody waits, then on one host the ranks
 * that never joined count as missing. */
static void missing_find(const struct barrier *barrier, const struct snapshot *now, bool is_waiting,
                         struct postmortem *out)
{
    const struct segment *s = &barrier->segment;
    if (is_waiting) {
        out->generation = now->generation;
        out->missing = snapshot_missing(s, now->generation, &now->missing);
        return;
    }
    out->generation =
        now->generation + (now->is_complete || now->generation < s->shape.first_generation);
    for (seat_id seat = 0; seat < s->shape.seats && !s->cluster; seat++)
        rank_set_put(&out->missing, seat_to_rank(s, seat), barrier->seat[seat].claim == CLAIM_NONE);
}

bool postmortem_make(const struct barrier *barrier, uint64_t stuck_after_ns, struct postmortem *out)
{
    struct culprit culprit;
    struct snapshot now;
    if (barrier_is_recovering(barrier) || verdict_is_set(&barrier->segment))
        return false;
    bool has_loss = culprit_find(barrier, NULL, &culprit);
    bool has_ended = barrier->ended_ns != 0;
    if (!has_loss && !has_ended && stuck_after_ns == UINT64_MAX)
        return false;
    *out = (struct postmortem){ .code = has_loss    ? MUSTER_E_DIED
                                        : has_ended ? MUSTER_E_LEFT
                                                    : MUSTER_E_TIMEOUT };
    bool is_waiting = wait_find(barrier, &out->channel, &now);
    missing_find(barrier, &now, is_waiting, out);
    is_waiting &= !rank_set_is_empty(&out->missing);
    const struct channel *wait = &barrier->channel[out->channel];
    bool is_stuck = wait->generation == out->generation &&
                    clock_monotonic_ns() - wait->since_ns >= stuck_after_ns;
    if (is_waiting ? !has_ended && !is_stuck : !has_loss)
        return false;

    char raw[VERDICT_TEXT_SIZE], where[32] = "", ranks[RANK_SET_PHRASE_SIZE];
    if (barrier->shape.channels > 1)
        snprintf(where, sizeof where, " of channel %u", out->channel);
    if (is_waiting)
        snprintf(raw, sizeof raw, "%s/%s %s at generation %" PRIu64 "%s%s: %s missing%s",
                 barrier->id->job, barrier->id->name, has_ended ? "ended in a wait" : "was stuck",
                 out->generation, where, has_ended ? "" : " when musterd last saw it",
                 rank_set_phrase(&out->missing, ranks), has_loss && culprit.stands_out ? "; " : "");
    else
        snprintf(raw, sizeof raw, "%s/%s %s before generation %" PRIu64 ": ", barrier->id->job,
                 barrier->id->name, has_ended ? "ended badly" : "lost a rank", out->generation);
    if (has_loss && (culprit.stands_out || !is_waiting))
        culprit_append(barrier, &culprit, raw, sizeof raw);
    if (!is_waiting && culprit.stands_out)
        rank_set_put(&out->missing, culprit.first.rank, true);
    out->has_first = has_loss && culprit.stands_out;
    out->first = culprit.first;
    text_escape(raw, out->text, sizeof out->text);
    return true;
}
