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
    struct identity identity;
};

static char *file_name(const struct identity *identity, char name[NOTE_NAME_SIZE])
{
    snprintf(name, NOTE_NAME_SIZE, "%" PRIu64 SUFFIX, identity->admitted_ns);
    return name;
}

void remnant_remove(struct proxy *proxy)
{
    char name[NOTE_NAME_SIZE];
    if (proxy->noted_ns)
        note_queue_remove(proxy->identity.uid, file_name(&proxy->identity, name));
    proxy->noted_ns = 0;
}

void remnant_write(struct proxy *proxy)
{
    char name[NOTE_NAME_SIZE];
    if (proxy->is_announced)
        return;
    struct remnant remnant = { VERSION, proxy->store->daemon_id, proxy->segment.shape,
                               proxy->identity };
    note_queue_write(proxy->identity.uid, file_name(&proxy->identity, name), &remnant,
                     sizeof remnant, !proxy->noted_ns);
    proxy->noted_ns = clock_monotonic_ns();
}

static bool remnant_read(int folder, const char *path, uint64_t daemon_id, struct remnant *out)
{
    char name[NOTE_NAME_SIZE];
    const struct identity *identity = &out->identity;
    int fd = openat(folder, path, O_RDONLY | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK);
    if (fd < 0)
        return false;
    bool is_sound =
        read(fd, out, sizeof *out) == sizeof *out && out->version == VERSION &&
        out->daemon_id == daemon_id && out->shape.job_ranks && segment_size(&out->shape) &&
        !identity->key_prefix[sizeof identity->key_prefix - 1] &&
        strcmp(path, file_name(identity, name)) == 0 && !seat_set_is_empty(&identity->seated);
    close(fd);
    for (seat_id seat = 0; is_sound && seat < LIMIT_SEATS; seat++)
        is_sound =
            !seat_set_has(&identity->seated, seat) ||
            (seat < shape_proxy_seat(&out->shape) && identity->rank[seat] < out->shape.job_ranks);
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
            found(&remnant.identity, &remnant.shape);
        else
            unlinkat(folder, entries[i]->d_name, 0);
        free(entries[i]);
    }
    free(entries);
}
