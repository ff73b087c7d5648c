/* Watching another library's collectives. The process holds the only seat of a segment of its own,
 * and logs there. So the record outlives the process, and the seat tells of its death. */
#include <dlfcn.h>
#include <errno.h>
#include <inttypes.h>
#include <limits.h>
#include <link.h>
#include <muster/collectives.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <sys/prctl.h>

#include "client/binding.h"
#include "client/client.h"
#include "client/launcher.h"
#include "common/util/process.h"

#define DAEMON_TIMEOUT_MS 2000

struct muster_group {
    struct member *member;
    struct watch_group *shared;
    struct watch_entry *log;
    bool is_open;
    uint64_t closed_as; /* n if it was the nth group to be closed. 0: never used. */
};

struct watcher {
    struct member *member;
    uint64_t closes;
    muster_group group[WATCH_GROUPS];
};

/* Guards starting, the list of groups, the notices and the failure. No collective takes it. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct watcher *watcher; /* Atomic. It is never freed, since any thread may use a group. */
static muster_code start_failure;
static char adapter_job[LIMIT_NAME + 1];

static struct watcher *watcher_get(void)
{
    /* Pairs with the release in watcher_start(), which publishes the member. */
    return __atomic_load_n(&watcher, __ATOMIC_ACQUIRE);
}

/* What `muster exec` says of itself in its variable. All zero without one. */
struct monitor {
    uint64_t id, pid, pid_namespace;
};

static struct monitor monitor_find(void)
{
    char *text = secure_getenv(BINDING_EXEC);
    struct monitor monitor = { 0 };
    if (text) {
        monitor.id = strtoull(text, &text, 16);
        monitor.pid = strtoull(text, &text, 10);
        monitor.pid_namespace = strtoull(text, &text, 10);
    }
    return monitor;
}

static int mpi_library_find(struct dl_phdr_info *object, size_t size, void *path)
{
    (void)size;
    const char *name = basename(object->dlpi_name);
    bool is_mpi = strncmp(name, "libmpi.", 7) == 0 || strncmp(name, "libmpich.", 9) == 0;
    return is_mpi && snprintf(path, PATH_MAX, "%s", object->dlpi_name) > 0;
}

/* Python loads MPI for one module alone, and then only that library's own handle finds it. */
static bool mpi_has_started(void)
{
    char path[PATH_MAX];
    bool is_loaded = dl_iterate_phdr(mpi_library_find, path);
    void *library = dlopen(is_loaded ? path : NULL, RTLD_LAZY | RTLD_NOLOAD);
    if (!library)
        return false;
    int (*initialized)(int *) = (int (*)(int *))dlsym(library, "PMPI_Initialized");
    int has_started = 0;
    if (initialized)
        initialized(&has_started);
    dlclose(library);
    return has_started;
}

/* Under Yama, only a process that is named here, and its descendants, may take this one's stack.
 * MPI_Init() sets the same to let all ranks copy each other's memory, which must not be undone. */
static void stacks_allow(void)
{
    struct monitor monitor = monitor_find();
    if (monitor.pid && monitor.pid_namespace == process_namespace("pid") && !mpi_has_started())
        prctl(PR_SET_PTRACER, (unsigned long)monitor.pid);
}

static void fork_forget(void)
{
    pthread_mutex_init(&lock, NULL);
    watcher = NULL;
    start_failure = MUSTER_OK;
}

__attribute__((constructor)) static void collectives_init(void)
{
    pthread_atfork(NULL, NULL, fork_forget);
    stacks_allow();
}

void binding_name_watched_job(const char *job)
{
    pthread_mutex_lock(&lock);
    snprintf(adapter_job, sizeof adapter_job, "%s", job);
    pthread_mutex_unlock(&lock);
}

const char *binding_watched_job(void)
{
    const struct watcher *w = watcher_get();
    return w ? w->member->settings.job : "";
}

