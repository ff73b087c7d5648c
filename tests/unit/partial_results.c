/* A host's partial result: gathering it, its text, and how that text merges. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/util/text.h"
#include "daemon/cluster/partial.h"
#include "tests/unit/unit.h"

#define SUMMED_FIELDS 3

/* Merges by the rule of step.lua, which the tests in tests/cluster/ run for real. */
static struct partial merged(const struct partial *a, const struct partial *b)
{
    char text_a[PARTIAL_TEXT_SIZE], text_b[PARTIAL_TEXT_SIZE], text[PARTIAL_TEXT_SIZE] = "";
    partial_write(a, text_a);
    partial_write(b, text_b);
    char *rest_a = text_a, *rest_b = text_b;
    for (int field = 0; rest_a && rest_b; field++) {
        const char *x = strsep(&rest_a, " "), *y = strsep(&rest_b, " ");
        if (field < SUMMED_FIELDS)
            text_append(text, sizeof text, "%.0f ", strtod(x, NULL) + strtod(y, NULL));
        else
            text_append(text, sizeof text, "%s%s", strcmp(x, y) > 0 ? x : y, rest_a ? " " : "");
    }
    struct partial result;
    assert_true(partial_read(text, &result));
    return result;
}

static struct partial with_label(uint64_t key, rank_id rank, const char *label)
{
    struct partial_value value = { .key = key, .rank = rank };
    snprintf(value.text, sizeof value.text, "%s", label);
    return (struct partial){ .labels = { value, value } };
}

TEST(any_label_survives_the_text)
{
    char longest[LIMIT_LABEL + 1] = "";
    memset(longest, '\xff', LIMIT_LABEL);
    const char *labels[] = { "", " a b ", "100%", "%41", "7\n", longest };
    for (size_t i = 0; i < sizeof labels / sizeof *labels; i++) {
        struct partial sent = with_label(5, LIMIT_RANKS - 1, labels[i]), received;
        char text[PARTIAL_TEXT_SIZE];
        partial_write(&sent, text);
        assert_true(partial_read(text, &received));
        assert_string_equal(received.labels.highest.text, labels[i]);
        assert_string_equal(received.labels.lowest.text, labels[i]);
        assert_int_equal(received.labels.lowest.key, 5);
        assert_int_equal(received.labels.lowest.rank, LIMIT_RANKS - 1);
    }
}

TEST(a_merge_keeps_all_64_bits)
{
    struct partial a = { .hosts_staying = 1,
                         .stamp = MUSTER_WIRE_STAMP_MASK - 1,
                         .reductions = { .sum = UINT64_MAX, .largest = { 9 } } };
    struct partial b = { .hosts_staying = 1,
                         .stamp = MUSTER_WIRE_STAMP_MASK,
                         .reductions = { .sum = (1ULL << 60) + 2, .largest = { 10 } } };
    struct partial result = merged(&a, &b);
    assert_int_equal(result.hosts_staying, 2);
    assert_int_equal(result.stamp, MUSTER_WIRE_STAMP_MASK);
    assert_int_equal(result.reductions.sum, (1ULL << 60) + 1);
    assert_int_equal(result.reductions.largest[0], 10);
}

TEST(a_merge_shows_two_labels_that_differ_and_ignores_a_missing_one)
{
    struct partial load = with_label(9, 4, "load"), save = with_label(10, 0, "save"), none = { 0 };
    struct partial result = merged(&load, &save);
    assert_false(partial_range_is_one(&result.labels));
    assert_string_equal(result.labels.lowest.text, "load");
    assert_string_equal(result.labels.highest.text, "save");
    result = merged(&none, &load);
    assert_true(partial_range_is_one(&result.labels));
}

TEST(text_that_is_cut_or_too_long_is_refused)
{
    struct partial partial = { .stamp = 1 };
    char text[PARTIAL_TEXT_SIZE];
    partial_write(&partial, text);
    text_append(text, sizeof text, " 1");
    assert_false(partial_read(text, &partial));
    text[strlen(text) / 2] = '\0';
    assert_false(partial_read(text, &partial));
    assert_false(partial_read("", &partial));
}

TEST(gathering_waits_for_every_seat_and_leaves_a_drop_out_of_the_sum)
{
    struct segment s;
    struct segment_shape shape = {
        .seats = 3, .channels = 1, .first_generation = 1, .job_ranks = 9
    };
    struct seat_set members = seat_set_full(2);
    struct partial partial;
    assert_int_equal(segment_create(&s, &shape, 1), 0);
    uint64_t sum = (uint64_t)MUSTER_WIRE_SUM << MUSTER_WIRE_CALL_SHIFT;
    slot_write(&segment_record(&s, 0, 0)->slot[1], 1,
               (struct arrival){ 64 | MUSTER_WIRE_HAS_PAYLOAD, sum, 5 }, 0);
    assert_false(partial_gather(&s, 1, &members, &partial));

    slot_write(&segment_record(&s, 0, 1)->slot[1], 1,
               (struct arrival){ 96 | MUSTER_WIRE_HAS_PAYLOAD | MUSTER_WIRE_DROPS, sum, 7 }, 0);
    assert_true(partial_gather(&s, 1, &members, &partial));
    assert_int_equal(partial.stamp, 96);
    assert_int_equal(partial.reductions.sum, 5);
    assert_int_equal(partial.hosts_staying, 1);
    assert_false(seat_set_has(&members, 1));
    segment_destroy(&s);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(any_label_survives_the_text),
        cmocka_unit_test(a_merge_keeps_all_64_bits),
        cmocka_unit_test(a_merge_shows_two_labels_that_differ_and_ignores_a_missing_one),
        cmocka_unit_test(text_that_is_cut_or_too_long_is_refused),
        cmocka_unit_test(gathering_waits_for_every_seat_and_leaves_a_drop_out_of_the_sum),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
