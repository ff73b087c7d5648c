/* What a user has on this host, for a command on another, such as a login node. A Canvass with a
 * Status or an Abort asks every daemon, and each answers with a HostStatus. */
#include <stdlib.h>
#include <string.h>

#include "daemon/cluster/internal.h"
#include "daemon/core/jobs.h"

/* Every host of a barrier could describe all its ranks. A few are enough, in case some are lost. */
#define DESCRIBING_HOSTS 4

struct survey {
    struct core *core;
    uid_t uid;
    const Muster__Status *status;
    /* Where anyone can write to the store, it must not reach jobs that never use it. */
    bool shows_one_host;
    FILE *out; /* Packed messages that follow each other read as one. */
};

static void survey_write(struct survey *survey, const Muster__HostStatus *answer)
{
    size_t size = muster__host_status__get_packed_size(answer);
    uint8_t *bytes =
        (size_t)ftell(survey->out) + size < LIMIT_REPLY_BYTES ? malloc(size + 1) : NULL;
    if (bytes)
        fwrite(bytes, 1, muster__host_status__pack(answer, bytes), survey->out);
    free(bytes);
}

/* Whether this is one of the first hosts, by their ranks. Of an open barrier, only hosts with a
 * live rank count. */
static bool is_describing_host(const Muster__Barrier *barrier, const char *own)
{
    const char *earlier[DESCRIBING_HOSTS];
    size_t count = 0;
    for (size_t rank = 0; rank < barrier->n_seats && count < DESCRIBING_HOSTS; rank++) {
        const Muster__Seat *seat = barrier->seats[rank];
        if (strcmp(seat->host, own) == 0)
            return true;
        bool counts =
            seat->host[0] && (barrier->ended_ns || seat->state < MUSTER__SEAT__STATE__LEFT);
        for (size_t i = 0; i < count; i++)
            counts &= strcmp(earlier[i], seat->host) != 0;
        if (counts)
            earlier[count++] = seat->host;
    }
    return count < DESCRIBING_HOSTS;
}

static void barrier_write(struct survey *survey, Muster__Barrier *barrier)
{
    if (!barrier || !(barrier->spans_hosts ? is_describing_host(barrier, survey->core->host_name)
                                           : survey->shows_one_host))
        return;
    Muster__HostStatus answer = MUSTER__HOST_STATUS__INIT;
    answer.barriers = &barrier;
    answer.n_barriers = 1;
    survey_write(survey, &answer);
}

static void job_write(struct survey *survey, Muster__WatchedJob *job)
{
    Muster__HostStatus answer = MUSTER__HOST_STATUS__INIT;
    answer.watched_jobs = &job;
    answer.n_watched_jobs = 1;
    if (job && (job->n_ranks < job->size || survey->shows_one_host))
        survey_write(survey, &answer);
}

static bool survey_includes(const struct survey *survey, uid_t uid, const char *job,
                            const char *slurm_job)
{
    return uid == survey->uid && job_is_wanted(survey->status->job, job, slurm_job);
}

static void open_barriers_write(struct survey *survey)
{
    struct cursor cursor;
    cursor_open(&cursor, survey->core);
    for (struct barrier *barrier; (barrier = cursor_next(&cursor));) {
        if (barrier->watched ||
            !survey_includes(survey, barrier->id->uid, barrier->id->job, barrier->slurm_job) ||
            !registry_sample(barrier, NULL) || barrier_is_recovering(barrier))
            continue;
        Muster__Barrier *report = report_new(barrier, survey->status->history, NULL);
        if (!report)
            continue;
        report->is_being_fetched = barrier->proxy &&
                                   is_describing_host(report, survey->core->host_name) &&
                                   status_refresh(barrier);
        barrier_write(survey, report);
        report_free(report);
    }
}

static void open_jobs_write(struct survey *survey)
{
    jobs_sample(survey->core);
    for (struct job *job = TAILQ_FIRST(&survey->core->jobs); job; job = TAILQ_NEXT(job, link)) {
        if (!survey_includes(survey, job->uid, job->name, job->slurm_job))
            continue;
        if (survey->status->with_stacks)
            job_want_stacks(job);
        Muster__WatchedJob *report = job_report_new(job, survey->status->history);
        job_write(survey, report);
        if (report)
            job_report_free(report);
    }
}

static void ended_write(struct survey *survey)
{
    for (const struct ended_barrier *entry = ended_after(&survey->core->ended, 0); entry;
         entry = TAILQ_NEXT(entry, link)) {
        if (!survey_includes(survey, entry->uid, entry->job, entry->slurm_job))
            continue;
        if (!entry->is_job) {
            Muster__Barrier *barrier = ended_unpack(entry, survey->status->history);
            barrier_write(survey, barrier);
            muster__barrier__free_unpacked(barrier, NULL);
        } else if (survey->status->with_watched) {
            Muster__WatchedJob *job = job_report_of_ended(entry, survey->status->history);
            job_write(survey, job);
            muster__watched_job__free_unpacked(job, NULL);
        }
    }
}

/* Unrelated jobs on different hosts may have one name, such as "default". So a barrier of this host
 * alone must be named by its Slurm job, or by the name that Slurm gave it. */
static bool may_abort(const struct barrier *barrier, const Muster__Abort *abort)
{
    return barrier->shape.job_ranks ||
           (store_is_authenticated(&barrier->core->cluster->store) && barrier->slurm_job[0] &&
            (barrier->is_one_launch || job_is_wanted(abort->job, "", barrier->slurm_job)));
}

uint8_t *survey_answer(struct cluster *cluster, const Muster__Canvass *asked, size_t *size)
{
    char *bytes = NULL;
    struct survey survey = { cluster->core, asked->uid, asked->status,
                             store_is_authenticated(&cluster->store),
                             open_memstream(&bytes, size) };
    if (!survey.out)
        return NULL;
    struct outcome unused;
    Muster__HostStatus answer = MUSTER__HOST_STATUS__INIT;
    answer.host = cluster->config.host_name;
    /* First, since a script whose wait is broken must not fail its next one too. */
    answer.has_aborted = asked->abort && survey.shows_one_host &&
                         script_ranks_abort(survey.core, survey.uid, asked->abort, true);
    answer.has_aborted |=
        asked->abort && registry_abort(survey.core, survey.uid, asked->abort, may_abort, &unused);
    survey_write(&survey, &answer);
    if (asked->status)
        open_barriers_write(&survey);
    if (asked->status && asked->status->with_watched)
        open_jobs_write(&survey);
    if (asked->status && asked->status->with_ended)
        ended_write(&survey);
    fclose(survey.out);
    return (uint8_t *)bytes;
}
