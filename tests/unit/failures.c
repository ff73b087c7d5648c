/* Which failure is reported when there are several. */
#include "common/shm/shm.h"
#include "tests/unit/unit.h"

TEST(the_order_of_precedence_does_not_depend_on_who_is_read_first)
{
    const muster_code order[] = { MUSTER_E_BROKEN, MUSTER_E_DIED, MUSTER_E_LEFT, MUSTER_E_TIMEOUT,
                                  MUSTER_OK };
    for (size_t i = 0; i < 5; i++) {
        for (size_t later = i; later < 5; later++) {
            assert_int_equal(verdict_first_cause(order[i], order[later]), order[i]);
            assert_int_equal(verdict_first_cause(order[later], order[i]), order[i]);
        }
    }
}

TEST(a_mark_is_waited_for_while_any_rank_may_make_it)
{
    assert_int_equal(mark_status_merge(MUSTER_E_BROKEN, MUSTER_PENDING), MUSTER_PENDING);
    assert_int_equal(mark_status_merge(MUSTER_PENDING, MUSTER_E_DIED), MUSTER_PENDING);
    assert_int_equal(mark_status_merge(MUSTER_E_LEFT, MUSTER_E_DIED), MUSTER_E_DIED);
}

TEST(an_abort_keeps_its_cause_and_takes_the_first_failed_wait)
{
    struct segment s;
    struct verdict verdict;
    assert_int_equal(segment_create(&s, &(struct segment_shape){ 3, 1, 1, 0, 0 }, 1), 0);
    verdict_abort(&s, 2, "out of memory");
    assert_true(verdict_read(&s, &verdict) && !verdict.is_settled);

    struct failure_info failure = { .generation = 8, .reporter = 0, .missing = { { 1 << 2 } } };
    verdict_propose(&s, 0, MUSTER_E_TIMEOUT, &failure);
    verdict_propose(&s, 1, MUSTER_E_DIED, &(struct failure_info){ .generation = 9, .reporter = 1 });
    char text[VERDICT_TEXT_SIZE];
    assert_true(verdict_read(&s, &verdict) && verdict.is_settled);
    assert_string_equal(verdict_text(&s, &verdict, "job", "step", text),
                        "job/step was aborted at generation 8 by rank 2: \"out of memory\"; "
                        "rank 2 missing");
    segment_destroy(&s);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_order_of_precedence_does_not_depend_on_who_is_read_first),
        cmocka_unit_test(a_mark_is_waited_for_while_any_rank_may_make_it),
        cmocka_unit_test(an_abort_keeps_its_cause_and_takes_the_first_failed_wait),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
