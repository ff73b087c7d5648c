#include "daemon/postmortem.h"

#include <inttypes.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include "common/shm/shm.h"
#include "common/util/clock.h"
#include "common/util/text.h"
#include "daemon/cluster/cluster.h"
#include "daemon/progress.h"

/* Linux tells a process's status only once its parent has collected it. */
#define STATUS_PATIENCE_NS (3 * NS_PER_S)

/* A program that closed for an exception may have caught it, and end well within this time. */
#define CATCH_PATIENCE_NS (600 * NS_PER_S)

/* Ranks that end alike within this time were ended by one hand. */
#define TOGETHER_NS (100 * NS_PER_MS)

/* A rank that closed this shortly before the others were killed may be why they were. */
#define CLOSE_COUNTS_FOR_NS (10 * NS_PER_S)

/* From Linux 6.15 on. Older headers lack these. */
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

enum ending {
    ENDING_NONE,   /* It is there, has dropped, ended well, or is not known yet. */
    ENDING_CLOSED, /* It closed, and its status is unknown. */
    ENDING_BAD
};

static void status_collect(struct barrier *barrier, uint32_t rank)
{
    struct seat *seat = &barrier->seat[rank];
    struct process_info info = { .mask = PROCESS_INFO_HAS_STATUS };
    if (seat->pid_fd < 0)
        return;
    bool can_tell = ioctl(seat->pid_fd, PROCESS_INFO_GET, &info) == 0;
    if (can_tell && (info.mask & PROCESS_INFO_HAS_STATUS))
        seat->wait_status_after = info.wait_status + 1;
    if (!can_tell || seat->wait_status_after)
        barrier_keep_pid_fd(barrier, rank, -1);
}

void postmortem_note_hang_up(struct barrier *barrier, uint32_t rank, int socket)
{
    int pid_fd;
    barrier->seat[rank].hang_up = ++barrier->hang_ups;
    if (barrier_seat_state(barrier, rank) > SEAT_OPEN &&
        getsockopt(socket, SOL_SOCKET, SO_PEERPIDFD, &pid_fd, &(socklen_t){ sizeof pid_fd }) == 0)
        barrier_keep_pid_fd(barrier, rank, pid_fd);
}

/* An _exit(0) leaves no more trace in the segment than a kill does. */
static bool is_undecided(const struct barrier *barrier, uint32_t rank)
{
    const struct seat *seat = &barrier->seat[rank];
    return seat->claim == CLAIM_OVER && (seat->ticket || seat->pid_fd >= 0) &&
           !barrier->is_last_look && barrier_seat_state(barrier, rank) == SEAT_DEAD &&
           !observe_good_end(&barrier->segment, rank) &&
           clock_monotonic_ns() - seat->gone_ns < STATUS_PATIENCE_NS;
}

static bool may_end_well(const struct barrier *barrier, uint32_t rank)
{
    const struct seat *seat = &barrier->seat[rank];
    char reason[SEGMENT_END_TEXT_SIZE];
    return seat->claim == CLAIM_OVER && (seat->ticket || seat->pid_fd >= 0) &&
           barrier_seat_state(barrier, rank) == SEAT_LEFT &&
           observe_bad_end(&barrier->segment, rank, reason)[0] &&
           clock_monotonic_ns() - seat->gone_ns < CATCH_PATIENCE_NS;
}

bool postmortem_collect(struct barrier *barrier)
{
    bool may_change = false;
    for (uint32_t rank = 0; rank < shape_local_seats(&barrier->shape); rank++) {
        status_collect(barrier, rank);
        may_change |= is_undecided(barrier, rank) || may_end_well(barrier, rank);
    }
    return may_change && !verdict_is_set(&barrier->segment);
}

static enum ending ending_of(const struct barrier *barrier, uint32_t rank, struct departure *out)
{
    const struct seat *seat = &barrier->seat[rank];
    const struct segment *s = &barrier->segment;
    enum seat_state state = observe_seat(s, rank);
    *out = (struct departure){ .job_rank = seat_to_rank(s, rank), .seen_ns = seat->gone_ns };
    if (state <= SEAT_OPEN || !seat->gone_ns || out->job_rank >= shape_ranks(&barrier->shape) ||
        observe_latest(s, 0, rank).drops)
        return ENDING_NONE;
    int status = seat->wait_status_after - 1;
    if (state == SEAT_LEFT && status == 0)
        return ENDING_NONE;
    if (observe_bad_end(s, rank, out->how)[0])
        return ENDING_BAD;
    if (status > 0 && WIFSIGNALED(status))
        snprintf(out->how, sizeof out->how, "signal %d (%s)", WTERMSIG(status),
                 strsignal(WTERMSIG(status)));
    else if (status > 0)
        snprintf(out->how, sizeof out->how, "exit status %d", WEXITSTATUS(status));
    if (state == SEAT_LEFT)
        return status > 0 ? ENDING_BAD : ENDING_CLOSED;
    return !status || observe_good_end(s, rank) ||
                   (is_undecided(barrier, rank) && !verdict_is_set(s))
               ? ENDING_NONE
               : ENDING_BAD;
}

