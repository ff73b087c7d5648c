/* Canvasses: a command asks all daemons for what they know, and they answer in pieces. Nothing here
 * waits. The client asks again for what has come, and decides when to stop. */
#include <stdlib.h>

#include "daemon/cluster/internal.h"
#include "daemon/core/jobs.h"

#define CANVASSES_PER_USER 16
/* The least time between one user's requests for parts, since every daemon receives each. */
#define CANVASS_PAUSE_NS (5 * NS_PER_MS)

#define PART_TASKS_PER_USER 64
#define REST_PER_WORK 10 /* Keeps the packing of parts to about a tenth of a core. */

/* Asking for parts */

/* One client's Canvass: its request to all daemons for their Parts of one barrier. */
struct canvass {
    LIST_ENTRY(canvass) link;
    struct cluster *cluster;
    uint64_t id; /* The id of the request. It is random, since it names the answer queue. */
    Muster__Canvass *asked; /* Owned. */
    uid_t asker;
    bool is_sent;    /* The request has been sent. */
    bool is_calling; /* A call awaits the store's reply, so the canvass must not be freed. */
    bool is_closed;
    Muster__Pieces *arrived; /* Taken from the queue, but not yet given to the client. Or NULL. */
    Muster__Pieces *given;   /* What the last Collect gave, or NULL. */
    Muster__Pieces nothing;  /* The reply to a Collect when no piece has arrived. */
    char refusal[128];       /* The error with which the store refused a call, if it did. */
};

/* The caller frees the copy with muster__canvass__free_unpacked(). NULL: out of memory, or it is
 * larger than any client's. */
static Muster__Canvass *canvass_message_copy(const Muster__Canvass *asked)
{
    uint8_t bytes[LIMIT_REQUEST_BYTES];
    if (muster__canvass__get_packed_size(asked) > sizeof bytes)
        return NULL;
    return muster__canvass__unpack(NULL, muster__canvass__pack(asked, bytes), bytes);
}

struct canvass *canvass_open(struct cluster *cluster, const Muster__Canvass *asked, uid_t asker,
                             struct outcome *outcome)
{
    /* Gives up on a dead connection to the store first. That frees the closed canvasses which still
     * await its replies, so that they do not count against the limit. */
    store_poll(&cluster->store);
    unsigned count = 0;
    for (struct canvass *other = LIST_FIRST(&cluster->canvasses); other;
         other = LIST_NEXT(other, link))
        count += other->asker == asker;
    if (count >= CANVASSES_PER_USER) {
        refuse(outcome, MUSTER_E_LIMIT, "%d of your commands are asking other hosts; try again",
               CANVASSES_PER_USER);
        return NULL;
    }
    struct canvass *canvass = calloc(1, sizeof *canvass);
    if (!canvass || uv_random(NULL, NULL, &canvass->id, sizeof canvass->id, 0, NULL) ||
        !(canvass->asked = canvass_message_copy(asked))) {
        free(canvass);
        refuse_for_memory(outcome);
        return NULL;
    }
    canvass->cluster = cluster;
    canvass->asker = asker;
    muster__pieces__init(&canvass->nothing);
    LIST_INSERT_HEAD(&cluster->canvasses, canvass, link);
    return canvass;
}

static void canvass_free(struct canvass *canvass)
{
    LIST_REMOVE(canvass, link);
    muster__pieces__free_unpacked(canvass->arrived, NULL);
    muster__pieces__free_unpacked(canvass->given, NULL);
    muster__canvass__free_unpacked(canvass->asked, NULL);
    free(canvass);
}

/* Unpacks the answers that came from an answer queue, each of which holds one piece of a host's
 * packed Part. Skips malformed answers. The caller frees the result with
 * muster__pieces__free_unpacked(). NULL: out of memory. */
static Muster__Pieces *pieces_unpack(const redisReply *list)
{
    size_t count = MIN(list->elements, PIECES_AT_ONCE);
    Muster__Pieces *all = malloc(sizeof *all);
    if (!all)
        return NULL;
    muster__pieces__init(all);
    all->pieces = calloc(count, sizeof(Muster__Piece *));
    for (size_t i = 0; all->pieces && i < count; i++) {
        const redisReply *item = list->element[i];
        if (item->type != REDIS_REPLY_STRING || item->len >= 2 * (size_t)PIECE_BYTES)
            continue;
        Muster__HostAnswer *answer =
            muster__host_answer__unpack(NULL, item->len, (uint8_t *)item->str);
        if (answer && answer->body_case == MUSTER__HOST_ANSWER__BODY_PART) {
            all->pieces[all->n_pieces++] = answer->part;
            answer->part = NULL;
        }
        muster__host_answer__free_unpacked(answer, NULL);
    }
    return all;
}

