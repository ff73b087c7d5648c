/* The cards and the GPU ranks of this process, and when their memory is freed.
 *
 * Freeing or unpinning memory waits for every kernel of the process. One of those may be an agent
 * that waits for a rank whose next call must come from the freeing thread, and that is a deadlock.
 * So a closed rank's memory is freed only when no agent of the process can be waiting. */
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "gpu/host.h"

#define SCRATCH_SIZE 65536 /* Whole pages, so that no neighbour is pinned with it. */
_Static_assert(sizeof(struct card_scratch) <= SCRATCH_SIZE, "the scratch must fit");

/* Once this many closed ranks await freeing, they are freed as soon as no agent is seen to wait,
 * even if an agent might start to wait meanwhile. */
#define MOST_DEFERRED 64
/* How long an exit waits for the registry's lock, which a timer thread may hold in the driver. */
#define EXIT_TIMEOUT_NS NS_PER_S

extern const char kernels_image[];
static const char *const kernel_names[] = { KERNEL_LIST(KERNEL_NAME) };

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER; /* Guards gpu_ranks, cards and modules. */
static struct gpu_rank *gpu_ranks;
static struct card *cards;

/* Kernels stay loaded for as long as their context lives: NVIDIA's driver does not always give a
 * module's device memory back. */
static struct module {
    uint64_t context_id;
    void *functions[KERNEL_COUNT];
    struct module *next;
} * modules;

/* Cards */

static muster_code kernels_find(struct card *card)
{
    struct module *module = modules;
    while (module && module->context_id != card->vendor.context_id)
        module = module->next;
    if (!module) {
        module = malloc(sizeof *module);
        if (!module)
            return error_set_exhausted("load Muster's kernels", ENOMEM);
        *module = (struct module){ .context_id = card->vendor.context_id, .next = modules };
        muster_code code =
            vendor_module_load(kernels_image, kernel_names, KERNEL_COUNT, module->functions);
        if (code != MUSTER_OK) {
            free(module);
            return code;
        }
        modules = module;
    }
    card->functions = module->functions;
    return MUSTER_OK;
}

/* The first launch of a kernel that can assert waits for all kernels that run in the context. So
 * each step kernel is launched once now: later, a running kernel might be an agent that waits for
 * that very launch. */
static muster_code kernels_warm_up(const struct card *card)
{
    struct step_launch unread = { 0 };
    muster_code code = MUSTER_OK;
    for (enum kernel kernel = 0; kernel <= KERNEL_LAST_STEP && code == MUSTER_OK; kernel++)
        code = card_run(card, kernel, WARM_UP_THREADS, &unread);
    return code;
}

static void card_finish(struct card *card)
{
    timer_finish(card);
    if (card->scratch_on_device)
        vendor_unpin(card->scratch);
    if (card->stream)
        vendor_stream_destroy(card->stream);
}

static muster_code card_init(struct card *card)
{
    struct vendor_saved saved;
    muster_code code = vendor_card_open(card->ordinal, &card->vendor);
    if (code == MUSTER_OK)
        code = vendor_enter(&card->vendor, true, &saved);
    if (code != MUSTER_OK)
        return code;

    code = kernels_find(card);
    if (code == MUSTER_OK)
        code = vendor_stream_create(&card->stream);
    if (code == MUSTER_OK)
        code = kernels_warm_up(card);
    if (code == MUSTER_OK)
        code = vendor_pin(card->scratch, SCRATCH_SIZE);
    if (code == MUSTER_OK)
        code = vendor_pinned_address(card->scratch, (void **)&card->scratch_on_device);
    if (code == MUSTER_OK)
        code = timer_init(card);
    if (code != MUSTER_OK)
        card_finish(card);
    vendor_leave(&saved);
    return code;
}

static void card_free(struct card *card)
{
    free(card->scratch);
    free(card);
}

muster_code card_acquire(int ordinal, struct card **out)
{
    struct card *card = cards;
    while (card && card->ordinal != ordinal)
        card = card->next;
    if (!card) {
        card = calloc(1, sizeof *card);
        if (!card || !(card->scratch = aligned_alloc(SCRATCH_SIZE, SCRATCH_SIZE))) {
            free(card);
            return error_set_exhausted("allocate a barrier", ENOMEM);
        }
        memset(card->scratch, 0, sizeof *card->scratch);
        pthread_mutex_init(&card->lock, NULL);
        card->ordinal = ordinal;
        muster_code code = card_init(card);
        if (code != MUSTER_OK) {
            card_free(card);
            return code;
        }
        card->next = cards;
        cards = card;
    }
    card->users++;
    *out = card;
    return MUSTER_OK;
}

/* The last release frees the card, which must be entered and have finished its work. */
static void card_release(struct card *card)
{
    if (--card->users > 0)
        return;
    struct card **place = &cards;
    while (*place != card)
        place = &(*place)->next;
    *place = card->next;
    card_finish(card);
    card_free(card);
}

/* GPU ranks */

void registry_lock(void)
{
    pthread_mutex_lock(&lock);
}

bool registry_try_lock(void)
{
    return pthread_mutex_trylock(&lock) == 0;
}

