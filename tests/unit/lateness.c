/* Who is blamed as a straggler, and who is not. The jobs are simulated, with seeded jitter. */
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#include "cli/lib/analysis.h"
#include "tests/unit/unit.h"

#define RANKS 8
#define GROUPS 5
#define ROWS 4096
#define SEEDS 40
#define MS NS_PER_MS

struct group {
    Muster__Barrier barrier;
    Muster__History history;
    Muster__Seat seat[RANKS], *seats[RANKS];
    Muster__Track track[RANKS], *tracks[RANKS];
    uint32_t members[RANKS];
    uint64_t times_ns[RANKS][ROWS];
    uint32_t sites[ROWS], channels[ROWS];
};

static struct {
    struct group group[GROUPS];
    size_t groups;
    rank_id ranks;
    uint64_t now_ns[RANKS];
    unsigned short random[3];
    double jitter; /* The standard deviation of work, as a share of it. */
} job;

static struct group *group_add(unsigned mask, const char *name)
{
    struct group *group = &job.group[job.groups++];
    size_t size = 0;
    for (rank_id rank = 0; rank < job.ranks; rank++) {
        if (!(mask >> rank & 1))
            continue;
        muster__seat__init(group->seats[size] = &group->seat[size]);
        muster__track__init(group->tracks[size] = &group->track[size]);
        group->track[size].times_ns = group->times_ns[size];
        group->track[size].sites = group->sites;
        group->members[size++] = rank;
    }
    group->history =
        (Muster__History){ .channels = group->channels, .n_tracks = size, .tracks = group->tracks };
    group->barrier = (Muster__Barrier){ .job = "job",
                                        .name = (char *)name,
                                        .is_watched = true,
                                        .n_members = size,
                                        .members = group->members,
                                        .n_seats = size,
                                        .seats = group->seats,
                                        .history = &group->history };
    return group;
}

/* Returns the group of all ranks. */
static struct group *job_start(rank_id ranks, double jitter, unsigned seed)
{
    job.groups = 0;
    job.ranks = ranks;
    job.jitter = jitter;
    memcpy(job.random, (unsigned short[]){ 7, (unsigned short)seed, 99 }, sizeof job.random);
    for (rank_id rank = 0; rank < ranks; rank++)
        job.now_ns[rank] = 1000 * NS_PER_S;
    return group_add(~0U, "world");
}

static void work(uint64_t ns)
{
    for (rank_id rank = 0; rank < job.ranks; rank++) {
        double normal = -6;
        for (int i = 0; i < 12; i++)
            normal += erand48(job.random);
        job.now_ns[rank] += (uint64_t)((double)ns * MAX(1 + job.jitter * normal, 0));
    }
}

/* The members enter a collective, and go on without waiting. */
static void enter(struct group *group, uint32_t site)
{
    size_t row = group->history.n_generations++;
    assert_true(row < ROWS);
    group->sites[row] = site;
    group->channels[row] = 0;
    for (size_t i = 0; i < group->barrier.n_seats; i++)
        group->times_ns[i][row] = job.now_ns[group->members[i]];
}

static void await(struct group *group)
{
    uint64_t last_ns = 0;
    for (size_t i = 0; i < group->barrier.n_seats; i++)
        last_ns = MAX(last_ns, job.now_ns[group->members[i]]);
    for (size_t i = 0; i < group->barrier.n_seats; i++)
        job.now_ns[group->members[i]] = last_ns + 10 * NS_PER_US;
}

static void meet(struct group *group, uint32_t site)
{
    enter(group, site);
    await(group);
}

/* Steps with one collective each, before which one rank loses late_ns. */
static void steps(size_t count, uint64_t step_ns, rank_id slow, uint64_t late_ns)
{
    for (size_t step = 0; step < count; step++) {
        work(step_ns);
        job.now_ns[slow] += late_ns;
        meet(job.group, 1);
    }
}

struct outcome {
    unsigned named;   /* A bit for each rank. */
    uint64_t late_ns; /* Of the costliest. */
    struct string text;
};

