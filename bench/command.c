/* muster bench: the table of suites, the options, and which suites run together. */
#include <string.h>
#include <unistd.h>

#include "bench/command.h"
#include "bench/worker.h"

#define NAMED_AND_FIXED (SUITE_ONLY_IF_NAMED | SUITE_FIXED_RANKS)

const struct suite suites[] = {
    { "host", SETTING_OWN_CORES, 0, 31, { 2, 4, 8 } },
    { "open", SETTING_HOST, SUITE_FIXED_RANKS, 31, { 1 } },
    { "kernel", SETTING_GPU, 0, 15, { 2, 4, 8 } },
    { "allreduce", SETTING_GPU, 0, 15, { 2, 4, 8 } },
    { "stream", SETTING_GPU, 0, 15, { 2, 4, 8 } },
    { "graph", SETTING_GPU, 0, 15, { 2, 4, 8 } },
    { "grid", SETTING_GPU, 0, 15, { 2, 4, 8 } },
    { "jacobi", SETTING_GPU, 0, 15, { 2, 4, 8 } },
    { "gpu-open", SETTING_GPU, 0, 11, { 8 } },
    { "scale", SETTING_HOST, SUITE_ONLY_IF_NAMED, 11, { 32, 64, 128, 256 } },
    { "gpu-scale", SETTING_GPU, NAMED_AND_FIXED, 9, { 8 } }, /* 8 processes, many ranks each. */
    { "crowded", SETTING_HOST, NAMED_AND_FIXED, 21, { SUITE_CROWD } },
    { "death", SETTING_OWN_DAEMON, NAMED_AND_FIXED, 11, { 4 } },
    { "idle", SETTING_OWN_DAEMON, NAMED_AND_FIXED, 3, { 2 } },
    { "watch", SETTING_OWN_DAEMON, NAMED_AND_FIXED, 21, { 2 } },
    { "shared", SETTING_WITHOUT_MPS, SUITE_ONLY_IF_NAMED, 5, { 2, 4 } },
    { "gpu-death", SETTING_OWN_DAEMON_ON_GPU, NAMED_AND_FIXED, 3, { 2 } },
    { 0 },
};

#define ROUNDS_MAX 100000

struct bench_options {
    const char *only;             /* --only. NULL: all suites without SUITE_ONLY_IF_NAMED. */
    int ranks[SUITE_RANK_COUNTS]; /* --ranks, ended by a 0. Empty: each suite's own. */
    int rounds;                   /* --rounds. 0: each suite's own. */
    bool as_json;
};

static bool runs_at(const struct bench_options *chosen, const struct suite *suite, int ranks)
{
    if (chosen->only ? !bench_list_has(chosen->only, suite->name)
                     : suite->flags & SUITE_ONLY_IF_NAMED)
        return false;
    bool is_own = !chosen->ranks[0] || (suite->flags & SUITE_FIXED_RANKS);
    for (const int *count = is_own ? suite->ranks : chosen->ranks; *count; count++) {
        int wanted = *count == SUITE_CROWD ? 4 * cores_allowed() : *count;
        if (ranks == (wanted < LIMIT_SEATS ? wanted : LIMIT_SEATS))
            return true;
    }
    return false;
}

/* Puts all chosen suites with this setting and rank count into one run, since starting GPU ranks
 * takes longer than most suites do. */
static struct run plan(const struct bench_options *chosen, enum setting setting, int ranks)
{
    struct run run = { .setting = setting, .ranks = ranks, .rounds = chosen->rounds };
    for (const struct suite *suite = suites; suite->name; suite++) {
        if (suite->setting != setting || !runs_at(chosen, suite, ranks))
            continue;
        text_append(run.suite_names, sizeof run.suite_names, "%s%s", *run.suite_names ? "," : "",
                    suite->name);

        if (!chosen->rounds && suite->rounds > run.rounds)
            run.rounds = suite->rounds;
    }
    return run;
}