static void on_canvass_reply(redisAsyncContext *context, void *raw, void *data)
{
    struct canvass *canvass = data;
    const redisReply *reply = store_any_reply(context, raw);
    canvass->is_calling = false;
    if (canvass->is_closed)
        canvass_free(canvass);
    else if (reply && reply->type == REDIS_REPLY_ERROR)
        snprintf(canvass->refusal, sizeof canvass->refusal, "%s", reply->str);
    else if (reply && reply->type == REDIS_REPLY_INTEGER)
        canvass->nothing.daemons = (uint32_t)reply->integer;
    else if (reply && reply->type == REDIS_REPLY_ARRAY && reply->elements)
        canvass->arrived = pieces_unpack(reply);
}

static void canvass_send(struct canvass *canvass)
{
    uint64_t *sent_ns = &canvass->cluster->canvass_sent_ns[canvass->asker % CANVASS_PAUSE_SLOTS];
    if (clock_monotonic_ns() - *sent_ns < CANVASS_PAUSE_NS)
        return;
    *sent_ns = clock_monotonic_ns();
    Muster__HostRequest request = MUSTER__HOST_REQUEST__INIT;
    request.id = canvass->id;
    request.body_case = MUSTER__HOST_REQUEST__BODY_PART;
    request.part = canvass->asked;
    canvass->is_sent = canvass->is_calling =
        request_broadcast(&canvass->cluster->store, &request, on_canvass_reply, canvass);
}

Muster__Pieces *canvass_collect(struct canvass *canvass)
{
    struct store *store = &canvass->cluster->store;
    store_poll(store); /* If no proxy runs, nothing else connects to the store. */
    muster__pieces__free_unpacked(canvass->given, NULL);
    canvass->given = canvass->arrived;
    canvass->arrived = NULL;
    if (!canvass->is_calling && canvass->is_sent)
        canvass->is_calling = answers_dequeue(store, canvass->id, on_canvass_reply, canvass);
    else if (!canvass->is_calling)
        canvass_send(canvass);
    canvass->nothing.trouble = store->error[0] ? store->error : canvass->refusal;
    return canvass->given ? canvass->given : &canvass->nothing;
}

void canvass_close(struct canvass *canvass)
{
    if (canvass->is_sent)
        answer_queue_delete(&canvass->cluster->store, canvass->id);
    canvass->is_closed = true;
    if (!canvass->is_calling)
        canvass_free(canvass);
}

/* Answering with parts. Only one piece is under way at a time, so that the barriers' own calls
 * never wait behind a whole Part. */

/* The track with only `rows` rows from row `first` on, and only its newest `marks` marks. */
static Muster__Track track_cut(Muster__Track track, size_t first, size_t rows, size_t marks)
{
    if (rows) {
        track.stamps += first;
        track.times_ns += first;
        track.sites += first;
        track.clock_errors_us += first;
    }
    track.n_stamps = track.n_times_ns = track.n_sites = track.n_clock_errors_us = rows;
    if (track.n_marks > marks) {
        track.marks += track.n_marks - marks;
        track.n_marks = marks;
    }
    return track;
}

/* Packs the part with only as much of its history as was asked for. The caller frees the bytes.
 * NULL: out of memory. */
static uint8_t *part_pack(Muster__Part part, const Muster__Canvass *asked, size_t *size)
{
    Muster__History history;
    Muster__Track track[LIMIT_SEATS];
    Muster__Track *tracks[LIMIT_SEATS];
    if (part.history && asked->generations) {
        history = *part.history;
        size_t end = history.n_generations;
        while (end && asked->until_generation &&
               history.generations[end - 1] > asked->until_generation)
            end--;
        size_t rows = MIN(end, asked->generations), first = end - rows;
        if (rows) {
            history.generations += first;
            history.channels += first;
            history.releases += first;
        }
        history.n_generations = history.n_channels = history.n_releases = rows;
        for (size_t i = 0; i < history.n_tracks; i++) {
            track[i] = track_cut(*history.tracks[i], first, rows, asked->marks);
            tracks[i] = &track[i];
        }
        history.tracks = tracks;
        part.history = &history;
    } else {
        part.history = NULL;
    }
    *size = muster__part__get_packed_size(&part);
    uint8_t *bytes = malloc(*size + 1);
    if (bytes)
        muster__part__pack(&part, bytes);
    return bytes;
}

