#include <errno.h>
#include <inttypes.h>
#include <libgen.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#include "common/ipc/socket.h"
#include "common/util/clock.h"
#include "common/util/process.h"
#include "common/util/text.h"
#include "proto/limit.h"

#define LOGIN_FOLDERS "/run/user/"
#define SHOWN_PATH_SIZE TEXT_ESCAPED_SIZE(SOCKET_PATH_SIZE)

static void temporary_socket(char path[SOCKET_PATH_SIZE])
{
    snprintf(path, SOCKET_PATH_SIZE, "/tmp/muster-%u/muster.sock", geteuid());
}

void socket_user_path(char path[SOCKET_PATH_SIZE])
{
    /* The folder may not exist: a scheduler passes XDG_RUNTIME_DIR on to nodes where the user has
     * never logged in. */
    const char *runtime = secure_getenv("XDG_RUNTIME_DIR");
    struct stat folder;
    if (!runtime || runtime[0] != '/' || stat(runtime, &folder) < 0 || !S_ISDIR(folder.st_mode) ||
        folder.st_uid != geteuid() ||
        snprintf(path, SOCKET_PATH_SIZE, "%s/muster/muster.sock", runtime) >= SOCKET_PATH_SIZE)
        temporary_socket(path);
}

bool socket_fallback_path(char path[SOCKET_PATH_SIZE])
{
    /* A login creates /run/user/UID. A daemon that was started before the login listens under /tmp.
     */
    socket_user_path(path);
    bool may_be_new = !strncmp(path, LOGIN_FOLDERS, strlen(LOGIN_FOLDERS));
    temporary_socket(path);
    return may_be_new;
}

bool socket_is_named(const char *path, const char *prefix)
{
    const char *name = path ? strrchr(path, '/') : NULL;
    if (!name || strncmp(++name, prefix, strlen(prefix)) != 0)
        return false;
    name += strlen(prefix);
    return strspn(name, "0123456789abcdef") == 16 && !strcmp(name + 16, ".sock");
}

void socket_rename(char path[SOCKET_PATH_SIZE], const char *prefix, uint64_t hash)
{
    char old[SOCKET_PATH_SIZE];
    memcpy(old, path, sizeof old);
    snprintf(path, SOCKET_PATH_SIZE, "%.79s/%s%016" PRIx64 ".sock", dirname(old), prefix, hash);
}

static bool socket_rename_for_slurm(char path[SOCKET_PATH_SIZE])
{
    const char *job = secure_getenv("SLURM_JOB_ID");
    if (job && *job)
        socket_rename(path, SOCKET_SLURM_PREFIX, hash_bytes(job, strlen(job)));
    return job && *job;
}

void socket_on_demand_path(char path[SOCKET_PATH_SIZE])
{
    socket_user_path(path);
    socket_rename_for_slurm(path);
}

int socket_check_folder(const char *socket_path)
{
    char copy[SOCKET_PATH_SIZE];
    struct stat folder;
    snprintf(copy, sizeof copy, "%s", socket_path);
    if (lstat(dirname(copy), &folder) < 0)
        return -errno;
    bool is_private = folder.st_uid == geteuid() && !(folder.st_mode & (S_IRWXG | S_IRWXO));
    return S_ISDIR(folder.st_mode) && is_private ? 0 : -EPERM;
}

/* Returns the socket, or -errno. */
static int connect_to(const char *path, uint64_t deadline_ns)
{
    struct sockaddr_un address = { .sun_family = AF_UNIX };
    snprintf(address.sun_path, sizeof address.sun_path, "%s", path);
    descriptor_reserve_streams();
    int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    if (fd < 0)
        return -errno;
    while (connect(fd, (struct sockaddr *)&address, sizeof address) < 0) {
        int err = errno;
        /* EAGAIN is a full backlog, whose draining cannot be polled for. */
        if ((err != EAGAIN && err != EINTR) || clock_monotonic_ns() >= deadline_ns) {
            close(fd);
            return -err;
        }
        clock_sleep(NS_PER_MS);
    }
    return fd;
}

