/* A rank's hybrid logical clock on the GPU, for events other than arrivals. Any one thread may call
 * these. Not for direct use. */
#ifndef MUSTER_DETAIL_MARKS_H
#define MUSTER_DETAIL_MARKS_H

#include <muster/detail/request.h>

namespace muster_detail
{

/* The time on the host's clock. The offset carries no other data. */
MUSTER_DEVICE uint64_t host_time_ns(const muster_device &d)
{
    return timer_ns(d.timer_scale) + load_device(d.timer_offset);
}

/* Makes a stamp that is later than `seen`, than this rank's marks and merges so far, and than its
 * arrivals and releases on d's channel. The accesses need no order: the caller orders any events
 * whose stamps must be in order. */
MUSTER_DEVICE uint64_t stamp_next(const muster_device &d, uint64_t time_ns, uint64_t seen)
{
    const uint64_t release_word = load_device(&d.state->release_word);
    seen = larger(seen, release_word & MUSTER_WIRE_STAMP_MASK);
    seen = larger(seen, load_device(&d.state->arrival));
    /* A grid's blocks can go on before the store of the release lands. But that release is a stamp
     * in the inbox. */
    if (is_taken(release_word) && d.inboxes)
        for (uint32_t cell = 0; cell < 2 * d.seats; cell++)
            seen = larger(seen, load(own_inbox_stamp(d, cell, cell / 2)) & MUSTER_WIRE_STAMP_MASK);
    max_device(&d.shared->floor, muster_wire_stamp(time_ns, seen) - 1);
    return add_device(&d.shared->floor, 1) + 1;
}

/* Copies a count from device memory to the host. Other threads may do so too, in any order. If an
 * older value lands last, its writer sees that the count has moved and stores again, since the
 * fence orders each store before the next load. */
MUSTER_DEVICE_COLD void count_publish_newest(const uint64_t *count, uint64_t *to)
{
    for (uint64_t told = 0, newest; (newest = load_device(count)) != told; told = newest) {
        store(to, newest);
        __threadfence_system();
    }
}

/* Writes a mark with d's site, and gives its stamp. */
MUSTER_DEVICE uint64_t mark_make(const muster_device &d)
{
    muster_detail_rank *shared = d.shared;
    const uint64_t time_ns = host_time_ns(d);
    const uint64_t stamp = stamp_next(d, time_ns, 0);
    const uint64_t number = add_device(&shared->marks, 1) + 1;
    muster_wire_entry *entry = &shared->mark_ring[number & (shared->mark_ring_length - 1)];
    /* Pairs with the acquire in the thread that waits for this mark, which then sees what was
     * written before it. The entry's own stores need no order, since it has a check word. */
    release();
    store_pair(&entry->stamp, stamp, time_ns);
    store_pair(&entry->number, number, muster_wire_check(stamp, time_ns, number, d.site));
    count_publish_newest(&shared->marks, shared->mark_count);
    return stamp;
}

} // namespace muster_detail

#endif
