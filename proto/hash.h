/* 64-bit FNV-1a: tells texts apart and finds damage, but is no defence against intent. */
#ifndef PROTO_HASH_H
#define PROTO_HASH_H

#include <stddef.h>
#include <stdint.h>

static inline uint64_t hash_bytes(const void *bytes, size_t size)
{
    uint64_t hash = 0xcbf29ce484222325ULL;
    for (size_t at = 0; at < size; at++)
        hash = (hash ^ ((const uint8_t *)bytes)[at]) * 0x100000001b3ULL;
    return hash;
}

#endif
