/* Opening, resetting and closing, and the mappings that members share. */
#include <errno.h>
#include <sched.h>
#include <stdlib.h>
#include <string.h>
#include <sys/auxv.h>
#include <sys/param.h>
#include <sys/stat.h>
#include <unistd.h>

#include "client/binding.h"
#include "client/client.h"
#include "common/util/text.h"

/* Mappings */

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct mapping *mappings;

static void lock_take(void)
{
    pthread_mutex_lock(&lock);
}

static void lock_give(void)
{
    pthread_mutex_unlock(&lock);
}

/* Runs in a forked child, which must not keep the parent's segments alive. */
static void mappings_forget(void)
{
    while (mappings) {
        struct mapping *mapping = mappings;
        mappings = mapping->next;
        segment_destroy(&mapping->segment);
        free(mapping);
    }
    lock_give();
}

__attribute__((constructor)) static void mappings_init(void)
{
    pthread_atfork(lock_take, lock_give, mappings_forget);
}

static int mapping_add(int fd, ino_t inode, const struct segment_shape *shape, struct mapping **out)
{
    struct mapping *mapping = malloc(sizeof *mapping);
    if (!mapping)
        return -ENOMEM;
    *mapping = (struct mapping){ .inode = inode, .users = 1, .next = mappings };
    int err = segment_adopt(&mapping->segment, fd, shape);
    if (err) {
        free(mapping);
        return err;
    }
    *out = mappings = mapping;
    return 0;
}

/* Takes ownership of fd, even on failure. Returns 0, and the caller gives *out to
 * mapping_release(); or -errno. */
static int mapping_acquire(int fd, const struct segment_shape *shape, struct mapping **out)
{
    struct stat file;
    if (fstat(fd, &file) < 0) {
        close(fd);
        return -EPROTO;
    }
    lock_take();
    struct mapping *known = mappings;
    while (known && (known->inode != file.st_ino || known->segment.shape.seats != shape->seats ||
                     known->segment.shape.channels != shape->channels))
        known = known->next;
    int err = 0;
    if (known) {
        known->users++;
        *out = known;
    } else {
        err = mapping_add(fd, file.st_ino, shape, out);
    }
    lock_give();
    if (known || err)
        close(fd);
    return err;
}

void mapping_retain(struct mapping *mapping)
{
    lock_take();
    mapping->users++;
    lock_give();
}

void mapping_release(struct mapping *mapping)
{
    lock_take();
    if (--mapping->users == 0) {
        struct mapping **place = &mappings;
        while (*place != mapping)
            place = &(*place)->next;
        *place = mapping->next;
        segment_destroy(&mapping->segment);
        free(mapping);
    }
    lock_give();
}

/* Members */

/* An id for this process. Pids repeat across containers, so the pid is mixed with the random bytes
 * that Linux gives a process at exec. */
static uint64_t process_id(void)
{
    uint64_t random[2];
    /* NOLINTNEXTLINE(performance-no-int-to-ptr): that is how the kernel passes it. */
    memcpy(random, (const void *)getauxval(AT_RANDOM), sizeof random);
    /* The C library makes its stack and pointer guards from these two words, so they must stay
     * secret. Their product reveals neither. */
    return (random[0] | 1) * (random[1] | 1) + (uint64_t)getpid();
}

static struct member *member_new(const struct settings *settings)
{
    size_t channels = settings->shape.channels;
    size_t handles_size = sizeof(struct member) + channels * sizeof(muster_barrier);
    /* Rounded up to whole cache lines. */
    size_t arrival_count = muster_wire_inbox_row(settings->shape.seats);
    size_t size = handles_size + channels * arrival_count * sizeof(struct arrival);
    struct member *m = aligned_alloc(_Alignof(struct member), size);
    /* Allocated separately and not cleared by hand, so that the pages of unused channels stay
     * untouched. */
    struct muster_wire_costs *costs = m ? calloc(channels + 1, sizeof *costs) : NULL;
    if (!costs) {
        free(m);
        return NULL;
    }
    memset(m, 0, size);
    m->costs = costs;
    m->settings = *settings;
    pthread_mutex_init(&m->proposal_lock, NULL);
    pthread_mutex_init(&m->lookup_lock, NULL);
    pthread_mutex_init(&m->sites.lock, NULL);
    for (uint32_t channel = 0; channel < channels; channel++)
        m->channel[channel] = (muster_barrier){
            .member = m,
            .channel = channel,
            .generation = settings->shape.first_generation - 1,
            .members = seat_set_full(settings->shape.seats),
            .arrivals =
                (struct arrival *)(void *)((char *)m + handles_size) + channel * arrival_count,
            .costs = &costs[channel],
        };
    return m;
}

static void member_free(struct member *m)
{
    free(m->costs);
    free(m);
}

