/* Decides which incarnation an Open joins, and takes seats back after a restart.
 * docs/internals/protocol.md has the rules. */
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <string.h>
#include <sys/param.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/util/clock.h"
#include "daemon/core/jobs.h"

#define WATCH_NODE UINT32_MAX /* Keeps watched ranks' segments apart from barriers of any name. */
#define INCARNATION_MAX (1ULL << 63) /* Leaves room for later incarnations' numbers. */

/* One Open, with its defaults filled in. */
struct open_request {
    struct core *core;
    const struct requester *by;
    struct outcome *outcome;
    struct barrier_name id;
    struct family family;
    struct segment_shape shape;
    seat_id seat;
    rank_id rank;
    uint64_t timeout_ms;
};

enum choice {
    CHOICE_JOIN,
    CHOICE_PASS_OVER,
    CHOICE_REFUSE
};

static bool name_is_valid(const char *text, const char *what, struct outcome *outcome)
{
    if (!text[0])
        return refuse(outcome, MUSTER_E_INVALID, "the %s is empty; give one", what);
    return strlen(text) <= LIMIT_NAME ||
           refuse(outcome, MUSTER_E_LIMIT, "the %s has %zu bytes; shorten it to at most %d", what,
                  strlen(text), LIMIT_NAME);
}

static bool span_is_valid(const struct open_request *a, const Muster__Open *open)
{
    if (!a->core->hooks && !open->incarnation)
        return refuse(a->outcome, MUSTER_E_UNSUPPORTED,
                      "this job spans hosts (%u of its %u ranks are here), but %s; give it a "
                      "store, start the job with 'muster exec', or set " ADVICE_THIS_HOST_OPTION
                          ADVICE_THIS_HOST_END,
                      shape_local_seats(&a->shape), open->job_ranks, a->core->no_cluster_reason);
    if (open->job_ranks > LIMIT_RANKS)
        return refuse(a->outcome, MUSTER_E_LIMIT,
                      "%u ranks are too many; a barrier that spans hosts has at most %d",
                      open->job_ranks, LIMIT_RANKS);
    return (a->seat < shape_local_seats(&a->shape) && open->job_rank < open->job_ranks &&
            open->node < LIMIT_RANKS) ||
           refuse(a->outcome, MUSTER_E_INVALID,
                  "rank %u of %u, or its place on this host, is out of range; ranks count from 0",
                  open->job_rank, open->job_ranks);
}

static bool open_is_valid(const struct open_request *a, const Muster__Open *open)
{
    if (open->segment_version != SEGMENT_VERSION)
        return refuse(a->outcome, MUSTER_E_UNSUPPORTED,
                      "libmuster uses shared memory of version %u, and musterd of version %d; "
                      "install both from one release",
                      open->segment_version, SEGMENT_VERSION);
    if (!name_is_valid(a->id.job, "job", a->outcome) ||
        !name_is_valid(a->id.name, "barrier's name", a->outcome))
        return false;
    if (a->seat >= a->shape.seats)
        return refuse(a->outcome, MUSTER_E_INVALID,
                      "rank %u is out of range for %u ranks; ranks count from 0", a->seat,
                      a->shape.seats);
    if (open->watch &&
        (open->watch->rank >= open->watch->ranks || open->watch->ranks > LIMIT_RANKS))
        return refuse(a->outcome, MUSTER_E_LIMIT,
                      "rank %u of %u is out of range; a watched job has at most %d ranks",
                      open->watch->rank, open->watch->ranks, LIMIT_RANKS);
    if (open->job_ranks && !span_is_valid(a, open))
        return false;
    if (a->shape.first_generation > LIMIT_FIRST_GENERATION || a->timeout_ms > LIMIT_TIMEOUT_MS ||
        MAX(open->incarnation, open->after_incarnation) > INCARNATION_MAX)
        return refuse(a->outcome, MUSTER_E_INVALID,
                      "the timeout, the first generation or the incarnation is too large; keep "
                      "them within a year, 2^52 and 2^63");
    return segment_size(&a->shape) ||
           refuse(a->outcome, MUSTER_E_LIMIT,
                  "%u ranks on %u channels are too many; a barrier has at most %d ranks, %d "
                  "channels and %u MiB",
                  a->shape.seats, a->shape.channels, LIMIT_SEATS, LIMIT_CHANNELS,
                  LIMIT_SEGMENT_BYTES >> 20);
}

