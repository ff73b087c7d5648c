/* Follows watched jobs: which ranks belong together, when a job stands still, and what its monitors
 * are to do. */
#include "daemon/core/jobs.h"

#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#include "common/ipc/incident.h"
#include "common/util/text.h"
#include "daemon/core/log.h"

#define STACKS_FRESH_NS (3 * NS_PER_S)
#define INCIDENT_EVERY_NS NS_PER_S
#define GROUP_TABLE 1024

/* Ranks and jobs */

static bool job_has_rank(const struct job *job, uint32_t number)
{
    for (const struct watched_rank *rank = TAILQ_FIRST(&job->ranks); rank;
         rank = TAILQ_NEXT(rank, link))
        if (rank->watch.rank == number)
            return true;
    return false;
}

static bool rank_is_alive(const struct watched_rank *rank)
{
    return !rank->barrier->ended_ns;
}

static bool job_is_alive(const struct job *job)
{
    for (const struct watched_rank *rank = TAILQ_FIRST(&job->ranks); rank;
         rank = TAILQ_NEXT(rank, link))
        if (rank_is_alive(rank))
            return true;
    return false;
}

/* The newest run of the job that can take this rank. A rank that comes twice starts another run. */
static struct job *job_find(const struct barrier *barrier, const Muster__Watch *watch)
{
    struct job *found = NULL;
    for (struct job *job = TAILQ_FIRST(&barrier->core->jobs); job; job = TAILQ_NEXT(job, link))
        if (job->uid == barrier->id->uid && strcmp(job->name, barrier->id->job) == 0 &&
            job->size == watch->ranks && family_admits(job->family, barrier->family) &&
            !job_has_rank(job, watch->rank) && job_is_alive(job))
            found = job;
    return found;
}

static struct job *job_new(struct barrier *barrier, const Muster__Watch *watch, bool is_handed_back)
{
    struct job *job = malloc(sizeof *job);
    if (!job)
        return NULL;
    *job = (struct job){ .core = barrier->core,
                         .incarnation = barrier->incarnation,
                         .uid = barrier->id->uid,
                         .size = watch->ranks,
                         .family = barrier->family,
                         .opened_wall_ns = barrier->opened_ns,
                         .moved_ns = clock_monotonic_ns(),
                         .has_incident = is_handed_back }; /* The last daemon may have left one. */
    snprintf(job->name, sizeof job->name, "%s", barrier->id->job);
    TAILQ_INIT(&job->ranks);
    TAILQ_INSERT_TAIL(&barrier->core->jobs, job, link);
    return job;
}

static struct monitor *monitor_find(const struct core *core, uid_t uid, uint64_t id)
{
    struct monitor *monitor = LIST_FIRST(&core->monitors);
    while (monitor && (monitor->id != id || monitor->uid != uid))
        monitor = LIST_NEXT(monitor, link);
    return monitor;
}

struct monitor *rank_monitor(const struct watched_rank *rank)
{
    return monitor_find(rank->job->core, rank->job->uid, rank->watch.monitor);
}

static void monitor_set_job(struct monitor *monitor, const struct job *job)
{
    if (strcmp(monitor->job, job->name) != 0)
        monitor->ending_is_told = false;
    memcpy(monitor->job, job->name, sizeof job->name);
}

bool jobs_admit(struct barrier *barrier, const Muster__Open *open)
{
    if (barrier->watched)
        return true;
    struct watched_rank *rank = calloc(1, sizeof *rank);
    struct job *job = rank ? job_find(barrier, open->watch) : NULL;
    job = job || !rank ? job : job_new(barrier, open->watch, open->incarnation != 0);
    if (!job) {
        free(rank);
        return false;
    }
    /* After a restart, ranks come back in any order. The job's files must keep their name. */
    job->incarnation = MIN(job->incarnation, barrier->incarnation);
    snprintf(job->slurm_job, sizeof job->slurm_job, "%s", open->slurm_job);
    rank->job = job;
    rank->barrier = barrier;
    rank->watch = *open->watch;
    rank->watch.base = (ProtobufCMessage)PROTOBUF_C_MESSAGE_INIT(&muster__watch__descriptor);
    rank->moved_ns = rank->seen_ns = clock_monotonic_ns();
    TAILQ_INSERT_TAIL(&job->ranks, rank, link);
    barrier->watched = rank;
    struct monitor *monitor = rank_monitor(rank);
    if (monitor)
        monitor_set_job(monitor, job);
    return true;
}

