/* Small files, temporary folders, child processes, and finding Muster's other programs. */
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <ftw.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "cli/lib/launch.h"
#include "common/util/process.h"

#define TEMP_DIR_PATTERN "/muster-XXXXXX"

bool temp_dir_create(char folder[TEMP_DIR_SIZE])
{
    const char *parent = getenv("TMPDIR");
    if (!parent || parent[0] != '/' || strlen(parent) + sizeof TEMP_DIR_PATTERN > TEMP_DIR_SIZE)
        parent = "/tmp";
    snprintf(folder, TEMP_DIR_SIZE, "%s" TEMP_DIR_PATTERN, parent);
    if (mkdtemp(folder))
        return true;
    print_stderr("cannot make a folder in %s: %s; set TMPDIR to another", parent, strerror(errno));
    return false;
}

static int remove_entry(const char *path, const struct stat *about, int kind, struct FTW *place)
{
    (void)about, (void)kind, (void)place;
    remove(path);
    return 0;
}

void temp_dir_remove(const char *folder)
{
    nftw(folder, remove_entry, 8, FTW_DEPTH | FTW_PHYS);
}

char *file_read_start(int fd, char *text, size_t size)
{
    ssize_t length = fd < 0 ? 0 : pread(fd, text, size - 1, 0);
    text[length < 0 ? 0 : length] = '\0';
    return text;
}

char *path_read_start(const char *path, char *text, size_t size)
{
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    file_read_start(fd, text, size);
    if (fd >= 0)
        close(fd);
    return text;
}

char *first_line(char *text)
{
    text[strcspn(text, "\n")] = '\0';
    return text;
}

/* Child processes */

#define CAPTURE_TIMEOUT_NS (120 * NS_PER_S) /* A cold GPU driver can take many seconds. */

static void keep_descriptors_from_exec(void)
{
    DIR *descriptors = opendir("/proc/self/fd");
    if (!descriptors)
        return;
    for (const struct dirent *entry; (entry = readdir(descriptors));) {
        long fd = strtol(entry->d_name, NULL, 10);
        if (fd > STDERR_FILENO)
            fcntl((int)fd, F_SETFD, FD_CLOEXEC);
    }
    closedir(descriptors);
}

/* In the child. Returns only on failure, with errno set. */
static void child_exec(const struct child_setup *setup, pid_t parent)
{
    if (setup->dies_with_parent && (prctl(PR_SET_PDEATHSIG, SIGKILL) < 0 || getppid() != parent))
        return;
    if (setup->group)
        setpgid(0, setup->group);
    if (setup->is_detached) {
        setsid();
        keep_descriptors_from_exec();
    }
    for (int stream = 0; stream < 3; stream++) {
        int fd = setup->streams[stream];
        if (fd == CHILD_DEV_NULL)
            fd = open("/dev/null", O_RDWR | O_CLOEXEC);
        if (fd != stream && (fd < 0 || dup2(fd, stream) < 0))
            return;
    }
    for (size_t i = 0; i < sizeof setup->env / sizeof *setup->env; i++) {
        for (const char *const *change = setup->env[i]; change && *change; change++) {
            if (strchr(*change, '=') ? putenv((char *)*change) : unsetenv(*change))
                return;
        }
    }
    sigset_t none;
    sigemptyset(&none);
    sigprocmask(SIG_SETMASK, setup->blocked ? setup->blocked : &none, NULL);
    execvp(setup->argv[0], (char *const *)setup->argv);
}

pid_t child_start(const struct child_setup *setup)
{
    int report[2]; /* A pipe for the child's errno. A successful exec closes it. */
    if (pipe2(report, O_CLOEXEC) < 0)
        return -errno;
    pid_t parent = getpid(), pid = fork();
    int err = pid < 0 ? errno : 0;
    if (pid == 0) {
        child_exec(setup, parent);
        err = errno;
        _exit(write(report[1], &err, sizeof err) < 0 ? 126 : 127);
    }
    close(report[1]);
    if (pid > 0 && read(report[0], &err, sizeof err) > 0)
        waitpid(pid, NULL, 0);
    close(report[0]);
    return err ? -err : pid;
}

int child_status(int wait_status)
{
    return WIFSIGNALED(wait_status) ? EXIT_SIGNAL_BASE + WTERMSIG(wait_status)
                                    : WEXITSTATUS(wait_status);
}

/* A zombie counts as ended. */
static bool has_ended(pid_t pid)
{
    return process_state((struct process){ .pid = pid }) == PROCESS_GONE;
}

