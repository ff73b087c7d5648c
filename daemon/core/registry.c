/* All barriers by name and by age: adds them, samples them ten times a second, and ends them. */
#include <malloc.h>
#include <search.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#include "common/util/clock.h"
#include "common/util/text.h"
#include "daemon/core/jobs.h"
#include "daemon/core/log.h"

/* The incarnations of one name, oldest first. */
struct name_entry {
    struct barrier_name id; /* First, so that tsearch() can compare a bare name with an entry. */
    TAILQ_HEAD(incarnations, barrier) incarnations;
    char text[];
};

static int name_compare(const void *left, const void *right)
{
    const struct barrier_name *a = left;
    const struct barrier_name *b = right;
    if (a->uid != b->uid)
        return a->uid < b->uid ? -1 : 1;
    if (a->node != b->node)
        return a->node < b->node ? -1 : 1;
    int order = strcmp(a->job, b->job);
    return order ? order : strcmp(a->name, b->name);
}

static struct name_entry *name_entry_find(const struct core *core, const struct barrier_name *id)
{
    struct name_entry **found = tfind(id, &core->names, name_compare);
    return found ? *found : NULL;
}

static struct name_entry *name_entry_add(struct core *core, const struct barrier_name *id)
{
    size_t job_size = strlen(id->job) + 1;
    size_t name_size = strlen(id->name) + 1;
    struct name_entry *name_entry = malloc(sizeof *name_entry + job_size + name_size);
    if (!name_entry)
        return NULL;
    name_entry->id = *id;
    name_entry->id.job = memcpy(name_entry->text, id->job, job_size);
    name_entry->id.name = memcpy(name_entry->text + job_size, id->name, name_size);
    TAILQ_INIT(&name_entry->incarnations);
    if (tsearch(name_entry, &core->names, name_compare))
        return name_entry;
    free(name_entry);
    return NULL;
}

struct barrier *registry_oldest(const struct core *core, const struct barrier_name *id)
{
    struct name_entry *name_entry = name_entry_find(core, id);
    return name_entry ? TAILQ_FIRST(&name_entry->incarnations) : NULL;
}

struct barrier *registry_add(struct core *core, const struct barrier_name *id,
                             const struct segment_shape *shape, uint64_t incarnation)
{
    struct barrier *barrier = barrier_new(core, id->uid, shape);
    if (!barrier)
        return NULL;
    struct name_entry *name_entry = name_entry_find(core, id);
    name_entry = name_entry ? name_entry : name_entry_add(core, id);
    if (!name_entry) {
        barrier_free(barrier);
        return NULL;
    }
    barrier->name_entry = name_entry;
    barrier->id = &name_entry->id;
    barrier->incarnation = incarnation;

    struct barrier *older = TAILQ_LAST(&name_entry->incarnations, incarnations);
    while (older && older->incarnation > incarnation)
        older = TAILQ_PREV(older, incarnations, in_name);
    if (older)
        TAILQ_INSERT_AFTER(&name_entry->incarnations, older, barrier, in_name);
    else
        TAILQ_INSERT_HEAD(&name_entry->incarnations, barrier, in_name);
    TAILQ_INSERT_TAIL(&core->barriers, barrier, in_registry);
    return barrier;
}

static void verdict_review(struct barrier *barrier)
{
    const struct segment *segment = &barrier->segment;
    struct verdict verdict;
    char text[VERDICT_TEXT_SIZE];
    verdict_collect(segment, verdict_daemon(segment));
    if (barrier->incident_is_final || !verdict_read(segment, &verdict))
        return;
    bool is_new = !barrier->verdict_seen_ns;
    if (is_new)
        barrier->verdict_seen_ns = clock_monotonic_ns();
    incident_record_verdict(barrier, verdict.is_settled);
    if (!is_new)
        return;
    counters_add_code(barrier->core->counters.verdicts, verdict.code);
    struct log_event event = {
        "broken",          barrier->id->uid,           barrier->id->job,
        barrier->id->name, verdict.failure.generation, code_name(verdict.code)
    };
    log_barrier(&event, "uid %u: %s", barrier->id->uid,
                verdict_text(segment, &verdict, barrier->id->job, barrier->id->name, text));
}

/* Call it before a barrier that has stalled is freed. The user's other barriers may have broken
 * since their last review. This writes their incidents now, while those can still describe this
 * barrier as related. */
static void unseen_breaks_review(const struct barrier *barrier)
{
    for (struct barrier *other = TAILQ_FIRST(&barrier->core->barriers); other;
         other = TAILQ_NEXT(other, in_registry))
        if (other->account == barrier->account && other->stall.generation && !other->broken_ns)
            verdict_review(other);
}