static muster_code member_map(struct member *m, int segment_fd)
{
    int err = mapping_acquire(segment_fd, &m->settings.shape, &m->mapping);
    if (err == -EPROTO)
        return error_set(MUSTER_E_UNSUPPORTED,
                         "the shared memory of %s/%s is damaged, or libmuster %s cannot read it; "
                         "start the job again with one version of Muster",
                         m->settings.job, m->settings.name, MUSTER_VERSION);
    if (err)
        return error_set_exhausted("map the barrier's shared memory", -err);

    seat_id seat = m->settings.seat;
    m->segment = m->mapping->segment;
    m->sites.published = m->segment.seat[seat].site;
    for (uint32_t channel = 0; channel < m->settings.shape.channels; channel++) {
        m->channel[channel].records = segment_record(&m->segment, channel, 0);
        m->channel[channel].journal = segment_journal(&m->segment, channel, seat);
    }
    return MUSTER_OK;
}

static void profile_write(const struct member *m)
{
    struct segment_profile *profile = member_profile(m);
    profile->gpu_vendor = profile->gpu_traits = 0; /* An open that failed may have set them. */
    profile->process = process_id();
    profile->pid = m->connection.pid ? m->connection.pid : (uint32_t)getpid();
    profile->timeout_ms = m->settings.timeout_ms;
    profile->asked_mode = m->settings.mode;
    if (sched_getaffinity(0, sizeof profile->cpus, (cpu_set_t *)(void *)profile->cpus) < 0)
        memset(profile->cpus, 0xff, sizeof profile->cpus); /* More cores than fit: count all. */
}

/* Raises the record's longest_timeout_ms, which agents read. That word publishes no other data, so
 * the accesses are relaxed. */
static void timeout_note(const struct member *m, uint64_t timeout_ms)
{
    uint64_t *longest = &segment_record(&m->segment, 0, m->settings.seat)->longest_timeout_ms;
    uint64_t known = __atomic_load_n(longest, __ATOMIC_RELAXED);
    while (known < timeout_ms && !__atomic_compare_exchange_n(longest, &known, timeout_ms, false,
                                                              __ATOMIC_RELAXED, __ATOMIC_RELAXED))
        continue;
}

static void timeout_set(struct member *m, uint64_t timeout_ms)
{
    timeout_note(m, timeout_ms);
    /* Relaxed: the timeouts publish no other data. */
    __atomic_store_n(&m->timeout_ms, timeout_ms, __ATOMIC_RELAXED);
    __atomic_store_n(&segment_record(&m->segment, 0, m->settings.seat)->timeout_ms, timeout_ms,
                     __ATOMIC_RELAXED);
}

muster_code member_open(const struct settings *settings, struct member **out)
{
    struct member *m = member_new(settings);
    if (!m)
        return error_set_exhausted("allocate a barrier", ENOMEM);
    int segment_fd;
    muster_code code = connection_open(&m->connection, &m->settings, &segment_fd);
    if (code != MUSTER_OK)
        goto free_member;
    code = member_map(m, segment_fd);
    if (code != MUSTER_OK)
        goto close_connection;
    code = service_hold(m);
    if (code != MUSTER_OK)
        goto unmap;
    profile_write(m);
    wait_policy_note_quota(m);
    timeout_set(m, m->settings.timeout_ms);
    *out = m;
    return MUSTER_OK;

unmap:
    mapping_release(m->mapping);
close_connection:
    connection_withdraw(&m->connection);
free_member:
    member_free(m);
    return code;
}

void member_announce(struct member *m)
{
    m->is_announced = true;
    /* Pairs with the acquire load in observe_seat(), and publishes the profile. */
    __atomic_store_n(&m->segment.liveness[m->settings.seat].presence, MUSTER_WIRE_OPEN,
                     __ATOMIC_RELEASE);
}

/* A drop that no daemon has seen would be lost with the segment. So a rank that has dropped stays
 * until it has handed the segment to the next daemon, or the service thread has given up on one. */
static void drop_deliver(const struct member *m)
{
    const struct segment *s = &m->segment;
    seat_id proxy = shape_proxy_seat(&s->shape);
    while (m->channel->phase == PHASE_DROPPED && segment_lacks_daemon(s) && !verdict_is_set(s) &&
           observe_seat(s, proxy) == SEAT_OPEN &&
           observe_latest(s, 0, proxy).number < observe_latest(s, 0, m->settings.seat).number)
        clock_sleep(WAIT_POLICY_LONGEST_SLEEP_NS);
}

void member_close(struct member *m)
{
    /* In a forked child, all that a member held has been let go already. */
    if (!m->is_forked) {
        if (m->backend)
            m->backend->drain(m);
        drop_deliver(m);
        service_release(m);
        if (m->is_announced)
            connection_close(&m->connection);
        else
            connection_withdraw(&m->connection);
        if (m->backend)
            m->backend->close(m);
        mapping_release(m->mapping);
    }
    member_free(m);
}

static muster_code host_open(const struct settings *settings, muster_barrier **out)
{
    if (settings->mode != MUSTER_MODE_AUTO && settings->mode != MUSTER_MODE_HOST)
        return error_set(MUSTER_E_INVALID, "mode %s needs a GPU; open with %s",
                         mode_name(settings->mode), error_term(TERM_GPU_OPEN));
    struct member *m;
    muster_code code = member_open(settings, &m);
    if (code != MUSTER_OK)
        return code;
    /* Pairs with the acquire load in seat_mode(), in common/shm/observe.c. */
    __atomic_store_n(&member_profile(m)->mode, MUSTER_MODE_HOST, __ATOMIC_RELEASE);
    member_profile(m)->connected = 1;
    member_announce(m);
    *out = m->channel;
    return MUSTER_OK;
}