static void stack_clear(struct kept_stack *stack)
{
    free(stack->frames);
    free(stack->error);
    *stack = (struct kept_stack){ 0 };
}

void jobs_remove(struct barrier *barrier)
{
    struct watched_rank *rank = barrier->watched;
    struct job *job = rank->job;
    TAILQ_REMOVE(&job->ranks, rank, link);
    for (size_t kind = 0; kind < STACK_KINDS; kind++)
        stack_clear(&rank->stack[kind]);
    free(rank);
    barrier->watched = NULL;
    if (TAILQ_EMPTY(&job->ranks)) {
        TAILQ_REMOVE(&job->core->jobs, job, link);
        free(job);
    }
}

static bool job_is_after(const struct job *job, uint64_t incarnation, uid_t uid)
{
    return job->incarnation != incarnation ? job->incarnation > incarnation : job->uid > uid;
}

struct job *jobs_after(const struct core *core, uint64_t incarnation, uid_t uid)
{
    struct job *found = NULL;
    for (struct job *job = TAILQ_FIRST(&core->jobs); job; job = TAILQ_NEXT(job, link))
        if (job_is_after(job, incarnation, uid) &&
            (!found || job_is_after(found, job->incarnation, job->uid)))
            found = job;
    return found;
}

/* Progress */

/* For each group, the fewest collectives that a rank here has started. Groups whose ids collide
 * share no place: the later one goes without, and then shows nobody as behind. */
struct slowest {
    uint64_t id, started;
};

static void rank_sample(struct watched_rank *rank, struct slowest slowest[GROUP_TABLE],
                        uint64_t now_ns)
{
    const struct segment_watch *watch = rank->barrier->segment.watch;
    /* Relaxed: these two are only compared with their last values. */
    uint64_t progress = __atomic_load_n(&watch->transfers_begun, __ATOMIC_RELAXED) +
                        __atomic_load_n(&watch->transfers_ended, __ATOMIC_RELAXED);
    rank->entered = 0;
    for (size_t index = 0; index < WATCH_GROUPS; index++) {
        struct group_counters group;
        if (!counters_read(&watch->group[index], &group))
            continue;
        rank->entered += group.entered;
        progress += group.id + group.started + group.finished;
        struct slowest *place = &slowest[group.id % GROUP_TABLE];
        if (!place->id || (place->id == group.id && group.started < place->started))
            *place = (struct slowest){ group.id, group.started };
    }
    if (rank_is_alive(rank))
        rank->seen_ns = now_ns;
    if (progress != rank->progress)
        rank->moved_ns = rank->seen_ns;
    rank->progress = progress;
    for (size_t kind = 0; kind < STACK_KINDS; kind++)
        if (rank->stack[kind].entered != rank->entered)
            stack_clear(&rank->stack[kind]);
}

/* Whether the rank is inside a collective. Where its end goes unseen, the rank counts as inside
 * while another rank here has not started it. */
static bool rank_waits(const struct watched_rank *rank, const struct slowest slowest[GROUP_TABLE])
{
    for (size_t index = 0; index < WATCH_GROUPS && rank_is_alive(rank); index++) {
        struct group_counters group;
        if (!counters_read(&rank->barrier->segment.watch->group[index], &group))
            continue;
        const struct slowest *place = &slowest[group.id % GROUP_TABLE];
        if (group.started > MAX(group.finished, group.unseen_end) ||
            (group.unseen_end > group.finished && place->id == group.id &&
             place->started < MIN(group.unseen_end, group.started)))
            return true;
    }
    return false;
}

static uint64_t warn_after_ns(const struct job *job)
{
    return job->core->config->warn_after_ms * NS_PER_MS;
}

static void lateness_log(struct job *job, const struct rank_set *waiting, uint64_t now_ns)
{
    char ranks[RANK_SET_PHRASE_SIZE], duration[TEXT_DURATION_SIZE];
    job->core->counters.late_waits++;
    struct log_event event = { "late", job->uid, job->name, "", 0, NULL };
    log_barrier(&event, "uid %u: watched job %s is late: %s waited in a collective for %s",
                job->uid, job->name, rank_set_phrase(waiting, ranks),
                text_duration(now_ns - job->waiting_since_ns, duration));
}

