/* The lease file lies beside a private daemon's socket from before it starts until it has ended,
 * and holds its pid. Two of its bytes are locks, which the kernel gives back when a holder dies. */
#include "cli/lease.h"

#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "cli/ask.h"
#include "cli/command.h"
#include "cli/locate.h"
#include "cli/own_daemon.h"
#include "cli/print.h"
#include "cli/scratch.h"
#include "proto/clock.h"

enum lock_byte {
    GATE, /* Held alone, while joining or leaving. */
    USERS /* Shared by all who use the daemon. */
};

static bool lock(int fd, enum lock_byte byte, short type, int how)
{
    struct flock range = { .l_type = type, .l_whence = SEEK_SET, .l_start = byte, .l_len = 1 };
    return fcntl(fd, how, &range) == 0;
}

static char *lease_path(const struct lease *lease, char path[PATH_MAX])
{
    snprintf(path, PATH_MAX, "%s.lease", lease->socket);
    return path;
}

static char *folder_path(const struct lease *lease, char path[PATH_MAX])
{
    snprintf(path, PATH_MAX, "%s", lease->socket);
    return dirname(path);
}

static void choose_socket(struct lease *lease)
{
    const char *named = getenv("MUSTER_SOCKET");
    lease->owns_folder = !named || !*named;
    if (lease->owns_folder)
        call_user_socket(lease->socket);
    else
        snprintf(lease->socket, sizeof lease->socket, "%s", named);
}

static int make_own_folder(const struct lease *lease)
{
    char path[PATH_MAX];
    int err;
    do {
        if (mkdir(folder_path(lease, path), 0700) < 0 && errno != EEXIST)
            return -errno;
        err = call_check_folder(lease->socket);
    } while (err == -ENOENT); /* The last user has just removed it. */
    return err;
}

/* Opens the lease file and holds its gate. Returns 0 or -errno. */
static int enter_gate(struct lease *lease)
{
    for (;;) {
        char path[PATH_MAX];
        int err = lease->owns_folder ? make_own_folder(lease) : 0;
        if (err)
            return err;
        int fd = open(lease_path(lease, path), O_RDWR | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0600);
        if (fd < 0 && errno == ENOENT && lease->owns_folder)
            continue; /* The last user has just removed the folder. */
        if (fd < 0)
            return -errno;

        struct stat held, named;
        if (fstat(fd, &held) < 0 || held.st_uid != geteuid())
            err = -EPERM;
        else if (!lock(fd, GATE, F_WRLCK, F_SETLKW))
            err = -errno;
        else if (lstat(path, &named) == 0 && named.st_ino == held.st_ino) {
            lease->fd = fd;
            return 0;
        }
        close(fd);
        if (err)
            return err;
    }
}

/* Looks for a daemon that runs by itself. Gives MUSTER_E_NO_DAEMON also for a private one. */
static muster_code find_standing_daemon(struct lease *lease, char error[CALL_ERROR_SIZE])
{
    char path[PATH_MAX];
    int fd;
    muster_code code =
        call_connect(NULL, clock_monotonic_ns() + 10 * NS_PER_S, &fd, lease->socket, error);
    if (code != MUSTER_OK)
        return code;
    /* A private daemon that has lost its lease file has also hung up. */
    bool is_private = access(lease_path(lease, path), F_OK) == 0 ||
                      poll(&(struct pollfd){ fd, POLLRDHUP, 0 }, 1, 0) > 0;
    close(fd);
    return is_private ? MUSTER_E_NO_DAEMON : MUSTER_OK;
}

static bool start_daemon(const struct lease *lease)
{
    char musterd[PATH_MAX];
    if (!locate_needed("daemon/musterd", musterd))
        return false;
    pid_t pid = own_daemon_start(musterd, lease->socket);
    if (pid < 0)
        return false;
    if (pwrite(lease->fd, &pid, sizeof pid, 0) == sizeof pid)
        return true;
    print_error("cannot write beside %s: %s", lease->socket, strerror(errno));
    own_daemon_stop(pid, lease->socket);
    return false;
}

/* For when the usual place cannot be had: a socket that only this command's ranks know. */
static int enter_fresh_folder(struct lease *lease, int cause)
{
    char folder[SCRATCH_FOLDER_SIZE], usual[CALL_PATH_SIZE];
    if (!scratch_create(folder))
        return cause;
    memcpy(usual, lease->socket, sizeof usual);
    snprintf(lease->socket, sizeof lease->socket, "%s/muster.sock", folder);
    lease->owns_folder = true;
    print_error("cannot start a daemon at %s: %s; see this job with 'muster status --socket %s'",
                usual, strerror(-cause), lease->socket);
    return enter_gate(lease);
}

int lease_take(struct lease *lease)
{
    *lease = (struct lease){ .fd = -1 };
    struct answer answer = { 0 };
    muster_code code = find_standing_daemon(lease, answer.error);
    if (code == MUSTER_OK)
        return EXIT_FINE;
    choose_socket(lease);
    /* Someone else's folder in the place of the user's own must not keep the user from working. */
    if (code != MUSTER_E_NO_DAEMON && !(code == MUSTER_E_DENIED && lease->owns_folder))
        return answer_fail(&answer, code);

    int err = enter_gate(lease);
    if (err)
        err = enter_fresh_folder(lease, err);
    if (err) {
        print_error("cannot start a daemon at %s: %s", lease->socket, strerror(-err));
        return EXIT_NO_DAEMON;
    }
    lock(lease->fd, USERS, F_RDLCK, F_SETLKW);
    if (own_daemon_listener(lease->socket) < 0 && !start_daemon(lease)) {
        lease_give_back(lease);
        return EXIT_NO_DAEMON;
    }
    lock(lease->fd, GATE, F_UNLCK, F_SETLK);
    return EXIT_FINE;
}

void lease_give_back(struct lease *lease)
{
    if (lease->fd < 0)
        return;
    lock(lease->fd, GATE, F_WRLCK, F_SETLKW);
    if (lock(lease->fd, USERS, F_WRLCK, F_SETLK)) {
        char path[PATH_MAX];
        pid_t started;
        /* The pid alone is not enough: the daemon may have died, and its pid gone to another. */
        if (pread(lease->fd, &started, sizeof started, 0) == sizeof started)
            own_daemon_stop(own_daemon_listener(lease->socket) == started ? started : 0,
                            lease->socket);
        unlink(lease_path(lease, path));
        if (lease->owns_folder)
            rmdir(folder_path(lease, path));
    }
    close(lease->fd);
}

void lease_sweep(void)
{
    char path[PATH_MAX];
    struct lease lease = { .fd = -1 };
    choose_socket(&lease);
    if (access(lease_path(&lease, path), F_OK) == 0 && enter_gate(&lease) == 0)
        lease_give_back(&lease);
}
