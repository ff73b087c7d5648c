/* The keys of the config file, and reading it. A new setting is one field in struct config and one
 * row in keys[]. */
#include <arpa/inet.h>
#include <ctype.h>
#include <errno.h>
#include <grp.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <yaml.h>

#include "common/util/text.h"
#include "config/config.h"
#include "config/quantity.h"
#include "proto/limit.h"

#define KEYS_MAX 64
#define KEY_PATH_SIZE 128

enum key_type {
    KEY_SECTION,
    KEY_QUANTITY, /* A uint64_t. */
    KEY_TEXT,     /* A char array. */
    KEY_ADDRESS,  /* Text that is an IP address. */
    KEY_PATH      /* Text that starts with a slash. */
};

struct key {
    const char *path; /* As in "limits.barriers_per_user". */
    enum key_type type;
    enum quantity_kind kind;
    size_t offset;        /* Of the key's field in struct config. */
    uint64_t least, most; /* The allowed range. For text, `most` is the longest length. */
    const char *range;    /* That range in words, for error messages. */
};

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

static const struct key *key_find(const char *path)
{
    for (const struct key *key = keys; key < keys + KEY_COUNT; key++)
        if (strcmp(key->path, path) == 0)
            return key;
    return NULL;
}

static size_t key_index(const struct key *key)
{
    return (size_t)(key - keys);
}

static const char *last_part(const char *path)
{
    const char *dot = strrchr(path, '.');
    return dot ? dot + 1 : path;
}

/* The fewest edits that turn what was typed into some substring of a key's name. So "timeout" is
 * nearest to "default_timeout", and not to a name that is merely as short. */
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

static const struct key *key_nearest(const char *path)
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

/* The parser walks libyaml's events. Only a section may nest, and aliases are refused, so a hostile
 * file can neither nest deeply nor expand in memory. */

struct parse {
    yaml_parser_t yaml;
    yaml_event_t event;
    const uint8_t *text;
    size_t length;
    struct config config;
    size_t set_at_line[KEYS_MAX];
    char *error;
};

/* Advice to add to an error if the file has no-break spaces or ``` lines. Pasting from a web page
 * brings those along, and the spaces cannot be seen. */
static const char *paste_hint(const struct parse *p)
{
    if (memmem(p->text, p->length, "\xc2\xa0", 2))
        return "; the file has no-break spaces, so replace them with plain ones";
    return memmem(p->text, p->length, "```", 3) ? "; remove the ``` lines" : "";
}

__attribute__((format(printf, 3, 4))) static bool fail(struct parse *p, size_t line,
                                                       const char *format, ...)
{
    char raw[CONFIG_ERROR_SIZE];
    size_t used = (size_t)snprintf(raw, sizeof raw, "%zu: ", line);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(raw + used, sizeof raw - used, format, arguments);
    va_end(arguments);
    text_append(raw, sizeof raw, "%s", paste_hint(p));
    text_escape(raw, p->error, CONFIG_ERROR_SIZE);
    return false;
}

static size_t event_line(const struct parse *p)
{
    return p->event.start_mark.line + 1;
}

static const char *event_text(const struct parse *p)
{
    return (const char *)p->event.data.scalar.value;
}

static bool event_next(struct parse *p)
{
    yaml_event_delete(&p->event);
    if (yaml_parser_parse(&p->yaml, &p->event))
        return true;
    const char *problem = p->yaml.problem ? p->yaml.problem : "out of memory";
    if (p->yaml.error != YAML_READER_ERROR)
        return fail(p, p->yaml.problem_mark.line + 1,
                    "not YAML: %s; write 'key: value', and indent with spaces, not tabs", problem);
    size_t line = 1; /* For bad encoding, libyaml gives only a byte offset. */
    for (size_t i = 0; i < p->yaml.problem_offset; i++)
        line += p->text[i] == '\n';
    return fail(p, line, "not text: %s; save the file as UTF-8", problem);
}

static bool event_is_null(const struct parse *p)
{
    if (p->event.type != YAML_SCALAR_EVENT || p->event.data.scalar.style != YAML_PLAIN_SCALAR_STYLE)
        return false;
    const char *text = event_text(p);
    return !text[0] || strcmp(text, "~") == 0 || strcasecmp(text, "null") == 0;
}

static bool event_is_text(const struct parse *p)
{
    return p->event.type == YAML_SCALAR_EVENT &&
           strlen(event_text(p)) == p->event.data.scalar.length;
}

static bool is_address(const char *text)
{
    struct in6_addr unused;
    return inet_pton(AF_INET, text, &unused) == 1 || inet_pton(AF_INET6, text, &unused) == 1;
}

