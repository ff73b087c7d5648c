/* muster run: starts the ranks of a job. lib/launch.c does the work. */
#include <string.h>

#include "cli/commands.h"
#include "cli/lib/launch.h"

#define GRACE_MAX_S (7 * 24 * 3600)

static int run_ranks(void *context)
{
    struct launch launch = *(struct launch *)context;
    char job[LAUNCH_JOB_SIZE];
    const char *slash = strrchr(launch.argv[0], '/');
    launch.job = launch_name_job(slash ? slash + 1 : launch.argv[0], job);
    return launch_run(&launch);
}

static int run_main(int argc, char **argv)
{
    static const struct option options[] = {
        { "ranks", required_argument, NULL, 'n' },
        { "grace", required_argument, NULL, 'g' },
        { "keep-going", no_argument, NULL, 'k' },
        COMMAND_HELP_OPTION,
        { 0 },
    };
    struct launch launch = launch_of(NULL, NULL, 0);
    for (int option; (option = command_option(argc, argv, "+:hn:", options)) != -1;) {
        if (option == 'n')
            launch.ranks = command_number("-n", optarg, 1, LIMIT_SEATS);
        else if (option == 'g')
            launch.grace_ns =
                (uint64_t)command_number("--grace", optarg, 0, GRACE_MAX_S) * NS_PER_S;
        else
            launch.grace_ns = UINT64_MAX;
    }
    if (!launch.ranks)
        command_usage_error("say how many ranks to start, as in -n 4");
    if (optind == argc)
        command_usage_error("give the command to run, as in 'muster run -n 4 -- ./solver'");
    launch.argv = (const char *const *)argv + optind;
    return supervisor_run(run_ranks, &launch);
}

const struct command run_command = {
    .name = "run",
    .summary = "Start the ranks of a job on this host",
    .help =
        "Usage: muster run -n N [OPTION...] -- COMMAND [ARGUMENT...]\n\n"
        "Starts N copies of the command, with MUSTER_RANK, MUSTER_RANKS and a fresh MUSTER_JOB.\n"
        "If no daemon runs, one is started. Signals are passed on, and so is\n"
        "the exit status of the first rank that fails.\n\n"
        "  -n, --ranks N    how many ranks, from 1 to 256\n"
        "  --grace SECONDS  how long the others may run once a rank has failed (10)\n"
        "  --keep-going     let them run for as long as they like\n\n"
        "Example:\n"
        "  muster run -n 4 -- ./solver --steps 1000\n",
    .run = run_main,
};
