#include "daemon/evidence.h"

#include <string.h>
#include <sys/param.h>

#include "common/ipc/incident.h"
#include "common/util/clock.h"
#include "common/util/hash.h"
#include "common/util/text.h"
#include "daemon/log.h"
#include "daemon/progress.h"
#include "daemon/report.h"

#define RELATED_MOST 8
#define STUCK_LEAST_MS 10000
#define STUCK_AT_STOP_MS 500

void incidents_init(struct incidents *incidents, uv_loop_t *loop, const struct config *config)
{
    ended_init(&incidents->ended);
    incident_writer_init(&incidents->writer, loop, config);
}

static void final_sample(struct barrier *barrier)
{
    progress_sample(barrier, barrier->account->accounts->config->warn_after_ms);
}

/* Whether the missing ranks may have been waiting there. */
static bool is_related(const struct barrier *barrier, const struct barrier *other)
{
    return other != barrier && other->account == barrier->account && barrier->stall.generation &&
           other->stall.generation && other->stall.until_ns >= barrier->stall.since_ns;
}

/* Returns how many it found. Those of the same job come first. */
static size_t related_describe(const struct barrier *barrier, const struct barrier *first,
                               struct report *reports[RELATED_MOST])
{
    size_t count = 0;
    for (int is_same_job = 1; is_same_job >= 0; is_same_job--)
        for (const struct barrier *other = first; other && count < RELATED_MOST;
             other = TAILQ_NEXT(other, in_registry))
            if (is_related(barrier, other) &&
                (strcmp(other->id->job, barrier->id->job) == 0) == is_same_job &&
                (reports[count] = report_new(other, 0)))
                count++;
    return count;
}

/* NULL: out of memory. */
static uint8_t *incident_describe(const struct barrier *barrier,
                                  const struct postmortem *postmortem, const struct barrier *first,
                                  size_t *size)
{
    struct report *report = report_new_with(barrier, SIZE_MAX, postmortem);
    if (!report)
        return NULL;
    incident_take_ending(report_message(report));
    struct report *reports[RELATED_MOST];
    Muster__Barrier *related[RELATED_MOST];
    Muster__Incident incident = MUSTER__INCIDENT__INIT;
    incident.barrier = report_message(report);
    incident.related = related;
    incident.n_related = related_describe(barrier, first, reports);
    for (size_t i = 0; i < incident.n_related; i++)
        related[i] = report_message(reports[i]);

    uint8_t *bytes = incident_pack(&incident, size);
    for (size_t i = 0; i < incident.n_related; i++)
        report_free(reports[i]);
    report_free(report);
    return bytes;
}

void incident_record_verdict(struct incidents *incidents, struct barrier *barrier, bool is_settled,
                             const struct barrier *first)
{
    bool is_known = barrier->broken_ns != 0;
    if (barrier->incident_is_final || (is_known && !is_settled))
        return;
    barrier->incident_is_final = is_settled;
    if (!is_known)
        barrier->broken_ns = clock_wall_ns();
    if (!incident_writer_has_room(&incidents->writer, barrier->id->uid))
        return;
    final_sample(barrier);
    struct incident_file file = { .uid = barrier->id->uid,
                                  .incarnation = barrier->incarnation,
                                  .replaces = is_known };
    file.bytes = incident_describe(barrier, NULL, first, &file.size);
    incident_writer_add(&incidents->writer, file);
}

void incident_record_postmortem(struct incidents *incidents, struct barrier *barrier,
                                bool daemon_stops, const struct barrier *first)
{
    uint64_t late_ms = MAX(barrier->account->accounts->config->warn_after_ms, STUCK_LEAST_MS);
    bool may_have_failed = barrier->ended_ns || daemon_stops;
    for (uint32_t index = 0; index < barrier->shape.channels; index++)
        may_have_failed |= barrier->channel[index].is_late;
    if (daemon_stops)
        final_sample(barrier);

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
                                  .is_ending = true,
                                  .replaces = true };
    if (has_failed && !incident_writer_has_room(&incidents->writer, barrier->id->uid))
        return;
    if (has_failed) {
        final_sample(barrier);
        file.bytes = incident_describe(barrier, &postmortem, first, &file.size);
    }
    incident_writer_add(&incidents->writer, file);
}

void ended_record(struct incidents *incidents, struct barrier *barrier)
{
    if (barrier_is_recovering(barrier) || !barrier->ended_ns)
        return;
    final_sample(barrier);
    struct report *report = report_new(barrier, SIZE_MAX);
    if (report) {
        ended_add(&incidents->ended, report_message(report));
        report_free(report);
    }
}
