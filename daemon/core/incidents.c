/* What outlives a barrier: its last description, in memory for an hour, and an incident file if it
 * broke or ended badly. */
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#include "common/ipc/incident.h"
#include "common/util/clock.h"
#include "common/util/hash.h"
#include "common/util/text.h"
#include "daemon/core/core.h"
#include "daemon/core/log.h"

#define COUNT_PER_USER 64
#define BYTES_PER_USER (3U << 20)
#define BYTES_IN_ALL (48U << 20)

static void entry_drop(struct ended *ended, struct ended_barrier *entry)
{
    TAILQ_REMOVE(&ended->all, entry, link);
    ended->bytes -= entry->size;
    free(entry);
}

static void oldest_drop(struct ended *ended)
{
    uint64_t now_ns = clock_monotonic_ns();
    for (struct ended_barrier *oldest = TAILQ_FIRST(&ended->all), *next;
         oldest && (oldest->expires_ns < now_ns || ended->bytes > BYTES_IN_ALL); oldest = next) {
        next = TAILQ_NEXT(oldest, link);
        entry_drop(ended, oldest);
    }
}

static void user_limit_enforce(struct ended *ended, const struct ended_barrier *newest)
{
    size_t count = 1;
    size_t bytes = newest->size;
    for (struct ended_barrier *entry = TAILQ_PREV(newest, ended_list, link), *older; entry;
         entry = older) {
        older = TAILQ_PREV(entry, ended_list, link);
        if (entry->uid != newest->uid)
            continue;
        bytes += entry->size;
        if (++count > COUNT_PER_USER || bytes > BYTES_PER_USER)
            entry_drop(ended, entry);
    }
}

/* `about` gives the entry's uid, incarnation, group_id, job and is_job. */
static void ended_add(struct ended *ended, const struct ended_barrier *about,
                      const ProtobufCMessage *message)
{
    size_t size = protobuf_c_message_get_packed_size(message);
    size_t job_size = strlen(about->job) + 1;
    struct ended_barrier *entry = malloc(sizeof *entry + size + job_size);
    if (!entry)
        return;
    *entry = *about;
    entry->number = ++ended->last_number;
    entry->expires_ns = clock_monotonic_ns() + ENDED_KEEP_NS;
    entry->size = protobuf_c_message_pack(message, entry->packed);
    entry->job = memcpy(entry->packed + size, about->job, job_size);
    TAILQ_INSERT_TAIL(&ended->all, entry, link);
    ended->bytes += size;
    user_limit_enforce(ended, entry);
    oldest_drop(ended);
}

void ended_record_job(struct core *core, const Muster__WatchedJob *job)
{
    struct ended_barrier about = {
        .uid = job->uid, .incarnation = job->incarnation, .job = job->job, .is_job = true
    };
    snprintf(about.slurm_job, sizeof about.slurm_job, "%s", job->slurm_job);
    ended_add(&core->ended, &about, &job->base);
}

const struct ended_barrier *ended_after(struct ended *ended, uint64_t number)
{
    oldest_drop(ended);
    /* NOLINTBEGIN(clang-analyzer-unix.Malloc): it does not follow TAILQ_REMOVE() to the head. */
    const struct ended_barrier *entry = TAILQ_FIRST(&ended->all);
    while (entry && entry->number <= number)
        entry = TAILQ_NEXT(entry, link);
    return entry;
    /* NOLINTEND(clang-analyzer-unix.Malloc) */
}

#define RELATED_MOST 8
#define STUCK_LEAST_MS 10000
#define STUCK_AT_STOP_MS 500

/* Whether `other` stalled at the same time, so that the missing ranks may have been waiting
 * there. */
static bool is_related(const struct barrier *barrier, const struct barrier *other)
{
    return other != barrier && other->account == barrier->account && barrier->stall.generation &&
           other->stall.generation && other->stall.until_ns >= barrier->stall.since_ns;
}

/* Describes the user's related barriers, with the same job's first. Returns how many there are. The
 * caller frees each with report_free(). */
static size_t related_describe(const struct barrier *barrier,
                               Muster__Barrier *reports[RELATED_MOST])
{
    size_t count = 0;
    for (int is_same_job = 1; is_same_job >= 0; is_same_job--)
        for (const struct barrier *other = TAILQ_FIRST(&barrier->core->barriers);
             other && count < RELATED_MOST; other = TAILQ_NEXT(other, in_registry))
            if (is_related(barrier, other) &&
                (strcmp(other->id->job, barrier->id->job) == 0) == is_same_job &&
                (reports[count] = report_new(other, 0, NULL)))
                count++;
    return count;
}

