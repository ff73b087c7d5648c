/* Which mode GPU ranks choose. */
#include "gpu/host.h"
#include "tests/unit/unit.h"

#define SEATS 3

static const struct segment_profile host_rank = { .asked_mode = MUSTER_MODE_HOST };

/* In mode auto, on a card without MPS. */
static struct segment_profile gpu_rank_on(uint8_t card, uint64_t process)
{
    return (struct segment_profile){
        .process = process,
        .gpu_vendor = SEGMENT_GPU_NVIDIA,
        .gpu_traits = SEGMENT_GPU_TAKES_TURNS | SEGMENT_GPU_CAN_PARK | SEGMENT_GPU_HAS_INBOX,
        .gpu_uuid = { [15] = card },
    };
}

static void assert_obstacle(const struct segment_profile profiles[SEATS], const char *expected)
{
    char obstacle[NOTE_SIZE];
    routes_find_obstacle(&(struct segment){ .shape.seats = SEATS }, profiles, obstacle);
    assert_string_equal(obstacle, expected);
}

TEST(only_processes_that_share_a_card_park)
{
    struct segment_profile profiles[] = { gpu_rank_on(0, 1), gpu_rank_on(1, 2), gpu_rank_on(1, 3) };
    assert_false(routes_seat_parks(profiles, SEATS, 0));
    assert_true(routes_seat_parks(profiles, SEATS, 1));
    assert_obstacle(profiles, "processes share the card of rank 1 without MPS");

    profiles[2].process = 2;
    assert_false(routes_seat_parks(profiles, SEATS, 1));
    assert_obstacle(profiles, "");
}

TEST(processes_under_mps_do_not_park)
{
    struct segment_profile profiles[] = { gpu_rank_on(0, 1), gpu_rank_on(0, 2), gpu_rank_on(0, 3) };
    for (seat_id seat = 0; seat < SEATS; seat++)
        profiles[seat].gpu_traits = SEGMENT_GPU_CAN_PARK | SEGMENT_GPU_HAS_INBOX;
    assert_obstacle(profiles, "");
}

TEST(a_mode_that_is_asked_for_overrides_parking)
{
    struct segment_profile profiles[] = { gpu_rank_on(0, 1), gpu_rank_on(0, 2), gpu_rank_on(1, 3) };
    profiles[0].asked_mode = profiles[1].asked_mode = MUSTER_MODE_PEER;
    profiles[2].asked_mode = MUSTER_MODE_PARKED;
    assert_false(routes_seat_parks(profiles, SEATS, 0));
    assert_true(routes_seat_parks(profiles, SEATS, 2));
    assert_obstacle(profiles, "rank 2 asked for mode parked");
}

TEST(peer_writes_need_an_inbox_at_every_rank)
{
    struct segment_profile profiles[] = { host_rank, gpu_rank_on(0, 1), host_rank };
    assert_obstacle(profiles, "no other rank on this host has a GPU");
    profiles[2] = gpu_rank_on(1, 2);
    assert_obstacle(profiles, "not every rank has a GPU");
    assert_true(routes_have_host_rank(profiles, SEATS));
    profiles[0] = gpu_rank_on(2, 3);
    assert_obstacle(profiles, "");
    assert_false(routes_have_host_rank(profiles, SEATS));
    profiles[2].gpu_traits = 0;
    assert_obstacle(profiles, "rank 2 got no device memory that processes can share coherently");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(only_processes_that_share_a_card_park),
        cmocka_unit_test(processes_under_mps_do_not_park),
        cmocka_unit_test(a_mode_that_is_asked_for_overrides_parking),
        cmocka_unit_test(peer_writes_need_an_inbox_at_every_rank),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