static struct outcome judge(void)
{
    struct barrier_info infos[GROUPS];
    for (size_t i = 0; i < job.groups; i++)
        infos[i] = (struct barrier_info){ .barrier = &job.group[i].barrier };
    struct figures figures = figures_of(infos, job.groups);
    assert_int_equal(figures.job_count, 1);
    const struct stragglers *verdict = figures.jobs->verdict;
    struct outcome outcome = { 0, verdict->count ? verdict->all->late_ns : 0,
                               job_figures_summary(figures.jobs) };
    for (size_t i = 0; i < verdict->count; i++)
        outcome.named |= (unsigned)verdict->all[i].ranks.word[0];
    figures_free(&figures);
    return outcome;
}

static void expect_text(const char *expected)
{
    struct outcome outcome = judge();
    assert_string_equal(outcome.text.text, expected);
}

TEST(a_straggler_is_named_with_the_step_and_its_cost)
{
    job_start(3, 0, 0);
    steps(101, 20 * MS - 10 * NS_PER_US, 2, 50 * MS);
    expect_text("Straggler: rank 2 is about 50 ms late in each step of 70 ms, and cost the others "
                "5 s (71% of the time).");
}

TEST(five_percent_of_a_step_is_named_and_one_percent_is_not)
{
    for (unsigned seed = 0; seed < 5 * SEEDS; seed++) {
        rank_id ranks = 2 + seed % 7, slow = seed / 7 % ranks;
        job_start(ranks, 0.01 * (seed % 4), seed);
        steps(100, 20 * MS, slow, MS);
        assert_int_equal(judge().named, 1U << slow);
        job_start(ranks, 0.01 * (seed % 4), seed);
        steps(100, 20 * MS, slow, 200 * NS_PER_US);
        assert_int_equal(judge().named, 0);
    }
}

TEST(a_busy_machine_makes_no_straggler)
{
    unsigned wrong = 0;
    for (unsigned seed = 0; seed < 10 * SEEDS; seed++) {
        job_start(2 + seed % 7, 0.05 * (seed % 5), seed);
        for (size_t step = 0; step < 50 + seed; step++)
            steps(1, 10 * MS, (rank_id)nrand48(job.random) % job.ranks,
                  erand48(job.random) < 0.2 ? (uint64_t)nrand48(job.random) % (20 * MS) : 0);
        wrong += judge().named != 0;
    }
    assert_int_equal(wrong, 0);
}

TEST(the_order_in_which_ranks_wake_makes_no_straggler)
{
    job_start(4, 0, 0);
    steps(200, 10 * NS_PER_US, 3, 80 * NS_PER_US);
    assert_int_equal(judge().named, 0);
}

TEST(a_slow_start_and_checkpoints_neither_make_nor_hide_a_straggler)
{
    for (uint64_t late_ns = 0; late_ns <= MS; late_ns += MS) {
        job_start(4, 0.01, 1);
        steps(5, 20 * MS, 0, 30 * NS_PER_S);
        for (int epoch = 0; epoch < 3; epoch++) {
            steps(100, 20 * MS, 2, late_ns);
            steps(1, 20 * MS, 0, 60 * NS_PER_S);
        }
        assert_int_equal(judge().named, late_ns ? 1U << 2 : 0);
    }
}

TEST(a_rank_that_has_turned_slow_is_named)
{
    job_start(4, 0.01, 1);
    steps(1800, 50 * MS, 0, 0);
    steps(200, 50 * MS, 1, 10 * MS);
    struct outcome outcome = judge();
    assert_int_equal(outcome.named, 1U << 1);
    assert_in_range(outcome.late_ns, 9 * MS, 11 * MS);
}

