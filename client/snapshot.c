/* The public snapshot calls: who has arrived on a channel, and who is missing. */
#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "client/client.h"
#include "common/util/text.h"

#define LINE_SIZE (2 * LIMIT_NAME + RANK_SET_TEXT_SIZE + 192)
#define IS_MISSING (1ULL << 63) /* Stored in arrival[] for a missing rank. */

/* A summary is compared and hashed word by word, so it has no padding, and unused bytes are
 * zero. */
struct summary {
    char job[LIMIT_NAME + 1];
    char name[LIMIT_NAME + 1];
    muster_status status;
};

struct muster_snapshot {
    union {
        struct summary summary;
        uint64_t word[sizeof(struct summary) / sizeof(uint64_t)];
    };
    char text[LINE_SIZE + 6 * LIMIT_NAME]; /* Job and name may grow fourfold when escaped. */
    muster_stamp arrival[];                /* [ranks] */
};

static void summary_fill(struct summary *summary, const muster_barrier *b,
                         const struct job_snapshot *job)
{
    const struct member *m = b->member;
    memcpy(summary->job, m->settings.job, strlen(m->settings.job));
    memcpy(summary->name, m->settings.name, strlen(m->settings.name));
    summary->status = (muster_status){
        .generation = job->generation,
        .ranks = (int32_t)shape_ranks(&m->settings.shape),
        .total_count = (int32_t)rank_set_count(&job->members),
        .arrived_count = (int32_t)(rank_set_count(&job->members) - rank_set_count(&job->missing)),
        .is_complete = job->is_complete,
        .mode = observe_mode(&m->segment),
        .channel = b->channel,
    };
}

static void text_write(muster_snapshot *snapshot, const struct job_snapshot *job)
{
    const struct summary *summary = &snapshot->summary;
    const muster_status *status = &summary->status;
    char channel[32] = "";
    char missing[RANK_SET_TEXT_SIZE];
    char line[LINE_SIZE];
    if (status->channel)
        snprintf(channel, sizeof channel, " channel %u", status->channel);
    snprintf(line, sizeof line, "%s/%s%s at generation %" PRIu64 " (%s): %d of %d arrived, %s%s",
             summary->job, summary->name, channel, status->generation, mode_name(status->mode),
             status->arrived_count, status->total_count,
             status->is_complete ? "complete" : "missing ", rank_set_text(&job->missing, missing));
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
    uint32_t ranks = shape_ranks(&s->shape);
    struct event *arrival = malloc(ranks * sizeof *arrival);
    muster_snapshot *fresh =
        arrival ? calloc(1, sizeof *fresh + ranks * sizeof *fresh->arrival) : NULL;
    if (!fresh) {
        free(arrival);
        return error_set_exhausted("allocate a snapshot", ENOMEM);
    }
    struct snapshot local;
    struct job_snapshot job;
    snapshot_take(s, barrier->channel, &local);
    snapshot_job(s, &local, &job, arrival);
    RANK_SET_FOR_EACH (rank, &job.members)
        fresh->arrival[rank] = rank_set_has(&job.missing, rank) ? IS_MISSING : arrival[rank].stamp;
    free(arrival);
    summary_fill(&fresh->summary, barrier, &job);
    text_write(fresh, &job);
    *snapshot = fresh;
    return MUSTER_OK;
}

void muster_snapshot_free(muster_snapshot *snapshot)
{
    free(snapshot);
}

const muster_status *muster_snapshot_status(const muster_snapshot *snapshot)
{
    return snapshot ? &snapshot->summary.status : NULL;
}

const char *muster_snapshot_text(const muster_snapshot *snapshot)
{
    return snapshot ? snapshot->text : NULL;
}

static bool has_rank(const muster_snapshot *snapshot, int32_t rank)
{
    return snapshot && rank >= 0 && rank < snapshot->summary.status.ranks;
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
                             (size_t)a->summary.status.ranks * sizeof *a->arrival) == 0);
}

uint64_t muster_snapshot_hash(const muster_snapshot *snapshot)
{
    uint64_t hash = 0;
    for (size_t i = 0; snapshot && i < sizeof snapshot->word / sizeof hash; i++)
        hash = muster_wire_checksum(hash, hash >> 32, snapshot->word[i]);
    for (int32_t rank = 0; has_rank(snapshot, rank); rank++)
        hash = muster_wire_checksum(hash, hash >> 32, snapshot->arrival[rank]);
    return hash;
}
