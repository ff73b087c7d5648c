/* All barriers, by name and by age, from their first member to their end. */
#ifndef DAEMON_REGISTRY_H
#define DAEMON_REGISTRY_H

#include "daemon/evidence.h"
#include "daemon/notes.h"

/* A place in a walk over all barriers that goes on over several turns of the loop. */
struct cursor {
    LIST_ENTRY(cursor) link;
    struct barrier *next;
    bool is_open;
};

struct registry {
    struct accounts *accounts;
    struct notes notes;
    struct incidents incidents;
    void *names; /* A tsearch() tree. */
    TAILQ_HEAD(, barrier) all;
    LIST_HEAD(, cursor) cursors;
    uint64_t last_incarnation;
};

/* Starts with the barriers that an earlier daemon noted in that folder. */
void registry_init(struct registry *registry, struct accounts *accounts, int state_folder);

/* The oldest incarnation of a name, or NULL. TAILQ_NEXT() by in_lineage gives the others. */
struct barrier *registry_oldest(const struct registry *registry, const struct barrier_name *id);

/* Whether the user may have one more barrier. Those that only linger give way to it. */
bool registry_make_room(struct registry *registry, struct account *account,
                        const struct segment_shape *shape, struct outcome *outcome);

/* Adds a barrier that is away and has no member yet. NULL: out of memory. */
struct barrier *registry_add(struct registry *registry, const struct barrier_name *id,
                             const struct segment_shape *shape, uint64_t incarnation);

void registry_remove(struct registry *registry, struct barrier *barrier);

/* Takes in who has gone and any verdict, and ends the barrier when its time has come. `newest` is
 * process_newest() from before this call, or NULL. False: the barrier has been freed. */
bool registry_review(struct registry *registry, struct barrier *barrier,
                     const struct process *newest);

/* For when the loop has stopped: looks for verdicts once more, and writes every incident. */
void registry_finish(struct registry *registry);

/* For when the notes' folder has been made anew. */
void registry_note_again(struct registry *registry);

void cursor_open(struct cursor *cursor, struct registry *registry);

/* NULL at the end, where the cursor closes itself. */
struct barrier *cursor_next(struct cursor *cursor);
void cursor_close(struct cursor *cursor);

#endif
