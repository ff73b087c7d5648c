/* The diagnosis of a watched job, where it depends on exact times. */
#include "cli/lib/diagnosis.h"

#include <string.h>

#include "tests/unit/unit.h"

#define RANKS 3
#define CALLS_MAX 16
#define START_NS (1000 * NS_PER_S)

/* Each rank is a host of its own, with one group of all ranks. */
static struct fake {
    Muster__WatchedJob part;
    Muster__WatchedRank rank, *ranks;
    Muster__Seat seat;
    Muster__WatchedGroup log, *logs;
    uint64_t times_ns[CALLS_MAX], counts[CALLS_MAX];
    uint32_t site_numbers[CALLS_MAX];
} fakes[RANKS];

static Muster__Site site = MUSTER__SITE__INIT, *sites = &site;
static struct watched_job job;
static struct diagnosis diagnosis;

static int forget(void **state __attribute__((unused)))
{
    diagnosis_free(&diagnosis);
    job_free(&job);
    diagnosis = (struct diagnosis){ 0 };
    job = (struct watched_job){ 0 };
    return 0;
}

static int start(void **state __attribute__((unused)))
{
    site.label = "all_reduce";
    for (rank_id rank = 0; rank < RANKS; rank++) {
        struct fake *fake = &fakes[rank];
        muster__watched_job__init(&fake->part);
        muster__watched_rank__init(fake->ranks = &fake->rank);
        muster__seat__init(fake->rank.seat = &fake->seat);
        muster__watched_group__init(fake->logs = &fake->log);
        fake->part.size = fake->log.size = RANKS;
        fake->part.warn_after_ms = 10000;
        fake->part.ranks = &fake->ranks;
        fake->rank.groups = &fake->logs;
        fake->rank.sites = &sites;
        fake->part.n_ranks = fake->rank.n_groups = fake->rank.n_sites = fake->log.id = 1;
        fake->rank.rank = rank;
        fake->seat.state = MUSTER__SEAT__STATE__RUNNING;
        fake->log.times_ns = fake->times_ns;
        fake->log.counts = fake->counts;
        fake->log.sites = fake->site_numbers;
    }
    return 0;
}

static uint64_t at_ms(uint64_t ms)
{
    return START_NS + ms * NS_PER_MS;
}

/* As under PyTorch, the end goes unseen, unless leave() follows. */
static void enter(rank_id rank, uint64_t ms, uint64_t count)
{
    Muster__WatchedGroup *log = &fakes[rank].log;
    log->times_ns[log->entered] = at_ms(ms);
    log->counts[log->entered] = count;
    log->sites[log->entered] = 1;
    log->n_times_ns = log->n_sites = log->n_counts = log->started = log->unseen_end =
        ++log->entered;
}

static void leave(rank_id rank)
{
    fakes[rank].log.finished = fakes[rank].log.entered;
    fakes[rank].log.unseen_end = 0;
}

/* raised_ms is 0 for a rank that reported nothing, and `how` is NULL for a good end. */
static void end(rank_id rank, uint64_t raised_ms, uint64_t gone_ms, char *how)
{
    struct fake *fake = &fakes[rank];
    fake->rank.failed_ns = raised_ms ? at_ms(raised_ms) : 0;
    fake->rank.gone_ns = fake->part.ended_ns = at_ms(gone_ms);
    fake->rank.ended_badly = how != NULL;
    fake->rank.how = how ? how : "";
    fake->seat.state = MUSTER__SEAT__STATE__DEAD;
}

