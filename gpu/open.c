/* Opening and closing GPU ranks, and what the service thread does for an open one. */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/util/process.h"
#include "common/util/text.h"
#include "gpu/host.h"

muster_code muster_gpu_count(int *count)
{
    if (!count)
        return error_set_no_place("count");
    /* The driver opens descriptors too, which must not get the numbers of the standard streams. */
    descriptor_reserve_streams();
    muster_code code = vendor_count(count);
    if (code != MUSTER_OK)
        *count = 0;
    return code;
}

static muster_code device_check(int device, int count)
{
    if (device < 0 || device >= count)
        return error_set(MUSTER_E_GPU, "there is no device %d: this process sees %d; use 0 to %d",
                         device, count, count - 1);
    return MUSTER_OK;
}

static muster_code mode_check(const struct card *card, muster_mode mode)
{
    if ((mode == MUSTER_MODE_PEER && !card->vendor.inboxes) ||
        (mode == MUSTER_MODE_PARKED && !(card->vendor.traits & SEGMENT_GPU_CAN_PARK)))
        return error_set(
            MUSTER_E_UNSUPPORTED,
            "mode %s needs %s, which this card or its driver lacks; use mode auto", mode_name(mode),
            mode == MUSTER_MODE_PEER ? "device memory that processes can share coherently"
                                     : "streams that wait on memory");
    return MUSTER_OK;
}

/* Allocates the rank's state in device memory, and its channels' behind that. */
static muster_code state_create(struct gpu_rank *g, const struct settings *settings)
{
    size_t size = MUSTER_DETAIL_CHANNELS_OFFSET +
                  settings->shape.channels * sizeof(struct muster_detail_channel);
    muster_code code = vendor_allocate(size, (void **)&g->shared);
    if (code != MUSTER_OK)
        return code;
    g->device.state = muster_detail_state(g->shared, 0);
    return vendor_zero(g->shared, size, g->card->stream);
}

/* Writes the part of that state that agents only read. */
static muster_code state_upload(const struct gpu_rank *g, const struct settings *settings)
{
    const struct segment *s = &g->on_device;
    struct segment_marks *marks = &s->seat[g->seat].marks[SEGMENT_MARKS_OF_GPU];
    const struct muster_detail_rank image = {
        .liveness = &s->liveness[g->seat],
        .verdict = &s->header->verdict,
        .first_record = segment_record(s, 0, g->seat),
        .reductions = s->cluster ? s->cluster->reductions : NULL,
        .mark_count = &marks->count,
        .mark_ring = marks->entry,
        .mark_ring_length = SEGMENT_MARKS,
        .is_fatal = settings->is_fatal,
        .recovers = settings->recovers,
        .assert_text = &g->card->scratch_on_device->assert_text,
    };
    size_t start = offsetof(struct muster_detail_rank, liveness);
    muster_code code = vendor_copy_in((char *)g->shared + start, (const char *)&image + start,
                                      sizeof image - start, g->card->stream);
    return code == MUSTER_OK ? vendor_stream_finish(g->card->stream) : code;
}

/* New device memory may hold an earlier barrier's stamps. The inbox is cleared before any peer can
 * reach it, so the clearing wipes no peer's stamp. */
static muster_code inbox_create(struct gpu_rank *g, const struct settings *settings, int *fd)
{
    size_t words = INBOX_HEADER_WORDS + (size_t)settings->shape.channels *
                                            muster_wire_inbox_words(settings->shape.seats);
    g->inbox_size = (8 * words + VENDOR_INBOX_UNIT - 1) / VENDOR_INBOX_UNIT * VENDOR_INBOX_UNIT;
    const struct vendor_inboxes *inboxes = g->card->vendor.inboxes;
    muster_code code = inboxes->range_reserve(g->seats * g->inbox_size, (void **)&g->inboxes);
    if (code != MUSTER_OK)
        return code;
    char *own = g->inboxes + settings->seat * g->inbox_size;
    int created;
    code = inboxes->create(&g->card->vendor, own, g->inbox_size, &created);
    if (code != MUSTER_OK)
        return code;
    *fd = created;
    seat_set_add(&g->mapped, settings->seat);
    return vendor_zero(own, 8 * words, g->card->stream);
}

/* All that can fail for want of GPU resources comes before the seat is taken, since a seat can be
 * used only once. */