void registry_remove(struct barrier *barrier)
{
    struct core *core = barrier->core;
    if (barrier->stall.generation)
        unseen_breaks_review(barrier);
    for (struct cursor *c = LIST_FIRST(&core->cursors); c; c = LIST_NEXT(c, link))
        if (c->next == barrier)
            c->next = TAILQ_NEXT(barrier, in_registry);
    if (barrier->watched)
        jobs_remove(barrier);
    ended_record(barrier);
    state_drop_barrier(barrier);
    TAILQ_REMOVE(&core->barriers, barrier, in_registry);
    struct name_entry *name_entry = barrier->name_entry;
    TAILQ_REMOVE(&name_entry->incarnations, barrier, in_name);
    if (TAILQ_EMPTY(&name_entry->incarnations)) {
        tdelete(name_entry, &core->names, name_compare);
        free(name_entry);
    }
    barrier_free(barrier);
}

/* Frees the barrier if it has no member, and returns whether it did. It reviews the barrier first,
 * since the last member may have closed only a moment ago. */
static bool barrier_evict(struct barrier *barrier)
{
    if (!registry_review(barrier, NULL))
        return true;
    if (!barrier->linger_until_ns || barrier->watched)
        return false;
    registry_remove(barrier);
    return true;
}

bool registry_make_room(struct core *core, struct account *account,
                        const struct segment_shape *shape, struct outcome *outcome)
{
    struct barrier *next = TAILQ_FIRST(&core->barriers);
    while (!account_has_room(account, barrier_cost(shape), outcome)) {
        bool has_freed = false;
        while (next && !has_freed) {
            struct barrier *barrier = next;
            next = TAILQ_NEXT(barrier, in_registry);
            has_freed = barrier->account == account && barrier_evict(barrier);
        }
        if (!has_freed)
            return false;
    }
    *outcome = (struct outcome){ .code = MUSTER_OK };
    return true;
}

static void members_review(struct barrier *barrier, const struct process *newest, uint64_t now_ns)
{
    bool has_changed = false;
    for (seat_id seat = 0; seat < shape_local_seats(&barrier->shape); seat++)
        has_changed |= barrier_review_seat(barrier, seat, now_ns);

    struct seat_counts counts = barrier_count_seats(barrier);
    if (counts.members) {
        if (has_changed)
            state_save_barrier(barrier);
        if (newest && !barrier->was_deserted)
            barrier->last_alive = *newest;
    } else {
        bool lingers = counts.unused && !barrier_is_recovering(barrier);
        barrier->was_deserted = true;
        barrier->ended_ns = clock_wall_ns();
        barrier->linger_until_ns = now_ns + (lingers ? barrier->first_timeout_ms * NS_PER_MS : 0);
        state_drop_barrier(barrier);
    }
    barrier_review_inboxes(barrier);
}

bool registry_review(struct barrier *barrier, const struct process *newest)
{
    uint64_t now_ns = clock_monotonic_ns();
    if (!barrier->linger_until_ns)
        members_review(barrier, newest, now_ns);
    /* A watched rank's log is kept until jobs_sample() ends its job. */
    if (barrier->watched) {
        barrier->awaits_statuses = postmortem_collect(barrier);
        return true;
    }
    /* The verdict is read after the members, since a rank sets its verdict before it goes. */
    if (!barrier_is_recovering(barrier)) {
        barrier->awaits_statuses = postmortem_collect(barrier);
        verdict_review(barrier);
        incident_record_postmortem(barrier);
    }
    if (!barrier->linger_until_ns || now_ns < barrier->linger_until_ns || barrier->awaits_statuses)
        return true;
    registry_remove(barrier);
    return false;
}

static void barrier_abort(struct barrier *barrier, const char *reason)
{
    struct snapshot now;
    verdict_abort(&barrier->segment, verdict_daemon(&barrier->segment), reason);
    snapshot_take(&barrier->segment, 0, &now);
    for (seat_id seat = 0; seat < barrier->shape.seats && !now.is_complete; seat++)
        if (barrier->seat[seat].claim == CLAIM_MEMBER)
            script_ranks_clear_abort(barrier->core, barrier->seat[seat].holder);
}

bool registry_abort(struct core *core, uid_t uid, const Muster__Abort *abort,
                    bool (*may_abort)(const struct barrier *, const Muster__Abort *),
                    struct outcome *outcome)
{
    bool has_found = false;
    struct cursor cursor;
    cursor_open(&cursor, core);
    for (struct barrier *barrier; (barrier = cursor_next(&cursor));) {
        if (barrier->watched || barrier->id->uid != uid || !abort->job[0] ||
            !job_is_wanted(abort->job, barrier->id->job, barrier->slurm_job) ||
            (may_abort && !may_abort(barrier, abort)) ||
            (abort->name[0] && strcmp(barrier->id->name, abort->name) != 0))
            continue;
        has_found = true;
        if (barrier_is_recovering(barrier))
            refuse(outcome, MUSTER_PENDING,
                   "musterd has restarted, and no rank of %s/%s has reconnected yet; try again",
                   barrier->id->job, barrier->id->name);
        else
            barrier_abort(barrier, abort->reason);
        registry_review(barrier, NULL);
    }
    return has_found;
}

void registry_save_again(struct core *core)
{
    for (struct barrier *barrier = TAILQ_FIRST(&core->barriers); barrier;
         barrier = TAILQ_NEXT(barrier, in_registry))
        if (barrier->state_file)
            state_save_barrier(barrier);
}

