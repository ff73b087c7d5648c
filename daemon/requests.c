/* Serves one client's requests, as the user that its socket's credentials name. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "daemon/core/jobs.h"
#include "daemon/server.h"

/* A Status in progress. It sends one barrier at a time, as fast as the client reads. */
struct listing {
    struct connection *connection;
    struct cursor cursor;
    struct process newest; /* process_newest() at the start, for registry_sample(). */
    bool is_of_all_users;
    bool with_watched, with_stacks;
    uint32_t history;
    uint64_t last_job; /* The incarnation of the last watched job that was sent. */
    uid_t last_job_uid;
    uint64_t last_ended; /* The number of the last ended barrier that was sent. */
    char job[LIMIT_NAME + 1];
};

static bool listing_includes(const struct listing *listing, uid_t uid, const char *job,
                             const char *slurm_job)
{
    return (listing->is_of_all_users || uid == listing->connection->account->uid) &&
           job_is_wanted(listing->job, job, slurm_job);
}

/* Sends a barrier or a watched job. Neither means that memory ran out, and ends the listing with an
 * error. */
static void listing_send(struct listing *listing, Muster__Barrier *barrier, Muster__WatchedJob *job)
{
    if (!barrier && !job) {
        struct outcome outcome;
        refuse_for_memory(&outcome);
        cursor_close(&listing->cursor);
        connection_reply_outcome(listing->connection, &outcome);
        return;
    }
    Muster__Reply reply = MUSTER__REPLY__INIT;
    reply.more = true;
    reply.body_case = job ? MUSTER__REPLY__BODY_WATCHED_JOB : MUSTER__REPLY__BODY_BARRIER;
    if (job)
        reply.watched_job = job;
    else
        reply.barrier = barrier;
    connection_reply(listing->connection, &reply, -1);
}

static bool listing_send_open(struct listing *listing)
{
    for (struct barrier *barrier; (barrier = cursor_next(&listing->cursor));) {
        if (barrier->watched ||
            !listing_includes(listing, barrier->id->uid, barrier->id->job, barrier->slurm_job) ||
            !registry_sample(barrier, &listing->newest) || barrier_is_recovering(barrier))
            continue;
        Muster__Barrier *report = report_new(barrier, listing->history, NULL);
        if (report)
            report->is_being_fetched = barrier->proxy && barrier->core->hooks->refresh(barrier);
        listing_send(listing, report, NULL);
        if (report)
            report_free(report);
        return true;
    }
    return false;
}

static bool listing_send_job(struct listing *listing)
{
    struct job *job;
    do {
        job = listing->with_watched
                  ? jobs_after(listing->connection->core, listing->last_job, listing->last_job_uid)
                  : NULL;
        if (!job)
            return false;
        listing->last_job = job->incarnation;
        listing->last_job_uid = job->uid;
    } while (!listing_includes(listing, job->uid, job->name, job->slurm_job));
    if (listing->with_stacks)
        job_want_stacks(job);
    Muster__WatchedJob *report = job_report_new(job, listing->history);
    listing_send(listing, NULL, report);
    if (report)
        job_report_free(report);
    return true;
}

static bool listing_send_ended(struct listing *listing)
{
    const struct ended_barrier *entry =
        ended_after(&listing->connection->core->ended, listing->last_ended);
    while (entry && (!listing_includes(listing, entry->uid, entry->job, entry->slurm_job) ||
                     (entry->is_job && !listing->with_watched)))
        entry = TAILQ_NEXT(entry, link);
    if (!entry)
        return false;
    listing->last_ended = entry->number;
    if (entry->is_job) {
        Muster__WatchedJob *job = job_report_of_ended(entry, listing->history);
        listing_send(listing, NULL, job);
        muster__watched_job__free_unpacked(job, NULL);
        return true;
    }
    Muster__Barrier *barrier = ended_unpack(entry, listing->history);
    listing_send(listing, barrier, NULL);
    muster__barrier__free_unpacked(barrier, NULL);
    return true;
}

static void listing_resume(struct listing *listing)
{
    if (listing_send_open(listing) || listing_send_job(listing) || listing_send_ended(listing))
        return;
    Muster__Reply reply = MUSTER__REPLY__INIT;
    reply.state_dir = (char *)listing->connection->core->config->state_dir;
    connection_reply(listing->connection, &reply, -1);
}