TEST(a_rank_that_is_late_at_one_of_many_collectives_is_named)
{
    for (uint32_t has_sites = 0; has_sites < 2; has_sites++) {
        struct group *world = job_start(4, 0, 0);
        for (uint32_t i = 0; i < 100 * 21; i++) {
            work(940 * NS_PER_US);
            job.now_ns[1] += i % 100 == 37 ? 5 * MS : 0;
            meet(world, has_sites * (i % 100));
        }
        expect_text(has_sites ? "Straggler: rank 1 is about 5 ms late in each step of 100 ms, and "
                                "cost the others 100 ms (5% of the time)."
                              : "Straggler: rank 1 is about 5 ms late once in 100 ms, and cost the "
                                "others 105 ms (5% of the time).");
    }
}

/* As DDP does: each bucket is entered during the backward pass, and all are awaited at its end. */
static struct outcome judge_buckets(uint64_t late_ns, unsigned seed)
{
    struct group *world = job_start(3, 0.01, seed);
    world->barrier.has_unseen_ends = true;
    for (int step = 0; step < 100; step++) {
        work(10 * MS);
        job.now_ns[2] += late_ns;
        for (uint32_t bucket = 0; bucket < 5; bucket++) {
            work(2 * MS);
            enter(world, bucket);
        }
        await(world);
    }
    return judge();
}

TEST(a_delay_that_shows_at_several_collectives_counts_once)
{
    for (unsigned seed = 0; seed < SEEDS; seed++) {
        assert_in_range(judge_buckets(50 * MS, seed).late_ns, 49 * MS, 51 * MS);
        assert_in_range(judge_buckets(MS, seed).late_ns, 800 * NS_PER_US, 1200 * NS_PER_US);
        assert_int_equal(judge_buckets(200 * NS_PER_US, seed).named, 0);
    }
}

TEST(a_rank_that_is_a_little_late_at_every_collective_is_named)
{
    struct group *world = job_start(4, 0.01, 1);
    world->barrier.has_unseen_ends = true;
    for (uint32_t i = 0; i < 2000; i++) {
        work(5 * MS);
        job.now_ns[3] += 500 * NS_PER_US;
        meet(world, i % 20);
    }
    struct outcome outcome = judge();
    assert_int_equal(outcome.named, 1U << 3);
    assert_in_range(outcome.late_ns, 9 * MS, 11 * MS);
}

TEST(the_costliest_comes_first_and_a_slow_host_is_named_as_one)
{
    struct group *world = job_start(8, 0, 0);
    static char *const hosts[] = { "a", "b", "c", "b", "a", "b", "c", "a" };
    for (rank_id rank = 0; rank < 8; rank++)
        world->seat[rank].host = hosts[rank];
    for (int step = 0; step < 11; step++) {
        job.now_ns[0] += 20 * MS;
        job.now_ns[1] += 100 * MS;
        job.now_ns[3] += 100 * MS;
        steps(1, 100 * MS, 5, 100 * MS);
    }
    expect_text("Stragglers: host b (ranks 1,3,5) is about 100 ms late in each step of 200 ms, and "
                "cost the others 1 s (50% of the time); rank 0 on a is about 20 ms late in each "
                "step of 200 ms, and cost the others 200 ms (10% of the time).");
}

TEST(a_rank_that_waited_in_another_group_is_not_blamed)
{
    for (unsigned seed = 0; seed < 3 * SEEDS; seed++) {
        struct group *world = job_start(4 + seed % 5, 0.02, seed);
        unsigned low = (1U << job.ranks / 2) - 1;
        struct group *groups[] = { group_add(low, "row"), group_add(~low, "row"),
                                   group_add(0x55, "column"), group_add(0xaa, "column") };
        rank_id slow = (rank_id)nrand48(job.random) % job.ranks;
        unsigned phases = 2 + seed % 2, slow_phase = (unsigned)nrand48(job.random) % phases;
        uint64_t late_ns = seed % 3 ? 30 * MS : 3 * MS / 2;
        for (unsigned i = 0; i < 100 * phases; i++) {
            work(30 * MS / phases);
            job.now_ns[slow] += i % phases == slow_phase ? late_ns : 0;
            for (unsigned half = 0; half < 2 && i % phases < 2; half++)
                meet(groups[2 * (i % phases) + half], 1);
            if (i % phases == 2)
                meet(world, 1);
        }
        struct outcome outcome = judge();
        assert_int_equal(outcome.named, 1U << slow);
        assert_in_range(outcome.late_ns, late_ns * 3 / 4, late_ns * 5 / 4);
    }
}

