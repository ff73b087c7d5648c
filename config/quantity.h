/* Numbers with units, as people write them: "10m", "1.5 GiB", "4096". */
#ifndef CONFIG_QUANTITY_H
#define CONFIG_QUANTITY_H

#include <stdint.h>

enum quantity_kind {
    QUANTITY_COUNT,
    QUANTITY_MS,
    QUANTITY_BYTES
};

/* Returns NULL on success. Otherwise returns static text to put after the quoted value in an error,
 * as in "has no unit, ...". A value too large for *out gives UINT64_MAX. */
const char *quantity_parse(const char *text, enum quantity_kind kind, uint64_t *out);

/* Writes the value in the largest unit of which it is a whole multiple. Returns text. */
#define QUANTITY_TEXT_SIZE 32
char *quantity_text(uint64_t value, enum quantity_kind kind, char text[QUANTITY_TEXT_SIZE]);

#endif