/* The bytes of the barrier's incident file, which the caller frees. NULL: out of memory. */
static uint8_t *incident_describe(const struct barrier *barrier,
                                  const struct postmortem *postmortem, size_t *size)
{
    Muster__Barrier *report = report_new(barrier, SIZE_MAX, postmortem);
    if (!report)
        return NULL;
    incident_take_ending(report);
    Muster__Barrier *related[RELATED_MOST];
    Muster__Incident incident = MUSTER__INCIDENT__INIT;
    incident.barrier = report;
    incident.related = related;
    incident.n_related = related_describe(barrier, related);

    uint8_t *bytes = incident_pack(&incident, size);
    for (size_t i = 0; i < incident.n_related; i++)
        report_free(related[i]);
    report_free(report);
    return bytes;
}

void incident_record_verdict(struct barrier *barrier, bool is_settled)
{
    bool is_known = barrier->broken_ns != 0;
    if (barrier->incident_is_final || (is_known && !is_settled))
        return;
    barrier->incident_is_final = is_settled;
    if (!is_known)
        barrier->broken_ns = clock_wall_ns();
    if (!incident_writer_has_room(&barrier->core->incident_writer, barrier->id->uid))
        return;
    progress_sample(barrier);
    struct incident_file file = { .uid = barrier->id->uid,
                                  .incarnation = barrier->incarnation,
                                  .replaces = is_known };
    file.bytes = incident_describe(barrier, NULL, &file.size);
    incident_writer_add(&barrier->core->incident_writer, file);
}

void incident_record_postmortem(struct barrier *barrier)
{
    bool daemon_stops = barrier->core->is_stopping;
    uint64_t late_ms = MAX(barrier->core->config->warn_after_ms, STUCK_LEAST_MS);
    bool may_have_failed = barrier->ended_ns || daemon_stops;
    for (uint32_t index = 0; index < barrier->shape.channels; index++)
        may_have_failed |= barrier->channel[index].is_late;
    if (daemon_stops)
        progress_sample(barrier);

    struct postmortem postmortem;
    bool has_failed =
        may_have_failed &&
        postmortem_make(barrier, (daemon_stops ? STUCK_AT_STOP_MS : late_ms) * NS_PER_MS,
                        &postmortem);
    uint64_t digest = has_failed ? hash_bytes(postmortem.text, strlen(postmortem.text)) : 0;
    if (has_failed ? digest == barrier->postmortem_digest : !barrier->has_postmortem)
        return;
    if (has_failed && barrier->ended_ns) {
        struct log_event event = {
            "ended",           barrier->id->uid,      barrier->id->job,
            barrier->id->name, postmortem.generation, code_name(postmortem.code)
        };
        log_barrier(&event, "uid %u: %s", barrier->id->uid, postmortem.text);
    }
    barrier->has_postmortem = has_failed;
    barrier->postmortem_digest = digest;
    struct incident_file file = { .uid = barrier->id->uid,
                                  .incarnation = barrier->incarnation,
                                  .kind = INCIDENT_OF_ENDING,
                                  .replaces = true };
    if (has_failed && !incident_writer_has_room(&barrier->core->incident_writer, barrier->id->uid))
        return;
    if (has_failed) {
        progress_sample(barrier);
        file.bytes = incident_describe(barrier, &postmortem, &file.size);
        if (!file.bytes) /* The writer would take that as a request to remove the last file. */
            return;
    }
    incident_writer_add(&barrier->core->incident_writer, file);
}

void ended_record(struct barrier *barrier)
{
    if (barrier_is_recovering(barrier) || !barrier->ended_ns || barrier->shape.is_watch)
        return;
    progress_sample(barrier);
    Muster__Barrier *report = report_new(barrier, SIZE_MAX, NULL);
    if (report) {
        struct ended_barrier about = { .uid = report->uid,
                                       .incarnation = report->incarnation,
                                       .group_id = report->part ? report->part->party : 0,
                                       .job = report->job };
        memcpy(about.slurm_job, barrier->slurm_job, sizeof about.slurm_job);
        ended_add(&barrier->core->ended, &about, &report->base);
        report_free(report);
    }
}

Muster__Barrier *ended_unpack(const struct ended_barrier *entry, bool with_history)
{
    Muster__Barrier *barrier = muster__barrier__unpack(NULL, entry->size, entry->packed);
    if (barrier && !with_history) {
        muster__history__free_unpacked(barrier->history, NULL);
        barrier->history = NULL;
        if (barrier->part) {
            muster__history__free_unpacked(barrier->part->history, NULL);
            barrier->part->history = NULL;
        }
    }
    return barrier;
}
