/* How a channel stands, for callers of the library. */
#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "client/backend.h"
#include "common/shm/shm.h"
#include "common/util/text.h"

#define LINE_SIZE (2 * LIMIT_NAME + JOB_SET_TEXT_SIZE + 192)
#define IS_MISSING (1ULL << 63) /* In place of a stamp. */

/* Compared and hashed word by word, so it has no padding, and what is unused is zero. */
struct facts {
    char job[LIMIT_NAME + 1];
    char name[LIMIT_NAME + 1];
    muster_status status;
};

struct muster_snapshot {
    union {
        struct facts facts;
        uint64_t word[sizeof(struct facts) / sizeof(uint64_t)];
    };
    char text[LINE_SIZE + 6 * LIMIT_NAME]; /* Job and name may grow fourfold when escaped. */
    muster_stamp arrival[];                /* [ranks] */
};

static void facts_fill(struct facts *facts, const muster_barrier *b,
                       const struct job_snapshot *seen)
{
    const struct member *m = b->member;
    memcpy(facts->job, m->settings.job, strlen(m->settings.job));
    memcpy(facts->name, m->settings.name, strlen(m->settings.name));
    facts->status = (muster_status){
        .generation = seen->generation,
        .ranks = (int32_t)abroad_job_ranks(&m->settings.shape),
        .total_count = (int32_t)job_set_count(&seen->members),
        .arrived_count = (int32_t)(job_set_count(&seen->members) - job_set_count(&seen->missing)),
        .is_complete = seen->is_complete,
        .mode = observe_mode(&m->segment),
        .channel = b->channel,
    };
}

static void text_write(muster_snapshot *snapshot, const struct job_snapshot *seen)
{
    const struct facts *facts = &snapshot->facts;
    const muster_status *status = &facts->status;
    char channel[32] = "";
    char missing[JOB_SET_TEXT_SIZE];
    char line[LINE_SIZE];
    if (status->channel)
        snprintf(channel, sizeof channel, " channel %u", status->channel);
    snprintf(line, sizeof line, "%s/%s%s at generation %" PRIu64 " (%s): %d of %d arrived, %s%s",
             facts->job, facts->name, channel, status->generation, mode_name(status->mode),
             status->arrived_count, status->total_count,
             status->is_complete ? "complete" : "missing ", job_set_text(&seen->missing, missing));
    text_escape(line, snapshot->text, sizeof snapshot->text);
}

muster_code muster_snapshot_take(const muster_barrier *barrier, muster_snapshot **snapshot)
{
    if (!snapshot)
        return error_set_no_place("snapshot");
    *snapshot = NULL;
    muster_code code = handle_check(barrier);
    if (code != MUSTER_OK)
        return code;
    const struct segment *s = &barrier->member->segment;
    uint32_t ranks = abroad_job_ranks(&s->shape);
    struct sighting *arrival = malloc(ranks * sizeof *arrival);
    muster_snapshot *fresh =
        arrival ? calloc(1, sizeof *fresh + ranks * sizeof *fresh->arrival) : NULL;
    if (!fresh) {
        free(arrival);
        return error_set_exhausted("allocate a snapshot", ENOMEM);
    }
    struct snapshot here;
    struct job_snapshot seen;
    observe_snapshot(s, barrier->channel, &here);
    abroad_snapshot(s, &here, &seen, arrival);
    JOB_SET_FOR_EACH (rank, &seen.members)
        fresh->arrival[rank] = job_set_has(&seen.missing, rank) ? IS_MISSING : arrival[rank].stamp;
    free(arrival);
    facts_fill(&fresh->facts, barrier, &seen);
    text_write(fresh, &seen);
    *snapshot = fresh;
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
    return has_rank(snapshot, rank) ? snapshot->arrival[rank] & ~IS_MISSING : 0;
}

int muster_snapshot_is_missing(const muster_snapshot *snapshot, int32_t rank)
{
    return has_rank(snapshot, rank) && snapshot->arrival[rank] == IS_MISSING;
}

int muster_snapshot_equal(const muster_snapshot *a, const muster_snapshot *b)
{
    return a == b || (a && b && memcmp(a->word, b->word, sizeof a->word) == 0 &&
                      memcmp(a->arrival, b->arrival,
                             (size_t)a->facts.status.ranks * sizeof *a->arrival) == 0);
}

uint64_t muster_snapshot_hash(const muster_snapshot *snapshot)
{
    uint64_t hash = 0;
    for (size_t i = 0; snapshot && i < sizeof snapshot->word / sizeof hash; i++)
        hash = muster_wire_seal(hash, hash >> 32, snapshot->word[i]);
    for (int32_t rank = 0; has_rank(snapshot, rank); rank++)
        hash = muster_wire_seal(hash, hash >> 32, snapshot->arrival[rank]);
    return hash;
}