struct settings member_settings(const struct member *m)
{
    struct settings settings = m->settings;
    /* The timeout publishes nothing, so relaxed is enough. */
    settings.timeout_ms = __atomic_load_n(&m->timeout_ms, __ATOMIC_RELAXED);
    return settings;
}

muster_code member_open_like(const struct member *like, const struct settings *settings,
                             muster_barrier **out)
{
    return like->backend ? like->backend->open_like(like, settings, out) : host_open(settings, out);
}

muster_code muster_open(const muster_options *options, muster_barrier **barrier)
{
    if (!barrier)
        return error_set_no_place("barrier");
    *barrier = NULL;
    struct settings settings;
    muster_code code = settings_resolve(options, &settings);
    return code == MUSTER_OK ? host_open(&settings, barrier) : code;
}

muster_code binding_open_for_script(const muster_options *options, uint32_t depth,
                                    muster_barrier **barrier)
{
    *barrier = NULL;
    struct settings settings;
    muster_code code = settings_resolve(options, &settings);
    settings.script_depth = depth;
    return code == MUSTER_OK ? host_open(&settings, barrier) : code;
}

void muster_close(muster_barrier *barrier)
{
    if (barrier && barrier->channel == 0)
        member_close(barrier->member);
}

muster_code muster_reset(muster_barrier **barrier, int32_t rank, int32_t ranks)
{
    muster_code code = handle_check(barrier ? *barrier : NULL);
    if (code != MUSTER_OK)
        return code;
    if ((*barrier)->channel != 0)
        return error_set(MUSTER_E_INVALID, "a channel cannot be reset alone; reset its barrier");

    struct member *old = (*barrier)->member;
    struct settings settings = member_settings(old);
    settings.after_incarnation = old->connection.incarnation;
    rank = rank == -1 ? (int32_t)settings.rank : rank;
    ranks = ranks == 0 ? (int32_t)shape_ranks(&settings.shape) : ranks;
    if (!settings.shape.job_ranks)
        code = settings_place(&settings, rank, ranks);
    else if (rank != (int32_t)settings.rank || ranks != (int32_t)settings.shape.job_ranks)
        code = handle_check_one_host(*barrier, "resets to another rank or size");
    if (code == MUSTER_OK)
        code = member_open_like(old, &settings, barrier);
    if (code == MUSTER_OK)
        member_close(old);
    return code;
}

muster_code muster_set_timeout(muster_barrier *barrier, uint64_t timeout_ms)
{
    muster_code code = handle_check(barrier);
    if (code == MUSTER_OK)
        timeout_set(barrier->member, timeout_ms ? MIN(timeout_ms, LIMIT_TIMEOUT_MS)
                                                : barrier->member->settings.timeout_ms);
    return code;
}

void binding_set_timeout(muster_barrier *b, uint64_t timeout_ms)
{
    if (handle_enter(b) != MUSTER_OK) /* The wait that follows says why. */
        return;
    b->timeout_ms = MIN(timeout_ms, LIMIT_TIMEOUT_MS);
    timeout_note(b->member, b->timeout_ms);
    handle_leave(b, MUSTER_OK);
}

muster_code muster_channel(muster_barrier *barrier, uint32_t index, muster_barrier **channel)
{
    muster_code code = handle_check(barrier);
    if (code != MUSTER_OK)
        return code;
    uint32_t channels = barrier->member->settings.shape.channels;
    if (!channel)
        return error_set_no_place("channel");
    if (index >= channels)
        return error_set(MUSTER_E_INVALID,
                         "channel %u is out of range; use 0 to %u, or open with more channels",
                         index, channels - 1);
    *channel = &barrier->member->channel[index];
    return MUSTER_OK;
}

muster_code muster_info_get(const muster_barrier *barrier, muster_info *info)
{
    muster_code code = handle_check(barrier);
    if (code != MUSTER_OK)
        return code;
    if (!info)
        return error_set(MUSTER_E_INVALID, "info is NULL; pass the address of a muster_info");
    const struct member *m = barrier->member;
    struct segment_profile profile;
    observe_profile(&m->segment, m->settings.seat, &profile);
    *info = (muster_info){
        .job = m->settings.job,
        .name = m->settings.name,
        .note = profile.note[0] ? member_profile(m)->note : "",
        .rank = (int32_t)m->settings.rank,
        .ranks = (int32_t)shape_ranks(&m->settings.shape),
        .mode = (muster_mode)profile.mode,
        .channel = barrier->channel,
        .channels = m->settings.shape.channels,
        .group = m->settings.group,
        .groups = m->settings.groups,
        .host_ranks = (int32_t)shape_local_seats(&m->settings.shape),
        .timeout_ms = __atomic_load_n(&m->timeout_ms, __ATOMIC_RELAXED), /* Publishes nothing. */
        .clock_error_ns = profile.clock_error_ns,
    };
    return MUSTER_OK;
}
