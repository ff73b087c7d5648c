/* The bound on how far a card's clock is from the host's. */
#include "gpu/timer.h"
#include "tests/unit/unit.h"

#define START_NS (1000 * NS_PER_S)

/* Has measured an offset of 0 twice, a second apart, and so knows that the drift is small. */
static struct timer_bound steady_bound(void)
{
    struct timer_bound bound = { 0 };
    timer_bound_update(&bound, (struct timer_estimate){ 0, 1000 }, START_NS - NS_PER_S);
    timer_bound_update(&bound, (struct timer_estimate){ 0, 1000 }, START_NS);
    return bound;
}

TEST(an_estimate_covers_both_limits_and_a_tick)
{
    struct timer_estimate estimate = timer_estimate_between(-5000, -3000, 100);
    assert_int_equal(estimate.offset_ns, -4000);
    assert_int_equal(estimate.error_ns, 1000 + 100 + MUSTER_WIRE_COUNTER_MASK);
}

TEST(limits_that_a_coarse_timer_has_crossed_still_give_a_small_error)
{
    struct timer_estimate estimate = timer_estimate_between(700, 500, 1000);
    assert_int_equal(estimate.offset_ns, 600);
    assert_int_equal(estimate.error_ns, 100 + 1000 + MUSTER_WIRE_COUNTER_MASK);
}

TEST(the_first_bound_grows_at_the_worst_drift)
{
    struct timer_bound bound = { 0 };
    assert_true(timer_bound_update(&bound, (struct timer_estimate){ 7, 1000 }, START_NS));
    assert_int_equal(timer_bound_error_ns(&bound, START_NS + NS_PER_S), 1000 + 500 * NS_PER_US);
    assert_int_equal(timer_bound_interval_ns(&bound), TIMER_SHORTEST_INTERVAL_NS);
}

TEST(a_steady_timer_gets_a_tight_bound_and_is_measured_rarely)
{
    struct timer_bound bound = steady_bound();
    assert_int_equal(bound.drift_ppb, 2000 + TIMER_DRIFT_MARGIN_PPB);
    assert_int_equal(timer_bound_interval_ns(&bound), TIMER_LONGEST_INTERVAL_NS);
}

TEST(a_worse_estimate_counts_only_if_it_contradicts_the_old_one)
{
    struct timer_bound bound = steady_bound();
    uint64_t now_ns = START_NS + NS_PER_S;
    assert_false(timer_bound_update(&bound, (struct timer_estimate){ 40000, 50000 }, now_ns));
    assert_int_equal(bound.measured_ns, START_NS);
    assert_true(timer_bound_update(&bound, (struct timer_estimate){ 90000, 50000 }, now_ns));
    assert_int_equal(bound.offset_ns, 90000);
}

TEST(a_clock_that_starts_to_slew_loosens_the_drift)
{
    struct timer_bound bound = steady_bound();
    timer_bound_update(&bound, (struct timer_estimate){ -300000, 1000 }, START_NS + NS_PER_S);
    assert_in_range(bound.drift_ppb, 300000, 310000);
}

TEST(the_true_offset_stays_within_the_bound_at_any_steady_drift)
{
    unsigned short seed[3] = { 1, 2, 3 };
    for (int64_t ppm = -TIMER_MOST_DRIFT_PPM; ppm <= TIMER_MOST_DRIFT_PPM; ppm += 25) {
        struct timer_bound bound = { 0 };
        for (uint64_t now_ns = START_NS; now_ns < START_NS + 60 * NS_PER_S;) {
            int64_t true_ns = (int64_t)(now_ns / NS_PER_MS) * ppm;
            if (bound.measured_ns)
                assert_true((uint64_t)llabs(true_ns - bound.offset_ns) <=
                            timer_bound_error_ns(&bound, now_ns));
            int64_t least_ns = true_ns - nrand48(seed) % 20000;
            int64_t most_ns = true_ns + nrand48(seed) % 20000;
            timer_bound_update(&bound, timer_estimate_between(least_ns, most_ns, 32), now_ns);
            now_ns += timer_bound_interval_ns(&bound) / NS_PER_MS * NS_PER_MS;
        }
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(an_estimate_covers_both_limits_and_a_tick),
        cmocka_unit_test(limits_that_a_coarse_timer_has_crossed_still_give_a_small_error),
        cmocka_unit_test(the_first_bound_grows_at_the_worst_drift),
        cmocka_unit_test(a_steady_timer_gets_a_tight_bound_and_is_measured_rarely),
        cmocka_unit_test(a_worse_estimate_counts_only_if_it_contradicts_the_old_one),
        cmocka_unit_test(a_clock_that_starts_to_slew_loosens_the_drift),
        cmocka_unit_test(the_true_offset_stays_within_the_bound_at_any_steady_drift),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