static bool value_read(struct parse *p, const struct key *key, size_t line)
{
    if (event_is_null(p))
        return fail(p, line, "%s: has no value; give one, or remove the line for the default",
                    key->path);
    if (!event_is_text(p))
        return fail(p, line, "%s: takes one plain value, not a list, a mapping or an alias",
                    key->path);
    const char *text = event_text(p);
    char *field = (char *)&p->config + key->offset;
    if (key->type == KEY_QUANTITY) {
        uint64_t value = 0;
        const char *problem = quantity_parse(text, key->kind, &value);
        if (problem)
            return fail(p, line, "%s: \"%.64s\" %s", key->path, text, problem);
        if (value < key->least || value > key->most)
            return fail(p, line, "%s: \"%.64s\" is out of range; %s", key->path, text, key->range);
        memcpy(field, &value, sizeof value);
        return true;
    }
    if (key->type == KEY_ADDRESS && !is_address(text))
        return fail(p, line,
                    "%s: \"%.64s\" is no IP address; write one without a port, as in 127.0.0.1, "
                    "0.0.0.0 or \"::1\"",
                    key->path, text);
    size_t length = strlen(text);
    if (length > key->most)
        return fail(p, line, "%s: has %zu bytes; shorten it to at most %zu", key->path, length,
                    (size_t)key->most);
    if (key->type == KEY_PATH && text[0] != '/')
        return fail(p, line, "%s: \"%.64s\" is no absolute path; start it with /", key->path, text);
    memcpy(field, text, length + 1);
    return true;
}

/* Reads the current event as a key in `section`, or at the top level if `section` is NULL. Returns
 * NULL after an error. */
static const struct key *key_read(struct parse *p, const struct key *section)
{
    size_t line = event_line(p);
    if (!event_is_text(p)) {
        fail(p, line, "expected a key, as in 'warn_after: 10s'");
        return NULL;
    }
    char path[KEY_PATH_SIZE];
    snprintf(path, sizeof path, "%s%s%s", section ? section->path : "", section ? "." : "",
             event_text(p));
    const struct key *key = key_find(path);
    if (!key) {
        fail(p, line, "%s: no such key; the nearest is %s", path, key_nearest(path)->path);
        return NULL;
    }
    size_t *earlier = &p->set_at_line[key_index(key)];
    if (*earlier) {
        fail(p, line, "%s: was already set on line %zu; keep one of the two", path, *earlier);
        return NULL;
    }
    *earlier = line;
    return key;
}

static bool mapping_read(struct parse *p)
{
    const struct key *section = NULL;
    while (event_next(p)) {
        if (p->event.type == YAML_MAPPING_END_EVENT) {
            if (!section)
                return true;
            section = NULL;
            continue;
        }
        size_t line = event_line(p);
        const struct key *key = key_read(p, section);
        if (!key || !event_next(p))
            return false;
        if (key->type != KEY_SECTION) {
            if (!value_read(p, key, line))
                return false;
        } else if (p->event.type == YAML_MAPPING_START_EVENT) {
            section = key;
        } else if (!event_is_null(p)) {
            return fail(p, line, "%s: is a section; indent its keys on the lines below", key->path);
        }
    }
    return false;
}

static bool stream_read(struct parse *p)
{
    bool has_settings = false;
    while (event_next(p)) {
        switch (p->event.type) {
        case YAML_STREAM_END_EVENT:
            return true;
        case YAML_STREAM_START_EVENT:
        case YAML_DOCUMENT_START_EVENT:
        case YAML_DOCUMENT_END_EVENT:
            break;
        case YAML_MAPPING_START_EVENT:
            if (has_settings)
                return fail(p, event_line(p), "a second document; remove the '---' before it");
            if (!mapping_read(p))
                return false;
            has_settings = true;
            break;
        default:
            if (!event_is_null(p))
                return fail(p, event_line(p),
                            "expected 'key: value', with a space after the colon");
        }
    }
    return false;
}

bool config_parse(struct config *config, const uint8_t *text, size_t length,
                  char error[CONFIG_ERROR_SIZE])
{
    struct parse p = { .text = text, .length = length, .config = *config, .error = error };
    if (!yaml_parser_initialize(&p.yaml))
        return fail(&p, 1, "out of memory");
    yaml_parser_set_input_string(&p.yaml, text, length);
    bool is_good = stream_read(&p);
    yaml_event_delete(&p.event);
    yaml_parser_delete(&p.yaml);
    p.config.admin_group_line = p.set_at_line[key_index(key_find("admin_group"))];
    if (is_good)
        *config = p.config;
    return is_good;
}

/* Loading. Only the code below touches the system: it reads the file, and looks up admin_group. */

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
