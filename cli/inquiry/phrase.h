/* Short texts that are returned by value, so that several fit in one printf(). */
#ifndef CLI_INQUIRY_PHRASE_H
#define CLI_INQUIRY_PHRASE_H

#include <stddef.h>
#include <stdint.h>

struct string {
    char text[1024];
};

/* What does not fit is cut. */
__attribute__((format(printf, 1, 2))) struct string string_format(const char *format, ...);
__attribute__((format(printf, 2, 3))) void string_append(struct string *to, const char *format,
                                                         ...);

struct string string_duration(uint64_t ns);

/* Local time, to the second. */
struct string string_time(uint64_t ns);

/* "rank 3" or "ranks 0-5,7", for ranks in rising order. Not bound to one host's limit on ranks. */
struct string string_ranks(const uint32_t *ranks, size_t count);

/* ""save" at train.c:12", or the part that is known. */
struct string string_site(const char *label, const char *file, uint32_t line);

/* "12%", but "<1%" or ">99%" where rounding would mislead. */
struct string string_percent(uint64_t part, uint64_t whole);

#endif
