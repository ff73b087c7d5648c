#include "cli/inquiry/phrase.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "common/util/clock.h"
#include "common/util/text.h"

struct string string_format(const char *format, ...)
{
    struct string out;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(out.text, sizeof out.text, format, arguments);
    va_end(arguments);
    return out;
}

void string_append(struct string *to, const char *format, ...)
{
    size_t used = strlen(to->text);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(to->text + used, sizeof to->text - used, format, arguments);
    va_end(arguments);
}

struct string string_duration(uint64_t ns)
{
    struct string out;
    text_duration(ns, out.text);
    return out;
}

struct string string_time(uint64_t ns)
{
    struct string out = { "" };
    struct timespec time = clock_timespec(ns);
    struct tm local;
    if (localtime_r(&time.tv_sec, &local))
        strftime(out.text, sizeof out.text, "%Y-%m-%d %H:%M:%S %Z", &local);
    return out;
}

struct string string_ranks(const uint32_t *ranks, size_t count)
{
    struct string out = string_format("%s", count == 1 ? "rank" : "ranks");
    for (size_t i = 0; i < count; i++) {
        if (strlen(out.text) > sizeof out.text / 2) {
            string_append(&out, " and %zu more", count - i);
            break;
        }
        size_t last = i;
        while (last + 1 < count && ranks[last + 1] == ranks[last] + 1)
            last++;
        string_append(&out, "%s%u", i ? "," : " ", ranks[i]);
        if (last > i + 1) {
            string_append(&out, "-%u", ranks[last]);
            i = last;
        }
    }
    return out;
}

struct string string_site(const char *label, const char *file, uint32_t line)
{
    struct string out = { "" };
    if (*label)
        string_append(&out, "\"%s\"", label);
    if (*file)
        string_append(&out, "%s%s:%u", *label ? " at " : "", file, line);
    return out;
}

struct string string_percent(uint64_t part, uint64_t whole)
{
    double percent = whole ? 100.0 * (double)part / (double)whole : 0;
    if (part && percent < 1)
        return string_format("<1%%");
    return part < whole && percent > 99 ? string_format(">99%%") : string_format("%.0f%%", percent);
}
