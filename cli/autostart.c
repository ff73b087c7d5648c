#include "cli/autostart.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "cli/ask.h"
#include "cli/command.h"
#include "cli/locate.h"
#include "cli/print.h"
#include "cli/process.h"
#include "cli/scratch.h"
#include "common/util/clock.h"

#define CONNECT_TIMEOUT_NS (10 * NS_PER_S)
#define START_TRIES 3 /* A daemon may end, for being idle, just as it is found. */

/* Only an answer shows that the daemon has counted the connection. */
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

/* False, with what the daemon said in `said`, if none listens there afterwards. */
static bool daemon_start(const char *musterd, const char *socket, char output[SOCKET_ERROR_SIZE])
{
    int status = child_capture((const char *[]){ musterd, "--on-demand", "--socket", socket, NULL },
                               NULL, "", output, SOCKET_ERROR_SIZE);
    if (status < 0)
        snprintf(output, SOCKET_ERROR_SIZE, "%s", strerror(-status));
    first_line(output);
    return status == 0;
}

/* When the usual place cannot be had, a socket that only this command's ranks know will do. */
static bool daemon_start_somewhere(char socket[SOCKET_PATH_SIZE])
{
    char musterd[PATH_MAX], output[SOCKET_ERROR_SIZE], second_output[SOCKET_ERROR_SIZE];
    char folder[TEMP_DIR_SIZE], usual[SOCKET_PATH_SIZE];
    if (!program_require("daemon/musterd", musterd))
        return false;
    if (daemon_start(musterd, socket, output))
        return true;
    memcpy(usual, socket, sizeof usual);
    if (temp_dir_create(folder)) {
        snprintf(socket, SOCKET_PATH_SIZE, "%s/muster.sock", folder);
        if (daemon_start(musterd, socket, second_output)) {
            print_error(
                "cannot start a daemon at %s (%s); see this job with 'muster status --socket %s'",
                usual, output, socket);
            return true;
        }
        temp_dir_remove(folder);
    }
    print_error("cannot start %s: %s", musterd, output);
    return false;
}

int autostart_connect(int *fd, char socket[SOCKET_PATH_SIZE])
{
    struct response response = { 0 };
    const char *named = getenv("MUSTER_SOCKET");
    muster_code code = daemon_connect(NULL, fd, socket, response.error);
    /* Someone else's folder in the place of the user's own must not keep the user from working. */
    if (code == MUSTER_E_DENIED && !(named && *named))
        code = MUSTER_E_NO_DAEMON;
    for (int tries = 0; code == MUSTER_E_NO_DAEMON && tries < START_TRIES; tries++) {
        if (named && *named)
            snprintf(socket, SOCKET_PATH_SIZE, "%s", named);
        else
            socket_user_path(socket);
        if (!daemon_start_somewhere(socket))
            return EXIT_NO_DAEMON;
        code = daemon_connect(socket, fd, socket, response.error);
    }
    return code == MUSTER_OK ? EXIT_OK : response_fail(&response, code);
}