/* Names the job as an open would. Where that refuses, a wrong name only costs a diagnosis. */
static void job_name(const struct launch *launch, struct settings *settings)
{
    const char *given = getenv("MUSTER_JOB");
    struct launch_job job;
    launcher_job(launch, 0, NULL, &job);
    settings->family = job.family;
    if (given && given[0])
        snprintf(settings->job, sizeof settings->job, "%s", given);
    else if (job.name[0])
        memcpy(settings->job, job.name, sizeof job.name);
    else if (adapter_job[0])
        memcpy(settings->job, adapter_job, sizeof adapter_job);
    else if (settings->watch.monitor)
        snprintf(settings->job, sizeof settings->job, "exec-%08" PRIx32,
                 (uint32_t)settings->watch.monitor);
    else
        snprintf(settings->job, sizeof settings->job, "default");
}

static muster_code watcher_start(int32_t rank, int32_t ranks)
{
    struct launch launch;
    if (launcher_read(&launch) != MUSTER_OK)
        launch = (struct launch){ .rank = -1, .ranks = -1, .host_ranks = -1 };
    launch.daemon_timeout_ms = DAEMON_TIMEOUT_MS;
    rank = rank == -1 && !launch.conflict[0] ? launch.rank : rank;
    ranks = ranks ? ranks : launch.ranks;
    if (rank < 0 || rank >= ranks)
        return error_set(MUSTER_E_INVALID,
                         "rank %d of %d is out of range; give both, or start the program with a "
                         "launcher",
                         rank, ranks);
    struct settings settings = {
        .name = "watched",
        .shape = { .seats = 1, .channels = 1, .first_generation = 1, .is_watch = 1 },
        .timeout_ms = DAEMON_TIMEOUT_MS,
        .watch = { (rank_id)rank, (uint32_t)ranks, monitor_find().id },
    };
    job_name(&launch, &settings);
    struct watcher *fresh = calloc(1, sizeof *fresh);
    if (!fresh)
        return start_failure = error_set_exhausted("watch collectives", ENOMEM);
    start_failure = member_open(&settings, &fresh->member);
    if (start_failure != MUSTER_OK) {
        free(fresh);
        return start_failure;
    }
    member_announce(fresh->member);
    stacks_allow(); /* Again, since a fork does not pass it on. */
    /* Pairs with watcher_get(). */
    __atomic_store_n(&watcher, fresh, __ATOMIC_RELEASE);
    return MUSTER_OK;
}

static muster_code place_check(const struct watch_settings *own, int32_t rank, int32_t ranks)
{
    if ((rank == -1 || (rank_id)rank == own->rank) && (!ranks || (uint32_t)ranks == own->ranks))
        return MUSTER_OK;
    return error_set(MUSTER_E_MISMATCH, "this process is watched as rank %u of %u, not %d of %d",
                     own->rank, own->ranks, rank, ranks);
}

muster_code muster_collectives_watch(int32_t rank, int32_t ranks)
{
    pthread_mutex_lock(&lock);
    muster_code code;
    if (watcher)
        code = place_check(&watcher->member->settings.watch, rank, ranks);
    else if (start_failure != MUSTER_OK)
        code = error_set(start_failure, "this process is not watched, since its first try failed");
    else
        code = watcher_start(rank, ranks);
    pthread_mutex_unlock(&lock);
    return code;
}

/* The caller holds the lock. */
static void notice_add(struct segment_watch *watch, const char *text)
{
    uint64_t count = watch->notice_count;
    char notice[LIMIT_REASON + 1] = "";
    snprintf(notice, sizeof notice, "%s", text);
    if (count >= WATCH_NOTICES)
        return;
    for (uint64_t i = 0; i < count; i++)
        if (strncmp(watch->notice[i], notice, sizeof notice) == 0)
            return;
    shm_copy_in(watch->notice[count], notice, sizeof notice);
    /* Pairs with the acquire in the daemon's notices_read(). */
    __atomic_store_n(&watch->notice_count, count + 1, __ATOMIC_RELEASE);
}

