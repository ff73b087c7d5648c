/* The host worker of `muster bench`. Built with WITH_MPI, it has MPI's calls as peers. */
#include "bench/host/host.h"

#ifdef WITH_MPI
#include <mpi.h>

static bool meet_mpi(void *unused)
{
    (void)unused;
    return MPI_Barrier(MPI_COMM_WORLD) == MPI_SUCCESS;
}

static bool sum_mpi(void *unused)
{
    (void)unused;
    int64_t one = 1;
    int64_t sum;
    return MPI_Allreduce(&one, &sum, 1, MPI_INT64_T, MPI_SUM, MPI_COMM_WORLD) == MPI_SUCCESS;
}
#endif

static bool run_host(const struct bench *bench)
{
#ifdef WITH_MPI
    /* After a failure there is no MPI_Finalize(), which would wait for the other ranks. */
    return MPI_Init(NULL, NULL) == MPI_SUCCESS &&
           suite_host(bench, &(struct mpi_peers){ meet_mpi, sum_mpi }) &&
           MPI_Finalize() == MPI_SUCCESS;
#else
    return suite_host(bench, NULL);
#endif
}

static void print_processor(const struct bench *bench)
{
    char about[4096];
    char *name = strstr(scratch_read_path("/proc/cpuinfo", about, sizeof about), "model name\t: ");
    bench_print_hardware(bench, name ? scratch_first_line(strchr(name, ':') + 2) : "unknown", 0);
}

int main(int argc, char **argv)
{
    static const struct {
        const char *name;
        bool (*run)(const struct bench *bench);
    } suites[] = {
        { "open", suite_open }, { "crowded", suite_crowded }, { "death", suite_death },
        { "idle", suite_idle }, { "watch", suite_watch },     { "host", run_host },
    };
    if (argc == 2 && strcmp(argv[1], "--cards") == 0)
        return puts("0") < 0;
    struct bench bench = bench_parse(argc, argv);
    print_processor(&bench);
    for (size_t i = 0; i < sizeof suites / sizeof *suites; i++) {
        if (bench_wants(&bench, suites[i].name) && !suites[i].run(&bench))
            return 1;
    }
    return 0;
}
