/* muster demo: stalls one rank, then kills another, and shows what Muster makes of each. */
#include "cli/commands.h"
#include "cli/lib/analysis.h"
#include "cli/lib/launch.h"
#include "cli/workers/protocol.h"

#define SLOW_RANK 2
#define KILLED_RANK 1
#define STALL_NS (700 * NS_PER_MS)

struct scenario {
    int stalling_rank;
    int signal; /* The stalling rank gets this once the others have waited a while. */
    char job[LAUNCH_JOB_SIZE];
    uint64_t stalled_since_ns;
    bool has_ended_stall;
};

static void stall_end(struct scenario *scenario, const struct response *response, const pid_t *pids)
{
    rank_id missing = response->barriers[0]->current->missing[0];
    printf("\n$ muster status\n");
    status_print_table(response);
    putchar('\n');
    if (scenario->signal == SIGKILL)
        print_line(COLOUR_RED,
                   "Rank %u is missing, and now gets SIGKILL. The others are told:", missing);
    else
        print_line(COLOUR_YELLOW,
                   "Muster names rank %u as the one that the others wait for. "
                   "Late is not broken, so when it comes, all go on:",
                   missing);
    fflush(stdout);
    kill(pids[scenario->stalling_rank], scenario->signal);
    scenario->has_ended_stall = true;
}

/* Called while the ranks run. Ends the stall once `muster status` has shown it for STALL_NS. */
static void watch(void *context, const pid_t *pids)
{
    struct scenario *scenario = context;
    struct response response;
    if (scenario->has_ended_stall || !pids[scenario->stalling_rank] ||
        request_status(NULL, scenario->job, &response) != MUSTER_OK)
        return;
    const Muster__Generation *current = response.count ? response.barriers[0]->current : NULL;
    if (current && current->generation == DEMO_STALL_STEP && current->n_missing == 1) {
        if (!scenario->stalled_since_ns)
            scenario->stalled_since_ns = clock_monotonic_ns();
        if (clock_monotonic_ns() - scenario->stalled_since_ns >= STALL_NS)
            stall_end(scenario, &response, pids);
    }
    response_free(&response);
}

/* Returns whether the rank stalled, and the job ended as it should. */
static bool scenario_run(struct scenario scenario, const char *worker, bool is_under_mps)
{
    char stalling[16];
    snprintf(stalling, sizeof stalling, "%d", scenario.stalling_rank);
    struct launch launch = launch_of((const char *[]){ worker, stalling, NULL },
                                     launch_name_job("demo", scenario.job), DEMO_RANKS);
    launch.is_quiet = true;
    launch.is_under_mps = is_under_mps;
    launch.watch = watch;
    launch.context = &scenario;
    int expected = scenario.signal == SIGKILL ? EXIT_SIGNAL_BASE + SIGKILL : EXIT_OK;
    return launch_run(&launch) == expected && scenario.has_ended_stall;
}

static int fail(bool is_on_gpu)
{
    if (supervisor_stop_signal())
        return EXIT_SIGNAL_BASE + supervisor_stop_signal();
    print_stderr("the demo's ranks failed%s", is_on_gpu ? "; try 'muster demo --host'" : "");
    return EXIT_FAILED;
}

static int demo_run(void *context)
{
    const bool *wants_host = context;
    char host[PATH_MAX], gpu[PATH_MAX];
    if (!program_require("cli/workers/muster-demo-host", host))
        return EXIT_FAILED;
    bool is_cuda = !*wants_host && worker_count_cards("cli/workers/muster-demo-cuda", gpu) > 0;
    bool is_on_gpu =
        is_cuda || (!*wants_host && worker_count_cards("cli/workers/muster-demo-hip", gpu) > 0);
    bool is_under_mps = is_cuda && mps_may_be_on();

    print_line(COLOUR_BOLD, "1. %d ranks meet after every step, %s. One of them is slow.",
               DEMO_RANKS, is_on_gpu ? "on GPU streams" : "on the host");
    if (!scenario_run((struct scenario){ .stalling_rank = SLOW_RANK, .signal = DEMO_RESUME_SIGNAL },
                      is_on_gpu ? gpu : host, is_under_mps))
        return fail(is_on_gpu);

    putchar('\n');
    print_line(COLOUR_BOLD, "2. The same again%s. This time a rank dies.",
               is_under_mps ? " on the host, since a kill under MPS can hang the card" : "");
    is_on_gpu &= !is_under_mps;
    if (!scenario_run((struct scenario){ .stalling_rank = KILLED_RANK, .signal = SIGKILL },
                      is_on_gpu ? gpu : host, false))
        return fail(is_on_gpu);

    putchar('\n');
    print_line(COLOUR_GREEN, "Nobody hung, and nobody passed early. Next: 'muster bench'.");
    return EXIT_OK;
}

static int demo_main(int argc, char **argv)
{
    static const struct option options[] = {
        { "host", no_argument, NULL, 'H' },
        COMMAND_HELP_OPTION,
        { 0 },
    };
    bool wants_host = false;
    while (command_option(argc, argv, ":h", options) != -1)
        wants_host = true;
    command_end(argc, argv);
    return supervisor_run(demo_run, &wants_host);
}

const struct command demo_command = {
    .name = "demo",
    .summary = "Watch Muster name a slow rank and a dead one",
    .help =
        "Usage: muster demo [--host]\n\n"
        "Runs four ranks, on the GPU if there is one. First one is slow, then one is killed.\n\n"
        "  --host  use host ranks even if there is a GPU\n\n"
        "Example:\n"
        "  muster demo\n",
    .run = demo_main,
};
