/* Text for people: users' text made harmless, durations, and the names of codes. */
#ifndef COMMON_UTIL_TEXT_H
#define COMMON_UTIL_TEXT_H

#include <muster/detail/wire.h>
#include <stddef.h>
#include <stdint.h>

/* Room for `length` bytes of text once escaped. */
#define TEXT_ESCAPED_SIZE(length) (4 * (length) + 1)

/* Copies text as valid UTF-8 on one line. Control characters (C0, DEL, C1, line separators,
 * direction overrides) and bytes that are no UTF-8 become \xNN. What does not fit is cut at a
 * character. Escaping twice changes nothing more. Returns out. */
char *text_escape(const char *text, char *out, size_t size);

/* Adds to the text in a buffer of `size` bytes. What does not fit is cut. */
void text_append(char *text, size_t size, const char *format, ...)
    __attribute__((format(printf, 3, 4)));

/* Writes a duration for people, as in "850 ns", "1.5 ms", "60 s" or "10 min". Returns out. */
#define TEXT_DURATION_SIZE 32
char *text_duration(uint64_t ns, char out[TEXT_DURATION_SIZE]);

/* "MUSTER_E_TIMEOUT" and so on. Static text, also for a value that is no code. */
const char *code_name(muster_code code);

/* "auto", "host", "peer", "pinned", "parked", "mixed", or "unknown". */
const char *mode_name(muster_mode mode);

/* The name of the call with this muster_wire_call_id(), such as "muster_min". Returns text. */
#define CALL_NAME_SIZE 40
char *call_name(uint32_t call_id, char text[CALL_NAME_SIZE]);

#endif
