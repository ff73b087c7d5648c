/* The probe maps the GPU ranks' device inboxes, and tests them. A driver can report access over a
 * link on which no store lands, and the writer may still read its own store back. So in a first
 * stage each rank writes a word into every inbox, and in a second each owner's kernel looks for all
 * of those words.
 *
 * The outcome is one word of the segment, and holds for the whole barrier: agents are fast only if
 * all seats have the same route. A rank does its part at its first wait, or on its card's timer
 * thread if another rank gets there sooner. So no rank has to wait for another's first wait. */
#include <stdio.h>
#include <unistd.h>

#include "gpu/host.h"

#define FETCH_TIMEOUT_NS NS_PER_S /* Long enough for a daemon to restart. */
#define FETCH_SLEEP_NS (2 * NS_PER_MS)
/* The probe ends if no rank reaches a further stage for this long. */
#define STALL_TIMEOUT_MS 5000

enum stage {
    STAGE_OPEN,
    STAGE_HAS_WRITTEN,
    STAGE_HAS_CHECKED
};

static const struct probe_outcome passed = { .state = PROBE_PASSED };

/* Reads the probe's outcome from the segment. That word carries no other data, since a rank uses
 * only mappings that its own process has made. So relaxed is enough. */
static struct probe_outcome outcome_of(const struct segment *s)
{
    uint32_t word = __atomic_load_n(&s->header->probe, __ATOMIC_RELAXED);
    return (struct probe_outcome){ (word & 0xff) % PROBE_STATES, word >> 8 & 0xff,
                                   word >> 16 & 0xff };
}

/* Sets the outcome if it is still `from_state`, so the first rank to try wins. Relaxed: see
 * outcome_of(). */
static void outcome_change(const struct segment *s, uint32_t from_state, struct probe_outcome next)
{
    __atomic_compare_exchange_n(&s->header->probe, &from_state,
                                next.state | next.from << 8 | next.to << 16, false,
                                __ATOMIC_RELAXED, __ATOMIC_RELAXED);
}

static uint32_t stage_of(const struct segment *s, seat_id seat)
{
    /* Pairs with the release in stage_set(), which comes after that rank's test writes. */
    return __atomic_load_n(&s->liveness[seat].probe_stage, __ATOMIC_ACQUIRE);
}

static void stage_set(struct gpu_rank *g, enum stage stage)
{
    g->probe_stage = stage;
    /* Pairs with the acquire in stage_of(). */
    __atomic_store_n(&g->member->segment.liveness[g->seat].probe_stage, stage, __ATOMIC_RELEASE);
}

/* A plain read is enough: the profile was written before its seat was seen to be open. */
static bool is_gpu(const struct segment *s, seat_id seat)
{
    return s->seat[seat].profile.gpu_vendor != 0;
}

/* The first GPU seat that has not reached the stage, or the count of seats. */
static seat_id first_behind(const struct segment *s, enum stage stage)
{
    seat_id seat = 0;
    while (seat < s->shape.seats && (!is_gpu(s, seat) || stage_of(s, seat) >= stage))
        seat++;
    return seat;
}

static void inbox_source_find(struct gpu_rank *g)
{
    for (struct gpu_rank *other = registry_first(); other && !g->inbox_source;
         other = other->next) {
        if (other->member && other->mapping == g->mapping && other->card == g->card &&
            other->probe_stage >= STAGE_HAS_WRITTEN && !other->inbox_source) {
            g->inbox_source = other;
            other->inbox_sharers++;
        }
    }
}

static enum probe_state inbox_map(struct gpu_rank *g, seat_id seat, uint64_t deadline_ns)
{
    static const enum probe_state state_of[] = { [VENDOR_LINK_NO_ACCESS] = PROBE_NO_ACCESS,
                                                 [VENDOR_LINK_NO_ATOMICS] = PROBE_NO_ATOMICS,
                                                 [VENDOR_LINK_HIDDEN] = PROBE_HIDDEN };
    struct member *m = g->member;
    const struct vendor_card *card = &g->card->vendor;
    enum vendor_link link = card->inboxes->link_to(card, m->segment.seat[seat].profile.gpu_uuid);
    if (link != VENDOR_LINK_FULL)
        return state_of[link];

    int fd;
    while ((fd = connection_fetch(&m->connection, seat)) < 0) {
        if (observe_seat(&m->segment, seat) != SEAT_OPEN)
            return PROBE_GONE;
        if (clock_monotonic_ns() >= deadline_ns)
            return PROBE_NOT_PASSED_ON;
        clock_sleep(FETCH_SLEEP_NS);
    }
    muster_code code =
        card->inboxes->import(card, g->inboxes + seat * g->inbox_size, g->inbox_size, fd);
    close(fd);
    if (code != MUSTER_OK)
        return PROBE_NOT_MAPPED;
    seat_set_add(&g->mapped, seat);
    return PROBE_PASSED;
}

