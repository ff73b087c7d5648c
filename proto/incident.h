/* Incident files: where they lie, and their bytes. docs/incidents.md describes both. */
#ifndef PROTO_INCIDENT_H
#define PROTO_INCIDENT_H

#include <limits.h>
#include <stdbool.h>

#include "proto/muster.pb-c.h"

#define INCIDENT_VERSION 1
#define INCIDENT_SYSTEM_STATE "/var/lib/muster"
#define INCIDENT_FOLDER "incidents"
#define INCIDENT_SUFFIX ".incident"
#define INCIDENT_BYTES_MAX (64U << 20)

/* The state folder of the user's own daemon. False: the user has no home. */
bool incident_user_state(char path[PATH_MAX]);

bool incident_is_file_name(const char *name);

/* The whole file, which the caller frees. NULL: out of memory. */
uint8_t *incident_pack(const Muster__Incident *incident, size_t *size);

/* The caller frees the result with muster__incident__free_unpacked(). If it is NULL, *flaw is
 * static text that goes on from the file's name. */
Muster__Incident *incident_unpack(const uint8_t *bytes, size_t size, const char **flaw);

#endif