static bool nobody_listens(int err)
{
    return err == -ENOENT || err == -ECONNREFUSED || err == -ENOTDIR;
}

static muster_code explain(int err, const char *path, char error[SOCKET_ERROR_SIZE])
{
    muster_code code = MUSTER_E_NO_DAEMON;
    const char *fix = "start musterd, start the job with 'muster run' or 'muster exec', or set "
                      "MUSTER_SOCKET to a daemon's socket";
    char shown[SHOWN_PATH_SIZE];
    char cause[128];
    if (err == -EACCES || err == -EPERM) {
        code = MUSTER_E_DENIED;
        fix = "check the permissions of the socket and its folder";
    } else if (err == -EMFILE || err == -ENFILE || err == -ENOMEM || err == -ENOBUFS) {
        code = MUSTER_E_LIMIT;
        fix = "close some barriers or files, or raise 'ulimit -n'";
    } else if (err == -EAGAIN) {
        fix = "it takes no connections, so check whether it is stopped";
    }
    snprintf(error, SOCKET_ERROR_SIZE, "cannot reach musterd at %s: %s; %s",
             text_escape(path, shown, sizeof shown), strerror_r(-err, cause, sizeof cause), fix);
    return code;
}

/* Tries the Slurm job's socket or else the user's own, in both places where it may be. Returns as
 * connect_to(), and `path` is the socket that the result is about. */
static int connect_to_own(bool is_slurm_jobs, uint64_t deadline_ns, char path[SOCKET_PATH_SIZE])
{
    char other[SOCKET_PATH_SIZE];
    bool has_other = socket_fallback_path(other);
    socket_user_path(path);
    if (is_slurm_jobs && !(socket_rename_for_slurm(path) && socket_rename_for_slurm(other)))
        return -ENOENT;
    int err = socket_check_folder(path);
    int fd = err ? err : connect_to(path, deadline_ns);
    if (!nobody_listens(fd) || !has_other || socket_check_folder(other))
        return fd;
    int other_fd = connect_to(other, deadline_ns);
    if (other_fd >= 0)
        memcpy(path, other, sizeof other);
    return other_fd >= 0 ? other_fd : fd;
}

static muster_code connect_default(uint64_t deadline_ns, int *fd, char path[SOCKET_PATH_SIZE],
                                   char error[SOCKET_ERROR_SIZE])
{
    snprintf(path, SOCKET_PATH_SIZE, "%s", SOCKET_SYSTEM_PATH);
    int system_fd = connect_to(path, deadline_ns);
    if (system_fd >= 0) {
        *fd = system_fd;
        return MUSTER_OK;
    }
    /* Fall back to the user's daemon only if the system's is absent or closed to this user. If it
     * is only busy, a job's ranks would end up on two daemons. */
    if (!nobody_listens(system_fd) && system_fd != -EACCES)
        return explain(system_fd, path, error);

    char shown[SHOWN_PATH_SIZE];
    socket_user_path(path);
    if (socket_check_folder(path) == -EPERM) {
        snprintf(error, SOCKET_ERROR_SIZE,
                 "the folder of %s is not yours alone; it must belong to you and have mode 0700, "
                 "or set MUSTER_SOCKET",
                 text_escape(path, shown, sizeof shown));
        return MUSTER_E_DENIED;
    }
    int user_fd = connect_to_own(true, deadline_ns, path);
    if (nobody_listens(user_fd))
        user_fd = connect_to_own(false, deadline_ns, path);
    if (user_fd >= 0) {
        *fd = user_fd;
        return MUSTER_OK;
    }
    if (!nobody_listens(user_fd))
        return explain(user_fd, path, error);
    if (system_fd == -EACCES)
        return explain(system_fd, SOCKET_SYSTEM_PATH, error);
    char both[2 * SOCKET_PATH_SIZE];
    snprintf(both, sizeof both, "%s or %s", SOCKET_SYSTEM_PATH, path);
    return explain(user_fd, both, error);
}

