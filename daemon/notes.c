#include "daemon/notes.h"

#include <dirent.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <unistd.h>

#include "daemon/log.h"
#include "daemon/note_queue.h"

#define NOTE_MAGIC "muster-note"

static char *file_name(uint64_t number, char name[NOTE_NAME_SIZE])
{
    snprintf(name, NOTE_NAME_SIZE, "%" PRIu64 ".note", number);
    return name;
}

static size_t seat_offset(seat_id seat)
{
    return offsetof(struct note, seat) + seat * sizeof(struct note_seat);
}

/* Returns the length, or -1. */
static ssize_t file_read(int folder, const char *path, void *into, size_t size)
{
    int fd = openat(folder, path, O_RDONLY | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK);
    if (fd < 0)
        return -1;
    ssize_t length = read(fd, into, size);
    close(fd);
    return length;
}

static bool note_is_sound(const struct note *note, ssize_t length)
{
    bool is_sound = memcmp(note->magic, NOTE_MAGIC, sizeof note->magic) == 0 &&
                    note->version == NOTE_VERSION && segment_size(&note->shape) &&
                    length == (ssize_t)seat_offset(note->shape.seats) && !note->job[LIMIT_NAME] &&
                    !note->name[LIMIT_NAME];
    for (seat_id seat = 0; is_sound && seat < note->shape.seats; seat++)
        is_sound = note->seat[seat].claim <= CLAIM_ENDED;
    return is_sound;
}

static void note_load(struct notes *notes, const char *name, note_found_fn *found, void *context)
{
    char expected[NOTE_NAME_SIZE];
    uint64_t number = strtoull(name, NULL, 10);
    if (number == 0 || strcmp(name, file_name(number, expected)) != 0)
        return;
    notes->last_number = MAX(notes->last_number, number);

    struct note note = { 0 };
    if (!note_is_sound(&note, file_read(notes->folder, name, &note, sizeof note))) {
        log_error("dropping the note %s, which is torn or of another version", name);
    } else if (memcmp(note.boot_id, notes->boot_id, sizeof note.boot_id) == 0) {
        found(context, &note, number);
        return;
    }
    unlinkat(notes->folder, name, 0);
}

void notes_boot_id(char out[NOTE_BOOT_ID_SIZE])
{
    memset(out, 0, NOTE_BOOT_ID_SIZE);
    file_read(AT_FDCWD, "/proc/sys/kernel/random/boot_id", out, NOTE_BOOT_ID_SIZE - 1);
}

void notes_load(struct notes *notes, int folder, note_found_fn *found, void *context)
{
    *notes = (struct notes){ .folder = folder };
    notes_boot_id(notes->boot_id);
    struct dirent **entries = NULL;
    int count = scandirat(folder, ".", &entries, NULL, versionsort);
    for (int i = 0; i < count; i++) {
        note_load(notes, entries[i]->d_name, found, context);
        free(entries[i]);
    }
    free(entries);
}

void notes_write(struct notes *notes, struct barrier *barrier)
{
    char name[NOTE_NAME_SIZE];
    struct note note = { .magic = NOTE_MAGIC,
                         .version = NOTE_VERSION,
                         .incarnation = barrier->incarnation,
                         .timeout_ms = barrier->timeout_ms,
                         .shape = barrier->shape,
                         .uid = barrier->id->uid,
                         .node = barrier->id->node,
                         .family = barrier->family };
    memcpy(note.boot_id, notes->boot_id, sizeof note.boot_id);
    snprintf(note.job, sizeof note.job, "%s", barrier->id->job);
    snprintf(note.name, sizeof note.name, "%s", barrier->id->name);
    for (seat_id seat = 0; seat < barrier->shape.seats; seat++) {
        const struct seat_info *info = &barrier->seat[seat];
        note.seat[seat] =
            (struct note_seat){ info->holder.start_ticks, info->holder.pid, info->claim };
    }
    bool is_new = !barrier->note;
    if (is_new)
        barrier->note = ++notes->last_number;
    note_queue_write(note.uid, file_name(barrier->note, name), &note,
                     seat_offset(barrier->shape.seats), is_new);
}

void notes_remove(struct barrier *barrier)
{
    char name[NOTE_NAME_SIZE];
    if (barrier->note)
        note_queue_remove(barrier->id->uid, file_name(barrier->note, name));
    barrier->note = 0;
}