static bool shapes_agree(const struct open_request *a, const struct barrier *barrier)
{
    return segment_shapes_agree(&a->shape, &barrier->shape);
}

static bool refuse_shape(const struct open_request *a, const struct barrier *barrier)
{
    const char *what = "ranks";
    uint64_t theirs = shape_ranks(&barrier->shape);
    uint64_t ours = shape_ranks(&a->shape);
    if (theirs == ours) {
        what = "ranks on this host";
        theirs = shape_local_seats(&barrier->shape);
        ours = shape_local_seats(&a->shape);
    }
    if (theirs == ours) {
        what = "channels";
        theirs = barrier->shape.channels;
        ours = a->shape.channels;
    }
    if (theirs == ours) {
        what = "as its first generation";
        theirs = barrier->shape.first_generation;
        ours = a->shape.first_generation;
    }
    return refuse(a->outcome, MUSTER_E_MISMATCH,
                  "%s/%s is open with %" PRIu64 " %s, but rank %u asks for %" PRIu64
                  "; all ranks must agree, and another run needs another job",
                  a->id.job, a->id.name, theirs, what, a->rank, ours);
}

static bool refuse_taken(const struct open_request *a, const struct barrier *barrier)
{
    if (process_is_same(barrier->seat[a->seat].holder, a->by->process))
        return refuse(
            a->outcome, MUSTER_E_TAKEN,
            "rank %u of %s/%s is held by pid %d, which is this process; close the barrier "
            "that it opened earlier, or go on using that one",
            a->rank, a->id.job, a->id.name, a->by->process.pid);
    return refuse(a->outcome, MUSTER_E_TAKEN,
                  "rank %u of %s/%s is held by pid %d; give each rank its own number, and each "
                  "run its own job",
                  a->rank, a->id.job, a->id.name, barrier_seat_pid(barrier, a->seat));
}

static bool refuse_system(const struct open_request *a, int err)
{
    if (err == -EDQUOT)
        return refuse(a->outcome, MUSTER_E_LIMIT,
                      "this user has %d barriers that span hosts here, which is the most; close "
                      "some on all hosts, since a closed one counts while others need it",
                      CLUSTER_BARRIERS_PER_USER);
    return refuse(a->outcome, MUSTER_E_LIMIT,
                  "musterd cannot set up %s/%s: %s; close some barriers, or raise its limits",
                  a->id.job, a->id.name, strerror(-err));
}

/* Whether the requester was given this seat by a daemon that died before its reply got through. */
static bool is_repeat(const struct open_request *a, const struct barrier *barrier)
{
    if (!shapes_agree(a, barrier))
        return false;
    const struct seat_info *info = &barrier->seat[a->seat];
    return info->claim == CLAIM_MEMBER && !info->ref &&
           process_is_same(info->holder, a->by->process) &&
           barrier_seat_state(barrier, a->seat) == SEAT_UNUSED;
}

static enum choice choose_recovering(const struct open_request *a, struct barrier *barrier)
{
    /* A process that asks for its own seat again has no segment to hand back, so the barrier stops
     * waiting for it. If the process had used the seat after all, the segment will show that. */
    if (is_repeat(a, barrier))
        barrier->seat[a->seat].claim = CLAIM_NONE;
    if (!barrier_count_seats(barrier).members) {
        registry_remove(barrier);
        return CHOICE_PASS_OVER;
    }
    refuse(a->outcome, MUSTER_PENDING,
           "musterd has restarted, and waits for a rank of %s/%s to reconnect; if "
           "its ranks are stopped, continue or end them",
           a->id.job, a->id.name);
    return CHOICE_REFUSE;
}

