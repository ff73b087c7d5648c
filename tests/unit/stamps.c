/* The hybrid logical clock. */
#include <muster.h>
#include <muster/detail/wire.h>
#include <stdlib.h>

#include "tests/unit/unit.h"

#define NOON_NS 1767268800000000000ULL /* 2026-01-01T12:00:00Z, a whole tick. */

TEST(a_stamp_is_the_clock_without_its_counter_bits)
{
    assert_int_equal(muster_wire_stamp(NOON_NS + 31, 0), NOON_NS);
    assert_int_equal(muster_wire_stamp(NOON_NS + 32, NOON_NS + 7), NOON_NS + 32);
}

TEST(events_within_one_tick_count_up)
{
    assert_int_equal(muster_wire_stamp(NOON_NS + 5, NOON_NS), NOON_NS + 1);
    assert_int_equal(muster_wire_stamp(NOON_NS + 5, NOON_NS + 31), NOON_NS + 32);
}

TEST(stamps_grow_however_the_clock_jumps)
{
    unsigned short seed[3] = { 1, 2, 3 };
    uint64_t now_ns = NOON_NS;
    muster_stamp last = 0;
    for (int i = 0; i < 100000; i++) {
        now_ns += (uint64_t)(jrand48(seed) >> (i % 32));
        muster_stamp next = muster_wire_stamp(now_ns, last);
        assert_true(next > last && next + MUSTER_WIRE_COUNTER_MASK >= now_ns);
        last = next;
    }
}

TEST(a_clock_past_2116_cannot_set_a_flag)
{
    assert_int_equal(muster_wire_stamp(UINT64_MAX, 0) & ~MUSTER_WIRE_STAMP_MASK, 0);
}

TEST(stamps_compare_across_the_whole_range)
{
    assert_int_equal(muster_stamp_compare(1, MUSTER_WIRE_STAMP_MASK), -1);
    assert_int_equal(muster_stamp_compare(NOON_NS + (1ULL << 32), NOON_NS), 1);
    assert_int_equal(muster_stamp_compare(NOON_NS, NOON_NS), 0);
}

TEST(the_text_shows_time_and_counter_apart)
{
    char text[MUSTER_STAMP_TEXT_SIZE];
    assert_string_equal(muster_stamp_text(NOON_NS + 64 + 3, text),
                        "2026-01-01T12:00:00.000000064Z+3");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_stamp_is_the_clock_without_its_counter_bits),
        cmocka_unit_test(events_within_one_tick_count_up),
        cmocka_unit_test(stamps_grow_however_the_clock_jumps),
        cmocka_unit_test(a_clock_past_2116_cannot_set_a_flag),
        cmocka_unit_test(stamps_compare_across_the_whole_range),
        cmocka_unit_test(the_text_shows_time_and_counter_apart),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
