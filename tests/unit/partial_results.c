/* A host's partial result: gathering it, packing it, and how packed ones merge. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "daemon/cluster/partial.h"
#include "tests/unit/unit.h"

/* Merges by the rule of step.lua, which the tests in tests/cluster/ run for real. */
static struct partial merged(const struct partial *a, const struct partial *b)
{
    struct packed_partial x, y, both;
    partial_pack(a, &x);
    partial_pack(b, &y);
    uint64_t sums[3], other[3]; /* The two counts are added as one number. */
    memcpy(sums, x.bytes, sizeof sums);
    memcpy(other, y.bytes, sizeof other);
    for (size_t i = 0; i < 3; i++)
        sums[i] += other[i];
    char *at = mempcpy(both.bytes, sums, sizeof sums);
    for (const char *p = x.bytes + sizeof sums, *q = y.bytes + sizeof sums; p < x.bytes + x.size;
         p += strlen(p) + 1, q += strlen(q) + 1)
        at = stpcpy(at, strcmp(p, q) > 0 ? p : q) + 1;
    struct partial result;
    assert_true(partial_unpack(both.bytes, (size_t)(at - both.bytes), &result));
    return result;
}

static struct partial with_label(uint64_t key, rank_id rank, const char *label)
{
    struct partial_value value = { .key = key, .rank = rank };
    snprintf(value.text, sizeof value.text, "%s", label);
    return (struct partial){ .labels = { value, value } };
}

TEST(any_label_survives_packing)
{
    char longest[LIMIT_LABEL + 1] = "";
    memset(longest, '\xff', LIMIT_LABEL);
    const char *labels[] = { "", " a b ", "100%", "%41", "7\n", longest };
    for (size_t i = 0; i < sizeof labels / sizeof *labels; i++) {
        struct partial sent = with_label(5, LIMIT_RANKS - 1, labels[i]), received;
        struct packed_partial packed;
        partial_pack(&sent, &packed);
        assert_true(partial_unpack(packed.bytes, packed.size, &received));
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

TEST(a_result_that_is_cut_or_too_long_is_refused)
{
    struct partial partial = { .stamp = 1 };
    struct packed_partial packed = { 0 };
    partial_pack(&partial, &packed);
    for (size_t size = 0; size < packed.size + 3; size++)
        assert_int_equal(partial_unpack(packed.bytes, size, &partial), size == packed.size);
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
        cmocka_unit_test(any_label_survives_packing),
        cmocka_unit_test(a_merge_keeps_all_64_bits),
        cmocka_unit_test(a_merge_shows_two_labels_that_differ_and_ignores_a_missing_one),
        cmocka_unit_test(a_result_that_is_cut_or_too_long_is_refused),
        cmocka_unit_test(gathering_waits_for_every_seat_and_leaves_a_drop_out_of_the_sum),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