static void listing_start(struct listing *listing, struct connection *connection,
                          const Muster__Status *status, bool is_of_all_users)
{
    *listing = (struct listing){ .connection = connection,
                                 .newest = process_newest(),
                                 .is_of_all_users = is_of_all_users,
                                 .with_watched = status->with_watched,
                                 .with_stacks = status->with_stacks,
                                 .history = status->history,
                                 .last_ended = status->with_ended ? 0 : UINT64_MAX };
    snprintf(listing->job, sizeof listing->job, "%s", status->job);
    if (status->with_watched)
        jobs_sample(connection->core);
    cursor_open(&listing->cursor, connection->core);
    listing_resume(listing);
}

struct session {
    struct connection connection; /* First, so that handlers can cast it to the session. */
    struct server *server;
    struct ucred peer;
    struct seat_ref ref;
    struct write_waiter saving;
    Muster__Opened opened;
    bool owes_opened, has_segment;
    struct canvass *canvass; /* Or NULL. */
    struct listing listing;
    struct monitor monitor;
};

/* All users or groups that the daemon's user namespace does not map appear under one id. Returns
 * that id, or -1 if everyone is mapped. `kind` is "uid" or "gid". */
static int64_t unmapped_id(const char *kind)
{
    char path[64], map[128] = "", id[16] = "65534";
    snprintf(path, sizeof path, "/proc/self/%s_map", kind);
    FILE *file = fopen(path, "re");
    if (!file)
        return -1;
    bool maps_all = fgets(map, sizeof map, file) && strstr(map, " 4294967295");
    fclose(file);
    snprintf(path, sizeof path, "/proc/sys/kernel/overflow%s", kind);
    if ((file = fopen(path, "re"))) {
        (void)!fgets(id, sizeof id, file);
        fclose(file);
    }
    return maps_all ? -1 : strtol(id, NULL, 10);
}

void sessions_init(struct server *server)
{
    server->unmapped_uid = unmapped_id("uid");
    server->unmapped_gid = unmapped_id("gid");
}

static bool peer_is_in_group(const struct session *session, gid_t gid)
{
    /* SO_PEERGROUPS gives the groups that the client had when it connected. The first call only
     * gets the size of that list. */
    int socket = session->connection.socket;
    socklen_t size = 0;
    getsockopt(socket, SOL_SOCKET, SO_PEERGROUPS, NULL, &size);
    gid_t *groups = size ? malloc(size) : NULL;
    bool is_member = session->peer.gid == gid;
    if (groups && getsockopt(socket, SOL_SOCKET, SO_PEERGROUPS, groups, &size) == 0)
        for (size_t i = 0; i < size / sizeof *groups; i++)
            is_member |= groups[i] == gid;
    free(groups);
    return is_member;
}

static bool peer_is_administrator(const struct session *session)
{
    const struct config *config = session->connection.core->config;
    return session->peer.uid == 0 ||
           (config->admin_group[0] && config->admin_gid != session->server->unmapped_gid &&
            peer_is_in_group(session, config->admin_gid));
}

/* Each serve_ function returns true if it has replied. Otherwise the outcome is the reply. */

static void opened_send(struct session *session)
{
    const struct barrier *barrier = session->ref.barrier;
    Muster__Reply reply = MUSTER__REPLY__INIT;
    session->owes_opened = false;
    reply.code = barrier ? MUSTER_OK : MUSTER_PENDING;
    reply.body_case = MUSTER__REPLY__BODY_OPENED;
    reply.opened = &session->opened;
    connection_reply(&session->connection, &reply,
                     barrier && !session->has_segment ? barrier->segment.fd : -1);
}

static void on_saved(struct write_waiter *waiter)
{
    struct session *session = (void *)((char *)waiter - offsetof(struct session, saving));
    connection_resume(&session->connection);
}

