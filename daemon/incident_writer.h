/* Writes and removes incident files off the loop, one batch at a time. A disk that is slow or full
 * costs incidents, and nothing else. */
#ifndef DAEMON_INCIDENT_WRITER_H
#define DAEMON_INCIDENT_WRITER_H

#include <sys/queue.h>
#include <uv.h>

#include "daemon/incident_folder.h"

STAILQ_HEAD(incident_queue, incident_job);

struct incident_writer {
    const struct config *config;
    uv_timer_t expiry;
    struct incident_queue waiting;
    bool is_busy;
    bool has_warned_of_privacy;

    /* While it is busy, these are the worker's. It posts `done` when it has finished. */
    uv_work_t work;
    uv_sem_t done;
    struct config settings;
    struct incident_queue batch;
    uint64_t next_expiry_ms;
};

void incident_writer_init(struct incident_writer *writer, uv_loop_t *loop,
                          const struct config *config);

/* Whether an incident of this user would be taken. If the disk is too far behind, it logs that. */
bool incident_writer_has_room(const struct incident_writer *writer, uid_t uid);

/* Takes over file.bytes. */
void incident_writer_add(struct incident_writer *writer, struct incident_file file);

/* For when the loop has stopped: blocks until all is on disk. */
void incident_writer_finish(struct incident_writer *writer);

#endif