TEST(two_of_three_ranks_that_are_late_in_turn_are_no_stragglers)
{
    struct group *world = job_start(3, 0, 0), *pair = group_add(0x3, "pair");
    for (rank_id step = 0; step < 128; step++) {
        work(10 * MS);
        job.now_ns[step % 2] += 4 * MS;
        meet(pair, 1);
        meet(world, 1);
    }
    assert_int_equal(judge().named, 0);
}

TEST(lateness_within_the_error_of_the_clock_blames_nobody)
{
    job_start(4, 0, 0)->seat[2].clock_error_ns = 5 * MS;
    steps(100, 10 * MS, 2, 5 * MS);
    assert_int_equal(judge().named, 0);
}

TEST(a_clock_that_contradicts_the_order_of_generations_is_left_out)
{
    struct group *world = job_start(4, 0, 0);
    world->barrier.is_watched = false;
    steps(100, 10 * MS, 0, 0);
    for (size_t row = 0; row < 100; row++)
        world->times_ns[2][row] += 30 * MS;
    struct timings timings = timings_of_generations(&world->barrier);
    for (rank_id rank = 0; rank < 4; rank++)
        assert_int_equal(timings.is_skewed[rank], rank == 2);
    timings_free(&timings);
    assert_int_equal(judge().named, 0);
}

TEST(only_the_last_rank_is_charged_and_only_for_its_lead_over_the_next)
{
    struct group *world = job_start(4, 0, 0);
    for (int step = 0; step < 2; step++) {
        job.now_ns[0] += 2 * MS;
        steps(1, 10 * MS, 3, step ? 2 * MS : 5 * MS);
    }
    struct lateness lateness = lateness_of(timings_of_generations(&world->barrier));
    assert_int_equal(lateness.row[0].wait_ns, 5 * MS);
    assert_int_equal(lateness.row[0].last_rank, 3);
    assert_int_equal(lateness.row[1].last_rank, NO_RANK);
    assert_int_equal(lateness.rank[3].cost_ns, 3 * MS);
    assert_int_equal(lateness.rank[0].cost_ns, 0);
    lateness_free(&lateness);
    expect_text("There are too few collectives to tell whether a rank is slow.");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_straggler_is_named_with_the_step_and_its_cost),
        cmocka_unit_test(five_percent_of_a_step_is_named_and_one_percent_is_not),
        cmocka_unit_test(a_busy_machine_makes_no_straggler),
        cmocka_unit_test(the_order_in_which_ranks_wake_makes_no_straggler),
        cmocka_unit_test(a_slow_start_and_checkpoints_neither_make_nor_hide_a_straggler),
        cmocka_unit_test(a_rank_that_has_turned_slow_is_named),
        cmocka_unit_test(a_rank_that_is_late_at_one_of_many_collectives_is_named),
        cmocka_unit_test(a_delay_that_shows_at_several_collectives_counts_once),
        cmocka_unit_test(a_rank_that_is_a_little_late_at_every_collective_is_named),
        cmocka_unit_test(the_costliest_comes_first_and_a_slow_host_is_named_as_one),
        cmocka_unit_test(a_rank_that_waited_in_another_group_is_not_blamed),
        cmocka_unit_test(two_of_three_ranks_that_are_late_in_turn_are_no_stragglers),
        cmocka_unit_test(lateness_within_the_error_of_the_clock_blames_nobody),
        cmocka_unit_test(a_clock_that_contradicts_the_order_of_generations_is_left_out),
        cmocka_unit_test(only_the_last_rank_is_charged_and_only_for_its_lead_over_the_next),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
