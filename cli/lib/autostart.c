/* Gets a daemon, and starts one on demand if none runs: the user's own, one for a single job, or
 * one through which a command asks a store. */
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "cli/lib/launch.h"

#define CONNECT_TIMEOUT_NS (10 * NS_PER_S)
#define START_TRIES 3 /* An idle daemon may exit just as it is found. */

/* Connects, and sends an empty request: only the reply shows that the daemon has counted the
 * connection, and so will not exit for being idle. */
static muster_code daemon_connect(const char *wanted, int *fd, char socket[SOCKET_PATH_SIZE],
                                  char error[SOCKET_ERROR_SIZE])
{
    uint64_t deadline_ns = clock_monotonic_ns() + CONNECT_TIMEOUT_NS;
    muster_code code = socket_connect(wanted, deadline_ns, fd, socket, error);
    if (code != MUSTER_OK)
        return code;
    Muster__Request nothing = MUSTER__REQUEST__INIT;
    Muster__Reply *reply;
    socket_send(*fd, &nothing, -1, deadline_ns);
    int err = socket_receive(*fd, &reply, NULL, deadline_ns);
    if (!err) {
        muster__reply__free_unpacked(reply, NULL);
        return MUSTER_OK;
    }
    snprintf(error, SOCKET_ERROR_SIZE,
             "musterd at %s did not answer: %s; see its log, and try again", socket,
             strerror(-err));
    close(*fd);
    return MUSTER_E_NO_DAEMON;
}

/* Returns whether a daemon listens at that socket afterwards. If not, `output` says why. `options`
 * and `env` end with NULL, or are NULL. */
static bool daemon_start(const char *socket, const char *const *options, const char *const *env,
                         char output[SOCKET_ERROR_SIZE])
{
    char musterd[PATH_MAX], said[SOCKET_ERROR_SIZE];
    const char *argv[4 + DAEMON_OPTIONS_MOST] = { musterd, "--on-demand", "--socket", socket };
    if (!program_find("daemon/musterd", musterd)) {
        snprintf(output, SOCKET_ERROR_SIZE,
                 "cannot find musterd near this program; build or install all of Muster");
        return false;
    }
    for (size_t i = 0; options && options[i]; i++)
        argv[4 + i] = options[i];
    int status = child_capture(argv, env, "", said, sizeof said);
    if (status)
        snprintf(output, SOCKET_ERROR_SIZE, "cannot start %.400s: %.600s", musterd,
                 status < 0 ? strerror(-status) : first_line(said));
    return status == 0;
}

/* Starts a daemon at `socket`. If that fails and it may move, starts one in a temporary folder and
 * stores its path in `socket`. Only this command's ranks will find that daemon by themselves. */
static bool daemon_start_somewhere(bool may_move, char socket[SOCKET_PATH_SIZE],
                                   char error[SOCKET_ERROR_SIZE])
{
    char output[SOCKET_ERROR_SIZE], second_output[SOCKET_ERROR_SIZE];
    char folder[TEMP_DIR_SIZE], usual[SOCKET_PATH_SIZE];
    if (daemon_start(socket, NULL, NULL, output))
        return true;
    memcpy(usual, socket, sizeof usual);
    if (may_move && temp_dir_create(folder)) {
        snprintf(socket, SOCKET_PATH_SIZE, "%s/muster.sock", folder);
        if (daemon_start(socket, NULL, NULL, second_output)) {
            print_stderr(
                "cannot start a daemon at %s (%s); see this job with 'muster status --socket %s'",
                usual, output, socket);
            return true;
        }
        temp_dir_remove(folder);
    }
    snprintf(error, SOCKET_ERROR_SIZE, "%s", output);
    return false;
}

muster_code daemon_get_at(const char *socket, const char *const *options, const char *const *env,
                          int *fd, char error[SOCKET_ERROR_SIZE])
{
    char path[SOCKET_PATH_SIZE];
    snprintf(error, SOCKET_ERROR_SIZE, "the folder of %s is not yours alone", socket);
    for (int tries = 0;; tries++) {
        /* In a folder that is not the user's alone, a stranger may listen. */
        if (socket_check_folder(socket) == 0 &&
            daemon_connect(socket, fd, path, error) == MUSTER_OK)
            return MUSTER_OK;
        if (tries == START_TRIES || !daemon_start(socket, options, env, error))
            return MUSTER_E_NO_DAEMON;
    }
}

muster_code daemon_get(bool may_move, int *fd, char socket[SOCKET_PATH_SIZE],
                       char error[SOCKET_ERROR_SIZE])
{
    const char *named = getenv("MUSTER_SOCKET");
    muster_code code = daemon_connect(NULL, fd, socket, error);
    /* Another user may have taken the name of this user's socket folder. That must not stop the
     * job. */
    if (code == MUSTER_E_DENIED && !(named && *named))
        code = MUSTER_E_NO_DAEMON;
    for (int tries = 0; code == MUSTER_E_NO_DAEMON && tries < START_TRIES; tries++) {
        if (named && *named)
            snprintf(socket, SOCKET_PATH_SIZE, "%s", named);
        else
            socket_on_demand_path(socket);
        if (!daemon_start_somewhere(may_move, socket, error))
            return MUSTER_E_NO_DAEMON;
        code = daemon_connect(socket, fd, socket, error);
    }
    return code;
}
