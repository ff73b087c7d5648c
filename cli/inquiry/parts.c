#include "cli/inquiry/parts.h"

#include <stdlib.h>
#include <string.h>

#include "cli/inquiry/record.h"
#include "cli/print.h"
#include "proto/limit.h"

/* Well above what a daemon keeps. */
#define SITES_MAX 4096
#define MARKS_MAX 16384

struct parts parts_new(const Muster__Barrier *barrier)
{
    return (struct parts){ .barrier = barrier,
                           .has_rank = allocated(calloc(barrier->n_seats, sizeof(bool))) };
}

void parts_free(struct parts *parts)
{
    for (size_t i = 0; i < parts->count; i++)
        muster__part__free_unpacked(parts->all[i], NULL);
    free(parts->all);
    free(parts->has_rank);
}

static bool part_history_is_valid(const Muster__History *history, size_t ranks)
{
    size_t rows = history->n_generations;
    if (!history_is_valid(history, ranks) || history->n_releases != rows ||
        history->n_sites > SITES_MAX)
        return false;
    for (size_t row = 1; row < rows; row++)
        if (history->generations[row] <= history->generations[row - 1])
            return false;
    for (size_t i = 0; i < ranks; i++)
        if (history->tracks[i]->n_clock_errors_us != rows ||
            history->tracks[i]->n_marks > MARKS_MAX)
            return false;
    return true;
}

static bool part_is_valid(const Muster__Part *part, const Muster__Barrier *barrier)
{
    size_t count = part->n_ranks;
    return count && count <= LIMIT_SEATS && part->n_seats == count && part->n_arrivals == count &&
           part->party == barrier->part->party && strlen(part->host) <= LIMIT_HOST_NAME &&
           (!part->stall || stall_is_valid(part->stall, barrier->n_seats)) &&
           (!part->history || part_history_is_valid(part->history, count));
}

/* A party may have a host too many, whose ranks' numbers belong to another. */
static bool ranks_claim(struct parts *parts, const Muster__Part *part)
{
    size_t claimed = 0;
    for (; claimed < part->n_ranks; claimed++) {
        uint32_t rank = part->ranks[claimed];
        if (rank >= parts->barrier->n_seats || parts->has_rank[rank])
            break;
        const char *host = parts->barrier->seats[rank]->host;
        if (*host && strcmp(host, part->host) != 0)
            break;
        parts->has_rank[rank] = true;
    }
    if (claimed == part->n_ranks)
        return true;
    while (claimed--)
        parts->has_rank[part->ranks[claimed]] = false;
    return false;
}

void parts_add_packed(struct parts *parts, const uint8_t *bytes, size_t size)
{
    Muster__Part *part = muster__part__unpack(NULL, size, bytes);
    if (!part || !part_is_valid(part, parts->barrier) || !ranks_claim(parts, part)) {
        muster__part__free_unpacked(part, NULL);
        return;
    }
    parts->all = allocated(reallocarray(parts->all, parts->count + 1, sizeof(void *)));
    parts->all[parts->count++] = part;
}

void parts_add(struct parts *parts, const Muster__Part *part)
{
    if (!part || part->party != parts->barrier->part->party)
        return;
    uint8_t *bytes = allocated(malloc(muster__part__get_packed_size(part) + 1));
    parts_add_packed(parts, bytes, muster__part__pack(part, bytes));
    free(bytes);
}

bool parts_lack(const struct parts *parts, size_t rank)
{
    return !parts->has_rank[rank] && *parts->barrier->seats[rank]->host;
}