static bool run_all(const struct bench_options *chosen, struct runner *runner)
{
    bool succeeded = true;
    for (enum setting setting = 0; setting <= SETTING_GPU; setting++) {
        for (int ranks = 1; ranks <= LIMIT_SEATS; ranks++) {
            struct run run = plan(chosen, setting, ranks);
            if (!*run.suite_names || supervisor_stop_signal())
                continue;
            if (isatty(STDERR_FILENO))
                print_stderr("measuring %s at %d ranks", run.suite_names, ranks);
            succeeded &= runner_run(runner, &run);
        }
    }
    return succeeded;
}

static int measure(void *context)
{
    const struct bench_options *chosen = context;
    struct runner runner;
    json_t *report = report_new();
    if (!runner_init(&runner, report)) {
        json_decref(report);
        return EXIT_FAILED;
    }
    bool succeeded = run_all(chosen, &runner);
    runner_finish(&runner);

    succeeded &= json_array_size(json_object_get(report, "results")) > 0;
    report_sort(report);
    if (chosen->as_json)
        print_json(json_incref(report));
    else
        report_print_table(report);
    json_decref(report);
    if (supervisor_stop_signal())
        return EXIT_SIGNAL_BASE + supervisor_stop_signal();
    return succeeded ? EXIT_OK : EXIT_FAILED;
}

static void parse_ranks(char *list, int ranks[SUITE_RANK_COUNTS])
{
    size_t count = 0;
    for (const char *word; (word = strsep(&list, ","));) {
        if (count == SUITE_RANK_COUNTS - 1)
            command_usage_error("--ranks takes at most %zu numbers", count);
        ranks[count++] = command_number("--ranks", word, 1, LIMIT_SEATS);
    }
    ranks[count] = 0;
}

static const char *check_suites(const char *list)
{
    for (const char *at = list;; at++) {
        size_t length = strcspn(at, ",");
        const struct suite *suite = suites;
        while (suite->name && (strlen(suite->name) != length || strncmp(suite->name, at, length)))
            suite++;
        if (!suite->name)
            command_usage_error("there is no suite '%.*s'", (int)length, at);
        at += length;
        if (!*at)
            return list;
    }
}

static void list_suites(void)
{
    for (const struct suite *suite = suites; suite->name; suite++)
        printf("%s%s\n", suite->name, suite->flags & SUITE_ONLY_IF_NAMED ? " (only if named)" : "");
}

static int bench_main(int argc, char **argv)
{
    static const struct option options[] = {
        { "ranks", required_argument, NULL, 'n' },
        { "only", required_argument, NULL, 'o' },
        { "rounds", required_argument, NULL, 'r' },
        { "json", no_argument, NULL, 'j' },
        { "list", no_argument, NULL, 'l' },
        COMMAND_HELP_OPTION,
        { 0 },
    };
    struct bench_options chosen = { 0 };
    for (int option; (option = command_option(argc, argv, ":h", options)) != -1;) {
        if (option == 'n')
            parse_ranks(optarg, chosen.ranks);
        if (option == 'o')
            chosen.only = check_suites(optarg);
        if (option == 'r')
            chosen.rounds = command_number("--rounds", optarg, 1, ROUNDS_MAX);
        chosen.as_json |= option == 'j';
        if (option == 'l') {
            list_suites();
            return EXIT_OK;
        }
    }
    command_end(argc, argv);
    return supervisor_run(measure, &chosen);
}

const struct command bench_command = {
    .name = "bench",
    .summary = "Measure Muster beside its peers, on this machine",
    .help =
        "Usage: muster bench [OPTION...]\n\n"
        "Measures each form of the barrier and each peer that is installed, interleaved in\n"
        "the same run. Ranks that share an NVIDIA card run under a private MPS.\n\n"
        "  --only SUITE,...  run these suites; those that kill, hog or take long only if named\n"
        "  --list            list the suites\n"
        "  --ranks N,...     the numbers of ranks (2,4,8 for most suites)\n"
        "  --rounds N        samples of each form\n"
        "  --json            print the results, with every sample, as JSON\n\n"
        "Example:\n"
        "  muster bench --only host,kernel --ranks 2,8\n",
    .run = bench_main,
};