static muster_code memory_create(struct gpu_rank *g, const struct settings *settings, int *inbox_fd)
{
    muster_code code = mode_check(g->card, settings->mode);
    if (code == MUSTER_OK && g->card->vendor.inboxes &&
        (settings->mode == MUSTER_MODE_AUTO || settings->mode == MUSTER_MODE_PEER)) {
        code = inbox_create(g, settings, inbox_fd);
        if (settings->mode == MUSTER_MODE_AUTO && *inbox_fd < 0)
            code = MUSTER_OK;
    }
    return code == MUSTER_OK ? state_create(g, settings) : code;
}

static void device_handle_fill(struct gpu_rank *g, const struct settings *settings)
{
    muster_device *d = &g->device;
    d->version = MUSTER_DEVICE_VERSION;
    d->seat = settings->seat;
    d->seats = settings->shape.seats;
    d->inbox_row = muster_wire_inbox_row(d->seats);
    d->job_rank = settings->rank;
    d->job_ranks = settings->shape.job_ranks;
    d->channels = settings->shape.channels;
    d->journal_length = g->on_device.journal_length;
    d->timer_scale = g->card->vendor.timer_scale;
    d->timer_offset = g->card->timer.offset_on_device;
    d->shared = g->shared;
    d->record = segment_record(&g->on_device, 0, settings->seat);
    d->journal = segment_journal(&g->on_device, 0, settings->seat);
}

static void profile_add_card(const struct member *m, const struct card *card, bool has_inbox)
{
    struct segment_profile *profile = member_profile(m);
    profile->gpu_vendor = card->vendor.vendor;
    profile->gpu_traits = card->vendor.traits | (has_inbox ? SEGMENT_GPU_HAS_INBOX : 0);
    profile->clock_error_ns = timer_error_ns(&card->timer);
    memcpy(profile->gpu_uuid, card->vendor.uuid, sizeof profile->gpu_uuid);
    memcpy(profile->gpu_pci, card->vendor.pci, sizeof profile->gpu_pci);
}

/* Takes the seat. On success it also takes over the descriptor, and sets *inbox_fd to -1. The card
 * must be entered. */
static muster_code seat_take(struct gpu_rank *g, const struct settings *settings, int *inbox_fd)
{
    struct member *m;
    muster_code code = member_open(settings, &m);
    if (code != MUSTER_OK)
        return code;
    registry_lock();
    code = registry_pin(g, m->mapping);
    registry_unlock();
    if (code == MUSTER_OK)
        code = state_upload(g, settings);
    if (code == MUSTER_OK && *inbox_fd >= 0) {
        struct word_launch magic = { (void *)(g->inboxes + settings->seat * g->inbox_size),
                                     inbox_magic(m->connection.incarnation, settings->seat) };
        code = card_run(g->card, KERNEL_word_set, 1, &magic);
    }
    if (code != MUSTER_OK) {
        member_close(m);
        return code;
    }

    device_handle_fill(g, settings);
    deadlines_publish_uptime(m);
    profile_add_card(m, g->card, *inbox_fd >= 0);
    if (*inbox_fd >= 0)
        connection_share(&m->connection, *inbox_fd);
    *inbox_fd = -1;
    service_attach(m, &gpu_backend, g);
    registry_lock();
    g->member = m;
    member_announce(m);
    registry_unlock();
    return MUSTER_OK;
}

static muster_code gpu_open(const struct settings *settings, int device, muster_barrier **out)
{
    struct gpu_rank *g = calloc(1, sizeof *g + settings->shape.channels * sizeof *g->queue);
    if (!g)
        return error_set_exhausted("allocate a barrier", ENOMEM);
    g->seat = settings->seat;
    g->seats = settings->shape.seats;
    descriptor_reserve_streams();
    registry_lock();
    muster_code code = card_acquire(device, &g->card);
    if (code == MUSTER_OK)
        registry_add(g);
    registry_unlock();
    if (code != MUSTER_OK) {
        free(g);
        return code;
    }

    struct vendor_saved saved;
    int inbox_fd = -1;
    code = vendor_enter(&g->card->vendor, true, &saved);
    if (code == MUSTER_OK) {
        code = memory_create(g, settings, &inbox_fd);
        if (code == MUSTER_OK)
            code = seat_take(g, settings, &inbox_fd);
        vendor_leave(&saved);
    }
    if (inbox_fd >= 0)
        close(inbox_fd);
    if (code == MUSTER_OK) {
        *out = g->member->channel;
        return MUSTER_OK;
    }
    registry_lock();
    registry_retire(g);
    registry_unlock();
    return code;
}

