/* The host worker of `muster bench`. Built with WITH_MPI, it has MPI's calls as peers. */
#include <gnu/libc-version.h>

#include "bench/host/host.h"
#include "cli/lib/launch.h"

static bool run_host(const struct bench *bench)
{
#ifdef WITH_MPI
    return mpi_peers.start(bench) && suite_host(bench, &mpi_peers) && mpi_peers.finish();
#else
    return suite_host(bench, NULL);
#endif
}

static void print_processor(const struct bench *bench)
{
    char about[4096];
    char *name = strstr(path_read_start("/proc/cpuinfo", about, sizeof about), "model name\t: ");
    bench_print_hardware(bench, name ? first_line(strchr(name, ':') + 2) : "unknown", 0);
}

int main(int argc, char **argv)
{
    static const struct {
        const char *name;
        bool (*run)(const struct bench *bench);
    } suites[] = {
        { "open", suite_open },   { "crowded", suite_crowded }, { "death", suite_death },
        { "idle", suite_idle },   { "watch", suite_watch },     { "host", run_host },
        { "scale", suite_scale },
    };
    if (argc == 2 && strcmp(argv[1], "--cards") == 0)
        return puts("0") < 0;
    struct bench bench = bench_parse(argc, argv);
    print_processor(&bench);
    bench_print_version(&bench, "glibc", gnu_get_libc_version());
    for (size_t i = 0; i < sizeof suites / sizeof *suites; i++) {
        if (bench_wants(&bench, suites[i].name) && !suites[i].run(&bench))
            return 1;
    }
    return 0;
}
