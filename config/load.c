/* The parts of loading that touch the system: the file and the group. */
#include <errno.h>
#include <grp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/util/text.h"
#include "config/config.h"
#include "config/quantity.h"

#define FILE_BYTES_MAX (256U << 10)

static bool file_parse(struct config *config, const char *path, char error[CONFIG_ERROR_SIZE])
{
    uint8_t *text = malloc(FILE_BYTES_MAX + 1);
    FILE *file = text ? fopen(path, "re") : NULL;
    size_t length = file ? fread(text, 1, FILE_BYTES_MAX + 1, file) : 0;
    bool is_good = false;
    if (!file || ferror(file))
        snprintf(error, CONFIG_ERROR_SIZE, " cannot read it: %s; check the path after --config",
                 strerror(errno));
    else if (length > FILE_BYTES_MAX)
        snprintf(error, CONFIG_ERROR_SIZE, " is larger than %u KiB, so it is hardly a config file",
                 FILE_BYTES_MAX >> 10);
    else
        is_good = config_parse(config, text, length, error);
    if (file)
        fclose(file);
    free(text);
    return is_good;
}

static bool group_resolve(struct config *config, char error[CONFIG_ERROR_SIZE])
{
    if (!config->admin_group[0])
        return true;
    const struct group *group = getgrnam(config->admin_group);
    uint64_t number = 0;
    if (group ||
        (!quantity_parse(config->admin_group, QUANTITY_COUNT, &number) && number < UINT32_MAX)) {
        config->admin_gid = group ? group->gr_gid : (gid_t)number;
        return true;
    }
    snprintf(error, CONFIG_ERROR_SIZE,
             "%zu: admin_group: there is no group \"%s\"; create it, or give a group's number",
             config->admin_group_line, config->admin_group);
    return false;
}

bool config_load(struct config *config, const char *path, char error[CONFIG_ERROR_SIZE])
{
    struct config loaded = *config;
    char cause[CONFIG_ERROR_SIZE];
    if (file_parse(&loaded, path, cause) && group_resolve(&loaded, cause)) {
        *config = loaded;
        return true;
    }
    char raw[CONFIG_ERROR_SIZE];
    snprintf(raw, sizeof raw, "%.400s:%s", path, cause);
    text_escape(raw, error, CONFIG_ERROR_SIZE);
    return false;
}