/* Returns how many of the job's ranks are here. */
static uint32_t progress_read(struct job *job, uint64_t now_ns)
{
    struct slowest slowest[GROUP_TABLE] = { 0 };
    struct rank_set waiting = { 0 };
    uint64_t progress = 0, collectives = job->collectives;
    uint32_t count = 0;
    for (struct watched_rank *rank = TAILQ_FIRST(&job->ranks); rank;
         rank = TAILQ_NEXT(rank, link), count++) {
        rank_sample(rank, slowest, now_ns);
        progress += rank->progress;
        collectives = MAX(collectives, MIN(rank->entered, job->collectives + UINT32_MAX));
    }
    job->core->counters.generations += collectives - job->collectives;
    job->collectives = collectives;
    if (progress != job->progress) {
        job->moved_ns = now_ns;
        job->is_found_late = false;
    }
    job->progress = progress;

    job->waiting_since_ns = 0;
    for (const struct watched_rank *rank = TAILQ_FIRST(&job->ranks); rank;
         rank = TAILQ_NEXT(rank, link)) {
        if (!rank_waits(rank, slowest))
            continue;
        rank_set_put(&waiting, rank->watch.rank, true);
        if (!job->waiting_since_ns || rank->moved_ns < job->waiting_since_ns)
            job->waiting_since_ns = rank->moved_ns;
    }
    bool is_late = job->waiting_since_ns && now_ns - job->waiting_since_ns >= warn_after_ns(job);
    if (is_late && !job->is_late)
        lateness_log(job, &waiting, now_ns);
    job->is_late = is_late;
    if (!is_late && progress != job->told_progress)
        job->is_told = false;
    return count;
}

/* Files */

/* Writes the job's file of that kind. With no report, it removes the file. */
static void file_write(struct job *job, enum incident_kind kind, Muster__WatchedJob *report)
{
    struct incident_writer *writer = &job->core->incident_writer;
    struct incident_file file = {
        .uid = job->uid, .incarnation = job->incarnation, .kind = kind, .replaces = true
    };
    Muster__Incident incident = MUSTER__INCIDENT__INIT;
    incident.watched_job = report;
    if (report && incident_writer_has_room(writer, job->uid))
        file.bytes = incident_pack(&incident, &file.size);
    if (file.bytes || !report)
        incident_writer_add(writer, file);
}

/* A late job may be killed together with the daemon, so its incident is written while it runs. The
 * file goes when the job moves on. */
static void incident_update(struct job *job, uint64_t now_ns)
{
    if (!job->is_late && !job->is_found_late) {
        if (job->has_incident && now_ns - job->moved_ns < warn_after_ns(job)) {
            file_write(job, INCIDENT_OF_ENDING, NULL);
            job->has_incident = false;
        }
        job->owes_incident = true;
        return;
    }
    if (!job->owes_incident || now_ns - job->incident_ns < INCIDENT_EVERY_NS)
        return;
    Muster__WatchedJob *report = job_report_new(job, SIZE_MAX);
    if (!report)
        return;
    file_write(job, INCIDENT_OF_ENDING, report);
    job_report_free(report);
    job->has_incident = true;
    job->owes_incident = false;
    job->incident_ns = now_ns;
}

/* Leaves an incident if a rank failed or the job is late, and otherwise a summary. */
static void last_file_write(struct job *job)
{
    Muster__WatchedJob *report = job_report_new(job, SIZE_MAX);
    if (!report)
        return;
    bool is_bad = job->is_late || job->is_found_late;
    for (size_t i = 0; i < report->n_ranks; i++)
        is_bad |= report->ranks[i]->ended_badly || report->ranks[i]->failed_ns;
    if (is_bad && job->ended_wall_ns) {
        struct log_event event = { "ended", job->uid, job->name, "", 0, NULL };
        log_barrier(&event, "uid %u: watched job %s ended badly", job->uid, job->name);
    }
    file_write(job, is_bad ? INCIDENT_OF_ENDING : INCIDENT_OF_SUMMARY, report);
    file_write(job, is_bad ? INCIDENT_OF_SUMMARY : INCIDENT_OF_ENDING, NULL);
    if (job->ended_wall_ns)
        ended_record_job(job->core, report);
    job_report_free(report);
}

