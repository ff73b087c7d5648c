/* Readers of a slot, when a GPU's stores have landed only in part. */
#include "common/shm/slot.h"
#include "tests/unit/unit.h"

static struct muster_wire_slot slot_at(uint64_t generation, uint64_t word)
{
    struct muster_wire_slot slot = { 0 };
    slot_write(&slot, generation,
               (struct arrival){ 32 * generation | MUSTER_WIRE_HAS_PAYLOAD, 9, word }, 5);
    return slot;
}

TEST(only_a_stamp_above_the_threshold_is_an_arrival)
{
    struct muster_wire_slot slot = slot_at(3, 77);
    struct arrival arrival;
    assert_false(slot_read(&slot, 96, &arrival)); /* Though its flag makes the word larger. */
    assert_true(slot_read(&slot, 95, &arrival));
    assert_int_equal(arrival.label, 9);
    assert_int_equal(arrival.word, 77);
}

TEST(an_earlier_payload_is_not_taken_for_a_plain_wait)
{
    struct muster_wire_slot slot = slot_at(1, 77);
    struct arrival arrival;
    slot_write(&slot, 3, (struct arrival){ .stamp = 96 }, 0);
    assert_true(slot_read(&slot, 64, &arrival));
    assert_int_equal(arrival.label | arrival.word, 0);
}

TEST(no_mix_of_two_arrivals_is_taken_for_the_later)
{
    const struct muster_wire_slot old = slot_at(1, 11), new = slot_at(3, 33);
    for (unsigned landed = 0; landed < 32; landed++) {
        struct muster_wire_slot slot = old;
        slot.stamp = (landed & 1 ? new : old).stamp;
        slot.payload.word = (landed & 2 ? new : old).payload.word;
        slot.payload.checksum = (landed & 4 ? new : old).payload.checksum;
        slot.generation = (landed & 8 ? new : old).generation;
        slot.check = (landed & 16 ? new : old).check;
        struct arrival arrival;
        struct event event;
        uint32_t site;
        assert_int_equal(slot_read(&slot, 64, &arrival), (landed & 7) == 7);
        assert_int_equal(slot_observe(&slot, &event) && event.number == 3, (landed & 25) == 25);
        assert_int_equal(slot_read_generation(&slot, 3, &arrival, &site), landed == 31);
    }
}

TEST(an_entry_is_read_only_under_its_own_number)
{
    struct muster_wire_entry entry;
    struct event event = { 0 };
    entry_write(&entry, 7, 224 | MUSTER_WIRE_DROPS, 230, 5);
    assert_false(entry_observe(&entry, 7 + 1024, &event));
    assert_true(entry_observe(&entry, 7, &event));
    assert_true(event.stamp == 224 && event.time_ns == 230 && event.site == 5 && event.drops);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(only_a_stamp_above_the_threshold_is_an_arrival),
        cmocka_unit_test(an_earlier_payload_is_not_taken_for_a_plain_wait),
        cmocka_unit_test(no_mix_of_two_arrivals_is_taken_for_the_later),
        cmocka_unit_test(an_entry_is_read_only_under_its_own_number),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