static bool went_before(const struct seat *a, const struct seat *b)
{
    return a->gone_ns != b->gone_ns ? a->gone_ns < b->gone_ns : a->hang_up - 1 < b->hang_up - 1;
}

/* After a verdict, the ranks that learned of it end too, and may do so before the one that died. */
static bool may_be_cause(const struct barrier *barrier, uint32_t rank,
                         const struct verdict *verdict)
{
    return !verdict || seat_set_has(&verdict->failure.gone, rank) ||
           (observe_seat(&barrier->segment, rank) == SEAT_DEAD &&
            !barrier->segment.seat[rank].exit_status_plus_one &&
            barrier->seat[rank].gone_ns <= barrier->verdict_seen_ns);
}

/* Whether it may have been the launcher that ended this rank. */
static bool may_be_killed(const struct barrier *barrier, uint32_t rank, const struct departure *end)
{
    int status = barrier->seat[rank].wait_status_after - 1;
    return !end->how[0] || (status > 0 && WIFSIGNALED(status) &&
                            (WTERMSIG(status) == SIGTERM || WTERMSIG(status) == SIGKILL));
}

struct finding {
    struct departure first;
    struct departure first_bad; /* The same, unless that only closed. */
    bool has_closed;
    bool is_telling; /* It did not just go together with the others. */
    uint32_t count;  /* Of those that ended badly. */
};

/* False if no rank ended badly. */
static bool first_find(const struct barrier *barrier, const struct verdict *verdict,
                       struct finding *out)
{
    uint32_t ranks = shape_local_seats(&barrier->shape);
    const struct seat *first = NULL;
    struct departure other;
    bool were_killed = false;
    *out = (struct finding){ 0 };
    for (uint32_t rank = 0; rank < ranks; rank++) {
        if (ending_of(barrier, rank, &other) == ENDING_BAD &&
            may_be_cause(barrier, rank, verdict) &&
            (!out->count++ || other.seen_ns < out->first_bad.seen_ns)) {
            out->first_bad = other;
            were_killed = may_be_killed(barrier, rank, &other);
        }
    }
    for (uint32_t rank = 0; rank < ranks && out->count; rank++) {
        enum ending ending = ending_of(barrier, rank, &other);
        if (ending == ENDING_NONE || !may_be_cause(barrier, rank, verdict) ||
            (ending == ENDING_CLOSED &&
             (!were_killed || other.seen_ns + CLOSE_COUNTS_FOR_NS < out->first_bad.seen_ns)) ||
            (first && !went_before(&barrier->seat[rank], first)))
            continue;
        first = &barrier->seat[rank];
        out->first = other;
        out->has_closed = observe_seat(&barrier->segment, rank) == SEAT_LEFT;
    }
    out->is_telling = out->count == 1 || out->has_closed;
    for (uint32_t rank = 0; rank < ranks && first; rank++)
        if (ending_of(barrier, rank, &other) == ENDING_BAD)
            out->is_telling |= other.seen_ns > first->gone_ns + TOGETHER_NS ||
                               strcmp(other.how, out->first.how) != 0;

    const struct departure *far = cluster_first_loss(barrier);
    if (far && (!first || far->seen_ns + (far->how[0] ? 0 : TOGETHER_NS) < first->gone_ns))
        *out = (struct finding){ .first = *far, .is_telling = true, .count = out->count + 1 };
    return out->count != 0;
}

bool postmortem_first_to_go(const struct barrier *barrier, struct departure *out)
{
    struct verdict verdict;
    struct finding finding;
    if (!verdict_read(&barrier->segment, &verdict) ||
        (verdict.code != MUSTER_E_DIED && verdict.code != MUSTER_E_LEFT) ||
        !first_find(barrier, &verdict, &finding) || finding.count < 2)
        return false;
    *out = finding.first;
    return finding.is_telling;
}

