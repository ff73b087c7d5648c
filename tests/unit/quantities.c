/* Numbers with units, as the config file and the command line take them. */
#include <string.h>

#include "config/quantity.h"
#include "tests/unit/unit.h"

static uint64_t parsed(const char *text, enum quantity_kind kind)
{
    uint64_t value = 0;
    assert_null(quantity_parse(text, kind, &value));
    return value;
}

static void expect_problem(const char *text, enum quantity_kind kind, const char *words)
{
    uint64_t value;
    const char *problem = quantity_parse(text, kind, &value);
    assert_true(problem && strstr(problem, words));
}

TEST(units_and_decimals_scale_the_number)
{
    assert_int_equal(parsed("4096", QUANTITY_COUNT), 4096);
    assert_int_equal(parsed("10m", QUANTITY_MS), 600000);
    assert_int_equal(parsed("1.5h", QUANTITY_MS), 5400000);
    assert_int_equal(parsed("0.05 s", QUANTITY_MS), 50);
    assert_int_equal(parsed("1.5GiB", QUANTITY_BYTES), 3ULL << 29);
    assert_int_equal(parsed("2kB", QUANTITY_BYTES), 2000);
}

TEST(what_could_mean_two_things_is_refused)
{
    expect_problem("10", QUANTITY_MS, "has no unit");
    expect_problem("512", QUANTITY_BYTES, "has no unit");
    expect_problem("1.000s", QUANTITY_MS, "at most two decimals");
    expect_problem("-1s", QUANTITY_MS, "no duration");
    expect_problem("1.5", QUANTITY_COUNT, "no whole number");
}

TEST(a_number_that_is_too_large_does_not_wrap)
{
    assert_int_equal(parsed("18446744073709551616", QUANTITY_COUNT), UINT64_MAX);
    assert_int_equal(parsed("16777216TiB", QUANTITY_BYTES), UINT64_MAX);
}

TEST(text_is_exact_and_in_the_largest_unit)
{
    char text[QUANTITY_TEXT_SIZE];
    assert_string_equal(quantity_text(600000, QUANTITY_MS, text), "10m");
    assert_string_equal(quantity_text(90000, QUANTITY_MS, text), "90s");
    assert_string_equal(quantity_text((1 << 20) + 1, QUANTITY_BYTES, text), "1048577B");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(units_and_decimals_scale_the_number),
        cmocka_unit_test(what_could_mean_two_things_is_refused),
        cmocka_unit_test(a_number_that_is_too_large_does_not_wrap),
        cmocka_unit_test(text_is_exact_and_in_the_largest_unit),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
