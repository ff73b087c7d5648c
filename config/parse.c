/* Walks libyaml's events. Only a section may nest, so hostile text cannot go deep or expand. */
#include <arpa/inet.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <yaml.h>

#include "common/util/text.h"
#include "config/keys.h"

struct parse {
    yaml_parser_t yaml;
    yaml_event_t event;
    const uint8_t *text;
    size_t length;
    struct config config;
    size_t set_at_line[KEYS_MAX];
    char *error;
};

/* Text that was pasted from a page brings these along. Some cannot be seen. */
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
    used = strlen(raw);
    snprintf(raw + used, sizeof raw - used, "%s", paste_hint(p));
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
    size_t line = 1; /* The reader knows only the offset. */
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
        const char *complaint = quantity_parse(text, key->kind, &value);
        if (complaint)
            return fail(p, line, "%s: \"%.64s\" %s", key->path, text, complaint);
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

/* Takes the event as a key of the section, or with NULL of the top. NULL after an error. */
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
