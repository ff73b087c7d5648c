/* 64-bit FNV-1a. It tells texts apart and detects damage, but is no defence against an attacker. */
#ifndef COMMON_UTIL_HASH_H
#define COMMON_UTIL_HASH_H

#include <stddef.h>
#include <stdint.h>

#define HASH_START 0xcbf29ce484222325ULL
#define HASH_PRIME 0x100000001b3ULL

static inline uint64_t hash_add(uint64_t hash, uint8_t byte)
{
    return (hash ^ byte) * HASH_PRIME;
}

static inline uint64_t hash_number(uint64_t hash, uint64_t number)
{
    for (unsigned shift = 0; shift < 64; shift += 8)
        hash = hash_add(hash, (uint8_t)(number >> shift));
    return hash;
}

static inline uint64_t hash_bytes(const void *bytes, size_t size)
{
    uint64_t hash = HASH_START;
    for (size_t at = 0; at < size; at++)
        hash = hash_add(hash, ((const uint8_t *)bytes)[at]);
    return hash;
}

#endif
