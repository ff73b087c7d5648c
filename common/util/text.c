#include <stdarg.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdio.h>
#include <string.h>

#include "common/util/clock.h"
#include "common/util/text.h"

#define ESCAPE_BYTES 4 /* As in \x1b. */

/* The length of the UTF-8 character at text, or 0 if there is none. Stops at a NUL. */
static size_t character_decode(const unsigned char *text, uint32_t *point)
{
    static const uint32_t lowest[] = { [2] = 0x80, [3] = 0x800, [4] = 0x10000 };
    *point = text[0];
    if (text[0] < 0x80)
        return 1;
    if (text[0] < 0xc0 || text[0] >= 0xf8)
        return 0;
    size_t length = 2U + (text[0] >= 0xe0) + (text[0] >= 0xf0);
    *point &= 0x7fU >> length;
    for (size_t i = 1; i < length; i++) {
        if ((text[i] & 0xc0) != 0x80)
            return 0;
        *point = *point << 6 | (text[i] & 0x3fU);
    }
    bool is_surrogate = *point >= 0xd800 && *point <= 0xdfff;
    return *point < lowest[length] || *point > 0x10ffff || is_surrogate ? 0 : length;
}

static bool character_is_control(uint32_t point)
{
    return point < 0x20 || (point >= 0x7f && point <= 0x9f) || point == 0x61c || point == 0x200e ||
           point == 0x200f ||                      /* Direction marks. */
           (point >= 0x2028 && point <= 0x202e) || /* Line separators, direction overrides. */
           (point >= 0x2066 && point <= 0x2069);   /* Direction isolates. */
}

char *text_escape(const char *text, char *out, size_t size)
{
    if (size == 0)
        return out;
    size_t used = 0;
    for (const unsigned char *at = (const unsigned char *)text; *at;) {
        uint32_t point;
        size_t length = character_decode(at, &point);
        bool is_plain = length && !character_is_control(point);
        length = length ? length : 1;
        if (used + (is_plain ? length : length * ESCAPE_BYTES) >= size)
            break;
        for (; length; length--, at++) {
            if (is_plain)
                out[used++] = (char)*at;
            else
                used += (size_t)snprintf(out + used, size - used, "\\x%02x", *at);
        }
    }
    out[used] = '\0';
    return out;
}

void text_append(char *text, size_t size, const char *format, ...)
{
    size_t used = strlen(text);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text + used, size - used, format, arguments);
    va_end(arguments);
}

char *text_duration(uint64_t ns, char out[TEXT_DURATION_SIZE])
{
    /* A unit is used from from_ns on, where the next smaller unit would round up to 1000, or give a
     * number that is hard to picture. */
    static const struct {
        uint64_t from_ns, ns;
        const char *name;
    } units[] = {
        { 7200 * NS_PER_S, 3600 * NS_PER_S, "h" },
        { 120 * NS_PER_S, 60 * NS_PER_S, "min" },
        { 999500 * NS_PER_US, NS_PER_S, "s" },
        { 999500, NS_PER_MS, "ms" },
        { NS_PER_US, NS_PER_US, "us" },
        { 0, 1, "ns" },
    };
    size_t i = 0;
    while (ns < units[i].from_ns)
        i++;
    /* Integers only: a decimal point must not follow the caller's locale. */
    unsigned long long tenths =
        ns / units[i].ns * 10 + (ns % units[i].ns * 10 + units[i].ns / 2) / units[i].ns;
    unsigned long long whole = ns / units[i].ns + (ns % units[i].ns * 2 >= units[i].ns);
    if (tenths >= 1000 || tenths % 10 == 0)
        snprintf(out, TEXT_DURATION_SIZE, "%llu %s", whole, units[i].name);
    else
        snprintf(out, TEXT_DURATION_SIZE, "%llu.%llu %s", tenths / 10, tenths % 10, units[i].name);
    return out;
}

#define NAMED(code) [code] = #code

const char *code_name(muster_code code)
{
    static const char *const names[] = {
        NAMED(MUSTER_OK),          NAMED(MUSTER_PENDING),       NAMED(MUSTER_E_TIMEOUT),
        NAMED(MUSTER_E_DIED),      NAMED(MUSTER_E_LEFT),        NAMED(MUSTER_E_ABORTED),
        NAMED(MUSTER_E_MISMATCH),  NAMED(MUSTER_E_INVALID),     NAMED(MUSTER_E_TAKEN),
        NAMED(MUSTER_E_NO_DAEMON), NAMED(MUSTER_E_DENIED),      NAMED(MUSTER_E_LIMIT),
        NAMED(MUSTER_E_GPU),       NAMED(MUSTER_E_UNSUPPORTED), NAMED(MUSTER_E_BROKEN),
        NAMED(MUSTER_E_CANCELLED),
    };
    return (size_t)code < sizeof names / sizeof *names ? names[code] : "MUSTER_E_UNKNOWN";
}

const char *mode_name(muster_mode mode)
{
    static const char *const names[] = {
        [MUSTER_MODE_AUTO] = "auto",     [MUSTER_MODE_HOST] = "host",
        [MUSTER_MODE_PEER] = "peer",     [MUSTER_MODE_PINNED] = "pinned",
        [MUSTER_MODE_PARKED] = "parked", [MUSTER_MODE_MIXED] = "mixed",
    };
    return (size_t)mode < sizeof names / sizeof *names ? names[mode] : "unknown";
}

char *call_name(uint32_t call_id, char text[CALL_NAME_SIZE])
{
    static const char *const names[MUSTER_WIRE_CALLS] = {
        "_wait",        "_exchange", "_broadcast", "_shuffle", "_shuffle_up", "_shuffle_down",
        "_shuffle_xor", "_any",      "_all",       "_ballot",  "_match_any",  "_match_all",
        "_sum",         "_min",      "_max",       "_split",   "::launch",
    };
    uint32_t call = (call_id - 1) & 0xff;
    if (call == MUSTER_WIRE_BROADCAST)
        snprintf(text, CALL_NAME_SIZE, "muster_broadcast from rank %u", (call_id - 1) >> 8);
    else
        snprintf(text, CALL_NAME_SIZE, "muster%s", call < MUSTER_WIRE_CALLS ? names[call] : "_?");
    return text;
}