/* Asserts the state at that time, and the culprits as in "0,2". */
static void expect(uint64_t ms, enum job_state state, const char *culprits)
{
    struct job_source sources[RANKS];
    char text[RANK_SET_TEXT_SIZE] = "";
    for (rank_id rank = 0; rank < RANKS; rank++) {
        struct fake *fake = &fakes[rank];
        uint64_t moved_ns = fake->log.entered ? fake->times_ns[fake->log.entered - 1] : START_NS;
        fake->part.described_ns = at_ms(ms);
        fake->rank.still_ms =
            ((fake->rank.gone_ns ? fake->rank.gone_ns : at_ms(ms)) - moved_ns) / NS_PER_MS;
        assert_true(job_part_is_valid(&fake->part));
        sources[rank] = (struct job_source){ &fake->part, NULL, true };
    }
    forget(NULL);
    job = job_merge(sources, RANKS);
    diagnosis = diagnosis_of(&job);
    assert_string_equal(job_state_name(diagnosis.state), job_state_name(state));
    if (!rank_set_is_empty(&diagnosis.culprits))
        rank_set_text(&diagnosis.culprits, text);
    assert_string_equal(text, culprits);
}

TEST(a_wait_is_named_once_it_is_longer_than_usual_at_its_call)
{
    for (uint64_t step = 0; step < 4; step++)
        for (rank_id rank = 0; rank < RANKS; rank++)
            enter(rank, 2000 * step + (rank == 1 ? 1000 : 0), 8);
    expect(7900, JOB_RUNNING, "");
    enter(0, 8000, 8);
    enter(2, 8000, 8);
    expect(9200, JOB_RUNNING, "");
    expect(9600, JOB_WAITING, "1");
    expect(18000, JOB_LATE, "1");
    fakes[0].counts[4] = fakes[2].counts[4] = 9; /* Another call, at which nobody has waited. */
    expect(8200, JOB_RUNNING, "");
    expect(8400, JOB_WAITING, "1");
}

TEST(a_root_that_has_left_does_not_wait)
{
    enter(0, 0, 8);
    leave(0);
    expect(20000, JOB_QUIET, "");
    enter(2, 100, 8);
    expect(20000, JOB_LATE, "1");
    assert_false(rank_set_has(&diagnosis.waiting, 0));
}

TEST(a_mismatch_that_all_got_past_is_no_cause)
{
    for (rank_id rank = 0; rank < RANKS; rank++) {
        enter(rank, 0, rank == 2 ? 4 : 8);
        leave(rank);
    }
    expect(10, JOB_MISMATCH, "2");
    for (rank_id rank = 0; rank < RANKS; rank++) {
        enter(rank, 20, 8);
        leave(rank);
    }
    enter(0, 30, 8);
    enter(2, 30, 8);
    expect(20000, JOB_LATE, "1");
    assert_int_equal(diagnosis.mismatch.number, 1);
}

TEST(a_mismatch_is_reported_when_the_job_has_ended)
{
    for (rank_id rank = 0; rank < RANKS; rank++) {
        enter(rank, 0, rank == 2 ? 4 : 8);
        enter(rank, 20, 8);
        leave(rank);
        end(rank, 0, 30, NULL);
    }
    expect(40, JOB_MISMATCH, "2");
}

TEST(a_tie_is_settled_by_who_left_its_usual_order)
{
    fakes[2].rank.n_groups = 0;
    fakes[0].log.size = fakes[1].log.size = 2;
    for (uint64_t call = 0; call < 9; call++)
        for (rank_id rank = 0; rank < 2; rank++)
            enter(rank, call, 1 + call % 3);
    enter(0, 9, 2); /* It skips the step's first call. */
    enter(1, 9, 1);
    expect(20000, JOB_MISMATCH, "0");
    fakes[1].counts[9] = 3; /* Now both have left it, each in its own way. */
    fakes[1].times_ns[9]--;
    expect(20000, JOB_MISMATCH, "1");
    for (size_t call = 0; call < 9; call++) /* With no order to go by, the tie stands. */
        fakes[0].counts[call] = fakes[1].counts[call] = 10 + call;
    expect(20000, JOB_MISMATCH, "0,1");
}

