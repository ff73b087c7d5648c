/* Labels and call sites, and the NVTX ranges that are named after them. */
#include <stdio.h>
#include <string.h>

#include "client/client.h"
#include "client/launcher.h"
#include "common/util/hash.h"
#include "common/util/text.h"

#define GOLDEN 0x9e3779b97f4a7c15ULL

muster_code site_hash(const char *label, uint64_t *out)
{
    *out = 0;
    if (!label || !label[0])
        return MUSTER_OK;
    uint64_t hash = HASH_START;
    for (size_t at = 0; label[at]; at++) {
        if (at == LIMIT_LABEL)
            return error_set(MUSTER_E_LIMIT, "the label is %zu bytes long; keep it to %d",
                             strlen(label), LIMIT_LABEL);
        hash = hash_add(hash, (uint8_t)label[at]);
    }
    *out = hash & MUSTER_WIRE_LABEL_MASK ? hash & MUSTER_WIRE_LABEL_MASK : 1;
    return MUSTER_OK;
}

static void site_publish(struct segment_site *site, uint32_t id, const char *label,
                         const char *file, int line)
{
    struct segment_site fresh = { .line = line > 0 ? (uint32_t)line : 0 };
    size_t length = strlen(file);
    snprintf(fresh.label, sizeof fresh.label, "%s", label);
    snprintf(fresh.file, sizeof fresh.file, "%s",
             length < sizeof fresh.file ? file : file + length - (sizeof fresh.file - 1));

    /* A sequence lock. The loop's first store clears the id, and the store after the loop sets it.
     * The fence and that last store pair with the fence and the acquire load in observe_site(), and
     * order the relaxed stores between them. */
    for (size_t at = 0; at < sizeof fresh; at += sizeof(uint32_t)) {
        uint32_t word;
        memcpy(&word, (char *)&fresh + at, sizeof word);
        __atomic_store_n((uint32_t *)site + at / sizeof word, word, __ATOMIC_RELAXED);
        if (at == 0)
            __atomic_thread_fence(__ATOMIC_RELEASE);
    }
    __atomic_store_n(&site->id, id, __ATOMIC_RELEASE);
}

/* Finds the site's key, or publishes the site in place of the oldest one. The caller holds
 * table->lock. */
static uint64_t key_find(struct site_table *table, uint64_t hash, const char *label,
                         const char *file, int line)
{
    for (size_t i = 0; i < SEGMENT_SITES; i++)
        if (table->key[i] && (table->key[i] & ~MUSTER_WIRE_SITE_MASK) == hash)
            return table->key[i];
    uint32_t id = table->newest_id = (uint32_t)(table->newest_id % MUSTER_WIRE_SITE_MASK) + 1;
    site_publish(&table->published[id % SEGMENT_SITES], id, label, file, line);
    /* Relaxed: see site_tag(). */
    __atomic_store_n(&table->key[id % SEGMENT_SITES], hash | id, __ATOMIC_RELAXED);
    return hash | id;
}

muster_code site_tag(struct site_table *table, const char *label, const char *file, int line,
                     struct tag *out)
{
    out->site = 0;
    muster_code code = site_hash(label, &out->label);
    if (code != MUSTER_OK || (!out->label && !file))
        return code;

    uint64_t place = ((uintptr_t)file * HASH_PRIME + (uint32_t)line) * GOLDEN;
    uint64_t hash = ((out->label ^ place) * GOLDEN) & ~MUSTER_WIRE_SITE_MASK;
    uint64_t *cached = &table->cache[hash >> 56];

    /* A key is a single word, and readers check its id in observe_site(), so relaxed is enough. */
    uint64_t key = __atomic_load_n(cached, __ATOMIC_RELAXED);
    if ((key & ~MUSTER_WIRE_SITE_MASK) != hash ||
        __atomic_load_n(&table->key[key % SEGMENT_SITES], __ATOMIC_RELAXED) != key) {
        pthread_mutex_lock(&table->lock);
        key = key_find(table, hash, label ? label : "", file ? file : "", line);
        pthread_mutex_unlock(&table->lock);
        __atomic_store_n(cached, key, __ATOMIC_RELAXED);
    }
    out->site = (uint32_t)(key & MUSTER_WIRE_SITE_MASK);
    return MUSTER_OK;
}

#ifdef HAVE_NVTX
#include <nvtx3/nvToolsExt.h>
#else
#define nvtxRangePushA(name) (void)(name)
#define nvtxRangePop() (void)0
#endif

muster_code nvtx_is_wanted(bool *is_wanted)
{
    int32_t value = 0;
    muster_code code = launcher_number("MUSTER_NVTX", &value);
    *is_wanted = value != 0;
#ifndef HAVE_NVTX
    if (code == MUSTER_OK && *is_wanted)
        return error_set(MUSTER_E_UNSUPPORTED, "MUSTER_NVTX is set, but Muster was built without "
                                               "NVTX; unset it, or build with the CUDA toolkit");
#endif
    return code;
}

void nvtx_range_push(const struct member *m, uint32_t site)
{
    struct segment_site found;
    char raw[LIMIT_NAME + LIMIT_LABEL + 16];
    char name[TEXT_ESCAPED_SIZE(sizeof raw)];
    bool has_label = observe_site(&m->segment, m->settings.seat, site, &found) && found.label[0];
    snprintf(raw, sizeof raw, "muster %s%s%s", m->settings.name, has_label ? ": " : "",
             has_label ? found.label : "");
    nvtxRangePushA(text_escape(raw, name, sizeof name));
}

void nvtx_range_pop(void)
{
    nvtxRangePop();
}