static bool serve_open(struct session *session, const Muster__Open *open, struct outcome *outcome)
{
    struct connection *connection = &session->connection;
    struct core *core = session->connection.core;
    if (session->ref.barrier)
        return refuse(outcome, MUSTER_E_INVALID,
                      "this connection has a barrier open already; use one connection for each");
    struct requester requester = { .account = connection->account,
                                   .process = process_identify(session->peer.pid),
                                   .ref = &session->ref };
    if (!admission_open(core, &requester, open, &connection->reader.fd, outcome)) {
        if (open->watch)
            monitor_hear_refusal(core, session->peer.uid, open->watch->monitor, outcome->message);
        return false;
    }
    uint64_t timeout_ms = admission_timeout_ms(core, open);
    struct segment *segment = &session->ref.barrier->segment;
    const char *reason = open->watch ? NULL
                                     : script_ranks_record(core, session->peer.uid,
                                                           requester.process, open, timeout_ms);
    if (reason)
        verdict_abort(segment, verdict_daemon(segment), reason);
    registry_wake(core);

    muster__opened__init(&session->opened);
    session->opened.incarnation = session->ref.barrier->incarnation;
    session->opened.keeps_apart = true;
    session->opened.pid = (uint32_t)session->peer.pid;
    session->opened.timeout_ms = timeout_ms;
    session->has_segment = open->incarnation != 0;
    /* The reply waits until the seat is in a state file, so that a restarted daemon knows who has
     * the segment. */
    session->saving.done = on_saved;
    session->owes_opened =
        !open->watch && state_files_await(&core->state_files, session->peer.uid, &session->saving);
    if (session->owes_opened)
        connection_pause(connection);
    else
        opened_send(session);
    return true;
}

static bool session_is_seated(const struct session *session, struct outcome *outcome)
{
    return session->ref.barrier ||
           refuse(outcome, MUSTER_E_INVALID, "this connection has no barrier open; open one first");
}

static bool serve_withdraw(struct session *session, struct outcome *outcome)
{
    struct barrier *barrier = session->ref.barrier;
    if (!session_is_seated(session, outcome))
        return false;
    if (!barrier_withdraw(&session->ref))
        return refuse(outcome, MUSTER_E_INVALID,
                      "this rank is using the barrier already; close it instead");
    if (barrier_count_seats(barrier).unused == shape_local_seats(&barrier->shape))
        registry_remove(barrier);
    else
        state_save_barrier(barrier);
    return false;
}

static bool serve_share(struct session *session, struct outcome *outcome)
{
    struct connection *connection = &session->connection;
    if (!session_is_seated(session, outcome) ||
        !account_has_room(connection->account, (struct usage){ .descriptors = 1 }, outcome))
        return false;
    if (connection->reader.fd < 0)
        return refuse(outcome, MUSTER_E_INVALID, "Share came without its inbox's descriptor");
    barrier_keep_inbox(session->ref.barrier, session->ref.seat, connection->reader.fd);
    connection->reader.fd = -1;
    return false;
}

static bool serve_fetch(struct session *session, const Muster__Fetch *fetch,
                        struct outcome *outcome)
{
    if (!session_is_seated(session, outcome))
        return false;
    const struct barrier *barrier = session->ref.barrier;
    if (fetch->rank >= barrier->shape.seats)
        return refuse(outcome, MUSTER_E_INVALID, "rank %u is out of range for %u ranks",
                      fetch->rank, barrier->shape.seats);
    if (barrier->seat[fetch->rank].inbox_fd >= 0) {
        Muster__Reply reply = MUSTER__REPLY__INIT;
        connection_reply(&session->connection, &reply, barrier->seat[fetch->rank].inbox_fd);
        return true;
    }
    muster_code gone = seat_state_failure(barrier_seat_state(barrier, fetch->rank));
    if (gone != MUSTER_OK)
        return refuse(outcome, gone, "rank %u is gone, and musterd has no inbox of it",
                      fetch->rank);
    return refuse(outcome, MUSTER_PENDING, "rank %u has not shared its inbox yet", fetch->rank);
}

static bool serve_status(struct session *session, const Muster__Status *status,
                         struct outcome *outcome)
{
    if (strlen(status->job) > LIMIT_NAME)
        return refuse(outcome, MUSTER_E_LIMIT, "no job's name is longer than %d bytes", LIMIT_NAME);
    listing_start(&session->listing, &session->connection, status, peer_is_administrator(session));
    return true;
}

