/* Who is blamed as a straggler, and who is not. */
#include "cli/lib/analysis.h"
#include "tests/unit/unit.h"

#define RANKS 4
#define ROWS 200
#define STEP_NS (100 * NS_PER_MS)

/* A barrier whose ranks all arrive at the same moment in each row, until a test changes that. */
static struct {
    Muster__Barrier barrier;
    Muster__History history;
    Muster__Seat seat[RANKS], *seats[RANKS];
    Muster__Track track[RANKS], *tracks[RANKS];
    uint64_t times_ns[RANKS][ROWS];
    uint32_t channels[ROWS];
} job;

static int job_reset(void **state __attribute__((unused)))
{
    for (rank_id rank = 0; rank < RANKS; rank++) {
        muster__seat__init(job.seats[rank] = &job.seat[rank]);
        muster__track__init(job.tracks[rank] = &job.track[rank]);
        job.track[rank].times_ns = job.times_ns[rank];
        for (size_t row = 0; row < ROWS; row++)
            job.times_ns[rank][row] = (row + 100) * STEP_NS;
    }
    job.history = (Muster__History){
        .n_generations = ROWS, .channels = job.channels, .n_tracks = RANKS, .tracks = job.tracks
    };
    job.barrier =
        (Muster__Barrier){ .n_seats = RANKS, .seats = job.seats, .history = &job.history };
    return 0;
}

/* Delays the rank in `count` rows, from `first` on, with `every` rows from one to the next. */
static void delay(rank_id rank, uint64_t ns, size_t first, size_t every, size_t count)
{
    for (size_t i = 0; i < count; i++)
        job.times_ns[rank][first + i * every] += ns;
}

static void expect_summary(const char *expected)
{
    struct lateness lateness = lateness_of(timings_of_generations(&job.barrier));
    struct string summary;
    bool has_straggler = lateness_summary(&lateness, "generations", &summary);
    lateness_free(&lateness);
    assert_string_equal(summary.text,
                        expected ? expected : "No rank stands out in these generations.");
    assert_int_equal(has_straggler, expected != NULL);
}

TEST(a_rank_that_is_often_late_is_named_with_its_cost)
{
    delay(2, 5 * NS_PER_MS, 0, 4, 50);
    expect_summary("Straggler: rank 2 is about 5 ms late in 25% of the generations, and cost the "
                   "others 250 ms.");
}

TEST(one_long_pause_makes_no_straggler)
{
    delay(2, 90 * NS_PER_MS, 7, 1, 1);
    expect_summary(NULL);
}

TEST(ranks_that_are_late_in_turn_are_no_stragglers)
{
    for (rank_id rank = 0; rank < RANKS; rank++)
        delay(rank, 5 * NS_PER_MS, rank, RANKS, ROWS / RANKS);
    expect_summary(NULL);
}

TEST(the_order_in_which_ranks_wake_makes_no_straggler)
{
    delay(3, 80 * NS_PER_US, 0, 1, ROWS);
    expect_summary(NULL);
}

TEST(a_straggler_is_found_above_noise_that_all_ranks_share)
{
    for (rank_id rank = 0; rank < RANKS; rank++)
        delay(rank, NS_PER_MS, rank, RANKS, ROWS / RANKS);
    delay(1, 19 * NS_PER_MS, 1, RANKS, 20);
    expect_summary("Straggler: rank 1 is about 20 ms late in 10% of the generations, and cost the "
                   "others 430 ms.");
}

TEST(lateness_within_the_error_of_the_clock_blames_nobody)
{
    delay(2, 5 * NS_PER_MS, 0, 1, ROWS);
    job.seat[2].clock_error_ns = 5 * NS_PER_MS;
    expect_summary(NULL);
}

TEST(a_clock_that_contradicts_the_order_of_generations_is_left_out)
{
    delay(2, 3 * STEP_NS, 0, 1, ROWS);
    struct timings timings = timings_of_generations(&job.barrier);
    for (rank_id rank = 0; rank < RANKS; rank++)
        assert_int_equal(timings.is_skewed[rank], rank == 2);
    timings_free(&timings);
    expect_summary(NULL);
}

TEST(only_the_last_rank_is_charged_and_only_for_its_lead_over_the_next)
{
    delay(0, 2 * NS_PER_MS, 0, 1, 2);
    delay(3, 5 * NS_PER_MS, 0, 1, 1);
    delay(3, 2 * NS_PER_MS, 1, 1, 1);
    struct lateness lateness = lateness_of(timings_of_generations(&job.barrier));
    assert_int_equal(lateness.row[0].wait_ns, 5 * NS_PER_MS);
    assert_int_equal(lateness.row[0].last_rank, 3);
    assert_int_equal(lateness.row[1].last_rank, NO_RANK);
    assert_int_equal(lateness.rank[3].cost_ns, 3 * NS_PER_MS);
    assert_int_equal(lateness.rank[0].cost_ns, 0);
    lateness_free(&lateness);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup(a_rank_that_is_often_late_is_named_with_its_cost, job_reset),
        cmocka_unit_test_setup(one_long_pause_makes_no_straggler, job_reset),
        cmocka_unit_test_setup(ranks_that_are_late_in_turn_are_no_stragglers, job_reset),
        cmocka_unit_test_setup(the_order_in_which_ranks_wake_makes_no_straggler, job_reset),
        cmocka_unit_test_setup(a_straggler_is_found_above_noise_that_all_ranks_share, job_reset),
        cmocka_unit_test_setup(lateness_within_the_error_of_the_clock_blames_nobody, job_reset),
        cmocka_unit_test_setup(a_clock_that_contradicts_the_order_of_generations_is_left_out,
                               job_reset),
        cmocka_unit_test_setup(only_the_last_rank_is_charged_and_only_for_its_lead_over_the_next,
                               job_reset),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