TEST(a_count_of_zero_fits_any_and_hides_nothing)
{
    enter(0, 0, 0);
    enter(1, 0, 8);
    expect(10, JOB_RUNNING, "");
    enter(2, 0, 4);
    expect(10, JOB_MISMATCH, "2");
}

TEST(a_kill_counts_before_the_exceptions_that_it_caused)
{
    enter(0, 0, 8);
    end(0, 50, 400, "\"Connection reset\"");
    end(1, 0, 80, "signal 9 (Killed)");
    end(2, 0, 450, "signal 15 (Terminated)");
    expect(500, JOB_FAILED, "1");
    end(1, 0, 80, ""); /* Older kernels do not tell the signal. */
    expect(500, JOB_FAILED, "1");
    end(1, 0, 80, NULL); /* It left the job early. */
    expect(500, JOB_FAILED, "1");
}

TEST(an_exception_counts_before_the_kills_that_follow_it)
{
    for (rank_id rank = 0; rank < RANKS; rank++)
        enter(rank, 0, 8);
    end(1, 50, 200, "\"ValueError\"");
    end(0, 0, 210, "signal 9 (Killed)");
    end(2, 0, 150, "signal 15 (Terminated)");
    expect(500, JOB_FAILED, "1");
    enter(0, 10, 8); /* It crashes as the raiser's sockets close. */
    end(0, 0, 120, "signal 6 (Aborted)");
    expect(500, JOB_FAILED, "1");
}

TEST(an_abort_counts_before_a_launcher_that_kills_all)
{
    for (rank_id rank = 0; rank < RANKS; rank++) {
        enter(rank, 0, 8);
        leave(rank);
        end(rank, 0, 60 + rank, "signal 9 (Killed)");
    }
    expect(500, JOB_FAILED, "");
    assert_false(diagnosis.first.stands_out);
    end(2, 50, 62, "\"MPI_Abort\"");
    expect(500, JOB_FAILED, "2");
}

TEST(a_timeout_points_at_whoever_was_awaited)
{
    enter(0, 0, 8);
    enter(2, 0, 8);
    end(0, 2000, 2100, "\"Timed out\"");
    end(1, 0, 2200, "signal 15 (Terminated)");
    end(2, 0, 2200, "signal 15 (Terminated)");
    expect(3000, JOB_FAILED, "1");
    assert_int_equal(diagnosis.first.rank, 0);
    end(0, 0, 2000, "signal 9 (Killed)"); /* No timeout does that. */
    expect(3000, JOB_FAILED, "0");
}

TEST(hosts_are_compared_on_the_stores_clock)
{
    end(0, 100, 900, "\"KeyError\"");
    end(1, 5050, 5900, "\"ValueError\"");
    end(2, 0, 1000, "signal 15 (Terminated)");
    expect(9000, JOB_FAILED, "0");
    fakes[1].part.clock_offset_ns = 5 * (int64_t)NS_PER_S;
    expect(9000, JOB_FAILED, "1");
}

int main(void)
{
#define FRESH(test) cmocka_unit_test_setup_teardown(test, start, forget)
    const struct CMUnitTest tests[] = {
        FRESH(a_wait_is_named_once_it_is_longer_than_usual_at_its_call),
        FRESH(a_root_that_has_left_does_not_wait),
        FRESH(a_mismatch_that_all_got_past_is_no_cause),
        FRESH(a_mismatch_is_reported_when_the_job_has_ended),
        FRESH(a_tie_is_settled_by_who_left_its_usual_order),
        FRESH(a_count_of_zero_fits_any_and_hides_nothing),
        FRESH(a_kill_counts_before_the_exceptions_that_it_caused),
        FRESH(an_exception_counts_before_the_kills_that_follow_it),
        FRESH(an_abort_counts_before_a_launcher_that_kills_all),
        FRESH(a_timeout_points_at_whoever_was_awaited),
        FRESH(hosts_are_compared_on_the_stores_clock),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
