/* How a channel stands, for callers of the library. */
#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "client/member.h"
#include "proto/abroad.h"
#include "proto/names.h"
#include "proto/observe.h"
#include "proto/text.h"

#define LINE_SIZE (2 * LIMIT_NAME + RANK_SET_TEXT_SIZE + 192)

/* Compared and hashed word by word, so it has no padding, and what is unused is zero. */
struct facts {
    char job[LIMIT_NAME + 1];
    char name[LIMIT_NAME + 1];
    muster_status status;
    struct rank_set missing;
    muster_stamp arrival[LIMIT_RANKS];
};

struct muster_snapshot {
    union {
        struct facts facts;
        uint64_t word[sizeof(struct facts) / sizeof(uint64_t)];
    };
    char text[LINE_SIZE + 6 * LIMIT_NAME]; /* Job and name may grow fourfold when escaped. */
};

static void facts_gather(struct facts *facts, const muster_barrier *b)
{
    const struct member *m = b->member;
    struct snapshot seen;
    if (m->segment.abroad)
        abroad_snapshot(&m->segment, &seen);
    else
        observe_snapshot(&m->segment, b->channel, &seen);
    memcpy(facts->job, m->settings.job, strlen(m->settings.job));
    memcpy(facts->name, m->settings.name, strlen(m->settings.name));
    facts->missing = seen.missing;
    facts->status = (muster_status){
        .generation = seen.generation,
        .ranks = (int32_t)abroad_job_ranks(&m->settings.shape),
        .total_count = (int32_t)rank_set_count(&seen.members),
        .arrived_count = (int32_t)(rank_set_count(&seen.members) - rank_set_count(&seen.missing)),
        .is_complete = seen.is_complete,
        .mode = observe_mode(&m->segment),
        .channel = b->channel,
    };
    RANK_SET_FOR_EACH (rank, &seen.members)
        facts->arrival[rank] = seen.arrival[rank].stamp;
}

static void text_write(muster_snapshot *snapshot)
{
    const struct facts *facts = &snapshot->facts;
    const muster_status *status = &facts->status;
    char channel[32] = "";
    char missing[RANK_SET_TEXT_SIZE];
    char line[LINE_SIZE];
    if (status->channel)
        snprintf(channel, sizeof channel, " channel %u", status->channel);
    snprintf(line, sizeof line, "%s/%s%s at generation %" PRIu64 " (%s): %d of %d arrived, %s%s",
             facts->job, facts->name, channel, status->generation, mode_name(status->mode),
             status->arrived_count, status->total_count,
             status->is_complete ? "complete" : "missing ",
             rank_set_text(&facts->missing, missing));
    text_escape(line, snapshot->text, sizeof snapshot->text);
}

muster_code muster_snapshot_take(const muster_barrier *barrier, muster_snapshot **snapshot)
{
    if (!snapshot)
        return error_set(MUSTER_E_INVALID, "there is no place for the snapshot; pass its address");
    *snapshot = NULL;
    muster_code code = handle_check(barrier);
    if (code != MUSTER_OK)
        return code;
    *snapshot = calloc(1, sizeof **snapshot);
    if (!*snapshot)
        return error_set_exhausted("allocate a snapshot", ENOMEM);
    facts_gather(&(*snapshot)->facts, barrier);
    text_write(*snapshot);
    return MUSTER_OK;
}

void muster_snapshot_free(muster_snapshot *snapshot)
{
    free(snapshot);
}

const muster_status *muster_snapshot_status(const muster_snapshot *snapshot)
{
    return snapshot ? &snapshot->facts.status : NULL;
}

const char *muster_snapshot_text(const muster_snapshot *snapshot)
{
    return snapshot ? snapshot->text : NULL;
}

static bool has_rank(const muster_snapshot *snapshot, int32_t rank)
{
    return snapshot && rank >= 0 && rank < snapshot->facts.status.ranks;
}

muster_stamp muster_snapshot_arrival(const muster_snapshot *snapshot, int32_t rank)
{
    return has_rank(snapshot, rank) ? snapshot->facts.arrival[rank] : 0;
}

int muster_snapshot_is_missing(const muster_snapshot *snapshot, int32_t rank)
{
    return has_rank(snapshot, rank) && rank_set_has(&snapshot->facts.missing, (uint32_t)rank);
}

int muster_snapshot_equal(const muster_snapshot *a, const muster_snapshot *b)
{
    return a == b || (a && b && memcmp(a->word, b->word, sizeof a->word) == 0);
}

uint64_t muster_snapshot_hash(const muster_snapshot *snapshot)
{
    uint64_t hash = 0;
    for (size_t i = 0; snapshot && i < sizeof snapshot->word / sizeof hash; i++)
        hash = muster_wire_seal(hash, hash >> 32, snapshot->word[i]);
    return hash;
}
