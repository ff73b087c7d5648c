#include "cli/inquiry/phrase.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "common/util/clock.h"
#include "common/util/text.h"

struct phrase phrase(const char *format, ...)
{
    struct phrase out;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(out.text, sizeof out.text, format, arguments);
    va_end(arguments);
    return out;
}

void phrase_add(struct phrase *to, const char *format, ...)
{
    size_t used = strlen(to->text);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(to->text + used, sizeof to->text - used, format, arguments);
    va_end(arguments);
}

struct phrase phrase_duration(uint64_t ns)
{
    struct phrase out;
    text_duration(ns, out.text);
    return out;
}

struct phrase phrase_time(uint64_t ns)
{
    struct phrase out = { "" };
    struct timespec time = clock_timespec(ns);
    struct tm local;
    if (localtime_r(&time.tv_sec, &local))
        strftime(out.text, sizeof out.text, "%Y-%m-%d %H:%M:%S %Z", &local);
    return out;
}

struct phrase phrase_ranks(const uint32_t *ranks, size_t count)
{
    struct phrase out = phrase("%s", count == 1 ? "rank" : "ranks");
    for (size_t i = 0; i < count; i++) {
        if (strlen(out.text) > sizeof out.text / 2) {
            phrase_add(&out, " and %zu more", count - i);
            break;
        }
        size_t last = i;
        while (last + 1 < count && ranks[last + 1] == ranks[last] + 1)
            last++;
        phrase_add(&out, "%s%u", i ? "," : " ", ranks[i]);
        if (last > i + 1) {
            phrase_add(&out, "-%u", ranks[last]);
            i = last;
        }
    }
    return out;
}

struct phrase phrase_site(const char *label, const char *file, uint32_t line)
{
    struct phrase out = { "" };
    if (*label)
        phrase_add(&out, "\"%s\"", label);
    if (*file)
        phrase_add(&out, "%s%s:%u", *label ? " at " : "", file, line);
    return out;
}

struct phrase phrase_share(uint64_t part, uint64_t whole)
{
    double percent = whole ? 100.0 * (double)part / (double)whole : 0;
    if (part && percent < 1)
        return phrase("<1%%");
    return part < whole && percent > 99 ? phrase(">99%%") : phrase("%.0f%%", percent);
}
