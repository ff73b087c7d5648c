#include "daemon/cluster/route.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "daemon/cluster/tls.h"
#include "daemon/log.h"

#define FORMS "give HOST:PORT, rediss://HOST:PORT for TLS, or a socket's path"

static const struct scheme {
    const char *prefix;
    bool uses_tls;
} schemes[] = {
    { "rediss://", true },  { "valkeys://", true }, { "redis://", false },
    { "valkey://", false }, { "", false },
};

bool password_read(const char *path, char password[PASSWORD_SIZE])
{
    int fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (fd < 0)
        return false;
    ssize_t length = read(fd, password, PASSWORD_SIZE - 1);
    close(fd);
    password[length > 0 ? length : 0] = '\0';
    password[strcspn(password, "\r\n")] = '\0';
    return length >= 0;
}

static bool password_check(const struct config_store *config)
{
    char password[PASSWORD_SIZE];
    if (config->user[0] && !config->password_file[0]) {
        log_error("store.user needs a password; set store.password_file");
        return false;
    }
    if (config->password_file[0] && !password_read(config->password_file, password)) {
        log_error("store.password_file: cannot read %s: %s; let musterd's user read it",
                  config->password_file, strerror(errno));
        return false;
    }
    explicit_bzero(password, sizeof password);
    return true;
}

static bool host_port_parse(struct store_address *address, const char *text)
{
    if (strchr(text, '@')) { /* Not quoted, since it may hold a password. */
        log_error(
            "store.address takes no user or password; set store.user and store.password_file");
        return false;
    }
    const char *colon = strrchr(text, ':');
    char *end = NULL;
    unsigned long port = colon ? strtoul(colon + 1, &end, 10) : 0;
    if (colon == text || port < 1 || port > UINT16_MAX || *end || strpbrk(text, "/ ")) {
        log_error("store.address: \"%s\" is no address; " FORMS, text);
        return false;
    }
    int bracket = text[0] == '[' && colon[-1] == ']';
    snprintf(address->host, sizeof address->host, "%.*s", (int)(colon - text) - 2 * bracket,
             text + bracket);
    address->port = colon + 1;
    return true;
}

bool address_init(struct store_address *address, const struct config_store *config)
{
    const struct scheme *scheme = schemes;
    while (strncasecmp(config->address, scheme->prefix, strlen(scheme->prefix)) != 0)
        scheme++;
    if (!password_check(config) ||
        (config->address[0] != '/' &&
         !host_port_parse(address, config->address + strlen(scheme->prefix))))
        return false;
    if (scheme->uses_tls) {
        address->tls = tls_create(config, address->host);
        return address->tls;
    }
    /* Whoever sets these believes that the link is protected. */
    if (config->tls_ca_file[0] || config->tls_cert_file[0] || config->tls_key_file[0] ||
        config->tls_server_name[0]) {
        log_error("store.address asks for no TLS, but keys store.tls_* are set; write it as "
                  "rediss://HOST:PORT, or remove them");
        return false;
    }
    return true;
}
