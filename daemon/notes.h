/* Notes on disk of who holds which seat, one file per barrier. They tell a restarted daemon which
 * segments are still to be handed back. */
#ifndef DAEMON_NOTES_H
#define DAEMON_NOTES_H

#include "daemon/barrier.h"

#define NOTE_VERSION 2
#define NOTE_BOOT_ID_SIZE 40

struct note_seat {
    uint64_t start_ticks;
    int32_t pid;
    uint32_t claim;
};

/* A file is this, cut after the last rank's seat. */
struct note {
    char magic[12];
    uint32_t version;
    char boot_id[NOTE_BOOT_ID_SIZE];
    uint64_t incarnation;
    uint64_t timeout_ms;
    struct segment_shape shape;
    uint32_t uid;
    uint32_t node;
    struct family family;
    char job[LIMIT_NAME + 1];
    char name[LIMIT_NAME + 1];
    struct note_seat seat[LIMIT_SEATS];
};

struct notes {
    int folder; /* Borrowed. */
    uint64_t last_number;
    char boot_id[NOTE_BOOT_ID_SIZE];
};

/* Empty if Linux does not tell. */
void notes_boot_id(char out[NOTE_BOOT_ID_SIZE]);

typedef void note_found_fn(void *context, const struct note *note, uint64_t number);

/* Calls found() for each sound note of this boot, and removes the others. */
void notes_load(struct notes *notes, int folder, note_found_fn *found, void *context);

/* Both only queue the change: see note_queue.h. */
void notes_write(struct notes *notes, struct barrier *barrier);
void notes_remove(struct barrier *barrier);

#endif
