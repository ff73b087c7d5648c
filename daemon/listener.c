/* The listening socket and the state folder beside it: claims both, accepts connections, and makes
 * both anew if they are deleted. */
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#include "common/util/clock.h"
#include "daemon/core/log.h"
#include "daemon/server.h"

/* A daemon that was just told to stop, or killed, may hold the lock a moment longer. */
#define LOCK_TIMEOUT_NS (2 * NS_PER_S)
#define LOCK_RETRY_NS (5 * NS_PER_MS)
#define LEFTOVERS_KEPT_S (24 * 3600)

static bool someone_listens(const char *path)
{
    char unused_path[SOCKET_PATH_SIZE];
    char unused_error[SOCKET_ERROR_SIZE];
    int fd;
    if (socket_connect(path, 0, &fd, unused_path, unused_error) != MUSTER_OK)
        return false;
    close(fd);
    return true;
}

static bool log_failure(const char *what, const char *path)
{
    log_error("cannot %s %s: %s; choose another place with --socket", what, path, strerror(errno));
    return false;
}

static bool socket_folder_make(const char *path)
{
    char own[SOCKET_PATH_SIZE];
    char copy[SOCKET_PATH_SIZE];
    socket_user_path(own);
    snprintf(copy, sizeof copy, "%s", path);
    const char *folder = dirname(copy);
    bool is_own = strcmp(folder, dirname(own)) == 0;
    mode_t mask = umask(0);
    int made = mkdir(folder, is_own ? 0700 : 0755);
    umask(mask);
    if (made < 0 && errno != EEXIST)
        return log_failure("make the folder", folder);
    if (is_own && socket_check_folder(path) < 0) {
        log_error(
            "%s is not yours alone; it must belong to you and have mode 0700, or use --socket",
            folder);
        return false;
    }
    return true;
}

/* Makes and locks the state folder. Returns its descriptor, or -errno. -EAGAIN: another daemon
 * holds the lock, or has just removed the folder. */
