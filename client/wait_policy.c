/* Whether a host thread spins before it sleeps: only if every rank can have a core. */
#include "client/client.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#define CGROUP_ROOT "/sys/fs/cgroup"

/* The tightest CPU quota of this process's cgroup and those above it. It is read once. */
static struct {
    uint32_t cores; /* Rounded down, but to at least 1. 0: there is no quota. */
    uint64_t cgroup;
} quota;

/* Reads up to two numbers from a file's first line, with 0 for "max". False if the file cannot be
 * opened. */
static bool numbers_read(const char *folder, const char *name, long long numbers[2])
{
    char path[PATH_MAX + 32], line[64] = "";
    snprintf(path, sizeof path, "%s/%s", folder, name);
    FILE *file = fopen(path, "re");
    if (!file)
        return false;
    char *rest = fgets(line, sizeof line, file) ? line : "";
    fclose(file);
    numbers[0] = strtoll(rest, &rest, 10);
    numbers[1] = strtoll(rest, NULL, 10);
    return true;
}

static void quota_read_folder(const char *folder)
{
    long long max[2] = { 0 }, period[2] = { 0 };
    struct stat about;
    if (!numbers_read(folder, "cpu.max", max) && numbers_read(folder, "cpu.cfs_quota_us", max) &&
        numbers_read(folder, "cpu.cfs_period_us", period))
        max[1] = period[0];
    if (max[0] <= 0 || max[1] <= 0 || stat(folder, &about) < 0)
        return;
    uint32_t cores = max[0] < max[1] ? 1 : (uint32_t)(max[0] / max[1]);
    if (!quota.cores || cores <= quota.cores) {
        quota.cores = cores;
        quota.cgroup = about.st_ino;
    }
}

/* Each line of /proc/self/cgroup is "ID:CONTROLLERS:PATH", and version 2 names no controllers. */
static void quota_read(void)
{
    char line[PATH_MAX], folder[PATH_MAX];
    FILE *cgroups = fopen("/proc/self/cgroup", "re");
    while (cgroups && fgets(line, sizeof line, cgroups)) {
        char *rest = line;
        strsep(&rest, ":");
        const char *controllers = strsep(&rest, ":");
        if (!rest || (controllers[0] && !strstr(controllers, "cpu")))
            continue;
        snprintf(folder, sizeof folder, CGROUP_ROOT "/%s%s", controllers, strsep(&rest, "\n"));
        for (; strlen(folder) > strlen(CGROUP_ROOT); *strrchr(folder, '/') = '\0')
            quota_read_folder(folder);
    }
    if (cgroups)
        fclose(cgroups);
}

void wait_policy_note_quota(const struct member *m)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, quota_read);
    m->segment.seat[m->settings.seat].quota_cores = quota.cores;
    m->segment.seat[m->settings.seat].quota_cgroup = quota.cgroup;
}

enum wait_policy wait_policy_learn(struct member *m)
{
    const struct segment *s = &m->segment;
    if (!observe_all_opened(s))
        return WAIT_POLICY_UNKNOWN;

    uint32_t policy = WAIT_POLICY_KNOWN | WAIT_POLICY_ONLY_HOSTS;
    for (seat_id seat = 0; seat < s->shape.seats; seat++)
        if (s->seat[seat].profile.gpu_vendor)
            policy &= ~(uint32_t)WAIT_POLICY_ONLY_HOSTS;
    if (observe_has_cores(s, m->settings.seat))
        policy |= WAIT_POLICY_HAS_ROOM;

    /* Relaxed: see wait_policy_get(). */
    __atomic_store_n(&m->policy, policy, __ATOMIC_RELAXED);
    return (enum wait_policy)policy;
}
