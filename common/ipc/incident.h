/* Incident files: their location and their format. docs/reference/incidents.md describes both. */
#ifndef COMMON_IPC_INCIDENT_H
#define COMMON_IPC_INCIDENT_H

#include <limits.h>
#include <stdbool.h>

#include "proto/muster.pb-c.h"

#define INCIDENT_VERSION 1
#define INCIDENT_SYSTEM_STATE "/var/lib/muster"
#define INCIDENT_FOLDER "incidents"
#define INCIDENT_SUFFIX ".incident"
#define INCIDENT_ENDING_SUFFIX ".ending" INCIDENT_SUFFIX   /* Of a barrier that has no verdict. */
#define INCIDENT_SUMMARY_SUFFIX ".summary" INCIDENT_SUFFIX /* Of a watched job that ended well. */
#define INCIDENT_BYTES_MAX (64U << 20)

/* The state folder of the user's own daemon. False: the user has no home. */
bool incident_user_state(char path[PATH_MAX]);

/* The user's own musterd.yaml, which may not exist. False if the user has no home. */
bool user_settings_path(char path[PATH_MAX]);

bool incident_is_file_name(const char *name);

/* If the barrier has a postmortem (Barrier.ending) and no verdict, makes the postmortem its
 * verdict, and marks it as broken. */
void incident_take_ending(Muster__Barrier *barrier);

/* Whether a file's first `size` bytes prove that it belongs to a job other than `job`.
 * INCIDENT_START_BYTES are enough to tell. */
#define INCIDENT_START_BYTES 512
bool incident_is_of_other_job(const uint8_t *start, size_t size, const char *job);

/* The whole file, which the caller frees. NULL: out of memory. */
uint8_t *incident_pack(const Muster__Incident *incident, size_t *size);

/* The caller frees the result with muster__incident__free_unpacked(). If it is NULL, *error is
 * static text to put after the file's name, as in "is empty". */
Muster__Incident *incident_unpack(const uint8_t *bytes, size_t size, const char **error);

#endif
