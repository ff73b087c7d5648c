/* muster wait: one wait at a barrier, for a shell script. The script is the rank, so this process
 * finds it among its ancestors, and gives up if the script ends. */
#include <muster.h>
#include <signal.h>
#include <string.h>
#include <sys/prctl.h>
#include <unistd.h>

#include "cli/commands.h"
#include "cli/lib/analysis.h"
#include "client/binding.h"
#include "common/util/process.h"

#define LINE_SIZE 4096
#define DEPTH_MAX 8

static void print_result(const muster_result *result)
{
    print_json(json_pack("{so so sI}", "release", wide_json(result->release), "arrival",
                         wide_json(result->arrival), "waited_ns", (json_int_t)result->waited_ns));
}

/* The script, and the wrappers and subshells between it and this process. */
static struct {
    pid_t ancestor[DEPTH_MAX + 1]; /* This process first, and the script at `depth`. */
    uint32_t depth;
    muster_barrier *barrier; /* For the signal handler. Relaxed: it pairs with nothing. */
} script;

static size_t command_line_read(pid_t pid, char line[LINE_SIZE])
{
    char path[64];
    snprintf(path, sizeof path, "/proc/%d/cmdline", pid);
    FILE *file = fopen(path, "re");
    size_t length = file ? fread(line, 1, LINE_SIZE, file) : 0;
    if (file)
        fclose(file);
    return length;
}

/* Whether the process is a wrapper, such as timeout or sudo. A wrapper's command line ends with
 * this program's arguments. */
static bool is_wrapper(pid_t pid)
{
    char own[LINE_SIZE], line[LINE_SIZE];
    size_t own_length = command_line_read(getpid(), own), length = command_line_read(pid, line);
    size_t start = strnlen(own, own_length), tail = own_length - start;
    return tail && length > own_length && !memcmp(line + length - tail, own + start, tail);
}

/* Whether pid is a subshell of its parent, as for $(...) or a pipe. A subshell in the background
 * does not count, since it is a rank of its own. It differs from its parent in having its own
 * process group, or in ignoring SIGINT. */
static bool is_subshell(pid_t pid, pid_t parent)
{
    char line[LINE_SIZE], parents[LINE_SIZE];
    size_t length = command_line_read(pid, line);
    return length && length == command_line_read(parent, parents) &&
           !memcmp(line, parents, length) && getpgid(pid) == getpgid(parent) &&
           process_ignores(pid, SIGINT) == process_ignores(parent, SIGINT);
}

static void script_find(void)
{
    script.ancestor[0] = getpid();
    script.ancestor[1] = getppid();
    for (script.depth = 1; script.depth < DEPTH_MAX; script.depth++) {
        pid_t pid = script.ancestor[script.depth], parent = process_parent(pid);
        if (!parent || !(is_wrapper(pid) || is_subshell(pid, parent)))
            break;
        script.ancestor[script.depth + 1] = parent;
    }
}

static int has_script_ended(void *unused)
{
    (void)unused;
    bool has_ended = getppid() != script.ancestor[1];
    for (uint32_t at = 1; at < script.depth; at++)
        has_ended |= process_parent(script.ancestor[at]) != script.ancestor[at + 1];
    return has_ended;
}

static void on_parent_gone(int number)
{
    (void)number;
    muster_cancel(__atomic_load_n(&script.barrier, __ATOMIC_RELAXED));
}

/* Waits at the barrier, but aborts it if the script ends. Otherwise this process would stay behind,
 * and count as the rank's arrival when the job is started again. */
