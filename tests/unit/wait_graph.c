/* The wait graph of `muster why`: chains and cycles of waits. */
#include <string.h>

#include "cli/lib/analysis.h"
#include "tests/unit/unit.h"

#define RANKS_MAX 4
#define BARRIERS_MAX (WAIT_GRAPH_NODES_MAX + 4)

static struct fake {
    Muster__Barrier barrier;
    Muster__Generation current;
    Muster__Seat seat[RANKS_MAX], *seats[RANKS_MAX];
    Muster__Arrival arrival[RANKS_MAX], *arrivals[RANKS_MAX];
    uint32_t missing[RANKS_MAX];
} fakes[BARRIERS_MAX];

static Muster__Barrier *barriers[BARRIERS_MAX];
static size_t barrier_count;
static struct wait_graph graph;

static int barriers_reset(void **state __attribute__((unused)))
{
    wait_graph_free(&graph);
    graph.count = barrier_count = 0;
    return 0;
}

/* Adds a barrier at which ranks wait. Each letter of `processes` is one rank's process: in upper
 * case if the rank has arrived, and in lower case if it is missing. */
static Muster__Barrier *barrier_add(char *name, const char *processes)
{
    struct fake *fake = &fakes[barrier_count];
    size_t ranks = strlen(processes);
    fake->current = (Muster__Generation){ .generation = 1,
                                          .total_count = (uint32_t)ranks,
                                          .missing = fake->missing,
                                          .n_arrivals = ranks,
                                          .arrivals = fake->arrivals };
    for (rank_id rank = 0; processes[rank]; rank++) {
        muster__seat__init(fake->seats[rank] = &fake->seat[rank]);
        muster__arrival__init(fake->arrivals[rank] = &fake->arrival[rank]);
        fake->seat[rank].state = MUSTER__SEAT__STATE__RUNNING;
        fake->seat[rank].process = (uint64_t)processes[rank] % 32;
        fake->arrival[rank].stamp = processes[rank] < 'a';
        if (!fake->arrival[rank].stamp)
            fake->missing[fake->current.n_missing++] = rank;
    }
    fake->barrier = (Muster__Barrier){ .job = "job",
                                       .name = name,
                                       .incarnation = barrier_count + 1,
                                       .state = MUSTER__BARRIER__STATE__WAITING,
                                       .n_seats = ranks,
                                       .seats = fake->seats,
                                       .current = &fake->current };
    return barriers[barrier_count++] = &fake->barrier;
}

/* From the first barrier. */
static void graph_build(void)
{
    wait_graph_build(&graph, &(struct barrier_info){ .barrier = barriers[0],
                                                     .related = barriers,
                                                     .related_count = barrier_count });
}

static void expect_line(size_t index, const char *expected)
{
    json_t *lines = wait_graph_explain(&graph, false);
    assert_in_range(index, 0, json_array_size(lines) - 1);
    assert_string_equal(json_string_value(json_array_get(lines, index)), expected);
    json_decref(lines);
}

TEST(a_chain_follows_processes_whatever_their_ranks)
{
    barrier_add("first", "Ab");
    barrier_add("second", "Bc");
    graph_build();
    assert_int_equal(graph.count, 2);
    assert_int_equal(graph.cycle_length, 0);
    expect_line(2, "  rank 1 (pid unknown): waiting at job/second");
    expect_line(3, "job/second in turn waits at generation 1");
    expect_line(5, "  rank 1 (pid unknown): running, but has not arrived");
}

TEST(a_cycle_leaves_out_the_barriers_that_only_lead_to_it)
{
    barrier_add("entry", "Ab");
    barrier_add("left", "Bc");
    barrier_add("right", "bC");
    graph_build();
    expect_line(9, "The waits form a cycle: job/left -> rank 1 -> job/right -> rank 0 -> job/left");
}

TEST(two_paths_to_one_barrier_are_no_cycle)
{
    barrier_add("top", "Abc");
    barrier_add("left", "Bd");
    barrier_add("right", "Cd");
    barrier_add("bottom", "De");
    graph_build();
    assert_int_equal(graph.count, 4);
    assert_int_equal(graph.cycle_length, 0);
}

TEST(ranks_of_one_process_are_matched_by_number)
{
    barrier_add("first", "Aaa");
    barrier_add("second", "aaA");
    graph_build();
    assert_null(graph.nodes[0].missing[0].elsewhere);
    assert_ptr_equal(graph.nodes[0].missing[1].elsewhere, barriers[1]);
}

TEST(the_barrier_of_another_user_is_not_followed)
{
    barrier_add("first", "Ab");
    barrier_add("second", "Bc")->uid = 1;
    graph_build();
    assert_int_equal(graph.count, 1);
    assert_int_equal(graph.nodes[0].missing[0].state, MISSING_NOT_ARRIVED);
}

TEST(a_long_chain_is_cut_at_the_limit)
{
    for (int i = 0; i < BARRIERS_MAX; i++)
        barrier_add("link", (char[]){ (char)('A' + i), (char)('b' + i), '\0' });
    graph_build();
    assert_int_equal(graph.count, WAIT_GRAPH_NODES_MAX);
}

TEST(a_description_with_more_ranks_than_a_set_holds_is_invalid)
{
    Muster__Barrier *barrier = barrier_add("huge", "Ab");
    barrier->n_seats = barrier->current->n_arrivals = LIMIT_RANKS;
    assert_true(barrier_is_valid(barrier));
    barrier->n_seats = barrier->current->n_arrivals = LIMIT_RANKS + 1;
    assert_false(barrier_is_valid(barrier));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_teardown(a_chain_follows_processes_whatever_their_ranks, barriers_reset),
        cmocka_unit_test_teardown(a_cycle_leaves_out_the_barriers_that_only_lead_to_it,
                                  barriers_reset),
        cmocka_unit_test_teardown(two_paths_to_one_barrier_are_no_cycle, barriers_reset),
        cmocka_unit_test_teardown(ranks_of_one_process_are_matched_by_number, barriers_reset),
        cmocka_unit_test_teardown(the_barrier_of_another_user_is_not_followed, barriers_reset),
        cmocka_unit_test_teardown(a_long_chain_is_cut_at_the_limit, barriers_reset),
        cmocka_unit_test_teardown(a_description_with_more_ranks_than_a_set_holds_is_invalid,
                                  barriers_reset),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