static struct probe_outcome inboxes_map(struct gpu_rank *g)
{
    uint64_t deadline_ns = clock_monotonic_ns() + FETCH_TIMEOUT_NS;
    if (seat_set_count(&g->mapped) == 1)
        inbox_source_find(g);
    for (seat_id seat = 0; !g->inbox_source && seat < g->seats; seat++) {
        if (!is_gpu(&g->member->segment, seat) || seat_set_has(&g->mapped, seat))
            continue;
        enum probe_state state = inbox_map(g, seat, deadline_ns);
        if (state != PROBE_PASSED)
            return (struct probe_outcome){ state, g->seat, seat };
    }
    return passed;
}

/* Runs the probe's kernel for one stage. With `writes`, the rank looks in each inbox for the
 * owner's magic number, which shows that it has mapped the right memory, and copies the number to
 * its own cell there. Without, it looks for the number in each writer's cell of its own inbox. */
static struct probe_outcome kernel_run(struct gpu_rank *g, bool writes)
{
    struct card *card = g->card;
    struct probe *probes = card->scratch->probes;
    struct probe_launch launch = { card->scratch_on_device->probes, g->seats };
    pthread_mutex_lock(&card->lock);
    for (seat_id seat = 0; seat < g->seats; seat++) {
        seat_id writer = writes ? g->seat : seat;
        seat_id owner = writes ? seat : g->seat;
        uint64_t *header = device_inbox(g, owner) - INBOX_HEADER_WORDS;
        uint64_t *cell = header + 1 + writer;
        uint64_t magic = inbox_magic(g->member->connection.incarnation, owner);
        probes[seat] = !is_gpu(&g->member->segment, seat) ? (struct probe){ 0 }
                       : writes                           ? (struct probe){ header, magic, cell }
                                                          : (struct probe){ cell, magic, NULL };
    }
    /* If the launch fails, no probe's `word` is cleared, so the failure shows as PROBE_LOST. */
    card_run(card, KERNEL_probe, card->vendor.warp_size, &launch);
    seat_id seat = 0;
    while (seat < g->seats && !probes[seat].word)
        seat++;
    pthread_mutex_unlock(&card->lock);
    if (seat == g->seats)
        return passed;
    return (struct probe_outcome){ PROBE_LOST, writes ? g->seat : seat, writes ? seat : g->seat };
}

/* Takes the rank to the next stage, or gives the failure. */
static struct probe_outcome stage_run(struct gpu_rank *g)
{
    bool writes = g->probe_stage == STAGE_OPEN;
    struct vendor_saved saved;
    if (vendor_enter(&g->card->vendor, true, &saved) != MUSTER_OK)
        return (struct probe_outcome){ PROBE_GONE, g->seat, g->seat };
    struct probe_outcome found = writes ? inboxes_map(g) : passed;
    if (found.state == PROBE_PASSED)
        found = kernel_run(g, writes);
    vendor_leave(&saved);
    if (found.state != PROBE_PASSED)
        return found;
    stage_set(g, writes ? STAGE_HAS_WRITTEN : STAGE_HAS_CHECKED);
    /* The rank needs no more inbox descriptors from the daemon. Relaxed: see mode_announce() in
     * connect.c. */
    __atomic_store_n(&member_profile(g->member)->connected, 1, __ATOMIC_RELAXED);
    return passed;
}

/* Does all that the rank can do without waiting for another. Needs the registry's lock. */
static void rank_advance(struct gpu_rank *g)
{
    const struct segment *s = &g->member->segment;
    while (outcome_of(s).state == PROBE_ASKED && first_behind(s, g->probe_stage) == g->seats) {
        bool is_last_stage = g->probe_stage == STAGE_HAS_CHECKED;
        struct probe_outcome found = is_last_stage ? passed : stage_run(g);
        if (is_last_stage || found.state != PROBE_PASSED) {
            outcome_change(s, PROBE_ASKED, found);
            return;
        }
    }
}

static bool can_take_part(const struct gpu_rank *g)
{
    return g->member && seat_set_has(&g->mapped, g->seat);
}

/* Runs on the timer thread. A close may hold the registry's lock while it waits for that thread, so
 * this only tries the lock, and probe_watch() asks again at the service thread's next tick. */
static void card_advance(struct card *card)
{
    if (!registry_try_lock())
        return;
    for (struct gpu_rank *g = registry_first(); g; g = g->next)
        if (g->card == card && can_take_part(g))
            rank_advance(g);
    registry_unlock();
}

