/* Starts the ranks of a worker program for one run, under mpirun or MPS where that is needed, and
 * reads what they print. Call these functions only in the supervisor: see cli/lib/launch.h. */
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "bench/command.h"
#include "bench/worker.h"

/* A shell command that runs one rank, and notes its status in the runner's folder if it fails. */
#define NOTE_FAILURE "\"$0\" \"$@\" || echo $? >>\"$TMPDIR/failures\""

#define WORDS_MAX 24

enum outcome {
    OUTCOME_RAN,
    OUTCOME_CANNOT_RUN,
    OUTCOME_FAILED
};

struct invocation {
    const char *launcher[WORDS_MAX]; /* The words before the program's. */
    const char *env[WORDS_MAX];
    bool starts_own_ranks;
    bool is_under_mps;
    bool hides_failures; /* The launcher exits with 0 whatever its ranks do. */
};

/* Appends strings to an invocation's `launcher` or `env`. The strings are not copied. */
#define WORDS_ADD(words, ...) words_add(words, (const char *[]){ __VA_ARGS__, NULL })
static void words_add(const char *words[WORDS_MAX], const char *const *more)
{
    size_t count = 0;
    while (words[count])
        count++;
    while (*more && count < WORDS_MAX - 1)
        words[count++] = *more++;
}

static enum outcome give_up(struct runner *runner, enum outcome outcome, const char *reason)
{
    snprintf(runner->reason, sizeof runner->reason, "%s", reason);
    return outcome;
}

static FILE *open_output(const struct runner *runner, const char *name)
{
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/%s", runner->folder, name);
    unlink(path);
    return fopen(path, "a+e");
}

static int first_failure(FILE *failures)
{
    char text[32];
    return (int)strtol(file_read_start(fileno(failures), text, sizeof text), NULL, 10);
}

static enum outcome outcome_of(struct runner *runner, int status, size_t forms, FILE *errors)
{
    char line[PRINT_LINE_SIZE];
    if (status == BENCH_EXIT_CANNOT_RUN)
        return give_up(runner, OUTCOME_CANNOT_RUN,
                       first_line(file_read_start(fileno(errors), line, sizeof line)));
    for (rewind(errors); fgets(line, sizeof line, errors);)
        print_stderr("%s", first_line(line));
    if (status == 0 && forms)
        return OUTCOME_RAN;
    if (status == 0)
        return give_up(runner, OUTCOME_CANNOT_RUN, "the worker has no form for that");
    snprintf(line, sizeof line, "the worker failed with status %d", status);
    return give_up(runner, OUTCOME_FAILED, line);
}

/* Any outcome but OUTCOME_RAN leaves its cause in runner->reason. */
static enum outcome invocation_run(struct runner *runner, const struct run *run,
                                   const char *program, struct invocation invocation)
{
    char rounds[16], job[LAUNCH_JOB_SIZE], temp_is[TEMP_DIR_SIZE + 16];
    snprintf(rounds, sizeof rounds, "%d", run->rounds);
    snprintf(temp_is, sizeof temp_is, "TMPDIR=%s", runner->folder); /* So no files are left. */
    if (invocation.hides_failures)
        WORDS_ADD(invocation.launcher, "/bin/sh", "-c", NOTE_FAILURE);
    WORDS_ADD(invocation.launcher, program, "--rounds", rounds, "--only", run->suite_names);
    WORDS_ADD(invocation.env, temp_is);

    enum outcome outcome;
    FILE *out = open_output(runner, "out"), *errors = open_output(runner, "errors");
    FILE *failures = open_output(runner, "failures");
    if (out && errors && failures) {
        struct launch launch = launch_of(invocation.launcher, launch_name_job("bench", job),
                                         invocation.starts_own_ranks ? 1 : run->ranks);
        launch.env = invocation.env;
        launch.out_fd = fileno(out);
        launch.error_fd = fileno(errors);
        launch.is_under_mps = invocation.is_under_mps;
        launch.is_quiet = true;
        int status = launch_run(&launch);
        rewind(out);
        size_t forms = report_add_run(runner->report, out, run->ranks, invocation.is_under_mps);
        outcome = outcome_of(runner, status ? status : first_failure(failures), forms, errors);
    } else {
        outcome = give_up(runner, OUTCOME_FAILED, strerror(errno));
    }
    if (out)
        fclose(out);
    if (errors)
        fclose(errors);
    if (failures)
        fclose(failures);
    return outcome;
}

/* Choosing the program, the launcher and the variables */

