/* The keys of the file. A new setting is one field in struct config and one row in keys.c. */
#ifndef CONFIG_KEYS_H
#define CONFIG_KEYS_H

#include "config/config.h"
#include "config/quantity.h"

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
    size_t offset;        /* In struct config. */
    uint64_t least, most; /* For text, most is its length. */
    const char *range;    /* The same in words. */
};

/* NULL if there is none. */
const struct key *key_find(const char *path);

/* The key that was most likely meant, which may be in another section. */
const struct key *key_nearest(const char *path);

/* Below KEYS_MAX. */
size_t key_index(const struct key *key);

#endif
