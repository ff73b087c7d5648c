#include <endian.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#include "common/ipc/incident.h"
#include "common/util/hash.h"

#define MAGIC "MUSTERIN"

/* The start of an incident file, little-endian. In every version, magic and version come first. */
struct head {
    char magic[8];
    uint32_t version;
    uint32_t length;
    uint64_t checksum;
};

/* `name` in the folder that the variable gives, or else in `usual` under the home. */
static bool xdg_path(const char *variable, const char *usual, const char *name, char path[PATH_MAX])
{
    const char *folder = getenv(variable);
    const char *home = getenv("HOME");
    if (folder && folder[0] == '/')
        return snprintf(path, PATH_MAX, "%s/%s", folder, name) < PATH_MAX;
    return home && home[0] == '/' &&
           snprintf(path, PATH_MAX, "%s/%s/%s", home, usual, name) < PATH_MAX;
}

bool incident_user_state(char path[PATH_MAX])
{
    return xdg_path("XDG_STATE_HOME", ".local/state", "muster", path);
}

bool user_settings_path(char path[PATH_MAX])
{
    return xdg_path("XDG_CONFIG_HOME", ".config", "muster/musterd.yaml", path);
}

bool incident_is_file_name(const char *name)
{
    const char *dot = strrchr(name, '.');
    return dot && strcmp(dot, INCIDENT_SUFFIX) == 0;
}

void incident_take_ending(Muster__Barrier *barrier)
{
    if (!barrier->ending || barrier->verdict)
        return;
    barrier->verdict = barrier->ending;
    barrier->ending = NULL;
    barrier->state = MUSTER__BARRIER__STATE__BROKEN;
    barrier->broken_ns = barrier->ended_ns ? barrier->ended_ns : barrier->described_ns;
}

/* Steps over the key and the length of a message's first field, and returns the start of its
 * contents. NULL unless a length-delimited field 1 starts at `at`, or field 3, as
 * Incident.watched_job. */
static const uint8_t *first_field_enter(const uint8_t *at, const uint8_t *end, size_t *length)
{
    if (!at || at >= end || (*at != (1 << 3 | 2) && *at != (3 << 3 | 2)))
        return NULL;
    at++;
    *length = 0;
    for (int shift = 0; at < end && shift < 35; shift += 7) {
        *length |= (size_t)(*at & 0x7f) << shift;
        if (*at++ < 0x80)
            return at;
    }
    return NULL;
}

/* Fields are packed in the order of their numbers, so the body starts with Incident.barrier or
 * Incident.watched_job, and that with the job's name. */
bool incident_is_of_other_job(const uint8_t *start, size_t size, const char *job)
{
    size_t length = 0;
    const uint8_t *end = start + size;
    if (size < sizeof(struct head) || memcmp(start, MAGIC, strlen(MAGIC)) != 0)
        return false;
    const uint8_t *name = first_field_enter(
        first_field_enter(start + sizeof(struct head), end, &length), end, &length);
    return name && length <= (size_t)(end - name) &&
           (length != strlen(job) || memcmp(name, job, length) != 0);
}

uint8_t *incident_pack(const Muster__Incident *incident, size_t *size)
{
    size_t length = muster__incident__get_packed_size(incident);
    struct head head = { .version = htole32(INCIDENT_VERSION),
                         .length = htole32((uint32_t)length) };
    uint8_t *bytes = malloc(sizeof head + length);
    if (!bytes)
        return NULL;
    muster__incident__pack(incident, bytes + sizeof head);
    memcpy(head.magic, MAGIC, sizeof head.magic);
    head.checksum = htole64(hash_bytes(bytes + sizeof head, length));
    memcpy(bytes, &head, sizeof head);
    *size = sizeof head + length;
    return bytes;
}

static const char *damage_find(const uint8_t *bytes, size_t size)
{
    struct head head = { 0 };
    if (size == 0)
        return "is empty";
    memcpy(&head, bytes, MIN(size, sizeof head));
    if (memcmp(head.magic, MAGIC, MIN(size, sizeof head.magic)) != 0)
        return "is no incident file";
    if (le32toh(head.version) > INCIDENT_VERSION)
        return "was written by a newer Muster; upgrade to read it";
    if (size < sizeof head + le32toh(head.length))
        return "is cut short; if it is a copy, copy it again";
    if (size > sizeof head + le32toh(head.length) || !head.version ||
        le64toh(head.checksum) != hash_bytes(bytes + sizeof head, size - sizeof head))
        return "is damaged; if it is a copy, copy it again as binary";
    return NULL;
}

Muster__Incident *incident_unpack(const uint8_t *bytes, size_t size, const char **error)
{
    *error = damage_find(bytes, size);
    if (*error)
        return NULL;
    Muster__Incident *incident =
        muster__incident__unpack(NULL, size - sizeof(struct head), bytes + sizeof(struct head));
    if (!incident)
        *error = "cannot be decoded";
    return incident;
}
