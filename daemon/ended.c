#include "daemon/ended.h"

#include <stdlib.h>
#include <string.h>

#define COUNT_PER_USER 64
#define BYTES_PER_USER (3U << 20)
#define BYTES_IN_ALL (48U << 20)

void ended_init(struct ended *ended)
{
    *ended = (struct ended){ 0 };
    TAILQ_INIT(&ended->all);
}

static void entry_drop(struct ended *ended, struct ended_barrier *entry)
{
    TAILQ_REMOVE(&ended->all, entry, link);
    ended->bytes -= entry->size;
    free(entry);
}

static void oldest_drop(struct ended *ended)
{
    uint64_t now_ns = clock_monotonic_ns();
    for (struct ended_barrier *oldest = TAILQ_FIRST(&ended->all), *next;
         oldest && (oldest->expires_ns < now_ns || ended->bytes > BYTES_IN_ALL); oldest = next) {
        next = TAILQ_NEXT(oldest, link);
        entry_drop(ended, oldest);
    }
}

static void user_limit_enforce(struct ended *ended, const struct ended_barrier *newest)
{
    size_t count = 1;
    size_t bytes = newest->size;
    for (struct ended_barrier *entry = TAILQ_PREV(newest, ended_list, link), *older; entry;
         entry = older) {
        older = TAILQ_PREV(entry, ended_list, link);
        if (entry->uid != newest->uid)
            continue;
        bytes += entry->size;
        if (++count > COUNT_PER_USER || bytes > BYTES_PER_USER)
            entry_drop(ended, entry);
    }
}

void ended_add(struct ended *ended, const Muster__Barrier *barrier)
{
    size_t size = muster__barrier__get_packed_size(barrier);
    size_t job_size = strlen(barrier->job) + 1;
    struct ended_barrier *entry = malloc(sizeof *entry + size + job_size);
    if (!entry)
        return;
    *entry = (struct ended_barrier){ .number = ++ended->last_number,
                                     .expires_ns = clock_monotonic_ns() + ENDED_KEEP_NS,
                                     .uid = barrier->uid,
                                     .incarnation = barrier->incarnation,
                                     .party = barrier->part ? barrier->part->party : 0,
                                     .size = size };
    muster__barrier__pack(barrier, entry->packed);
    entry->job = memcpy(entry->packed + size, barrier->job, job_size);
    TAILQ_INSERT_TAIL(&ended->all, entry, link);
    ended->bytes += size;
    user_limit_enforce(ended, entry);
    oldest_drop(ended);
}

const struct ended_barrier *ended_after(struct ended *ended, uint64_t number)
{
    oldest_drop(ended);
    /* NOLINTBEGIN(clang-analyzer-unix.Malloc): it does not follow TAILQ_REMOVE() to the head. */
    const struct ended_barrier *entry = TAILQ_FIRST(&ended->all);
    while (entry && entry->number <= number)
        entry = TAILQ_NEXT(entry, link);
    return entry;
    /* NOLINTEND(clang-analyzer-unix.Malloc) */
}