/* Frees the job if it has ended. */
static void job_sample(struct job *job)
{
    bool is_over = true;
    uint64_t ended_wall_ns = 0, now_ns = clock_monotonic_ns();
    for (struct watched_rank *rank = TAILQ_FIRST(&job->ranks); rank;
         rank = TAILQ_NEXT(rank, link)) {
        registry_review(rank->barrier, NULL);
        job->owes_incident |= rank->gone_wall_ns != rank->barrier->ended_ns;
        rank->gone_wall_ns = rank->barrier->ended_ns;
        is_over &= !rank_is_alive(rank) && !rank->barrier->awaits_statuses;
        ended_wall_ns = MAX(ended_wall_ns, rank->gone_wall_ns);
    }
    job->ended_wall_ns = job_is_alive(job) ? 0 : ended_wall_ns;
    if (progress_read(job, now_ns) < job->size && job->core->hooks)
        job->core->hooks->keep_store(job->core->cluster);
    if (is_over || job->core->is_stopping)
        last_file_write(job);
    else if (!job->ended_wall_ns)
        incident_update(job, now_ns);
    /* Removing the last rank frees the job. */
    for (struct watched_rank *rank = TAILQ_FIRST(&job->ranks), *next; rank && is_over;
         rank = next) {
        next = TAILQ_NEXT(rank, link);
        registry_remove(rank->barrier);
    }
}

void jobs_sample(struct core *core)
{
    for (struct job *job = TAILQ_FIRST(&core->jobs), *next; job; job = next) {
        next = TAILQ_NEXT(job, link);
        job_sample(job);
    }
}

/* Stacks */

void job_want_stacks(struct job *job)
{
    uint64_t now_ns = clock_monotonic_ns();
    if (job->stacks_wanted_ns && now_ns - job->stacks_wanted_ns < STACKS_FRESH_NS &&
        job->progress == job->stacks_wanted_progress)
        return;
    for (struct watched_rank *rank = TAILQ_FIRST(&job->ranks); rank; rank = TAILQ_NEXT(rank, link))
        if (!rank_stacks_are_due(rank))
            rank->was_stopped = process_state(rank->barrier->seat[0].holder) == PROCESS_STOPPED;
    job->stacks_wanted_ns = now_ns;
    job->stacks_wanted_progress = job->progress;
}

bool rank_stacks_are_due(const struct watched_rank *rank)
{
    uint64_t given_ns = MIN(rank->stacks_given_ns[0], rank->stacks_given_ns[1]);
    return rank_is_alive(rank) && given_ns < rank->job->stacks_wanted_ns && rank_monitor(rank);
}

void jobs_take_stack(struct core *core, uid_t uid, const Muster__Stack *stack)
{
    struct barrier *barrier = TAILQ_FIRST(&core->barriers);
    while (barrier && (barrier->incarnation != stack->incarnation || barrier->id->uid != uid))
        barrier = TAILQ_NEXT(barrier, in_registry);
    if (!barrier || !barrier->watched || (unsigned)stack->kind >= STACK_KINDS)
        return;
    struct watched_rank *rank = barrier->watched;
    struct kept_stack *kept = &rank->stack[stack->kind];
    rank->stacks_given_ns[stack->kind] = clock_monotonic_ns();
    /* A rank that is being killed gives only an error, which must not replace its stack. */
    if (!stack->frames[0] && kept->frames && kept->frames[0])
        return;
    stack_clear(kept);
    *kept = (struct kept_stack){ strdup(stack->frames), strdup(stack->error), clock_wall_ns(),
                                 rank->entered };
    if (!kept->frames || !kept->error)
        stack_clear(kept);
    rank->job->owes_incident = true;
}

/* Monitors */

static void job_set_told(struct job *job)
{
    job->is_told = true;
    job->told_progress = job->progress;
}

/* Whether a monitor should look into the job now. The host with rank 0 goes first, and its Canvass
 * calls the others off, so that one diagnosis is printed. They wait up to 3 s more for that. */
static bool job_wants_check(const struct job *job)
{
    uint32_t lowest = job->size;
    for (const struct watched_rank *rank = TAILQ_FIRST(&job->ranks); rank;
         rank = TAILQ_NEXT(rank, link))
        lowest = MIN(lowest, rank->watch.rank);
    uint64_t delay_ns = lowest ? NS_PER_S + 2 * NS_PER_S * lowest / job->size : 0;
    uint64_t since_ns = job->is_late ? job->waiting_since_ns : job->moved_ns;
    return !job->is_told && !job->ended_wall_ns &&
           clock_monotonic_ns() - since_ns >= warn_after_ns(job) + delay_ns;
}

static void endings_set_told(struct core *core, uid_t uid, uint64_t job_hash)
{
    for (struct monitor *monitor = LIST_FIRST(&core->monitors); monitor;
         monitor = LIST_NEXT(monitor, link))
        monitor->ending_is_told |= monitor->uid == uid && job_hash_of(monitor->job) == job_hash;
}