muster_code socket_connect(const char *wanted, uint64_t deadline_ns, int *fd,
                           char path[SOCKET_PATH_SIZE], char error[SOCKET_ERROR_SIZE])
{
    *fd = -1;
    if (!wanted) {
        wanted = secure_getenv("MUSTER_SOCKET");
        if (!wanted || !wanted[0])
            return connect_default(deadline_ns, fd, path, error);
    }
    size_t length = strlen(wanted);
    if (length == 0 || length >= SOCKET_PATH_SIZE) {
        char shown[SHOWN_PATH_SIZE];
        snprintf(error, SOCKET_ERROR_SIZE,
                 "the socket path \"%s\" has %zu bytes; choose one of 1 to %d bytes",
                 text_escape(wanted, shown, sizeof shown), length, SOCKET_PATH_SIZE - 1);
        return MUSTER_E_INVALID;
    }
    memmove(path, wanted, length + 1); /* A caller that reconnects passes path as wanted. */
    int connected = connect_to(path, deadline_ns);
    if (connected < 0)
        return explain(connected, path, error);
    *fd = connected;
    return MUSTER_OK;
}

/* Waits for the event on fd. Returns 0 if the caller should try its read or write again, or
 * -errno. */
static int wait_for(int fd, short event, uint64_t deadline_ns)
{
    uint64_t now_ns = clock_monotonic_ns();
    if (now_ns >= deadline_ns)
        return -ETIMEDOUT;
    struct pollfd watched = { .fd = fd, .events = event };
    struct timespec longest = clock_timespec(deadline_ns - now_ns);
    return ppoll(&watched, 1, &longest, NULL) < 0 && errno != EINTR ? -errno : 0;
}

static bool reply_is_waiting(int fd)
{
    int bytes = 0;
    return ioctl(fd, FIONREAD, &bytes) == 0 && bytes > 0;
}

int socket_send(int fd, Muster__Request *request, int pass_fd, uint64_t deadline_ns)
{
    uint8_t bytes[FRAME_HEAD_BYTES + LIMIT_REQUEST_BYTES];
    request->version = PROTOCOL_VERSION;
    size_t size = frame_size(&request->base);
    if (size > sizeof bytes)
        return -EMSGSIZE;
    frame_pack(&request->base, bytes);

    for (size_t at = 0; at < size;) {
        ssize_t sent = frame_send(fd, bytes + at, size - at, at ? -1 : pass_fd);
        /* A daemon that turns a connection away first says why, and the caller should hear it. */
        if (sent == -EPIPE || sent == -ECONNRESET)
            return reply_is_waiting(fd) ? 0 : -ECONNRESET;
        int err = sent == 0 ? wait_for(fd, POLLOUT, deadline_ns) : 0;
        if (sent < 0 || err)
            return err ? err : (int)sent;
        at += (size_t)sent;
    }
    return 0;
}

static int frame_await(struct frame_reader *reader, int fd, uint64_t deadline_ns)
{
    for (;;) {
        int progress = frame_read(reader, fd);
        if (progress)
            return progress < 0 ? progress : 0;
        int err = wait_for(fd, POLLIN, deadline_ns);
        if (err)
            return err;
    }
}

int socket_receive(int fd, Muster__Reply **reply, int *passed_fd, uint64_t deadline_ns)
{
    struct frame_reader reader;
    frame_reader_init(&reader, LIMIT_REPLY_BYTES, NULL, NULL);
    *reply = NULL;
    if (passed_fd)
        descriptor_reserve_streams();
    int err = frame_await(&reader, fd, deadline_ns);
    if (!err && reader.lost_fd && passed_fd)
        err = -EMFILE;
    if (!err) {
        *reply = muster__reply__unpack(NULL, reader.length, reader.body);
        err = *reply ? 0 : -EPROTO;
    }
    if (passed_fd)
        *passed_fd = err ? -1 : reader.fd;
    if (passed_fd && !err)
        reader.fd = -1;
    frame_reader_clear(&reader);
    return err;
}
