/* Maps the GPU ranks' device inboxes, and tests them. A driver can report access over a link on
 * which no store lands, and the writer may still read its own store back. So each rank writes a
 * word into every inbox, and each owner's kernel looks for all of those words.
 *
 * The outcome is one word of the segment, and holds for the whole barrier: agents are quick only if
 * one route serves for all. A rank does its part at its first wait, or on its card's thread if
 * another rank gets there sooner. So no rank has to wait for another's first wait. */
#ifndef GPU_PROBE_H
#define GPU_PROBE_H

#include "gpu/rank.h"

enum probe_state {
    PROBE_UNASKED,
    PROBE_ASKED,
    PROBE_PASSED,
    /* The rest say why there are no peer writes. Those from PROBE_NO_ACCESS on are the machine's.
     */
    PROBE_GONE,
    PROBE_UNANSWERED,
    PROBE_NO_ACCESS,
    PROBE_NO_ATOMICS,
    PROBE_HIDDEN,
    PROBE_NOT_PASSED_ON,
    PROBE_NOT_MAPPED,
    PROBE_LOST,
    PROBE_STATES
};

struct probe_outcome {
    enum probe_state state;
    uint32_t from, to; /* The ranks that a flaw lies between. */
};

/* Blocks until the barrier has an outcome. All ranks have opened, and each GPU rank has an inbox.
 * Gives MUSTER_E_BROKEN, and sets no error, if the barrier breaks first. */
muster_code probe_await(muster_barrier *b);

/* After that, with the roster's lock. With PROBE_PASSED, the rank has mapped every inbox. */
struct probe_outcome probe_outcome_for(struct gpu_rank *g);

void probe_describe(struct probe_outcome outcome, char *text, size_t size);

/* For the library's thread: has the card's thread do this rank's part, if that is due. */
void probe_watch(const struct member *m);

static inline uint64_t *device_inbox(const struct gpu_rank *g, uint32_t rank)
{
    char *inboxes = g->lender ? g->lender->inboxes : g->inboxes;
    return (uint64_t *)(void *)(inboxes + rank * g->inbox_size) + INBOX_HEADER_WORDS;
}

#endif
