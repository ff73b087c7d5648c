/* All barriers by name and by age: adds them, samples them ten times a second, and ends them. */
#include <malloc.h>
#include <search.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#include "common/shm/shm.h"
#include "common/util/clock.h"
#include "common/util/text.h"
#include "daemon/core/core.h"
#include "daemon/core/log.h"

/* The incarnations of one name, oldest first. */
struct name_entry {
    struct barrier_name id; /* First, so that a name serves as the key. */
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

static struct name_entry *name_entry_find(const struct registry *registry,
                                          const struct barrier_name *id)
{
    struct name_entry **found = tfind(id, &registry->names, name_compare);
    return found ? *found : NULL;
}

static struct name_entry *name_entry_add(struct registry *registry, const struct barrier_name *id)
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
    if (tsearch(name_entry, &registry->names, name_compare))
        return name_entry;
    free(name_entry);
    return NULL;
}

struct barrier *registry_oldest(const struct registry *registry, const struct barrier_name *id)
{
    struct name_entry *name_entry = name_entry_find(registry, id);
    return name_entry ? TAILQ_FIRST(&name_entry->incarnations) : NULL;
}

struct barrier *registry_add(struct registry *registry, const struct barrier_name *id,
                             const struct segment_shape *shape, uint64_t incarnation)
{
    struct barrier *barrier = barrier_new(registry->accounts, id->uid, shape);
    if (!barrier)
        return NULL;
    struct name_entry *name_entry = name_entry_find(registry, id);
    name_entry = name_entry ? name_entry : name_entry_add(registry, id);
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
    TAILQ_INSERT_TAIL(&registry->all, barrier, in_registry);
    return barrier;
}

static void verdict_review(struct registry *registry, struct barrier *barrier)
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
    incident_record_verdict(&registry->incidents, barrier, verdict.is_settled,
                            TAILQ_FIRST(&registry->all));
    if (!is_new)
        return;
    counters_code(counters.verdicts, verdict.code);
    struct log_event event = {
        "broken",          barrier->id->uid,           barrier->id->job,
        barrier->id->name, verdict.failure.generation, code_name(verdict.code)
    };
    log_barrier(&event, "uid %u: %s", barrier->id->uid,
                verdict_text(segment, &verdict, barrier->id->job, barrier->id->name, text));
}

/* The incident of a break that has not been seen yet may need this barrier's stall. */
static void unseen_breaks_review(struct registry *registry, const struct barrier *barrier)
{
    for (struct barrier *other = TAILQ_FIRST(&registry->all); other;
         other = TAILQ_NEXT(other, in_registry))
        if (other->account == barrier->account && other->stall.generation && !other->broken_ns)
            verdict_review(registry, other);
}

void registry_remove(struct registry *registry, struct barrier *barrier)
{
    if (barrier->stall.generation)
        unseen_breaks_review(registry, barrier);
    for (struct cursor *c = LIST_FIRST(&registry->cursors); c; c = LIST_NEXT(c, link))
        if (c->next == barrier)
            c->next = TAILQ_NEXT(barrier, in_registry);
    ended_record(&registry->incidents, barrier);
    notes_remove(barrier);
    TAILQ_REMOVE(&registry->all, barrier, in_registry);
    struct name_entry *name_entry = barrier->name_entry;
    TAILQ_REMOVE(&name_entry->incarnations, barrier, in_name);
    if (TAILQ_EMPTY(&name_entry->incarnations)) {
        tdelete(name_entry, &registry->names, name_compare);
        free(name_entry);
    }
    barrier_free(barrier);
}

/* Frees the barrier if it has no member. Its last may have closed only a moment ago. */
static bool barrier_evict(struct registry *registry, struct barrier *barrier)
{
    if (!registry_review(registry, barrier, NULL))
        return true;
    if (!barrier->linger_until_ns)
        return false;
    registry_remove(registry, barrier);
    return true;
}

bool registry_make_room(struct registry *registry, struct account *account,
                        const struct segment_shape *shape, struct outcome *outcome)
{
    struct barrier *next = TAILQ_FIRST(&registry->all);
    while (!account_has_room(account, barrier_cost(shape), outcome)) {
        bool has_freed = false;
        while (next && !has_freed) {
            struct barrier *barrier = next;
            next = TAILQ_NEXT(barrier, in_registry);
            has_freed = barrier->account == account && barrier_evict(registry, barrier);
        }
        if (!has_freed)
            return false;
    }
    *outcome = (struct outcome){ .code = MUSTER_OK };
    return true;
}

static void members_review(struct registry *registry, struct barrier *barrier,
                           const struct process *newest, uint64_t now_ns)
{
    bool has_changed = false;
    for (seat_id seat = 0; seat < shape_local_seats(&barrier->shape); seat++)
        has_changed |= barrier_review_seat(barrier, seat, now_ns);

    struct seat_counts counts = barrier_count_seats(barrier);
    if (counts.members) {
        if (has_changed)
            notes_write(&registry->notes, barrier);
        if (newest && !barrier->was_deserted)
            barrier->last_alive = *newest;
    } else {
        bool lingers = counts.unused && !barrier_is_recovering(barrier);
        barrier->was_deserted = true;
        barrier->ended_ns = clock_wall_ns();
        barrier->linger_until_ns = now_ns + (lingers ? barrier->timeout_ms * NS_PER_MS : 0);
        notes_remove(barrier);
    }
    barrier_review_inboxes(barrier);
}