void probe_watch(const struct member *m)
{
    const struct gpu_rank *g = m->gpu;
    if (outcome_of(&m->segment).state == PROBE_ASKED)
        timer_thread_call(&g->card->timer, card_advance);
}

/* Ends the probe if a rank is gone or does not answer. If a rank does not answer and this one asked
 * for mode peer, the probe passes untested: a rank that is only stopped must not make the others
 * fail. */
static void stragglers_check(const struct member *m, bool is_overdue)
{
    const struct segment *s = &m->segment;
    for (seat_id seat = 0; seat < s->shape.seats; seat++)
        if (is_gpu(s, seat) && observe_seat(s, seat) != SEAT_OPEN &&
            stage_of(s, seat) < STAGE_HAS_CHECKED)
            outcome_change(s, PROBE_ASKED,
                           (struct probe_outcome){ PROBE_GONE, m->settings.seat, seat });
    if (!is_overdue)
        return;
    seat_id slow = first_behind(s, STAGE_HAS_WRITTEN);
    slow = slow < s->shape.seats ? slow : first_behind(s, STAGE_HAS_CHECKED);
    outcome_change(s, PROBE_ASKED,
                   m->settings.mode == MUSTER_MODE_PEER || slow == s->shape.seats
                       ? passed
                       : (struct probe_outcome){ PROBE_UNANSWERED, m->settings.seat, slow });
}

static uint32_t stages_sum(const struct segment *s)
{
    uint32_t sum = 0;
    for (seat_id seat = 0; seat < s->shape.seats; seat++)
        sum += stage_of(s, seat);
    return sum;
}

muster_code probe_await(muster_barrier *b)
{
    const struct segment *s = &b->member->segment;
    uint64_t moved_ms = service_uptime_ms();
    uint32_t stages = 0;
    outcome_change(s, PROBE_UNASKED, (struct probe_outcome){ .state = PROBE_ASKED });
    for (uint64_t sleep_ns = 0;; backoff_sleep(b, &sleep_ns)) {
        registry_lock();
        for (struct gpu_rank *g = registry_first(); g; g = g->next)
            if (g->mapping == gpu_rank_of(b)->mapping && can_take_part(g))
                rank_advance(g);
        registry_unlock();
        if (stages != stages_sum(s)) {
            stages = stages_sum(s);
            moved_ms = service_uptime_ms();
        }
        stragglers_check(b->member, service_uptime_ms() - moved_ms > STALL_TIMEOUT_MS);
        if (outcome_of(s).state != PROBE_ASKED)
            return MUSTER_OK;
        if (verdict_is_set(s))
            return MUSTER_E_BROKEN;
        if (barrier_takes_cancel(b))
            return error_set(MUSTER_E_CANCELLED, "the test of peer writes was cancelled before "
                                                 "this rank arrived; try again");
    }
}

/* A rank that was stopped during the test maps the inboxes now. If it cannot, that rank alone uses
 * no device inboxes, and it still meets the others through the records. */
struct probe_outcome probe_outcome_for(struct gpu_rank *g)
{
    /* This happens only if some process has scribbled on the rank's profile. */
    if (!can_take_part(g))
        return (struct probe_outcome){ .state = PROBE_UNASKED };
    struct probe_outcome outcome = outcome_of(&g->member->segment);
    return outcome.state == PROBE_PASSED && g->probe_stage == STAGE_OPEN ? stage_run(g) : outcome;
}

void probe_describe(const struct segment *s, struct probe_outcome outcome, char *text, size_t size)
{
    static const char *const causes[PROBE_STATES] = {
        [PROBE_UNASKED] = "they were not tested",
        [PROBE_ASKED] = "they were not tested",
        [PROBE_GONE] = "one was gone before the test",
        [PROBE_UNANSWERED] = "one did not answer the test, and may have been stopped",
        [PROBE_NO_ACCESS] = "their cards have no peer access",
        [PROBE_NO_ATOMICS] = "the link between their cards has no native atomics",
        [PROBE_HIDDEN] =
            "one cannot see the other's card; give each all cards (srun --gpu-bind=none)",
        [PROBE_NOT_PASSED_ON] = "musterd did not pass on the inbox",
        [PROBE_NOT_MAPPED] = "the driver would not map the inbox",
        [PROBE_LOST] = SEGMENT_NOTE_LOST_WRITE,
    };
    snprintf(text, size, "no peer writes from rank %u to rank %u: %s",
             seat_to_rank(s, outcome.from), seat_to_rank(s, outcome.to), causes[outcome.state]);
}
