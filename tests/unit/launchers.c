/* Reading launchers' variables. tests/launchers/ has the same through real opens. */
#include <stdlib.h>
#include <string.h>

#include "client/launcher.h"
#include "tests/unit/unit.h"

#define SLURM "SLURM_JOB_ID=7 SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=7 SLURM_STEP_NUM_NODES=4 "
#define OPEN_MPI                                                                                   \
    "OMPI_COMM_WORLD_RANK=5 OMPI_COMM_WORLD_SIZE=8 OMPI_COMM_WORLD_LOCAL_RANK=1 "                  \
    "OMPI_COMM_WORLD_LOCAL_SIZE=4 PMIX_NAMESPACE=n1 "

/* Reads the launch from an environment that holds only these assignments. */
static muster_code read_from(const char *assignments, struct launch *launch)
{
    char *copy = strdup(assignments);
    clearenv();
    for (char *rest = copy; rest;) {
        char *value = strsep(&rest, " ");
        const char *name = strsep(&value, "=");
        if (value)
            setenv(name, value, 1);
    }
    free(copy);
    return launcher_read(launch);
}

/* Rank, ranks, host rank and host ranks. */
static void expect_place(const char *assignments, const int32_t expected[4])
{
    struct launch launch;
    assert_int_equal(read_from(assignments, &launch), MUSTER_OK);
    const int32_t found[] = { launch.rank, launch.ranks, launch.host_rank, launch.host_ranks };
    assert_memory_equal(found, expected, sizeof found);
}

TEST(slurms_list_of_tasks_is_unfolded)
{
    expect_place(SLURM "SLURM_STEP_TASKS_PER_NODE=2(x3),1 SLURM_NODEID=2 SLURM_PROCID=5 "
                       "SLURM_LOCALID=1",
                 (int32_t[]){ 5, 7, 1, 2 });
    expect_place(SLURM "SLURM_STEP_TASKS_PER_NODE=2(x3),1 SLURM_NODEID=3 SLURM_PROCID=6 "
                       "SLURM_LOCALID=0",
                 (int32_t[]){ 6, 7, 0, 1 });
}

TEST(a_list_that_ends_before_this_node_is_refused)
{
    struct launch launch;
    assert_int_equal(
        read_from(SLURM "SLURM_STEP_TASKS_PER_NODE=2(x3) SLURM_NODEID=3 SLURM_PROCID=6", &launch),
        MUSTER_E_INVALID);
    assert_non_null(strstr(muster_last_error(), "SLURM_STEP_TASKS_PER_NODE"));
}

TEST(a_batch_script_is_no_launcher)
{
    expect_place("SLURM_JOB_ID=7 SLURM_PROCID=0", (int32_t[]){ -1, -1, -1, -1 });
}

TEST(copied_variables_get_the_rest_from_the_launcher_they_came_from)
{
    expect_place(OPEN_MPI "RANK=5 WORLD_SIZE=8", (int32_t[]){ 5, 8, 1, 4 });
}

TEST(the_innermost_launcher_gives_rank_and_size)
{
    expect_place(OPEN_MPI "TORCHELASTIC_RUN_ID=x RANK=1 WORLD_SIZE=2 LOCAL_RANK=1 "
                          "LOCAL_WORLD_SIZE=2",
                 (int32_t[]){ 1, 2, 1, 2 });
}

TEST(two_ranks_for_one_process_are_refused)
{
    struct launch launch;
    assert_int_equal(read_from(OPEN_MPI "RANK=0 WORLD_SIZE=8", &launch), MUSTER_OK);
    assert_int_equal(launcher_check_rank(&launch), MUSTER_E_INVALID);
    assert_non_null(strstr(muster_last_error(), "RANK is 0, but OMPI_COMM_WORLD_RANK is 5"));
}

TEST(a_size_of_one_beside_a_larger_one_is_refused)
{
    struct launch launch;
    assert_int_equal(read_from("RANK=0 WORLD_SIZE=1 HOROVOD_SIZE=4", &launch), MUSTER_OK);
    assert_int_equal(launcher_check_size(&launch, NULL), MUSTER_E_INVALID);
}

TEST(a_master_elsewhere_leaves_the_hosts_unknown)
{
    struct launch launch;
    assert_int_equal(read_from("RANK=1 WORLD_SIZE=4 MASTER_ADDR=node0", &launch), MUSTER_OK);
    assert_string_equal(launch.multi_host_hint, "MASTER_ADDR");
    assert_int_equal(launcher_check_hosts(&launch), MUSTER_E_UNSUPPORTED);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(slurms_list_of_tasks_is_unfolded),
        cmocka_unit_test(a_list_that_ends_before_this_node_is_refused),
        cmocka_unit_test(a_batch_script_is_no_launcher),
        cmocka_unit_test(copied_variables_get_the_rest_from_the_launcher_they_came_from),
        cmocka_unit_test(the_innermost_launcher_gives_rank_and_size),
        cmocka_unit_test(two_ranks_for_one_process_are_refused),
        cmocka_unit_test(a_size_of_one_beside_a_larger_one_is_refused),
        cmocka_unit_test(a_master_elsewhere_leaves_the_hosts_unknown),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
