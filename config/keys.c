#include "config/keys.h"

#include <ctype.h>
#include <string.h>
#include <sys/param.h>

#include "common/util/text.h"
#include "proto/limit.h"

#define QUANTITY(name, field, unit, from, to, words)                                               \
    {                                                                                              \
        name, KEY_QUANTITY, unit, offsetof(struct config, field), from, to, words                  \
    }
#define TEXT(name, field, key_type)                                                                \
    {                                                                                              \
        .path = (name), .type = (key_type), .offset = offsetof(struct config, field),              \
        .most = sizeof((struct config *)0)->field - 1                                              \
    }

static const struct key keys[] = {
    QUANTITY("version", version, QUANTITY_COUNT, 1, CONFIG_VERSION,
             "this musterd reads version 1, and a later one needs an upgrade"),
    TEXT("socket", socket, KEY_PATH),
    TEXT("state_dir", state_dir, KEY_PATH),
    TEXT("admin_group", admin_group, KEY_TEXT),
    QUANTITY("default_timeout", default_timeout_ms, QUANTITY_MS, 1, LIMIT_TIMEOUT_MS,
             "choose from 1ms to 365d"),
    QUANTITY("warn_after", warn_after_ms, QUANTITY_MS, 1, LIMIT_TIMEOUT_MS,
             "choose from 1ms to 365d"),
    { .path = "incidents", .type = KEY_SECTION },
    QUANTITY("incidents.keep_for", incidents.keep_for_ms, QUANTITY_MS, 1000, LIMIT_TIMEOUT_MS,
             "choose from 1s to 365d"),
    QUANTITY("incidents.size_per_user", incidents.bytes_per_user, QUANTITY_BYTES, 1ULL << 10,
             1ULL << 30, "choose from 1KiB to 1GiB"),
    { .path = "limits", .type = KEY_SECTION },
    QUANTITY("limits.connections_per_user", per_user.connections, QUANTITY_COUNT, 1, 1000000,
             "choose from 1 to 1000000"),
    QUANTITY("limits.barriers_per_user", per_user.barriers, QUANTITY_COUNT, 1, 1000000,
             "choose from 1 to 1000000"),
    QUANTITY("limits.memory_per_user", per_user.memory_bytes, QUANTITY_BYTES, 1ULL << 20,
             1ULL << 44, "choose from 1MiB to 16TiB"),
    { .path = "metrics", .type = KEY_SECTION },
    QUANTITY("metrics.port", metrics.port, QUANTITY_COUNT, 0, 65535,
             "choose from 1 to 65535, or 0 for no HTTP"),
    TEXT("metrics.address", metrics.address, KEY_ADDRESS),
    { .path = "store", .type = KEY_SECTION },
    TEXT("store.address", store.address, KEY_TEXT),
    TEXT("store.user", store.user, KEY_TEXT),
    TEXT("store.password_file", store.password_file, KEY_PATH),
    TEXT("store.tls_ca_file", store.tls_ca_file, KEY_PATH),
    TEXT("store.tls_cert_file", store.tls_cert_file, KEY_PATH),
    TEXT("store.tls_key_file", store.tls_key_file, KEY_PATH),
    TEXT("store.tls_server_name", store.tls_server_name, KEY_TEXT),
    TEXT("store.host_name", store.host_name, KEY_TEXT),
    QUANTITY("store.lost_after", store.lost_after_ms, QUANTITY_MS, 500, 300000,
             "choose from 500ms to 5m"),
    QUANTITY("store.max_clock_skew", store.max_clock_skew_ms, QUANTITY_MS, 1, LIMIT_TIMEOUT_MS,
             "choose from 1ms to 365d"),
};

#define KEY_COUNT (sizeof keys / sizeof *keys)
_Static_assert(KEY_COUNT <= KEYS_MAX, "the parser keeps a line number for each");

void config_init(struct config *config)
{
    *config = (struct config){
        .version = CONFIG_VERSION,
        .default_timeout_ms = 10 * 60 * 1000,
        .warn_after_ms = 10 * 1000,
        .incidents = { .keep_for_ms = 30ULL * 24 * 3600 * 1000, .bytes_per_user = 64ULL << 20 },
        .per_user = { .connections = 16384, .barriers = 4096, .memory_bytes = 8ULL << 30 },
        .metrics = { .address = "127.0.0.1" },
        .store = { .lost_after_ms = 30000, .max_clock_skew_ms = 500 },
    };
}

void config_print(const struct config *config, FILE *out)
{
    for (const struct key *key = keys; key < keys + KEY_COUNT; key++) {
        const void *field = (const char *)config + key->offset;
        char text[PATH_MAX] = "";
        if (key->type == KEY_QUANTITY)
            quantity_text(*(const uint64_t *)field, key->kind, text);
        else if (key->type != KEY_SECTION)
            text_escape(field, text, sizeof text);
        if (text[0])
            fprintf(out, "%s: %s\n", key->path, text);
    }
}

const struct key *key_find(const char *path)
{
    for (const struct key *key = keys; key < keys + KEY_COUNT; key++)
        if (strcmp(key->path, path) == 0)
            return key;
    return NULL;
}

size_t key_index(const struct key *key)
{
    return (size_t)(key - keys);
}

static const char *last_part(const char *path)
{
    const char *dot = strrchr(path, '.');
    return dot ? dot + 1 : path;
}

/* The edits that turn what was typed into some stretch of a key's name. So "timeout" is nearest to
 * "default_timeout", and not to a name that is merely as short. */
static size_t edits_into(const char *typed, const char *name)
{
    size_t row[KEY_PATH_SIZE] = { 0 };
    size_t length = strlen(name);
    for (size_t i = 0; typed[i]; i++) {
        size_t diagonal = row[0]++;
        for (size_t j = 1; j <= length; j++) {
            size_t replaced = diagonal + (tolower((unsigned char)typed[i]) != name[j - 1]);
            diagonal = row[j];
            row[j] = MIN(replaced, MIN(row[j], row[j - 1]) + 1);
        }
    }
    size_t fewest = row[0];
    for (size_t j = 1; j <= length; j++)
        fewest = MIN(fewest, row[j]);
    return fewest;
}

const struct key *key_nearest(const char *path)
{
    const struct key *nearest = keys;
    size_t fewest = SIZE_MAX;
    for (const struct key *key = keys; key < keys + KEY_COUNT; key++) {
        size_t edits = edits_into(last_part(path), last_part(key->path));
        if (edits < fewest) {
            fewest = edits;
            nearest = key;
        }
    }
    return nearest;
}