void jobs_hear_canvass(struct core *core, const Muster__Canvass *asked)
{
    for (struct job *job = TAILQ_FIRST(&core->jobs); job; job = TAILQ_NEXT(job, link)) {
        if (job->uid != asked->uid || job_hash_of(job->name) != asked->job_hash)
            continue;
        if (asked->with_stacks)
            job_want_stacks(job);
        if (asked->tells_late)
            job_set_told(job);
    }
    if (asked->tells_ending)
        endings_set_told(core, asked->uid, asked->job_hash);
}

#define MONITORED_NOTICES 16

/* A reply with all that it points to. */
struct monitored {
    Muster__Monitored message; /* First, so that free() of the message frees all. */
    Muster__StackTarget target[LIMIT_SEATS], *targets[LIMIT_SEATS];
    char notice[MONITORED_NOTICES][LIMIT_REASON + 1], *notices[MONITORED_NOTICES];
};

static void notice_add(struct monitored *out, const char *text)
{
    size_t count = out->message.n_notices;
    for (size_t i = 0; i < count; i++)
        if (strcmp(out->notice[i], text) == 0)
            return;
    if (text[0] && count < MONITORED_NOTICES)
        out->notices[out->message.n_notices++] = memcpy(out->notice[count], text, strlen(text) + 1);
}

static void monitored_add_rank(struct monitored *out, struct watched_rank *rank)
{
    char notices[WATCH_NOTICES][LIMIT_REASON + 1];
    size_t count = notices_read(rank->barrier->segment.watch, notices);
    for (size_t i = 0; i < count; i++)
        notice_add(out, notices[i]);
    if (!out->message.job_to_check[0] && rank_is_alive(rank) && job_wants_check(rank->job)) {
        out->message.job_to_check = rank->job->name;
        job_set_told(rank->job);
    }
    if (!rank_stacks_are_due(rank) || out->message.n_targets == LIMIT_SEATS)
        return;
    Muster__StackTarget *target = &out->target[out->message.n_targets];
    out->targets[out->message.n_targets++] = target;
    muster__stack_target__init(target);
    target->incarnation = rank->barrier->incarnation;
    target->watch = &rank->watch;
    target->pid = (uint32_t)rank->barrier->seat[0].holder.pid;
}

Muster__Monitored *monitor_serve(struct core *core, struct monitor *monitor, uid_t uid,
                                 const Muster__Monitor *request)
{
    struct monitored *out = malloc(sizeof *out);
    if (!out)
        return NULL;
    if (!monitor->id && request->id) {
        *monitor = (struct monitor){ .uid = uid, .id = request->id };
        LIST_INSERT_HEAD(&core->monitors, monitor, link);
    }
    muster__monitored__init(&out->message);
    out->message.targets = out->targets;
    out->message.notices = out->notices;
    notice_add(out, monitor->refusal);
    monitor->is_leaving = request->is_leaving;
    const char *lack =
        core->hooks ? core->hooks->serve_monitor(core->cluster, request, &out->message) : "";
    notice_add(out, monitor->job[0] ? lack : "");
    for (struct job *job = TAILQ_FIRST(&core->jobs); job && monitor->id;
         job = TAILQ_NEXT(job, link)) {
        if (job->uid != uid)
            continue;
        job->is_found_late |= strcmp(job->name, request->late_job) == 0;
        for (struct watched_rank *rank = TAILQ_FIRST(&job->ranks); rank;
             rank = TAILQ_NEXT(rank, link)) {
            if (rank->watch.monitor != monitor->id)
                continue;
            if (!monitor->job[0]) /* The monitor has reconnected after the rank. */
                monitor_set_job(monitor, job);
            monitored_add_rank(out, rank);
        }
    }
    out->message.job = monitor->job;
    out->message.tells_ending = request->claims_ending && !monitor->ending_is_told;
    if (request->claims_ending && monitor->job[0])
        endings_set_told(core, uid, job_hash_of(monitor->job));
    return &out->message;
}

bool monitors_have_command(const struct core *core)
{
    const struct monitor *monitor = LIST_FIRST(&core->monitors);
    while (monitor && monitor->is_leaving)
        monitor = LIST_NEXT(monitor, link);
    return monitor != NULL;
}

void monitor_close(struct monitor *monitor)
{
    if (monitor->id)
        LIST_REMOVE(monitor, link);
}

void monitor_hear_refusal(struct core *core, uid_t uid, uint64_t id, const char *message)
{
    struct monitor *monitor = monitor_find(core, uid, id);
    if (monitor)
        snprintf(monitor->refusal, sizeof monitor->refusal, "a rank is not watched: %s", message);
}
