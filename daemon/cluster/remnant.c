#include "daemon/cluster/remnant.h"

#include <dirent.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/shm/shm.h"
#include "common/util/clock.h"
#include "daemon/note_queue.h"

#define VERSION 2
#define SUFFIX ".envoy"

struct remnant {
    uint64_t version;
    uint64_t daemon_id; /* It differs after a reboot. */
    struct segment_shape shape;
    struct origin origin;
};

static char *file_name(const struct origin *origin, char name[NOTE_NAME_SIZE])
{
    snprintf(name, NOTE_NAME_SIZE, "%" PRIu64 SUFFIX, origin->admitted_ns);
    return name;
}

void remnant_remove(struct envoy *envoy)
{
    char name[NOTE_NAME_SIZE];
    if (envoy->noted_ns)
        note_queue_remove(envoy->origin.uid, file_name(&envoy->origin, name));
    envoy->noted_ns = 0;
}

void remnant_write(struct envoy *envoy)
{
    char name[NOTE_NAME_SIZE];
    if (envoy->was_heard)
        return;
    struct remnant remnant = { VERSION, envoy->store->daemon_id, envoy->segment.shape,
                               envoy->origin };
    note_queue_write(envoy->origin.uid, file_name(&envoy->origin, name), &remnant, sizeof remnant,
                     !envoy->noted_ns);
    envoy->noted_ns = clock_monotonic_ns();
}

static bool remnant_read(int folder, const char *path, uint64_t daemon_id, struct remnant *out)
{
    char name[NOTE_NAME_SIZE];
    const struct origin *origin = &out->origin;
    int fd = openat(folder, path, O_RDONLY | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK);
    if (fd < 0)
        return false;
    bool is_sound = read(fd, out, sizeof *out) == sizeof *out && out->version == VERSION &&
                    out->daemon_id == daemon_id && out->shape.job_ranks &&
                    segment_size(&out->shape) && !origin->tag[sizeof origin->tag - 1] &&
                    strcmp(path, file_name(origin, name)) == 0 &&
                    !seat_set_is_empty(&origin->seated);
    close(fd);
    for (uint32_t seat = 0; is_sound && seat < LIMIT_SEATS; seat++)
        is_sound =
            !seat_set_has(&origin->seated, seat) ||
            (seat < shape_proxy_seat(&out->shape) && origin->job_rank[seat] < out->shape.job_ranks);
    return is_sound;
}

static int is_remnant(const struct dirent *entry)
{
    const char *dot = strrchr(entry->d_name, '.');
    return dot && strcmp(dot, SUFFIX) == 0;
}

void remnants_load(int folder, uint64_t daemon_id, remnant_found_fn *found)
{
    struct dirent **entries = NULL;
    int count = scandirat(folder, ".", &entries, is_remnant, versionsort);
    for (int i = 0; i < count; i++) {
        struct remnant remnant;
        if (remnant_read(folder, entries[i]->d_name, daemon_id, &remnant))
            found(&remnant.origin, &remnant.shape);
        else
            unlinkat(folder, entries[i]->d_name, 0);
        free(entries[i]);
    }
    free(entries);
}