muster_code muster_gpu_open(const muster_options *options, int device, muster_barrier **barrier)
{
    if (!barrier)
        return error_set_no_place("barrier");
    *barrier = NULL;
    /* The loader compares the shared libraries' versions, but not that of a static libmuster. */
    if (strcmp(muster_version(), MUSTER_VERSION) != 0)
        return error_set(MUSTER_E_UNSUPPORTED,
                         "this program has libmuster %s built in, but the GPU library is %s; link "
                         "it with the shared libmuster",
                         muster_version(), MUSTER_VERSION);
    struct settings settings;
    muster_code code = settings_resolve(options, &settings);
    if (code == MUSTER_OK && settings.mode == MUSTER_MODE_HOST)
        return error_set(MUSTER_E_INVALID, "mode host uses no GPU; open with %s",
                         error_term(TERM_HOST_OPEN));
    int count = 0;
    if (code == MUSTER_OK)
        code = muster_gpu_count(&count);
    if (code == MUSTER_OK && device == MUSTER_GPU_BY_RANK && count > 0)
        device = (int)settings.seat % count;
    if (code == MUSTER_OK)
        code = device_check(device, count);
    return code == MUSTER_OK ? gpu_open(&settings, device, barrier) : code;
}

muster_code muster_gpu_run_on(int device, void (*function)(void *), void *argument)
{
    if (!function)
        return error_set(MUSTER_E_INVALID, "there is no function to run; pass one");
    int count = 0;
    muster_code code = muster_gpu_count(&count);
    if (code == MUSTER_OK)
        code = device_check(device, count);
    return code == MUSTER_OK ? vendor_run_on(device, function, argument) : code;
}

muster_code muster_gpu_ordinal(const muster_barrier *barrier, int *device)
{
    muster_code code = gpu_handle_check(barrier);
    if (code == MUSTER_OK && !device)
        return error_set_no_place("device");
    if (code == MUSTER_OK)
        *device = gpu_rank_of(barrier)->card->ordinal;
    return code;
}

static muster_code gpu_open_like(const struct member *like, const struct settings *settings,
                                 muster_barrier **out)
{
    return gpu_open(settings, gpu_rank_of(like->channel)->card->ordinal, out);
}

/* Makes the abort that muster_device_abort() waits for. */
static void abort_relay(struct member *m)
{
    /* Relaxed: the site was published before its label was given to the kernel. */
    uint64_t asked = __atomic_load_n(&own_record(m->channel)->abort_site, __ATOMIC_RELAXED);
    struct segment_site site;
    if (!asked || verdict_is_set(&m->segment))
        return;
    bool is_known = observe_site(&m->segment, m->settings.seat, (uint32_t)(asked - 1), &site);
    muster_abort(m->channel, is_known ? site.label : NULL);
}

/* Gives a failed step the verdict's line, which stream_stop() in kernels.cu waits for. */
static void assert_text_write(struct member *m)
{
    const struct gpu_rank *g = m->gpu;
    struct assert_text *line = &g->card->scratch->assert_text;
    /* The requester only says which rank is to write, so relaxed is enough. */
    if (__atomic_load_n(&line->requester, __ATOMIC_RELAXED) != (uintptr_t)g->shared ||
        line->is_written || muster_check(m->channel) == MUSTER_OK)
        return;
    snprintf(line->text, sizeof line->text, "%s", muster_last_error());
    /* Pairs with the acquire in stream_stop(). */
    __atomic_store_n(&line->is_written, 1, __ATOMIC_RELEASE);
}

static void gpu_tick(struct member *m)
{
    struct gpu_rank *g = m->gpu;
    /* Only reports use the clock's error, so relaxed is enough. */
    __atomic_store_n(&member_profile(m)->clock_error_ns, timer_error_ns(&g->card->timer),
                     __ATOMIC_RELAXED);
    /* Any rank's device error, since agents learn of it only from the verdict. */
    failure_collect(m);
    abort_relay(m);
    assert_text_write(m);
    deadlines_publish(m);
    parked_watch(m);
    probe_watch(m);
}

static void gpu_drain(struct member *m)
{
    for (uint32_t channel = 0; channel < m->settings.shape.channels; channel++)
        host_wait_drain_for_close(&m->channel[channel]);
    /* A device error would otherwise wait for another process to find it. */
    failure_collect(m);
    abort_relay(m);
    /* From here on, a sibling must not connect this rank. */
    registry_lock();
    gpu_rank_of(m->channel)->member = NULL;
    registry_unlock();
}

static void gpu_close(struct member *m)
{
    registry_lock();
    registry_retire(m->gpu);
    registry_unlock();
}

const struct backend gpu_backend = {
    .arrive = host_wait_arrive,
    .pass = host_wait_pass,
    .merge = host_wait_merge,
    .costs = host_wait_costs,
    .open_like = gpu_open_like,
    .tick = gpu_tick,
    .drain = gpu_drain,
    .close = gpu_close,
};
