#include "config/quantity.h"

#include <inttypes.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>

#define DIGITS "0123456789"
#define DECIMALS_MAX 2 /* With three, "1.000s" could be one second or a thousand. */

struct unit {
    const char *name;
    uint64_t worth;
};

static const struct {
    struct unit units[10];
    const char *bare, *wrong;
} kinds[] = {
    [QUANTITY_COUNT] = { .units = { { "", 1 } },
                         .wrong = "is no whole number; write digits only, as in 4096" },
    [QUANTITY_MS] = { .units = { { "ms", 1 },
                                 { "s", 1000 },
                                 { "m", 60000 },
                                 { "min", 60000 },
                                 { "h", 3600000 },
                                 { "d", 86400000 } },
                      .bare = "has no unit, so it could be seconds or milliseconds; add one, as "
                              "in 500ms, 10s or 10m",
                      .wrong = "is no duration; write a number with at most two decimals and one "
                               "of ms, s, m, h and d, as in 500ms or 1.5h" },
    [QUANTITY_BYTES] = { .units = { { "B", 1 },
                                    { "KiB", 1ULL << 10 },
                                    { "MiB", 1ULL << 20 },
                                    { "GiB", 1ULL << 30 },
                                    { "TiB", 1ULL << 40 },
                                    { "kB", 1000 },
                                    { "MB", 1000000 },
                                    { "GB", 1000000000 },
                                    { "TB", 1000000000000 } },
                         .bare = "has no unit, so it could be bytes or megabytes; add one, as in "
                                 "512MiB or 4GiB",
                         .wrong = "is no size; write a number with at most two decimals and one "
                                  "of B, KiB, MiB, GiB and TiB, as in 512MiB or 1.5GiB" },
};

static uint64_t times_plus(uint64_t value, uint64_t factor, uint64_t addend)
{
    bool overflows = __builtin_mul_overflow(value, factor, &value) ||
                     __builtin_add_overflow(value, addend, &value);
    return overflows ? UINT64_MAX : value;
}

static uint64_t digits_value(const char *digits, size_t count)
{
    uint64_t value = 0;
    for (size_t i = 0; i < count; i++)
        value = times_plus(value, 10, (uint64_t)(digits[i] - '0'));
    return value;
}

const char *quantity_parse(const char *text, enum quantity_kind kind, uint64_t *out)
{
    size_t digits = strspn(text, DIGITS);
    const char *rest = text + digits;
    uint64_t hundredths = 0;
    if (digits == 0)
        return kinds[kind].wrong;
    if (*rest == '.' && kind != QUANTITY_COUNT) {
        size_t decimals = strspn(++rest, DIGITS);
        if (decimals == 0 || decimals > DECIMALS_MAX)
            return kinds[kind].wrong;
        hundredths = digits_value(rest, decimals) * (decimals == 1 ? 10 : 1);
        rest += decimals;
    }
    rest += strspn(rest, " ");
    for (const struct unit *unit = kinds[kind].units; unit->name; unit++) {
        if (strcmp(rest, unit->name) == 0) {
            *out =
                times_plus(digits_value(text, digits), unit->worth, hundredths * unit->worth / 100);
            return NULL;
        }
    }
    return *rest ? kinds[kind].wrong : kinds[kind].bare;
}

char *quantity_text(uint64_t value, enum quantity_kind kind, char text[QUANTITY_TEXT_SIZE])
{
    const struct unit *best = kinds[kind].units;
    for (const struct unit *unit = best; unit->name; unit++)
        if (unit->worth > best->worth && value % unit->worth == 0)
            best = unit;
    snprintf(text, QUANTITY_TEXT_SIZE, "%" PRIu64 "%s", value / best->worth, best->name);
    return text;
}