static void first_append(const struct barrier *barrier, const struct finding *finding, char *text,
                         size_t size)
{
    const struct segment *s = &barrier->segment;
    const struct departure *first = &finding->first;
    struct segment_remote_rank far = { 0 };
    char pid[32] = "";
    if (s->cluster)
        remote_rank_read(s, first->job_rank, &far);
    uint32_t seat = s->cluster ? rank_to_seat(s, first->job_rank) : first->job_rank;
    uint32_t number = seat < LIMIT_SEATS ? (uint32_t)barrier_seat_pid(barrier, seat) : far.pid;
    if (number)
        snprintf(pid, sizeof pid, " (pid %u)", number);
    size_t used = strlen(text);
    snprintf(text + used, size - used, "rank %u%s%s%s went first%s%s%s", first->job_rank, pid,
             far.host[0] ? " on host " : "", far.host,
             first->how[0]         ? ", with "
             : finding->has_closed ? ", and closed it"
                                   : ", killed or crashed",
             first->how,
             finding->is_telling ? ""
                                 : ", but the others went at the same time and in the same way");
    const struct departure *bad = &finding->first_bad;
    used = strlen(text);
    if (finding->has_closed && !first->how[0])
        snprintf(text + used, size - used, "; then rank %u %s%s", bad->job_rank,
                 bad->how[0] ? "went with " : "was killed or crashed", bad->how);
}

/* The channel at which ranks have waited longest, with its snapshot. False if nobody waits. */
static bool wait_find(const struct barrier *barrier, uint32_t *channel, struct snapshot *out)
{
    uint64_t oldest = UINT64_MAX;
    for (uint32_t index = 0; index < barrier->shape.channels; index++) {
        if (!snapshot_take_with_joining(&barrier->segment, index, out))
            continue;
        for (uint32_t rank = 0; rank < shape_local_seats(&barrier->shape); rank++) {
            const struct event *arrival = &out->arrival[rank];
            /* A GPU rank that waits for the others to open has no stamp. */
            if (seat_set_has(&out->members, rank) && !seat_set_has(&out->missing, rank) &&
                !arrival->drops && arrival->stamp < oldest) {
                oldest = arrival->stamp;
                *channel = index;
            }
        }
    }
    snapshot_take_with_joining(&barrier->segment, *channel, out);
    return oldest != UINT64_MAX;
}

/* Who was missing. Ranks that never joined count even if nobody got to wait for them. */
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
    for (uint32_t rank = 0; rank < s->shape.seats && !s->cluster; rank++)
        rank_set_put(&out->missing, rank, barrier->seat[rank].claim == CLAIM_NONE);
}

bool postmortem_make(const struct barrier *barrier, uint64_t stuck_after_ns, struct postmortem *out)
{
    struct finding finding;
    struct snapshot now;
    if (barrier_is_away(barrier) || verdict_is_set(&barrier->segment))
        return false;
    bool has_loss = first_find(barrier, NULL, &finding);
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

    char raw[VERDICT_TEXT_SIZE], where[32] = "", ranks[RANK_SET_TEXT_SIZE];
    if (barrier->shape.channels > 1)
        snprintf(where, sizeof where, " of channel %u", out->channel);
    if (is_waiting)
        snprintf(raw, sizeof raw, "%s/%s %s at generation %" PRIu64 "%s%s: rank%s %s missing%s",
                 barrier->id->job, barrier->id->name, has_ended ? "ended in a wait" : "was stuck",
                 out->generation, where, has_ended ? "" : " when musterd last saw it",
                 rank_set_count(&out->missing) == 1 ? "" : "s", rank_set_text(&out->missing, ranks),
                 has_loss && finding.is_telling ? "; " : "");
    else
        snprintf(raw, sizeof raw, "%s/%s %s before generation %" PRIu64 ": ", barrier->id->job,
                 barrier->id->name, has_ended ? "ended badly" : "lost a rank", out->generation);
    if (has_loss && (finding.is_telling || !is_waiting))
        first_append(barrier, &finding, raw, sizeof raw);
    if (!is_waiting && finding.is_telling)
        rank_set_put(&out->missing, finding.first.job_rank, true);
    out->has_first = has_loss && finding.is_telling;
    out->first = finding.first;
    text_escape(raw, out->text, sizeof out->text);
    return true;
}