#define PATH_IS_SIZE (PATH_MAX + 32)
#define THREAD_SHARE "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE"

bool runner_init(struct runner *runner, json_t *report)
{
    *runner = (struct runner){ .report = report };
    return temp_dir_create(runner->folder);
}

void runner_finish(struct runner *runner)
{
    if (runner->has_tried_mps && !runner->mps_error)
        mps_stop(&runner->mps);
    temp_dir_remove(runner->folder);
}

/* The major version of Open MPI, or 0 if this build or this machine lacks it. */
static int find_open_mpi(char host_worker[PATH_MAX])
{
    char output[256];
    if (worker_count_cards("bench/muster-bench-mpi", host_worker) != 0 ||
        child_capture((const char *[]){ "mpirun", "--version", NULL }, NULL, "", output,
                      sizeof output) ||
        !(strstr(output, "Open MPI") || strstr(output, "OpenRTE")))
        return 0;
    return (int)strtol(output + strcspn(output, "0123456789"), NULL, 10);
}

static void leave_ranks_to_mpirun(struct invocation *invocation, const char *ranks,
                                  const char *binding)
{
    WORDS_ADD(invocation->launcher, "mpirun", "--allow-run-as-root", "--use-hwthread-cpus",
              "--bind-to", binding, "-n", ranks);
    WORDS_ADD(invocation->env, "MUSTER_RANK", "MUSTER_RANKS");
    invocation->starts_own_ranks = true;
}

/* Sets up the invocation of a worker that starts its own ranks and daemon. Returns false if musterd
 * is missing. musterd_is gets a NAME=VALUE string, and must outlive the invocation. */
static bool leave_ranks_to_worker(struct invocation *invocation, const char *ranks_is,
                                  char musterd_is[PATH_IS_SIZE])
{
    char musterd[PATH_MAX];
    if (!program_find("daemon/musterd", musterd))
        return false;
    snprintf(musterd_is, PATH_IS_SIZE, BENCH_DAEMON_VARIABLE "=%s", musterd);
    WORDS_ADD(invocation->env, ranks_is, musterd_is);
    invocation->starts_own_ranks = true;
    return true;
}

static enum outcome run_on_host(struct runner *runner, const struct run *run)
{
    char program[PATH_MAX], musterd_is[PATH_IS_SIZE], ranks_is[32];
    struct invocation invocation = { 0 };
    snprintf(ranks_is, sizeof ranks_is, "MUSTER_RANKS=%d", run->ranks);

    if (run->setting == SETTING_OWN_CORES && run->ranks > cores_allowed())
        return give_up(runner, OUTCOME_CANNOT_RUN,
                       "each rank needs a core; the suite 'crowded' measures sharing");
    if (run->setting == SETTING_OWN_CORES && find_open_mpi(program)) {
        leave_ranks_to_mpirun(&invocation, strchr(ranks_is, '=') + 1, "hwthread");
        return invocation_run(runner, run, program, invocation);
    }
    if (!program_find("bench/muster-bench-host", program) ||
        (run->setting == SETTING_OWN_DAEMON &&
         !leave_ranks_to_worker(&invocation, ranks_is, musterd_is)))
        return give_up(runner, OUTCOME_FAILED, "muster-bench-host or musterd is missing");
    return invocation_run(runner, run, program, invocation);
}

static void look_for_gpu(struct runner *runner)
{
    runner->has_looked_for_gpu = true;
    runner->cards = worker_count_cards("bench/gpu/muster-bench-peers", runner->gpu_with_peers);
    if (runner->cards > 0) {
        if (!program_find("bench/gpu/muster-bench-cuda", runner->gpu))
            memcpy(runner->gpu, runner->gpu_with_peers, sizeof runner->gpu);
    } else {
        *runner->gpu_with_peers = '\0';
        runner->cards = worker_count_cards("bench/gpu/muster-bench-cuda", runner->gpu);
    }
    runner->is_cuda = runner->cards > 0;
    if (!runner->is_cuda)
        runner->cards = worker_count_cards("bench/gpu/muster-bench-hip", runner->gpu);
}

/* Makes the invocation's ranks join the private MPS, which is started at first use. Returns
 * OUTCOME_RAN on success. share_is gets a NAME=VALUE string, and must outlive the invocation. */
static enum outcome join_mps(struct runner *runner, const struct run *run,
                             struct invocation *invocation, char share_is[64])
{
    if (!runner->has_tried_mps)
        runner->mps_error = mps_start(&runner->mps);
    runner->has_tried_mps = true;
    if (runner->mps_error == -ENOENT)
        return give_up(runner, OUTCOME_CANNOT_RUN, "ranks that share a card need " MPS_CONTROL);
    if (runner->mps_error)
        return give_up(runner, OUTCOME_FAILED, "MPS did not start");