static int state_folder_lock(const char *path)
{
    if (mkdir(path, 0700) < 0 && errno != EEXIST)
        return -errno;
    int fd = open(path, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
    if (fd < 0)
        return errno == ENOENT ? -EAGAIN : -errno;
    struct stat held;
    struct stat named;
    int err = 0;
    if (fstat(fd, &held) < 0 || held.st_uid != geteuid() || (held.st_mode & (S_IWGRP | S_IWOTH)))
        err = -EPERM;
    else if (flock(fd, LOCK_EX | LOCK_NB) < 0)
        err = -errno;
    else if (lstat(path, &named) < 0 || named.st_ino != held.st_ino)
        err = -EAGAIN;
    if (err)
        close(fd);
    return err ? err : fd;
}

/* Waits up to timeout_ns for the lock, and gives the locked state folder in *folder. */
static enum endpoint_claim path_claim(const struct endpoint *endpoint, uint64_t timeout_ns,
                                      int *folder)
{
    if (!socket_folder_make(endpoint->path))
        return ENDPOINT_FAILED;
    uint64_t deadline_ns = clock_monotonic_ns() + timeout_ns;
    *folder = -EAGAIN;
    while (endpoint->is_passed || !someone_listens(endpoint->path)) {
        *folder = state_folder_lock(endpoint->state_path);
        if (*folder != -EAGAIN || clock_monotonic_ns() >= deadline_ns)
            break;
        clock_sleep(LOCK_RETRY_NS);
    }
    if (*folder >= 0 || *folder == -EAGAIN)
        return *folder >= 0 ? ENDPOINT_CLAIMED : ENDPOINT_TAKEN;
    log_error("cannot use the folder %s: %s; it must be this user's alone, so remove it or choose "
              "another --socket",
              endpoint->state_path, strerror(-*folder));
    return ENDPOINT_FAILED;
}

/* If no daemon holds this state folder, removes its socket, and a day later the folder. Until then
 * the job may still start a daemon that needs the notes. */
static void leftover_remove(const char *socket_path, const char *state_path)
{
    struct stat folder;
    DIR *notes = opendir(state_path);
    if (!notes)
        return;
    if (flock(dirfd(notes), LOCK_EX | LOCK_NB) == 0 && fstat(dirfd(notes), &folder) == 0) {
        bool is_old = time(NULL) - folder.st_mtime > LEFTOVERS_KEPT_S;
        if (unlink(socket_path) == 0)
            futimens(dirfd(notes), NULL);
        else if (is_old)
            for (const struct dirent *note; (note = readdir(notes));)
                unlinkat(dirfd(notes), note->d_name, 0);
        rmdir(state_path); /* Only if it is empty. */
    }
    closedir(notes);
}

static bool is_short_lived(const char *socket_path)
{
    return socket_is_named(socket_path, SOCKET_JOB_PREFIX) ||
           socket_is_named(socket_path, SOCKET_SLURM_PREFIX) ||
           socket_is_named(socket_path, SOCKET_VIEW_PREFIX);
}

/* Schedulers kill the daemons of single jobs, and no later daemon reuses their names. */
static void leftovers_remove(const char *own)
{
    char copy[SOCKET_PATH_SIZE], socket_path[PATH_MAX], state_path[PATH_MAX];
    snprintf(copy, sizeof copy, "%s", own);
    const char *folder = dirname(copy);
    DIR *listing = is_short_lived(own) && socket_check_folder(own) == 0 ? opendir(folder) : NULL;
    for (const struct dirent *entry; listing && (entry = readdir(listing));) {
        const char *suffix = strrchr(entry->d_name, '.');
        if (!suffix || strcmp(suffix, STATE_FOLDER_SUFFIX) != 0)
            continue;
        snprintf(state_path, sizeof state_path, "%s/%s", folder, entry->d_name);
        snprintf(socket_path, sizeof socket_path, "%s/%.*s", folder, (int)(suffix - entry->d_name),
                 entry->d_name);
        if (is_short_lived(socket_path) && strcmp(socket_path, own) != 0)
            leftover_remove(socket_path, state_path);
    }
    if (listing)
        closedir(listing);
}

enum endpoint_claim endpoint_claim(struct endpoint *endpoint, const char *path, int passed_socket)
{
    *endpoint = (struct endpoint){ .socket = passed_socket, .is_passed = passed_socket >= 0 };
    snprintf(endpoint->path, sizeof endpoint->path, "%s", path);
    snprintf(endpoint->state_path, sizeof endpoint->state_path, "%s" STATE_FOLDER_SUFFIX, path);
    leftovers_remove(path);
    return path_claim(endpoint, LOCK_TIMEOUT_NS, &endpoint->state_folder);
}

/* Comparing inodes is safe, since an open socket or folder keeps its inode's number from being
 * reused. */
static bool is_same_file(const char *path, const struct stat *own)
{
    struct stat named;
    return lstat(path, &named) == 0 && named.st_ino == own->st_ino && named.st_dev == own->st_dev;
}

/* This function and the next tell whether the socket and the state folder at their paths are still
 * this daemon's. A logout or a cleaner of temporary files can delete them. */
static bool endpoint_has_socket(const struct endpoint *endpoint)
{
    return is_same_file(endpoint->path, &endpoint->socket_file);
}

static bool endpoint_has_folder(const struct endpoint *endpoint)
{
    struct stat held;
    return fstat(endpoint->state_folder, &held) == 0 && is_same_file(endpoint->state_path, &held);
}

/* Makes and locks the state folder again if it was deleted, without waiting for the lock.
 * endpoint_listen() then makes a new socket. */
static enum endpoint_claim endpoint_reclaim(struct endpoint *endpoint)
{
    int folder;
    if (endpoint_has_folder(endpoint))
        return ENDPOINT_CLAIMED;
    enum endpoint_claim claim = path_claim(endpoint, 0, &folder);
    if (claim == ENDPOINT_CLAIMED) {
        dup3(folder, endpoint->state_folder, O_CLOEXEC);
        close(folder);
    }
    return claim;
}

bool endpoint_listen(struct endpoint *endpoint)
{
    if (endpoint->is_passed)
        return true;
    struct stat old;
    if (lstat(endpoint->path, &old) == 0) {
        if (!S_ISSOCK(old.st_mode)) {
            log_error("%s exists and is no socket; move it, or choose another --socket",
                      endpoint->path);
            return false;
        }
        if (unlink(endpoint->path) < 0)
            return log_failure("remove the stale socket", endpoint->path);
    }
    int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    if (fd < 0)
        return log_failure("make the socket", endpoint->path);

    /* Anyone who can reach the folder may connect. Credentials keep the users apart. */
    struct sockaddr_un address = { .sun_family = AF_UNIX };
    snprintf(address.sun_path, sizeof address.sun_path, "%s", endpoint->path);
    mode_t mask = umask(0111);
    int bound = bind(fd, (struct sockaddr *)&address, sizeof address);
    umask(mask);
    if (bound < 0) {
        log_failure("make the socket", endpoint->path);
        close(fd);
        return false;
    }
    endpoint->socket = fd;
    lstat(endpoint->path, &endpoint->socket_file);
    return listen(fd, SOMAXCONN) == 0 || log_failure("listen on", endpoint->path);
}

void endpoint_release(struct endpoint *endpoint)
{
    /* The descriptors are left for the process's exit to close. Closing the socket here could
     * block, if it has connections with unread descriptors. */
    if (!endpoint->is_passed && endpoint_has_socket(endpoint))
        unlink(endpoint->path);
    if (endpoint_has_folder(endpoint))
        rmdir(endpoint->state_path);
}

#define PAUSE_MS 20
#define REPAIR_AFTER_MS 200 /* Leaves time for the socket's folder to be deleted too. */
#define REPAIR_AGAIN_MS 2000

static void on_pause_over(uv_timer_t *pause);

/* Accepts only one connection in each turn of the loop. So the loop first handles the connections
 * that have closed meanwhile, and they no longer count against the limits. */
static void on_connection(uv_poll_t *poll, int status, int events)
{
    (void)status;
    (void)events;
    struct server *server = poll->data;
    struct listener *listener = &server->listener;
    if (!accounts_are_over_budget(&server->core.accounts)) {
        int socket = accept4(listener->socket, NULL, NULL, SOCK_CLOEXEC | SOCK_NONBLOCK);
        if (socket >= 0)
            session_start(server, socket);
        if (socket >= 0 || errno == EAGAIN || errno == EINTR || errno == ECONNABORTED)
            return;
    }
    /* The daemon is out of descriptors. Clients in the backlog keep the socket readable, which
     * would make the loop spin, so accepting pauses. */
    uv_poll_stop(poll);
    uv_timer_start(&listener->pause, on_pause_over, PAUSE_MS, 0);
}

static void on_pause_over(uv_timer_t *pause)
{
    struct server *server = pause->data;
    struct listener *listener = &server->listener;
    uv_poll_start(&listener->poll, UV_READABLE, on_connection);
}

static void on_repair(uv_timer_t *timer);

static void on_file_event(uv_fs_event_t *handle, const char *name, int events, int status)
{
    (void)name, (void)events, (void)status;
    struct server *server = handle->data;
    struct listener *listener = &server->listener;
    if (!uv_is_active((uv_handle_t *)&listener->repair))
        uv_timer_start(&listener->repair, on_repair, REPAIR_AFTER_MS, 0);
}

static int socket_serve(struct server *server)
{
    struct listener *listener = &server->listener;
    listener->socket = server->endpoint.socket;
    int err = uv_poll_init(&server->loop, &listener->poll, listener->socket);
    if (err)
        return err;
    listener->poll.data = server;
    if (!server->endpoint.is_passed) {
        uv_fs_event_stop(&listener->file_events);
        /* If Linux is out of inotify watches, a timer checks the file instead. */
        if (uv_fs_event_start(&listener->file_events, on_file_event, server->endpoint.path, 0))
            uv_timer_start(&listener->repair, on_repair, REPAIR_AGAIN_MS, REPAIR_AGAIN_MS);
    }
    return uv_poll_start(&listener->poll, UV_READABLE, on_connection);
}

static void on_closed(uv_fs_t *closing)
{
    uv_fs_req_cleanup(closing);
    free(closing);
}

static void on_old_socket_closed(uv_handle_t *poll)
{
    struct server *server = poll->data;
    struct listener *listener = &server->listener;
    /* A worker thread closes the old socket, since closing its unread connections could block. */
    uv_fs_t *closing = malloc(sizeof *closing);
    if (closing)
        uv_fs_close(poll->loop, closing, listener->socket, on_closed);
    if (socket_serve(server))
        uv_stop(poll->loop);
}

/* Once this daemon is gone, ranks hand their barriers to whichever daemon has the socket's path. */
static void exit_for_other_daemon(struct server *server, const char *why)
{
    if (core_has_proxies(&server->core)) /* An exit would break barriers that span hosts. */
        return;
    log_info("exits, since %s", why);
    uv_stop(&server->loop);
}

static void on_repair(uv_timer_t *timer)
{
    struct server *server = timer->data;
    struct listener *listener = &server->listener;
    struct endpoint *endpoint = &server->endpoint;
    if (endpoint_has_socket(endpoint))
        return;
    uv_timer_start(timer, on_repair, REPAIR_AGAIN_MS, 0);
    bool has_folder = endpoint_has_folder(endpoint);
    if (!has_folder && server->options.is_on_demand && !server_is_in_use(server)) {
        exit_for_other_daemon(server, "its folder was deleted");
        return;
    }
    listener->has_waited = !has_folder && !listener->has_waited;
    if (listener->has_waited)
        return;
    enum endpoint_claim claim = endpoint_reclaim(endpoint);
    if (claim == ENDPOINT_TAKEN)
        exit_for_other_daemon(server, "another daemon has taken its socket's place");
    if (claim != ENDPOINT_CLAIMED || !endpoint_listen(endpoint))
        return;
    log_info("its socket was deleted, and it listens on %s again", endpoint->path);
    registry_save_again(&server->core);
    uv_timer_stop(&listener->pause);
    uv_close((uv_handle_t *)&listener->poll, on_old_socket_closed);
}

int listener_start(struct server *server)
{
    struct listener *listener = &server->listener;
    uv_timer_init(&server->loop, &listener->pause);
    uv_timer_init(&server->loop, &listener->repair);
    uv_fs_event_init(&server->loop, &listener->file_events);
    listener->pause.data = listener->repair.data = listener->file_events.data = server;
    return socket_serve(server);
}