void muster_collectives_notice(const char *text)
{
    pthread_mutex_lock(&lock);
    if (watcher && text)
        notice_add(watcher->member->segment.watch, text);
    pthread_mutex_unlock(&lock);
}

void muster_collectives_fail(const char *reason)
{
    pthread_mutex_lock(&lock);
    struct segment_watch *watch = watcher ? watcher->member->segment.watch : NULL;
    if (watch && reason && !watch->failed_ns) {
        binding_give_reason(watcher->member->channel, reason);
        /* Pairs with the acquire in the daemon's end_describe(), and publishes the reason. */
        __atomic_store_n(&watch->failed_ns, clock_wall_ns(), __ATOMIC_RELEASE);
    }
    pthread_mutex_unlock(&lock);
}

/* A place that was never used, or else the one that was closed longest ago. NULL, with a notice, if
 * the group cannot be watched. */
static muster_group *place_find(struct watcher *w, uint64_t id)
{
    muster_group *found = NULL;
    for (muster_group *group = w->group; group < w->group + WATCH_GROUPS; group++) {
        if (group->shared && group->shared->id == id) {
            if (!group->is_open)
                return group;
            notice_add(w->member->segment.watch,
                       "a process has several ranks of one group, and only its first is watched");
            return NULL;
        }
        if (!group->is_open && (!found || group->closed_as < found->closed_as))
            found = group;
    }
    if (!found)
        notice_add(w->member->segment.watch,
                   "a process has more than 64 groups open, and only its first 64 are watched");
    return found;
}

static void group_publish(struct watch_group *shared, uint64_t id, const char *name, int32_t size,
                          const int32_t *members)
{
    struct watch_group fresh = { .size = (uint32_t)size, .has_members = members != NULL };
    snprintf(fresh.name, sizeof fresh.name, "%s", name ? name : "");
    for (int32_t i = 0; members && i < size; i++)
        if (members[i] >= 0 && members[i] < LIMIT_RANKS)
            rank_set_put(&fresh.members, (rank_id)members[i], true);
    /* A sequence lock. The fence and the last store pair with those in the daemon's group_read().
     */
    __atomic_store_n(&shared->id, 0, __ATOMIC_RELAXED);
    __atomic_thread_fence(__ATOMIC_RELEASE);
    shm_copy_in(shared, &fresh, sizeof fresh);
    __atomic_store_n(&shared->id, id, __ATOMIC_RELEASE);
}

muster_group *muster_group_open(uint64_t id, const char *name, int32_t size, const int32_t *members)
{
    id = id ? id : UINT64_MAX;
    pthread_mutex_lock(&lock);
    muster_group *group = watcher && size > 0 ? place_find(watcher, id) : NULL;
    if (group) {
        struct segment_watch *watch = watcher->member->segment.watch;
        size_t index = (size_t)(group - watcher->group);
        *group =
            (muster_group){ watcher->member, &watch->group[index], watch->log[index], true, 0 };
        group_publish(group->shared, id, name, size, members);
    }
    pthread_mutex_unlock(&lock);
    return group;
}

/* In a forked child, the segment of the parent's groups is no longer mapped. */
static bool is_usable(const muster_group *group)
{
    return group && !group->member->is_forked;
}

void muster_group_rename(muster_group *group, const char *name)
{
    if (!is_usable(group) || !name)
        return;
    /* A reader may see parts of both names once, which does no harm. */
    char fresh[sizeof group->shared->name] = "";
    snprintf(fresh, sizeof fresh, "%s", name);
    shm_copy_in(group->shared->name, fresh, sizeof fresh);
}

void muster_group_close(muster_group *group)
{
    if (!is_usable(group))
        return;
    pthread_mutex_lock(&lock);
    group->is_open = false;
    group->closed_as = ++watcher->closes;
    __atomic_store_n(&group->shared->is_closed, 1, __ATOMIC_RELAXED); /* Publishes nothing. */
    pthread_mutex_unlock(&lock);
}