    invocation->is_under_mps = true;
    WORDS_ADD(invocation->env, runner->mps.pipe_is, runner->mps.log_is);
    /* NVSHMEM shares a card only among ranks whose shares add up to at most the whole. */
    int sharers = (run->ranks + runner->cards - 1) / runner->cards;
    snprintf(share_is, 64, THREAD_SHARE "=%d", sharers < 100 ? 100 / sharers : 1);
    if (!getenv(THREAD_SHARE))
        WORDS_ADD(invocation->env, share_is);
    return OUTCOME_RAN;
}

/* Has mpirun start the GPU ranks, if the run includes "jacobi", the only GPU suite with an MPI
 * form, and Open MPI can be used. module_is gets a NAME=VALUE string, and must outlive the
 * invocation. */
static void offer_mpi(const struct run *run, struct invocation *invocation, const char *ranks,
                      char module_is[PATH_IS_SIZE])
{
    char path[PATH_MAX];
    if (!bench_list_has(run->suite_names, "jacobi") || run->ranks > cores_allowed())
        return;
    /* When a rank fails, mpirun kills the rest, which under MPS can hang the card.
     * --enable-recovery stops that, but Open MPI 5 and later lack the option. */
    int version = find_open_mpi(path);
    if (!version || (invocation->is_under_mps && version > 4) ||
        !program_find("bench/muster-bench-mpi.so", path))
        return;
    snprintf(module_is, PATH_IS_SIZE, BENCH_MPI_VARIABLE "=%s", path);
    WORDS_ADD(invocation->env, module_is);
    leave_ranks_to_mpirun(invocation, ranks, "none");
    invocation->hides_failures = invocation->is_under_mps;
    if (invocation->is_under_mps)
        WORDS_ADD(invocation->launcher, "--enable-recovery");
}

static enum outcome run_on_gpu(struct runner *runner, const struct run *run)
{
    if (!runner->has_looked_for_gpu)
        look_for_gpu(runner);
    if (runner->cards <= 0)
        return give_up(runner, OUTCOME_CANNOT_RUN, "no GPU that this build can use");

    struct invocation invocation = { .is_under_mps = runner->is_cuda && mps_may_be_on() };
    if (run->setting != SETTING_GPU && invocation.is_under_mps)
        return give_up(runner, OUTCOME_CANNOT_RUN,
                       "MPS may be on; stop it, and unset CUDA_MPS_PIPE_DIRECTORY");
    char ranks_is[32], musterd_is[PATH_IS_SIZE];
    snprintf(ranks_is, sizeof ranks_is, "MUSTER_RANKS=%d", run->ranks);
    if (run->setting == SETTING_OWN_DAEMON_ON_GPU &&
        !leave_ranks_to_worker(&invocation, ranks_is, musterd_is))
        return give_up(runner, OUTCOME_FAILED, "musterd is missing");
    if (run->setting != SETTING_GPU)
        return invocation_run(runner, run, runner->gpu, invocation);

    char share_is[64], module_is[PATH_IS_SIZE];
    enum outcome outcome = OUTCOME_RAN;
    if (runner->is_cuda && run->ranks > runner->cards)
        outcome = join_mps(runner, run, &invocation, share_is);
    if (outcome != OUTCOME_RAN)
        return outcome;
    offer_mpi(run, &invocation, strchr(ranks_is, '=') + 1, module_is);
    if (*runner->gpu_with_peers) {
        outcome = invocation_run(runner, run, runner->gpu_with_peers, invocation);
        if (outcome != OUTCOME_CANNOT_RUN)
            return outcome;
        print_stderr("going on without NCCL and NVSHMEM: %s", runner->reason);
        *runner->gpu_with_peers = '\0';
    }
    return invocation_run(runner, run, runner->gpu, invocation);
}

bool runner_run(struct runner *runner, const struct run *run)
{
    bool is_on_gpu = run->setting == SETTING_GPU || run->setting == SETTING_WITHOUT_MPS ||
                     run->setting == SETTING_OWN_DAEMON_ON_GPU;
    enum outcome outcome = is_on_gpu ? run_on_gpu(runner, run) : run_on_host(runner, run);
    if (outcome != OUTCOME_RAN)
        report_add_skip(runner->report, run->suite_names, run->ranks, runner->reason);
    return outcome != OUTCOME_FAILED;
}
