/* musterd's settings, and the YAML file that changes them. */
#ifndef CONFIG_CONFIG_H
#define CONFIG_CONFIG_H

#include <limits.h>
#include <netinet/in.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <sys/types.h>

#include "common/ipc/socket.h"
#include "proto/limit.h"

#define CONFIG_VERSION 1
#define CONFIG_ERROR_SIZE 1024
#define CONFIG_GROUP_SIZE 256
#define CONFIG_TEXT_SIZE 256

struct config_limits {
    uint64_t connections;
    uint64_t barriers;
    uint64_t memory_bytes;
};

struct config_metrics {
    uint64_t port; /* 0: no HTTP. */
    char address[INET6_ADDRSTRLEN];
};

struct config_incidents {
    uint64_t keep_for_ms;
    uint64_t bytes_per_user;
};

struct config_store {
    char address[CONFIG_TEXT_SIZE];
    char user[CONFIG_TEXT_SIZE];
    char password_file[PATH_MAX];
    char tls_ca_file[PATH_MAX];
    char tls_cert_file[PATH_MAX];
    char tls_key_file[PATH_MAX];
    char tls_server_name[CONFIG_TEXT_SIZE];
    char host_name[LIMIT_HOST_NAME + 1];
    uint64_t lost_after_ms;
    uint64_t max_clock_skew_ms;
    /* From the command line, in place of an address. See daemon/cluster/private_store.c. */
    const char *private_names; /* With spaces between them. NULL: the store is not private. */
    const char *first_host;    /* Or NULL. */
};

struct config {
    uint64_t version;
    char socket[SOCKET_PATH_SIZE]; /* Like every text setting, it is "" if not set. */
    char state_dir[PATH_MAX];
    char admin_group[CONFIG_GROUP_SIZE];
    size_t admin_group_line;
    gid_t admin_gid; /* config_load() looks this up from admin_group. */
    uint64_t default_timeout_ms;
    uint64_t warn_after_ms;
    struct config_incidents incidents;
    struct config_limits per_user;
    struct config_metrics metrics;
    struct config_store store;
};

void config_init(struct config *config);

/* Applies a config file's text on top of *config. It opens no file and looks up no group. If it
 * returns false, *config is as it was, and error holds one line, as in "3: warn_after: ...". */
bool config_parse(struct config *config, const uint8_t *text, size_t length,
                  char error[CONFIG_ERROR_SIZE]);

/* As config_parse(), but reads the file, looks up the group, and starts errors with the path. */
bool config_load(struct config *config, const char *path, char error[CONFIG_ERROR_SIZE]);

/* Writes the settings that are in force, one "key: value" a line. */
void config_print(const struct config *config, FILE *out);

#endif
