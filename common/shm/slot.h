/* The one way in which a CPU writes and reads an arrival. Agents do the same on a GPU. */
#ifndef COMMON_SHM_SLOT_H
#define COMMON_SHM_SLOT_H

#include <muster/detail/wire.h>
#include <stdbool.h>

/* What a waiter needs of an arrival. Without MUSTER_WIRE_HAS_PAYLOAD, label and word are 0. */
struct arrival {
    uint64_t stamp; /* Includes the flags HAS_PAYLOAD and DROPS. */
    uint64_t label;
    uint64_t word;
};

/* What an observer sees of an arrival or a mark. */
struct event {
    uint64_t number;  /* The generation, or the mark's count. */
    uint64_t stamp;   /* 0: there is none. */
    uint64_t time_ns; /* Physical time, or 0 where only the record was read. */
    uint32_t site;    /* For observe_site(). 0: none. */
    bool drops;
};

/* Only the seat's own rank calls this, or the proxy for its seat. */
static inline void slot_write(struct muster_wire_slot *slot, uint64_t generation,
                              struct arrival arrival, uint32_t site)
{
    uint64_t checksum = muster_wire_checksum(arrival.stamp, arrival.label, arrival.word);
    uint64_t check = muster_wire_check(arrival.stamp, 0, generation, site);
    if (arrival.stamp & MUSTER_WIRE_HAS_PAYLOAD) {
        __atomic_store_n(&slot->payload.label, arrival.label, __ATOMIC_RELAXED);
        __atomic_store_n(&slot->payload.word, arrival.word, __ATOMIC_RELAXED);
        __atomic_store_n(&slot->payload.checksum, checksum, __ATOMIC_RELAXED);
    }
    __atomic_store_n(&slot->generation, generation, __ATOMIC_RELAXED);
    __atomic_store_n(&slot->check, check, __ATOMIC_RELAXED);
    __atomic_store_n(&slot->doorbell, generation, __ATOMIC_RELAXED);
    /* Pairs with the acquire loads of slot_read() and of the agents: whoever reads this stamp also
     * sees the words above, and all that this thread wrote before. It comes last, so that pollers
     * do not pull the cache line away twice. */
    __atomic_store_n(&slot->stamp, arrival.stamp, __ATOMIC_RELEASE);
}

/* True once the slot holds a whole arrival whose stamp is above `threshold`. */
static inline bool slot_read(const struct muster_wire_slot *slot, muster_stamp threshold,
                             struct arrival *out)
{
    /* Pairs with the release in slot_write(), or with an agent's fence: what the arriving rank
     * wrote before is visible. */
    *out = (struct arrival){ .stamp = __atomic_load_n(&slot->stamp, __ATOMIC_ACQUIRE) };
    if ((out->stamp & MUSTER_WIRE_STAMP_MASK) <= threshold)
        return false;
    if (!(out->stamp & MUSTER_WIRE_HAS_PAYLOAD))
        return true;
    /* A GPU's payload may land after its stamp. The checksum tells, so no order is needed. */
    out->label = __atomic_load_n(&slot->payload.label, __ATOMIC_RELAXED);
    out->word = __atomic_load_n(&slot->payload.word, __ATOMIC_RELAXED);
    return __atomic_load_n(&slot->payload.checksum, __ATOMIC_RELAXED) ==
           muster_wire_checksum(out->stamp, out->label, out->word);
}

/* The slot's stamp without its flags, or 0 if the slot is unused. The load is relaxed, so the
 * caller must supply any order that it needs. */
static inline muster_stamp slot_stamp(const struct muster_wire_slot *slot)
{
    return __atomic_load_n(&slot->stamp, __ATOMIC_RELAXED) & MUSTER_WIRE_STAMP_MASK;
}

/* Whether the slot holds a drop whose stamp is at most `until`. Relaxed, as slot_stamp() is. */
static inline bool slot_has_dropped(const struct muster_wire_slot *slot, muster_stamp until)
{
    uint64_t stamp = __atomic_load_n(&slot->stamp, __ATOMIC_RELAXED);
    return (stamp & MUSTER_WIRE_DROPS) && (stamp & MUSTER_WIRE_STAMP_MASK) <= until;
}

/* A doorbell publishes no data, so its load and store are relaxed. See gpu/parked.c. */
static inline uint64_t slot_doorbell(const struct muster_wire_slot *slot)
{
    return __atomic_load_n(&slot->doorbell, __ATOMIC_RELAXED);
}

/* Frees parked streams, by setting the doorbell above every generation. The value stays positive,
 * since streams compare it as signed. */
static inline void slot_raise_doorbell(struct muster_wire_slot *slot)
{
    __atomic_store_n(&slot->doorbell, 1ULL << 62, __ATOMIC_RELAXED);
}

/* The functions below are for observers, who do not know the threshold. An observer accepts words
 * only if they fit their check word, and so needs no order: these accesses are relaxed. */

static inline bool event_accept(uint64_t stamp, uint64_t time_ns, uint64_t number, uint64_t check,
                                struct event *out)
{
    uint32_t site = (uint32_t)(check & MUSTER_WIRE_SITE_MASK);
    if (!(stamp & MUSTER_WIRE_STAMP_MASK) ||
        check != muster_wire_check(stamp, time_ns, number, site))
        return false;
    *out = (struct event){ .number = number,
                           .stamp = stamp & MUSTER_WIRE_STAMP_MASK,
                           .time_ns = time_ns,
                           .site = site,
                           .drops = (stamp & MUSTER_WIRE_DROPS) != 0 };
    return true;
}

/* False if the slot is unused, or is being written. */
static inline bool slot_observe(const struct muster_wire_slot *slot, struct event *out)
{
    return event_accept(__atomic_load_n(&slot->stamp, __ATOMIC_RELAXED), 0,
                        __atomic_load_n(&slot->generation, __ATOMIC_RELAXED),
                        __atomic_load_n(&slot->check, __ATOMIC_RELAXED), out);
}

/* As slot_read(), for a reader that knows the generation instead of the threshold. */
static inline bool slot_read_generation(const struct muster_wire_slot *slot, uint64_t generation,
                                        struct arrival *out, uint32_t *site)
{
    struct event event;
    if (!slot_read(slot, 0, out) || !slot_observe(slot, &event) || event.number != generation ||
        event.stamp != (out->stamp & MUSTER_WIRE_STAMP_MASK))
        return false;
    *site = event.site;
    return true;
}

/* Writes an entry of a journal, or of a ring of marks. */
static inline void entry_write(struct muster_wire_entry *entry, uint64_t number, uint64_t stamp,
                               uint64_t time_ns, uint32_t site)
{
    __atomic_store_n(&entry->stamp, stamp, __ATOMIC_RELAXED);
    __atomic_store_n(&entry->time_ns, time_ns, __ATOMIC_RELAXED);
    __atomic_store_n(&entry->number, number, __ATOMIC_RELAXED);
    __atomic_store_n(&entry->check, muster_wire_check(stamp, time_ns, number, site),
                     __ATOMIC_RELAXED);
}

/* False unless the entry is completely written, and has this number. */
static inline bool entry_observe(const struct muster_wire_entry *entry, uint64_t number,
                                 struct event *out)
{
    return event_accept(__atomic_load_n(&entry->stamp, __ATOMIC_RELAXED),
                        __atomic_load_n(&entry->time_ns, __ATOMIC_RELAXED), number,
                        __atomic_load_n(&entry->check, __ATOMIC_RELAXED), out);
}

#endif