bool registry_review(struct registry *registry, struct barrier *barrier,
                     const struct process *newest)
{
    uint64_t now_ns = clock_monotonic_ns();
    if (!barrier->linger_until_ns)
        members_review(registry, barrier, newest, now_ns);
    /* After the members: a rank sets its verdict before it goes. */
    if (!barrier_is_recovering(barrier)) {
        barrier->awaits_statuses = postmortem_collect(barrier);
        verdict_review(registry, barrier);
        incident_record_postmortem(&registry->incidents, barrier, false,
                                   TAILQ_FIRST(&registry->all));
    }
    if (!barrier->linger_until_ns || now_ns < barrier->linger_until_ns || barrier->awaits_statuses)
        return true;
    registry_remove(registry, barrier);
    return false;
}

static void on_note(void *context, const struct note *note, uint64_t number)
{
    struct registry *registry = context;
    struct barrier_name id = {
        .uid = note->uid, .job = note->job, .name = note->name, .node = note->node
    };
    struct barrier *barrier = registry_add(registry, &id, &note->shape, note->incarnation);
    if (!barrier)
        return;
    barrier->note = number;
    barrier->family = note->family;
    barrier->timeout_ms = note->timeout_ms;
    for (seat_id seat = 0; seat < note->shape.seats; seat++) {
        const struct note_seat *noted = &note->seat[seat];
        struct seat_info *info = &barrier->seat[seat];
        info->holder = (struct process){ .pid = noted->pid, .start_ticks = noted->start_ticks };
        info->claim = (enum seat_claim)noted->claim;
        if (info->claim == CLAIM_MEMBER)
            barrier_expect(barrier, seat);
    }
    registry_review(registry, barrier, NULL);
}

void registry_init(struct registry *registry, struct accounts *accounts, int state_folder)
{
    *registry = (struct registry){ .accounts = accounts };
    TAILQ_INIT(&registry->all);
    incidents_init(&registry->incidents, accounts->closed.loop, accounts->config);
    notes_load(&registry->notes, state_folder, on_note, registry);
}

void registry_finish(struct registry *registry)
{
    for (struct barrier *barrier = TAILQ_FIRST(&registry->all); barrier;
         barrier = TAILQ_NEXT(barrier, in_registry)) {
        if (barrier_is_recovering(barrier))
            continue;
        if (!barrier->linger_until_ns)
            members_review(registry, barrier, NULL, clock_monotonic_ns());
        postmortem_collect(barrier);
        barrier->is_daemon_stopping = true;
        verdict_review(registry, barrier);
        incident_record_postmortem(&registry->incidents, barrier, true,
                                   TAILQ_FIRST(&registry->all));
    }
    note_queue_finish();
    incident_writer_finish(&registry->incidents.writer);
}

void registry_note_again(struct registry *registry)
{
    for (struct barrier *barrier = TAILQ_FIRST(&registry->all); barrier;
         barrier = TAILQ_NEXT(barrier, in_registry))
        if (barrier->note)
            notes_write(&registry->notes, barrier);
}

void cursor_open(struct cursor *cursor, struct registry *registry)
{
    *cursor = (struct cursor){ .next = TAILQ_FIRST(&registry->all), .is_open = true };
    LIST_INSERT_HEAD(&registry->cursors, cursor, link);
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

/* A round over very many barriers is cut into slices, so that requests are served in between and
 * watching never takes more than about a tenth of a core. */
#define SLICE_NS (2 * NS_PER_MS)
#define REST_PER_SLICE 10

bool barrier_sample(struct watch *watch, struct barrier *barrier, const struct process *newest)
{
    if (!registry_review(watch->registry, barrier, newest))
        return false;
    if (!barrier_is_recovering(barrier))
        progress_sample(barrier, watch->registry->accounts->config->warn_after_ms);
    return true;
}

/* While barriers only linger, nothing can change until the first of them ends. */
static uint64_t next_round_ms(const struct registry *registry)
{
    uint64_t now_ns = clock_monotonic_ns();
    uint64_t first_ns = UINT64_MAX;
    for (const struct barrier *barrier = TAILQ_FIRST(&registry->all); barrier && first_ns;
         barrier = TAILQ_NEXT(barrier, in_registry))
        first_ns = barrier->awaits_statuses ? 0 : MIN(first_ns, barrier->linger_until_ns);
    return TICK_MS + (first_ns > now_ns ? (first_ns - now_ns) / NS_PER_MS : 0);
}

static void on_tick(uv_timer_t *timer)
{
    struct watch *watch = timer->data;
    uint64_t start_ns = clock_monotonic_ns();
    struct process newest = process_newest();
    if (!watch->cursor.is_open)
        cursor_open(&watch->cursor, watch->registry);

    for (struct barrier *barrier; (barrier = cursor_next(&watch->cursor));) {
        barrier_sample(watch, barrier, &newest);
        uint64_t spent_ns = clock_monotonic_ns() - start_ns;
        if (spent_ns > SLICE_NS) {
            uint64_t rest_ms = spent_ns * REST_PER_SLICE / NS_PER_MS;
            uv_timer_start(timer, on_tick, MIN(rest_ms, TICK_MS), 0);
            return;
        }
    }
    if (TAILQ_EMPTY(&watch->registry->all))
        malloc_trim(0);
    else
        uv_timer_start(timer, on_tick, next_round_ms(watch->registry), 0);
}

void watch_init(struct watch *watch, uv_loop_t *loop, struct registry *registry)
{
    *watch = (struct watch){ .registry = registry, .timer.data = watch };
    uv_timer_init(loop, &watch->timer);
    watch_wake(watch);
}

void watch_wake(struct watch *watch)
{
    bool is_due =
        uv_is_active((uv_handle_t *)&watch->timer) && uv_timer_get_due_in(&watch->timer) <= TICK_MS;
    if (!is_due && !TAILQ_EMPTY(&watch->registry->all))
        uv_timer_start(&watch->timer, on_tick, TICK_MS, 0);
}
