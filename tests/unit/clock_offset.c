/* The offset between a host's clock and the store's, and the bound on its error. */
#include "daemon/core/history.h"
#include "tests/unit/unit.h"

static struct clock_offset after(struct clock_offset known, struct clock_offset newest)
{
    clock_offset_update(&known, newest);
    return known;
}

static void expect(struct clock_offset clock, int64_t offset_ns, uint64_t error_ns)
{
    assert_int_equal(clock.offset_ns, offset_ns);
    assert_int_equal(clock.error_ns, error_ns);
}

TEST(measurements_that_overlap_are_intersected)
{
    struct clock_offset first =
        after((struct clock_offset){ 0 }, (struct clock_offset){ 50, 100, 1 });
    expect(first, 50, 100);
    expect(after(first, (struct clock_offset){ 200, 100, 2 }), 125, 25);
}

TEST(a_slow_round_trip_adds_only_the_drift)
{
    struct clock_offset known = { -700, 100, 1 };
    expect(after(known, (struct clock_offset){ 0, NS_PER_S, 1 + NS_PER_MS }), -700, 200);
}

TEST(a_clock_that_was_set_replaces_what_was_known)
{
    expect(after((struct clock_offset){ 0, 100, 1 }, (struct clock_offset){ 9000, 500, 2 }), 9000,
           500);
}

TEST(old_and_absurd_measurements_are_ignored)
{
    struct clock_offset known = { 7, 100, 5 };
    expect(after(known, (struct clock_offset){ 0, 1, 5 }), 7, 100);
    expect(after(known, (struct clock_offset){ INT64_MIN, 1, 6 }), 7, 100);
    expect(after(known, (struct clock_offset){ 0, UINT64_MAX, 6 }), 7, 100);
}

TEST(the_error_grows_with_the_distance_from_the_measurement)
{
    struct clock_offset clock = { 0, 50 * NS_PER_US, clock_monotonic_ns() };
    uint64_t wall_ns = clock_wall_ns();
    /* 100 s at 100 parts in a million are 10 ms. The range allows for a pause of this test. */
    assert_in_range(clock_offset_error_us(&clock, wall_ns + 100 * NS_PER_S), 9000, 11000);
    assert_in_range(clock_offset_error_us(&clock, wall_ns - 100 * NS_PER_S), 9000, 11000);
    assert_int_equal(clock_offset_error_us(&(struct clock_offset){ 0 }, wall_ns), UINT32_MAX);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(measurements_that_overlap_are_intersected),
        cmocka_unit_test(a_slow_round_trip_adds_only_the_drift),
        cmocka_unit_test(a_clock_that_was_set_replaces_what_was_known),
        cmocka_unit_test(old_and_absurd_measurements_are_ignored),
        cmocka_unit_test(the_error_grows_with_the_distance_from_the_measurement),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