bool child_await(pid_t pid, uint64_t deadline_ns, int *status)
{
    for (;; clock_sleep(NS_PER_MS)) {
        int wait_status = 0;
        pid_t ended = waitpid(pid, &wait_status, WNOHANG);
        if (ended == pid || (ended < 0 && has_ended(pid))) {
            if (status)
                *status = child_status(wait_status);
            return true;
        }
        if (clock_monotonic_ns() >= deadline_ns)
            return false;
    }
}

int child_capture(const char *const *argv, const char *const *env, const char *input, char *output,
                  size_t size)
{
    int in = memfd_create("input", MFD_CLOEXEC), out = memfd_create("output", MFD_CLOEXEC);
    int status = -ETIMEDOUT;
    if (in < 0 || out < 0 || pwrite(in, input, strlen(input), 0) < 0) {
        status = -errno;
    } else {
        pid_t pid = child_start(&(struct child_setup){
            .argv = argv, .env = { env }, .streams = { in, out, out }, .is_detached = true });
        if (pid < 0)
            status = pid;
        else if (!child_await(pid, clock_monotonic_ns() + CAPTURE_TIMEOUT_NS, &status))
            kill(pid, SIGKILL);
    }
    file_read_start(out, output, size);
    if (in >= 0)
        close(in);
    if (out >= 0)
        close(out);
    return status;
}

size_t children_list(pid_t *children, size_t room)
{
    siginfo_t any;
    if (waitid(P_ALL, 0, &any, WEXITED | WNOHANG | WNOWAIT) < 0)
        return 0;
    DIR *all = opendir("/proc");
    if (!all)
        return 0;
    size_t count = 0;
    pid_t self = getpid();
    for (const struct dirent *entry; count < room && (entry = readdir(all));) {
        pid_t pid = (pid_t)strtol(entry->d_name, NULL, 10);
        if (pid > 0 && process_parent(pid) == self && !has_ended(pid))
            children[count++] = pid;
    }
    closedir(all);
    return count;
}

void descriptors_let_go(const int *kept, size_t count)
{
    int null = open("/dev/null", O_RDWR | O_CLOEXEC);
    dup2(null, STDIN_FILENO);
    dup2(null, STDOUT_FILENO);
    DIR *descriptors = opendir("/proc/self/fd");
    if (!descriptors)
        return;
    for (const struct dirent *entry; (entry = readdir(descriptors));) {
        int fd = (int)strtol(entry->d_name, NULL, 10);
        bool is_kept = fd <= STDERR_FILENO || fd == dirfd(descriptors);
        for (size_t i = 0; i < count; i++)
            is_kept |= fd == kept[i];
        if (!is_kept)
            close(fd);
    }
    closedir(descriptors);
}

int cores_allowed(void)
{
    cpu_set_t allowed;
    if (sched_getaffinity(0, sizeof allowed, &allowed) < 0)
        return (int)sysconf(_SC_NPROCESSORS_ONLN);
    return CPU_COUNT(&allowed);
}

/* Muster's other programs */

static bool file_find(const char *built, mode_t type, int use, char path[PATH_MAX])
{
    struct stat about;
    char folder[PATH_MAX];
    if (!realpath("/proc/self/exe", folder))
        return false;
    *strrchr(folder, '/') = '\0';
    const char *name = strrchr(built, '/') + 1;
    const char *const places[][2] = {
        { "..", built }, { ".", name }, { BIN_TO_LIBEXEC, name }, { BIN_TO_SBIN, name }
    };
    for (size_t i = 0; i < sizeof places / sizeof *places; i++) {
        const char *start = places[i][0][0] == '/' ? "" : folder;
        snprintf(path, PATH_MAX, "%s/%s/%s", start, places[i][0], places[i][1]);
        if (stat(path, &about) == 0 && (about.st_mode & S_IFMT) == type && access(path, use) == 0)
            return true;
    }
    return false;
}

bool program_find(const char *built, char path[PATH_MAX])
{
    return file_find(built, S_IFREG, X_OK, path);
}

bool installed_find(const char *built, bool is_folder, char path[PATH_MAX])
{
    char found[PATH_MAX];
    return file_find(built, is_folder ? S_IFDIR : S_IFREG, R_OK, found) && realpath(found, path);
}

bool program_require(const char *built, char path[PATH_MAX])
{
    if (program_find(built, path))
        return true;
    print_stderr("cannot find %s near this program; build or install all of Muster",
                 strrchr(built, '/') + 1);
    return false;
}

int worker_count_cards(const char *built, char path[PATH_MAX])
{
    if (!program_find(built, path))
        return -1;
    char output[64];
    if (child_capture((const char *[]){ path, "--cards", NULL }, NULL, "", output, sizeof output))
        return -1;
    char *end;
    long cards = strtol(output, &end, 10);
    return end == output || cards < 0 || cards > INT_MAX ? -1 : (int)cards;
}
