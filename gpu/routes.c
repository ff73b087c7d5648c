/* Chooses modes from the profiles that the ranks have published. Every rank works this
 * out from the same profiles, so all agree without talking. Nothing here calls a driver. */
#include <stdio.h>
#include <string.h>

#include "common/util/text.h"
#include "gpu/host.h"

/* In mode auto, a seat parks if it shares its card with another process by time slices, since a
 * spinning kernel would use up its whole slice. */
bool routes_seat_parks(const struct segment_profile *profiles, uint32_t seats, seat_id seat)
{
    const uint32_t needs = SEGMENT_GPU_TAKES_TURNS | SEGMENT_GPU_CAN_PARK;
    const struct segment_profile *own = &profiles[seat];
    if (own->asked_mode != MUSTER_MODE_AUTO || (own->gpu_traits & needs) != needs)
        return own->asked_mode == MUSTER_MODE_PARKED;
    for (seat_id peer = 0; peer < seats; peer++) {
        const struct segment_profile *other = &profiles[peer];
        if (other->gpu_vendor && other->process != own->process &&
            memcmp(other->gpu_uuid, own->gpu_uuid, sizeof own->gpu_uuid) == 0)
            return true;
    }
    return false;
}

void routes_find_obstacle(const struct segment *s, const struct segment_profile *profiles,
                          char obstacle[NOTE_SIZE])
{
    uint32_t seats = s->shape.seats;
    uint32_t gpu_seats = 0;
    obstacle[0] = '\0';
    for (seat_id seat = 0; seat < seats && !obstacle[0]; seat++) {
        const struct segment_profile *profile = &profiles[seat];
        if (!profile->gpu_vendor)
            continue;
        gpu_seats++;
        rank_id rank = seat_to_rank(s, seat);
        if (profile->asked_mode == MUSTER_MODE_PINNED || profile->asked_mode == MUSTER_MODE_PARKED)
            snprintf(obstacle, NOTE_SIZE, "rank %u asked for mode %s", rank,
                     mode_name((muster_mode)profile->asked_mode));
        else if (routes_seat_parks(profiles, seats, seat))
            snprintf(obstacle, NOTE_SIZE, "processes share the card of rank %u without MPS", rank);
        else if (!(profile->gpu_traits & SEGMENT_GPU_HAS_INBOX))
            snprintf(obstacle, NOTE_SIZE,
                     "rank %u got no device memory that processes can share coherently", rank);
    }
    if (!obstacle[0] && gpu_seats == 1 && seats > 1)
        snprintf(obstacle, NOTE_SIZE, "no other rank on this host has a GPU");
    else if (!obstacle[0] && gpu_seats < seats)
        snprintf(obstacle, NOTE_SIZE, "%s",
                 s->cluster ? "the barrier spans hosts" : "not every rank has a GPU");
}

bool routes_have_host_rank(const struct segment_profile *profiles, uint32_t seats)
{
    for (seat_id seat = 0; seat < seats; seat++)
        if (!profiles[seat].gpu_vendor)
            return true;
    return false;
}
