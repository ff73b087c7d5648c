#include "daemon/settings.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/ipc/incident.h"
#include "daemon/log.h"

static bool path_set(char *field, size_t size, const char *path, const char *what)
{
    if (path[0] && (size_t)snprintf(field, size, "%s", path) < size)
        return true;
    log_error("the %s \"%.200s\" has %zu bytes; choose one of 1 to %zu", what, path, strlen(path),
              size - 1);
    return false;
}

/* The file that goes with the system's socket or the user's own, if it exists. Else NULL. */
static const char *usual_file(const char *socket, bool is_own, char path[PATH_MAX])
{
    const char *folder = getenv("XDG_CONFIG_HOME");
    const char *home = getenv("HOME");
    if (strcmp(socket, SOCKET_SYSTEM_PATH) == 0)
        snprintf(path, PATH_MAX, SETTINGS_SYSTEM_FILE);
    else if (is_own && folder && folder[0] == '/')
        snprintf(path, PATH_MAX, "%s/muster/musterd.yaml", folder);
    else if (is_own && home && home[0] == '/')
        snprintf(path, PATH_MAX, "%s/.config/muster/musterd.yaml", home);
    else
        return NULL;
    /* The system's folder may be closed by mistake, and then its limits must not just lapse. */
    return access(path, F_OK) == 0 || (errno == EACCES && !is_own) ? path : NULL;
}

bool settings_read(struct config *config, const struct settings_given *given)
{
    char own[SOCKET_PATH_SIZE];
    socket_user_path(own);
    const char *socket = given->socket ? given->socket : getenv("MUSTER_SOCKET");
    if (!given->socket && (!socket || !socket[0]))
        socket = geteuid() == 0 && !given->is_on_demand ? SOCKET_SYSTEM_PATH : own;

    char usual[PATH_MAX];
    const char *file = given->config
                           ? given->config
                           : usual_file(socket, given->is_on_demand || !strcmp(socket, own), usual);
    char error[CONFIG_ERROR_SIZE];
    config_init(config);
    if (file && !config_load(config, file, error)) {
        log_error("%s", error);
        return false;
    }
    if ((given->socket || !config->socket[0]) &&
        !path_set(config->socket, sizeof config->socket, socket, "socket path"))
        return false;
    if (!config->state_dir[0] && strcmp(config->socket, SOCKET_SYSTEM_PATH) == 0)
        snprintf(config->state_dir, sizeof config->state_dir, INCIDENT_SYSTEM_STATE);
    if (!config->state_dir[0] && (given->is_on_demand || !strcmp(config->socket, own)) &&
        !incident_user_state(config->state_dir))
        config->state_dir[0] = '\0';
    return !given->state_dir ||
           path_set(config->state_dir, sizeof config->state_dir, given->state_dir, "state folder");
}
