/* Users' text and durations, as people are shown them. */
#include "common/util/text.h"
#include "common/util/clock.h"
#include "tests/unit/unit.h"

static void expect_escaped(const char *text, size_t size, const char *expected)
{
    char once[64], twice[64];
    assert_string_equal(text_escape(text, once, size), expected);
    assert_string_equal(text_escape(once, twice, sizeof twice), expected);
}

TEST(controls_and_bad_bytes_are_escaped_once)
{
    expect_escaped("é\t\x1b[0m", 64, "é\\x09\\x1b[0m");
    expect_escaped("\xc0\xaf \xed\xa0\x80", 64, "\\xc0\\xaf \\xed\\xa0\\x80");
    expect_escaped("\xe2\x80\xa8", 64, "\\xe2\\x80\\xa8");
}

TEST(text_is_cut_at_a_character)
{
    expect_escaped("aé", 3, "a");
    expect_escaped("a\n", 5, "a");
}

TEST(a_duration_never_rounds_up_to_a_thousand)
{
    char text[TEXT_DURATION_SIZE];
    assert_string_equal(text_duration(999, text), "999 ns");
    assert_string_equal(text_duration(999499, text), "999 us");
    assert_string_equal(text_duration(999500, text), "1 ms");
    assert_string_equal(text_duration(1550 * NS_PER_MS, text), "1.6 s");
    assert_string_equal(text_duration(600 * NS_PER_S, text), "10 min");
}

TEST(appending_stops_at_the_end_of_the_buffer)
{
    char text[8] = "rank";
    text_append(text, sizeof text, " %d", 12345);
    text_append(text, sizeof text, "more");
    assert_string_equal(text, "rank 12");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(controls_and_bad_bytes_are_escaped_once),
        cmocka_unit_test(text_is_cut_at_a_character),
        cmocka_unit_test(a_duration_never_rounds_up_to_a_thousand),
        cmocka_unit_test(appending_stops_at_the_end_of_the_buffer),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