static enum choice choose(const struct open_request *a, struct barrier *barrier)
{
    if (barrier_is_recovering(barrier))
        return choose_recovering(a, barrier);
    /* A process that was running before the barrier was deserted may join, and so learns what
     * became of its peers. A process that started later belongs to a restarted job, which must get
     * a new incarnation. */
    if (barrier->was_deserted && !process_started_by(a->by->process, barrier->last_alive))
        return CHOICE_PASS_OVER;
    if (barrier->linger_until_ns)
        return shapes_agree(a, barrier) && barrier->seat[a->seat].claim == CLAIM_NONE
                   ? CHOICE_JOIN
                   : CHOICE_PASS_OVER;

    enum seat_claim claim =
        a->seat < barrier->shape.seats ? barrier->seat[a->seat].claim : CLAIM_NONE;
    if (shapes_agree(a, barrier) && (claim == CLAIM_NONE || is_repeat(a, barrier)))
        return CHOICE_JOIN;
    struct seat_counts counts = barrier_count_seats(barrier);
    if (claim == CLAIM_ENDED || counts.dead || verdict_is_set(&barrier->segment))
        return CHOICE_PASS_OVER;
    /* The rank is beyond this barrier's size, and the barrier's ranks have begun to leave. So the
     * rank may belong to the job's next, larger run. */
    if (claim == CLAIM_NONE && counts.left && !counts.unused)
        return CHOICE_PASS_OVER;
    if (shapes_agree(a, barrier))
        refuse_taken(a, barrier);
    else
        refuse_shape(a, barrier);
    return CHOICE_REFUSE;
}

static struct barrier *barrier_admit(const struct open_request *a, uint64_t incarnation)
{
    if (!registry_make_room(a->core, a->by->account, &a->shape, a->outcome))
        return NULL;
    struct barrier *barrier = registry_add(a->core, &a->id, &a->shape, incarnation);
    if (!barrier) {
        refuse_system(a, -ENOMEM);
        return NULL;
    }
    barrier->first_timeout_ms = a->timeout_ms;
    barrier->family = a->family;
    return barrier;
}

static struct barrier *barrier_start(const struct open_request *a, uint64_t after)
{
    /* Incarnation numbers follow the clock, so that they keep growing across restarts. `after`
     * comes from a client, so it must not raise last_incarnation, which all users share. */
    struct core *core = a->core;
    uint64_t wall_ns = clock_wall_ns();
    core->last_incarnation = MAX(core->last_incarnation + 1, wall_ns);
    struct barrier *barrier = barrier_admit(a, MAX(core->last_incarnation, after + 1));
    if (!barrier)
        return NULL;
    int err = segment_create(&barrier->segment, &a->shape, barrier->incarnation);
    if (!err && a->shape.job_ranks)
        err = core->hooks->attach(core->cluster, barrier, a->by->process);
    if (err) {
        registry_remove(barrier);
        refuse_system(a, err);
        return NULL;
    }
    barrier->sampled_ns = clock_monotonic_ns();
    barrier->sampled_wall_ns = wall_ns;
    core->counters.barriers_opened++;
    return barrier;
}

static struct barrier *barrier_to_join(const struct open_request *a, uint64_t after)
{
    struct barrier *next = registry_oldest(a->core, &a->id);
    while (next) {
        struct barrier *barrier = next;
        next = TAILQ_NEXT(barrier, in_name);
        if (barrier->incarnation <= after || !family_admits(barrier->family, a->family))
            continue;
        after = barrier->incarnation;
        if (!registry_review(barrier, NULL))
            continue;
        enum choice choice = choose(a, barrier);
        if (choice != CHOICE_PASS_OVER)
            return choice == CHOICE_JOIN ? barrier : NULL;
    }
    return barrier_start(a, after);
}

static bool is_same_segment(int ours, int theirs)
{
    /* The seals are checked first: only a memfd has them, and fstat() on another kind of file may
     * block. */
    struct stat a;
    struct stat b;
    return fcntl(theirs, F_GET_SEALS) >= 0 && fstat(ours, &a) == 0 && fstat(theirs, &b) == 0 &&
           a.st_dev == b.st_dev && a.st_ino == b.st_ino;
}