static bool serve_abort(struct session *session, const Muster__Abort *abort,
                        struct outcome *outcome)
{
    struct core *core = session->connection.core;
    uid_t uid = abort->has_uid ? abort->uid : session->peer.uid;
    if (uid != session->peer.uid && !peer_is_administrator(session))
        return refuse(outcome, MUSTER_E_DENIED,
                      "only root and musterd's admin_group may abort another user's barriers");
    if (strlen(abort->reason) > LIMIT_REASON)
        return refuse(outcome, MUSTER_E_LIMIT, "the reason has %zu bytes; shorten it to at most %d",
                      strlen(abort->reason), LIMIT_REASON);

    bool has_found = script_ranks_abort(core, uid, abort, false);
    has_found |= registry_abort(core, uid, abort, NULL, outcome);
    if (!has_found)
        refuse(outcome, MUSTER_E_INVALID,
               "uid %u has no open barrier %.255s/%.255s; see 'muster status'", uid, abort->job,
               abort->name[0] ? abort->name : "*");
    return false;
}

static bool serve_metrics(struct session *session, struct outcome *outcome)
{
    Muster__Reply reply = MUSTER__REPLY__INIT;
    reply.body_case = MUSTER__REPLY__BODY_METRICS;
    reply.metrics = metrics_text(session->server);
    if (!reply.metrics)
        return refuse_for_memory(outcome);
    connection_reply(&session->connection, &reply, -1);
    free(reply.metrics);
    return true;
}

static bool serve_ancestor(struct session *session, const Muster__Ancestor *ancestor)
{
    Muster__Reply reply = MUSTER__REPLY__INIT;
    reply.body_case = MUSTER__REPLY__BODY_PID;
    reply.pid = (uint32_t)process_ancestor(session->peer.pid, ancestor->program, 0);
    connection_reply(&session->connection, &reply, -1);
    return true;
}

static bool serve_probe(struct session *session, struct outcome *outcome)
{
    const struct core *core = session->connection.core;
    if (core->hooks)
        core->hooks->probe(core->cluster, outcome);
    return false;
}

static bool serve_canvass(struct session *session, const Muster__Canvass *asked,
                          struct outcome *outcome)
{
    if (asked->uid != session->peer.uid && !peer_is_administrator(session))
        return refuse(outcome, MUSTER_E_DENIED,
                      "only root and musterd's admin_group may see another user's barriers");
    const struct core *core = session->connection.core;
    if (!core->hooks)
        return refuse(outcome, MUSTER_E_UNSUPPORTED, "%s", core->no_cluster_reason);
    if (session->canvass)
        core->hooks->canvass_close(session->canvass);
    session->canvass = core->hooks->canvass_open(core->cluster, asked, session->peer.uid, outcome);
    return false;
}

static bool serve_collect(struct session *session, struct outcome *outcome)
{
    if (!session->canvass)
        return refuse(outcome, MUSTER_E_INVALID, "this connection has no Canvass; send one first");
    Muster__Reply reply = MUSTER__REPLY__INIT;
    reply.body_case = MUSTER__REPLY__BODY_PIECES;
    reply.pieces = session->connection.core->hooks->canvass_collect(session->canvass);
    connection_reply(&session->connection, &reply, -1);
    return true;
}

static bool serve_monitor(struct session *session, const Muster__Monitor *monitor,
                          struct outcome *outcome)
{
    Muster__Reply reply = MUSTER__REPLY__INIT;
    reply.body_case = MUSTER__REPLY__BODY_MONITORED;
    reply.monitored =
        monitor_serve(session->connection.core, &session->monitor, session->peer.uid, monitor);
    if (!reply.monitored)
        return refuse_for_memory(outcome);
    const struct core *core = session->connection.core;
    reply.monitored->is_last = session->server->options.is_for_job && !monitors_have_command(core);
    reply.monitored->must_stay = reply.monitored->is_last && core_is_needed(core);
    connection_reply(&session->connection, &reply, -1);
    free(reply.monitored);
    return true;
}

