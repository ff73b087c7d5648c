/* Sets of seats and of ranks, and the way from one to the other. */
#include <stdlib.h>
#include <string.h>

#include "common/shm/shm.h"
#include "tests/unit/unit.h"

#define SET_OF(...)                                                                                \
    rank_set_of_list((uint32_t[]){ __VA_ARGS__ }, sizeof((uint32_t[]){ __VA_ARGS__ }) / 4)

static void expect_phrase(struct rank_set set, const char *expected)
{
    char text[RANK_SET_PHRASE_SIZE];
    assert_string_equal(rank_set_phrase(&set, text), expected);
}

TEST(runs_of_three_or_more_are_folded)
{
    expect_phrase(SET_OF(3), "rank 3");
    expect_phrase(SET_OF(1, 0), "ranks 0,1");
    expect_phrase(SET_OF(0, 1, 2, 7, 63, 64, 65), "ranks 0-2,7,63-65");
    expect_phrase(SET_OF(16381, 16382, 16383, 16384), "ranks 16381-16383");
}

TEST(what_does_not_fit_is_counted)
{
    struct rank_set even = { 0 };
    for (rank_id rank = 0; rank < NO_RANK; rank += 2)
        rank_set_put(&even, rank, true);
    char text[RANK_SET_TEXT_SIZE];
    const char *rest = strstr(rank_set_text(&even, text), " and ");
    assert_non_null(rest);
    long shown = 1;
    for (const char *at = text; at < rest; at++)
        shown += *at == ',';
    assert_int_equal(shown + strtol(rest + strlen(" and "), NULL, 10), LIMIT_RANKS / 2);
}

TEST(a_loop_may_remove_the_seat_at_hand)
{
    struct seat_set set = seat_set_full(LIMIT_SEATS);
    uint32_t count = 0;
    SEAT_SET_FOR_EACH (seat, &set) {
        assert_int_equal(seat, count++);
        seat_set_remove(&set, seat);
    }
    assert_int_equal(count, LIMIT_SEATS);
    assert_true(seat_set_is_empty(&set));
}

TEST(on_one_host_a_seat_is_its_rank)
{
    struct segment s;
    assert_int_equal(segment_create(&s, &(struct segment_shape){ 3, 1, 1, 0, 0 }, 1), 0);
    assert_int_equal(seat_to_rank(&s, 2), 2);
    assert_int_equal(rank_to_seat(&s, 2), 2);
    assert_int_equal(rank_to_seat(&s, 3), NO_SEAT);
    segment_destroy(&s);
}

TEST(across_hosts_only_seats_that_were_taken_have_a_rank)
{
    struct segment s;
    assert_int_equal(segment_create(&s, &(struct segment_shape){ 3, 1, 1, 1000, 0 }, 1), 0);
    seat_assign_rank(&s, 1, 700);
    assert_int_equal(seat_to_rank(&s, 0), NO_RANK);
    assert_int_equal(seat_to_rank(&s, shape_proxy_seat(&s.shape)), NO_RANK);
    assert_int_equal(rank_to_seat(&s, 700), 1);
    assert_int_equal(rank_to_seat(&s, 1), NO_SEAT);
    struct seat_set all = seat_set_full(3);
    expect_phrase(seats_to_ranks(&s, &all), "rank 700");

    s.cluster->rank_plus_one[1] = 1001; /* A scribble. */
    assert_int_equal(seat_to_rank(&s, 1), NO_RANK);
    segment_destroy(&s);
}

TEST(missing_ranks_are_the_callers_seats_and_the_remote_ones_behind)
{
    struct segment s;
    assert_int_equal(segment_create(&s, &(struct segment_shape){ 3, 1, 1, 6, 0 }, 1), 0);
    seat_assign_rank(&s, 0, 4);
    seat_assign_rank(&s, 1, 5);
    remote_rank_write(&s, 0, &(struct segment_remote_rank){ .generation = 2, .stamp = 64 });
    remote_rank_write(&s, 1, &(struct segment_remote_rank){ .generation = 1, .stamp = 32 });
    remote_rank_write(
        &s, 2, &(struct segment_remote_rank){ .generation = 1, .stamp = 32 | MUSTER_WIRE_DROPS });
    slot_write(&segment_record(&s, 0, 1)->slot[0], 2, (struct arrival){ .stamp = 64 }, 0);
    expect_phrase(snapshot_missing(&s, 2, NULL), "ranks 1,3,4");
    expect_phrase(snapshot_missing(&s, 2, &(struct seat_set){ { 1 << 1 } }), "ranks 1,3,5");
    segment_destroy(&s);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(runs_of_three_or_more_are_folded),
        cmocka_unit_test(what_does_not_fit_is_counted),
        cmocka_unit_test(a_loop_may_remove_the_seat_at_hand),
        cmocka_unit_test(on_one_host_a_seat_is_its_rank),
        cmocka_unit_test(across_hosts_only_seats_that_were_taken_have_a_rank),
        cmocka_unit_test(missing_ranks_are_the_callers_seats_and_the_remote_ones_behind),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