static const struct ended_barrier *ended_find(struct core *core, const struct part_task *task)
{
    const struct ended_barrier *entry = ended_after(&core->ended, 0);
    while (entry && (entry->incarnation != task->incarnation || entry->uid != task->asked->uid ||
                     entry->is_job != (task->asked->job_hash != 0)))
        entry = TAILQ_NEXT(entry, link);
    return entry;
}

/* Packs the Part of the incarnation that `task` names, whether that is still open or has ended. The
 * caller frees the bytes. NULL if the incarnation is no longer known, or for lack of memory. */
static uint8_t *part_make(struct core *core, const struct part_task *task, size_t *size)
{
    uint8_t *bytes = NULL;
    struct barrier *barrier = TAILQ_FIRST(&core->barriers);
    while (barrier &&
           (barrier->incarnation != task->incarnation || barrier->id->uid != task->asked->uid))
        barrier = TAILQ_NEXT(barrier, in_registry);
    if (barrier && registry_sample(barrier, NULL)) {
        Muster__Barrier *report =
            report_new(barrier, task->asked->generations ? SIZE_MAX : 0, NULL);
        if (report) {
            bytes = part_pack(*report->part, task->asked, size);
            report_free(report);
        }
        return bytes;
    }
    const struct ended_barrier *entry = ended_find(core, task);
    Muster__Barrier *ended =
        entry ? muster__barrier__unpack(NULL, entry->size, entry->packed) : NULL;
    if (ended)
        bytes = part_pack(*ended->part, task->asked, size);
    muster__barrier__free_unpacked(ended, NULL);
    return bytes;
}

static uint8_t *watched_pack(const Muster__WatchedJob *report, size_t *size)
{
    uint8_t *bytes = report ? malloc(muster__watched_job__get_packed_size(report) + 1) : NULL;
    if (bytes)
        *size = muster__watched_job__pack(report, bytes);
    return bytes;
}

/* As part_make(), for a watched job. */
static uint8_t *watched_make(struct core *core, const struct part_task *task, size_t *size)
{
    jobs_sample(core);
    const struct job *open = TAILQ_FIRST(&core->jobs);
    while (open && (open->incarnation != task->incarnation || open->uid != task->asked->uid))
        open = TAILQ_NEXT(open, link);
    if (open) {
        Muster__WatchedJob *report = job_report_new(open, task->asked->generations);
        uint8_t *bytes = watched_pack(report, size);
        if (report)
            job_report_free(report);
        return bytes;
    }
    const struct ended_barrier *entry = ended_find(core, task);
    Muster__WatchedJob *ended = entry ? job_report_of_ended(entry, task->asked->generations) : NULL;
    uint8_t *bytes = watched_pack(ended, size);
    muster__watched_job__free_unpacked(ended, NULL);
    return bytes;
}

static bool is_survey(const Muster__Canvass *asked)
{
    return asked->status || asked->abort;
}

static uint8_t *task_answer(struct cluster *cluster, const struct part_task *task, size_t *size)
{
    if (is_survey(task->asked))
        return survey_answer(cluster, task->asked, size);
    return (task->asked->job_hash ? watched_make : part_make)(cluster->core, task, size);
}

static void on_task_due(uv_timer_t *timer);
static void on_piece_queued(redisAsyncContext *context, void *raw, void *data);

static void task_schedule(struct responder *responder)
{
    uint64_t now_ns = clock_monotonic_ns();
    uint64_t rest_ns = MAX(responder->rest_until_ns, now_ns) - now_ns;
    uv_timer_start(&responder->timer, on_task_due, rest_ns / NS_PER_MS, 0);
}

static void task_end(struct responder *responder)
{
    free(responder->part);
    responder->part = NULL;
    muster__canvass__free_unpacked(responder->tasks[responder->first].asked, NULL);
    responder->first = (responder->first + 1) % PART_TASKS;
    if (--responder->count)
        task_schedule(responder);
}