static bool serve(struct session *session, const Muster__Request *request, struct outcome *outcome)
{
    if (request->version != PROTOCOL_VERSION)
        return refuse(outcome, MUSTER_E_UNSUPPORTED,
                      "the client speaks version %u of the protocol, and musterd version %d; "
                      "upgrade the older one",
                      request->version, PROTOCOL_VERSION);
    switch (request->body_case) {
    case MUSTER__REQUEST__BODY_OPEN:
        return serve_open(session, request->open, outcome);
    case MUSTER__REQUEST__BODY_WITHDRAW:
        return serve_withdraw(session, outcome);
    case MUSTER__REQUEST__BODY_SHARE:
        return serve_share(session, outcome);
    case MUSTER__REQUEST__BODY_FETCH:
        return serve_fetch(session, request->fetch, outcome);
    case MUSTER__REQUEST__BODY_STATUS:
        return serve_status(session, request->status, outcome);
    case MUSTER__REQUEST__BODY_ABORT:
        return serve_abort(session, request->abort, outcome);
    case MUSTER__REQUEST__BODY_METRICS:
        return serve_metrics(session, outcome);
    case MUSTER__REQUEST__BODY_ANCESTOR:
        return serve_ancestor(session, request->ancestor);
    case MUSTER__REQUEST__BODY_PROBE:
        return serve_probe(session, outcome);
    case MUSTER__REQUEST__BODY_CANVASS:
        return serve_canvass(session, request->canvass, outcome);
    case MUSTER__REQUEST__BODY_COLLECT:
        return serve_collect(session, outcome);
    case MUSTER__REQUEST__BODY_MONITOR:
        return serve_monitor(session, request->monitor, outcome);
    case MUSTER__REQUEST__BODY_STACK:
        jobs_take_stack(session->connection.core, session->peer.uid, request->stack);
        return false;
    default:
        return refuse(outcome, MUSTER_E_UNSUPPORTED,
                      "musterd " MUSTER_VERSION " does not know this request; upgrade it");
    }
}

static void on_request(struct connection *connection, const Muster__Request *request)
{
    struct outcome outcome = { .code = MUSTER_OK };
    if (!serve((struct session *)connection, request, &outcome))
        connection_reply_outcome(connection, &outcome);
}

static void on_resume(struct connection *connection)
{
    struct session *session = (struct session *)connection;
    if (session->owes_opened)
        opened_send(session);
    else
        listing_resume(&session->listing);
}

static void on_closed(struct connection *connection)
{
    struct session *session = (struct session *)connection;
    struct barrier *barrier = session->ref.barrier;
    cursor_close(&session->listing.cursor);
    if (session->canvass)
        connection->core->hooks->canvass_close(session->canvass);
    write_waiter_cancel(&session->saving);
    monitor_close(&session->monitor);
    if (barrier) {
        postmortem_record_hang_up(barrier, session->ref.seat, connection->socket);
        barrier_unseat(&session->ref);
        registry_review(barrier, NULL);
    }
    /* A scheduler kills what is left of a job, so its daemon ends with it, and in good order. */
    if (session->monitor.is_leaving && session->server->options.is_for_job &&
        LIST_EMPTY(&connection->core->monitors))
        uv_stop(connection->core->loop);
}

static void on_release(struct connection *connection)
{
    free(connection);
}

static bool session_admit(struct server *server, int socket, struct account *account,
                          const struct ucred *peer, struct outcome *outcome)
{
    static const struct connection_handlers handlers = {
        .request = on_request, .resume = on_resume, .closed = on_closed, .release = on_release
    };
    if (peer->uid == server->unmapped_uid)
        return refuse(
            outcome, MUSTER_E_DENIED,
            "musterd runs in a user namespace that does not map you, so it cannot tell you "
            "from other users; run it outside, or use a daemon of your own");
    if (!account_has_room(account, (struct usage){ .connections = 1, .descriptors = 1 }, outcome))
        return false;
    struct session *session = calloc(1, sizeof *session);
    if (!session ||
        !connection_start(&session->connection, &server->core, socket, account, &handlers)) {
        free(session);
        return refuse_for_memory(outcome);
    }
    session->server = server;
    session->peer = *peer;
    return true;
}

void session_start(struct server *server, int socket)
{
    const struct usage meanwhile = { .bytes = sizeof(struct session) };
    struct ucred peer;
    socklen_t size = sizeof peer;
    struct account *account = NULL;
    if (getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0)
        account = account_open(&server->core.accounts, peer.uid, meanwhile);
    if (!account) {
        close(socket);
        return;
    }
    struct outcome outcome;
    if (!session_admit(server, socket, account, &peer, &outcome)) {
        connection_reject(&server->core, socket, &outcome);
        account_hang_up(account, socket);
    }
    account_refund(account, meanwhile);
}
