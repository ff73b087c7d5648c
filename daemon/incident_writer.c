#include "daemon/incident_writer.h"

#include <malloc.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/ipc/incident.h"
#include "daemon/log.h"

#define WAITING_BYTES_PER_USER (16U << 20)
#define WAITING_BYTES_LEAST (4U << 10) /* What the smallest one counts as. */

struct incident_job {
    STAILQ_ENTRY(incident_job) link;
    struct incident_file file;
    int err;
    bool is_private;
};

static void batch_take(struct incident_writer *writer)
{
    writer->settings = *writer->config;
    STAILQ_CONCAT(&writer->batch, &writer->waiting);
}

static void batch_write(uv_work_t *work)
{
    struct incident_writer *writer = work->data;
    for (struct incident_job *job = STAILQ_FIRST(&writer->batch); job; job = STAILQ_NEXT(job, link))
        job->err = incident_folder_write(&writer->settings, &job->file, &job->is_private);
    writer->next_expiry_ms = incident_folder_sweep(&writer->settings);
    uv_sem_post(&writer->done);
}

static void batch_end(struct incident_writer *writer)
{
    uv_sem_wait(&writer->done);
    for (struct incident_job *job; (job = STAILQ_FIRST(&writer->batch));) {
        STAILQ_REMOVE_HEAD(&writer->batch, link);
        if (job->err)
            log_error("uid %u: cannot write an incident to %s: %s; make room there, or choose "
                      "another state_dir",
                      job->file.uid, writer->settings.state_dir, strerror(-job->err));
        if (job->is_private && !writer->has_warned_of_privacy)
            log_error("users cannot read their incidents in %s; choose a state_dir on a file "
                      "system with POSIX access lists",
                      writer->settings.state_dir);
        writer->has_warned_of_privacy |= job->is_private;
        free(job->file.bytes);
        free(job);
    }
    writer->is_busy = false;
}

static void on_written(uv_work_t *work, int status);

static void batch_start(struct incident_writer *writer)
{
    if (writer->is_busy)
        return;
    writer->is_busy = true;
    batch_take(writer);
    uv_queue_work(writer->expiry.loop, &writer->work, batch_write, on_written);
}

static void on_expiry(uv_timer_t *timer)
{
    batch_start(timer->data);
}

static void on_written(uv_work_t *work, int status)
{
    (void)status;
    struct incident_writer *writer = work->data;
    batch_end(writer);
    if (writer->next_expiry_ms)
        uv_timer_start(&writer->expiry, on_expiry, writer->next_expiry_ms, 0);
    if (!STAILQ_EMPTY(&writer->waiting))
        batch_start(writer);
}

void incident_writer_init(struct incident_writer *writer, uv_loop_t *loop,
                          const struct config *config)
{
    *writer =
        (struct incident_writer){ .config = config, .expiry.data = writer, .work.data = writer };
    STAILQ_INIT(&writer->waiting);
    STAILQ_INIT(&writer->batch);
    mallopt(M_ARENA_MAX, 1); /* Or each worker thread would keep a heap of its own. */
    uv_sem_init(&writer->done, 0);
    uv_timer_init(loop, &writer->expiry);

    /* A daemon that has never seen a barrier needs no worker threads. */
    char path[PATH_MAX + sizeof INCIDENT_FOLDER + 1];
    snprintf(path, sizeof path, "%s/" INCIDENT_FOLDER, config->state_dir);
    if (config->state_dir[0] && access(path, F_OK) == 0)
        batch_start(writer);
}

bool incident_writer_has_room(const struct incident_writer *writer, uid_t uid)
{
    if (!writer->config->state_dir[0])
        return false;
    size_t bytes = 0;
    for (const struct incident_job *job = STAILQ_FIRST(&writer->waiting); job;
         job = STAILQ_NEXT(job, link))
        bytes += job->file.uid == uid ? WAITING_BYTES_LEAST + job->file.size : 0;
    if (bytes >= WAITING_BYTES_PER_USER)
        log_error("uid %u: an incident is not kept, since the disk of %s is too far behind", uid,
                  writer->config->state_dir);
    return bytes < WAITING_BYTES_PER_USER;
}

void incident_writer_add(struct incident_writer *writer, struct incident_file file)
{
    if (!writer->config->state_dir[0]) {
        free(file.bytes);
        return;
    }
    struct incident_job *job = file.bytes || file.is_ending ? malloc(sizeof *job) : NULL;
    if (!job) {
        log_error("uid %u: an incident is not kept, for lack of memory", file.uid);
        free(file.bytes);
        return;
    }
    *job = (struct incident_job){ .file = file };
    STAILQ_INSERT_TAIL(&writer->waiting, job, link);
    batch_start(writer);
}

void incident_writer_finish(struct incident_writer *writer)
{
    if (writer->is_busy)
        batch_end(writer);
    if (STAILQ_EMPTY(&writer->waiting))
        return;
    batch_take(writer);
    batch_write(&writer->work);
    batch_end(writer);
}
