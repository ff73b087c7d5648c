#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "common/util/clock.h"
#include "common/util/hash.h"
#include "common/util/process.h"

/* Fields of /proc/PID/stat, as proc(5) numbers them. */
#define STAT_STATE 3
#define STAT_PARENT 4
#define STAT_THREADS 20
#define STAT_START 22
#define STAT_IGNORED 33

/* Deeper than any tree of processes. Pids that are reused during a walk could form a loop. */
#define ANCESTORS_MAX 64

/* Far more processes than can start in one clock tick, and far fewer than there are pids. */
#define PIDS_PER_TICK_MAX 8192

struct process_stat {
    char name[16];
    char state;
    pid_t parent;
    uint64_t threads;
    uint64_t start_ticks;
    uint64_t ignored_signals;
};

/* Returns what follows the last `mark` in a small file, or NULL. */
static const char *file_tail(const char *path, char mark, char *text, size_t size)
{
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    if (fd < 0)
        return NULL;
    ssize_t length = read(fd, text, size - 1);
    close(fd);
    text[length > 0 ? length : 0] = '\0';
    const char *found = strrchr(text, mark);
    return found ? found + 1 : NULL;
}

static bool stat_read(pid_t pid, struct process_stat *out)
{
    char path[32];
    char text[1024];
    snprintf(path, sizeof path, "/proc/%d/stat", pid);
    /* The program's name comes before the other fields, in parentheses, and may hold any character.
     * So the fields start after the last ')'. */
    const char *space = file_tail(path, ')', text, sizeof text);
    const char *name = space ? strchr(text, '(') : NULL;
    if (name)
        snprintf(out->name, sizeof out->name, "%.*s", (int)(space - name - 2), name + 1);
    for (int field = STAT_STATE; space && *space; field++, space = strchr(space + 1, ' ')) {
        if (field == STAT_STATE)
            out->state = space[1];
        if (field == STAT_PARENT)
            out->parent = (pid_t)strtol(space, NULL, 10);
        if (field == STAT_THREADS)
            out->threads = strtoull(space, NULL, 10);
        if (field == STAT_START)
            out->start_ticks = strtoull(space, NULL, 10);
        if (field == STAT_IGNORED) {
            out->ignored_signals = strtoull(space, NULL, 10);
            return true;
        }
    }
    return false;
}

pid_t process_thread_id(void)
{
    return (pid_t)syscall(SYS_gettid);
}

struct process process_identify(pid_t pid)
{
    struct process_stat stat = { 0 };
    stat_read(pid, &stat);
    return (struct process){ .pid = pid, .start_ticks = stat.start_ticks };
}

bool process_is_same(struct process a, struct process b)
{
    return a.pid > 0 && a.pid == b.pid && a.start_ticks == b.start_ticks;
}

enum process_state process_state(struct process process)
{
    struct process_stat stat = { 0 };
    if (process.pid <= 0)
        return PROCESS_RUNNING;
    if (!stat_read(process.pid, &stat))
        return kill(process.pid, 0) < 0 && errno == ESRCH ? PROCESS_GONE : PROCESS_RUNNING;
    /* A process whose first thread has ended shows as a zombie while its others run. */
    bool has_ended = (stat.state == 'Z' || stat.state == 'X') && stat.threads <= 1;
    if (has_ended || (process.start_ticks && process.start_ticks != stat.start_ticks))
        return PROCESS_GONE;
    return stat.state == 'T' || stat.state == 't' ? PROCESS_STOPPED : PROCESS_RUNNING;
}

bool process_ignores(pid_t pid, int signal_number)
{
    struct process_stat stat;
    return stat_read(pid, &stat) && (stat.ignored_signals >> (signal_number - 1) & 1);
}

uint64_t process_namespace(const char *kind)
{
    char path[32];
    struct stat about;
    snprintf(path, sizeof path, "/proc/self/ns/%s", kind);
    return stat(path, &about) == 0 ? about.st_ino : 0;
}

pid_t process_parent(pid_t pid)
{
    struct process_stat stat = { 0 };
    stat_read(pid, &stat);
    return stat.parent;
}

pid_t process_ancestor(pid_t pid, const char *name, pid_t or_pid)
{
    struct process_stat stat = { .parent = process_parent(pid) };
    for (int depth = 0; stat.parent && depth < ANCESTORS_MAX; depth++) {
        pid = stat.parent;
        if (pid == or_pid)
            return pid;
        if (!stat_read(pid, &stat))
            return 0;
        if (strstr(stat.name, name))
            return pid;
    }
    return 0;
}

struct process process_newest(void)
{
    char text[128];
    uint64_t tick_ns = NS_PER_S / (uint64_t)sysconf(_SC_CLK_TCK);
    uint64_t ticks = clock_read_ns(CLOCK_BOOTTIME) / tick_ns;
    const char *last_pid = file_tail("/proc/loadavg", ' ', text, sizeof text);
    return (struct process){ .start_ticks = ticks,
                             .pid = last_pid ? (pid_t)strtol(last_pid, NULL, 10) : 0 };
}

bool process_started_by(struct process process, struct process point)
{
    if (process.start_ticks == 0)
        return false;
    if (process.start_ticks != point.start_ticks)
        return process.start_ticks < point.start_ticks;
    /* A tick is 10 ms, in which a job can die and be restarted. Pids give the order within one,
     * and a wide gap means that they have wrapped around. */
    int gap = point.pid - process.pid;
    return point.pid > 0 && (abs(gap) < PIDS_PER_TICK_MAX ? gap >= 0 : gap < 0);
}

void descriptor_reserve_streams(void)
{
    for (int stream = STDIN_FILENO; stream <= STDERR_FILENO; stream++) {
        int placeholder = fcntl(stream, F_GETFD) < 0 ? open("/", O_PATH | O_CLOEXEC) : -1;
        if (placeholder > STDERR_FILENO) /* Another thread filled the stream's number first. */
            close(placeholder);
    }
}

uint64_t descriptor_identity(int fd)
{
    struct stat file;
    if (fstat(fd, &file) < 0)
        return 0;
    return hash_number(hash_number(HASH_START, file.st_dev), file.st_ino) | 1;
}

void descriptor_close(int fd, uint64_t identity)
{
    if (fd >= 0 && descriptor_identity(fd) == identity)
        close(fd);
}