static muster_code wait_for_script(muster_barrier *barrier, const char *label,
                                   muster_result *result)
{
    __atomic_store_n(&script.barrier, barrier, __ATOMIC_RELAXED);
    /* The signal cancels the wait sooner than the next call of has_script_ended() would. */
    sigaction(SIGRTMIN, &(struct sigaction){ .sa_handler = on_parent_gone }, NULL);
    prctl(PR_SET_PDEATHSIG, SIGRTMIN);
    muster_cancel_when(barrier, has_script_ended, NULL);
    muster_code code = MUSTER_E_CANCELLED;
    if (!has_script_ended(NULL))
        code = muster_wait_at(barrier, label, result, NULL, 0);
    /* PR_SET_PDEATHSIG also fires when only the parent's thread that started this process ends. The
     * script then lives on, so the cancelled wait is resumed. */
    while (code == MUSTER_E_CANCELLED && !has_script_ended(NULL))
        code = muster_await(barrier, result->generation, result);
    __atomic_store_n(&script.barrier, NULL, __ATOMIC_RELAXED);
    if (code != MUSTER_E_CANCELLED)
        return code;
    muster_abort(barrier, "the script that ran 'muster wait' has ended");
    return muster_check(barrier);
}

/* The command cannot get an error that has any other term. */
static const char *const terms[TERMS] = {
    [TERM_RANK] = "--rank",
    [TERM_RANK_AND_RANKS] = "--rank and --ranks",
    [TERM_THIS_HOST] = "--rank, --ranks and --job",
};

static int open_and_wait(const muster_options *options, const char *label, bool as_json)
{
    muster_barrier *barrier;
    muster_result result = { 0 };
    binding_set_terms(terms);
    script_find();
    muster_code code = binding_open_for_script(options, script.depth, &barrier);
    if (code == MUSTER_OK)
        code = wait_for_script(barrier, label, &result);
    if (code != MUSTER_OK)
        print_stderr("%s", muster_last_error());
    else if (as_json)
        print_result(&result);
    muster_close(barrier);
    return code == MUSTER_OK ? EXIT_OK : exit_status_of(code);
}

static int wait_main(int argc, char **argv)
{
    static const struct option options[] = {
        { "rank", required_argument, NULL, 'r' },
        { "ranks", required_argument, NULL, 'n' },
        { "job", required_argument, NULL, 'J' },
        { "label", required_argument, NULL, 'l' },
        { "timeout", required_argument, NULL, 't' },
        { "json", no_argument, NULL, 'j' },
        { "socket", required_argument, NULL, 's' },
        COMMAND_HELP_OPTION,
        { 0 },
    };
    muster_options open_options = MUSTER_OPTIONS_INIT;
    const char *label = NULL;
    bool as_json = false;
    for (int option; (option = command_option(argc, argv, ":hn:", options)) != -1;) {
        if (option == 'r')
            open_options.rank = command_number("--rank", optarg, 0, LIMIT_RANKS - 1);
        else if (option == 'n')
            open_options.ranks = command_number("--ranks", optarg, 1, LIMIT_RANKS);
        else if (option == 'J')
            open_options.job = optarg;
        else if (option == 'l')
            label = optarg;
        else if (option == 't')
            open_options.timeout_ms =
                command_duration_ms("--timeout", optarg, 1, LIMIT_TIMEOUT_MS, "1ms to 365d");
        else if (option == 's')
            open_options.socket = optarg;
        else
            as_json = true;
    }
    open_options.name = command_argument(argc, argv);
    command_end(argc, argv);
    return open_and_wait(&open_options, label, as_json);
}

const struct command wait_command = {
    .name = "wait",
    .summary = "Wait at a barrier from a shell script",
    .help = "Usage: muster wait [NAME] [OPTION...]\n\n"
            "Returns once every rank has come to the barrier NAME. A name can be used again and\n"
            "again. If the barrier breaks, it says who is missing and gives status 1. Rank, size\n"
            "and job come from the launcher, unless they are given.\n\n"
            "  --rank N            this rank, counted from 0\n"
            "  -n, --ranks N       how many ranks meet\n"
            "  --job JOB           the job that they belong to\n"
            "  --label TEXT        ranks that give a label must give the same\n"
            "  --timeout DURATION  as in 500ms or 10m; without it, the daemon's default\n"
            "  --json              print the stamps and the time waited as JSON\n"
            "  --socket PATH       use the daemon there\n\n"
            "Example:\n"
            "  muster wait copied --timeout 5m && ./train\n",
    .run = wait_main,
};