void cursor_open(struct cursor *cursor, struct core *core)
{
    *cursor = (struct cursor){ .next = TAILQ_FIRST(&core->barriers), .is_open = true };
    LIST_INSERT_HEAD(&core->cursors, cursor, link);
}

struct barrier *cursor_next(struct cursor *cursor)
{
    struct barrier *barrier = cursor->next;
    if (barrier)
        cursor->next = TAILQ_NEXT(barrier, in_registry);
    else
        cursor_close(cursor);
    return barrier;
}

void cursor_close(struct cursor *cursor)
{
    if (cursor->is_open)
        LIST_REMOVE(cursor, link);
    *cursor = (struct cursor){ 0 };
}

#define TICK_MS 100

/* Sampling very many barriers is cut into slices, with a rest after each. So requests are served in
 * between, and sampling never takes more than about a tenth of a core. */
#define SLICE_NS (2 * NS_PER_MS)
#define REST_PER_SLICE 10

bool registry_sample(struct barrier *barrier, const struct process *newest)
{
    if (!registry_review(barrier, newest))
        return false;
    if (!barrier_is_recovering(barrier) && !barrier->watched)
        progress_sample(barrier);
    return true;
}

/* The time until the next round of samples. If all barriers are deserted and await no exit status,
 * nothing can change until the first of them stops lingering. */
static uint64_t next_round_ms(const struct core *core)
{
    uint64_t now_ns = clock_monotonic_ns();
    uint64_t first_ns = UINT64_MAX;
    for (const struct barrier *barrier = TAILQ_FIRST(&core->barriers); barrier && first_ns;
         barrier = TAILQ_NEXT(barrier, in_registry))
        first_ns = barrier->awaits_statuses ? 0 : MIN(first_ns, barrier->linger_until_ns);
    return TICK_MS + (first_ns > now_ns ? (first_ns - now_ns) / NS_PER_MS : 0);
}

static void on_tick(uv_timer_t *timer)
{
    struct core *core = timer->data;
    uint64_t start_ns = clock_monotonic_ns();
    struct process newest = process_newest();
    if (!core->sample_cursor.is_open) {
        jobs_sample(core);
        if (core->hooks)
            core->hooks->tick(core->cluster);
        cursor_open(&core->sample_cursor, core);
    }

    for (struct barrier *barrier; (barrier = cursor_next(&core->sample_cursor));) {
        registry_sample(barrier, &newest);
        uint64_t spent_ns = clock_monotonic_ns() - start_ns;
        if (spent_ns > SLICE_NS) {
            uint64_t rest_ms = spent_ns * REST_PER_SLICE / NS_PER_MS;
            uv_timer_start(timer, on_tick, MIN(rest_ms, TICK_MS), 0);
            return;
        }
    }
    if (TAILQ_EMPTY(&core->barriers))
        malloc_trim(0);
    else
        uv_timer_start(timer, on_tick, next_round_ms(core), 0);
}

void registry_wake(struct core *core)
{
    bool is_due = uv_is_active((uv_handle_t *)&core->sample_timer) &&
                  uv_timer_get_due_in(&core->sample_timer) <= TICK_MS;
    if (!is_due && !TAILQ_EMPTY(&core->barriers))
        uv_timer_start(&core->sample_timer, on_tick, TICK_MS, 0);
}

int core_init(struct core *core, uv_loop_t *loop, const struct config *config)
{
    *core =
        (struct core){ .loop = loop, .config = config, .sample_timer.data = core, .host_name = "" };
    TAILQ_INIT(&core->barriers);
    TAILQ_INIT(&core->jobs);
    TAILQ_INIT(&core->ended.all);
    uv_timer_init(loop, &core->sample_timer);
    return accounts_init(&core->accounts, loop, config);
}

void core_start(struct core *core, int state_folder)
{
    incident_writer_init(&core->incident_writer, core->loop, core->config);
    state_files_init(&core->state_files, core->loop, state_folder);
    if (core->hooks)
        core->hooks->start(core->cluster);
    state_files_load(core, registry_add);

    struct cursor cursor;
    cursor_open(&cursor, core);
    for (struct barrier *barrier; (barrier = cursor_next(&cursor));)
        registry_review(barrier, NULL);
    registry_wake(core);
}

void core_finish(struct core *core)
{
    core->is_stopping = true;
    jobs_sample(core);
    for (struct barrier *barrier = TAILQ_FIRST(&core->barriers); barrier;
         barrier = TAILQ_NEXT(barrier, in_registry)) {
        if (barrier_is_recovering(barrier) || barrier->watched)
            continue;
        if (!barrier->linger_until_ns)
            members_review(barrier, NULL, clock_monotonic_ns());
        postmortem_collect(barrier);
        verdict_review(barrier);
        incident_record_postmortem(barrier);
    }
    if (core->hooks)
        core->hooks->finish(core->cluster);
    state_files_finish(&core->state_files);
    incident_writer_finish(&core->incident_writer);
}
