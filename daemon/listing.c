#include "daemon/listing.h"

#include <stdio.h>
#include <string.h>

#include "daemon/cluster/cluster.h"
#include "daemon/report.h"

static bool listing_includes(const struct listing *listing, uid_t uid, const char *job)
{
    return (listing->is_of_all_users || uid == listing->connection->account->uid) &&
           (!listing->job[0] || strcmp(listing->job, job) == 0);
}

/* With NULL, for lack of memory, the listing ends in an error. */
static void listing_send(struct listing *listing, Muster__Barrier *barrier)
{
    if (!barrier) {
        struct outcome outcome;
        refuse_for_memory(&outcome);
        listing_stop(listing);
        connection_reply_outcome(listing->connection, &outcome);
        return;
    }
    Muster__Reply reply = MUSTER__REPLY__INIT;
    reply.more = true;
    reply.body_case = MUSTER__REPLY__BODY_BARRIER;
    reply.barrier = barrier;
    connection_reply(listing->connection, &reply, -1);
}

static bool listing_send_open(struct listing *listing)
{
    for (struct barrier *barrier; (barrier = cursor_next(&listing->cursor));) {
        if (!listing_includes(listing, barrier->id->uid, barrier->id->job) ||
            !barrier_sample(listing->watch, barrier, &listing->newest) ||
            barrier_is_recovering(barrier))
            continue;
        struct report *report = report_new(barrier, listing->history);
        if (report)
            report_message(report)->is_being_fetched = cluster_refresh(barrier);
        listing_send(listing, report ? report_message(report) : NULL);
        if (report)
            report_free(report);
        return true;
    }
    return false;
}

static bool listing_send_ended(struct listing *listing)
{
    const struct ended_barrier *entry =
        ended_after(&listing->watch->registry->incidents.ended, listing->last_ended);
    while (entry && !listing_includes(listing, entry->uid, entry->job))
        entry = TAILQ_NEXT(entry, link);
    if (!entry)
        return false;
    listing->last_ended = entry->number;
    Muster__Barrier *barrier = muster__barrier__unpack(NULL, entry->size, entry->packed);
    if (barrier && !listing->history) {
        muster__history__free_unpacked(barrier->history, NULL);
        barrier->history = NULL;
        if (barrier->part) {
            muster__history__free_unpacked(barrier->part->history, NULL);
            barrier->part->history = NULL;
        }
    }
    listing_send(listing, barrier);
    muster__barrier__free_unpacked(barrier, NULL);
    return true;
}

void listing_resume(struct listing *listing)
{
    if (listing_send_open(listing) || listing_send_ended(listing))
        return;
    Muster__Reply reply = MUSTER__REPLY__INIT;
    reply.state_dir = (char *)listing->watch->registry->accounts->config->state_dir;
    connection_reply(listing->connection, &reply, -1);
}

void listing_start(struct listing *listing, struct connection *connection, struct watch *watch,
                   const Muster__Status *status, bool is_of_all_users)
{
    *listing = (struct listing){ .connection = connection,
                                 .watch = watch,
                                 .newest = process_newest(),
                                 .is_of_all_users = is_of_all_users,
                                 .history = status->history,
                                 .last_ended = status->with_ended ? 0 : UINT64_MAX };
    snprintf(listing->job, sizeof listing->job, "%s", status->job);
    cursor_open(&listing->cursor, watch->registry);
    listing_resume(listing);
}

void listing_stop(struct listing *listing)
{
    cursor_close(&listing->cursor);
}