static bool piece_send(struct cluster *cluster)
{
    struct responder *responder = &cluster->responder;
    const struct part_task *task = &responder->tasks[responder->first];
    Muster__Piece piece = MUSTER__PIECE__INIT;
    piece.sender = cluster->store.daemon_id ^ task->incarnation;
    piece.size = (uint32_t)responder->size;
    piece.offset = (uint32_t)responder->sent;
    piece.data.data = responder->part + responder->sent;
    piece.data.len = MIN(responder->size - responder->sent, PIECE_BYTES);
    responder->sent += piece.data.len;

    Muster__HostAnswer answer = MUSTER__HOST_ANSWER__INIT;
    answer.id = task->id;
    answer.body_case = MUSTER__HOST_ANSWER__BODY_PART;
    answer.part = &piece;
    return answer_enqueue(&cluster->store, &answer, on_piece_queued, cluster);
}

static void on_piece_queued(redisAsyncContext *context, void *raw, void *data)
{
    struct cluster *cluster = data;
    struct responder *responder = &cluster->responder;
    const redisReply *reply = store_any_reply(context, raw);
    bool is_wanted = reply && reply->type == REDIS_REPLY_INTEGER && reply->integer;
    if (!is_wanted || responder->sent == responder->size || !piece_send(cluster))
        task_end(responder);
}

static void on_task_due(uv_timer_t *timer)
{
    struct cluster *cluster = timer->data;
    struct responder *responder = &cluster->responder;
    const struct part_task *task = &responder->tasks[responder->first];
    uint64_t start_ns = clock_monotonic_ns(), worked_ns = clock_read_ns(CLOCK_THREAD_CPUTIME_ID);
    if (start_ns - task->received_ns < ANSWER_QUEUE_KEEP_MS * NS_PER_MS)
        responder->part = task_answer(cluster, task, &responder->size);
    responder->sent = 0;
    worked_ns = clock_read_ns(CLOCK_THREAD_CPUTIME_ID) - worked_ns;
    responder->rest_until_ns = start_ns + worked_ns * REST_PER_WORK;
    if (!responder->part || !piece_send(cluster))
        task_end(responder);
}

/* Queues a part_task, if the user has room for one more. */
static void task_queue(struct responder *responder, const Muster__HostRequest *request,
                       uint64_t incarnation)
{
    size_t own = 0;
    for (size_t i = 0; i < responder->count; i++)
        own +=
            responder->tasks[(responder->first + i) % PART_TASKS].asked->uid == request->part->uid;
    Muster__Canvass *asked = responder->count < PART_TASKS && own < PART_TASKS_PER_USER
                                 ? canvass_message_copy(request->part)
                                 : NULL;
    if (!asked)
        return;
    responder->tasks[(responder->first + responder->count) % PART_TASKS] =
        (struct part_task){ request->id, asked, incarnation, clock_monotonic_ns() };
    if (!responder->count++)
        task_schedule(responder);
}

/* The same, if the request is for this incarnation. */
static void task_add(struct responder *responder, const Muster__HostRequest *request, uid_t uid,
                     uint64_t group, uint64_t incarnation)
{
    const Muster__Canvass *asked = request->part;
    if (group && group == (asked->job_hash ? asked->job_hash : asked->party) && uid == asked->uid &&
        incarnation != asked->known_incarnation)
        task_queue(responder, request, incarnation);
}

/* One request can match several incarnations, since containers can make one daemon serve several
 * nodes of a job. */
void part_request_receive(struct cluster *cluster, const Muster__HostRequest *request)
{
    struct core *core = cluster->core;
    if (is_survey(request->part)) {
        task_queue(&cluster->responder, request, 0);
        return;
    }
    bool is_for_job = request->part->job_hash != 0;
    jobs_hear_canvass(core, request->part);
    for (const struct job *job = TAILQ_FIRST(&core->jobs); job && is_for_job;
         job = TAILQ_NEXT(job, link))
        task_add(&cluster->responder, request, job->uid, job_hash_of(job->name), job->incarnation);
    for (const struct barrier *barrier = TAILQ_FIRST(&core->barriers); barrier && !is_for_job;
         barrier = TAILQ_NEXT(barrier, in_registry))
        if (barrier->proxy)
            task_add(&cluster->responder, request, barrier->id->uid, group_id(barrier->proxy),
                     barrier->incarnation);
    for (const struct ended_barrier *entry = ended_after(&core->ended, 0); entry;
         entry = TAILQ_NEXT(entry, link))
        if (entry->is_job == is_for_job)
            task_add(&cluster->responder, request, entry->uid,
                     is_for_job ? job_hash_of(entry->job) : entry->group_id, entry->incarnation);
}