void registry_unlock(void)
{
    pthread_mutex_unlock(&lock);
}

/* Runs in a forked child, where no card can be used. The lock can be held for as long as the driver
 * takes, so a fork does not wait for it, and the child initializes it anew. */
static void registry_forget(void)
{
    pthread_mutex_init(&lock, NULL);
    gpu_ranks = NULL;
    cards = NULL;
}

/* Ends the timer threads, so that none is inside a driver that is being torn down. */
static void registry_at_exit(void)
{
    struct timespec limit = clock_timespec(clock_wall_ns() + EXIT_TIMEOUT_NS);
    if (pthread_mutex_timedlock(&lock, &limit) != 0)
        return;
    for (struct card *card = cards; card; card = card->next)
        timer_stop(&card->timer);
    registry_unlock();
}

struct gpu_rank *registry_first(void)
{
    return gpu_ranks;
}

void registry_add(struct gpu_rank *g)
{
    /* The driver is loaded by now, so this exit handler runs before the driver's. */
    static bool has_handlers;
    if (!has_handlers)
        has_handlers =
            pthread_atfork(NULL, NULL, registry_forget) == 0 && atexit(registry_at_exit) == 0;
    g->next = gpu_ranks;
    gpu_ranks = g;
}

static const struct gpu_rank *sibling_of(const struct gpu_rank *g, const struct mapping *mapping,
                                         bool must_be_open)
{
    const struct gpu_rank *other = gpu_ranks;
    while (other && (other == g || other->mapping != mapping || (must_be_open && other->is_closed)))
        other = other->next;
    return other;
}

muster_code registry_pin(struct gpu_rank *g, struct mapping *mapping)
{
    const struct segment *s = &mapping->segment;
    void *base = NULL;
    muster_code code = sibling_of(g, mapping, false) ? MUSTER_OK : vendor_pin(s->base, s->size);
    if (code != MUSTER_OK)
        return code;
    mapping_retain(mapping);
    g->mapping = mapping;
    code = vendor_pinned_address(s->base, &base);
    segment_view(&g->on_device, base, &s->shape);
    return code;
}

/* Whether the rank has a step enqueued, or has arrived at a generation that is not complete. */
static bool is_waiting(const struct member *m)
{
    const struct segment *s = &m->segment;
    for (uint32_t channel = 0; channel < s->shape.channels; channel++) {
        if (observe_is_enqueued(s, channel, m->settings.seat))
            return true;
        struct snapshot now;
        snapshot_take(s, channel, &now);
        if (!now.is_complete && seat_set_has(&now.members, m->settings.seat) &&
            !seat_set_has(&now.missing, m->settings.seat))
            return true;
    }
    return false;
}

static bool is_safe_to_free(void)
{
    uint32_t closed = 0;
    for (const struct gpu_rank *g = gpu_ranks; g; g = g->next)
        closed += g->is_closed;
    for (const struct gpu_rank *g = gpu_ranks; g; g = g->next) {
        /* The flag is only ever set, and seeing it late is the same as if the call that set it had
         * come later. So relaxed is enough. */
        bool has_untracked_waits = __atomic_load_n(&g->has_untracked_waits, __ATOMIC_RELAXED);
        bool has_sibling = g->mapping && sibling_of(g, g->mapping, true);
        bool may_start_waiting =
            g->member ? has_untracked_waits || has_sibling : has_untracked_waits && has_sibling;
        if ((may_start_waiting && closed < MOST_DEFERRED) || (g->member && is_waiting(g->member)))
            return false;
    }
    return true;
}

/* g must be off the list of ranks already. */
static void gpu_rank_free(struct gpu_rank *g)
{
    struct vendor_saved saved;
    if (vendor_enter(&g->card->vendor, true, &saved) != MUSTER_OK)
        return; /* The driver is gone, and has taken the memory with it. */
    vendor_finish_all();
    const struct vendor_inboxes *inboxes = g->card->vendor.inboxes;
    SEAT_SET_FOR_EACH (seat, &g->mapped)
        inboxes->unmap(g->inboxes + seat * g->inbox_size, g->inbox_size);
    if (g->inboxes)
        inboxes->range_free(g->inboxes, g->seats * g->inbox_size);
    if (g->shared)
        vendor_free(g->shared);
    if (g->mapping) {
        if (!sibling_of(g, g->mapping, false))
            vendor_unpin(g->mapping->segment.base);
        mapping_release(g->mapping);
    }
    card_release(g->card);
    vendor_leave(&saved);
    free(g);
}

void registry_retire(struct gpu_rank *g)
{
    g->is_closed = true;
    g->member = NULL;
    if (!is_safe_to_free())
        return;
    for (struct gpu_rank **place = &gpu_ranks; *place;) {
        struct gpu_rank *closed = *place;
        if (!closed->is_closed || closed->inbox_sharers) {
            place = &closed->next;
            continue;
        }
        *place = closed->next;
        if (closed->inbox_source && --closed->inbox_source->inbox_sharers == 0)
            place = &gpu_ranks; /* The source may have been skipped earlier. */
        gpu_rank_free(closed);
    }
}