/* The stores are relaxed: a counter publishes them. A label that is too long gets no site. */
static void entry_fill(struct watch_entry *entry, struct member *m, const char *label,
                       uint64_t count, const char *file, int line)
{
    struct tag tag;
    site_tag(&m->sites, label, file, line, &tag);
    __atomic_store_n(&entry->time_ns, clock_wall_ns(), __ATOMIC_RELAXED);
    __atomic_store_n(&entry->call, count << WATCH_COUNT_SHIFT | tag.site, __ATOMIC_RELAXED);
}

uint64_t muster_collective_enter(muster_group *group, const char *label, uint64_t count,
                                 unsigned flags, const char *file, int line)
{
    if (!is_usable(group))
        return 0;
    struct watch_group *shared = group->shared;
    uint64_t number = __atomic_load_n(&shared->entered, __ATOMIC_RELAXED) + 1; /* Its own store. */
    /* Pairs with the fence in the daemon's log_read(): a reader that sees an old entry overwritten
     * also sees how far `entered` had got, and so knows. */
    __atomic_thread_fence(__ATOMIC_RELEASE);
    entry_fill(&group->log[number % WATCH_LOG_LENGTH], group->member, label, count, file, line);
    /* The releases pair with the acquires in the daemon's counters_read(), which reads in the
     * opposite order. The first publishes the entry. */
    __atomic_store_n(&shared->entered, number, __ATOMIC_RELEASE);
    if (flags & MUSTER_COLLECTIVE_HAS_NO_END)
        __atomic_store_n(&shared->unseen_end, number, __ATOMIC_RELEASE);
    if (!(flags & MUSTER_COLLECTIVE_IS_ENQUEUED))
        __atomic_store_n(&shared->started, number, __ATOMIC_RELEASE);
    return number;
}

static void counter_raise(uint64_t *counter, uint64_t number)
{
    /* The release pairs with the daemon's counters_read(), as in muster_collective_enter(). */
    uint64_t seen = __atomic_load_n(counter, __ATOMIC_RELAXED);
    while (seen < number && !__atomic_compare_exchange_n(counter, &seen, number, true,
                                                         __ATOMIC_RELEASE, __ATOMIC_RELAXED))
        continue;
}

void muster_collective_start(muster_group *group, uint64_t number)
{
    /* The loads are relaxed, since the caller got the number from muster_collective_enter(). */
    if (!is_usable(group) || number <= __atomic_load_n(&group->shared->started, __ATOMIC_RELAXED))
        return;
    /* What makes a rank late is when its GPU gets there, so that time replaces the host's. */
    if (__atomic_load_n(&group->shared->entered, __ATOMIC_RELAXED) - number < WATCH_LOG_LENGTH)
        __atomic_store_n(&group->log[number % WATCH_LOG_LENGTH].time_ns, clock_wall_ns(),
                         __ATOMIC_RELAXED);
    counter_raise(&group->shared->started, number);
}

void muster_collective_leave(muster_group *group, uint64_t number)
{
    if (!is_usable(group))
        return;
    counter_raise(&group->shared->started, number);
    counter_raise(&group->shared->finished, number);
}

void muster_transfer_begin(const char *label, int32_t peer, const char *file, int line)
{
    const struct watcher *w = watcher_get();
    if (!w)
        return;
    struct segment_watch *watch = w->member->segment.watch;
    entry_fill(&watch->transfer, w->member, label, (uint64_t)MAX(peer, -1) + 1, file, line);
    /* Pairs with the acquire in the daemon's transfer_describe(), and publishes the transfer. */
    __atomic_add_fetch(&watch->transfers_begun, 1, __ATOMIC_RELEASE);
}

void muster_transfer_end(void)
{
    const struct watcher *w = watcher_get();
    if (w) /* Relaxed: it publishes nothing. */
        __atomic_add_fetch(&w->member->segment.watch->transfers_ended, 1, __ATOMIC_RELAXED);
}