/* This and the next return 0, having taken over fd, or -errno. */
static int segment_resume(struct barrier *barrier, int fd)
{
    int err = segment_adopt(&barrier->segment, fd, &barrier->shape);
    if (!err && barrier->proxy)
        barrier->core->hooks->resume(barrier);
    if (!err && segment_lacks_daemon(&barrier->segment))
        segment_lose_proxy(&barrier->segment);
    return err;
}

static int segment_take_back(struct barrier *barrier, int fd)
{
    if (barrier_is_recovering(barrier))
        return segment_resume(barrier, fd);
    if (!is_same_segment(barrier->segment.fd, fd))
        return -EPROTO;
    close(fd);
    return 0;
}

static struct barrier *barrier_handed_back(const struct open_request *a, uint64_t incarnation,
                                           int *fd)
{
    struct barrier *known = registry_oldest(a->core, &a->id);
    while (known && known->incarnation != incarnation)
        known = TAILQ_NEXT(known, in_name);
    if (known && !shapes_agree(a, known)) {
        refuse_shape(a, known);
        return NULL;
    }
    const struct seat_info *info = known ? &known->seat[a->seat] : NULL;
    if (info && info->ref && info->holder.pid != a->by->process.pid) {
        refuse_taken(a, known);
        return NULL;
    }
    struct barrier *barrier = known ? known : barrier_admit(a, incarnation);
    if (!barrier)
        return NULL;
    int err = segment_take_back(barrier, *fd);
    if (!err) {
        *fd = -1;
        return barrier;
    }
    if (!known)
        registry_remove(barrier);
    if (err == -EPROTO)
        refuse(a->outcome, MUSTER_E_INVALID,
               "what the rank sent on reconnecting is not the shared memory of %s/%s; open the "
               "barrier anew",
               a->id.job, a->id.name);
    else
        refuse_system(a, err);
    return NULL;
}

bool admission_open(struct core *core, const struct requester *requester, const Muster__Open *open,
                    int *segment_fd, struct outcome *outcome)
{
    struct open_request a = {
        .core = core,
        .by = requester,
        .outcome = outcome,
        .id = { .uid = requester->account->uid,
                .job = open->job,
                .name = open->name,
                .node = open->watch ? WATCH_NODE : MIN(open->node, WATCH_NODE - 1) },
        .family = family_of(open->family, open->n_family),
        .shape = { .seats = open->ranks,
                   .channels = MAX(open->channels, 1),
                   .first_generation = MAX(open->first_generation, 1),
                   .job_ranks = open->job_ranks,
                   .is_watch = open->watch != NULL },
        .seat = open->rank,
        .rank = open->job_ranks ? open->job_rank : open->rank,
        .timeout_ms = admission_timeout_ms(core, open),
    };
    if (!open_is_valid(&a, open))
        return false;
    struct barrier *barrier = open->incarnation
                                  ? barrier_handed_back(&a, open->incarnation, segment_fd)
                              : open->watch ? barrier_start(&a, 0)
                                            : barrier_to_join(&a, open->after_incarnation);
    if (!barrier)
        return false;
    if (open->watch && !jobs_admit(barrier, open)) {
        registry_remove(barrier);
        return refuse_for_memory(outcome);
    }
    if (open->incarnation)
        barrier->was_deserted = false;
    /* The previous daemon may have written a postmortem as it stopped. So a barrier that is handed
     * back, and not sampled yet, is assumed to have one. incident_record_postmortem() then removes
     * or replaces that file. */
    barrier->has_postmortem |= open->incarnation && !barrier->sampled_ns;
    if (!barrier->was_deserted)
        barrier->last_alive = process_newest();
    family_narrow(&barrier->family, &a.family);
    if (!barrier->slurm_job[0])
        snprintf(barrier->slurm_job, sizeof barrier->slurm_job, "%s", open->slurm_job);
    barrier->is_one_launch |= open->is_one_launch;
    barrier_seat(barrier, a.seat, requester->process, requester->ref);
    state_save_barrier(barrier);
    if (barrier->proxy)
        core->hooks->seat_taken(barrier, a.seat, a.rank);
    return true;
}

uint64_t admission_timeout_ms(const struct core *core, const Muster__Open *open)
{
    return open->timeout_ms ? open->timeout_ms : core->config->default_timeout_ms;
}
